"""Parsing the string that names a source of frames into a typed address."""

import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qsl

SIMULATOR_NAME = "sim"
ZMQ_PREFIX = "zmq:"
ZMQ_OPTION_NAMES = ("stream", "keys")
DEVICE_PATTERN = re.compile(r"serial:|lsl:|ifx($|\?)", re.IGNORECASE)
# A transport has at least two letters, which distinguishes it from a Windows drive.
ENDPOINT_PATTERN = re.compile(r"[a-z]{2,}://", re.IGNORECASE)
SESSION_STREAM_PATTERN = re.compile(r"(?P<path>.*\.mcap):(?P<stream>[\w.,-]+)", re.IGNORECASE)
# `Path` turns the slashes of a topic into backslashes on Windows, where `C:` is not a bag.
BAG_TOPIC_PATTERN = re.compile(r"(?P<path>.{2,}):(?P<topic>[\w/\\]+)")
BAG_METADATA_FILENAME = "metadata.yaml"
BAG_SUFFIXES = (".db3", ".bag")
# The magic of MCAP, then a header record whose profile is `ros2`.
ROS2_MCAP_PATTERN = re.compile(rb"\x89MCAP0\r\n\x01.{8}\x04\0\0\0ros2", re.DOTALL)
ROS2_MCAP_PREFIX_BYTES = 25


@dataclass(frozen=True)
class SimulatorAddress:
    """The simulator of a built-in sensor: `sim`."""


@dataclass(frozen=True)
class ZmqAddress:
    """A ZeroMQ publisher: `zmq:ENDPOINT?stream=NAME&keys=DIRECTORY`, or a bare endpoint.

    Attributes:
        endpoint: The endpoint to connect to, such as `tcp://127.0.0.1:5571`.
        stream_name: The stream to subscribe to, if the address names one.
        key_directory: The client's CURVE keys, if the publisher requires them.
    """

    endpoint: str
    stream_name: str | None = None
    key_directory: Path | None = None


@dataclass(frozen=True)
class DeviceAddress:
    """Live hardware: `serial:PORT?protocol=NAME`, `lsl:NAME` or `ifx`.

    Attributes:
        text: The address as it was written.
        scheme: `serial`, `lsl` or `ifx`.
        location: The serial port or the name of the LSL stream. It is empty for `ifx`.
        options: The query parameters, by lower-case name. `vlip.drivers.devices` validates them.
    """

    text: str
    scheme: str
    location: str
    options: dict[str, str]


@dataclass(frozen=True)
class FileAddress:
    """A file or a directory, which need not exist.

    Attributes:
        path: The path, without the `:NAME` suffix that selects one stream of a session, or
            one topic of a ROS bag.
        stream_name: The name in that suffix, if there is one.
    """

    path: Path
    stream_name: str | None = None

    @property
    def is_session(self) -> bool:
        """Whether the path has the suffix of an MCAP session."""
        return self.path.suffix.lower() == ".mcap"


SourceAddress = SimulatorAddress | ZmqAddress | DeviceAddress | FileAddress


def parse_source(text: str | Path) -> SourceAddress:
    """Return the address that `text` names. Schemes are case-insensitive.

    A `Path`, and any string that has no known scheme, is a `FileAddress`.

    Raises:
        ValueError: A ZeroMQ address has an unknown option.
    """
    if isinstance(text, str):
        if text.lower() == SIMULATOR_NAME:
            return SimulatorAddress()
        if DEVICE_PATTERN.match(text):
            return _parse_device_address(text)
        if text.lower().startswith(ZMQ_PREFIX):
            return parse_zmq_address(text[len(ZMQ_PREFIX) :])
        if ENDPOINT_PATTERN.match(text):
            return parse_zmq_address(text)
    return FileAddress(*split_session_address(text))


def split_session_address(address: str | Path) -> tuple[Path, str | None]:
    """Split `rig.mcap:left` into the session's path and the stream name `left`.

    The address of a ROS bag, such as `take:/scan`, is split into its path and the topic. The name
    is None if there is no such suffix, or if a file has that exact name.
    """
    match = SESSION_STREAM_PATTERN.fullmatch(str(address))
    if match and not Path(address).exists():
        return Path(match["path"]), match["stream"]
    match = BAG_TOPIC_PATTERN.fullmatch(str(address))
    if match and not Path(address).exists() and is_ros_bag(Path(match["path"])):
        return Path(match["path"]), match["topic"]
    return Path(address), None


def is_ros_bag(path: Path) -> bool:
    """Return whether `path` is the directory of a ROS 2 bag, a file in one, or a ROS 1 bag."""
    if path.is_dir():
        has_metadata = (path / BAG_METADATA_FILENAME).is_file() and not any(path.glob("*.npy"))
        return has_metadata or any(path.glob("*.db3"))
    suffix = path.suffix.lower()
    if suffix == ".mcap" and path.is_file():
        with path.open("rb") as file:
            return bool(ROS2_MCAP_PATTERN.match(file.read(ROS2_MCAP_PREFIX_BYTES)))
    return suffix in BAG_SUFFIXES or path.name == BAG_METADATA_FILENAME


def _parse_device_address(text: str) -> DeviceAddress:
    resource, _, query = text.partition("?")
    scheme, _, location = resource.partition(":")
    scheme = scheme.lower()
    if scheme == "serial":
        location = location.removeprefix("//")
    options = {name.lower(): value for name, value in parse_qsl(query, keep_blank_values=True)}
    return DeviceAddress(text, scheme, location, options)


def parse_zmq_address(text: str) -> ZmqAddress:
    """Parse an endpoint and its query parameters, without the `zmq:` prefix."""
    endpoint, _, query = text.partition("?")
    options = {}
    # `parse_qsl` would decode the `+` and `%` characters of a path.
    for option in filter(None, query.split("&")):
        name, _, value = option.partition("=")
        if name not in ZMQ_OPTION_NAMES:
            raise ValueError(f"zmq: has no option {name!r}; use {', '.join(ZMQ_OPTION_NAMES)}")
        options[name] = value
    key_directory = Path(options["keys"]) if "keys" in options else None
    return ZmqAddress(endpoint, options.get("stream"), key_directory)
