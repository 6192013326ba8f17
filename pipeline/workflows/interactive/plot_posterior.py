"""`api.plot_posterior`: a figure of one frame's posterior."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from vlip.calibration.conformal import compute_min_pair_count
from vlip.models.utils.extras import require_extra
from vlip.pipeline.client.answer import Answer, format_unknown_target
from vlip.pipeline.workflows.interactive.inputs import convert_to_array
from vlip.pipeline.workflows.interactive.plot_data import (
    PlotData,
    check_frame_index,
    select_plot_data,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DEFAULT_LEVEL = 0.9
MAX_DEFAULT_TARGET_COUNT = 9
MAX_TARGET_COUNT = 24


def plot_posterior(
    samples: ArrayLike | Answer | Mapping[str, Any],
    truth: ArrayLike | Mapping[str, float] | str | None = None,
    *,
    index: int | None = None,
    names: Sequence[str] | None = None,
    units: Sequence[str] | str | None = None,
    targets: Sequence[str | int] | str | None = None,
    level: float | None = None,
) -> "Figure":
    """Draw a corner plot of one frame's posterior, with its mean, its interval and the truth.

    Classes are drawn as bars, and images as their mean, standard deviation and three samples.
    It needs the `report` extra.

    Args:
        samples: The result of `infer`, an `Answer`, or an array (S, targets) or (N, S, targets).
        truth: The true value of each target, or of some by name, or the true class. With `index`,
            it may have a row for each frame.
        index: The frame to draw, if `samples` holds several.
        names: The name of each target, in place of those in `samples`.
        units: The unit of each target, or one for all, in place of those in `samples`.
        targets: The names or indices of the targets to draw. By default the first 9.
        level: The probability in each interval, between quantiles of the samples. By default it is
            the model's calibrated interval, or 0.9 for an array.

    Returns:
        The Matplotlib figure. It is registered with `pyplot`, so a notebook shows it.

    Raises:
        ValueError: If there is no sample, or if an argument does not match the targets.
    """
    require_extra("report", "plot_posterior")
    from vlip.pipeline.workflows.interactive import figures

    data = select_plot_data(samples, index)
    for keyword, labels in (("names", names), ("units", units)):
        if labels is not None:
            data = _replace_labels(data, keyword, labels)
    if data.prediction_set is not None:
        return figures.draw_classes(data, _find_true_class(truth, data.names, index))
    true_values = _read_truth(truth, data, index)
    if data.samples.ndim == 3:
        return figures.draw_images(data, true_values)
    columns = _select_columns(targets, data.names)
    data, true_values = _unwrap_angles(data, true_values)
    if data.interval is None or level not in (None, data.level):
        level = DEFAULT_LEVEL if level is None else level
        compute_min_pair_count(level)  # raises for a level that is not a probability
        interval = np.quantile(data.samples, [(1 - level) / 2, (1 + level) / 2], axis=0)
        data = replace(data, interval=interval, level=level)
    return figures.draw_corner_plot(data, true_values, columns)


def _replace_labels(data: PlotData, keyword: str, labels: Sequence[str] | str) -> PlotData:
    count = len(data.names)
    if isinstance(labels, str):
        labels = [labels] * (count if keyword == "units" else 1)
    if len(labels) != count:
        raise ValueError(f"`{keyword}=` has {len(labels)} items for {count} targets")
    changes: dict[str, Any] = {keyword: list(map(str, labels))}
    return replace(data, **changes)


def _find_column(target: str | int, names: Sequence[str]) -> int:
    if isinstance(target, str) and target in names:
        return names.index(target)
    if isinstance(target, str) or not 0 <= target < len(names):
        raise ValueError(format_unknown_target(str(target), names))
    return int(target)


def _select_columns(targets: Sequence[str | int] | str | None, names: Sequence[str]) -> list[int]:
    if targets is None:
        return list(range(min(len(names), MAX_DEFAULT_TARGET_COUNT)))
    if isinstance(targets, str):
        targets = [targets]
    if not 1 <= len(targets) <= MAX_TARGET_COUNT:
        raise ValueError(f"`targets=` must name 1 to {MAX_TARGET_COUNT}; got {len(targets)}")
    if any(isinstance(target, float | np.floating | np.ndarray) for target in targets):
        raise ValueError("`targets=` takes names or indices; pass the true values as `truth=`")
    return [_find_column(target, names) for target in targets]


def _find_true_class(truth: Any, names: Sequence[str], index: int | None) -> int | None:
    if truth is None:
        return None
    labels = convert_to_array(truth, "truth").ravel()
    if len(labels) != 1 and index is None:
        raise ValueError(f"`truth=` must be one class; got {len(labels)} values")
    return _find_column(labels[index if len(labels) > 1 else 0].item(), names)


def _read_truth(truth: Any, data: PlotData, index: int | None) -> np.ndarray:
    """Return the truth in the shape of one sample, with NaN where it is unknown."""
    true_values = np.full(data.samples.shape[1:], np.nan)
    if hasattr(truth, "columns"):  # a data frame has a row for each frame
        truth = truth.iloc[0 if len(truth) == 1 else check_frame_index(index, len(truth), "truth")]
    keys = set(truth.keys()) if hasattr(truth, "keys") else set()  # a series has them too
    if isinstance(truth, Mapping) or keys.intersection(data.names):
        for name, value in truth.items():
            true_values.flat[_find_column(name, data.names)] = value
    elif truth is not None:
        values = convert_to_array(truth, "truth")
        if values.size != true_values.size and index is not None and values.ndim:
            values = values[index] if -len(values) <= index < len(values) else values
        if values.size != true_values.size:
            raise ValueError(
                f"`truth=` must have one value for each of {true_values.size} targets; got the "
                f"shape {values.shape}"
            )
        true_values.flat = values.ravel()
    return true_values


def _unwrap_angles(data: PlotData, truth: np.ndarray) -> tuple[PlotData, np.ndarray]:
    """Move each circular value to within half a period of the mean, as its interval is."""
    mean = data.samples.mean(axis=0) if data.mean is None else data.mean
    values = np.vstack([truth, data.samples])
    for column, period in data.periods.items():
        values[:, column] -= period * np.rint((values[:, column] - mean[column]) / period)
    return replace(data, samples=values[1:], mean=mean), values[0]
