"""The statuses of a user's model, in scenes that its pairs do not show."""

import numpy as np
import pytest

from vlip.models.export import rebuild_network
from vlip.pipeline.api import Tracker, calibrate, fit, infer

pytestmark = pytest.mark.slow

CELL_POSITIONS = np.linspace(-1, 1, 12)
BACKGROUND = 1 + 0.5 * np.sin(7 * CELL_POSITIONS)
NOISE_STD = 0.02


def simulate_bump(targets, rng):
    """A bump at the first target, whose height saturates as the second grows."""
    position, strength = targets.T[..., None]
    bump = np.tanh(strength) * np.exp(-8 * (CELL_POSITIONS - position) ** 2)
    return rng.normal(BACKGROUND + bump, NOISE_STD)


def sample_pairs(pair_count, seed, low=(-0.5, 0.3), high=(0.5, 0.8)):
    rng = np.random.default_rng(seed)
    targets = rng.uniform(low, high, (pair_count, 2))
    return {"frames": simulate_bump(targets, rng), "targets": targets}


def sample_empty_frames(frame_count, seed):
    return np.random.default_rng(seed).normal(BACKGROUND, NOISE_STD, (frame_count, 12))


@pytest.fixture(scope="module", params=["pairs and empty frames", "simulator"])
def model(request):
    if request.param == "simulator":
        return fit(prior=sample_pairs(4000, 0)["targets"], simulator=simulate_bump, steps=800)
    return fit(sample_pairs(400, 0) | {"empty": sample_empty_frames(200, 1)}, method="pairs")


def test_ordinary_frames_stay_ok(model):
    assert np.mean(infer(sample_pairs(2000, 2), model=model)["status"] == "ok") > 0.96


@pytest.mark.parametrize(
    ("low", "high"),
    [((0.7, 0.3), (1.2, 0.8)), ((-0.5, 1.1), (0.5, 3)), ((-0.5, 0.05), (0.5, 0.15))],
)
def test_target_beyond_the_range_is_not_ok_and_wrong(model, low, high):
    pairs = sample_pairs(1000, 3, low, high)
    result = infer(pairs, model=model)
    is_wrong = (abs(result["mean"] - pairs["targets"]) > result["upper"] - result["lower"]).any(1)
    assert np.mean(is_wrong & (result["status"] == "ok")) <= 0.03
    assert "out_of_range" in result["reason"] or "absent" in result["status"]


def test_empty_scene_is_absent_if_it_was_recorded_and_otherwise_unfamiliar(model):
    expected = "unfamiliar" if model.training_metadata["method"] == "simulator" else "absent"
    assert np.mean(infer(sample_empty_frames(500, 4), model=model)["status"] == expected) > 0.97


def test_small_frame_that_repeats_is_frozen(model):
    tracker = Tracker(model=model)
    [frame] = sample_pairs(1, 5)["frames"]
    answers = [tracker(frame) for _ in range(70)]
    assert answers[0].ok
    assert answers[-1].reason == "frozen"


def test_torch_rebuilds_the_status_head(model):
    network = rebuild_network(model)
    assert network.spec.anomalies == model.spec.anomalies == ("out_of_range",)
    assert network.status_head.support.prototypes.shape == (256, 12)


def test_empty_frames_correct_drift(model):
    empty_frames = 1.2 * sample_empty_frames(300, 6) - 0.4
    if not model.detects_absence:
        with pytest.raises(ValueError, match="fit it with `empty=`"):
            calibrate(model, empty=empty_frames)
        return
    correction = calibrate(model, empty=empty_frames).correction
    np.testing.assert_allclose([correction.gain, correction.offset], [1.2, -0.4], atol=0.01)


def test_posterior_with_two_modes_says_so():
    def simulate_square(targets, rng):
        return rng.normal(targets**2, 0.02)

    prior = np.random.default_rng(0).uniform(-1, 1, (4000, 1))
    model = fit(prior=prior, simulator=simulate_square, steps=400)
    frames = np.array([[0.0], [0.5]])
    assert infer(frames, model=model)["multimodal"].tolist() == [[False], [True]]
    answer = Tracker(model=model)(frames[1])
    assert answer.ok
    assert answer.multimodal.tolist() == [True]
