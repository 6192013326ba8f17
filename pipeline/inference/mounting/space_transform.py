"""Finding the geometric meaning of each target, and converting values to the rig's frame."""

import math
import re
from collections.abc import Sequence

import numpy as np

from vlip.calibration.registration.rigid_transform import RigidTransform
from vlip.drivers.arrays.name_matching import format_names
from vlip.drivers.arrays.units import LENGTH, compute_conversion_factor, get_si_scale
from vlip.models.core.spaces import TargetSpace
from vlip.pipeline.inference.mounting.angles import (
    DirectionTransform,
    NonlinearTransform,
    PlaneTransform,
    wrap_angle,
)

COORDINATE_PATTERN = re.compile(r"(?P<prefix>|.*[._ ])(?P<axis>[xyz])", re.IGNORECASE)
MAX_TARGET_COUNT = 500  # the time to convert or fuse a covariance is cubic in their number
ROTATION_DECIMALS = 12  # makes a rotation by a multiple of 90° exact
MAX_PLANAR_TILT_SINE = 0.02
JACOBIAN_STEP = 1e-7


class SpaceTransform:
    """Converts the D targets of `space` from the frame of a sensor to that of its rig.

    A point is rotated and translated, and a vector in another unit than a length is rotated.

    Args:
        space: The targets.
        sensor_pose: The sensor's pose in the rig's frame.
        is_built_in: Whether the targets are those of a built-in sensor, whose angles are defined.

    Attributes:
        matrix: The linear part, shape (D, D).
        offset: The translation, shape (D,).
        dependencies: Whether each result depends on each target, shape (D, D).
        nonlinear: The conversion of the targets at `nonlinear_columns`, if there are any.
        bounds: The bounds (2, D) in the rig's frame. They are infinite for a circular target.
        unchanged_names: The targets that have no known geometric meaning.
        unitless_names: The coordinates that have no unit, and are taken to be in metres.

    Raises:
        ValueError: If no target has a geometric meaning, or one has none for `sensor_pose`.
    """

    def __init__(self, space: TargetSpace, sensor_pose: RigidTransform, is_built_in: bool) -> None:
        if space.is_categorical or space.is_image or space.pixel_m:
            kind = "classes" if space.is_categorical else "images"
            raise ValueError(f"{kind} have no position or orientation; remove these settings")
        sensor_pose = sensor_pose._replace(rotation=sensor_pose.rotation.round(ROTATION_DECIMALS))
        self.matrix = np.eye(len(space))
        self.offset = np.zeros(len(space))
        self.unitless_names: list[str] = []
        self.nonlinear: NonlinearTransform | None = None
        self.nonlinear_columns: list[int] = []
        for transform_class in (DirectionTransform, PlaneTransform) if is_built_in else ():
            if set(transform_class.names) <= set(space.names):
                self.nonlinear = transform_class(sensor_pose)
                self.nonlinear_columns = list(map(space.names.index, transform_class.names))
        converted_columns = set(self.nonlinear_columns)
        for columns in _find_vector_columns(space):
            self._add_vector(space, columns, sensor_pose)
            converted_columns.update(columns)
        if not converted_columns:
            raise ValueError(
                "position and orientation need targets that form a point, such as x, y, z or "
                f"tip.x, tip.y, tip.z; got {format_names(space.names)}"
            )
        self.unchanged_names = [
            name for column, name in enumerate(space.names) if column not in converted_columns
        ]
        self.bounds = self._transform_bounds(space)
        self._is_circular = np.isfinite(space.periods).tolist()
        self._nonlinear_block = np.ix_(self.nonlinear_columns, self.nonlinear_columns)
        self.dependencies = self.matrix != 0
        self.dependencies[self._nonlinear_block] = True
        self._sample_matrix = self.matrix.T.astype(np.float32)
        self._sample_offset = self.offset.astype(np.float32)

    def transform_samples(self, samples: np.ndarray) -> np.ndarray:
        """Return float32 `samples` (S, D) in the rig's frame."""
        result = samples @ self._sample_matrix
        result += self._sample_offset
        if self.nonlinear:
            columns = self.nonlinear_columns
            result.T[columns] = self.nonlinear(np, *samples.T[columns])
        return result

    def transform_labels(self, labels: Sequence[float | None]) -> list[float | None]:
        """Return one pose in the rig's frame. A value that depends on a None is None."""
        values = [label or 0.0 for label in labels]
        result = self.matrix @ values + self.offset
        self.write_nonlinear_values(values, result)
        is_missing = self.spread_flags([label is None for label in labels])
        pairs = zip(result.tolist(), is_missing, strict=True)
        return [None if is_value_missing else value for value, is_value_missing in pairs]

    def spread_flags(self, flags: list[bool]) -> list[bool]:
        """Return for each target in the rig's frame whether it depends on a flagged target."""
        return (self.dependencies @ flags).tolist() if any(flags) else flags

    def write_nonlinear_values(self, values: Sequence[float], result: np.ndarray) -> None:
        """Convert the nonlinear targets of one pose, `values`, and write them to `result` (D,)."""
        if self.nonlinear:
            columns = self.nonlinear_columns
            converted = self.nonlinear(math, *(values[column] for column in columns))
            for column, value in zip(columns, converted, strict=True):
                result[column] = value

    def compute_jacobian(self, values: Sequence[float]) -> np.ndarray:
        """Return the derivative (D, D) of the conversion at the pose `values`."""
        if not self.nonlinear:
            return self.matrix
        columns = self.nonlinear_columns
        arguments = [values[column] for column in columns]
        origins = self.nonlinear(math, *arguments)
        jacobian = self.matrix.copy()
        for index, column in enumerate(columns):
            shifted = arguments.copy()
            shifted[index] += JACOBIAN_STEP
            results = self.nonlinear(math, *shifted)
            for row, origin, result in zip(columns, origins, results, strict=True):
                step = wrap_angle(result - origin) if self._is_circular[row] else result - origin
                jacobian[row, column] = step / JACOBIAN_STEP
        return jacobian

    def _add_vector(
        self, space: TargetSpace, columns: list[int], sensor_pose: RigidTransform
    ) -> None:
        """Fill in `matrix` and `offset` for the x, y and any z of one point or vector."""
        names = [space.names[column] for column in columns]
        units = [space.units[column] for column in columns]
        size = len(columns)
        if size == 2 and math.hypot(*sensor_pose.rotation[2, :2]) > MAX_PLANAR_TILT_SINE:
            raise ValueError(
                f"{format_names(names)} have no z, so orientation must keep the sensor's z axis "
                "along the rig's +z or -z"
            )
        factors = [compute_conversion_factor(unit, units[0]) for unit in units]
        if None in factors:
            raise ValueError(f"{format_names(names)} must have convertible units; got {units}")
        scales = np.array(factors)
        rotation = sensor_pose.rotation[:size, :size]
        self.matrix[np.ix_(columns, columns)] = rotation * scales / scales[:, None]
        if not units[0]:
            self.unitless_names += names
        if unit_m := get_si_scale(units[0] or "m", LENGTH):
            self.offset[columns] = sensor_pose.position[:size] / (unit_m * scales)

    def _transform_bounds(self, space: TargetSpace) -> np.ndarray:
        """Return the bounding box of the converted bounds of `space`."""
        terms = np.zeros((2, *self.matrix.shape))
        np.multiply(self.matrix, space.bounds[:, None], out=terms, where=self.matrix != 0)
        bounds = np.sort(terms, axis=0).sum(axis=2) + self.offset
        bounds[:, [*self.nonlinear_columns, *space.circular_indices]] = [[-np.inf], [np.inf]]
        return bounds


def _find_vector_columns(space: TargetSpace) -> list[list[int]]:
    """Return the columns of the x, y and any z of each point or vector. Angles form neither."""
    columns_by_prefix: dict[str, dict[str, int]] = {}
    for column, (name, unit) in enumerate(zip(space.names, space.units, strict=True)):
        match = COORDINATE_PATTERN.fullmatch(name)
        if not match or column in space.circular_indices or compute_conversion_factor(unit, "rad"):
            continue
        columns_by_prefix.setdefault(match["prefix"], {})[match["axis"].lower()] = column
    return [
        [columns[axis] for axis in sorted(columns)]
        for columns in columns_by_prefix.values()
        if columns.keys() >= {"x", "y"}
    ]
