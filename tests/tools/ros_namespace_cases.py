"""The ROS bridge with a DDS subscriber whose types and codec come from `rosbags`.

The subscriber binds every interface, so `test_ros_bridge.py` runs this file in a network namespace.
"""

# ruff: noqa: D103

import os
import shutil
import subprocess
import sys
from functools import cache

import psutil
import pytest
from cyclonedds.domain import DomainParticipant
from cyclonedds.idl import make_idl_struct, types
from cyclonedds.qos import Policy, Qos
from cyclonedds.sub import DataReader
from cyclonedds.topic import Topic
from ros_bags import TYPESTORE, list_components
from rosbags.interfaces import Nodetype
from synchronisation import wait_until

BRIDGE_COMMAND = (sys.executable, "-m", "vlip.tools", "bridge", "--ros")
DOMAIN_ID = 87
RIG = """
[streams.wall]
sensor = "tmf8820"
position = [0.0, 0.0, 2.0]
"""
NETWORK_COMMANDS = (
    "ip link add lan type veth peer name lan-peer",
    "ip address add 192.0.2.1/24 dev lan",
    "ip link set lan up",
    "ip link set lan-peer up",
)
# The QoS of `ros2 topic echo`, of RViz's displays, and of tf2's listener for `/tf_static`.
BEST_EFFORT = Qos(Policy.Reliability.BestEffort)
RELIABLE = Qos(Policy.Reliability.Reliable(0))
LATCHED = Qos(Policy.Reliability.Reliable(0), Policy.Durability.TransientLocal)


@cache
def build_dds_type(type_name):
    """Return a DDS type from the definition in `rosbags`, which also decodes its samples."""
    package, _, name = type_name.split("/")
    _, field_types = TYPESTORE.fielddefs[type_name]
    fields = {field: build_field_type(*field_type) for field, field_type in field_types}
    dds_type = make_idl_struct(name, f"{package}::msg::dds_::{name}_", fields)

    class Decoded:
        def __init__(self, data, **_):
            self.message = TYPESTORE.deserialize_cdr(data, type_name)

    dds_type.deserialize = Decoded
    return dds_type


def build_field_type(kind, detail):
    if kind is Nodetype.NAME:
        return build_dds_type(detail)
    if kind is Nodetype.BASE:
        return {"string": str, "bool": bool}.get(detail[0]) or getattr(types, detail[0])
    item_type = build_field_type(*detail[0])
    return (
        types.array[item_type, detail[1]] if kind is Nodetype.ARRAY else types.sequence[item_type]
    )


def receive_message(participant, topic, type_name, qos):
    reader = DataReader(participant, Topic(participant, topic, build_dds_type(type_name)), qos)
    wait_until(reader.read)
    return reader.take()[0].message


@pytest.fixture
def participant():
    """Return a participant with the default settings, which announces the network's address."""
    assert [name for name, status in psutil.net_if_stats().items() if status.isup] == ["lo"]
    if shutil.which("ip"):  # both ends of the link are in the namespace
        subprocess.run(" && ".join(NETWORK_COMMANDS), shell=True)
    return DomainParticipant(DOMAIN_ID)


def test_rig_reaches_a_subscriber_through_loopback_sockets(
    participant, launch_command, tmp_path, request
):
    (tmp_path / "rig.toml").write_text(RIG)
    rig = launch_command("stream", "--config", tmp_path / "rig.toml", topic="")
    environment = os.environ | {
        "ROS_DOMAIN_ID": str(DOMAIN_ID),
        "CYCLONEDDS_URI": "<General><AllowMulticast>true</AllowMulticast></General>",
    }
    bridge = psutil.Popen([*BRIDGE_COMMAND, "--connect", rig.endpoint], env=environment)
    request.addfinalizer(bridge.kill)

    pose_type = "geometry_msgs/msg/PoseWithCovarianceStamped"
    pose = receive_message(participant, "rt/vlip/wall/pose", pose_type, RELIABLE)
    time_ns = pose.header.stamp.sec * 10**9 + pose.header.stamp.nanosec
    expected_pose = rig.wait_for_message("pose", t=time_ns)
    expected_std = rig.wait_for_message("uncertainty", t=time_ns)["std"]
    assert (pose.header.frame_id, expected_pose["status"]) == ("rig", "ok")
    assert pose.pose.pose.position.z == pytest.approx(expected_pose["value"][0])
    quaternion = list_components(pose.pose.pose.orientation, "xyzw")
    assert quaternion == pytest.approx(expected_pose["orientation"], abs=1e-6)
    assert pose.pose.covariance[14] == pytest.approx(expected_std[0] ** 2, rel=1e-4)

    cloud_type = "sensor_msgs/msg/PointCloud2"
    cloud = receive_message(participant, "rt/vlip/wall/samples", cloud_type, BEST_EFFORT)
    assert [field.name for field in cloud.fields] == ["x", "y", "z", "point"]
    diagnostics_type = "diagnostic_msgs/msg/DiagnosticArray"
    diagnostics = receive_message(participant, "rt/diagnostics", diagnostics_type, RELIABLE)
    assert diagnostics.status[0].name == "vlip: wall"
    static = receive_message(participant, "rt/tf_static", "tf2_msgs/msg/TFMessage", LATCHED)
    assert static.transforms[0].child_frame_id == "wall_link"
    assert list_components(static.transforms[0].transform.translation) == [0, 0, 2]

    assert bridge.net_connections("udp")
    assert {connection.laddr.ip for connection in bridge.net_connections()} == {"127.0.0.1"}
