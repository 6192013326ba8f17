"""`vlip pair`: join a recording with motion capture to make pairs."""

import logging
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from vlip.calibration.registration.clock_matching import ClockMatch, find_clock_match
from vlip.calibration.registration.frame_embedding import FrameEmbedding
from vlip.calibration.registration.motion_components import MotionComponents
from vlip.calibration.registration.rigid_transform import RigidTransform, estimate_rigid_transform
from vlip.drivers.arrays.chunked_arrays import Block, ChunkedArrays
from vlip.drivers.arrays.named_arrays import ArraySource
from vlip.drivers.concatenation import concatenate_blocks
from vlip.drivers.formats import FileFormat, detect_format, open_frames, open_named_arrays
from vlip.drivers.mocap.capture import MotionCapture
from vlip.drivers.sessions.reader import Session, open_session
from vlip.drivers.source import Source
from vlip.drivers.tables.column_rules import ColumnOption
from vlip.drivers.tables.plain_table import TableHints
from vlip.models.deployment.model_file import Model
from vlip.pipeline.inference.model_selection import choose_model
from vlip.pipeline.workflows.frame_timing import FrameTiming, read_frame_timing
from vlip.pipeline.workflows.infer import Inference
from vlip.pipeline.workflows.interactive.results import ArrayDict

logger = logging.getLogger(__name__)

# Limits on the frames that the embedding is fitted to.
MAX_EMBEDDING_FRAME_COUNT = 2000
MAX_EMBEDDING_VALUE_COUNT = 1 << 23
MIN_REGISTRATION_POINT_COUNT = 30
PARTS_PER_MILLION = 1e6


def pair(
    recording: ArraySource,
    capture: ArraySource,
    *,
    markers: Mapping[str, str] | None = None,
    group: str | None = None,
    offset: float | None = None,
    drift: float | None = None,
    origin: str | None = None,
    rate: float | None = None,
    units: str | None = None,
    column: ColumnOption = None,
    sensor: str | None = None,
    profile: str | Path | None = None,
    model: str | Path | Model | None = None,
) -> dict[str, np.ndarray]:
    """Label the frames of a recording with the targets of a simultaneous motion capture.

    The clock match, the sensor's position and the number of pairs are logged at level INFO.

    Args:
        recording: A path or a mapping with `frames`.
        capture: A path or a mapping with `targets` and their `times`.
        markers: The marker, body or column of `capture` for each target's name. By default every
            column is kept.
        group: The name of the person or session, which no data split divides.
        offset: The capture's time at the first frame, in seconds from its first row. By default
            the offset and the drift are estimated from the motion.
        drift: How much faster the capture's clock runs, in parts per million. It needs `offset`.
        origin: The sensor's pose in the capture: "x,y,z" in metres, "x,y,z,qx,qy,qz,qw", or the
            name of a body. By default it is estimated from the poses of the model, if any.
        rate: The frame rate in Hz, for a recording whose `times` are missing or implausible.
        units: "mm", "cm" or "m", for a capture that states no unit of length.
        column: The roles of the columns of a table in `capture`, as "NAME=ROLE" or by name; see
            `docs/files.md`.
        sensor: The name of the built-in sensor whose shipped model is used.
        profile: The hardware settings of `sensor`: a TOML file, a recording, or the name of a
            shipped profile.
        model: A model or its path. By default it is the recording's, or a shipped one, if any.

    Returns:
        The arrays that `vlip pair` writes: the `frames` that the capture covers, their `targets`
        in the sensor's coordinates, and `offset`, `drift`, `sensor_position` and
        `sensor_rotation`.
    """
    chunks = pair_chunks(
        recording,
        capture,
        markers=markers,
        group=group,
        offset=offset,
        drift=drift,
        origin=origin,
        rate=rate,
        units=units,
        column=column,
        sensor=sensor,
        profile=profile,
        model=model,
    )
    return ArrayDict(chunks.to_dict())


def pair_chunks(
    recording: ArraySource,
    capture: ArraySource,
    *,
    markers: Mapping[str, str] | None,
    group: str | None,
    offset: float | None,
    drift: float | None,
    origin: str | None,
    rate: float | None,
    units: str | None,
    sensor: str | None,
    profile: str | Path | None,
    model: str | Path | Model | None,
    column: ColumnOption = None,
) -> ChunkedArrays:
    """Return the results of `pair` lazily, so that they need not fit in memory."""
    source, session = _open_frames_and_session(recording)
    hints = TableHints("targets", units=units)
    capture_arrays = open_named_arrays(capture, "targets", hints, column=column)
    full_capture = MotionCapture.from_arrays(capture_arrays)
    tracks = full_capture.select_targets(markers) if markers else full_capture
    sensor_pose = full_capture.resolve_sensor_pose(origin) if origin else None
    model = _find_model(source, sensor, profile, model)
    model_rate_hz = model.spec.frame_spec.rate_hz if model else None
    timing = read_frame_timing(source, session, tracks, rate, model_rate_hz)

    clock_match = _match_clocks(source, timing, tracks, offset, drift)
    drift_ppm = PARTS_PER_MILLION * clock_match.drift
    capture_times = clock_match(timing.times)
    keep_mask = timing.valid_mask & (capture_times >= 0) & (capture_times <= tracks.times[-1])
    if not keep_mask.any():
        raise ValueError(
            f"the recording and the capture do not overlap at an offset of "
            f"{clock_match.offset:g} s; correct `offset=`"
        )
    logger.info("Offset %.3f s, drift %+.0f ppm", clock_match.offset, drift_ppm)

    if sensor_pose is None and model:
        sensor_pose = _estimate_sensor_pose(source, model, tracks, capture_times)
    if sensor_pose is None:
        logger.info("The targets keep the capture's axes; pass the sensor's pose as `origin=`")
        sensor_pose = RigidTransform()
    else:
        _log_rig_settings(sensor_pose)
    tracks = tracks.to_sensor_coordinates(sensor_pose)

    metadata = {
        **source.get_metadata(),
        **(model.spec.to_metadata() if model else {}),
        **tracks.space.to_metadata(),
        "offset": clock_match.offset,
        "drift": drift_ppm,
        "sensor_position": sensor_pose.position,
        "sensor_rotation": sensor_pose.rotation,
    }
    columns = {
        "targets": tracks.interpolate_values(capture_times),
        "times": timing.times,
        "sequence": timing.sequence + np.cumsum(~timing.valid_mask),  # split at invalid frames
    }
    if group:
        columns["group"] = np.full(len(capture_times), group)
    logger.info("Paired %d of %d frames", keep_mask.sum(), len(keep_mask))
    return ChunkedArrays(_iter_selected_rows(source, keep_mask, columns), metadata)


def _open_frames_and_session(recording: ArraySource) -> tuple[Source, Session | None]:
    """Return the frames of `recording`, and its session if it is one stream of one."""
    if isinstance(recording, str | Path) and detect_format(recording) is FileFormat.SESSION:
        session = Session.open(recording)
        return open_session(session), None if session.is_joined else session
    return open_frames(recording), None


def _find_model(
    source: Source, sensor: str | None, profile: str | Path | None, model: str | Path | Model | None
) -> Model | None:
    """Return the requested model, or else any that matches `source`. A new sensor has none."""
    try:
        return choose_model(sensor, profile, model, source)
    except ValueError:
        if sensor or profile or model:
            raise
        return None


def _match_clocks(
    source: Source,
    timing: FrameTiming,
    tracks: MotionCapture,
    offset_s: float | None,
    drift_ppm: float | None,
) -> ClockMatch:
    """Return the map from frame times to capture times. It is estimated if `offset_s` is None."""
    if offset_s is not None:
        return ClockMatch(offset_s, (drift_ppm or 0) / PARTS_PER_MILLION)
    if drift_ppm is not None:
        raise ValueError(f"`drift={drift_ppm}` needs `offset=`; pass both or neither")
    times = timing.times[timing.valid_mask]
    if len(times) < 2:
        raise ValueError(
            f"{source.name} has {len(times)} frames without NaN or infinity; at least 2 are needed"
        )
    features = _embed_frames(source, timing.valid_mask)
    frame_period_s = times[-1] / (len(times) - 1)
    motion = MotionComponents(tracks.times, tracks.get_positions(), frame_period_s)
    return find_clock_match(times, features, motion)


def _embed_frames(source: Source, valid_mask: np.ndarray) -> np.ndarray:
    """Return the features of the valid frames, from an embedding fitted to a regular subset."""
    frame_size = np.prod(source.shape or 1)
    max_frame_count = min(MAX_EMBEDDING_FRAME_COUNT, MAX_EMBEDDING_VALUE_COUNT / frame_size)
    stride = 1 + int(valid_mask.sum() / max_frame_count)
    subset_mask = valid_mask & (np.cumsum(valid_mask) % stride == 0)
    subset = concatenate_blocks(_iter_selected_rows(source, subset_mask, columns={}))
    embedding = FrameEmbedding(subset["frames"])
    valid_blocks = _iter_selected_rows(source, valid_mask, columns={})
    return np.concatenate([embedding(block["frames"]) for block in valid_blocks], dtype=float)


def _estimate_sensor_pose(
    source: Source, model: Model, tracks: MotionCapture, capture_times: np.ndarray
) -> RigidTransform | None:
    """Register the captured points to those that `model` infers, or return None if too few."""
    model_points = model.spec.space.point_columns
    capture_points = tracks.space.point_columns
    common_names = [name for name in model_points if name in capture_points]
    if not common_names:
        return None
    blocks = Inference(model, backend="cpu", samples=2).iter_chunks(source)
    poses = np.concatenate([block["mean"].reshape(len(block["mean"]), -1) for block in blocks])
    targets = tracks.interpolate_values(capture_times)
    inferred = poses[:, [model_points[name] for name in common_names]].reshape(-1, 3)
    captured = targets[:, [capture_points[name] for name in common_names]].reshape(-1, 3)
    finite_mask = np.isfinite(inferred + captured).all(axis=1)
    if finite_mask.sum() < MIN_REGISTRATION_POINT_COUNT:
        return None
    sensor_pose = estimate_rigid_transform(captured[finite_mask], inferred[finite_mask])
    error_mm = 1e3 * sensor_pose.compute_rms_error(captured[finite_mask], inferred[finite_mask])
    logger.info(
        "The sensor is at %s m, estimated from the model's poses with an RMS error of %.0f mm",
        ", ".join(f"{coordinate:.3f}" for coordinate in sensor_pose.position),
        error_mm,
    )
    return sensor_pose


def _log_rig_settings(sensor_pose: RigidTransform) -> None:
    """Log the lines of a rig file that publish the stream in the capture's coordinates."""
    logger.info("To publish in the capture's coordinates, add to the stream's table in a rig:")
    logger.info("position = %s", (sensor_pose.position.round(4) + 0.0).tolist())
    logger.info("orientation = %s", (sensor_pose.compute_quaternion().round(5) + 0.0).tolist())


def _iter_selected_rows(source: Source, row_mask: np.ndarray, columns: Block) -> Iterator[Block]:
    """Yield the frames where `row_mask` is true, with the same rows of each array in `columns`."""
    start_row = 0
    for block in source.iter_blocks():
        rows = slice(start_row, start_row + len(block["frames"]))
        start_row = rows.stop
        block_mask = row_mask[rows]
        if block_mask.any():
            selected = {name: column[rows][block_mask] for name, column in columns.items()}
            yield {"frames": block["frames"][block_mask], **selected}
