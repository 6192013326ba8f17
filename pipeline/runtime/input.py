"""Messages that arrive on a socket, such as the frames of the user's own driver."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Event
from typing import override

import zmq

from vlip.drivers.messages import MAX_MESSAGE_BYTES, RawMessage
from vlip.drivers.source import DriverState
from vlip.drivers.source_address import ZmqAddress
from vlip.pipeline.keys import configure_curve_client
from vlip.pipeline.sockets import attach_endpoint, compute_queue_length, is_readable, open_socket

MAX_RECEIVE_COUNT = 1000
MAX_RECEIVE_BYTES = 1 << 26


class Input:
    """A socket that frames arrive on. `has_ended` becomes true after its last message."""

    state = DriverState("external")
    has_ended = False
    restart_count = 0

    def __init__(self, socket: zmq.Socket) -> None:
        self.socket = socket

    def wait_until_ready(self, stop: Event) -> None:
        """Block until a driver that must start together with others is ready, or `stop` is set."""

    def start(self) -> None:
        """Tell vlip's driver process, if any, to send its first frame."""

    def check_health(self) -> None:
        """Restart or reconnect the sender if it has failed. Call this several times per second."""

    def request_stop(self) -> None:
        """Tell vlip's driver process, if any, that no more frames are needed."""

    def receive(self, max_count: int = MAX_RECEIVE_COUNT) -> list[RawMessage]:
        """Return the queued messages, after waiting up to the socket's timeout for the first.

        A message that does not have exactly two parts gets an empty payload.
        """
        socket = self.socket
        messages: list[RawMessage] = []
        byte_count = 0
        try:
            while len(messages) < max_count and byte_count <= MAX_RECEIVE_BYTES:
                parts = [socket.recv(copy=False)]
                while parts[-1].more:
                    parts.append(socket.recv(copy=False))
                payload = parts[1].bytes if len(parts) == 2 else b""
                messages.append((parts[0].bytes, payload))
                byte_count += len(payload)
                if not is_readable(socket):
                    break
        except zmq.Again:
            pass
        return messages


class FusionInput(Input):
    """The input of a fused stream. It has no socket, since a `FusionFeeder` fills the queue."""

    state = DriverState("running")

    def __init__(self) -> None:
        """Do nothing."""


class ExternalInput(Input):
    """Forwards the messages of `source_topic` under `stream_topic`.

    With no `source_topic`, it forwards the first topic that arrives until `stream_topic` does.
    """

    def __init__(
        self, socket: zmq.Socket, endpoint: str, stream_topic: bytes, source_topic: bytes | None
    ) -> None:
        super().__init__(socket)
        self.monitor = socket.get_monitor_socket(zmq.EVENT_DISCONNECTED)
        self.opened_at = time.perf_counter()
        self._endpoint = endpoint
        self._stream_topic = stream_topic
        self._source_topic = source_topic
        self._is_topic_fixed = source_topic is not None

    @override
    def receive(self, max_count: int = MAX_RECEIVE_COUNT) -> list[RawMessage]:
        messages = super().receive(max_count)
        if not self._is_topic_fixed and messages:
            self._is_topic_fixed = any(topic == self._stream_topic for topic, _ in messages)
            if self._is_topic_fixed:
                self._source_topic = self._stream_topic
            elif self._source_topic is None:
                self._source_topic = messages[0][0]
        return [
            (self._stream_topic, payload)
            for topic, payload in messages
            if topic == self._source_topic
        ]

    @override
    def check_health(self) -> None:
        """Reconnect after a disconnection. ZeroMQ does not do so after an oversized message."""
        if is_readable(self.monitor) and not is_readable(self.socket):
            while is_readable(self.monitor):
                self.monitor.recv_multipart()
            with suppress(zmq.ZMQError):
                self.socket.disconnect(self._endpoint)
            self.socket.connect(self._endpoint)


@contextmanager
def subscribe_to_driver(
    context: zmq.Context,
    address: ZmqAddress,
    stream: str,
    accepts_any_topic: bool,
    frame_bytes: int = 0,
) -> Iterator[Input]:
    """Connect to a user's driver.

    Args:
        context: The context that creates the socket.
        address: The driver's address.
        stream: The name of the stream that receives the frames.
        accepts_any_topic: Whether the driver may publish under another name than `stream`, if
            `address` names no stream.
        frame_bytes: The size of a frame, which sets the length of the queue.
    """
    source_stream = address.stream_name
    if source_stream is None:
        source_stream = "" if accepts_any_topic else stream
    source_topic = f"frame/{source_stream}".encode()
    with open_socket(context, zmq.SUB) as socket:
        socket.maxmsgsize = MAX_MESSAGE_BYTES
        socket.rcvhwm = compute_queue_length(frame_bytes)
        configure_curve_client(socket, address.key_directory)
        socket.subscribe(source_topic)
        external_input = ExternalInput(
            socket,
            address.endpoint,
            stream_topic=f"frame/{stream}".encode(),
            source_topic=source_topic if source_stream else None,
        )
        with external_input.monitor:
            external_input.monitor.linger = 0
            attach_endpoint(socket.connect, address.endpoint, "`source='zmq:'`")
            try:
                yield external_input
            finally:
                socket.disable_monitor()
