"""Synthetic sensors with a tractable likelihood, each with a misspecified simulator.

vlip's defaults were tuned on `coils` and `touch`, and `echo` exposed one bug. `plate` showed that a
forward model needs all the pairs.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.stats import multivariate_t

FINITE_DIFFERENCE_STEP = 1e-4
ADAPTATION_ROUND_COUNT = 4
PRIOR_SAMPLE_COUNT = 20_000
PROPOSAL_DEGREES_OF_FREEDOM = 4
PREVIOUS_COVARIANCE_WEIGHT = 0.2  # prevents the proposal from collapsing


@dataclass(frozen=True, kw_only=True)
class SyntheticSensor:
    """A sensor with a uniform prior, and Poisson or Gaussian noise.

    Attributes:
        low: The lower bound of each target.
        high: The upper bound of each target.
        compute_mean_frames: The true forward model, from targets (N, K) to noiseless frames.
        simulator: The misspecified model, from targets and a random generator to frames.
        compute_noise_std: Maps noiseless frames to the standard deviation of each cell's
            independent Gaussian noise. If it is None, the noise is Poisson.
        common_noise_std: The standard deviation of a Gaussian offset that is equal in all cells.
        periodic_indices: The indices of the targets that are angles.
        absent_targets: Targets that give the frame of an empty scene.
    """

    low: tuple
    high: tuple
    compute_mean_frames: Callable
    simulator: Callable
    compute_noise_std: Callable | None
    common_noise_std: float = 0
    periodic_indices: tuple = ()
    absent_targets: tuple

    @property
    def periodic_mask(self):
        """Whether each target is an angle, shape (K,)."""
        return np.isin(range(len(self.low)), self.periodic_indices)

    @property
    def prior_widths(self):
        """The length of each target's range, shape (K,)."""
        return np.subtract(self.high, self.low)

    def sample_prior(self, sample_count, rng):
        """Sample targets, with shape (`sample_count`, K)."""
        return rng.uniform(self.low, self.high, (sample_count, len(self.low)))

    def compute_background(self):
        """Return the noiseless frame of an empty scene."""
        return self.compute_mean_frames(np.array([self.absent_targets], float))[0]

    def add_noise(self, mean_frames, rng):
        """Sample one noisy frame for each of `mean_frames`."""
        if self.compute_noise_std is None:
            return rng.poisson(mean_frames)
        common_shape = (len(mean_frames),) + (1,) * (mean_frames.ndim - 1)
        common_noise = rng.normal(0, self.common_noise_std, common_shape)
        cell_noise = rng.normal(0, self.compute_noise_std(mean_frames), mean_frames.shape)
        return (mean_frames + cell_noise + common_noise).astype(np.float32)

    def sample_pairs(self, pair_count, rng):
        """Sample frames and targets from the true model, as a mapping that `fit` accepts."""
        targets = self.sample_prior(pair_count, rng)
        return {
            "frames": self.add_noise(self.compute_mean_frames(targets), rng),
            "targets": targets,
            "low": self.low,
            "high": self.high,
            "periodic": self.periodic_mask,
        }

    def compute_difference(self, values, origin):
        """Return `values - origin`, with each angle wrapped to within half a period of zero."""
        difference = values - origin
        periods = self.prior_widths
        wrapped_difference = (difference + periods / 2) % periods - periods / 2
        return np.where(self.periodic_mask, wrapped_difference, difference)

    def compute_log_likelihood(self, frame, targets):
        """Return the log likelihood (N,) of `targets` (N, K) for one frame, up to a constant."""
        means = self.compute_mean_frames(targets).reshape(len(targets), -1)
        if self.compute_noise_std is None:
            return np.log(means) @ frame.ravel() - means.sum(axis=1)

        # The covariance is diagonal plus rank one, so the Sherman-Morrison formula inverts it.
        precisions = np.broadcast_to(self.compute_noise_std(means), means.shape) ** -2.0
        residuals = frame.ravel() - means
        determinant_factor = 1 + self.common_noise_std**2 * precisions.sum(axis=1)
        diagonal_term = (precisions * residuals**2).sum(axis=1)
        common_term = (self.common_noise_std * (precisions * residuals).sum(axis=1)) ** 2
        squared_distance = diagonal_term - common_term / determinant_factor
        log_precision_determinant = np.log(precisions).sum(axis=1) - np.log(determinant_factor)
        return 0.5 * (log_precision_determinant - squared_distance)

    def estimate_posterior_precision(self, target):
        """Return the approximate Fisher information (K, K) at `target` plus the prior precision."""
        steps = FINITE_DIFFERENCE_STEP * np.eye(len(target))
        changes = self.compute_mean_frames(target + steps) - self.compute_mean_frames(
            target - steps
        )
        jacobian = changes.reshape(len(target), -1) / (2 * FINITE_DIFFERENCE_STEP)
        mean = self.compute_mean_frames(target[None]).ravel()
        noise_std = (
            np.sqrt(mean) if self.compute_noise_std is None else self.compute_noise_std(mean)
        )
        whitened_jacobian = jacobian / noise_std
        prior_precision = np.diag(12 / self.prior_widths**2)  # of a uniform distribution
        return whitened_jacobian @ whitened_jacobian.T + prior_precision

    def compute_posterior_mean(self, frame, true_target, rng, sample_count=1500):
        """Estimate the posterior mean (K,) for one frame, by adaptive importance sampling.

        The proposal is a multivariate Student's t, which is first centred on `true_target`. The
        last round also samples the prior, so that modes far from the truth count too.
        """
        target_count = len(true_target)
        dof = PROPOSAL_DEGREES_OF_FREEDOM
        mean = true_target
        covariance = np.linalg.inv(self.estimate_posterior_precision(true_target))
        for round_number in range(1, ADAPTATION_ROUND_COUNT + 1):
            cholesky_factor = np.linalg.cholesky(covariance)
            normal_noise = rng.standard_normal((sample_count, target_count))
            t_noise = normal_noise / rng.gamma(dof / 2, 2 / dof, (sample_count, 1)) ** 0.5
            samples = mean + t_noise @ cholesky_factor.T
            is_in_bounds = (self.low <= samples) & (samples <= self.high)
            keep_mask = (is_in_bounds | self.periodic_mask).all(axis=1)
            samples = samples[keep_mask]

            prior_count = PRIOR_SAMPLE_COUNT if round_number == ADAPTATION_ROUND_COUNT else 0
            prior_samples = self.sample_prior(prior_count, rng)
            samples = np.vstack([samples, mean + self.compute_difference(prior_samples, mean)])
            log_proposal = np.logaddexp(
                np.log(sample_count) + multivariate_t(mean, covariance, df=dof).logpdf(samples),
                np.log(max(prior_count, 1e-300) / self.prior_widths.prod()),
            )
            log_weights = self.compute_log_likelihood(frame, samples) - log_proposal
            weights = np.exp(log_weights - np.logaddexp.reduce(log_weights))
            mean = weights @ samples
            covariance = (samples - mean).T * weights @ (samples - mean)
            covariance += PREVIOUS_COVARIANCE_WEIGHT * cholesky_factor @ cholesky_factor.T
        return mean


# All sensors sample their fixed imperfections from this generator, so their order matters.
IMPERFECTION_RNG = np.random.default_rng(12)

# `coils` is a magnet above 5 × 5 Hall cells. Its simulator underestimates the magnet's tilt, and
# has ideal cells.
HALL_AXIS = np.linspace(-1, 1, 5)
NOMINAL_HALL_POSITIONS = np.stack(np.meshgrid(HALL_AXIS, HALL_AXIS), axis=-1).reshape(-1, 2)
TRUE_HALL_POSITIONS = NOMINAL_HALL_POSITIONS + IMPERFECTION_RNG.normal(0, 0.04, (25, 2))
HALL_GAINS = IMPERFECTION_RNG.lognormal(0, 0.2, 25)
HALL_OFFSETS = IMPERFECTION_RNG.normal(0, 0.2, 25)
HALL_CROSSTALK = np.eye(25) + IMPERFECTION_RNG.normal(0, 0.03, (25, 25))
HALL_SATURATION = 3


def _compute_dipole_field(targets, cell_positions, tilt_scale):
    """Return the vertical component (N, cells) of a magnetic dipole's field."""
    x, y, height, tilt, heading = targets.T[..., None]
    tilt = tilt_scale * tilt
    dx = cell_positions[:, 0] - x
    dy = cell_positions[:, 1] - y
    squared_distance = dx**2 + dy**2 + height**2
    heading_offset = dx * np.cos(heading) + dy * np.sin(heading)
    axial_offset = np.sin(tilt) * heading_offset - np.cos(tilt) * height
    angular_factor = -3 * height * axial_offset / squared_distance - np.cos(tilt)
    return 0.3 * angular_factor / squared_distance**1.5


def _compute_coils_mean(targets):
    field = _compute_dipole_field(targets, TRUE_HALL_POSITIONS, tilt_scale=1)
    readings = HALL_SATURATION * np.tanh(HALL_GAINS * field / HALL_SATURATION)
    return readings @ HALL_CROSSTALK + HALL_OFFSETS


def _simulate_coils(targets, rng):
    field = _compute_dipole_field(targets, NOMINAL_HALL_POSITIONS, tilt_scale=0.6)
    return rng.normal(field, scale=0.01)


# `touch` is a finger above a 12 × 8 grid. In its simulator the fingertip is narrower, circular and
# displaced, and the finger's shaft gives a weaker signal.
GRID_SHAPE = (12, 8)
GRID_ROWS, GRID_COLUMNS = np.indices(GRID_SHAPE)
GRID_GAINS = IMPERFECTION_RNG.lognormal(0, 0.12, GRID_SHAPE)
GRID_BASELINE = IMPERFECTION_RNG.normal(0.3, 0.05, GRID_SHAPE)
SIMULATED_FINGER_BIAS = np.array([0.3, -0.2, 0, 0])


def _compute_finger_signal(targets, contact_width, elongation, shaft_gain):
    """Return the sum (N, rows, columns) of two Gaussian blobs: the fingertip and the shaft."""
    row, column, height, pitch = targets.T[..., None, None]
    width = contact_width * (1 + height)
    dy = GRID_ROWS - row
    dx = GRID_COLUMNS - column
    tip = np.exp(-0.5 * ((dy / (1 + elongation * pitch)) ** 2 + dx**2) / width**2)
    shaft = np.exp(-0.5 * ((dy - 2.5 * pitch) ** 2 + dx**2) / (1.5 * width) ** 2)
    return (tip + shaft_gain * pitch * shaft) / (1 + 3 * height)


def _compute_touch_mean(targets):
    signal = _compute_finger_signal(targets, contact_width=1, elongation=0.5, shaft_gain=0.35)
    return GRID_GAINS * signal**0.85 + GRID_BASELINE


def _simulate_touch(targets, rng):
    biased_targets = targets + SIMULATED_FINGER_BIAS
    signal = _compute_finger_signal(biased_targets, contact_width=0.8, elongation=0, shaft_gain=0.2)
    return rng.normal(signal, scale=0.02)


# `echo` counts photons from a tilted plane, in 3 zones × 40 time bins. Its simulator has the wrong
# timing, and lacks the pulse's tail and the second bounce.
TIME_BINS = np.arange(40)
ZONE_POSITIONS = np.array([-1, 0, 1])[:, None]


def _compute_pulse(targets, delay_bins, bins_per_distance, width_bins, zone_skew_bins=0):
    """Return the expected photon counts (N, zones, bins) of one Gaussian pulse."""
    distance, tilt, albedo = targets.T[..., None, None]
    zone_distances = distance * (1 + 0.25 * ZONE_POSITIONS * tilt)
    peak_bins = delay_bins + bins_per_distance * zone_distances + ZONE_POSITIONS * zone_skew_bins
    amplitude = 900 * albedo / (1 + distance) ** 2
    return amplitude * np.exp(-0.5 * ((TIME_BINS - peak_bins) / width_bins) ** 2) / width_bins


def _compute_echo_mean(targets):
    ambient_count = 2
    direct = _compute_pulse(
        targets, delay_bins=4, bins_per_distance=21, width_bins=1.4, zone_skew_bins=0.4
    )
    tail = _compute_pulse(targets, delay_bins=6.5, bins_per_distance=21, width_bins=2.5)
    second_bounce = _compute_pulse(targets, delay_bins=5, bins_per_distance=30, width_bins=2)
    return ambient_count + direct + 0.35 * tail + 0.1 * second_bounce


def _simulate_echo(targets, rng):
    ambient_count = 0.5
    direct = _compute_pulse(targets, delay_bins=3, bins_per_distance=23, width_bins=1)
    return rng.poisson(ambient_count + 0.7 * direct)


# `plate` is a point load on a plate with 14 strain gauges. In its simulator the plate is square and
# linear, and has fewer modes.
NOMINAL_GAUGE_POSITIONS = IMPERFECTION_RNG.uniform(0.1, 0.9, (14, 2))
GAUGE_GAINS = IMPERFECTION_RNG.lognormal(0, 0.25, 14)
TRUE_GAUGE_POSITIONS = NOMINAL_GAUGE_POSITIONS + IMPERFECTION_RNG.normal(0, 0.03, (14, 2))


def _compute_strain(targets, gauge_positions, modes_per_axis, anisotropy):
    """Return the strain (N, gauges) as a double sine series."""
    x, y, force = targets.T[..., None]
    wavenumbers = [mode * np.pi for mode in range(1, modes_per_axis + 1)]
    unit_strain = 0
    for kx, ky in itertools.product(wavenumbers, repeat=2):
        mode_at_load = np.sin(kx * x) * np.sin(ky * y)
        mode_at_gauges = np.sin(gauge_positions * [kx, ky]).prod(axis=1)
        unit_strain += mode_at_load * mode_at_gauges * 20 / (kx**2 + anisotropy * ky**2)
    return force * unit_strain


def _compute_plate_mean(targets):
    strain = _compute_strain(targets, TRUE_GAUGE_POSITIONS, modes_per_axis=4, anisotropy=1.6)
    return GAUGE_GAINS * np.arcsinh(strain) - 0.3


def _simulate_plate(targets, rng):
    return _compute_strain(targets, NOMINAL_GAUGE_POSITIONS, modes_per_axis=3, anisotropy=1)


SENSORS = {
    "coils": SyntheticSensor(
        low=(-0.8, -0.8, 0.5, 0.2, -np.pi),  # x, y, height, tilt, heading
        high=(0.8, 0.8, 1.0, 0.9, np.pi),
        compute_mean_frames=_compute_coils_mean,
        simulator=_simulate_coils,
        absent_targets=(0, 0, 1000, 0, 0),
        compute_noise_std=lambda mean: 0.03,
        common_noise_std=0.05,
        periodic_indices=(4,),
    ),
    "touch": SyntheticSensor(
        low=(1, 1, 0, 0),  # row, column, height, pitch
        high=(10, 6, 1, 1),
        compute_mean_frames=_compute_touch_mean,
        simulator=_simulate_touch,
        absent_targets=(1000, 1000, 0, 0),
        compute_noise_std=lambda mean: 0.02 * np.sqrt(mean / 0.3),
    ),
    "echo": SyntheticSensor(
        low=(0.1, -1, 0.3),  # distance, tilt, albedo
        high=(1.1, 1, 1),
        compute_mean_frames=_compute_echo_mean,
        simulator=_simulate_echo,
        absent_targets=(0.5, 0, 0),
        compute_noise_std=None,
    ),
    "plate": SyntheticSensor(
        low=(0.1, 0.1, 0.4),  # x, y, force
        high=(0.9, 0.9, 2),
        compute_mean_frames=_compute_plate_mean,
        simulator=_simulate_plate,
        absent_targets=(0.5, 0.5, 0),
        compute_noise_std=lambda mean: 0.02 + 0.02 * abs(mean),
        common_noise_std=0.03,
    ),
}
