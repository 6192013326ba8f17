"""Estimating a change of gain and offset from frames with no labels."""

import numpy as np
import pytest
from synthetic_sensors import SENSORS

from vlip.calibration.drift import Drift, FrameStatistics, combine_drifts, estimate_drift


def sample_flat_pairs(sensor, pair_count, rng):
    pairs = sensor.sample_pairs(pair_count, rng)
    return pairs["frames"].reshape(pair_count, -1), pairs["targets"]


@pytest.fixture(scope="module", params=["coils", "touch"])
def sensor_and_reference(request):
    sensor = SENSORS[request.param]
    frames, targets = sample_flat_pairs(sensor, 400, np.random.default_rng(0))
    return sensor, FrameStatistics.fit(frames, targets, np.arange(len(frames)))


@pytest.mark.parametrize(("gain", "offset"), [(1.2, 0.1), (0.5, -0.3), (1000, 0)])
def test_gain_and_offset_are_recovered(sensor_and_reference, gain, offset):
    sensor, reference = sensor_and_reference
    frames, _ = sample_flat_pairs(sensor, 300, np.random.default_rng(1))
    drift = estimate_drift(reference, gain * frames + offset)
    assert drift.gain == pytest.approx(gain, rel=0.025)
    assert drift.offset == pytest.approx(offset, abs=0.02 * gain)
    assert drift.z_score > 10


def test_poses_in_one_corner_are_not_taken_for_drift(sensor_and_reference):
    sensor, reference = sensor_and_reference
    frames, targets = sample_flat_pairs(sensor, 1200, np.random.default_rng(2))
    is_in_corner = (targets[:, :2] < np.median(targets[:, :2], axis=0)).all(1)
    drift = estimate_drift(reference, frames[is_in_corner])
    assert drift.gain == pytest.approx(1, abs=0.04)
    assert drift.z_score < 3.5


@pytest.mark.parametrize("frames", [np.ones((50, 4)), np.arange(12.0).reshape(4, 3)])
def test_constant_or_few_frames_have_no_statistics(frames):
    assert FrameStatistics.fit(frames, frames[:, :0], np.arange(len(frames))) is None


def test_estimates_are_combined_by_their_precisions():
    first = Drift(np.exp(0.1), 4, np.diag([1.0, 3.0]), misfit=1)
    second = Drift(np.exp(0.3), 8, np.diag([3.0, 1.0]), misfit=2)
    gain, offset, covariance, _ = combine_drifts([first, second])
    np.testing.assert_allclose([np.log(gain), offset], [0.15, 7])
    np.testing.assert_allclose(covariance, 0.75 * np.eye(2))


def sample_depth_frames(frame_count, depth_range, rng):
    """Return frames in which a patch at a uniform depth hides part of a ceiling at 1800."""
    depths = rng.uniform(*depth_range, (frame_count, 1))
    starts = rng.integers(0, 56, (frame_count, 1))
    is_hit = (starts <= np.arange(64)) & (np.arange(64) < starts + 8)
    frames = np.where(is_hit, depths, 1800) + rng.normal(0, 6, is_hit.shape)
    return frames, np.hstack([starts, depths])


@pytest.mark.parametrize(("depth_range", "tolerance"), [((100, 350), 2), ((100, 200), 20)])
def test_ends_of_the_range_fix_the_offset_only_if_the_poses_reach_them(depth_range, tolerance):
    rng = np.random.default_rng(3)
    reference = FrameStatistics.fit(*sample_depth_frames(800, (100, 350), rng), np.arange(800))
    frames, _ = sample_depth_frames(800, depth_range, rng)
    drift = estimate_drift(reference, 1.2 * frames + 15)
    assert drift.gain * 200 + drift.offset == pytest.approx(1.2 * 200 + 15, abs=tolerance)
