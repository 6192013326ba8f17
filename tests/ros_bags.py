"""Writing and reading ROS bags with `rosbags` alone, whose types are independent of vlip's."""

from collections import defaultdict

import numpy as np
from rosbags.highlevel import AnyReader
from rosbags.interfaces import Nodetype
from rosbags.rosbag2 import StoragePlugin, Writer
from rosbags.typesys import Stores, get_typestore

TYPESTORE = get_typestore(Stores.ROS2_JAZZY)
START_NS = 1_700_000_000 * 10**9


def build_message(type_name, typestore=TYPESTORE, **fields):
    """Return a message whose other fields are zero. A nested message is given as a dict."""
    _, field_types = typestore.fielddefs[type_name]
    values = [_build_value(kind, detail, fields.get(name)) for name, (kind, detail) in field_types]
    return typestore.types[type_name](*values)


def _build_value(kind, detail, value):
    if kind is Nodetype.NAME:
        return build_message(detail, **(value or {}))
    if kind is Nodetype.BASE:
        return value if value is not None else ("" if detail[0] == "string" else 0)
    (item_kind, item_detail), length = detail
    if value is None:
        value = [0] * (length if kind is Nodetype.ARRAY else 0)
    if item_kind is Nodetype.NAME or item_detail[0] == "string":
        return [_build_value(item_kind, item_detail, item) for item in value]
    return np.array(value, item_detail[0])


def build_header(time_s, frame_id=""):
    """Return the fields of a header at `time_s` after `START_NS`."""
    seconds, nanoseconds = divmod(START_NS + round(time_s * 1e9), 10**9)
    return {"stamp": {"sec": seconds, "nanosec": nanoseconds}, "frame_id": frame_id}


def write_bag(path, messages_by_topic, storage=StoragePlugin.SQLITE3, typestore=TYPESTORE):
    """Write a bag directory, in which the messages of each topic are recorded 0.25 s apart."""
    with Writer(path, version=9, storage_plugin=storage) as writer:
        for topic, messages in messages_by_topic.items():
            type_name = messages[0].__msgtype__
            connection = writer.add_connection(topic, type_name, typestore=typestore)
            for index, message in enumerate(messages):
                data = typestore.serialize_cdr(message, type_name)
                writer.write(connection, START_NS + index * 250_000_000, data)
    return path


def read_bag(path):
    """Return the messages of a bag by topic."""
    messages = defaultdict(list)
    with AnyReader([path]) as reader:
        for connection, _, data in reader.messages():
            messages[connection.topic].append(reader.deserialize(data, connection.msgtype))
    return dict(messages)


def list_components(message, axes="xyz"):
    """Return the fields of a point, a vector or, with the `axes` "xyzw", a quaternion."""
    return [getattr(message, axis) for axis in axes]
