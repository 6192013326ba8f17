"""The one loop that serves all streams: receive, process, and maintain."""

import gc
import sys
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from threading import Event
from typing import TYPE_CHECKING

import zmq

from vlip.drivers.messages import EVENT_TOPIC
from vlip.pipeline.runtime.batching import StreamBatch
from vlip.pipeline.runtime.input import FusionInput, Input
from vlip.pipeline.runtime.stream import Stream
from vlip.pipeline.sockets import POLLIN, SOCKET_TIMEOUT_MS, Publisher

if TYPE_CHECKING:
    from vlip.pipeline.runtime.fusion.frame_input import FusionFeeder
    from vlip.pipeline.runtime.recording import LiveRecorder

INPUT_CHECK_INTERVAL_S = 0.1
HEALTH_INTERVAL_S = 1.0
WINDOWS_THREAD_TIME_TICK_S = 1 / 64


class EventLoop:
    """Serves every stream on one thread.

    A stream that fails reports that in its health, and the others continue.

    `events` holds the messages that other threads have received for the `event` topic. The
    `feeders` fill the queues of fused streams, whose `batches` must come last.
    """

    def __init__(
        self,
        batches: Sequence[StreamBatch],
        publisher: Publisher,
        recorder: "LiveRecorder | None",
        events: deque[bytes],
        feeders: Sequence["FusionFeeder"] = (),
    ) -> None:
        self._batches = [batch for batch in batches if not batch.streams[0].plan.member_names]
        self._fused_batches = batches[len(self._batches) :]
        self._feeders = feeders
        self._streams = [stream for batch in batches for stream in batch.streams]
        self._publisher = publisher
        self._recorder = recorder
        self._events = events
        streams_by_input = defaultdict[Input, dict[bytes, Stream]](dict)
        for stream in self._streams:
            if not isinstance(stream.input, FusionInput):
                streams_by_input[stream.input][stream.name.encode()] = stream
        self._active_inputs = dict(streams_by_input)
        self._inputs_by_socket = {input.socket: input for input in streams_by_input}
        self._poller = zmq.Poller()
        for socket in self._inputs_by_socket:
            self._poller.register(socket, zmq.POLLIN)
        self._next_input_check_at = 0.0
        self._next_health_at = time.monotonic() + HEALTH_INTERVAL_S
        self._thread_time = time.thread_time()

    def run(self, stop: Event) -> None:
        """Run until every stream has finished, or `stop` is set."""
        with _freeze_garbage_collector():
            for input in self._active_inputs:
                input.wait_until_ready(stop)
            for input in self._active_inputs:
                input.start()
            while self._active_inputs and not stop.is_set():
                inputs = self._receive()
                self._process(self._batches)
                if self._fused_batches:
                    self._process_fusions()
                self._maintain(inputs)
            self._process_fusions()  # frames may be waiting for a stream that has just failed
        self._publish_events()
        self._publish_health()

    def _receive(self) -> list[Input]:
        """Wait for messages, and queue each with its stream. Returns the inputs that were read."""
        if len(self._active_inputs) == 1:  # one socket waits faster by itself than through a poll
            inputs = list(self._active_inputs)
        else:
            ready = self._poller.poll(SOCKET_TIMEOUT_MS)
            inputs = [self._inputs_by_socket[socket] for socket, _ in ready]
        for input in inputs:
            streams = self._active_inputs[input]
            messages = input.receive()
            received_at = time.perf_counter()
            first_stream = next(iter(streams.values()))
            for message in messages:  # the replay of a rig has one input for all streams
                stream = streams.get(message[0].partition(b"/")[2], first_stream)
                stream.queue.append(message)
                stream.received_at = received_at
        self._publisher.update_subscriptions()
        return inputs

    def _process_fusions(self) -> None:
        paused_inputs = set()
        for feeder in self._feeders:
            feeder.enqueue_frames()
            paused_inputs |= {stream.input for stream in feeder.list_paused_streams()}
        self._process(self._fused_batches)
        for input in self._active_inputs:
            self._poller.modify(input.socket, 0 if input in paused_inputs else POLLIN)

    def _process(self, batches: Sequence[StreamBatch]) -> None:
        for batch in batches:
            started_at = time.perf_counter()
            try:
                run_count = batch.process_queues()
            except (OSError, ValueError, RuntimeError, MemoryError) as error:
                _mark_failed(batch.streams, error)
                continue
            if run_count:
                thread_time = time.thread_time()
                elapsed_s = time.perf_counter() - started_at
                batch.record_cost(
                    _estimate_cost(thread_time - self._thread_time, elapsed_s) / run_count
                )
                self._thread_time = thread_time

    def _maintain(self, inputs: list[Input]) -> None:
        """Publish events and health, check the inputs, and save the recording, each if due.

        `inputs` are those that were just read, and so may have ended.
        """
        self._publish_events()
        now = time.monotonic()
        if now > self._next_input_check_at:
            self._next_input_check_at = now + INPUT_CHECK_INTERVAL_S
            inputs = list(self._active_inputs)
            for input in inputs:
                self._check_input(input)
            self._thread_time = time.thread_time()  # or idle time would add to the next run's cost
        for input in inputs:
            if all(stream.is_finished for stream in self._active_inputs[input].values()):
                input.request_stop()
                self._poller.modify(input.socket, 0)
                del self._active_inputs[input]
        if now > self._next_health_at:
            self._next_health_at = now + HEALTH_INTERVAL_S
            self._publish_health()
        if self._recorder:
            self._recorder.save_if_due()

    def _check_input(self, input: Input) -> None:
        try:
            input.check_health()
        except (OSError, ValueError, RuntimeError) as error:
            _mark_failed(self._active_inputs[input].values(), error)

    def _publish_events(self) -> None:
        while self._events:
            self._streams[0].output.send(EVENT_TOPIC, self._events.popleft())

    def _publish_health(self) -> None:
        self._publisher.update_subscriptions()
        recording_state = None
        if self._recorder:
            recording_state = (
                f"failed: {self._recorder.failure}" if self._recorder.failure else "ok"
            )
        for stream in self._streams:
            stream.publish_health(recording_state)


def _estimate_cost(thread_time_s: float, elapsed_s: float) -> float:
    """Return processor time, so that a stall of the machine does not look like a slow model.

    On Windows it advances in ticks of 15.6 ms, so it only bounds the elapsed time.
    """
    if sys.platform == "win32":
        return min(elapsed_s, thread_time_s + WINDOWS_THREAD_TIME_TICK_S)
    return thread_time_s


def _mark_failed(streams: Iterable[Stream], error: Exception) -> None:
    for stream in streams:
        stream.failure = str(error) or type(error).__name__


@contextmanager
def _freeze_garbage_collector() -> Iterator[None]:
    """Exclude all existing objects from garbage collection, which keeps its pauses short."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
