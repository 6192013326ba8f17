"""The front end for a video of diffuse light."""

import math
from typing import override

import torch
from torch import Tensor

from vlip.models.networks.encoders.front_end import FeatureFrontEnd
from vlip.models.tof.profile import SlabProfile

# Diffusion leaves no detail that larger bases would resolve.
SPATIAL_BASIS_SIZE = 8  # along each side
TEMPORAL_BASIS_SIZE = 5
MAX_COMPONENT_COUNT = 64
LOG_NORM_SCALE = 0.1
EPSILON = 1e-12
MAX_KNOWN_NOISE_TOLERANCE = 0.1  # a less certain setup may also have filtered its videos
NOISE_ROW_STRIDE = 4  # a few rows measure the noise well enough


class VideoFrontEnd(FeatureFrontEnd):
    """Projects a video onto smooth bases, and gives the unit coefficient vector and its log norm.

    The features are whitened, because each finer component is many times weaker.
    """

    spatial_basis: Tensor
    temporal_basis: Tensor

    def __init__(self, profile: SlabProfile) -> None:
        temporal_size = min(TEMPORAL_BASIS_SIZE, profile.bins)
        coefficient_count = temporal_size * SPATIAL_BASIS_SIZE**2
        super().__init__(
            input_size=coefficient_count + 1,
            component_count=min(MAX_COMPONENT_COUNT, coefficient_count // 2),
        )
        spatial_basis = _build_polynomial_basis(SPATIAL_BASIS_SIZE, profile.pixels)
        temporal_basis = _build_cosine_basis(temporal_size, profile.bins)
        self.register_buffer("spatial_basis", spatial_basis, persistent=False)
        self.register_buffer("temporal_basis", temporal_basis, persistent=False)
        if profile.tolerance <= MAX_KNOWN_NOISE_TOLERANCE:
            self.status_feature_count = profile.bins

    @override
    def extract_features(self, frames: Tensor) -> Tensor:
        spatial_coefficients = (self.spatial_basis @ (frames @ self.spatial_basis.T)).flatten(2)
        coefficients = (self.temporal_basis @ spatial_coefficients).flatten(1)
        norm = coefficients.square().sum(1, keepdim=True).clamp(min=EPSILON).sqrt()
        return torch.cat([coefficients / norm, LOG_NORM_SCALE * norm.log()], 1)

    @override
    def extract_status_features(self, frames: Tensor) -> Tensor:
        """Return the log of each time bin's noise variance, which reveals the gain.

        Diffusion leaves only noise in the second differences between neighbouring pixels.
        """
        rows = frames[:, :, ::NOISE_ROW_STRIDE]
        differences = rows[..., 2:] + rows[..., :-2] - 2 * rows[..., 1:-1]
        return differences.square().mean((2, 3)).clamp(min=EPSILON).log()


def _build_polynomial_basis(basis_size: int, sample_count: int) -> Tensor:
    """Return orthonormal polynomials (basis_size, sample_count).

    Unlike cosines, a few of them fit a smooth image accurately up to its edges.
    """
    vandermonde = torch.linspace(-1, 1, sample_count).double()[:, None] ** torch.arange(basis_size)
    q, r = torch.linalg.qr(vandermonde)
    return (q * r.diagonal().sign()).T.float().contiguous()


def _build_cosine_basis(basis_size: int, sample_count: int) -> Tensor:
    """Return the first rows (basis_size, sample_count) of the orthonormal DCT-II matrix."""
    index_products = torch.outer(torch.arange(basis_size), torch.arange(sample_count) + 0.5)
    cosines = (math.pi / sample_count * index_products).cos()
    return cosines / cosines.norm(dim=1, keepdim=True)
