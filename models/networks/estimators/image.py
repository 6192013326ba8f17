"""The estimators for general images: an inverse model and a prior."""

from typing import NamedTuple, override

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, interpolate

from vlip.models.core.problem import ModelSpec
from vlip.models.core.scores import Scores
from vlip.models.core.task import Task
from vlip.models.networks.batch import Batch
from vlip.models.networks.config import Architecture
from vlip.models.networks.delay_line import DelayLine
from vlip.models.networks.densities.image_vae import (
    ImageContext,
    ImageVAE,
    PixelDecoder,
    PixelParameters,
)
from vlip.models.networks.densities.likelihood import Likelihood
from vlip.models.networks.densities.soft_bounds import SoftBounds
from vlip.models.networks.encoders.convolution import is_signal
from vlip.models.networks.encoders.front_end import FrontEnd, LinearFrontEnd
from vlip.models.networks.estimators.network import Network, Prediction
from vlip.models.networks.estimators.silhouette import compute_silhouette_pose
from vlip.models.networks.layers import build_small_init_linear
from vlip.models.networks.losses import compute_gaussian_nll
from vlip.models.networks.target_transform import TargetTransform

IMAGE_EMBEDDING_SIZE = 64  # of the vector that represents an image in the likelihood
PIXEL_LOG_SCALE_RANGE = (-7.0, 3.0)
HEAD_OUTPUT_RANGE = (-9.0, 9.0)

DENSITY_LOSS_WEIGHT = 0.3
POSE_SCALE_LOSS_WEIGHT = 0.1
LIKELIHOOD_LOSS_WEIGHT = 0.1
PRESENCE_LOSS_WEIGHT = 0.5
LIKELIHOOD_ROWS = slice(None, None, 4)  # the likelihood need not be as accurate as the posterior


class ImageSummary(NamedTuple):
    """The outputs of the trunk and its heads.

    Attributes:
        mean: The standardised mean image, shape (pixels, N).
        context: Conditions the VAE of the residuals, and holds each pixel's log scale.
        head_outputs: The presence logit and then, for a silhouette, the log scales of its pose.
    """

    mean: Tensor
    context: ImageContext
    head_outputs: Tensor


class ImageNetwork(Network):
    """A network with an `ImageVAE`. Standardised images are columns, shape (pixels, N)."""

    def __init__(self, spec: ModelSpec, architecture: Architecture, front_end: FrontEnd) -> None:
        super().__init__(spec, architecture, front_end, lookback=spec.history_length - 1)
        self.target_transform = TargetTransform(spec.space)
        self.vae = ImageVAE(spec.space.shape, architecture)

    @property
    @override
    def noise_size(self) -> int:
        return self.vae.noise_size

    @override
    def fit_normalisation(self, batch: Batch) -> None:
        super().fit_normalisation(batch)
        self.target_transform.fit_normalisation(batch.targets, use_shared_scale=True)

    def _standardise_images(self, targets: Tensor) -> Tensor:
        """Map `targets` (N, pixels) to standardised columns (pixels, N)."""
        return self.target_transform(targets).T

    def _sample_targets(self, mean: Tensor, parameters: PixelParameters, noise: Tensor) -> Tensor:
        """Return samples (N, pixels, S) in their own units. `parameters` has N × S columns."""
        images = self.vae.sample_images(parameters, noise) + mean[..., None]
        return self.target_transform.inverse_transform(images.transpose(0, 1))

    def _convert_to_log_prob(self, standardised_nll: Tensor) -> Tensor:
        """Return the log density in the targets' own units."""
        return -standardised_nll - self.target_transform.scale.log().sum()


class ImageEstimator(ImageNetwork):
    """One head predicts each pixel's mean and scale, and a conditional VAE models the residuals."""

    moment_weights: Tensor

    def __init__(self, spec: ModelSpec, architecture: Architecture, front_end: FrontEnd) -> None:
        super().__init__(spec, architecture, front_end)
        space = spec.space
        width = architecture.width
        self.has_frame_skip_connection = (
            isinstance(front_end, LinearFrontEnd)
            and len(spec.frame_spec.real_shape) == 2
            and not is_signal(spec.frame_spec.shape)
        )
        # The planes are the mean, the log scale and the gate of the skip connection.
        plane_count = 3 if self.has_frame_skip_connection else 2
        self.pixel_decoder = PixelDecoder(width, space.shape, plane_count, architecture.encoder)
        self.soft_bounds = SoftBounds(space.bounds)
        self.context_head = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 2 * architecture.context_size)
        )
        has_pose = spec.task is Task.SILHOUETTE
        self.pose_transform = TargetTransform(space.pose_space) if has_pose else None
        pose_size = len(space.pose_space) if has_pose else 0
        self.summary_head = build_small_init_linear(width, 1 + pose_size)
        self.image_embedding = nn.Linear(len(space), IMAGE_EMBEDDING_SIZE, bias=False)
        self.likelihood = Likelihood(
            IMAGE_EMBEDDING_SIZE, architecture.likelihood_width, front_end.feature_count
        )
        self.register_buffer("moment_weights", torch.tensor(space.moment_matrix), persistent=False)

    @override
    def fit_normalisation(self, batch: Batch) -> None:
        super().fit_normalisation(batch)
        self.soft_bounds.set_limits(self.target_transform.standardise_bounds())
        if self.pose_transform is not None:
            self.pose_transform.fit_normalisation(self._compute_pose(batch.targets))

    @override
    def predict_posterior(
        self, features: Tensor, delay_line: DelayLine, noise: Tensor
    ) -> Prediction:
        mean, context, head_outputs = self.compute_summary(features, delay_line)
        parameters = self.vae.sample_pixel_parameters(context, noise)
        mean_image = self.target_transform.inverse_transform(mean.T)
        means = [mean_image]
        scales = [context.log_scale.exp().T * self.target_transform.scale]
        if self.pose_transform is not None:
            means.append(self._compute_pose(mean_image))
            scales.append(head_outputs[:, 1:].exp() * self.pose_transform.scale)
        samples = self._sample_targets(mean, parameters, noise)
        scores = Scores(
            mean=torch.cat(means, 1),
            scale=torch.cat(scales, 1),
            presence_logit=head_outputs[:, :1],
            residual_score=self.likelihood(features, self.image_embedding(mean.T)),
        )
        return Prediction(samples, scores)

    @override
    def compute_loss(self, batch: Batch) -> Tensor:
        features, delay_line = self.prepare_inputs(batch)
        mean, context, head_outputs = self.compute_summary(features, delay_line)
        presence = batch.presence_mask.float()
        residuals = self._standardise_images(batch.targets).contiguous() - mean
        known_mask = ~residuals.isnan()
        residuals = residuals.nan_to_num()

        mean_squared_error = residuals.detach().square().mean()
        row_loss = residuals.square().mean(0) / (2 * mean_squared_error + 1e-6)
        density_loss = self._compute_density_loss(residuals.detach(), known_mask, context, presence)
        if self.pose_transform is not None:
            mean_image = self.target_transform.inverse_transform(mean.detach().T)
            pose_errors = self._compute_pose(mean_image) - self._compute_pose(batch.targets)
            pose_errors = pose_errors.nan_to_num() / self.pose_transform.scale
            pose_nll = compute_gaussian_nll(pose_errors, head_outputs[:, 1:]).mean(1)
            row_loss = row_loss + POSE_SCALE_LOSS_WEIGHT * pose_nll

        embedding = self.image_embedding(mean.detach().T[LIKELIHOOD_ROWS])
        feature_nll = self.likelihood.compute_nll(features[LIKELIHOOD_ROWS], embedding)
        likelihood_loss = (feature_nll * presence[LIKELIHOOD_ROWS]).mean()
        presence_loss = binary_cross_entropy_with_logits(head_outputs[:, 0], presence)
        return (
            (row_loss * presence).mean()
            + LIKELIHOOD_LOSS_WEIGHT * likelihood_loss
            + (density_loss + PRESENCE_LOSS_WEIGHT * presence_loss)
        )

    @override
    def compute_validation_error(self, batch: Batch) -> Tensor:
        summary = self.compute_summary(*self.prepare_inputs(batch))
        return (self._standardise_images(batch.targets) - summary.mean).square().nanmean()

    @override
    def log_prob(self, batch: Batch) -> Tensor:
        summary = self.compute_summary(*self.prepare_inputs(batch))
        residuals = self._standardise_images(batch.targets) - summary.mean
        return self._convert_to_log_prob(self.vae.compute_nll(residuals.T, summary.context))

    def sample_features(self, targets: Tensor, noise: Tensor) -> Tensor:
        """Map standard normal `noise` (N, F) to simulated features (N, F) for `targets` (N, D)."""
        embedding = self.image_embedding(self.target_transform(targets))
        return self.feature_mean + self.likelihood.sample(embedding, noise)

    def compute_summary(self, features: Tensor, delay_line: DelayLine) -> ImageSummary:
        """Run the trunk and its heads on centred `features` (N, F)."""
        hidden = self.compute_hidden_state(features, delay_line)
        mean, log_scale, *skip_gates = self.pixel_decoder(hidden)
        if self.has_frame_skip_connection:
            # Detail that is visible in the frame need not pass through the trunk.
            frames = features.view(-1, 1, *self.spec.frame_spec.shape)
            resized = interpolate(frames, self.spec.space.shape, mode="bilinear").flatten(1).T
            mean = mean + skip_gates[0] * resized
        head_outputs = self.summary_head(hidden).clamp(*HEAD_OUTPUT_RANGE)
        encoder_context, decoder_context = self.context_head(hidden).chunk(2, 1)
        mean = self.soft_bounds(mean.T).T
        log_scale = (log_scale - 1).clamp(*PIXEL_LOG_SCALE_RANGE)
        context = ImageContext(encoder_context, decoder_context, log_scale)
        return ImageSummary(mean, context, head_outputs)

    def _compute_density_loss(
        self, residuals: Tensor, known_mask: Tensor, context: ImageContext, presence: Tensor
    ) -> Tensor:
        """Return the weighted loss of the scales and the VAE, for `residuals` (pixels, N).

        It uses half of the rows, because the density need not be as accurate as the mean.
        """
        pixel_count, row_count = residuals.shape
        rows = slice(row_count // 2 + 1)
        residuals = residuals[:, rows].contiguous()
        known_mask = known_mask[:, rows]
        log_scale = context.log_scale[:, rows].contiguous()
        vae_context = ImageContext(
            context.encoder_context[rows], context.decoder_context[rows], log_scale.detach()
        )
        vae_nll = self.vae.compute_nll(residuals.T, vae_context) * known_mask.all(0)
        scale_nll = (compute_gaussian_nll(residuals, log_scale) * known_mask).sum(0)
        return DENSITY_LOSS_WEIGHT * ((scale_nll + vae_nll) * presence[rows]).mean() / pixel_count

    def _compute_pose(self, images: Tensor) -> Tensor:
        return compute_silhouette_pose(images, self.moment_weights, self.spec.space.pixel_m)


class ImagePrior(ImageNetwork):
    """An unconditional density over clean images. A step encodes its frame and decodes it again."""

    @override
    def predict_posterior(
        self, features: Tensor, delay_line: DelayLine, noise: Tensor
    ) -> Prediction:
        assert isinstance(self.front_end, LinearFrontEnd)
        frames = self.front_end.inverse_transform(features + self.feature_mean)
        images = self._standardise_images(frames)
        latent_mean, _ = self.vae.encode(images)
        centre, log_scale, weights = self.vae.compute_pixel_parameters(self.vae.decode(latent_mean))
        sample_log_scale = _repeat_columns(log_scale, noise.shape[2])
        sample_weights = _repeat_columns(weights, noise.shape[2])
        residual_parameters = PixelParameters(
            centre=0 * sample_log_scale, log_scale=sample_log_scale, weights=sample_weights
        )
        samples = self._sample_targets(centre, residual_parameters, noise)
        scores = Scores(
            mean=self.target_transform.inverse_transform(centre.T),
            scale=log_scale.exp().T * self.target_transform.scale,
            presence_logit=torch.zeros_like(features[:, :1]),
            residual_score=((images - centre) / log_scale.exp()).square().mean(0)[:, None],
        )
        return Prediction(samples, scores)

    @override
    def compute_loss(self, batch: Batch) -> Tensor:
        images = self._standardise_images(batch.targets).contiguous()
        return self.vae.compute_nll(images.T).mean() / len(self.spec.space)

    @override
    def log_prob(self, batch: Batch) -> Tensor:
        return self._convert_to_log_prob(self.vae.compute_nll(self.target_transform(batch.targets)))

    @override
    def _build_encoder(self) -> nn.Module:
        return nn.Identity()


def _repeat_columns(values: Tensor, repeat_count: int) -> Tensor:
    """Map `values` (..., N) to (..., N × `repeat_count`), with the copies of a column adjacent."""
    return values[..., None].expand(*values.shape, repeat_count).flatten(-2)
