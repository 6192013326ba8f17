"""Publishing on ROS 2 topics through Cyclone DDS."""

import os
import socket

import psutil
from cyclonedds.core import DDSException
from cyclonedds.domain import Domain, DomainParticipant
from cyclonedds.idl import IdlStruct
from cyclonedds.pub import DataWriter
from cyclonedds.qos import Policy, Qos
from cyclonedds.topic import Topic
from rosbags.typesys import Stores, get_typestore

from vlip.drivers.ros.interfaces import RosMessage, get_type_name
from vlip.drivers.ros.loopback import (
    LOOPBACK_ADDRESS,
    can_rebind_sockets,
    join_loopback_group,
    rebind_new_sockets,
)

MAX_DOMAIN_ID = 232
RTPS_PORT_BASE = 7400
RTPS_PORTS_PER_DOMAIN = 250
DISCOVERY_GROUP = "239.255.0.1"
TYPESTORE = get_typestore(Stores.ROS2_JAZZY)
DDS_TOPIC_PREFIX = "rt"
HISTORY_DEPTH = 10
MAX_BLOCKING_TIME_NS = 10_000_000
# Cyclone DDS rejects the XTypes descriptions that Fast DDS (vendor 1.15) sends. Without them, types
# are matched by name.
COMMON_CONFIG = "<Compatibility><IgnoreTypeInformation>1.15</IgnoreTypeInformation></Compatibility>"
# Receiving multicast would need a socket on every interface, so the participant announces itself to
# its peers, which answer by unicast. One thread waits in epoll, as `rebind_new_sockets` requires.
LOOPBACK_CONFIG = """<General>
  <Interfaces><NetworkInterface address="{interface_address}"/></Interfaces>
  <ExternalNetworkAddress>{external_address}</ExternalNetworkAddress>
  <AllowMulticast>false</AllowMulticast>
</General>
<Discovery>
  <ParticipantIndex>auto</ParticipantIndex>
  <MaxAutoParticipantIndex>{max_participant_index}</MaxAutoParticipantIndex>
  <Peers AddLocalhost="false">
    <Peer Address="127.0.0.1" PruneDelay="inf"/>
    <Peer Address="{discovery_group}:{first_port}" PruneDelay="inf"/>
  </Peers>
  <SPDPInterval>2 s</SPDPInterval>
</Discovery>
<Internal><MultipleReceiveThreads>false</MultipleReceiveThreads></Internal>"""
MAX_PARTICIPANT_INDEX = 99
MAX_PORT = 65535
FIRST_UNICAST_DATA_OFFSET = 11  # from the domain's first port; each participant takes two more


def read_domain_id() -> int:
    """Return the value of `ROS_DOMAIN_ID`, or 0 if it is not set."""
    text = os.environ.get("ROS_DOMAIN_ID", "").strip() or "0"
    if not text.isdecimal() or int(text) > MAX_DOMAIN_ID:
        raise ValueError(
            f"ROS_DOMAIN_ID must be an integer from 0 to {MAX_DOMAIN_ID}; got {text!r}"
        )
    return int(text)


class RosPublisher:
    """A DDS participant in the domain `ROS_DOMAIN_ID`, with a writer for each topic.

    Writers are reliable, since that satisfies both reliable and best-effort subscribers.

    Args:
        is_open: Whether to use the network, as `CYCLONEDDS_URI` configures it. Otherwise every
            socket is bound to loopback.
    """

    def __init__(self, is_open: bool) -> None:
        self.domain_id = read_domain_id()
        self._writers: dict[tuple[str, type], DataWriter] = {}
        create_domain = _create_open_domain if is_open else _create_loopback_domain
        try:
            self._domain = create_domain(self.domain_id)
            self._participant = DomainParticipant(self.domain_id)
        except DDSException as error:
            advice = "check CYCLONEDDS_URI" if is_open else "check that its UDP ports are free"
            if error.code == DDSException.DDS_RETCODE_PRECONDITION_NOT_MET:
                advice = "this process is already in it, so run the bridge in another process"
            raise OSError(f"cannot join ROS domain {self.domain_id}; {advice}") from error
        self._group_member = None if is_open else join_loopback_group(DISCOVERY_GROUP)

    def advertise(
        self, topic: str, message_type: type[IdlStruct], is_latched: bool = False
    ) -> DataWriter:
        """Return the writer of `topic`. The first call makes the topic visible to ROS."""
        key = (topic, message_type)
        if key not in self._writers:
            dds_topic = Topic(self._participant, DDS_TOPIC_PREFIX + topic, message_type)
            qos = _build_qos(message_type, is_latched)
            self._writers[key] = DataWriter(self._participant, dds_topic, qos)
        return self._writers[key]

    def publish(self, message: RosMessage) -> None:
        """Send `message`, or drop it if a stalled subscriber has filled the writer's queue."""
        writer = self.advertise(message.topic, type(message.content), message.is_latched)
        try:
            writer.write(message.content)
        except DDSException as error:
            if error.code != DDSException.DDS_RETCODE_TIMEOUT:
                raise

    def close(self) -> None:
        """Leave the domain. The binding has no other way to delete an entity at a known time."""
        self._participant.__del__()
        self._domain.__del__()
        if self._group_member:
            self._group_member.close()


def _create_open_domain(domain_id: int) -> Domain:
    configs = (COMMON_CONFIG, os.environ.get("CYCLONEDDS_URI"))
    return Domain(domain_id, ",".join(filter(None, configs)))


def _create_loopback_domain(domain_id: int) -> Domain:
    """Create a domain that ignores `CYCLONEDDS_URI`, and whose sockets are bound to loopback.

    ROS nodes announce this machine's network address and not 127.0.0.1, and Cyclone DDS discards
    them if it is configured for loopback. So it is given a network interface, if there is one, and
    announces 127.0.0.1. Linux delivers datagrams from that address only within this machine.
    """
    if not can_rebind_sockets():
        raise ValueError(
            "DDS listens on every network interface on this operating system, and has no access "
            "control; pass --open (is_open=True in Python) to allow that"
        )
    first_port = RTPS_PORT_BASE + RTPS_PORTS_PER_DOMAIN * domain_id
    max_index = min(MAX_PARTICIPANT_INDEX, (MAX_PORT - first_port - FIRST_UNICAST_DATA_OFFSET) // 2)
    network_address = _find_network_address()
    config = LOOPBACK_CONFIG.format(
        interface_address=network_address or LOOPBACK_ADDRESS,
        external_address=LOOPBACK_ADDRESS if network_address else "auto",
        max_participant_index=max_index,
        discovery_group=DISCOVERY_GROUP,
        first_port=first_port,
    )
    with rebind_new_sockets(range(first_port, first_port + RTPS_PORTS_PER_DOMAIN)):
        return Domain(domain_id, COMMON_CONFIG + config)


def _find_network_address() -> str | None:
    """Return the IPv4 address of the first interface that is up and is not loopback."""
    statuses = psutil.net_if_stats()
    for name, addresses in psutil.net_if_addrs().items():
        if name in statuses and statuses[name].isup and "loopback" not in statuses[name].flags:
            for address in addresses:
                if address.family == socket.AF_INET:
                    return address.address
    return None


def _build_qos(message_type: type[IdlStruct], is_latched: bool) -> Qos:
    type_hash = TYPESTORE.hash_rihs01(get_type_name(message_type))
    return Qos(
        Policy.Reliability.Reliable(MAX_BLOCKING_TIME_NS),
        Policy.Durability.TransientLocal if is_latched else Policy.Durability.Volatile,
        Policy.History.KeepLast(1 if is_latched else HISTORY_DEPTH),
        Policy.DataRepresentation(use_cdrv0_representation=True),
        # Since Iron, a node warns about each topic that does not state its type's hash.
        Policy.Userdata(f"typehash={type_hash};".encode()),
    )
