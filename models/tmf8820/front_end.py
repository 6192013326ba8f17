"""The front end for the histograms of a TMF8820."""

from typing import override

import torch
from torch import Tensor
from torch.nn.functional import softplus

from vlip.models.networks.encoders.front_end import FeatureFrontEnd
from vlip.models.tmf8820.profile import BIN_COUNT, ZONE_COUNT

FEATURES_PER_ZONE = 4
AMBIENT_BIN_COUNT = 8  # the first bins, which precede any echo
NOISE_MARGIN_SIGMAS = 3  # of the ambient light's shot noise, subtracted from every bin
RISE_TIME_OFFSET_BINS = 2  # moves typical rise times into the linear part of the softplus

# These floors, relative to a zone's peak, keep the moments of a zone without an echo finite.
MIN_RELATIVE_ECHO = 1e-4
MIN_RELATIVE_SLOPE = 1e-9
MIN_TAIL_LEVEL = 0.005

# A frame is invalid if a zone has fewer photons than either of these.
MIN_PHOTON_FRACTION = 0.02  # of the brightest zone's photons
MIN_PHOTON_COUNT = 300


class HistogramFrontEnd(FeatureFrontEnd):
    """Extracts the time, rise time, log width and log height of each zone's echo."""

    status_feature_count = 2 * ZONE_COUNT
    moment_basis: Tensor  # (bins, 2): the bin index to the powers 0 and 1

    def __init__(self) -> None:
        super().__init__(FEATURES_PER_ZONE * ZONE_COUNT)
        moment_basis = torch.arange(float(BIN_COUNT))[:, None] ** torch.arange(2)
        self.register_buffer("moment_basis", moment_basis, persistent=False)

    @override
    def extract_features(self, frames: Tensor) -> Tensor:
        echo, height = _extract_echo(frames)
        pulse = echo.square()  # this weights the peak of the pulse above its tail
        rising_slope = (pulse[..., 1:] - pulse[..., :-1]).clamp(min=MIN_RELATIVE_SLOPE)
        width, pulse_moment = (pulse @ self.moment_basis).unbind(2)
        slope_sum, slope_moment = (rising_slope @ self.moment_basis[1:]).unbind(2)
        centroid_bin = pulse_moment / width
        rising_edge_bin = slope_moment / slope_sum
        rise_time = softplus(centroid_bin - rising_edge_bin + RISE_TIME_OFFSET_BINS)
        return torch.cat([centroid_bin, rise_time, width.log(), height[..., 0].log()], 1)

    @override
    def extract_status_features(self, frames: Tensor) -> Tensor:
        """Return the log area of each echo and of its root, which measure its tail in bins."""
        echo, _ = _extract_echo(frames)
        return torch.cat([echo.sum(2), (echo - MIN_TAIL_LEVEL).relu().sqrt().sum(2) + 1], 1).log()

    @override
    def detect_invalid_frames(self, frames: Tensor) -> Tensor:
        """Flag frames (N, 1) with a nearly empty zone, which is saturated or covered."""
        zone_photons = frames.sum(2)
        relative_threshold = MIN_PHOTON_FRACTION * zone_photons.amax(1, keepdim=True)
        threshold = relative_threshold.clamp(min=float(MIN_PHOTON_COUNT))
        return (zone_photons.amin(1, keepdim=True) < threshold).float()


def _extract_echo(frames: Tensor) -> tuple[Tensor, Tensor]:
    """Return each zone's echo (N, zones, bins) relative to its height, and that (N, zones, 1)."""
    ambient = frames[..., :AMBIENT_BIN_COUNT].mean(2, keepdim=True)
    echo = frames - ambient - NOISE_MARGIN_SIGMAS * (ambient.abs() + 1).sqrt()
    height = echo.amax(2, keepdim=True).clamp(min=1.0)
    return (echo / height).clamp(min=MIN_RELATIVE_ECHO), height
