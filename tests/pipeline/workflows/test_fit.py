"""`fit` on the kinds of data that users have."""

from functools import partial

import numpy as np
import pytest

from vlip.models.sensors import SENSORS
from vlip.pipeline.api import Model, evaluate, fit, infer, simulate

fit_small_model = partial(fit, steps=300, width=32, workers=0)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_vici_corrects_misspecified_simulator(ring_sensor, ring_model_path):
    frames = ring_sensor.sample_pairs(500, seed=2)["frames"]
    mean = infer(frames, model=ring_model_path)["mean"]
    errors = mean - ring_sensor.compute_posterior_mean(frames)
    assert Model.load(ring_model_path).training_metadata["method"] == "vici"
    assert np.mean(errors**2) < 0.15 * ring_sensor.posterior_covariance.diagonal().mean()


def test_learned_forward_model_reproduces_sensor_noise(ring_sensor, ring_model_path):
    pairs = simulate(3000, model=ring_model_path)
    noise = pairs["frames"] - 3 - pairs["targets"] @ ring_sensor.mixing_matrix
    assert abs(noise.mean(axis=0)).max() < 0.2
    assert noise.std() == pytest.approx(ring_sensor.noise_std, rel=0.15)


@pytest.mark.slow
def test_few_integer_pairs_with_constant_cell_and_constant_target(rng, monkeypatch):
    # The folds only calibrate, and the mean comes from the final fit on all the pairs.
    monkeypatch.setattr("vlip.models.training.selection.cross_validation.POSE_FOLD_COUNT", 2)

    def sample_pairs(pair_count):
        height = rng.uniform(0, 1, pair_count)
        frames = np.column_stack([rng.poisson(50 + 900 * height), np.full(pair_count, 7)])
        targets = np.column_stack([height, np.full(pair_count, 5.0)])
        return {"frames": frames.astype(np.uint16), "targets": targets}

    test_pairs = sample_pairs(300)
    result = infer(test_pairs, model=fit_small_model(sample_pairs(30), steps=100))
    assert np.std(result["mean"][:, 0] - test_pairs["targets"][:, 0]) < 0.08
    np.testing.assert_allclose(result["samples"][..., 1], 5, atol=1e-3)
    assert (result["lower"][:, 1] <= 5).all()
    assert (result["upper"][:, 1] >= 5).all()


@pytest.mark.slow
def test_bounded_circular_and_bimodal_targets(rng):
    def simulate_frames(targets, rng):
        bounded, angle, signed = targets.T
        return rng.normal(np.column_stack([bounded, np.cos(angle), np.sin(angle), signed**2]), 0.05)

    low = [0, -np.pi, -1]
    high = [1, np.pi, 1]
    examples = rng.uniform(low, high, (5000, 3))
    prior = {"targets": examples, "low": low, "high": high, "periodic": [0, 1, 0]}
    model = fit_small_model(prior=prior, simulator=simulate_frames, steps=700)

    # This frame is below the first target's bound, at the angle ±π, and gives signed² = 0.5.
    result = infer(np.array([[-0.03, -1, 0, 0.5]]), model=model, samples=2000)
    bounded, angle, signed = result["samples"][0].T
    assert bounded.min() >= 0
    assert bounded.mean() < 0.06
    assert np.mean(abs(angle) > 2.9) > 0.97
    assert 0.2 < np.mean(angle > 0) < 0.8
    assert result["upper"][0, 1] - result["lower"][0, 1] < 0.4
    assert np.mean(abs(abs(signed) - np.sqrt(0.5)) < 0.15) > 0.9
    assert 0.3 < np.mean(signed > 0) < 0.7


@pytest.mark.slow
def test_files_may_label_different_targets(ring_sensor):
    pairs_with_a = ring_sensor.sample_pairs(300, seed=3)
    pairs_with_a["targets"][:, 1] = np.nan
    pairs_with_b = ring_sensor.sample_pairs(300, seed=4)
    pairs_with_b |= {"targets": pairs_with_b["targets"][:, 1], "names": ["b"]}

    model = fit_small_model([pairs_with_a, pairs_with_b])

    metrics = evaluate(model, ring_sensor.sample_pairs(1000, seed=5)).summary()["targets"]
    for name, variance in zip("ab", ring_sensor.posterior_covariance.diagonal(), strict=True):
        assert metrics[name]["rmse"] < 1.6 * np.sqrt(variance)
        assert metrics[name]["coverage"] > 0.82


@pytest.mark.slow
def test_history_reduces_error_below_frame_noise(rng):
    noise_std = 0.3
    sequence_count = 40
    sequence_length = 60

    def sample_sequences():
        initial_phases = rng.uniform(0, 7, (sequence_count, 1))
        phase_steps = rng.normal(0, 0.03, (sequence_count, 1))
        targets = np.sin(initial_phases + np.arange(sequence_length) * phase_steps).reshape(-1, 1)
        return {
            "frames": rng.normal(targets, noise_std),
            "targets": targets,
            "sequence": np.repeat(np.arange(sequence_count), sequence_length),
        }

    model = fit_small_model(sample_sequences(), history=8)
    assert evaluate(model, sample_sequences()).summary()["rmse"] < 0.6 * noise_std


@pytest.mark.slow
def test_intervals_from_static_poses_cover_new_poses(rng, monkeypatch):
    # Coverage must hold at any accuracy, so the five fits of the cross-validation can be short.
    monkeypatch.setattr("vlip.models.forward.gp.response.STEP_COUNT", 20)

    def sample_static_poses(pose_count, frames_per_pose):
        targets = np.repeat(rng.uniform(0, 1, (pose_count, 2)), frames_per_pose, axis=0)
        return {
            "frames": rng.normal(np.hstack([targets**2, np.sin(3 * targets)]), 0.02),
            "targets": targets,
            "sequence": np.repeat(np.arange(pose_count), frames_per_pose),
        }

    model = fit_small_model(sample_static_poses(40, frames_per_pose=10), steps=100)
    assert model.spec.history_length == 1
    assert len(model.calibration.score_quantiles) == 40  # one for each pose
    test_pairs = sample_static_poses(500, frames_per_pose=1)
    assert evaluate(model, test_pairs).summary()["coverage"] > 0.8


@pytest.mark.slow
def test_trajectory_targets_keep_their_shape(rng):
    def sample_pairs(pair_count):
        start, velocity = rng.standard_normal((2, pair_count, 1, 21))
        trajectories = start + velocity * np.linspace(0, 1, 100)[:, None]
        return {"frames": rng.normal(trajectories[:, ::33], 0.05), "targets": trajectories}

    test_pairs = sample_pairs(50)
    model = fit_small_model(sample_pairs(1000), method="pairs", width=64, steps=150)
    result = infer(test_pairs, model=model, samples=8)
    assert result["samples"].shape == (50, 8, 100, 21)
    assert np.std(result["mean"] - test_pairs["targets"]) < 0.3 * np.std(test_pairs["targets"])


@pytest.mark.slow
def test_pairs_above_memory_limit_are_read_from_disk(ring_sensor, tmp_path, monkeypatch):
    monkeypatch.setattr("vlip.models.training.trainer.MAX_IN_MEMORY_BYTES", 1 << 16)
    for name, array in ring_sensor.sample_pairs(5000, seed=6).items():
        np.save(tmp_path / name, array)
    model = fit_small_model(tmp_path)
    assert evaluate(model, ring_sensor.sample_pairs(1000, seed=7)).summary()["rmse"] < 0.17


@pytest.mark.slow
def test_targets_of_nanosecond_magnitude_are_accurate(rng):
    delays_s = rng.uniform(4e-9, 6e-9, 200)
    pairs = {"frames": rng.normal(delays_s, 2e-11), "targets": delays_s}
    model = fit_small_model(pairs, method="pairs")
    assert infer(np.array([5.5e-9]), model=model)["mean"] == pytest.approx(5.5e-9, abs=1e-10)


@pytest.mark.parametrize(
    ("function_body", "expected_message"),
    [
        ("return 1 / 0", "ZeroDivisionError at rough.py line 2"),
        ("return targets", "returned float64 of shape"),
        ("return targets[:, :1] * [float('nan')] * ([1] * 16)", "NaN"),
        ("return (", "SyntaxError"),
    ],
)
def test_faulty_simulator_is_reported_with_cause(
    ring_sensor, run_failing_command, tmp_path, monkeypatch, function_body, expected_message
):
    monkeypatch.chdir(tmp_path)
    np.savez("pairs.npz", **ring_sensor.sample_pairs(50, seed=0))
    (tmp_path / "rough.py").write_text(f"def simulate(targets, rng):\n    {function_body}\n")
    message = run_failing_command(
        "fit", "--pairs", "pairs.npz", "--simulator", "rough.py:simulate", "--out", "model.vlip"
    )
    assert expected_message in message


def test_pairs_that_front_end_rejects_are_logged_with_sensors_reason(monkeypatch, caplog):
    pairs = simulate(30, sensor="tmf8820")
    pairs["frames"][:2] = 0
    monkeypatch.setattr("vlip.models.training.fit.fit_model", lambda _, pairs, *rest: len(pairs))
    assert fit(pairs) == 28
    reason = SENSORS["tmf8820"].invalid_frame_reason
    assert f"Left out 2 of 30 pairs: {reason} (rows 1-2 of the input)" in caplog.messages
