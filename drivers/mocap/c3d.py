"""Reading C3D files, which most motion capture systems can export."""

import logging
import math
from pathlib import Path

import numpy as np

from vlip.drivers.mocap.c3d_header import BLOCK_BYTES, C3dHeader
from vlip.drivers.mocap.tracks import build_marker_arrays, format_labels, warn_if_truncated
from vlip.drivers.tables.units import get_metres_per_unit
from vlip.models.utils.file_signatures import Content, check_content

logger = logging.getLogger(__name__)

MAX_WORD = 0xFFFF  # the header's counts are unsigned 16-bit integers
VALUES_PER_POINT = 4  # x, y, z and a residual, which is negative in a gap
# Vicon stores these quantities as points, and lists their labels in these parameters.
NON_MARKER_PARAMETERS = ("ANGLES", "FORCES", "MOMENTS", "POWERS", "SCALARS", "REACTIONS")


def read_c3d(path: Path, units: str | None) -> dict[str, np.ndarray]:
    """Read the markers as targets in metres. `units` overrides the file's length unit."""
    check_content(path, [Content.C3D, Content.UNKNOWN], "a C3D file")
    data = np.asarray(np.memmap(path, mode="r"))
    try:
        header = C3dHeader.parse(data)
        rate_hz = header.get_number("POINT:RATE") or header.rate_hz
        if not 0 < rate_hz < math.inf:
            raise ValueError(f"its frame rate is {rate_hz:g} Hz")
        points = _read_points(path, header, data, rate_hz)
    except ValueError as error:
        raise ValueError(f"cannot read {path} as C3D: {error}; export it again") from error
    label_by_index = _find_markers(path, header)
    file_unit = next(iter(header.get_strings("POINT:UNITS")), "")
    points = points[:, list(label_by_index)] * get_metres_per_unit(units or file_unit, path)
    times = np.arange(len(points)) / rate_hz
    return build_marker_arrays(path, list(label_by_index.values()), points, times)


def _find_markers(path: Path, header: C3dHeader) -> dict[int, str]:
    """Return the labels of the points that are markers, by index."""
    labels = header.get_strings("POINT:LABELS")[: header.point_count]
    labels += [""] * (header.point_count - len(labels))
    non_marker_labels = {
        label for name in NON_MARKER_PARAMETERS for label in header.get_strings(f"POINT:{name}")
    }
    labels = [label or f"Point {index + 1}" for index, label in enumerate(labels)]
    markers = {index: label for index, label in enumerate(labels) if label not in non_marker_labels}
    if not markers:
        raise ValueError(f"{path} holds only angles, forces or other outputs; export markers")
    if omitted_labels := [label for label in labels if label in non_marker_labels]:
        logger.warning(
            "Left out the points of %s that are not markers: %s",
            path,
            format_labels(omitted_labels),
        )
    return markers


def _read_points(path: Path, header: C3dHeader, data: np.ndarray, rate_hz: float) -> np.ndarray:
    """Return the points in the file's unit, with shape (frames, points, 3) and NaN in gaps."""
    used_count = header.get_number("POINT:USED") or header.point_count
    if used_count != header.point_count:
        raise ValueError(
            f"its header has {header.point_count} points, but POINT:USED is {used_count:g}"
        )
    if not header.point_count:
        raise ValueError("it holds no markers")
    scale = header.get_number("POINT:SCALE") or header.scale
    if not 0 < abs(scale) < math.inf:
        raise ValueError(f"its POINT:SCALE is {scale:g}")
    is_float = scale < 0
    value_bytes = 4 if is_float else 2
    point_bytes = header.point_count * VALUES_PER_POINT * value_bytes
    frame_bytes = point_bytes + _count_analog_values(header, rate_hz) * value_bytes
    section = data[(header.data_block - 1) * BLOCK_BYTES :]
    frames = section[: len(section) - len(section) % frame_bytes].reshape(-1, frame_bytes)
    point_data = frames[: _count_frames(path, header, frames), :point_bytes]
    decode = header.processor.decode_floats if is_float else header.processor.decode_integers
    values = decode(point_data).reshape(len(point_data), -1, VALUES_PER_POINT)
    with np.errstate(invalid="ignore"):  # a gap may hold a signalling NaN
        points = values[..., :3].astype(float) * (1 if is_float else scale)
    points[values[..., 3] < 0] = np.nan
    return points


def _count_analog_values(header: C3dHeader, rate_hz: float) -> int:
    """Return the analog values in a frame, from the parameters if the header's count overflows."""
    samples_per_frame = round(header.get_number("ANALOG:RATE") / rate_hz)
    value_count = int(header.get_number("ANALOG:USED")) * samples_per_frame
    return value_count if value_count > MAX_WORD else header.analog_value_count


def _count_frames(path: Path, header: C3dHeader, frames: np.ndarray) -> int:
    """Return how many rows of `frames`, which are all bytes to the end of the file, to read."""
    short_count, long_count = _get_declared_frame_counts(header)
    frame_count = long_count or short_count
    # Up to one block at the end is padding. A section of rotations may follow the frames.
    max_padding_rows = BLOCK_BYTES // frames.shape[1]
    has_rotations = header.get_number("ROTATION:USED") > 0
    has_undeclared_data = (
        len(frames) - frame_count > max_padding_rows
        and not has_rotations
        and frames[frame_count:].any()
    )
    is_saturated = not long_count and MAX_WORD in (header.last_frame, short_count)
    has_wrapped = not long_count and has_undeclared_data and len(frames) > MAX_WORD
    if is_saturated and has_rotations:
        raise ValueError(f"it has rotations, and no frame count above {MAX_WORD}")
    if (is_saturated or has_wrapped) and len(frames) >= frame_count:
        frame_count = len(frames) - int(frames[::-1].any(axis=1).argmax())
        logger.warning(
            "%s states no frame count above %d, so its %d frames were counted from its size; check "
            "that none is missing",
            path,
            MAX_WORD,
            frame_count,
        )
    elif has_undeclared_data and frame_count:
        logger.warning(
            "Left out the %d bytes of %s that follow the %d frames that it declares",
            frames[frame_count:].size,
            path,
            frame_count,
        )
    if not frame_count:
        raise ValueError("it declares no frames")
    if not len(frames):
        raise ValueError("it is truncated before the end of its first frame")
    warn_if_truncated(path, len(frames), frame_count)
    return min(frame_count, len(frames))


def _get_declared_frame_counts(header: C3dHeader) -> tuple[int, int]:
    """Return the count in the 16-bit fields, and that in the extended ones or else 0.

    An extended count applies only if the 16-bit one has overflowed. An editor that crops a file
    may leave the extended fields unchanged.
    """
    header_count = (header.last_frame - header.first_frame + 1) % (MAX_WORD + 1)
    parameter_count = int(header.get_number("POINT:FRAMES"))
    short_count = max(header_count, parameter_count if parameter_count <= MAX_WORD else 0)
    extended_counts = [int(header.get_number("POINT:LONG_FRAMES"))]
    if last_frame := _get_frame_number(header, "TRIAL:ACTUAL_END_FIELD"):
        first_frame = _get_frame_number(header, "TRIAL:ACTUAL_START_FIELD") or header.first_frame
        extended_counts.append(last_frame - first_frame + 1)
    if parameter_count > MAX_WORD:  # stored as a float
        extended_counts.append(parameter_count)
    is_saturated = MAX_WORD in (header.last_frame, parameter_count)
    for extended_count in extended_counts:
        is_congruent = extended_count % (MAX_WORD + 1) == short_count
        if extended_count >= max(short_count, 1) and (is_saturated or is_congruent):
            return short_count, extended_count
    return short_count, 0


def _get_frame_number(header: C3dHeader, name: str) -> int:
    """Return a parameter that consists of a low and a high 16-bit word, or 0 if it is missing."""
    words = header.get_numbers(name)[:2]
    return sum(int(word) << (16 * index) for index, word in enumerate(words))
