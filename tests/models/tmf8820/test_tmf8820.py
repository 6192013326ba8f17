"""Tests of the TMF8820's simulator and models, against geometry and recorded captures."""

import json
from typing import NamedTuple

import numpy as np
import pytest

from vlip.models.tmf8820.profile import BIN_COUNT, ZONE_COUNT, TmfProfile
from vlip.models.tmf8820.transient import Chip, trace_rays
from vlip.pipeline.api import fit, infer

ZONE_SLOPE = 0.19  # of the centre of an outer zone, along each axis
NEAR_CAPTURE_COUNT = 10  # the recording starts so near to the plane that zones can saturate


class PlaneRecording(NamedTuple):
    frames: np.ndarray
    distances: np.ndarray


@pytest.fixture(scope="module")
def plane_recording(data_directory):
    captures = json.loads((data_directory / "tmf8820" / "plane.json").read_text())
    frames = np.reshape([capture["hists"] for capture in captures], (-1, ZONE_COUNT, BIN_COUNT))
    distances = np.array([capture["dist_to_plane"] for capture in captures])
    return PlaneRecording(frames.astype(np.float32), distances)


def test_ray_lengths_follow_the_distance_and_tilt_of_the_plane():
    distance = 0.2
    tilt = 0.3

    lengths, _ = trace_rays(np.array([[distance, 0, 0], [distance, tilt, 0], [distance, 0, tilt]]))

    # Zone 4 is the centre and zone 0 a corner. Zone 1 is towards +x, 3 towards +y and 5 towards -y.
    untilted, tilted_x, tilted_y = lengths.mean(2)
    assert untilted[4] == pytest.approx(distance, rel=0.005)
    assert untilted[0] == pytest.approx(distance * np.hypot(1, ZONE_SLOPE * 2**0.5), rel=0.01)
    assert tilted_x[1] == pytest.approx(untilted[1] / (1 - np.tan(tilt) * ZONE_SLOPE), rel=0.01)
    assert untilted[3] == pytest.approx(untilted[5])
    assert tilted_y[3] > untilted[3]
    assert tilted_y[5] < untilted[5]


def test_simulated_histograms_match_recorded_peaks_and_photon_counts(plane_recording):
    recorded = plane_recording.frames[NEAR_CAPTURE_COUNT:]
    poses = np.outer(plane_recording.distances[NEAR_CAPTURE_COUNT:], [1, 0, 0])

    simulated = Chip(TmfProfile()).simulate_frames(poses, np.random.default_rng(0))

    peak_error_bins = (simulated.argmax(2) - recorded.argmax(2)).mean(1)
    assert abs(peak_error_bins).max() < 1
    photon_ratio = simulated.sum((1, 2)) / recorded.sum((1, 2))
    assert abs(np.log(photon_ratio)).max() < 0.3


def test_capture_with_one_dark_zone_never_has_status_ok(plane_recording):
    frames = plane_recording.frames[NEAR_CAPTURE_COUNT:].copy()
    assert np.mean(infer(frames, sensor="tmf8820")["status"] == "ok") > 0.9

    frame_indices = np.arange(len(frames))
    frames[frame_indices, frame_indices % ZONE_COUNT] //= 500
    saturated_frames = plane_recording.frames[:3]

    assert "ok" not in infer(np.vstack([frames, saturated_frames]), sensor="tmf8820")["status"]


@pytest.mark.slow
def test_thirty_recorded_pairs_give_a_distance_error_below_one_millimetre(
    plane_recording, monkeypatch
):
    # The folds only calibrate, and the mean comes from the final fit on all the pairs.
    monkeypatch.setattr("vlip.models.training.selection.cross_validation.POSE_FOLD_COUNT", 2)
    frames, distances = plane_recording
    training_indices = np.linspace(0, 39, 30).astype(int) * 2  # even rows
    test_rows = slice(5, None, 2)  # odd rows
    pairs = {
        "frames": frames[training_indices],
        "targets": distances[training_indices, None],
        "names": ["distance"],
    }

    model = fit(pairs, sensor="tmf8820", steps=250, workers=0)

    errors = infer(frames[test_rows], model=model)["mean"][:, 0] - distances[test_rows]
    assert np.sqrt(np.mean(errors**2)) < 1e-3
    saturated_frames = frames[:4]
    assert "ok" not in infer(saturated_frames, model=model)["status"]


@pytest.mark.parametrize(
    ("settings", "expected_message"),
    [
        ({"output": "peaks"}, "output must be .*got 'peaks'"),
        ({"reach_m": 2}, "reach_m must be between 0.1 and 1.108.*got 2"),
    ],
)
def test_invalid_setting_is_named_in_the_error(settings, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        TmfProfile.parse(settings)
