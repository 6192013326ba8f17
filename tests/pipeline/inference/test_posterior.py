"""The covariance that a stream publishes."""

import numpy as np
import pytest

from vlip.pipeline.api import Tracker, simulate
from vlip.pipeline.backends import ExecutorSpec
from vlip.pipeline.inference.nodes import open_node


def is_positive_definite(covariance):
    std = np.sqrt(covariance.diagonal().astype(float))
    return np.linalg.eigvalsh(covariance / np.outer(std, std))[0] > 1e-6


@pytest.mark.parametrize("sample_count", [2, 16, 200])
@pytest.mark.parametrize("sensor", ["soli", "tof"])
def test_covariance_is_positive_definite_at_any_sample_count(sensor, sample_count):
    tracker = Tracker(sensor=sensor, samples=sample_count)
    answers = [tracker(frame) for frame in simulate(12, sensor=sensor)["frames"]]
    covariances = [answer.covariance for answer in answers if answer.value is not None]
    assert covariances
    assert all(map(is_positive_definite, covariances))


@pytest.mark.parametrize("sample_count", [2, 16, 200])
def test_degenerate_samples_have_a_positive_definite_covariance(soli_model, sample_count):
    posterior = open_node("cpu", ExecutorSpec(soli_model)).posterior
    collinear_samples = np.outer(np.arange(sample_count), np.ones(21)).astype(np.float32)
    assert is_positive_definite(posterior.compute_covariance(collinear_samples))
    assert is_positive_definite(posterior.compute_covariance(0 * collinear_samples))
