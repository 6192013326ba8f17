"""Sending a stream's messages to its subscribers and to its recording."""

from typing import TYPE_CHECKING

import numpy as np

from vlip.drivers.messages import (
    EVENT_TOPIC,
    MESSAGE_KINDS,
    RIG_FRAME_ID,
    Frame,
    MessagePacker,
    pack_message,
)
from vlip.models.core.task import Task
from vlip.pipeline.inference.nodes import InferenceNode
from vlip.pipeline.inference.payloads import (
    Payload,
    build_pose_payload,
    build_samples_payload,
    build_uncertainty_payload,
)
from vlip.pipeline.sockets import Publisher

if TYPE_CHECKING:
    from vlip.pipeline.inference.mounting.mount import Mount
    from vlip.pipeline.runtime.recording import LiveRecorder

SKIPPED = "skipped"  # recorded just before a frame that inference skipped, and never published


class Output:
    """One stream's topics, by kind. It publishes what is subscribed to, and records everything."""

    def __init__(
        self, publisher: Publisher, recorder: "LiveRecorder | None", stream_name: str
    ) -> None:
        self.publisher = publisher
        self.recorder = recorder
        self.topics = {kind: f"{kind}/{stream_name}".encode() for kind in (*MESSAGE_KINDS, SKIPPED)}
        self.topics[EVENT_TOPIC] = EVENT_TOPIC.encode()

    def is_needed(self, kind: str, is_recorded: bool = True) -> bool:
        """Return whether a message of `kind` would be published or recorded."""
        if is_recorded and self.recorder is not None:
            return True
        return self.publisher.has_subscriber(self.topics[kind])

    def send(self, kind: str, payload: bytes, is_recorded: bool = True) -> None:
        """Publish a message of `kind` if it has a subscriber, and record it if `is_recorded`."""
        topic = self.topics[kind]
        if self.publisher.has_subscriber(topic):
            self.publisher.send(topic, payload)
        if is_recorded and self.recorder:
            self.recorder.write(topic, payload)

    def record_skip(self, frame: Frame) -> None:
        """Record that `frame` is skipped, so that a replay skips it too."""
        if self.recorder:
            self.recorder.write(self.topics[SKIPPED], pack_message(frame.seq, frame.t))


class ResultPublisher:
    """Publishes `pose`, `uncertainty` and `samples` for each frame, in that order.

    It builds a payload only if its topic has a subscriber or is recorded, or if `keeps_payloads`.

    Attributes:
        keeps_payloads: Whether `pose` and `uncertainty` are built for every frame, as the display
            of a mounted stream and a fusion need.
        pose: The latest `pose` payload that was built.
        uncertainty: The latest `uncertainty` payload that was built.
    """

    def __init__(
        self,
        output: Output,
        node: InferenceNode,
        origin: str,
        mount: "Mount | None" = None,
        is_fused: bool = False,
    ) -> None:
        self.keeps_payloads = mount is not None
        self.pose: Payload = {}
        self.uncertainty: Payload = {}
        self._output = output
        self._node = node
        self._mount = mount
        frame_fields = {"frame_id": RIG_FRAME_ID} if mount or is_fused else {}
        self._pose_packer = MessagePacker(source=origin, **frame_fields)
        self._uncertainty_packer = MessagePacker(
            level=node.executor.spec.level, calibrated_on=node.model.calibration.calibrated_on
        )
        self._samples_packer = MessagePacker()
        self._has_covariance_head = node.posterior.has_covariance_head
        # Image samples would take 1 GB of disk per minute, and a replay reproduces them.
        self._records_samples = node.model.spec.task is not Task.SILHOUETTE

    def publish_summary(self, frame: Frame) -> None:
        """Publish `pose` and, if it comes from the covariance head, `uncertainty`."""
        needs_pose = self._output.is_needed("pose")
        if needs_pose or self.keeps_payloads:
            self.pose = build_pose_payload(self._node)
            if self._mount:
                self._mount.transform_pose(self.pose)
        if needs_pose:
            self._output.send("pose", self._pose_packer.pack(frame.seq, frame.t, self.pose))
        if self._has_covariance_head and self._needs_uncertainty():
            self._publish_uncertainty(frame, None)

    def needs_samples(self) -> bool:
        """Return whether the sampler must run before `publish_samples`."""
        if not self._node.monitor.has_pose:
            return False
        if not self._has_covariance_head and self._needs_uncertainty():
            return True
        return self._output.is_needed("samples", self._records_samples)

    def publish_samples(self, frame: Frame) -> None:
        """Publish `uncertainty` if it is computed from the samples, and then `samples`."""
        samples = self._node.posterior.compute_samples() if self.needs_samples() else None
        if not self._has_covariance_head and self._needs_uncertainty():
            self._publish_uncertainty(frame, samples)
        if self._output.is_needed("samples", self._records_samples):
            payload = build_samples_payload(self._node, samples)
            if self._mount:
                self._mount.transform_samples(payload)
            self._output.send(
                "samples",
                self._samples_packer.pack(frame.seq, frame.t, payload),
                self._records_samples,
            )

    def _needs_uncertainty(self) -> bool:
        return self.keeps_payloads or self._output.is_needed("uncertainty")

    def _publish_uncertainty(self, frame: Frame, samples: np.ndarray | None) -> None:
        self.uncertainty = build_uncertainty_payload(self._node, samples)
        if self._mount:
            self._mount.transform_uncertainty(self.uncertainty)
        payload = self._uncertainty_packer.pack(frame.seq, frame.t, self.uncertainty)
        self._output.send("uncertainty", payload)
