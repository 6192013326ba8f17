"""Training batches, from a dataset in memory or from a pool of recently generated chunks."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from itertools import count
from typing import override

import numpy as np
import torch

from vlip.models.core.problem import LabelledSequence, ModelSpec
from vlip.models.networks.batch import Batch
from vlip.models.networks.encoders.front_end import FrontEnd
from vlip.models.scored_values import compute_scored_values
from vlip.models.utils.parallel import WorkerPool

# Independent streams of random numbers for one seed. `vlip simulate` uses stream 0.
TRAINING_RNG_STREAM = 1
CALIBRATION_RNG_STREAM = 2
STATUS_RNG_STREAM = 3
INITIAL_CHUNK_COUNT = 4  # in the pool at the first step

# A recurrent model also trains on sequences with dropped frames, and on long windows.
DROPPED_FRAME_SEQUENCE_FRACTION = 0.25
MAX_DROP_PROBABILITY = 0.15
MAX_DROPPED_RUN_FRACTION = 0.25  # of the history length; a longer gap resets the state
LONG_WINDOW_PROBABILITY = 0.08
LONG_WINDOW_FACTOR = 5

BatchIterator = Generator[Batch, None, None]
BatchIteratorFactory = Callable[[int], BatchIterator]  # its argument is the first step


def build_sequence_batch(
    spec: ModelSpec,
    front_end: FrontEnd,
    sequence: LabelledSequence,
    rng: np.random.Generator | None = None,
) -> Batch:
    """Return the batch for one `sequence`. With `rng`, a recurrent model's may lack some frames."""
    if not spec.is_recurrent:
        return Batch.from_sequence(sequence, front_end, spec.frame_spec)
    frame_count = len(sequence.targets)
    anomaly_mask = sequence.anomaly_mask
    if anomaly_mask is None:
        anomaly_mask = np.zeros((frame_count, len(spec.anomalies)))
    scored_values = compute_scored_values(spec, sequence.targets)
    auxiliary_targets = np.hstack([scored_values[:, len(spec.space) :], anomaly_mask])
    rows = np.arange(frame_count)
    if rng and rng.random() < DROPPED_FRAME_SEQUENCE_FRACTION:
        rows = _sample_received_rows(frame_count, spec.history_length, rng)
        sequence = type(sequence)(*(array[rows] for array in sequence[:3]))
    return Batch.from_sequence(sequence, front_end, spec.frame_spec)._replace(
        auxiliary_targets=torch.tensor(auxiliary_targets[rows], dtype=torch.float32),
        skipped_counts=torch.tensor(np.diff(rows, prepend=-1) - 1),
    )


def _sample_received_rows(
    frame_count: int, history_length: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the indices that remain after dropping single frames and one run of frames."""
    keep_mask = rng.random(frame_count) > rng.uniform(0, MAX_DROP_PROBABILITY)
    run_start = rng.integers(frame_count)
    run_length = round(rng.uniform(0, MAX_DROPPED_RUN_FRACTION * history_length))
    keep_mask[run_start : run_start + run_length] = False
    keep_mask[0] = True
    return np.flatnonzero(keep_mask)


@dataclass(frozen=True)
class ChunkSampler:
    """Generates chunks of `chunk_size` rows. A chunk depends only on `seed` and its index."""

    sample_batch: Callable[[np.random.Generator], Batch]
    chunk_size: int
    seed: int

    def __call__(self, chunk_index: int) -> list[np.ndarray]:
        """Return a chunk, as one array for each field of `Batch`."""
        rng = np.random.default_rng([self.seed, TRAINING_RNG_STREAM, chunk_index])
        batches: list[Batch] = []
        with torch.no_grad():
            while sum(batch.row_count for batch in batches) < self.chunk_size:
                batches.append(self.sample_batch(rng))
        columns = Batch.concatenate(batches).columns
        return [column[: self.chunk_size].cpu().numpy() for column in columns]


@dataclass(frozen=True)
class WindowBatcher:
    """Builds batches on `device`, of `window_count` random windows of `window_length` rows."""

    window_count: int
    window_length: int
    device: str

    def iterate_from_memory(self, dataset: Batch, first_step: int) -> BatchIterator:
        """Yield batches of windows from `dataset`, indefinitely."""
        dataset = dataset.to(self.device)
        while True:
            yield self._sample_batch(dataset, dataset.row_count)

    def iterate_from_pool(
        self,
        first_step: int,
        *,
        chunk_sampler: ChunkSampler,
        reuse_factor: float,
        pool_bytes: int,
        workers: WorkerPool,
    ) -> BatchIterator:
        """Yield batches of windows from a ring buffer of the latest chunks, indefinitely.

        The buffer's contents depend only on the step, so a resumed run gets the same batches.

        Args:
            first_step: The step of the first batch.
            chunk_sampler: Generates the chunks.
            reuse_factor: How many times, on average, a row appears in a batch.
            pool_bytes: The size of the buffer. It holds at least `INITIAL_CHUNK_COUNT` chunks.
            workers: The processes that run `chunk_sampler`.
        """
        chunk_size = chunk_sampler.chunk_size
        pool, slot_count = self._allocate_pool(chunk_sampler(0), pool_bytes)

        def count_required_chunks(step: int) -> int:
            used_row_count = step * self.window_count * self.window_length
            return INITIAL_CHUNK_COUNT + int(used_row_count / (reuse_factor * chunk_size))

        next_chunk_index = max(0, count_required_chunks(first_step) - slot_count)
        with closing(workers.map(chunk_sampler, count(next_chunk_index))) as chunks:
            for step in count(first_step):
                while next_chunk_index < count_required_chunks(step):
                    slot_index = next_chunk_index % slot_count
                    for column, values in zip(pool.columns, next(chunks), strict=True):
                        slots = column.view(slot_count, *values.shape)
                        slots[slot_index] = torch.from_numpy(values)
                    next_chunk_index += 1
                valid_row_count = min(next_chunk_index, slot_count) * chunk_size
                yield self._sample_batch(pool, valid_row_count)

    def _sample_batch(self, rows: Batch, valid_row_count: int) -> Batch:
        return rows.sample_windows(self.window_count, self.window_length, valid_row_count)

    def _allocate_pool(self, chunk: list[np.ndarray], pool_bytes: int) -> tuple[Batch, int]:
        """Return an uninitialised buffer for chunks like `chunk`, and how many it holds."""
        chunk_bytes = sum(column.nbytes for column in chunk)
        slot_count = max(INITIAL_CHUNK_COUNT, pool_bytes // chunk_bytes)
        columns = []
        for column in map(torch.from_numpy, chunk):
            shape = (slot_count * len(column), *column.shape[1:])
            columns.append(column.new_empty(shape, device=self.device))
        return Batch(*columns), slot_count


class RecurrentWindowBatcher(WindowBatcher):
    """Builds batches of unbroken windows. A few have longer ones, so that a state stays stable."""

    @override
    def _sample_batch(self, rows: Batch, valid_row_count: int) -> Batch:
        factor = LONG_WINDOW_FACTOR if torch.rand(()) < LONG_WINDOW_PROBABILITY else 1
        window_count = max(1, round(self.window_count / factor))
        return rows.sample_unbroken_windows(
            window_count, factor * self.window_length, valid_row_count
        )


def iterate_concatenated_batches(
    iterate_first: BatchIteratorFactory, iterate_second: BatchIteratorFactory, first_step: int
) -> BatchIterator:
    """Yield one batch from each of two sources, concatenated."""
    with (
        closing(iterate_first(first_step)) as first_batches,
        closing(iterate_second(first_step)) as second_batches,
    ):
        yield from map(Batch.concatenate, zip(first_batches, second_batches, strict=True))
