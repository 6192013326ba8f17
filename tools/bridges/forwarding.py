"""The loop that receives a run's messages and passes them to each bridge."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from threading import Event

import zmq

from vlip.drivers.messages import EVENT_TOPIC, TRUTH_KIND
from vlip.models.utils.extras import require_extra
from vlip.pipeline.client.answer import Answer
from vlip.pipeline.client.assembler import ANSWER_KINDS, MALFORMED_MESSAGE_ERRORS, Assembler
from vlip.pipeline.sockets import DEFAULT_ENDPOINT, open_subscriber
from vlip.tools.bridges.lsl import LslSink
from vlip.tools.bridges.osc import OscSink, Ranges

RECEIVE_TIMEOUT_MS = 100
ROS_MESSAGE_KINDS = (*ANSWER_KINDS, "samples", "health", TRUTH_KIND)


def bridge(
    osc: str | None = None,
    lsl: bool = False,
    *,
    ros: bool = False,
    stream: str | None = None,
    connect: str = DEFAULT_ENDPOINT,
    smooth: float = 0,
    ranges: Ranges | None = None,
    is_open: bool = False,
    keys: str | Path | None = None,
    stop: Event | None = None,
) -> None:
    """Forward each answer's pose, interval, velocity and status until `stop` is set.

    Args:
        osc: The `HOST:PORT` to send OSC messages to.
        lsl: Whether to publish each stream as an LSL outlet.
        ros: Whether to publish the ROS 2 topics of `docs/ros.md`, in the domain `ROS_DOMAIN_ID`.
        stream: The name of the stream to forward. None forwards every stream.
        connect: The ZeroMQ endpoint that the streams publish on.
        smooth: The time constant of `Steady`, in seconds. It applies to OSC only.
        ranges: For each of some targets, the values that map to 0 and 1. They apply to OSC only.
        is_open: Whether any machine on the network may read the LSL outlets and the ROS topics.
            `lsl` requires it, because liblsl cannot bind an outlet to loopback.
        keys: A client's key directory from `vlip keys`.
        stop: Ends the bridge when it is set. With None, the bridge runs until it is interrupted.
    """
    if not (osc or lsl or ros):
        raise ValueError(
            "the bridge has no output; pass `osc='HOST:PORT'`, `lsl=True` or `ros=True`"
        )
    if lsl and not is_open:
        raise ValueError(
            "an LSL outlet listens on every network interface and has no access control; pass "
            "--open (is_open=True in Python) to allow that, or use `osc='HOST:PORT'`"
        )
    answer_sinks: list[Callable[[Answer], None]] = []
    if osc:
        answer_sinks.append(OscSink(osc, smooth, ranges or {}))
    if lsl:
        answer_sinks.append(LslSink())
    topics = [f"{kind}/{stream or ''}" for kind in (ROS_MESSAGE_KINDS if ros else ANSWER_KINDS)]
    with ExitStack() as stack:
        ros_sink = None
        if ros:
            require_extra("ros", "--ros")
            from vlip.tools.bridges.ros import RosSink

            ros_sink = stack.enter_context(closing(RosSink(is_open)))
            topics.append(EVENT_TOPIC)
        socket = stack.enter_context(open_subscriber(zmq.Context.instance(), connect, topics, keys))
        assembler = Assembler()
        for message in _iter_messages(socket, stream, stop or Event()):
            if message and answer_sinks:
                _forward_answer(assembler, *message, answer_sinks)
            if ros_sink:
                if message:
                    ros_sink.forward_message(*message)
                ros_sink.report_stale_streams()


def _iter_messages(
    socket: zmq.Socket, stream: str | None, stop: Event
) -> Iterator[tuple[str, bytes] | None]:
    """Yield each topic and payload of `stream` or of every stream, and None after a timeout."""
    while not stop.is_set():
        if not socket.poll(RECEIVE_TIMEOUT_MS):
            yield None
            continue
        topic_bytes, *payloads = socket.recv_multipart()
        topic = topic_bytes.decode(errors="replace")
        # ZeroMQ matches only a topic's prefix.
        is_selected = not stream or topic == EVENT_TOPIC or topic.partition("/")[2] == stream
        if is_selected and len(payloads) == 1:
            yield topic, payloads[0]


def _forward_answer(
    assembler: Assembler, topic: str, payload: bytes, sinks: Sequence[Callable[[Answer], None]]
) -> None:
    """Pass the answer that this message completes, if any, to each of `sinks`."""
    answer = None
    with suppress(*MALFORMED_MESSAGE_ERRORS):
        group = assembler.add_message(topic, payload)
        answer = group.build_answer() if group else None
    if answer:
        for sink in sinks:
            sink(answer)
