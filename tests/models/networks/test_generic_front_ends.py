"""The front ends that `fit` chooses among for a user's own sensor."""

import numpy as np
import pytest
import torch

from vlip.models.core.spaces import FrameSpec
from vlip.models.factory import GENERIC_FRONT_ENDS, INVERTIBLE_FRONT_ENDS
from vlip.models.networks.delay_line import BatchDelayLine


def fit_front_end(name, frames):
    """Return the front end, and a function from an array of frames to its features."""
    front_end = GENERIC_FRONT_ENDS[name](FrameSpec(frames.shape[1:], is_complex=False, rate_hz=10))
    front_end.fit_normalisation(torch.tensor(frames, dtype=torch.float32))

    def compute_features(frames):
        delay_line = BatchDelayLine(torch.zeros(len(frames)))
        return front_end(torch.tensor(frames, dtype=torch.float32), delay_line)

    return front_end, compute_features


@pytest.mark.parametrize("name", INVERTIBLE_FRONT_ENDS)
def test_inverse_gives_the_frames(name):
    frames = np.random.default_rng(0).lognormal(0, 2, (50, 6, 4))
    front_end, compute_features = fit_front_end(name, frames)
    restored = front_end.inverse_transform(compute_features(frames))
    np.testing.assert_allclose(restored, frames.reshape(50, -1), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", [*INVERTIBLE_FRONT_ENDS, "points"])
@pytest.mark.parametrize("value", [0, 7])
def test_constant_frames_have_finite_features(name, value):
    _, compute_features = fit_front_end(name, np.full((30, 6, 4), value))
    assert compute_features(np.arange(48).reshape(2, 6, 4)).isfinite().all()


def test_points_may_be_in_any_order():
    rng = np.random.default_rng(0)
    frames = rng.normal(3, 1, (100, 12, 4)) * (np.arange(12) < 7)[:, None]
    _, compute_features = fit_front_end("points", frames)
    shuffled = compute_features(frames[:, rng.permutation(12)])
    np.testing.assert_allclose(shuffled, compute_features(frames), atol=1e-3)


def test_foreground_is_linear_in_depth_despite_invalid_cells():
    rng = np.random.default_rng(0)
    depths = rng.uniform(200, 400, 300)
    distances = np.hypot(*(np.indices((8, 8))[:, None] - rng.uniform(1, 6, (2, 300, 1, 1))))
    frames = np.where(distances < 1.5, depths[:, None, None], rng.normal(1800, 5, (300, 8, 8)))
    frames[rng.random(frames.shape) < 0.05] = 0
    _, compute_features = fit_front_end("foreground", frames)
    correlations = np.corrcoef(compute_features(frames).T, depths)[-1, :-1]
    assert correlations.max() > 0.9999
