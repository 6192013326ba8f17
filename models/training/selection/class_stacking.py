"""Comparing a trained classifier with baselines on held-out pairs, and adding those that help."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from vlip.models.data.pairs import Pairs
from vlip.models.data.splitting import find_coarsest_units
from vlip.models.networks.baselines.base import Baseline, TrainingSet
from vlip.models.networks.baselines.class_ensemble import RANDOM_FILTERS, ClassEnsemble
from vlip.models.networks.baselines.ensemble import BASELINES
from vlip.models.networks.baselines.random_filters import RandomFilters
from vlip.models.networks.batch import Batch
from vlip.models.networks.estimators.classifier import Classifier, ImageStackFrontEnd
from vlip.models.training.augmentation import compute_frame_weights
from vlip.models.training.selection.labelled_rows import MAX_VALUE_COUNT, MIN_ROW_COUNT

MAX_READ_ROW_COUNT = 1 << 17
MAX_SAMPLED_ROW_COUNT = 1 << 13
MAX_SCORED_ROW_COUNT = 1 << 15
# A frame early in a gesture says little about its class, so late ones weigh more.
FRAME_WEIGHT_EXPONENT = 3
SCORE_GAINS = torch.logspace(-1, 1.7, 55)  # the inverse temperatures that are tried
SELECTION_ROUND_COUNT = 4
MIN_GAIN = 0.03  # the blend's cross-entropy must be below the network's by this fraction


class ClassBlend(NamedTuple):
    """The result of comparing a classifier with the baselines.

    Attributes:
        names: The baselines that help. There may be none.
        weights: Those of `ClassEnsemble` for them.
        errors: The error rate of the model, its network and each baseline, as a fraction of that
            of the most frequent class.
    """

    names: tuple[str, ...]
    weights: Tensor
    errors: dict[str, float]


class _ScoredRows(NamedTuple):
    """The scores (N, classes, 1 + B) of a network and B baselines, with labels and weights (N,)."""

    scores: Tensor
    labels: Tensor
    row_weights: Tensor

    def measure_loss(self, weights: Tensor) -> float:
        losses = cross_entropy(self.scores @ weights, self.labels, reduction="none")
        return float(losses @ self.row_weights)

    def measure_error_rate(self, weights: Tensor) -> float:
        return float(self.row_weights[(self.scores @ weights).argmax(1) != self.labels].sum())

    def calibrate_weights(self, weights: Tensor) -> Tensor:
        """Return the multiple of `weights` that has the lowest loss."""
        return min(SCORE_GAINS[:, None] * weights, key=self.measure_loss)


@torch.no_grad()
def blend_classifier(
    network: Classifier, training_pairs: Pairs, held_out_pairs: Pairs
) -> ClassBlend | None:
    """Give `network` an ensemble if that helps on `held_out_pairs`. None means too few labels."""
    names = (RANDOM_FILTERS,) if network.feature_lookback else tuple(BASELINES)
    ensemble = _fit_ensemble(network, names, training_pairs)
    rows = _score_rows(network, ensemble, held_out_pairs) if ensemble else None
    if ensemble is None or rows is None:
        return None
    unit_weights = torch.eye(1 + len(names))
    candidates = torch.stack([rows.calibrate_weights(weights) for weights in unit_weights])
    weights = _select_weights(rows, candidates)
    if rows.measure_loss(weights) >= (1 - MIN_GAIN) * rows.measure_loss(candidates[0]):
        weights = unit_weights[0]

    errors = {}
    prior_error = 1 - float(rows.labels.bincount(rows.row_weights).max())
    if prior_error > 1e-3:
        estimators = zip(("model", "network", *names), (weights, *unit_weights), strict=True)
        errors = {name: rows.measure_error_rate(row) / prior_error for name, row in estimators}
    indices = weights[1:].nonzero()[:, 0].tolist()
    blend = ClassBlend(
        names=tuple(names[index] for index in indices),
        weights=weights[[0, *(1 + index for index in indices)]],
        errors=errors,
    )
    ensemble.members = torch.nn.ModuleList(ensemble.members[index] for index in indices)
    _attach_ensemble(network, ensemble, blend)
    return blend


@torch.no_grad()
def apply_class_blend(network: Classifier, pairs: Pairs, blend: ClassBlend) -> None:
    """Give `network` the baselines of `blend`, fitted to `pairs`."""
    if blend.names and (ensemble := _fit_ensemble(network, blend.names, pairs)):
        _attach_ensemble(network, ensemble, blend)


def _attach_ensemble(network: Classifier, ensemble: ClassEnsemble, blend: ClassBlend) -> None:
    if blend.names:
        ensemble.weights = blend.weights.clone()
        network.ensemble = ensemble.eval()
        network.architecture = replace(network.architecture, baselines=blend.names)


def _select_weights(rows: _ScoredRows, candidates: Tensor) -> Tensor:
    """Average a few `candidates`, chosen greedily and with replacement (Caruana et al., 2004).

    The held-out pairs may be one person's, to whom free weights would overfit. The network
    always has half of the weight, since the final one trains for longer than that of a fold.
    """
    total = SELECTION_ROUND_COUNT // 2 * candidates[0]
    for count in range(SELECTION_ROUND_COUNT // 2 + 1, SELECTION_ROUND_COUNT + 1):
        total = count * min((total + candidates) / count, key=rows.measure_loss)
    return rows.calibrate_weights(total / SELECTION_ROUND_COUNT)


def _iterate_batches(network: Classifier, pairs: Pairs) -> Iterator[Batch]:
    for chunk in pairs.iterate_chunks():
        yield Batch.from_sequence(chunk, network.front_end, network.spec.frame_spec)


def _compute_row_weights(pairs: Pairs) -> Tensor:
    """Return weights (N,) that are 0 for a row with no label."""
    labels = torch.tensor(pairs.targets[pairs.row_indices]).nan_to_num()
    is_sequence_start = np.diff(pairs.sequence_indices, prepend=-1) != 0
    return compute_frame_weights(labels, is_sequence_start) ** FRAME_WEIGHT_EXPONENT * labels.any(1)


def _score_rows(network: Classifier, ensemble: ClassEnsemble, pairs: Pairs) -> _ScoredRows | None:
    pairs = pairs.sample_subset(MAX_SCORED_ROW_COUNT)
    row_weights = _compute_row_weights(pairs)
    scores = []
    for batch in _iterate_batches(network, pairs):
        inputs = network.prepare_inputs(batch)
        parts = [network.compute_logits(*inputs), *ensemble.compute_scores(*inputs)]
        scores.append(torch.stack(parts, 2))
    labels = torch.tensor(pairs.targets[pairs.row_indices]).nan_to_num().argmax(1)
    rows = _ScoredRows(torch.cat(scores), labels, row_weights / row_weights.sum())
    return rows if row_weights.any() and rows.scores.isfinite().all() else None


def _fit_ensemble(network: Classifier, names: Sequence[str], pairs: Pairs) -> ClassEnsemble | None:
    ensemble = network.build_ensemble(names)
    filters = ensemble.members[0] if names[0] == RANDOM_FILTERS else None
    assert filters is None or isinstance(filters, RandomFilters)
    affordable_row_count = MAX_VALUE_COUNT // network.front_end.feature_count
    if filters:
        examples = _iterate_batches(network, pairs.sample_subset(affordable_row_count))
        features, _ = network.prepare_inputs(Batch.concatenate(examples))
        if not features.isfinite().all():
            return None
        front_end = network.front_end
        background = torch.empty(0)
        if isinstance(front_end, ImageStackFrontEnd):
            background = front_end.background
        filters.draw_filters(features, background)
    pairs = pairs.sample_subset(MAX_READ_ROW_COUNT if filters else affordable_row_count)
    is_sampled = _sample_rows(pairs)
    if is_sampled.sum() < MIN_ROW_COUNT:
        return None

    parts = []
    masks = is_sampled.split([len(rows) for rows in pairs.chunk_row_indices])
    for batch, mask in zip(_iterate_batches(network, pairs), masks, strict=True):
        features, delay_line = network.prepare_inputs(batch)
        parts.append((filters.pool_responses(features, delay_line) if filters else features)[mask])
    inputs = torch.cat(parts)
    if not inputs.isfinite().all():
        return None
    if filters:
        filters.output_scale = (1 / inputs.std(0)).nan_to_num(posinf=0)
        inputs *= filters.output_scale
    labels = torch.tensor(pairs.targets[pairs.row_indices]).float()
    unit_indices = torch.tensor(find_coarsest_units(pairs, network.spec.history_length))
    data = TrainingSet(inputs, labels[is_sampled], unit_indices[is_sampled], seed=0)
    for member in [filters.ridge] if filters else ensemble.members:
        assert isinstance(member, Baseline)
        member.fit(data)
    return ensemble


def _sample_rows(pairs: Pairs) -> Tensor:
    """Return a mask of labelled rows, most of which are near the end of a gesture."""
    weights = _compute_row_weights(pairs)
    if not weights.any():
        return weights.bool()
    probabilities = weights * min(1 / weights.max(), MAX_SAMPLED_ROW_COUNT / weights.sum())
    return torch.rand(len(weights), generator=torch.Generator().manual_seed(0)) < probabilities
