"""The initial camera of a stream's 3-D view, and its labelled axes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import rerun as rr

from vlip.drivers.arrays.units import round_down_to_step
from vlip.models.core.spaces import find_point_columns
from vlip.pipeline.client.answer import Answer
from vlip.tools.viewer.colours import LABEL_COLOUR, SENSOR_COLOUR
from vlip.tools.viewer.outlines import Outline

CAMERA_TARGET = np.array([0, 0, 0.4])  # in multiples of the view's size
AXIS_LENGTH_FRACTION = 0.5  # of the view's size, before it is rounded down
VIEW_SIZE_PER_DISTANCE = 4  # for points of an unknown scale


class Viewport(NamedTuple):
    """Where the camera starts, and the length of the axes, which is also the grid's spacing."""

    camera_position: np.ndarray
    camera_target: np.ndarray
    axis_length: float
    unit: str

    def log_axes(self, log_static: Callable[[str, Any], None]) -> None:
        """Draw the axes at the origin, with their names at the tips."""
        tips = self.axis_length * np.eye(3)
        strips = np.stack([np.zeros((3, 3)), tips], axis=1)
        log_static("space/axes", rr.LineStrips3D(list(strips), colors=SENSOR_COLOUR, radii=-0.7))
        labels = rr.Points3D(tips, colors=LABEL_COLOUR, radii=-1, labels=list("xyz"))
        log_static("space/axes/labels", labels)


def build_viewport(outline: Outline, answer: Answer, is_in_rig_frame: bool) -> Viewport:
    """Return a view of the sensor, or of the pose in `answer` if it may be far from the origin."""
    size = outline.view_size_m
    point_columns = list(find_point_columns(answer.names).values())
    unit = answer.units[point_columns[0][0]] if point_columns else "m"
    centre = size * CAMERA_TARGET
    offset = np.array(outline.camera_position) - CAMERA_TARGET
    if answer.value is not None and (is_in_rig_frame or not outline.has_known_size()):
        if point_columns:
            points = answer.get_pose_samples()[:, point_columns].reshape(-1, 3)
        else:
            points = np.concatenate(outline.build_strips(answer.value[None]))
        if np.isfinite(points).all() and points.any():
            centre = points.mean(axis=0)
            if not outline.has_known_size():
                size = VIEW_SIZE_PER_DISTANCE * np.linalg.norm(points, axis=1).max()
                centre /= 2
    return Viewport(
        centre + size * offset, centre, round_down_to_step(AXIS_LENGTH_FRACTION * size), unit
    )
