"""Motion capture in memory: selecting its columns, transforming them and resampling them."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from vlip.calibration.registration.rigid_transform import RigidTransform
from vlip.drivers.arrays.named_arrays import NamedArrays
from vlip.drivers.arrays.targets import infer_target_space, read_target_names
from vlip.drivers.mocap.tracks import CaptureArrays, format_labels
from vlip.models.core.spaces import TargetSpace

logger = logging.getLogger(__name__)

MAX_TIME_STEP_RATIO = 2.5  # a step of this many median steps is a gap
MAX_MIDPOINT_DISTANCE = 0.501  # in steps; the excess over 0.5 allows for rounding at either end
MIN_STANDARD_DEVIATION = 1e-30

POSE_SUFFIXES = (".x", ".y", ".z", ".qx", ".qy", ".qz", ".qw")
IDENTITY_QUATERNION = (0, 0, 0, 1)
ROTATION_SUFFIX_PATTERN = re.compile(r"\.[qr].")
QUATERNION_NAME_PATTERN = re.compile(r"\.q[xyzw]$")


@dataclass(frozen=True)
class MotionCapture:
    """One sequence of motion capture.

    Attributes:
        label: How error messages refer to it, usually a path.
        space: The names and units of the D columns, such as `palm.x` or `pen.qw`.
        times: Seconds since the first row, strictly increasing, shape (M,).
        values: Shape (M, D), with NaN in gaps.
        untracked_values: For each column of the file that has only gaps, by name, the last value
            that was known before the capture, or NaN.
    """

    label: str
    space: TargetSpace
    times: np.ndarray
    values: np.ndarray
    untracked_values: Mapping[str, float] = field(default_factory=dict)

    @classmethod
    def from_arrays(cls, arrays: NamedArrays) -> Self:
        """Load `targets` and `times`, without the columns that have no finite value."""
        row_count = arrays.count_rows("targets")
        times = arrays.read_column("times", row_count)
        if times is None or row_count < 2 or not (np.diff(times) > 0).all():
            raise ValueError(
                f"{arrays.label} must have at least 2 rows with strictly increasing times; export "
                "a single sequence, with its times"
            )
        values = arrays["targets"].reshape(row_count, -1).astype(float)
        has_values = np.isfinite(values).any(axis=0)
        if not has_values.any():
            raise ValueError(f"{arrays.label} holds only gaps; export it again")
        names = read_target_names(arrays)
        examples = np.where(has_values, values, 0)  # an all-NaN example column would be an error
        space = infer_target_space([arrays], names, examples, detect_bounds=False)
        frozen_values = arrays.frozen_values if isinstance(arrays, CaptureArrays) else {}
        untracked_values = {
            name: frozen_values.get(name, np.nan)
            for index, name in enumerate(names)
            if not has_values[index]
        }
        capture = cls(arrays.label, space, times - times[0], values, untracked_values)
        return capture._select_columns(
            {name: index for index, name in enumerate(names) if has_values[index]}
        )

    def select_targets(self, marker_by_target: Mapping[str, str]) -> Self:
        """Return the positions of the selected markers, renamed to their targets.

        Args:
            marker_by_target: For each target, the name of a marker, a body or a single column.
                `{"palm": "Hand"}` gives `palm.x`, `palm.y` and `palm.z`, but no rotation.
        """
        column_by_name = {}
        for target, marker in marker_by_target.items():
            for suffix, index in self._find_marker_columns(marker).items():
                if not ROTATION_SUFFIX_PATTERN.match(suffix):
                    column_by_name[target + suffix] = index
        return self._select_columns(column_by_name)

    def resolve_sensor_pose(self, origin: str) -> RigidTransform:
        """Return the sensor's pose in the capture's coordinates.

        Args:
            origin: `x,y,z`, `x,y,z,qx,qy,qz,qw`, or the name of a body or marker on the sensor.
        """
        try:
            pose = np.array(re.split(r"[,;\s]+", origin.strip()), float)
        except ValueError:
            pose = self._find_static_pose(origin)
        position = pose[:3]
        quaternion = pose[3:] if len(pose) > 3 else np.array(IDENTITY_QUATERNION)
        has_valid_length = len(pose) in (3, len(POSE_SUFFIXES))
        if not (has_valid_length and np.isfinite(pose).all() and quaternion.any()):
            raise ValueError(
                "`origin=` must be x,y,z, or x,y,z,qx,qy,qz,qw with a non-zero quaternion, or the "
                f"name of a body; got {origin!r}"
            )
        return RigidTransform.from_quaternion(position, quaternion)

    def to_sensor_coordinates(self, sensor_pose: RigidTransform) -> Self:
        """Return a copy with the 3-D points in sensor coordinates, and other columns unchanged."""
        values = self.values.copy()
        for point_indices in self.space.point_columns.values():
            values[:, point_indices] = sensor_pose.to_sensor(values[:, point_indices])
        return replace(self, values=values)

    def get_positions(self) -> np.ndarray:
        """Return the columns of the 3-D points or, if there are none, all at unit variance."""
        point_columns = list(self.space.point_columns.values())
        if point_columns:
            return self.values[:, np.concatenate(point_columns)]
        return self.values / np.nanstd(self.values, axis=0).clip(MIN_STANDARD_DEVIATION)

    def interpolate_values(self, times: np.ndarray) -> np.ndarray:
        """Interpolate linearly at `times`, along the shorter arc for circular columns.

        A quaternion takes the value of the nearest row, since its sign may flip between rows.

        Returns:
            Float32 values with shape (len(times), D), with NaN in gaps and outside the capture.
        """
        row_indices = np.searchsorted(self.times, times).clip(1, len(self.times) - 1) - 1
        time_steps = np.diff(self.times)
        fractions = (times - self.times[row_indices]) / time_steps[row_indices]
        is_quaternion = [bool(QUATERNION_NAME_PATTERN.search(name)) for name in self.space.names]
        weights = np.where(is_quaternion, fractions.round()[:, None], fractions[:, None])
        start_values = self.values[row_indices]
        differences = self.space.compute_difference(self.values[row_indices + 1], start_values)
        values = self.space.project_to_bounds(start_values + weights * differences)

        is_within_capture = abs(fractions - 0.5) < MAX_MIDPOINT_DISTANCE
        is_regular_step = time_steps[row_indices] < MAX_TIME_STEP_RATIO * np.median(time_steps)
        is_valid = is_within_capture & is_regular_step
        return np.where(is_valid[:, None], values, np.nan).astype(np.float32)

    def _find_marker_columns(self, marker: str) -> dict[str, int]:
        """Return the column indices of a tracked `marker` by suffix."""
        column_by_suffix = self._match_marker(marker)
        column_count = len(self.space.names)
        tracked_columns = {
            suffix: index for suffix, index in column_by_suffix.items() if index < column_count
        }
        if not tracked_columns:
            raise ValueError(f"{marker} is never tracked in {self.label}; name another marker")
        return tracked_columns

    def _match_marker(self, marker: str) -> dict[str, int]:
        """Return the column indices of `marker` by suffix, which is "" for a single column.

        The indices continue through `untracked_values`. The first of these that matches exactly
        one marker is used: the exact name, the name in any letter case, and the name after any
        prefix such as `Hand:`.
        """
        expression = rf"{re.escape(marker)}(\.[qr]?[xyzw]|)"
        patterns = (
            re.compile(expression),
            re.compile(expression, re.IGNORECASE),
            re.compile(rf"(?:.*:)?{expression}", re.IGNORECASE),
        )
        for pattern in patterns:
            # An untracked marker does not make the name of a tracked one ambiguous.
            for names in (self.space.names, (*self.space.names, *self.untracked_values)):
                matches = enumerate(map(pattern.fullmatch, names))
                suffix_columns = [(match[1], index) for index, match in matches if match]
                column_by_suffix = dict(suffix_columns)
                is_unambiguous = len(column_by_suffix) == len(suffix_columns)
                if column_by_suffix and is_unambiguous:
                    return column_by_suffix
        marker_names = format_labels(list(self.space.point_columns or self.space.names))
        raise ValueError(f"{self.label} has no single marker {marker!r}; it has {marker_names}")

    def _find_static_pose(self, body: str) -> np.ndarray:
        """Return the median position of a static body, then its median quaternion if it has one.

        For a body that is never tracked, return the last pose that was known before the capture.
        """
        column_by_suffix = self._match_marker(body)
        if ".rx" in column_by_suffix:
            raise ValueError(
                f"{body} in {self.label} has Euler angles, whose rotation order is unknown; export "
                "quaternions"
            )
        column_indices = [
            column_by_suffix[suffix] for suffix in POSE_SUFFIXES if suffix in column_by_suffix
        ]
        is_tracked = max(column_by_suffix.values()) < len(self.space.names)
        untracked_row = [np.nan] * len(self.space.names) + list(self.untracked_values.values())
        poses = (self.values if is_tracked else np.array([untracked_row]))[:, column_indices]
        poses = poses[np.isfinite(poses).all(axis=1)]
        if not len(poses):
            raise ValueError(
                f"{body} is never tracked in {self.label}; set `origin=` to another body, or to "
                "x,y,z,qx,qy,qz,qw"
            )
        if not is_tracked:
            logger.warning("Using the last known pose of %s, from before the capture", body)
        # q and -q are the same rotation, so every sign is aligned with that of the first row.
        is_flipped = poses[:, 3:] @ poses[0, 3:] < 0
        poses[is_flipped, 3:] *= -1
        return np.median(poses, axis=0)

    def _select_columns(self, column_by_name: Mapping[str, int]) -> Self:
        """Return the columns at the mapping's values, renamed to its keys."""
        column_indices = list(column_by_name.values())
        space = replace(self.space.select_columns(column_indices), names=tuple(column_by_name))
        return replace(self, space=space, values=self.values[:, column_indices])
