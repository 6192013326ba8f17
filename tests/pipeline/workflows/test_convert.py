"""Converting between arrays, tables and sessions."""

import csv

import numpy as np
import pytest

from vlip.drivers.tables import csv_writer
from vlip.pipeline.api import convert, infer
from vlip.pipeline.supervisor import Settings, stream


@pytest.mark.parametrize("suffix", [".npz", ".csv", ".mcap"])
def test_pairs_survive_a_round_trip(soli_recording, tmp_path, suffix):
    row_count = len(soli_recording["frames"])
    pairs = {
        name: array[:5] if array.shape[:1] == (row_count,) else array
        for name, array in soli_recording.items()
    }
    convert(pairs | {"group": ["=p1"] * 5}, tmp_path / f"converted{suffix}")
    convert(tmp_path / f"converted{suffix}", tmp_path / "restored.npz")
    restored = np.load(tmp_path / "restored.npz")
    for name in ("frames", "targets", "times"):
        np.testing.assert_allclose(restored[name], pairs[name], rtol=1e-7)
    assert restored["names"].tolist() == pairs["names"].tolist()
    assert set(restored["group"]) == {"=p1"}


def test_csv_escapes_text_that_a_spreadsheet_would_evaluate(tmp_path):
    convert({"targets": [[-1, 2]], "names": ["=1+1", "@a"], "group": ["+x"]}, tmp_path / "a.csv")
    with (tmp_path / "a.csv").open() as file:
        assert list(csv.reader(file)) == [["group", "'=1+1", "'@a"], ["'+x", "-1", "2"]]


@pytest.mark.parametrize("speed", [0, 4])
def test_times_follow_the_sensor_rate_at_any_playback_speed(
    soli_recording, soli_recording_path, tmp_path, find_free_endpoint, speed
):
    session_path = tmp_path / "a.mcap"
    settings = Settings(
        source=soli_recording_path, record=session_path, speed=speed, bind=find_free_endpoint()
    )
    stream(settings)
    convert(session_path, tmp_path / "a.npz")
    arrays = np.load(tmp_path / "a.npz")
    np.testing.assert_array_equal(arrays["frames"], soli_recording["frames"])
    assert np.median(np.diff(arrays["times"])) == pytest.approx(0.04, rel=0.2)


def test_replay_of_a_converted_session_matches_infer(soli_recording_path, tmp_path, launch_command):
    convert(soli_recording_path, tmp_path / "a.mcap")
    replay = launch_command("replay", tmp_path / "a.mcap", "--speed", 0, topic="pose")
    poses = [message["value"] for message in replay.read_until_exit()["pose"]]
    np.testing.assert_allclose(poses, infer(soli_recording_path)["mean"], atol=1e-6)


def test_inputs_and_sessions_are_not_overwritten(
    soli_recording_path, tmp_path, run_failing_command
):
    error = run_failing_command("convert", soli_recording_path, soli_recording_path)
    assert "is an input too" in error
    session_path = tmp_path / "a.mcap"
    session_path.write_text("existing content")
    error = run_failing_command("convert", soli_recording_path, session_path)
    assert "--overwrite" in error


def test_csv_batches_keep_row_order_and_special_values(tmp_path, monkeypatch):
    monkeypatch.setattr(csv_writer, "MAX_BATCH_CELLS", 3)
    frames = np.array([[0.1, -0.0], [0.0, 0.1], [np.nan, -np.inf]], np.float32)
    convert({"frames": frames}, tmp_path / "a.csv")
    assert (tmp_path / "a.csv").read_text().split()[1:] == ["0.1,-0.0", "0.0,0.1", "nan,-inf"]


def test_empty_scene_stays_apart_from_the_rows(tmp_path, caplog):
    frames = np.arange(8, dtype=np.complex64).reshape(4, 2)
    np.savez(tmp_path / "pairs.npz", frames=frames, empty=-frames)
    convert(tmp_path / "pairs.npz", tmp_path / "copy.npz")
    np.testing.assert_array_equal(np.load(tmp_path / "copy.npz")["empty"], -frames)
    convert(tmp_path / "pairs.npz", tmp_path / "copy.mcap")
    assert "Left out the `empty` frames" in caplog.text
