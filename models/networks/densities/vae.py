"""The conditional variational autoencoder of VICI (Tonolini's thesis, section 3.2)."""

from typing import override

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from vlip.models.networks.densities.base import ConditionalDensity
from vlip.models.networks.densities.importance_sampling import (
    fit_laplace_proposal,
    sample_weighted_latents,
)
from vlip.models.networks.layers import build_mlp, build_small_init_linear
from vlip.models.networks.losses import GAUSSIAN_LOG_NORMALISER, compute_gaussian_nll, sample_latent

LOG_SCALE_RANGE = (-5.0, 3.0)


class ConditionalVAE(nn.Module, ConditionalDensity[Tensor]):
    """A VAE whose latent prior and decoder both read a context (N, context size).

    A linear path from the latent to the values represents low-rank Gaussians exactly.
    """

    def __init__(
        self, value_size: int, context_size: int, latent_size: int, hidden_size: int = 64
    ) -> None:
        super().__init__()
        self.noise_split_sizes = [latent_size, value_size]
        self.context_projection = nn.Linear(context_size, hidden_size)
        self.prior = build_small_init_linear(context_size, 2 * latent_size)
        self.recognition_network = build_mlp(
            value_size + context_size, 2 * hidden_size, 2 * latent_size
        )
        self.recognition_skip = build_small_init_linear(value_size, 2 * latent_size)
        self.latent_projection = nn.Linear(latent_size, hidden_size, bias=False)
        self.decoder = nn.Sequential(
            nn.Linear(hidden_size, hidden_size),
            nn.SiLU(),
            build_small_init_linear(hidden_size, 2 * value_size),
        )
        self.decoder_skip = nn.Linear(latent_size, value_size, bias=False)

    @property
    @override
    def noise_size(self) -> int:
        return sum(self.noise_split_sizes)

    @override
    def compute_nll(self, values: Tensor, context: Tensor) -> Tensor:
        """Return the negative ELBO (N,) of `values` (N, D). NaN values are left out."""
        known_mask = ~values.isnan()
        values = values.nan_to_num()
        latent_noise, kl_divergence = sample_latent(*self._encode(values, context))
        decoder_outputs, skip_mean = self._decode(latent_noise, context)
        mean, log_scale = _split_moments(decoder_outputs, axis=1)
        value_nll = compute_gaussian_nll(values - mean - skip_mean, log_scale) * known_mask
        return value_nll.sum(1) + kl_divergence + GAUSSIAN_LOG_NORMALISER * known_mask.sum(1)

    @override
    def sample(self, context: Tensor, noise: Tensor) -> Tensor:
        latent_noise, value_noise = noise.split(self.noise_split_sizes, 1)
        decoder_outputs, skip_mean = self._decode(latent_noise.mT, context[:, None])
        mean, log_scale = _split_moments(decoder_outputs.mT, axis=1)
        return mean + skip_mean.mT + log_scale.exp() * value_noise

    def estimate_log_density(self, values: Tensor, context: Tensor, noise: Tensor) -> Tensor:
        """Estimate the log density (N,) of `values` (N, D), with `noise` (N, noise size, S)."""

        def decode_moments(latents: Tensor) -> tuple[Tensor, Tensor]:
            decoder_outputs, skip_mean = self._decode(latents, context[:, None])
            mean, log_scale = _split_moments(decoder_outputs, axis=2)
            return mean + skip_mean, log_scale

        latent_noise, value_noise = noise.mT.split(self.noise_split_sizes, 2)
        initial_latent, _ = self._encode(values, context)
        latents, log_weights = sample_weighted_latents(
            fit_laplace_proposal(values[:, None], initial_latent[:, None], decode_moments),
            prior_latents=latent_noise,
            compute_prior_nll=lambda latents: latents.square().sum(2) / 2,
            latent_noise=latent_noise,
            selection_noise=value_noise[..., 0],
        )
        mean, log_scale = decode_moments(latents)
        value_nll = compute_gaussian_nll(values[:, None] - mean, log_scale).sum(2)
        return (log_weights - value_nll).logsumexp(1) - GAUSSIAN_LOG_NORMALISER * values.shape[1]

    def _encode(self, values: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and log scale of the latent's posterior, standardised by its prior."""
        moments = self.recognition_network(torch.cat([values, context], 1))
        return _split_moments(moments + self.recognition_skip(values), axis=1)

    def _decode(self, latent_noise: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        """Return the decoder's moments, and the term that the linear path adds to its mean."""
        prior_mean, prior_log_scale = _split_moments(self.prior(context), axis=-1)
        latent = prior_mean + prior_log_scale.exp() * latent_noise
        hidden = silu(self.latent_projection(latent) + self.context_projection(context))
        return self.decoder(hidden), self.decoder_skip(latent)


def _split_moments(outputs: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    mean, log_scale = outputs.chunk(2, axis)
    return mean, log_scale.clamp(*LOG_SCALE_RANGE)
