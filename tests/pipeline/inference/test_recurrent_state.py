"""The state, statuses and outputs of a recurrent model, with a graph that reveals its state."""

import csv
from dataclasses import replace

import numpy as np
import onnx
import pytest

from vlip.calibration.conformal import Calibration
from vlip.calibration.novelty import NoveltyThresholds
from vlip.drivers.messages import Frame
from vlip.models.core.problem import ANOMALIES, ModelSpec
from vlip.models.core.spaces import FrameSpec, TargetSpace
from vlip.models.deployment.model_file import Model, Step
from vlip.pipeline.api import Tracker, infer
from vlip.pipeline.backends import ExecutorSpec
from vlip.pipeline.inference.nodes import open_node

RATE_HZ = 20
# A frame is an increment, and then the last four scores. The state is the skipped count and the sum
# of the increments. That sum is the pose, the increment is its velocity, and the skipped count is
# the derived value.
GRAPH = """
<ir_version: 10, opset_import: ["" : 20]>
step (float[B, 5] frame, float[B, 2] state, float[B, 1, S] noise)
    => (float[B, 1, S] samples, float[B, 2] next_state, float[B, 10] scores)
    <int64[2] frame_sizes = {1, 4}, int64[2] state_sizes = {1, 1}, int64[1] axis = {2},
     float zero = {0}, float one = {1}>
{
    increment, tail = Split<axis = 1>(frame, frame_sizes)
    skipped_count, previous_total = Split<axis = 1>(state, state_sizes)
    total = Add(previous_total, increment)
    zeros = Mul(skipped_count, zero)
    ones = Add(zeros, one)
    next_state = Concat<axis = 1>(zeros, total)
    scores = Concat<axis = 1>(total, increment, skipped_count, ones, ones, ones, tail)
    centre = Unsqueeze(total, axis)
    samples = Add(centre, noise)
}
"""


@pytest.fixture(scope="module")
def model():
    space = TargetSpace(("total",), ("m",), (-np.inf,), (np.inf,), (1,))
    spec = ModelSpec(
        space,
        FrameSpec((5,), is_complex=False, rate_hz=RATE_HZ),
        history_length=16,
        is_recurrent=True,
        derived_space=replace(space, names=("skipped",)),
        anomalies=ANOMALIES,
    )
    shapes = [(5,), (2,), (3, 1), (3, 1), (2,), (10,), (0, 0)]
    calibration = Calibration(
        score_quantiles=np.tile(np.float32([1, 2, 3]), (99, 1)),
        sample_scale=np.ones(1, np.float32),
        novelty_thresholds=NoveltyThresholds(0, 1, 5, 5),
        calibrated_on="simulation",
    )
    return Model(
        spec=spec,
        graph=onnx.parser.parse_model(GRAPH).SerializeToString(),
        calibration=calibration,
        probe=Step(*(np.ones(shape, np.float32) for shape in shapes)),
        architecture={},
        weights={},
        training_metadata={},
        detects_absence=True,
        forward_arrays={},
    )


def build_frame(presence=5, residual=0.5, out_of_range=-5, multiple_targets=-5):
    return np.float32([1, presence, residual, out_of_range, multiple_targets])


def track(model, frames, times=None):
    tracker = Tracker(model=model, samples=4)
    stamps = [None] * len(frames) if times is None else [round(1e9 * time) for time in times]
    return list(map(tracker, frames, stamps))


def test_answer_has_the_inferred_velocity_and_derived_values(model):
    answer = track(model, [build_frame()] * 5)[-1]
    assert answer.ok
    assert [answer.lower, answer.value, answer.steady, answer.upper] == [4, 5, 5, 6]
    assert [answer.velocity_lower, answer.velocity, answer.velocity_upper] == [-1, 1, 3]
    assert answer.derived == {"skipped": 0}
    assert answer.derived_intervals == {"skipped": (-3, 3)}


@pytest.mark.parametrize(
    ("scores", "status", "reason"),
    [
        ({"out_of_range": -0.9}, "ok", ""),  # a probability of 0.29
        ({"out_of_range": -0.8}, "unfamiliar", "out_of_range"),
        ({"out_of_range": 1, "multiple_targets": 2}, "unfamiliar", "multiple_targets"),
        ({"out_of_range": 2, "presence": -5}, "absent", ""),
        ({"residual": 2}, "unfamiliar", "novel"),
        ({"presence": 0}, "unfamiliar", "out_of_range"),
        ({"presence": 0, "out_of_range": 3}, "absent", ""),  # in range with a probability of 0.024
        ({"presence": 2, "out_of_range": 5}, "unfamiliar", "out_of_range"),
    ],
)
def test_anomalous_and_absent_frames_enter_the_state(model, scores, status, reason):
    answers = track(model, [build_frame()] * 5 + [build_frame(**scores)] * 40 + [build_frame()])
    assert {(answer.status, answer.reason) for answer in answers[5:-1]} == {(status, reason)}
    assert status != "unfamiliar" or answers[5].novelty > 1
    assert answers[-1].ok
    assert answers[-1]["total"] == 46


@pytest.mark.parametrize("scores", [{"presence": -5}, {"out_of_range": 2}])
def test_recognised_outliers_enter_the_state_from_the_second(model, scores):
    outliers = [build_frame(residual=9, **scores)] * 10
    assert track(model, [build_frame()] * 5 + outliers + [build_frame()])[-1]["total"] == 15


def test_model_is_told_of_invalid_frames_and_outliers(model):
    frames = [build_frame()] * 5 + [build_frame(residual=9), np.full(5, np.nan)]
    *_, first_answer, second_answer = track(model, frames + [build_frame()] * 2)
    assert (first_answer["total"], first_answer.derived["skipped"]) == (6, 2)
    assert (second_answer["total"], second_answer.derived["skipped"]) == (7, 0)


@pytest.mark.parametrize(
    ("period_count", "total", "skipped_count"), [(1.6, 6, 0), (2, 6, 1), (5, 6, 4), (6, 1, 0)]
)
def test_times_imply_dropped_frames(model, period_count, total, skipped_count):
    times = np.append(np.arange(5), 4 + period_count) / RATE_HZ
    answer = track(model, [build_frame()] * 6, times)[-1]
    assert (answer["total"], answer.derived["skipped"]) == (total, skipped_count)


@pytest.mark.parametrize(("last_seq", "total", "skipped_count"), [(1, 2, 0), (5, 2, 4), (6, 1, 0)])
def test_numbered_sequence_is_counted_by_seq_alone(model, last_seq, total, skipped_count):
    node = open_node("cpu", ExecutorSpec(model))
    node(Frame(0, 0, build_frame(), sequence=0))
    posterior = node(Frame(last_seq, 10**10, build_frame(), sequence=0))
    assert (posterior.pose, posterior.derived_interval.mean) == (total, skipped_count)


@pytest.mark.parametrize("lengths", [[700], [1, 250, 3, 100, 46, 300], [5] * 140, [1] * 700])
def test_infer_matches_a_tracker_across_jobs(model, lengths, monkeypatch):
    monkeypatch.setattr("vlip.pipeline.workflows.infer.MAX_JOB_FRAME_COUNT", 100)
    rng = np.random.default_rng(0)
    kinds = [{}] * 9 + [
        {"presence": -5},
        {"residual": 9},
        {"residual": np.nan},
        {"out_of_range": 1},
    ]
    frames = np.array([build_frame(**kind) for kind in rng.choice(kinds, 700)])
    times = rng.choice([1, 1, 1, 2], 700).cumsum() / RATE_HZ
    sequence = np.repeat(np.arange(len(lengths)), lengths)
    results = infer(
        {"frames": frames, "times": times, "sequence": sequence}, model=model, samples=4
    )

    tracker = Tracker(model=model, samples=4)
    for row, frame in enumerate(frames):
        if sequence[row] != sequence[row - 1]:
            tracker.reset()
        answer = tracker(frame, round(1e9 * times[row]))
        assert (results["status"][row], results["reason"][row]) == (answer.status, answer.reason)
        if answer.value is None:
            assert np.isnan(results["velocity"][row] + results["derived"][row])
            continue
        for name in ("samples", "steady", "upper", "velocity", "velocity_lower"):
            assert (results[name][row] == getattr(answer, name)).all()
        assert results["derived_upper"][row] == answer.derived_intervals["skipped"][1]


def test_csv_names_each_derived_value(model, run_command, tmp_path):
    model.save(tmp_path / "model.vlip")
    np.savez(tmp_path / "frames.npz", frames=[build_frame()] * 2, times=[0, 3 / RATE_HZ])
    options = ["--model", tmp_path / "model.vlip", "--out", tmp_path / "poses.csv"]
    run_command("infer", tmp_path / "frames.npz", *options)
    *_, last_row = csv.DictReader((tmp_path / "poses.csv").read_text().splitlines())
    assert float(last_row["skipped mean (m)"]) == 2
    assert float(last_row["skipped upper (m)"]) == 5
    assert float(last_row["total velocity_upper (m/s)"]) == 3
