"""Removing a model's bias, and fitting its intervals anew, from a few pairs."""

import logging
import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from vlip.calibration.conformal import HeldOutScores, compute_min_pair_count
from vlip.drivers.arrays.name_matching import format_names
from vlip.models.calibrate import fit_calibration, measure_held_out_scores
from vlip.models.core.problem import ModelSpec
from vlip.models.core.task import Task
from vlip.models.data.pairs import Pairs
from vlip.models.data.splitting import estimate_correlation_length, find_unit_indices
from vlip.models.deployment.graph_runner import GraphRunner
from vlip.models.deployment.model_file import TARGET_SCENE, Model
from vlip.pipeline.workflows.recalibration.drift import (
    MIN_FRAME_COUNT,
    MIN_Z_SCORE,
    DriftEvidence,
    measure_drift,
    set_drift,
)

logger = logging.getLogger(__name__)

MIN_BIAS_Z_SCORE = 3.0
MAX_DRIFT_ERROR_RATIO = 0.9  # a drift that the pairs' frames show must cut their error to this
MAX_DRIFT_FRAME_COUNT = 2000
OUTLIER_DEVIATIONS = 4  # mean absolute deviations; a larger error is clipped for the bias


class _Measurement(NamedTuple):
    model: Model
    scores: HeldOutScores

    @property
    def error(self) -> float:
        """The geometric mean of the labelled targets' mean absolute errors."""
        errors = np.ma.masked_invalid(abs(self.scores.errors * self.scores.scales))
        return math.exp(np.ma.log(errors.mean(0)).mean() or 0)


def calibrate_on_pairs(model: Model, pairs: Pairs, level: float, *, may_find_drift: bool) -> Model:
    """Return `model` with no bias, and with the intervals and the novelty limits of `pairs`.

    A target that `pairs` never label keeps its interval.

    Raises:
        ValueError: If a labelled target has too few pairs for `level`.
    """
    spec = model.spec
    correlation_length = estimate_correlation_length(spec.history_length, pairs)
    min_pair_count = math.ceil(compute_min_pair_count(level) * correlation_length)
    measurement = _measure(model, pairs)
    is_labelled = _check_label_counts(spec, measurement.scores, min_pair_count, level)
    if spec.task is Task.REGRESSION:
        if may_find_drift:
            measurement = _try_drift(measurement, pairs)
        measurement = _remove_bias(measurement, pairs, is_labelled)
    model, scores = measurement
    if is_labelled.all():
        return replace(model, calibration=fit_calibration(spec, scores, pairs))

    names = [name for name, flag in zip(spec.space.names, is_labelled, strict=False) if not flag]
    if names:
        logger.warning(
            "The intervals of %s are unchanged: no pair labels them", format_names(names)
        )
    errors = np.where(is_labelled, scores.errors, 0)
    calibration = fit_calibration(spec, scores._replace(errors=errors), pairs)
    return replace(model, calibration=calibration.keep_targets(model.calibration, ~is_labelled))


def _measure(model: Model, pairs: Pairs) -> _Measurement:
    """Score the graph on corrected frames. Any earlier shift of the targets is left out."""
    open_runner = partial(GraphRunner, model.graph, model.probe)
    chunks = model.correction.correct_pairs(pairs, model.spec.frame_spec).iterate_chunks()
    return _Measurement(model, measure_held_out_scores(model.spec, open_runner, chunks, len(pairs)))


def _try_drift(measurement: _Measurement, pairs: Pairs) -> _Measurement:
    """Return the measurement after a correction of gain and offset, if the labels confirm it."""
    model = measurement.model
    if TARGET_SCENE not in model.frame_statistics or len(pairs) < MIN_FRAME_COUNT:
        return measurement
    sequences = [
        chunk.frames
        for chunk in pairs.sample_subset().sample_subset(MAX_DRIFT_FRAME_COUNT).iterate_chunks()
    ]
    drift = measure_drift(model, DriftEvidence(unlabelled=sequences, empty=[]))
    if drift.z_score < MIN_Z_SCORE and not model.correction.has_drift:
        return measurement
    try:
        alternative = _measure(set_drift(model, drift.gain, drift.offset), pairs)
    except ValueError:  # the front end rejects every corrected frame
        return measurement
    if not alternative.error < MAX_DRIFT_ERROR_RATIO * measurement.error:
        return measurement
    logger.warning("Corrected a gain of %.4g and an offset of %.4g", drift.gain, drift.offset)
    return alternative


def _remove_bias(measurement: _Measurement, pairs: Pairs, is_labelled: np.ndarray) -> _Measurement:
    """Shift each target whose mean error is significant.

    A row's new error is from the bias of the other units, as a new frame's would be.
    """
    model, scores = measurement
    space = model.spec.space
    unit_indices = find_unit_indices(pairs, model.spec.history_length)[scores.row_indices]
    shift = np.resize(model.correction.target_shift, len(space)).astype(np.float32)
    shift[is_labelled[: len(space)]] = 0
    new_errors = scores.errors.copy()
    descriptions = []
    for index in np.flatnonzero(is_labelled[: len(space)]):
        rows = np.flatnonzero(np.isfinite(scores.errors[:, index]))
        scales = scores.scales[rows, index]
        errors = scores.errors[rows, index] * scales
        bias, unit_biases = _estimate_bias(errors, scales, unit_indices[rows])
        if bias:
            shift[index] = bias
            new_errors[rows, index] = (errors - unit_biases) / scales
            descriptions.append(f"{space.names[index]} {-bias:+.3g} {space.units[index]}".strip())
    if descriptions:
        logger.warning("Removed a bias: %s", format_names(descriptions))
    correction = replace(model.correction, target_shift=shift if shift.any() else shift[:0])
    return _Measurement(replace(model, correction=correction), scores._replace(errors=new_errors))


def _estimate_bias(
    errors: np.ndarray, scales: np.ndarray, unit_indices: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the weighted mean error, or 0 if it may be chance, and that of the other units."""
    centre = np.median(errors)
    limits = OUTLIER_DEVIATIONS * scales * np.mean(abs(errors - centre) / scales)
    weights = 1 / np.maximum(scales, np.median(scales)) ** 2
    unit_indices = np.unique_inverse(unit_indices).inverse_indices
    unit_weights = np.bincount(unit_indices, weights)
    unit_sums = np.bincount(unit_indices, weights * errors.clip(centre - limits, centre + limits))
    unit_count = len(unit_sums)
    if unit_count < 2:
        return 0, errors
    bias = unit_sums.sum() / unit_weights.sum()
    other_biases = (unit_sums.sum() - unit_sums) / (unit_weights.sum() - unit_weights)
    standard_error = math.sqrt((unit_count - 1) * other_biases.var())  # by the jackknife
    is_significant = abs(bias) > MIN_BIAS_Z_SCORE * standard_error
    return float(bias) if is_significant else 0, other_biases[unit_indices]


def _check_label_counts(
    spec: ModelSpec, scores: HeldOutScores, min_pair_count: int, level: float
) -> np.ndarray:
    """Return whether each scored value has labels. Each that has must have `min_pair_count`."""
    label_counts = (~np.isnan(scores.errors)).sum(axis=0)
    is_labelled = (label_counts > 0) | (spec.task is not Task.REGRESSION) | (not label_counts.any())
    if spec.task is Task.CLASSIFICATION:
        # The columns are the stages of a sequence, and each pair is counted in one of them.
        label_counts = np.full_like(label_counts, label_counts.sum())
    counts = np.ma.masked_array(label_counts, ~is_labelled)
    if counts.min() >= min_pair_count:
        return is_labelled
    qualifier = ""
    if counts.min() < counts.max():
        qualifier = f" with a label for {spec.scored_space.names[counts.argmin()]}"
    raise ValueError(
        f"`level={level}` needs at least {min_pair_count} pairs{qualifier}; got "
        f"{counts.min()}, so record more pairs or lower `level=`"
    )
