"""Ridge regression."""

from typing import override

import torch
from torch import Tensor

from vlip.models.networks.baselines.base import (
    TUNING_UNIT_STRIDE,
    Baseline,
    BaselinePrediction,
    TrainingSet,
)

PENALTIES = torch.logspace(-6, 1, 15, dtype=torch.float64)  # relative to the inputs' mean energy
REWEIGHTING_COUNT = 3
MAX_REWEIGHTED_SIZE = 1500  # inputs × targets
MAX_DIRECT_INPUT_COUNT = 640  # more inputs are reduced to their principal components
MIN_RELATIVE_RELEVANCE = 1e-4


class Ridge(Baseline):
    """Each target's penalty is cross-validated, as is how strongly it selects among the inputs."""

    weights: Tensor  # (F, E)
    bias: Tensor

    def __init__(self, max_direct_input_count: int = MAX_DIRECT_INPUT_COUNT) -> None:
        super().__init__("weights", "bias")
        self.max_direct_input_count = max_direct_input_count

    @override
    def fit(self, data: TrainingSet) -> None:
        is_reduced = data.inputs.shape[1] > self.max_direct_input_count
        inputs = (data.inputs @ data.principal_axes if is_reduced else data.inputs).double()
        targets = data.targets.double()
        columns = torch.cat([inputs - inputs.mean(0), targets - targets.mean(0)], 1)
        fold_indices = data.unit_indices % TUNING_UNIT_STRIDE
        fold_columns = [columns[fold_indices == index] for index in fold_indices.unique()]
        moments = torch.stack([values.T @ values for values in fold_columns])
        weights = _solve_with_validation(moments, inputs.shape[1])
        self.bias = (targets.mean(0) - inputs.mean(0) @ weights).float()
        self.weights = data.principal_axes @ weights.float() if is_reduced else weights.float()

    @override
    def forward(self, inputs: Tensor) -> BaselinePrediction:
        return BaselinePrediction(torch.addmm(self.bias, inputs, self.weights))


def _solve_with_validation(moments: Tensor, input_count: int) -> Tensor:
    """Return weights (F, E), from each fold's sums of products (K, F + E, F + E) of both."""
    grams = moments[:, :input_count, :input_count]
    products = moments[:, :input_count, input_count:]
    # The last set of rows is all of them. Each of the others leaves out one fold.
    set_grams = torch.cat([grams.sum(0) - grams, grams.sum(0, keepdim=True)])
    set_products = torch.cat([products.sum(0) - products, products.sum(0, keepdim=True)])

    def solve_columns(columns: slice, scales: Tensor) -> tuple[Tensor, Tensor]:
        """Return each set's weights (K + 1, F, C) at the best penalties, and their errors (C,)."""
        eigenvalues, eigenvectors = torch.linalg.eigh(scales * set_grams * scales.mT)
        penalties = PENALTIES[:, None, None] * eigenvalues.mean(1, keepdim=True).clamp(min=1e-30)
        rotated = eigenvectors.mT @ (scales * set_products[..., columns])
        weights = scales * (eigenvectors @ (rotated / (eigenvalues + penalties)[..., None]))
        fold_weights = weights[:, :-1]
        errors = (fold_weights * (grams @ fold_weights - 2 * products[..., columns])).sum((1, 2))
        best_errors, best_indices = errors.min(0)
        return weights.take_along_dim(best_indices[None, None, None], 0)[0], best_errors

    weights, errors = solve_columns(slice(None), torch.ones_like(set_products[..., :1]))
    best_weights = weights[-1].clone()
    if best_weights.numel() > MAX_REWEIGHTED_SIZE:
        return best_weights
    for column, best_error in enumerate(errors):
        column_weights = weights[..., column, None]
        for _ in range(REWEIGHTING_COUNT):
            magnitudes = column_weights.abs()
            relevances = magnitudes / magnitudes.amax(1, keepdim=True).clamp(min=1e-30)
            scales = relevances + MIN_RELATIVE_RELEVANCE
            column_weights, [error] = solve_columns(slice(column, column + 1), scales)
            if error < best_error:
                best_error = error
                best_weights[:, column] = column_weights[-1, :, 0]
    return best_weights
