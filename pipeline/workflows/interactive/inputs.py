"""Converting arrays, tensors and data frames in memory to the inputs of the workflows."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from vlip.drivers.arrays.named_arrays import ArraySource

logger = logging.getLogger(__name__)

type PairSources = ArraySource | Sequence[ArraySource]

LABEL_DTYPE_KINDS = "bSU"
INTEGER_DTYPE_KINDS = "iu"


def is_array_like(value: object) -> bool:
    """Return whether `value` holds one array, and is neither a path nor a mapping of arrays."""
    is_mapping = hasattr(value, "keys") and not hasattr(value, "to_numpy")  # pandas has both
    return not (value is None or is_mapping or isinstance(value, str | Path))


def convert_to_array(value: Any, keyword: str) -> np.ndarray:
    """Return a list, a torch tensor or a pandas object as an array. Errors name `keyword`."""
    if hasattr(value, "detach"):
        value = value.detach().cpu()
    try:
        array = np.asarray(value)
        if array.dtype == object:  # pandas stores strings, and columns of mixed types, so
            array = np.array(array.tolist())
    except ValueError as error:
        raise ValueError(f"the rows of `{keyword}=` must all have the same shape") from error
    return array


def get_column_names(value: Any) -> list[str] | None:
    """Return the names of a pandas data frame's columns or of a series, if they are strings."""
    names = list(getattr(value, "columns", [getattr(value, "name", None)]))
    return names if all(isinstance(name, str) for name in names) else None


def convert_data_frame(source: Any) -> Any:
    """Return a pandas object as an array, since it would be read as a mapping of its columns."""
    return convert_to_array(source, "frames") if hasattr(source, "to_numpy") else source


def select_frame_sources(pairs: PairSources | None, frames: ArrayLike | None) -> Any:
    """Return whichever of these two arguments of `fit` is set."""
    if frames is not None and pairs is not None:
        raise ValueError("pass the frames as `frames=` or in `pairs=`, not both")
    return pairs if frames is None else frames


def build_pairs(
    frames: Any,
    targets: ArrayLike | None,
    *,
    labels: ArrayLike | None = None,
    names: Sequence[str] | None = None,
    units: Sequence[str] | str | None = None,
    is_classification: bool | None = None,
) -> PairSources | None:
    """Return a mapping of `frames` and their ground truth, or `frames` itself if there is none.

    Args:
        frames: An array of N frames, or a mapping with `frames` and such arrays as `times`.
        targets: The N true values. Strings and booleans are class labels.
        labels: The N true classes.
        names: The name of each target or class. By default those of a data frame's columns.
        units: The unit of each target.
        is_classification: Whether the model predicts classes, if there is a model yet.
    """
    if targets is None and labels is None:
        if names is not None or units is not None:
            raise ValueError("`names=` and `units=` describe `targets=`; pass that array too")
        if is_array_like(frames) and not isinstance(frames, list | tuple):
            raise ValueError(
                "an array of frames needs `targets=` or `labels=`; to learn from frames alone, "
                "pass them as `unlabelled=`"
            )
        return frames
    if targets is not None and labels is not None:
        raise ValueError("pass `targets=` for continuous values or `labels=` for classes, not both")
    truth = labels if targets is None else targets
    keyword = "labels" if targets is None else "targets"
    if not is_array_like(truth):
        raise ValueError(
            f"`{keyword}=` must be an array with a row for each frame; got {type(truth).__name__}, "
            "so pass several files of pairs as one list"
        )
    if is_array_like(frames):
        arrays = {"frames": convert_to_array(frames, "frames")}
    elif isinstance(frames, Mapping):
        arrays = dict(frames)
    else:
        raise ValueError(f"with `{keyword}=`, the frames must be an array; got {frames!r}")

    values = convert_to_array(truth, keyword)
    if is_classification is None:
        is_classification = targets is None or _detect_labels(values)
    if names is None and not is_classification:
        names = get_column_names(truth)
    arrays.pop("targets" if is_classification else "labels", None)
    arrays["labels" if is_classification else "targets"] = values
    metadata = {"names": names, "units": units}
    return arrays | {key: np.asarray(value) for key, value in metadata.items() if value is not None}


def _detect_labels(targets: np.ndarray) -> bool:
    """Return whether `targets` can only be classes, and log a warning if they may be."""
    is_one_column = targets.ndim > 0 and targets.size == len(targets)
    if is_one_column and targets.dtype.kind in INTEGER_DTYPE_KINDS:
        logger.warning(
            "The integers in `targets=` are read as a continuous value; if they are classes, pass "
            "them as `labels=`"
        )
    return is_one_column and targets.dtype.kind in LABEL_DTYPE_KINDS
