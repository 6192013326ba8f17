"""The high-fidelity capacitive simulator: one panel with its imperfections, and one finger.

Whatever the profile leaves unknown is sampled from a wide range.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Self

import numpy as np
from numpy.random import Generator

from vlip.models.capacitive.field import (
    FINGER_RADIUS_M,
    Charges,
    compute_induced_charge,
    solve_finger_charges,
)
from vlip.models.capacitive.profile import GridProfile
from vlip.models.core.problem import LabelledSequence

MAX_HEIGHT_M = 0.05
MIN_DETECTION_HEIGHT_M = 3e-4
# A finger is present if its strongest pad reads this multiple of the noise.
MIN_PEAK_SNR = 20
MIN_MEASURED_PEAK_SNR = 10  # for a profile that `is_measured`

# A fit to the solver: the strongest pad has the fraction f of a touch's charge at the height
# pitch_m · HEIGHT_FIT_SCALE · (f ** HEIGHT_FIT_EXPONENT - 1).
HEIGHT_FIT_SCALE = 0.17
HEIGHT_FIT_EXPONENT = -0.87

MUTUAL_SENSING_PROBABILITY = 0.6  # if `sensing` is "any"
# The ratio of a touch to the noise is log-uniform within these ranges.
MUTUAL_TOUCH_SNR_RANGE = (35, 400)
SELF_TOUCH_SNR_RANGE = (100, 3000)
LOG_NOISE_COUNTS_RANGE = (-0.5, 3)  # without `noise_counts` and `touch_counts`
# A panel's relative deviations from its profile.
LOG_NOISE_STD = 0.15
LOG_TOUCH_STD = 0.02

PATCH_NOISE_DIVISOR = 10  # scales white noise that is blurred twice to the order of 1

# In mutual sensing a finger also raises the pads along its column and its row, as in the phone's
# recordings. The streak's peak is relative to the finger's, and it fades over some pads.
MAX_STREAK_FRACTION = 0.12
STREAK_LENGTH_RANGE = (2, 12)

OUTLIER_PANEL_PROBABILITY = 0.5
MAX_OUTLIERS_PER_FRAME = 4
OUTLIERS_PER_PAIR = 4  # one outlier in this many has a second one on an adjacent pad
OUTLIER_VALUE_RANGE = (-1.1, 0.9)  # relative to a touch


class MutualResponse(NamedTuple):
    """An empirical response of mutual-capacitance sensing, tanh((gain · charge) ** exponent).

    The charge is relative to a touch. Each pad also picks up `crosstalk` times each neighbour.
    The last three fields are the streaks' sizes, and the pads over which they fade by a factor e.
    """

    gain: float
    exponent: float
    crosstalk: float
    column_streak: float = 0
    row_streak: float = 0
    streak_length: float = 1


@cache
def compute_touch_charge(
    profile: GridProfile, charge_model: Callable[[np.ndarray], Charges]
) -> float:
    """Return the charge on a pad whose centre an upright finger touches, under `charge_model`."""
    x, y = (edges[0] + profile.pitch_m / 2 for edges in profile.pad_edges)
    touch_pose = np.array([[x, y, 0, np.pi / 2, 0]])
    return float(compute_induced_charge(charge_model(touch_pose), profile).max())


@dataclass(frozen=True, kw_only=True)
class Panel:
    """One panel and its user's finger. Signals and noise are in counts.

    Attributes:
        profile: The grid's settings.
        finger_radius_m: The radius of the finger's tip and shaft.
        touch_counts: The signal of a touched pad.
        noise_std: The standard deviation of each pad's independent noise.
        pad_gains: Relative gains, shape (rows, columns).
        residual_drift: The offsets that baseline tracking has not removed, shape (rows, columns).
        correlated_noise_stds: Of the noise that is common to a row, to a column and to a patch.
        outliers_per_frame: The expected number of pads with an arbitrary value.
        mutual_response: None for self-capacitance sensing.
    """

    profile: GridProfile
    finger_radius_m: float
    touch_counts: float
    noise_std: float
    pad_gains: np.ndarray
    residual_drift: np.ndarray
    correlated_noise_stds: np.ndarray
    outliers_per_frame: float
    mutual_response: MutualResponse | None

    @classmethod
    def sample(cls, profile: GridProfile, rng: Generator) -> Self:
        """Sample a panel, with smaller imperfections if the profile `is_measured`."""
        shape = profile.frame_spec.shape
        if profile.sensing == "any":
            is_mutual = rng.random() < MUTUAL_SENSING_PROBABILITY
        else:
            is_mutual = profile.sensing == "mutual"
        snr_range = MUTUAL_TOUCH_SNR_RANGE if is_mutual else SELF_TOUCH_SNR_RANGE
        touch_snr = np.exp(rng.uniform(*np.log(snr_range)))
        noise_std = _sample_noise_std(profile, touch_snr, rng)

        # The residual drift is a ramp over the rows plus an offset for each pad, in `noise_std`.
        drift_offset = rng.normal(0, 0.15)
        drift_slope = rng.normal(0, 0.15)
        drift_ramp = drift_offset + drift_slope * np.linspace(-1, 1, profile.rows)[:, None]

        finger_radius_m = FINGER_RADIUS_M if profile.is_measured else rng.uniform(4e-3, 8e-3)
        nominal_touch_counts = profile.touch_counts or noise_std * touch_snr
        touch_counts = nominal_touch_counts * np.exp(rng.normal(0, LOG_TOUCH_STD))
        pad_gain_std = 0.005 if profile.is_measured else rng.uniform(0, 0.12)
        pad_gains = rng.normal(1, pad_gain_std, shape)
        pad_drift = rng.normal(0, 0.2, shape)
        drift_scale = 1 if profile.is_measured else rng.uniform(0, 4)
        has_outliers = is_mutual or not profile.is_measured
        return cls(
            profile=profile,
            finger_radius_m=finger_radius_m,
            touch_counts=touch_counts,
            noise_std=noise_std,
            pad_gains=pad_gains,
            residual_drift=noise_std * (drift_ramp + pad_drift) * drift_scale,
            correlated_noise_stds=_sample_correlated_noise_stds(profile, noise_std, rng),
            outliers_per_frame=_sample_outlier_rate(rng) if has_outliers else 0,
            mutual_response=_sample_mutual_response(rng) if is_mutual else None,
        )

    @property
    def max_height_m(self) -> float:
        """The height at which a finger's strongest pad falls to the minimum SNR."""
        min_snr = MIN_MEASURED_PEAK_SNR if self.profile.is_measured else MIN_PEAK_SNR
        touch_fraction = min_snr * self.noise_std / self.touch_counts
        response = self.mutual_response
        if response is not None:
            touch_fraction = touch_fraction ** (1 / response.exponent) / response.gain
        height_m = (
            HEIGHT_FIT_SCALE * self.profile.pitch_m * (touch_fraction**HEIGHT_FIT_EXPONENT - 1)
        )
        return float(np.clip(height_m, MIN_DETECTION_HEIGHT_M, MAX_HEIGHT_M))

    def simulate_sequence(self, poses: np.ndarray, rng: Generator) -> LabelledSequence:
        """Simulate a noisy frame for each of `poses` (N, 5)."""
        frames = self.simulate_readout(self.compute_signal(poses), rng)
        return LabelledSequence.from_arrays(frames, poses)

    def compute_signal(self, poses: np.ndarray) -> np.ndarray:
        """Return the noiseless counts (N, rows, columns) for `poses` (N, 5)."""
        finger_charges = solve_finger_charges(poses, self.finger_radius_m)
        pad_charge = compute_induced_charge(finger_charges, self.profile)
        touch_fraction = pad_charge / compute_touch_charge(self.profile, solve_finger_charges)
        if self.mutual_response is not None:
            # The field between two electrodes has a short range, and a touch diverts all of it.
            gain, exponent, crosstalk, *_ = self.mutual_response
            touch_fraction = np.tanh((gain * touch_fraction.clip(0)) ** exponent)
            touch_fraction = _add_neighbours(touch_fraction, crosstalk) / (1 + 2 * crosstalk)
            touch_fraction = _add_streaks(touch_fraction, self.mutual_response)
        return self.touch_counts * self.pad_gains * touch_fraction

    def simulate_readout(self, signal: np.ndarray, rng: Generator) -> np.ndarray:
        """Add drift, noise and outliers to `signal` (N, rows, columns), and round it."""
        frame_count, row_count, column_count = signal.shape
        row_std, column_std, patch_std = self.correlated_noise_stds
        white_noise = rng.standard_normal(signal.shape, np.float32)
        counts = signal + self.residual_drift + self.noise_std * white_noise
        row_noise = rng.normal(0, row_std, (frame_count, row_count, 1))
        column_noise = rng.normal(0, column_std, (frame_count, 1, column_count))
        counts += row_noise + column_noise
        if patch_std:
            # The white noise, reversed along every axis, saves drawing new random numbers.
            patch_noise = _add_neighbours(white_noise[::-1, ::-1, ::-1], weight=1)
            patch_noise = _add_neighbours(patch_noise, weight=1)
            counts += patch_std / PATCH_NOISE_DIVISOR * patch_noise
        self._insert_outliers(counts, rng)
        return counts.round().astype(np.float32)

    def _insert_outliers(self, counts: np.ndarray, rng: Generator) -> None:
        frame_count, _, column_count = counts.shape
        outlier_count = rng.poisson(self.outliers_per_frame * frame_count)
        flat_indices = rng.integers(counts.size, size=outlier_count)
        paired_indices = flat_indices[::OUTLIERS_PER_PAIR]
        neighbour_offsets = rng.choice([1, column_count, column_count + 1], len(paired_indices))
        flat_indices = np.append(flat_indices, paired_indices - neighbour_offsets)
        relative_values = rng.uniform(*OUTLIER_VALUE_RANGE, len(flat_indices))
        counts.ravel()[flat_indices] = self.touch_counts * relative_values


def _sample_noise_std(profile: GridProfile, touch_snr: float, rng: Generator) -> float:
    if profile.noise_counts:
        nominal_std = profile.noise_counts
    elif profile.touch_counts:
        nominal_std = profile.touch_counts / touch_snr
    else:
        nominal_std = np.exp(rng.uniform(*LOG_NOISE_COUNTS_RANGE))
    return nominal_std * np.exp(rng.normal(0, LOG_NOISE_STD))


def _sample_correlated_noise_stds(
    profile: GridProfile, noise_std: float, rng: Generator
) -> np.ndarray:
    """Sample the standard deviations of row, column and patch noise."""
    max_relative_stds = [0.2, 0.2, 0] if profile.is_measured else [2, 0.8, 2]
    relative_stds = rng.uniform(0, max_relative_stds)
    common_scale = rng.random() ** 0.5
    return noise_std * relative_stds * common_scale


def _sample_outlier_rate(rng: Generator) -> float:
    outliers_per_frame = rng.uniform(0, MAX_OUTLIERS_PER_FRAME)
    return outliers_per_frame if rng.random() < OUTLIER_PANEL_PROBABILITY else 0


def _sample_mutual_response(rng: Generator) -> MutualResponse:
    column_streak, row_streak = MAX_STREAK_FRACTION * rng.random(2) ** 3
    return MutualResponse(
        gain=rng.uniform(1.2, 2.6),
        exponent=rng.uniform(1.2, 2.4),
        crosstalk=rng.uniform(0.09, 0.18),
        column_streak=column_streak,
        row_streak=row_streak,
        streak_length=rng.uniform(*STREAK_LENGTH_RANGE),
    )


def _add_streaks(frames: np.ndarray, response: MutualResponse) -> np.ndarray:
    """Return `frames` (N, rows, columns) with streaks. A finger is about two pads wide."""
    column_kernel, row_kernel = (
        np.exp(-abs(indices[:, None] - indices) / response.streak_length).astype(frames.dtype) / 2
        for indices in map(np.arange, frames.shape[1:])
    )
    column_streaks = float(response.column_streak) * (column_kernel @ frames)
    return frames + column_streaks + float(response.row_streak) * (frames @ row_kernel)


def _add_neighbours(frames: np.ndarray, weight: float) -> np.ndarray:
    """Return `frames` (N, rows, columns) plus `weight` times each pad's four neighbours."""
    result = frames.copy()
    weighted = weight * frames
    result[:, 1:] += weighted[:, :-1]
    result[:, :-1] += weighted[:, 1:]
    result[:, :, 1:] += weighted[:, :, :-1]
    result[:, :, :-1] += weighted[:, :, 1:]
    return result
