"""The rules on zeros and on repeated frames."""

import numpy as np
import pytest

from vlip.calibration.novelty import NoveltyThresholds, count_ties


def fit_thresholds(frames):
    scores = np.mean(frames**2, axis=1)
    return NoveltyThresholds.fit(scores, np.array(list(map(count_ties, frames))), len(frames))


@pytest.mark.parametrize("noise_counts", [1, 10, 300])
@pytest.mark.parametrize("step", [1, 2.0**-15])
def test_rounding_explains_its_zeros_but_not_a_dead_region(noise_counts, step):
    frames = noise_counts * np.random.default_rng(0).standard_normal((200, 3000))
    thresholds = fit_thresholds(frames)

    def has_too_many_zeros(frame):
        zero_count = thresholds.count_unexplained_zeros(frame, count_ties(frame)[0])
        return zero_count > thresholds.max_zero_count

    rounded_frames = step * frames.round()
    assert not any(map(has_too_many_zeros, rounded_frames))
    rounded_frames[:, :1200] = 0
    assert all(map(has_too_many_zeros, rounded_frames))


def test_repeats_are_allowed_only_if_calibration_frames_repeat():
    frames = np.random.default_rng(0).standard_normal((200, 2))
    assert not fit_thresholds(frames).allows_repeats
    assert fit_thresholds(frames.round()).allows_repeats
