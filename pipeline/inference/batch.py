"""Inference on stored frames, with several in each run of the executor."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from vlip.models.core.problem import ModelSpec
from vlip.pipeline.backends import ExecutorSpec, open_executor
from vlip.pipeline.backends.base import PSEUDO_MAXIMUM_INDEX, RANDOM_SAMPLE_SLICE
from vlip.pipeline.inference.frame_status import (
    FrameMonitor,
    get_frozen_frame_count,
    get_max_outlier_run,
)
from vlip.pipeline.inference.geometry import Geometry
from vlip.pipeline.inference.nodes import InferenceNode, create_noise_source
from vlip.pipeline.inference.posterior import Posterior
from vlip.pipeline.inference.results import FrameStatuses, Job, Results, ResultWriter


@dataclass(frozen=True)
class _Segment:
    """The rows of a job that one node handles. Those before `result_start` are only history."""

    node: InferenceNode
    warm_up_start: int
    result_start: int
    end: int


def get_max_warm_up_count(spec: ModelSpec) -> int:
    """Return how many earlier frames can affect a frame's answer or its status."""
    return max(_get_history_span(spec), get_frozen_frame_count(spec))


class BatchInference:
    """Computes the answers that a stream would give, one job at a time. It is not thread-safe."""

    def __init__(self, backend: str, spec: ExecutorSpec, seed: int) -> None:
        self._executor = open_executor(backend, spec)
        self._model_spec = spec.model.spec
        self._geometry = Geometry(spec.model.spec)
        self._noise_source = create_noise_source(self._executor, seed)
        self._posterior = Posterior(self._executor, slice(None))
        self._executor.step.noise[:, PSEUDO_MAXIMUM_INDEX] = 0
        self._nodes: list[InferenceNode] = []
        if self._model_spec.history_length > 1:
            self._nodes = [
                InferenceNode(self._executor, batch_index, self._noise_source)
                for batch_index in range(spec.batch_size)
            ]

    def __call__(self, job: Job) -> Results:
        """Return the arrays that `vlip infer` writes, with NaN where a frame has no pose."""
        statuses = FrameStatuses(len(job.frames) - job.warm_up_count)
        writer = ResultWriter(self._posterior, self._geometry, statuses)
        with np.errstate(over="ignore", invalid="ignore"):  # invalid frames have any values
            if self._nodes:
                self._run_segments(job, writer)
            else:
                self._run_independent_frames(job, writer)
        return writer.build_results(job)

    def _run_independent_frames(self, job: Job, writer: ResultWriter) -> None:
        """Run a model with no history, whose batches are consecutive frames of the job."""
        monitor = FrameMonitor(self._executor.spec.model)
        starts_sequence = np.append(True, job.sequence[1:] != job.sequence[:-1]).tolist()
        frame_buffers = list(self._executor.step.frame)
        batch_size = len(frame_buffers)
        warm_up_start = self._find_warm_up_start(job, job.warm_up_count)
        for batch_start in range(warm_up_start, len(job.frames), batch_size):
            rows = range(batch_start, min(batch_start + batch_size, len(job.frames)))
            self._run_batch(job, rows)
            signals = self._executor.summary.signals.tolist()
            for row, frame, frame_signals in zip(rows, frame_buffers, signals, strict=False):
                if starts_sequence[row]:
                    monitor.reset()
                monitor.classify(frame, frame_signals)
                if row >= job.warm_up_count:
                    writer.statuses.copy_status(row - job.warm_up_count, monitor)
            if rows.stop > job.warm_up_count:
                result_start = max(batch_start, job.warm_up_count)
                writer.add_posteriors(
                    rows=slice(result_start - job.warm_up_count, rows.stop - job.warm_up_count),
                    batch_indices=slice(result_start - batch_start, len(rows)),
                    history_lengths=1,
                )

    def _run_batch(self, job: Job, rows: range) -> None:
        """Run the summary and the sampler on `rows` of `job`, at the start of the batch."""
        step = self._executor.step
        frames = job.frames[rows.start : rows.stop]
        seqs = range(job.first_seq + rows.start, job.first_seq + rows.stop)
        step.frame[: len(rows)] = self._model_spec.frame_spec.to_real(frames)
        step.noise[: len(rows), RANDOM_SAMPLE_SLICE] = self._noise_source.get_batch_noise(seqs)
        self._executor.run_summary()
        self._executor.run_sampler()

    def _run_segments(self, job: Job, writer: ResultWriter) -> None:
        """Run a model with history, for which each node steps through one segment of the job."""
        segments = self._split_into_segments(job)
        for node in self._nodes:
            node.reset_history()
        # The segments' results all start at offset 0, so that no warm-up step runs the sampler.
        start_offset = min(segment.warm_up_start - segment.result_start for segment in segments)
        end_offset = max(segment.end - segment.result_start for segment in segments)
        for offset in range(start_offset, end_offset):
            rows_by_batch_index = {}
            for batch_index, segment in enumerate(segments):
                row = segment.result_start + offset
                if segment.warm_up_start <= row < segment.end:
                    rows_by_batch_index[batch_index] = row
                    segment.node.stage_frame(job.get_frame(row))
            active_nodes = [self._nodes[batch_index] for batch_index in rows_by_batch_index]
            self._executor.run_summary()
            for node in active_nodes:
                node.classify_frame()
            if offset >= 0:
                result_rows = [row - job.warm_up_count for row in rows_by_batch_index.values()]
                self._write_node_results(list(rows_by_batch_index), result_rows, writer)
            for node in active_nodes:
                node.update_history()

    def _write_node_results(
        self, batch_indices: list[int], rows: list[int], writer: ResultWriter
    ) -> None:
        for batch_index, row in zip(batch_indices, rows, strict=True):
            node = self._nodes[batch_index]
            node.stage_noise()
            writer.statuses.copy_status(row, node.monitor)
        self._executor.run_sampler()
        history_lengths = np.array([node.monitor.history_length for node in self._nodes])
        is_full_batch = len(batch_indices) == len(self._nodes)
        selection = slice(None) if is_full_batch else batch_indices  # a slice saves a copy
        writer.add_posteriors(rows, selection, history_lengths)

    def _split_into_segments(self, job: Job) -> list[_Segment]:
        """Return one segment for each node, in order. With few frames, some are empty.

        A recurrent model has no warm-up, so each of its segments starts with a sequence.
        """
        edges = np.linspace(job.warm_up_count, len(job.frames), len(self._nodes) + 1)
        if self._model_spec.is_recurrent:
            boundaries = np.concatenate([[0], job.find_sequence_starts(), [len(job.frames)]])
            edges = boundaries[abs(boundaries - edges[:, None]).argmin(axis=1)]
        segments = []
        for node, (result_start, end) in zip(self._nodes, pairwise(map(int, edges)), strict=True):
            warm_up_start = result_start
            if result_start < end:
                warm_up_start = self._find_warm_up_start(job, result_start)
            segments.append(_Segment(node, warm_up_start, result_start, end))
        return segments

    def _find_warm_up_start(self, job: Job, row: int) -> int:
        """Return the earliest row that affects `row`: as history, or as a frozen frame."""
        history_span = _get_history_span(self._model_spec)
        earliest_row = max(row - get_max_warm_up_count(self._model_spec), 0)
        start_row = row
        while start_row > earliest_row and job.sequence[start_row - 1] == job.sequence[row]:
            is_repeat = job.frames[start_row - 1].tobytes() == job.frames[row].tobytes()
            if row - start_row >= history_span and not is_repeat:
                break
            start_row -= 1
        return start_row


def _get_history_span(spec: ModelSpec) -> int:
    """Return the number of earlier frames in a history, plus the outliers that it may skip."""
    return spec.history_length - 1 + get_max_outlier_run(spec)
