"""Reading a recorded session, which may be truncated. `docs/files.md` describes the format."""

import json
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from mcap.records import Attachment, Channel, Header, Message, Metadata

from vlip.drivers.arrays.named_arrays import NamedArrays
from vlip.drivers.arrays.truth import attach_truths
from vlip.drivers.concatenation import concatenate_blocks
from vlip.drivers.infineon_timing import add_adc_delay, is_missing_adc_delay
from vlip.drivers.messages import (
    DEFAULT_RATE_HZ,
    PLAYED_ORIGINS,
    SENSOR_TRUTH_KEY,
    TRUTH_KIND,
    Frame,
    GapDetector,
    compute_sensor_time,
    unpack_frame,
    unpack_message,
)
from vlip.drivers.sessions.header import (
    FUSED_STREAMS_KEY,
    JOINED_STREAMS_KEY,
    METADATA_RECORD_NAME,
    RecordedStream,
    SessionHeader,
    decode_header,
)
from vlip.drivers.sessions.joining import join_readings
from vlip.drivers.sessions.labelled_arrays import read_labelled_arrays
from vlip.drivers.sessions.mcap_records import is_truncated, read_records
from vlip.drivers.source import Reading, Source, Truth
from vlip.drivers.source_address import split_session_address
from vlip.models.core.spaces import TargetSpace
from vlip.models.utils.file_signatures import Content, check_content

logger = logging.getLogger(__name__)

TRUTH_TOPIC = TRUTH_KIND  # in a converted session, it holds each row's arrays other than the frame
MESSAGE_HEADER_KEYS = ("v", "seq", "t")


class RecordedMessage(NamedTuple):
    """A message of a session. `time` is when it was recorded, in Unix seconds."""

    topic: str
    payload: bytes
    time: float


@dataclass(frozen=True)
class Session:
    """A session file. Each iteration reads its messages from the file again.

    Attributes:
        path: The MCAP file.
        streams: The selected streams, by name.
        is_rig: Whether a rig file defined the streams.
        meta: The user's key-value pairs.
        is_joined: Whether its address names several streams, whose frames are then read as one.
    """

    path: Path
    streams: Mapping[str, RecordedStream]
    is_rig: bool = False
    meta: Mapping[str, str] = field(default_factory=dict)
    is_joined: bool = False

    @classmethod
    def open(cls, address: str | Path) -> "Session":
        """Read the header of `PATH` with all of its streams, or of `PATH:NAME,...` with those."""
        path, stream_name = split_session_address(address)
        if not path.is_file():
            raise FileNotFoundError(f"no recording {path}; check the path")
        streams, is_rig, user_metadata = _read_header(path)
        names = stream_name.split(",") if stream_name else []
        for name in names:
            if name not in streams:
                raise ValueError(f"{path} has no stream {name}; use {', '.join(streams)}")
        if names:
            streams = {name: stream for name, stream in streams.items() if name in names}
        if is_truncated(path):
            logger.warning(
                "%s is truncated or still being recorded; reading up to its last complete chunk",
                path,
            )
        return cls(path, streams, is_rig, user_metadata, is_joined=len(set(names)) > 1)

    @property
    def single_stream(self) -> RecordedStream:
        """The only selected stream. It raises `ValueError` if there are several."""
        self.check_single_stream()
        return next(iter(self.streams.values()))

    @property
    def is_converted(self) -> bool:
        """Whether `vlip convert` wrote it, so that it holds the arrays of another file."""
        return any("notes" in stream.settings for stream in self.streams.values())

    def check_single_stream(self) -> None:
        """Raise `ValueError` if more than one stream is selected."""
        if len(self.streams) > 1:
            raise ValueError(
                f"{self.path} holds the streams {', '.join(self.streams)}; name one, as in "
                f"{self.path}:{next(iter(self.streams))}"
            )

    def iter_messages(self) -> Iterator[RecordedMessage]:
        """Yield the events and the messages of the selected streams, in file order."""
        topics_by_channel_id = {}
        for record in read_records(self.path):
            if isinstance(record, Channel):
                stream_name = record.topic.partition("/")[2]
                if not self.is_rig or not stream_name or stream_name in self.streams:
                    topics_by_channel_id[record.id] = record.topic
            elif isinstance(record, Message) and record.channel_id in topics_by_channel_id:
                topic = topics_by_channel_id[record.channel_id]
                yield RecordedMessage(topic, record.data, record.log_time / 1e9)

    def iter_frames(self, messages: Iterable[RecordedMessage] | None = None) -> Iterator[Frame]:
        """Decode every frame, skipped or not, in `messages` or else in the whole session."""
        for topic, payload, _ in self.iter_messages() if messages is None else messages:
            if topic.startswith("frame/"):
                frame = unpack_frame(payload, with_raw=True)
                if frame:
                    yield frame

    def iter_readings(
        self,
        messages: Iterable[RecordedMessage] | None = None,
        compute_time_s: Callable[[Frame], float] | None = None,
    ) -> Iterator[Reading]:
        """Convert `iter_frames(messages)` to readings. Invalid data become an empty array."""
        model = self.single_stream.model
        is_converted = self.is_converted
        gap_detector = GapDetector(model.spec if model else None)
        compute_time_s = compute_time_s or self._compute_time_s
        sequence = 0
        for frame in self.iter_frames(messages):
            if is_converted:
                sequence = frame.sequence or 0
            elif gap_detector.detect_gap(frame):
                sequence += 1
            gap_detector.previous_frame = frame
            data = np.empty(0) if frame.data is None else frame.data
            yield Reading(data, compute_time_s(frame), sequence, frame.raw)

    def iter_labelled_readings(self, space: TargetSpace | None) -> Iterator[Reading]:
        """Return `iter_readings` with any `truth`. `space` applies only to converted targets."""
        if not self.is_converted:
            return self._iter_recorded_truths(SENSOR_TRUTH_KEY)
        metadata = self.single_stream.settings["notes"]
        targets = []
        for topic, payload, _ in self.iter_messages():
            if topic.startswith(f"{TRUTH_KIND}/"):
                targets.append(unpack_message(payload).get("targets"))
            if not targets or targets[-1] is None:  # a row's truth precedes its frame
                return self.iter_readings()
        entries = {name: np.array(value) for name, value in metadata.items()}
        arrays = NamedArrays(str(self.path), entries | {"targets": np.array(targets)})
        return attach_truths(self.iter_readings(), arrays, len(targets), space)

    def iter_joined_readings(self) -> Iterator[Reading]:
        """Return the frames of all selected streams as one, with the truth in the rig's frame."""
        is_played = all(
            settings.get("origin") in PLAYED_ORIGINS for settings, _ in self.streams.values()
        )
        readings = {}
        rates_hz = []
        for name, stream in self.streams.items():
            session = replace(self, streams={name: stream}, is_joined=False)
            rate_hz = stream.settings.get("rate_hz", DEFAULT_RATE_HZ)
            # These are the times by which a live fusion matches the frames.
            compute_time_s = partial(compute_sensor_time, stamp_speed=0, rate_hz=rate_hz)
            readings[name] = session._iter_recorded_truths(
                "value", compute_time_s if is_played else lambda frame: frame.t / 1e9
            )
            rates_hz.append(rate_hz)
        return join_readings(readings, rates_hz, is_played)

    def _iter_recorded_truths(
        self, value_key: str, compute_time_s: Callable[[Frame], float] | None = None
    ) -> Iterator[Reading]:
        """A frame's truth is recorded just before it, and `iter_readings` does not read ahead."""
        pending_truths: list[Truth] = []

        def iter_messages() -> Iterator[RecordedMessage]:
            for message in self.iter_messages():
                if message.topic.startswith(f"{TRUTH_KIND}/"):
                    fields = unpack_message(message.payload)
                    value = fields.get(value_key, fields["value"])
                    pending_truths[:] = [Truth(fields["names"], fields["units"], value)]
                yield message

        for reading in self.iter_readings(iter_messages(), compute_time_s):
            yield reading._replace(truth=pending_truths.pop()) if pending_truths else reading

    def read_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays of the file that it was converted from, or its frames and truth."""
        if not self.is_converted:
            return read_labelled_arrays(open_session(self))
        arrays = concatenate_blocks(self._read_converted_rows())
        metadata = self.single_stream.settings["notes"]
        return arrays | {name: np.array(value) for name, value in metadata.items()}

    def _read_converted_rows(self) -> Iterator[dict[str, np.ndarray]]:
        """Yield a one-row block for each `seq`, except those that truncation left incomplete."""
        keys = None
        messages = (unpack_message(message.payload) for message in self.iter_messages())
        for _, row_messages in groupby(messages, itemgetter("seq")):
            row: dict[str, Any] = {}
            for message in row_messages:
                row.setdefault("times", message["t"] / 1e9)
                row |= {"frames": message["data"]} if "data" in message else message
            if keys is None:
                keys = row.keys()
            if row.keys() == keys:
                yield {
                    key: np.asarray(row[key])[None]
                    for key in keys
                    if key not in MESSAGE_HEADER_KEYS
                }

    def _compute_time_s(self, frame: Frame) -> float:
        """Return the time at the sensor's own rate, whatever the speed of the recorded run."""
        settings, model = self.single_stream
        speed = settings.get("pace", 1)
        if speed != 0:
            return frame.t / 1e9 * speed
        if model:  # the run was unpaced, so its time stamps do not reflect the rate
            return compute_sensor_time(frame, speed, model.spec.frame_spec.rate_hz)
        is_joined = JOINED_STREAMS_KEY in settings
        return frame.source_time if is_joined and frame.source_time is not None else frame.t / 1e9


def open_session(session: Session) -> Source:
    """Return the frames of the only stream of `session`, or the joined frames of several."""
    if session.is_joined:
        return _build_joined_source(session)
    source = _build_source(session)
    is_from_driver = session.single_stream.settings.get("origin") not in ("sim", "zmq")
    if is_from_driver and source.profile and is_missing_adc_delay(source.sensor, source.profile):
        first_frame = next(session.iter_frames(), None)
        # Of the built-in drivers, only those of Infineon's radars keep raw samples.
        if first_frame and first_frame.raw is not None:
            return replace(source, profile=add_adc_delay(source.profile))
    return source


def _build_joined_source(session: Session) -> Source:
    name = f"{session.path}:{','.join(session.streams)}"
    first_reading = next(session.iter_joined_readings(), None)
    if first_reading is None:
        raise ValueError(f"the streams of {name} have no frames at the same time")
    return Source(
        name,
        session.iter_joined_readings,
        shape=first_reading.data.shape,
        dtype=first_reading.data.dtype,
        simulated=any(settings.get("origin") == "sim" for settings, _ in session.streams.values()),
    )


def _build_source(session: Session) -> Source:
    settings, model = session.single_stream
    is_simulated = settings.get("origin") == "sim"
    source = Source(
        str(session.path),
        session.iter_readings,
        simulated=is_simulated,
        labelled_reader=session.iter_labelled_readings,
    )
    if model and FUSED_STREAMS_KEY not in settings:  # whose frames only refer to those of others
        return replace(
            source,
            shape=model.spec.frame_spec.shape,
            dtype=model.spec.frame_spec.dtype,
            sensor=model.spec.sensor,
            profile=model.spec.profile,
            model=model,
        )
    valid_frames = (reading.data for reading in source.iter_readings() if reading.data.size)
    first_frame = next(valid_frames, None)
    if first_frame is None:
        raise ValueError(f"{session.path} holds no frames; pass a recording of a sensor")
    metadata = settings.get("notes", settings)
    return replace(
        source,
        shape=first_frame.shape,
        dtype=first_frame.dtype,
        sensor=metadata.get("sensor"),
        profile=json.loads(metadata.get("profile", "null")),
    )


def _read_header(path: Path) -> SessionHeader:
    check_content(path, [Content.MCAP], "a vlip session")
    metadata_records: dict[str, dict[str, str]] = {}
    attachments = {}
    writer = Header(profile="", library="")
    for record in read_records(path):
        if isinstance(record, Message):
            break
        if isinstance(record, Metadata):
            metadata_records.setdefault(record.name, record.metadata)
        elif isinstance(record, Attachment):
            attachments[record.name] = record.data
        elif isinstance(record, Header):
            writer = record
    else:
        if is_truncated(path):
            raise ValueError(f"{path} is truncated before its first message, so it holds no data")
    if METADATA_RECORD_NAME not in metadata_records:
        raise ValueError(
            f"{path} is {_describe_other_mcap(writer)}, not a vlip session; record one with "
            "vlip-stream --record FILE, or save its data as `frames` in an .npz"
        )
    try:
        return decode_header(metadata_records[METADATA_RECORD_NAME], attachments, path)
    except (KeyError, TypeError, AttributeError, IndexError, RecursionError) as error:
        raise ValueError(
            f"{path} is not a vlip session; record one with vlip-stream --record FILE"
        ) from error


def _describe_other_mcap(writer: Header) -> str:
    if writer.library == "vlip":
        return "an export for Foxglove"
    origin = {"ros1": "ROS 1", "ros2": "ROS 2"}.get(writer.profile) or writer.library[:80]
    return f"an MCAP file from another program ({origin or 'unnamed'})"
