"""Reading the CSV exports of Vicon: Nexus's "Trajectories", and Tracker's "Objects".

A file is a series of sections. Each has a title, a rate in hertz, a row of object names, a row of
headings that starts with `Frame,Sub Frame`, a row of units, and the data.
"""

import logging
import math
import re
from collections.abc import Iterator
from itertools import chain, groupby, islice, zip_longest
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vlip.drivers.mocap.tracks import build_track_arrays, deduplicate_names, format_labels
from vlip.drivers.tables.cells import count_columns, is_number, parse_number
from vlip.drivers.tables.delimited import Line
from vlip.drivers.tables.number_parser import read_numbers
from vlip.drivers.tables.truncation import drop_truncated_line
from vlip.drivers.tables.units import get_metres_per_unit

logger = logging.getLogger(__name__)

READABLE_TITLES = ("trajectories", "objects")
KNOWN_TITLES = (*READABLE_TITLES, "devices", "events", "joints", "model outputs", "segments")
TIMING_HEADINGS = ["frame", "sub frame"]
HEADER_LINE_COUNT = 5
# Tracker prefixes an object's name with the quantity, as in `Global Angle (Quaternion) pen:pen`.
QUANTITY_PREFIX_PATTERN = re.compile(r"^Global Angle (\([^)]*\) )?")
RADIANS_PER_UNIT = {"rad": 1, "deg": math.pi / 180}


class Column(NamedTuple):
    """A target's index in the table, its suffix and SI unit, and the factor that converts to it."""

    column_index: int
    suffix: str
    unit: str
    scale: float


def is_vicon(first_lines: list[Line]) -> bool:
    """Return whether a table's first lines are the header of a Vicon export."""
    if any(map(_is_heading_row, first_lines[1:])):
        return True
    # Many events may precede the first headings, and a truncated file may have none.
    rate_indices = [index for index, line in enumerate(first_lines) if _is_single_number(line)]
    return rate_indices == [1] and first_lines[0].cells[0].lower() in KNOWN_TITLES


def read_vicon(path: Path, lines: Iterator[Line], units: str | None) -> dict[str, np.ndarray]:
    """Read the first section of markers or objects as targets in metres and radians.

    `units` overrides the file's length unit. A warning names the other sections.
    """
    arrays = None
    omitted_titles = []
    for title, section_lines in _split_sections(drop_truncated_line(path, lines)):
        if arrays is None and title.lower() in READABLE_TITLES:
            arrays = _read_section(path, section_lines, units)
        elif title:
            omitted_titles.append(title)
    if arrays is None:
        raise ValueError(
            f"{path} is a Vicon export with no Trajectories or Objects section (it has "
            f"{format_labels(omitted_titles) or 'no section title'}); export one of those, or C3D"
        )
    if omitted_titles:
        logger.warning("Left out these sections of %s: %s", path, format_labels(omitted_titles))
    return arrays


def _is_title(line: Line) -> bool:
    return line.get_cell(0)[:1].isalpha() and count_columns(line.cells) == 1


def _is_single_number(line: Line) -> bool:
    return count_columns(line.cells) == 1 and is_number(line.cells[0])


def _is_heading_row(line: Line) -> bool:
    return [cell.lower() for cell in line.cells[: len(TIMING_HEADINGS)]] == TIMING_HEADINGS


def _split_sections(lines: Iterator[Line]) -> Iterator[tuple[str, Iterator[Line]]]:
    """Yield each section's title, which is "" before the first, and its lines from the title on."""
    section_key = (0, "")

    def get_section_key(line: Line) -> tuple[int, str]:
        nonlocal section_key
        if _is_title(line):
            section_key = (line.line_number, line.cells[0])
        return section_key

    for (_, title), section_lines in groupby(lines, get_section_key):
        yield title, section_lines


def _read_section(path: Path, lines: Iterator[Line], units: str | None) -> dict[str, np.ndarray]:
    header = list(islice(lines, HEADER_LINE_COUNT))
    if len(header) < HEADER_LINE_COUNT or not _is_heading_row(header[3]):
        raise ValueError(
            f"{path} lacks Vicon's rows of rate, names, headings and units; export it again"
        )
    _, rate_line, name_line, heading_line, unit_line = header
    rate_hz = parse_number(rate_line.cells[0]) if is_number(rate_line.cells[0]) else math.nan
    if not 0 < rate_hz < math.inf:
        raise ValueError(
            f"line {rate_line.line_number} of {path} must hold Vicon's frame rate; got "
            f"{rate_line.cells[0]!r}"
        )
    unit_cells = unit_line.cells
    if unit_cells[0][:1].isdigit():  # the row of units was removed, so this is the first frame
        lines = chain([unit_line], lines)
        unit_cells = []
    objects = _find_objects(path, name_line.cells, heading_line.cells, unit_cells, units)
    column_count = len(heading_line.cells)
    table = read_numbers(path, lines, range(column_count), column_count, is_comma_decimal=True)
    frame_numbers = table[:, 0]
    if not (np.diff(frame_numbers) > 0).all():
        raise ValueError(f"the frame numbers of {path} do not increase; export it again")

    target_names = []
    target_units = []
    tracks = []
    for name, columns in objects.items():
        values = np.column_stack([table[:, c.column_index] * c.scale for c in columns])
        is_tracked = np.isfinite(values).all(axis=1) & values[:, :3].any(axis=1)
        tracks.append(np.where(is_tracked[:, None], values, np.nan))
        target_names += [f"{name}.{column.suffix}" for column in columns]
        target_units += [column.unit for column in columns]
    times = (frame_numbers - frame_numbers[0]) / rate_hz
    return build_track_arrays(path, target_names, target_units, np.hstack(tracks), times)


def _find_objects(
    path: Path, names: list[str], headings: list[str], unit_cells: list[str], units: str | None
) -> dict[str, list[Column]]:
    """Return each object's columns, position first. A name is only above the first of them."""
    groups: list[tuple[str, dict[str, tuple[int, str]]]] = []
    cells = enumerate(zip_longest(names, headings, unit_cells, fillvalue=""))
    for index, (name, heading, unit) in islice(cells, len(TIMING_HEADINGS), None):
        if name or not groups or heading.upper() in groups[-1][1]:
            groups.append((QUANTITY_PREFIX_PATTERN.sub("", name) or "Unnamed", {}))
        if heading:
            groups[-1][1][heading.upper()] = (index, unit)

    object_names = []
    object_columns = []
    omitted_headings = []
    for name, entry_by_heading in groups:
        if columns := _select_columns(path, entry_by_heading, units):
            object_names.append(name)
            object_columns.append(columns)
        used_indices = {column.column_index for column in columns}
        omitted_headings += [
            f"{name} {headings[index]}"
            for index, _ in entry_by_heading.values()
            if index not in used_indices
        ]
    if not object_names:
        raise ValueError(f"{path} is a Vicon export with no positions; export X, Y and Z")
    if omitted_headings:
        logger.warning("Left out these columns of %s: %s", path, format_labels(omitted_headings))
    return dict(zip(deduplicate_names(object_names), object_columns, strict=True))


def _select_columns(
    path: Path, entry_by_heading: dict[str, tuple[int, str]], units: str | None
) -> list[Column]:
    """Return the columns of an object's position and rotation, or none if it has no position.

    Each entry is a column's index and unit.
    """
    position_prefix = "T" if "TX" in entry_by_heading else ""
    if not all(position_prefix + axis in entry_by_heading for axis in "XYZ"):
        return []
    columns = []
    for axis in "XYZ":
        index, unit = entry_by_heading[position_prefix + axis]
        columns.append(Column(index, axis.lower(), "m", get_metres_per_unit(units or unit, path)))
    for axis in "XYZW":
        if f"R{axis}" not in entry_by_heading:
            continue
        index, unit = entry_by_heading[f"R{axis}"]
        if "RW" in entry_by_heading:
            columns.append(Column(index, f"q{axis.lower()}", "", 1))
        elif unit.lower() in RADIANS_PER_UNIT:
            columns.append(Column(index, f"r{axis.lower()}", "rad", RADIANS_PER_UNIT[unit.lower()]))
        else:
            raise ValueError(f"the angles of {path} must be in rad or deg; got the unit {unit!r}")
    return columns
