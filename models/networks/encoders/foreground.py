"""A front end for grids that show one target against a steady background, such as depth grids."""

from typing import override

import torch
from torch import Tensor

from vlip.models.core.spaces import FrameSpec
from vlip.models.networks.delay_line import DelayLine
from vlip.models.networks.encoders.front_end import MAX_ABS_FEATURE, PlainFrontEnd

MIN_GRID_SIDE = 3  # cells
BACKGROUND_QUANTILE = 0.2  # of each cell's values, counted from the side opposite to a target
# A cell's weight rises from 0 to 1 between these fractions of the frame's peak deviation.
WEIGHT_RAMP = (0.25, 0.75)
MIN_PEAK_FRACTION = 0.05  # of the typical peak; a frame with a lower one has no foreground
MIN_TOTAL_WEIGHT = 0.1
MOMENT_FEATURE_COUNT = 11
MOMENT_GAIN = 4  # so that the many cells do not outweigh the few moments


class ForegroundFrontEnd(PlainFrontEnd):
    """Appends the area, centroid, spread and mean value of the cells that leave the background.

    In a grid of positive values, a cell of 0 or less is invalid, and counts as background.
    """

    background: Tensor
    polarity: Tensor  # 1 if a target raises the cells, and -1 if it lowers them
    invalid_threshold: Tensor
    min_peak: Tensor
    monomials: Tensor
    moment_offset: Tensor
    moment_scale: Tensor

    def __init__(self, frame_spec: FrameSpec) -> None:
        super().__init__(frame_spec)
        self.channel_count = 1
        self.feature_shape = (self.cell_count + MOMENT_FEATURE_COUNT,)
        axes = [torch.linspace(-1, 1, side) for side in frame_spec.shape]
        rows, columns = (grid.flatten() for grid in torch.meshgrid(*axes, indexing="ij"))
        monomials = torch.stack([rows, columns, rows**2, columns**2, rows * columns], 1)
        self.register_buffer("monomials", monomials, persistent=False)
        self.register_buffer("background", torch.zeros(self.cell_count))
        for name in ("polarity", "invalid_threshold", "min_peak"):
            self.register_buffer(name, torch.ones(()))
        self.register_buffer("moment_offset", torch.zeros(MOMENT_FEATURE_COUNT))
        self.register_buffer("moment_scale", torch.ones(MOMENT_FEATURE_COUNT))

    @staticmethod
    def supports(frame_spec: FrameSpec) -> bool:
        """Return whether the frames are real grids."""
        is_grid = len(frame_spec.shape) == 2 and min(frame_spec.shape) >= MIN_GRID_SIDE
        return is_grid and not frame_spec.is_complex

    @override
    def fit_normalisation(self, frames: Tensor) -> None:
        values = self._flatten_frames(frames)
        positive_values = values.where(values > 0, torch.nan)
        median = positive_values.nanmedian(0).values.nan_to_num()
        # In depth, the background is the far end of the range. Otherwise 0 is an ordinary value.
        is_depth = (values > 0).float().mean() > 0.5 and (
            _find_polarity(positive_values - median) < 0
        )
        if is_depth:
            self.invalid_threshold = torch.zeros(())
            self.polarity = -torch.ones(())
            valid_values = positive_values
        else:
            self.invalid_threshold = torch.tensor(torch.finfo(torch.float32).min)
            self.polarity = _find_polarity(values - values.median(0).values)
            valid_values = values
        signed_background = (self.polarity * valid_values).nanquantile(BACKGROUND_QUANTILE, 0)
        self.background = self.polarity * signed_background.nan_to_num()

        values = self._replace_invalid_cells(frames)
        super().fit_normalisation(values)
        peaks = (self.polarity * (values - self.background)).amax(1)
        self.min_peak = (MIN_PEAK_FRACTION * peaks.mean()).clamp(min=1e-20)
        moments = self._compute_moments(values)
        self.moment_offset = moments.mean(0)
        std = moments.std(0, correction=0)
        self.moment_scale = std.where(std > 0, 1)

    @override
    def forward(self, frames: Tensor, delay_line: DelayLine) -> Tensor:
        values = self._replace_invalid_cells(frames)
        moments = (self._compute_moments(values) - self.moment_offset) / self.moment_scale
        moment_features = MOMENT_GAIN * moments.clamp(-MAX_ABS_FEATURE, MAX_ABS_FEATURE)
        return torch.cat([super().forward(values, delay_line), moment_features], 1)

    @override
    def inverse_transform(self, features: Tensor) -> Tensor:
        return super().inverse_transform(features[:, : self.cell_count])

    def _replace_invalid_cells(self, frames: Tensor) -> Tensor:
        values = self._flatten_frames(frames)
        return values.where(values > self.invalid_threshold, self.background)

    def _compute_moments(self, values: Tensor) -> Tensor:
        """Map flat `values` (N, cells) to (N, `MOMENT_FEATURE_COUNT`)."""
        deviations = self.polarity * (values - self.background)
        peak = deviations.amax(1, keepdim=True).maximum(self.min_peak)
        start, end = WEIGHT_RAMP
        weights = ((deviations / peak - start) / (end - start)).clamp(0, 1)
        area = weights.sum(1, keepdim=True).clamp(min=MIN_TOTAL_WEIGHT)
        centroid, second_moments = (weights @ self.monomials / area).split([2, 3], 1)
        row, column = centroid.chunk(2, 1)
        spread = second_moments - torch.cat([row * row, column * column, row * column], 1)
        # Cells at a target's edge mix it with the background, so its own value has a higher power.
        core_weights = weights.square().square()
        core_area = core_weights.sum(1, keepdim=True).clamp(min=MIN_TOTAL_WEIGHT)
        value = (core_weights * values).sum(1, keepdim=True) / core_area
        # In a depth grid, a direction times a distance is a position.
        moments = [centroid, centroid * value, value, peak, area.log(), area.rsqrt(), spread]
        return torch.cat(moments, 1)


def _find_polarity(deviations: Tensor) -> Tensor:
    """Return the sign of most of the large `deviations` (N, cells), which may hold NaN."""
    deviations = deviations.nan_to_num()
    is_large = deviations.abs() > deviations.abs().mean()
    return torch.where(deviations[is_large].sign().sum() < 0, -1.0, 1.0)
