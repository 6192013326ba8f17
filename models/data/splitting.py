"""Splitting pairs into training, validation and calibration sets, without leakage."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from vlip.models.data.pairs import Pairs, compute_run_indices

MIN_PAIR_COUNT = 20
INDEPENDENT_FRAMES_PER_HISTORY = 5  # the effective sample size of one history of frames

# The calibration set. Coverage varies less the larger it is, so it is a third of a small data set.
CALIBRATION_FRACTION = 0.35
POOLED_CALIBRATION_FRACTION = 0.1
LONG_SERIES_CALIBRATION_FRACTION = 0.2
LONG_SERIES_PAIR_COUNT = 1000
MIN_CALIBRATION_PAIR_COUNT = 10  # independent pairs; the default level of 0.9 needs 9
# The calibration set is capped at the larger of the next two sizes, and at the third.
SUFFICIENT_CALIBRATION_HISTORY_COUNT = 400
SUFFICIENT_CALIBRATION_FRACTION = 0.05
MAX_CALIBRATION_PAIR_COUNT = 20_000
# The frames of a group err together, so of many groups, calibration takes several.
MANY_GROUP_COUNT = 13
CALIBRATION_GROUP_COUNT = 8
MAX_CALIBRATION_GROUP_FRACTION = 0.25

# The validation set, which is held out from the remaining pairs.
VALIDATION_FRACTION = 0.12
MAX_VALIDATION_HISTORY_COUNT = 700

# The random search for a hold-out set.
MAX_SPLIT_ATTEMPTS = 20
FRACTION_TOLERANCE = 0.1  # relative to the requested fraction
MAX_LABEL_PATTERN_COUNT = 16
MIN_REMAINING_LABEL_COUNT = 5
MIN_SEQUENCE_COUNT = 10  # with fewer sequences, they are cut into segments
MIN_SEGMENT_COUNT = 6

# The segments of `find_unit_indices`.
UNIT_HISTORY_COUNT = 8
MAX_SEGMENT_UNIT_COUNT = 100
MIN_UNIT_GROUP_COUNT = 3


class DataSplit(NamedTuple):
    """Three disjoint selections of the same pairs."""

    training: Pairs
    validation: Pairs
    calibration: Pairs

    @classmethod
    def from_training(cls, pairs: Pairs) -> "DataSplit":
        """Return a split that trains on all of `pairs`."""
        no_pairs = replace(pairs, row_indices=pairs.row_indices[:0])
        return cls(pairs, no_pairs, no_pairs)

    def merge_validation_into_training(self) -> "DataSplit":
        """Return a split that also trains on the validation rows, and has no validation set."""
        row_indices = np.concatenate([self.training.row_indices, self.validation.row_indices])
        return DataSplit(
            training=replace(self.training, row_indices=np.sort(row_indices)),
            validation=replace(self.validation, row_indices=row_indices[:0]),
            calibration=self.calibration,
        )


def estimate_correlation_length(history_length: int, pairs: Pairs | None = None) -> float:
    """Return how many consecutive frames count as one sample, since their errors are correlated."""
    if pairs and pairs.has_static_poses:
        return len(pairs) / pairs.sequence_count
    return max(1, history_length / INDEPENDENT_FRAMES_PER_HISTORY)


def find_unit_indices(pairs: Pairs, history_length: int) -> np.ndarray:
    """Return for each row the smallest unit that can be held out without near copies in training.

    That is an independent row, a pose, or a segment of a time series.
    """
    if pairs.sequence_ids is None or pairs.has_static_poses:
        return pairs.sequence_indices
    length = max(UNIT_HISTORY_COUNT * history_length, len(pairs) // MAX_SEGMENT_UNIT_COUNT)
    length = max(min(length, len(pairs) // (2 * MIN_SEQUENCE_COUNT)), 1)
    return compute_run_indices(pairs.sequence_indices + np.arange(len(pairs)) // length)


def find_coarsest_units(pairs: Pairs, history_length: int) -> np.ndarray:
    """Return each row's group if there are several, or else the result of `find_unit_indices`."""
    if pairs.group_ids is not None:
        groups, group_indices = np.unique_inverse(pairs.group_ids[pairs.row_indices])
        if len(groups) >= MIN_UNIT_GROUP_COUNT:
            return group_indices
    return find_unit_indices(pairs, history_length)


def split_pairs(
    pairs: Pairs, history_length: int, rng: Generator, is_pooled: bool = False
) -> DataSplit:
    """Split `pairs` at random, keeping each group or sequence in one set where possible.

    Args:
        pairs: At least `MIN_PAIR_COUNT` pairs.
        history_length: The number of frames that one answer of the model depends on.
        rng: The source of the random choices.
        is_pooled: Whether calibration pools all values of a row, so that it needs fewer rows.
    """
    pair_count = len(pairs)
    if pair_count < MIN_PAIR_COUNT:
        raise ValueError(f"fitting needs at least {MIN_PAIR_COUNT} pairs; got {pair_count}")
    label_mask = np.ones((pair_count, 1), bool) if is_pooled else _compute_label_mask(pairs)

    correlation_length = estimate_correlation_length(history_length, pairs)
    min_calibration_count = min(MIN_CALIBRATION_PAIR_COUNT * correlation_length, pair_count / 2)
    calibration_count = _choose_calibration_count(pair_count, history_length, is_pooled)
    if pairs.group_ids is not None:
        group_count = len(np.unique(pairs.group_ids[pairs.row_indices]))
        if group_count >= MANY_GROUP_COUNT:
            fraction = min(CALIBRATION_GROUP_COUNT / group_count, MAX_CALIBRATION_GROUP_FRACTION)
            group_row_count = min(fraction * pair_count, MAX_CALIBRATION_PAIR_COUNT)
            calibration_count = max(calibration_count, group_row_count)
    is_calibration = _select_hold_out(
        pairs,
        label_mask,
        fraction=max(calibration_count, min_calibration_count) / pair_count,
        min_label_count=min_calibration_count,
        history_length=history_length,
        rng=rng,
    )

    remaining_pairs = pairs.select_rows(~is_calibration)
    max_validation_count = MAX_VALIDATION_HISTORY_COUNT * history_length
    is_validation = _select_hold_out(
        remaining_pairs,
        label_mask[~is_calibration],
        fraction=min(VALIDATION_FRACTION, max_validation_count / len(remaining_pairs)),
        min_label_count=1,
        history_length=history_length,
        rng=rng,
    )
    return DataSplit(
        training=remaining_pairs.select_rows(~is_validation),
        validation=remaining_pairs.select_rows(is_validation),
        calibration=pairs.select_rows(is_calibration),
    )


def _choose_calibration_count(pair_count: int, history_length: int, is_pooled: bool) -> float:
    if is_pooled:
        fraction = POOLED_CALIBRATION_FRACTION
    elif history_length > 1 and pair_count > LONG_SERIES_PAIR_COUNT:
        fraction = LONG_SERIES_CALIBRATION_FRACTION
    else:
        fraction = CALIBRATION_FRACTION
    sufficient_count = max(
        SUFFICIENT_CALIBRATION_HISTORY_COUNT * history_length,
        SUFFICIENT_CALIBRATION_FRACTION * pair_count,
    )
    return min(fraction * pair_count, sufficient_count, MAX_CALIBRATION_PAIR_COUNT)


def _compute_label_mask(pairs: Pairs) -> np.ndarray:
    """Return where there are labels, shape (N, P), for one target of each missing-label pattern."""
    is_labelled = ~np.isnan(pairs.targets[pairs.sample_subset().row_indices])
    _, column_indices = np.unique(is_labelled, axis=1, return_index=True)
    column_indices = column_indices[:MAX_LABEL_PATTERN_COUNT]
    return np.concatenate(
        [~np.isnan(pairs.targets[rows][:, column_indices]) for rows in pairs.chunk_row_indices]
    )


def _select_hold_out(
    pairs: Pairs,
    label_mask: np.ndarray,
    *,
    fraction: float,
    min_label_count: float,
    history_length: int,
    rng: Generator,
) -> np.ndarray:
    """Return a row mask that holds about `fraction` of the labels in each column of `label_mask`.

    The mask consists of complete units, from the coarsest partition that leaves enough labels on
    both sides. Each attempt shuffles the units, and evaluates every prefix of that order.
    """
    best_mask = np.zeros(len(pairs), bool)
    best_cost = np.inf
    for unit_indices in _list_partitions(pairs, history_length):
        label_counts = np.stack(
            [np.bincount(unit_indices, weights=column) for column in label_mask.T], axis=1
        )
        unit_count = len(label_counts)
        if unit_count < 2:
            continue
        for _ in range(MAX_SPLIT_ATTEMPTS):
            unit_order = rng.permutation(unit_count)
            costs = _compute_prefix_costs(label_counts[unit_order], fraction, min_label_count)
            if costs.min() < best_cost:
                best_cost = costs.min()
                best_mask = np.isin(unit_indices, unit_order[: costs.argmin() + 1])
            if best_cost < FRACTION_TOLERANCE * fraction:
                break
        if best_cost < 1:  # neither side is short of a label
            break
    return best_mask


def _compute_prefix_costs(
    label_counts: np.ndarray, fraction: float, min_label_count: float
) -> np.ndarray:
    """Return the cost of holding out the first 1 to U - 1 units, given `label_counts` (U, P).

    A cost is the largest error in `fraction`, plus the largest shortfall of labels.
    """
    total_counts = label_counts.sum(axis=0).clip(min=1)
    held_out_counts = label_counts.cumsum(axis=0)[:-1]
    remaining_counts = total_counts - held_out_counts
    min_remaining_count = min(min_label_count, MIN_REMAINING_LABEL_COUNT)
    held_out_shortfall = (min_label_count - held_out_counts).clip(min=0)
    remaining_shortfall = (min_remaining_count - remaining_counts).clip(min=0)
    fraction_error = abs(held_out_counts / total_counts - fraction)
    return fraction_error.max(axis=1) + (held_out_shortfall + remaining_shortfall).max(axis=1)


def _list_partitions(pairs: Pairs, history_length: int) -> list[np.ndarray]:
    """Return the unit index of each row, with groups, sequences and then segments as the units.

    Segments in different sets share no history, since a gap in the rows ends a sequence.
    """
    partitions = []
    if pairs.group_ids is not None:
        partitions.append(np.unique_inverse(pairs.group_ids[pairs.row_indices]).inverse_indices)

    # The frames of a static pose are near duplicates, so one sequence for each set is enough.
    min_sequence_count = len(DataSplit._fields) if pairs.has_static_poses else MIN_SEQUENCE_COUNT
    if pairs.sequence_count >= min_sequence_count:
        partitions.append(pairs.sequence_indices)

    preferred_length = min(2 * history_length, len(pairs) // MIN_SEGMENT_COUNT)
    segment_length = max(preferred_length, len(pairs) // (2 * MIN_SEQUENCE_COUNT), 1)
    block_indices = np.arange(len(pairs)) // segment_length
    partitions.append(compute_run_indices(pairs.sequence_indices + block_indices))
    return partitions
