"""The front end for a capacitive grid."""

import math
from typing import override

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d, pad

from vlip.models.capacitive.profile import GridProfile
from vlip.models.networks.encoders.front_end import FeatureFrontEnd

SUMMARY_FEATURE_COUNT = 3  # the centroid's row and column, and the log of the signal's RMS
WINDOW_SIZE = 7  # pads along each side
MAX_POOLED_SIZE = 16  # cells along each side of the view of the whole grid
MIN_CENTROID_SIGNAL = 1e-2  # relative to the RMS; it keeps the centroid's weights positive
SOFTSIGN_FACTOR = 0.5  # the views are compressed to ±1 / SOFTSIGN_FACTOR
EPSILON = 1e-12
MIN_STATUS_COUNTS = 0.5

# A pad is an outlier if it exceeds its neighbours along either axis by this ratio, plus a margin.
FINE_PITCH_NEIGHBOUR_RATIO = 7
COARSE_PITCH_NEIGHBOUR_RATIO = 14
MAX_FINE_PITCH_M = 5e-3
MARGIN_NOISE_FLOORS = 6
MIN_MARGIN_COUNTS = 3
NEGATIVE_OUTLIER_MARGINS = 3  # a pad this many margins below 0 is an outlier too


class GridFrontEnd(FeatureFrontEnd):
    """Extracts the finger's centroid and strength, a window around it, and the whole grid.

    The window and the grid are divided by the frame's RMS, so they describe only its shape.
    """

    uses_feature_space_model = False
    status_feature_count = 2
    pad_coordinates: Tensor  # (pads, 2): the row and column of each pad
    window_coordinates: Tensor  # (WINDOW_SIZE, side): each pad's index minus each window offset
    row_pooling_matrix: Tensor
    column_pooling_matrix: Tensor

    def __init__(self, profile: GridProfile) -> None:
        grid_shape = (profile.rows, profile.columns)
        pooled_shape = (_compute_pooled_size(profile.rows), _compute_pooled_size(profile.columns))
        super().__init__(SUMMARY_FEATURE_COUNT + WINDOW_SIZE**2 + math.prod(pooled_shape))
        self.row_count = profile.rows
        self.column_count = profile.columns
        self.is_pooled = pooled_shape != grid_shape
        self.removes_outliers = not profile.is_measured or profile.sensing == "mutual"
        if profile.pitch_m <= MAX_FINE_PITCH_M:
            self.max_neighbour_ratio = FINE_PITCH_NEIGHBOUR_RATIO
        else:
            self.max_neighbour_ratio = COARSE_PITCH_NEIGHBOUR_RATIO

        pad_indices = torch.cartesian_prod(
            torch.arange(profile.rows), torch.arange(profile.columns)
        )
        window_offsets = torch.arange(WINDOW_SIZE)[:, None] - WINDOW_SIZE // 2
        row_pooling = _build_pooling_matrix(pooled_shape[0], profile.rows)
        column_pooling = _build_pooling_matrix(pooled_shape[1], profile.columns)
        buffers = {
            "pad_coordinates": pad_indices.float(),
            "window_coordinates": (torch.arange(max(grid_shape)) - window_offsets).float(),
            "row_pooling_matrix": row_pooling,
            "column_pooling_matrix": column_pooling.T.contiguous(),
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=False)

    @override
    def extract_features(self, frames: Tensor) -> Tensor:
        if self.removes_outliers:
            frames = self._replace_outliers(frames)
        rms = frames.square().mean((1, 2), keepdim=True).clamp(min=EPSILON).sqrt()
        normalised = frames / rms
        cells = normalised.flatten(1)
        weights = cells.clamp(min=MIN_CENTROID_SIGNAL).square().square()
        centroid = weights @ self.pad_coordinates / weights.sum(1, keepdim=True)
        window = self._extract_window(normalised, centroid)
        if self.is_pooled:
            grid = (self.row_pooling_matrix @ normalised @ self.column_pooling_matrix).flatten(1)
        else:
            grid = cells
        views = torch.cat([window.flatten(1), grid], 1)
        log_rms = rms[:, 0].log()
        compressed_views = views / (1 + SOFTSIGN_FACTOR * views.abs())
        return torch.cat([centroid, log_rms, compressed_views], 1)

    @override
    def extract_status_features(self, frames: Tensor) -> Tensor:
        """Return the logarithms of the highest and the lowest level of any 2 × 2 pads.

        The features lack the negative patch that a finger in the baseline leaves.
        """
        negated_levels = max_pool2d(torch.stack([-frames, frames], 1), kernel_size=2, stride=1)
        return (MIN_STATUS_COUNTS - negated_levels.amin((2, 3)).clamp(max=0)).log()

    def _extract_window(self, frames: Tensor, centroid: Tensor) -> Tensor:
        """Interpolate (N, WINDOW_SIZE, WINDOW_SIZE) bilinearly around `centroid` (N, 2)."""
        distances = (self.window_coordinates - centroid[:, :, None, None]).abs()
        weights = (1 - distances).clamp(min=0.0)
        window_rows = weights[:, 0, :, : self.row_count] @ frames
        return window_rows @ weights[:, 1, :, : self.column_count].mT

    def _replace_outliers(self, frames: Tensor) -> Tensor:
        """Replace isolated peaks and large negative values, which no finger causes."""
        padded = pad(frames, (1, 1, 1, 1))
        horizontal_neighbour = padded[:, 1:-1, :-2].maximum(padded[:, 1:-1, 2:])
        vertical_neighbour = padded[:, :-2, 1:-1].maximum(padded[:, 2:, 1:-1])
        neighbour = horizontal_neighbour.minimum(vertical_neighbour).clamp(min=0.0)
        # The noise floor is the mean of the smallest magnitude in each block of 2 × 2 pads.
        negated_minima = max_pool2d(-frames.abs()[:, None], kernel_size=2, stride=1)
        noise_floor = -negated_minima.mean((2, 3), keepdim=True)[:, 0]
        margin = MARGIN_NOISE_FLOORS * noise_floor + MIN_MARGIN_COUNTS
        is_too_high = frames > self.max_neighbour_ratio * neighbour + margin
        is_too_low = frames < -NEGATIVE_OUTLIER_MARGINS * margin
        is_outlier = is_too_high | is_too_low
        return (neighbour / 2).where(is_outlier, frames)


def _compute_pooled_size(pad_count: int) -> int:
    if pad_count <= MAX_POOLED_SIZE:
        return pad_count
    return min(pad_count // 2, MAX_POOLED_SIZE)


def _build_pooling_matrix(output_size: int, input_size: int) -> Tensor:
    """Return evenly spaced triangular weights (output_size, input_size), each row of sum 1."""
    centres = torch.linspace(0, input_size - 1, output_size)[:, None]
    distances = (torch.arange(input_size) - centres).abs()
    weights = (1 - distances * (output_size - 1) / (input_size - 1)).clamp(min=0)
    return weights / weights.sum(1, keepdim=True)
