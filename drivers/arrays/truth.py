"""The `targets` of a file as the truth of its frames."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from vlip.drivers.arrays.named_arrays import NamedArrays
from vlip.drivers.arrays.target_conversion import convert_to_space
from vlip.drivers.arrays.targets import build_target_table, read_declared_space, read_target_names
from vlip.drivers.source import Reading, Truth
from vlip.models.core.spaces import TargetSpace
from vlip.models.data.lazy_arrays import LazyArray

logger = logging.getLogger(__name__)

BLOCK_VALUE_COUNT = 1 << 16


def attach_truths(
    readings: Iterator[Reading], arrays: NamedArrays, frame_count: int, space: TargetSpace | None
) -> Iterator[Reading]:
    """Return `readings`, each with its row of `targets` as the pose of `space`.

    Without a `space` of continuous targets, the file's own names and units are kept. Targets that
    cannot be used are left out with a warning, because the frames do not depend on them.
    """
    try:
        if (row_count := arrays.count_rows("targets")) != frame_count:
            raise ValueError(f"there are {row_count} rows of targets for {frame_count} frames")
        if space is None or space.is_categorical:
            space = read_declared_space([arrays], read_target_names(arrays))
        else:
            arrays = convert_to_space(arrays, space)
        table = build_target_table(arrays, space.names)
    except ValueError as error:
        logger.warning("The targets of %s are left out of the topic truth: %s", arrays.label, error)
        return readings
    truths = _iter_truths(table, space)
    return (reading._replace(truth=truth) for reading, truth in zip(readings, truths, strict=False))


def align_truth(
    message: Mapping[str, Any], names: Sequence[str], units: Sequence[str]
) -> np.ndarray:
    """Return the value in a `truth` message of each of `names`, or NaN if none has its unit."""
    keys = zip(message["names"], message["units"], strict=True)
    value_by_key = dict(zip(keys, message["value"] or (), strict=False))
    return np.array([value_by_key.get(key) for key in zip(names, units, strict=True)], float)


def _iter_truths(table: LazyArray, space: TargetSpace) -> Iterator[Truth]:
    row_count = table.shape[0]
    block_size = 1 + BLOCK_VALUE_COUNT // len(space)
    for start in range(0, row_count, block_size):
        targets = table[np.arange(start, min(start + block_size, row_count))]
        for pose in space.compute_pose(targets):
            yield Truth.from_array(space.pose_space, pose)
