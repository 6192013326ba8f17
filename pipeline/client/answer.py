"""The result of inference on one frame, and probability queries on it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from vlip.pipeline.inference.frame_status import Status

GAUSSIAN_SAMPLE_COUNT = 512
MAX_LISTED_NAMES = 32  # in an error message
MAX_REPR_TARGET_COUNT = 3


@dataclass(frozen=True, repr=False)
class Answer:
    """The pose and its uncertainty for one frame.

    An array is None if the frame has no pose (its status is absent or invalid), or if its topic
    was not requested.

    Attributes:
        stream: The stream's name.
        seq: The frame's sequence number.
        t: The capture time, in nanoseconds.
        status: A value of `Status`.
        names: The name of each target.
        units: The unit of each target, or "".
        level: The nominal coverage of the interval from `lower` to `upper`.
        value: The pose, (targets,).
        lower: The lower bound of each target's interval, (targets,).
        upper: The upper bound of each target's interval, (targets,).
        std: The posterior standard deviations, (targets,).
        covariance: The posterior covariance, (targets, targets).
        samples: The posterior samples, (S, ...) in the shape of the model's target space.
        prediction_set: For a classifier, whether each class is in the conformal set, (classes,).
        frame: The sensor's frame.
        novelty: The frame's novelty score, which is high for a frame unlike the training data.
        multimodal: Whether each target's mean lies between separate modes, (targets,), if known.
        reason: The cause of the status, if there is one to report.
        periods: The period of each circular target, by name.
        velocity: The velocity of each target in its unit per second, (targets,). It is None for
            classes and images, and until two frames of a sequence have a pose.
        velocity_lower: The lower bound of each velocity's interval, (targets,).
        velocity_upper: The upper bound of each velocity's interval, (targets,).
        steady: The pose with less jitter, from this frame and the earlier ones, (targets,).
        steady_lower: The lower bound of its interval, (targets,).
        steady_upper: The upper bound of its interval, (targets,).
        orientation: The quaternion [x, y, z, w] of a hand, a finger or a plane.
        derived: Quantities such as `pinch_distance`, by name. It is empty if there is no pose.
        derived_intervals: The (lower, upper) interval of each of those that has one, by name.
    """

    stream: str
    seq: int
    t: int
    status: str
    names: tuple[str, ...]
    units: tuple[str, ...]
    level: float
    value: np.ndarray | None = None
    lower: np.ndarray | None = None
    upper: np.ndarray | None = None
    std: np.ndarray | None = None
    covariance: np.ndarray | None = None
    samples: np.ndarray | None = None
    prediction_set: np.ndarray | None = None
    frame: np.ndarray | None = None
    novelty: float | None = None
    reason: str = ""
    periods: Mapping[str, float] = field(default_factory=dict)
    velocity: np.ndarray | None = None
    velocity_lower: np.ndarray | None = None
    velocity_upper: np.ndarray | None = None
    steady: np.ndarray | None = None
    steady_lower: np.ndarray | None = None
    steady_upper: np.ndarray | None = None
    orientation: np.ndarray | None = None
    derived: Mapping[str, float] = field(default_factory=dict)
    derived_intervals: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    multimodal: np.ndarray | None = None

    @classmethod
    def from_messages(cls, stream: str, messages: Mapping[str, Mapping[str, Any]]) -> Self:
        """Build an answer from one frame's decoded `messages`, keyed by kind.

        The kinds `pose` and `uncertainty` are required; `samples` and `frame` are optional.
        """
        pose = messages["pose"]
        uncertainty = messages["uncertainty"]
        covariance = uncertainty["covariance"]
        derived_intervals = uncertainty.get("derived") or {}
        return cls(
            stream=stream,
            seq=pose["seq"],
            t=pose["t"],
            status=pose["status"],
            names=tuple(pose["names"]),
            units=tuple(pose.get("units") or [""] * len(pose["names"])),
            level=uncertainty["level"],
            value=_convert_to_array(pose["value"], np.float32),
            lower=_convert_to_array(uncertainty.get("lower"), np.float32),
            upper=_convert_to_array(uncertainty.get("upper"), np.float32),
            std=_convert_to_array(uncertainty.get("std"), np.float32),
            covariance=None if covariance is None else covariance.copy(),
            samples=messages.get("samples", {}).get("data"),
            prediction_set=_convert_to_array(uncertainty.get("prediction_set")),
            frame=messages.get("frame", {}).get("data"),
            novelty=uncertainty["novelty"],
            multimodal=_convert_to_array(
                messages.get("samples", {}).get("multimodal") or uncertainty.get("multimodal")
            ),
            reason=pose.get("reason", ""),
            periods=pose.get("periods", {}),
            velocity=_convert_to_array(pose.get("velocity"), np.float32),
            velocity_lower=_convert_to_array(uncertainty.get("velocity_lower"), np.float32),
            velocity_upper=_convert_to_array(uncertainty.get("velocity_upper"), np.float32),
            steady=_convert_to_array(pose.get("steady"), np.float32),
            steady_lower=_convert_to_array(uncertainty.get("steady_lower"), np.float32),
            steady_upper=_convert_to_array(uncertainty.get("steady_upper"), np.float32),
            orientation=_convert_to_array(pose.get("orientation"), np.float32),
            derived=pose.get("derived") or {},
            derived_intervals={
                name: tuple(interval) for name, interval in derived_intervals.items() if interval
            },
        )

    @property
    def ok(self) -> bool:
        """Whether the status is "ok"."""
        return self.status == Status.OK

    def __repr__(self) -> str:
        status = f"{self.status} ({self.reason})" if self.reason else self.status
        parts = [f"{self.stream} seq {self.seq}: {status}"]
        if self.value is not None:
            columns = np.arange(len(self.names))
            if self.prediction_set is not None:
                columns = np.argsort(-self.value)  # the most probable classes first
            parts += map(self._format_target, columns[:MAX_REPR_TARGET_COUNT].tolist())
            if len(columns) > MAX_REPR_TARGET_COUNT:
                parts.append(f"{len(columns) - MAX_REPR_TARGET_COUNT} more")
        return f"<Answer {'; '.join(parts)}>"

    def __getitem__(self, name: str) -> float:
        """Return the value of the target `name`, or NaN if there is no pose."""
        column = self._find_column(name)
        return math.nan if self.value is None else float(self.value[column])

    def get_point_samples(self, name: str = "") -> np.ndarray:
        """Return the samples (S, 2 or 3) of the targets `name.x`, `name.y` and, if any, `name.z`.

        With no `name`, the targets are `x`, `y` and `z`.
        """
        prefix = f"{name}." if name else ""
        axes = "xyz" if f"{prefix}z" in self.names else "xy"
        columns = [self._find_column(prefix + axis) for axis in axes]
        return self.get_pose_samples()[:, columns]

    def get_pose_samples(self) -> np.ndarray:
        """Return samples of the pose, (S, targets). S is 0 if there is no pose.

        If `samples` holds images or was not requested, they are drawn with a fixed seed from the
        Gaussian with mean `value` and covariance `covariance`.
        """
        if self.value is None:
            return np.empty((0, len(self.names)), np.float32)
        if self.samples is not None and self.samples[0].size == len(self.names):
            return self.samples.reshape(len(self.samples), -1)
        if self.covariance is None:
            raise ValueError("this answer has no covariance; subscribe with `samples=True`")
        rng = np.random.default_rng(0)
        return rng.multivariate_normal(
            self.value, self.covariance, size=GAUSSIAN_SAMPLE_COUNT, check_valid="ignore"
        )

    def probability(self, region: Mapping[str, Sequence[float]] | Callable) -> float:
        """Return the posterior probability that the pose is in `region`, or 0 if there is no pose.

        Args:
            region: A (low, high) range for each of some targets, as in `{"palm.z": (0.05, 0.1)}`.
                The range of a circular target may wrap around. Alternatively, a function from
                the samples (S, targets) to a boolean mask (S,).
        """
        samples = self.get_pose_samples()
        if not len(samples):
            return 0.0
        if callable(region):
            return float(np.mean(region(samples)))
        is_inside = np.ones(len(samples), bool)
        for name, (low, high) in region.items():
            values = samples[:, self._find_column(name)]
            is_inside &= _is_in_range(values, low, high, self.periods.get(name))
        return float(is_inside.mean())

    def probability_near(self, name: str, centre: Sequence[float], radius: float) -> float:
        """Return the probability that the point `name` is within `radius` of `centre`.

        If `centre` has two coordinates, z is ignored. With no pose, the probability is 0.
        """
        offsets = self.get_point_samples(name)[:, : len(centre)] - centre
        if not len(offsets):
            return 0.0
        return float(np.mean(np.linalg.norm(offsets, axis=1) <= radius))

    def _format_target(self, column: int) -> str:
        name = self.names[column]
        text = f"{name}={self[name]:.3g}"
        if self.lower is not None and self.upper is not None and self.prediction_set is None:
            text += f" [{self.lower[column]:.3g}, {self.upper[column]:.3g}]"
        return f"{text} {self.units[column]}".strip()

    def _find_column(self, name: str) -> int:
        if name not in self.names:
            raise KeyError(format_unknown_target(name, self.names))
        return self.names.index(name)


def format_unknown_target(name: str, target_names: Sequence[str]) -> str:
    """Return the error message for a `name` that is not among `target_names`."""
    return f"no target {name!r}; use one of {', '.join(target_names[:MAX_LISTED_NAMES])}"


def _convert_to_array(values: list | None, dtype: type | None = None) -> np.ndarray | None:
    return None if values is None else np.asarray(values, dtype)


def _is_in_range(values: np.ndarray, low: float, high: float, period: float | None) -> np.ndarray:
    if not period:
        return (low <= values) & (values <= high)
    width = high - low if high >= low else (high - low) % period
    return (values - low) % period <= width
