"""The density of a network's samples, before calibration."""

import math
from abc import ABC, abstractmethod
from typing import override

import torch
from torch import Tensor
from torch.special import ndtri

from vlip.models.networks.batch import Batch
from vlip.models.networks.delay_line import StreamingDelayLine
from vlip.models.networks.densities.mixture import GaussianMixture
from vlip.models.networks.densities.truncation import to_unbounded
from vlip.models.networks.densities.vae import ConditionalVAE
from vlip.models.networks.densities.vitamin import VitaminContext, VitaminDensity
from vlip.models.networks.estimators.inverse_model import InverseModel, PosteriorSummary
from vlip.models.networks.estimators.network import Network
from vlip.models.networks.estimators.recurrent import RecurrentModel

REFERENCE_SAMPLE_COUNT = 512  # for each frame
IMPORTANCE_SAMPLE_COUNT = 256  # for each row of targets
QUADRATURE_NODE_COUNT = 32  # over the radius of a single circular target
LOWER_BOUND_REPEAT_COUNT = 8


class NetworkDensity(ABC):
    """Call `condition` with N frames, and then the other methods for those frames.

    Attributes:
        draws_per_row: The number of evaluations of the network's density for one row of targets.
    """

    draws_per_row: int

    @abstractmethod
    def condition(self, frames: Tensor, states: Tensor) -> None:
        """Read real `frames` (N, ...), and the `states` (N, state size) that precede them."""

    @abstractmethod
    def compute_log_density(self, frame_indices: Tensor, targets: Tensor) -> Tensor:
        """Return the log density (M,) of `targets` (M, D), each for one of `frame_indices` (M,)."""

    def sample_targets(self) -> Tensor | None:
        """Return samples (N, S, D), or None if the density is only bounded from below."""
        return None


class LowerBoundDensity(NetworkDensity):
    """The evidence lower bound of an estimator of images or of imputed frames, with no history."""

    draws_per_row = LOWER_BOUND_REPEAT_COUNT

    def __init__(self, network: Network) -> None:
        self._network = network

    @override
    def condition(self, frames: Tensor, states: Tensor) -> None:
        self._features = _extract_features(self._network, frames, StreamingDelayLine(states))

    @override
    def compute_log_density(self, frame_indices: Tensor, targets: Tensor) -> Tensor:
        batch = Batch(
            features=self._features[frame_indices],
            targets=targets,
            presence_mask=torch.ones(len(targets), dtype=torch.bool),
            time_index=torch.zeros_like(frame_indices),
        )
        bounds = [self._network.log_prob(batch) for _ in range(self.draws_per_row)]
        return torch.stack(bounds).mean(0)


class InverseModelDensity(NetworkDensity):
    """The density of an `InverseModel`, with its latent variables integrated out.

    A VAE's latent is integrated by importance sampling. Except in VItamin, a circular target is
    the angle of a point in the plane, whose radius is integrated by quadrature. Every row uses the
    same noise, so the result is a smooth function of the targets, and independent of other rows.
    """

    def __init__(self, network: InverseModel) -> None:
        self._network = network
        self._transform = network.target_transform
        self._has_radii = bool(network.spec.space.circular_indices) and not isinstance(
            network.density, VitaminDensity
        )
        circular_count = len(network.spec.space.circular_indices)
        node_count = 1
        if self._has_radii:
            node_count = QUADRATURE_NODE_COUNT if circular_count == 1 else IMPORTANCE_SAMPLE_COUNT
        is_exact = isinstance(network.density, GaussianMixture)
        self.draws_per_row = node_count if is_exact else IMPORTANCE_SAMPLE_COUNT
        self._radius_levels = _sample_latin_hypercube(circular_count, node_count).T
        latent_noise = ndtri(_sample_latin_hypercube(network.noise_size, self.draws_per_row))
        self._latent_noise = latent_noise.unflatten(1, (node_count, -1)).transpose(0, 1)
        self._noise = ndtri(_sample_latin_hypercube(network.noise_size, REFERENCE_SAMPLE_COUNT))

    @override
    def condition(self, frames: Tensor, states: Tensor) -> None:
        network = self._network
        delay_line = StreamingDelayLine(states)
        features = _extract_features(network, frames, delay_line) - network.feature_mean
        self._summary = network.compute_summary(features, delay_line)
        if self._has_radii:
            noise = self._noise.expand(len(frames), -1, -1)
            values = network.density.sample(self._summary.context, noise)
            embedded = network.map_to_embedding(values, self._summary)
            radii = torch.hypot(
                self._transform.cosine_selector @ embedded, self._transform.sine_selector @ embedded
            )
            self._radius_std, self._radius_mean = torch.std_mean(radii, dim=2)

    @override
    def sample_targets(self) -> Tensor:
        noise = self._noise.expand(len(self._summary.mean), -1, -1)
        return self._network.sample(self._summary, noise).mT

    @override
    def compute_log_density(self, frame_indices: Tensor, targets: Tensor) -> Tensor:
        transform = self._transform
        node_count = len(self._latent_noise)
        node_frame_indices = frame_indices.repeat_interleave(node_count)
        summary = PosteriorSummary(*(field[node_frame_indices] for field in self._summary))
        standardised = transform(targets).repeat_interleave(node_count, 0)
        noise = self._latent_noise.repeat(len(targets), 1, 1)
        density = self._network.density
        if isinstance(density, VitaminDensity):
            context = VitaminContext(summary.context, summary.mean, summary.log_scale, transform)
            log_density = density.estimate_log_density(standardised, context, noise)
        elif self._has_radii:
            radii, log_weights = self._compute_radius_nodes(frame_indices)
            factors = (radii @ transform.circular_selector.T).where(transform.is_circular, 1)
            embedded = transform.embed(standardised) * transform.expand_to_embedding(factors)
            log_density = self._compute_embedded_density(embedded, summary, noise) + log_weights
        else:
            log_density = self._compute_embedded_density(standardised, summary, noise)
        return log_density.view(-1, node_count).logsumexp(1) - transform.scale.log().sum()

    def _compute_radius_nodes(self, frame_indices: Tensor) -> tuple[Tensor, Tensor]:
        """Return the radii (M × nodes, C), and their log weights with the polar area element.

        They are quantiles of a logistic distribution that is wider than that of the sampled radii.
        """
        levels = self._radius_levels
        scale = self._radius_std[frame_indices, None]
        radii = (self._radius_mean[frame_indices, None] + scale * levels.logit()).clamp(min=0)
        log_weights = (radii * scale / (levels * (1 - levels))).log().sum(2) - math.log(len(levels))
        return radii.flatten(0, 1), log_weights.flatten()

    def _compute_embedded_density(
        self, embedded: Tensor, summary: PosteriorSummary, noise: Tensor
    ) -> Tensor:
        """Return the log density (M,) of `embedded` targets (M, E)."""
        values, log_derivative = self._invert_embedding_map(embedded, summary)
        density = self._network.density
        if isinstance(density, ConditionalVAE):
            log_density = density.estimate_log_density(values, summary.context, noise)
        else:
            log_density = -density.compute_nll(values, summary.context)
        return log_density + log_derivative.sum(1)

    def _invert_embedding_map(
        self, embedded: Tensor, summary: PosteriorSummary
    ) -> tuple[Tensor, Tensor]:
        """Return the density's values (M, E) for `embedded` targets, and their log derivatives."""
        network = self._network
        residuals = embedded - summary.mean
        if isinstance(network, RecurrentModel):
            size = embedded.shape[1]
            log_scale = network.compute_component_log_scale(summary)[:, :size]
            values = network.basis.to_components(residuals) / log_scale.exp()
            return values, -log_scale - network.basis.component_scale[:size].log()
        scale = self._transform.expand_to_embedding(summary.log_scale.exp())
        if not network.is_truncated:
            return residuals / scale, -scale.log()
        bounds = self._transform.compute_relative_bounds(summary.mean[..., None], scale[..., None])
        values, log_derivative = to_unbounded(residuals / scale, bounds)
        return values, log_derivative - scale.log()


def _extract_features(network: Network, frames: Tensor, delay_line: StreamingDelayLine) -> Tensor:
    return network.front_end(network.front_end.extract_features(frames), delay_line)


def _sample_latin_hypercube(dimension_count: int, point_count: int) -> Tensor:
    """Return points (dimensions, points) whose rows permute evenly spaced values in (0, 1)."""
    return (torch.rand(dimension_count, point_count).argsort(1) + 0.5) / point_count
