"""Blending a network's posterior mean with the predictions of baselines."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vlip.models.networks.baselines.base import Baseline
from vlip.models.networks.baselines.kernel_ridge import KernelRidge
from vlip.models.networks.baselines.neighbours import Neighbours
from vlip.models.networks.baselines.ridge import Ridge
from vlip.models.networks.baselines.trees import Trees
from vlip.models.networks.delay_line import DelayLine
from vlip.models.networks.layers import compute_doubling_delays

# A model's file stores these names.
BASELINES: dict[str, Callable[[], Baseline]] = {
    "ridge": Ridge,
    "kernel ridge": KernelRidge,
    "neighbours": Neighbours,
    "trees": Trees,
}
MAX_AVERAGED_FEATURE_COUNT = 512  # with more, the state of the moving averages is too large
TIME_CONSTANT_FRACTIONS = (1 / 16, 1 / 3)  # of the history length


class MemberPredictions(NamedTuple):
    """The outputs of B baselines for N rows.

    Attributes:
        means: Shape (B, N, E).
        log_distance: The log distance (N, 1) to the nearest training row, or else zeros.
    """

    means: Tensor
    log_distance: Tensor


class Blend(NamedTuple):
    """How to combine a network and B baselines, for frames far from and near to the training rows.

    Attributes:
        weights: For both cases, the weight of each baseline, shape (2, B, E). The network has the
            rest.
        log_scale_offsets: For both cases, shape (2, D).
        log_scale_gain: The factor (1,) on the network's log scale, between 0 and 1.
        gate: The slope and the intercept (2,) from a log distance to the log odds of being near.
    """

    weights: Tensor
    log_scale_offsets: Tensor
    log_scale_gain: Tensor
    gate: Tensor

    def compute_nearness(self, log_distance: Tensor) -> Tensor:
        """Return the weight (N, 1) of the near case."""
        return (self.gate[:1] * log_distance + self.gate[1:]).sigmoid()

    def apply(
        self, mean: Tensor, log_scale: Tensor, predictions: MemberPredictions
    ) -> tuple[Tensor, Tensor]:
        """Return the blended values for the network's `mean` (N, E) and `log_scale` (N, D)."""
        nearness = self.compute_nearness(predictions.log_distance)
        far_weights, near_weights = self.weights[:, :, None]
        weights = far_weights + nearness * (near_weights - far_weights)
        far_offsets, near_offsets = self.log_scale_offsets
        offsets = far_offsets + nearness * (near_offsets - far_offsets)
        blended_mean = mean + (weights * (predictions.means - mean)).sum(0)
        return blended_mean, self.log_scale_gain * log_scale + offsets


class Ensemble(nn.Module):
    """Baselines that read a network's features, and the `Blend` that combines them with it.

    Args:
        names: Keys of `BASELINES`.
        embedding_size: The size E of the embedded targets.
        target_count: The number D of targets.
        lookback: The number of earlier frames whose features the baselines may read.
    """

    def __init__(
        self, names: Sequence[str], embedding_size: int, target_count: int, lookback: int
    ) -> None:
        super().__init__()
        self.lookback = lookback
        self.members = nn.ModuleList(BASELINES[name]() for name in names)
        shapes = ((2, len(names), embedding_size), (2, target_count), (1,), (2,))
        for name, shape in zip(Blend._fields, shapes, strict=True):
            self.register_buffer(name, torch.zeros(shape))

    def set_blend(self, blend: Blend) -> None:
        """Store `blend`."""
        for name, tensor in blend._asdict().items():
            setattr(self, name, tensor.clone())

    def forward(
        self, features: Tensor, delay_line: DelayLine, mean: Tensor, log_scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the result of `Blend.apply`, for centred `features` (N, F)."""
        inputs = append_moving_averages(features, delay_line, self.lookback)
        blend = Blend._make(getattr(self, name) for name in Blend._fields)
        return blend.apply(mean, log_scale, predict_members(self.members, inputs))


def predict_members(
    members: Sequence[nn.Module] | nn.ModuleList, inputs: Tensor
) -> MemberPredictions:
    """Run each baseline on `inputs`. The last one that measures a distance gives it."""
    predictions = [member(inputs) for member in members]
    log_distance = torch.zeros_like(inputs[:, :1])
    for prediction in predictions:
        if prediction.log_distance is not None:
            log_distance = prediction.log_distance
    means = torch.stack([prediction.mean for prediction in predictions])
    return MemberPredictions(means, log_distance)


def append_moving_averages(features: Tensor, delay_line: DelayLine, lookback: int) -> Tensor:
    """Return `features` (N, F), followed by two moving averages over `lookback` earlier frames."""
    if not lookback or features.shape[1] > MAX_AVERAGED_FEATURE_COUNT:
        return features
    columns = [features]
    for fraction in TIME_CONSTANT_FRACTIONS:
        time_constant = fraction * (lookback + 1)
        # The last column sums the weights, which are fewer at the start of a sequence.
        sums = torch.cat([features, torch.ones_like(features[:, :1])], 1)
        for delay in compute_doubling_delays(min(lookback, round(4 * time_constant))):
            sums = sums + math.exp(-delay / time_constant) * delay_line(sums, delay)
        columns.append(sums[:, :-1] / sums[:, -1:])
    return torch.cat(columns, 1)
