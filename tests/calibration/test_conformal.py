"""Split conformal calibration, on errors from known distributions."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from vlip.calibration.conformal import Calibration, HeldOutScores


def fit_calibration(errors, sample_errors=None, correlation_length=1):
    held_out_scores = HeldOutScores(
        errors=errors,
        sample_errors=errors if sample_errors is None else sample_errors,
        residual_scores=np.ones(len(errors)),
        tie_counts=np.zeros((len(errors), 2)),
    )
    return Calibration.fit(held_out_scores, "recordings", correlation_length)


@pytest.mark.parametrize(("pair_count", "level"), [(9, 0.9), (19, 0.5), (39, 0.8), (99, 0.95)])
def test_mean_coverage_equals_level_for_heavy_tailed_errors(pair_count, level):
    # Each of the 3000 targets is an independent repetition of the experiment.
    errors = np.random.default_rng(0).standard_cauchy((pair_count + 200, 3000))
    score_quantile = fit_calibration(errors[:pair_count]).get_score_quantile(level)
    coverage = np.mean(abs(errors[pair_count:]) <= score_quantile)
    assert coverage == pytest.approx(level, abs=0.006)


def test_score_quantile_of_gaussian_errors_is_normal_quantile():
    errors = np.random.default_rng(0).normal(0, [1, 3], (200_000, 2))
    score_quantile = fit_calibration(errors).get_score_quantile(0.9)
    np.testing.assert_allclose(score_quantile, [1.645, 4.935], rtol=0.01)


@given(pair_count=st.integers(2000, 9000), level=st.floats(0.01, 0.999))
def test_thinned_quantile_table_never_undercovers(pair_count, level):
    errors = np.random.default_rng(pair_count).random((pair_count, 1), np.float32)
    score_quantile = fit_calibration(errors).get_score_quantile(level)
    assert np.mean(errors <= score_quantile) >= level


def test_unsupported_level_error_gives_required_pair_count_and_max_level():
    calibration = fit_calibration(np.ones((50, 1)))
    with pytest.raises(ValueError, match=r"needs 99 .* stores 50; use `level=0\.9803`"):
        calibration.get_score_quantile(0.99)


@pytest.mark.parametrize("level", [0, 1, 90, float("nan")])
def test_level_outside_open_unit_interval_is_rejected(level):
    calibration = fit_calibration(np.ones((50, 1)))
    with pytest.raises(ValueError, match="between 0 and 1"):
        calibration.get_score_quantile(level)


def test_target_with_fewer_labels_than_correlation_length_is_rejected():
    errors = np.ones((50, 2))
    errors[3:, 1] = np.nan
    with pytest.raises(ValueError, match=r"at least 4 labelled frames .* has 3;"):
        fit_calibration(errors, correlation_length=4)


def test_samples_are_rescaled_only_for_miscalibrated_target():
    rng = np.random.default_rng(0)
    errors = rng.normal(0, [1, 2], (500, 2))
    sample_errors = rng.normal(size=(20_000, 2))
    sample_scale = fit_calibration(errors, sample_errors).sample_scale
    assert sample_scale[0] == 1
    assert sample_scale[1] == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize("pose_fraction", [0, 0.5, 1])
def test_repeated_poses_are_covered_without_needless_width(pose_fraction):
    """A fraction of each error's variance is the pose's, and the rest is each frame's noise."""
    rng = np.random.default_rng(0)
    coverages = []
    for _ in range(300):
        errors = pose_fraction**0.5 * rng.standard_normal((29, 1))
        errors = (errors + (1 - pose_fraction) ** 0.5 * rng.standard_normal((29, 8))).reshape(-1, 1)
        scores = HeldOutScores(errors, errors, np.ones(len(errors)), np.zeros((len(errors), 2)))
        [half_width] = Calibration.fit(scores, "recordings", 8).get_score_quantile(0.9)
        coverages.append(math.erf(half_width / math.sqrt(2)))
    assert 0.892 < np.mean(coverages) < 0.912
