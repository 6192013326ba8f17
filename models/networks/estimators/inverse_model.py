"""The inverse model of VICI, which maps the recent frames to a posterior over the targets."""

import math
from typing import Any, NamedTuple, override

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from vlip.models.core.problem import ModelSpec
from vlip.models.core.scores import Scores
from vlip.models.networks.baselines.ensemble import Ensemble
from vlip.models.networks.batch import Batch
from vlip.models.networks.config import Architecture
from vlip.models.networks.delay_line import DelayLine
from vlip.models.networks.densities.base import ConditionalDensity
from vlip.models.networks.densities.likelihood import Likelihood
from vlip.models.networks.densities.mixture import GaussianMixture
from vlip.models.networks.densities.truncation import to_bounded, to_unbounded
from vlip.models.networks.densities.vae import ConditionalVAE
from vlip.models.networks.encoders.front_end import FrontEnd
from vlip.models.networks.estimators.covariance_head import CovarianceHead
from vlip.models.networks.estimators.linear_baseline import LinearBaseline
from vlip.models.networks.estimators.network import Network, Prediction
from vlip.models.networks.layers import build_small_init_linear
from vlip.models.networks.losses import compute_gaussian_nll
from vlip.models.networks.target_transform import TargetTransform

LOG_SCALE_RANGE = (-9, 3)
PRESENCE_LOSS_WEIGHT = 2.0
LIKELIHOOD_ROWS = slice(None, None, 3)  # the likelihood need not be as accurate as the posterior
VALIDATION_CLIP_QUANTILE = 0.97  # limits the influence of outliers on early stopping


class PosteriorSummary(NamedTuple):
    """The outputs of the trunk and its heads, for D targets embedded in E dimensions.

    Attributes:
        context: The vector that conditions the density, shape (N, context size).
        mean: The mean of the embedded targets, shape (N, E).
        log_scale: The log scale of the standardised targets, shape (N, D).
        presence_logit: The log odds that a target is present, shape (N, 1).
    """

    context: Tensor
    mean: Tensor
    log_scale: Tensor
    presence_logit: Tensor


class InverseModel(Network):
    """An estimator of continuous targets.

    One head predicts each target's mean and scale. A conditional density models the joint
    distribution of the residuals, in units of those scales.
    """

    def __init__(self, spec: ModelSpec, architecture: Architecture, front_end: FrontEnd) -> None:
        lookback = 0 if spec.is_recurrent else spec.history_length - 1
        super().__init__(spec, architecture, front_end, lookback)
        self.target_transform = TargetTransform(spec.space)
        target_count = len(spec.space)
        embedding_size = self.target_transform.embedding_size
        feature_count = front_end.feature_count
        width = architecture.width
        context_size = architecture.context_size

        self.linear_baseline: LinearBaseline | None = None
        if architecture.has_linear_baseline:
            self.linear_baseline = LinearBaseline(feature_count, self.target_transform)
        self.summary_split_sizes = [embedding_size, target_count, 1]
        self.summary_head = build_small_init_linear(width, sum(self.summary_split_sizes))
        self.context_head = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, context_size), nn.SiLU()
        )
        self.density = self._build_density()
        novelty_size = front_end.select_novelty_features(self.feature_mean[None]).shape[1]
        self.likelihood = Likelihood(embedding_size, architecture.likelihood_width, novelty_size)
        has_finite_bound = any(map(math.isfinite, spec.space.low + spec.space.high))
        self.is_truncated = has_finite_bound and architecture.component_count > 0
        self.covariance_head: CovarianceHead | None = None
        if architecture.has_covariance_head:
            self.covariance_head = CovarianceHead(context_size, target_count)
        self.feature_lookback = max(lookback - front_end.lookback, 0)
        self.ensemble = self.build_ensemble() if architecture.baselines else None

    @property
    @override
    def noise_size(self) -> int:
        return self.density.noise_size

    @override
    def fit_normalisation(self, batch: Batch) -> None:
        super().fit_normalisation(batch)
        self.target_transform.fit_normalisation(batch.targets)
        if self.linear_baseline is not None:
            features, _ = self.prepare_inputs(batch)
            self.linear_baseline.fit(features, self._embed_targets(batch.targets))

    @override
    def predict_posterior(
        self, features: Tensor, delay_line: DelayLine, noise: Tensor
    ) -> Prediction:
        """Only the samples depend on `noise`, so an executor can skip the sampler."""
        summary = self.compute_summary(features, delay_line)
        return self.predict_from_summary(features, summary, noise)

    @override
    def compute_loss(self, batch: Batch) -> Tensor:
        features, delay_line = self.prepare_inputs(batch)
        summary = self.compute_summary(features, delay_line)
        standardised = self.target_transform(batch.targets)
        embedded = self.target_transform.embed(standardised)
        presence = batch.presence_mask.float()

        row_loss = (
            self._compute_mean_loss(embedded, summary)
            + self._compute_scale_loss(standardised, summary)
            + self.compute_nll(standardised, summary) / self.target_transform.embedding_size
        )
        likelihood_loss = self._compute_likelihood_loss(features, summary, embedded, presence)
        presence_loss = binary_cross_entropy_with_logits(summary.presence_logit[:, 0], presence)
        return (row_loss * presence).mean() + likelihood_loss + PRESENCE_LOSS_WEIGHT * presence_loss

    @override
    def compute_validation_error(self, batch: Batch) -> Tensor:
        """Return the clipped negative log density for a mixture, or else the mean squared error.

        A VAE is validated on its mean, because calibration corrects its scale.
        """
        if self.architecture.validates_on_mean or not self.architecture.component_count:
            mean = self.summarise_batch(batch).mean
            standardised = self.target_transform(batch.targets)
            return self.target_transform.compute_residual(standardised, mean).square().nanmean()
        nll = -self.log_prob(batch)
        return nll.clamp(max=nll.quantile(VALIDATION_CLIP_QUANTILE)).mean()

    @override
    def log_prob(self, batch: Batch) -> Tensor:
        standardised = self.target_transform(batch.targets)
        log_volume = (self.target_transform.scale.log() * ~standardised.isnan()).sum(1)
        return -self.compute_nll(standardised, self.summarise_batch(batch)) - log_volume

    def build_ensemble(self) -> Ensemble:
        """Return an ensemble of the architecture's baselines, before they are fitted."""
        return Ensemble(
            self.architecture.baselines,
            self.target_transform.embedding_size,
            len(self.spec.space),
            self.feature_lookback,
        )

    def summarise_batch(self, batch: Batch) -> PosteriorSummary:
        """Run the trunk and its heads on `batch`."""
        return self.compute_summary(*self.prepare_inputs(batch))

    def sample(self, summary: PosteriorSummary, noise: Tensor) -> Tensor:
        """Map `noise` (N, noise size, S) to targets (N, D, S) in their own units."""
        values = self.density.sample(summary.context, noise)
        return self.target_transform.inverse_transform(self.map_to_embedding(values, summary))

    def sample_features(self, targets: Tensor, noise: Tensor) -> Tensor:
        """Map standard normal `noise` (N, F) to simulated features (N, F) for `targets` (N, D)."""
        return self.feature_mean + self.likelihood.sample(self._embed_targets(targets), noise)

    def predict_from_summary(
        self, features: Tensor, summary: PosteriorSummary, noise: Tensor
    ) -> Prediction:
        """Return the posterior that `summary` describes, with the novelty of `features` (N, F)."""
        novelty_features = self.front_end.select_novelty_features(features)
        scale = summary.log_scale.exp() * self.target_transform.scale
        samples = self.sample(summary, noise)
        residuals = self.likelihood.compute_residuals(novelty_features, self._find_mode(summary))
        scores = Scores(
            mean=self.target_transform.inverse_transform(summary.mean),
            scale=scale,
            presence_logit=summary.presence_logit,
            residual_score=residuals.square().mean(1, keepdim=True),
        )
        covariance = None
        if self.covariance_head is not None:
            covariance = self.covariance_head(summary.context, scale)
        transform = self.target_transform
        unclipped_mean = (
            summary.mean[:, : len(self.spec.space)] * transform.scale + transform.centre
        )
        return Prediction(samples, scores, covariance, unclipped_mean, residuals)

    def _compute_likelihood_loss(
        self, features: Tensor, summary: PosteriorSummary, embedded: Tensor, row_weights: Tensor
    ) -> Tensor:
        """Return the weighted mean negative log density of the features, given the targets."""
        poses = summary.mean.detach().where(embedded.isnan(), embedded)[LIKELIHOOD_ROWS]
        novelty_features = self.front_end.select_novelty_features(features)[LIKELIHOOD_ROWS]
        feature_nll = self.likelihood.compute_nll(novelty_features, poses)
        return (feature_nll * row_weights[LIKELIHOOD_ROWS]).mean()

    def _build_density(self) -> ConditionalDensity[Any]:
        value_size = self.target_transform.embedding_size
        context_size = self.architecture.context_size
        if self.architecture.component_count:
            return GaussianMixture(value_size, context_size, self.architecture.component_count)
        latent_size = min(value_size + 1, context_size // 4)
        return ConditionalVAE(value_size, context_size, latent_size, hidden_size=context_size)

    def _embed_targets(self, targets: Tensor) -> Tensor:
        return self.target_transform.embed(self.target_transform(targets))

    def compute_summary(self, features: Tensor, delay_line: DelayLine) -> PosteriorSummary:
        """Run the trunk and its heads on centred `features` (N, F)."""
        hidden = self.compute_hidden_state(features, delay_line)
        outputs = self.summary_head(hidden)
        mean, log_scale, presence_logit = outputs.split(self.summary_split_sizes, 1)
        if self.linear_baseline is not None:
            mean, log_scale = self.linear_baseline(features, mean, log_scale)
        if self.ensemble is not None:
            log_scale = log_scale.clamp(*LOG_SCALE_RANGE)
            mean, log_scale = self.ensemble(features, delay_line, mean, log_scale)
        return PosteriorSummary(
            context=self.context_head(hidden),
            mean=mean,
            log_scale=log_scale.clamp(*LOG_SCALE_RANGE),
            presence_logit=presence_logit,
        )

    def _compute_embedded_scale(self, summary: PosteriorSummary) -> Tensor:
        return self.target_transform.expand_to_embedding(summary.log_scale.exp())

    def _compute_mean_loss(self, embedded: Tensor, summary: PosteriorSummary) -> Tensor:
        """Return the squared error (N,) of the mean, weighted by 1 / scale.

        The likelihood's weight, 1 / scale², would leave the means of difficult frames untrained.
        """
        scale = self._compute_embedded_scale(summary).detach()
        typical_scale = scale.mean() if self.linear_baseline is None else scale.mean(0)
        errors = (embedded - summary.mean).nan_to_num()
        return (0.5 * errors.square() / (scale * typical_scale)).mean(1)

    def _compute_scale_loss(self, standardised: Tensor, summary: PosteriorSummary) -> Tensor:
        """Return the Gaussian negative log-likelihood (N,), with a gradient for the scale alone."""
        residuals = self.target_transform.compute_residual(standardised, summary.mean.detach())
        nll = compute_gaussian_nll(residuals.nan_to_num(), summary.log_scale)
        return (nll * ~residuals.isnan()).mean(1)

    def compute_nll(self, standardised: Tensor, summary: PosteriorSummary) -> Tensor:
        """Return the negative log density (N,) of `standardised` targets, or a bound on it."""
        values, log_volume = self._map_to_density_values(standardised, summary)
        return self.density.compute_nll(values, summary.context) - log_volume

    def _find_mode(self, summary: PosteriorSummary) -> Tensor:
        """Return a probable embedded pose (N, E). A VAE's values are centred on the mean."""
        if not isinstance(self.density, GaussianMixture):
            return summary.mean
        mode = self.density.find_mode(summary.context)
        if self.architecture.truncates_mode:
            return self.map_to_embedding(mode[..., None], summary).squeeze(2)
        mode = summary.mean + self._compute_embedded_scale(summary) * mode
        if not self.is_truncated:
            return mode
        return mode.clamp(*self.target_transform.compute_limits())

    def map_to_embedding(self, values: Tensor, summary: PosteriorSummary) -> Tensor:
        """Map the density's `values` (N, E, S) to embedded targets."""
        mean = summary.mean[..., None]
        scale = self._compute_embedded_scale(summary)[..., None]
        if not self.is_truncated:
            return mean + scale * values
        bounds = self.target_transform.compute_relative_bounds(mean, scale)
        return to_bounded(values, bounds, mean, scale)

    @torch.no_grad()
    def _map_to_density_values(
        self, standardised: Tensor, summary: PosteriorSummary
    ) -> tuple[Tensor, Tensor]:
        """Return the density's values (N, E) for targets, and the log change of volume (N,)."""
        embedded, radial_log_volume = self.target_transform.embed_with_radial_noise(
            standardised, summary.log_scale.exp()
        )
        scale = self._compute_embedded_scale(summary)
        values = (embedded - summary.mean) / scale
        log_derivative = torch.zeros_like(scale)
        if self.is_truncated:
            bounds = self.target_transform.compute_relative_bounds(
                summary.mean[..., None], scale[..., None]
            )
            values, log_derivative = to_unbounded(values, bounds)
        log_volume = ((log_derivative - scale.log()) * ~values.isnan()).nansum(1)
        return values, log_volume + (radial_log_volume * ~standardised.isnan()).sum(1)
