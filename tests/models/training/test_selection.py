"""What `fit` chooses from held-out pairs: the features, the split, and the blend with baselines."""

from functools import partial

import numpy as np
import pytest

from vlip.models.training.selection.blending import Blender
from vlip.pipeline.api import Model, Tracker, evaluate, fit, infer, simulate
from vlip.pipeline.backends import ExecutorSpec, open_executor

pytestmark = pytest.mark.slow

fit_briefly = partial(fit, method="pairs", steps=20, width=16, workers=0)


def sample_field_pairs(pose_count, rng, repeat_count=1, shift=0):
    """Return noisy readings of 16 sensors whose response falls with the distance to a point."""
    targets = np.repeat(rng.uniform(-1, 1, (pose_count, 2)), repeat_count, axis=0)
    positions = np.indices((4, 4)).reshape(2, -1).T / 1.5 - 1 + shift
    responses = 1 / (1 + np.square(targets[:, None] - positions).sum(2))
    return {"frames": rng.normal(responses, 0.01), "targets": targets}


def score_model(model, pairs):
    """Return the RMS error and the coverage."""
    result = infer(pairs, model=model, samples=2)
    is_covered = (result["lower"] <= pairs["targets"]) & (pairs["targets"] <= result["upper"])
    return np.sqrt(np.mean((result["mean"] - pairs["targets"]) ** 2)), is_covered.mean()


@pytest.fixture(scope="module")
def blended_model():
    """A model whose network has had too few steps to learn anything."""
    return fit_briefly(sample_field_pairs(600, np.random.default_rng(0)))


def test_baseline_replaces_a_poor_network(blended_model):
    pairs = sample_field_pairs(2000, np.random.default_rng(1))
    error, coverage = score_model(blended_model, pairs)
    assert error < 0.012  # the noise alone gives 0.008
    assert 0.86 < coverage < 0.95
    errors = evaluate(blended_model, pairs).summary()["held_out_errors"]
    assert errors["model"] < 1.03 * min(errors.values())
    assert errors["model"] == pytest.approx(error / pairs["targets"].std(), rel=0.2)


def test_init_adapts_a_model_to_new_pairs(blended_model, tmp_path, run_command):
    rng = np.random.default_rng(2)
    blended_model.save(tmp_path / "old.vlip")
    np.savez(tmp_path / "new.npz", **sample_field_pairs(200, rng, shift=0.1))
    arguments = ["--init", tmp_path / "old.vlip", "--pairs", tmp_path / "new.npz", "--steps", 20]
    output = run_command("fit", *arguments, "--out", tmp_path / "new.vlip")
    assert "kernel ridge" in output
    pairs = sample_field_pairs(1000, rng, shift=0.1)
    error, coverage = score_model(Model.load(tmp_path / "new.vlip"), pairs)
    assert error < 0.02 < 0.08 < score_model(blended_model, pairs)[0]
    assert coverage > 0.82


def test_init_keeps_what_few_new_pairs_cannot_teach(blended_model):
    rng = np.random.default_rng(3)
    model = fit(sample_field_pairs(30, rng), init=blended_model, steps=20)
    assert score_model(model, sample_field_pairs(1000, rng))[0] < 0.015


@pytest.mark.parametrize(
    ("arguments", "message"), [({}, "pass `pairs=`"), ({"width": 8}, "drop `width=`")]
)
def test_init_refuses_other_options(blended_model, arguments, message):
    with pytest.raises(ValueError, match=message):
        fit(init=blended_model, **arguments)


def test_repeated_poses_count_once(caplog):
    rng = np.random.default_rng(0)
    model = fit_briefly(sample_field_pairs(150, rng, repeat_count=15))
    assert "2250 pairs show 150 poses" in caplog.text
    assert sum(model.training_metadata["poses"].values()) == 150
    assert score_model(model, sample_field_pairs(1000, rng))[1] > 0.84


def test_low_counts_are_resolved_beside_counts_of_a_million():
    rng = np.random.default_rng(0)
    log_rates = rng.uniform(0, 14, (2000, 1))
    counts = rng.poisson(np.exp(log_rates), (2000, 8))
    model = fit_briefly({"frames": counts[:1000], "targets": log_rates[:1000]})
    is_scored = (np.arange(2000) >= 1000) & (abs(log_rates[:, 0] - 4.5) < 1.5)
    error, _ = score_model(model, {"frames": counts[is_scored], "targets": log_rates[is_scored]})
    assert error < 0.06  # the exact posterior's is 0.04
    assert model.spec.front_end != "plain"
    assert np.isfinite(simulate(10, model=model)["frames"]).all()


def test_every_baseline_runs_in_a_stream_of_point_sets(monkeypatch):
    monkeypatch.setattr(Blender, "select_members", lambda self: [0, 1, 2, 3])
    rng = np.random.default_rng(0)
    targets = np.sin(np.arange(1500)[:, None] * [0.05, 0.031])
    points = rng.normal(targets[:, None], 0.3, (1500, 10, 2))
    frames = rng.permuted(np.arange(10) < rng.integers(2, 8, (1500, 1)), axis=1)[..., None] * points
    model = fit_briefly({"frames": frames, "targets": targets, "sequence": np.arange(1500) // 150})
    assert (model.spec.front_end, len(model.architecture["baselines"])) == ("points", 4)
    assert open_executor("cpu", ExecutorSpec(model)).find_mismatch(model.probe) is None

    means = infer({"frames": frames[:150], "sequence": np.zeros(150)}, model=model)["mean"]
    tracker = Tracker(model=model)
    np.testing.assert_allclose([tracker(frame).value for frame in frames[:150]], means, atol=5e-3)
    assert np.std(means - targets[:150]) < 0.1  # one frame's mean point errs by 0.15


@pytest.mark.slow
def test_ambiguous_feature_that_holds_in_every_group_gives_both_modes():
    """Twelve features identify the target only within a group, and the last gives its magnitude."""
    rng = np.random.default_rng(0)

    def sample_group(group_id):
        targets = rng.uniform(-1, 1, (250, 1))
        echoes = np.sin(targets * rng.uniform(2, 6, 12) + rng.uniform(0, 7, 12))
        frames = np.hstack([echoes, abs(targets)]) + rng.normal(0, 0.02, (250, 13))
        return {"frames": frames, "targets": targets, "group": np.full(250, group_id)}

    model = fit([sample_group(index) for index in range(5)], method="pairs", steps=300)
    assert tuple(model.architecture["input_indices"]) == (12,)
    pairs = sample_group(5)
    samples = infer(pairs, model=model)["samples"][..., 0]
    for solution in (pairs["targets"], -pairs["targets"]):
        assert np.mean(abs(samples - solution) < 0.1) > 0.35
