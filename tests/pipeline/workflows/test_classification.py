"""Classifiers of gestures: fitting, prediction sets, evaluation and streaming."""

import numpy as np
import pytest

from vlip.models.training.tasks import choose_hyperparameters
from vlip.pipeline.api import calibrate, evaluate, fit, infer

pytestmark = pytest.mark.slow

CLASS_NAMES = np.array(["left", "right", "rest"])
CLASS_DIRECTIONS = np.array([-1, 1, 0])
SWIPE_LENGTH = 16  # frames
CELL_COUNT = 12


def simulate_swipes(swipe_count, seed):
    """Move a blob along a row of cells, so that no single frame reveals its direction."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(len(CLASS_NAMES), size=swipe_count)
    displacements = CLASS_DIRECTIONS[labels, None] * np.linspace(-4, 4, SWIPE_LENGTH)
    positions = (CELL_COUNT - 1) / 2 + displacements + rng.normal(0, 1, (swipe_count, 1))
    distances = positions[..., None] - np.arange(CELL_COUNT)
    frames = rng.normal(np.exp(-(distances**2) / 4), 0.3)
    sequence = np.repeat(np.arange(swipe_count), SWIPE_LENGTH)
    return {
        "frames": frames.reshape(-1, CELL_COUNT),
        "labels": labels[sequence],
        "sequence": sequence,
    }


@pytest.fixture(scope="module")
def model():
    return fit(simulate_swipes(300, seed=0) | {"names": CLASS_NAMES}, steps=120)


def test_classifier_is_accurate_and_prediction_sets_cover(model):
    pairs = simulate_swipes(300, seed=1)
    labels = pairs["labels"]
    result = infer(pairs, model=model)

    probabilities = result["probabilities"]
    assert probabilities.shape == (4800, 3)
    assert list(result["names"]) == list(CLASS_NAMES)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-5)
    is_correct = probabilities.argmax(axis=1) == labels
    assert is_correct.reshape(-1, SWIPE_LENGTH)[:, -1].mean() > 0.97

    prediction_sets = result["prediction_set"]
    assert prediction_sets.dtype == bool
    assert prediction_sets[np.arange(len(labels)), labels].mean() > 0.88
    assert prediction_sets.any(axis=1).all()

    sample_frequencies = result["samples"].mean(axis=(0, 1))
    np.testing.assert_allclose(sample_frequencies, probabilities.mean(axis=0), atol=0.01)


def test_prediction_set_is_larger_at_start_of_gesture(model):
    calibrated_model = calibrate(model, simulate_swipes(1500, seed=2), level=0.995)
    result = infer(simulate_swipes(100, seed=3), model=calibrated_model, level=0.995)
    set_sizes = result["prediction_set"].sum(axis=1).reshape(-1, SWIPE_LENGTH)
    assert set_sizes[:, 0].mean() > 1.3
    assert set_sizes[:, -1].mean() < 1.1


def test_labels_may_be_class_names(model):
    pairs = simulate_swipes(40, seed=4)
    summary = evaluate(model, pairs | {"labels": CLASS_NAMES[pairs["labels"]]}).summary()
    assert summary["accuracy"] > 0.85
    assert summary["coverage"] > 0.85
    assert summary["set_size"] < 1.3


def test_unknown_label_is_named_in_error(model):
    pairs = simulate_swipes(40, seed=4)
    pairs["labels"] = np.full(len(pairs["frames"]), "up")
    with pytest.raises(ValueError, match="the label up"):
        evaluate(model, pairs)


def test_stream_publishes_probabilities_and_prediction_set(model, launch_command, tmp_path):
    model_path = tmp_path / "model.vlip"
    model.save(model_path)
    pairs = simulate_swipes(1, seed=5)
    np.savez(tmp_path / "swipe.npz", **pairs)
    label = pairs["labels"][0]

    process = launch_command(
        "stream", "--model", model_path, "--source", tmp_path / "swipe.npz", "--speed", 0
    )
    messages = process.read_until_exit()

    pose = messages["pose"][-1]
    assert pose["names"][np.argmax(pose["value"])] == CLASS_NAMES[label]
    expected_set = np.arange(len(CLASS_NAMES)) == label
    assert messages["uncertainty"][-1]["prediction_set"] == expected_set.tolist()


def test_real_gestures_generalise_to_held_out_person(data_directory, load_benchmark, monkeypatch):
    benchmark = load_benchmark("gestures")
    *training_pairs, test_pairs = [
        benchmark["load_person_pairs"](data_directory / "deep_soli" / f"person_{person:02}.npz")
        for person in (2, 3, 5, 6, 9, 10, 8)
    ]

    # Fewer steps than the default save time, but with 250 the accuracy varies widely by seed.
    # `steps=` would also apply to the calibration fold, which by default takes a quarter of them.
    def choose_short_schedule(*arguments, **keywords):
        hyperparameters = choose_hyperparameters(*arguments, **keywords)
        return hyperparameters.apply_overrides(step_count=500, batch_size=None, width=None)

    monkeypatch.setattr("vlip.models.training.fit.choose_hyperparameters", choose_short_schedule)
    monkeypatch.setattr(
        "vlip.models.training.selection.cross_validation.MIN_SINGLE_FOLD_STEP_COUNT", 1
    )
    # The baselines would nearly double the time. `benchmarks/gestures.py` includes them.
    monkeypatch.setattr(
        "vlip.models.training.selection.procedure.blend_classifier", lambda *_: None
    )
    model = fit(training_pairs)
    accuracy, coverage, *_ = benchmark["compute_classification_metrics"](model, test_pairs)
    assert accuracy > 0.7  # chance is 0.09
    assert coverage > 0.85
