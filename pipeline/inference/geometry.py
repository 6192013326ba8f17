"""The orientation and the derived values of a pose, from the hooks of a built-in sensor."""

from typing import Any

import numpy as np

from vlip.models.core.problem import ModelSpec
from vlip.models.core.sensor import Sensor
from vlip.models.sensors import get_front_end_sensor
from vlip.pipeline.inference.posterior import Interval

QUATERNION_SIZE = 4


class Geometry:
    """What a model publishes under `orientation` and `derived`.

    A recurrent model infers its derived values. For any other, they are those of the mean pose,
    and have no intervals.

    Attributes:
        derived_space: The derived values, or None.
        has_orientation: Whether the pose has an orientation.
        pose_keys: Those of the two keys that the model's `pose` messages have.
    """

    def __init__(self, spec: ModelSpec) -> None:
        sensor = _find_built_in_sensor(spec)
        self.derived_space = spec.derived_space
        self._compute_derived = None
        if sensor and not spec.derived_space and sensor.compute_derived:
            self.derived_space = sensor.derived_space
            self._compute_derived = sensor.compute_derived
        self._compute_orientation = sensor.compute_orientation if sensor else None
        self._derived_names = self.derived_space.names if self.derived_space else ()
        self._value_names = spec.space.pose_space.names + self._derived_names
        self.has_orientation = self._compute_orientation is not None
        has_key = {"orientation": self.has_orientation, "derived": bool(self.derived_space)}
        self.pose_keys = tuple(key for key, is_present in has_key.items() if is_present)

    def get_metadata(self) -> dict[str, tuple[str, ...]]:
        """Return the entries that describe the columns of the array `derived`, if there is one."""
        space = self.derived_space
        return {"derived_names": space.names, "derived_units": space.units} if space else {}

    def add_pose_keys(self, payload: dict[str, Any], pose: np.ndarray, derived: Interval) -> None:
        """Add `pose_keys` to the `pose` message, whose `value` is `pose` (D,)."""
        values = payload["value"]
        if self._derived_names:
            mean = self._compute_derived(pose[None])[0] if self._compute_derived else derived.mean
            derived_values = mean.tolist()
            payload["derived"] = dict(zip(self._derived_names, derived_values, strict=True))
            values = values + derived_values
        if self._compute_orientation:
            payload["orientation"] = self.compute_orientation(values)

    def compute_orientation(self, values: list[float]) -> list[float]:
        """Return the quaternion for a pose followed by its derived values, if `has_orientation`."""
        assert self._compute_orientation
        return self._compute_orientation(dict(zip(self._value_names, values, strict=True)))

    def build_derived_intervals(self, derived: Interval) -> dict[str, Any]:
        """Return the `derived` map of the `uncertainty` message."""
        if self._compute_derived:
            return dict.fromkeys(self._derived_names)
        ends = zip(derived.lower.tolist(), derived.upper.tolist(), strict=True)
        return dict(zip(self._derived_names, map(list, ends), strict=True))

    def compute_arrays(self, poses: np.ndarray, derived: Interval) -> dict[str, np.ndarray]:
        """Return the arrays that `vlip infer` writes for the finite `poses` (N, D)."""
        arrays = {}
        values = poses
        if self.derived_space:
            if self._compute_derived:
                mean = self._compute_derived(poses).astype(np.float32)
                derived = Interval(mean, np.full_like(mean, np.nan), np.full_like(mean, np.nan))
            arrays["derived"] = derived.mean
            arrays["derived_lower"] = derived.lower
            arrays["derived_upper"] = derived.upper
            values = np.hstack([poses, derived.mean])
        if self._compute_orientation:
            quaternions = list(map(self.compute_orientation, values.tolist()))
            arrays["orientation"] = np.array(quaternions, np.float32).reshape(-1, QUATERNION_SIZE)
        return arrays


def _find_built_in_sensor(spec: ModelSpec) -> Sensor | None:
    """Return the sensor of the model's front end, if it has hooks and the same targets."""
    sensor = get_front_end_sensor(spec.front_end)
    if sensor is None or not (sensor.compute_orientation or sensor.compute_derived):
        return None
    space = sensor.build_problem(spec.profile).spec.space
    return sensor if (space.names, space.units) == (spec.space.names, spec.space.units) else None
