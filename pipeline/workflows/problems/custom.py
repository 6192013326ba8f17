"""Problems whose targets or classes are defined by the user's data."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from vlip.drivers.arrays.class_labels import build_class_space, read_class_names
from vlip.drivers.arrays.named_arrays import NamedArrays
from vlip.drivers.arrays.targets import infer_target_space, merge_target_names
from vlip.drivers.datasets.pairs import (
    DEFAULT_RATE_HZ,
    estimate_rate_hz,
    has_target_names,
    infer_frame_spec,
    read_pairs,
    read_prior_examples,
    sample_targets,
)
from vlip.models.core.problem import ModelSpec, Problem
from vlip.models.core.simulator import Simulator, ValidatedSimulator
from vlip.models.core.spaces import FrameSpec, TargetSpace
from vlip.models.data.pairs import Pairs, compute_run_indices

MAX_HISTORY_LENGTH = 32
SLOW_SENSOR_HISTORY_LENGTH = 8  # for a sensor with fewer frames than this in one second
MIN_PAIRS_PER_HISTORY_FRAME = 25
MAX_CLASSIFIER_HISTORY_LENGTH = 256
GESTURE_LENGTH_QUANTILE = 0.98  # the fraction of gestures that fit in a classifier's history
SIMULATOR_PROBE_ROW_COUNT = 64


def build_classification_problem(
    files: Sequence[NamedArrays], sensor_problem: Problem | None, history_length: int | None
) -> tuple[Problem, Pairs]:
    """Return the problem of predicting the `labels` in `files`, and the pairs.

    By default the history is long enough to hold most gestures from start to end.
    """
    space = build_class_space(read_class_names(files))
    if sensor_problem:
        spec = replace(sensor_problem.spec, space=space)
    else:
        spec = ModelSpec(space, infer_frame_spec(files))
    has_history = (history_length or spec.history_length) > 1
    pairs = read_pairs(
        files, spec.frame_spec, space.names, is_classification=True, has_history=has_history
    )
    history_length = history_length or _choose_classifier_history_length(pairs, len(space))
    return Problem(replace(spec, history_length=history_length)), pairs


def build_custom_problem(
    pair_files: Sequence[NamedArrays],
    prior_file: NamedArrays | None,
    simulator: Simulator | None,
    sensor_problem: Problem | None,
    *,
    has_history: bool,
) -> tuple[Problem, Pairs | None, Pairs | None]:
    """Return a problem with the targets of the files, and any pairs and prior examples.

    The problem has no prior and no simulator yet. From `sensor_problem` it takes only the frame
    spec and the front end, and the history length if the data are time series.
    """
    all_files = [*pair_files, prior_file] if prior_file else pair_files
    names = merge_target_names(pair_files if has_target_names(pair_files) else all_files)
    prior_examples = read_prior_examples(prior_file, names) if prior_file else None
    frame_spec = sensor_problem.spec.frame_spec if sensor_problem else None
    pairs = None
    if pair_files:
        frame_spec = frame_spec or infer_frame_spec(pair_files)
        pairs = read_pairs(pair_files, frame_spec, names, has_history=has_history)
    datasets = [dataset for dataset in (pairs, prior_examples) if dataset]
    targets = np.concatenate([sample_targets(dataset) for dataset in datasets])
    space = infer_target_space(all_files, names, targets)

    if sensor_problem:
        spec = replace(sensor_problem.spec, space=space, derived_space=None, anomalies=())
        if not all(_is_time_series(dataset) for dataset in datasets):
            spec = replace(spec, history_length=1)
        return Problem(spec), pairs, prior_examples

    if frame_spec is None:
        assert simulator and prior_file
        rate_hz = estimate_rate_hz([prior_file]) or DEFAULT_RATE_HZ
        frame_spec = _probe_frame_spec(simulator, space, targets, rate_hz)
    history_length = _choose_history_length(frame_spec.rate_hz, pairs, prior_examples)
    return (
        Problem(ModelSpec(space, frame_spec, history_length=history_length)),
        pairs,
        prior_examples,
    )


def _is_time_series(dataset: Pairs) -> bool:
    return dataset.sequence_ids is not None and not dataset.has_static_poses


def _probe_frame_spec(
    simulator: Simulator, space: TargetSpace, targets: np.ndarray, rate_hz: float
) -> FrameSpec:
    """Run `simulator` on the first rows of `targets` to find the shape and type of its frames."""
    simulate_frames = ValidatedSimulator(simulator, space.shape)
    frames = simulate_frames(targets[:SIMULATOR_PROBE_ROW_COUNT], np.random.default_rng(0))
    return FrameSpec(frames.shape[1:], is_complex=frames.dtype.kind == "c", rate_hz=rate_hz)


def _choose_history_length(
    rate_hz: float, pairs: Pairs | None, prior_examples: Pairs | None
) -> int:
    """Return up to one second of frames, limited by the sequence lengths and the pair count."""
    if pairs and pairs.has_static_poses:
        return 1
    limits = [MAX_HISTORY_LENGTH, max(round(rate_hz), SLOW_SENSOR_HISTORY_LENGTH)]
    for dataset in (pairs, prior_examples):
        if dataset:
            sequence_lengths = np.bincount(dataset.sequence_indices)
            length_by_row = sequence_lengths[dataset.sequence_indices]
            limits.append(int(np.median(length_by_row)))
    if pairs:
        limits.append(len(pairs) // MIN_PAIRS_PER_HISTORY_FRAME)
    return max(1, min(limits))


def _choose_classifier_history_length(pairs: Pairs, class_count: int) -> int:
    label_chunks = [pairs.targets[rows].argmax(axis=1) for rows in pairs.chunk_row_indices]
    labels = np.concatenate(label_chunks)
    # A gesture is a run of frames with the same sequence and the same label.
    gesture_indices = compute_run_indices(pairs.sequence_indices * class_count + labels)
    gesture_lengths = np.bincount(gesture_indices)
    history_length = round(float(np.quantile(gesture_lengths, GESTURE_LENGTH_QUANTILE)))
    return min(history_length, MAX_CLASSIFIER_HISTORY_LENGTH)
