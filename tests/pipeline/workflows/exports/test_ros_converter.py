"""vlip's messages as ROS messages, decoded with the types and the codec of `rosbags`."""

import math

import numpy as np
import pytest
from ros_bags import TYPESTORE, list_components
from scipy.spatial.transform import Rotation
from scipy.stats import norm

from vlip.drivers.messages import pack_message
from vlip.drivers.ros.interfaces import build_name_token, get_type_name
from vlip.models.radar.hand import MARKERS
from vlip.pipeline.workflows.exports.ros_converter import RosConverter

TIME_NS = 1_700_000_000_123_456_789
LEVEL = 0.9


def decode_messages(messages):
    return {
        topic: TYPESTORE.deserialize_cdr(content.serialize(), get_type_name(type(content)))
        for topic, content, _, _ in messages
    }


def convert_answer(names, units, value, covariance=None, converter=None, **fields):
    """Return the last message on each topic. `fields` go in both `pose` and `uncertainty`."""
    covariance = np.eye(len(names)) if covariance is None else covariance
    samples = np.array([value, np.add(value, 1)], np.float32)
    fields = {
        "status": "ok",
        "names": names,
        "units": units,
        "value": value,
        "level": LEVEL,
        "lower": [number - 2 for number in value],
        "upper": [number + 2 for number in value],
        "covariance": covariance.astype(np.float32),
        "novelty": 0.5,
        "data": samples,
    } | fields
    converter = converter or RosConverter()
    return decode_messages(
        message
        for kind in ("pose", "uncertainty", "samples")
        for message in converter.convert_message(f"{kind}/s", pack_message(7, TIME_NS, **fields))
    )


def read_cloud(cloud):
    return cloud.data.view("<f4").reshape(cloud.width, len(cloud.fields))


def test_point_in_millimetres_is_published_in_metres():
    covariance = np.array([[9.0, 1, 0, 2], [1, 4, 0, 0], [0, 0, 5, 0], [2, 0, 0, 1]])
    messages = convert_answer(
        ["tip.z", "tip.x", "force", "tip.y"],
        ["mm", "mm", "N", "mm"],
        [30, 10, 5, 20],
        covariance,
        velocity=[3, 1, 0, 2],
        velocity_lower=[-7, -9, -10, -8],
        velocity_upper=[13, 11, 10, 12],
        frame_id="rig",
    )
    pose = messages["/vlip/s/pose"]
    assert (pose.header.stamp.sec, pose.header.stamp.nanosec) == divmod(TIME_NS, 10**9)
    assert pose.header.frame_id == "rig"
    assert list_components(pose.pose.pose.position) == pytest.approx([0.01, 0.02, 0.03])
    matrix = pose.pose.covariance.reshape(6, 6)
    np.testing.assert_allclose(matrix[:3, :3], 1e-6 * np.array([[4, 0, 1], [0, 1, 2], [1, 2, 9]]))
    np.testing.assert_allclose(matrix[3:, 3:], np.eye(3) * math.pi**2 / 3)
    twist = messages["/vlip/s/tip/twist"].twist
    assert list_components(twist.twist.linear) == pytest.approx([0.001, 0.002, 0.003])
    assert twist.covariance[0] == pytest.approx((0.01 / norm.ppf(0.95)) ** 2)
    assert twist.covariance[35] == 1e6
    [transform] = messages["/tf"].transforms
    assert transform.child_frame_id == "s_tip"
    assert transform.transform.translation.z == pytest.approx(0.03)
    assert messages["/vlip/s/upper"].position == pytest.approx([0.032, 0.012, 7, 0.022])
    expected_cloud = [[0.01, 0.02, 0.03, 0], [0.011, 0.021, 0.031, 0]]
    np.testing.assert_allclose(read_cloud(messages["/vlip/s/samples"]), expected_cloud, rtol=1e-6)


@pytest.mark.parametrize(("status", "level"), [("warming", 1), ("unfamiliar", 1), ("invalid", 2)])
def test_answer_that_is_not_ok_publishes_no_values(status, level):
    messages = convert_answer(list("xyz"), ["m"] * 3, [1, 2, 3], status=status, reason="novel")
    assert messages.keys() == {"/vlip/s/status", "/vlip/s/samples", "/diagnostics"}
    assert messages["/vlip/s/status"].data == status
    assert messages["/vlip/s/samples"].width == 0
    [diagnostic] = messages["/diagnostics"].status
    assert (diagnostic.level, diagnostic.message) == (level, f"{status}: novel")


def test_finger_covariance_has_its_pitch_and_yaw_and_an_unknown_roll():
    pitch = 1.0
    yaw = 0.7
    rotation = Rotation.from_euler("xz", [-pitch, yaw])
    messages = convert_answer(
        ["x", "y", "z", "pitch", "yaw"],
        ["m", "m", "m", "rad", "rad"],
        [0, 0, 0, pitch, yaw],
        np.diag([1, 1, 1, 0.01, 0.04]),
        orientation=rotation.as_quat().tolist(),
    )
    pitch_axis = [math.cos(yaw), math.sin(yaw), 0]
    finger_axis = rotation.apply([0, 1, 0])
    expected = 0.01 * np.outer(pitch_axis, pitch_axis) + np.diag([0, 0, 0.04])
    expected += math.pi**2 / 3 * np.outer(finger_axis, finger_axis)
    pose = messages["/vlip/s/pose"]
    np.testing.assert_allclose(pose.pose.covariance.reshape(6, 6)[3:, 3:], expected, atol=1e-5)
    assert pose.header.frame_id == "s_link"


@pytest.mark.parametrize("mounting_rotation", [(0, 0, 0), (1.5, 0, 0), (0.3, 3, 0.4)])
def test_rotating_hand_has_that_angular_velocity(soli_recording, mounting_rotation):
    markers = Rotation.from_rotvec(mounting_rotation).apply(
        soli_recording["targets"][0].reshape(-1, 3)
    )
    angular_velocity = [0.5, -1, 2]
    velocity = np.cross(angular_velocity, markers).ravel()
    messages = convert_answer(
        [f"{marker}.{axis}" for marker in MARKERS for axis in "xyz"],
        ["m"] * markers.size,
        markers.ravel().tolist(),
        orientation=[0, 0, 0, 1],
        velocity=velocity.tolist(),
        velocity_lower=(velocity - 1).tolist(),
        velocity_upper=(velocity + 1).tolist(),
    )
    twist = messages["/vlip/s/twist"].twist.twist
    assert list_components(twist.angular) == pytest.approx(angular_velocity, abs=1e-3)
    palm = markers[MARKERS.index("palm")]
    assert list_components(messages["/vlip/s/pose"].pose.pose.position) == pytest.approx(palm)
    assert len(messages["/tf"].transforms) == len(MARKERS)


def test_plane_is_at_its_distance_with_unknown_x_and_y():
    messages = convert_answer(
        ["distance", "tilt_x", "tilt_y"],
        ["m", "rad", "rad"],
        [0.5, 0, 0],
        np.diag([1e-4, 0.01, 0.04]),
        orientation=[0, 0, 0, 1],
    )
    pose = messages["/vlip/s/pose"].pose
    assert list_components(pose.pose.position) == [0, 0, 0.5]
    expected = [1e6, 1e6, 1e-4, 0.04, 0.01, math.pi**2 / 3]
    assert pose.covariance[::7] == pytest.approx(expected, rel=1e-4)


def test_targets_that_are_not_lengths_have_named_values_but_no_pose():
    messages = convert_answer(["x", "y", "bend"], ["px", "px", "deg"], [5, 6, 180])
    assert "/vlip/s/pose" not in messages and "/tf" not in messages
    assert messages["/vlip/s/value"].name == ["x", "y", "bend"]
    assert messages["/vlip/s/value"].position == pytest.approx([5, 6, math.pi])
    assert [field.name for field in messages["/vlip/s/samples"].fields] == ["x", "y", "bend"]


def test_classes_publish_the_most_probable_and_the_prediction_set():
    messages = convert_answer(["x", "y"], ["", ""], [0.2, 0.8], prediction_set=[False, True])
    assert messages["/vlip/s/class"].data == "y"
    assert "/vlip/s/pose" not in messages
    assert messages["/vlip/s/prediction_set"].position.tolist() == [0, 1]


def test_static_transforms_hold_every_sensor_and_are_sent_once():
    converter = RosConverter()
    pose = {"sensor_position": [1.0, 2.0, 3.0], "sensor_orientation": [0.0, 1.0, 0.0, 0.0]}
    report = pack_message(0, TIME_NS, driver="unplugged", **pose)
    first, second, repeated = (
        decode_messages(converter.convert_message(f"health/{name}", report))
        for name in ("left-1", "left.1", "left-1")
    )
    transforms = second["/tf_static"].transforms
    assert [item.child_frame_id for item in transforms] == ["left_1_link", "left_1_2_link"]
    assert list_components(transforms[0].transform.rotation, "xyzw") == [0, 1, 0, 0]
    assert "/tf_static" not in repeated
    assert first["/diagnostics"].status[0].level == 2


def test_stopped_stream_is_stale_and_its_cloud_is_cleared():
    converter = RosConverter()
    convert_answer(list("xyz"), ["m"] * 3, [1, 2, 3], converter=converter)
    messages = decode_messages(converter.mark_stale("s", TIME_NS))
    assert messages["/diagnostics"].status[0].level == 3
    assert messages["/vlip/s/samples"].width == 0


@pytest.mark.parametrize(
    ("name", "expected"), [("Hand:Tip #2", "Hand_Tip_2"), ("3d", "n3d"), ("a__b_", "a_b")]
)
def test_names_follow_the_rules_of_ros(name, expected):
    assert build_name_token(name) == expected
