"""Estimating a change of a sensor's gain and offset from frames with no labels.

It is the generalised method of moments. A few statistics of the corrected frames must have the
means that they had in training. The poses may differ from those in training, so each combination of
statistics counts only as far as it is known to be independent of the pose.
"""

import math
from collections.abc import Sequence
from itertools import combinations_with_replacement, product
from typing import NamedTuple, Self

import numpy as np

from vlip.calibration.extremes import measure_extremes

QUANTILES = (0.5, 0, 1, 0.1, 0.9)  # of the values in a frame
MAX_AXIS_COUNT = 16  # principal axes that are taken to hold the signal
MAX_SCORED_AXIS_COUNT = 6
MIN_UNITS_PER_STATISTIC = 3
MIN_UNIT_COUNT = 9
FOLD_COUNT = 5
CLIP_DEVIATIONS = 4  # median absolute deviations; a value beyond these shows the target
QUIET_FRACTION = 0.25
MAX_POSE_AXIS_COUNT = 6
POLYNOMIAL_DEGREES = (3, 2, 1)
RELATIVE_FLOOR = 1e-6
DITHER = 0.15  # of the noise; it makes the statistics of whole counts vary smoothly

# The variance of a shift of the poses' mean, relative to that of one pose. The data choose one.
POSE_SHIFT_VARIANCES = (0, 0.003, 0.03, 0.3, 3)
# Likewise for noise that does not follow the gain, such as shot noise.
NOISE_CHANGE_VARIANCES = (0, 1)
NOISE_CHANGE_PENALTY = 10  # on the deviance; lighter touches would otherwise pass for a lower gain
# The estimates under the other hypotheses add to the uncertainty, with weights tempered by this.
HYPOTHESIS_TEMPERATURE = 5
ITERATION_COUNT = 12
MAX_LOG_GAIN_STEP = 0.5
DIFFERENCE_STEP = 1e-3  # of the log gain, and of the offset relative to the noise

MIN_Z_SCORE = 3.5  # a smaller change is within the estimate's error
MAX_EXTREME_CHI_SQUARE = 9  # the 99th percentile for two values
MAX_EXTREME_UNIT_COUNT = 200  # consecutive new frames may be correlated, so they count as this many


class Drift(NamedTuple):
    """The change from a training frame x to a new frame, gain · x + offset.

    Attributes:
        gain: Above 0.
        offset: In the units of a frame.
        covariance: That of the estimates of the log gain and the offset, shape (2, 2).
        misfit: The mean square of the remaining standardised differences. It is about 1 if the
            change explains the frames.
    """

    gain: float
    offset: float
    covariance: np.ndarray
    misfit: float

    @property
    def z_score(self) -> float:
        """The distance from no change, in standard errors."""
        change = np.array([math.log(self.gain), self.offset])
        return math.sqrt(change @ np.linalg.pinv(self.covariance, rtol=1e-15) @ change)


class FrameStatistics(NamedTuple):
    """What `estimate_drift` needs to know of the training frames, which have F values.

    Attributes:
        centre: The median frame, shape (F,).
        noise: The median absolute deviation from it, shape ().
        axes: The leading principal axes, shape (F, A).
        mean: The mean of K statistics, shape (K,).
        mean_covariance: The covariance of that mean, shape (K, K).
        frame_covariance: The covariance of one frame's statistics, shape (K, K).
        pose_covariance: The part of it that the pose explains, shape (K, K).
        noise_effect: How the mean changes if the noise alone does, shape (K,).
        extremes: The result of `measure_extremes`.
    """

    centre: np.ndarray
    noise: np.ndarray
    axes: np.ndarray
    mean: np.ndarray
    mean_covariance: np.ndarray
    frame_covariance: np.ndarray
    pose_covariance: np.ndarray
    noise_effect: np.ndarray
    extremes: np.ndarray

    @classmethod
    def fit(cls, frames: np.ndarray, targets: np.ndarray, unit_indices: np.ndarray) -> Self | None:
        """Return the statistics, or None if the units are too few or the frames all equal.

        Args:
            frames: Flat, real frames, shape (N, F).
            targets: Their poses, shape (N, D), where D may be 0. NaN is allowed.
            unit_indices: Shape (N,). Rows with equal indices are not independent.
        """
        frames = frames.astype(float)
        units, unit_indices, unit_sizes = np.unique(
            unit_indices, return_inverse=True, return_counts=True
        )
        centre = np.median(frames, axis=0)
        deviations = abs(frames - centre)
        if len(units) < MIN_UNIT_COUNT or not deviations.any():
            return None
        axis_count = min(MAX_AXIS_COUNT, frames.shape[1] // 2, len(units) // 8)
        if not targets.shape[1]:  # with no target, the axes would hold only noise
            axis_count = 0
        axes = _compute_principal_axes(frames - frames.mean(0), axis_count)
        noise = np.median(deviations[deviations > 0])
        statistics = _compute_statistics(frames, centre, noise, axes)
        extra_noise = noise * np.random.default_rng(1).standard_normal(frames.shape)
        noisy_statistics = _compute_statistics(frames + extra_noise, centre, noise, axes)
        noise_effect = (noisy_statistics - statistics).mean(0)
        # The centre and the axes have fitted these frames' noise, and will not fit new frames'.
        for fold_index in range(FOLD_COUNT):
            is_held_out = unit_indices % FOLD_COUNT == fold_index
            others = frames[~is_held_out]
            fold_fit = (
                np.median(others, axis=0),
                _compute_principal_axes(others - others.mean(0), axis_count),
            )
            statistics[is_held_out] = _compute_statistics(
                frames[is_held_out], centre, noise, axes, fold_fit
            )
        statistics = statistics[:, : len(units) // MIN_UNITS_PER_STATISTIC]

        mean = statistics.mean(0)
        statistics -= mean
        unit_sums = np.zeros((len(units), len(mean)))
        np.add.at(unit_sums, unit_indices, statistics)
        # The inverse of a covariance from few units is too large by this factor (Hartlap, 2007).
        inflation = len(units) / (len(units) - len(mean) - 2)
        explained = _project_on_polynomials(statistics, targets, len(units))
        return cls(
            centre=centre,
            noise=np.array(noise),
            axes=axes.astype(np.float32),
            mean=mean,
            mean_covariance=inflation * unit_sums.T @ unit_sums / unit_sizes.sum() ** 2,
            frame_covariance=inflation * statistics.T @ statistics / len(frames),
            pose_covariance=explained.T @ explained / len(frames),
            noise_effect=noise_effect[: len(mean)],
            extremes=measure_extremes(frames, unit_indices),
        )

    def compute_differences(self, frames: np.ndarray) -> np.ndarray:
        """Return the mean statistics (K,) of flat `frames`, less those of the training frames."""
        statistics = _compute_statistics(frames, self.centre, float(self.noise), self.axes)
        return statistics.mean(0)[: len(self.mean)] - self.mean


def remove_drift(frames: np.ndarray, gain: float, offset: float) -> np.ndarray:
    """Invert a `Drift`. A value of exactly 0 stays 0, since it often means that there is none."""
    return np.where(frames == 0, frames, (frames - offset) / gain)


def estimate_drift(
    reference: FrameStatistics, frames: np.ndarray, *, has_offset: bool = True
) -> Drift:
    """Return the change that best explains flat, real `frames` (N, F)."""
    frames = frames.astype(float)
    scales = np.sqrt(reference.frame_covariance.diagonal())
    scales = np.maximum(scales, RELATIVE_FLOOR * (abs(reference.mean) + RELATIVE_FLOOR))
    sampling_covariance = reference.mean_covariance + reference.frame_covariance / len(frames)
    deviances = []
    drifts = []
    start = _estimate_by_spread(reference, frames, has_offset)
    for pose_variance, noise_variance in product(POSE_SHIFT_VARIANCES, NOISE_CHANGE_VARIANCES):
        covariance = sampling_covariance + pose_variance * reference.pose_covariance
        covariance += noise_variance * np.outer(reference.noise_effect, reference.noise_effect)
        covariance = covariance / np.outer(scales, scales) + RELATIVE_FLOOR * np.eye(len(scales))
        cholesky_factor = np.linalg.cholesky(covariance)
        whitening = np.linalg.inv(cholesky_factor) / scales
        drift = _fit_drift(reference, frames, whitening, start, has_offset)
        deviance = len(scales) * drift.misfit + 2 * np.log(cholesky_factor.diagonal()).sum()
        deviances.append(deviance + NOISE_CHANGE_PENALTY * noise_variance)
        drifts.append(drift)
    drift = drifts[np.argmin(deviances)]
    weights = np.exp((min(deviances) - np.array(deviances)) / (2 * HYPOTHESIS_TEMPERATURE))
    changes = np.array(
        [(math.log(other.gain / drift.gain), other.offset - drift.offset) for other in drifts]
    )
    spread = changes.T * weights @ changes / weights.sum()
    drift = drift._replace(covariance=drift.covariance * max(drift.misfit, 1) + spread)
    if drift.z_score < MIN_Z_SCORE:  # weaker targets alone could have the extremes of a lower gain
        return drift
    return _refine_by_extremes(drift, reference, frames)


def combine_drifts(drifts: Sequence[Drift]) -> Drift:
    """Return the mean of independent estimates, weighted by their precisions."""
    result, *others = drifts
    for other in others:
        total = result.covariance + other.covariance
        weights = result.covariance @ np.linalg.pinv(total, rtol=1e-15)
        change = weights @ (math.log(other.gain / result.gain), other.offset - result.offset)
        result = Drift(
            gain=result.gain * math.exp(change[0]),
            offset=result.offset + change[1],
            covariance=result.covariance - weights @ result.covariance,
            misfit=max(result.misfit, other.misfit),
        )
    return result


def _refine_by_extremes(drift: Drift, reference: FrameStatistics, frames: np.ndarray) -> Drift:
    """Update `drift` with the frames' minimum or maximum, if both of its ends agree with it.

    Poses that span less than the range of training would disagree on at least one end.
    """
    unit_count = min(len(frames), MAX_EXTREME_UNIT_COUNT)
    extremes = measure_extremes(frames, np.arange(len(frames)) * unit_count // len(frames))
    for (old_values, old_errors), (new_values, new_errors) in zip(
        reference.extremes.swapaxes(0, 1), extremes.swapaxes(0, 1), strict=True
    ):
        innovation = new_values - (drift.gain * old_values + drift.offset)
        jacobian = np.stack([drift.gain * old_values, np.ones(2)], 1)
        variances = new_errors**2 + (drift.gain * old_errors) ** 2 + (DITHER * reference.noise) ** 2
        precision = np.linalg.inv(jacobian @ drift.covariance @ jacobian.T + np.diag(variances))
        if innovation @ precision @ innovation < MAX_EXTREME_CHI_SQUARE:
            kalman_gain = drift.covariance @ jacobian.T @ precision
            log_gain_change, offset_change = kalman_gain @ innovation
            drift = drift._replace(
                gain=drift.gain * math.exp(log_gain_change),
                offset=drift.offset + offset_change,
                covariance=drift.covariance - kalman_gain @ jacobian @ drift.covariance,
            )
    return drift


def _estimate_by_spread(
    reference: FrameStatistics, frames: np.ndarray, has_offset: bool
) -> np.ndarray:
    """Return a rough log gain and offset, from the frames' noise and their median."""
    centre = np.median(frames, axis=0)
    deviations = abs(frames - centre)
    gain = np.median(deviations[deviations > 0]) / reference.noise if deviations.any() else 1.0
    offset = np.median(centre - gain * reference.centre) if has_offset else 0.0
    return np.array([math.log(gain), offset])


def _fit_drift(
    reference: FrameStatistics,
    frames: np.ndarray,
    whitening: np.ndarray,
    start: np.ndarray,
    has_offset: bool,
) -> Drift:
    """Minimise the whitened differences by Gauss–Newton steps, from a log gain and an offset."""
    level = float(np.median(reference.centre)) if has_offset else 0.0

    # The second parameter is the change at `level`, which is nearly independent of the gain.
    def compute_offset(parameters: np.ndarray) -> float:
        return parameters[1] - math.expm1(parameters[0]) * level

    def compute_residuals(parameters: np.ndarray) -> np.ndarray:
        corrected = remove_drift(frames, math.exp(parameters[0]), compute_offset(parameters))
        return whitening @ reference.compute_differences(corrected)

    parameters = np.array([start[0], start[1] + math.expm1(start[0]) * level])
    # A median is a step function of the offset, so the difference must span several steps.
    steps = np.diag([10 * DIFFERENCE_STEP, 100 * DIFFERENCE_STEP * reference.noise])
    steps = steps[: 1 + has_offset]
    residuals = compute_residuals(parameters)
    for _ in range(ITERATION_COUNT):
        jacobian = np.stack([compute_residuals(parameters + step) - residuals for step in steps], 1)
        update = -np.linalg.lstsq(jacobian, residuals)[0] @ steps
        update /= max(1, abs(update[0]) / MAX_LOG_GAIN_STEP)
        for fraction in (1, 0.3, 0.1):
            new_residuals = compute_residuals(parameters + fraction * update)
            improvement = residuals @ residuals - new_residuals @ new_residuals
            if improvement > 0:
                parameters = parameters + fraction * update
                residuals = new_residuals
                break
        if improvement < 0.05:
            break
    gain = math.exp(parameters[0])
    basis = steps @ np.array([[1, -gain * level], [0, 1]])
    covariance = basis.T @ np.linalg.pinv(jacobian.T @ jacobian) @ basis
    return Drift(gain, compute_offset(parameters), covariance, float(np.mean(residuals**2)))


def _compute_statistics(
    frames: np.ndarray,
    centre: np.ndarray,
    noise: float,
    axes: np.ndarray,
    fold_fit: tuple[np.ndarray, np.ndarray] | None = None,
) -> np.ndarray:
    """Return statistics (N, K) of flat `frames`, with the most informative ones first.

    `fold_fit` holds a centre and axes that were fitted without `frames`. They replace the others,
    except in the scores and in the choice of quiet values, which must mean the same in every fold.
    """
    frames = frames + DITHER * noise * np.random.default_rng(0).standard_normal(frames.shape)
    scores = (frames - centre) @ axes[:, :MAX_SCORED_AXIS_COUNT]
    # The values that the target affects least show the noise and the background best.
    quiet_indices = np.argsort((axes**2).sum(1))[: math.ceil(QUIET_FRACTION * len(axes))]
    centre, axes = fold_fit or (centre, axes)
    deviations = frames - centre
    clipped = deviations.clip(-CLIP_DEVIATIONS * noise, CLIP_DEVIATIONS * noise)
    is_inlier = clipped == deviations
    inliers = clipped * is_inlier
    residuals = deviations - deviations @ axes @ axes.T
    pattern = centre - centre.mean()
    sorted_values = np.sort(frames, axis=1)
    ranks = dict.fromkeys(round(quantile * (frames.shape[1] - 1)) for quantile in QUANTILES)
    is_strong = abs(deviations) >= abs(deviations).max(1, keepdims=True) / 2
    strong_level = (frames * is_strong).sum(1) / is_strong.sum(1)
    floor = (0.01 * noise) ** 2
    columns = [
        clipped.mean(1),
        np.log(np.mean(residuals**2, axis=1) + floor),
        clipped @ pattern,
        np.log(np.mean(clipped[:, quiet_indices] ** 2, axis=1) + floor),
        clipped[:, quiet_indices].mean(1),
        *sorted_values[:, list(ranks)].T,
        frames.mean(1),
        np.log(frames.var(1) + floor),
        np.log((inliers**2).sum(1) / is_inlier.sum(1).clip(1) + floor),
        inliers @ pattern,
        residuals.mean(1),
        residuals @ pattern,
        np.log(np.mean(deviations**2, axis=1) + floor),
        np.log(is_strong.sum(1)),
        strong_level,
        np.log(abs(strong_level) + noise),
        *scores.T,
    ]
    return np.stack(columns, 1)


def _compute_principal_axes(centred: np.ndarray, axis_count: int) -> np.ndarray:
    """Return the leading axes (F, `axis_count`), through the smaller of the two Gram matrices."""
    if centred.shape[1] <= len(centred):
        return np.linalg.eigh(centred.T @ centred).eigenvectors[:, ::-1][:, :axis_count]
    vectors = np.linalg.eigh(centred @ centred.T).eigenvectors[:, ::-1][:, :axis_count]
    return np.linalg.qr(centred.T @ vectors).Q


def _project_on_polynomials(values: np.ndarray, targets: np.ndarray, unit_count: int) -> np.ndarray:
    """Return the part of centred `values` (N, K) that a polynomial of `targets` (N, D) explains."""
    known_targets = np.ma.masked_invalid(targets.astype(float))
    standardised = np.ma.filled((known_targets - known_targets.mean(0)) / known_targets.std(0), 0)
    poses = standardised @ _compute_principal_axes(standardised, MAX_POSE_AXIS_COUNT)
    columns = [np.ones(len(values)), *poses.T]
    for degree in POLYNOMIAL_DEGREES:
        if math.comb(len(columns) + degree - 1, degree) * MIN_UNITS_PER_STATISTIC <= unit_count:
            break
    terms = combinations_with_replacement(columns, degree)
    design = np.stack([np.prod(factors, axis=0) for factors in terms], 1)
    return design @ np.linalg.lstsq(design, values)[0]
