"""Selecting one frame's posterior from an array, an `Answer` or the results of `infer`."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from vlip.models.core.spaces import MIN_IMAGE_SIDE
from vlip.pipeline.client.answer import Answer
from vlip.pipeline.workflows.interactive.inputs import (
    convert_to_array,
    get_column_names,
    is_array_like,
)
from vlip.pipeline.workflows.interactive.results import InferenceResult


@dataclass(frozen=True, kw_only=True)
class PlotData:
    """One frame's posterior over D targets. What its source does not state is None.

    Attributes:
        samples: Shape (S, D), or (S, height, width) for images.
        names: The name of each target or class.
        units: The unit of each target, or "".
        mean: The posterior mean, or the probability of each class, shape (D,).
        interval: The lower and upper ends of the calibrated intervals, shape (2, D).
        level: The nominal coverage of `interval` or of `prediction_set`.
        prediction_set: For a classifier, whether each class is in the conformal set, shape (D,).
        periods: The period of each circular target, by its index.
        status: The frame's status.
    """

    samples: np.ndarray
    names: list[str]
    units: list[str]
    mean: np.ndarray | None = None
    interval: np.ndarray | None = None
    level: float | None = None
    prediction_set: np.ndarray | None = None
    periods: Mapping[int, float] = field(default_factory=dict)
    status: str | None = None


def select_plot_data(source: Any, index: int | None) -> PlotData:
    """Return the posterior in `source`, or that of its frame `index` if it has several."""
    if isinstance(source, Answer):
        data = _read_answer(source)
    elif is_array_like(source):
        data = _read_array(source, index)
    elif isinstance(source, Mapping) and "samples" in source:
        data = _read_results(source, index)
    else:
        raise ValueError(
            "`samples=` must be an array, an Answer, or a mapping with `samples` as from `infer`; "
            f"got {type(source).__name__}"
        )
    is_finite = np.isfinite(data.samples).all(axis=tuple(range(1, data.samples.ndim)))
    if not is_finite.any():
        cause = f", as the frame's status is {data.status}" if data.status else ""
        raise ValueError(f"`samples=` holds no finite sample{cause}")
    return replace(data, samples=data.samples[is_finite])


def _read_answer(answer: Answer) -> PlotData:
    samples = answer.samples
    if samples is None or not _has_images(samples):
        samples = answer.get_pose_samples()
    has_interval = answer.lower is not None and answer.upper is not None
    return PlotData(
        samples=samples,
        names=list(answer.names),
        units=list(answer.units),
        mean=answer.value,
        interval=np.array([answer.lower, answer.upper]) if has_interval else None,
        level=answer.level,
        prediction_set=answer.prediction_set,
        periods={answer.names.index(name): period for name, period in answer.periods.items()},
        status=answer.status,
    )


def _read_array(source: Any, index: int | None) -> PlotData:
    samples = convert_to_array(source, "samples")
    if samples.dtype.kind not in "fiub" or not 1 <= samples.ndim <= 3:
        raise ValueError(
            "`samples=` must be real numbers of shape (S,), (S, targets) or (frames, S, targets); "
            f"got {samples.dtype} {samples.shape}"
        )
    if samples.ndim == 3:
        samples = samples[check_frame_index(index, len(samples))]
    if samples.ndim == 1:
        samples = samples[:, None]
    target_count = samples.shape[1]
    return PlotData(
        samples=samples.astype(float),
        names=get_column_names(source) or [f"target[{column}]" for column in range(target_count)],
        units=[""] * target_count,
    )


def _read_results(results: Mapping[str, Any], index: int | None) -> PlotData:
    if "status" not in results:
        return _read_array(results["samples"], index)
    statuses = np.asarray(results["status"])
    row = check_frame_index(index, len(statuses)) if statuses.ndim else ()

    def read_row(name: str) -> np.ndarray | None:
        return np.ravel(results[name][row]) if name in results else None

    samples = np.asarray(results["samples"][row])
    lower = read_row("lower")
    data = PlotData(
        samples=samples if _has_images(samples) else samples.reshape(len(samples), -1),
        names=list(map(str, results["names"])),
        units=list(map(str, results["units"])),
        mean=read_row("mean"),
        interval=None if lower is None else np.array([lower, read_row("upper")]),
        prediction_set=read_row("prediction_set"),
        status=str(statuses[row]),
    )
    if not isinstance(results, InferenceResult):
        return data
    space = results.space
    if not space.is_image and not space.pixel_m:  # such as a long trajectory
        data = replace(data, samples=samples.reshape(len(samples), -1))
    periods = {column: float(space.periods[column]) for column in space.circular_indices}
    return replace(data, level=results.level, periods=periods)


def _has_images(samples: np.ndarray) -> bool:
    return samples.ndim == 3 and min(samples.shape[1:]) >= MIN_IMAGE_SIDE


def check_frame_index(index: int | None, frame_count: int, keyword: str = "samples") -> int:
    """Return `index`, or raise `ValueError` unless it selects one of the frames of `keyword`."""
    if index is None and frame_count == 1:
        return 0
    if index is None or not -frame_count <= index < frame_count:
        raise ValueError(
            f"`{keyword}=` holds {frame_count} frames; select one with `index=`, from 0 to "
            f"{frame_count - 1}"
        )
    return index
