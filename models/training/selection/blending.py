"""Fitting the weights that combine a network with baselines, from their held-out predictions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from scipy.optimize import nnls
from torch import Tensor

from vlip.models.networks.baselines.ensemble import Blend, MemberPredictions
from vlip.models.networks.target_transform import TargetTransform

CROSS_FITTING_FOLD_COUNT = 4
# The errors' correlations are shrunk as if this many more units had shown none.
CORRELATION_PRIOR_UNIT_COUNT = 4
MIN_CORRELATION_SHRINKAGE = 1e-3
MIN_ERROR = 1e-6  # in standard deviations of the target
LOG_SCALE_GAINS = (1.0, 0.5, 0.0)
NEAR_PRIOR_LOG_ODDS = -3.0  # a frame counts as near only on strong evidence
MIN_MEMBER_GAIN = 0.015  # the relative error that a baseline must save, to be kept


class HeldOutPredictions(NamedTuple):
    """What a network and B baselines predict for N rows that they were not trained on.

    Attributes:
        mean: The network's embedded mean, shape (N, E).
        log_scale: Its log scale, shape (N, D).
        member_means: Shape (N, B, E).
        log_distances: Each baseline's log distance, shape (N, B), or NaN if it measures none.
        targets: The standardised targets, shape (N, D), with NaN where there is no label.
        is_near: Whether each row is from a group that training also used, when groups differ.
        unit_indices: Rows with equal indices are not independent.
    """

    mean: Tensor
    log_scale: Tensor
    member_means: Tensor
    log_distances: Tensor
    targets: Tensor
    is_near: Tensor
    unit_indices: Tensor

    def select_rows(self, mask: Tensor) -> "HeldOutPredictions":
        """Return the rows where `mask` is true."""
        return HeldOutPredictions._make(field[mask] for field in self)

    def select_members(self, indices: Sequence[int]) -> MemberPredictions:
        """Return what `predict_members` gives for the baselines at `indices`."""
        log_distance = torch.zeros_like(self.mean[:, :1])
        for column in self.log_distances[:, list(indices)].split(1, 1):
            log_distance = column.where(~column.isnan(), log_distance)
        return MemberPredictions(self.member_means[:, list(indices)].transpose(0, 1), log_distance)


class Blender:
    """Fits blends of the baselines in `rows`, whose targets `transform` embeds."""

    def __init__(self, rows: HeldOutPredictions, transform: TargetTransform) -> None:
        self._rows = rows
        self._transform = transform

    def select_members(self) -> list[int]:
        """Return the indices of the baselines that are worth their cost. Later ones cost more."""
        indices = list(range(self._rows.member_means.shape[1]))
        error = self.measure_error(indices)
        for removed_index in indices[::-1]:
            remaining_indices = [index for index in indices if index != removed_index]
            remaining_error = self.measure_error(remaining_indices)
            if remaining_error < (1 + MIN_MEMBER_GAIN) * error:
                indices = remaining_indices
                error = min(error, remaining_error)
        return indices

    def measure_error(self, indices: Sequence[int]) -> float:
        """Return the geometric mean of the blend's RMS errors, over targets, and near and far."""
        rows = self._rows
        mean, _ = self.predict(indices)
        squared_errors = self._transform.compute_residual(rows.targets, mean).square()
        variances = [squared_errors[rows.is_near == case].nanmean(0) for case in (False, True)]
        return float((torch.stack(variances).sqrt() + MIN_ERROR).log().nanmean().exp())

    def predict(self, indices: Sequence[int]) -> tuple[Tensor, Tensor]:
        """Return each row's blended mean and log scale, from a blend fitted to other units."""
        rows = self._rows
        mean = rows.mean.clone()
        log_scale = rows.log_scale.clone()
        fold_indices = rows.unit_indices % CROSS_FITTING_FOLD_COUNT
        for fold_index in fold_indices.unique() if indices else ():
            mask = fold_indices == fold_index
            if mask.all():
                continue
            blend = Blender(rows.select_rows(~mask), self._transform).fit(indices)
            members = rows.select_rows(mask).select_members(indices)
            mean[mask], log_scale[mask] = blend.apply(mean[mask], log_scale[mask], members)
        return mean, log_scale

    def fit(self, indices: Sequence[int]) -> Blend:
        """Return the blend of the network with the baselines at `indices`."""
        rows = self._rows
        members = rows.select_members(indices)
        target_count = rows.targets.shape[1]
        gate = _fit_gate(members.log_distance[:, 0], rows.is_near)
        blend = Blend(torch.empty(0), torch.zeros(2, target_count), torch.ones(1), gate)

        # The far rows and the near rows have the same total weight.
        balance = 1 / rows.is_near.long().bincount()[rows.is_near.long()]
        nearness = blend.compute_nearness(members.log_distance)[:, 0]
        case_weights = balance * torch.stack([~rows.is_near, nearness]) + MIN_ERROR * balance
        errors = torch.cat([rows.mean[None], members.means]) - self._transform.embed(rows.targets)
        weights = [self._fit_weights(errors, row_weights) for row_weights in case_weights]
        blend = blend._replace(weights=torch.stack(weights))
        mean, _ = blend.apply(rows.mean, rows.log_scale, members)
        return self._fit_scale(blend, mean, case_weights)

    def _fit_weights(self, errors: Tensor, row_weights: Tensor) -> Tensor:
        """Return the baselines' weights (B, E) that minimise the `errors` (1 + B, N, E)."""
        errors = errors.nan_to_num().double() * row_weights[:, None].sqrt()
        expansion = self._transform.expansion_matrix.double()  # joins an angle's two columns
        covariances = torch.einsum("ane,bne->eab", errors, errors)
        covariances = torch.einsum("de,eab->dab", expansion, covariances) / row_weights.sum()
        unit_count = len(self._rows.unit_indices.unique())
        shrinkage = CORRELATION_PRIOR_UNIT_COUNT / (unit_count + CORRELATION_PRIOR_UNIT_COUNT)
        shrinkage = max(shrinkage, MIN_CORRELATION_SHRINKAGE)
        variances = covariances.diagonal(dim1=1, dim2=2) + MIN_ERROR**2
        covariances = (1 - shrinkage) * covariances + shrinkage * variances.diag_embed()
        weights = np.stack([_minimise_variance(covariance) for covariance in covariances.numpy()])
        return (torch.tensor(weights).T @ expansion)[1:].float()

    def _fit_scale(self, blend: Blend, mean: Tensor, case_weights: Tensor) -> Blend:
        """Return `blend` with a scale in whose units its errors are as large as the network's."""
        rows = self._rows
        errors = self._transform.compute_residual(rows.targets, mean).abs() + MIN_ERROR
        is_labelled = ~errors.isnan()
        total_weights = (case_weights @ is_labelled.float()).clamp(min=1e-30)

        def compute_offsets(gain: float) -> Tensor:
            ratios = (errors * (-gain * rows.log_scale).exp()).nan_to_num()
            return (case_weights @ ratios / total_weights).clamp(min=MIN_ERROR).log()

        def compute_laplace_nll(gain: float) -> float:
            log_scale_sums = case_weights @ (gain * rows.log_scale * is_labelled)
            return float((total_weights * compute_offsets(gain) + log_scale_sums).sum())

        gain = min(LOG_SCALE_GAINS, key=compute_laplace_nll)
        network_errors = self._transform.compute_residual(rows.targets, rows.mean).abs()
        network_ratios = (network_errors / rows.log_scale.exp())[~rows.is_near].nanmean(0)
        reference = network_ratios.nan_to_num(1).clamp(min=MIN_ERROR).log()
        return blend._replace(
            log_scale_offsets=compute_offsets(gain) - reference, log_scale_gain=torch.tensor([gain])
        )


def _fit_gate(log_distances: Tensor, is_near: Tensor) -> Tensor:
    """Return the slope and the intercept of the log odds of `is_near`, by linear discriminants."""
    near, far = log_distances[is_near], log_distances[~is_near]
    if min(len(near), len(far)) < 2 or near.mean() >= far.mean():
        return torch.tensor([0.0, NEAR_PRIOR_LOG_ODDS])
    slope = (near.mean() - far.mean()) / ((near.var() + far.var()) / 2 + MIN_ERROR)
    return torch.stack([slope, NEAR_PRIOR_LOG_ODDS - slope * (near.mean() + far.mean()) / 2])


def _minimise_variance(covariance: np.ndarray) -> np.ndarray:
    """Return the weights, none negative and with a sum of 1, that give the least variance."""
    root = np.linalg.cholesky(covariance / covariance.trace())
    weights, _ = nnls(root.T, np.linalg.solve(root, np.ones(len(root))))
    return weights / weights.sum()
