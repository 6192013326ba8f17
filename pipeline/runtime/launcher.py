"""One run's sockets, driver processes and recording, from their start to their release."""

import math
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Any

import zmq

from vlip.calibration.registration.remote_clock import RemoteClock
from vlip.drivers.source_address import ZmqAddress, parse_source
from vlip.models.core.problem import CUSTOM_SENSOR_NAME
from vlip.models.utils.buffers import retain_freed_memory
from vlip.pipeline.inference.nodes import InferenceNode
from vlip.pipeline.keys import check_exposure, configure_curve_server, run_authenticator
from vlip.pipeline.runtime.batching import group_into_batches, open_stream_nodes
from vlip.pipeline.runtime.driver_monitor import launch_driver
from vlip.pipeline.runtime.driver_process import DriverConfig
from vlip.pipeline.runtime.event_loop import EventLoop
from vlip.pipeline.runtime.input import FusionInput, Input, subscribe_to_driver
from vlip.pipeline.runtime.output import Output
from vlip.pipeline.runtime.settings import (
    INFERENCE_SETTINGS,
    MOUNT_SETTINGS,
    STOP_WITH_STDIN_VARIABLE,
    Settings,
)
from vlip.pipeline.runtime.stream import SnapshotCallback, Stream
from vlip.pipeline.runtime.stream_plan import StreamPlan
from vlip.pipeline.sockets import Publisher, compute_queue_length, open_socket

if TYPE_CHECKING:
    from vlip.pipeline.runtime.fusion.frame_input import FusionFeeder
    from vlip.pipeline.runtime.recording import LiveRecorder

# The simulators of a large rig run at a low priority, or they would starve the launcher.
LARGE_RIG_STREAM_COUNT = 16
LARGE_RIG_SIMULATOR_NICENESS = 15
FLOAT32_BYTES = 4

Report = dict[str, Any]


@dataclass
class Launcher:
    """Starts inputs and runs streams. `resources` releases what it opens, in reverse order."""

    settings: Settings
    resources: ExitStack
    context: zmq.Context
    publisher: Publisher
    stop: Event
    is_rig: bool
    stream_count: int
    epoch_ns: int  # Unix time minus the monotonic clock: all of a run's time stamps use it

    def open_input(self, plan: StreamPlan) -> Input:
        """Connect to the user's driver, or start a driver process."""
        if plan.member_names:
            return FusionInput()
        settings = plan.settings
        address = parse_source(str(settings.source))
        if isinstance(address, ZmqAddress):
            subscription = subscribe_to_driver(
                self.context,
                address,
                stream=plan.name,
                accepts_any_topic=plan.name == CUSTOM_SENSOR_NAME or settings.name is not None,
                frame_bytes=_get_frame_bytes(plan),
            )
            return self.resources.enter_context(subscription)
        is_large_rig = self.stream_count >= LARGE_RIG_STREAM_COUNT
        config = DriverConfig(
            source=str(settings.source),
            stream_name=plan.name,
            speed=settings.speed,
            seed=settings.seed,
            spec_json=plan.spec.to_json() if plan.spec else None,
            device_arguments=plan.device_arguments,
            wait_for_device=self.is_rig,
            simulator_niceness=LARGE_RIG_SIMULATOR_NICENESS if is_large_rig else 0,
            time_origin_s=plan.time_origin_s,
            viewpoint=plan.viewpoint,
        )
        return self.start_driver(config)

    def start_driver(self, config: DriverConfig) -> Input:
        """Start a driver process, whose time stamps use the clock of this run."""
        config = replace(config, epoch_ns=self.epoch_ns)
        return self.resources.enter_context(launch_driver(self.context, config))

    def run(
        self,
        plans: Sequence[StreamPlan],
        inputs: Sequence[Input],
        on_snapshot: SnapshotCallback,
        is_replay: bool = False,
    ) -> Report:
        """Run the streams to their end. Returns the last health report, by stream for a rig."""
        retain_freed_memory()
        nodes = open_stream_nodes(plans)
        events = self._listen_for_events()
        recorder = self._open_recorder(plans, nodes)
        streams: list[Stream] = []
        for plan, input in zip(plans, inputs, strict=True):
            has_remote_clock = self.is_rig and not is_replay and plan.origin == "zmq"
            clock = RemoteClock(self.epoch_ns) if has_remote_clock else None
            output = Output(self.publisher, recorder, plan.name)
            if plan.combines_posteriors:
                from vlip.pipeline.runtime.fusion.fused_stream import FusedStream

                members = _find_members(plan, streams)
                streams.append(FusedStream(plan, input, output, on_snapshot, members))
            else:
                streams.append(
                    Stream(plan, input, nodes.get(plan.name), output, on_snapshot, clock)
                )
        may_skip = not is_replay and self.settings.speed > 0
        batches = group_into_batches(streams, may_skip)
        feeders = [] if is_replay else _create_feeders(streams)
        self._wait_for_subscriber(streams)
        with closing(recorder) if recorder else nullcontext():
            EventLoop(batches, self.publisher, recorder, events, feeders).run(self.stop)
        self._raise_failure(streams, recorder)
        reports = {stream.name: stream.snapshot.health for stream in streams}
        return reports if self.is_rig else reports[plans[0].name]

    def republish(self, input: Input) -> Report:
        """Publish the messages of `input` as they are, with no inference."""
        self._wait_for_subscriber([])
        input.start()
        frame_count = 0
        max_frame_count = self.settings.frames or math.inf
        while not (input.has_ended or self.stop.is_set() or frame_count >= max_frame_count):
            messages = input.receive(max_count=1)
            for topic, payload in messages:
                self.publisher.update_subscriptions()
                self.publisher.send(topic, payload)
                if topic.startswith(b"frame/"):  # a frame is recorded after its answers
                    frame_count += 1
            if not messages:
                input.check_health()
        return {"frames": frame_count}

    def _listen_for_events(self) -> deque[bytes]:
        if not self.settings.events:
            return deque()
        from vlip.pipeline.runtime.events import listen_for_events

        listener = listen_for_events(self.context, self.settings, self.epoch_ns)
        return self.resources.enter_context(listener)

    def _wait_for_subscriber(self, streams: Sequence[Stream]) -> None:
        if self.settings.wait_for_subscriber:
            for stream in streams:
                stream.on_snapshot(replace(stream.snapshot, status="waiting for a subscriber"))
            self.publisher.wait_for_subscriber()
        for stream in streams:
            stream.on_snapshot(stream.snapshot)

    def _open_recorder(
        self, plans: Sequence[StreamPlan], nodes: Mapping[str, InferenceNode]
    ) -> "LiveRecorder | None":
        if self.settings.record is None:
            return None
        from vlip.drivers.sessions.header import (
            FUSED_STREAMS_KEY,
            JOINED_STREAMS_KEY,
            RecordedStream,
        )
        from vlip.models.utils.outputs import lock_output
        from vlip.pipeline.runtime.recording import LiveRecorder

        recorded_streams: dict[str, RecordedStream] = {}
        for plan in plans:
            metadata = {name: getattr(plan.settings, name) for name in INFERENCE_SETTINGS}
            metadata |= {"stream": plan.name, "origin": plan.origin, "pace": plan.stamp_speed}
            if plan.settings.is_mounted:
                metadata |= {name: getattr(plan.settings, name) for name in MOUNT_SETTINGS}
            if self.is_rig and plan.spec:
                metadata["rate_hz"] = plan.spec.frame_spec.rate_hz
            model = plan.model
            if plan.combines_posteriors:
                metadata[FUSED_STREAMS_KEY] = plan.member_names
                model = recorded_streams[plan.member_names[0]].model  # it describes the targets
            elif plan.member_names:
                metadata[JOINED_STREAMS_KEY] = plan.member_names
            if plan.name in nodes:
                metadata["backend"] = nodes[plan.name].executor.name
                metadata["kernels"] = nodes[plan.name].executor.fused_parts
            elif plan.spec:
                metadata |= plan.spec.to_metadata()
            recorded_streams[plan.name] = RecordedStream(metadata, model)
        path = Path(self.settings.record)
        self.resources.enter_context(lock_output(path))
        if self.settings.overwrite:
            path.unlink(missing_ok=True)
        return LiveRecorder(path.open("xb"), recorded_streams, self.is_rig, self.settings.meta)

    def _raise_failure(self, streams: Sequence[Stream], recorder: "LiveRecorder | None") -> None:
        path = Path(self.settings.record or "")
        for stream in streams:
            if stream.failure:
                if recorder and not any(other.health.counts["frames"] for other in streams):
                    path.unlink(missing_ok=True)  # so that the corrected command can use its name
                prefix = f"the stream {stream.name} failed: " if self.is_rig else ""
                raise ValueError(prefix + stream.failure)
        if recorder and recorder.failure:
            raise OSError(
                f"the recording {path} is incomplete ({recorder.failure}); free some disk space"
            )


@contextmanager
def open_launcher(
    settings: Settings, plans: Sequence[StreamPlan], is_rig: bool, stop: Event | None
) -> Iterator[Launcher]:
    """Bind the publisher, and yield a launcher whose `stop` is also set by SIGINT and SIGTERM.

    The port is bound before any model loads, so that waiting subscribers get the first frame.
    """
    check_exposure(settings.bind, settings.keys, settings.open)
    stop = stop or Event()
    with zmq.Context() as context, ExitStack() as resources:
        resources.enter_context(run_authenticator(context, settings.keys))
        socket = resources.enter_context(open_socket(context, zmq.XPUB))
        max_message_bytes = max(map(_get_max_message_bytes, plans), default=0)
        socket.sndhwm = compute_queue_length(max_message_bytes)
        configure_curve_server(socket, settings.keys)
        publisher = Publisher(socket, settings.bind, is_lossless=settings.speed == 0, stop=stop)
        resources.callback(publisher.close)
        if threading.current_thread() is threading.main_thread():
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                previous_handler = signal.signal(signal_number, lambda *_: stop.set())
                resources.callback(signal.signal, signal_number, previous_handler)
        if os.environ.pop(STOP_WITH_STDIN_VARIABLE, None):
            threading.Thread(target=_stop_with_stdin, args=[stop], daemon=True).start()
        epoch_ns = time.time_ns() - time.monotonic_ns()
        yield Launcher(settings, resources, context, publisher, stop, is_rig, len(plans), epoch_ns)


def _find_members(plan: StreamPlan, streams: Sequence[Stream]) -> list[Stream]:
    streams_by_name = {stream.name: stream for stream in streams}
    return [streams_by_name[name] for name in plan.member_names]


def _create_feeders(streams: Sequence[Stream]) -> list["FusionFeeder"]:
    fused_streams = [stream for stream in streams if stream.plan.member_names]
    if not fused_streams:
        return []
    from vlip.pipeline.runtime.fusion.frame_input import FusionFeeder

    return [FusionFeeder(stream, _find_members(stream.plan, streams)) for stream in fused_streams]


def _stop_with_stdin(stop: Event) -> None:
    os.read(0, 1)  # returns when standard input closes
    stop.set()


def _get_frame_bytes(plan: StreamPlan) -> int:
    return FLOAT32_BYTES * math.prod(plan.spec.frame_spec.real_shape) if plan.spec else 0


def _get_max_message_bytes(plan: StreamPlan) -> int:
    if plan.spec is None:
        return 0
    sample_bytes = FLOAT32_BYTES * plan.settings.samples * len(plan.spec.space)
    return max(_get_frame_bytes(plan), sample_bytes)
