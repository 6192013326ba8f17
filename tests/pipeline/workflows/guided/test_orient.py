"""Finding a mistake in the layout of frames, from a move along each axis."""

import io
from dataclasses import replace

import numpy as np
import pytest

from vlip.calibration.layouts import list_layouts
from vlip.models.capacitive.panel import Panel
from vlip.models.capacitive.profile import GridProfile
from vlip.models.radar.problem import compute_frame_times
from vlip.models.radar.profile import RadarProfile
from vlip.models.radar.simulation.palm_gestures import apply_hold
from vlip.models.radar.simulation.scene import Scene
from vlip.models.sensors import get_shipped_model_path
from vlip.pipeline.api import Model, Tracker, infer, orient

FRAME_COUNT = 30


@pytest.fixture(scope="module")
def finger_frames():
    """A finger that moves along x, then y, then z."""
    profile = GridProfile.parse(Model.load(get_shipped_model_path("capacitive")).spec.profile)
    rng = np.random.default_rng(0)
    poses = np.tile([0, 0, 0.012, 1, 0], (3, FRAME_COUNT, 1))
    for axis in range(3):
        poses[axis, :, axis] += np.linspace(-0.01, 0.01, FRAME_COUNT)
    return Panel.sample(profile, rng).simulate_sequence(poses.reshape(-1, 5), rng).frames


def orient_frames(frames, tmp_path, **options):
    np.savez(tmp_path / "moves.npz", frames=frames)
    return orient(tmp_path / "moves.npz", lambda line: None, frames=len(frames) // 3, **options)


@pytest.mark.parametrize(
    ("distort", "message"),
    [
        (lambda frames: frames, "axes are right"),
        (lambda frames: frames[:, ::-1], "corrected: the rows are in reverse order"),
        (lambda frames: frames[..., ::-1], "corrected: the columns are in reverse order"),
        (lambda frames: frames.mT.reshape(frames.shape), "corrected: rows and columns are swapped"),
    ],
)
def test_grid_mistake_is_named_and_corrected(finger_frames, tmp_path, caplog, distort, message):
    frames = distort(finger_frames)
    model = orient_frames(frames, tmp_path, sensor="capacitive")
    assert message in caplog.messages[-1]
    model.save(tmp_path / "mine.vlip")
    expected = infer(finger_frames, sensor="capacitive")["mean"]
    np.testing.assert_array_equal(infer(frames, model=tmp_path / "mine.vlip")["mean"], expected)
    value = Tracker(model=tmp_path / "mine.vlip")(frames[0]).value
    np.testing.assert_allclose(value, expected[0], atol=1e-4)


def simulate_hand_moves(model):
    profile = RadarProfile.parse(model.spec.profile)
    rng = np.random.default_rng(1)
    times = compute_frame_times(profile, 3)
    scene = Scene.sample(profile, rng)
    [hand] = scene.hands
    trajectory = replace(
        hand.trajectory, gestures={apply_hold: 1}, gesture_duration_s=30, start_time_s=45
    )
    hand = replace(hand, trajectory=trajectory)
    centre = np.array([0, 0, 0.13]) - hand.compute_state(scene.board, np.zeros(3)).markers[0, -3:]
    moves = []
    for direction in np.eye(3):
        moving_hand = replace(
            hand, compute_offset=lambda t, d=direction: centre + np.outer(t - 1.5, 0.035 * d)
        )
        moves.append(scene.replace_hands(moving_hand).simulate_sequence(times, rng).frames)
    return np.concatenate(moves)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("distort", "message"),
    [
        (lambda frames: frames, "axes are right"),
        (lambda frames: frames[:, [1, 0, 2]], "the receivers arrive in the order 2, 1, 3"),
        (np.conj, "the samples are conjugated"),
    ],
)
def test_radar_mistake_is_named_and_corrected(soli_model, tmp_path, caplog, distort, message):
    frames = simulate_hand_moves(soli_model)
    model = orient_frames(distort(frames), tmp_path, model=soli_model)
    assert message in caplog.messages[-1]
    expected = infer(frames, model=soli_model)["mean"]
    np.testing.assert_array_equal(infer(distort(frames), model=model)["mean"], expected)


def test_command_refuses_a_finger_that_does_not_move(
    finger_frames, tmp_path, run_failing_command, monkeypatch
):
    np.savez(tmp_path / "still.npz", frames=np.repeat(finger_frames[:1], 3 * FRAME_COUNT, axis=0))
    monkeypatch.setattr("sys.stdin", io.StringIO("\n" * 3))
    arguments = ["--sensor=capacitive", "--source", tmp_path / "still.npz", "--frames", FRAME_COUNT]
    error = run_failing_command("orient", *arguments, "--out", tmp_path / "mine.vlip")
    assert "move farther" in error
    assert not (tmp_path / "mine.vlip").exists()


@pytest.mark.parametrize(
    ("shape", "is_complex", "expected_count"),
    [((6, 5), False, 8), ((9,), False, 8), ((5,), False, 2), ((3, 2, 4), True, 24), ((), False, 1)],
)
def test_layouts_are_distinct_permutations(shape, is_complex, expected_count):
    layouts = list_layouts(shape, is_complex)
    assert len(layouts) == expected_count
    assert not layouts[0].mistakes
    for layout in layouts:
        np.testing.assert_array_equal(np.sort(layout.value_indices), layouts[0].value_indices)
