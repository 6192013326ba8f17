"""`vlip calibrate`: adapt a model to new frames or pairs, without training."""

import logging
from collections.abc import Sequence
from numbers import Real
from pathlib import Path

from numpy.typing import ArrayLike

from vlip.calibration.conformal import compute_min_pair_count
from vlip.drivers.arrays.frame_source import build_source_from_arrays
from vlip.drivers.arrays.named_arrays import ArraySource, NamedArrays
from vlip.drivers.arrays.target_conversion import convert_to_space
from vlip.drivers.datasets.pairs import open_array_sources, read_pairs
from vlip.drivers.datasets.unlabelled import read_unlabelled_sequences
from vlip.drivers.tables.column_rules import ColumnOption, use_column_rules
from vlip.models.core.task import Task
from vlip.models.data.independence import group_dependent_rows
from vlip.models.data.pairs import Pairs
from vlip.models.deployment.model_file import Model
from vlip.pipeline.inference.model_selection import choose_model
from vlip.pipeline.workflows.interactive.inputs import build_pairs, convert_data_frame
from vlip.pipeline.workflows.recalibration.drift import DriftEvidence, correct_drift
from vlip.pipeline.workflows.recalibration.labels import calibrate_on_pairs

logger = logging.getLogger(__name__)

MAX_CALIBRATION_PAIR_COUNT = 200_000


def calibrate(
    model: str | Path | Model | None,
    pairs: ArraySource | Sequence[ArraySource] | None = None,
    targets: ArrayLike | None = None,
    *,
    level: float = 0.9,
    unlabelled: ArraySource | Sequence[ArraySource] | None = None,
    empty: ArraySource | Sequence[ArraySource] | None = None,
    sensor: str | None = None,
    profile: str | Path | None = None,
    column: ColumnOption = None,
) -> Model:
    """Return a copy of `model` that suits the sensor as it is now. What was found is logged.

    Frames with no labels correct a change of gain and offset. Pairs also remove each target's bias,
    and set its interval and the limits of novelty anew. Targets are converted to the model's units.

    Args:
        model: A model or its path. None selects the shipped model that matches the frames.
        pairs: Pairs that the model was not trained on: a path, a mapping, or a list of those.
            They may label only some of the targets. With `targets`, it is the array of frames.
        targets: The true values or the class label of each frame, shape (N, ...). A single number
            here is read as `level`, as in `calibrate(model, pairs, 0.95)`.
        level: The highest coverage level that the result must support.
        unlabelled: Frames of a target at varied poses, in the same forms.
        empty: Frames with no target, for a model that was fitted with some.
        sensor: The name of the built-in sensor whose shipped model is used.
        profile: The hardware settings of `sensor`: a TOML file, a recording, or the name of a
            shipped profile.
        column: The roles of a table's columns, as "NAME=ROLE" or by name; see `docs/files.md`.

    Raises:
        ValueError: If the frames do not match the model, if no gain and offset explain frames with
            no labels, or if the pairs are too few for `level`.
    """
    if isinstance(targets, Real):
        level = float(targets)
    elif targets is not None:
        model, pairs = attach_targets(model, pairs, targets, sensor=sensor, profile=profile)
    compute_min_pair_count(level)  # raises for a level that is not a probability
    with use_column_rules(column) as rules:
        pair_files, unlabelled_files, empty_files = (
            open_array_sources(convert_data_frame(sources), column=rules)
            for sources in (pairs, unlabelled, empty)
        )
    if not (pair_files or unlabelled_files or empty_files):
        raise ValueError("there are no frames; pass a file as `pairs=`, `unlabelled=` or `empty=`")
    for arrays in (*unlabelled_files, *empty_files):
        model = choose_model(sensor, profile, model, build_source_from_arrays(arrays))
    if isinstance(model, Model) and (unlabelled_files or empty_files):
        evidence = DriftEvidence(
            unlabelled=read_unlabelled_sequences(unlabelled_files, model.spec.frame_spec),
            empty=read_unlabelled_sequences(empty_files, model.spec.frame_spec),
        )
        model = correct_drift(model, evidence)
        if not pair_files:
            return model

    model, all_pairs = match_model_and_pairs(model, pair_files, sensor=sensor, profile=profile)
    all_pairs = group_dependent_rows(model.spec, all_pairs)
    subset = all_pairs.sample_subset(MAX_CALIBRATION_PAIR_COUNT)
    if len(subset) < len(all_pairs):
        logger.warning(
            "Calibrating on a random subset of %d of the %d pairs", len(subset), len(all_pairs)
        )
    may_find_drift = not (unlabelled_files or empty_files)
    return calibrate_on_pairs(model, subset, level, may_find_drift=may_find_drift)


def attach_targets(
    model: str | Path | Model | None,
    frames: ArraySource | Sequence[ArraySource] | None,
    targets: ArrayLike,
    *,
    sensor: str | None,
    profile: str | Path | None,
) -> tuple[Model, ArraySource | Sequence[ArraySource]]:
    """Return the model, and the pairs of `frames` and `targets`, which are labels for classes."""
    model = choose_model(sensor, profile, model, None)
    pairs = build_pairs(frames, targets, is_classification=model.spec.task is Task.CLASSIFICATION)
    assert pairs is not None
    return model, pairs


def load_model_and_pairs(
    model: str | Path | Model | None,
    pairs: ArraySource | Sequence[ArraySource],
    *,
    sensor: str | None,
    profile: str | Path | None,
    column: ColumnOption = None,
) -> tuple[Model, Pairs]:
    """Load `model`, or else a shipped one, and read `pairs` with the model's targets and units.

    Raises `ValueError` if any file of pairs does not match the model.
    """
    files = open_array_sources(pairs, column=column)
    if not files:
        raise ValueError("there are no pairs; pass at least one file as `pairs=`")
    return match_model_and_pairs(model, files, sensor=sensor, profile=profile)


def match_model_and_pairs(
    model: str | Path | Model | None,
    files: Sequence[NamedArrays],
    *,
    sensor: str | None = None,
    profile: str | Path | None = None,
) -> tuple[Model, Pairs]:
    """Do the same as `load_model_and_pairs`, for one or more `files` that are already open."""
    for arrays in files:
        model = choose_model(sensor, profile, model, build_source_from_arrays(arrays))
    assert isinstance(model, Model)
    spec = model.spec
    includes_frames = spec.task is Task.IMPUTATION and all(map(_has_frames_like_targets, files))
    return model, read_pairs(
        [convert_to_space(arrays, spec.space, includes_frames=includes_frames) for arrays in files],
        spec.frame_spec,
        spec.space.names,
        is_classification=spec.task is Task.CLASSIFICATION,
        allow_missing_values=spec.task is Task.IMPUTATION,
        has_history=spec.history_length > 1,
    )


def _has_frames_like_targets(arrays: NamedArrays) -> bool:
    if "targets" not in arrays:
        return False
    return arrays.read_header("frames").shape == arrays.read_header("targets").shape
