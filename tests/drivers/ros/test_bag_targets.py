"""Topics of bags that `rosbags` wrote, read as ground truth."""

import numpy as np
import pytest
from ros_bags import START_NS, build_header, build_message, write_bag
from scipy.spatial.transform import Rotation

from vlip.drivers.formats import open_named_arrays
from vlip.pipeline.workflows.pair import pair

POSITION = {"x": 1, "y": 2, "z": 3}
POSE = {"position": POSITION, "orientation": {"z": 0.6, "w": 0.8}}


def build_transform(time_s, parent, child, position, quaternion=(0, 0, 0, 1)):
    transform = {
        "translation": dict(zip("xyz", position, strict=True)),
        "rotation": dict(zip("xyzw", quaternion, strict=True)),
    }
    header = build_header(time_s, parent)
    fields = {"header": header, "child_frame_id": child, "transform": transform}
    return build_message("tf2_msgs/msg/TFMessage", transforms=[fields])


def read_columns(address):
    arrays = open_named_arrays(address, "targets")
    return dict(zip(arrays["names"].tolist(), arrays["targets"].T, strict=True)), arrays["times"]


@pytest.mark.parametrize(
    ("type_name", "fields", "expected"),
    [
        ("geometry_msgs/msg/PoseStamped", {"pose": POSE}, {"pen.y": 2, "pen.qz": 0.6}),
        ("geometry_msgs/msg/PointStamped", {"point": POSITION}, {"pen.z": 3}),
        (
            "nav_msgs/msg/Odometry",
            {"child_frame_id": "base", "pose": {"pose": POSE}},
            {"base.x": 1, "base.qw": 0.8},
        ),
        ("sensor_msgs/msg/JointState", {"name": ["a", "b"], "position": [4, 5]}, {"b": 5}),
    ],
)
def test_pose_messages_become_named_targets_in_time_order(tmp_path, type_name, fields, expected):
    messages = [build_message(type_name, header=build_header(t), **fields) for t in (2, 1, 2, 3)]
    columns, times = read_columns(write_bag(tmp_path / "bag", {"/mocap/pen/pose": messages}))
    assert (times - START_NS / 1e9).tolist() == [1, 2, 3]
    assert {name: columns[name][0] for name in expected} == expected


def test_tf_is_chained_to_its_root_with_gaps_where_a_frame_is_missing(tmp_path):
    base_rotation = Rotation.from_rotvec([0.3, -0.5, 0.9])
    tip_rotation = Rotation.from_rotvec([1.0, 0.2, 0])
    transforms = []
    for time_s in np.arange(40) / 10:
        position = (time_s, 0, 1)
        transforms.append(build_transform(time_s, "map", "base", position, base_rotation.as_quat()))
        if not 1.5 < time_s < 2.5:
            transforms.append(build_transform(time_s + 0.03, "base", "arm", (0, time_s + 0.03, 0)))
    static = build_transform(0, "arm", "tip", (0.1, 0, 0), tip_rotation.as_quat())
    bag = write_bag(tmp_path / "bag", {"/tf": transforms, "/tf_static": [static]})
    columns, times = read_columns(bag)
    times = times - times[0]
    tip = np.column_stack([columns[f"tip.{axis}"] for axis in ("x", "y", "z")])
    is_tracked = np.isfinite(tip).all(axis=1)
    assert not is_tracked[17:24].any() and is_tracked[1:15].all() and is_tracked[27:].all()
    expected = [np.add(base_rotation.apply([0.1, t, 0]), (t, 0, 1)) for t in times[is_tracked]]
    np.testing.assert_allclose(tip[is_tracked], expected, atol=1e-5)
    quaternion = [columns[f"tip.q{axis}"][5] for axis in "xyzw"]
    assert Rotation.from_quat(quaternion).approx_equal(base_rotation * tip_rotation, atol=1e-6)


@pytest.mark.parametrize(
    ("edges", "expected_text"),
    [(["ab", "ba"], "form a loop"), (["ab", "cb"], "both the frames 'a' and 'c'")],
)
def test_invalid_tf_tree_is_refused(tmp_path, edges, expected_text):
    transforms = [build_transform(0, parent, child, (1, 0, 0)) for parent, child in edges]
    with pytest.raises(ValueError, match=expected_text):
        read_columns(write_bag(tmp_path / "bag", {"/tf": transforms}))


def test_pair_takes_the_frames_and_the_truth_from_one_bag(tmp_path):
    frames = [build_message("std_msgs/msg/Float32MultiArray", data=[i, 1]) for i in range(9)]
    points = [
        build_message("geometry_msgs/msg/PointStamped", header=build_header(t), point={"x": t})
        for t in np.arange(21) / 10
    ]
    bag = write_bag(tmp_path / "bag", {"/skin": frames, "/tip": points})
    pairs = pair(bag, bag, offset=0)
    assert pairs["names"].tolist() == ["tip.x", "tip.y", "tip.z"]
    np.testing.assert_allclose(pairs["targets"][:, 0], pairs["frames"][:, 0] / 4, atol=1e-5)
