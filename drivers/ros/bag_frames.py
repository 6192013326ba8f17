"""A topic of a ROS bag as a source of frames."""

import json
import logging
from collections.abc import Iterator
from functools import partial
from itertools import islice

import numpy as np

from vlip.drivers.limits import MAX_FRAME_BYTES
from vlip.drivers.ros.bag_topic import BagTopic, get_stamp_ns
from vlip.drivers.ros.conventions import FRAME_TOPIC_NAME, METADATA_TOPIC_NAME, TOPIC_NAMESPACE
from vlip.drivers.ros.decoding import FRAME_DECODERS, POINT_CLOUD_TYPE
from vlip.drivers.source import Reading, Source

logger = logging.getLogger(__name__)


def open_topic_frames(topic: BagTopic) -> Source:
    """Return the messages of `topic`, whose type is in `FRAME_DECODERS`, as one sequence."""
    stamps_ns = [get_stamp_ns(message) for _, message in islice(topic.iter_messages(), 2)]
    has_stamps = all(stamps_ns) and len(set(stamps_ns)) == len(stamps_ns)
    iter_readings = partial(_iter_readings, topic, has_stamps)
    first_frame = next((reading.data for reading in iter_readings() if reading.data.size), None)
    if first_frame is None:
        raise ValueError(f"every message of {topic} is empty; name another topic")
    shape = first_frame.shape
    if topic.type_name == POINT_CLOUD_TYPE and first_frame.ndim == 2:
        point_counts = {len(reading.data) for reading in iter_readings()}
        if len(point_counts) > 1:
            shape = (max(point_counts), shape[1])
            logger.warning("Padded the clouds of %s to %d points with zeros", topic, shape[0])
            iter_readings = partial(_iter_readings, topic, has_stamps, shape)
    metadata = _read_metadata(topic)
    return Source(
        name=str(topic),
        iter_readings=iter_readings,
        shape=shape,
        dtype=first_frame.dtype,
        sensor=metadata.get("sensor"),
        profile=json.loads(metadata.get("profile", "null")),
        simulated=metadata.get("source") == "sim",
    )


def _iter_readings(
    topic: BagTopic, has_stamps: bool, cloud_shape: tuple[int, int] | None = None
) -> Iterator[Reading]:
    """The time is the header's if `has_stamps`, and otherwise that of the recording."""
    decode = FRAME_DECODERS[topic.type_name]
    for index, (recorded_ns, message) in enumerate(topic.iter_messages()):
        try:
            frame = decode(message)
        except (ValueError, TypeError) as error:
            raise ValueError(f"cannot decode message {index} of {topic}: {error}") from error
        if frame.nbytes > MAX_FRAME_BYTES:
            raise ValueError(
                f"message {index} of {topic} has shape {frame.shape}, which is over "
                f"{MAX_FRAME_BYTES >> 20} MB; record smaller frames"
            )
        if cloud_shape and not frame.size:
            frame = np.zeros(cloud_shape, np.float32)
        elif cloud_shape and frame.ndim == 2:
            frame = np.pad(frame, [(0, cloud_shape[0] - len(frame)), (0, 0)])
        yield Reading(frame, (get_stamp_ns(message) if has_stamps else recorded_ns) / 1e9)


def _read_metadata(topic: BagTopic) -> dict[str, str]:
    """Return the sensor and the profile that `vlip convert` stored beside the frames, if any."""
    namespace, _, name = topic.name.rpartition("/")
    if name != FRAME_TOPIC_NAME or not namespace.startswith(f"{TOPIC_NAMESPACE}/"):
        return {}
    sibling = BagTopic(topic.path, f"{namespace}/{METADATA_TOPIC_NAME}", "std_msgs/msg/String")
    return next((json.loads(message.data) for _, message in sibling.iter_messages()), {})
