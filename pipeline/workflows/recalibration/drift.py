"""Correcting a change of gain and offset, from frames with no labels."""

import logging
import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from vlip.calibration.drift import (
    MIN_Z_SCORE,
    Drift,
    FrameStatistics,
    combine_drifts,
    estimate_drift,
)
from vlip.models.calibrate import measure_held_out_scores
from vlip.models.core.problem import LabelledSequence
from vlip.models.core.task import Task
from vlip.models.deployment.graph_runner import GraphRunner
from vlip.models.deployment.model_file import EMPTY_SCENE, TARGET_SCENE, Model
from vlip.pipeline.workflows.infer import infer

logger = logging.getLogger(__name__)

MIN_FRAME_COUNT = 20
MAX_MISFIT = 12
MAX_UNFAMILIAR_FRACTION = 0.2  # after the correction
MAX_ABSENT_FRACTION = 0.05  # more frames without a target are left out of the estimate
# On the log of the median residual score, relative to its value in calibration.
MAX_TYPICAL_DEVIATION = 0.15
MIN_DEVIATION_INCREASE = 0.1
MAX_SCORED_FRAME_COUNT = 1000
NORMAL_WIDTH = 2 * 1.645  # of a 90% interval, in standard deviations
MIN_REPORTED_WIDENING = 1.05


class DriftEvidence(NamedTuple):
    """Sequences of the sensor's present frames, with a target and with none. One may be empty."""

    unlabelled: list[np.ndarray]
    empty: list[np.ndarray]


def correct_drift(model: Model, evidence: DriftEvidence) -> Model:
    """Return `model` with the gain and the offset that `evidence` shows, and log what it found.

    The intervals are widened for the error of the estimate.

    Raises:
        ValueError: If no gain and offset explain the frames, or the model lacks their reference.
    """
    drift = measure_drift(model, evidence)
    corrected_model = set_drift(model, drift.gain, drift.offset)
    original_model = set_drift(model, 1, 0)
    if drift.z_score < MIN_Z_SCORE or _is_worse(corrected_model, original_model, evidence):
        _check_explained(
            original_model, evidence, misfit=0 if evidence.unlabelled else drift.misfit
        )
        logger.warning("Found no change of gain or offset since training")
        return original_model
    _check_explained(corrected_model, evidence, drift.misfit)
    log_gain_error, offset_error = np.sqrt(drift.covariance.diagonal())
    logger.warning(
        "Found and corrected a gain of %.4g ± %.2g and an offset of %.4g ± %.2g",
        *(drift.gain, drift.gain * log_gain_error, drift.offset, offset_error),
    )
    return _widen_intervals(corrected_model, drift, evidence.unlabelled)


def measure_drift(model: Model, evidence: DriftEvidence) -> Drift:
    """Return the change of the sensor since `model` was trained."""
    drifts = []
    if evidence.empty:
        drifts.append(_estimate(model, EMPTY_SCENE, evidence.empty))
    if evidence.unlabelled:
        drift = _estimate(model, TARGET_SCENE, evidence.unlabelled)
        if model.detects_absence:
            result = _infer_sequences(
                set_drift(model, drift.gain, drift.offset), evidence.unlabelled
            )
            is_absent = result["status"] == "absent"
            if MAX_ABSENT_FRACTION < is_absent.mean() < 1 - MIN_FRAME_COUNT / len(is_absent):
                frames = np.concatenate(evidence.unlabelled)[~is_absent]
                drift = _estimate(model, TARGET_SCENE, [frames])
        drifts.append(drift)
    return combine_drifts(drifts)


def set_drift(model: Model, gain: float, offset: float) -> Model:
    """Return a copy of `model` that corrects this change."""
    return replace(model, correction=replace(model.correction, gain=gain, offset=float(offset)))


def _estimate(model: Model, scene: str, sequences: list[np.ndarray]) -> Drift:
    parameter = "`empty=`" if scene == EMPTY_SCENE else "`unlabelled=`"
    reference: FrameStatistics | None = model.frame_statistics.get(scene)
    if reference is None:
        remedy = "fit it with `empty=`" if scene == EMPTY_SCENE else "fit it on pairs"
        raise ValueError(
            f"the model holds no statistics to compare {parameter} with; {remedy}, or pass `pairs=`"
        )
    frame_spec = model.spec.frame_spec
    values = frame_spec.flatten(np.concatenate(sequences))
    if len(values) < MIN_FRAME_COUNT:
        raise ValueError(f"{parameter} needs at least {MIN_FRAME_COUNT} frames; got {len(values)}")
    values = set_drift(model, 1, 0).correction.correct_frames(values)
    return estimate_drift(reference, values, has_offset=not frame_spec.is_complex)


def _infer_sequences(model: Model, sequences: list[np.ndarray]) -> dict[str, np.ndarray]:
    sequence = np.repeat(np.arange(len(sequences)), [len(frames) for frames in sequences])
    arrays = {"frames": np.concatenate(sequences), "sequence": sequence}
    level = min(0.9, model.calibration.max_level)
    return infer(arrays, model=model, samples=2, level=level, workers=0)


def _is_worse(corrected_model: Model, original_model: Model, evidence: DriftEvidence) -> bool:
    """Return whether the frames fit their poses as they did in calibration, until corrected.

    Unusual poses, such as lighter touches, can give the statistics of a lower gain.
    """
    if not evidence.unlabelled or not original_model.calibration.novelty_thresholds.median_score:
        return False
    original = _measure_score_deviation(original_model, evidence.unlabelled)
    corrected = _measure_score_deviation(corrected_model, evidence.unlabelled)
    return original < MAX_TYPICAL_DEVIATION and corrected > original + MIN_DEVIATION_INCREASE


def _measure_score_deviation(model: Model, sequences: list[np.ndarray]) -> float:
    spec = model.spec
    values = spec.frame_spec.flatten(np.concatenate(sequences)[:MAX_SCORED_FRAME_COUNT])
    frames = spec.frame_spec.from_real(model.correction.correct_frames(values))
    sequence = LabelledSequence.from_arrays(frames, np.zeros((len(frames), len(spec.space))))
    open_runner = partial(GraphRunner, model.graph, model.probe)
    scores = measure_held_out_scores(spec, open_runner, [sequence], MAX_SCORED_FRAME_COUNT**2)
    median_score = model.calibration.novelty_thresholds.median_score
    return abs(math.log(np.median(scores.residual_scores) / median_score))


def _check_explained(model: Model, evidence: DriftEvidence, misfit: float) -> None:
    """Raise `ValueError` unless `model` recognises the frames, and their `misfit` is small."""
    causes = []
    if evidence.unlabelled:
        statuses = _infer_sequences(model, evidence.unlabelled)["status"]
        is_present = statuses != "absent"
        fraction = np.mean(statuses[is_present] == "unfamiliar") if is_present.any() else 1
        if fraction > MAX_UNFAMILIAR_FRACTION:
            causes.append(f"{fraction:.0%} of the `unlabelled=` frames would be unfamiliar")
    if evidence.empty:
        fraction = np.mean(_infer_sequences(model, evidence.empty)["status"] != "absent")
        if fraction > MAX_UNFAMILIAR_FRACTION:
            causes.append(f"{fraction:.0%} of the `empty=` frames would not be absent")
    if misfit > MAX_MISFIT:
        causes.append("the frames would still differ from those in training")
    if causes:
        raise ValueError(
            f"a gain and an offset cannot explain the change: {causes[0]}; record `pairs=`, and "
            "calibrate or fit with them"
        )


def _widen_intervals(model: Model, drift: Drift, sequences: list[np.ndarray]) -> Model:
    """Add the variance that the error of `drift` gives each value to that of its interval."""
    spec = model.spec
    if spec.task is not Task.REGRESSION:
        return model
    if not sequences:  # the probe is a typical frame, as the sensor would now send it
        frame = spec.frame_spec.from_real(
            model.correction.distort_frames(model.probe.frame.reshape(1, -1))
        )
        sequences = [np.repeat(frame, spec.history_length, axis=0)]
    result = _infer_sequences(model, sequences)
    shape = (len(result["mean"]), -1)
    mean = result["mean"].reshape(shape)
    std = (result["upper"] - result["lower"]).reshape(shape) / NORMAL_WIDTH + 1e-30
    variances, directions = np.linalg.eigh(drift.covariance)
    factors = np.ones(len(spec.space))
    for log_gain_error, offset_error in (directions * np.sqrt(variances.clip(0))).T:
        other_model = set_drift(
            model, drift.gain * math.exp(log_gain_error), drift.offset + offset_error
        )
        other_mean = _infer_sequences(other_model, sequences)["mean"].reshape(shape)
        shifts = np.ma.masked_invalid(spec.space.compute_difference(other_mean, mean) / std)
        factors += np.ma.filled(np.ma.median(shifts**2, axis=0), 0)
    factors = np.sqrt(factors)
    if factors.max() >= MIN_REPORTED_WIDENING:
        name = spec.space.names[factors.argmax()]
        logger.warning(
            "For that uncertainty, the interval of %s is %.2g times as wide", name, factors.max()
        )
    return replace(model, calibration=model.calibration.widen(factors))
