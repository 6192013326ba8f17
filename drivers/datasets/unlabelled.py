"""Reading frames that have no labels: an empty scene, or a target at unknown poses."""

import logging
import math
from collections.abc import Sequence

import numpy as np

from vlip.drivers.arrays.named_arrays import NamedArrays
from vlip.drivers.arrays.sequences import read_sequence_indices
from vlip.models.core.spaces import FrameSpec
from vlip.models.data.pairs import Pairs

logger = logging.getLogger(__name__)

EMPTY_ARRAY = "empty"  # in a file of pairs, the frames with no target
MAX_FRAME_COUNT = 4096  # of each file; more add nothing
MAX_VALUE_COUNT = 1 << 23


def read_unlabelled_sequences(
    files: Sequence[NamedArrays], frame_spec: FrameSpec, array_name: str = "frames"
) -> list[np.ndarray]:
    """Return runs of consecutive, finite frames. A long file gives a random subset of them.

    Raises:
        ValueError: If a file's frames do not match `frame_spec`, or none of them is finite.
    """
    sequences = []
    for arrays in files:
        row_count = arrays.count_rows(array_name)
        shape, _, dtype = arrays.read_header(array_name)
        if not frame_spec.is_compatible(shape[1:], dtype):
            raise ValueError(
                f"`{array_name}` in {arrays.label} holds {dtype} frames of shape {shape[1:]}, but "
                f"{frame_spec} is expected; use frames from the same sensor"
            )
        sequence_ids: np.ndarray | None = np.zeros(row_count, int)
        if array_name == "frames":
            sequence_ids = read_sequence_indices(arrays, row_count)
        rows = Pairs(arrays.open_table(array_name), np.zeros((row_count, 0)), sequence_ids)
        rows = rows.sample_subset(min(MAX_FRAME_COUNT, MAX_VALUE_COUNT // math.prod(shape[1:]) + 1))
        finite_count = 0
        for chunk in rows.iterate_chunks():
            is_finite = np.isfinite(frame_spec.flatten(chunk.frames)).all(1)
            if is_finite.any():
                sequences.append(chunk.frames[is_finite].astype(frame_spec.dtype))
                finite_count += int(is_finite.sum())
        if not finite_count:
            raise ValueError(f"every frame of {arrays.label} holds NaN or an infinity")
        if finite_count < len(rows):
            logger.warning(
                "Left out %d frames of %s: they hold NaN or an infinity",
                *(len(rows) - finite_count, arrays.label),
            )
    return sequences
