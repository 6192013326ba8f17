"""Converting the payloads of a stream's messages to the rig's frame."""

import logging
import math
from contextlib import suppress
from typing import Any

from vlip.calibration.registration.rigid_transform import RigidTransform
from vlip.drivers.arrays.name_matching import format_names
from vlip.drivers.messages import RIG_FRAME_ID, SENSOR_TRUTH_KEY, pack_message, unpack_message
from vlip.models.core.problem import ModelSpec
from vlip.models.core.spaces import TargetSpace
from vlip.pipeline.inference.geometry import Geometry
from vlip.pipeline.inference.mounting.angles import (
    compute_euler_angles,
    find_euler_names,
    multiply_quaternions,
    rotate_euler_half_widths,
)
from vlip.pipeline.inference.mounting.space_transform import MAX_TARGET_COUNT, SpaceTransform
from vlip.pipeline.inference.mounting.vectors import VectorTransform
from vlip.pipeline.inference.payloads import Payload

logger = logging.getLogger(__name__)


class Mount:
    """A sensor's pose in a rig. Its `transform_` methods change a payload in place.

    For each frame, call `transform_pose` first: it keeps the values that the intervals surround.

    Args:
        sensor_pose: The sensor's pose in the rig's frame.
        spec: The spec of the stream's model. Without one, only its truth is converted.

    Attributes:
        health_fields: The keys that the stream's `health` messages add.

    Raises:
        ValueError: If the targets of `spec` have no meaning in the rig's frame.
    """

    def __init__(self, sensor_pose: RigidTransform, spec: ModelSpec | None) -> None:
        self._sensor_pose = sensor_pose
        self._rotation = sensor_pose.rotation.tolist()
        self._quaternion = sensor_pose.compute_quaternion().tolist()
        self.health_fields = {
            "sensor_position": sensor_pose.position.tolist(),
            "sensor_orientation": self._quaternion,
        }
        self._truth_transforms: dict[tuple[str, ...], SpaceTransform | None] = {}
        if spec:
            self._prepare_transform(spec)

    def log_assumptions(self, stream_name: str) -> None:
        """Warn of the targets that are not converted, and of coordinates that have no unit."""
        for transform in filter(None, self._truth_transforms.values()):
            if transform.unchanged_names:
                logger.warning(
                    "The stream %s publishes %s unchanged: only points and vectors are converted",
                    stream_name,
                    format_names(transform.unchanged_names),
                )
            if transform.unitless_names:
                logger.warning(
                    "The stream %s has no unit for %s; they are taken to be in metres",
                    stream_name,
                    format_names(transform.unitless_names),
                )

    def transform_pose(self, payload: Payload) -> None:
        """Convert a `pose` payload."""
        if payload["value"] is None:
            return
        self._vectors = self._vector_transforms[payload["velocity"] is not None]
        self._vectors.transform_pose(payload)
        if self._is_recurrent:
            payload["steady"] = payload["value"]
        if "orientation" in payload:
            payload["orientation"] = multiply_quaternions(self._quaternion, payload["orientation"])
        if self._euler_names:
            derived = payload["derived"]
            yaw, pitch, roll = self._euler_names
            self._sensor_angles = (derived[yaw], derived[pitch], derived[roll])
            self._rig_angles = compute_euler_angles(payload["orientation"])
            derived[yaw], derived[pitch], derived[roll] = self._rig_angles

    def transform_uncertainty(self, payload: Payload) -> None:
        """Convert an `uncertainty` payload."""
        if payload["covariance"] is None:
            return
        self._vectors.transform_uncertainty(payload)
        if self._is_recurrent:
            payload["steady_lower"] = payload["lower"]
            payload["steady_upper"] = payload["upper"]
        self._transform_modes(payload)
        if self._euler_names:
            self._transform_euler_intervals(payload["derived"])

    def transform_samples(self, payload: Payload) -> None:
        """Convert a `samples` payload."""
        samples = payload["data"]
        if samples is not None:
            flat_samples = samples.reshape(len(samples), -1)
            payload["data"] = self._transform.transform_samples(flat_samples).reshape(samples.shape)
            self._transform_modes(payload)

    def transform_truth(self, packed_truth: bytes) -> bytes:
        """Return a `truth` message in the rig's frame, which keeps the sensor's `value` too."""
        message = unpack_message(packed_truth)
        transform = self._get_truth_transform(tuple(message["names"]), tuple(message["units"]))
        if transform is None:
            return packed_truth
        value = message[SENSOR_TRUTH_KEY] = message["value"]
        message["value"] = value and transform.transform_labels(value)
        return pack_message(**message, frame_id=RIG_FRAME_ID)

    def _prepare_transform(self, spec: ModelSpec) -> None:
        space = spec.space
        if len(space) > MAX_TARGET_COUNT and not space.is_image:
            raise ValueError(
                f"position and orientation apply to at most {MAX_TARGET_COUNT} targets; "
                f"got {len(space)}"
            )
        geometry = Geometry(spec)
        self._transform = SpaceTransform(space, self._sensor_pose, geometry.has_orientation)
        self._truth_transforms[space.names] = self._transform
        self._is_recurrent = spec.is_recurrent  # its steady pose is its pose
        keys = ["value"] if spec.is_recurrent else ["value", "steady"]
        self._vector_transforms = (  # for a frame with no velocity, and for one with it
            VectorTransform(self._transform, space, keys),
            VectorTransform(self._transform, space, [*keys, "velocity"]),
        )
        derived_names = geometry.derived_space.names if geometry.derived_space else ()
        self._euler_names = find_euler_names(derived_names)

    def _get_truth_transform(
        self, names: tuple[str, ...], units: tuple[str, ...]
    ) -> SpaceTransform | None:
        """Return None for the targets of a file that cannot be converted, with no model."""
        if names not in self._truth_transforms:
            self._truth_transforms[names] = None
            size = len(names)
            space = TargetSpace(names, units, (-math.inf,) * size, (math.inf,) * size, (size,))
            with suppress(ValueError):
                self._truth_transforms[names] = SpaceTransform(space, self._sensor_pose, False)
        return self._truth_transforms[names]

    def _transform_modes(self, payload: Payload) -> None:
        if payload["multimodal"]:
            payload["multimodal"] = self._transform.spread_flags(payload["multimodal"])

    def _transform_euler_intervals(self, intervals: dict[str, Any]) -> None:
        names = self._euler_names
        if intervals[names[0]] is None:
            return
        half_widths = []
        for name, angle in zip(names, self._sensor_angles, strict=True):
            lower, upper = intervals[name]
            half_widths.append(max(angle - lower, upper - angle))
        rig_half_widths = rotate_euler_half_widths(
            self._rotation, half_widths, self._sensor_angles, self._rig_angles
        )
        for name, angle, half_width in zip(names, self._rig_angles, rig_half_widths, strict=True):
            intervals[name] = [angle - half_width, angle + half_width]
