"""Building ROS messages from times and arrays."""

import math
from collections.abc import Sequence

import numpy as np

from vlip.drivers.ros import interfaces as ros
from vlip.drivers.ros.conventions import COMPLEX_AXIS_LABEL

MAX_STAMP_S = 2**31 - 1
FLOAT32_DATATYPE = 7  # `PointField.FLOAT32`
FLOAT32_BYTES = 4


def build_header(time_ns: int, frame_id: str) -> ros.Header:
    """Return a header for a Unix time in nanoseconds, which is clipped to the range of a stamp."""
    seconds, nanoseconds = divmod(time_ns, 10**9)
    return ros.Header(ros.Time(min(seconds, MAX_STAMP_S), nanoseconds), frame_id)


def build_transform(
    header: ros.Header, child_frame_id: str, position: Sequence[float], quaternion: Sequence[float]
) -> ros.TransformStamped:
    """Return the pose of `child_frame_id` in the header's frame. `quaternion` is x, y, z, w."""
    transform = ros.Transform(ros.Vector3(*position), ros.Quaternion(*quaternion))
    return ros.TransformStamped(header, child_frame_id, transform)


def build_point_cloud(
    header: ros.Header, field_names: Sequence[str], points: np.ndarray
) -> ros.PointCloud2:
    """Return an unorganised cloud of `points` (N, len(field_names)), as float32."""
    fields = [
        ros.PointField(name, FLOAT32_BYTES * index, FLOAT32_DATATYPE, count=1)
        for index, name in enumerate(field_names)
    ]
    data = points.astype("<f4").tobytes()
    return ros.PointCloud2(
        header,
        height=1,
        width=len(points),
        fields=fields,
        is_bigendian=False,
        point_step=FLOAT32_BYTES * len(fields),
        row_step=len(data),
        data=data,
        is_dense=bool(np.isfinite(points).all()),
    )


def build_multi_array(values: np.ndarray) -> ros.Float32MultiArray:
    """Return `values` as float32. Complex values get a last dimension of size 2."""
    labels = [f"axis{index}" for index in range(values.ndim)]
    if np.iscomplexobj(values):
        values = np.stack([values.real, values.imag], axis=-1)
        labels.append(COMPLEX_AXIS_LABEL)
    dimensions = [
        ros.MultiArrayDimension(label, values.shape[index], math.prod(values.shape[index:]))
        for index, label in enumerate(labels)
    ]
    data = values.astype(np.float32).ravel().tolist()
    return ros.Float32MultiArray(ros.MultiArrayLayout(dimensions, data_offset=0), data)


def build_frame(header: ros.Header, frame: np.ndarray) -> ros.Image | ros.Float32MultiArray:
    """Return a real 2-D `frame` as an image, and any other as an array with its shape."""
    if frame.ndim != 2 or np.iscomplexobj(frame):
        return build_multi_array(frame)
    height, width = frame.shape
    data = frame.astype("<f4").tobytes()
    return ros.Image(header, height, width, "32FC1", 0, FLOAT32_BYTES * width, data)
