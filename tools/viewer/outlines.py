"""The line drawings of a pose in 3-D. The names of a stream's targets select one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, override

import numpy as np

from vlip.models.core.spaces import find_point_columns
from vlip.tools.viewer.hand_geometry import MARKER_NAMES, POINTS_PER_STRIP, build_hand_strips

type LineStrips = np.ndarray | list[np.ndarray]  # each line strip is (points, 3)

CHIP_HALF_SIZE_M = 0.01
UNNAMED_POINT = ""  # the point whose targets are plain `x`, `y` and `z`


class Outline(ABC):
    """Draws the poses of a stream whose targets are `names`.

    Attributes:
        view_size_m: The size of the region that the camera initially shows.
        camera_position: The camera's initial position, in multiples of `view_size_m`.
        outlined_sample_count: How many posterior samples are drawn as outlines too.
    """

    view_size_m: ClassVar[float]
    camera_position: ClassVar[tuple[float, ...]] = (0.7, -1.1, 0.8)
    outlined_sample_count: ClassVar[int] = 0

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._point_columns = find_point_columns(names)

    @abstractmethod
    def has_required_targets(self) -> bool:
        """Return whether the stream has the targets that this outline is built from."""

    @abstractmethod
    def build_strips(self, poses: np.ndarray) -> LineStrips:
        """Return the line strips of `poses` (N, targets), in metres and ordered by pose."""

    def has_known_size(self) -> bool:
        """Return whether `view_size_m` suits the targets."""
        return True

    def get_sensor_half_size(self, frame: np.ndarray | None) -> Sequence[float]:
        """Return half the width and half the depth of the box that marks the sensor, in metres."""
        return CHIP_HALF_SIZE_M, CHIP_HALF_SIZE_M

    def get_uncertain_points(self) -> list[list[int]]:
        """Return the columns of each 3-D point that is drawn with its samples and ellipsoid."""
        return list(self._point_columns.values())

    def _get_target(self, poses: np.ndarray, name: str, default: float = 0) -> np.ndarray:
        if name not in self._names:
            return np.full(len(poses), default, float)
        return poses[:, self._names.index(name)].astype(float)


class PlaneOutline(Outline):
    """A square patch of the plane that `distance`, `tilt_x` and `tilt_y` define."""

    view_size_m = 0.6
    outlined_sample_count = 24
    DEFAULT_DISTANCE_M = 0.1
    HALF_SIDE_PER_DISTANCE = 0.3
    UNIT_SQUARE = np.array([[1, 1], [1, -1], [-1, -1], [-1, 1], [1, 1]])  # a closed loop

    @override
    def has_required_targets(self) -> bool:
        return "tilt_y" in self._names

    @override
    def build_strips(self, poses: np.ndarray) -> LineStrips:
        distances = self._get_target(poses, "distance", self.DEFAULT_DISTANCE_M)[:, None, None]
        tilt_x = self._get_target(poses, "tilt_x")
        tilt_y = self._get_target(poses, "tilt_y")
        slopes = np.tan(np.column_stack([tilt_x, tilt_y]))
        corners = self.HALF_SIDE_PER_DISTANCE * distances * self.UNIT_SQUARE
        heights = distances + corners @ slopes[:, :, None]
        return np.concatenate([corners, heights], axis=2)


class FingerOutline(Outline):
    """A segment from the fingertip at `x`, `y`, `z`, in the direction of `pitch` and `yaw`."""

    view_size_m = 0.11
    outlined_sample_count = 24
    FINGER_LENGTH_M = 0.05
    HALF_CELL_SIZE_M = 3e-3  # typical; the messages do not carry the true size

    @override
    def has_required_targets(self) -> bool:
        return {"pitch", "yaw"} <= set(self._names) and UNNAMED_POINT in self._point_columns

    @override
    def build_strips(self, poses: np.ndarray) -> LineStrips:
        pitch = self._get_target(poses, "pitch")
        yaw = self._get_target(poses, "yaw")
        tips = poses[:, self._point_columns[UNNAMED_POINT]]
        directions = np.column_stack(
            [np.sin(yaw) * np.cos(pitch), -np.cos(yaw) * np.cos(pitch), np.sin(pitch)]
        )
        return np.stack([tips, tips + self.FINGER_LENGTH_M * directions], axis=1)

    @override
    def get_sensor_half_size(self, frame: np.ndarray | None) -> Sequence[float]:
        """A 2-D frame is drawn as a grid with one cell for each value."""
        if frame is None or frame.ndim != 2:
            return super().get_sensor_half_size(frame)
        row_count, column_count = frame.shape
        return self.HALF_CELL_SIZE_M * column_count, self.HALF_CELL_SIZE_M * row_count


class HandOutline(Outline):
    """A whole hand if all seven markers are targets, and otherwise each complete chain of them.

    It accepts any 3-D points.
    """

    view_size_m = 0.38
    camera_position = (0.75, -0.6, 1.3)  # high enough to separate the fingers
    JOINT_CHAINS = (
        ("thumb_tip", "palm", "index_knuckle", "index_tip"),
        ("index_knuckle", "little_knuckle", "palm"),
        ("little_tip", "little_knuckle", "ring_tip"),
    )

    @override
    def has_required_targets(self) -> bool:
        return bool(self._point_columns)

    @override
    def has_known_size(self) -> bool:
        return "palm" in self._point_columns

    @override
    def get_uncertain_points(self) -> list[list[int]]:
        """The errors of a hand's markers are mostly the palm's, and seven ellipsoids hide it."""
        if self._has_all_markers():
            return [self._point_columns["palm"]]
        return super().get_uncertain_points()

    @override
    def build_strips(self, poses: np.ndarray) -> LineStrips:
        if self._has_all_markers():
            markers = {name: poses[:, self._point_columns[name]] for name in MARKER_NAMES}
            return build_hand_strips(markers).reshape(-1, POINTS_PER_STRIP, 3)
        chains = []  # each is (N, joints, 3)
        for joint_names in self.JOINT_CHAINS:
            if set(joint_names) <= self._point_columns.keys():
                columns = [self._point_columns[name] for name in joint_names]
                chains.append(np.take(poses, columns, axis=1))
        strips: list[np.ndarray] = []
        for pose_strips in zip(*chains, strict=True):
            strips += pose_strips
        return strips

    def _has_all_markers(self) -> bool:
        return self._point_columns.keys() >= set(MARKER_NAMES)


OUTLINE_TYPES = (PlaneOutline, FingerOutline, HandOutline)  # in order of precedence


def select_outline(names: Sequence[str]) -> Outline | None:
    """Return the first outline that the targets `names` support, or None if there is none."""
    for outline_type in OUTLINE_TYPES:
        outline = outline_type(names)
        if outline.has_required_targets():
            return outline
    return None
