"""Nearest-neighbour regression, as a weighted mean that needs no sorting."""

from typing import override

import torch
from torch import Tensor

from vlip.models.networks.baselines.base import (
    Baseline,
    BaselinePrediction,
    TrainingSet,
    compute_squared_distances,
)
from vlip.models.networks.baselines.metric import normalise_projection

MAX_STORED_VALUE_COUNT = 3 << 20  # rows × (axes + targets)
MAX_ROW_COUNT = 1 << 15
MAX_AXIS_COUNT = 128
EXPONENTS = (1, 2, 4, 8, 16, 32)  # on the ratio of squared distances
# This is added to each squared distance, whose mean is about 1, to hide its rounding error.
SQUARED_DISTANCE_FLOOR = 1e-4
MIN_LOG_WEIGHT = -40  # keeps the weights normal numbers


class Neighbours(Baseline):
    """Shepard's method: each training row is weighted by a power of its inverse distance."""

    projection: Tensor  # (F, P)
    centres: Tensor  # (M, P)
    values: Tensor  # (E, M)
    exponent: Tensor

    def __init__(self) -> None:
        super().__init__("projection", "centres", "values", "exponent")

    @override
    def fit(self, data: TrainingSet) -> None:
        euclidean = normalise_projection(data.principal_axes[:, :MAX_AXIS_COUNT], data.inputs)
        projections = (data.metric, euclidean)
        results = []
        for index, projection in enumerate(projections):
            self._store_rows(data, data.fitting_rows, projection)
            log_ratios, _ = self._compare_distances(data.inputs[data.tuning_rows])
            for exponent in EXPONENTS:
                predictions = self._average_values(exponent * log_ratios)
                results.append((data.compute_tuning_error(predictions), index, exponent))
        _, index, exponent = min(results)
        self._store_rows(data, torch.arange(len(data.inputs)), projections[index])
        self.exponent = torch.tensor([float(exponent)])

    @override
    def forward(self, inputs: Tensor) -> BaselinePrediction:
        log_ratios, log_distance = self._compare_distances(inputs)
        return BaselinePrediction(self._average_values(self.exponent * log_ratios), log_distance)

    def _store_rows(self, data: TrainingSet, rows: Tensor, projection: Tensor) -> None:
        row_size = projection.shape[1] + data.targets.shape[1]
        rows = rows[: min(MAX_STORED_VALUE_COUNT // row_size, MAX_ROW_COUNT)]
        self.projection = projection.contiguous()
        self.centres = data.inputs[rows] @ projection
        self.values = data.targets[rows].T.contiguous()

    def _compare_distances(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log of the least squared distance over each (N, M), and the least's log."""
        squared_distances = compute_squared_distances(inputs @ self.projection, self.centres)
        logs = (squared_distances + SQUARED_DISTANCE_FLOOR).log()
        least = logs.amin(1, keepdim=True)
        return least - logs, least / 2

    def _average_values(self, log_weights: Tensor) -> Tensor:
        weights = log_weights.clamp(min=MIN_LOG_WEIGHT).exp()
        return weights @ self.values.T / weights.sum(1, keepdim=True)
