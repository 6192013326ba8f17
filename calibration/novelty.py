"""Novelty detection: whether a frame resembles those that a model was calibrated on."""

from typing import NamedTuple

import numpy as np

TAIL_FRACTION = 0.004  # of the calibration frames, that may lie beyond each threshold
TAIL_Z_SCORE = 2.9  # a comparable distance into a Gaussian's tail, in standard deviations
ONE_SIGMA_QUANTILE = 0.84  # one standard deviation above a Gaussian's median
MIN_SAMPLE_COUNT_FOR_QUANTILES = 50  # with fewer, quantiles may underestimate the dispersion
SMALL_SAMPLE_MARGIN = 5  # the z-score is multiplied by 1 + this / the sample count
MIN_UPPER_CUBE_ROOT = 1e-4  # keeps `max_residual_score`, which is a divisor, above 0
MIN_DISTINCT_FRACTION = 0.75  # of the calibration frames, or else repeats are usual

# Rounding to whole counts gives zeros, but no more than these times the values of one count.
MAX_ROUNDED_ZERO_RATIO = 1.5
ROUNDED_ZERO_MARGIN = 0.004  # of a frame's values, for chance
MAX_CONTINUOUS_ZERO_FRACTION = 0.01  # with more zeros in calibration, frames were rounded then too


class NoveltyThresholds(NamedTuple):
    """The range of per-frame statistics that nearly all calibration frames lie within.

    Attributes:
        min_residual_score: A lower residual score means less noise than in calibration, as from a
            lower gain.
        max_residual_score: A higher one means that the inferred pose explains the frame badly.
        max_zero_count: The limit on values that are exactly 0. They have no noise at all, as in a
            dead region.
        max_peak_count: The limit on values that equal the frame's peak, as under saturation.
        median_score: The median residual score, or 0 if it is unknown.
        allows_repeats: Whether equal frames are usual, as where noise is below the resolution.
    """

    min_residual_score: float
    max_residual_score: float
    max_zero_count: float
    max_peak_count: float
    median_score: float = 0.0
    allows_repeats: bool = False

    @classmethod
    def fit(
        cls, residual_scores: np.ndarray, tie_counts: np.ndarray, effective_sample_count: float
    ) -> "NoveltyThresholds":
        """Estimate the thresholds from N calibration frames.

        Args:
            residual_scores: How badly each frame fits its predicted pose, shape (N,).
            tie_counts: The result of `count_ties` for each frame, shape (N, 2).
            effective_sample_count: How many of the frames count as independent.
        """
        # The cube root of a sum of squares is nearly Gaussian (the Wilson–Hilferty transform).
        cube_roots = np.cbrt(residual_scores)
        lower_cube_root = -_estimate_upper_threshold(-cube_roots, effective_sample_count)
        upper_cube_root = _estimate_upper_threshold(cube_roots, effective_sample_count)
        zero_counts, peak_counts = tie_counts.T
        return cls(
            min_residual_score=max(lower_cube_root, 0) ** 3,
            max_residual_score=max(upper_cube_root, MIN_UPPER_CUBE_ROOT) ** 3,
            # Counts are integers, so 0.5 is a continuity correction.
            max_zero_count=_estimate_upper_threshold(zero_counts, effective_sample_count) + 0.5,
            max_peak_count=_estimate_upper_threshold(peak_counts, effective_sample_count) + 0.5,
            median_score=float(np.median(residual_scores)),
            # Equal frames have equal scores, and others almost never do.
            allows_repeats=len(np.unique(residual_scores))
            < MIN_DISTINCT_FRACTION * len(residual_scores),
        )

    def compute_novelty(self, residual_score: float, zero_count: float) -> float:
        """Return a frame's novelty, which is above 1 if either statistic is out of its range."""
        novelty = max(
            residual_score / self.max_residual_score,
            self.min_residual_score / (residual_score + 1e-12),
        )
        if zero_count > self.max_zero_count:
            return max(novelty, zero_count / self.max_zero_count)
        return novelty

    def count_unexplained_zeros(self, frame: np.ndarray, zero_count: float) -> float:
        """Return `zero_count` less the zeros of a rounding that calibration frames did not have."""
        if self.max_zero_count > 1 + MAX_CONTINUOUS_ZERO_FRACTION * frame.size:
            return zero_count
        magnitudes = abs(frame[frame != 0])
        if not magnitudes.size:
            return zero_count
        smallest_count = np.count_nonzero(magnitudes == magnitudes.min())
        explained_count = MAX_ROUNDED_ZERO_RATIO * (smallest_count - 1)
        return zero_count - explained_count - ROUNDED_ZERO_MARGIN * frame.size


def count_ties(frame: np.ndarray) -> tuple[int, int]:
    """Return how many values of a real `frame` are 0, and how many have its peak magnitude.

    The second count is 0 for a frame of zeros.
    """
    magnitudes = abs(frame)
    zero_count = int(np.count_nonzero(magnitudes == 0))
    peak = magnitudes.max()
    if peak == 0:
        return zero_count, 0
    return zero_count, int(np.count_nonzero(magnitudes == peak))


def _estimate_upper_threshold(values: np.ndarray, effective_sample_count: float) -> float:
    """Return the quantile 1 - `TAIL_FRACTION` of `values`, or a Gaussian estimate if it is higher.

    A small sample may have no value in the tail, so its empirical quantile alone is too low.
    """
    median, one_sigma_value = np.quantile(values, [0.5, ONE_SIGMA_QUANTILE])
    std = one_sigma_value - median
    if effective_sample_count < MIN_SAMPLE_COUNT_FOR_QUANTILES:
        std = max(std, values.std())
    margin_factor = 1 + SMALL_SAMPLE_MARGIN / effective_sample_count
    gaussian_threshold = median + std * TAIL_Z_SCORE * margin_factor
    return float(max(gaussian_threshold, np.quantile(values, 1 - TAIL_FRACTION)))
