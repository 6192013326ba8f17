"""Forwarding a run's messages to ROS 2. This module needs the `ros` extra."""

import logging
import time

from vlip.drivers.ros.publisher import RosPublisher
from vlip.pipeline.client.assembler import MALFORMED_MESSAGE_ERRORS
from vlip.pipeline.workflows.exports.ros_converter import RosConverter

logger = logging.getLogger(__name__)

STALE_TIMEOUT_S = 3.0  # a running stream sends `health` every second
STALE_REPORT_PERIOD_S = 1.0


class RosSink:
    """Publishes the ROS messages for vlip's messages, and reports the streams that have stopped.

    Args:
        is_open: Whether other machines may subscribe.
    """

    def __init__(self, is_open: bool) -> None:
        self._publisher = RosPublisher(is_open)
        self._converter = RosConverter(self._publisher.advertise)
        self._stale_deadlines: dict[str, float] = {}  # by stream, on the monotonic clock
        self._malformed_topics: set[str] = set()
        scope = "open to the network" if is_open else "on loopback only"
        logger.info("Publishing in ROS domain %d, %s", self._publisher.domain_id, scope)

    def forward_message(self, topic: str, payload: bytes) -> None:
        """Publish the ROS messages that this one completes. A malformed message is dropped."""
        if stream := topic.partition("/")[2]:
            if stream not in self._stale_deadlines:
                logger.info("Forwarding %s to %s", stream, self._converter.get_namespace(stream))
            self._stale_deadlines[stream] = time.monotonic() + STALE_TIMEOUT_S
        try:
            for message in self._converter.convert_message(topic, payload):
                self._publisher.publish(message)
        except (*MALFORMED_MESSAGE_ERRORS, ArithmeticError) as error:
            if topic not in self._malformed_topics:
                self._malformed_topics.add(topic)
                logger.warning("Dropping malformed messages on %r (%r)", topic, error)

    def report_stale_streams(self) -> None:
        """Publish the status `stale`, once a second, for each stream that sends nothing."""
        now = time.monotonic()
        for stream, deadline in self._stale_deadlines.items():
            if now >= deadline:
                self._stale_deadlines[stream] = now + STALE_REPORT_PERIOD_S
                for message in self._converter.mark_stale(stream, time.time_ns()):
                    self._publisher.publish(message)

    def close(self) -> None:
        """Leave the ROS domain."""
        self._publisher.close()
