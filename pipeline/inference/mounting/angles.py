"""The targets whose conversion to the rig's frame is not linear: directions, planes and rotations.

`docs/sensors.md` defines the angles. A function with the parameter `xp` takes floats with `math`,
which is far faster for one pose, or arrays with `numpy`.
"""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from vlip.calibration.registration.rigid_transform import RigidTransform

type Vector = tuple[Any, Any, Any]

MAX_PLANE_SENSOR_TILT_DEG = 45
EULER_SUFFIXES = ("_yaw", "_pitch", "_roll")
MIN_COSINE = 1e-9


class NonlinearTransform:
    """Converts a group of targets of a built-in sensor.

    Attributes:
        names: The targets, in the order of the arguments and the results of a call.
    """

    names: tuple[str, ...]

    def __init__(self, sensor_pose: RigidTransform) -> None:
        self._position = sensor_pose.position.tolist()
        self._rotation = sensor_pose.rotation.tolist()

    def __call__(self, xp: ModuleType, *values: Any) -> tuple[Any, ...]:
        """Return `values` in the rig's frame."""
        raise NotImplementedError


class DirectionTransform(NonlinearTransform):
    """The direction of a finger: +y, rotated by `-pitch` about x and then by `yaw` about z."""

    names = ("pitch", "yaw")

    def __call__(self, xp: ModuleType, *values: Any) -> tuple[Any, ...]:
        """See `NonlinearTransform`."""
        pitch, yaw = values
        rotation = self._rotation
        if rotation[2][2] == 1:  # this keeps the yaw of an upright finger
            return pitch, wrap_angle(yaw + math.atan2(rotation[1][0], rotation[0][0]))
        cosine = xp.cos(pitch)
        x, y, z = rotate_vector(
            rotation, -xp.sin(yaw) * cosine, xp.cos(yaw) * cosine, -xp.sin(pitch)
        )
        return xp.atan2(-z, xp.hypot(x, y)), xp.atan2(-x, y)


class PlaneTransform(NonlinearTransform):
    """The plane z = distance + x · tan(tilt_x) + y · tan(tilt_y)."""

    names = ("distance", "tilt_x", "tilt_y")

    def __init__(self, sensor_pose: RigidTransform) -> None:
        super().__init__(sensor_pose)
        tilt_deg = math.degrees(math.acos(min(abs(self._rotation[2][2]), 1)))
        if round(tilt_deg) > MAX_PLANE_SENSOR_TILT_DEG:
            raise ValueError(
                "a plane's distance is measured along z, so orientation must keep the sensor's z "
                f"axis within {MAX_PLANE_SENSOR_TILT_DEG}° of the rig's +z or -z; "
                f"got {tilt_deg:.0f}°"
            )

    def __call__(self, xp: ModuleType, *values: Any) -> tuple[Any, ...]:
        """See `NonlinearTransform`."""
        distance, tilt_x, tilt_y = values
        x, y, z = rotate_vector(self._rotation, -xp.tan(tilt_x), -xp.tan(tilt_y), 1)  # the normal
        origin_x, origin_y, origin_z = self._position
        distance = origin_z + (distance + x * origin_x + y * origin_y) / z
        return distance, xp.atan(-x / z), xp.atan(-y / z)


def wrap_angle(angle: Any) -> Any:
    """Return the equivalent of `angle` from -π to π."""
    return (angle + math.pi) % math.tau - math.pi


def rotate_vector(rotation: Sequence[Sequence[float]], x: Any, y: Any, z: Any) -> Vector:
    """Multiply the matrix `rotation` by the vector (x, y, z)."""
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = rotation
    return xx * x + xy * y + xz * z, yx * x + yy * y + yz * z, zx * x + zy * y + zz * z


def multiply_quaternions(left: Sequence[float], right: Sequence[float]) -> list[float]:
    """Return the quaternion [x, y, z, w] of the rotation `right`, followed by `left`."""
    left_x, left_y, left_z, left_w = left
    x, y, z, w = right
    return [
        left_w * x + left_x * w + left_y * z - left_z * y,
        left_w * y - left_x * z + left_y * w + left_z * x,
        left_w * z + left_x * y - left_y * x + left_z * w,
        left_w * w - left_x * x - left_y * y - left_z * z,
    ]


def find_euler_names(derived_names: Sequence[str]) -> list[str]:
    """Return the derived values that are the yaw, pitch and roll of `orientation`, if any are."""
    return [name for suffix in EULER_SUFFIXES for name in derived_names if name.endswith(suffix)]


def compute_euler_angles(quaternion: Sequence[float]) -> Vector:
    """Return the yaw, pitch and roll of a rotation about y (roll), x (pitch) and then z (yaw)."""
    x, y, z, w = quaternion
    yaw_sine = 2 * (z * w - x * y)  # this and the next are scaled by cos(pitch)
    yaw_cosine = 1 - 2 * (x * x + z * z)
    return (
        math.atan2(yaw_sine, yaw_cosine),
        math.atan2(2 * (y * z + x * w), math.hypot(yaw_sine, yaw_cosine)),
        math.atan2(2 * (y * w - x * z), 1 - 2 * (x * x + y * y)),
    )


def rotate_euler_half_widths(
    rotation: Sequence[Sequence[float]],
    half_widths: Sequence[float],
    sensor_angles: Sequence[float],
    rig_angles: Sequence[float],
) -> Vector:
    """Return the half-widths of the intervals of `rig_angles`, to first order.

    Args:
        rotation: The sensor's rotation matrix.
        half_widths: Those of `sensor_angles`, whose errors are taken to be uncorrelated.
        sensor_angles: The yaw, pitch and roll in the sensor's frame.
        rig_angles: The same rotation in the rig's frame.
    """
    yaw, pitch, _ = sensor_angles
    sine = math.sin(yaw)
    cosine = math.cos(yaw)
    pitch_cosine = math.cos(pitch)
    axes = (
        (0, 0, 1),
        (cosine, sine, 0),
        (-sine * pitch_cosine, cosine * pitch_cosine, math.sin(pitch)),
    )
    yaw, pitch, _ = rig_angles
    sine = math.sin(yaw)
    cosine = math.cos(yaw)
    pitch_sine = math.sin(pitch)
    pitch_cosine = max(math.cos(pitch), MIN_COSINE)
    yaw_width = pitch_width = roll_width = 0.0
    for axis, half_width in zip(axes, half_widths, strict=True):
        x, y, z = rotate_vector(rotation, *axis)
        roll_rate = (y * cosine - x * sine) / pitch_cosine
        yaw_width = math.hypot(yaw_width, half_width * (z - roll_rate * pitch_sine))
        pitch_width = math.hypot(pitch_width, half_width * (x * cosine + y * sine))
        roll_width = math.hypot(roll_width, half_width * roll_rate)
    return min(yaw_width, math.pi), pitch_width, min(roll_width, math.pi)
