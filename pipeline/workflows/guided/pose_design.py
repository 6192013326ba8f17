"""Space-filling designs in the unit cube, in an order that is quick to perform."""

import numpy as np

SWAP_TRIALS_PER_VALUE = 30
MAX_SWAP_TRIALS = 10_000
PASS_COUNT = 4  # even, so that the forward and the backward passes balance
REVERSAL_TRIALS = 10_000
TREND_DEGREE = 2
CORRELATION_WEIGHT = 3  # a correlation of 0.1 costs as much as 3% of the initial path


def build_design(point_count: int, dimension: int, seed: int) -> np.ndarray:
    """Return a Latin hypercube (point_count, dimension) with a low centred L2 discrepancy.

    Each column holds `point_count` evenly spaced levels from 0 to 1. The path through the rows is
    short, and no column follows a linear or a quadratic trend in the row index, as a drift would.
    """
    rng = np.random.default_rng(seed)
    ranks = rng.permuted(np.tile(np.arange(point_count)[:, None], dimension), axis=0)
    cell_centres = (ranks + 0.5) / point_count
    _reduce_discrepancy(cell_centres, rng)
    points = (cell_centres * point_count - 0.5).round() / (point_count - 1)
    return _improve_order(points[_order_in_passes(points)], rng)


def _order_in_passes(points: np.ndarray) -> np.ndarray:
    """Return the indices of `points` (N, D) as `PASS_COUNT` passes along one short path.

    Each pass takes every `PASS_COUNT`th point of the path, so it covers the whole space, and the
    passes alternate in direction.
    """
    path = _find_short_path(points)
    passes = [path[index::PASS_COUNT][:: -1 if index % 2 else 1] for index in range(PASS_COUNT)]
    return np.concatenate(passes)


def _improve_order(points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Reverse random runs of rows (2-opt), and keep each reversal that lowers the cost.

    The cost is the path's length plus the squared correlations of the columns with trends in time.
    """
    times = np.linspace(-1, 1, len(points))
    trends = np.linalg.qr(np.vander(times, TREND_DEGREE + 1, increasing=True)).Q[:, 1:].T
    trends /= np.linalg.norm(points[:, 0] - 0.5)  # every column has the same levels
    initial_length = _compute_path_length(points)

    def compute_cost(ordered_points: np.ndarray) -> float:
        penalty = CORRELATION_WEIGHT * np.square(trends @ ordered_points).sum()
        return _compute_path_length(ordered_points) / initial_length + penalty

    cost = compute_cost(points)
    for start, stop in np.sort(rng.integers(len(points) + 1, size=(REVERSAL_TRIALS, 2))):
        candidate = points.copy()
        candidate[start:stop] = points[start:stop][::-1]
        if (candidate_cost := compute_cost(candidate)) < cost:
            points = candidate
            cost = candidate_cost
    return points


def _compute_path_length(points: np.ndarray) -> float:
    return np.linalg.norm(points[1:] - points[:-1], axis=1).sum()


def _reduce_discrepancy(points: np.ndarray, rng: np.random.Generator) -> None:
    """Swap random pairs of values within a column, in place, and keep each swap that helps."""
    point_count, dimension = points.shape
    if dimension == 1:
        return
    for _ in range(min(SWAP_TRIALS_PER_VALUE * points.size, MAX_SWAP_TRIALS)):
        rows = rng.choice(point_count, 2, replace=False)
        column = rng.integers(dimension)
        previous_cost = _compute_discrepancy_terms(points, rows)
        points[rows, column] = points[rows[::-1], column]
        if _compute_discrepancy_terms(points, rows) > previous_cost:
            points[rows, column] = points[rows[::-1], column]


def _compute_discrepancy_terms(points: np.ndarray, rows: np.ndarray) -> float:
    """Return the terms of the squared centred L2 discrepancy that involve `rows`, times N²."""
    radii = abs(points - 0.5)
    single_terms = (1 + radii[rows] / 2 - radii[rows] ** 2 / 2).prod(axis=1)
    distances = abs(points[rows, None] - points)
    pair_terms = (1 + (radii[rows, None] + radii - distances) / 2).prod(axis=2)
    return 2 * pair_terms.sum() - pair_terms[:, rows].sum() - 2 * len(points) * single_terms.sum()


def _find_short_path(points: np.ndarray) -> np.ndarray:
    """Return the nearest-neighbour path through `points`, from the one nearest to the origin."""
    is_visited = np.zeros(len(points), bool)
    position = np.zeros(points.shape[1])
    path = []
    for _ in points:
        distances = np.linalg.norm(points - position, axis=1)
        index = np.where(is_visited, np.inf, distances).argmin()
        is_visited[index] = True
        position = points[index]
        path.append(index)
    return np.array(path)
