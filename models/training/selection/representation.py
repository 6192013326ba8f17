"""Choosing a front end and a history length, by the error of a quick kernel ridge regression."""

import math
from dataclasses import replace

import numpy as np
import torch

from vlip.models.core.problem import LabelledSequence, ModelSpec
from vlip.models.data.pairs import Pairs
from vlip.models.data.splitting import find_coarsest_units
from vlip.models.factory import build_front_end
from vlip.models.networks.baselines.ensemble import append_moving_averages
from vlip.models.networks.baselines.kernel_ridge import compute_kernel, tune_kernel
from vlip.models.networks.baselines.metric import (
    MAX_ROW_COUNT,
    solve_kernel_ridge,
)
from vlip.models.networks.batch import Batch, extract_sequence_features
from vlip.models.networks.config import Architecture
from vlip.models.networks.encoders.foreground import ForegroundFrontEnd
from vlip.models.networks.encoders.point_set import PointSetFrontEnd
from vlip.models.networks.estimators.inverse_model import InverseModel
from vlip.models.training.loop import ProgressCallback
from vlip.models.training.selection.labelled_rows import MIN_ROW_COUNT, LabelledRows

STAGE_NAME = "choosing features"
FRONT_END_DESCRIPTIONS = {
    "logarithmic": "the logarithm of each value",
    "relative": "each frame relative to its peak",
    "foreground": "each frame as a target against a background",
    "points": "each frame as a set of points",
}
MAX_INDEPENDENT_ROW_COUNT = 2000
MAX_SERIES_ROW_COUNT = 8000
MAX_ERROR_RATIO = 0.95  # an alternative needs this fraction of the default's error, or less
# With few units, several splits are averaged.
SUFFICIENT_UNIT_COUNT = 300
MAX_SPLIT_COUNT = 3

LONG_HISTORY_FACTOR = 4
MAX_HISTORY_LENGTH = 128
MIN_PAIRS_PER_LONG_HISTORY_FRAME = 100

GROUP_FOLD_COUNT = 4
MAX_ALIKE_GROUP_ERROR_RATIO = 1.04


def choose_representation(
    spec: ModelSpec, pairs: Pairs, progress: ProgressCallback, *, may_extend_history: bool
) -> ModelSpec:
    """Return `spec`, with another front end or a longer history if that is clearly better."""
    names = _list_front_ends(spec, pairs)
    errors: dict[str, float] = {}
    for name in (spec.front_end, *names) if names else ():
        progress(STAGE_NAME, len(errors), len(names) + 1)
        rows = _read_rows(replace(spec, front_end=name), pairs)
        unit_indices = torch.tensor(find_coarsest_units(rows.pairs, spec.history_length))
        errors[name] = _measure_error(rows._replace(unit_indices=unit_indices))
        progress(STAGE_NAME, len(errors), len(names) + 1)
    if errors and min(errors.values()) < MAX_ERROR_RATIO * errors[spec.front_end]:
        spec = replace(spec, front_end=min(errors, key=errors.__getitem__))
    return _choose_history(spec, pairs) if may_extend_history else spec


@torch.no_grad()
def have_distinct_groups(spec: ModelSpec, pairs: Pairs) -> bool:
    """Return whether a row's error is larger if no row of its group is in the training set."""
    if pairs.group_ids is None:
        return False
    rows = _read_rows(spec, pairs)
    assert rows.pairs.group_ids is not None
    groups, group_indices = np.unique_inverse(rows.pairs.group_ids[rows.pairs.row_indices])
    data = rows.build_training_set()
    if len(groups) < 2 or data is None:
        return False
    _, length_scale, penalty = tune_kernel(data)
    labelled_indices = torch.where(rows.labelled_mask)[0]
    fold_indices = torch.tensor(group_indices)[labelled_indices][data.order] % GROUP_FOLD_COUNT
    points = (data.inputs @ data.metric / length_scale).double()

    def measure_error(is_training: torch.Tensor, is_scored: torch.Tensor) -> float:
        centres = points[is_training][:MAX_ROW_COUNT]
        targets = data.targets[is_training][:MAX_ROW_COUNT]
        kernel = compute_kernel(centres, centres)
        coefficients = solve_kernel_ridge(kernel, targets, penalty)
        predictions = compute_kernel(points[is_scored], centres) @ coefficients
        return float((predictions - data.targets[is_scored]).abs().sum())

    unseen_error = seen_error = 0.0
    for fold_index in fold_indices.unique():
        is_in_fold = fold_indices == fold_index
        is_scored = is_in_fold & (data.unit_indices % 2 == 0)
        if is_scored.any() and (~is_in_fold).sum() >= MIN_ROW_COUNT:
            unseen_error += measure_error(~is_in_fold, is_scored)
            seen_error += measure_error(~is_scored, is_scored)
    return unseen_error >= MAX_ALIKE_GROUP_ERROR_RATIO * seen_error


def _list_front_ends(spec: ModelSpec, pairs: Pairs) -> list[str]:
    """Return the alternatives to the front end `plain` that suit the shape of the frames."""
    frame_spec = spec.frame_spec
    if spec.front_end != "plain" or frame_spec.is_complex:
        return []
    is_supported = {
        "logarithmic": True,
        "relative": math.prod(frame_spec.shape) > 1,
        "foreground": ForegroundFrontEnd.supports(frame_spec),
        "points": PointSetFrontEnd.supports(pairs.frames[pairs.sample_subset().row_indices]),
    }
    return [name for name in is_supported if is_supported[name]]


def _choose_history(spec: ModelSpec, pairs: Pairs) -> ModelSpec:
    """Return `spec`, with a longer history if the sequences can fill one and it is better."""
    sequence_lengths = np.bincount(pairs.sequence_indices)[pairs.sequence_indices]
    long_length = min(
        LONG_HISTORY_FACTOR * spec.history_length,
        MAX_HISTORY_LENGTH,
        int(np.median(sequence_lengths)) // LONG_HISTORY_FACTOR,
        len(pairs) // MIN_PAIRS_PER_LONG_HISTORY_FRAME,
    )
    if not 1 < spec.history_length < long_length:
        return spec
    long_spec = replace(spec, history_length=long_length)
    network = _build_normalised_network(long_spec, pairs)
    rows = LabelledRows.read(network, pairs)
    # Both lengths are tested on the same segments.
    inputs = append_moving_averages(*network.prepare_inputs(rows.batch), spec.history_length - 1)
    is_better = _measure_error(rows) < MAX_ERROR_RATIO * _measure_error(
        rows._replace(inputs=inputs)
    )
    return long_spec if is_better else spec


def _measure_error(rows: LabelledRows) -> float:
    """Return the held-out error of the kernel ridge regression, or infinity if it has none."""
    if not rows.inputs.isfinite().all():
        return math.inf
    split_count = math.ceil(SUFFICIENT_UNIT_COUNT / len(rows.unit_indices.unique()))
    if len(rows.inputs) > MAX_INDEPENDENT_ROW_COUNT:
        split_count = 1  # these are segments of a time series, and each holds many poses
    errors = []
    for seed in range(min(split_count, MAX_SPLIT_COUNT)):
        data = rows.build_training_set(seed)
        errors.append(tune_kernel(data)[0] if data else math.inf)
    return float(np.mean(errors))


def _read_rows(spec: ModelSpec, pairs: Pairs) -> LabelledRows:
    """Return a subset of `pairs`, normalised as a network of `spec` would normalise it."""
    is_series = pairs.sequence_ids is not None and not pairs.has_static_poses
    row_count = MAX_SERIES_ROW_COUNT if is_series else MAX_INDEPENDENT_ROW_COUNT
    subset = pairs.sample_subset(row_count, independent_rows=not is_series)
    return LabelledRows.read(_build_normalised_network(spec, pairs), subset)


def _build_normalised_network(spec: ModelSpec, pairs: Pairs) -> InverseModel:
    """Return an untrained network, which serves only for its normalisation."""
    front_end = build_front_end(spec)
    network = InverseModel(spec, Architecture(width=8, depth=0), front_end)
    subset = pairs.sample_subset().sample_subset(MAX_INDEPENDENT_ROW_COUNT)
    examples = LabelledSequence.concatenate(subset.iterate_chunks())
    front_end.fit_normalisation(extract_sequence_features(examples, front_end, spec.frame_spec))
    network.fit_normalisation(Batch.from_sequence(examples, front_end, spec.frame_spec))
    return network
