"""Describing a file, a device or this machine. The results are what `vlip info --json` prints."""

from collections import Counter
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from vlip import __version__
from vlip.drivers.arrays.named_arrays import NamedArrays
from vlip.drivers.formats import FileFormat, detect_format, open_named_arrays, open_recording
from vlip.drivers.source_address import is_ros_bag
from vlip.drivers.tables.column_rules import ColumnOption
from vlip.models.deployment.model_file import Model
from vlip.models.sensors import SENSORS, get_shipped_model_path
from vlip.models.utils.extras import require_extra
from vlip.pipeline.backends import BACKENDS, ExecutorSpec, UnavailableError, open_executor

type Description = dict[str, Any]


def describe_device(source: str, sensor: str | None = None) -> Description:
    """Read from the device at `source` for a few seconds, and describe its frames and profile."""
    from vlip.drivers.devices.probe import probe_device
    from vlip.pipeline.runtime.settings import Settings
    from vlip.pipeline.runtime.stream_plan import open_device

    device = open_device(Settings(sensor=sensor, source=source))
    frame_source, rate_hz = probe_device(device)
    return {
        **({"sensor": frame_source.sensor} if frame_source.sensor else {}),
        "frame": f"{frame_source.dtype} {frame_source.shape}",
        "rate_hz": rate_hz,
        "profile": frame_source.profile,
    }


def describe_file(path: Path, *, column: ColumnOption = None) -> Description:
    """Describe a model, a session, a vendor's recording or any file of arrays.

    `column` sets the roles of a table's columns.
    """
    file_format = detect_format(path)
    if file_format is FileFormat.MODEL:
        return _describe_model(Model.load(path))
    if file_format is FileFormat.SESSION:
        return _describe_session(path)
    if is_ros_bag(path):  # with no topic in the address
        require_extra("ros", "a ROS bag")
        from vlip.drivers.ros.bag_topic import read_topic_types

        return {"topics": read_topic_types(path)}
    recording = open_recording(path)
    if recording is None:
        return _describe_arrays(open_named_arrays(path, column=column))
    return {
        "sensor": recording.sensor,
        **({} if recording.frame_count is None else {"frames": recording.frame_count}),
        "frame": f"{recording.dtype} {recording.shape}",
        "profile": recording.profile,
    }


def describe_machine() -> Description:
    """Describe the version, the serial ports, the back ends that start and the shipped models."""
    from vlip.drivers.devices.ports import describe_ports

    shipped_models = {}
    for sensor in SENSORS.values():
        for profile_name in sensor.shipped_profile_names:
            model = Model.load(get_shipped_model_path(profile_name))
            shipped_models[f"{sensor.name} --profile {profile_name}"] = model
    first_model = next(iter(shipped_models.values()))
    return {
        "vlip": __version__,
        "ports": describe_ports() or "none",
        "back ends": {name: _describe_backend(name, first_model) for name in ("auto", *BACKENDS)},
        "shipped models": {
            label: str(model.spec.frame_spec) for label, model in shipped_models.items()
        },
    }


def _describe_backend(name: str, model: Model) -> str:
    try:
        executor = open_executor(name, ExecutorSpec(model))
    except UnavailableError as error:
        return error.cause
    return f"selects {executor.name}" if name == "auto" else "works"


def _describe_arrays(arrays: NamedArrays) -> Description:
    array_types = {}
    for name in arrays:
        header = arrays.read_header(name)
        array_types[name] = f"{header.dtype} {header.shape}"
    description: Description = {"arrays": array_types}
    if "names" in arrays:
        description["names"] = arrays["names"].astype(str).ravel().tolist()
    return description


def _describe_model(model: Model) -> Description:
    spec = model.spec
    return {
        "sensor": spec.sensor,
        "frame": str(spec.frame_spec),
        "history": spec.history_length,
        "recurrent": spec.is_recurrent,
        "targets": spec.space.pose_space.names,
        "profile": spec.profile,
        "training": model.training_metadata,
        "calibrated on": model.calibration.calibrated_on,
        "calibrated against": model.calibration.calibrated_against,
        "highest level": model.calibration.max_level,
        "detects": [*(["absent"] if model.detects_absence else []), *spec.anomalies],
        "corrects": _list_corrections(model),
        "sha256": model.digest,
    }


def _list_corrections(model: Model) -> list[str]:
    correction = model.correction
    descriptions = []
    if correction.value_indices.size:
        descriptions.append("the layout of frames")
    if correction.has_drift:
        descriptions.append(
            f"a gain of {correction.gain:.4g} and an offset of {correction.offset:.4g}"
        )
    if correction.target_shift.size:
        descriptions.append("a bias of the targets")
    return descriptions


def _describe_session(path: Path) -> Description:
    from vlip.drivers.sessions.reader import Session

    session = Session.open(path)
    message_counts = Counter[str]()
    start_time_s = None
    duration_s: float = 0
    for message in session.iter_messages():
        message_counts[message.topic] += 1
        if start_time_s is None:
            start_time_s = message.time
        duration_s = message.time - start_time_s
    streams: dict[str, Description] = {}
    for name, (settings, model) in session.streams.items():
        streams[name] = {"settings": settings}
        if model:
            streams[name]["model"] = _describe_model(model)
    description: Description = {"meta": dict(session.meta)} if session.meta else {}
    if start_time_s is not None and not session.is_converted:
        description["started"] = datetime.fromtimestamp(start_time_s, UTC).isoformat(" ", "seconds")
    description |= {"seconds": round(duration_s, 3), "messages": dict(message_counts)}
    if session.is_rig:
        return description | {"streams": streams}
    return description | next(iter(streams.values()))
