"""The tutorial's commands, its motion-capture script, and the example driver."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from fake_boards import FakeStreamingBoard, VirtualSerialPort, encode_lines_frame

from vlip.pipeline.api import evaluate, read_recording

ROOT = Path(__file__).parents[2]
SCRIPT_PATH = ROOT / "examples" / "tutorial.py"
DRIVER_PATH = ROOT / "examples" / "driver.py"
BOARD_RATE_HZ = 500
TRUE_CLOCK_OFFSET_S = 3.2
FRAME_PERIOD_S = 1 / 30


@pytest.mark.slow
def test_tutorial_commands_collect_pairs_from_a_serial_board(tmp_path, monkeypatch, run_command):
    page = (ROOT / "docs" / "tutorial.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("builtins.input", lambda: "")
    board_frames = np.arange(100)[:, None] + np.arange(16)
    board = FakeStreamingBoard(encode_lines_frame, board_frames)
    port = VirtualSerialPort(board, tmp_path / "board", BOARD_RATE_HZ)
    try:
        for arguments in re.findall(r"^vlip ((?:info|collect) .*)", page, re.MULTILINE):
            run_command(*shlex.split(arguments.replace("/dev/ttyACM0", str(port.symlink_path))))
    finally:
        port.unplug()

    for file_name, pose_count in (("train.npz", 70), ("test.npz", 20)):
        with np.load(file_name) as pairs:
            frames = pairs["frames"]
            assert len(np.unique(pairs["targets"], axis=0)) == pose_count
            assert (abs(pairs["targets"] - [0, 0, 0.025]) <= [0.0301, 0.0301, 0.0151]).all()
        assert (frames - frames[:, :1, :1] == np.arange(16).reshape(4, 4)).all()


def test_driver_page_shows_the_example_driver():
    page = (ROOT / "docs" / "driver.md").read_text("utf-8")
    assert f"```python\n{DRIVER_PATH.read_text('utf-8')}```" in page


@pytest.mark.slow
def test_example_driver_feeds_a_stream(tmp_path, run_command, find_free_endpoint):
    driver_endpoint = find_free_endpoint()
    session_path = tmp_path / "session.mcap"
    source_options = ["--no-model", "--source", f"zmq:{driver_endpoint}", "--frames", 10]
    with subprocess.Popen([sys.executable, DRIVER_PATH, driver_endpoint]) as driver:
        try:
            run_command(
                "stream", *source_options, "--record", session_path, "--bind", find_free_endpoint()
            )
        finally:
            driver.terminate()

    frames = read_recording(session_path)["frames"]
    assert frames.shape == (10, 4, 4)
    assert frames.mean() == pytest.approx(100, abs=1)


@pytest.mark.slow
def test_tutorial_produces_an_accurate_and_calibrated_model(tmp_path):
    subprocess.run([sys.executable, SCRIPT_PATH, tmp_path, "--quick"], check=True, timeout=600)
    pairs_path = tmp_path / "pairs2.npz"
    pairs = np.load(pairs_path)
    summary = evaluate(tmp_path / "grid.vlip", pairs_path).summary()
    assert abs(pairs["offset"] - TRUE_CLOCK_OFFSET_S) < FRAME_PERIOD_S / 2
    assert summary["rmse"] < pairs["targets"].std(0).mean() / 10
    assert 0.8 < summary["coverage"] < 0.97
