"""Arrays, functions and distributions as the inputs of the API, and the reprs of its results."""

import pickle

import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributions

from vlip.models.training import fit as training
from vlip.pipeline import api
from vlip.pipeline.workflows.interactive.priors import sample_prior_examples

MAX_REPR_LENGTH = 700
LOW = np.array([-1.0, 2.0])
HIGH = np.array([1.0, 5.0])


@pytest.fixture
def skip_training(monkeypatch):
    """Make `fit` return the problem and the pairs that it would train on."""
    monkeypatch.setattr(training, "fit_model", lambda problem, pairs, *_: (problem, pairs))


@pytest.mark.usefixtures("skip_training")
class TestFit:
    frames = np.random.default_rng(0).normal(size=(40, 3))
    targets = np.random.default_rng(1).normal(size=(40, 2))

    @pytest.mark.parametrize("convert", [np.asarray, np.ndarray.tolist, torch.tensor])
    def test_reads_frames_and_targets(self, convert):
        problem, pairs = api.fit(
            convert(self.frames), convert(self.targets), names=["a", "b"], units="mm"
        )
        assert (problem.spec.space.names, problem.spec.space.units) == (("a", "b"), ("mm", "mm"))
        rows = pairs.read_rows(pairs.row_indices)
        np.testing.assert_allclose(rows.frames, self.frames, rtol=1e-6)
        np.testing.assert_allclose(rows.targets, self.targets, rtol=1e-6)

    def test_strings_are_classes_and_integers_get_a_warning(self, caplog):
        problem, _ = api.fit(frames=self.frames, targets=["tap", "swipe"] * 20)
        assert problem.spec.space.is_categorical
        assert api.fit(self.frames, labels=[0, 1] * 20)[0].spec.space.is_categorical
        assert "`labels=`" not in caplog.text
        assert not api.fit(self.frames, [0, 1] * 20)[0].spec.space.is_categorical
        assert "`labels=`" in caplog.text

    def test_distributions_name_and_bound_the_targets(self):
        prior = {"depth": stats.uniform(2, 3), "gain": stats.expon()}
        problem, _ = api.fit(prior=prior, simulator=lambda targets, rng: rng.normal(targets))
        space = problem.spec.space
        assert (space.names, space.low, space.high) == (("depth", "gain"), (2, 0), (5, np.inf))

    @pytest.mark.parametrize(
        ("arguments", "message"),
        [
            ((frames, targets[:30]), "30 rows of targets for 40 frames"),
            ((frames,), "needs `targets=`"),
            (("a.npz", "b.npz"), "as one list"),
            (([[1], [1, 2]], [1.0, 2.0]), "same shape"),
        ],
    )
    def test_refuses_mismatched_arrays(self, arguments, message):
        with pytest.raises(ValueError, match=message):
            api.fit(*arguments)


@pytest.mark.parametrize(
    "prior",
    [
        stats.uniform(LOW, HIGH - LOW),
        stats.Uniform(a=LOW, b=HIGH),
        [stats.uniform(-1, 2), distributions.Uniform(2.0, 5.0)],
        distributions.Independent(distributions.Uniform(torch.tensor(LOW), torch.tensor(HIGH)), 1),
        lambda count, rng: rng.uniform(LOW, HIGH, (count, 2)),
        lambda rng, n: {"a": rng.uniform(-1, 1, n), "b": rng.uniform(2, 5, n)},
        lambda rng: LOW + (HIGH - LOW) * rng.random(2),
    ],
)
def test_each_form_of_prior_gives_the_same_distribution(prior):
    examples = sample_prior_examples(prior, seed=3)
    for values, low, high in zip(examples["targets"].T, LOW, HIGH, strict=True):
        assert stats.kstest(values[:5000], stats.uniform(low, high - low).cdf).pvalue > 1e-3
    np.testing.assert_array_equal(
        [examples.get("low", LOW), examples.get("high", HIGH)], [LOW, HIGH]
    )
    np.testing.assert_array_equal(sample_prior_examples(prior, 3)["targets"], examples["targets"])


def test_multivariate_prior_keeps_its_covariance():
    covariance = [[1, 0.8], [0.8, 2]]
    examples = sample_prior_examples(stats.multivariate_normal([0, 0], covariance), seed=0)
    np.testing.assert_allclose(np.cov(examples["targets"].T), covariance, atol=0.03)


@pytest.mark.parametrize(
    ("prior", "message"),
    [
        (lambda count, rng: rng.random((2, count)), r"returned the shape \(2, 7\)"),
        (lambda rng: rng.random((5, 2)), "takes no count"),
        (lambda count: 1 / 0, "raised ZeroDivisionError"),
        ([stats.norm(), 3], "must be a distribution; got int"),
        (stats.beta, "with their parameters"),
    ],
)
def test_invalid_prior_is_refused(prior, message):
    with pytest.raises(ValueError, match=message):
        sample_prior_examples(prior, seed=0)


def test_one_frame_gives_the_first_row_of_many(load_estimator):
    model, frames = load_estimator("format-4")
    single = api.infer(frames[0], model=model)
    batch = api.infer(frames[:4], model=model)  # as many frames as values in each
    assert single["status"] == batch["status"][0]
    assert single["names"].tolist() == batch["names"].tolist()
    np.testing.assert_allclose(single["samples"], batch["samples"][0], atol=1e-5)
    with pytest.raises(ValueError, match=r"one frame of float32 \(4,\), or N as \(N, 4\)"):
        api.infer(frames[:3].T, model=model)
    with pytest.raises(ValueError, match="holds 3 frames"):
        api.Tracker(model=model)(frames[:3])


def test_one_measurement_gives_one_image(load_estimator):
    model, frames = load_estimator("image-prior")
    expected = api.reconstruct(frames[:1], model, 0.1)[0]
    np.testing.assert_array_equal(api.reconstruct(frames[0], model, 0.1), expected)


def test_array_for_a_model_with_history_gets_a_warning(load_estimator, caplog):
    model, frames = load_estimator("vae")
    api.infer(frames, model=model, level=0.5)
    assert "rows of an array are independent" in caplog.text


def test_evaluate_and_calibrate_take_frames_and_targets(ring_sensor, ring_model_path):
    pairs = ring_sensor.sample_pairs(60, seed=22)
    arrays = (pairs["frames"], pairs["targets"])
    expected = api.evaluate(ring_model_path, pairs).summary()
    assert api.evaluate(ring_model_path, *arrays).summary() == expected
    expected_digest = api.calibrate(ring_model_path, pairs, 0.8).digest
    assert api.calibrate(ring_model_path, *arrays, level=0.8).digest == expected_digest


def test_reprs_are_short_and_name_their_content(soli_model, soli_recording):
    tracker = api.Tracker(model=soli_model)
    posterior = api.infer(soli_recording, samples=4)
    for result, expected_text in [
        (soli_model, "thumb_tip.x"),
        (tracker, "Model soli"),
        (tracker(soli_recording["frames"][0]), "thumb_tip.x"),
        (soli_recording, "targets: (75, 21)"),
        (pickle.loads(pickle.dumps(posterior)), "samples: (75, 4, 21)"),
    ]:
        assert expected_text in repr(result)
        assert len(repr(result)) < MAX_REPR_LENGTH
