"""Blending a classifier's logits with the scores of baselines."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from vlip.models.networks.baselines.ensemble import BASELINES
from vlip.models.networks.baselines.random_filters import RandomFilters
from vlip.models.networks.delay_line import DelayLine

RANDOM_FILTERS = "random filters"  # a model's file stores this name


class ClassEnsemble(nn.Module):
    """Baselines that read a classifier's features, and the weights of their scores.

    Args:
        names: Keys of `BASELINES`, or `RANDOM_FILTERS`.
        image_shape: As for `RandomFilters`.
        lookback: As for `RandomFilters`.
    """

    weights: Tensor  # (1 + B,), for the network and then for each baseline

    def __init__(self, names: Sequence[str], image_shape: tuple[int, ...], lookback: int) -> None:
        super().__init__()
        self.members = nn.ModuleList(
            RandomFilters(image_shape, lookback) if name == RANDOM_FILTERS else BASELINES[name]()
            for name in names
        )
        self.register_buffer("weights", torch.zeros(1 + len(names)))

    def compute_scores(self, features: Tensor, delay_line: DelayLine) -> list[Tensor]:
        """Return each baseline's scores (N, classes) for centred `features` (N, F)."""
        return [
            member(features, delay_line)
            if isinstance(member, RandomFilters)
            else member(features).mean
            for member in self.members
        ]

    def forward(self, features: Tensor, delay_line: DelayLine, logits: Tensor) -> Tensor:
        """Return the blend of the network's `logits` (N, classes) with the baselines' scores."""
        return torch.stack([logits, *self.compute_scores(features, delay_line)], 2) @ self.weights
