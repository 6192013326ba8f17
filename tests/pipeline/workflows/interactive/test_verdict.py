"""The verdict of an evaluation, and the statistics behind it."""

import numpy as np
import pytest
from scipy import stats

from vlip.pipeline import api
from vlip.pipeline.workflows.interactive.verdict import Coverage, measure_coverage
from vlip.tools.reports.evaluation import format_lines


def test_confidence_interval_equals_that_of_scipy():
    expected = stats.binomtest(43, 50).proportion_ci(method="wilson")
    assert Coverage(43 / 50, 50).compute_confidence_interval() == pytest.approx(tuple(expected))


@pytest.mark.parametrize(
    ("fraction", "pair_count", "expected"),
    [
        (0.9, 200, "holds"),
        (0.885, 100_000, "holds"),
        (0.9, 20, "inconclusive"),
        (0.8, 20, "inconclusive"),
        (0.8, 200, "too_low"),
        (0.99, 200, "too_high"),
    ],
)
def test_outcome_depends_on_the_pair_count(fraction, pair_count, expected):
    assert Coverage(fraction, pair_count).classify(0.9) == expected


def test_errors_that_last_for_a_segment_rarely_give_a_false_alarm():
    rng = np.random.default_rng(0)
    segments = np.repeat(np.arange(12), 100)
    outcomes = []
    for _ in range(200):
        errors = 0.9 * rng.normal(size=12)[segments] + 0.19**0.5 * rng.normal(size=len(segments))
        covered = abs(errors) < stats.norm.ppf(0.95)
        outcomes.append(measure_coverage(covered, segments, frames_per_pair=1).classify(0.9))
    assert outcomes.count("too_low") <= 10


def test_verdict_follows_the_evidence(ring_sensor, ring_model_path):
    pairs = ring_sensor.sample_pairs(800, seed=23)
    frames = pairs["frames"]
    targets = pairs["targets"]
    evaluation = api.evaluate(ring_model_path, frames, targets)
    assert evaluation.verdict.outcome == "holds"
    assert "800 independent pairs" in repr(evaluation)
    assert format_lines(evaluation)[0].startswith("Accuracy: The RMS error is 0.1")

    verdict = api.evaluate(ring_model_path, frames, targets[::-1]).verdict
    assert verdict.outcome == "too_low"
    assert "no better than a constant answer" in verdict.next_step

    repeated_rows = np.tile(np.arange(15), 40)
    verdict = api.evaluate(ring_model_path, frames[repeated_rows], targets[repeated_rows]).verdict
    assert "15 independent pairs" in verdict.coverage
