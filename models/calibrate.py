"""Calibrating a model's graph on held-out sequences, without torch."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from vlip.calibration.conformal import Calibration, HeldOutScores
from vlip.calibration.novelty import count_ties
from vlip.calibration.prediction_sets import (
    compute_class_nll,
    compute_stage_index,
    pool_rare_stages,
    split_by_stage,
)
from vlip.models.core.problem import LabelledSequence, ModelSpec
from vlip.models.core.scores import REJECTED_FRAME_SCORE, Scores, unpack_scores
from vlip.models.core.task import Task
from vlip.models.data.pairs import Pairs
from vlip.models.data.splitting import estimate_correlation_length
from vlip.models.deployment.graph_runner import RunnerFactory
from vlip.models.scored_values import compute_scored_values

# Limits on the posterior samples over all frames. They only have to estimate a quantile.
TOTAL_SAMPLE_COUNT = 20_000
MAX_SAMPLE_VALUE_COUNT = 4_000_000  # samples × targets


def measure_held_out_scores(
    spec: ModelSpec,
    open_runner: RunnerFactory,
    sequences: Iterable[LabelledSequence],
    total_frame_count: int,
    target_noise_std: np.ndarray | None = None,
) -> HeldOutScores:
    """Run a model on held-out `sequences`, and return the scores that calibration needs.

    A frame that the sensor's front end rejects is left out.

    Args:
        spec: The model's inputs and outputs.
        open_runner: Creates the runner of the model's step.
        sequences: The frames and their true targets. Each sequence starts with an empty history.
        total_frame_count: The approximate number of frames over all calls for this calibration,
            which sets the number of samples per frame.
        target_noise_std: The standard deviation of the noise in each true target, if any.
    """
    total_sample_count = min(TOTAL_SAMPLE_COUNT, MAX_SAMPLE_VALUE_COUNT // len(spec.space))
    samples_per_frame = max(1, total_sample_count // total_frame_count)
    runner = open_runner(1, samples_per_frame)
    step = runner.step.get_batch_item(0)
    rng = np.random.default_rng(0)
    frame_scores = []
    for row_index, (time_index, frame, true_values) in enumerate(_iterate_frames(spec, sequences)):
        step.frame[...] = frame
        step.state[...] = 0 if time_index == 0 else step.next_state
        step.noise[...] = rng.standard_normal(step.noise.shape, np.float32)
        runner.run()
        scores = unpack_scores(step.scores.copy(), len(spec.anomalies))
        # A score that is not finite stays in, for `fit_calibration` to report.
        if REJECTED_FRAME_SCORE <= scores.residual_score.item() < np.inf:
            continue
        true_errors = _compute_errors(spec, true_values[None], scores, time_index)
        sample_values = spec.space.append_pose(step.samples)
        if target_noise_std is not None:
            true_errors *= scores.scale / np.hypot(scores.scale, target_noise_std)
        frame_scores.append(
            HeldOutScores(
                errors=true_errors,
                sample_errors=_compute_errors(spec, sample_values, scores, time_index),
                residual_scores=scores.residual_score,
                tie_counts=np.array([count_ties(frame)]),
                scales=scores.scale[None],
                row_indices=np.array([row_index]),
            )
        )
    if not frame_scores:
        raise ValueError("the sensor's front end rejects every frame; check the recording")
    return concatenate_held_out_scores(frame_scores)


def concatenate_held_out_scores(outcome_chunks: Iterable[HeldOutScores]) -> HeldOutScores:
    """Join `outcome_chunks` along their first axis."""
    arrays_by_field = zip(*outcome_chunks, strict=True)
    return HeldOutScores(*(np.concatenate(arrays) for arrays in arrays_by_field))


def fit_calibration(
    spec: ModelSpec, outcomes: HeldOutScores, pairs: Pairs | None, *, aligns_levels: bool = False
) -> Calibration:
    """Fit a split conformal calibration to `outcomes`.

    Args:
        spec: The model's inputs and outputs.
        outcomes: The result of `measure_held_out_scores`.
        pairs: The pairs that were measured, or None if the frames were newly simulated.
        aligns_levels: As for `Calibration.fit`.
    """
    if not np.isfinite(outcomes.residual_scores).all():
        raise ValueError("some frames hold values too large for the model; check their units")
    origin = pairs.origin if pairs else "simulation"
    correlation_length = estimate_correlation_length(spec.history_length, pairs)
    if spec.task is Task.CLASSIFICATION:
        errors = pool_rare_stages(outcomes.errors)
        # Each stage holds only a part of every sequence, so its correlated runs are shorter.
        smallest_stage_count = int((~np.isnan(errors)).sum(axis=0).min())
        labelled_count = int(np.isfinite(outcomes.errors).sum())
        correlation_length *= smallest_stage_count / max(labelled_count, 1)
        outcomes = outcomes._replace(errors=errors, sample_errors=np.zeros_like(errors[:1]))
    calibration = Calibration.fit(
        outcomes, origin, max(correlation_length, 1), aligns_levels=aligns_levels
    )
    sample_scale = _constrain_sample_scale(spec, calibration.sample_scale)
    return replace(calibration, sample_scale=sample_scale)


def _constrain_sample_scale(spec: ModelSpec, sample_scale: np.ndarray) -> np.ndarray:
    if spec.task in (Task.SILHOUETTE, Task.CLASSIFICATION):
        # A scaled sample would no longer be a silhouette or a one-hot label.
        return np.ones_like(sample_scale)
    if spec.space.is_image:
        # A different scale for each pixel would destroy the spatial structure.
        return np.full_like(sample_scale, max(np.median(sample_scale), 1))
    return sample_scale


def _compute_errors(
    spec: ModelSpec, values: np.ndarray, scores: Scores[np.ndarray], time_index: int
) -> np.ndarray:
    """Return the nonconformity of each row of `values` under one frame's `scores`.

    For classes, that is the negative log likelihood, in the column of the frame's stage.
    Otherwise it is each scored value's error from the mean, in units of its scale.
    Samples have no velocities or derived values, so `values` may have only the leading columns.
    """
    if spec.task is Task.CLASSIFICATION:
        stage_index = compute_stage_index(time_index + 1, spec.history_length)
        return split_by_stage(values @ compute_class_nll(scores.mean), stage_index)
    count = values.shape[1]
    space = spec.scored_space if count == len(spec.scored_space) else spec.space
    return space.compute_difference(values, scores.mean[:count]) / scores.scale[:count]


def _iterate_frames(
    spec: ModelSpec, sequences: Iterable[LabelledSequence]
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Yield each frame's index within its sequence, its real-valued array and its scored values."""
    for sequence in sequences:
        frames = spec.frame_spec.to_real(sequence.frames)
        scored_values = compute_scored_values(spec, sequence.targets)
        for time_index, (frame, values) in enumerate(zip(frames, scored_values, strict=True)):
            yield time_index, np.asarray(frame), values
