"""The results of `evaluate`, and their aggregate metrics."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from vlip.calibration.diagnostics import (
    assign_quantile_bins,
    compute_group_means,
    compute_ks_distance,
)
from vlip.models.core.spaces import TargetSpace
from vlip.pipeline.workflows.interactive.verdict import (
    Coverage,
    Verdict,
    build_verdict,
    describe_errors,
    measure_coverage,
)
from vlip.pipeline.workflows.motion_metrics import MotionScores

WIDTH_BIN_LABELS = ("narrowest", "narrow", "wide", "widest")
POOLED_UNIT = "standard deviations"  # of targets whose units differ

Metrics = dict[str, float]


@dataclass(frozen=True, repr=False)
class MotionEvaluation:
    """The scores of the poses of time series, with a row for every frame.

    Attributes:
        space: The D values of a pose.
        scores: The scores of each frame.
        rest_threshold: The true step below which each value is at rest, shape (D,).
        target_std: The standard deviation of each true value, shape (D,).
    """

    space: TargetSpace
    scores: MotionScores
    rest_threshold: np.ndarray
    target_std: np.ndarray

    def __repr__(self) -> str:
        return f"<MotionEvaluation of {len(self.space)} targets; see its summary>"

    @cached_property
    def summary(self) -> dict[str, Any]:
        """The metrics overall, by 3-D point and by target, as JSON values."""
        space = self.space
        by_point = {
            name: self._pool_columns(columns) for name, columns in space.point_columns.items()
        }
        by_target = {
            name: self._pool_columns([column]) | {"rest_threshold": float(threshold)}
            for column, (name, threshold) in enumerate(
                zip(space.names, self.rest_threshold, strict=True)
            )
        }
        return {**self._pool_columns(range(len(space))), "points": by_point, "targets": by_target}

    def _pool_columns(self, columns: Sequence[int]) -> dict[str, Any]:
        unit, *other_units = {self.space.units[column] for column in columns}
        if other_units:
            return self.scores.compute_metrics(columns, self.target_std) | {"unit": POOLED_UNIT}
        return self.scores.compute_metrics(columns) | {"unit": unit}


@dataclass(frozen=True, repr=False)
class Evaluation:
    """The scores of continuous targets, with a row for each labelled frame that has a pose.

    Arrays have shape (N, D) unless stated, and hold NaN where a target has no label.

    Attributes:
        space: The D targets.
        level: The nominal coverage of the intervals.
        origin: Where the pairs came from: "simulation" or "recordings".
        status_counts: The number of frames with each status, including those without a pose.
        log_density: A lower bound on the mean log density of the truth, in nats per frame.
            It is None if torch is not installed.
        truth: The true targets.
        error: The posterior mean minus the truth.
        std: The posterior standard deviation.
        width: The width of the interval.
        covered: 1 where the interval contains the truth, and otherwise 0.
        rank: The truth's rank among the samples, from 0 to 1, for simulation-based calibration.
        joint_rank: The truth's TARP rank over all targets, from 0 to 1, shape (N,).
        group: The name of each frame's group, or "" for none, shape (N,).
        segment: The index of each frame's pose or part of a time series, shape (N,).
        motion: The scores of jitter, lag and velocity, if the pairs are time series.
        held_out_errors: The errors that `fit` measured for the model and for each baseline, by
            name, relative to the prior's.
        frames_per_pair: The number of correlated frames that count as one independent pair.
    """

    space: TargetSpace
    level: float
    origin: str
    status_counts: dict[str, int]
    log_density: float | None
    truth: np.ndarray
    error: np.ndarray
    std: np.ndarray
    width: np.ndarray
    covered: np.ndarray
    rank: np.ndarray
    joint_rank: np.ndarray
    group: np.ndarray
    segment: np.ndarray
    motion: MotionEvaluation | None = None
    held_out_errors: dict[str, float] = field(default_factory=dict)
    frames_per_pair: float = 1

    def __repr__(self) -> str:
        return f"<Evaluation of {len(self.truth)} frames>\n{self.verdict!r}"

    @cached_property
    def verdict(self) -> Verdict:
        """How accurate the model is, whether its intervals hold, and what to do next."""
        space = self.space
        columns = np.arange(len(space))
        rmse = np.sqrt(compute_group_means(columns, np.square(self.error), len(space)))
        constant_rmse = _compute_constant_rmse(space, self.truth)
        is_varying = np.fmax.reduce(self.truth) > np.fmin.reduce(self.truth)
        relative_errors = rmse / np.where(is_varying, constant_rmse, np.nan)
        if space.is_image and is_varying.any():  # a nearly constant pixel would dominate the mean
            pooled_rmse, pooled_constant_rmse = np.sqrt(
                np.nansum(np.square([rmse, constant_rmse]), 1)
            )
            relative_errors = np.array([pooled_rmse / pooled_constant_rmse])
        has_ratio = np.isfinite(relative_errors)
        coverage_by_part = _measure_group_coverages(self)
        if not space.is_image:
            for column in columns[~np.isnan(rmse)]:
                coverage_by_part[space.names[column]] = measure_coverage(
                    self.covered[:, column], self.segment, self.frames_per_pair
                )
        return build_verdict(
            accuracy=describe_errors(space.names, space.units, rmse, relative_errors),
            relative_error=float(relative_errors[has_ratio].mean()) if has_ratio.any() else 0,
            noun="intervals",
            level=self.level,
            coverage=measure_coverage(self.covered, self.segment, self.frames_per_pair),
            coverage_by_part=coverage_by_part,
            status_counts=self.status_counts,
            origin=self.origin,
        )

    @cached_property
    def unit(self) -> str | None:
        """The unit that all targets have in common, or None if their units differ."""
        return self.space.units[0] if len(set(self.space.units)) == 1 else None

    @cached_property
    def scale(self) -> np.ndarray:
        """Each target's divisor in pooled metrics: its standard deviation if the units differ."""
        if self.unit is None:
            return compute_target_std(self.truth)
        return np.ones(len(self.space))

    def summary(self) -> dict[str, Any]:
        """Return the metrics overall, and by target, group and interval width, as JSON values."""
        overall = self._compute_metrics(["all"], np.array(0), self.scale)["all"]
        by_target = self._compute_metrics(self.space.names, np.arange(len(self.space)), scale=1)
        group_names, group_indices = np.unique_inverse(self.group)
        by_group = {}
        if any(group_names):
            by_group = self._compute_metrics(group_names, group_indices[:, None], self.scale)
        width_bins = assign_quantile_bins(self.width, len(WIDTH_BIN_LABELS))
        by_width = self._compute_metrics(WIDTH_BIN_LABELS, width_bins, self.scale)
        return {
            "level": self.level,
            "pairs": self.origin,
            "statuses": self.status_counts,
            "verdict": self.verdict._asdict(),
            "unit": POOLED_UNIT if self.unit is None else self.unit,
            **overall,
            "sbc_distance": compute_ks_distance(self.rank),
            "tarp_distance": compute_ks_distance(self.joint_rank),
            "log_likelihood_bound": self.log_density,
            "held_out_errors": dict(self.held_out_errors),
            "targets": by_target,
            "groups": by_group,
            "sizes": by_width,
            **({"motion": deepcopy(self.motion.summary)} if self.motion else {}),
        }

    def _compute_metrics(
        self,
        bin_names: Sequence[str] | np.ndarray,
        bin_indices: np.ndarray,
        scale: np.ndarray | float,
    ) -> dict[str, Metrics]:
        """Return the metrics of each bin that has labels. `bin_indices` broadcasts to (N, D)."""
        bin_count = len(bin_names)
        rmse = np.sqrt(compute_group_means(bin_indices, np.square(self.error / scale), bin_count))
        coverage = compute_group_means(bin_indices, self.covered, bin_count)
        width = compute_group_means(bin_indices, self.width / scale, bin_count)
        metrics = {}
        for index, name in enumerate(bin_names):
            if not np.isnan(rmse[index]):
                metrics[str(name)] = {
                    "rmse": float(rmse[index]),
                    "coverage": float(coverage[index]),
                    "width": float(width[index]),
                }
        return metrics


@dataclass(frozen=True, repr=False)
class ClassEvaluation:
    """The scores of a classifier, in arrays (N,) over the labelled frames that have a prediction.

    Attributes:
        names: The names of the classes.
        level: The nominal coverage of the prediction sets.
        origin: Where the pairs came from: "simulation" or "recordings".
        status_counts: The number of frames with each status, including those not predicted.
        label: The index of the true class.
        predicted_label: The index of the most probable class.
        covered: Whether the prediction set contains the true class.
        set_size: The number of classes in the prediction set.
        is_last: Whether the frame is the last of its sequence.
        group: The name of the frame's group, or "" for none.
        segment: The index of the frame's pose or part of a time series.
        frames_per_pair: The number of correlated frames that count as one independent pair.
    """

    names: tuple[str, ...]
    level: float
    origin: str
    status_counts: dict[str, int]
    label: np.ndarray
    predicted_label: np.ndarray
    covered: np.ndarray
    set_size: np.ndarray
    is_last: np.ndarray
    group: np.ndarray
    segment: np.ndarray
    frames_per_pair: float = 1

    def __repr__(self) -> str:
        return f"<ClassEvaluation of {len(self.label)} frames>\n{self.verdict!r}"

    @cached_property
    def verdict(self) -> Verdict:
        """How accurate the model is, whether its prediction sets hold, and what to do next."""
        is_correct = self.label == self.predicted_label
        constant_accuracy = np.bincount(self.label).max() / len(self.label)
        accuracy = f"The most probable class is right in {is_correct.mean():.1%} of the frames"
        if self.is_last.any() and not self.is_last.all():
            accuracy += f", and in {is_correct[self.is_last].mean():.1%} of sequences' last frames"
        accuracy += f". Always answering the most common class would give {constant_accuracy:.1%}."
        constant_error = 1 - constant_accuracy
        return build_verdict(
            accuracy=accuracy,
            relative_error=(1 - is_correct.mean()) / constant_error if constant_error else 0,
            noun="prediction sets",
            level=self.level,
            coverage=measure_coverage(self.covered, self.segment, self.frames_per_pair),
            coverage_by_part=_measure_group_coverages(self),
            status_counts=self.status_counts,
            origin=self.origin,
        )

    def summary(self) -> dict[str, Any]:
        """Return the metrics overall, at sequence ends, and by class and group, as JSON values."""
        by_class = {
            self.names[label]: self._compute_metrics(self.label == label)
            for label in np.unique(self.label)
        }
        by_group = {
            str(group): self._compute_metrics(self.group == group)
            for group in np.unique(self.group)
            if group
        }
        return {
            "level": self.level,
            "pairs": self.origin,
            "statuses": self.status_counts,
            "verdict": self.verdict._asdict(),
            **self._compute_metrics(np.ones(len(self.label), bool)),
            "last_frames": self._compute_metrics(self.is_last) if self.is_last.any() else {},
            "classes": by_class,
            "groups": by_group,
        }

    def _compute_metrics(self, row_mask: np.ndarray) -> Metrics:
        is_correct = self.label == self.predicted_label
        return {
            "accuracy": float(is_correct[row_mask].mean()),
            "coverage": float(self.covered[row_mask].mean()),
            "set_size": float(self.set_size[row_mask].mean()),
        }


def _measure_group_coverages(evaluation: Evaluation | ClassEvaluation) -> dict[str, Coverage]:
    coverages = {}
    for name in filter(None, np.unique(evaluation.group)):
        rows = evaluation.group == name
        coverages[f"group {name}"] = measure_coverage(
            evaluation.covered[rows], evaluation.segment[rows], evaluation.frames_per_pair
        )
    return coverages


def _compute_constant_rmse(space: TargetSpace, truth: np.ndarray) -> np.ndarray:
    """Return the RMSE (D,) of answering each target's mean, which is circular for an angle."""
    values = np.ma.masked_invalid(truth.astype(float))
    mean = values.mean(axis=0).filled(0)
    for column in space.circular_indices:
        radians_per_unit = 2 * np.pi / space.periods[column]
        resultant = np.exp(1j * radians_per_unit * values[:, column].compressed()).sum()
        mean[column] = np.angle(resultant) / radians_per_unit
    squared_errors = np.square(space.compute_difference(truth, mean))
    return np.sqrt(compute_group_means(np.arange(len(space)), squared_errors, len(space)))


def compute_target_std(targets: np.ndarray) -> np.ndarray:
    """Return each column's standard deviation, ignoring NaN. A constant or empty column gets 1."""
    std = np.ma.masked_invalid(targets.astype(float)).std(axis=0).filled(0)
    return np.where(std > 0, std, 1)
