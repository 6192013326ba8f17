"""`api.log_prob`: the log density of targets under the posterior of each frame."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from vlip.drivers.arrays.class_labels import build_class_table
from vlip.drivers.arrays.named_arrays import ArraySource, NamedArrays
from vlip.drivers.arrays.target_conversion import convert_to_space
from vlip.drivers.arrays.targets import build_target_table
from vlip.drivers.formats import open_named_arrays
from vlip.drivers.source import Source
from vlip.drivers.tables.column_rules import ColumnOption
from vlip.models.core.spaces import TargetSpace
from vlip.models.core.task import Task
from vlip.models.deployment.model_file import Model
from vlip.models.utils.extras import require_extra
from vlip.pipeline.backends import ExecutorSpec, open_executor
from vlip.pipeline.inference.nodes import InferenceNode, create_noise_source
from vlip.pipeline.inference.results import Job
from vlip.pipeline.workflows.interactive.frames import open_model_input
from vlip.pipeline.workflows.interactive.inputs import (
    convert_to_array,
    get_column_names,
    is_array_like,
)

MAX_BLOCK_FRAME_COUNT = 64
MAX_BLOCK_VALUE_COUNT = 1 << 22  # in the targets of one block
SUPPORTED_LEVEL = 0.5  # by every calibration; the density does not depend on the level


class StepBlock(NamedTuple):
    """The steps of those frames in a block that have a pose.

    Attributes:
        rows: The index of each frame in the source, shape (N,).
        frames: The inputs of the model's graph, after any correction, shape (N, *real shape).
        states: The graph's state before each frame, shape (N, state size).
        means: The posterior means, or the probabilities of the classes, shape (N, D).
    """

    rows: np.ndarray
    frames: np.ndarray
    states: np.ndarray
    means: np.ndarray


def log_prob(
    model: str | Path | Model | None,
    frames: ArraySource | ArrayLike,
    targets: ArrayLike | None = None,
    *,
    sensor: str | None = None,
    profile: str | Path | None = None,
    column: ColumnOption = None,
    seed: int = 0,
) -> np.ndarray:
    """Return the log density of `targets` under the calibrated posterior that `infer` samples.

    The density is in the targets' own units, in nats. For classes it is the log probability.
    How it is computed depends on the model:

    - With a few targets it is exact. An angle needs a numerical integral.
    - With many targets, as for the radar, or with `decoder="vitamin"`, it is an estimate from 256
      importance samples, which tends to be too low far from the posterior's mass.
    - For images and imputed frames it is an estimate of a lower bound. For a silhouette that is
      on the probability of its binary pixels.

    `infer` clips a sample that lies beyond a bound. This is the density of the other samples,
    normalised by their estimated fraction, so it integrates to 1 within the bounds.

    Args:
        model: A model or its path. None selects the shipped model of `sensor` or of the frames.
        frames: One frame or N frames, in any form that `infer` takes.
        targets: Values in the model's order and units, or class labels. For one frame, any array
            of them, such as a grid. For N frames: one for all, (N, ...) for one each, (N, S, ...)
            for S each, or (1, S, ...) for the same S. By default they are read from `frames`.
        sensor: The name of the built-in sensor whose shipped model is used.
        profile: The hardware settings of `sensor`: a TOML file, a recording, or the name of a
            shipped profile.
        column: The roles of a table's columns, as "NAME=ROLE" or by name; see `docs/files.md`.
        seed: The random seed of the estimates.

    Returns:
        One value for each pair of a frame and its targets. It is −inf where no sample can lie, as
        outside the bounds, and NaN if the frame has no pose or a target is NaN.

    Raises:
        ValueError: If the shapes do not match, or if the model has no such density.
    """
    model, source, is_single_frame = open_model_input(
        frames, sensor=sensor, profile=profile, model=model, column=column
    )
    _check_has_density(model)
    space = model.spec.space
    if targets is None:
        values = _read_stored_targets(frames, space, column)
    elif space.is_categorical:
        values = _encode_labels(convert_to_array(targets, "targets"), space)
    else:
        values = _flatten_targets(targets, space)

    frame_count = source.frame_count or sum(1 for _ in source.iter_readings())
    if is_single_frame or values.ndim == 1 or (frame_count == 1 and len(values) > 1):
        values = values[None]
        drops_frame_axis = is_single_frame or values.ndim > 2
    elif len(values) in (1, frame_count):
        drops_frame_axis = False
    else:
        raise ValueError(
            f"`targets=` has {len(values)} rows for {frame_count} frames; pass a row for each "
            "frame, or targets[None] to pair every row with every frame"
        )
    shape = values.shape[1:-1] if drops_frame_axis else (frame_count, *values.shape[1:-1])
    values = values.reshape(len(values), math.prod(values.shape[1:-1]), len(space))
    values = np.broadcast_to(values, (frame_count, *values.shape[1:]))
    return _compute_log_density(model, source, values, seed).reshape(shape)[()]


def _check_has_density(model: Model) -> None:
    spec = model.spec
    if spec.task is Task.IMAGE_PRIOR:
        raise ValueError("an image prior has no posterior; pass a `model=` fitted to frames")
    if spec.history_length > 1 and spec.task not in (Task.REGRESSION, Task.CLASSIFICATION):
        raise ValueError("a model of images has a density only with `history=1`; fit one so")


def _read_stored_targets(frames: Any, space: TargetSpace, column: ColumnOption) -> np.ndarray:
    """Return the `targets` or the one-hot `labels` (N, D) of a file or a mapping."""
    if is_array_like(frames):
        raise ValueError("an array of frames holds no targets; pass `targets=` too")
    return _read_table(open_named_arrays(frames, "frames", column=column), space)


def _read_table(arrays: NamedArrays, space: TargetSpace) -> np.ndarray:
    if space.is_categorical:
        return build_class_table(arrays, space.names)[np.arange(arrays.count_rows("frames"))]
    table = build_target_table(convert_to_space(arrays, space), space.names, require_all=True)
    return table[np.arange(table.shape[0])]


def _encode_labels(labels: np.ndarray, space: TargetSpace) -> np.ndarray:
    """Return one-hot rows (..., classes) for the names or indices in `labels` (...)."""
    arrays = NamedArrays("`targets=`", {"labels": labels, "frames": np.zeros(labels.size)})
    return _read_table(arrays, space).reshape(*labels.shape, len(space))


def _flatten_targets(targets: ArrayLike, space: TargetSpace) -> np.ndarray:
    """Return `targets` (..., *space.shape) as (..., D). A data frame is matched by name."""
    values = convert_to_array(targets, "targets")
    if values.dtype.kind not in "fiub":
        raise ValueError(f"`targets=` must be an array of real numbers; got {values.dtype}")
    if values.ndim == 2 and (names := get_column_names(targets)):
        return _read_table(NamedArrays("`targets=`", {"targets": values, "names": names}), space)
    leading_shape = values.shape[: max(values.ndim - len(space.shape), 0)]
    if values.shape == (*leading_shape, *space.shape):
        return values.reshape(*leading_shape, len(space))
    if len(space) == 1:
        return values[..., None]
    raise ValueError(
        f"`targets=` has the shape {values.shape}, but must end in the model's {space.shape}"
    )


def _compute_log_density(
    model: Model, source: Source, targets: np.ndarray, seed: int
) -> np.ndarray:
    """Return the log density (N, M) of flat `targets` (N, M, D) for the N frames of `source`."""
    density = None
    if not model.spec.space.is_categorical:
        require_extra("train", "log_prob")
        from vlip.models.solvers.posterior_density import PosteriorDensity

        density = PosteriorDensity(model, seed)
    log_density = np.full(targets.shape[:2], np.nan)
    block_size = min(MAX_BLOCK_FRAME_COUNT, 1 + MAX_BLOCK_VALUE_COUNT // max(targets[0].size, 1))
    for rows, frames, states, means in _iter_step_blocks(model, source, block_size):
        values = targets[rows].astype(float)
        if density is None:
            with np.errstate(divide="ignore"):
                results = np.log((values * means[:, None]).sum(axis=-1))
        else:
            results = density(frames, states, means, values)
        log_density[rows] = np.where(np.isnan(values).any(axis=-1), np.nan, results)
    return log_density


def _iter_step_blocks(model: Model, source: Source, block_size: int) -> Iterator[StepBlock]:
    """Run the node of a stream, so that gaps and outliers affect the history as in `infer`."""
    executor = open_executor("cpu", ExecutorSpec(model, sample_count=2, level=SUPPORTED_LEVEL))
    node = InferenceNode(executor, 0, create_noise_source(executor, seed=0))
    step = executor.step.get_batch_item(0)
    first_row = 0
    for block in source.iter_blocks(block_size):
        job = Job(first_row, block["frames"], block["sequence"], block.get("times"))
        steps = []
        for index in range(len(job.frames)):
            with np.errstate(over="ignore", invalid="ignore"):  # invalid frames have any values
                node.stage_frame(job.get_frame(index))
                executor.run_summary()
                node.classify_frame()
            if node.monitor.has_pose:
                fields = (first_row + index, step.frame, step.state, node.posterior.mean)
                steps.append([np.array(field) for field in fields])
            node.update_history()
        first_row += len(job.frames)
        if steps:
            rows, frames, states, means = map(np.stack, zip(*steps, strict=True))
            corrected_frames = model.correction.correct_frames(frames.reshape(len(rows), -1))
            corrected_frames = corrected_frames.astype(np.float32).reshape(frames.shape)
            yield StepBlock(rows, corrected_frames, states, means)
