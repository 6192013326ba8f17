"""The options of `vlip stream`."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from vlip.calibration.registration.rigid_transform import RigidTransform
from vlip.drivers.source_address import SIMULATOR_NAME, FileAddress, parse_source
from vlip.models.deployment.model_file import Model
from vlip.models.utils.files import check_recording_path
from vlip.pipeline.sockets import DEFAULT_ENDPOINT

INFERENCE_SETTINGS = ("backend", "samples", "level", "seed")  # a replay repeats these
MOUNT_SETTINGS = ("position", "orientation")  # and these
MAX_QUATERNION_NORM_ERROR = 0.02  # allows for components that are rounded to two decimals
STOP_WITH_STDIN_VARIABLE = "VLIP_ENDS_WITH_STDIN"  # set for a stream that must end with its parent
RESERVED_COLUMNS = {
    *("frames", "raw", "times", "sequence", "seq", "status", "event", "names", "units", "mean"),
    *("lower", "upper", "std", "novelty", "sensor", "profile", "source", "targets", "labels"),
}


@dataclass(frozen=True)
class Settings:
    """The options of `vlip stream`.

    Attributes:
        sensor: The name of a built-in sensor.
        source: An address that `vlip.drivers.source_address.parse_source` accepts.
        profile: The name of a shipped profile, a TOML file, a recording or a device address.
        model: The model or its file. The default is the shipped model for the profile.
        backend: The name of an inference back end, or `auto`.
        bind: The ZeroMQ endpoint to publish on.
        samples: The number of posterior samples per frame.
        level: The coverage probability of the intervals.
        seed: The seed of the sampler and of the simulator.
        record: The MCAP file to write.
        frames: The number of frames after which the stream stops.
        speed: The playback rate as a multiple of real time. 0 is unpaced and lossless.
        wait_for_subscriber: Whether to delay the first frame until there is a subscription.
        config: A rig file, which defines several streams.
        name: The stream's name in its topics. The default is the sensor's name.
        no_model: Whether to publish and record the frames without inference.
        keys: The directory of CURVE keys that authenticates subscribers.
        open: Whether to allow unauthenticated access from other machines.
        events: The ZeroMQ or OSC addresses on which to receive events.
        meta: Key-value pairs to store in the recording.
        overwrite: Whether `record` may replace an existing file.
        position: The sensor's origin [x, y, z] in the rig's frame, in metres.
        orientation: The quaternion [x, y, z, w] that rotates the sensor's axes into that frame.
    """

    sensor: str | None = None
    source: str | Path = SIMULATOR_NAME
    profile: str | Path | None = None
    model: str | Path | Model | None = None
    backend: str = "auto"
    bind: str = DEFAULT_ENDPOINT
    samples: int = 128
    level: float = 0.9
    seed: int = 0
    record: str | Path | None = None
    frames: int | None = None
    speed: float = 1.0
    wait_for_subscriber: bool = False
    config: str | Path | None = None
    name: str | None = None
    no_model: bool = False
    keys: str | Path | None = None
    open: bool = False
    events: Sequence[str] = ()
    meta: Mapping[str, str] | None = None
    overwrite: bool = False
    position: Sequence[float] | None = None
    orientation: Sequence[float] | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.speed < math.inf:
            raise ValueError(
                f"`speed=` must be a finite positive number, or 0 for no pacing; got {self.speed}"
            )
        if self.frames is not None and self.frames < 1:
            raise ValueError(f"`frames=` must be at least 1; got {self.frames}")
        if self.no_model and self.model:
            raise ValueError("`model=` and `no_model=True` are mutually exclusive; remove one")
        if self.record is not None:
            source = parse_source(self.source)
            input_path = source.path if isinstance(source, FileAddress) else None
            check_recording_path(Path(self.record), ".mcap", input_path, overwrite=self.overwrite)
        _check_sensor_pose(self.position, self.orientation)
        check_name(self.name)
        for key in self.meta or ():
            check_name(key)
            if key.lower() in RESERVED_COLUMNS:
                raise ValueError(
                    f"the `meta=` key {key!r} is a reserved column name; choose a key that is not "
                    f"in {sorted(RESERVED_COLUMNS)}"
                )

    @property
    def is_mounted(self) -> bool:
        """Whether the answers are converted to the rig's frame."""
        return self.position is not None or self.orientation is not None

    @property
    def sensor_pose(self) -> RigidTransform:
        """The sensor's pose in the rig's frame. It is the identity unless `is_mounted`."""
        position = (0, 0, 0) if self.position is None else self.position
        orientation = (0, 0, 0, 1) if self.orientation is None else self.orientation
        return RigidTransform.from_quaternion(np.array(position, float), np.array(orientation))


def _check_sensor_pose(
    position: Sequence[float] | None, orientation: Sequence[float] | None
) -> None:
    if position is not None and not (len(position) == 3 and all(map(math.isfinite, position))):
        raise ValueError(f"position must be [x, y, z] in metres; got {position}")
    if orientation is None:
        return
    if not (
        len(orientation) == 4 and abs(math.hypot(*orientation) - 1) < MAX_QUATERNION_NORM_ERROR
    ):
        raise ValueError(
            "orientation must be a quaternion [x, y, z, w] of length 1, such as [0, 0, 0, 1]; "
            f"got {orientation}"
        )


def check_name(name: str | None) -> None:
    """Raise `ValueError` unless `name` is None, or is valid in a topic and in a file name."""
    if name is not None and not re.fullmatch(r"[\w.-]{1,64}", name):
        raise ValueError(f"a name must have 1 to 64 letters, digits, '.', '_' or '-'; got {name!r}")
