"""The node that turns the answers of several streams into the payloads of one."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from vlip.models.core.problem import MULTIPLE_TARGETS, ModelSpec
from vlip.pipeline.inference.frame_status import OUTLIER_THRESHOLD, Status
from vlip.pipeline.inference.fusion.agreement import AgreementMonitor
from vlip.pipeline.inference.fusion.gaussian import (
    PosteriorSet,
    compute_average_std,
    compute_weights,
)
from vlip.pipeline.inference.fusion.member import Estimate, Marginals, Member, compute_z_score
from vlip.pipeline.inference.geometry import Geometry
from vlip.pipeline.inference.motion import POSE_KEYS
from vlip.pipeline.inference.mounting.angles import compute_euler_angles, find_euler_names
from vlip.pipeline.inference.noise import NoiseSource
from vlip.pipeline.inference.payloads import INTERVAL_KEYS_BY_VECTOR, UNCERTAINTY_KEYS, Payload

# A fused frame uses only the streams that have the earliest of these statuses.
STATUS_PREFERENCE = (Status.OK, Status.WARMING, Status.UNFAMILIAR, Status.ABSENT, Status.INVALID)
NO_FRAME_REASON = "no stream has a recent frame"
CORRELATION_SHRINKAGE = 1e-3  # keeps the matrices positive definite in single precision
MIN_INTERVAL_S = 1e-6


class MemberAnswer(NamedTuple):
    """A stream's payloads for its latest frame.

    Attributes:
        pose: The `pose` payload, in the rig's frame.
        uncertainty: The `uncertainty` payload.
        age_s: The fused frame's time minus this frame's.
        is_simultaneous: Whether `age_s` is so small that no velocity is needed.
    """

    pose: Payload
    uncertainty: Payload
    age_s: float = 0.0
    is_simultaneous: bool = True


class Fuser:
    """Fuses one frame after another. It uses no clock, so a replay gives the same results.

    Args:
        members: The streams, by name.
        spec: The spec of the first stream's model, whose targets are published.
        level: The coverage of the intervals.
        sample_count: The number of samples for each frame.
        seed: The seed of the samples.

    Attributes:
        pose: The `pose` payload of the latest frame.
        uncertainty: Its `uncertainty` payload.
        agreement: The correlation and any conflict between the streams.
    """

    def __init__(
        self,
        members: Mapping[str, Member],
        spec: ModelSpec,
        level: float,
        sample_count: int,
        seed: int,
    ) -> None:
        space = self._space = spec.space
        self.pose: Payload = {}
        self.uncertainty: Payload = {}
        self.agreement = AgreementMonitor(len(members), len(space))
        self._names = list(members)
        self._members = list(members.values())
        self._z_score = compute_z_score(level)
        self._noise_source = NoiseSource(seed, (sample_count, len(space)), is_pooled=True)
        self._geometry = Geometry(spec)
        derived_space = self._geometry.derived_space
        self._derived_names = derived_space.names if derived_space else ()
        self._euler_names = find_euler_names(self._derived_names)
        self._prior_means = np.array([member.prior_mean for member in self._members])
        self._prior_precisions = np.array([member.prior_precision for member in self._members])
        bounds = np.array([member.bounds for member in self._members])
        self._bounds = np.array([bounds[:, 0].min(axis=0), bounds[:, 1].max(axis=0)])
        # The correlations between different points are too uncertain to weight the streams by.
        group_ids = np.zeros(len(space))
        if len(space.point_columns) > 1:
            for point_index, columns in enumerate(space.point_columns.values()):
                group_ids[columns] = 1 + point_index
        self._identity = np.eye(len(space))
        self._correlation_mask = (1 - CORRELATION_SHRINKAGE) * (group_ids == group_ids[:, None])
        self._previous_time_s = -np.inf
        self._status: Payload = {}
        self._covariance = self._identity

    def update(self, answers: Mapping[int, MemberAnswer], time_s: float) -> None:
        """Compute `pose` and `uncertainty` at `time_s`, from `answers` by the streams' indices."""
        interval_s = max(time_s - self._previous_time_s, MIN_INTERVAL_S)
        self._previous_time_s = time_s
        self.agreement.conflict = None
        answers = _select_answers(answers)
        first_pose: Payload = {
            "status": str(Status.INVALID),
            "reason": NO_FRAME_REASON,
            "value": None,
        }
        if answers:
            first_pose = next(iter(answers.values())).pose
        status: Payload = {
            key: first_pose[key] for key in ("status", "reason") if key in first_pose
        }
        self.pose = dict.fromkeys(("value", *POSE_KEYS, *self._geometry.pose_keys))
        self.uncertainty = dict.fromkeys(
            UNCERTAINTY_KEYS + ("derived",) * bool(self._derived_names)
        )
        used_names = []
        if first_pose["value"] is not None:
            used_names = [self._names[index] for index in answers]
            self._fuse_answers(answers, interval_s)
        if self.agreement.conflict:
            status = {"status": str(Status.UNFAMILIAR), "reason": MULTIPLE_TARGETS}
            self.uncertainty["novelty"] = OUTLIER_THRESHOLD
        self._status = status
        self.pose |= status | self._space.message_metadata | {"streams": used_names}
        self.uncertainty |= status

    def build_samples_payload(self, seq: int) -> Payload:
        """Return the `samples` payload of the latest frame, whose number is `seq`."""
        samples = None
        if self.pose["value"] is not None:
            factor = np.linalg.cholesky(self._covariance)
            samples = self.pose["value"] + self._noise_source.get_noise(seq) @ factor.T
            samples = self._project_to_bounds(samples).astype(np.float32)
            samples = samples.reshape(-1, *self._space.shape)
        return self._status | {"data": samples, "multimodal": self.uncertainty["multimodal"]}

    def _fuse_answers(self, answers: Mapping[int, MemberAnswer], interval_s: float) -> None:
        estimates = [
            self._members[index].read_estimate(answer.pose, answer.uncertainty, answer.age_s)
            for index, answer in answers.items()
        ]
        vectors = self._stack_vectors(estimates)
        means, stds = vectors["value"]
        value = Marginals(means[0], stds[0])
        if len(estimates) > 1:
            value = self._fuse_values(list(answers), estimates, vectors, interval_s)
        fused_vectors = {key: self._average_marginals(vector) for key, vector in vectors.items()}
        if np.array_equal(vectors["steady"], vectors["value"]):
            fused_vectors["steady"] = value
        for key, vector in (fused_vectors | {"value": value}).items():
            self._write_vector(key, vector)

        weights = compute_weights(stds)
        correlation = sum(
            np.outer(factors, factors) * estimate.correlation
            for factors, estimate in zip(np.sqrt(weights), estimates, strict=True)
        )
        correlation += CORRELATION_SHRINKAGE * (self._identity - correlation)
        self._covariance = correlation * np.outer(value.std, value.std)
        self.uncertainty["covariance"] = self._covariance.astype(np.float32)
        self.uncertainty["std"] = value.std.tolist()
        self.uncertainty["novelty"] = max(
            answer.uncertainty["novelty"] for answer in answers.values()
        )
        if self._geometry.pose_keys:
            self._write_geometry(estimates, weights.mean(axis=1))

    def _stack_vectors(self, estimates: Sequence[Estimate]) -> dict[str, Marginals]:
        """Return each vector (M, D) of the streams that know it. Circular values are unwrapped."""
        origin = estimates[0].vectors["value"].mean
        vectors = {}
        for key in INTERVAL_KEYS_BY_VECTOR:
            rows = [estimate.vectors[key] for estimate in estimates if key in estimate.vectors]
            if rows:
                means, stds = np.array(rows).swapaxes(0, 1)
                if key != "velocity":
                    means = origin + self._space.compute_difference(means, origin)
                vectors[key] = Marginals(means, stds)
        return vectors

    def _fuse_values(
        self,
        indices: list[int],
        estimates: Sequence[Estimate],
        vectors: Mapping[str, Marginals],
        interval_s: float,
    ) -> Marginals:
        """Update `agreement`, and return the fused pose of two or more streams."""
        means, stds = vectors["value"]
        origin = means[0]
        scale = stds.min(axis=0)
        scaled_stds = stds / scale
        correlations = np.array([estimate.correlation for estimate in estimates])
        correlations = (
            correlations * self._correlation_mask + CORRELATION_SHRINKAGE * self._identity
        )
        posteriors = PosteriorSet(
            means=(means - origin) / scale,
            covariances=correlations * scaled_stds[:, None] * scaled_stds[:, :, None],
            prior_means=(self._prior_means[indices] - origin) / scale,
            prior_precisions=self._prior_precisions[indices] * np.outer(scale, scale),
        )
        compared_vectors = [vectors["value"]]
        if all("velocity" in estimate.vectors for estimate in estimates):
            compared_vectors.append(vectors["velocity"])
        scores = np.stack(
            [
                np.square(mean - mean[:, None]) / (std**2 + std[:, None] ** 2)
                for mean, std in compared_vectors
            ],
            axis=2,
        )
        mean_variances = (scaled_stds**2 + scaled_stds[:, None] ** 2) / 2
        prior_part, noise_part = posteriors.compute_cross_variances()
        self.agreement.update(
            indices, scores, prior_part / mean_variances, noise_part / mean_variances, interval_s
        )
        mean, covariance = posteriors.fuse(self.agreement.correlation)
        std = np.sqrt(covariance.diagonal() * self.agreement.variance_factors)
        return Marginals(origin + scale * mean, scale * std)

    def _average_marginals(self, vector: Marginals) -> Marginals:
        """Return a weighted average over the streams. It cannot count a shared prior twice."""
        weights = compute_weights(vector.std)
        mean = (weights * vector.mean).sum(axis=0)
        return Marginals(mean, compute_average_std(weights, vector.std, self.agreement.correlation))

    def _write_vector(self, key: str, vector: Marginals) -> None:
        mean = vector.mean if key == "velocity" else self._project_to_bounds(vector.mean)
        ends = mean + self._z_score * np.array([-vector.std, vector.std])
        if key != "velocity":
            half_periods = self._space.periods / 2
            ends = ends.clip(mean - half_periods, mean + half_periods).clip(*self._bounds)
        self.pose[key] = mean.tolist()
        self.uncertainty.update(zip(INTERVAL_KEYS_BY_VECTOR[key], ends.tolist(), strict=True))

    def _project_to_bounds(self, values: np.ndarray) -> np.ndarray:
        if self._space.circular_indices:
            is_circular = np.isfinite(self._space.periods)
            values = np.where(is_circular, self._space.project_to_bounds(values), values)
        return values.clip(*self._bounds)

    def _write_geometry(self, estimates: Sequence[Estimate], weights: np.ndarray) -> None:
        """Write `orientation` and `derived`, as averages with one of `weights` for each stream."""
        stacked = Marginals(*np.array([estimate.derived for estimate in estimates]).swapaxes(0, 1))
        mean = weights @ stacked.mean
        std = weights @ stacked.std  # as if their errors were fully correlated
        derived = dict(zip(self._derived_names, mean.tolist(), strict=True))
        if self._euler_names:  # averaging the angles themselves would fail near a pole
            quaternions = np.array([estimate.orientation for estimate in estimates])
            quaternion = np.copysign(weights, quaternions @ quaternions[0]) @ quaternions
            orientation = (quaternion / np.linalg.norm(quaternion)).tolist()
            self.pose["orientation"] = orientation
            derived.update(zip(self._euler_names, compute_euler_angles(orientation), strict=True))
        elif self._geometry.has_orientation:
            self.pose["orientation"] = self._geometry.compute_orientation(
                [*self.pose["value"], *derived.values()]
            )
        if derived:
            self.pose["derived"] = derived
            self.uncertainty["derived"] = {
                name: None if np.isnan(half_width) else [value - half_width, value + half_width]
                for (name, value), half_width in zip(
                    derived.items(), (self._z_score * std).tolist(), strict=True
                )
            }


def _select_answers(answers: Mapping[int, MemberAnswer]) -> dict[int, MemberAnswer]:
    """Return the answers to fuse. Of unfamiliar ones, that is only the least novel."""
    answers = {
        index: answer
        for index, answer in answers.items()
        if answer.is_simultaneous or answer.pose["velocity"] is not None
    }
    statuses = [answer.pose["status"] for answer in answers.values()]
    status = min(statuses, key=STATUS_PREFERENCE.index, default=None)
    selected = {
        index: answer for index, answer in answers.items() if answer.pose["status"] == status
    }
    if status == Status.UNFAMILIAR:
        index = min(selected, key=lambda index: selected[index].uncertainty["novelty"])
        return {index: selected[index]}
    return selected
