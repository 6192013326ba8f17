"""`vlip infer`: compute the posterior of every frame of a file, in parallel."""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from vlip.drivers.arrays.chunked_arrays import Block, ChunkedArrays
from vlip.drivers.arrays.named_arrays import ArraySource
from vlip.drivers.source import Source
from vlip.drivers.tables.column_rules import ColumnOption
from vlip.models.deployment.model_file import Model
from vlip.models.utils.buffers import retain_freed_memory
from vlip.models.utils.parallel import (
    WorkerPool,
    choose_worker_count,
    get_cpu_count,
    map_in_threads,
)
from vlip.pipeline.backends import ExecutorSpec, choose_backend
from vlip.pipeline.inference.batch import BatchInference, get_max_warm_up_count
from vlip.pipeline.inference.geometry import Geometry
from vlip.pipeline.inference.motion import BlockFilter, needs_filter
from vlip.pipeline.inference.results import Job
from vlip.pipeline.inference.sequential import DeferredSampler, SequentialSummariser, SummarisedJob
from vlip.pipeline.workflows.interactive.frames import open_model_input
from vlip.pipeline.workflows.interactive.results import InferenceResult
from vlip.pipeline.workflows.progress import ProgressCallback, ignore_progress, track_progress

MAX_THREAD_COUNT = 4  # with more CPUs than this, processes are faster than threads
# Inference needs this many times more frames than simulation to amortise a worker's start-up.
WORKER_THRESHOLD_FACTOR = 10
MAX_JOB_VALUE_COUNT = 3 << 22  # in the frames and samples of one job
MIN_JOB_FRAME_COUNT = 16
MAX_JOB_FRAME_COUNT = 4096
# A recurrent model's job runs as a batch if that has this fraction of its rows in use.
MIN_BATCH_UTILISATION = 0.6

type JobMapper = Callable[[Iterable[Job | SummarisedJob]], Iterator[Block]]


@dataclass(frozen=True, kw_only=True)
class BatchLimits:
    """Upper limits on the batch of one run of an executor."""

    max_value_count: int  # in the frames and samples
    max_independent_frame_count: int
    max_segment_count: int  # of a time series; each segment must first warm up its history


# A batch on the CPU must fit in the caches.
CPU_LIMITS = BatchLimits(
    max_value_count=1 << 16, max_independent_frame_count=64, max_segment_count=12
)
GPU_LIMITS = BatchLimits(
    max_value_count=1 << 22, max_independent_frame_count=1024, max_segment_count=64
)


def infer(
    frames: ArraySource | ArrayLike,
    *,
    sensor: str | None = None,
    profile: str | Path | None = None,
    column: ColumnOption = None,
    model: str | Path | Model | None = None,
    backend: str = "auto",
    samples: int = 128,
    level: float = 0.9,
    seed: int = 0,
    workers: int | None = None,
    cluster: str | None = None,
    progress: ProgressCallback = ignore_progress,
) -> InferenceResult:
    """Compute the posterior of each frame.

    Args:
        frames: One frame, an array of independent frames along its first axis, a path, or a
            mapping with `frames`. A time series needs `times` or `sequence` in its mapping.
        sensor: The name of the built-in sensor whose shipped model is used.
        profile: The hardware settings of `sensor`: a TOML file, a recording, or the name of a
            shipped profile.
        column: The roles of a table's columns, as "NAME=ROLE" or by name; see `docs/files.md`.
        model: A model or its path. By default it is the one that the frames were recorded with,
            or the shipped model that matches them.
        backend: "auto", "tensorrt", "cuda" or "cpu".
        samples: The number of posterior samples for each frame.
        level: The nominal coverage of each interval or prediction set.
        seed: The random seed of the samples. The results do not depend on `workers` or `cluster`.
        workers: The number of worker processes; 0 uses one thread of this process. By default
            threads or processes are chosen from the CPU count and the frame count.
        cluster: The address of a Dask scheduler to use in place of local workers.
        progress: Called with the completed frame count and the total frame count.

    Returns:
        A dict of the arrays that `vlip infer` writes, such as `status`, `mean`, `lower`, `upper`,
        `velocity` and `samples`, with a row for each frame. For one frame they have no such axis.
        A frame that has no pose gets NaN.
    """
    model, source, is_single_frame = open_model_input(
        frames, sensor=sensor, profile=profile, model=model, column=column
    )
    inference = Inference(model, backend=backend, samples=samples, level=level, seed=seed)
    chunks = _build_chunks(inference, source, workers, cluster, progress)
    result = InferenceResult(chunks.to_dict(), model.spec.space, level)
    if is_single_frame:
        result |= {name: rows[0] for name, rows in result.items() if name not in chunks.metadata}
    return result


def infer_chunks(
    frames: ArraySource,
    *,
    sensor: str | None,
    profile: str | Path | None,
    model: str | Path | Model | None,
    backend: str,
    samples: int,
    level: float,
    seed: int,
    workers: int | None,
    cluster: str | None,
    progress: ProgressCallback,
    column: ColumnOption = None,
) -> ChunkedArrays:
    """Return the results of `infer` lazily, so that they need not fit in memory."""
    model, source, _ = open_model_input(
        frames, sensor=sensor, profile=profile, model=model, column=column
    )
    inference = Inference(model, backend=backend, samples=samples, level=level, seed=seed)
    return _build_chunks(inference, source, workers, cluster, progress)


def _build_chunks(
    inference: "Inference",
    source: Source,
    workers: int | None,
    cluster: str | None,
    progress: ProgressCallback,
) -> ChunkedArrays:
    model = inference.model
    blocks = inference.iter_chunks(source, workers, cluster)
    pose_space = model.spec.space.pose_space
    metadata = {"names": pose_space.names, "units": pose_space.units}
    return ChunkedArrays(
        track_progress(blocks, source.frame_count, progress),
        metadata=metadata | Geometry(model.spec).get_metadata(),
        row_count=source.frame_count,
    )


@dataclass(frozen=True)
class Inference:
    """A model with the settings of `infer`, which can be pickled and sent to workers.

    The workers' jobs are independent of each other, so the results do not depend on which worker
    runs each. What carries a state from one job to the next runs in the calling process.
    """

    model: Model
    backend: str = "auto"
    samples: int = 128
    level: float = 0.9
    seed: int = 0

    def __call__(self, job: Job | SummarisedJob, storage: threading.local | None = None) -> Block:
        """Compute `job`. A `storage` keeps each thread's executors between jobs."""
        spec = self.build_spec()
        stages = vars(storage or threading.local())

        def get_stage[Stage](stage_class: Callable[..., Stage], *arguments: str) -> Stage:
            name = stage_class.__name__
            if name not in stages:
                stages[name] = stage_class(*arguments, spec, self.seed)
            return stages[name]

        if isinstance(job, Job):
            if not self.model.spec.is_recurrent or _fills_batch(job, spec.batch_size):
                return get_stage(BatchInference, self.backend)(job)
            job = get_stage(SequentialSummariser)(job)
        return get_stage(DeferredSampler)(job)

    def iter_chunks(
        self, source: Source, worker_count: int | None = None, cluster: str | None = None
    ) -> Iterator[Block]:
        """Return the results for `source` in order. `infer` documents the other arguments."""
        is_on_cpu = self._is_on_cpu()  # also validates the settings, before any work is done
        retain_freed_memory()
        job_frame_count = MAX_JOB_VALUE_COUNT // self._count_values_per_frame()
        job_frame_count = min(max(job_frame_count, MIN_JOB_FRAME_COUNT), MAX_JOB_FRAME_COUNT)

        process_count = worker_count or 0
        if worker_count is None and not cluster and is_on_cpu:
            process_count = _choose_process_count(source)
        map_jobs: JobMapper
        if process_count or cluster:
            map_jobs = partial(WorkerPool(process_count, cluster).map, self)
        else:
            has_one_job = (source.frame_count or math.inf) <= job_frame_count
            if worker_count == 0 or has_one_job or not is_on_cpu:
                thread_count = 1
            else:
                thread_count = min(get_cpu_count(), MAX_THREAD_COUNT)
            run_job = partial(self, storage=threading.local())
            map_jobs = partial(map_in_threads, run_job, thread_count=thread_count)

        jobs = _read_jobs(source, job_frame_count)
        if self.model.spec.is_recurrent:
            return self._run_recurrent_jobs(jobs, map_jobs, source.frame_count)
        return self._run_overlapping_jobs(jobs, map_jobs)

    def _run_overlapping_jobs(self, jobs: Iterable[Job], map_jobs: JobMapper) -> Iterator[Block]:
        """Run a model with a finite history, and then filter its poses in order."""
        spec = self.model.spec
        block_filter = BlockFilter(self.model, self.level) if needs_filter(spec) else None
        timelines = deque[tuple[np.ndarray, np.ndarray]]()

        def iter_jobs() -> Iterator[Job]:
            for job in jobs:
                times = job.times
                if times is None:
                    seqs = job.first_seq + np.arange(len(job.frames))
                    times = seqs / spec.frame_spec.rate_hz
                timelines.append((times, job.sequence))
                yield job

        for block in map_jobs(_prepend_warm_up(iter_jobs(), get_max_warm_up_count(spec))):
            times, sequence = timelines.popleft()
            results = dict(block)
            if block_filter:
                results |= block_filter(block, times, sequence)
                del results["pose_scale"]
            yield results

    def _run_recurrent_jobs(
        self, jobs: Iterable[Job], map_jobs: JobMapper, frame_count: int | None
    ) -> Iterator[Block]:
        """Give the workers each job's whole sequences, and summarise those that span jobs here."""
        get_summariser = cache(partial(SequentialSummariser, self.build_spec(), self.seed))

        def iter_jobs() -> Iterator[Job | SummarisedJob]:
            previous_sequence = None
            for job in jobs:
                row_count = len(job.frames)
                boundaries = [0, *job.find_sequence_starts().tolist(), row_count]
                is_last = job.first_seq + row_count == frame_count
                start = boundaries[1] if job.sequence[0] == previous_sequence else 0
                end = row_count if is_last else max(boundaries[-2], start)
                previous_sequence = job.sequence[-1]
                if start:
                    yield get_summariser()(job.select_rows(0, start), continues_sequence=True)
                if start < end:
                    yield job.select_rows(start, end)
                if end < row_count:
                    yield get_summariser()(job.select_rows(end, row_count))

        return map_jobs(iter_jobs())

    def build_spec(self) -> ExecutorSpec:
        """Return the executor's spec, with the batch size that suits its back end."""
        limits = CPU_LIMITS if self._is_on_cpu() else GPU_LIMITS
        if not self.model.supports_batching:
            max_batch_size = 1
        elif self.model.spec.history_length > 1:
            max_batch_size = limits.max_segment_count
        else:
            max_batch_size = limits.max_independent_frame_count
        batch_size = limits.max_value_count // self._count_values_per_frame()
        batch_size = min(max(batch_size, 1), max_batch_size)
        return ExecutorSpec(self.model, self.samples, self.level, batch_size)

    def _is_on_cpu(self) -> bool:
        spec = ExecutorSpec(self.model, self.samples, self.level)
        return choose_backend(self.backend, spec) == "cpu"

    def _count_values_per_frame(self) -> int:
        spec = self.model.spec
        return math.prod(spec.frame_spec.real_shape) + self.samples * len(spec.space)


def _choose_process_count(source: Source) -> int:
    """Return the number of worker processes for `source`, or 0 if threads are faster."""
    if get_cpu_count() <= MAX_THREAD_COUNT:
        return 0
    return choose_worker_count((source.frame_count or 0) // WORKER_THRESHOLD_FACTOR)


def _fills_batch(job: Job, batch_size: int) -> bool:
    """Return whether the sequences of `job` are short enough to keep a batch of them busy."""
    longest_length = np.diff(job.find_sequence_starts(), prepend=0, append=len(job.frames)).max()
    step_count = max(longest_length, len(job.frames) / batch_size + longest_length / 2)
    return batch_size > 1 and len(job.frames) >= MIN_BATCH_UTILISATION * batch_size * step_count


def _read_jobs(source: Source, frame_count: int) -> Iterator[Job]:
    """Yield jobs of `frame_count` frames, with no warm-up."""
    seq = 0
    for block in source.iter_blocks(frame_count):
        yield Job(seq, block["frames"], block["sequence"], block.get("times"))
        seq += len(block["frames"])


def _prepend_warm_up(jobs: Iterable[Job], max_warm_up_count: int) -> Iterator[Job]:
    """If a job starts within a sequence, prepend up to `max_warm_up_count` frames of that."""
    previous_job: Job | None = None
    for first_seq, frames, sequence, times, _ in jobs:
        warm_up_count = 0
        if previous_job:
            continued_count = _count_trailing_matches(previous_job.sequence, sequence[0])
            warm_up_count = min(continued_count, max_warm_up_count)
        if previous_job and warm_up_count:
            frames = np.concatenate([previous_job.frames[-warm_up_count:], frames])
            sequence = np.concatenate([previous_job.sequence[-warm_up_count:], sequence])
            if times is not None and previous_job.times is not None:
                times = np.concatenate([previous_job.times[-warm_up_count:], times])
        previous_job = Job(first_seq - warm_up_count, frames, sequence, times, warm_up_count)
        yield previous_job


def _count_trailing_matches(values: np.ndarray, value: object) -> int:
    """Return the number of consecutive items at the end of `values` that equal `value`."""
    is_different = values[::-1] != value
    return int(is_different.argmax()) if is_different.any() else len(values)
