"""The figures of an evaluation report. They need the `report` extra."""

import base64
import io
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from vlip.calibration.diagnostics import assign_quantile_bins, compute_group_means
from vlip.pipeline.workflows.metrics import Evaluation
from vlip.tools.console.terminal import sanitise_text

MAX_TARGET_HISTOGRAMS = 23  # with the pooled histogram, they fill four rows
HISTOGRAMS_PER_ROW = 6
HISTOGRAM_BIN_COUNT = 10
STD_BIN_COUNT = 10
CREDIBILITY_LEVEL_COUNT = 101
FRAMES_PER_MAP_CELL = 15  # on average
MIN_MAP_BIN_COUNT = 2  # along each axis
MAX_MAP_BIN_COUNT = 20
MAX_LABEL_LENGTH = 24
FIGURE_WIDTH_INCHES = 10
HISTOGRAM_ROW_HEIGHT_INCHES = 1.6
MAP_HEIGHT_INCHES = 3.2
REFERENCE_LINE_STYLE: dict[str, Any] = {"color": "black", "linestyle": "--", "linewidth": 1}


class RenderedFigure(NamedTuple):
    """A figure that is ready to embed in an HTML page."""

    heading: str
    caption: str
    png_base64: str


def render_figures(evaluation: Evaluation) -> Iterator[RenderedFigure]:
    """Yield the calibration and accuracy figures of `evaluation`."""
    yield RenderedFigure(
        "Rank histograms (SBC)",
        "A calibrated posterior gives a flat histogram. A U shape shows overconfidence, and a "
        "slope shows bias.",
        _render_png(_plot_rank_histograms, evaluation),
    )
    yield RenderedFigure(
        "Joint coverage (TARP)",
        "The curve follows the diagonal if the targets are jointly calibrated.",
        _render_png(_plot_joint_coverage, evaluation),
    )
    yield RenderedFigure(
        "Error against predicted standard deviation",
        "The curve follows the diagonal if the model predicts the size of its own error.",
        _render_png(_plot_error_against_std, evaluation),
    )
    yield RenderedFigure(
        "Accuracy maps",
        "The frame count, the measured error and the predicted error, by true position.",
        _render_png(_plot_accuracy_maps, evaluation),
    )


def _render_png(plot: Callable[[Figure, Evaluation], None], evaluation: Evaluation) -> str:
    """Return the figure that `plot` draws, as a PNG in Base64."""
    buffer = io.BytesIO()
    # Target names are not mathtext, and may contain characters that the font lacks.
    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure(layout="constrained")
        plot(figure, evaluation)
        figure.savefig(buffer, format="png", metadata={"Software": None})
    return base64.b64encode(buffer.getvalue()).decode()


def _plot_rank_histograms(figure: Figure, evaluation: Evaluation) -> None:
    panels = [("all targets", evaluation.rank.ravel())]
    if 1 < len(evaluation.space) <= MAX_TARGET_HISTOGRAMS:
        panels += zip(evaluation.space.names, evaluation.rank.T, strict=True)
    row_count = math.ceil(len(panels) / HISTOGRAMS_PER_ROW)
    figure.set_size_inches(FIGURE_WIDTH_INCHES, HISTOGRAM_ROW_HEIGHT_INCHES * row_count)
    for index, (name, ranks) in enumerate(panels, start=1):
        counts, edges = np.histogram(ranks, bins=HISTOGRAM_BIN_COUNT, range=(0, 1))
        axes = figure.add_subplot(row_count, HISTOGRAMS_PER_ROW, index, xticks=[0, 1], yticks=[])
        axes.set_xlabel("rank of the truth", fontsize=8, labelpad=-8)
        axes.stairs(counts, edges, fill=True)
        axes.axhline(counts.mean(), **REFERENCE_LINE_STYLE)
        axes.set_title(_format_label(name), fontsize=9)


def _plot_joint_coverage(figure: Figure, evaluation: Evaluation) -> None:
    levels = np.linspace(0, 1, CREDIBILITY_LEVEL_COUNT)
    sorted_ranks = np.sort(evaluation.joint_rank)
    coverage = np.searchsorted(sorted_ranks, levels) / len(sorted_ranks)
    axes = figure.add_subplot(xlabel="level", ylabel="coverage", aspect=1)
    axes.plot(levels, coverage)
    axes.axline((0, 0), slope=1, **REFERENCE_LINE_STYLE)


def _plot_error_against_std(figure: Figure, evaluation: Evaluation) -> None:
    bin_indices = assign_quantile_bins(evaluation.std, STD_BIN_COUNT)
    predicted = _compute_binned_rms(evaluation.std / evaluation.scale, bin_indices, STD_BIN_COUNT)
    measured = _compute_binned_rms(evaluation.error / evaluation.scale, bin_indices, STD_BIN_COUNT)
    x_label = f"predicted standard deviation{_format_unit_suffix(evaluation)}"
    axes = figure.add_subplot(xlabel=x_label, ylabel="RMSE")
    axes.plot(predicted, measured, "o-")
    axes.axline((0, 0), slope=1, **REFERENCE_LINE_STYLE)


def _plot_accuracy_maps(figure: Figure, evaluation: Evaluation) -> None:
    """Plot the frame count and the measured and predicted RMSE, as thesis figures 5.19 and 5.20."""
    axis_labels, coordinates = _compute_map_coordinates(evaluation)
    x_edges, y_edges, cell_indices = _assign_map_cells(coordinates)
    grid_shape = (len(y_edges) - 1, len(x_edges) - 1)
    cell_count = math.prod(grid_shape) + 1  # the last cell holds the frames with no position
    counts = np.bincount(cell_indices, minlength=cell_count)
    frame_cells = cell_indices[:, None]  # broadcasts over the targets
    measured = _compute_binned_rms(evaluation.error / evaluation.scale, frame_cells, cell_count)
    predicted = _compute_binned_rms(evaluation.std / evaluation.scale, frame_cells, cell_count)
    max_error = np.nanmax([measured, predicted])
    unit_suffix = _format_unit_suffix(evaluation)
    panels = [
        ("frames", np.where(counts, counts, np.nan), float(counts.max())),
        (f"RMSE{unit_suffix}", measured, max_error),
        (f"predicted{unit_suffix}", predicted, max_error),
    ]
    figure.set_size_inches(FIGURE_WIDTH_INCHES, MAP_HEIGHT_INCHES)
    for index, (title, values, max_value) in enumerate(panels, start=1):
        axes = figure.add_subplot(1, len(panels), index, title=title, xlabel=axis_labels[0])
        grid = values[:-1].reshape(grid_shape)
        mesh = axes.pcolormesh(x_edges, y_edges, grid, vmin=0, vmax=max_value)
        axes.set_ylabel(axis_labels[1])
        figure.colorbar(mesh)


def _compute_map_coordinates(evaluation: Evaluation) -> tuple[list[str], np.ndarray]:
    """Return two axis labels, and each frame's position (N, 2) on the maps.

    The axes are the range and inclination of the last 3-D point. With no point, they are the first
    two targets that vary, or one target and the frame index.
    """
    truth = evaluation.truth
    point_columns = list(evaluation.space.point_columns.values())
    if point_columns:
        x, y, z = truth[:, point_columns[-1]].T
        off_axis_distance = np.hypot(x, y)
        distance = np.hypot(off_axis_distance, z)
        inclination = np.degrees(np.arctan2(off_axis_distance, z))
        unit = _format_label(evaluation.space.units[point_columns[-1][0]])
        labels = [f"range, {unit}" if unit else "range", "angle from the z axis, degrees"]
        return labels, np.column_stack([distance, inclination])
    is_varying = np.fmax.reduce(truth) > np.fmin.reduce(truth)
    columns = np.flatnonzero(is_varying)[:2] if is_varying.any() else [0]
    labels = [_format_label(evaluation.space.names[column]) for column in columns]
    coordinates = np.column_stack([truth[:, columns], np.arange(len(truth))])
    return [*labels, "frame"][:2], coordinates[:, :2]


def _assign_map_cells(coordinates: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the x and y edges of a square grid, and the flat cell index of each position.

    A position that is not finite gets the index after the last cell.
    """
    is_finite = np.isfinite(coordinates).all(axis=1)
    ideal_bin_count = (is_finite.sum() / FRAMES_PER_MAP_CELL) ** 0.5
    bin_count = int(np.clip(ideal_bin_count, MIN_MAP_BIN_COUNT, MAX_MAP_BIN_COUNT))
    x, y = coordinates.T
    x_edges = np.histogram_bin_edges(x[is_finite].astype(float), bin_count)
    y_edges = np.histogram_bin_edges(y[is_finite].astype(float), bin_count)
    columns = np.digitize(x, x_edges[1:-1])
    rows = np.digitize(y, y_edges[1:-1])
    return x_edges, y_edges, np.where(is_finite, rows * bin_count + columns, bin_count**2)


def _compute_binned_rms(values: np.ndarray, bin_indices: np.ndarray, bin_count: int) -> np.ndarray:
    return np.sqrt(compute_group_means(bin_indices, np.square(values), bin_count))


def _format_unit_suffix(evaluation: Evaluation) -> str:
    if evaluation.unit is None:
        return ", standardised"
    return f", {_format_label(evaluation.unit)}" if evaluation.unit else ""


def _format_label(text: str) -> str:
    return sanitise_text(text)[:MAX_LABEL_LENGTH]
