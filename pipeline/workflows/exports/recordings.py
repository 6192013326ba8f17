"""Reading a session's answers, frames and events as arrays."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice, tee
from pathlib import Path
from typing import Any

import numpy as np

from vlip.drivers.arrays.chunked_arrays import Block, ChunkedArrays
from vlip.drivers.arrays.truth import align_truth
from vlip.drivers.messages import TRUTH_KIND, Frame, unpack_frame, unpack_message
from vlip.drivers.sessions.mcap_records import may_have_topic
from vlip.drivers.sessions.reader import RecordedMessage, Session, open_session
from vlip.models.core.problem import ModelSpec
from vlip.pipeline.client.answer import Answer
from vlip.pipeline.client.assembler import ANSWER_KINDS, Assembler
from vlip.pipeline.inference.geometry import QUATERNION_SIZE, Geometry
from vlip.pipeline.inference.motion import INTERVAL_KEYS, POSE_KEYS, has_motion
from vlip.pipeline.workflows.exports.session_events import (
    FRAME_TOPIC_PREFIX,
    NoRowsError,
    add_session_columns,
)
from vlip.pipeline.workflows.interactive.results import ArrayDict

CHUNK_ROW_COUNT = 1024
ROW_TOPIC_PREFIXES = (*ANSWER_KINDS, TRUTH_KIND, FRAME_TOPIC_PREFIX)
ANSWER_FIELD_BY_COLUMN = {"mean": "value", "lower": "lower", "upper": "upper", "std": "std"}
TARGET_ARRAY_NAMES = (*ANSWER_FIELD_BY_COLUMN, *POSE_KEYS, *INTERVAL_KEYS, "truth")
DERIVED_ARRAY_NAMES = ("derived", "derived_lower", "derived_upper")
RESERVED_NAMES = (*TARGET_ARRAY_NAMES, *DERIVED_ARRAY_NAMES, "orientation", "reason")
STATUS_DTYPE = "U10"  # fits "unfamiliar", so that every block has the same dtype
REASON_DTYPE = "U80"  # a longer reason is cut off

type Row = dict[str, Any]


def read_recording(path: str | Path, frames: bool = True) -> dict[str, np.ndarray]:
    """Return the answers of one recorded stream as arrays, with a row for each frame.

    Args:
        path: A session, or `rig.mcap:NAME` for one stream of a rig.
        frames: Whether to include the frames themselves.

    Returns:
        `times` in seconds, `seq`, `status`, `reason`, `novelty`, and `mean`, `lower`, `upper` and
        `std`, which are NaN for a frame with no pose; the targets' `names` and `units`; `velocity`,
        `steady`, `orientation` and `derived` with their bounds, as `infer` gives them; `truth`, if
        it was recorded; each `--meta` key; and the latest event at each frame, as `event` (its
        label) and `event.<key>`.
    """
    return ArrayDict(read_answer_chunks(Session.open(path), include_frames=frames).to_dict())


def read_answer_chunks(session: Session, include_frames: bool = False) -> ChunkedArrays:
    """Return the arrays of `read_recording` as blocks that are read on demand."""
    model = session.single_stream.model
    if not (model or include_frames):
        raise NoRowsError(
            f"{_format_address(session)} was recorded with no model; get poses with vlip infer"
        )
    metadata: dict[str, Any] = {}
    if model:
        pose_space = model.spec.space.pose_space
        metadata = {"names": pose_space.names, "units": pose_space.units}
        metadata |= Geometry(model.spec).get_metadata()
    messages: Iterator[RecordedMessage] = (
        message
        for message in session.iter_messages()
        if message.topic.startswith(ROW_TOPIC_PREFIXES)
    )
    if include_frames:
        source = open_session(session)
        metadata |= source.get_metadata()
        # Frames and answers share one pass over the file, and `tee` buffers one block of it.
        messages, frame_messages = tee(messages)
        source = replace(source, iter_readings=partial(session.iter_readings, frame_messages))
        blocks = _join_answers_to_frames(_iter_answer_rows(session, messages), source.iter_blocks())
    else:
        blocks = _iter_answer_blocks(_iter_answer_rows(session, messages))
    return add_session_columns(session, ChunkedArrays(blocks, metadata), RESERVED_NAMES)


def _format_address(session: Session) -> str:
    return f"{session.path}:{next(iter(session.streams))}" if session.is_rig else str(session.path)


def _iter_answer_blocks(rows: Iterator[Row]) -> Iterator[Block]:
    while block_rows := list(islice(rows, CHUNK_ROW_COUNT)):
        yield _stack_rows(block_rows)


def _join_answers_to_frames(rows: Iterator[Row], frame_blocks: Iterable[Block]) -> Iterator[Block]:
    for frame_block in frame_blocks:
        block_rows = list(islice(rows, len(frame_block["frames"])))
        if not block_rows:
            return
        yield dict(frame_block) | _stack_rows(block_rows)


def _stack_rows(rows: list[Row]) -> dict[str, np.ndarray]:
    columns = {}
    for name in rows[0]:
        columns[name] = np.array([row[name] for row in rows])
    columns["status"] = columns["status"].astype(STATUS_DTYPE)
    columns["reason"] = columns["reason"].astype(REASON_DTYPE)
    return columns


def _iter_answer_rows(session: Session, messages: Iterable[RecordedMessage]) -> Iterator[Row]:
    """Yield a row for each frame in `messages`, with the answer that was recorded before it."""
    model = session.single_stream.model
    target_count = len(model.spec.space.pose_space) if model else 0
    missing_values = np.full(target_count, np.nan, np.float32)
    missing_status = "skipped" if model else ""
    motion_columns = _MotionColumns(model.spec) if model else None
    assembler = Assembler()
    answer = None
    has_frames = False
    [stream_name] = session.streams
    has_truth = may_have_topic(session.path, f"{TRUTH_KIND}/{stream_name}")
    truth = missing_values
    for topic, payload, _ in messages:
        if topic.startswith(TRUTH_KIND):
            if model:
                space = model.spec.space.pose_space
                truth = align_truth(unpack_message(payload), space.names, space.units)
        elif not topic.startswith(FRAME_TOPIC_PREFIX):
            group = assembler.add_message(topic, payload)
            answer = group.build_answer() if group else None
        elif frame := unpack_frame(payload):
            row = _build_row(frame, answer, missing_status, missing_values)
            if model and has_truth:
                row["truth"] = truth.astype(np.float32)
            yield row | motion_columns.build_row(answer) if motion_columns else row
            answer = None
            truth = missing_values
            has_frames = True
    if not has_frames:
        raise NoRowsError(
            f"{_format_address(session)} holds no frames; use a recording of a sensor"
        )


def _build_row(
    frame: Frame, answer: Answer | None, missing_status: str, missing_values: np.ndarray
) -> Row:
    row: Row = {
        "times": frame.t / 1e9,
        "seq": frame.seq,
        "status": answer.status if answer else missing_status,
    }
    for column, field_name in ANSWER_FIELD_BY_COLUMN.items():
        values = getattr(answer, field_name) if answer else None
        row[column] = missing_values if values is None else values
    novelty = answer.novelty if answer else None
    row["novelty"] = np.float32(np.nan if novelty is None else novelty)
    row["reason"] = answer.reason if answer else ""
    return row


class _MotionColumns:
    """The columns of the velocity, the steady pose, the orientation and the derived values."""

    def __init__(self, spec: ModelSpec) -> None:
        geometry = Geometry(spec)
        sizes = {}
        if has_motion(spec):
            sizes = dict.fromkeys(POSE_KEYS + INTERVAL_KEYS, len(spec.space.pose_space))
        if geometry.has_orientation:
            sizes["orientation"] = QUATERNION_SIZE
        self._missing_row = {
            name: np.full(size, np.nan, np.float32) for name, size in sizes.items()
        }
        self._derived_names = geometry.derived_space.names if geometry.derived_space else ()

    def build_row(self, answer: Answer | None) -> Row:
        """Return the values in `answer`, with NaN for those that it lacks."""
        row = {}
        for name, missing_values in self._missing_row.items():
            values = getattr(answer, name) if answer else None
            row[name] = missing_values if values is None else values
        if self._derived_names:
            derived = answer.derived if answer else {}
            intervals = answer.derived_intervals if answer else {}
            table = [
                (derived.get(name, np.nan), *intervals.get(name, (np.nan, np.nan)))
                for name in self._derived_names
            ]
            columns = np.array(table, np.float32).T
            row |= zip(DERIVED_ARRAY_NAMES, columns, strict=True)
        return row
