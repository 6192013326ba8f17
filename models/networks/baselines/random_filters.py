"""A baseline for classes of sequences: ridge regression on the extremes of random filters.

This follows ROCKET (Dempster, Petitjean and Webb, 2020), with causal filters. A filter's extreme
response does not depend on when an event occurs, or on how long the sensor was idle.
"""

import math

import torch
from torch import Tensor, nn

from vlip.models.networks.baselines.base import resize_buffers_on_load
from vlip.models.networks.baselines.metric import compute_principal_axes
from vlip.models.networks.baselines.ridge import Ridge
from vlip.models.networks.delay_line import DelayLine
from vlip.models.networks.layers import compute_doubling_delays

FILTER_COUNT = 800
MAX_TAP_COUNT = 5
MAX_DILATION_COUNT = 4
MIN_HISTORY_PER_DILATION = 8  # frames
FILTER_DENSITY = 0.2  # the fraction of the signals that one filter reads
MAX_SIGNAL_COUNT = 96  # more are reduced to their principal components


class RandomFilters(nn.Module):
    """Maps features (N, F) to a score for each class.

    Args:
        image_shape: The (channels, rows, columns) of features that are the `asinh` of images, or
            (). The filters then read the sums of the rows and of the columns.
        lookback: The number of earlier frames that it may read, at least 1.
    """

    background: Tensor
    signal_mean: Tensor
    filters: Tensor  # (dilations, taps × signals, filters of each dilation)
    projection: Tensor  # (signals before it, signals), or empty
    output_scale: Tensor

    def __init__(self, image_shape: tuple[int, ...], lookback: int) -> None:
        super().__init__()
        self.image_shape = image_shape
        self.lookback = lookback
        self.tap_count = min(MAX_TAP_COUNT, lookback + 1)
        max_exponent = max(int(math.log2((lookback + 1) / MIN_HISTORY_PER_DILATION)), 0)
        self.dilations = [2**exponent for exponent in range(max_exponent + 1)][-MAX_DILATION_COUNT:]
        self.ridge = Ridge(max_direct_input_count=2 * FILTER_COUNT)
        buffer_names = ("background", "signal_mean", "filters", "projection", "output_scale")
        resize_buffers_on_load(self, *buffer_names)

    def draw_filters(self, features: Tensor, background: Tensor) -> None:
        """Normalise the signals of typical `features` (N, F), and sample the filters.

        `background` is what the front end subtracted from each image. It is added again, since a
        square root would magnify the noise around 0.
        """
        self.background = background
        signals = self._extract_signals(features)
        self.signal_mean = signals.mean(0)
        signals = signals - self.signal_mean
        if signals.shape[1] > MAX_SIGNAL_COUNT:
            self.projection = compute_principal_axes(signals)[:, :MAX_SIGNAL_COUNT].contiguous()
            signals = signals @ self.projection

        generator = torch.Generator().manual_seed(0)
        shape = (len(self.dilations), 1, signals.shape[1], FILTER_COUNT // len(self.dilations))
        priorities = torch.rand(shape, generator=generator)
        is_read = priorities <= priorities.amin(2, keepdim=True).clamp(min=FILTER_DENSITY)
        weights = torch.randn(shape[0], self.tap_count, *shape[2:], generator=generator)
        self.filters = (weights * is_read).flatten(1, 2)

    def pool_responses(self, features: Tensor, delay_line: DelayLine) -> Tensor:
        """Return the magnitudes of each filter's highest and lowest response in the history."""
        signals = self._extract_signals(features) - self.signal_mean
        if self.projection.numel():
            signals = signals @ self.projection
        extremes = []
        for dilation, filters in zip(self.dilations, self.filters, strict=True):
            taps = [signals]
            while len(taps) < self.tap_count:
                taps.append(delay_line(taps[-1], dilation))
            responses = torch.cat(taps, 1) @ filters
            maximum = torch.cat([responses, -responses], 1).relu()
            for delay in compute_doubling_delays(self.lookback - (self.tap_count - 1) * dilation):
                maximum = maximum.maximum(delay_line(maximum, delay))
            extremes.append(maximum)
        return torch.cat(extremes, 1)

    def forward(self, features: Tensor, delay_line: DelayLine) -> Tensor:
        """Return the scores (N, classes), which estimate a one-hot label."""
        return self.ridge(self.pool_responses(features, delay_line) * self.output_scale).mean

    def _extract_signals(self, features: Tensor) -> Tensor:
        if not self.image_shape:
            return features
        values = (features.exp() - (-features).exp()) / 2
        images = values.unflatten(1, self.image_shape) + self.background
        sums = torch.cat([images.sum(2).flatten(1), images.sum(3).flatten(1)], 1)
        return sums.relu().sqrt() - (-sums).relu().sqrt()
