"""One stream of a fusion: its prior, and its answers as Gaussians in the fusion's targets."""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from onnx import numpy_helper

from vlip.calibration.registration.rigid_transform import RigidTransform
from vlip.drivers.arrays.name_matching import format_names
from vlip.drivers.arrays.units import compute_conversion_factor
from vlip.models.core.spaces import TargetSpace
from vlip.models.core.task import Task
from vlip.models.deployment.model_file import Model
from vlip.models.deployment.onnx_graph import parse_graph
from vlip.pipeline.inference.geometry import Geometry
from vlip.pipeline.inference.mounting.space_transform import MAX_TARGET_COUNT, SpaceTransform
from vlip.pipeline.inference.payloads import INTERVAL_KEYS_BY_VECTOR, Payload

# The weights that standardise the targets, and so hold the moments of the training prior.
PRIOR_WEIGHT_NAMES = ("target_transform.centre", "target_transform.scale")
MIN_STD = 1e-15


class Marginals(NamedTuple):
    """The mean of each of some values, and the standard deviation that its interval implies."""

    mean: np.ndarray
    std: np.ndarray


class Estimate(NamedTuple):
    """A stream's answer, at the time of a fused frame.

    Attributes:
        vectors: Those of `INTERVAL_KEYS_BY_VECTOR` that are known, each of shape (D,).
        correlation: The posterior's correlation matrix, shape (D, D).
        derived: The derived values, whose `std` is NaN if they have no intervals.
        orientation: The quaternion [x, y, z, w], if there is one.
    """

    vectors: dict[str, Marginals]
    correlation: np.ndarray
    derived: Marginals
    orientation: list[float] | None


def compute_z_score(level: float) -> float:
    """Return the half-width of the interval that holds `level` of a standard normal."""
    return NormalDist().inv_cdf((1 + level) / 2)


class Member:
    """Converts one stream's answers to the order and the units of `space`.

    Args:
        model: The stream's model.
        level: The coverage of its intervals.
        sensor_pose: Its pose in the rig's frame, if it is mounted.
        space: The fusion's targets.

    Attributes:
        bounds: The bounds (2, D) of its values. They are infinite for a circular target.
        prior_mean: The mean (D,) of the prior that it was trained on.
        prior_precision: That prior's inverse covariance (D, D), which is 0 where it is unknown.

    Raises:
        ValueError: If `model` does not infer continuous targets with the names of `space`.
    """

    def __init__(
        self, model: Model, level: float, sensor_pose: RigidTransform | None, space: TargetSpace
    ) -> None:
        own_space = model.spec.space
        if model.spec.task not in (Task.REGRESSION, Task.IMPUTATION) or own_space.is_image:
            raise ValueError("its targets are classes or an image, which need a joint `model`")
        if len(own_space) > MAX_TARGET_COUNT:
            raise ValueError(f"it has {len(own_space)} targets; the limit is {MAX_TARGET_COUNT}")
        if sorted(own_space.names) != sorted(space.names):
            raise ValueError(
                f"its targets are {format_names(own_space.names)}, but the first stream's are "
                f"{format_names(space.names)}"
            )
        self._columns = np.array(list(map(own_space.names.index, space.names)))
        self._block = np.ix_(self._columns, self._columns)
        self._factors = np.array(
            [
                _compute_unit_factor(name, own_space.units[column], unit)
                for name, unit, column in zip(space.names, space.units, self._columns, strict=True)
            ]
        )
        self._z_score = compute_z_score(level)

        is_circular = np.isfinite(own_space.periods)
        bounds = np.where(is_circular, [[-np.inf], [np.inf]], own_space.bounds)
        mean, precision = _read_prior(model)
        if sensor_pose:
            is_built_in = Geometry(model.spec).has_orientation
            transform = SpaceTransform(own_space, sensor_pose, is_built_in)
            bounds = transform.bounds
            mean = np.array(transform.transform_labels(mean.tolist()))
            precision[transform.nonlinear_columns] = 0
            inverse_matrix = np.linalg.inv(transform.matrix)
            precision = inverse_matrix.T @ precision @ inverse_matrix
        self.bounds = bounds[:, self._columns] * self._factors
        self.prior_mean = mean[self._columns] * self._factors
        self.prior_precision = precision[self._block] / np.outer(self._factors, self._factors)

    def read_estimate(self, pose: Payload, uncertainty: Payload, age_s: float) -> Estimate:
        """Return the answer of a frame that has a pose, extrapolated by `age_s` if possible."""
        vectors = {}
        for key, (lower_key, upper_key) in INTERVAL_KEYS_BY_VECTOR.items():
            if pose[key] is not None:
                rows = np.array([pose[key], uncertainty[lower_key], uncertainty[upper_key]])
                vectors[key] = self._read_interval(rows[:, self._columns] * self._factors)
        if age_s and (velocity := vectors.get("velocity")):
            for key in ("value", "steady"):
                mean, std = vectors[key]
                # Adding the standard deviations is right for any correlation of the two errors.
                vectors[key] = Marginals(
                    mean + age_s * velocity.mean, std + abs(age_s) * velocity.std
                )
        covariance = uncertainty["covariance"][self._block].astype(float)
        std = np.sqrt(covariance.diagonal())
        derived_rows = [
            (value, *(uncertainty["derived"][name] or (np.nan, np.nan)))
            for name, value in pose.get("derived", {}).items()
        ]
        derived = self._read_interval(np.reshape(derived_rows, (-1, 3)).T)
        return Estimate(vectors, covariance / np.outer(std, std), derived, pose.get("orientation"))

    def _read_interval(self, rows: np.ndarray) -> Marginals:
        mean, lower, upper = rows
        half_width = np.maximum(mean - lower, upper - mean)  # a bound may cut one side short
        return Marginals(mean, np.maximum(half_width / self._z_score, MIN_STD))


def _compute_unit_factor(name: str, source_unit: str, destination_unit: str) -> float:
    factor = compute_conversion_factor(source_unit, destination_unit)
    if factor is None:
        raise ValueError(
            f"its {name} has the unit {source_unit!r}, but the first stream's has "
            f"{destination_unit!r}"
        )
    return factor


def _read_prior(model: Model) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean (D,) and the diagonal precision (D, D) of the training targets."""
    space = model.spec.space
    weights = {
        tensor.name: numpy_helper.to_array(tensor)
        for tensor in parse_graph(model.graph).graph.initializer
        if tensor.name in PRIOR_WEIGHT_NAMES and tensor.data_location == tensor.DEFAULT
    }
    weights |= model.weights
    if not weights.keys() >= set(PRIOR_WEIGHT_NAMES):
        return np.zeros(len(space)), np.zeros((len(space), len(space)))
    mean, std = (weights[name].astype(float) for name in PRIOR_WEIGHT_NAMES)
    return mean, np.diag(np.isinf(space.periods) / std**2)
