"""Converting a recording, a table or motion capture to an `.npz`, a `.csv` or a session."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from vlip.drivers.arrays.chunked_arrays import Block, ChunkedArrays
from vlip.drivers.arrays.named_arrays import ArraySource, NamedArrays
from vlip.drivers.datasets.pairs import DEFAULT_RATE_HZ
from vlip.drivers.datasets.unlabelled import EMPTY_ARRAY
from vlip.drivers.formats import FileFormat, detect_format, open_named_arrays, open_recording
from vlip.drivers.messages import Frame, pack_frame, pack_message
from vlip.drivers.sessions.reader import TRUTH_TOPIC, RecordedStream, Session
from vlip.drivers.sessions.writer import SessionWriter
from vlip.drivers.source import BLOCK_BYTES
from vlip.drivers.source_address import split_session_address
from vlip.drivers.tables.column_rules import ColumnOption, use_column_rules
from vlip.drivers.tables.csv_writer import save_csv
from vlip.drivers.tables.plain_table import TableHints
from vlip.models.core.problem import CUSTOM_SENSOR_NAME
from vlip.models.utils.files import atomic_write
from vlip.models.utils.outputs import stage_output
from vlip.pipeline.workflows.exports.foxglove import save_for_foxglove
from vlip.pipeline.workflows.exports.ros_bag import save_ros_bag
from vlip.pipeline.workflows.exports.session_events import add_session_columns
from vlip.pipeline.workflows.exports.study import read_study_answers, read_study_events

logger = logging.getLogger(__name__)

SESSION_SUFFIX = ".mcap"
ROS_BAG_SUFFIXES = ("", ".db3")
# These have no row axis, even if their length happens to equal the row count.
METADATA_NAMES = ("names", "units", "low", "high", "periodic", "sensor_position", "sensor_rotation")
PRIMARY_ARRAY_NAMES = ("frames", "targets", "mean")  # the first that exists sets the row count
PER_ROW_ARRAY_NAMES = ("targets", "times", "sequence")
MAX_SESSION_TIME_S = 9e9  # a message's time is an int64 in nanoseconds


def convert(
    given: ArraySource | Sequence[str | Path],
    out: str | Path,
    *,
    holds: str | None = None,
    targets: Sequence[str] = (),
    shape: tuple[int, ...] | None = None,
    units: str | None = None,
    column: ColumnOption = None,
    poses: bool = False,
    events: bool = False,
    stream: str | Sequence[str] | None = None,
    ros: bool = False,
    overwrite: bool = False,
) -> None:
    """Convert a file or a mapping of arrays to another format, one block of rows at a time.

    Args:
        given: The input: a recording, a table, motion capture or a mapping of arrays. With
            `poses` or `events`, it may be a list of sessions, which become one table.
        out: The output path. Its suffix selects the format: `.npz`, `.csv` or `.mcap`; or, for
            a ROS 2 bag, `.db3` or none.
        holds: "frames" or "targets", if all data columns of a plain table have that role.
        targets: The columns of a plain table that are targets. The others are frames.
        shape: The shape of each frame in a plain table.
        units: The unit of lengths, where the input states none.
        column: The roles of a table's columns, as "NAME=ROLE" or by name.
        poses: Whether to export the answers of every stream instead of the frames. An `.mcap` then
            holds JSON messages for Foxglove.
        events: Whether to export a session's events, one to a row, instead of its frames.
        stream: The streams of each session to read, or the topic of a ROS bag.
        ros: Whether to write a session as a ROS 2 bag, even if `out` is an `.mcap`.
        overwrite: Whether to replace `out`, even if no conversion of `given` wrote it.
    """
    output_path = Path(out)
    suffix = output_path.suffix.lower()
    input_paths = _list_input_paths(given)
    stream_names = [stream] if isinstance(stream, str) else list(stream or ())
    if ros or (suffix in ROS_BAG_SUFFIXES and input_paths and _is_session(input_paths[0])):
        _check_are_sessions(input_paths, "ros")
        if len(input_paths) > 1 or events:
            raise ValueError(
                f"{out} would be a ROS 2 bag, which holds one whole session; for a table, name a "
                ".csv or an .npz"
            )
        save_ros_bag(input_paths[0], output_path, stream_names, overwrite=overwrite)
        return
    save = _select_writer(output_path)
    if stream_names:
        input_paths = _select_streams(input_paths, stream_names)
    if holds not in (None, "frames", "targets"):
        raise ValueError(f"`holds=` must be 'frames' or 'targets'; got {holds!r}")
    if events and (poses or suffix == SESSION_SUFFIX):
        raise ValueError("`events=True` writes a .csv or an .npz of its own, without `poses=True`")
    if len(input_paths) > 1 and (suffix == SESSION_SUFFIX or not (poses or events)):
        raise ValueError(
            "several inputs or streams need `poses=True` or `events=True`, and a .csv or an .npz "
            f"as the output; got {output_path.name}"
        )
    if poses or events:
        _check_are_sessions(input_paths, "poses" if poses else "events")
    if poses and _is_recorded_session(output_path):  # as when a shell pattern matches two files
        raise FileExistsError(
            f"{out} is a recorded session, so it cannot be the output; add one, such as study.csv"
        )
    with stage_output(
        output_path,
        suffix,
        command="convert",
        inputs=input_paths,
        auxiliary_inputs=[split_session_address(path)[0] for path in input_paths],
        overwrite=overwrite,
    ) as staging_path:
        if events:
            save(read_study_events(input_paths), staging_path)
        elif poses and suffix == SESSION_SUFFIX:
            save_for_foxglove(Session.open(input_paths[0]), staging_path)
        elif poses:
            save(read_study_answers(input_paths), staging_path)
        else:
            hints = TableHints(
                forced_role=holds,
                default_role="frames" if shape else None,
                targets=targets,
                shape=shape,
                units=units,
            )
            source: Any = input_paths[0] if input_paths else given
            with use_column_rules(column) as rules:
                arrays = _read_input(source, replace(hints, column=rules))
            if EMPTY_ARRAY in arrays.metadata and suffix != ".npz":
                logger.warning("Left out the `%s` frames: only an .npz holds them", EMPTY_ARRAY)
            save(arrays, staging_path)


def _list_input_paths(given: object) -> list[str | Path]:
    """Return the paths that `given` names, of which arrays in memory have none."""
    if isinstance(given, str | Path):
        return [given]
    if isinstance(given, list | tuple) and all(isinstance(item, str | Path) for item in given):
        if not given:
            raise ValueError("the list of inputs is empty; check the pattern that made it")
        return list(given)
    return []


def _is_session(path: str | Path) -> bool:
    return detect_format(path) is FileFormat.SESSION


def _is_recorded_session(path: Path) -> bool:
    try:
        return not Session.open(path).is_converted
    except (OSError, ValueError):
        return False


def _select_streams(paths: Sequence[str | Path], names: Sequence[str]) -> list[str | Path]:
    """Return the address of each of the streams or topics `names` in each of `paths`."""
    addresses: list[str | Path] = []
    for path in paths or [""]:
        has_streams = detect_format(path) in (FileFormat.SESSION, FileFormat.ROS_BAG)
        if not has_streams or split_session_address(path)[1]:
            raise ValueError(
                f"`stream=` needs the plain path of a session or a ROS bag; got {path or 'arrays'}"
            )
        addresses += [f"{path}:{name}" for name in names]
    return addresses


def _check_are_sessions(paths: Sequence[str | Path], keyword: str) -> None:
    other_paths = [path for path in paths if not _is_session(path)]
    if other_paths or not paths:
        remedy = "; for other frames, use vlip infer" if keyword == "poses" else ""
        raise ValueError(
            f"`{keyword}=True` needs an .mcap session as input; got "
            f"{other_paths[0] if paths else 'arrays'}{remedy}"
        )


def _select_writer(output_path: Path) -> Callable[[ChunkedArrays, Path], None]:
    writers: dict[str, Callable[[ChunkedArrays, Path], None]] = {
        ".npz": ChunkedArrays.save,
        ".csv": save_csv,
        SESSION_SUFFIX: _save_session,
    }
    suffix = output_path.suffix.lower()
    if suffix not in writers:
        raise ValueError(
            f"cannot write {output_path.name}; its suffix must be one of {', '.join(writers)}"
        )
    return writers[suffix]


def _read_input(source: ArraySource, hints: TableHints) -> ChunkedArrays:
    session = None
    if isinstance(source, str | Path) and _is_session(source):
        session = Session.open(source)
    # A converted session holds the arrays of its original file, not only frames.
    is_converted_session = session is not None and session.is_converted
    if isinstance(source, str | Path) and not is_converted_session:
        recording = open_recording(Path(source))
        if recording is not None:
            frames = ChunkedArrays(recording.iter_blocks(), recording.get_metadata())
            return add_session_columns(session, frames) if session else frames
    return _split_into_blocks(open_named_arrays(source, hints=hints))


def _split_into_blocks(arrays: NamedArrays) -> ChunkedArrays:
    """Return the arrays that have a row axis as blocks, and the others as metadata."""
    row_count = arrays.count_rows(_find_primary_array(arrays))
    row_array_names = []
    row_bytes = 0
    for name in arrays:
        header = arrays.read_header(name)
        has_rows = header.shape[:1] == (row_count,)
        if name in PER_ROW_ARRAY_NAMES and not has_rows:
            raise ValueError(
                f"`{name}` in {arrays.label} must have {row_count} rows; got shape {header.shape}"
            )
        if has_rows and name not in (*METADATA_NAMES, EMPTY_ARRAY):
            row_array_names.append(name)
            row_bytes += header.dtype.itemsize * math.prod(header.shape[1:])

    def iter_blocks() -> Iterator[Block]:
        block_size = 1 + BLOCK_BYTES // row_bytes
        readers = [arrays.iter_blocks(name, block_size) for name in row_array_names]
        for block_arrays in zip(*readers, strict=True):
            yield dict(zip(row_array_names, block_arrays, strict=True))

    metadata = {name: arrays[name] for name in arrays if name not in row_array_names}
    return ChunkedArrays(iter_blocks(), metadata)


def _find_primary_array(arrays: NamedArrays) -> str:
    """Return the first of `PRIMARY_ARRAY_NAMES` in `arrays`, or else the longest array's name."""
    for name in PRIMARY_ARRAY_NAMES:
        if name in arrays:
            return name
    return max(
        arrays, key=lambda name: arrays.read_header(name).shape[:1], default=PRIMARY_ARRAY_NAMES[0]
    )


def _save_session(arrays: ChunkedArrays, path: Path) -> None:
    metadata = {
        name: _convert_to_json(value)
        for name, value in arrays.metadata.items()
        if name != EMPTY_ARRAY
    }
    # The stored key "notes" marks a session as converted.
    settings = {"origin": metadata.get("source", "file"), "notes": metadata}
    stream_name = metadata.get("sensor", CUSTOM_SENSOR_NAME)
    streams = {stream_name: RecordedStream(settings, model=None)}
    with atomic_write(path) as file, closing(SessionWriter(file, streams)) as writer:
        for kind, payload, time_ns in _iter_session_messages(arrays):
            writer.write(f"{kind}/{stream_name}".encode(), payload, time_ns)
            writer.save_if_due()


def _convert_to_json(value: Any) -> Any:
    array = np.asarray(value)
    if array.dtype.kind == "S":
        array = array.astype(str)
    return array.tolist()


def _iter_session_messages(arrays: ChunkedArrays) -> Iterator[tuple[str, bytes, int]]:
    """Yield the kind, the payload and the time in nanoseconds of each message.

    Each row becomes a `frame` message, preceded by a `truth` message with its other columns.
    """
    first_seq = 0
    sequence_index_by_id: dict[object, int] = {}
    for block in arrays.blocks:
        row_count = len(next(iter(block.values())))
        seqs = first_seq + np.arange(row_count)
        times_s = block.get("times", seqs / DEFAULT_RATE_HZ)
        _check_session_times(times_s)
        # Rows with times and no `sequence` are one time series, and other rows are independent.
        default_ids = np.zeros_like(seqs) if "times" in block else seqs
        sequence_ids = block.get("sequence", default_ids).tolist()
        truth_names = [name for name in block if name not in ("frames", "times")]
        for row, seq in enumerate(seqs.tolist()):
            time_ns = round(1e9 * times_s[row])
            sequence = sequence_index_by_id.setdefault(sequence_ids[row], len(sequence_index_by_id))
            if truth_names:
                # `[row, ...]` gives an array even from one dimension, as `pack_message` requires.
                truth = {name: block[name][row, ...] for name in truth_names}
                yield TRUTH_TOPIC, pack_message(seq, time_ns, **truth), time_ns
            if "frames" in block:
                frame = Frame(seq, time_ns, block["frames"][row, ...], sequence)
                yield "frame", pack_frame(frame), time_ns
        first_seq += row_count


def _check_session_times(times_s: np.ndarray) -> None:
    is_valid = np.isfinite(times_s) & (times_s >= 0) & (times_s < MAX_SESSION_TIME_S)
    if not is_valid.all():
        raise ValueError(
            f"`times` in a session must be from 0 to {MAX_SESSION_TIME_S:g} s; got "
            f"{times_s[~is_valid][0]}; correct them, or write an .npz"
        )
