"""Decoding the standard ROS sensor messages as frames."""

import math
import re
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from vlip.drivers.ros.conventions import COMPLEX_AXIS_LABEL

POINT_CLOUD_TYPE = "sensor_msgs/msg/PointCloud2"
INTEGER_TYPES = [f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)]
NUMBER_TYPES = ("Float32", "Float64", *INTEGER_TYPES)
DTYPE_BY_POINT_DATATYPE = dict(enumerate(("i1", "u1", "i2", "u2", "i4", "u4", "f4", "f8"), start=1))
# These match `16UC1`, and `mono16`, `bgra8` or `bayer_rggb8`.
OPENCV_ENCODING_PATTERN = re.compile(r"(?P<bits>8|16|32|64)(?P<kind>[USF])C(?P<channels>\d*)")
NAMED_ENCODING_PATTERN = re.compile(r"(?P<layout>mono|rgba?|bgra?|bayer_[rgb]{4})(?P<bits>8|16)")
DTYPE_KIND_BY_LETTER = {"U": "u", "S": "i", "F": "f"}


def _list_vector_fields(*names: str) -> list[str]:
    return [f"{name}.{axis}" for name in names for axis in "xyz"]


FIELDS_BY_TYPE = {
    "sensor_msgs/msg/Imu": _list_vector_fields("linear_acceleration", "angular_velocity"),
    "sensor_msgs/msg/MagneticField": _list_vector_fields("magnetic_field"),
    "sensor_msgs/msg/Joy": ["axes"],
    "sensor_msgs/msg/Temperature": ["temperature"],
    "sensor_msgs/msg/FluidPressure": ["fluid_pressure"],
    "sensor_msgs/msg/Illuminance": ["illuminance"],
    "geometry_msgs/msg/Vector3Stamped": _list_vector_fields("vector"),
    "geometry_msgs/msg/WrenchStamped": _list_vector_fields("wrench.force", "wrench.torque"),
    **{f"std_msgs/msg/{name}": ["data"] for name in NUMBER_TYPES},
}


def decode_image(message: Any) -> np.ndarray:
    """Return (height, width), or (height, width, channels) if there are several channels."""
    if match := OPENCV_ENCODING_PATTERN.fullmatch(message.encoding):
        kind = DTYPE_KIND_BY_LETTER[match["kind"]]
        channel_count = int(match["channels"] or 1)
    elif match := NAMED_ENCODING_PATTERN.fullmatch(message.encoding):
        kind = "u"
        channel_count = 1 if match["layout"].startswith(("mono", "bayer")) else len(match["layout"])
    else:
        raise ValueError(
            f"the encoding must be mono, rgb, bgr, bayer or such as 32FC1; got {message.encoding!r}"
        )
    dtype = np.dtype(f"{_get_byte_order(message)}{kind}{int(match['bits']) // 8}")
    image = np.ndarray(
        (message.height, message.width, channel_count),
        dtype,
        message.data,
        strides=(message.step, channel_count * dtype.itemsize, dtype.itemsize),
    ).astype(dtype.newbyteorder("="))
    return image[..., 0] if channel_count == 1 else image


def decode_multi_array(message: Any) -> np.ndarray:
    """Return the data in the shape of their layout, or flat if that does not describe them."""
    data = message.data[message.layout.data_offset :]
    dimensions = message.layout.dim
    shape = [dimension.size for dimension in dimensions]
    strides = [dimension.stride for dimension in dimensions]
    if not dimensions:
        return data
    if math.prod(shape) != len(data):
        is_padded = strides[0] == len(data) and all(strides)
        if not is_padded:
            return data
        padded_shape = [
            outer // inner for outer, inner in zip(strides, [*strides[1:], 1], strict=True)
        ]
        return data.reshape(padded_shape)[tuple(map(slice, shape))]
    values = data.reshape(shape)
    if dimensions[-1].label == COMPLEX_AXIS_LABEL and shape[-1] == 2:
        return np.ascontiguousarray(values, np.float32).view(np.complex64)[..., 0]
    return values


def decode_point_cloud(message: Any) -> np.ndarray:
    """Return float32 (points, values), or (height, width, values) for an organised cloud."""
    columns = []
    for field in message.fields:
        if field.datatype not in DTYPE_BY_POINT_DATATYPE:
            raise ValueError(f"the datatype of {field.name!r} must be 1 to 8; got {field.datatype}")
        dtype = np.dtype(_get_byte_order(message) + DTYPE_BY_POINT_DATATYPE[field.datatype])
        shape = (message.height, message.width, max(field.count, 1))
        row_step = message.row_step or message.width * message.point_step
        strides = (row_step, message.point_step, dtype.itemsize)
        columns.append(np.ndarray(shape, dtype, message.data[field.offset :], strides=strides))
    if not columns:
        return np.empty((0, 0), np.float32)
    points = np.concatenate(columns, axis=2, dtype=np.float32)
    return points if message.height > 1 else points.reshape(-1, points.shape[2])


def decode_laser_scan(message: Any) -> np.ndarray:
    """Return the ranges. An infinity, which marks a limit in REP 117, becomes that limit."""
    return np.nan_to_num(
        message.ranges, nan=np.nan, neginf=message.range_min, posinf=message.range_max
    )


def decode_range(message: Any) -> np.ndarray:
    """Return the range with shape (1,), with infinities replaced as in `decode_laser_scan`."""
    ranges = np.array([message.range], np.float32)
    return np.nan_to_num(ranges, nan=np.nan, neginf=message.min_range, posinf=message.max_range)


def decode_fields(field_paths: list[str], message: Any) -> np.ndarray:
    """Return the values at the dotted `field_paths` of `message`, as one flat array."""
    return np.array(attrgetter(*field_paths)(message), float).ravel()


def _get_byte_order(message: Any) -> str:
    return ">" if message.is_bigendian else "<"


FRAME_DECODERS: dict[str, Callable[[Any], np.ndarray]] = {
    "sensor_msgs/msg/Image": decode_image,
    "sensor_msgs/msg/LaserScan": decode_laser_scan,
    "sensor_msgs/msg/Range": decode_range,
    POINT_CLOUD_TYPE: decode_point_cloud,
    **{f"std_msgs/msg/{name}MultiArray": decode_multi_array for name in (*NUMBER_TYPES, "Byte")},
    **{name: partial(decode_fields, paths) for name, paths in FIELDS_BY_TYPE.items()},
}
