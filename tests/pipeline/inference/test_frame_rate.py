"""Frames at another rate than a model with history was trained for."""

from pathlib import Path

import numpy as np
import pytest

from vlip.drivers.messages import Frame
from vlip.models.sensors import SENSORS
from vlip.pipeline.api import Model, infer
from vlip.pipeline.inference.frame_rate import RateMonitor

PERIOD_S = 0.04  # of the default radar


def measure_flagged_fraction(model, times, **fields):
    monitor = RateMonitor(model)
    flags = [
        monitor.detect_wrong_rate(Frame(seq, 0, None, **fields), time_s)
        for seq, time_s in enumerate(times)
    ]
    return np.mean(flags[24:])


@pytest.mark.parametrize("rate_factor", [0.25, 0.7, 1.4, 4])
def test_other_rate_is_flagged_despite_jitter(soli_model, rate_factor):
    times = (np.arange(500) + np.random.default_rng(0).normal(0, 0.05, 500)) * PERIOD_S
    assert measure_flagged_fraction(soli_model, times / rate_factor) > 0.97
    assert measure_flagged_fraction(soli_model, times / rate_factor, sequence=1) == 0


@pytest.mark.parametrize(
    "periods",
    [
        np.arange(500) * 1.1,
        np.arange(500) // 4 * 4,  # bursts
        np.flatnonzero(np.random.default_rng(0).random(500) > 0.2),  # lost frames
        np.arange(500) * 1000,  # milliseconds
        np.arange(500) / 100,  # no pace
    ],
)
def test_irregular_and_implausible_times_are_not_flagged(soli_model, periods):
    assert measure_flagged_fraction(soli_model, periods * PERIOD_S) < 0.01


@pytest.mark.parametrize("is_recurrent", [True, False])
def test_infer_names_the_reason(soli_model, is_recurrent):
    model = soli_model
    if not is_recurrent:
        model = Model.load(Path(__file__).parents[2] / "stored/estimators/learned-radar.vlip")
    problem = SENSORS["soli"].build_problem(model.spec.profile)
    frames = np.tile(problem.sample_high_fidelity(np.random.default_rng(3)).frames, (4, 1, 1, 1))
    for rate_factor, expected in ((1, False), (2, True)):
        period_s = 1 / (rate_factor * model.spec.frame_spec.rate_hz)
        result = infer({"frames": frames, "times": period_s * np.arange(len(frames))}, model=model)
        has_pose = result["status"][6:] != "absent"
        assert has_pose.any()
        assert ((result["reason"][6:] == "wrong_rate") == expected)[has_pose].all()
