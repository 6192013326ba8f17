"""Resolving a stream's settings into its source of frames and its model."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from vlip.drivers.formats import open_frames
from vlip.drivers.messages import PLAYED_ORIGINS
from vlip.drivers.simulation import open_simulation
from vlip.drivers.source import Source
from vlip.drivers.source_address import DeviceAddress, SimulatorAddress, ZmqAddress, parse_source
from vlip.models.core.problem import CUSTOM_SENSOR_NAME, ModelSpec
from vlip.models.core.viewpoint import Viewpoint
from vlip.models.deployment.model_file import Model
from vlip.models.sensors import SENSORS, find_sensor
from vlip.pipeline.backends.base import PARTS
from vlip.pipeline.inference.model_selection import (
    NoModelError,
    choose_model,
    load_model,
    load_problem,
    load_profile,
)
from vlip.pipeline.runtime.settings import Settings

if TYPE_CHECKING:
    from vlip.drivers.devices.device import Device
    from vlip.pipeline.inference.mounting.mount import Mount

Origin = Literal["sim", "file", "device", "zmq"]


@dataclass(frozen=True)
class StreamPlan:
    """Everything that is needed to start one stream.

    Attributes:
        name: The stream's name in its topics.
        settings: Its options.
        model: Its model, or None if it only publishes frames.
        origin: The `source` field of its poses. A file of simulated frames is `sim` too.
        stamp_speed: The multiple of real time at which its frames are stamped.
        spec: The spec that describes its frames, if that is known.
        device_arguments: The fields of its `Device`, if its source is one.
        allowed_kernels: The parts of a step that a fused kernel may compute.
        member_names: The streams that it fuses, if it is a fusion.
        combines_posteriors: Whether it fuses their answers, and not their frames.
        time_origin_s: The source's time at the start of the run, if it is played for a fusion.
        viewpoint: The target that its simulator shares with others.
    """

    name: str
    settings: Settings
    model: Model | None
    origin: Origin
    stamp_speed: float
    spec: ModelSpec | None = None
    device_arguments: Mapping[str, Any] | None = None
    allowed_kernels: tuple[str, ...] = PARTS
    member_names: tuple[str, ...] = ()
    combines_posteriors: bool = False
    time_origin_s: float | None = None
    viewpoint: Viewpoint | None = None

    @property
    def is_played(self) -> bool:
        """Whether its frames come from a file or the simulator, and so have a time of their own."""
        return self.origin in PLAYED_ORIGINS

    def create_mount(self) -> "Mount | None":
        """Return the conversion to the rig's frame, if the stream is mounted.

        Raises:
            ValueError: If its targets have no meaning in that frame.
        """
        if not self.settings.is_mounted:
            return None
        from vlip.pipeline.inference.mounting.mount import Mount

        return Mount(self.settings.sensor_pose, self.model.spec if self.model else None)


def plan_stream(settings: Settings) -> StreamPlan:
    """Check the source of `settings`, and choose its model. No stream is started."""
    model = load_model(settings.model)
    match parse_source(str(settings.source)):
        case DeviceAddress():
            return _plan_device_stream(settings, model)
        case ZmqAddress():
            return _plan_zmq_stream(settings, model)
        case SimulatorAddress():
            return _plan_simulated_stream(settings, model)
        case _:
            return _plan_file_stream(settings, model)


def open_device(settings: Settings, model: Model | None = None) -> "Device":
    """Return the `Device` of `settings.source`, with all that is known about its frames."""
    from vlip.drivers.devices.address import parse_device_config
    from vlip.drivers.devices.device import Device

    source = str(settings.source)
    config = parse_device_config(source)
    sensor = find_sensor(settings.sensor).name if settings.sensor else config.sensor
    if config.sensor and sensor != config.sensor:
        raise ValueError(
            f"{config.protocol.name} is a protocol for {config.sensor}, not for {sensor}; remove "
            "`sensor=`"
        )
    if model:
        spec = model.spec
        return Device(source, spec.sensor, spec.profile or None, spec.frame_spec.shape)
    needs_shape = config.protocol.is_generic and not config.shape
    if sensor and (settings.profile or needs_shape):
        profile = load_profile(SENSORS[sensor], settings.profile)
        spec = SENSORS[sensor].build_problem(profile).spec
        return Device(source, sensor, profile, spec.frame_spec.shape)
    return Device(source, sensor)


def _plan_device_stream(settings: Settings, model: Model | None) -> StreamPlan:
    device = open_device(settings, model)
    if device.config.protocol.probes_shape and device.to_source().shape is None:
        device, _ = device.probe_frames()
    source = device.to_source()
    if not settings.no_model and (model or source.sensor):
        try:
            model = choose_model(settings.sensor, settings.profile, model, source)
        except NoModelError as error:
            if settings.sensor or settings.profile:
                raise NoModelError(f"{error}; or record with `no_model=True`") from error
    arguments = {field.name: getattr(device, field.name) for field in fields(device)}
    return _build_plan(settings, model, source, "device", stamp_speed=1, device_arguments=arguments)


def _plan_zmq_stream(settings: Settings, model: Model | None) -> StreamPlan:
    if not settings.no_model and (model or settings.sensor):
        model = choose_model(settings.sensor, settings.profile, model, None)
    return _build_plan(settings, model, None, "zmq", stamp_speed=1)


def _plan_simulated_stream(settings: Settings, model: Model | None) -> StreamPlan:
    if not settings.no_model:
        model = choose_model(settings.sensor, settings.profile, model, None)
    plan = _build_plan(settings, model, None, "sim", stamp_speed=settings.speed)
    open_simulation(plan.spec, settings.seed)  # raises if the sensor has no simulator
    return plan


def _plan_file_stream(settings: Settings, model: Model | None) -> StreamPlan:
    source = open_frames(Path(settings.source), model.spec if model else None)
    if not settings.no_model:
        model = choose_model(settings.sensor, settings.profile, model, source)
    origin: Origin = "sim" if source.simulated else "file"
    return _build_plan(settings, model, source, origin, stamp_speed=settings.speed)


def _build_plan(
    settings: Settings,
    model: Model | None,
    source: Source | None,
    origin: Origin,
    stamp_speed: float,
    device_arguments: Mapping[str, Any] | None = None,
) -> StreamPlan:
    spec = None
    if model:
        spec = model.spec
    elif source and source.sensor in SENSORS and source.profile:
        spec = SENSORS[source.sensor].build_problem(source.profile).spec
    elif settings.sensor:
        spec = load_problem(settings.sensor, settings.profile).spec
    name = settings.name or (spec.sensor if spec else CUSTOM_SENSOR_NAME)
    return StreamPlan(name, settings, model, origin, stamp_speed, spec, device_arguments)
