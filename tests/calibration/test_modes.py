"""Detecting separate modes among samples."""

import numpy as np
import pytest

from vlip.calibration.modes import detect_separate_modes

SHAPE = (2000, 128, 1)  # frames, samples, targets


def detect_in(samples):
    return detect_separate_modes(samples - samples.mean(1, keepdims=True)).mean()


@pytest.mark.parametrize("name", ["standard_normal", "random", "standard_exponential", "laplace"])
def test_single_mode_is_almost_never_flagged(name):
    assert detect_in(getattr(np.random.default_rng(0), name)(size=SHAPE)) < 0.003


@pytest.mark.parametrize("minor_weight", [0.5, 0.25])
def test_mean_between_two_modes_is_flagged(minor_weight):
    rng = np.random.default_rng(0)
    assert detect_in(rng.normal(12 * (rng.random(SHAPE) < minor_weight))) > 0.97


def test_equal_samples_and_few_samples_are_not_flagged():
    assert detect_in(np.ones(SHAPE)) == 0
    assert detect_in(np.resize([-1.0, 1.0], (1, 8, 1))) == 0
