"""Fusing the exact posteriors of linear Gaussian sensors, against analytic results."""

import numpy as np
import pytest

from vlip.pipeline.inference.fusion.fuser import Fuser, MemberAnswer
from vlip.pipeline.inference.fusion.gaussian import PosteriorSet
from vlip.pipeline.inference.fusion.member import Member
from vlip.pipeline.inference.model_selection import choose_model

Z_SCORE = 1.6449
FRAME_PERIOD_S = 0.1


@pytest.fixture(scope="module")
def plane_model():
    return choose_model("tmf8820", None, None, None)


@pytest.fixture
def member(plane_model):
    """A stream with three unbounded targets, whose prior is the standard normal."""
    member = Member(plane_model, 0.9, None, plane_model.spec.space)
    member.bounds = np.array([[-np.inf] * 3, [np.inf] * 3])
    member.prior_mean = np.zeros(3)
    member.prior_precision = np.eye(3)
    return member


@pytest.fixture
def fuser(member, plane_model):
    return Fuser({"a": member, "b": member}, plane_model.spec, level=0.9, sample_count=4000, seed=0)


def build_answer(mean, std, status="ok", velocity=None, age_s=0.0):
    mean = np.full(3, mean, float)
    pose = {"status": status, "value": mean, "steady": mean, "velocity": velocity}
    uncertainty = {"covariance": std**2 * np.eye(3), "novelty": 0.5}
    for prefix in ("", "steady_"):
        uncertainty |= {
            f"{prefix}lower": mean - Z_SCORE * std,
            f"{prefix}upper": mean + Z_SCORE * std,
        }
    if velocity is not None:
        uncertainty |= {"velocity_lower": velocity - 0.01, "velocity_upper": velocity + 0.01}
    return MemberAnswer(pose, uncertainty, age_s, is_simultaneous=not age_s)


def test_prior_is_read_from_the_model(plane_model):
    member = Member(plane_model, 0.9, None, plane_model.spec.space)
    # The simulator's distances are about uniform from 2 to 60 cm.
    assert member.prior_mean[0] == pytest.approx(0.31, abs=0.02)
    assert member.prior_precision[0, 0] ** -0.5 == pytest.approx(0.58 / 12**0.5, rel=0.1)


def test_independent_noise_gives_the_joint_posterior():
    rng = np.random.default_rng(0)
    matrices = rng.normal(size=(2, 2, 3))
    measurements = rng.normal(size=(2, 2))
    prior_mean = np.array([1.0, -2, 0.5])
    prior_covariance = np.diag([1.0, 4, 0.25])

    def apply_kalman_update(matrix, measurement):
        innovation_covariance = matrix @ prior_covariance @ matrix.T + np.eye(len(matrix))
        gain = prior_covariance @ matrix.T @ np.linalg.inv(innovation_covariance)
        mean = prior_mean + gain @ (measurement - matrix @ prior_mean)
        return mean, prior_covariance - gain @ matrix @ prior_covariance

    means, covariances = map(
        np.array, zip(*map(apply_kalman_update, matrices, measurements), strict=True)
    )
    prior_precisions = np.array([np.linalg.inv(prior_covariance)] * 2)
    posteriors = PosteriorSet(means, covariances, np.array([prior_mean] * 2), prior_precisions)
    expected = apply_kalman_update(matrices.reshape(4, 3), measurements.ravel())
    for actual, expected_value in zip(posteriors.fuse(correlation=0), expected, strict=True):
        np.testing.assert_allclose(actual, expected_value, atol=1e-9)


@pytest.mark.parametrize(("noise_std", "correlation"), [(0.2, 0), (0.2, 0.7), (0.2, 1), (1.5, 0)])
def test_error_is_near_optimal_and_covered(fuser, noise_std, correlation):
    rng = np.random.default_rng(0)
    variance = 1 / (1 + noise_std**-2)
    noise_covariance = noise_std**2 * np.array([[1, correlation], [correlation, 1]])
    joint_variance = 1 / (1 + 2 / (noise_std**2 * (1 + correlation)))
    error_ratios = []
    is_covered = []
    for index in range(400):
        truth = rng.normal(size=3)
        measurements = truth + rng.multivariate_normal([0, 0], noise_covariance, 3).T
        means = variance / noise_std**2 * measurements
        answers = {row: build_answer(mean, variance**0.5) for row, mean in enumerate(means)}
        fuser.update(answers, index * FRAME_PERIOD_S)
        if fuser.pose["status"] == "ok":
            error_ratios.append(np.square(fuser.pose["value"] - truth) / joint_variance)
            is_covered.append(
                (fuser.uncertainty["lower"] < truth) & (truth < fuser.uncertainty["upper"])
            )
    assert len(is_covered) > 390
    assert np.mean(error_ratios) == pytest.approx(1, abs=0.1)
    assert 0.88 < np.mean(is_covered) < 0.95


def test_repeated_answer_adds_no_information(fuser):
    answer = build_answer(0.7, 0.5)
    for index in range(5):
        fuser.update({0: answer, 1: answer}, index * FRAME_PERIOD_S)
    np.testing.assert_allclose(fuser.pose["value"], 0.7)
    np.testing.assert_allclose(fuser.uncertainty["upper"], answer.uncertainty["upper"], rtol=1e-4)
    samples = fuser.build_samples_payload(seq=0)["data"]
    np.testing.assert_allclose(np.mean(samples < fuser.uncertainty["upper"], 0), 0.95, atol=0.015)


@pytest.mark.parametrize("offset", [0.3, 2])
def test_contradiction_is_never_ok(fuser, offset):
    for index in range(20):
        fuser.update(
            {0: build_answer(0, 0.1), 1: build_answer(offset, 0.1)}, index * FRAME_PERIOD_S
        )
        assert (fuser.pose["status"], fuser.pose["reason"]) == ("unfamiliar", "multiple_targets")
        assert fuser.uncertainty["novelty"] > 1


@pytest.mark.parametrize("status", ["warming", "unfamiliar", "absent", "invalid"])
def test_stream_that_is_not_ok_is_left_out(fuser, status):
    fuser.update({0: build_answer(5, 0.01, status), 1: build_answer(0.2, 0.1)}, 0)
    assert (fuser.pose["status"], fuser.pose["streams"]) == ("ok", ["b"])
    np.testing.assert_allclose(fuser.uncertainty["upper"], 0.2 + Z_SCORE * 0.1, rtol=1e-4)


def test_older_answer_needs_a_velocity(fuser):
    fuser.update({0: build_answer(1, 0.1), 1: build_answer(0, 0.1, age_s=0.5)}, 0)
    assert fuser.pose["streams"] == ["a"]
    moving_answer = build_answer(0, 0.1, velocity=np.full(3, 2.0), age_s=0.5)
    fuser.update({0: build_answer(1, 0.1), 1: moving_answer}, 1)
    assert (fuser.pose["status"], fuser.pose["streams"]) == ("ok", ["a", "b"])
    np.testing.assert_allclose(fuser.pose["value"], 1, atol=1e-3)
