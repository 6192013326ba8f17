"""Inference on stored frames for a model whose state lasts for a whole sequence.

The summaries must run in order, one frame at a time. The samples need only the summaries, so
another thread or process computes them, in batches. Both use the `cpu` back end.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vlip.pipeline.backends import ExecutorSpec
from vlip.pipeline.backends.base import PSEUDO_MAXIMUM_INDEX, RANDOM_SAMPLE_SLICE
from vlip.pipeline.backends.corrected import apply_correction
from vlip.pipeline.backends.cpu import CpuExecutor
from vlip.pipeline.inference.geometry import Geometry
from vlip.pipeline.inference.nodes import InferenceNode, create_noise_source
from vlip.pipeline.inference.posterior import Posterior
from vlip.pipeline.inference.results import FrameStatuses, Job, Results, ResultWriter


class SummarisedJob(NamedTuple):
    """A job whose summaries have run.

    Attributes:
        job: The job, with no data in its frames.
        statuses: The status of each frame.
        outputs: For each of `CpuExecutor.summary_buffers`, an array with a row for each frame.
    """

    job: Job
    statuses: FrameStatuses
    outputs: list[np.ndarray]


class SequentialSummariser:
    """Runs the node and the summary kernel of a stream. It is not thread-safe."""

    def __init__(self, spec: ExecutorSpec, seed: int) -> None:
        cpu_executor = CpuExecutor(replace(spec, batch_size=1))
        self._summary_buffers = cpu_executor.summary_buffers
        self._executor = apply_correction(cpu_executor)
        self._node = InferenceNode(self._executor, 0, create_noise_source(self._executor, seed))

    def __call__(self, job: Job, continues_sequence: bool = False) -> SummarisedJob:
        """Summarise `job`. With `continues_sequence`, it starts from the previous job's state."""
        node = self._node
        if not continues_sequence:
            node.reset_history()
        row_count = len(job.frames)
        statuses = FrameStatuses(row_count)
        sources = [buffer[0] for buffer in self._summary_buffers]
        outputs = [np.empty((row_count, *source.shape), source.dtype) for source in sources]
        copies = list(zip(outputs, sources, strict=True))
        with np.errstate(over="ignore", invalid="ignore"):  # invalid frames have any values
            for row in range(row_count):
                node.stage_frame(job.get_frame(row))
                self._executor.run_summary()
                node.classify_frame()
                node.update_history()
                statuses.copy_status(row, node.monitor)
                for output, source in copies:
                    output[row] = source
        return SummarisedJob(job._replace(frames=np.empty((row_count, 0))), statuses, outputs)


class DeferredSampler:
    """Completes summarised jobs. It is not thread-safe."""

    def __init__(self, spec: ExecutorSpec, seed: int) -> None:
        self._executor = CpuExecutor(spec)
        self._executor.step.noise[:, PSEUDO_MAXIMUM_INDEX] = 0
        self._noise_source = create_noise_source(self._executor, seed)
        self._posterior = Posterior(self._executor, slice(None))
        self._geometry = Geometry(spec.model.spec)

    def __call__(self, summarised_job: SummarisedJob) -> Results:
        """Return the arrays that `vlip infer` writes."""
        job, statuses, outputs = summarised_job
        executor = self._executor
        batch_size = executor.spec.batch_size
        writer = ResultWriter(self._posterior, self._geometry, statuses)
        with np.errstate(over="ignore", invalid="ignore"):
            for start in range(0, len(job.frames), batch_size):
                end = min(start + batch_size, len(job.frames))
                for buffer, output in zip(executor.summary_buffers, outputs, strict=True):
                    buffer[: end - start] = output[start:end]
                seqs = range(job.first_seq + start, job.first_seq + end)
                noise = self._noise_source.get_batch_noise(seqs)
                executor.step.noise[: end - start, RANDOM_SAMPLE_SLICE] = noise
                executor.run_sampler()
                writer.add_posteriors(slice(start, end), slice(end - start), history_lengths=0)
        return writer.build_results(job)
