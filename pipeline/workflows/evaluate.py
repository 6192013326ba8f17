"""`vlip evaluate`: measure a model's accuracy and calibration on held-out pairs."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from vlip.calibration.diagnostics import compute_sbc_ranks, compute_tarp_ranks
from vlip.drivers.arrays.chunked_arrays import Block, ChunkedArrays
from vlip.drivers.arrays.named_arrays import ArraySource
from vlip.drivers.source import Reading, Source
from vlip.drivers.tables.column_rules import ColumnOption
from vlip.models.core.problem import ModelSpec
from vlip.models.core.spaces import TargetSpace
from vlip.models.core.task import Task
from vlip.models.data.independence import group_dependent_rows
from vlip.models.data.pairs import Pairs
from vlip.models.data.splitting import estimate_correlation_length
from vlip.models.deployment.model_file import Model
from vlip.models.utils.extras import has_extra
from vlip.pipeline.workflows.calibrate import attach_targets, load_model_and_pairs
from vlip.pipeline.workflows.infer import Inference
from vlip.pipeline.workflows.metrics import ClassEvaluation, Evaluation, compute_target_std
from vlip.pipeline.workflows.motion_evaluation import (
    evaluate_motion,
    has_motion,
    read_times,
    select_motion_arrays,
)
from vlip.pipeline.workflows.progress import (
    StageProgressCallback,
    ignore_progress,
    track_progress,
)

logger = logging.getLogger(__name__)

MAX_ROW_COUNT = 200_000
MAX_TARGET_VALUE_COUNT = 5_000_000  # rows × targets
MIN_SUBSET_ROW_COUNT = 100  # takes precedence over MAX_TARGET_VALUE_COUNT
# The errors in different segments of a time series count as independent.
SEGMENT_DURATION_S = 10
MIN_SEGMENT_COUNT = 5


def evaluate(
    model: str | Path | Model | None,
    pairs: ArraySource | Sequence[ArraySource],
    targets: ArrayLike | None = None,
    *,
    sensor: str | None = None,
    profile: str | Path | None = None,
    column: ColumnOption = None,
    backend: str = "auto",
    samples: int = 128,
    level: float = 0.9,
    seed: int = 0,
    progress: StageProgressCallback = ignore_progress,
) -> Evaluation | ClassEvaluation:
    """Infer the frames of `pairs` as a stream would, and score the results against the targets.

    A warning is logged if pairs cannot be used, or are so many that only a subset is scored.

    Args:
        model: A model or its path. None selects the shipped model that matches the pairs.
        pairs: Pairs that the model was not trained on: a path, a mapping, or a list of those.
            With `targets`, it is the array of frames.
        targets: The true values or the class label of each frame, shape (N, ...).
        sensor: The name of the built-in sensor whose shipped model is used.
        profile: The hardware settings of `sensor`: a TOML file, a recording, or the name of a
            shipped profile.
        column: The roles of a table's columns, as "NAME=ROLE" or by name; see `docs/files.md`.
        backend: "auto", "tensorrt", "cuda" or "cpu".
        samples: The number of posterior samples for each frame.
        level: The nominal coverage of each interval or prediction set.
        seed: The random seed of the samples and the ranks.
        progress: Called with "evaluation", the completed pair count and the total pair count.

    Returns:
        The scores of each frame. Printing them gives the `verdict`, and `summary()` gives the
        aggregate metrics. For time series its key `motion` holds jitter, lag and velocity error.
        A classifier's scores are a `ClassEvaluation`.
    """
    if targets is not None:
        model, pairs = attach_targets(model, pairs, targets, sensor=sensor, profile=profile)
    model, all_pairs = load_model_and_pairs(
        model, pairs, sensor=sensor, profile=profile, column=column
    )
    space = model.spec.space
    subset = _select_subset(all_pairs, len(space))
    inference = Inference(model, backend=backend, samples=samples, level=level, seed=seed)
    status_counts = Counter[str]()
    times = read_times(subset, model.spec.frame_spec.rate_hz)
    results = inference.iter_chunks(_build_source(subset, times))
    results = track_progress(results, len(subset), partial(progress, "evaluation"))
    motion_blocks: list[Block] = []
    if has_motion(space, subset):
        results = _collect_motion_arrays(results, motion_blocks)
    blocks = _iter_score_blocks(inference, subset, results, status_counts)
    scores = ChunkedArrays(blocks).to_dict()
    if not len(scores["group"]):
        raise ValueError(
            f"no labelled frame in `pairs=` has a pose; the statuses are {dict(status_counts)}"
        )
    frames_per_pair = _estimate_frames_per_pair(model.spec, subset)
    if model.spec.task is Task.CLASSIFICATION:
        return ClassEvaluation(
            space.names,
            level,
            subset.origin,
            dict(status_counts),
            **scores,
            frames_per_pair=frames_per_pair,
        )
    log_density = _compute_log_density(model, subset)
    motion = None
    if motion_blocks:
        motion = evaluate_motion(space, subset, times, ChunkedArrays(motion_blocks).to_dict())
    return Evaluation(
        space,
        level,
        subset.origin,
        dict(status_counts),
        log_density,
        **scores,
        motion=motion,
        held_out_errors=model.training_metadata.get("held_out_errors", {}),
        frames_per_pair=frames_per_pair,
    )


def _estimate_frames_per_pair(spec: ModelSpec, pairs: Pairs) -> float:
    """Return how many frames count as one independent pair, as they do in calibration."""
    pairs = group_dependent_rows(spec, pairs)
    if pairs.sequence_ids is None:
        return 1
    mean_sequence_length = len(pairs) / pairs.sequence_count
    return min(estimate_correlation_length(spec.history_length, pairs), mean_sequence_length)


def _select_subset(pairs: Pairs, target_count: int) -> Pairs:
    """Return `pairs`, or a random subset if the scores of all would take too much memory."""
    row_count = max(MAX_TARGET_VALUE_COUNT // target_count, MIN_SUBSET_ROW_COUNT)
    subset = pairs.sample_subset(min(row_count, MAX_ROW_COUNT))
    if len(subset) < len(pairs):
        logger.warning("Scoring a random subset of %d of the %d pairs", len(subset), len(pairs))
    return subset


def _collect_motion_arrays(blocks: Iterable[Block], motion_blocks: list[Block]) -> Iterator[Block]:
    """Yield `blocks` unchanged, and append the poses and velocities of each to `motion_blocks`."""
    for block in blocks:
        motion_blocks.append(select_motion_arrays(block))
        yield block


def _iter_score_blocks(
    inference: Inference, pairs: Pairs, blocks: Iterable[Block], status_counts: Counter[str]
) -> Iterator[Block]:
    """Yield the scores of the labelled frames that have a pose, and update `status_counts`."""
    spec = inference.model.spec
    targets = pairs.targets[pairs.row_indices]
    target_std = compute_target_std(targets)
    if pairs.group_ids is None:
        groups = np.full(len(pairs), "")
    else:
        groups = pairs.group_ids[pairs.row_indices].astype(str)
    is_sequence_end = np.diff(pairs.sequence_indices, append=-1) != 0
    segments = _find_segments(pairs, spec.frame_spec.rate_hz)
    rng = np.random.default_rng(inference.seed)

    start_row = 0
    for block in blocks:
        status_counts.update(block["status"].tolist())
        block_rows = start_row + np.arange(len(block["status"]))
        start_row += len(block_rows)
        has_pose = ~np.isnan(block["novelty"])
        has_label = ~np.isnan(targets[block_rows]).all(axis=1)
        keep_mask = has_pose & has_label
        rows = block_rows[keep_mask]
        results = {name: array[keep_mask] for name, array in block.items()}
        if spec.task is Task.CLASSIFICATION:
            scores = _score_classes(results, targets[rows])
            scores["is_last"] = is_sequence_end[rows]
        else:
            # A TARP reference point must be independent of the truth, so it is a random row's.
            references = np.nan_to_num(targets[rng.integers(len(targets), size=len(rows))])
            scores = _score_targets(spec.space, results, targets[rows], references, target_std, rng)
        scores["group"] = groups[rows]
        scores["segment"] = segments[rows]
        yield scores


def _find_segments(pairs: Pairs, rate_hz: float) -> np.ndarray:
    """Return each row's segment, which is its sequence or, if that is long, a part of it."""
    length = min(round(SEGMENT_DURATION_S * rate_hz), len(pairs) // MIN_SEGMENT_COUNT)
    sequence_indices = pairs.sequence_indices
    first_rows = np.searchsorted(sequence_indices, sequence_indices)
    time_indices = np.arange(len(pairs)) - first_rows
    return np.cumsum(time_indices % max(length, 1) == 0) - 1


def _score_targets(
    space: TargetSpace,
    results: Block,
    truth: np.ndarray,
    references: np.ndarray,
    target_std: np.ndarray,
    rng: np.random.Generator,
) -> dict[str, np.ndarray]:
    """Return the arrays of an `Evaluation`. `truth` and `references` have shape (N, D)."""
    mean = results["mean"].reshape(truth.shape)
    lower = results["lower"].reshape(truth.shape)
    upper = results["upper"].reshape(truth.shape)
    std = results["std"].reshape(truth.shape)
    samples = results["samples"].reshape(*results["samples"].shape[:2], len(space))

    truth_offset = space.compute_difference(truth, mean)
    sample_offsets = space.compute_difference(samples, mean[:, None])
    # A circular target is compared with its interval in the period that is nearest to the mean.
    unwrapped_truth = mean + truth_offset if space.circular_indices else truth
    is_covered = (lower <= unwrapped_truth) & (unwrapped_truth <= upper)
    nan_if_unlabelled = 0 * truth

    def compute_scaled_difference(values: np.ndarray, origin: np.ndarray) -> np.ndarray:
        return space.compute_difference(values, origin) / target_std

    joint_rank = compute_tarp_ranks(samples, truth, references, compute_scaled_difference, rng)
    rank = compute_sbc_ranks(sample_offsets, truth_offset, rng)
    return {
        "truth": truth,
        "error": -truth_offset,
        "std": std + nan_if_unlabelled,
        "width": upper - lower + nan_if_unlabelled,
        "covered": is_covered + nan_if_unlabelled,
        "rank": rank,
        "joint_rank": joint_rank,
    }


def _score_classes(results: Block, one_hot_labels: np.ndarray) -> dict[str, np.ndarray]:
    prediction_sets = results["prediction_set"]
    return {
        "label": one_hot_labels.argmax(axis=1),
        "predicted_label": results["probabilities"].argmax(axis=1),
        "covered": (prediction_sets & (one_hot_labels > 0)).any(axis=1),
        "set_size": prediction_sets.sum(axis=1),
    }


def _build_source(pairs: Pairs, times: np.ndarray) -> Source:
    def iter_readings() -> Iterator[Reading]:
        frames = (frame for chunk in pairs.iterate_chunks() for frame in chunk.frames)
        return map(Reading, frames, times.tolist(), pairs.sequence_indices.tolist())

    return Source(
        "the pairs",
        iter_readings,
        shape=pairs.frames.shape[1:],
        dtype=pairs.frames.dtype,
        frame_count=len(pairs),
    )


def _compute_log_density(model: Model, pairs: Pairs) -> float | None:
    """Return a lower bound on the targets' mean log density, or None if torch is not installed."""
    if not has_extra("train"):
        return None
    from vlip.models.export import compute_mean_log_density

    subset = pairs.sample_subset()
    if len(subset) < len(pairs):
        logger.info(
            "The log-likelihood bound uses a random subset of %d of the %d scored pairs",
            len(subset),
            len(pairs),
        )
    return compute_mean_log_density(model, subset.iterate_chunks())
