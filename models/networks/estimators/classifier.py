"""The estimator for classes, with a front end and an encoder for stacks of images."""

import math
from collections.abc import Sequence
from typing import override

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, relu, silu

from vlip.models.core.problem import ModelSpec
from vlip.models.core.scores import Scores
from vlip.models.core.spaces import FrameSpec
from vlip.models.networks.baselines.class_ensemble import ClassEnsemble
from vlip.models.networks.batch import Batch
from vlip.models.networks.config import Architecture
from vlip.models.networks.delay_line import DelayLine
from vlip.models.networks.densities.categorical import sample_categorical
from vlip.models.networks.densities.likelihood import Likelihood
from vlip.models.networks.encoders.front_end import FrontEnd
from vlip.models.networks.estimators.network import Network, Prediction
from vlip.models.networks.layers import compute_doubling_delays

ROW_EMBEDDING_SIZE = 64
BACKGROUND_QUANTILE = 0.1
CONVOLUTION_CHANNEL_COUNTS = (16, 32)
TOTAL_STRIDE = 4

POOLED_FEATURE_COUNT = 128
MAX_TRUNK_LOOKBACK = 15  # frames; the rest of the history is pooled
LABEL_SMOOTHING = 0.05
LIKELIHOOD_WIDTH = 8
LIKELIHOOD_LOSS_WEIGHT = 0.1
LIKELIHOOD_ROWS = slice(None, None, 16)  # the likelihood need not be as accurate as the posterior


class ImageStackFrontEnd(FrontEnd):
    """Crops each image of a frame and compresses it with `asinh`. Any phase is discarded.

    Args:
        frame_spec: Frames whose last two axes are those of an image.
        crop_box: The start and stop of the rows, then those of the columns.
        averages_channels: Whether to keep only the mean of a frame's images.
    """

    storage_dtype = torch.float16
    offset: Tensor
    scale: Tensor

    def __init__(
        self, frame_spec: FrameSpec, crop_box: tuple[int, ...], averages_channels: bool
    ) -> None:
        super().__init__()
        top, bottom, left, right = crop_box
        self.frame_spec = frame_spec
        self.row_slice = slice(top, bottom)
        self.column_slice = slice(left, right)
        self.channel_count = math.prod(frame_spec.shape[:-2])
        self.averages_channels = averages_channels
        output_channel_count = 1 if averages_channels else self.channel_count
        self.feature_shape = (output_channel_count, bottom - top, right - left)
        self.register_buffer("offset", torch.zeros(self.feature_shape))
        self.register_buffer("scale", torch.ones(output_channel_count, 1, 1))

    @property
    def background(self) -> Tensor:
        """What `forward` subtracts from the scaled images, in the shape `feature_shape`."""
        return self.offset / self.scale

    @override
    def extract_features(self, frames: Tensor) -> Tensor:
        values = frames.square().sum(-1).sqrt() if self.frame_spec.is_complex else frames
        images = values.reshape(-1, self.channel_count, *self.frame_spec.shape[-2:])
        images = images[..., self.row_slice, self.column_slice]
        return images.mean(1, keepdim=True) if self.averages_channels else images

    @override
    def fit_normalisation(self, frames: Tensor) -> None:
        self.offset = frames.quantile(BACKGROUND_QUANTILE, dim=0)
        channel_rms = (frames - self.offset).square().mean((0, 2, 3)).sqrt()
        default_scale = channel_rms.max().clamp(min=1e-30)
        self.scale = channel_rms.where(channel_rms > 0, default_scale)[:, None, None]

    @override
    def forward(self, frames: Tensor, delay_line: DelayLine) -> Tensor:
        return torch.asinh((frames - self.offset) / self.scale).flatten(1)


class ImageStackEncoder(nn.Module):
    """Applies two strided convolutions, embeds each row, and appends the maximum over the rows.

    Args:
        feature_shape: The (channels, rows, columns) of the input.
        width: The size of the output.
        dropout: The dropout probability before the output layer.
    """

    def __init__(self, feature_shape: tuple[int, ...], width: int, dropout: float) -> None:
        super().__init__()
        self.feature_shape = feature_shape
        row_count, column_count = (math.ceil(side / TOTAL_STRIDE) for side in feature_shape[1:])
        hidden_channel_count, output_channel_count = CONVOLUTION_CHANNEL_COUNTS
        self.convolutions = nn.Sequential(
            nn.Conv2d(feature_shape[0], hidden_channel_count, kernel_size=3, stride=2, padding=1),
            nn.ReLU(),
            nn.Conv2d(
                hidden_channel_count, output_channel_count, kernel_size=3, stride=2, padding=1
            ),
            nn.ReLU(),
        )
        self.input_projection = nn.Linear(output_channel_count * column_count, ROW_EMBEDDING_SIZE)
        self.output_projection = nn.Sequential(
            nn.Dropout(dropout), nn.Linear(ROW_EMBEDDING_SIZE * (row_count + 1), width)
        )

    def forward(self, features: Tensor) -> Tensor:
        """Map flat `features` (N, F) to (N, width)."""
        images = features.unflatten(1, self.feature_shape)
        feature_maps = self.convolutions(images.contiguous(memory_format=torch.channels_last))
        rows = silu(self.input_projection(feature_maps.permute(0, 2, 3, 1).flatten(2)))
        return self.output_projection(torch.cat([rows.flatten(1), rows.amax(1)], 1))


class Classifier(Network):
    """Pools the trunk's output over the whole history, so that the start of an event still counts.

    A row's targets are nonzero at its class, and their sum is the row's weight in training.
    """

    def __init__(self, spec: ModelSpec, architecture: Architecture, front_end: FrontEnd) -> None:
        total_lookback = spec.history_length - 1
        trunk_lookback = min(MAX_TRUNK_LOOKBACK, total_lookback // 2)
        super().__init__(spec, architecture, front_end, lookback=trunk_lookback)
        pooling_lookback = total_lookback - max(trunk_lookback, front_end.lookback)
        self.pooling_delays = compute_doubling_delays(pooling_lookback)
        class_count = len(spec.space)
        self.pooling_projection = nn.Sequential(
            nn.LayerNorm(architecture.width), nn.Linear(architecture.width, POOLED_FEATURE_COUNT)
        )
        self.classification_head = nn.Sequential(
            nn.Dropout(architecture.dropout),
            nn.Linear(3 * POOLED_FEATURE_COUNT, POOLED_FEATURE_COUNT),
            nn.SiLU(),
            nn.Linear(POOLED_FEATURE_COUNT, class_count),
        )
        self.likelihood = Likelihood(class_count, LIKELIHOOD_WIDTH, front_end.feature_count)
        self.feature_lookback = max(total_lookback - front_end.lookback, 0)
        names = architecture.baselines
        self.ensemble = self.build_ensemble(names) if names else None

    @property
    @override
    def noise_size(self) -> int:
        return 1

    @override
    def fit_normalisation(self, batch: Batch) -> None:
        """Images are not centred, because a convolution needs the same background everywhere."""
        if not self.architecture.crop_box:
            super().fit_normalisation(batch)

    @override
    def predict_posterior(
        self, features: Tensor, delay_line: DelayLine, noise: Tensor
    ) -> Prediction:
        probabilities = self.compute_logits(features, delay_line).softmax(1)
        samples = sample_categorical(probabilities, noise)
        scores = Scores(
            mean=probabilities,
            scale=(probabilities * (1 - probabilities)).sqrt(),
            presence_logit=torch.zeros_like(probabilities[:, :1]),
            residual_score=self.likelihood(features, probabilities),
        )
        return Prediction(samples, scores)

    @override
    def compute_loss(self, batch: Batch) -> Tensor:
        features, delay_line = self.prepare_inputs(batch)
        logits = self.compute_logits(features, delay_line)
        targets = batch.targets.nan_to_num()
        row_loss = cross_entropy(
            logits, targets.argmax(1), reduction="none", label_smoothing=LABEL_SMOOTHING
        )
        row_weights = targets.sum(1)
        probabilities = logits[LIKELIHOOD_ROWS].detach().softmax(1)
        feature_nll = self.likelihood.compute_nll(features[LIKELIHOOD_ROWS], probabilities)
        return (row_loss * row_weights).mean() + LIKELIHOOD_LOSS_WEIGHT * feature_nll.mean()

    @override
    def compute_validation_error(self, batch: Batch) -> Tensor:
        return -self.log_prob(batch).nanmean()

    @override
    def log_prob(self, batch: Batch) -> Tensor:
        logits = self.compute_logits(*self.prepare_inputs(batch))
        return (logits.log_softmax(1) * batch.targets).sum(1)

    def build_ensemble(self, names: Sequence[str]) -> ClassEnsemble:
        """Return an ensemble of the baselines in `names`, before they are fitted."""
        image_shape = self.front_end.feature_shape if self.architecture.crop_box else ()
        return ClassEnsemble(names, image_shape, self.feature_lookback)

    def compute_logits(self, features: Tensor, delay_line: DelayLine) -> Tensor:
        """Classify the current embedding with its mean and its maximum over the history."""
        current = relu(self.pooling_projection(self.compute_hidden_state(features, delay_line)))
        maximum = current
        total = torch.cat([current, current[:, :1] * 0 + 1], 1)  # the last column counts frames
        for delay in self.pooling_delays:
            total = total + delay_line(total, delay)
            maximum = maximum.maximum(delay_line(maximum, delay))
        pooled = torch.cat([current / 2, total[:, :-1] / total[:, -1:], maximum / 2], 1)
        logits = self.classification_head(pooled)
        if self.ensemble is None:
            return logits
        return self.ensemble(features, delay_line, logits)

    @override
    def _build_encoder(self) -> nn.Module:
        if not self.architecture.crop_box:
            return super()._build_encoder()
        return ImageStackEncoder(
            self.front_end.feature_shape, self.architecture.width, self.architecture.dropout
        )
