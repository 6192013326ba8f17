"""A session's events and user metadata, as columns of its frames or as a table of their own."""

import json
from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from vlip.drivers.arrays.chunked_arrays import Block, ChunkedArrays
from vlip.drivers.messages import EVENT_TOPIC, unpack_frame, unpack_message
from vlip.drivers.sessions.mcap_records import may_have_topic
from vlip.drivers.sessions.reader import Session

FRAME_TOPIC_PREFIX = "frame/"
DATA_COLUMN_PREFIX = "event."
RENAMED_KEY_PREFIX = "meta."  # of a `--meta` key that has the name of another column
MAX_DATA_KEY_COUNT = 1000
MAX_EXACT_INTEGER = 2**53  # in float64


class NoRowsError(ValueError):
    """A session or a stream holds nothing of the kind that is being exported."""


class Event(NamedTuple):
    """An event's time on the frames' clock, its label, and the other keys of its message."""

    time_ns: int
    label: str
    data: dict[str, Any]


def read_events(session: Session) -> list[Event]:
    """Return the events of `session` in their recorded order, which is that of their times."""
    if not may_have_topic(session.path, EVENT_TOPIC):
        return []
    events = []
    for topic, payload, _ in session.iter_messages():
        if topic == EVENT_TOPIC:
            message = unpack_message(payload)
            data = {str(key): value for key, value in message.get("data", {}).items()}
            events.append(Event(message["t"], message["label"], data))
    return events


def read_event_table(session: Session) -> ChunkedArrays:
    """Return a row for each event: `times`, `label`, `event.<key>` and the `--meta` keys."""
    events = read_events(session)
    if not events:
        raise NoRowsError(f"{session.path} holds no events; record with vlip stream --events")
    columns = {
        "times": np.array([event.time_ns / 1e9 for event in events]),
        "label": np.array([event.label for event in events]),
    }
    columns |= build_data_columns(events)
    return ChunkedArrays([_build_metadata_columns(session, len(events), ["label"]) | columns])


def add_session_columns(
    session: Session, arrays: ChunkedArrays, reserved_names: Collection[str] = ()
) -> ChunkedArrays:
    """Add a column for each `--meta` key of `session` to `arrays`, which has a row for each frame.

    If the session has events, also add the latest event at each frame, as the columns `event` (its
    label) and `event.<key>`, and the metadata `event_times` (in seconds) and `event_labels`.
    A `--meta` key in `reserved_names` becomes `meta.<key>`.
    """
    events = read_events(session)
    metadata = dict(arrays.metadata)
    event_columns = {}
    event_indices = np.zeros(0, int)
    if events:
        metadata["event_times"] = np.array([event.time_ns / 1e9 for event in events])
        metadata["event_labels"] = np.array([event.label for event in events])
        merged_events, event_indices = _assign_events_to_frames(events, _read_frame_times(session))
        event_columns = {"event": np.array([event.label for event in merged_events])}
        event_columns |= build_data_columns(merged_events, _list_data_keys(events))

    def iter_extended_blocks() -> Iterator[Block]:
        start = 0
        for block in arrays.blocks:
            row_count = len(block["times"])
            indices = event_indices[start : start + row_count]
            columns = {name: values[indices] for name, values in event_columns.items()}
            yield (
                _build_metadata_columns(session, row_count, reserved_names) | columns | dict(block)
            )
            start += row_count

    return ChunkedArrays(iter_extended_blocks(), metadata)


def build_data_columns(
    events: Sequence[Event], keys: Sequence[str] | None = None
) -> dict[str, np.ndarray]:
    """Return the column `event.<key>` for each of `keys`, or for each key that `events` have.

    A column of numbers is float64, with NaN for an event that lacks the key. Any other column is
    text, with "" for such an event, and JSON for a value that is not a string.
    """
    columns = {}
    for key in _list_data_keys(events) if keys is None else keys:
        values = [event.data.get(key) for event in events]
        if all(value is None or _is_exact_float(value) for value in values):
            columns[DATA_COLUMN_PREFIX + key] = np.array(values, np.float64)
        else:
            columns[DATA_COLUMN_PREFIX + key] = np.array(list(map(_format_value, values)))
    return columns


def _list_data_keys(events: Sequence[Event]) -> list[str]:
    keys = list(dict.fromkeys(key for event in events for key in event.data))
    if len(keys) > MAX_DATA_KEY_COUNT:
        raise ValueError(
            f"the events have {len(keys)} distinct keys; the limit is {MAX_DATA_KEY_COUNT}"
        )
    return keys


def _is_exact_float(value: object) -> bool:
    return isinstance(value, float) or (isinstance(value, int) and abs(value) <= MAX_EXACT_INTEGER)


def _format_value(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, skipkeys=True, default=repr)


def _build_metadata_columns(
    session: Session, row_count: int, reserved_names: Collection[str]
) -> dict[str, np.ndarray]:
    columns = {}
    for key, value in session.meta.items():
        is_reserved = key in reserved_names or key.startswith(DATA_COLUMN_PREFIX)
        columns[RENAMED_KEY_PREFIX + key if is_reserved else key] = np.full(row_count, value)
    return columns


def _read_frame_times(session: Session) -> Iterator[int]:
    for topic, payload, _ in session.iter_messages():
        if topic.startswith(FRAME_TOPIC_PREFIX) and (frame := unpack_frame(payload)):
            yield frame.t


def _assign_events_to_frames(
    events: Sequence[Event], frame_times_ns: Iterator[int]
) -> tuple[list[Event], np.ndarray]:
    """Return merged events, and the index of the latest one at each frame.

    The events between two frames merge into one, so that none is lost. The first merged event is
    empty, for the frames before any event.
    """
    event_times_ns = [event.time_ns for event in events]
    merged_events = [Event(time_ns=0, label="", data={})]
    indices = []
    start = 0
    for frame_time_ns in frame_times_ns:
        stop = bisect_right(event_times_ns, frame_time_ns)
        if stop > start:
            new_events = events[start:stop]
            label = "; ".join(event.label for event in new_events) or merged_events[-1].label
            data = {key: value for event in new_events for key, value in event.data.items()}
            merged_events.append(Event(frame_time_ns, label, data))
            start = stop
        indices.append(len(merged_events) - 1)
    return merged_events, np.array(indices, int)
