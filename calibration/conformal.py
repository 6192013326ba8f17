"""Split conformal calibration of each target's interval, from frames held out of training.

The conformity score is a target's absolute error divided by the scale that the model predicts.
Shapes use N for the held-out frames and D for the scored targets.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from vlip.calibration.novelty import NoveltyThresholds

# The rows of the stored quantile table. With many targets it has fewer, to limit its size.
MAX_QUANTILE_COUNT = 1999  # supports levels up to 0.9995
MIN_QUANTILE_COUNT = 199  # supports levels up to 0.995; only a lack of frames gives fewer rows
MAX_LEVEL_ROUNDING = 0.005
MIN_ALIGNED_COUNT = 19  # so that the level 0.95 stays supported
MAX_QUANTILE_TABLE_VALUES = 200_000  # rows × targets

SAMPLE_SCALE_LEVEL = 0.9  # the quantile at which the samples' errors are matched to the true ones
COVERAGE_TOLERANCE = 0.015  # a smaller coverage error is not worth the run time of rescaling


class HeldOutScores(NamedTuple):
    """A model's scores on N held-out frames.

    Attributes:
        errors: The true value minus the posterior mean, in units of the predicted scale, shape
            (N, D). NaN where a target has no label.
        sample_errors: The same for M posterior samples of those frames, shape (M, D). It lacks
            any trailing columns that have no samples, such as velocities.
        residual_scores: How badly each frame fits its predicted pose, shape (N,).
        tie_counts: The result of `count_ties` for each frame, shape (N, 2).
        scales: The predicted scales, shape (N, D), if they are kept.
        row_indices: Each frame's index among those that were run, shape (N,), if they are kept.
    """

    errors: np.ndarray
    sample_errors: np.ndarray
    residual_scores: np.ndarray
    tie_counts: np.ndarray
    scales: np.ndarray = np.zeros(0)
    row_indices: np.ndarray = np.zeros(0, int)


def compute_min_pair_count(level: float) -> int:
    """Return the smallest n for which n independent pairs support `level`: n / (n + 1) >= level."""
    if not 0 < level < 1:
        raise ValueError(f"`level=` must be strictly between 0 and 1, such as 0.9; got {level}")
    # Without the rounding, 0.9 / (1 - 0.9) = 9.000000000000002 would give 10.
    return math.ceil(round(level / (1 - level), 4))


@dataclass(frozen=True)
class Calibration:
    """The calibration that is stored with a model.

    Attributes:
        score_quantiles: Order statistics of each target's conformity scores, in ascending order,
            shape (quantiles, D).
        sample_scale: The factor on each sample's distance from the posterior mean, shape (D,).
        novelty_thresholds: The limits beyond which a frame is unfamiliar.
        calibrated_on: "simulation" or "recordings".
        calibrated_against: "labels", or "hidden values". Hidden values include measurement noise,
            and all of them share one column of `score_quantiles`.
    """

    score_quantiles: np.ndarray
    sample_scale: np.ndarray
    novelty_thresholds: NoveltyThresholds
    calibrated_on: str
    calibrated_against: str = "labels"

    @classmethod
    def fit(
        cls,
        held_out_scores: HeldOutScores,
        calibrated_on: str,
        correlation_length: float = 1,
        *,
        aligns_levels: bool = False,
    ) -> Self:
        """Fit the score quantiles, the sample scale and the novelty thresholds.

        Args:
            held_out_scores: The model's scores on frames that it was not trained on.
            calibrated_on: "simulation" or "recordings".
            correlation_length: The number of consecutive frames that count as one independent
                frame, because their errors are correlated.
            aligns_levels: Whether to make 0.9 one of the table's levels, at a small cost in
                `max_level`. Otherwise few, correlated units round it up by as much as 0.04.
        """
        target_scores = [_sort_scores(errors) for errors in held_out_scores.errors.T]
        labelled_count = min(map(len, target_scores))
        # The small term keeps an integer quotient from being rounded down by floating-point error.
        independent_count = int(labelled_count / correlation_length + 1e-6)
        if independent_count < 1:
            raise ValueError(
                f"calibration needs at least {math.ceil(correlation_length)} labelled frames for "
                f"each target, but one target has {labelled_count}; add pairs"
            )

        size_limit = max(MIN_QUANTILE_COUNT, MAX_QUANTILE_TABLE_VALUES // len(target_scores))
        quantile_count = min(independent_count, MAX_QUANTILE_COUNT, size_limit)
        if aligns_levels and correlation_length > 1 and quantile_count >= MIN_ALIGNED_COUNT:
            quantile_count = _align_quantile_count(quantile_count)
        effective_counts = [
            _estimate_effective_count(errors, correlation_length)
            for errors in held_out_scores.errors.T
        ]
        quantiles = [
            _thin_scores(scores, quantile_count, effective_count)
            for scores, effective_count in zip(target_scores, effective_counts, strict=True)
        ]

        target_sample_scores = abs(held_out_scores.sample_errors.T)
        sample_scales = [
            _estimate_sample_scale(scores, sample_scores, independent_count)
            for scores, sample_scores in zip(target_scores, target_sample_scores, strict=False)
        ]

        novelty_thresholds = NoveltyThresholds.fit(
            held_out_scores.residual_scores,
            held_out_scores.tie_counts,
            effective_sample_count=len(held_out_scores.residual_scores) / correlation_length,
        )
        return cls(
            score_quantiles=np.stack(quantiles, axis=1),
            sample_scale=np.array(sample_scales, np.float32),
            novelty_thresholds=novelty_thresholds,
            calibrated_on=calibrated_on,
        )

    @property
    def max_level(self) -> float:
        """The highest coverage level that `score_quantiles` supports."""
        quantile_count = len(self.score_quantiles)
        return quantile_count / (quantile_count + 1)

    def widen(self, factors: np.ndarray) -> Self:
        """Return a copy whose intervals and samples are wider by `factors`, one for each target."""
        score_quantiles = self.score_quantiles.copy()
        score_quantiles[:, : len(factors)] *= factors
        sample_scale = (self.sample_scale * factors).astype(np.float32)
        return replace(self, score_quantiles=score_quantiles, sample_scale=sample_scale)

    def keep_targets(self, previous: "Calibration", keep_mask: np.ndarray) -> Self:
        """Return a copy with the intervals and samples of `previous` for a mask (D,) of targets.

        It supports the levels that both do.
        """
        row_count = min(len(self.score_quantiles), len(previous.score_quantiles))
        new_quantiles, old_quantiles = (
            _thin_scores(quantiles, row_count, len(quantiles))
            for quantiles in (self.score_quantiles, previous.score_quantiles)
        )
        sample_mask = keep_mask[: len(self.sample_scale)]
        return replace(
            self,
            score_quantiles=np.where(keep_mask, old_quantiles, new_quantiles),
            sample_scale=np.where(sample_mask, previous.sample_scale, self.sample_scale),
        )

    def get_score_quantile(self, level: float) -> np.ndarray:
        """Return the half-width of each target's interval, shape (D,), in predicted scales.

        The interval covers the true value with a probability of at least `level`.

        Raises:
            ValueError: If `level` is not a probability, or is above `max_level`.
        """
        quantile_count = len(self.score_quantiles)
        min_pair_count = compute_min_pair_count(level)
        if min_pair_count > quantile_count:
            rounded_max_level = math.floor(self.max_level * 1e4) / 1e4
            raise ValueError(
                f"`level={level}` needs {min_pair_count} independent calibration pairs, but the "
                f"model stores {quantile_count}; use `level={rounded_max_level}` or less, or run "
                "`vlip calibrate`"
            )
        rank = min(_compute_conformal_rank(level, quantile_count), quantile_count)
        return self.score_quantiles[rank - 1]


def _align_quantile_count(quantile_count: int) -> int:
    """Return the nearest count, no larger, whose levels include about 0.9."""
    rounded_level = _compute_conformal_rank(0.9, quantile_count) / (quantile_count + 1)
    if rounded_level - 0.9 <= MAX_LEVEL_ROUNDING:
        return quantile_count
    return quantile_count - (quantile_count + 1) % 10


def _sort_scores(errors: np.ndarray) -> np.ndarray:
    """Return the absolute values of one target's `errors` in ascending order, without NaN."""
    return np.sort(abs(errors[~np.isnan(errors)]))


def _compute_conformal_rank(level: float, score_count: int) -> int:
    """Return ceil(level × (n + 1)), the 1-based rank of the conformal quantile among n scores."""
    # The small term keeps an integer product from being rounded up by floating-point error.
    return max(1, math.ceil(level * (score_count + 1) - 1e-9))


def _estimate_effective_count(errors: np.ndarray, correlation_length: float) -> float:
    """Return how many independent frames would estimate a quantile as well as `errors` (N,) do.

    The correlation of the scores' ranks between consecutive frames is taken to last for
    `correlation_length` frames. It is low where noise, and not the pose, causes the errors.
    """
    scores: np.ndarray = abs(errors[~np.isnan(errors)])
    if correlation_length <= 1:
        return len(scores)
    ranks = np.searchsorted(np.sort(scores), scores)
    ranks = ranks - ranks.mean()
    if not ranks.any():
        return len(scores) / correlation_length
    # One step in `correlation_length` crosses to an independent frame.
    correlation = (ranks[1:] @ ranks[:-1]) / (ranks @ ranks) / (1 - 1 / correlation_length)
    return len(scores) / (1 + (correlation_length - 1) * min(max(correlation, 0), 1))


def _thin_scores(
    sorted_scores: np.ndarray, quantile_count: int, effective_count: float
) -> np.ndarray:
    """Return the conformal quantiles for the levels k / (`quantile_count` + 1), from k = 1."""
    levels = np.arange(1, quantile_count + 1) / (quantile_count + 1)
    fractions = levels * (1 + 1 / max(effective_count, quantile_count))
    # The small term keeps an integer product from being rounded up by floating-point error.
    ranks = np.ceil(fractions * len(sorted_scores) - 1e-6).astype(int)
    return sorted_scores[ranks.clip(1, len(sorted_scores)) - 1].astype(np.float32)


def _estimate_sample_scale(
    scores: np.ndarray, sample_scores: np.ndarray, independent_count: int
) -> float:
    """Return the factor that matches one target's `sample_scores` to its true `scores`.

    Rescaling blurs a sharp posterior, so the factor is 1 unless the samples' coverage differs from
    `SAMPLE_SCALE_LEVEL` by more than both two binomial standard errors and `COVERAGE_TOLERANCE`.
    """
    sample_quantile = np.quantile(sample_scores, SAMPLE_SCALE_LEVEL)
    coverage = np.mean(scores <= sample_quantile)
    standard_error = math.sqrt(SAMPLE_SCALE_LEVEL * (1 - SAMPLE_SCALE_LEVEL) / independent_count)
    tolerance = max(2 * standard_error, COVERAGE_TOLERANCE)
    if sample_quantile == 0 or abs(coverage - SAMPLE_SCALE_LEVEL) <= tolerance:
        return 1.0
    return float(np.quantile(scores, SAMPLE_SCALE_LEVEL) / sample_quantile)
