"""Grouping streams into batches that share an executor, and running each batch."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from vlip.pipeline.backends import Executor, ExecutorSpec, choose_backend
from vlip.pipeline.inference.nodes import InferenceNode, open_nodes
from vlip.pipeline.runtime.stream import Stream
from vlip.pipeline.runtime.stream_plan import StreamPlan

MIN_BATCH_SIZE = 8  # fewer streams seldom have frames waiting at once
MAX_UNBATCHED_RATE_HZ = 600  # the total frame rate that one core sustains without batching
MAX_BATCHED_SAMPLE_VALUES = 1 << 14  # samples × targets; past this, a shared run saves nothing
BATCHED_BACKLOG_FRAMES = 8  # each stream in a batch waits for the runs of the others
# An unbatched stream may lag by one frame period. Beyond four streams, they share four periods.
MAX_BACKLOG_FRAMES = 1
MIN_BACKLOG_FRAMES = 0.25
TOTAL_BACKLOG_FRAMES = 4
COST_SMOOTHING = 0.2  # the weight of the newest value in the moving average


class StreamBatch:
    """One or more streams whose frames share each run of `executor`, or one stream with no model.

    When answering its queue would take longer than `max_backlog_s`, a stream skips to its newest
    frame.
    """

    def __init__(self, streams: Sequence[Stream], max_backlog_s: float) -> None:
        self.streams = streams
        self.executor = streams[0].node.executor if streams[0].node else None
        self._max_backlog_s = max_backlog_s
        self._run_cost_s = 0.0

    def process_queues(self) -> int:
        """Answer every queued frame, one per stream and run. Returns the number of runs."""
        streams = [stream for stream in self.streams if stream.queue]
        run_count = 0
        while streams:
            streams = [
                stream for stream in streams if stream.dequeue_frame(self._is_behind(stream))
            ]
            if not streams:
                break
            if self.executor:
                self._run_executor(self.executor, streams)
            for stream in streams:
                stream.finish_frame()
            run_count += 1
        return run_count

    def record_cost(self, run_cost_s: float) -> None:
        """Update the moving average of the processor time that one run takes."""
        self._run_cost_s += COST_SMOOTHING * (run_cost_s - self._run_cost_s)

    def _is_behind(self, stream: Stream) -> bool:
        return len(stream.queue) * self._run_cost_s > self._max_backlog_s

    def _run_executor(self, executor: Executor, streams: Sequence[Stream]) -> None:
        for stream in streams:
            assert stream.node
            stream.node.stage_frame(stream.frame)
        executor.run_summary()
        for stream in streams:
            stream.publish_summary()
        if hasattr(os, "sched_yield"):
            os.sched_yield()  # ZeroMQ's thread may be waiting for this core, to send the summary
        needs_samples = False
        for stream in streams:
            assert stream.node and stream.result_publisher
            if stream.result_publisher.needs_samples():
                stream.node.stage_noise()
                needs_samples = True
        if needs_samples:
            executor.run_sampler()


def open_stream_nodes(plans: Sequence[StreamPlan]) -> dict[str, InferenceNode]:
    """Return the node of each stream that has a model, by the stream's name.

    The settings alone decide which nodes share an executor, so a replay rounds as its run did.
    """
    specs: dict[tuple, ExecutorSpec] = {}
    groups = defaultdict(list)
    for plan in plans:
        if plan.model:
            spec = ExecutorSpec(
                plan.model,
                plan.settings.samples,
                plan.settings.level,
                allowed_kernels=plan.allowed_kernels,
            )
            backend = choose_backend(plan.settings.backend, spec)
            key = (
                plan.model.digest,
                backend,
                spec.sample_count,
                spec.level,
                spec.allowed_kernels,
                bool(plan.member_names),
            )
            specs[key] = spec
            groups[key].append(plan)
    nodes: dict[str, InferenceNode] = {}
    for key, group in groups.items():
        batches = [group] if _should_batch(specs[key], len(group)) else [[plan] for plan in group]
        for batch in batches:
            spec = replace(specs[key], batch_size=len(batch))
            seeds = [plan.settings.seed for plan in batch]
            batch_nodes = open_nodes(batch[0].settings.backend, spec, seeds)
            for plan, node in zip(batch, batch_nodes, strict=True):
                node.stamp_speed = plan.stamp_speed
                nodes[plan.name] = node
    return nodes


def group_into_batches(streams: Sequence[Stream], may_skip: bool) -> list[StreamBatch]:
    """Group `streams` by executor. Unless `may_skip`, the backlog is unlimited."""
    groups = defaultdict(list)
    for stream in streams:
        groups[stream.node.executor if stream.node else stream].append(stream)
    batches = []
    for group in groups.values():
        node = group[0].node
        if node is None or not may_skip:
            backlog_frames = math.inf
        elif len(group) > 1:
            backlog_frames = BATCHED_BACKLOG_FRAMES
        else:
            frames_per_stream = TOTAL_BACKLOG_FRAMES / len(streams)
            backlog_frames = min(max(frames_per_stream, MIN_BACKLOG_FRAMES), MAX_BACKLOG_FRAMES)
        rate_hz = node.model.spec.frame_spec.rate_hz if node else 1
        batches.append(StreamBatch(group, max_backlog_s=backlog_frames / rate_hz))
    return batches


def _should_batch(spec: ExecutorSpec, stream_count: int) -> bool:
    model_spec = spec.model.spec
    return (
        spec.model.supports_batching
        and stream_count >= MIN_BATCH_SIZE
        and stream_count * model_spec.frame_spec.rate_hz > MAX_UNBATCHED_RATE_HZ
        and spec.sample_count * len(model_spec.space) <= MAX_BATCHED_SAMPLE_VALUES
    )
