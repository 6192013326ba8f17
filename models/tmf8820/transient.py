"""The simulator of a TMF8820: the arrival times of the photons that a plane reflects.

Rays from each zone are traced to a Lambertian plane. A zone's histogram is the sum of the pulse's
shape over its rays, with pile-up, saturation, crosstalk, ambient light and Poisson noise. Times are
in histogram bins, or in steps of 1 / OVERSAMPLING_FACTOR bins.
"""

from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.random import Generator

from vlip.models.tmf8820.profile import BIN_COUNT, ZONE_COUNT, TmfProfile

# Zone indices run through y first, and then x, each from positive to negative.
ZONE_CENTRES_X_RAD = (0.188, 0, -0.188)
ZONE_WIDTHS_X_RAD = (0.209, 0.168, 0.209)
ZONE_CENTRES_Y_RAD = (0.193, 0, -0.193)
ZONE_WIDTHS_Y_RAD = (0.193, 0.193, 0.193)
RAYS_PER_ZONE_SIDE = 4
BEAM_STD_RAD = 0.2  # of the Gaussian falloff of the illumination and the lens together
REFERENCE_PHOTONS_PER_PULSE = 0.017  # in the central zone, from white paper at 1 m
MIN_PLANE_DISTANCE_M = 1e-3
MIN_CLOSING_RATE = 0.05  # bounds the length of a ray that is nearly parallel to the plane

PULSES_PER_CAPTURE = 2.9e6  # a zone counts at most one photon from each
# A zone that receives n photons per pulse has its counts scaled by
# exp(-(n / SATURATION_PHOTONS_PER_PULSE) ** SATURATION_EXPONENT).
SATURATION_PHOTONS_PER_PULSE = 15
SATURATION_EXPONENT = 1.7
# Its ambient counts are also scaled by exp(-AMBIENT_SUPPRESSION_RATE · n), with n capped.
AMBIENT_SUPPRESSION_RATE = 0.4
MAX_SUPPRESSING_PHOTONS_PER_PULSE = 7
MAX_CROSSTALK_PHOTONS = 2000

# The spread between chips of each zone's delay, in bins. It has a common part, a gradient across
# the zones, which looks like a tilt, and an independent part. The gradient's standard deviation is
# the size of that in the public captures of one chip (Sifferman; Mu et al., CVPR 2024).
COMMON_DELAY_STD_BINS = {"histograms": 0.3, "distances": 0.55}
DELAY_GRADIENT_STD_BINS = 0.45  # from one zone to the next
MAX_ZONE_DELAY_STD_BINS = 0.4
# The optics differ too. Each of these would otherwise be a cue to the tilt that no chip gives.
LOG_GAIN_GRADIENT_STD = 0.2  # from one zone to the next
ZONE_SCALE_STD = 0.004  # of each zone's distances
SCALE_GRADIENT_STD = 0.006  # likewise, as from an optical axis that is 0.03 rad off
MAX_PATH_SPREAD = 0.04  # of the relative lengths of a zone's rays, as from a blurred lens
ZONE_PATH_SPREAD_LOG_STD = 0.3
MAX_TIMING_JITTER_BINS = 0.45  # of each zone's own detectors
ZONE_STEPS = np.indices((3, 3)).reshape(2, ZONE_COUNT) - 1

# The errors of the chip's own distance estimates.
DISTANCE_BIAS_M = -0.012
DISTANCE_NOISE_STD_M = 8e-4
MILLIMETRES_PER_METRE = 1e3

OVERSAMPLING_FACTOR = 4  # steps per bin
STEP_COUNT = OVERSAMPLING_FACTOR * BIN_COUNT
PULSE_TAIL_BINS = 40
GAUSSIAN_RADIUS_BINS = 3
PEAK_CENTROID_EXPONENT = 8  # a pulse's peak is located as the centroid of this power of it
EPSILON = 1e-30


class PulseShape(NamedTuple):
    """The instrument response: a Gaussian convolved with a mixture of two exponential decays."""

    std_bins: float
    fast_decay_bins: float
    slow_decay_bins: float
    slow_fraction: float


NOMINAL_PULSE_SHAPE = PulseShape(
    std_bins=0.5, fast_decay_bins=0.85, slow_decay_bins=3.7, slow_fraction=0.2
)
PULSE_SHAPE_LOG_STDS = (0.15, 0.2, 0.2, 0.25)  # of each field, between chips


def _build_ray_slopes() -> np.ndarray:
    """Return dx/dz and dy/dz of a regular grid of rays in each zone, shape (2, zones, rays)."""
    offsets = (np.arange(RAYS_PER_ZONE_SIDE) + 0.5) / RAYS_PER_ZONE_SIDE - 0.5
    x_angles = np.array(ZONE_CENTRES_X_RAD)[:, None] + np.outer(ZONE_WIDTHS_X_RAD, offsets)
    y_angles = np.array(ZONE_CENTRES_Y_RAD)[:, None] + np.outer(ZONE_WIDTHS_Y_RAD, offsets)
    angles = np.broadcast_arrays(x_angles[:, None, :, None], y_angles[None, :, None, :])
    return np.tan(np.reshape(angles, (2, ZONE_COUNT, -1)))


RAY_SLOPES = _build_ray_slopes()


def trace_rays(poses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Intersect the rays with a white Lambertian plane in each of `poses` (N, 3).

    Returns:
        Each ray's length in metres and its returned photons per pulse, both (N, zones, rays).
    """
    distance = poses[:, 0, None, None].clip(MIN_PLANE_DISTANCE_M)
    plane_slopes = np.tan(poses[:, 1:].astype(float))
    ray_secant = np.sqrt(1 + np.square(RAY_SLOPES).sum(0))
    # The gap in z between a ray and the plane shrinks at this rate per unit of the ray's z.
    closing_rate = (1 - np.tensordot(plane_slopes, RAY_SLOPES, 1)).clip(MIN_CLOSING_RATE)
    closing_rate_per_length = closing_rate / ray_secant
    lengths = distance / closing_rate_per_length
    plane_secant = np.sqrt(1 + (plane_slopes**2).sum(1))[:, None, None]
    incidence_cosine = closing_rate_per_length / plane_secant
    beam_profile = np.exp((1 - ray_secant**2) / (2 * BEAM_STD_RAD**2))
    central_zone_sum = beam_profile[ZONE_COUNT // 2].sum()
    reference_photons = REFERENCE_PHOTONS_PER_PULSE * beam_profile / central_zone_sum
    return lengths, reference_photons * incidence_cosine / lengths**2


@dataclass(frozen=True)
class Chip:
    """One chip in one environment. The defaults are a nominal chip that faces white paper.

    Attributes:
        profile: The chip's settings.
        zone_delays: Timing offsets, shape (zones,), in bins.
        zone_gains: Sensitivities times the plane's reflectance, shape (zones,).
        time_scale: The relative scale of the time axis.
        ray_scales: A factor on each ray's length, which broadcasts to (zones, rays).
        ray_delays: Likewise a timing offset, in bins.
        ambient_photons: The expected count in each bin from ambient light.
        crosstalk_photons: The expected count in each zone from light that stays in the package.
        range_walk: An echo of n photons per pulse is timed `range_walk` · log(1 + n) bins early.
        pulse_shape: The instrument response.
    """

    profile: TmfProfile
    _: KW_ONLY
    zone_delays: np.ndarray = field(default_factory=lambda: np.zeros(ZONE_COUNT))
    zone_gains: np.ndarray = field(default_factory=lambda: np.ones(ZONE_COUNT))
    time_scale: float = 1.0
    ray_scales: np.ndarray | float = 1.0
    ray_delays: np.ndarray | float = 0.0
    ambient_photons: float = 170.0
    crosstalk_photons: float = 0.0
    range_walk: float = 0.08
    pulse_shape: PulseShape = NOMINAL_PULSE_SHAPE

    @classmethod
    def sample(cls, profile: TmfProfile, rng: Generator) -> Self:
        """Sample a chip, its ambient light and the plane's reflectance."""
        pulse_shape = np.exp(rng.normal(0, PULSE_SHAPE_LOG_STDS)) * NOMINAL_PULSE_SHAPE
        zone_delays = (
            rng.normal(0, COMMON_DELAY_STD_BINS[profile.output])
            + rng.normal(0, DELAY_GRADIENT_STD_BINS, 2) @ ZONE_STEPS
            + rng.normal(0, MAX_ZONE_DELAY_STD_BINS * rng.random() ** 0.5, ZONE_COUNT)
        )
        reflectance = rng.uniform(0.15, 1.3)
        zone_log_gains = rng.normal(0, 0.2, ZONE_COUNT)
        zone_log_gains += rng.normal(0, LOG_GAIN_GRADIENT_STD, 2) @ ZONE_STEPS
        time_scale = rng.normal(1, 0.006)
        zone_scales = rng.normal(1, ZONE_SCALE_STD, ZONE_COUNT)
        zone_scales += rng.normal(0, SCALE_GRADIENT_STD, 2) @ ZONE_STEPS
        path_spreads = rng.lognormal(0, ZONE_PATH_SPREAD_LOG_STD, (ZONE_COUNT, 1))
        path_spreads *= rng.uniform(0, MAX_PATH_SPREAD)
        timing_jitters = rng.uniform(0, MAX_TIMING_JITTER_BINS, (ZONE_COUNT, 1))
        path_noise, timing_noise = rng.standard_normal((2, *RAY_SLOPES.shape[1:]))
        path_noise -= path_noise.mean(1, keepdims=True)
        log_ambient_photons = rng.uniform(2.5, 7.5)
        crosstalk_fraction = rng.random() ** 4  # most chips have little crosstalk
        return cls(
            profile,
            zone_delays=zone_delays,
            zone_gains=reflectance * np.exp(zone_log_gains),
            time_scale=time_scale,
            ray_scales=zone_scales[:, None] + path_spreads * path_noise,
            ray_delays=timing_jitters * timing_noise,
            ambient_photons=np.exp(log_ambient_photons),
            crosstalk_photons=MAX_CROSSTALK_PHOTONS * crosstalk_fraction,
            range_walk=rng.uniform(0.02, 0.16),
            pulse_shape=PulseShape(*pulse_shape),
        )

    def simulate_frames(self, poses: np.ndarray, rng: Generator) -> np.ndarray:
        """Simulate histograms (N, zones, bins) or distances (N, zones) for `poses` (N, 3)."""
        return self.simulate_rays(*trace_rays(poses), rng)

    def simulate_rays(
        self, lengths: np.ndarray, ray_photons: np.ndarray, rng: Generator
    ) -> np.ndarray:
        """Simulate the frames of any scene, whose rays are as `trace_rays` returns them."""
        is_in_range = lengths < self.profile.bin_m * (BIN_COUNT - self.profile.zero_bin)
        ray_photons = ray_photons * is_in_range * self.zone_gains[:, None]
        zone_photons = ray_photons.sum(2, keepdims=True)
        ray_weights = ray_photons / zone_photons.clip(EPSILON)
        delays = self.zone_delays[:, None] - self.range_walk * np.log1p(zone_photons)
        arrival_bins = self.time_scale * self.ray_scales * lengths / self.profile.bin_m
        arrival_bins += delays + self.ray_delays
        if self.profile.has_histograms:
            return self._simulate_histograms(arrival_bins, ray_weights, zone_photons, rng)
        mean_arrival_bins = (arrival_bins * ray_weights).sum(2)
        return self._simulate_distances(mean_arrival_bins, zone_photons[..., 0] > 0, rng)

    def _simulate_distances(
        self, arrival_bins: np.ndarray, has_echo: np.ndarray, rng: Generator
    ) -> np.ndarray:
        """Return distances (N, zones) in integer millimetres, with 0 for a zone without an echo."""
        biased_distances_m = arrival_bins * self.profile.bin_m + DISTANCE_BIAS_M
        distances_m = rng.normal(biased_distances_m, DISTANCE_NOISE_STD_M)
        distances_mm = (MILLIMETRES_PER_METRE * distances_m).clip(0).round()
        return np.where(has_echo, distances_mm, 0).astype(np.float32)

    def _simulate_histograms(
        self,
        arrival_bins: np.ndarray,
        ray_weights: np.ndarray,
        zone_photons: np.ndarray,
        rng: Generator,
    ) -> np.ndarray:
        """Return counts (N, zones, bins), where `zone_photons` (N, zones, 1) arrive per pulse."""
        detection_probability = -np.expm1(-zone_photons)
        ray_counts = PULSES_PER_CAPTURE * detection_probability * ray_weights
        echoes = self._accumulate_echoes(arrival_bins, ray_counts)
        zero_distance_step = round(OVERSAMPLING_FACTOR * self.profile.zero_bin)
        crosstalk = self.crosstalk_photons * self._response_matrix[zero_distance_step]
        suppressing_photons = zone_photons.clip(max=MAX_SUPPRESSING_PHOTONS_PER_PULSE)
        ambient = self.ambient_photons * np.exp(-AMBIENT_SUPPRESSION_RATE * suppressing_photons)
        efficiency = np.exp(-((zone_photons / SATURATION_PHOTONS_PER_PULSE) ** SATURATION_EXPONENT))
        return rng.poisson(efficiency * (echoes + crosstalk + ambient)).astype(np.float32)

    def _accumulate_echoes(self, arrival_bins: np.ndarray, ray_counts: np.ndarray) -> np.ndarray:
        """Sum the pulses of the rays (N, zones, rays) into expected counts (N, zones, bins)."""
        histogram_count = len(arrival_bins) * ZONE_COUNT
        arrival_steps = OVERSAMPLING_FACTOR * (arrival_bins + self.profile.zero_bin)
        # Each ray is split linearly between the two nearest steps.
        lower_steps, fractions = np.divmod(arrival_steps.clip(0, STEP_COUNT - 2), 1)
        histogram_starts = STEP_COUNT * np.arange(histogram_count)[:, None]
        indices = (lower_steps.astype(int).reshape(histogram_count, -1) + histogram_starts).ravel()
        total_size = histogram_count * STEP_COUNT
        impulses = np.bincount(indices, (ray_counts * (1 - fractions)).ravel(), total_size)
        impulses += np.bincount(indices + 1, (ray_counts * fractions).ravel(), total_size)
        echoes = impulses.astype(np.float32).reshape(histogram_count, -1) @ self._response_matrix
        return echoes.reshape(-1, ZONE_COUNT, BIN_COUNT)

    @cached_property
    def _response_matrix(self) -> np.ndarray:
        """The expected histogram (steps, bins) of one photon whose pulse peaks at each step."""
        pulse = _compute_binned_pulse(self.pulse_shape)
        pulse_steps = np.arange(len(pulse))
        peak_weights = (pulse / pulse.max()) ** PEAK_CENTROID_EXPONENT
        peak_step = peak_weights @ pulse_steps / peak_weights.sum()
        all_lags = np.arange(-STEP_COUNT, STEP_COUNT)
        pulse_by_lag = np.interp(all_lags + peak_step, pulse_steps, pulse, left=0, right=0)
        response_by_lag = (OVERSAMPLING_FACTOR * pulse_by_lag / pulse.sum()).astype(np.float32)
        lags = OVERSAMPLING_FACTOR * np.arange(BIN_COUNT) - np.arange(STEP_COUNT)[:, None]
        return response_by_lag[lags + STEP_COUNT]


def _compute_binned_pulse(shape: PulseShape) -> np.ndarray:
    """Return the unnormalised pulse at each step, integrated over the width of one bin."""
    times = np.arange(OVERSAMPLING_FACTOR * PULSE_TAIL_BINS) / OVERSAMPLING_FACTOR
    fast_amplitude = (1 - shape.slow_fraction) / shape.fast_decay_bins
    slow_amplitude = shape.slow_fraction / shape.slow_decay_bins
    fast_decay = fast_amplitude * np.exp(-times / shape.fast_decay_bins)
    slow_decay = slow_amplitude * np.exp(-times / shape.slow_decay_bins)
    gaussian_size = 2 * GAUSSIAN_RADIUS_BINS * OVERSAMPLING_FACTOR + 1
    gaussian_times = times[:gaussian_size] - GAUSSIAN_RADIUS_BINS
    gaussian = np.exp(-0.5 * (gaussian_times / shape.std_bins) ** 2)
    pulse = np.convolve(fast_decay + slow_decay, gaussian)
    return np.convolve(pulse, np.ones(OVERSAMPLING_FACTOR))
