"""One live stream: its queue of messages, the frame in progress, and its health."""

import math
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from vlip.calibration.registration.remote_clock import RemoteClock
from vlip.drivers.messages import (
    EVENT_TOPIC,
    TRUTH_KIND,
    Frame,
    FrameBuffer,
    RawMessage,
    pack_message,
    split_truth,
    unpack_frame,
)
from vlip.pipeline.inference.frame_status import Status
from vlip.pipeline.inference.nodes import InferenceNode
from vlip.pipeline.inference.payloads import Payload
from vlip.pipeline.runtime.frame_decoder import FrameDecoder
from vlip.pipeline.runtime.health import Health
from vlip.pipeline.runtime.input import ExternalInput, Input
from vlip.pipeline.runtime.output import SKIPPED, Output, ResultPublisher
from vlip.pipeline.runtime.stream_plan import StreamPlan

SNAPSHOT_INTERVAL_S = 0.2


@dataclass
class Snapshot:
    """What a display shows of a stream. The stream updates it in place."""

    title: str
    names: tuple[str, ...]
    units: tuple[str, ...]
    level: float
    status: str = "waiting for frames"
    rows: list[tuple[float, float, float]] = field(default_factory=list)  # value, lower, upper
    health: dict[str, Any] = field(default_factory=dict)
    name: str = ""


SnapshotCallback = Callable[[Snapshot], None]


class Stream:
    """Passes each queued frame through `dequeue_frame`, `publish_summary` and `finish_frame`.

    With no `node`, it only publishes and records its frames. It repairs the time stamps of a
    user's driver and, with a `clock`, converts them from another host's clock.

    Attributes:
        observers: Each is called with every answered frame, and its `truth` payload if any.
    """

    def __init__(
        self,
        plan: StreamPlan,
        input: Input,
        node: InferenceNode | None,
        output: Output,
        on_snapshot: SnapshotCallback,
        clock: RemoteClock | None = None,
    ) -> None:
        self.plan = plan
        self.name = plan.name
        self.observers: list[Callable[[Frame, bytes | None], None]] = []
        self.input = input
        self.node = node
        self.output = output
        self._mount = plan.create_mount()
        self.result_publisher = None
        if node:
            self.result_publisher = ResultPublisher(
                output, node, plan.origin, self._mount, is_fused=bool(plan.member_names)
            )
        self.on_snapshot = on_snapshot
        self.snapshot = _create_snapshot(plan, node, output.publisher.endpoint)
        self.health = Health()
        self.failure = ""
        self.queue: deque[RawMessage] = deque()
        self.received_at = 0.0  # when the queued messages arrived, by `time.perf_counter`
        self.frame = Frame(0, 0, None)  # the frame in progress
        self._payload = b""
        self._replayed_truth: bytes | None = None
        self._may_embed_truth = plan.is_played or bool(plan.member_names)
        self._buffer = FrameBuffer(node.input) if node else None
        self._decoder = None
        if isinstance(input, ExternalInput):
            rate_hz = plan.spec.frame_spec.rate_hz if plan.spec else None
            # Events and the other streams of a rig are in Unix time.
            keeps_origin = clock is None and not (plan.settings.events or plan.settings.config)
            self._decoder = FrameDecoder(
                input.opened_at, rate_hz, self._buffer, clock, keeps_origin=keeps_origin
            )
        self._max_frame_count = plan.settings.frames or math.inf
        self._skips_next_frame = False
        self._next_snapshot_at = -math.inf

    @property
    def is_finished(self) -> bool:
        """Whether the frame limit is reached, the input has ended, or the stream has failed."""
        has_all_frames = self.health.counts["frames"] >= self._max_frame_count
        return has_all_frames or self.input.has_ended or bool(self.failure)

    def dequeue_frame(self, skips_backlog: bool) -> bool:
        """Handle queued messages up to the next frame to answer, which becomes `frame`.

        With `skips_backlog`, that is the newest frame. Returns False if there is none.
        """
        topics = self.output.topics
        while self.queue:
            remaining_count = self._max_frame_count - self.health.counts["frames"]
            if remaining_count < 1 or self.failure:
                self.queue.clear()
                break
            topic, payload = self.queue.popleft()
            if topic == topics["frame"]:
                if not self._decode_frame(payload):
                    continue
                is_stale = skips_backlog and bool(self.queue) and remaining_count > 1
                if not (is_stale or self._skips_next_frame):
                    return True
                self._skip_frame()
            elif topic == topics[SKIPPED]:  # only in a replay
                self._skips_next_frame = True
            elif topic == topics[TRUTH_KIND]:  # only in a replay, just before its frame
                self._replayed_truth = payload
            elif topic == topics[EVENT_TOPIC]:  # only in a replay
                self.output.send(EVENT_TOPIC, payload)
            else:
                self.health.record_foreign_message(f"the topic must be frame/{self.name}")
        return False

    def publish_summary(self) -> None:
        """Classify the frame, and publish the answers that need no samples."""
        assert self.node and self.result_publisher
        self.node.classify_frame()
        self.result_publisher.publish_summary(self.frame)

    def finish_frame(self) -> None:
        """Publish the remaining answers, any truth and the frame itself, and update the history."""
        if self.node and self.result_publisher:
            self.result_publisher.publish_samples(self.frame)
            self.node.update_history()
            is_invalid = self.node.monitor.status is Status.INVALID
        else:
            is_invalid = self.frame.data is None
        self._complete_frame(is_invalid, time.perf_counter())

    def publish_health(self, recording_state: str | None) -> None:
        """Publish a `health` message. `recording_state` is None if nothing is being recorded."""
        state = self.input.state
        if self._decoder:
            state = state._replace(time_repair=self._decoder.clock.repair)
        if self.failure:
            state = state._replace(driver="failed", detail=self.failure)
        report = self.health.flush_report()
        report["backend"] = self.node.executor.name if self.node else None
        report |= state._asdict()
        report["restarts"] = self.input.restart_count
        report["recording"] = recording_state
        report |= self._build_extra_health()
        self.output.send("health", pack_message(self.health.last_seq, self.health.last_t, **report))
        self.snapshot.health = report
        self.on_snapshot(self.snapshot)

    def _build_extra_health(self) -> dict[str, Any]:
        return self._mount.health_fields if self._mount else {}

    def _complete_frame(self, is_invalid: bool, now: float) -> None:
        self.health.record_answer(is_invalid, now - self.received_at)
        truth = self._forward_frame()
        for observer in self.observers:
            observer(self.frame, truth)
        self._update_snapshot(now)

    def _decode_frame(self, payload: bytes) -> bool:
        """Make `payload` the frame in progress, or count it as foreign and return False."""
        try:
            if self._decoder:
                decoded = self._decoder.decode_frame(payload, self.received_at, len(self.queue))
                self.frame, self._payload = decoded
            elif frame := unpack_frame(payload, buffer=self._buffer):
                self.frame = frame
                self._payload = payload
            else:
                raise ValueError("a recorded frame has no valid v, seq and t")
        except ValueError as error:
            self.health.record_foreign_message(str(error))
            return False
        return True

    def _skip_frame(self) -> None:
        self._skips_next_frame = False
        self.health.counts["skipped"] += 1
        self.output.record_skip(self.frame)
        self._forward_frame()

    def _forward_frame(self) -> bytes | None:
        """Publish the frame after any truth, and return the payload of that truth."""
        output = self.output
        payload = self._payload
        truth = None
        if self._may_embed_truth and (
            self.observers or output.is_needed("frame") or output.is_needed(TRUTH_KIND)
        ):
            payload, truth = split_truth(payload)
            if truth and self._mount:
                truth = self._mount.transform_truth(truth)
        if truth := truth or self._replayed_truth:
            output.send(TRUTH_KIND, truth)
            self._replayed_truth = None
        output.send("frame", payload)
        self.health.record_frame(self.frame)
        return truth

    def _update_snapshot(self, now: float) -> None:
        self.snapshot.status = self._describe_status()
        if self.snapshot.names and now > self._next_snapshot_at:
            self._next_snapshot_at = now + SNAPSHOT_INTERVAL_S
            self.snapshot.rows = self._list_rows()
            self.on_snapshot(self.snapshot)

    def _describe_status(self) -> str:
        if self.node is None:
            return "frames only"
        monitor = self.node.monitor
        return f"{monitor.status}: {monitor.reason}" if monitor.reason else monitor.status

    def _list_rows(self) -> list[tuple[float, float, float]]:
        assert self.node and self.result_publisher
        if self._mount:
            return list_rows(self.result_publisher.pose, self.result_publisher.uncertainty)
        columns = self.node.posterior.get_pose_interval() if self.node.monitor.has_pose else ()
        return list(zip(*(column.tolist() for column in columns), strict=True))


def list_rows(pose: Payload, uncertainty: Payload) -> list[tuple[float, float, float]]:
    """Return `Snapshot.rows` for the payloads of one frame."""
    if pose["value"] is None:
        return []
    return list(zip(pose["value"], uncertainty["lower"], uncertainty["upper"], strict=True))


def _create_snapshot(plan: StreamPlan, node: InferenceNode | None, endpoint: str) -> Snapshot:
    source = f"{plan.settings.source} (SIMULATED)" if plan.origin == "sim" else plan.settings.source
    title = f"{plan.name} from {source} on {endpoint}"
    level = plan.settings.level
    if node:
        title += f", back end {node.executor.name}"
        if node.executor.fused_parts:
            title += " with a fused kernel"
        if node.executor.selection_reason:
            title += f" ({node.executor.selection_reason})"
    elif not plan.combines_posteriors:
        return Snapshot(f"{title}, with no model", (), (), level, name=plan.name)
    assert plan.spec
    pose = plan.spec.space.pose_space
    return Snapshot(title, pose.names, pose.units, level, name=plan.name)
