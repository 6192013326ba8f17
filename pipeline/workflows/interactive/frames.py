"""Opening one frame or many, with the model that reads them."""

import logging
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from vlip.drivers.arrays.named_arrays import ArraySource
from vlip.drivers.formats import open_frames
from vlip.drivers.source import Source
from vlip.drivers.tables.column_rules import ColumnOption, use_column_rules
from vlip.models.core.spaces import FrameSpec
from vlip.models.deployment.model_file import Model
from vlip.pipeline.inference.model_selection import choose_model, load_model
from vlip.pipeline.workflows.interactive.inputs import convert_to_array, is_array_like

logger = logging.getLogger(__name__)


class ModelInput(NamedTuple):
    """Frames and their model.

    Attributes:
        model: The model that reads the frames.
        source: The frames.
        is_single_frame: Whether the caller passed one frame, with no leading axis.
    """

    model: Model
    source: Source
    is_single_frame: bool


def open_model_input(
    frames: ArraySource | ArrayLike,
    *,
    sensor: str | None,
    profile: str | Path | None,
    model: str | Path | Model | None,
    column: ColumnOption,
) -> ModelInput:
    """Open `frames`, and choose their model. `infer` documents the arguments."""
    if not is_array_like(frames):
        model = load_model(model)
        with use_column_rules(column) as rules:
            spec = model.spec if model else None
            source = open_frames(frames, spec, column=rules)  # type: ignore[arg-type]
        return ModelInput(choose_model(sensor, profile, model, source), source, False)

    model = choose_model(sensor, profile, model, None)
    array = convert_to_array(frames, "frames")
    is_single_frame = _detect_single_frame(array, model.spec.frame_spec)
    source = open_frames(array[None] if is_single_frame else array, model.spec)
    if model.spec.history_length > 1 and not is_single_frame and len(array) > 1:
        logger.warning(
            "The model reads earlier frames too, but the rows of an array are independent; for a "
            'time series pass {"frames": frames, "times": times_in_seconds}'
        )
    return ModelInput(model, source, is_single_frame)


def _detect_single_frame(frames: np.ndarray, frame_spec: FrameSpec) -> bool:
    """Return whether `frames` has no leading axis. The number of axes decides, not a size."""
    is_single_frame = frame_spec.is_compatible(frames.shape, frames.dtype)
    if not (is_single_frame or frame_spec.is_compatible(frames.shape[1:], frames.dtype)):
        batch_shape = ", ".join(map(str, ("N", *frame_spec.shape)))
        raise ValueError(
            f"`frames=` is {frames.dtype} {frames.shape}, but the model reads one frame of "
            f"{frame_spec}, or N as ({batch_shape}); reshape it, or pass the `profile=` or "
            "`model=` that matches it"
        )
    return is_single_frame
