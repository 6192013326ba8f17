"""Finding the rows that are not independent, in pairs that have no `sequence` to say so.

Near copies of one pose on both sides of a split would make a model look far better than it is.
"""

import logging
from dataclasses import replace

import numpy as np

from vlip.models.core.problem import ModelSpec
from vlip.models.core.task import Task
from vlip.models.data.lazy_arrays import PermutedArray
from vlip.models.data.pairs import Pairs

logger = logging.getLogger(__name__)

MAX_TARGET_VALUE_COUNT = 1 << 24  # larger tables of targets are not examined
MIN_POSE_COUNT = 10  # fewer distinct values are levels, at which new frames will be too
MIN_REPEATED_FRACTION = 0.5  # of the distinct poses

# The spacing is the typical distance from a row's targets to those of the nearest distant row.
MIN_SEGMENT_COUNT = 20  # a row is distant if it is further away than one such segment
SPACING_QUERY_COUNT = 200
MAX_CORRELATED_STEP = 0.5  # in spacings; a longer step starts a new pose
MAX_POSE_EXTENT = 4  # in spacings


def group_dependent_rows(spec: ModelSpec, pairs: Pairs) -> Pairs:
    """Return `pairs` with one sequence for each pose, if they repeat poses or move slowly.

    They are unchanged if they have sequences or independent rows, or if `spec` is no regression.
    """
    is_too_large = len(pairs) * pairs.targets.shape[1] > MAX_TARGET_VALUE_COUNT
    if spec.task is not Task.REGRESSION or pairs.sequence_ids is not None or is_too_large:
        return pairs
    targets = pairs.targets[pairs.row_indices]
    targets = np.where(np.isnan(targets), np.nanmean(targets) if targets.size else 0, targets)
    pose_indices = _find_repeated_poses(targets)
    if pose_indices is None:
        pose_indices = _find_correlated_runs(targets)
    if pose_indices is None:
        return pairs

    group_ids = None if pairs.group_ids is None else pairs.group_ids[pairs.row_indices]
    if group_ids is not None:  # a pose that two groups share is two sequences
        group_indices = np.unique_inverse(group_ids).inverse_indices
        pose_indices = group_indices * (pose_indices.max() + 1) + pose_indices
    order = np.argsort(pose_indices, kind="stable")
    grouped_pairs = replace(
        pairs,
        frames=PermutedArray(pairs.frames, pairs.row_indices[order]),
        targets=PermutedArray(pairs.targets, pairs.row_indices[order]),
        sequence_ids=pose_indices[order],
        group_ids=None if group_ids is None else group_ids[order],
        row_indices=np.arange(len(pairs)),
        sequences_are_poses=True,
    )
    logger.warning(
        "The %d pairs show %d poses, so the frames of each pose count as one pair",
        len(pairs),
        grouped_pairs.sequence_count,
    )
    return grouped_pairs


def _find_repeated_poses(targets: np.ndarray) -> np.ndarray | None:
    """Return each row's pose, numbered in order of appearance, if most poses have several rows."""
    _, first_rows, inverse, counts = np.unique(
        targets, axis=0, return_index=True, return_inverse=True, return_counts=True
    )
    if len(counts) < MIN_POSE_COUNT or np.mean(counts > 1) < MIN_REPEATED_FRACTION:
        return None
    return first_rows.argsort().argsort()[inverse]


def _find_correlated_runs(targets: np.ndarray) -> np.ndarray | None:
    """Return each row's run of similar targets, if successive rows are unusually close.

    A sorted table or a single sweep has close neighbours too, but so will every new pose.
    """
    targets = targets[:, np.ptp(targets, axis=0) > 0].astype(float)
    changes = np.diff(targets, axis=0)
    is_sorted = (changes >= 0).all(axis=0) | (changes <= 0).all(axis=0)
    max_run_length = len(targets) // MIN_SEGMENT_COUNT
    if max_run_length < 2 or not targets.size or is_sorted.any():
        return None
    points = targets / targets.std(axis=0)
    steps = np.linalg.norm(np.diff(points, axis=0), axis=1)
    spacing = _estimate_spacing(points, max_run_length)
    if np.median(steps) >= MAX_CORRELATED_STEP * spacing:
        return None

    is_start = np.append(False, steps > MAX_CORRELATED_STEP * spacing)
    start_row = 0
    for row in range(1, len(points)):
        is_start[row] |= row - start_row >= max_run_length or (
            np.linalg.norm(points[row] - points[start_row]) > MAX_POSE_EXTENT * spacing
        )
        if is_start[row]:
            start_row = row
    return is_start.cumsum()


def _estimate_spacing(points: np.ndarray, min_row_distance: int) -> float:
    """Return the median distance to the nearest point that is `min_row_distance` rows away."""
    query_rows = np.linspace(0, len(points) - 1, SPACING_QUERY_COUNT).astype(int)
    squared_norms = np.square(points).sum(axis=1)
    distances = []
    for row in query_rows:
        squared_distances = squared_norms - 2 * points @ points[row] + squared_norms[row]
        squared_distances[max(row - min_row_distance, 0) : row + min_row_distance + 1] = np.inf
        distances.append(np.sqrt(max(squared_distances.min(), 0)))
    return float(np.median(distances))
