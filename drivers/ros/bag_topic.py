"""Selecting one topic of a ROS bag, and reading its messages."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Self

from rosbags import rosbag1, rosbag2
from rosbags.interfaces import Connection, MessageDefinitionFormat
from rosbags.typesys import Stores, get_types_from_msg, get_typestore
from rosbags.typesys.store import Typestore

from vlip.drivers.mocap.tracks import format_labels
from vlip.drivers.ros.conventions import FRAME_TOPIC_NAME, STATIC_TF_TOPIC, TOPIC_NAMESPACE
from vlip.drivers.source_address import BAG_METADATA_FILENAME, split_session_address

type BagReader = rosbag1.Reader | rosbag2.Reader


@dataclass(frozen=True)
class BagTopic:
    """One topic of a bag. Each iteration opens the bag again.

    Attributes:
        path: The bag's directory or file.
        name: The topic's absolute name.
        type_name: Its message type, such as `sensor_msgs/msg/Image`.
    """

    path: Path
    name: str
    type_name: str

    def __str__(self) -> str:
        return f"{self.path}:{self.name}"

    @classmethod
    def select(cls, address: str | Path, type_names: Collection[str], role: str) -> Self:
        """Return the topic of `BAG:/TOPIC`, or for `BAG` alone its only topic of `type_names`.

        Args:
            address: The bag, with or without a topic.
            type_names: The message types that the caller reads.
            role: What the caller reads the topic as, such as "frames", for error messages.
        """
        path, name = split_session_address(address)
        type_by_topic = read_topic_types(path)
        candidates = [
            topic
            for topic, type_name in type_by_topic.items()
            if type_name in type_names and topic != STATIC_TF_TOPIC
        ]
        if name is None:
            candidates = _find_exported_frame_topics(candidates) or candidates
            if len(candidates) == 1:
                return cls(path, candidates[0], type_by_topic[candidates[0]])
            if candidates:
                raise ValueError(
                    f"{path} has several topics of {role} ({format_labels(candidates)}); name one, "
                    f"as in {path}:{candidates[0]}"
                )
            listing = format_labels([f"{key} ({value})" for key, value in type_by_topic.items()])
            raise ValueError(
                f"{path} has no topic that can be read as {role}; it has {listing or 'no messages'}"
            )
        name = "/" + name.replace("\\", "/").strip("/")
        if name not in type_by_topic:
            raise ValueError(
                f"{path} has no messages on {name}; use one of "
                f"{format_labels(candidates or list(type_by_topic))}"
            )
        if type_by_topic[name] not in type_names:
            short_names = sorted(type_name.rpartition("/")[2] for type_name in type_names)
            raise ValueError(
                f"{path}:{name} has the type {type_by_topic[name]}, which cannot be read as "
                f"{role}; record one of {format_labels(short_names)}"
            )
        return cls(path, name, type_by_topic[name])

    def iter_messages(self) -> Iterator[tuple[int, Any]]:
        """Yield the time in nanoseconds at which each message was recorded, and the message."""
        with _open_reader(self.path) as reader:
            connections = [
                connection
                for connection in reader.connections
                if (_get_topic_name(connection), connection.msgtype) == (self.name, self.type_name)
            ]
            if not connections:  # no connection would select every topic
                return
            typestore = _load_typestore(connections[0])
            is_ros1 = isinstance(reader, rosbag1.Reader)
            deserialise = typestore.deserialize_ros1 if is_ros1 else typestore.deserialize_cdr
            for _, time_ns, data in reader.messages(connections):
                yield time_ns, deserialise(data, self.type_name)


def read_topic_types(path: Path) -> dict[str, str]:
    """Return the message type of each topic of the bag `path` that has messages."""
    with _open_reader(path) as reader:
        return {
            _get_topic_name(connection): connection.msgtype
            for connection in reader.connections
            if connection.msgcount
        }


def get_stamp_ns(message: Any) -> int:
    """Return the time in a message's header, or 0 if it has no header."""
    if not hasattr(message, "header"):
        return 0
    return message.header.stamp.sec * 10**9 + message.header.stamp.nanosec


def _find_exported_frame_topics(topics: list[str]) -> list[str]:
    return [
        topic
        for topic in topics
        if topic.startswith(f"{TOPIC_NAMESPACE}/") and topic.endswith(f"/{FRAME_TOPIC_NAME}")
    ]


def _get_topic_name(connection: Connection) -> str:
    return "/" + connection.topic.lstrip("/")


@contextmanager
def _open_reader(path: Path) -> Iterator[BagReader]:
    """Open a bag. An error within the block is reported as damage to the bag."""
    if path.name == BAG_METADATA_FILENAME:
        path = path.parent
    if path.is_dir() and not (path / BAG_METADATA_FILENAME).exists():
        raise ValueError(
            f"{path} has no {BAG_METADATA_FILENAME}; pass its .db3 file, or run ros2 bag reindex"
        )
    is_ros1 = path.is_file() and path.suffix.lower() == ".bag"
    try:
        with rosbag1.Reader(path) if is_ros1 else rosbag2.Reader(path) as reader:
            yield reader
    except PermissionError:
        raise
    except Exception as error:  # `rosbags` passes on those of SQLite, YAML and each decompressor
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise ValueError(
            f"cannot read {path} as a ROS bag ({cause}); pass a complete, intact bag"
        ) from error


def _load_typestore(connection: Connection) -> Typestore:
    """Use the bag's own definition, since some standard types differ between ROS releases."""
    match connection.msgdef.format:
        case MessageDefinitionFormat.MSG:
            return _parse_definition(connection.msgdef.data, connection.msgtype)
        case MessageDefinitionFormat.NONE:  # bags have held definitions since Iron
            return get_typestore(Stores.ROS2_HUMBLE)
        case _:
            return get_typestore(Stores.LATEST)


@cache
def _parse_definition(definition: str, type_name: str) -> Typestore:
    typestore = get_typestore(Stores.EMPTY)
    typestore.register(get_types_from_msg(definition, type_name))
    return typestore
