"""Writing messages to a ROS 2 bag."""

from collections.abc import Iterable
from pathlib import Path
from typing import Final

from rosbags import interfaces as bag
from rosbags.rosbag2 import StoragePlugin, Writer
from rosbags.typesys import Stores, get_typestore

from vlip.drivers.ros.interfaces import RosMessage, get_type_name

BAG_VERSION: Final = 8  # version 9 stores QoS in a form that older ROS releases do not use
UNSPECIFIED_DURATION = bag.QosTime(0, 0)
LATCHED_QOS = bag.Qos(
    history=bag.QosHistory.KEEP_LAST,
    depth=1,
    reliability=bag.QosReliability.RELIABLE,
    durability=bag.QosDurability.TRANSIENT_LOCAL,
    deadline=UNSPECIFIED_DURATION,
    lifespan=UNSPECIFIED_DURATION,
    liveliness=bag.QosLiveliness.AUTOMATIC,
    liveliness_lease_duration=UNSPECIFIED_DURATION,
    avoid_ros_namespace_conventions=False,
)


def write_bag(directory: Path, messages: Iterable[RosMessage], use_mcap: bool) -> int:
    """Create the bag `directory`, with MCAP or SQLite storage, and return its message count."""
    typestore = get_typestore(Stores.ROS2_JAZZY)
    storage_plugin = StoragePlugin.MCAP if use_mcap else StoragePlugin.SQLITE3
    connections: dict[tuple[str, type], bag.Connection] = {}
    with Writer(directory, version=BAG_VERSION, storage_plugin=storage_plugin) as writer:
        for topic, content, time_ns, is_latched in messages:
            key = (topic, type(content))
            if key not in connections:
                connections[key] = writer.add_connection(
                    topic,
                    get_type_name(type(content)),
                    typestore=typestore,
                    offered_qos_profiles=[LATCHED_QOS] if is_latched else [],
                )
            writer.write(connections[key], time_ns, content.serialize(use_version_2=False))
    return sum(writer.counts.values())
