"""`vlip orient`: find a mirrored grid, swapped receivers and the like, from guided movements."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vlip.calibration.layouts import Layout, list_layouts
from vlip.models.core.spaces import TargetSpace
from vlip.models.core.task import Task
from vlip.models.deployment.correction import Correction
from vlip.models.deployment.model_file import Model
from vlip.pipeline.inference.model_selection import choose_model
from vlip.pipeline.runtime.settings import Settings
from vlip.pipeline.workflows.guided.recording import open_frame_source, record_frames
from vlip.pipeline.workflows.infer import infer

logger = logging.getLogger(__name__)

MOVE_DURATION_S = 3
MIN_FRAME_COUNT = 9
MAX_AXIS_COUNT = 3
END_FRACTION = 1 / 3  # of a move's frames with a pose; those at each end give its direction
MIN_SCORE = 0.5  # about the cosine between a move and its axis, times its fraction of `ok` frames
MIN_MOVE_WIDTHS = 0.5  # a shorter move, in widths of an interval, cannot be told from noise
SCORE_TOLERANCE = 0.1  # a layout with more mistakes must score this much higher


class Axis(NamedTuple):
    """A direction to move along: its name, and the values of the pose whose mean measures it."""

    name: str
    pose_indices: list[int]


def orient(
    source: str | Path,
    prompt: Callable[[str], object] = input,
    *,
    model: str | Path | Model | None = None,
    sensor: str | None = None,
    profile: str | Path | None = None,
    frames: int | None = None,
) -> Model:
    """Prompt for a move along each axis, and return a model that reads the frames correctly.

    The mistakes that it finds are logged.

    Args:
        source: A device's address, `zmq:ENDPOINT`, or a file with the moves one after another.
        prompt: Shows a line of text, and returns when the user starts to move.
        model: A model or its path. By default it is the shipped model of `sensor`.
        sensor: The name of the built-in sensor that produces the frames.
        profile: That sensor's settings.
        frames: The number of frames to record for each move. The default is three seconds' worth.

    Raises:
        ValueError: If no layout of the frames explains the moves.
    """
    model = choose_model(sensor, profile, model, None)
    spec = model.spec
    if spec.task not in (Task.REGRESSION, Task.SILHOUETTE):
        raise ValueError(f"`model=` must infer a pose; got one for {spec.task.name.lower()}")
    if frames is None:
        frames = max(round(MOVE_DURATION_S * spec.frame_spec.rate_hz), MIN_FRAME_COUNT)
    if frames < MIN_FRAME_COUNT:
        raise ValueError(f"`frames=` must be at least {MIN_FRAME_COUNT}; got {frames}")
    axes = _list_axes(spec.space.pose_space)
    moves: list[np.ndarray] = []
    with open_frame_source(Settings(sensor=sensor, source=source, profile=profile)) as frame_source:
        for index, axis in enumerate(axes, start=1):
            prompt(
                f"Move {index} of {len(axes)}: start at a low {axis.name}. Press Enter, and move "
                f"steadily to a high {axis.name} in {frames / spec.frame_spec.rate_hz:.2g} s"
            )
            moves.append(record_frames(frame_source.read_new_frames(), frames)["frames"])
            if not spec.frame_spec.is_compatible(moves[-1].shape[1:], moves[-1].dtype):
                raise ValueError(
                    f"{source} has {moves[-1].dtype} frames of shape {moves[-1].shape[1:]}, but "
                    f"the model expects {spec.frame_spec}; pass the `profile=` that matches them"
                )

    layout = _choose_layout(model, axes, moves)
    if layout.mistakes:
        logger.warning("Found and corrected: %s", "; ".join(layout.mistakes))
    else:
        logger.warning("The sensor's axes are right as it sends its frames")
    return _apply_layout(model, layout)


def _list_axes(space: TargetSpace) -> list[Axis]:
    """Return x, y and z of all the points, or else the first targets that are not circular."""
    axes = [
        Axis(name, [index for index, full in enumerate(space.names) if full.split(".")[-1] == name])
        for name in "xyz"
    ]
    axes = [axis for axis in axes if axis.pose_indices] or [
        Axis(name, [index])
        for index, name in enumerate(space.names)
        if index not in space.circular_indices
    ]
    if not axes:
        raise ValueError(f"the model has only circular targets ({', '.join(space.names)})")
    return axes[:MAX_AXIS_COUNT]


def _apply_layout(model: Model, layout: Layout) -> Model:
    length = None if layout.mistakes else 0
    correction = replace(
        model.correction,
        value_indices=layout.value_indices[:length],
        value_signs=layout.value_signs[:length],
    )
    return replace(model, correction=correction)


def _choose_layout(model: Model, axes: Sequence[Axis], moves: Sequence[np.ndarray]) -> Layout:
    frame_spec = model.spec.frame_spec
    layouts = list_layouts(frame_spec.shape, frame_spec.is_complex)
    scores = np.array([_score_moves(model, layout, axes, moves) for layout in layouts])
    # A sensor may not resolve every axis, as a touch screen does not the height.
    is_resolved = scores.max(0) >= MIN_SCORE
    unresolved_names = [axis.name for axis, flag in zip(axes, is_resolved, strict=True) if not flag]
    if is_resolved.sum() < min(len(axes), 2):
        raise ValueError(
            f"no layout of the frames shows a move along {' or '.join(unresolved_names)}; move "
            "farther, and stay within the sensor's range"
        )
    scores = scores[:, is_resolved]
    totals = np.where(scores.min(1) >= MIN_SCORE, scores.sum(1), -np.inf)
    if totals.max() == -np.inf:
        raise ValueError("no one layout of the frames explains all the moves; check each direction")
    if unresolved_names:
        logger.warning("The move along %s was not resolved", " and ".join(unresolved_names))
    mistake_counts = np.array([len(layout.mistakes) for layout in layouts])
    return layouts[(totals - SCORE_TOLERANCE * mistake_counts).argmax()]


def _score_moves(
    model: Model, layout: Layout, axes: Sequence[Axis], moves: Sequence[np.ndarray]
) -> list[float]:
    """Return a score of at most 1 for each move, if the frames have `layout`."""
    frame_spec = model.spec.frame_spec
    # Rearranging the frames here lets every layout share one model, with its compiled graph.
    correction = _apply_layout(model, layout).correction
    frames = frame_spec.from_real(
        correction.correct_frames(frame_spec.flatten(np.concatenate(moves)))
    )
    plain_model = model
    if model.correction.changes_frames:
        plain_model = replace(model, correction=Correction())
    sequence = np.repeat(np.arange(len(moves)), len(moves[0]))
    result = infer(
        {"frames": frames, "sequence": sequence}, model=plain_model, samples=2, workers=0
    )
    keys = ("pose", "pose_lower", "pose_upper") if "pose" in result else ("mean", "lower", "upper")
    poses, lower, upper = (
        np.stack(
            [result[key].reshape(len(frames), -1)[:, axis.pose_indices].mean(1) for axis in axes], 1
        )
        for key in keys
    )
    is_usable = np.isin(result["status"], ("ok", "unfamiliar"))
    scores = []
    for index in range(len(axes)):
        rows = np.flatnonzero(is_usable & (sequence == index))
        end_count = int(END_FRACTION * len(rows))
        if not end_count:
            scores.append(0.0)
            continue
        widths = (upper - lower)[rows].mean(0) + 1e-30
        change = np.median(poses[rows[-end_count:]], 0) - np.median(poses[rows[:end_count]], 0)
        space = model.spec.space.pose_space
        has_one_unit = len({space.units[axis.pose_indices[0]] for axis in axes}) == 1
        change = change / (widths[index] if has_one_unit else widths)
        cosine = change[index] / max(np.linalg.norm(change), MIN_MOVE_WIDTHS)
        scores.append(float(cosine * (1 + np.mean(result["status"][rows] == "ok")) / 2))
    return scores
