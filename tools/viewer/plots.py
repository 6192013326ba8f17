"""The time series of one stream: its targets, velocities and derived values, with intervals."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import rerun as rr

from vlip.models.core.spaces import find_point_columns
from vlip.pipeline.client.answer import Answer
from vlip.pipeline.inference.frame_status import Status
from vlip.tools.viewer.colours import EVENT_COLOUR, INTERVAL_COLOUR, POSE_COLOUR, TRUTH_COLOUR
from vlip.tools.viewer.frame_batch import FrameBatch
from vlip.tools.viewer.hand_geometry import find_pinch_columns

PINCH_DISTANCE_NAME = "pinch_distance"
PLOT_WINDOW_S = 6
EVENT_LINE_OFFSETS_S = np.array([0, 1e-6, 2e-6])  # its two ends, and the gap that follows
MAX_SCALE_STEPS = 7  # a full turn in radians; Rerun fades the labels of closer steps
MAX_PRIMARY_PLOTS = 6
MAX_PLOT_COUNT = 64  # of targets, and also of derived values


class Plots:
    """Draws under `targets/COLUMN`, `velocity/COLUMN` and `derived/INDEX`.

    Args:
        names: The names of the stream's targets.
        log_static: Logs a static archetype at a path within the stream.

    Attributes:
        target_columns: The targets that have a plot.
        primary_columns: The first targets or, if they do not all fit, those of the last 3-D point,
            which for a hand is its palm.
        velocity_columns: The targets whose velocity has a plot.
        derived_names: The derived values that have a plot, in the order of their indices.
    """

    def __init__(self, names: Sequence[str], log_static: Callable[[str, Any], None]) -> None:
        point_columns = find_point_columns(names)
        self.target_columns = range(min(len(names), MAX_PLOT_COUNT))
        self.primary_columns: Sequence[int] = range(min(len(names), MAX_PRIMARY_PLOTS))
        if len(names) > MAX_PRIMARY_PLOTS and point_columns:
            self.primary_columns = list(point_columns.values())[-1]
        self.velocity_columns: Sequence[int] = ()
        self.derived_names: list[str] = []
        self._target_count = len(names)
        self._pinch_columns = find_pinch_columns(point_columns)
        self._log_static = log_static
        for column in self.target_columns:
            self._log_style(f"targets/{column}")

    def is_missing_plots(self, answer: Answer) -> bool:
        """Return whether `answer` has a velocity or a derived value that has no plot yet."""
        return self._has_new_velocity(answer) or bool(self._find_new_derived_names(answer))

    def add_missing_plots(self, answer: Answer) -> None:
        """Add the plots that `is_missing_plots` detects."""
        if self._has_new_velocity(answer):
            self.velocity_columns = self.primary_columns
            for column in self.velocity_columns:
                self._log_style(f"velocity/{column}")
        for name in self._find_new_derived_names(answer):
            self._log_style(f"derived/{len(self.derived_names)}")
            self.derived_names.append(name)

    def draw(self, batch: FrameBatch, answers: Sequence[Answer], truths: np.ndarray | None) -> None:
        """Draw one answer, and one row of `truths` (N, targets), for each frame of `batch`."""
        for path, series in self._iter_series(answers):
            batch.send_archetype(f"{path}/pose", rr.Scalars(series.ravel()))
        if truths is None:
            return
        for column in self.target_columns:
            batch.send_archetype(f"targets/{column}/truth", rr.Scalars(truths[:, column]))
        if self._pinch_columns and PINCH_DISTANCE_NAME in self.derived_names:
            index = self.derived_names.index(PINCH_DISTANCE_NAME)
            thumb_tips, index_tips = truths[:, self._pinch_columns].swapaxes(0, 1)
            distances = np.linalg.norm(thumb_tips - index_tips, axis=1)
            batch.send_archetype(f"derived/{index}/truth", rr.Scalars(distances))

    def draw_scales(self, batch: FrameBatch, recent_answers: Sequence[Answer]) -> None:
        """Draw two invisible points that widen each plot's range, for a `batch` of one frame.

        Rerun labels only multiples of a power of ten, so a plot that it scales to the data alone
        often has one label or none.
        """
        for path, series in self._iter_series(recent_answers):
            batch.send_archetype(f"{path}/scale", rr.Scalars(compute_round_range(series)))

    def draw_event(self, batch: FrameBatch, recent_answers: Sequence[Answer]) -> None:
        """Draw a vertical line on each plot. `batch` has the times of `EVENT_LINE_OFFSETS_S`.

        Rerun has no such line, so it is a series that spans the range of `recent_answers`.
        """
        for path, series in self._iter_series(recent_answers):
            ends = [*compute_round_range(series), np.nan]
            batch.send_archetype(f"{path}/event", rr.Scalars(ends))

    def _has_new_velocity(self, answer: Answer) -> bool:
        return answer.velocity is not None and not self.velocity_columns

    def _find_new_derived_names(self, answer: Answer) -> list[str]:
        names = [name for name in answer.derived if name not in self.derived_names]
        return names[: MAX_PLOT_COUNT - len(self.derived_names)]

    def _log_style(self, path: str) -> None:
        pose_style = rr.SeriesLines(
            colors=[INTERVAL_COLOUR, INTERVAL_COLOUR, POSE_COLOUR],
            names=["lower", "upper", "pose"],
            widths=[1, 1, 2],
        )
        self._log_static(f"{path}/pose", pose_style)
        self._log_static(f"{path}/truth", rr.SeriesLines(colors=TRUTH_COLOUR, names="truth"))
        event_style = rr.SeriesLines(colors=EVENT_COLOUR, names="event", aggregation_policy="off")
        self._log_static(f"{path}/event", event_style)
        scale_style = rr.SeriesPoints(
            colors=[(0, 0, 0, 0)] * 2, marker_sizes=0, names=["scale"] * 2
        )
        self._log_static(f"{path}/scale", scale_style)

    def _iter_series(self, answers: Sequence[Answer]) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each plot's path, and its lower bounds, upper bounds and values as (N, 3)."""
        series = self._stack_lines(
            [(answer.lower, answer.upper, answer.value) for answer in answers]
        )
        for column in self.target_columns:
            yield f"targets/{column}", series[:, :, column]
        series = self._stack_lines([_get_velocity_lines(answer) for answer in answers])
        for column in self.velocity_columns:
            yield f"velocity/{column}", series[:, :, column]
        for index, name in enumerate(self.derived_names):
            rows = [
                (*answer.derived_intervals.get(name, (None, None)), answer.derived.get(name))
                for answer in answers
            ]
            yield f"derived/{index}", np.array(rows, float)

    def _stack_lines(self, rows: Sequence[Sequence[np.ndarray | None]]) -> np.ndarray:
        """Return `rows` as (N, 3, targets), with NaN for None."""
        series = np.full((len(rows), 3, self._target_count), np.nan)
        for row_index, row in enumerate(rows):
            for line_index, values in enumerate(row):
                if values is not None:
                    series[row_index, line_index] = values
        return series


def compute_round_range(values: np.ndarray) -> tuple[float, float]:
    """Return the range of the finite `values`, widened to hold two or more axis labels."""
    values = values[np.isfinite(values)]
    if not values.size:
        return math.nan, math.nan
    low = values.min()
    high = values.max()
    step = 10.0 ** math.ceil(math.log10((high - low or abs(high) or 1) / MAX_SCALE_STEPS))
    first_index = round(low / step)
    last_index = round(high / step)
    if first_index == last_index:  # extend the range towards the nearer multiple
        first_index = math.floor((low + high) / 2 / step)
        last_index = first_index + 1
    return min(low, step * first_index), max(high, step * last_index)


def _get_velocity_lines(
    answer: Answer,
) -> tuple[np.ndarray | None, np.ndarray | None, np.ndarray | None]:
    """The first intervals of a sequence are so wide that they would flatten the plot."""
    if answer.status == Status.WARMING:
        return None, None, answer.velocity
    return answer.velocity_lower, answer.velocity_upper, answer.velocity
