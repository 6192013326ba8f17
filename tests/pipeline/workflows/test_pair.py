"""Pairing recordings with motion capture: clock matching, marker mapping and registration."""

import logging

import numpy as np
import pytest

from vlip.calibration.registration.rigid_transform import RigidTransform, estimate_rigid_transform
from vlip.pipeline.api import pair, simulate

FRAME_TIMES = np.arange(1000) / 25
CAPTURE_TIMES = np.arange(5000) / 100


@pytest.fixture
def benchmark(load_benchmark):
    """The benchmark in which real motion drives simulated sensors whose clocks are offset."""
    return load_benchmark("pairing")


def compute_positions(times, angular_frequencies):
    """Return a path (T, 3). Each axis is the sum of sinusoids of a third of the frequencies."""
    sinusoids = np.sin(np.outer(times, angular_frequencies))
    return sinusoids.reshape(len(times), 3, -1).sum(axis=2)


def build_capture(angular_frequencies):
    return {
        "targets": compute_positions(CAPTURE_TIMES, angular_frequencies),
        "times": CAPTURE_TIMES,
        "names": ["Hand:Tip.x", "Hand:Tip.y", "Hand:Tip.z"],
    }


def build_recording(angular_frequencies, offset_s):
    positions = compute_positions(FRAME_TIMES + offset_s, angular_frequencies)
    frames = np.random.default_rng(0).normal(np.tanh(positions), 0.01)
    return {"frames": frames, "times": FRAME_TIMES + 1e9}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "simulator_name",
    ["simulate_analytic_radar", "simulate_high_fidelity_radar", "simulate_proximity_grid"],
)
@pytest.mark.slow
def test_clock_error_is_below_half_a_frame(data_directory, benchmark, simulator_name, seed):
    capture, interpolate_points = benchmark["load_hand_capture"](data_directory / "mocap")
    error_in_frames = benchmark["measure_max_clock_error"](
        benchmark[simulator_name],
        capture,
        interpolate_points,
        duration_s=45,
        rng=np.random.default_rng(seed),
    )
    assert error_in_frames < 0.5


@pytest.mark.slow
def test_drift_of_several_frames_is_estimated(data_directory, benchmark):
    capture, interpolate_points = benchmark["load_fingertip_capture"](data_directory / "mocap")
    error_in_frames = benchmark["measure_max_clock_error"](
        benchmark["simulate_proximity_grid"],
        capture,
        interpolate_points,
        duration_s=800,
        rng=np.random.default_rng(0),
    )
    assert error_in_frames < 0.5


def test_periodic_motion_needs_explicit_offset():
    frequencies = [2, 4, 6]
    offset_s = 1.234
    recording = build_recording(frequencies, offset_s)
    capture = build_capture(frequencies)
    with pytest.raises(ValueError, match="ambiguous"):
        pair(recording, capture)
    targets = pair(recording, capture, offset=offset_s)["targets"]
    expected = compute_positions(FRAME_TIMES + offset_s, frequencies)
    np.testing.assert_allclose(targets, expected, atol=1e-3)


def test_unrelated_capture_is_rejected():
    frequencies, other_frequencies = np.random.default_rng(0).uniform(1, 9, (2, 30))
    with pytest.raises(ValueError, match="pass `offset=`"):
        pair(build_recording(frequencies, offset_s=2), build_capture(other_frequencies))


def test_markers_are_renamed_and_transformed_and_gaps_are_kept(caplog):
    frequencies = [1, 2, 3]
    capture = build_capture(frequencies)
    capture["targets"][1000:1100] = np.nan  # from 10 s to 10.99 s
    # The sensor is at x = 1, and is rotated by 90° about z, so its x axis is the room's y axis.
    origin = "1,0,0,0,0,0.70710678,0.70710678"
    recording = build_recording(frequencies, offset_s=-2)

    with caplog.at_level(logging.INFO, "vlip"):
        result = pair(
            recording, capture, markers={"tip": "tip"}, origin=origin, group="p1", offset=-2
        )

    times = FRAME_TIMES[50:] - 2  # the first 50 frames precede the capture
    x, y, z = compute_positions(times, frequencies).T
    expected = np.column_stack([y, 1 - x, z])
    expected[abs(times - 10.49) < 0.515] = np.nan
    np.testing.assert_allclose(result["targets"], expected, atol=1e-3)
    assert result["names"].tolist() == ["tip.x", "tip.y", "tip.z"]
    assert set(result["group"]) == {"p1"}
    assert caplog.messages[0] == "Offset -2.000 s, drift +0 ppm"
    assert caplog.messages[2:] == [
        "position = [1.0, 0.0, 0.0]",
        "orientation = [0.0, 0.0, 0.70711, 0.70711]",
        "Paired 950 of 1000 frames",
    ]


def test_sensor_position_is_estimated_from_model_poses():
    recording = simulate(600, sensor="soli", seed=5)
    sensor_pose = RigidTransform.from_quaternion(np.array([1, 2, 0.7]), np.array([0.5, 0, 0, 0.87]))
    sensor_points = recording["targets"].reshape(600, 7, 3)
    room_points = sensor_points @ sensor_pose.rotation.T + sensor_pose.position
    capture = {
        "targets": room_points.reshape(600, -1),
        "times": recording["times"],
        "names": recording["names"],
    }
    result = pair(recording, capture, offset=0)
    assert np.linalg.norm(result["sensor_position"] - sensor_pose.position) < 0.04


def test_capture_in_sensor_coordinates_is_not_transformed():
    recording = simulate(600, sensor="soli", seed=5)
    result = pair(recording, capture=recording, offset=0)
    np.testing.assert_allclose(result["targets"], recording["targets"], atol=1e-6)


def test_noiseless_points_give_exact_transform():
    expected = RigidTransform.from_quaternion(np.array([1, 2, 3]), np.array([1, -2, 3, 4]))
    points = np.random.default_rng(0).normal(size=(5, 3))
    actual = estimate_rigid_transform(points, expected.to_sensor(points))
    np.testing.assert_allclose(actual.position, expected.position, atol=1e-9)
    np.testing.assert_allclose(actual.rotation, expected.rotation, atol=1e-9)
