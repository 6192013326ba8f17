"""Recorded frames with their true targets, in memory or on disk."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.random import Generator

from vlip.models.core.problem import LabelledSequence
from vlip.models.data.lazy_arrays import LazyArray

FLOAT32_BYTES = 4
ALL_ROWS = -1  # as the first of `Pairs.row_indices`, it selects every row

# A chunk is the rows that are read at once.
CHUNK_BYTES = 1 << 21
MIN_CHUNK_ROW_LIMIT = 256
MAX_CHUNK_ROW_LIMIT = 4096
INDEPENDENT_CHUNK_DIVISOR = 16  # chunks of independent rows are this many times shorter

# The default size of `Pairs.sample_subset`, and the number of blocks in a subset of sequences.
SUBSET_BYTES = 1 << 24
MIN_SUBSET_ROW_COUNT = 1000
SUBSET_BLOCK_COUNT = 20


def compute_run_indices(ids: np.ndarray) -> np.ndarray:
    """Return for each element of `ids` the index of its run of equal values, counted from 0."""
    return np.concatenate([[0], np.cumsum(ids[1:] != ids[:-1])])


@dataclass(frozen=True)
class Pairs:
    """A selection of rows from parallel arrays of frames and targets.

    Attributes:
        frames: Shape (N, ...).
        targets: The flat targets, shape (N, D), with NaN where a target has no label.
        sequence_ids: Shape (N,). Consecutive rows with equal ids are one time series. With None,
            all rows are independent.
        group_ids: Shape (N,). A split keeps the rows with equal ids together.
        row_indices: The selected rows, in ascending order. The default is all N.
        is_simulated: Whether the frames came from a simulator.
        sequences_are_poses: Whether each sequence counts as one pose, even if its targets vary.
    """

    frames: LazyArray
    targets: LazyArray
    sequence_ids: np.ndarray | None = None
    group_ids: np.ndarray | None = None
    row_indices: np.ndarray = field(default_factory=lambda: np.array([ALL_ROWS]))
    is_simulated: bool = False
    sequences_are_poses: bool = False

    def __post_init__(self) -> None:
        if len(self.row_indices) and self.row_indices[0] == ALL_ROWS:
            object.__setattr__(self, "row_indices", np.arange(self.frames.shape[0]))

    def __len__(self) -> int:
        return len(self.row_indices)

    @property
    def origin(self) -> str:
        """The source of the frames, as `Calibration.calibrated_on` names it."""
        return "simulation" if self.is_simulated else "recordings"

    @property
    def row_bytes(self) -> int:
        """The size of one frame and its targets, counting each value as a float32."""
        return FLOAT32_BYTES * (math.prod(self.frames.shape[1:]) + self.targets.shape[1])

    @cached_property
    def sequence_indices(self) -> np.ndarray:
        """The sequence of each selected row, from 0. An unselected row also ends a sequence."""
        if self.sequence_ids is None:
            return np.arange(len(self))
        run_indices = compute_run_indices(self.sequence_ids[self.row_indices])
        skipped_row_counts = self.row_indices - np.arange(len(self))
        return compute_run_indices(run_indices + skipped_row_counts)

    @property
    def sequence_count(self) -> int:
        """The number of sequences, which is that of the rows if they are independent."""
        return int(self.sequence_indices[-1]) + 1 if len(self) else 0

    @cached_property
    def chunk_row_indices(self) -> list[np.ndarray]:
        """The row indices of each chunk: part or all of one sequence, or some independent rows."""
        if not len(self):
            return []
        row_limit = CHUNK_BYTES // self.row_bytes
        row_limit = min(max(row_limit, MIN_CHUNK_ROW_LIMIT), MAX_CHUNK_ROW_LIMIT)
        if self.sequence_ids is None:
            return _split_evenly(self.row_indices, row_limit // INDEPENDENT_CHUNK_DIVISOR)
        sequence_starts = np.flatnonzero(np.diff(self.sequence_indices)) + 1
        chunks = []
        for sequence_rows in np.split(self.row_indices, sequence_starts):
            chunks += _split_evenly(sequence_rows, row_limit)
        return chunks

    @cached_property
    def has_static_poses(self) -> bool:
        """Whether the targets are constant within each sequence, as from `vlip collect`.

        Such pairs contain no motion to learn from.
        """
        if self.sequences_are_poses:
            return True
        subset = self.sample_subset()
        targets = subset.targets[subset.row_indices]
        continues_sequence = np.diff(subset.sequence_indices) == 0
        if not continues_sequence.any():
            return False
        later_targets = targets[1:][continues_sequence]
        earlier_targets = targets[:-1][continues_sequence]
        return np.array_equal(later_targets, earlier_targets, equal_nan=True)

    def select_rows(self, selection: np.ndarray) -> "Pairs":
        """Return the pairs at `selection`, a mask over or positions within `row_indices`."""
        return replace(self, row_indices=self.row_indices[selection])

    def read_rows(self, row_indices: np.ndarray) -> LabelledSequence:
        """Read the rows at `row_indices` of `frames` and `targets` into memory."""
        return LabelledSequence.from_arrays(self.frames[row_indices], self.targets[row_indices])

    def iterate_chunks(self) -> Iterator[LabelledSequence]:
        """Read the chunks one at a time, in order."""
        return map(self.read_rows, self.chunk_row_indices)

    def sample_chunk(self, rng: Generator) -> LabelledSequence:
        """Read one chunk, chosen uniformly at random."""
        chunk_index = rng.integers(len(self.chunk_row_indices))
        return self.read_rows(self.chunk_row_indices[chunk_index])

    def sample_subset(
        self, row_count: int | None = None, independent_rows: bool = False
    ) -> "Pairs":
        """Return a random subset with a fixed seed, or all pairs if there are few enough.

        Args:
            row_count: The approximate size of the subset. The default fills `SUBSET_BYTES`.
            independent_rows: Whether to sample single rows of a time series too, in place of
                contiguous blocks.
        """
        row_count = row_count or max(SUBSET_BYTES // self.row_bytes, MIN_SUBSET_ROW_COUNT)
        if len(self) <= row_count:
            return self
        rng = np.random.default_rng(0)
        if self.sequence_ids is None or independent_rows:
            positions = rng.choice(len(self), row_count, replace=False)
            return self.select_rows(np.sort(positions))
        block_length = max(row_count // SUBSET_BLOCK_COUNT, 1)
        block_indices = np.arange(len(self)) // block_length
        selected_blocks = rng.permutation(block_indices[-1] + 1)[:SUBSET_BLOCK_COUNT]
        return self.select_rows(np.isin(block_indices, selected_blocks))

    def select_labelled(self) -> "Pairs":
        """Return the pairs in which every target has a label."""
        if not len(self):
            return self
        masks = [np.isfinite(self.targets[rows]).all(axis=1) for rows in self.chunk_row_indices]
        return self.select_rows(np.concatenate(masks))


def _split_evenly(row_indices: np.ndarray, max_length: int) -> list[np.ndarray]:
    return np.array_split(row_indices, math.ceil(len(row_indices) / max_length))
