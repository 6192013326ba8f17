"""The targets that a model infers, and the frames that it reads."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

MIN_IMAGE_SIDE = 8  # pixels
MIN_IMAGE_MASS = 1e-3  # a floor on an image's sum, so that a blank image has a central centroid


def find_point_columns(names: Sequence[str]) -> dict[str, list[int]]:
    """Return the x, y and z column indices of each 3D point among `names`, by the point's name.

    `palm.x`, `palm.y` and `palm.z` are the point "palm". `x`, `y` and `z` are the point "".
    """
    index_by_name = {name: index for index, name in enumerate(names)}
    columns_by_point = {}
    for name in names:
        if name != "x" and not name.endswith(".x"):
            continue
        prefix = name.removesuffix("x")
        coordinate_names = [prefix + axis for axis in "xyz"]
        if all(coordinate in index_by_name for coordinate in coordinate_names):
            point_name = prefix.removesuffix(".")
            columns_by_point[point_name] = [index_by_name[key] for key in coordinate_names]
    return columns_by_point


@dataclass(frozen=True)
class TargetSpace:
    """The D quantities that a model infers. Networks and these methods take them flat.

    Attributes:
        names: The name of each target.
        units: The unit of each target.
        low: The lower bound of each target, which may be infinite.
        high: The upper bound of each target, which may be infinite.
        shape: The shape in which users see the targets.
        circular_indices: The targets that wrap around from `high` to `low`.
        pixel_m: If not 0, the targets are the silhouette of an object, with this pixel pitch.
        is_categorical: Whether the targets are a one-hot class label.
        directions: The (longitude, latitude) indices of each direction on a sphere.
    """

    names: tuple[str, ...]
    units: tuple[str, ...]
    low: tuple[float, ...]
    high: tuple[float, ...]
    shape: tuple[int, ...]
    circular_indices: tuple[int, ...] = ()
    pixel_m: float = 0.0
    is_categorical: bool = False
    directions: tuple[tuple[int, int], ...] = ()

    def __len__(self) -> int:
        return len(self.names)

    @property
    def is_image(self) -> bool:
        """Whether the targets are a 2D grid of one non-circular quantity, at least 8 × 8."""
        if len(self.shape) != 2 or min(self.shape) < MIN_IMAGE_SIDE or self.circular_indices:
            return False
        # A trajectory is 2D too, but each entry of its last axis has a different name.
        base_names = {name.partition("[")[0] for name in self.names}
        return len(base_names) == 1 and len(set(self.units)) == 1

    @cached_property
    def bounds(self) -> np.ndarray:
        """`low` and `high` as an array of shape (2, D)."""
        return np.array([self.low, self.high], np.float32)

    @cached_property
    def periods(self) -> np.ndarray:
        """The period of each target, shape (D,). It is infinite unless the target is circular."""
        low, high = self.bounds
        indices = list(self.circular_indices)
        periods = np.full(len(self), np.inf, np.float32)
        periods[indices] = high[indices] - low[indices]
        return periods

    @cached_property
    def point_columns(self) -> dict[str, list[int]]:
        """The x, y and z column indices of each 3D point, by the point's name."""
        return find_point_columns(self.names)

    @cached_property
    def pose_space(self) -> "TargetSpace":
        """The values on the `pose` topic: the targets, or a silhouette's centroid and area."""
        if not self.pixel_m:
            return self
        height_m, width_m = (self.pixel_m * pixel_count for pixel_count in self.shape)
        return TargetSpace(
            names=("x", "y", "area"),
            units=("m", "m", "m²"),
            low=(-width_m / 2, -height_m / 2, 0.0),
            high=(width_m / 2, height_m / 2, width_m * height_m),
            shape=(3,),
        )

    @cached_property
    def message_metadata(self) -> dict[str, Any]:
        """The keys that describe the targets in each `pose` message."""
        metadata: dict[str, Any] = {"names": self.names, "units": self.units}
        if self.circular_indices:
            metadata["periods"] = {
                self.names[index]: float(self.periods[index]) for index in self.circular_indices
            }
        return metadata

    @cached_property
    def velocity_space(self) -> "TargetSpace":
        """The rate of change of each target, in its unit per second."""
        return TargetSpace(
            names=tuple(f"velocity of {name}" for name in self.names),
            units=tuple(f"{unit or 1}/s" for unit in self.units),
            low=(-np.inf,) * len(self),
            high=(np.inf,) * len(self),
            shape=(len(self),),
        )

    @cached_property
    def moment_matrix(self) -> np.ndarray:
        """The row (x, y, 1) of each pixel, shape (D, 3), in metres from the image's centre.

        A flat image times this matrix gives its two first moments and its sum.
        """
        row_indices, column_indices = np.indices(self.shape)
        row_count, column_count = self.shape
        x = (column_indices - (column_count - 1) / 2) * self.pixel_m
        y = (row_indices - (row_count - 1) / 2) * self.pixel_m
        return np.stack([x.ravel(), y.ravel(), np.ones(x.size)], axis=1, dtype=np.float32)

    def compute_pose(self, targets: np.ndarray) -> np.ndarray:
        """Return the values of `pose_space` for flat `targets` of shape (N, D)."""
        if not self.pixel_m:
            return targets
        moments = targets @ self.moment_matrix
        moments[:, :2] /= np.maximum(moments[:, 2:], MIN_IMAGE_MASS)  # the centroid
        moments[:, 2] *= self.pixel_m**2  # the area
        return moments

    def append_pose(self, targets: np.ndarray) -> np.ndarray:
        """Return flat `targets` (N, D), followed by the pose if they are silhouettes."""
        if not self.pixel_m:
            return targets
        return np.hstack([targets, self.compute_pose(targets)])

    def concatenate(self, others: Sequence["TargetSpace"]) -> "TargetSpace":
        """Return a flat space of these targets, followed by those of `others`."""
        result = self
        for other in others:
            shifted_indices = tuple(len(result) + index for index in other.circular_indices)
            result = TargetSpace(
                names=result.names + other.names,
                units=result.units + other.units,
                low=result.low + other.low,
                high=result.high + other.high,
                shape=(len(result) + len(other),),
                circular_indices=result.circular_indices + shifted_indices,
            )
        return result

    def select_columns(self, columns: list[int]) -> "TargetSpace":
        """Return a flat space of the targets at the indices `columns`."""
        return TargetSpace(
            names=tuple(self.names[column] for column in columns),
            units=tuple(self.units[column] for column in columns),
            low=tuple(self.low[column] for column in columns),
            high=tuple(self.high[column] for column in columns),
            shape=(len(columns),),
            circular_indices=tuple(
                index for index, column in enumerate(columns) if column in self.circular_indices
            ),
        )

    def to_metadata(self) -> dict[str, np.ndarray]:
        """Return the arrays that describe the targets in a data file. An infinite bound is NaN."""
        metadata = {"names": np.array(self.names), "units": np.array(self.units)}
        for key, bounds in (("low", self.low), ("high", self.high)):
            metadata[key] = np.where(np.isinf(bounds), np.nan, bounds)
        if self.directions:
            metadata["directions"] = metadata["names"][np.array(self.directions)]
        metadata["periodic"] = np.isfinite(self.periods)
        return metadata

    def compute_difference(self, values: np.ndarray, origin: np.ndarray) -> np.ndarray:
        """Return `values - origin`, wrapped to within half a period for circular targets."""
        difference = values - origin
        if not self.circular_indices:
            return difference
        return difference - self._finite_periods * np.rint(difference * self._inverse_periods)

    def project_to_bounds(self, values: np.ndarray) -> np.ndarray:
        """Return a copy of `values` (..., D), with circular targets wrapped and others clipped."""
        low, high = self.bounds
        if self.circular_indices:
            period_count = np.floor((values - low) * self._inverse_periods)
            values = values - self._finite_periods * period_count
        values = np.maximum(values, low)
        return np.minimum(values, high, out=values)

    @cached_property
    def _finite_periods(self) -> np.ndarray:
        """`periods`, with 0 for a target that is not circular."""
        return np.nan_to_num(self.periods, posinf=0)

    @cached_property
    def _inverse_periods(self) -> np.ndarray:
        return 1 / self.periods


@dataclass(frozen=True)
class FrameSpec:
    """The shape, number type and rate of a sensor's frames."""

    shape: tuple[int, ...]
    is_complex: bool
    rate_hz: float

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}"

    @property
    def dtype(self) -> np.dtype:
        """The single-precision type to which frames are converted."""
        return np.dtype(np.complex64 if self.is_complex else np.float32)

    @property
    def real_shape(self) -> tuple[int, ...]:
        """The shape of a network's input, with any real and imaginary parts on a last axis."""
        return (*self.shape, 2) if self.is_complex else self.shape

    def is_compatible(self, shape: tuple[int, ...], dtype: np.dtype) -> bool:
        """Return whether a frame of `shape` and `dtype` can be converted to this spec."""
        accepted_kinds = "c" if self.is_complex else "fiub"
        return shape == self.shape and dtype.kind in accepted_kinds

    def to_real(self, frames: np.ndarray) -> np.ndarray:
        """Return `frames` (N, *shape) as float32 (N, *real_shape), without a copy if possible."""
        real_values = np.ascontiguousarray(frames, self.dtype).view(np.float32)
        return real_values.reshape(-1, *self.real_shape)

    def flatten(self, frames: np.ndarray) -> np.ndarray:
        """Return the real values of `frames` (N, *shape), as float32 (N, F)."""
        return self.to_real(frames).reshape(-1, math.prod(self.real_shape))

    def from_real(self, values: np.ndarray) -> np.ndarray:
        """Return `values` (N, *real_shape) as frames (N, *shape). This inverts `to_real`."""
        return np.ascontiguousarray(values, np.float32).view(self.dtype).reshape(-1, *self.shape)
