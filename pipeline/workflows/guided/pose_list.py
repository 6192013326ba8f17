"""The poses that `collect` prompts for: read from a table, or proposed from their bounds."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vlip.drivers.arrays.chunked_arrays import ChunkedArrays
from vlip.drivers.arrays.named_arrays import ArraySource
from vlip.drivers.arrays.targets import read_target_metadata, read_target_names
from vlip.drivers.arrays.units import LENGTH, get_si_scale, round_down_to_step, split_unit_suffix
from vlip.drivers.formats import FileFormat, detect_format, open_named_arrays
from vlip.drivers.tables.column_names import parse_heading
from vlip.drivers.tables.column_rules import ColumnOption
from vlip.drivers.tables.delimited import read_lines
from vlip.drivers.tables.header import find_header
from vlip.drivers.tables.plain_table import TableHints
from vlip.pipeline.workflows.guided.pose_design import build_design

MAX_PROMPT_TARGETS = 24
MAX_PROPOSED_POSES = 1000
MIN_LEVEL_COUNT = 20  # of a target whose step is not given
TARGET_METADATA_NAMES = ("units", "low", "high", "periodic")
NUMBER = r"\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*"
# Matches `0:200`, `0:200mm` and `0:200:25 mm`, and captures the bounds, the step and the unit.
BOUNDS_PATTERN = re.compile(rf"{NUMBER}:{NUMBER}(?::{NUMBER})?([^\d\s:,.=][^:,=]*)?")

type BoundsOption = str | Sequence[str] | Mapping[str, Sequence[float]]


class TargetBounds(NamedTuple):
    """The range of one target in `unit`, and the spacing of its values if that is fixed."""

    name: str
    unit: str
    low: float
    high: float
    step: float | None = None


@dataclass(frozen=True)
class PoseList:
    """Poses in the units in which the user wrote them.

    Attributes:
        names: The name of each target.
        units: The user's unit for each target, or "".
        values: One pose in each row.
        scales: The factor from each target's `units` to the unit in which it is stored.
        metadata: The stored `units`, and any declared `low`, `high` and `periodic`.
    """

    names: Sequence[str]
    units: Sequence[str]
    values: np.ndarray
    scales: np.ndarray
    metadata: Mapping[str, Any] = field(default_factory=dict)

    def get_stored_pose(self, index: int) -> np.ndarray:
        """Return the pose at `index` in the stored units."""
        return self.values[index] * self.scales.reshape(self.values.shape[1:])

    def format_pose(self, index: int) -> str:
        """Return the pose at `index` as text, such as `x 35 mm, angle -10 deg`."""
        targets = list(zip(self.names, np.ravel(self.values[index]), self.units, strict=True))
        return ", ".join(
            f"{name} unlabelled" if np.isnan(value) else f"{name} {value:g} {unit}".strip()
            for name, value, unit in targets[:MAX_PROMPT_TARGETS]
        )

    def to_table(self) -> ChunkedArrays:
        """Return the poses in the user's units, for `save_csv`."""
        return ChunkedArrays([{"targets": self.values}], {"names": self.names, "units": self.units})


def build_pose_list(
    poses: ArraySource | None,
    bounds: BoundsOption | None,
    pose_count: int | None,
    seed: int,
    column: ColumnOption,
) -> PoseList:
    """Return the rows of `poses`, or `pose_count` poses within `bounds` or the range of `poses`."""
    if (poses is None) == (not bounds):
        raise ValueError("give either a file of poses or `bounds=`, as in `bounds='x=0:200mm'`")
    if pose_count is None:
        if poses is None:
            raise ValueError("`bounds=` needs the number of poses, as in `propose=30`")
        return _read_pose_list(poses, column)
    if not 2 <= pose_count <= MAX_PROPOSED_POSES:
        raise ValueError(f"`propose=` must be from 2 to {MAX_PROPOSED_POSES}; got {pose_count}")
    if poses is not None:
        examples = _read_pose_list(poses, column)
        values = _propose_values(_find_bounds(examples), pose_count, seed)
        return replace(examples, values=values.reshape(-1, *examples.values.shape[1:]))
    targets = _parse_bounds(bounds or ())
    units = [target.unit for target in targets]
    stored_units = ["m" if get_si_scale(unit, LENGTH) else unit for unit in units]
    return PoseList(
        names=[target.name for target in targets],
        units=units,
        values=_propose_values(targets, pose_count, seed),
        scales=np.array([get_si_scale(unit, LENGTH) or 1.0 for unit in units]),
        metadata={"units": stored_units},
    )


def _read_pose_list(poses: ArraySource, column: ColumnOption) -> PoseList:
    arrays = open_named_arrays(poses, "targets", TableHints(forced_role="targets"), column=column)
    names = read_target_names(arrays)
    units = [target.unit for target in read_target_metadata(arrays)]
    scales = np.ones(len(names))
    if isinstance(poses, str | Path) and detect_format(poses) is FileFormat.TABLE:
        header_units = _read_header_units(Path(poses))
        for index, name in enumerate(names):  # the table's reader has converted lengths to metres
            scale = get_si_scale(header_units.get(name, ""), LENGTH)
            if scale and units[index] == "m":
                units[index] = header_units[name]
                scales[index] = scale
    targets = arrays["targets"]
    metadata = {key: arrays[key] for key in TARGET_METADATA_NAMES if key in arrays}
    return PoseList(names, units, targets / scales.reshape(targets.shape[1:]), scales, metadata)


def _read_header_units(path: Path) -> dict[str, str]:
    """Return the unit that the header of a table states for each name."""
    try:
        headings = find_header(path, read_lines(path)).headings
    except ValueError:  # an export of motion capture has a header of its own form
        return {}
    return dict(map(_split_heading, headings))


def _split_heading(heading: str) -> tuple[str, str]:
    """Split `x (mm)` or `x_mm` into the name and the unit."""
    _, name, unit = parse_heading(0, heading.strip())
    return (name, unit) if unit else split_unit_suffix(name)


def _find_bounds(examples: PoseList) -> list[TargetBounds]:
    """Return each target's declared bounds, or else its extremes in `examples`."""
    values = examples.values.reshape(len(examples.values), -1)
    extremes = {"low": np.fmin.reduce(values), "high": np.fmax.reduce(values)}
    for key, extreme in extremes.items():
        declared = np.broadcast_to(examples.metadata.get(key, np.nan), examples.values.shape[1:])
        np.copyto(extreme, declared.ravel(), where=np.isfinite(declared).ravel())
    return list(map(TargetBounds, examples.names, examples.units, *extremes.values()))


def _parse_bounds(bounds: BoundsOption) -> list[TargetBounds]:
    if isinstance(bounds, Mapping):
        bounds = [f"{name}={':'.join(map(str, limits))}" for name, limits in bounds.items()]
    targets: list[TargetBounds] = []
    for item in (bounds if isinstance(bounds, str) else ",".join(bounds)).split(","):
        heading, _, limits = item.partition("=")
        name, unit = _split_heading(heading)
        match = BOUNDS_PATTERN.fullmatch(limits)
        if not name or not match or any(name == target.name for target in targets):
            raise ValueError(
                "`bounds=` takes NAME=LOW:HIGH or NAME=LOW:HIGH:STEP with any unit at the end, "
                f"once for each target, such as x=0:200mm; got {item!r}"
            )
        step = float(match[3]) if match[3] else None
        unit = (match[4] or unit).strip()
        targets.append(TargetBounds(name, unit, float(match[1]), float(match[2]), step))
    return targets


def _propose_values(targets: Sequence[TargetBounds], pose_count: int, seed: int) -> np.ndarray:
    """Return (pose_count, targets) values, each of which is a bound or a round number."""
    if len(targets) > MAX_PROMPT_TARGETS:
        raise ValueError(
            f"`propose=` takes at most {MAX_PROMPT_TARGETS} targets; got {len(targets)}"
        )
    for name, _, low, high, step in targets:
        if not 0 < high - low < math.inf:
            raise ValueError(
                f"the lower bound of {name} must be below its upper bound; got {low:g} and {high:g}"
            )
        if step is not None and not 0 < step <= high - low:
            raise ValueError(
                f"the step of {name} must be above 0 and at most {high - low:g}; got {step:g}"
            )
    design = build_design(pose_count, len(targets), seed)
    values = np.column_stack(list(map(_round_to_levels, targets, design.T)))
    return np.strings.mod("%.12g", values + 0.0).astype(float)  # 0.3, not 0.30000000000000004


def _round_to_levels(target: TargetBounds, fractions: np.ndarray) -> np.ndarray:
    """Map `fractions` from 0 to 1 to values of `target` that a person can set."""
    span = target.high - target.low
    if target.step:  # each level gets an equal share of the poses
        level_count = math.floor(round(span / target.step, 9)) + 1
        return target.low + target.step * np.minimum(fractions * level_count // 1, level_count - 1)
    step = round_down_to_step(span / max(len(fractions), MIN_LEVEL_COUNT))
    values = step * np.round((target.low + span * fractions) / step)
    return values.clip(target.low, target.high)
