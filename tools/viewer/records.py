"""Reading what the viewer draws, from a live endpoint, a session or any file of frames."""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, repeat
from pathlib import Path
from threading import Event
from typing import Any, NamedTuple

import numpy as np
import zmq

from vlip.drivers.arrays.target_conversion import convert_to_space
from vlip.drivers.arrays.targets import build_target_table
from vlip.drivers.arrays.truth import align_truth
from vlip.drivers.formats import (
    FileFormat,
    detect_format,
    open_frames,
    open_named_arrays,
    open_recording,
)
from vlip.drivers.messages import EVENT_TOPIC, RIG_FRAME_ID, TRUTH_KIND, unpack_message
from vlip.drivers.sessions.reader import Session
from vlip.drivers.source import BLOCK_BYTES, Source
from vlip.drivers.source_address import SIMULATOR_NAME
from vlip.drivers.tables.column_rules import ColumnOption
from vlip.models.core.task import Task
from vlip.models.deployment.model_file import Model
from vlip.pipeline.client.answer import Answer
from vlip.pipeline.client.assembler import (
    FRAME_MESSAGE_KINDS,
    MALFORMED_MESSAGE_ERRORS,
    MessageGroup,
)
from vlip.pipeline.client.tracker import Tracker
from vlip.pipeline.inference.model_selection import choose_model
from vlip.pipeline.sockets import is_readable, open_subscriber

DISPLAY_RATE_HZ = 20
MAX_DRAIN_TIME_S = 1  # so that a fast publisher cannot prevent the display from updating
NOTIFICATION_KINDS = ("health", EVENT_TOPIC)
RECORD_KINDS = (*FRAME_MESSAGE_KINDS, TRUTH_KIND)
BYTES_PER_TARGET = 8


class FrameRecord(NamedTuple):
    """A frame at the time `t` in nanoseconds, with its answer and true targets if it has them.

    `truth` holds the answer's targets, or the pixels of a silhouette from a file. It is NaN where
    the target is absent or has no label. A stream need not publish its `frame`.
    """

    stream: str
    t: int
    frame: np.ndarray | None
    answer: Answer | None = None
    truth: np.ndarray | None = None
    is_simulated: bool = False
    is_in_rig_frame: bool = False


class Notification(NamedTuple):
    """A health report or an event."""

    topic: str
    message: dict[str, Any]


type Record = FrameRecord | Notification


class _FrameAssembler:
    """Groups messages by frame, without decoding them.

    A group ends with its `frame` message or, in a stream that has none, before the next `pose`.
    """

    def __init__(self) -> None:
        self._pending_payloads: dict[str, dict[str, bytes]] = {}  # by stream, then by kind

    def add_message(self, topic: str, payload: bytes) -> MessageGroup | None:
        """Return the group that this message ends, if any."""
        kind, _, stream = topic.partition("/")
        if kind not in RECORD_KINDS:
            return None
        group = None
        if kind == "pose" and "pose" in self._pending_payloads.get(stream, ()):
            group = MessageGroup(stream, self._pending_payloads.pop(stream), "pose")
        self._pending_payloads.setdefault(stream, {})[kind] = payload
        if kind == "frame":
            group = MessageGroup(stream, self._pending_payloads.pop(stream), "frame")
        return group

    def iter_pending_groups(self) -> Iterator[MessageGroup]:
        """Yield the groups that have a pose, and that no later message has ended."""
        for stream, payloads in self._pending_payloads.items():
            if "pose" in payloads:
                yield MessageGroup(stream, payloads, "pose")


def _decode_record(group: MessageGroup) -> FrameRecord:
    messages = group.messages
    answer = group.build_answer()
    truth = None
    if answer and TRUTH_KIND in messages:
        truth = align_truth(messages[TRUTH_KIND], answer.names, answer.units)
    pose = messages.get("pose", {})
    return FrameRecord(
        group.stream,
        messages[group.last_kind]["t"],
        messages["frame"]["data"] if "frame" in messages else None,
        answer,
        truth,
        is_simulated=pose.get("source") == SIMULATOR_NAME,
        is_in_rig_frame=pose.get("frame_id") == RIG_FRAME_ID,
    )


def receive_live_records(
    endpoint: str, key_directory: Path | None, stop: Event
) -> Iterator[Record]:
    """Yield every notification and, at `DISPLAY_RATE_HZ`, each stream's newest frame.

    The other frames are never decoded, which keeps the CPU cost low. Malformed messages are
    dropped. The iteration ends when `stop` is set.
    """
    assembler = _FrameAssembler()
    with (
        zmq.Context() as context,
        open_subscriber(context, endpoint, topic_prefixes=[""], keys=key_directory) as socket,
    ):
        while not stop.wait(1 / DISPLAY_RATE_HZ):
            newest_groups: dict[str, MessageGroup] = {}  # by stream
            deadline = time.monotonic() + MAX_DRAIN_TIME_S
            while is_readable(socket) and time.monotonic() < deadline:
                with suppress(*MALFORMED_MESSAGE_ERRORS):
                    topic_bytes, payload = socket.recv_multipart()
                    topic = topic_bytes.decode()
                    if _is_notification(topic):
                        yield Notification(topic, unpack_message(payload))
                    elif group := assembler.add_message(topic, payload):
                        newest_groups[group.stream] = group
            for group in newest_groups.values():
                with suppress(*MALFORMED_MESSAGE_ERRORS):
                    yield _decode_record(group)


def read_file_records(
    path: str, sensor: str | None, profile: str | None, model: Path | None, column: ColumnOption
) -> Iterator[Record]:
    """Return the records of a file, after running a model on its frames.

    A recorded session gives its stored answers instead, unless `sensor`, `profile` or `model` is
    given.
    """
    overrides_model = bool(sensor or profile or model)
    if detect_format(path) is FileFormat.SESSION and not overrides_model:
        session = Session.open(path)
        if not session.is_converted:
            return _iter_session_records(session)
    source = open_frames(path, column=column)
    return _infer_records(path, source, choose_model(sensor, profile, model, source), column)


def _is_notification(topic: str) -> bool:
    return topic.partition("/")[0] in NOTIFICATION_KINDS


def _iter_session_records(session: Session) -> Iterator[Record]:
    # A session does not store the image samples of a silhouette model, so they are recomputed.
    trackers = {}
    simulated_streams = set()
    for stream, (settings, model) in session.streams.items():
        if settings.get("origin") == SIMULATOR_NAME:
            simulated_streams.add(stream)
        if model and model.spec.task is Task.SILHOUETTE:
            trackers[stream] = Tracker(model=model)
    assembler = _FrameAssembler()

    def decode_record(group: MessageGroup) -> FrameRecord:
        record = _recompute_samples(_decode_record(group), trackers.get(group.stream))
        if group.stream in simulated_streams:  # even if it has no poses to say so
            return record._replace(is_simulated=True)
        return record

    for topic, payload, _ in session.iter_messages():
        with suppress(*MALFORMED_MESSAGE_ERRORS):
            if _is_notification(topic):
                yield Notification(topic, unpack_message(payload))
            elif group := assembler.add_message(topic, payload):
                yield decode_record(group)
    for group in assembler.iter_pending_groups():
        with suppress(*MALFORMED_MESSAGE_ERRORS):
            yield decode_record(group)


def _recompute_samples(record: FrameRecord, tracker: Tracker | None) -> FrameRecord:
    if tracker is None or record.answer is None or record.frame is None:
        return record
    samples = tracker(record.frame).samples
    return record._replace(answer=replace(record.answer, samples=samples))


def _infer_records(
    path: str, source: Source, model: Model, column: ColumnOption
) -> Iterator[FrameRecord]:
    tracker = Tracker(model=model)
    # A recorded session has no `targets`, but it may have recorded the truth of its frames.
    has_named_arrays = _has_named_arrays(path)
    readings = source.iter_readings() if has_named_arrays else source.iter_labelled_readings(None)
    truths = chain(_iter_truths(path, model, column) if has_named_arrays else (), repeat(None))
    previous_sequence = None
    for frame_index, (reading, truth) in enumerate(zip(readings, truths, strict=False)):
        if reading.sequence != previous_sequence:
            tracker.reset()
        previous_sequence = reading.sequence
        time_ns = round(1e9 * frame_index / model.spec.frame_spec.rate_hz)
        # Velocities need the file's own times, but those may restart with each sequence.
        has_time = reading.time is not None and math.isfinite(reading.time)
        answer = tracker(reading.data, round(1e9 * (reading.time or 0)) if has_time else time_ns)
        if reading.truth:
            truth = align_truth(reading.truth._asdict(), answer.names, answer.units)
        yield FrameRecord(model.spec.sensor, time_ns, reading.data, answer, truth, source.simulated)


def _iter_truths(path: str, model: Model, column: ColumnOption) -> Iterator[np.ndarray]:
    """Yield each row of the file's `targets`, if it has any, in the model's column order."""
    arrays = open_named_arrays(path, "frames", column=column)
    if "targets" not in arrays:
        return
    table = build_target_table(convert_to_space(arrays, model.spec.space), model.spec.space.names)
    row_count, target_count = table.shape
    block_size = 1 + BLOCK_BYTES // (BYTES_PER_TARGET * target_count)
    for start in range(0, row_count, block_size):
        yield from table[np.arange(start, min(start + block_size, row_count))]


def _has_named_arrays(path: str) -> bool:
    """Return whether `path` can hold more than frames."""
    if detect_format(path) is FileFormat.SESSION:
        return Session.open(path).is_converted
    return open_recording(Path(path)) is None
