"""Distils a trained estimator's sampler into a covariance head."""

from dataclasses import replace

import torch
from torch import Tensor

from vlip.calibration.modes import detect_separate_modes
from vlip.models.deployment.model_file import COVARIANCE_HEAD_SAMPLE_COUNT
from vlip.models.networks.batch import Batch
from vlip.models.networks.estimators.covariance_head import (
    MAX_TARGET_COUNT,
    CovarianceHead,
    compute_covariance,
    compute_covariance_nll,
)
from vlip.models.networks.estimators.inverse_model import InverseModel, PosteriorSummary
from vlip.models.networks.estimators.network import Network

MIN_ROW_COUNT = 200
MAX_ROW_COUNT = 6000
CHUNK_ROW_COUNT = 128
VALIDATION_FRACTION = 0.25
MODE_CHECK_ROW_COUNT = 500
MAX_MULTIMODAL_FRACTION = 0.01


@torch.no_grad()
def add_covariance_head(network: Network, batch: Batch) -> None:
    """Give `network` a covariance head, if that is at least as accurate as its samples.

    The head is fitted on the first three quarters of `batch`. On the rest it must explain new
    samples as well as the covariance of `COVARIANCE_HEAD_SAMPLE_COUNT` other samples does.
    """
    target_count = len(network.spec.space)
    if not isinstance(network, InverseModel) or target_count > MAX_TARGET_COUNT:
        return
    if batch.row_count < MIN_ROW_COUNT:
        return
    summary = network.eval().summarise_batch(batch)
    indices = torch.linspace(0, batch.row_count - 1, min(batch.row_count, MAX_ROW_COUNT)).long()
    summary = PosteriorSummary(*(field[indices] for field in summary))
    generator = torch.Generator().manual_seed(0)
    first_estimates = _sample_covariances(network, summary, generator)
    second_estimates = _sample_covariances(network, summary, generator)
    mean_estimates = (first_estimates + second_estimates) / 2
    if not mean_estimates.isfinite().all():
        return

    training_count = round((1 - VALIDATION_FRACTION) * len(indices))
    training_rows = slice(training_count)
    validation_rows = slice(training_count, None)
    head = CovarianceHead(summary.context.shape[1], target_count)
    head.fit(summary.context[training_rows], mean_estimates[training_rows])
    unit_scale = torch.ones_like(summary.log_scale[validation_rows])
    predictions = head(summary.context[validation_rows], unit_scale)
    references = second_estimates[validation_rows]
    head_nll = compute_covariance_nll(predictions, references)
    sample_nll = compute_covariance_nll(first_estimates[validation_rows], references)
    if head_nll <= sample_nll:
        network.covariance_head = head
        network.architecture = replace(network.architecture, has_covariance_head=True)


@torch.no_grad()
def has_separate_modes(network: Network, batch: Batch) -> bool:
    """Return whether more than `MAX_MULTIMODAL_FRACTION` of the posteriors of `batch` have some."""
    if not isinstance(network, InverseModel) or len(network.spec.space) > MAX_TARGET_COUNT:
        return False
    summary = network.eval().summarise_batch(batch)
    stride = 1 + batch.row_count // MODE_CHECK_ROW_COUNT
    summary = PosteriorSummary(*(field[::stride] for field in summary))
    offsets = _sample_offsets(network, summary, torch.Generator().manual_seed(0))
    return detect_separate_modes(offsets.numpy()).any(1).mean() > MAX_MULTIMODAL_FRACTION


def _sample_offsets(
    network: InverseModel, summary: PosteriorSummary, generator: torch.Generator
) -> Tensor:
    """Return new samples less their mean, shape (N, S, D)."""
    shape = (len(summary.mean), network.noise_size, COVARIANCE_HEAD_SAMPLE_COUNT)
    samples = network.sample(summary, torch.randn(shape, generator=generator)).mT
    mean = network.target_transform.inverse_transform(summary.mean)[:, None]
    return torch.from_numpy(network.spec.space.compute_difference(samples.numpy(), mean.numpy()))


def _sample_covariances(
    network: InverseModel, summary: PosteriorSummary, generator: torch.Generator
) -> Tensor:
    """Return the covariance (N, D, D) of new samples for each row, in units of its scales."""
    covariances = []
    for fields in zip(*(field.split(CHUNK_ROW_COUNT) for field in summary), strict=True):
        chunk = PosteriorSummary(*fields)
        offsets = _sample_offsets(network, chunk, generator)
        scale = chunk.log_scale.exp() * network.target_transform.scale
        covariances.append(compute_covariance(offsets / scale[:, None]))
    return torch.cat(covariances)
