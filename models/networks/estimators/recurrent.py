"""The recurrent inverse model, which tracks the targets and infers their velocities."""

import operator
from typing import NamedTuple, override

import torch
from torch import Tensor, nn

from vlip.models.core.problem import ModelSpec
from vlip.models.networks.batch import Batch
from vlip.models.networks.config import Architecture
from vlip.models.networks.delay_line import DelayLine
from vlip.models.networks.encoders.front_end import FrontEnd
from vlip.models.networks.estimators.inverse_model import (
    LOG_SCALE_RANGE,
    InverseModel,
    PosteriorSummary,
)
from vlip.models.networks.estimators.network import Prediction
from vlip.models.networks.layers import ResidualBlock, build_small_init_linear
from vlip.models.networks.recurrent_layers import (
    FilterInputs,
    RecurrentBlock,
    apply_complementary_filter,
)
from vlip.models.networks.tracking_basis import TrackingBasis
from vlip.models.networks.tracking_losses import (
    compute_laplace_nll,
    compute_log_rms,
    compute_motion_loss,
    compute_robust_loss,
    compute_status_loss,
)

RECURRENT_BLOCK_COUNT = 2
INITIAL_RETENTION_LOGIT = 2.5
INITIAL_LOG_SCALE = -0.7
SETTLING_FRACTION = 0.5  # of the history length
DENSITY_ROWS = slice(None, None, 4)  # successive rows are nearly equal

# The weights of the loss's terms, relative to those in `tracking_losses.compute_motion_loss`.
TARGET_WEIGHT = 4.0
COMPONENT_WEIGHT = 1.0
SCALE_WEIGHT = 0.4
DENSITY_WEIGHT = 0.4


class Track(NamedTuple):
    """The outputs of a recurrent model for N rows, in the units of its `TrackingBasis`.

    Attributes:
        summary: The posterior of the targets.
        components: The filtered components, shape (N, C).
        filter_inputs: What they were filtered from.
        component_velocities: Shape (N, D).
        velocity_log_scale: The log scale of each target's velocity, shape (N, D).
        anomaly_logits: Shape (N, A).
    """

    summary: PosteriorSummary
    components: Tensor
    filter_inputs: FilterInputs
    component_velocities: Tensor
    velocity_log_scale: Tensor
    anomaly_logits: Tensor


class RecurrentModel(InverseModel):
    """An estimator with a state that lasts for a whole sequence.

    LSTMs drive a complementary filter: for each component of the targets they give a measurement,
    a step and a gain. The loss scores the filtered value and its steps, so the estimate is steady
    at rest and does not lag in motion. The density models the residuals of the same components.
    """

    def __init__(self, spec: ModelSpec, architecture: Architecture, front_end: FrontEnd) -> None:
        super().__init__(spec, architecture, front_end)
        width = architecture.width
        self.basis = TrackingBasis(spec, self.target_transform)
        self.skipped_frame_embedding = nn.Parameter(torch.zeros(width))
        self.recurrent_blocks = nn.ModuleList(
            RecurrentBlock(width) for _ in range(RECURRENT_BLOCK_COUNT)
        )
        self.output_block = ResidualBlock(width, delay=0, dropout=architecture.dropout)
        component_count = self.basis.component_count
        target_count = len(spec.space)
        # The filter's three inputs, the velocities, two log scales, and the logits of the status.
        self.summary_split_sizes = [component_count] * 3 + [target_count] * 3
        self.summary_split_sizes.append(1 + len(spec.anomalies))
        self.summary_head = build_small_init_linear(width, sum(self.summary_split_sizes))
        _, _, retention_bias, *_ = self.summary_head.bias.data.split(self.summary_split_sizes)
        retention_bias.fill_(INITIAL_RETENTION_LOGIT)
        self.component_scale_head = build_small_init_linear(
            architecture.context_size, component_count
        )

    @override
    def fit_normalisation(self, batch: Batch) -> None:
        super().fit_normalisation(batch)
        self.basis.fit(batch)

    @override
    def predict_posterior(
        self, features: Tensor, delay_line: DelayLine, noise: Tensor
    ) -> Prediction:
        track = self._compute_track(features, delay_line)
        prediction = self.predict_from_summary(features, track.summary, noise)
        auxiliary_mean, auxiliary_scale = self.basis.compute_auxiliary_scores(
            components=track.components,
            component_scale=self.compute_component_log_scale(track.summary).exp(),
            component_velocities=track.component_velocities,
            velocity_scale=track.velocity_log_scale.exp(),
        )
        scores = prediction.scores._replace(
            mean=torch.cat([prediction.scores.mean, auxiliary_mean], 1),
            scale=torch.cat([prediction.scores.scale, auxiliary_scale], 1),
            anomaly_logits=track.anomaly_logits if self.spec.anomalies else None,
        )
        return prediction._replace(scores=scores)

    @override
    def compute_loss(self, batch: Batch) -> Tensor:
        features, delay_line = self.prepare_inputs(batch)
        track = self._compute_track(features, delay_line)
        summary = track.summary
        labels = self.basis.compute_labels(batch)
        standardised = self.target_transform(batch.targets)
        embedded = self.target_transform.embed(standardised)
        component_errors = track.components - labels.components
        component_log_scale = self.compute_component_log_scale(summary)
        velocity_errors = track.component_velocities - labels.component_velocities
        # The filter passes little gradient to one measurement, so each is also scored directly.
        level_losses = [
            self._compute_level_loss(estimates, labels.components, embedded, summary)
            for estimates in (track.components, track.filter_inputs.measurements)
        ]
        motion_loss = compute_motion_loss(
            track.filter_inputs,
            labels.components,
            velocity_errors,
            column_weights=self.basis.motion_weights,
            settling_length=max(1, round(SETTLING_FRACTION * self.spec.history_length)),
            delay_line=delay_line,
        )
        status_loss = compute_status_loss(
            summary.presence_logit,
            track.anomaly_logits,
            batch.presence_mask,
            labels.anomaly_flags,
            self.architecture.missed_target_cost,
        )

        target_errors = self.target_transform.compute_residual(standardised, summary.mean.detach())
        scale_loss = (
            compute_laplace_nll(target_errors, summary.log_scale)
            + compute_laplace_nll(component_errors, component_log_scale)
            + compute_laplace_nll(
                self.basis.to_target_velocities(velocity_errors), track.velocity_log_scale
            )
        )
        density_summary = PosteriorSummary(*(field[DENSITY_ROWS] for field in summary))
        nll = self.compute_nll(standardised[DENSITY_ROWS], density_summary)
        has_label = ~standardised.isnan().all(1)
        density_loss = (nll * has_label[DENSITY_ROWS]).mean() / embedded.shape[1]
        return (
            sum(level_losses) / len(level_losses)
            + motion_loss
            + SCALE_WEIGHT * scale_loss
            + DENSITY_WEIGHT * density_loss
            + self.architecture.status_weight * status_loss
            + self._compute_likelihood_loss(features, summary, embedded, has_label.float())
        )

    @override
    def compute_summary(self, features: Tensor, delay_line: DelayLine) -> PosteriorSummary:
        return self._compute_track(features, delay_line).summary

    def _compute_track(self, features: Tensor, delay_line: DelayLine) -> Track:
        interval_count = 1 + delay_line.take_skipped_counts()
        hidden = self.compute_hidden_state(features, delay_line)
        hidden = hidden + interval_count.log() * self.skipped_frame_embedding
        for block in self.recurrent_blocks:
            hidden = block(hidden, delay_line)
        hidden = self.output_block(hidden, delay_line)
        outputs = self.summary_head(hidden).split(self.summary_split_sizes, 1)
        measurements, steps, retention_logits, velocities, *log_scales, status_logits = outputs
        log_scale, velocity_log_scale = map(_limit_log_scale, log_scales)
        steps = steps * self.basis.step_scale * interval_count
        retention = retention_logits.sigmoid()
        # A sequence's constant error would add to the gradient of all its steps, as noise.
        components = apply_complementary_filter(measurements, steps.detach(), retention, delay_line)
        summary = PosteriorSummary(
            context=self.context_head(hidden),
            mean=self.basis.to_embedding(components),
            log_scale=log_scale,
            presence_logit=status_logits[:, :1],
        )
        return Track(
            summary=summary,
            components=components,
            filter_inputs=FilterInputs(measurements, steps, retention),
            component_velocities=velocities,
            velocity_log_scale=velocity_log_scale,
            anomaly_logits=status_logits[:, 1:],
        )

    def compute_component_log_scale(self, summary: PosteriorSummary) -> Tensor:
        """Return the log scale of each embedded component, which the density's values multiply."""
        return _limit_log_scale(self.component_scale_head(summary.context))

    def _compute_level_loss(
        self, estimates: Tensor, components: Tensor, embedded: Tensor, summary: PosteriorSummary
    ) -> Tensor:
        """Score `estimates` (N, C) against the true `components` and `embedded` targets."""
        target_losses = compute_robust_loss(
            self.basis.to_embedding(estimates) - embedded, self._compute_embedded_scale(summary)
        )
        errors = estimates - components
        component_scale = self.compute_component_log_scale(summary).exp()
        component_losses = compute_robust_loss(errors, component_scale)
        derived_losses = compute_log_rms(errors[:, embedded.shape[1] :])
        return (
            TARGET_WEIGHT * target_losses.mean()
            + COMPONENT_WEIGHT * component_losses.mean()
            + sum(map(operator.mul, self.architecture.derived_weights, derived_losses))
        )

    @override
    def _find_mode(self, summary: PosteriorSummary) -> Tensor:
        return summary.mean

    @override
    def map_to_embedding(self, values: Tensor, summary: PosteriorSummary) -> Tensor:
        component_scale = self.compute_component_log_scale(summary).exp()
        residuals = values * component_scale[:, : values.shape[1], None]
        return summary.mean[..., None] + self.basis.to_embedding(residuals.mT).mT

    @override
    @torch.no_grad()
    def _map_to_density_values(
        self, standardised: Tensor, summary: PosteriorSummary
    ) -> tuple[Tensor, Tensor]:
        embedded, radial_log_volume = self.target_transform.embed_with_radial_noise(
            standardised, summary.log_scale.exp()
        )
        residuals = self.basis.to_components(embedded - summary.mean)
        size = residuals.shape[1]
        log_scale = self.compute_component_log_scale(summary)[:, :size]
        log_derivative = -log_scale - self.basis.component_scale[:size].log()
        log_volume = (log_derivative * ~residuals.isnan()).sum(1)
        radial_log_volume = (radial_log_volume * ~standardised.isnan()).sum(1)
        return residuals / log_scale.exp(), log_volume + radial_log_volume


def _limit_log_scale(outputs: Tensor) -> Tensor:
    return (outputs + INITIAL_LOG_SCALE).clamp(*LOG_SCALE_RANGE)
