"""A session as a ROS 2 bag, read by `rosbags` and by vlip."""

import numpy as np
import pytest
from ros_bags import list_components, read_bag

from vlip.drivers.formats import open_frames
from vlip.pipeline.supervisor import Settings, stream
from vlip.pipeline.workflows.exports.recordings import read_recording
from vlip.pipeline.workflows.exports.ros_bag import save_ros_bag
from vlip.tools.describe import describe_file


@pytest.fixture(scope="module")
def session_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("session") / "take.mcap"
    stream(Settings("soli", record=path, frames=12, speed=0, seed=1, bind="tcp://127.0.0.1:*"))
    return path


@pytest.mark.parametrize("name", ["bag", "bag.db3", "bag.mcap"])
def test_bag_has_the_ok_poses_and_every_frame(session_path, tmp_path, name):
    save_ros_bag(session_path, tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == [name]
    recording = read_recording(session_path)
    messages = read_bag(tmp_path / name)
    assert [item.data for item in messages["/vlip/soli/status"]] == recording["status"].tolist()
    is_ok = recording["status"] == "ok"
    assert is_ok.any() and not is_ok.all()
    positions = [list_components(item.pose.pose.position) for item in messages["/vlip/soli/pose"]]
    np.testing.assert_array_equal(positions, recording["mean"][is_ok, -3:])
    assert describe_file(tmp_path / name)["topics"]["/vlip/soli/status"] == "std_msgs/msg/String"
    source = open_frames(tmp_path / name)
    frames = [reading.data for reading in source.iter_readings()]
    np.testing.assert_array_equal(frames, recording["frames"])
    assert source.get_metadata() == open_frames(session_path).get_metadata()


def test_only_a_bag_is_replaced_and_only_with_overwrite(session_path, tmp_path):
    bag = tmp_path / "bag"
    save_ros_bag(session_path, bag)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        save_ros_bag(session_path, bag)
    save_ros_bag(session_path, bag, overwrite=True)
    (bag / "notes.txt").write_text("keep")
    with pytest.raises(FileExistsError, match="files other than a bag's"):
        save_ros_bag(session_path, bag, overwrite=True)
    with pytest.raises(ValueError, match="is an input too"):
        save_ros_bag(session_path, session_path, overwrite=True)
    with pytest.raises(ValueError, match="has no stream left; use soli"):
        save_ros_bag(session_path, tmp_path / "other", ["left"])
