"""`log_prob` is normalised, and describes the samples of `infer`."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from vlip.models.deployment.correction import Correction
from vlip.pipeline import api


def build_midpoint_grid(low, high, count):
    """Return the centres (count, count, 2) of a rectangle's cells, and the area of one."""
    fractions = (np.arange(count) + 0.5) / count
    axes = [start + (end - start) * fractions for start, end in zip(low, high, strict=True)]
    return np.stack(np.meshgrid(*axes, indexing="ij"), -1), np.prod((high - low) / count)


def recalibrate(model, sample_scale, **correction):
    calibration = replace(model.calibration, sample_scale=np.float32(sample_scale))
    return replace(model, calibration=calibration, correction=Correction(**correction))


def estimate_gaussian_mass(samples, log_densities, space):
    """Estimate the integral of a narrow Gaussian by importance sampling, which is ideally 1.

    The first samples have `log_densities`. The Gaussian is fitted to the others, to avoid a bias.
    """
    offsets = space.compute_difference(samples.astype(float), samples[0])
    std = offsets.std(axis=0)
    z_scores = (offsets - offsets.mean(axis=0)) / std
    z_scores, other_z_scores = np.split(z_scores, [len(log_densities)])
    gaussian = stats.multivariate_normal(cov=0.8 * np.cov(other_z_scores.T))
    return np.exp(gaussian.logpdf(z_scores) - np.log(std).sum() - log_densities).mean()


@pytest.mark.parametrize(
    ("name", "sample_scale", "correction"),
    [
        ("format-4", [0.7, 1], {}),
        ("format-4", [1.3, 1.2], {"gain": 1.1, "target_shift": np.float32([0.1, -0.05])}),
        ("mixture", [1, 0.8], {}),  # its second target is circular
        ("mixture", [1, 2.5], {"target_shift": np.float32([0, 0.7])}),
    ],
)
def test_density_integrates_to_the_histogram_of_samples(
    load_estimator, name, sample_scale, correction
):
    model, frames = load_estimator(name)
    model = recalibrate(model, sample_scale, **correction)
    low, high = model.spec.space.bounds
    grid, cell_area = build_midpoint_grid(low, high, 60)
    masses = np.exp(api.log_prob(model, frames[0], grid)) * cell_area
    assert masses.sum() == pytest.approx(1, abs=0.03)

    samples = api.infer(frames[0], model=model, samples=20_000)["samples"]
    samples = samples[((low < samples) & (samples < high)).all(axis=1)]
    counts, *_ = np.histogram2d(*samples.T, bins=12, range=list(zip(low, high, strict=True)))
    coarse_masses = masses.reshape(12, 5, 12, 5).sum(axis=(1, 3))
    assert abs(coarse_masses - counts / counts.sum()).sum() / 2 < 0.04


def test_density_approaches_the_analytic_posterior(ring_sensor, ring_model_path):
    pairs = ring_sensor.sample_pairs(1000, seed=21)
    residuals = pairs["targets"] - ring_sensor.compute_posterior_mean(pairs["frames"])
    expected = stats.multivariate_normal(cov=ring_sensor.posterior_covariance).logpdf(residuals)
    actual = api.log_prob(ring_model_path, pairs)
    assert -0.03 < (expected - actual).mean() < 0.2  # the Kullback-Leibler divergence
    assert np.corrcoef(expected, actual)[0, 1] > 0.8


@pytest.mark.parametrize("name", ["vae", "vitamin", "recurrent-radar"])
def test_estimate_is_the_density_of_the_samples(load_estimator, name):
    model, frames = load_estimator(name)
    series = {"frames": frames[:3], "sequence": np.zeros(3)}
    samples = api.infer(series, model=model, samples=5000, level=0.5)["samples"]
    samples[:2] = np.nan  # those frames are only history
    log_densities = api.log_prob(model, series, samples[:, :500])
    assert np.isnan(log_densities[:2]).all()
    mass = estimate_gaussian_mass(samples[2], log_densities[2], model.spec.space)
    assert mass == pytest.approx(1, abs=0.1)


def test_shipped_model_prefers_its_samples_to_uniform_targets(shipped_model):
    spec = shipped_model.spec
    rng = np.random.default_rng(0)
    probe_frame = spec.frame_spec.from_real(shipped_model.probe.frame[None])[0]
    samples = api.infer(probe_frame, model=shipped_model, samples=8)["samples"]
    uniform_targets = rng.uniform(*spec.space.bounds, (8, len(spec.space))).reshape(samples.shape)
    likely, unlikely = api.log_prob(shipped_model, probe_frame, [samples, uniform_targets])
    assert np.median(likely) > np.median(unlikely) + 5


def test_shapes_broadcast_along_the_frame_axis(load_estimator):
    model, frames = load_estimator("format-4")
    targets = api.infer(frames[:3], model=model)["mean"]
    table = api.log_prob(model, frames[:3], targets[None])
    assert table.shape == (3, 3)
    for arguments, expected in [
        ((frames[:3], targets), table.diagonal()),
        ((frames[:3], targets[1]), table[:, 1]),
        ((frames[1], targets), table[1]),
        ((frames[1:2], targets), table[1]),
        ((frames[1:2], targets[1]), table[1:2, 1]),
        ((frames[1], targets[2]), table[1, 2]),
    ]:
        actual = api.log_prob(model, *arguments)
        assert actual.shape == expected.shape
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)
    with pytest.raises(ValueError, match="2 rows for 3 frames"):
        api.log_prob(model, frames[:3], targets[:2])
    with pytest.raises(ValueError, match=r"must end in the model's \(2,\)"):
        api.log_prob(model, frames[0], np.zeros(3))


def test_impossible_targets_and_invalid_frames(load_estimator):
    model, frames = load_estimator("format-4")
    log_densities = api.log_prob(model, frames[0], [[1.5, 0], [np.inf, 0], [np.nan, 0]])
    np.testing.assert_array_equal(log_densities, [-np.inf, -np.inf, np.nan])
    assert np.isnan(api.log_prob(model, np.full(4, np.nan), [0, 0]))


def test_classes_get_their_log_probability(load_estimator):
    model, frames = load_estimator("classifier")
    expected = api.infer(frames, model=model, level=0.5)["probabilities"]
    for labels in ([[0, 1]], [["0", "1"]]):
        np.testing.assert_allclose(np.exp(api.log_prob(model, frames, labels)), expected, atol=1e-5)


@pytest.mark.parametrize("name", ["image-structured", "imputation"])
def test_lower_bound_prefers_a_sample_to_a_distant_image(load_estimator, name):
    model, frames = load_estimator(name)
    posterior = api.infer(frames[0], model=model, level=0.5)
    sample = posterior["samples"][0]
    near, far = api.log_prob(model, frames[0], [sample, sample + 5 * posterior["std"]])
    assert near > far + 10


def test_image_prior_is_refused(load_estimator):
    model, frames = load_estimator("image-prior")
    with pytest.raises(ValueError, match="image prior has no posterior"):
        api.log_prob(model, frames, frames)
