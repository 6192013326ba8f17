"""The shipped models, on new simulated sequences and on real recordings."""

from typing import NamedTuple

import numpy as np
import pytest

from vlip.models.core.task import Task
from vlip.models.radar.profile import RadarProfile
from vlip.models.sensors import SENSORS, get_shipped_model_path, load_shipped_profile
from vlip.pipeline.api import Tracker, evaluate, infer, simulate
from vlip.pipeline.inference.model_selection import choose_model, load_problem

MAX_MODEL_BYTES = 5e6
SAMPLE_COUNT = 20


class Predictions(NamedTuple):
    """A row for each frame that has a pose."""

    truth: np.ndarray
    mean: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    samples: np.ndarray


@pytest.fixture(scope="module")
def soli_predictions(soli_model):
    """Return the default radar model's predictions on 150 new sequences of 4 s."""
    problem = load_problem("soli")
    rng = np.random.default_rng(77)
    tracker = Tracker(model=soli_model, samples=SAMPLE_COUNT)
    rows = []
    for _ in range(150):
        sequence = problem.sample_high_fidelity(rng)
        tracker.reset()
        for frame, truth in zip(sequence.frames, sequence.targets, strict=True):
            result = tracker(frame)
            if result.value is not None:
                rows.append((truth, result.value, result.lower, result.upper, result.samples))
    return Predictions(*map(np.array, zip(*rows, strict=True)))


def test_model_is_small_and_matches_exactly_one_profile(shipped_model):
    sensor = SENSORS[shipped_model.spec.sensor]
    [name] = [
        name
        for name in sensor.shipped_profile_names
        if not sensor.find_differences(load_shipped_profile(name), shipped_model.spec.profile)
    ]
    assert choose_model(sensor.name, name, None, None).digest == shipped_model.digest
    assert get_shipped_model_path(name).stat().st_size <= MAX_MODEL_BYTES
    assert b"site-packages" not in shipped_model.graph  # the exporter records source paths


@pytest.mark.slow
@pytest.mark.parametrize("sensor", ["capacitive", "tmf8820"])
def test_single_frame_models_are_calibrated_and_detect_absence(sensor):
    for profile in SENSORS[sensor].shipped_profile_names:
        pairs = simulate(5000, sensor=sensor, profile=profile)
        assert 0.88 <= evaluate(None, pairs, samples=2).summary()["coverage"] <= 0.92

        problem = load_problem(sensor, profile)
        rng = np.random.default_rng(1)
        scenes = [problem.sample_scene(rng) for _ in range(300)]
        empty_frames = np.concatenate([scene.frames[~scene.presence_mask] for scene in scenes])
        statuses = infer(empty_frames, sensor=sensor, profile=profile)["status"]
        # With only 36 pads, stray capacitance on one of them resembles a fingertip.
        min_absent_fraction = 0.8 if profile == "mtk" else 0.9
        assert np.mean(statuses == "absent") > min_absent_fraction


@pytest.mark.slow
def test_covariance_head_is_more_accurate_than_the_sample_covariance(shipped_model):
    """The reference is the covariance of 4,096 samples, and the metric a Gaussian KL divergence."""
    spec = shipped_model.spec
    if spec.task is Task.SILHOUETTE:
        pytest.skip("a silhouette model has no covariance head")
    problem = SENSORS[spec.sensor].build_problem(spec.profile)
    tracker = Tracker(model=shipped_model)
    reference_tracker = Tracker(model=shipped_model, samples=4096, seed=1)
    rng = np.random.default_rng(5)
    divergences = []
    while len(divergences) < 400:
        tracker.reset()
        reference_tracker.reset()
        for frame in problem.sample_high_fidelity(rng).frames:
            result = tracker(frame)
            reference = reference_tracker(frame).covariance
            if not result.ok:
                continue
            deviations = spec.space.compute_difference(result.samples, result.value)
            estimates = [result.covariance, np.cov(deviations.T)]
            ratios = np.linalg.solve(estimates, reference.astype(float))
            traces = np.trace(ratios, axis1=1, axis2=2)
            divergences.append(traces - len(spec.space) - np.linalg.slogdet(ratios).logabsdet)
    head_divergence, sample_divergence = np.median(divergences, 0)
    assert head_divergence < sample_divergence


@pytest.mark.slow
class TestSoliOnSimulatedSequences:
    def test_intervals_have_their_nominal_coverage(self, soli_predictions):
        truth, _, lower, upper, _ = soli_predictions
        assert 0.88 <= np.mean((lower <= truth) & (truth <= upper)) <= 0.92

    def test_sample_range_has_its_nominal_coverage(self, soli_predictions):
        truth = soli_predictions.truth
        samples = soli_predictions.samples
        is_covered = (samples.min(1) <= truth) & (truth <= samples.max(1))
        expected_coverage = (SAMPLE_COUNT - 1) / (SAMPLE_COUNT + 1)
        assert is_covered.mean() == pytest.approx(expected_coverage, abs=0.025)

    def test_wider_intervals_have_larger_errors(self, soli_predictions):
        truth, mean, lower, upper, _ = soli_predictions
        errors_by_width = np.take_along_axis(abs(mean - truth), (upper - lower).argsort(0), 0)
        narrow_errors, _, wide_errors = np.array_split(errors_by_width, 3)
        error_ratios = wide_errors.mean(0) / narrow_errors.mean(0)
        assert error_ratios.mean() > 1.5
        assert error_ratios.min() > 1.2

    def test_error_is_far_below_that_of_the_prior_mean(self, soli_predictions):
        rmse = np.sqrt(np.mean((soli_predictions.mean - soli_predictions.truth) ** 2))
        prior_rmse = np.sqrt(soli_predictions.truth.var(0).mean())
        assert rmse < 0.6 * prior_rmse


@pytest.mark.slow
class TestRadarStatuses:
    @pytest.fixture
    def measure_statuses(self, radar_model, load_benchmark):
        benchmark = load_benchmark("hand_statuses")

        def measure_scenario(name):
            return benchmark["measure_statuses"](radar_model, benchmark["SCENARIOS"][name], 30)

        return measure_scenario

    def test_room_with_no_reflector_is_absent(self, measure_statuses, radar_model, request):
        if not radar_model.spec.frame_spec.is_complex:
            request.applymarker(
                pytest.mark.xfail(reason="the magnitude model is below this threshold")
            )
        assert measure_statuses("No reflector").absent > 0.9

    def test_cluttered_room_is_mostly_absent_and_seldom_ok(self, measure_statuses):
        """Its other frames are `out_of_range`, since a faint hand looks the same."""
        fractions = measure_statuses("Empty room")
        assert fractions.absent > 0.7
        assert fractions.ok < 0.1

    def test_held_hand_is_not_absent(self, measure_statuses):
        assert measure_statuses("Held, with 0.2 mm of sway").absent < 0.05

    def test_distant_hand_is_seldom_ok_and_wrong(self, measure_statuses):
        assert measure_statuses("20 cm further away").wrong < 0.1


@pytest.mark.slow
def test_soli_is_steady_and_prompt_with_calibrated_velocities(soli_model, load_benchmark):
    benchmark = load_benchmark("hand_tracking")
    pairs = benchmark["simulate_pairs"](RadarProfile(), np.arange(75) / 25, sequence_count=80)
    metrics = benchmark["compute_metrics"](pairs, benchmark["infer_pairs"](soli_model, pairs))
    assert metrics["Jitter, mm"] < 0.7
    assert metrics["Step error, mm"] < 2
    assert abs(metrics["Lag, ms"]) < 20  # half a frame
    assert metrics["Velocity error"] < 0.5
    assert 0.87 < metrics["Of velocity"] < 0.94


def test_echo_in_the_last_range_bin_is_a_valid_frame(radar_model):
    frame_spec = radar_model.spec.frame_spec
    frame = np.zeros(frame_spec.shape, frame_spec.dtype)
    frame[:, -1, 3] = 1
    assert Tracker(model=radar_model)(frame).status != "invalid"


@pytest.mark.slow
def test_palm_follows_real_pushes_and_pulls(data_directory, load_benchmark):
    compute_tracking_metrics = load_benchmark("deep_soli")["compute_tracking_metrics"]
    paths = sorted((data_directory / "deep_soli").glob("person_*.npz"))
    metrics = compute_tracking_metrics(paths, choose_model("soli", "deep-soli", None, None))
    assert metrics["right direction"] >= 0.98
    assert metrics["correlation"] >= 0.95
    assert metrics["frames with a pose"] >= 0.95


@pytest.mark.slow
def test_real_held_palms_are_present_and_steady(data_directory, load_benchmark):
    compute_finger_metrics = load_benchmark("deep_soli")["compute_finger_metrics"]
    paths = [data_directory / "deep_soli" / f"person_{index}.npz" for index in ("05", "08")]
    metrics = compute_finger_metrics(paths, choose_model("soli", "deep-soli", None, None))
    assert metrics["held palms absent"] <= 0.01
    assert metrics["held palms unfamiliar"] <= 0.05
    assert metrics["height jitter, mm"] <= 2
