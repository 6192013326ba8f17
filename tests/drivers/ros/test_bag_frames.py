"""Topics of bags that `rosbags` wrote, read as frames."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest
from ros_bags import START_NS, build_header, build_message, write_bag
from rosbags import rosbag1
from rosbags.rosbag2 import StoragePlugin
from rosbags.typesys import Stores, get_typestore

from vlip.drivers.formats import open_frames, open_named_arrays

IMAGE = np.array([[1, 2, 300], [4, 5, 60000]], np.uint16)


def build_image(time_s):
    padded_rows = np.pad(IMAGE, [(0, 0), (0, 1)]).astype(">u2")
    fields = {"height": 2, "width": 3, "encoding": "mono16", "is_bigendian": 1, "step": 8}
    data = padded_rows.view(np.uint8).ravel()
    return build_message("sensor_msgs/msg/Image", header=build_header(time_s), data=data, **fields)


def build_cloud(points):
    records = np.zeros(len(points), [("x", "<f4"), ("padding", "u1", 2), ("intensity", "<u2")])
    records["x"] = [x for x, _ in points]
    records["intensity"] = [intensity for _, intensity in points]
    return build_message(
        "sensor_msgs/msg/PointCloud2",
        height=1,
        width=len(points),
        fields=[
            {"name": "x", "offset": 0, "datatype": 7, "count": 1},
            {"name": "intensity", "offset": 6, "datatype": 4, "count": 1},
        ],
        point_step=8,
        row_step=records.nbytes,
        data=records.view(np.uint8),
    )


def build_array(data, sizes=(), strides=()):
    dimensions = [{"size": s, "stride": t} for s, t in zip(sizes, strides, strict=True)]
    return build_message("std_msgs/msg/Int16MultiArray", layout={"dim": dimensions}, data=data)


def read_frames(address):
    return [reading.data.tolist() for reading in open_frames(address).iter_readings()]


@pytest.mark.parametrize("storage", list(StoragePlugin))
def test_bag_is_read_from_its_directory_or_its_file_with_the_headers_times(tmp_path, storage):
    bag = write_bag(tmp_path / "take", {"/pad/image": [build_image(5), build_image(5.5)]}, storage)
    [file_path] = bag.glob("take.*")
    for address in (bag, bag / "metadata.yaml", f"{bag}:/pad/image", f"{file_path}:pad/image"):
        assert read_frames(address) == [IMAGE.tolist()] * 2
    arrays = open_named_arrays(file_path)
    assert arrays["frames"].shape == (2, 2, 3)
    assert (arrays["times"] - START_NS / 1e9).tolist() == [5, 5.5]


def test_sensor_messages_become_arrays(tmp_path):
    limits = {"range_min": 0.5, "range_max": 8}
    imu = {"linear_acceleration": {"z": 9.5}, "angular_velocity": {"x": 2}}
    colour = {"height": 1, "width": 2, "encoding": "rgb8", "step": 6, "data": range(6)}
    cases = [
        (build_array(range(6), (2, 3), (6, 3)), [[0, 1, 2], [3, 4, 5]]),
        (build_array(range(6), (2, 3), (0, 0)), [[0, 1, 2], [3, 4, 5]]),
        (build_array(range(6), (2, 2), (6, 3)), [[0, 1], [3, 4]]),
        (build_array(range(3)), [0, 1, 2]),
        (build_message("sensor_msgs/msg/Image", **colour), [[[0, 1, 2], [3, 4, 5]]]),
        (
            build_message("sensor_msgs/msg/LaserScan", ranges=[1, np.inf, -np.inf], **limits),
            [1, 8, 0.5],
        ),
        (build_message("sensor_msgs/msg/Range", range=np.inf, max_range=4), [4]),
        (build_message("sensor_msgs/msg/Imu", **imu), [0, 0, 9.5, 2, 0, 0]),
        (build_message("std_msgs/msg/Float32", data=1.5), [1.5]),
    ]
    bag = write_bag(tmp_path / "bag", {f"/t{i}": [case[0]] for i, case in enumerate(cases)})
    for index, (_, expected) in enumerate(cases):
        assert read_frames(f"{bag}:/t{index}") == [expected]


def test_clouds_are_padded_to_the_largest_and_use_the_recorded_times(tmp_path):
    clouds = [build_cloud([]), build_cloud([(0.5, 7)]), build_cloud([(1, 8), (2, 9)])]
    arrays = open_named_arrays(write_bag(tmp_path / "bag", {"/radar": clouds}))
    assert arrays["frames"].tolist() == [[[0, 0], [0, 0]], [[0.5, 7], [0, 0]], [[1, 8], [2, 9]]]
    assert np.diff(arrays["times"]) == pytest.approx([0.25, 0.25], abs=1e-6)


def test_humble_bag_without_definitions_uses_the_types_of_humble(tmp_path):
    humble = get_typestore(Stores.ROS2_HUMBLE)  # its `Range` has no `variance`
    message = build_message("sensor_msgs/msg/Range", humble, range=1.25)
    bag = write_bag(tmp_path / "bag", {"/range": [message]}, typestore=humble)
    with closing(sqlite3.connect(bag / "bag.db3", isolation_level=None)) as database:
        database.execute("UPDATE schema SET schema_version = 3")
    assert read_frames(bag / "bag.db3") == [[1.25]]


def test_ros_1_bag_is_read(tmp_path):
    noetic = get_typestore(Stores.ROS1_NOETIC)
    type_name = "std_msgs/msg/Float64"
    with rosbag1.Writer(tmp_path / "old.bag") as writer:
        connection = writer.add_connection("/force", type_name, typestore=noetic)
        data = noetic.serialize_ros1(noetic.types[type_name](2.5), type_name)
        writer.write(connection, START_NS, data)
    assert read_frames(tmp_path / "old.bag") == [[2.5]]


@pytest.mark.parametrize(
    ("topic", "expected_text"),
    [
        ("", r"several topics of frames \(/a, /b, /short\); name one, as in .*bag:/a"),
        (":/c", "no messages on /c; use one of /a, /b"),
        (":/log", "has the type std_msgs/msg/String, which cannot be read"),
        (":/short", "cannot decode message 0 of .*bag:/short"),
    ],
)
def test_wrong_topic_is_named(tmp_path, topic, expected_text):
    messages = {
        "/a": [build_image(0)],
        "/b": [build_array([1])],
        "/log": [build_message("std_msgs/msg/String")],
        "/short": [
            build_message("sensor_msgs/msg/Image", height=9, width=9, encoding="8UC1", data=[1])
        ],
    }
    with pytest.raises(ValueError, match=expected_text):
        read_frames(f"{write_bag(tmp_path / 'bag', messages)}{topic}")


@pytest.mark.parametrize("storage", list(StoragePlugin))
def test_truncated_bag_is_refused(tmp_path, storage):
    [path] = write_bag(tmp_path / "bag", {"/a": [build_image(0)]}, storage).glob("bag.*")
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(ValueError, match=r"as a ROS bag .*; pass a complete, intact bag"):
        read_frames(path.parent)
