"""The proposals with which a VAE's density is estimated, by importance sampling of its latent."""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor

from vlip.models.networks.losses import compute_gaussian_nll

# Latents from the prior bound the weights where the Gaussian proposal is inaccurate.
PRIOR_FRACTION = 0.25
PRIOR_NOISE_THRESHOLD = NormalDist().inv_cdf(PRIOR_FRACTION)

SCORING_ITERATION_COUNT = 5
STEP_FRACTIONS = (0.0, 0.1, 0.4, 1.0)  # the candidates of each line search
FINITE_DIFFERENCE_STEP = 0.02  # in standard deviations of the prior

# Maps latents (N, S, L) to the mean and the log scale of the values, each of shape (N, S, D).
type Decoder = Callable[[Tensor], tuple[Tensor, Tensor]]


class GaussianProposal(NamedTuple):
    """A Gaussian over the latent of each row.

    Attributes:
        mean: Shape (N, 1, L).
        precision_factor: The lower Cholesky factor of the inverse covariance, shape (N, L, L).
    """

    mean: Tensor
    precision_factor: Tensor


def fit_laplace_proposal(values: Tensor, latent: Tensor, decode: Decoder) -> GaussianProposal:
    """Return the Laplace approximation to the posterior of a standard normal latent.

    A recognition network's diagonal Gaussian misses the correlations of that posterior, which costs
    several nats with many values. Fisher scoring finds the mode and the curvature.

    Args:
        values: Shape (N, 1, D).
        latent: The initial estimate of the mode, shape (N, 1, L).
        decode: The Gaussian decoder.
    """
    identity = torch.eye(latent.shape[2])
    probe_offsets = FINITE_DIFFERENCE_STEP * torch.cat([0 * identity[:1], identity])
    step_fractions = torch.tensor(STEP_FRACTIONS)[:, None]
    for _ in range(SCORING_ITERATION_COUNT):
        means, log_scales = decode(latent + probe_offsets)
        inverse_scale = (-log_scales[:, :1]).exp()
        z_scores = (values - means[:, :1]) * inverse_scale
        mean_jacobian = (means[:, 1:] - means[:, :1]) * (inverse_scale / FINITE_DIFFERENCE_STEP)
        scale_jacobian = (log_scales[:, 1:] - log_scales[:, :1]) / FINITE_DIFFERENCE_STEP
        gradient = z_scores @ mean_jacobian.mT + (z_scores**2 - 1) @ scale_jacobian.mT - latent
        jacobian = torch.cat([mean_jacobian, math.sqrt(2) * scale_jacobian], 2).double()
        factor = torch.linalg.cholesky_ex(identity + jacobian @ jacobian.mT).L.float()

        candidates = latent + step_fractions * torch.cholesky_solve(gradient.mT, factor).mT
        means, log_scales = decode(candidates)
        nll = compute_gaussian_nll(values - means, log_scales).sum(2) + (candidates**2).sum(2) / 2
        best_indices = nll.nan_to_num(math.inf).argmin(1)
        latent = candidates.take_along_dim(best_indices[:, None, None], 1)
    return GaussianProposal(latent, factor)


def sample_weighted_latents(
    proposal: GaussianProposal,
    *,
    prior_latents: Tensor,
    compute_prior_nll: Callable[[Tensor], Tensor],
    latent_noise: Tensor,
    selection_noise: Tensor,
) -> tuple[Tensor, Tensor]:
    """Sample a mixture of `proposal` and the latent's prior.

    Args:
        proposal: An approximation to the latent's posterior.
        prior_latents: Samples of the prior, shape (N, S, L).
        compute_prior_nll: Maps latents (N, S, L) to their negative log prior (N, S), without the
            constant that `compute_gaussian_nll` omits.
        latent_noise: Standard normal noise, shape (N, S, L).
        selection_noise: Standard normal noise that selects the component, shape (N, S).

    Returns:
        The latents (N, S, L), and their log importance weights (N, S), which include 1 / S.
    """
    mean, factor = proposal
    offsets = torch.linalg.solve_triangular(factor, latent_noise, upper=False, left=False)
    uses_prior = selection_noise[..., None] < PRIOR_NOISE_THRESHOLD
    latents = prior_latents.where(uses_prior, mean + offsets)
    prior_nll = compute_prior_nll(latents)
    log_determinant = factor.diagonal(dim1=1, dim2=2).log().sum(1, keepdim=True)
    proposal_nll = ((latents - mean) @ factor).square().sum(2) / 2 - log_determinant
    mixture_log_density = torch.logaddexp(
        math.log(PRIOR_FRACTION) - prior_nll, math.log(1 - PRIOR_FRACTION) - proposal_nll
    )
    return latents, -prior_nll - mixture_log_density - math.log(latents.shape[1])
