"""Comparing a trained network with the baselines on held-out pairs, and adding those that help."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from vlip.calibration.conformal import HeldOutScores
from vlip.calibration.novelty import count_ties
from vlip.models.calibrate import TOTAL_SAMPLE_COUNT, concatenate_held_out_scores
from vlip.models.data.pairs import Pairs
from vlip.models.networks.baselines.ensemble import BASELINES, Ensemble
from vlip.models.networks.estimators.inverse_model import (
    LOG_SCALE_RANGE,
    VALIDATION_CLIP_QUANTILE,
    InverseModel,
    PosteriorSummary,
)
from vlip.models.training.loop import ProgressCallback
from vlip.models.training.selection.blending import Blender, HeldOutPredictions
from vlip.models.training.selection.labelled_rows import LabelledRows

STAGE_NAME = "baselines"
# The blend's error must be below the network's by this fraction.
MIN_GAIN = 0.03
# A blend moves a posterior's modes. It needs this gain if it lowers the held-out density, or if the
# network knows a prior beyond the pairs, where no baseline has been tested.
DECISIVE_GAIN = 0.1
MIN_NEAR_GAIN = 0.25  # on rows of the training groups, for those rows to affect the blend
CHUNK_ROW_COUNT = 256  # bounds the memory of the distances to the stored rows

type Member = tuple[str, nn.Module]  # a key of `BASELINES`, and a fitted baseline


class HoldOut(NamedTuple):
    """A trained network, and pairs that test it beside the baselines.

    Attributes:
        network: It was trained on neither `far` nor `near`.
        training: The pairs to fit the baselines to.
        far: The pairs that calibration uses.
        near: If groups differ, more pairs from the groups of `training`.
    """

    network: InverseModel
    training: Pairs
    far: Pairs
    near: Pairs | None = None


class StackingResult(NamedTuple):
    """The held-out results of a model after `add_baselines`.

    Attributes:
        scores: For calibration.
        pairs: The pairs that `scores` are from.
        errors: The error of the model, its network and each baseline, as a fraction of the
            prior's. Each is the mean over the targets of a ratio of RMS errors.
    """

    scores: HeldOutScores
    pairs: Pairs
    errors: dict[str, float]


class _Evaluation(NamedTuple):
    network: InverseModel
    rows: LabelledRows
    summary: PosteriorSummary
    predictions: HeldOutPredictions


@torch.no_grad()
def add_baselines(
    network: InverseModel,
    pairs: Pairs,
    hold_outs: Sequence[HoldOut],
    progress: ProgressCallback,
    *,
    has_wider_prior: bool,
    inherited_members: Sequence[Member] = (),
) -> StackingResult | None:
    """Give `network` an ensemble if that lowers the held-out error. None means too few labels.

    Args:
        network: The final network, which has no ensemble yet.
        pairs: All the pairs, which the final baselines are fitted to.
        hold_outs: The tests that choose the baselines and their weights.
        progress: Receives the number of completed fits.
        has_wider_prior: Whether the network has learned targets beyond those of `pairs`.
        inherited_members: The baselines of an earlier model with the same normalisation.
    """
    evaluations = []
    for index, hold_out in enumerate(hold_outs):
        progress(STAGE_NAME, index, len(hold_outs) + 1)
        members = _fit_members(hold_out.network, hold_out.training, list(BASELINES))
        if members is None:
            return None
        for is_near, held_out_pairs in ((False, hold_out.far), (True, hold_out.near)):
            if held_out_pairs:
                all_members = [*inherited_members, *members]
                evaluations.append(
                    _evaluate(hold_out.network, all_members, held_out_pairs, is_near)
                )
    evaluations = _drop_unhelpful_near_rows(evaluations)
    predictions = _concatenate_predictions(evaluations)
    blender = Blender(predictions, network.target_transform)
    indices = blender.select_members()
    summaries = _blend_summaries(evaluations, *blender.predict(indices))
    gain = 1 - blender.measure_error(indices) / blender.measure_error([])
    is_harmless = not has_wider_prior and _keeps_density(evaluations, summaries)
    # A network with selected inputs was chosen for its modes, so no gain in the mean may move them.
    decisive_gain = math.inf if network.architecture.input_indices else DECISIVE_GAIN
    if not gain >= (MIN_GAIN if is_harmless else decisive_gain):
        indices = []
        summaries = [evaluation.summary for evaluation in evaluations]

    if indices:
        inherited_count = len(inherited_members)
        names = [list(BASELINES)[i - inherited_count] for i in indices if i >= inherited_count]
        members = [inherited_members[index] for index in indices if index < inherited_count]
        members += _fit_members(network, pairs, names) or []
        _attach_ensemble(network, members).set_blend(blender.fit(indices))
    progress(STAGE_NAME, len(hold_outs) + 1, len(hold_outs) + 1)

    far_results = [
        (evaluation, summary)
        for evaluation, summary in zip(evaluations, summaries, strict=True)
        if not evaluation.predictions.is_near.any()
    ]
    far_rows = np.concatenate([evaluation.rows.pairs.row_indices for evaluation, _ in far_results])
    samples_per_row = max(1, TOTAL_SAMPLE_COUNT // len(far_rows))
    scores = [_compute_scores(*result, samples_per_row) for result in far_results]
    model_mean = torch.cat([summary.mean for summary in summaries])
    return StackingResult(
        scores=concatenate_held_out_scores(scores),
        pairs=replace(pairs, row_indices=np.sort(far_rows)),
        errors=_compare_errors(network, predictions, model_mean),
    )


def detach_members(network: InverseModel) -> list[Member]:
    """Remove the ensemble of `network`, if it has one, and return its baselines."""
    modules = network.ensemble.members if network.ensemble else nn.ModuleList()
    members = list(zip(network.architecture.baselines, modules, strict=True))
    network.ensemble = None
    network.architecture = replace(network.architecture, baselines=())
    return members


def _attach_ensemble(network: InverseModel, members: Sequence[Member]) -> Ensemble:
    names, modules = zip(*members, strict=True)
    network.architecture = replace(network.architecture, baselines=names)
    network.ensemble = network.build_ensemble()
    network.ensemble.members = nn.ModuleList(modules)
    return network.ensemble.eval()


def _fit_members(network: InverseModel, pairs: Pairs, names: Sequence[str]) -> list[Member] | None:
    data = LabelledRows.read(network, pairs).build_training_set()
    if data is None or not data.inputs.isfinite().all():
        return None
    members: list[Member] = []
    for name in names:
        baseline = BASELINES[name]()
        baseline.fit(data)
        members.append((name, baseline))
    return members


def _evaluate(
    network: InverseModel, members: Sequence[Member], pairs: Pairs, is_near: bool
) -> _Evaluation:
    rows = LabelledRows.read(network, pairs)
    summary = network.summarise_batch(rows.batch)
    means = []
    log_distances = []
    for _, member in members:
        outputs = [member(inputs) for inputs in rows.inputs.split(CHUNK_ROW_COUNT)]
        means.append(torch.cat([output.mean for output in outputs]))
        if outputs[0].log_distance is None:
            log_distances.append(torch.full_like(summary.presence_logit, torch.nan))
        else:
            log_distances.append(torch.cat([output.log_distance for output in outputs]))
    predictions = HeldOutPredictions(
        mean=summary.mean,
        log_scale=summary.log_scale,
        member_means=torch.stack(means, 1),
        log_distances=torch.cat(log_distances, 1),
        targets=network.target_transform(rows.batch.targets),
        is_near=torch.full((rows.batch.row_count,), is_near),
        unit_indices=rows.unit_indices,
    )
    return _Evaluation(network, rows, summary, predictions)


def _drop_unhelpful_near_rows(evaluations: list[_Evaluation]) -> list[_Evaluation]:
    """Keep the near rows only if a blend gains much on them, since it then suits far rows less."""
    near = [evaluation for evaluation in evaluations if evaluation.predictions.is_near.any()]
    if not near:
        return evaluations
    predictions = _concatenate_predictions(near)
    predictions = predictions._replace(is_near=~predictions.is_near)
    blender = Blender(predictions, near[0].network.target_transform)
    error = blender.measure_error(range(predictions.member_means.shape[1]))
    if error < (1 - MIN_NEAR_GAIN) * blender.measure_error([]):
        return evaluations
    return [evaluation for evaluation in evaluations if not evaluation.predictions.is_near.any()]


def _concatenate_predictions(evaluations: Sequence[_Evaluation]) -> HeldOutPredictions:
    """Join the predictions of `evaluations`, and number their units consecutively."""
    renumbered_parts = []
    unit_count = 0
    for *_, part in evaluations:
        renumbered_parts.append(part._replace(unit_indices=unit_count + part.unit_indices))
        unit_count += int(part.unit_indices.max()) + 1
    return HeldOutPredictions._make(map(torch.cat, zip(*renumbered_parts, strict=True)))


def _blend_summaries(
    evaluations: Sequence[_Evaluation], mean: Tensor, log_scale: Tensor
) -> list[PosteriorSummary]:
    """Return each evaluation's summary, with its rows of the blended `mean` and `log_scale`."""
    sizes = [evaluation.rows.batch.row_count for evaluation in evaluations]
    parts = zip(mean.split(sizes), log_scale.clamp(*LOG_SCALE_RANGE).split(sizes), strict=True)
    return [
        evaluation.summary._replace(mean=part_mean, log_scale=part_log_scale)
        for evaluation, (part_mean, part_log_scale) in zip(evaluations, parts, strict=True)
    ]


def _keeps_density(
    evaluations: Sequence[_Evaluation], summaries: Sequence[PosteriorSummary]
) -> bool:
    """Return whether the held-out targets are as probable under `summaries` as before."""
    changes = []
    for evaluation, summary in zip(evaluations, summaries, strict=True):
        nlls = []
        for candidate in (summary, evaluation.summary):
            torch.manual_seed(0)
            nll = evaluation.network.compute_nll(evaluation.predictions.targets, candidate)
            nlls.append(nll.clamp(max=nll.nanquantile(VALIDATION_CLIP_QUANTILE)).nansum())
        changes.append(nlls[0] - nlls[1])
    return bool(sum(changes) <= 0)


def _compute_scores(
    evaluation: _Evaluation, summary: PosteriorSummary, samples_per_row: int
) -> HeldOutScores:
    """Return what `measure_held_out_scores` would, for a model that gives `summary`."""
    network, rows, _, _ = evaluation
    spec = network.spec
    features, _ = network.prepare_inputs(rows.batch)
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(len(features), network.noise_size, samples_per_row, generator=generator)
    samples, scores, *_ = network.predict_from_summary(features, summary, noise)
    mean = scores.mean.numpy()
    scale = scores.scale.numpy()
    sample_errors = (
        spec.space.compute_difference(samples.mT.numpy(), mean[:, None]) / scale[:, None]
    )
    tie_counts: list[tuple[int, int]] = []
    for chunk in rows.pairs.iterate_chunks():
        tie_counts += map(count_ties, spec.frame_spec.to_real(chunk.frames))
    return HeldOutScores(
        errors=spec.space.compute_difference(rows.batch.targets.numpy(), mean) / scale,
        sample_errors=sample_errors.reshape(-1, len(spec.space)),
        residual_scores=scores.residual_score[:, 0].numpy(),
        tie_counts=np.array(tie_counts),
    )


def _compare_errors(
    network: InverseModel, predictions: HeldOutPredictions, model_mean: Tensor
) -> dict[str, float]:
    """Return `StackingResult.errors`. The prior's estimate is the mean of the held-out targets."""
    transform = network.target_transform
    is_far = ~predictions.is_near
    targets = predictions.targets[is_far]

    def compute_rms_errors(mean: Tensor) -> Tensor:
        return transform.compute_residual(targets, mean).square().nanmean(0).sqrt()

    prior_errors = compute_rms_errors(transform.embed(targets).nanmean(0, keepdim=True))
    baseline_means = predictions.member_means[:, -len(BASELINES) :].unbind(1)
    means = {"model": model_mean, "network": predictions.mean}
    means |= zip(BASELINES, baseline_means, strict=True)
    is_varying = prior_errors > 0
    if not is_varying.any():
        return {}
    return {
        name: float((compute_rms_errors(mean[is_far]) / prior_errors)[is_varying].mean())
        for name, mean in means.items()
    }
