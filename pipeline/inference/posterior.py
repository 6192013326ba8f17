"""The calibrated posterior, as a view of an executor's buffers."""

from functools import cache
from typing import NamedTuple

import numpy as np

from vlip.calibration.modes import detect_separate_modes
from vlip.calibration.prediction_sets import compute_prediction_set, compute_stage_index
from vlip.models.core.scores import unpack_scores
from vlip.models.core.task import Task
from vlip.pipeline.backends import Executor
from vlip.pipeline.backends.base import PSEUDO_MAXIMUM_INDEX, RANDOM_SAMPLE_SLICE

# These keep a covariance positive definite in single precision, even if all samples are equal.
MIN_SHRINKAGE_PER_VALUE = 2.4e-7
MIN_RELATIVE_STD = 1e-2  # of the predicted scale
MIN_VARIANCE = 1e-30
MIN_SAMPLES_PER_VALUE = 2
MAX_MODE_SAMPLE_COUNT = 256  # more would not change the verdict


class Interval(NamedTuple):
    """The posterior mean of some values, and the ends of their calibrated intervals."""

    mean: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


class Posterior:
    """The posterior of one frame or, if `batch_index` is a slice, of several along a first axis.

    Its arrays are views of the executor's buffers, so they change with each run.

    Attributes:
        mean: The mean of each target. For a class, that is its probability.
        pose: The mean of the pose, which is the targets or a silhouette's centroid and area.
        pose_interval: The mean and the calibrated interval of the pose, unless it is a class.
        pose_scale: The predicted scale of the pose's error, before calibration.
        velocity_interval: The velocities that a recurrent model infers. Otherwise it is empty.
        derived_interval: The derived values that a recurrent model infers, if any.
        head_covariance: The covariance of the targets. It is empty unless `has_covariance_head`.
        head_variance: The diagonal of `head_covariance`.
        history_length: The number of frames in the history, which the caller sets. It selects the
            threshold of a prediction set.
    """

    def __init__(self, executor: Executor, batch_index: int | slice) -> None:
        model = executor.spec.model
        self.spec = model.spec
        self.space = model.spec.space
        self.task = model.spec.task
        self.has_covariance_head = executor.spec.uses_covariance_head
        self.history_length: int | np.ndarray = 0
        self._max_history_length = model.spec.history_length
        self._score_quantile = model.calibration.get_score_quantile(executor.spec.level)
        self._sample_scale = model.calibration.sample_scale
        self._target_shift = model.correction.target_shift
        self._moves_samples = bool((self._sample_scale != 1).any() or self._target_shift.size)

        summary = executor.summary
        scored_interval = Interval(summary.mean, summary.lower, summary.upper)
        target_index = (batch_index, slice(len(self.space)))
        pose_start = len(self.space) if self.task is Task.SILHOUETTE else 0
        pose_index = (batch_index, slice(pose_start, pose_start + len(self.space.pose_space)))
        self._target_interval = Interval(*(array[target_index] for array in scored_interval))
        self.pose_interval = Interval(*(array[pose_index] for array in scored_interval))
        velocity_index = (batch_index, model.spec.velocity_slice)
        derived_index = (batch_index, model.spec.derived_slice)
        self.velocity_interval = Interval(*(array[velocity_index] for array in scored_interval))
        self.derived_interval = Interval(*(array[derived_index] for array in scored_interval))
        scores = unpack_scores(executor.step.scores, len(model.spec.anomalies))
        self.pose_scale = scores.scale[pose_index]
        self.mean = self._target_interval.mean
        self.pose = self.pose_interval.mean
        self.head_covariance = summary.covariance[batch_index]
        self.head_variance = self.head_covariance.diagonal(axis1=-2, axis2=-1)
        self._raw_pseudo_maximum = executor.step.samples[batch_index, PSEUDO_MAXIMUM_INDEX]
        self._raw_samples = executor.step.samples[batch_index, RANDOM_SAMPLE_SLICE]

    def get_target_interval(self) -> Interval:
        """Return the mean and the calibrated interval of each target."""
        if self.task is Task.CLASSIFICATION:
            return self._compute_class_interval()
        return self._target_interval

    def get_pose_interval(self) -> Interval:
        """Return the mean and the calibrated interval of each value of the pose."""
        if self.task is Task.CLASSIFICATION:
            return self._compute_class_interval()
        return self.pose_interval

    def compute_prediction_set(self) -> np.ndarray:
        """Return for each class whether it is in the conformal prediction set."""
        stage_index = compute_stage_index(self.history_length, self._max_history_length)
        return compute_prediction_set(self.mean, self._score_quantile[stage_index])

    @property
    def pseudo_maximum(self) -> np.ndarray:
        """The sample for zero noise, once the sampler has run."""
        if not self._target_shift.size:
            return self._raw_pseudo_maximum
        return self.space.project_to_bounds(self._raw_pseudo_maximum + self._target_shift)

    def detect_separate_modes(self, samples: np.ndarray) -> np.ndarray:
        """Return for each target whether its mean lies between separate modes of `samples`."""
        samples = samples[..., :MAX_MODE_SAMPLE_COUNT, :]
        return detect_separate_modes(
            self.space.compute_difference(samples, self.mean[..., None, :])
        )

    def compute_samples(self) -> np.ndarray:
        """Return the calibrated samples (..., S, targets), once the sampler has run."""
        if not self._moves_samples:
            return self._raw_samples
        mean = self.mean[..., None, :]
        raw_mean = mean - self._target_shift if self._target_shift.size else mean
        samples = self.space.compute_difference(self._raw_samples, raw_mean)
        samples *= self._sample_scale
        samples += mean
        return self.space.project_to_bounds(samples)

    def compute_std(self, samples: np.ndarray) -> np.ndarray:
        """Return each target's standard deviation over `samples`."""
        offsets = self.space.compute_difference(samples, self.mean[..., None, :])
        _subtract_sample_mean(offsets)
        sample_count = offsets.shape[-2]
        mean_square = _get_mean_weights(sample_count) @ np.square(offsets, out=offsets)
        return np.sqrt(mean_square * (sample_count / (sample_count - 1)))

    def compute_covariance(self, samples: np.ndarray) -> np.ndarray:
        """Return the covariance of one frame's pose over `samples`. It is positive definite.

        The correlations are shrunk, the more the fewer samples there are for each value.
        """
        poses = self.space.compute_pose(samples)
        offsets = self.space.pose_space.compute_difference(poses, self.pose)
        _subtract_sample_mean(offsets)
        sample_count, value_count = offsets.shape
        covariance = offsets.T @ (offsets / (sample_count - 1))
        min_variances = (MIN_RELATIVE_STD * self.pose_scale) ** 2 + MIN_VARIANCE
        variances = np.maximum(covariance.diagonal(), min_variances)
        is_undersampled = sample_count <= MIN_SAMPLES_PER_VALUE * value_count
        shrinkage = value_count / (value_count + 2 * sample_count) if is_undersampled else 0
        covariance *= 1 - max(shrinkage, MIN_SHRINKAGE_PER_VALUE * value_count)
        covariance.flat[:: value_count + 1] = variances
        return covariance

    def _compute_class_interval(self) -> Interval:
        """Extend each class's probability to the values, 0 or 1, that the prediction set allows."""
        is_in_set = self.compute_prediction_set()
        is_only_class = is_in_set & (is_in_set.sum(axis=-1, keepdims=True) == 1)
        lower = np.where(is_only_class, self.mean, 0)
        upper = np.maximum(self.mean, is_in_set)
        return Interval(self.mean, lower, upper)


def _subtract_sample_mean(offsets: np.ndarray) -> None:
    """Centre `offsets` (..., S, D) over the sample axis, in place."""
    offsets -= (_get_mean_weights(offsets.shape[-2]) @ offsets)[..., None, :]


@cache
def _get_mean_weights(sample_count: int) -> np.ndarray:
    """A product with these weights is several times faster than `mean` over the sample axis."""
    return np.full(sample_count, 1 / sample_count, np.float32)
