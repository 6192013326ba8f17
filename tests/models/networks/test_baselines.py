"""One contract for every baseline, and the moving averages that they read."""

import numpy as np
import pytest
import torch

from vlip.models.networks.baselines.base import TrainingSet
from vlip.models.networks.baselines.ensemble import BASELINES, append_moving_averages
from vlip.models.networks.delay_line import BatchDelayLine, StreamingDelayLine


def sample_rows(row_count, seed):
    """Return inputs of which only two of ten matter, and their noisy, mildly nonlinear targets."""
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(row_count, 10, generator=generator)
    targets = inputs[:, :2] + 0.2 * inputs[:, :2].sin().flip(1)
    return inputs, targets + 0.05 * torch.randn(row_count, 2, generator=generator)


def fit_baseline(name, inputs, targets):
    baseline = BASELINES[name]()
    baseline.fit(TrainingSet(inputs, targets, torch.arange(len(inputs)), seed=0))
    return baseline


@pytest.mark.parametrize(
    ("name", "max_error"),
    [("ridge", 0.11), ("kernel ridge", 0.08), ("neighbours", 0.3), ("trees", 0.2)],
)
def test_reloaded_baseline_predicts_new_rows(name, max_error):
    baseline = BASELINES[name]()
    baseline.load_state_dict(fit_baseline(name, *sample_rows(400, seed=0)).state_dict())
    inputs, targets = sample_rows(300, seed=1)
    assert (baseline(inputs).mean - targets).square().mean().sqrt() < max_error


@pytest.mark.parametrize("name", BASELINES)
@pytest.mark.parametrize("constant_part", ["inputs", "targets"])
def test_constant_data_give_finite_predictions(name, constant_part):
    inputs, targets = sample_rows(8, seed=0)
    {"inputs": inputs, "targets": targets}[constant_part].zero_()
    assert fit_baseline(name, inputs, targets)(inputs + 1).mean.isfinite().all()


def test_moving_averages_keep_a_constant_and_are_the_same_in_a_stream():
    features = torch.cat([torch.randn(50, 1), torch.full((50, 1), 3.0)], 1)
    expected = append_moving_averages(features, BatchDelayLine(torch.arange(50)), lookback=20)
    np.testing.assert_allclose(expected[:, 1::2], 3, rtol=1e-6)
    state = torch.zeros(1, 200)
    for row, expected_row in zip(features, expected, strict=True):
        delay_line = StreamingDelayLine(state)
        actual = append_moving_averages(row[None], delay_line, lookback=20)
        np.testing.assert_allclose(actual[0], expected_row, atol=1e-5)
        state = delay_line.build_next_state()
