"""VItamin's density (Tonolini's thesis, section 4.3): a conditional VAE with a mixture prior.

The outputs are truncated normals for linear targets, von Mises distributions for circular targets,
and von Mises–Fisher distributions for directions.
"""

import math
from functools import partial
from typing import NamedTuple, override

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from vlip.models.core.spaces import TargetSpace
from vlip.models.networks.densities.base import ConditionalDensity
from vlip.models.networks.densities.categorical import sample_categorical
from vlip.models.networks.densities.importance_sampling import (
    GaussianProposal,
    sample_weighted_latents,
)
from vlip.models.networks.densities.output_distributions import (
    build_von_mises_quantile_table,
    compute_truncated_normal_nll,
    compute_unit_vectors,
    compute_von_mises_fisher_nll,
    compute_von_mises_nll,
    sample_truncated_normal,
    sample_von_mises,
    sample_von_mises_fisher,
)
from vlip.models.networks.layers import build_mlp, build_small_init_linear
from vlip.models.networks.losses import compute_gaussian_nll
from vlip.models.networks.target_transform import TargetTransform

PRIOR_COMPONENT_COUNT = 16
MAX_LATENT_SIZE = 16
HIDDEN_SIZE = 128
IMPORTANCE_SAMPLE_COUNT = 4  # latents for each row, in the importance-weighted bound
INITIAL_MEAN_STD = 0.5  # separates the prior's components at the start of training

LOG_SCALE_RANGE = (-6.0, 3.0)
MAX_OUTPUT_LOG_SCALE = 2.0
LOG_GAIN_RANGE = (-5.0, 10.0)  # of the factor on a natural parameter
MAX_CENTRE_EXCESS = 2  # in scales beyond a bound, so that some of the mass stays inside

# The number of decoder outputs for one target of each kind.
LINEAR_OUTPUT_SIZE = 2  # a shift and a change of log scale
CIRCULAR_OUTPUT_SIZE = 3  # a 2-D vector and its log gain
SPHERICAL_OUTPUT_SIZE = 4  # a 3-D vector and its log gain


class VitaminContext(NamedTuple):
    """What a `VitaminDensity` is conditioned on.

    Attributes:
        hidden: The estimator's context vector, shape (N, context size).
        mean: The predicted mean of the embedded targets, shape (N, E).
        log_scale: The predicted log scale of the standardised targets, shape (N, D).
        target_transform: The estimator's transform. It is not a submodule of the density, since a
            model file stores its buffers once.
    """

    hidden: Tensor
    mean: Tensor
    log_scale: Tensor
    target_transform: TargetTransform


class OutputParameters(NamedTuple):
    """The parameters of the output distributions. Each is (..., targets of its kind, N, S)."""

    centre: Tensor
    log_scale: Tensor
    bounds: Tensor
    circular_natural_parameter: Tensor
    spherical_natural_parameter: Tensor


class VitaminDensity(nn.Module, ConditionalDensity[VitaminContext]):
    """A density over the standardised targets of `space`. Latents have shape (N, S, latent size).

    Attributes:
        linear_indices: The indices of the targets that are neither angles nor latitudes.
        circular_indices: The indices of the circular targets that are not longitudes.
        longitude_indices: The index of each direction's longitude.
        latitude_indices: The index of each direction's latitude.
        inverse_order: The position of each target in the concatenation of those four.
    """

    linear_indices: Tensor
    circular_indices: Tensor
    longitude_indices: Tensor
    latitude_indices: Tensor
    inverse_order: Tensor
    von_mises_quantile_table: Tensor

    def __init__(self, space: TargetSpace, context_size: int) -> None:
        super().__init__()
        for name, indices in _group_target_indices(space).items():
            self.register_buffer(name, torch.tensor(indices, dtype=torch.long), persistent=False)
        self.register_buffer(
            "von_mises_quantile_table", build_von_mises_quantile_table(), persistent=False
        )
        self.target_count = len(space)
        self.latent_size = min(len(space), MAX_LATENT_SIZE)
        self.output_split_sizes = [
            LINEAR_OUTPUT_SIZE * len(self.linear_indices),
            CIRCULAR_OUTPUT_SIZE * len(self.circular_indices),
            SPHERICAL_OUTPUT_SIZE * len(self.latitude_indices),
        ]
        latent_size = self.latent_size
        output_size = sum(self.output_split_sizes)
        embedding_size = len(space) + len(space.circular_indices)
        target_feature_count = 2 * embedding_size  # the embedding, and its z-scores

        self.prior = build_small_init_linear(
            context_size, PRIOR_COMPONENT_COUNT * (1 + 2 * latent_size)
        )
        mean_slice = slice(PRIOR_COMPONENT_COUNT, PRIOR_COMPONENT_COUNT * (1 + latent_size))
        self.prior.bias.data[mean_slice].normal_(0, INITIAL_MEAN_STD)
        self.recognition_network = build_mlp(
            target_feature_count + context_size, HIDDEN_SIZE, 2 * latent_size
        )
        self.recognition_skip = nn.Linear(target_feature_count, latent_size)
        self.context_projection = nn.Linear(context_size, HIDDEN_SIZE)
        self.latent_projection = nn.Linear(latent_size, HIDDEN_SIZE, bias=False)
        self.decoder_hidden_layer = nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE)
        self.output_projection = build_small_init_linear(HIDDEN_SIZE, output_size)
        self.decoder_skip = build_small_init_linear(latent_size, output_size)

    @property
    @override
    def noise_size(self) -> int:
        return 1 + self.latent_size + self.target_count

    @override
    def compute_nll(self, values: Tensor, context: VitaminContext) -> Tensor:
        """Return the negative importance-weighted bound (N,). NaN values are left out."""
        mean, log_scale = self._encode(values, context)
        noise_shape = (len(values), IMPORTANCE_SAMPLE_COUNT, self.latent_size)
        noise = torch.randn(noise_shape, device=values.device)
        latents = mean + log_scale.exp() * noise
        proposal_nll = (noise.square() / 2 + log_scale).sum(2)
        log_weights = proposal_nll - self._compute_prior_nll(context.hidden, latents)
        log_sum = self._sum_weighted_densities(values, context, latents, log_weights)
        return math.log(IMPORTANCE_SAMPLE_COUNT) - log_sum

    def estimate_log_density(
        self, values: Tensor, context: VitaminContext, noise: Tensor
    ) -> Tensor:
        """Estimate the log density (N,) of `values` (N, D), with `noise` (N, noise size, S)."""
        latent_noise, output_noise = noise.split([1 + self.latent_size, self.target_count], 1)
        mean, log_scale = self._encode(values, context)
        latents, log_weights = sample_weighted_latents(
            GaussianProposal(mean, (-log_scale[:, 0]).exp().diag_embed()),
            prior_latents=self._sample_prior(context.hidden, latent_noise),
            compute_prior_nll=partial(self._compute_prior_nll, context.hidden),
            latent_noise=latent_noise[:, 1:].mT,
            selection_noise=output_noise[:, 0],
        )
        return self._sum_weighted_densities(values, context, latents, log_weights)

    @override
    def sample(self, context: VitaminContext, noise: Tensor) -> Tensor:
        """Return standardised samples (N, D, S), whose angles are not wrapped."""
        latent_noise, output_noise = noise.split([1 + self.latent_size, self.target_count], 1)
        latents = self._sample_prior(context.hidden, latent_noise)
        parameters = self._decode(latents, context)
        grouped_samples = self._sample_outputs(
            output_noise.transpose(0, 1), parameters, context.target_transform
        )
        return grouped_samples[self.inverse_order].transpose(0, 1)

    def _compute_prior_parameters(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the logits, means and log scales of the prior, with the components last."""
        outputs = self.prior(hidden).unflatten(1, (-1, PRIOR_COMPONENT_COUNT))
        logits, means, log_scales = outputs.split([1, self.latent_size, self.latent_size], 1)
        return logits[:, 0], means, log_scales.clamp(*LOG_SCALE_RANGE)

    def _sample_prior(self, hidden: Tensor, noise: Tensor) -> Tensor:
        logits, means, log_scales = self._compute_prior_parameters(hidden)
        one_hot = sample_categorical(logits.softmax(1), noise[:, :1])
        return (means @ one_hot + (log_scales.exp() @ one_hot) * noise[:, 1:]).mT

    def _encode(self, values: Tensor, context: VitaminContext) -> tuple[Tensor, Tensor]:
        """Return the mean and the log scale (N, 1, latent size) of the latent of `values`."""
        transform = context.target_transform
        embedded = transform.embed(values)
        scale = transform.expand_to_embedding(context.log_scale.exp())
        target_features = torch.cat([embedded, (embedded - context.mean) / scale], 1).nan_to_num()
        moments = self.recognition_network(torch.cat([target_features, context.hidden], 1))
        mean, log_scale = moments[:, None].chunk(2, 2)
        mean = mean + self.recognition_skip(target_features)[:, None]
        return mean, (log_scale - 1).clamp(*LOG_SCALE_RANGE)

    def _compute_prior_nll(self, hidden: Tensor, latents: Tensor) -> Tensor:
        """Return the negative log density (N, S) of `latents`, without its constant term."""
        logits, means, log_scales = (
            parameter[:, None] for parameter in self._compute_prior_parameters(hidden)
        )
        component_nll = compute_gaussian_nll(latents[..., None] - means, log_scales).sum(2)
        return -(logits.log_softmax(2) - component_nll).logsumexp(2)

    def _sum_weighted_densities(
        self, values: Tensor, context: VitaminContext, latents: Tensor, log_weights: Tensor
    ) -> Tensor:
        """Return the log (N,) of the weighted sum over `latents` of the density of `values`."""
        parameters = self._decode(latents, context)
        transform = context.target_transform
        output_nll = self._compute_output_nll(values.T[..., None], parameters, transform)
        return (log_weights - output_nll).logsumexp(1)

    def _decode(self, latents: Tensor, context: VitaminContext) -> OutputParameters:
        hidden = self.latent_projection(latents) + self.context_projection(context.hidden)[:, None]
        hidden = silu(hidden)
        hidden = hidden + silu(self.decoder_hidden_layer(hidden))
        outputs = (self.output_projection(hidden) + self.decoder_skip(latents)).permute(2, 0, 1)
        linear, circular, spherical = outputs.split(self.output_split_sizes)

        mean = context.mean.T[self.linear_indices, :, None]
        log_scale = context.log_scale.T[self.linear_indices, :, None]
        bounds = context.target_transform.standardise_bounds()[:, self.linear_indices, None, None]
        linear = linear.unflatten(0, (LINEAR_OUTPUT_SIZE, len(self.linear_indices)))
        shift, log_scale_change = linear
        centre = mean + log_scale.exp() * shift
        log_scale = log_scale + log_scale_change.clamp(*LOG_SCALE_RANGE)
        log_scale = log_scale.clamp(max=MAX_OUTPUT_LOG_SCALE)
        margin = MAX_CENTRE_EXCESS * log_scale.exp()
        centre = centre.maximum(bounds[0] - margin).minimum(bounds[1] + margin)

        circular = circular.unflatten(0, (CIRCULAR_OUTPUT_SIZE, len(self.circular_indices)))
        spherical = spherical.unflatten(0, (SPHERICAL_OUTPUT_SIZE, len(self.latitude_indices)))
        return OutputParameters(
            centre=centre,
            log_scale=log_scale,
            bounds=bounds,
            circular_natural_parameter=_compute_natural_parameter(circular),
            spherical_natural_parameter=_compute_natural_parameter(spherical),
        )

    def _compute_output_nll(
        self, values: Tensor, parameters: OutputParameters, transform: TargetTransform
    ) -> Tensor:
        """Return the negative log density (N, S) of `values` (D, N, 1), given the latents."""
        known_mask = ~values.isnan()
        values = values.nan_to_num()
        slope, offset = self._compute_latitude_map(transform)
        latitudes = slope * values[self.latitude_indices] + offset
        points = compute_unit_vectors(values[self.longitude_indices], latitudes)
        log_jacobian = (slope * latitudes.cos()).clamp(min=1e-9).log()

        linear_nll = compute_truncated_normal_nll(
            values[self.linear_indices], parameters.centre, parameters.log_scale, parameters.bounds
        )
        circular_nll = compute_von_mises_nll(
            values[self.circular_indices], parameters.circular_natural_parameter
        )
        spherical_nll = compute_von_mises_fisher_nll(points, parameters.spherical_natural_parameter)
        is_direction_known = known_mask[self.longitude_indices] & known_mask[self.latitude_indices]
        terms = [
            linear_nll * known_mask[self.linear_indices],
            circular_nll * known_mask[self.circular_indices],
            (spherical_nll - log_jacobian) * is_direction_known,
        ]
        return torch.cat(terms).sum(0)

    def _sample_outputs(
        self, noise: Tensor, parameters: OutputParameters, transform: TargetTransform
    ) -> Tensor:
        """Map `noise` (D, N, S) to standardised samples (D, N, S) that are grouped by kind."""
        linear_count = len(self.linear_indices)
        circular_count = len(self.circular_indices)
        direction_count = len(self.latitude_indices)
        linear_noise, circular_noise, spherical_noise = noise.split(
            [linear_count, circular_count, 2 * direction_count]
        )
        samples = []
        if linear_count:
            linear_samples = sample_truncated_normal(
                linear_noise, parameters.centre, parameters.log_scale, parameters.bounds
            )
            samples.append(linear_samples)
        if circular_count:
            angles = sample_von_mises(
                circular_noise, parameters.circular_natural_parameter, self.von_mises_quantile_table
            )
            samples.append(angles)
        if direction_count:
            slope, offset = self._compute_latitude_map(transform)
            longitudes, latitudes = sample_von_mises_fisher(
                spherical_noise.unflatten(0, (2, -1)), parameters.spherical_natural_parameter
            )
            samples += [longitudes, (latitudes - offset) / slope]
        return torch.cat(samples)

    def _compute_latitude_map(self, transform: TargetTransform) -> tuple[Tensor, Tensor]:
        """Return the slope and offset that convert standardised latitudes to radians."""
        low, high = transform(transform.bounds)[:, self.latitude_indices, None, None]
        slope = math.pi / (high - low)
        offset = math.pi / 2 * (high + low) / (low - high)
        return slope, offset


def _group_target_indices(space: TargetSpace) -> dict[str, list[int]]:
    """Return the index buffers of a `VitaminDensity`, by name."""
    all_indices = range(len(space))
    longitudes = [longitude for longitude, _ in space.directions]
    latitudes = [latitude for _, latitude in space.directions]
    circular = [index for index in space.circular_indices if index not in longitudes]
    linear = [index for index in all_indices if index not in (*space.circular_indices, *latitudes)]
    grouped_order = [*linear, *circular, *longitudes, *latitudes]
    return {
        "linear_indices": linear,
        "circular_indices": circular,
        "longitude_indices": longitudes,
        "latitude_indices": latitudes,
        "inverse_order": [grouped_order.index(index) for index in all_indices],
    }


def _compute_natural_parameter(outputs: Tensor) -> Tensor:
    """Scale the vector in `outputs[:-1]` by the log gain in `outputs[-1]`."""
    return outputs[:-1] * (1 + outputs[-1].clamp(*LOG_GAIN_RANGE)).exp()
