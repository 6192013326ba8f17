"""The extremes of a recording, which fix its gain and offset if its poses span the usual range.

A mean over N frames is known to 1 / √N of the poses' range, but each of its ends to about 1 / N.
"""

import numpy as np

TAIL_FRACTIONS = np.linspace(0.002, 0.02, 10)  # the quantiles whose mean stands for an extreme
RESAMPLE_COUNT = 100


def measure_extremes(frames: np.ndarray, unit_indices: np.ndarray) -> np.ndarray:
    """Return the extremes of each frame's minimum and maximum, and their standard errors.

    Args:
        frames: Flat, real frames, shape (N, F). A value of exactly 0 counts as missing.
        unit_indices: Consecutive integers, shape (N,). Rows with equal ones are not independent.

    Returns:
        Shape (2, 2, 2): the value or its error, of the minimum or the maximum, at the low or the
        high end. An error comes from a bootstrap of the units.
    """
    known_values = np.ma.masked_equal(frames, 0)
    peaks = np.ma.filled(np.ma.stack([known_values.min(1), known_values.max(1)], 1), 0)
    unit_count = unit_indices.max() + 1
    probabilities = np.full(unit_count, 1 / unit_count)
    resampled_counts = np.random.default_rng(0).multinomial(
        unit_count, probabilities, RESAMPLE_COUNT
    )
    resampled = [
        _compute_extremes(peaks.repeat(counts[unit_indices], axis=0)) for counts in resampled_counts
    ]
    return np.stack([_compute_extremes(peaks), np.std(resampled, axis=0)])


def _compute_extremes(values: np.ndarray) -> np.ndarray:
    """Return the low and the high extreme (K, 2) of each column of `values` (N, K)."""
    return np.quantile(values, [TAIL_FRACTIONS, 1 - TAIL_FRACTIONS], axis=0).mean(1).T
