"""Learning a distance between inputs in which only the directions that matter are long.

This is the recursive feature machine (Radhakrishnan, Beaglehole, Pandit and Belkin, Science 2024):
fit a kernel ridge regression, stretch the inputs along its average gradients, and repeat.
"""

import torch
from torch import Tensor

MAX_ROW_COUNT = 1200
MAX_AXIS_COUNT = 256
MAX_TARGET_AXIS_COUNT = 8
MAX_METRIC_AXIS_COUNT = 64
ITERATION_COUNT = 2
LENGTH_SCALE = 0.5  # in mean distances
PENALTY = 5e-3
MIN_RELATIVE_EIGENVALUE = 1e-6
STRETCH_EXPONENT = 0.25  # on the eigenvalues; the paper's 0.5 overfits few rows


def compute_matern_kernel(distances: Tensor) -> Tensor:
    """Return the Matérn kernel of order 3/2, for `distances` in length scales."""
    return (1 + distances) * (-distances).exp()


def solve_kernel_ridge(kernel: Tensor, targets: Tensor, penalty: float) -> Tensor:
    """Return the coefficients (N, E) for a `kernel` matrix (N, N) in double precision."""
    regularised = kernel.clone()
    regularised.diagonal().add_(penalty)
    return torch.cholesky_solve(targets.double(), torch.linalg.cholesky(regularised))


def compute_principal_axes(values: Tensor, max_count: int = MAX_AXIS_COUNT) -> Tensor:
    """Return up to `max_count` principal axes (F, P) of the leading rows of `values` (N, F)."""
    values = values[:MAX_ROW_COUNT]
    centred = values - values.mean(0)
    if centred.shape[1] > len(centred):
        return torch.linalg.svd(centred, full_matrices=False).Vh[:max_count].T
    return torch.linalg.eigh(centred.T @ centred).eigenvectors.flip(1)[:, :max_count]


def normalise_projection(projection: Tensor, inputs: Tensor) -> Tensor:
    """Scale `projection` (F, P) so that the mean distance between projected `inputs` is 1."""
    points = inputs[:MAX_ROW_COUNT] @ projection
    mean_distance = torch.cdist(points, points).mean()
    return projection / mean_distance.where(mean_distance > 0, 1)


def learn_metric(inputs: Tensor, targets: Tensor, axes: Tensor) -> Tensor:
    """Return a normalised projection (F, M) within the span of `axes` (F, P).

    It is learned from the leading rows of `inputs` (N, F) and `targets` (N, E).
    """
    components = (inputs[:MAX_ROW_COUNT] @ axes).double()
    targets = targets[:MAX_ROW_COUNT].double()
    targets = (targets - targets.mean(0)) @ compute_principal_axes(targets, MAX_TARGET_AXIS_COUNT)
    projection = torch.eye(axes.shape[1], dtype=torch.float64)
    for _ in range(ITERATION_COUNT):
        projection = normalise_projection(projection, components)
        points = components @ projection / LENGTH_SCALE
        distances = torch.cdist(points, points)
        coefficients = solve_kernel_ridge(compute_matern_kernel(distances), targets, PENALTY)
        slopes = (-distances).exp()  # the kernel's derivative over the distance, negated
        outer_product = torch.zeros_like(projection)
        for column in coefficients.T:
            gradients = slopes @ (column[:, None] * points) - (slopes @ column)[:, None] * points
            gradients = gradients @ projection.T
            outer_product += gradients.T @ gradients
        eigenvalues, eigenvectors = torch.linalg.eigh(outer_product)
        relative_eigenvalues = eigenvalues.clamp(min=0) / eigenvalues.max().clamp(min=1e-30)
        stretches = (relative_eigenvalues + MIN_RELATIVE_EIGENVALUE) ** STRETCH_EXPONENT
        projection = eigenvectors * stretches
    return normalise_projection(axes @ projection[:, -MAX_METRIC_AXIS_COUNT:].float(), inputs)
