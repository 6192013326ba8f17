"""A model's targets as the positions, rotations and 6 × 6 covariances of ROS, in SI units."""

import logging
import math
from collections.abc import Sequence
from functools import cache
from statistics import NormalDist

import numpy as np

from vlip.calibration.registration.rigid_transform import RigidTransform
from vlip.drivers.arrays.units import LENGTH, get_si_scale, parse_unit
from vlip.models.core.sensor import Sensor
from vlip.models.sensors import SENSORS, load_shipped_profile
from vlip.pipeline.client.answer import Answer
from vlip.pipeline.inference.mounting.angles import (
    DirectionTransform,
    PlaneTransform,
    multiply_quaternions,
)
from vlip.pipeline.inference.mounting.space_transform import COORDINATE_PATTERN

logger = logging.getLogger(__name__)

UNMEASURED_VARIANCE = 1e6  # of a coordinate or a velocity that the model does not infer
UNMEASURED_ANGLE_VARIANCE = math.pi**2 / 3  # that of a uniformly distributed angle
SYMMETRY_AXIS_BY_TARGETS = {DirectionTransform.names: 1, PlaneTransform.names: 2}  # y and z
MAIN_POINT_NAMES = ("", "palm")
CONVERTED_BASE_UNITS = {"m", "rad", "s"}
JACOBIAN_STEP = 1e-6  # in metres or radians

type PointColumns = dict[str, dict[int, int]]  # by point, the target's index for each axis index


def compute_si_scales(units: Sequence[str]) -> np.ndarray:
    """Return the factors that convert lengths, angles and times to SI. Other units get 1."""
    scales = np.ones(len(units))
    for index, unit in enumerate(map(parse_unit, units)):
        if unit and {base for base, _ in unit.dimension} <= CONVERTED_BASE_UNITS:
            scales[index] = unit.scale
    return scales


def find_points(stream: str, names: Sequence[str], units: Sequence[str]) -> PointColumns:
    """Return the 2-D and 3-D points among the targets, with the main one first.

    A plane gives the point where it crosses the z axis. A coordinate with no unit is in metres.
    """
    if tuple(names) == PlaneTransform.names and get_si_scale(units[0], LENGTH):
        return {"": {2: 0}}
    columns_by_point: PointColumns = {}
    for index, (name, unit) in enumerate(zip(names, units, strict=True)):
        match = COORDINATE_PATTERN.fullmatch(name)
        if match and (not unit or get_si_scale(unit, LENGTH)):
            axis = "xyz".index(match["axis"].lower())
            columns_by_point.setdefault(match["prefix"][:-1], {})[axis] = index
    points = [item for item in columns_by_point.items() if {0, 1} <= item[1].keys()]
    if any(not units[index] for _, columns in points for index in columns.values()):
        logger.warning("The coordinates of %s have no unit; ROS gets them as metres", stream)
    return dict(sorted(points, key=lambda item: item[0] not in MAIN_POINT_NAMES))


def compute_velocity_covariance(answer: Answer) -> np.ndarray | None:
    """Return the diagonal covariance (D, D) of the Gaussian that has the velocity's intervals."""
    if answer.velocity is None or answer.velocity_lower is None or answer.velocity_upper is None:
        return None
    width_in_deviations = 2 * NormalDist().inv_cdf((1 + answer.level) / 2)
    return np.diag(np.square((answer.velocity_upper - answer.velocity_lower) / width_in_deviations))


def build_position_jacobian(columns: dict[int, int], scales: np.ndarray) -> np.ndarray:
    """Return the matrix (3, D) that maps the targets to a point's position in metres."""
    jacobian = np.zeros((3, len(scales)))
    for axis, index in columns.items():
        jacobian[axis, index] = scales[index]
    return jacobian


def compute_rotation_jacobian(answer: Answer) -> np.ndarray:
    """Return the rotation (3, D) about the fixed axes per unit of each target, by differences.

    It is zero if the targets are not those of a built-in sensor with an orientation.
    """
    sensor = _find_oriented_sensor(answer.names)
    if answer.orientation is None or answer.value is None or sensor is None:
        return np.zeros((3, len(answer.names)))
    steps = JACOBIAN_STEP * np.eye(len(answer.names) + 1, len(answer.names), k=-1)
    poses = answer.value.astype(float) + steps  # the first row is the pose itself
    names = answer.names
    if sensor.compute_derived and sensor.derived_space:
        poses = np.hstack([poses, sensor.compute_derived(poses)])
        names += sensor.derived_space.names
    assert sensor.compute_orientation
    quaternions = [
        sensor.compute_orientation(dict(zip(names, row, strict=True))) for row in poses.tolist()
    ]
    inverse = [-quaternions[0][0], -quaternions[0][1], -quaternions[0][2], quaternions[0][3]]
    differences = np.array([multiply_quaternions(other, inverse) for other in quaternions[1:]])
    # The vector part of a small rotation is half its angle, if its scalar part is +1 and not -1.
    return 2 * (differences[:, :3] * differences[:, 3:]).T / JACOBIAN_STEP


def find_unmeasured_axes(answer: Answer, rotation_jacobian: np.ndarray) -> np.ndarray:
    """Return the unit vectors (3, K) about which the rotation is unknown.

    These are a finger's own axis, a plane's normal, or all three for a point with no orientation.
    """
    if answer.orientation is None or not rotation_jacobian.any():
        return np.eye(3)
    axis_indices = [
        index
        for names, index in SYMMETRY_AXIS_BY_TARGETS.items()
        if set(names) <= set(answer.names)
    ]
    return RigidTransform.from_quaternion(np.zeros(3), answer.orientation).rotation[:, axis_indices]


def propagate_covariance(
    jacobian: np.ndarray, covariance: np.ndarray, rotation_covariance: np.ndarray
) -> np.ndarray:
    """Return the covariance (6, 6) of a position and a rotation, given their `jacobian` (6, D).

    A coordinate that no target moves gets `UNMEASURED_VARIANCE`, and `rotation_covariance` (3, 3)
    is added to that of the rotation.
    """
    result = jacobian @ covariance @ jacobian.T
    result[:3, :3] += np.diag(UNMEASURED_VARIANCE * ~jacobian[:3].any(axis=1))
    result[3:, 3:] += rotation_covariance
    return (result + result.T) / 2


@cache
def _find_oriented_sensor(names: tuple[str, ...]) -> Sensor | None:
    for sensor in SENSORS.values():
        if sensor.compute_orientation and sensor.shipped_profile_names:
            profile = load_shipped_profile(sensor.shipped_profile_names[0])
            if sensor.build_problem(profile).spec.space.names == names:
                return sensor
    return None
