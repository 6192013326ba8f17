"""Building the named arrays that every motion capture reader returns."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import compress
from pathlib import Path

import numpy as np

from vlip.drivers.arrays.name_matching import format_names
from vlip.drivers.arrays.named_arrays import NamedArrays

logger = logging.getLogger(__name__)

MAX_LISTED_NAMES = 40  # in a message
MAX_COUNT_DIGITS = 12


class CaptureArrays(NamedArrays):
    """The arrays of a capture whose system repeats the last known pose of an untracked body.

    Attributes:
        frozen_values: By target name, the values that are repeated throughout. They are gaps in
            `targets`, but can serve as the pose of a sensor that was not moved.
    """

    def __init__(
        self, label: str, entries: Mapping[str, np.ndarray], frozen_values: Mapping[str, float]
    ) -> None:
        super().__init__(label, entries)
        self.frozen_values = frozen_values


def format_labels(names: Sequence[str]) -> str:
    """List the names of markers or topics in a message. The user must choose among them."""
    return format_names(names, MAX_LISTED_NAMES)


def parse_frame_count(cell: str) -> int:
    """Return the count in a header's cell, or 0 if it holds none."""
    return int(cell) if cell.isdecimal() and len(cell) <= MAX_COUNT_DIGITS else 0


def warn_if_truncated(path: Path, frame_count: int, declared_count: int) -> None:
    """Log a warning if a file has fewer frames than its header declares."""
    if frame_count < declared_count:
        logger.warning(
            "%s is truncated: read %d of the %d frames that it declares",
            path,
            frame_count,
            declared_count,
        )


def deduplicate_names(names: Sequence[str]) -> list[str]:
    """Append its occurrence number to each repeated name: `a`, `a #2`, `a #3`."""
    occurrences = Counter[str]()
    unique_names = []
    for name in names:
        occurrences[name] += 1
        unique_names.append(name if occurrences[name] == 1 else f"{name} #{occurrences[name]}")
    return unique_names


def build_marker_arrays(
    path: Path, marker_names: Sequence[str], points: np.ndarray, times: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the arrays for `points`, which are in metres with shape (N, markers, 3).

    A point becomes NaN if any coordinate is not finite, or if all three are 0, which is how some
    systems write a gap.
    """
    is_tracked = np.isfinite(points).all(axis=2) & (points != 0).any(axis=2)
    points = np.where(is_tracked[..., None], points, np.nan)
    names = []
    for marker_name in deduplicate_names(marker_names):
        names += [f"{marker_name}.{axis}" for axis in "xyz"]
    values = points.reshape(len(points), -1)
    return build_track_arrays(path, names, ["m"] * len(names), values, times)


def build_track_arrays(
    path: Path, names: Sequence[str], units: Sequence[str], values: np.ndarray, times: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the arrays of one sequence of targets, whose `values` have shape (N, len(names)).

    Each name is that of an object and a suffix. A warning names the objects that have only gaps.
    """
    is_untracked = np.isnan(values).all(axis=0)
    untracked_names = [name.rpartition(".")[0] for name in compress(names, is_untracked)]
    if untracked_names:
        logger.warning(
            "These are never tracked in %s, so all their rows are gaps: %s",
            path,
            format_names(list(dict.fromkeys(untracked_names))),
        )
    arrays = {
        "targets": values,
        "times": times,
        "sequence": np.zeros(len(values), int),
        "names": np.array(names),
        "units": np.array(units),
    }
    if "rad" in units:
        arrays["periodic"] = arrays["units"] == "rad"
    return arrays
