"""Front ends: the fixed feature extractors, in which a model can encode a sensor's physics."""

import math
from typing import override

import torch
from torch import Tensor, nn
from torch.nn.functional import avg_pool2d

from vlip.models.core.spaces import FrameSpec
from vlip.models.networks.delay_line import DelayLine
from vlip.models.networks.encoders.convolution import is_signal

COMPRESSION_KNEE = 2.0  # in standard deviations; compression is linear below and logarithmic above
MAX_ABS_FEATURE = 30.0  # in standard deviations
MIN_RELATIVE_VARIANCE = 1e-9  # relative to the largest variance
COMPLEX_PART_COUNT = 3  # the real part, the imaginary part and the magnitude
LOG_KNEE_QUANTILE = 0.05  # of the magnitudes that are not 0
PEAK_FEATURE_VALUE = 3
MIN_RELATIVE_PEAK = 1e-4  # relative to the mean peak of the training frames
DEAD_CELL_WINDOW_SIZE = 5  # cells along each side


class FrontEnd(nn.Module):
    """Maps real frames (N, ...) to features (N, F) of about unit scale, in two stages.

    `extract_features` needs no training data, and returns raw features. `forward` normalises those
    with the statistics from `fit_normalisation`.

    Attributes:
        feature_shape: The shape of the features, either (channels, rows, columns) or flat.
        lookback: The number of earlier frames that `forward` reads.
        storage_dtype: A type that is precise enough to store the features during training.
        uses_feature_space_model: Whether a forward model should predict the raw features instead
            of the frames.
        novelty_column_count: If not 0, only this many leading columns of the features score
            novelty, which saves weights.
        status_feature_count: The number of values that `extract_status_features` returns.
    """

    feature_shape: tuple[int, ...]
    lookback = 0
    storage_dtype = torch.float32
    uses_feature_space_model = False
    novelty_column_count = 0
    status_feature_count = 0

    @property
    def feature_count(self) -> int:
        """The number of features, F."""
        return math.prod(self.feature_shape)

    def select_novelty_features(self, features: Tensor) -> Tensor:
        """Return those of the flat `features` (N, F) that score novelty."""
        if not self.novelty_column_count:
            return features
        rows = features.unflatten(1, (-1, self.feature_shape[-1]))
        return rows[..., : self.novelty_column_count].flatten(1)

    def extract_features(self, frames: Tensor) -> Tensor:
        """Return the raw features of `frames`. By default, they are the frames themselves."""
        return frames

    def fit_normalisation(self, frames: Tensor) -> None:
        """Set the normalisation from the raw features of typical frames."""

    def forward(self, frames: Tensor, delay_line: DelayLine) -> Tensor:
        """Map the raw features in `frames` to normalised features (N, F)."""
        raise NotImplementedError

    def extract_status_features(self, frames: Tensor) -> Tensor:
        """Return values (N, `status_feature_count`) that say nothing of the pose, but of faults."""
        raise NotImplementedError

    def detect_invalid_frames(self, frames: Tensor) -> Tensor | None:
        """Return a mask (N, 1) of the frames that the sensor's rules reject, if it has rules."""
        return None


class FeatureFrontEnd(FrontEnd):
    """Standardises flat raw features, or whitens them by principal component analysis.

    Args:
        input_size: The number of raw features.
        component_count: The number of principal components to keep. With 0, each feature is
            standardised separately.
    """

    uses_feature_space_model = True
    offset: Tensor
    weights: Tensor

    def __init__(self, input_size: int, component_count: int = 0) -> None:
        super().__init__()
        self.whitens = component_count > 0
        self.feature_shape = (component_count or input_size,)
        self.register_buffer("offset", torch.zeros(input_size))
        self.register_buffer("weights", torch.ones(input_size, component_count or 1).squeeze(1))

    @override
    def fit_normalisation(self, frames: Tensor) -> None:
        self.offset = frames.mean(0)
        centred = (frames - self.offset).double()
        if self.whitens:
            eigenvalues, eigenvectors = torch.linalg.eigh(centred.T @ centred / len(centred))
            variances = eigenvalues[-self.feature_count :]
            axes = eigenvectors[:, -self.feature_count :]
        else:
            variances = centred.square().mean(0)
            axes = centred.new_ones(())
        variance_floor = (MIN_RELATIVE_VARIANCE * variances.max()).clamp(min=1e-20)
        self.weights = (axes / variances.maximum(variance_floor).sqrt()).float()

    @override
    def forward(self, frames: Tensor, delay_line: DelayLine) -> Tensor:
        centred = frames - self.offset
        features = centred @ self.weights if self.whitens else centred * self.weights
        return features.clamp(-MAX_ABS_FEATURE, MAX_ABS_FEATURE)


class PlainFrontEnd(FrontEnd):
    """Subtracts each cell's median, scales each channel, and compresses with `asinh`.

    It suits any sensor. Complex frames also get their magnitudes as features, because a network
    learns them slowly when the phase is random.
    """

    offset: Tensor
    scale: Tensor

    def __init__(self, frame_spec: FrameSpec) -> None:
        super().__init__()
        self.is_complex = frame_spec.is_complex
        self.cell_count = math.prod(frame_spec.shape)
        self.channel_count = math.prod(frame_spec.shape[:1])
        part_count = COMPLEX_PART_COUNT if self.is_complex else 1
        self.feature_shape = (self.cell_count * part_count,)
        self.register_buffer("offset", torch.zeros(self.feature_count))
        self.register_buffer("scale", torch.ones(self.feature_count))

    @override
    def fit_normalisation(self, frames: Tensor) -> None:
        values = self._flatten_frames(frames)
        self.offset = values.median(0).values
        cells_per_channel = self.cell_count // self.channel_count
        cell_variance = (values - self.offset).square().mean(0)
        channel_std = cell_variance.reshape(-1, cells_per_channel).mean(1).sqrt()
        # A constant channel gets the largest scale, so that a later change in it stays small.
        max_std = channel_std.max()
        channel_std = channel_std.where(channel_std > 0, max_std.where(max_std > 0, 1))
        self.scale = COMPRESSION_KNEE * channel_std.repeat_interleave(cells_per_channel)

    @override
    def forward(self, frames: Tensor, delay_line: DelayLine) -> Tensor:
        normalised = (self._flatten_frames(frames) - self.offset) / self.scale
        return COMPRESSION_KNEE * torch.asinh(normalised)

    def inverse_transform(self, features: Tensor) -> Tensor:
        """Map `features` (N, F) to flat frames: (N, cells), or (N, cells, 2) if complex."""
        values = self._decompress(features / COMPRESSION_KNEE) * self.scale + self.offset
        if not self.is_complex:
            return values
        return values.unflatten(1, (COMPLEX_PART_COUNT, -1))[:, :2].mT

    def _decompress(self, features: Tensor) -> Tensor:
        return features.sinh()

    def _flatten_frames(self, frames: Tensor) -> Tensor:
        if not self.is_complex:
            return frames.reshape(-1, self.cell_count)
        parts = frames.reshape(-1, self.cell_count, 2).mT
        magnitudes = parts.square().sum(1, keepdim=True).sqrt()
        return torch.cat([parts, magnitudes], 1).flatten(1)


class LinearFrontEnd(PlainFrontEnd):
    """A `PlainFrontEnd` without compression, for convolutions and images.

    Each channel of a signal has its own scale. The pixels of an image share one.
    """

    def __init__(self, frame_spec: FrameSpec) -> None:
        super().__init__(frame_spec)
        axes_per_channel = 1 if is_signal(frame_spec.shape) else 2
        self.channel_count = math.prod(frame_spec.shape[:-axes_per_channel])

    @override
    def forward(self, frames: Tensor, delay_line: DelayLine) -> Tensor:
        features = COMPRESSION_KNEE * (self._flatten_frames(frames) - self.offset) / self.scale
        return features.clamp(-MAX_ABS_FEATURE, MAX_ABS_FEATURE)

    @override
    def _decompress(self, features: Tensor) -> Tensor:
        return features


class LogarithmicFrontEnd(PlainFrontEnd):
    """For counts and other values with a wide dynamic range: standardises their logarithms.

    The logarithm becomes linear below a small quantile of the magnitudes, so any sign is allowed.
    """

    knee: Tensor

    def __init__(self, frame_spec: FrameSpec) -> None:
        super().__init__(frame_spec)
        self.channel_count = 1
        self.register_buffer("knee", torch.ones(()))

    @override
    def fit_normalisation(self, frames: Tensor) -> None:
        magnitudes = frames.abs().flatten()
        magnitudes = magnitudes[magnitudes > 0]
        if len(magnitudes):
            self.knee = magnitudes.kthvalue(math.ceil(LOG_KNEE_QUANTILE * len(magnitudes))).values
        super().fit_normalisation(torch.asinh(frames / self.knee))

    @override
    def forward(self, frames: Tensor, delay_line: DelayLine) -> Tensor:
        return super().forward(torch.asinh(frames / self.knee), delay_line)

    @override
    def inverse_transform(self, features: Tensor) -> Tensor:
        return self.knee * super().inverse_transform(features).sinh()


class RelativeFrontEnd(FrontEnd):
    """Divides a real frame by its peak magnitude, and appends the logarithm of that peak."""

    mean_peak: Tensor

    def __init__(self, frame_spec: FrameSpec) -> None:
        super().__init__()
        self.feature_shape = (math.prod(frame_spec.shape) + 1,)
        self.register_buffer("mean_peak", torch.ones(()))

    @override
    def fit_normalisation(self, frames: Tensor) -> None:
        peaks = frames.reshape(len(frames), -1).abs().amax(1)
        self.mean_peak = peaks.mean().clamp(min=1e-20)

    @override
    def forward(self, frames: Tensor, delay_line: DelayLine) -> Tensor:
        values = frames.reshape(-1, self.feature_count - 1) / self.mean_peak
        peak = values.abs().amax(1, keepdim=True).clamp(min=MIN_RELATIVE_PEAK)
        return torch.cat([PEAK_FEATURE_VALUE * values / peak, peak.log()], 1)

    def inverse_transform(self, features: Tensor) -> Tensor:
        """Map `features` (N, F) to flat frames (N, F − 1)."""
        return features[:, :-1] / PEAK_FEATURE_VALUE * features[:, -1:].exp() * self.mean_peak


class MissingValueFrontEnd(FrontEnd):
    """Standardises each cell, replaces NaN with 0, and appends a mask of the observed cells."""

    offset: Tensor
    scale: Tensor

    def __init__(self, frame_spec: FrameSpec) -> None:
        super().__init__()
        self.frame_shape = frame_spec.shape
        self.cell_count = math.prod(frame_spec.shape)
        self.feature_shape = (2 * self.cell_count,)
        self.register_buffer("offset", torch.zeros(self.cell_count))
        self.register_buffer("scale", torch.ones(self.cell_count))

    @override
    def fit_normalisation(self, frames: Tensor) -> None:
        """Set each cell's offset and scale. The cells of an image share one scale."""
        values = frames.reshape(len(frames), -1).double()
        offset = values.nanmean(0)
        variance = (values - offset).square().nanmean(0)
        if not is_signal(self.frame_shape):
            variance = variance.nanmean().expand_as(variance)
            offset = self._fill_dead_cells(offset)
        default_variance = variance[variance > 0].median().nan_to_num(1)
        self.offset = offset.nan_to_num().float()
        self.scale = variance.where(variance > 0, default_variance).sqrt().float()

    @override
    def forward(self, frames: Tensor, delay_line: DelayLine) -> Tensor:
        values = (frames.reshape(-1, self.cell_count) - self.offset) / self.scale
        return torch.cat([values.where(~values.isnan(), 0.0), (~values.isnan()).float()], 1)

    def _fill_dead_cells(self, offset: Tensor) -> Tensor:
        """Replace the NaN `offset` of each cell that is never observed with the local mean."""

        def pool_locally(image: Tensor) -> Tensor:
            size = DEAD_CELL_WINDOW_SIZE
            return avg_pool2d(image, kernel_size=size, stride=1, padding=size // 2)

        image = offset.view(-1, *self.frame_shape[-2:])
        local_mean = pool_locally(image.nan_to_num()) / pool_locally(1.0 - image.isnan().double())
        return offset.where(~offset.isnan(), local_mean.flatten())
