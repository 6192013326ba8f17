"""The base class of the estimators: a causal trunk, and the step that a model file stores."""

from abc import abstractmethod
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vlip.models.core.problem import ModelSpec
from vlip.models.core.scores import REJECTED_FRAME_SCORE, Scores
from vlip.models.networks.batch import Batch
from vlip.models.networks.config import Architecture
from vlip.models.networks.delay_line import (
    BatchDelayLine,
    DelayLine,
    StreamingDelayLine,
)
from vlip.models.networks.encoders.convolution import SignalEncoder, build_image_encoder, is_signal
from vlip.models.networks.encoders.front_end import FrontEnd
from vlip.models.networks.layers import ResidualBlock, RowEncoder, compute_doubling_delays
from vlip.models.networks.status.head import StatusHead
from vlip.models.networks.trainable_module import TrainableModule

INPUT_DROPOUT_FEATURE_RATIO = 4  # more features than this many times the width are redundant
MAX_STATE_SIZE = 1 << 40  # a view of one value, which takes no memory


class Prediction(NamedTuple):
    """The posterior for N rows and D targets, in the targets' own units.

    Attributes:
        samples: A sample for each of S columns of noise, shape (N, D, S).
        scores: The summary of the posterior, which does not depend on the noise.
        covariance: The output (N, D, D) of the covariance head, if there is one.
        unclipped_mean: The mean (N, D) before it is clipped to the bounds, if that differs.
        residuals: The whitened errors (N, R) behind the residual score, if the network has them.
    """

    samples: Tensor
    scores: Scores[Tensor]
    covariance: Tensor | None = None
    unclipped_mean: Tensor | None = None
    residuals: Tensor | None = None

    def get_unclipped_mean(self) -> Tensor:
        """Return the mean (N, D) of the targets, which shows how far beyond a bound it is."""
        if self.unclipped_mean is None:
            return self.scores.mean[:, : self.samples.shape[1]]
        return self.unclipped_mean


class Network(TrainableModule):
    """Encodes each frame once, and combines it causally with earlier frames.

    Args:
        spec: The frames that the network reads and the targets that it infers.
        architecture: The sizes and kinds of its layers.
        front_end: The fixed feature extractor.
        lookback: The number of earlier frames that the front end and the trunk read together.
    """

    feature_mean: Tensor

    def __init__(
        self, spec: ModelSpec, architecture: Architecture, front_end: FrontEnd, lookback: int
    ) -> None:
        super().__init__()
        self.spec = spec
        self.architecture = architecture
        self.front_end = front_end
        self.register_buffer("feature_mean", torch.zeros(front_end.feature_count))
        self.encoder = self._build_encoder()
        delays = [0] * architecture.depth + compute_doubling_delays(lookback - front_end.lookback)
        self.blocks = nn.ModuleList(
            ResidualBlock(architecture.width, delay, architecture.dropout) for delay in delays
        )
        self.status_head: StatusHead | None = None

    @property
    @abstractmethod
    def noise_size(self) -> int:
        """The number of standard normal values that one sample consumes."""

    @abstractmethod
    def predict_posterior(
        self, features: Tensor, delay_line: DelayLine, noise: Tensor
    ) -> Prediction:
        """Return the posterior for centred `features` (N, F) and `noise` (N, noise size, S)."""

    @abstractmethod
    def log_prob(self, batch: Batch) -> Tensor:
        """Return the log density (N,) of each row's labelled targets, in their own units.

        It is either exact or a random estimate of a lower bound.
        """

    def fit_normalisation(self, batch: Batch) -> None:
        """Set the offsets, scales and data-dependent initial weights from a typical `batch`."""
        self.feature_mean = batch.features.float().mean(0)
        for layer in self.encoder.children():
            if isinstance(layer, SignalEncoder):
                features, _ = self.prepare_inputs(batch)
                layer.initialise_filters(features)

    def forward(self, frame: Tensor, state: Tensor, noise: Tensor) -> tuple[Tensor, ...]:
        """Run one step of each of N streams.

        Args:
            frame: The newest frame of each stream, shape (N, *`FrameSpec.real_shape`).
            state: The previous `next_state`, or zeros at the start, shape (N, state size).
            noise: Standard normal noise, shape (N, noise size, S). With the samples on the last
                axis, the operations on them are vectorised.

        Returns:
            The outputs that `Step` lists: `samples`, `next_state`, `scores` and, if the network
            has a covariance head, `covariance`.
        """
        delay_line = StreamingDelayLine(state)
        samples, scores, covariance, *_ = self._predict_from_frames(frame, delay_line, noise)
        score_columns = torch.cat([part for part in scores if part is not None], 1)
        outputs = (samples, delay_line.build_next_state(), score_columns)
        if covariance is None:
            return outputs
        return (*outputs, covariance)

    def attach_status_head(self, head: StatusHead, architecture: Architecture) -> None:
        """Add `head`, which was built for `architecture`, and declare its anomalies in `spec`."""
        self.status_head = head
        self.architecture = architecture
        self.spec = replace(self.spec, anomalies=head.anomalies)

    def detach_status_head(self) -> StatusHead | None:
        """Undo `attach_status_head`, and return the head if there was one."""
        head = self.status_head
        if head is not None:
            self.status_head = None
            self.architecture = replace(
                self.architecture, scene_labels=(), has_support=False, status_residual_count=0
            )
            self.spec = replace(self.spec, anomalies=())
        return head

    def score_batch(self, batch: Batch) -> tuple[Tensor, Prediction]:
        """Return the centred features of `batch`, and its posterior before any status head."""
        features, delay_line = self.prepare_inputs(batch)
        noise = features.new_zeros(batch.row_count, self.noise_size, 1)
        return features, self.predict_posterior(features, delay_line, noise)

    def compute_state_size(self) -> int:
        """Return the size of a stream's state, by running one step on an ample one."""
        zero = self.feature_mean.new_zeros(1, 1)
        delay_line = StreamingDelayLine(zero.expand(1, MAX_STATE_SIZE))
        frames = self.feature_mean.new_ones(1, *self.spec.frame_spec.real_shape)
        self._predict_from_frames(frames, delay_line, zero.expand(1, self.noise_size, 2))
        return delay_line.state_offset

    def prepare_inputs(self, batch: Batch) -> tuple[Tensor, DelayLine]:
        """Return the centred features (N, F) of `batch`, and a delay line over its rows."""
        delay_line = BatchDelayLine(batch.time_index, batch.skipped_counts)
        return batch.features.float() - self.feature_mean, delay_line

    def compute_hidden_state(self, features: Tensor, delay_line: DelayLine) -> Tensor:
        """Run the trunk on centred `features` (N, F), and return its output (N, width)."""
        if self.architecture.input_indices:
            features = features[:, list(self.architecture.input_indices)]
        hidden = self.encoder(features)
        for block in self.blocks:
            hidden = block(hidden, delay_line)
        return hidden

    def _predict_from_frames(
        self, frames: Tensor, delay_line: DelayLine, noise: Tensor
    ) -> Prediction:
        raw_features = self.front_end.extract_features(frames)
        features = self.front_end(raw_features, delay_line) - self.feature_mean
        prediction = self.predict_posterior(features, delay_line, noise)
        if self.status_head is not None:
            status_features = None
            if self.front_end.status_feature_count and self.status_head.classifier is not None:
                status_features = self.front_end.extract_status_features(frames)
            scores = self.status_head(
                frames,
                features,
                status_features,
                prediction.scores,
                prediction.get_unclipped_mean(),
                prediction.residuals,
            )
            prediction = prediction._replace(scores=scores)
        invalid_mask = self.front_end.detect_invalid_frames(frames)
        if invalid_mask is None:
            return prediction
        residual_score = prediction.scores.residual_score + REJECTED_FRAME_SCORE * invalid_mask
        return prediction._replace(scores=prediction.scores._replace(residual_score=residual_score))

    def _build_encoder(self) -> nn.Module:
        """Return the module that maps features (N, F) to the trunk's input (N, width)."""
        feature_shape = self.front_end.feature_shape
        frame_shape = self.spec.frame_spec.shape
        width = self.architecture.width
        if self.architecture.input_indices:
            return nn.Linear(len(self.architecture.input_indices), width)
        if self.architecture.encoder == "convolutional":
            if is_signal(frame_shape):
                return nn.Sequential(SignalEncoder(feature_shape[0], frame_shape[-1], width))
            return build_image_encoder(feature_shape[0], frame_shape, width)
        is_grid = len(feature_shape) == 3
        encoder = (
            RowEncoder(feature_shape, width, self.architecture.row_embedding_size)
            if is_grid
            else nn.Linear(feature_shape[0], width)
        )
        is_redundant = self.front_end.feature_count > INPUT_DROPOUT_FEATURE_RATIO * width
        input_dropout = self.architecture.dropout if is_redundant else 0.0
        return nn.Sequential(nn.Dropout(input_dropout), encoder)
