"""Rigs with mounted and fused streams, from their files to their recordings and replays."""

import numpy as np
import psutil
import pytest
from scipy.spatial.transform import Rotation

from vlip.drivers.messages import unpack_message
from vlip.drivers.sessions.reader import Session
from vlip.pipeline.api import read_recording
from vlip.pipeline.supervisor import Settings, replay, stream

ENDPOINT = "tcp://127.0.0.1:*"
RADAR_RIG = """
[streams.left]
sensor = "soli"
position = [0.9, 2, 0]
orientation = [0, 0.259, 0, 0.966]
[streams.right]
sensor = "soli"
profile = "bgt60tr13c-gesture"
position = [1.1, 2, 0]
orientation = [0, -0.259, 0, 0.966]
[fusion.hand]
streams = ["left", "right"]
"""
TWO_STREAMS = "[streams.a]\nsensor = 'tmf8820'\n[streams.b]\nsensor = 'capacitive'\n"


def read_answer_payloads(path):
    messages = Session.open(path).iter_messages()
    return sorted((topic, payload) for topic, payload, _ in messages if "health" not in topic)


@pytest.fixture(scope="module")
def session_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fusion")
    rig_path = directory / "rig.toml"
    rig_path.write_text(RADAR_RIG + "[fusion.raw]\nstreams = ['right', 'left']\nno_model = true")
    path = directory / "rig.mcap"
    stream(Settings(config=rig_path, record=path, frames=60, speed=0, bind=ENDPOINT))
    return path


@pytest.mark.slow
def test_radars_see_one_hand_in_the_frame_of_the_rig(session_path):
    left, right, hand = (
        read_recording(f"{session_path}:{name}") for name in ("left", "right", "hand")
    )
    np.testing.assert_allclose(left["truth"][0], right["truth"][0], atol=1e-6)
    np.testing.assert_allclose(hand["truth"][:60], right["truth"], atol=1e-6)  # the faster stream
    np.testing.assert_allclose(hand["truth"][0, -3:-1], [1, 2], atol=0.15)
    assert len(hand["status"]) > 60  # it goes on after the faster stream has ended
    assert (hand["status"][30:] == "ok").all()
    np.testing.assert_allclose(hand["mean"][30:, -3:], hand["truth"][30:, -3:], atol=0.06)
    messages = {
        topic: unpack_message(payload)
        for topic, payload, _ in Session.open(session_path).iter_messages()
    }
    assert messages["pose/left"]["frame_id"] == messages["pose/hand"]["frame_id"] == "rig"
    assert messages["health/left"]["sensor_position"] == [0.9, 2, 0]
    assert messages["health/hand"]["streams"] == {"left": "ok", "right": "silent"}
    for name in ("left", "hand"):
        samples = messages[f"samples/{name}"]["data"]
        np.testing.assert_allclose(samples.mean(0), messages[f"pose/{name}"]["value"], atol=0.02)


@pytest.mark.slow
def test_replay_is_exact(session_path, tmp_path):
    replay(session_path, record=tmp_path / "replay.mcap", speed=0, bind=ENDPOINT)
    assert read_answer_payloads(tmp_path / "replay.mcap") == read_answer_payloads(session_path)
    with pytest.raises(ValueError, match="hand is fused from left, right"):
        replay(f"{session_path}:hand")


@pytest.mark.slow
def test_recorded_stream_gives_pairs_in_the_frame_of_its_sensor(session_path):
    targets = Session.open(f"{session_path}:left").read_arrays()["targets"]
    points = Rotation.from_quat([0, 0.259, 0, 0.966]).apply(targets[:, -3:]) + np.array([0.9, 2, 0])
    rig_truth = read_recording(f"{session_path}:left", frames=False)["truth"]
    np.testing.assert_allclose(points, rig_truth[:, -3:], atol=1e-6)


@pytest.mark.slow
def test_live_and_recorded_frames_are_joined_alike(session_path):
    session = Session.open(session_path)
    streams = {name: session.streams[name] for name in ("left", "right")}
    joined = Session(session.path, streams, is_rig=True, is_joined=True).read_arrays()
    live = Session.open(f"{session_path}:raw").read_arrays()
    has_all_streams = np.isfinite(live["frames"]).all(axis=1)
    assert 60 <= has_all_streams.sum() < len(has_all_streams)
    for name in ("frames", "targets", "times"):
        np.testing.assert_allclose(live[name][has_all_streams], joined[name], atol=1e-6)


@pytest.mark.slow
def test_fusion_outlives_a_driver_and_takes_it_back(launch_command, tmp_path):
    (tmp_path / "rig.toml").write_text(RADAR_RIG)
    run = launch_command("stream", "--config", tmp_path / "rig.toml", topic="pose/hand")
    run.wait_for_message("pose/hand", status="ok", streams=["left", "right"])
    psutil.Process(run.process.pid).children()[-1].kill()
    assert any(len(pose["streams"]) == 1 for pose in run.iter_messages("pose/hand"))
    run.wait_for_message("pose/hand", status="ok", streams=["left", "right"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[streams.a]\nsensor = 'soli'\nposition = [1, 2]", "position must be [x, y, z]"),
        ("[streams.a]\nsensor = 'soli'\norientation = [0, 0, 90]", "must be a quaternion"),
        ("[streams.a]\nsensor = 'tof'\nposition = [1, 2, 3]", "images have no position"),
        ("[streams.a]\nsensor = 'tmf8820'\norientation = [0.71, 0, 0, 0.71]", "got 90°"),
        (TWO_STREAMS + "[fusion.c]\nstreams = ['a', 'd']", "there is no stream d"),
        (TWO_STREAMS + "[fusion.c]\nstreams = ['a', 'a']", "two or more different streams"),
        (TWO_STREAMS + "[fusion.a]\nstreams = ['a', 'b']", "another stream has that name"),
        (TWO_STREAMS + "[fusion.c]\nstreams = ['a', 'b']", "cannot fuse the stream b: its targets"),
        (TWO_STREAMS + "[fusion]\nstreams = ['a', 'b']", "such as [fusion.hand]"),
    ],
)
def test_invalid_mount_or_fusion_gives_one_line_error(run_failing_command, tmp_path, text, cause):
    (tmp_path / "rig.toml").write_text(text)
    assert cause in run_failing_command("stream", "--config", tmp_path / "rig.toml")
