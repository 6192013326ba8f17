"""The verdict on an evaluation, in plain sentences: accuracy, coverage and the next step."""

import math
from collections.abc import Mapping, Sequence
from enum import StrEnum
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from vlip.calibration.conformal import compute_min_pair_count
from vlip.drivers.arrays.name_matching import format_names
from vlip.pipeline.inference.frame_status import Status

CONFIDENCE = 0.95
Z_SCORE = NormalDist().inv_cdf((1 + CONFIDENCE) / 2)
# In standard deviations of one frame's coverage. At the level 0.9, they are 3 and 5 points.
COVERAGE_TOLERANCE = 0.1
CONFIRMATION_MARGIN = 1 / 6
MIN_CONFIRMATION_PAIR_COUNT = 200  # at any level, a coverage equal to it is then confirmed
MAX_NOT_OK_FRACTION = 0.1
MAX_USEFUL_RELATIVE_ERROR = 0.8  # relative to that of ignoring the frame
MAX_LISTED_NAME_COUNT = 3


class CoverageOutcome(StrEnum):
    """What the pairs show about the intervals or the prediction sets."""

    HOLDS = "holds"
    TOO_LOW = "too_low"
    TOO_HIGH = "too_high"
    INCONCLUSIVE = "inconclusive"


class Verdict(NamedTuple):
    """Three short paragraphs, and the `outcome` that `coverage` states."""

    outcome: CoverageOutcome
    accuracy: str
    coverage: str
    next_step: str

    def format_lines(self) -> list[str]:
        """Return each paragraph after its heading."""
        return [
            f"Accuracy: {self.accuracy}",
            f"Coverage: {self.coverage}",
            f"Next step: {self.next_step}",
        ]

    def __repr__(self) -> str:
        return "\n".join(self.format_lines())


class Coverage(NamedTuple):
    """The `fraction` of true values that are covered, over `pair_count` independent pairs."""

    fraction: float
    pair_count: float

    def compute_confidence_interval(self, comparison_count: int = 1) -> tuple[float, float]:
        """Return Wilson's score interval, with Bonferroni's correction for `comparison_count`."""
        z_score = NormalDist().inv_cdf(1 - (1 - CONFIDENCE) / (2 * comparison_count))
        weight = z_score**2 / self.pair_count
        centre = self.fraction + weight / 2
        half_width = math.sqrt(weight * (self.fraction * (1 - self.fraction) + weight / 4))
        return max((centre - half_width) / (1 + weight), 0), (centre + half_width) / (1 + weight)

    def classify(self, level: float, comparison_count: int = 1) -> CoverageOutcome:
        """Report a difference from `level` only if it is both significant and large."""
        lower, upper = self.compute_confidence_interval(comparison_count)
        frame_std = math.sqrt(level * (1 - level))
        if upper < level and self.fraction < level - COVERAGE_TOLERANCE * frame_std:
            return CoverageOutcome.TOO_LOW
        if lower > level and self.fraction > level + CONFIRMATION_MARGIN * frame_std:
            return CoverageOutcome.TOO_HIGH
        if lower >= level - CONFIRMATION_MARGIN * frame_std:
            return CoverageOutcome.HOLDS
        return CoverageOutcome.INCONCLUSIVE


def measure_coverage(covered: np.ndarray, segments: np.ndarray, frames_per_pair: float) -> Coverage:
    """Pool `covered` (N, ...), in which NaN has no label. A frame's targets count as one pair.

    Errors may stay correlated for longer than `frames_per_pair`. The pair count is then the
    effective sample size that the differences between `segments` (N,) imply.
    """
    values = covered.astype(float).reshape(len(covered), -1)
    has_label = ~np.isnan(values).all(axis=1)
    values = values[has_label]
    fraction = float(np.nanmean(values))
    pair_count = max(len(values) / frames_per_pair, 1)
    segment_indices = np.unique_inverse(segments[has_label]).inverse_indices
    residuals = np.bincount(segment_indices, np.nansum(values - fraction, axis=1))
    segment_count = len(residuals)
    if segment_count == 1 or not residuals.any():
        return Coverage(fraction, min(pair_count, segment_count))
    variance = np.square(residuals / np.isfinite(values).sum()).sum()
    variance *= segment_count / (segment_count - 1)
    # Few segments give an uncertain variance. This is Student's correction, to first order.
    variance *= (1 + (Z_SCORE**2 + 1) / (4 * (segment_count - 1))) ** 2
    effective_count = max(fraction * (1 - fraction) / variance, segment_count)
    return Coverage(fraction, min(pair_count, float(effective_count)))


def build_verdict(
    *,
    accuracy: str,
    relative_error: float,
    noun: str,
    level: float,
    coverage: Coverage,
    coverage_by_part: Mapping[str, Coverage],
    status_counts: Mapping[str, int],
    origin: str,
) -> Verdict:
    """Return the verdict on an evaluation.

    Args:
        accuracy: The sentences on accuracy.
        relative_error: The error, divided by that of the best answer that ignores the frame.
        noun: "intervals" or "prediction sets".
        level: Their nominal coverage.
        coverage: Their measured coverage over all frames.
        coverage_by_part: The same for each target and each group, by its name.
        status_counts: The number of frames with each status.
        origin: "simulation" or "recordings".
    """
    outcome = coverage.classify(level)
    failing_parts = [
        f"{name} ({part.fraction:.0%})"
        for name, part in sorted(coverage_by_part.items(), key=lambda item: item[1].fraction)
        if part.classify(level, len(coverage_by_part)) is CoverageOutcome.TOO_LOW
    ]
    conclusion = {
        CoverageOutcome.HOLDS: "hold",
        CoverageOutcome.TOO_LOW: "do not hold",
        CoverageOutcome.TOO_HIGH: "hold, and are larger than they need to be",
        CoverageOutcome.INCONCLUSIVE: "cannot be confirmed with so few pairs",
    }[outcome]
    if failing_parts and outcome is not CoverageOutcome.TOO_LOW:
        outcome = CoverageOutcome.TOO_LOW
        conclusion = f"do not hold for {format_names(failing_parts, MAX_LISTED_NAME_COUNT)}"
    lower, upper = coverage.compute_confidence_interval()
    pair_count = round(coverage.pair_count)
    coverage_text = (
        f"The {100 * level:g}% {noun} {conclusion}. Overall they cover {coverage.fraction:.1%}, "
        f"which is {lower:.0%} to {upper:.0%} with {CONFIDENCE:.0%} confidence, given {pair_count} "
        f"independent {'pair' if pair_count == 1 else 'pairs'}."
    )
    steps = _choose_next_steps(outcome, level, pair_count, relative_error, status_counts)
    if origin == "simulation":
        steps.append("These frames are simulated, so evaluate on real recordings too.")
    next_step = " ".join(steps) or "Use the model, if this error is small enough for your task."
    return Verdict(outcome, accuracy, coverage_text, next_step)


def _choose_next_steps(
    outcome: CoverageOutcome,
    level: float,
    pair_count: int,
    relative_error: float,
    status_counts: Mapping[str, int],
) -> list[str]:
    steps = []
    usual_count = status_counts.get(Status.OK, 0) + status_counts.get(Status.WARMING, 0)
    not_ok_fraction = 1 - usual_count / sum(status_counts.values())
    if not_ok_fraction > MAX_NOT_OK_FRACTION:
        steps.append(
            f"{not_ok_fraction:.0%} of the frames are not ok, so check that the sensor and the "
            "range of the targets are as in training."
        )
    if relative_error > MAX_USEFUL_RELATIVE_ERROR:
        steps.append(
            "The model does little or no better than a constant answer: check that the frames and "
            "the targets are aligned and in the same units as in training, or fit on more pairs."
        )
    calibration_pair_count = 10 * (compute_min_pair_count(level) + 1)
    calibration = f"vlip calibrate on about {calibration_pair_count} new independent pairs"
    if outcome is CoverageOutcome.TOO_LOW:
        steps.append(f"Run {calibration} from these conditions, and evaluate again.")
    elif outcome is CoverageOutcome.TOO_HIGH:
        steps.append(
            f"To bring the coverage down to the level, run {calibration} from these conditions."
        )
    elif outcome is CoverageOutcome.INCONCLUSIVE:
        required_count = max(MIN_CONFIRMATION_PAIR_COUNT, 2 * pair_count)
        steps.append(f"Evaluate on {required_count} or more independent pairs.")
    return steps


def describe_errors(
    names: Sequence[str], units: Sequence[str], rmse: np.ndarray, relative_errors: np.ndarray
) -> str:
    """Describe each target's `rmse` (D,), pooled by unit, and its ratio to a constant answer's.

    Both arrays are NaN for a target with no labels, and the ratio also for a constant target.
    A single ratio stands for all targets.
    """
    columns_by_unit: dict[str, list[int]] = {}
    for column in np.flatnonzero(~np.isnan(rmse)).tolist():
        columns_by_unit.setdefault(units[column], []).append(column)
    errors = []
    for unit, columns in columns_by_unit.items():
        error = f"{math.sqrt(np.mean(rmse[columns] ** 2)):.3g} {unit}".strip()
        if len(columns_by_unit) > 1:
            error += f" ({format_names([names[i] for i in columns], MAX_LISTED_NAME_COUNT)})"
        errors.append(error)
    text = f"The RMS error is {format_names(errors, MAX_LISTED_NAME_COUNT)}."
    if np.isnan(relative_errors).all():
        return text
    text += f" That is {np.nanmean(relative_errors):.0%} of the error of always answering the mean."
    if np.isfinite(relative_errors).sum() > 1:
        worst = int(np.nanargmax(relative_errors))
        text += f" The worst target is {names[worst]}, at {relative_errors[worst]:.0%}."
    return text
