"""A front end for frames that list points in any order, as the detections of a radar do."""

from typing import override

import numpy as np
import torch
from torch import Tensor

from vlip.models.core.spaces import FrameSpec
from vlip.models.networks.delay_line import DelayLine
from vlip.models.networks.encoders.front_end import COMPRESSION_KNEE, FrontEnd

MIN_POINT_COUNT = 4
MIN_UNPADDED_POINT_COUNT = 32  # fewer rows are more likely an array of sensors
COORDINATE_COUNT_RANGE = range(2, 9)
CENTRE_COUNT = 192
MAX_CLUSTERED_POINT_COUNT = 20_000
CLUSTERING_ITERATION_COUNT = 8
MIN_EXPONENT = -30  # keeps the kernel's values normal numbers
MIN_DENSITY = 1e-4  # limits the slope of the square root
ONE_SIGMA_QUANTILES = (0.16, 0.84)


class PointSetFrontEnd(FrontEnd):
    """Gives the density of the points near fixed centres, and their count, mean and spread.

    A frame has shape (points, coordinates), and a row of zeros is padding. The features do not
    depend on the order of the rows.
    """

    offset: Tensor
    scale: Tensor
    centres: Tensor
    inverse_variance: Tensor
    feature_scale: Tensor

    def __init__(self, frame_spec: FrameSpec) -> None:
        super().__init__()
        _, coordinate_count = frame_spec.shape
        self.feature_shape = (CENTRE_COUNT + 1 + 2 * coordinate_count,)
        self.register_buffer("offset", torch.zeros(coordinate_count))
        self.register_buffer("scale", torch.ones(coordinate_count))
        self.register_buffer("centres", torch.zeros(coordinate_count, CENTRE_COUNT))
        self.register_buffer("inverse_variance", torch.ones(()))
        self.register_buffer("feature_scale", torch.ones(self.feature_count))

    @staticmethod
    def supports(frames: np.ndarray) -> bool:
        """Return whether real `frames` could be lists of points: they are padded, or long."""
        if frames.ndim != 3 or frames.shape[2] not in COORDINATE_COUNT_RANGE:
            return False
        has_padding = not frames.any(axis=2).all()
        return frames.shape[1] >= (MIN_POINT_COUNT if has_padding else MIN_UNPADDED_POINT_COUNT)

    @override
    def fit_normalisation(self, frames: Tensor) -> None:
        points = frames[frames.any(2)] if frames.any() else frames[0]
        generator = torch.Generator().manual_seed(0)
        points = points[torch.randperm(len(points), generator=generator)]
        points = points[:MAX_CLUSTERED_POINT_COUNT]
        self.offset = points.median(0).values
        lower, upper = points.quantile(torch.tensor(ONE_SIGMA_QUANTILES), 0)
        scale = ((upper - lower) / 2).where(upper > lower, points.std(0, correction=0))
        self.scale = scale.where(scale > 0, 1)

        points = self._normalise_points(points)
        centres = _cluster_points(points)
        self.centres = centres.T.contiguous()
        squared_distances = torch.cdist(points, centres).amin(1).square()
        self.inverse_variance = 1 / squared_distances.median().clamp(min=1e-2)

        examples = frames[:: max(len(frames) // 1000, 1)]
        variances = self._compute_unscaled_features(examples).var(0, correction=0)
        variances[:CENTRE_COUNT] = variances[:CENTRE_COUNT].mean()
        self.feature_scale = variances.where(variances > 0, 1).rsqrt()

    @override
    def forward(self, frames: Tensor, delay_line: DelayLine) -> Tensor:
        return self._compute_unscaled_features(frames) * self.feature_scale

    def _normalise_points(self, points: Tensor) -> Tensor:
        standardised = (points - self.offset) / self.scale
        return COMPRESSION_KNEE * torch.asinh(standardised / COMPRESSION_KNEE)

    def _compute_unscaled_features(self, frames: Tensor) -> Tensor:
        flags = frames.abs().amax(2, keepdim=True).sign().mT  # (N, 1, points); 0 for padding
        points = self._normalise_points(frames)
        squared_norms = points.square().sum(2, keepdim=True) + self.centres.square().sum(0)
        exponents = (points @ self.centres - 0.5 * squared_norms) * self.inverse_variance
        densities = flags @ exponents.clamp(min=MIN_EXPONENT).exp()
        count = flags.sum(2, keepdim=True)
        weights = flags / count.clamp(min=1)
        mean = weights @ points
        variance = weights @ (points - mean).square()
        roots = (torch.cat([densities, count, variance], 2) + MIN_DENSITY).sqrt()
        return torch.cat([roots, mean], 2).flatten(1)


def _cluster_points(points: Tensor) -> Tensor:
    """Return `CENTRE_COUNT` centres by k-means, for `points` (N, C) in a random order."""
    centres = points[torch.arange(CENTRE_COUNT) % len(points)]
    for _ in range(CLUSTERING_ITERATION_COUNT):
        indices = torch.cdist(points, centres).argmin(1, keepdim=True).expand_as(points)
        centres = centres.scatter_reduce(0, indices, points, "mean", include_self=False)
    return centres
