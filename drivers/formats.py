"""Detecting a file's format, and opening it with the matching reader.

Readers that depend on a large library (mcap, h5py, SciPy, rosbags) are imported on first use.
"""

from dataclasses import replace
from enum import Enum, auto
from itertools import chain, islice
from pathlib import Path

from vlip.drivers.arrays.array_file import ArrayFile
from vlip.drivers.arrays.frame_source import build_source_from_arrays
from vlip.drivers.arrays.named_arrays import AliasedArrays, ArraySource, NamedArrays
from vlip.drivers.arrays.target_conversion import convert_imputation_frames
from vlip.drivers.mocap.motive import is_motive, read_motive
from vlip.drivers.mocap.qualisys import is_qualisys, read_qualisys
from vlip.drivers.mocap.vicon import is_vicon, read_vicon
from vlip.drivers.source import Source
from vlip.drivers.source_address import is_ros_bag, split_session_address
from vlip.drivers.tables.column_rules import ColumnOption
from vlip.drivers.tables.delimited import read_lines
from vlip.drivers.tables.plain_table import TableHints, read_plain_table
from vlip.drivers.vendors.infineon import find_radar_directories, open_infineon
from vlip.models.core.problem import ModelSpec
from vlip.models.core.task import Task
from vlip.models.utils.extras import require_extra
from vlip.models.utils.file_signatures import Content, check_content, identify_content


class FileFormat(Enum):
    """The format of a file or directory, as `detect_format` reports it."""

    ARRAYS = auto()  # an .npz, or a directory of .npy files
    TABLE = auto()  # delimited text, which includes the exports of Motive, Qualisys and Vicon
    C3D = auto()
    SESSION = auto()  # an .mcap, or one of its streams, as in `rig.mcap:left`
    ROS_BAG = auto()  # a directory or a file, or one of its topics, as in `take:/scan`
    INFINEON = auto()
    DEEP_SOLI = auto()
    DIFFUSE_TOF = auto()
    MODEL = auto()  # a .vlip
    UNKNOWN = auto()


FORMAT_BY_SUFFIX = {
    ".npz": FileFormat.ARRAYS,
    ".csv": FileFormat.TABLE,
    ".tsv": FileFormat.TABLE,
    ".txt": FileFormat.TABLE,
    ".gz": FileFormat.TABLE,
    ".c3d": FileFormat.C3D,
    ".mcap": FileFormat.SESSION,
    ".h5": FileFormat.DEEP_SOLI,
    ".hdf5": FileFormat.DEEP_SOLI,
    ".mat": FileFormat.DIFFUSE_TOF,
    ".vlip": FileFormat.MODEL,
}
TABLE_DETECTION_LINE_COUNT = 12  # enough to include the header of Motive, Qualisys or Vicon
TARGET_METADATA_NAMES = ("names", "units", "low", "high")


def detect_format(path: str | Path) -> FileFormat:
    """Return the format of `path`, from its suffix in any letter case or its directory entries.

    Only an .mcap is opened, to tell a ROS bag from a session. `path` need not exist.
    """
    file_path, _ = split_session_address(path)
    if find_radar_directories(file_path):
        return FileFormat.INFINEON
    if is_ros_bag(file_path):
        return FileFormat.ROS_BAG
    if file_path.is_dir():
        return FileFormat.ARRAYS
    return FORMAT_BY_SUFFIX.get(file_path.suffix.lower(), FileFormat.UNKNOWN)


def open_frames(
    source: ArraySource, model_spec: ModelSpec | None = None, *, column: ColumnOption = None
) -> Source:
    """Open the frames of a file in any format, or of arrays in memory.

    Args:
        source: A path, a mapping of arrays, or the array of frames itself.
        model_spec: The spec of the model that will read the frames. For an imputation model, the
            arrays are read as they were for fitting, in its units and its column order.
        column: The roles of a table's columns.
    """
    if isinstance(source, str | Path):
        recording = open_recording(Path(source), "frames")
        if recording is not None:
            return recording
    if model_spec is not None and model_spec.task is Task.IMPUTATION:
        arrays = open_imputation_arrays(source, column=column)
        arrays = convert_imputation_frames(arrays, model_spec.space)
        # Its `targets` are only an alias of the frames, and so are no truth.
        return replace(build_source_from_arrays(arrays), labelled_reader=None)
    return build_source_from_arrays(open_named_arrays(source, "frames", column=column))


def open_recording(path: Path, role: str | None = None) -> Source | None:
    """Open a session, a ROS bag or a vendor's recording as frames.

    Return None for any other format, and for a bag's topic of ground truth. With the `role`
    "frames", such topics are ignored in a bag whose address names no topic.
    """
    file_format = detect_format(path)
    if file_format is FileFormat.SESSION:
        from vlip.drivers.sessions.reader import Session, open_session

        return open_session(Session.open(path))
    _check_exists(path)
    match file_format:
        case FileFormat.INFINEON:
            return open_infineon(_find_single_radar_directory(path))
        case FileFormat.ROS_BAG:
            require_extra("ros", "a ROS bag")
            from vlip.drivers.ros.bag_reader import open_bag_frames

            return open_bag_frames(path, role)
        case FileFormat.DEEP_SOLI:
            from vlip.drivers.vendors.deep_soli import open_deep_soli

            return open_deep_soli(path)
        case FileFormat.DIFFUSE_TOF:
            from vlip.drivers.vendors.diffuse_tof import open_diffuse_tof

            return open_diffuse_tof(path)
        case _:
            return None


def open_named_arrays(
    source: ArraySource,
    default_name: str | None = None,
    hints: TableHints | None = None,
    *,
    column: ColumnOption = None,
) -> NamedArrays:
    """Open an array file, a table, motion capture or a converted session as named arrays.

    Args:
        source: A path, a mapping of arrays, or a single array.
        default_name: The name of a single array (`frames` if None). Without `hints`, it is also
            the role of a table's data columns: "targets" applies to all but those named as
            `frame[...]`, and "frames" applies unless the header shows both roles.
        hints: What the header of a table or of motion capture does not state.
        column: The roles of a table's columns, as "NAME=ROLE" or by name.
    """
    if not isinstance(source, str | Path):
        entries = source if hasattr(source, "keys") else {default_name or "frames": source}
        return NamedArrays("the input", entries)  # type: ignore[arg-type]
    path = Path(source)
    _check_exists(path)
    hints = hints or _build_default_hints(default_name)
    if column is not None:
        hints = replace(hints, column=column)
    match detect_format(path):
        case FileFormat.ARRAYS:
            return ArrayFile(path)
        case FileFormat.INFINEON if path.is_dir():  # it may hold other .npy files as well
            return ArrayFile(path)
        case FileFormat.SESSION:
            from vlip.drivers.sessions.reader import Session

            return NamedArrays(str(path), Session.open(path).read_arrays())
        case FileFormat.ROS_BAG:
            require_extra("ros", "a ROS bag")
            from vlip.drivers.ros.bag_reader import read_bag_arrays

            return read_bag_arrays(path, hints.forced_role or hints.default_role)
        case FileFormat.C3D:
            from vlip.drivers.mocap.c3d import read_c3d

            return NamedArrays(str(path), read_c3d(path, hints.units))
        case FileFormat.TABLE:
            return _read_table(path, hints)
        case _:
            content = identify_content(path)
            cause = "" if content is Content.UNKNOWN else f" (it is {content})"
            raise ValueError(
                f"cannot read {path} as arrays{cause}; use an .npz, a directory of .npy files, a "
                "table (.csv, .tsv, .txt), an .mcap, a .c3d or a ROS bag, or convert a vendor's "
                "recording with vlip convert"
            )


def open_imputation_arrays(source: ArraySource, *, column: ColumnOption = None) -> NamedArrays:
    """Open arrays so that `frames` and `targets` are the same array, as imputation needs.

    A table's columns and a capture's markers are read as targets, so that they keep their names.
    """
    default_name = "targets" if isinstance(source, str | Path) else "frames"
    arrays = open_named_arrays(source, default_name, column=column)
    if "frames" not in arrays and "targets" in arrays:
        return AliasedArrays(arrays, frames="targets")
    has_other_targets = (
        "targets" in arrays
        and arrays.read_header("targets").shape != arrays.read_header("frames").shape
    )
    if has_other_targets or "labels" in arrays:
        # The metadata describes those targets or classes, not the frames, so it is hidden.
        return AliasedArrays(arrays, targets="frames", **dict.fromkeys(TARGET_METADATA_NAMES))
    return AliasedArrays(arrays, targets="frames")


def _check_exists(path: Path) -> None:
    file_path, _ = split_session_address(path)
    if not file_path.exists():
        raise FileNotFoundError(f"no file {file_path}; check the path")


def _find_single_radar_directory(path: Path) -> Path:
    directories = find_radar_directories(path)
    if len(directories) > 1:
        raise ValueError(
            f"{path} holds the recordings of {len(directories)} radars; pass the directory of "
            f"one, such as {directories[0]}"
        )
    return directories[0]


def _build_default_hints(default_name: str | None) -> TableHints:
    if default_name == "targets":
        return TableHints(forced_role="targets")
    return TableHints(default_role=default_name)


def _read_table(path: Path, hints: TableHints) -> NamedArrays:
    """Read delimited text with the reader for the format of its first lines."""
    check_content(path, [Content.UNKNOWN, Content.EMPTY], "a text table")
    remaining_lines = read_lines(path)
    first_lines = list(islice(remaining_lines, TABLE_DETECTION_LINE_COUNT))
    lines = chain(first_lines, remaining_lines)
    if is_motive(first_lines):
        return read_motive(path, lines, hints.units)
    if is_qualisys(first_lines):
        return NamedArrays(str(path), read_qualisys(path, lines, hints.units))
    if is_vicon(first_lines):
        return NamedArrays(str(path), read_vicon(path, lines, hints.units))
    return NamedArrays(str(path), read_plain_table(path, lines, hints))
