"""Exporting a session as a ROS 2 bag. Importing this module does not need the `ros` extra."""

import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from vlip.drivers.sessions.reader import Session, open_session
from vlip.drivers.source_address import BAG_METADATA_FILENAME
from vlip.models.utils.extras import require_extra
from vlip.models.utils.outputs import lock_output, stage_output

if TYPE_CHECKING:
    from vlip.drivers.ros.interfaces import RosMessage

STORAGE_SUFFIXES = (".db3", ".mcap")
OTHER_OUTPUT_SUFFIXES = (".bag", ".csv", ".npz")


def save_ros_bag(
    session_path: str | Path,
    destination: str | Path,
    stream_names: Sequence[str] | None = None,
    *,
    overwrite: bool = False,
) -> None:
    """Write the answers, frames, truth and events of a session as the topics of `docs/ros.md`.

    It stages and checks `destination` itself, so pass the user's path and not a temporary one.

    Args:
        session_path: A session, or `rig.mcap:NAME` for one of its streams.
        destination: `NAME.db3` or `NAME.mcap` writes that single file, which ROS 2 opens as a bag.
            `.bag` (ROS 1), `.csv` and `.npz` are refused. Any other path, such as one with no
            suffix, becomes a bag directory with `metadata.yaml` and SQLite storage.
        stream_names: The streams to export. None or an empty sequence exports all of them.
        overwrite: Whether to replace an existing file or bag. A directory that holds anything
            else is never replaced.
    """
    require_extra("ros", "a ROS 2 bag")
    output_path = Path(destination)
    suffix = output_path.suffix.lower()
    if suffix in OTHER_OUTPUT_SUFFIXES:
        raise ValueError(
            f"a ROS 2 bag must be a directory, a .db3 or an .mcap; got {output_path.name}"
        )
    session = _select_streams(Session.open(session_path), stream_names)
    if suffix in STORAGE_SUFFIXES:
        with (
            stage_output(
                output_path, suffix, command="convert", inputs=[session.path], overwrite=overwrite
            ) as staging_path,
            _create_staging_directory(staging_path) as directory,
        ):
            bag_directory = Path(directory, "bag")
            _write_session(session, bag_directory, use_mcap=suffix == ".mcap")
            (bag_directory / f"bag{suffix}").replace(staging_path)
        return
    bag_path = output_path.resolve()
    with lock_output(output_path):
        _check_bag_directory(output_path, overwrite)
        with _create_staging_directory(bag_path) as directory:
            staging_path = Path(directory, bag_path.name)
            _write_session(session, staging_path, use_mcap=False)
            _check_bag_directory(output_path, overwrite)
            if bag_path.exists():
                bag_path.replace(Path(directory, f"{bag_path.name}.replaced"))
            staging_path.replace(bag_path)


def _select_streams(session: Session, stream_names: Sequence[str] | None) -> Session:
    for name in stream_names or ():
        if name not in session.streams:
            raise ValueError(
                f"{session.path} has no stream {name}; use {', '.join(session.streams)}"
            )
    if not stream_names:
        return session
    return replace(session, streams={name: session.streams[name] for name in stream_names})


def _create_staging_directory(path: Path) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix=".vlip-bag-", dir=path.parent)


def _check_bag_directory(path: Path, overwrite: bool) -> None:
    if not path.parent.is_dir():
        raise FileNotFoundError(f"the directory {path.parent} does not exist; create it first")
    if not os.path.lexists(path):
        return
    if not path.is_dir():
        raise NotADirectoryError(f"{path} exists and is not a directory; choose another path")
    entries = list(path.iterdir())
    if not entries:
        return
    is_bag = (path / BAG_METADATA_FILENAME).is_file() and all(
        entry.name == BAG_METADATA_FILENAME or entry.suffix == ".db3" for entry in entries
    )
    if not is_bag:
        raise FileExistsError(f"{path} holds files other than a bag's; choose another path")
    if not overwrite:
        raise FileExistsError(f"{path} exists; choose another path, or pass `overwrite=True`")


def _write_session(session: Session, directory: Path, use_mcap: bool) -> None:
    from vlip.drivers.ros.bag_writer import write_bag

    if not write_bag(directory, _iter_ros_messages(session), use_mcap):
        raise ValueError(f"{session.path} holds no frames or answers; pass a recording of a sensor")


def _iter_ros_messages(session: Session) -> Iterator["RosMessage"]:
    """Yield the converted messages, with each stream's metadata before its first frame."""
    from vlip.pipeline.workflows.exports.ros_converter import RosConverter

    converter = RosConverter()
    described_streams = set()
    for topic, payload, _ in session.iter_messages():
        kind, stream = topic.partition("/")[::2]
        for message in converter.convert_message(topic, payload):
            if kind == "frame" and stream not in described_streams:
                described_streams.add(stream)
                stream_session = _select_streams(session, [stream] if session.is_rig else None)
                metadata = open_session(stream_session).get_metadata()
                yield converter.convert_metadata(stream, metadata, message.time_ns)
            yield message
