"""A classifier of scenes: whether a target is present, and whether the scene is an anomaly."""

from typing import override

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from vlip.models.networks.batch import Batch
from vlip.models.networks.layers import build_mlp
from vlip.models.networks.trainable_module import TrainableModule

MAX_ABS_INPUT = 10.0  # in standard deviations
ABSENT_ANOMALY_COST = 4  # of calling two targets absent, relative to any other error


class SceneClassifier(TrainableModule):
    """Maps inputs (N, F) to a logit (N, K) for each of K binary labels.

    In a training batch, `features` are the inputs and `targets` the labels, with NaN for unknown.
    If there are several labels, the first is presence.
    """

    input_mean: Tensor
    input_gain: Tensor
    logit_offsets: Tensor

    def __init__(self, input_size: int, width: int, label_count: int) -> None:
        super().__init__()
        self.layers = build_mlp(input_size, width, label_count)
        self.register_buffer("input_mean", torch.zeros(input_size))
        self.register_buffer("input_gain", torch.ones(input_size))
        self.register_buffer("logit_offsets", torch.zeros(label_count))

    def fit_normalisation(self, inputs: Tensor) -> None:
        """Standardise by typical `inputs` (N, F). A constant input keeps its scale."""
        self.input_mean = inputs.mean(0)
        std = inputs.std(0)
        self.input_gain = 1 / std.where(std > 1e-6 * self.input_mean.abs(), 1)

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the logits."""
        standardised = (inputs - self.input_mean) * self.input_gain
        return self.layers(standardised.clamp(-MAX_ABS_INPUT, MAX_ABS_INPUT)) + self.logit_offsets

    @torch.no_grad()
    def stretch_logit(self, index: int, factor: float, fixed_logit: float) -> None:
        """Multiply the distance of the logit at `index` from `fixed_logit` by `factor`."""
        for parameter in self.layers[-1].parameters():
            parameter[index] *= factor
        self.logit_offsets[index] = fixed_logit + factor * (self.logit_offsets[index] - fixed_logit)

    @override
    def compute_loss(self, batch: Batch) -> Tensor:
        labels = batch.targets
        losses = binary_cross_entropy_with_logits(
            self(batch.features), labels.nan_to_num(), reduction="none"
        )
        is_anomaly = (labels[:, 1:] == 1).any(1, keepdim=True)
        costs = torch.ones_like(losses)
        costs[:, :1] += (ABSENT_ANOMALY_COST - 1) * is_anomaly
        return (costs * losses * ~labels.isnan()).sum(1).mean()
