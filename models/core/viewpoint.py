"""Simulating one target for several sensors, each of which sees it from its own pose."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, runtime_checkable

from numpy.random import Generator

from vlip.models.core.problem import LabelledSequence


class Viewpoint(NamedTuple):
    """One sensor's view of a target that moves in front of a reference sensor. It is JSON data.

    Attributes:
        seed: The seed of the target and its motion.
        profile: The settings of the reference sensor, whose range the target keeps to.
        position: This sensor's origin in the reference sensor's frame, in metres.
        orientation: Its quaternion [x, y, z, w] in that frame.
        start_time_s: The time of its first frame.
    """

    seed: int
    profile: Mapping[str, Any]
    position: Sequence[float]
    orientation: Sequence[float]
    start_time_s: float = 0.0


@runtime_checkable
class ViewpointSimulator(Protocol):
    """A `Problem.stream_frames` that can also simulate a shared target."""

    def stream_from_viewpoint(
        self, rng: Generator, viewpoint: Viewpoint
    ) -> Iterator[LabelledSequence]:
        """Yield one infinite sequence in blocks. `rng` samples the sensor and its noise."""
