"""Opening `BAG` or `BAG:/TOPIC` as frames or as named arrays, according to the topic's type."""

from pathlib import Path

from vlip.drivers.arrays.named_arrays import NamedArrays
from vlip.drivers.concatenation import concatenate_blocks
from vlip.drivers.ros.bag_frames import open_topic_frames
from vlip.drivers.ros.bag_targets import TARGET_TYPES, read_topic_targets
from vlip.drivers.ros.bag_topic import BagTopic
from vlip.drivers.ros.decoding import FRAME_DECODERS
from vlip.drivers.source import Source
from vlip.drivers.source_address import split_session_address

READABLE_TYPES = (*FRAME_DECODERS, *TARGET_TYPES)


def open_bag_frames(address: Path, role: str | None) -> Source | None:
    """Return the frames of the selected topic, or None if it holds ground truth.

    `role` is "frames", "targets" or None. It selects the topic if `address` names none.
    """
    topic = _select_topic(address, role)
    return open_topic_frames(topic) if topic.type_name in FRAME_DECODERS else None


def read_bag_arrays(address: Path, role: str | None) -> NamedArrays:
    """Read the selected topic into memory, as the array `role` or else as its type implies."""
    topic = _select_topic(address, role)
    if topic.type_name in TARGET_TYPES:
        arrays = read_topic_targets(topic)
        if role == "frames":
            arrays = {"frames": arrays["targets"], "times": arrays["times"]}
        return NamedArrays(str(topic), arrays)
    source = open_topic_frames(topic)
    arrays = concatenate_blocks(source.iter_blocks())
    if role == "targets":
        arrays["targets"] = arrays.pop("frames")
    return NamedArrays(str(topic), {**arrays, **source.get_metadata()})


def _select_topic(address: Path, role: str | None) -> BagTopic:
    _, topic_name = split_session_address(address)
    if topic_name or role is None:
        return BagTopic.select(address, READABLE_TYPES, "frames or ground truth")
    if role == "targets":
        return BagTopic.select(address, TARGET_TYPES, "ground truth")
    return BagTopic.select(address, FRAME_DECODERS, "frames")
