"""Kernel ridge regression, in a learned metric."""

from itertools import product
from typing import override

import torch
from torch import Tensor

from vlip.models.networks.baselines.base import (
    Baseline,
    BaselinePrediction,
    TrainingSet,
    compute_squared_distances,
)
from vlip.models.networks.baselines.metric import (
    MAX_ROW_COUNT,
    compute_matern_kernel,
    learn_metric,
    solve_kernel_ridge,
)

MAX_CENTRE_COUNT = 4096
LENGTH_SCALES = (0.25, 0.75)  # in mean distances
# A smaller penalty gives coefficients so large that float32 cannot sum them accurately.
PENALTIES = (1e-3, 1e-2, 1e-1)
TREND_VARIANCE = 1.0  # over one length scale, relative to that of the Matérn kernel


class KernelRidge(Baseline):
    """A linear trend, plus a weighted sum of Matérn kernels that are centred on training rows."""

    projection: Tensor  # (F, P)
    centres: Tensor  # (M, P)
    coefficients: Tensor  # (E, M)
    trend_weights: Tensor  # (P, E)
    bias: Tensor

    def __init__(self) -> None:
        super().__init__("projection", "centres", "coefficients", "trend_weights", "bias")

    @override
    def fit(self, data: TrainingSet) -> None:
        _, length_scale, penalty = tune_kernel(data)
        metric = data.metric
        if len(data.fitting_rows) < MAX_ROW_COUNT:
            metric = learn_metric(data.inputs, data.targets, data.principal_axes)
        self.projection = metric / length_scale
        self.centres = data.inputs[:MAX_CENTRE_COUNT] @ self.projection
        self.bias = data.targets.mean(0)
        centres = self.centres.double()
        targets = data.targets[:MAX_CENTRE_COUNT] - self.bias
        coefficients = solve_kernel_ridge(compute_kernel(centres, centres), targets, penalty)
        self.coefficients = coefficients.T.float().contiguous()
        self.trend_weights = (TREND_VARIANCE * centres.T @ coefficients).float()

    @override
    def forward(self, inputs: Tensor) -> BaselinePrediction:
        points = inputs @ self.projection
        kernel = compute_matern_kernel(compute_squared_distances(points, self.centres).sqrt())
        trend = torch.addmm(self.bias, points, self.trend_weights)
        return BaselinePrediction(kernel @ self.coefficients.T + trend)


def compute_kernel(points: Tensor, centres: Tensor) -> Tensor:
    """Return the kernel (N, M) with its linear term, for coordinates in length scales."""
    kernel = compute_matern_kernel(torch.cdist(points, centres))
    return kernel.addmm_(points, centres.T, alpha=TREND_VARIANCE)


def tune_kernel(data: TrainingSet) -> tuple[float, float, float]:
    """Return the lowest error on `data.tuning_rows`, with its length scale and its penalty."""
    rows = data.fitting_rows[:MAX_ROW_COUNT]
    centres = (data.inputs[rows] @ data.metric).double()
    points = (data.inputs[data.tuning_rows] @ data.metric).double()
    all_points = torch.cat([centres, points])
    kernels = {
        scale: compute_kernel(all_points / scale, centres / scale) for scale in LENGTH_SCALES
    }
    bias = data.targets[rows].mean(0)
    results = []
    for length_scale, penalty in product(LENGTH_SCALES, PENALTIES):
        kernel, tuning_kernel = kernels[length_scale].split([len(centres), len(points)])
        coefficients = solve_kernel_ridge(kernel, data.targets[rows] - bias, penalty)
        error = data.compute_tuning_error(tuning_kernel @ coefficients + bias)
        results.append((error, length_scale, penalty))
    return min(results)
