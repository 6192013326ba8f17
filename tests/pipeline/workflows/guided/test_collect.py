"""Recording pairs from a list of poses."""

import io
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import zmq

from vlip.drivers.messages import Frame, pack_frame
from vlip.pipeline.api import collect
from vlip.tools.cli import run_command_line

FRAME_INTERVAL_S = 0.002


@pytest.fixture
def fake_driver(find_free_endpoint):
    """A driver that publishes, at its `endpoint`, frames filled with its current `frame_value`."""
    driver = SimpleNamespace(endpoint=find_free_endpoint(), frame_value=0.0)
    driver.lock = threading.Lock()  # so that no frame of an old value is sent after a change
    stop = threading.Event()

    def publish_frames():
        with zmq.Context() as context, context.socket(zmq.PUB) as socket:
            socket.bind(driver.endpoint)
            while not stop.wait(FRAME_INTERVAL_S):
                with driver.lock:
                    frame = Frame(0, 0, np.full(3, driver.frame_value))
                    socket.send_multipart([b"frame/a", pack_frame(frame)])

    thread = threading.Thread(target=publish_frames)
    thread.start()
    yield driver
    stop.set()
    thread.join()


@pytest.mark.parametrize("address_template", ["zmq:{}", "ZMQ:{}", "Zmq:{}?stream=a"])
def test_each_pose_gets_only_frames_from_after_its_prompt(fake_driver, tmp_path, address_template):
    poses_path = tmp_path / "poses.csv"
    poses_path.write_text("height (cm)\n10\n20\n30\n")
    pairs_path = tmp_path / "pairs.npz"

    def move_to_pose(prompt):
        with fake_driver.lock:
            fake_driver.frame_value = float(prompt.split()[5]) / 100  # "Pose 1 of 3: height 10 cm"

    start_s = time.time()
    source = address_template.format(fake_driver.endpoint)
    assert collect(poses_path, source, pairs_path, move_to_pose, frames=4, group="p1") == 3
    pairs = np.load(pairs_path)
    np.testing.assert_allclose(pairs["targets"][:, 0], np.repeat([0.1, 0.2, 0.3], 4))
    np.testing.assert_allclose(pairs["frames"][:, :1], pairs["targets"])
    assert (np.diff([start_s, *pairs["times"], time.time()]) > 0).all()  # the driver's `t` is 0


@pytest.mark.parametrize("source", ["sim", "SIM"])
def test_simulator_is_rejected_in_any_letter_case(tmp_path, source):
    with pytest.raises(ValueError, match="use vlip simulate"):
        collect({"targets": [[1.0]]}, source, tmp_path / "pairs.npz")


def test_end_of_input_keeps_the_recorded_poses(
    soli_recording_path, tmp_path, capsys, run_failing_command, monkeypatch
):
    poses_path = tmp_path / "poses.csv"
    poses_path.write_text("x,y\n1,2\n3,4\n5,6\n")
    pairs_path = tmp_path / "a.npz"
    monkeypatch.setattr("sys.stdin", io.StringIO("\n\n"))
    command = ["collect", poses_path, "--source", soli_recording_path]
    command += ["--frames", 2, "--out", pairs_path]
    assert run_command_line(list(map(str, command))) == 130
    assert "Pose 2 of 3: x 3, y 4" in capsys.readouterr().out
    assert np.load(pairs_path)["targets"].tolist() == [[1, 2], [1, 2], [3, 4], [3, 4]]
    assert "--overwrite" in run_failing_command(*command)


@pytest.mark.parametrize(("empty_value", "is_kept"), [(-1.0, True), (2.0, False)])
def test_empty_scene_is_recorded_unless_the_target_stays(
    fake_driver, tmp_path, empty_value, is_kept
):
    values = iter([1.0, 2.0, empty_value])

    def change_scene(prompt):
        with fake_driver.lock:
            fake_driver.frame_value = next(values)

    path = tmp_path / "pairs.npz"
    collect({"targets": [[1.0], [2.0]]}, fake_driver.endpoint, path, change_scene, frames=4)
    pairs = np.load(path)
    assert len(pairs["frames"]) == 8
    assert ("empty" in pairs) == is_kept
    if is_kept:
        np.testing.assert_array_equal(pairs["empty"], np.full((100, 3), empty_value))
