"""Converting vlip's messages to ROS messages, for both the live bridge and a bag."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any

import numpy as np
from cyclonedds.idl import IdlStruct

from vlip.drivers.messages import (
    EVENT_TOPIC,
    RIG_FRAME_ID,
    TRUTH_KIND,
    unpack_frame,
    unpack_message,
)
from vlip.drivers.ros import interfaces as ros
from vlip.drivers.ros.conventions import (
    FRAME_TOPIC_NAME,
    METADATA_TOPIC_NAME,
    STATIC_TF_TOPIC,
    TOPIC_NAMESPACE,
)
from vlip.drivers.ros.encoding import build_frame, build_header, build_transform
from vlip.drivers.ros.interfaces import RosMessage
from vlip.pipeline.client.answer import Answer
from vlip.pipeline.client.assembler import Assembler, MessageGroup
from vlip.pipeline.inference.frame_status import Status
from vlip.pipeline.workflows.exports.ros_answers import SENSOR_FRAME_SUFFIX, AnswerEncoder
from vlip.pipeline.workflows.exports.ros_geometry import compute_si_scales

DIAGNOSTICS_TOPIC = "/diagnostics"
DIAGNOSTICS_PERIOD_NS = 10**9
STALE_STATUS = "stale"
FAULTY_DRIVER_STATES = ("silent", "unplugged", "restarting", "failed")
MESSAGE_HEADER_KEYS = ("v", "seq", "t")


class Level(IntEnum):
    """The levels of `diagnostic_msgs/DiagnosticStatus`."""

    OK = 0
    WARN = 1
    ERROR = 2
    STALE = 3


LEVEL_BY_STATUS = {Status.OK: Level.OK, Status.INVALID: Level.ERROR, STALE_STATUS: Level.STALE}


@dataclass
class _StreamState:
    """What has been received from one stream. `status` is empty before its first answer."""

    name: str
    token: str
    encoder: AnswerEncoder | None = None
    answer: Answer | None = None
    header: ros.Header | None = None  # of `answer`
    status: str = ""
    reason: str = ""
    health: Mapping[str, Any] = field(default_factory=dict)
    diagnosed_at_ns: int = 0

    @property
    def sensor_frame_id(self) -> str:
        return f"{self.token}_{SENSOR_FRAME_SUFFIX}"

    def build_topic(self, name: str) -> str:
        return f"{TOPIC_NAMESPACE}/{self.token}/{name}"


class RosConverter:
    """Converts the interleaved messages of any number of streams. It reads no clock.

    Args:
        advertise: Called with each of a stream's main topics and its type, at its first answer.
    """

    def __init__(self, advertise: Callable[[str, type[IdlStruct]], object] | None = None) -> None:
        self._advertise = advertise
        self._assembler = Assembler()
        self._streams: dict[str, _StreamState] = {}
        self._sensor_transforms: dict[str, ros.TransformStamped] = {}  # by stream

    def convert_message(self, topic: str, payload: bytes) -> Iterator[RosMessage]:
        """Yield the ROS messages that a message on vlip's `topic` completes."""
        kind, _, stream = topic.partition("/")
        if group := self._assembler.add_message(topic, payload):
            yield from self._convert_answer(group)
        elif kind == "samples":
            yield from self._convert_samples(self._get_stream(stream), unpack_message(payload))
        elif kind == "health":
            yield from self._convert_health(self._get_stream(stream), unpack_message(payload))
        elif kind == "frame":
            yield from _convert_frame(self._get_stream(stream), payload)
        elif kind == TRUTH_KIND:
            yield from _convert_truth(self._get_stream(stream), unpack_message(payload))
        elif kind == EVENT_TOPIC:
            event = unpack_message(payload)
            yield RosMessage(f"{TOPIC_NAMESPACE}/event", ros.String(event["label"]), event["t"])

    def convert_metadata(
        self, stream: str, metadata: Mapping[str, str], time_ns: int
    ) -> RosMessage:
        """Return the message from which a reader of the frames learns their sensor and profile."""
        topic = self._get_stream(stream).build_topic(METADATA_TOPIC_NAME)
        return RosMessage(topic, ros.String(json.dumps(metadata)), time_ns, is_latched=True)

    def get_namespace(self, stream: str) -> str:
        """Return the ROS namespace of the topics of `stream`, with a trailing slash."""
        return self._get_stream(stream).build_topic("")

    def mark_stale(self, stream: str, time_ns: int) -> Iterator[RosMessage]:
        """Yield the messages that tell subscribers that `stream` has stopped."""
        state = self._get_stream(stream)
        state.status = STALE_STATUS
        state.reason = ""
        yield RosMessage(state.build_topic("status"), ros.String(STALE_STATUS), time_ns)
        yield _build_diagnostics(state, time_ns)
        if state.encoder and state.header:
            header = build_header(time_ns, state.header.frame_id)
            for topic, content in state.encoder.encode_samples(None, header):
                yield RosMessage(topic, content, time_ns)

    def _get_stream(self, name: str) -> _StreamState:
        if name not in self._streams:
            used_tokens = [state.token for state in self._streams.values()]
            self._streams[name] = _StreamState(name, ros.build_name_token(name, used_tokens))
        return self._streams[name]

    def _convert_answer(self, group: MessageGroup) -> Iterator[RosMessage]:
        answer = group.build_answer()
        if answer is None:
            return
        state = self._get_stream(answer.stream)
        if state.encoder is None or not state.encoder.can_encode(answer):
            state.encoder = AnswerEncoder(state.token, answer)
            if self._advertise:
                for topic, message_type in state.encoder.iter_topic_types():
                    self._advertise(topic, message_type)
        frame_id = group.messages["pose"].get("frame_id") or state.sensor_frame_id
        state.answer = answer
        state.header = build_header(answer.t, frame_id)
        for topic, content in state.encoder.encode_answer(answer, state.header):
            yield RosMessage(topic, content, answer.t)
        yield RosMessage(state.build_topic("status"), ros.String(answer.status), answer.t)
        has_new_status = answer.status != state.status
        state.status = answer.status
        state.reason = answer.reason
        is_due = not state.health and abs(answer.t - state.diagnosed_at_ns) >= DIAGNOSTICS_PERIOD_NS
        if has_new_status or is_due:
            yield _build_diagnostics(state, answer.t)

    def _convert_samples(
        self, state: _StreamState, message: Mapping[str, Any]
    ) -> Iterator[RosMessage]:
        if state.encoder and state.header and state.answer and state.answer.seq == message["seq"]:
            answer = replace(state.answer, samples=message["data"])
            for topic, content in state.encoder.encode_samples(answer, state.header):
                yield RosMessage(topic, content, answer.t)

    def _convert_health(
        self, state: _StreamState, report: Mapping[str, Any]
    ) -> Iterator[RosMessage]:
        state.health = report
        if report.get("sensor_position") is not None:
            yield from self._convert_sensor_pose(state, report)
        yield _build_diagnostics(state, report["t"])

    def _convert_sensor_pose(
        self, state: _StreamState, report: Mapping[str, Any]
    ) -> Iterator[RosMessage]:
        """If the pose is new, yield those of all sensors, as only one message is latched."""
        quaternion = report["sensor_orientation"]
        stamped = build_transform(
            build_header(report["t"], RIG_FRAME_ID),
            state.sensor_frame_id,
            report["sensor_position"],
            [component / math.hypot(*quaternion) for component in quaternion],
        )
        previous = self._sensor_transforms.get(state.name)
        if previous is None or previous.transform != stamped.transform:
            self._sensor_transforms[state.name] = stamped
            content = ros.TFMessage(list(self._sensor_transforms.values()))
            yield RosMessage(STATIC_TF_TOPIC, content, report["t"], is_latched=True)


def _convert_frame(state: _StreamState, payload: bytes) -> Iterator[RosMessage]:
    frame = unpack_frame(payload)
    if frame and frame.data is not None and frame.data.dtype.kind in "fiubc":
        content = build_frame(build_header(frame.t, state.sensor_frame_id), frame.data)
        yield RosMessage(state.build_topic(FRAME_TOPIC_NAME), content, frame.t)


def _convert_truth(state: _StreamState, truth: Mapping[str, Any]) -> Iterator[RosMessage]:
    if "names" in truth and truth.get("value") is not None:
        values = np.array(truth["value"], float) * compute_si_scales(truth["units"])
        header = build_header(truth["t"], truth.get("frame_id") or state.sensor_frame_id)
        content = ros.JointState(header, truth["names"], values.tolist(), [], [])
        yield RosMessage(state.build_topic(TRUTH_KIND), content, truth["t"])


def _build_diagnostics(state: _StreamState, time_ns: int) -> RosMessage:
    """The level is OK only if the last answer is `ok`, and the sensor and its driver work."""
    state.diagnosed_at_ns = time_ns
    level = LEVEL_BY_STATUS.get(state.status, Level.WARN)
    summary = ": ".join(filter(None, (state.status or "no pose", state.reason)))
    driver_state = state.health.get("driver")
    sensor_state = state.health.get("sensor", "ok")
    if level is not Level.STALE and driver_state in FAULTY_DRIVER_STATES:
        level = Level.ERROR
        summary = f"driver {driver_state}"
    elif level is not Level.STALE and sensor_state != "ok":
        level = Level.ERROR
        summary = f"sensor {sensor_state}"
    entries = {"status": state.status, "reason": state.reason} | dict(state.health)
    values = [
        ros.KeyValue(key, value if isinstance(value, str) else json.dumps(value))
        for key, value in entries.items()
        if key not in MESSAGE_HEADER_KEYS
    ]
    status = ros.DiagnosticStatus(level, f"vlip: {state.name}", summary, state.name, values)
    content = ros.DiagnosticArray(build_header(time_ns, ""), [status])
    return RosMessage(DIAGNOSTICS_TOPIC, content, time_ns)
