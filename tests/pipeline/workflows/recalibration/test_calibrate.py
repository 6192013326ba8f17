"""`calibrate`: drift with no labels, bias, and pairs that label only some targets."""

import numpy as np
import pytest

from vlip.pipeline.api import Model, Tracker, calibrate, evaluate, fit, infer, simulate


def apply_drift(pairs):
    return pairs | {"frames": 1.2 * pairs["frames"] + 0.7}


def measure(model, pairs):
    """Return the RMSE, the coverage and the mean width."""
    result = infer(pairs, model=model)
    is_covered = (result["lower"] <= pairs["targets"]) & (pairs["targets"] <= result["upper"])
    error = np.sqrt(np.mean((result["mean"] - pairs["targets"]) ** 2))
    return error, is_covered.mean(), np.mean(result["upper"] - result["lower"])


def test_unlabelled_frames_restore_the_error_and_the_coverage(
    ring_sensor, ring_model_path, tmp_path, run_command
):
    frames = apply_drift(ring_sensor.sample_pairs(1000, seed=5))["frames"]
    np.savez(tmp_path / "today.npz", frames=frames)
    path = tmp_path / "today.vlip"
    arguments = ["--model", ring_model_path, "--unlabelled", tmp_path / "today.npz", "--out", path]
    assert "corrected a gain of 1." in run_command("calibrate", *arguments)
    pairs = ring_sensor.sample_pairs(2000, seed=6)
    original_error, _, _ = measure(ring_model_path, pairs)
    assert measure(ring_model_path, apply_drift(pairs))[0] > 3 * original_error
    error, coverage, _ = measure(path, apply_drift(pairs))
    assert error < 1.2 * original_error
    assert coverage > 0.85

    restored_model = calibrate(path, unlabelled=pairs["frames"])
    assert not restored_model.correction.has_drift


def test_change_that_is_not_a_gain_or_an_offset_is_refused(ring_sensor, ring_model_path):
    frames = ring_sensor.sample_pairs(500, seed=5)["frames"] * np.resize([0.3, 2], 16)
    with pytest.raises(ValueError, match="cannot explain the change"):
        calibrate(ring_model_path, unlabelled=frames)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "there are no frames"),
        ({"unlabelled": np.ones((3, 16))}, "at least 20 frames; got 3"),
        ({"unlabelled": np.full((30, 16), np.nan)}, "holds NaN"),
        ({"unlabelled": np.ones((30, 5))}, r"\(5,\)"),
        ({"empty": np.ones((30, 16))}, "fit it with `empty=`"),
    ],
)
def test_unusable_frames_are_named(ring_model_path, options, message):
    with pytest.raises(ValueError, match=message):
        calibrate(ring_model_path, **options)


def test_bias_is_removed_from_every_output(ring_sensor, ring_model_path):
    def shift_targets(pairs):
        return pairs | {"targets": pairs["targets"] + [1.5, 0]}

    model = calibrate(ring_model_path, shift_targets(ring_sensor.sample_pairs(60, seed=5)))
    model = Model.from_bytes(model.to_bytes(), "the model")
    np.testing.assert_allclose(model.correction.target_shift, [1.5, 0], atol=0.06)
    pairs = ring_sensor.sample_pairs(2000, seed=6)
    original_error, _, original_width = measure(ring_model_path, pairs)
    error, coverage, width = measure(model, shift_targets(pairs))
    assert error < 1.1 * original_error
    assert width < 1.25 * original_width
    assert coverage > 0.83  # 60 pairs give 90% ± 4%

    original, result = (infer(pairs, model=option) for option in (ring_model_path, model))
    for name in ("mean", "pseudo_maximum"):
        np.testing.assert_allclose((result[name] - original[name]).mean(0), [1.5, 0], atol=0.06)
    assert abs(result["samples"].mean(1) - result["mean"]).mean() < 0.05
    answer = Tracker(model=model)(pairs["frames"][0])
    np.testing.assert_allclose(answer.value, result["mean"][0], atol=1e-4)


def test_pairs_confirm_and_correct_drift(ring_sensor, ring_model_path):
    model = calibrate(ring_model_path, apply_drift(ring_sensor.sample_pairs(200, seed=5)))
    pairs = ring_sensor.sample_pairs(2000, seed=6)
    assert measure(model, apply_drift(pairs))[0] < 1.2 * measure(ring_model_path, pairs)[0]


@pytest.mark.slow
def test_fine_tuning_keeps_the_correction(ring_sensor, ring_model_path):
    new_pairs = apply_drift(ring_sensor.sample_pairs(300, seed=5))
    model = fit(new_pairs, init=calibrate(ring_model_path, unlabelled=new_pairs), steps=50)
    pairs = ring_sensor.sample_pairs(2000, seed=6)
    assert measure(model, apply_drift(pairs))[0] < 1.2 * measure(ring_model_path, pairs)[0]


def test_unlabelled_targets_keep_their_intervals(caplog):
    options = {"sensor": "tmf8820", "profile": "tmf8820-distances"}
    pairs = simulate(400, **options)
    distances = {"frames": pairs["frames"], "targets": pairs["targets"][:, :1] + 0.03}
    model = calibrate(None, distances | {"names": ["distance"]}, **options)
    assert "The intervals of tilt_x, tilt_y are unchanged" in caplog.text
    original, result = infer(pairs["frames"], **options), infer(pairs["frames"], model=model)
    np.testing.assert_allclose(result["upper"][:, 1:], original["upper"][:, 1:], atol=3e-3)
    assert np.nanmedian((result["mean"] - original["mean"])[:, 0]) == pytest.approx(0.03, abs=0.004)
    assert evaluate(model, distances | {"names": ["distance"]}).summary()["coverage"] > 0.8
