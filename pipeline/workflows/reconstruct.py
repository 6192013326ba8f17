"""`vlip reconstruct`: MAP images from any differentiable operator, under a learned prior."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from vlip.drivers.arrays.chunked_arrays import ChunkedArrays
from vlip.drivers.arrays.named_arrays import ArraySource
from vlip.drivers.formats import open_frames
from vlip.drivers.tables.column_rules import ColumnOption, use_column_rules
from vlip.models.core.simulator import FileSimulator
from vlip.models.core.task import Task
from vlip.models.deployment.model_file import Model
from vlip.models.utils.extras import require_extra
from vlip.pipeline.workflows.interactive.inputs import convert_to_array, is_array_like
from vlip.pipeline.workflows.progress import ProgressCallback, ignore_progress, track_progress

CHUNK_PIXEL_COUNT = 1 << 16  # in the images that are optimised together
SINGLE_FRAME_KEY = "is_single_frame"  # in the metadata, which a file's results never have

# Maps a tensor to a tensor. The types are `Any` because torch is an optional dependency.
Operator = Callable[[Any], Any]


def reconstruct(
    frames: ArraySource,
    model: str | Path | Model,
    noise: float,
    *,
    operator: Operator | str | None = None,
    weight: float = 1.0,
    column: ColumnOption = None,
    progress: ProgressCallback = ignore_progress,
) -> np.ndarray:
    """Return the maximum a posteriori image for each measurement, shape (N, height, width).

    Args:
        frames: The N measurements, as a path, a mapping or an array, with NaN for missing values.
            An array of one measurement gives one image, shape (height, width).
        model: An image prior or its path, from `fit` with a `prior` of images alone.
        noise: The standard deviation of the noise in each real number of a measurement.
        operator: A differentiable torch function from images (N, height, width) to measurements,
            or a reference to one in the form "FILE.py:NAME". By default it is the identity, so
            the frames are denoised.
        weight: The factor on the prior's term in the objective.
        column: The roles of a table's columns, as "NAME=ROLE" or by name; see `docs/files.md`.
        progress: Called with the completed image count and the total image count.
    """
    chunks = reconstruct_chunks(
        frames, model, noise, operator=operator, weight=weight, column=column, progress=progress
    )
    images = chunks.to_dict()["images"]
    return images[0] if chunks.metadata.get(SINGLE_FRAME_KEY) else images


def reconstruct_chunks(
    frames: ArraySource,
    model: str | Path | Model,
    noise: float,
    *,
    operator: Operator | str | None,
    weight: float,
    progress: ProgressCallback,
    column: ColumnOption = None,
) -> ChunkedArrays:
    """Return the `images` of `reconstruct` lazily, so that they need not fit in memory."""
    if not isinstance(model, Model):
        model = Model.load(model)
    if model.spec.task is not Task.IMAGE_PRIOR:
        raise ValueError(
            "`model=` is not an image prior; make one with `vlip fit --prior IMAGES --out FILE`"
        )
    if not 0 < noise < math.inf:
        raise ValueError(f"`noise=` must be finite and above 0; got {noise}")
    if not 0 < weight < math.inf:
        raise ValueError(f"`weight=` must be finite and above 0; got {weight}")
    require_extra("train", "reconstructing")
    from vlip.models.solvers.map_reconstruction import MapReconstructor

    if isinstance(operator, str):
        operator = FileSimulator.from_reference(operator, "operator")
    reconstructor = MapReconstructor(model, operator or (lambda images: images), noise, weight)
    metadata = {}
    if is_array_like(frames):
        frames = convert_to_array(frames, "frames")
        if frames.shape == reconstructor.find_measurement_shape():
            frames = frames[None]
            metadata[SINGLE_FRAME_KEY] = True
    with use_column_rules(column) as rules:
        source = open_frames(frames, column=rules)
    images_per_chunk = max(CHUNK_PIXEL_COUNT // len(model.spec.space), 1)
    blocks = (
        {"images": reconstructor(block["frames"])} for block in source.iter_blocks(images_per_chunk)
    )
    return ChunkedArrays(
        track_progress(blocks, source.frame_count, progress), metadata, source.frame_count
    )
