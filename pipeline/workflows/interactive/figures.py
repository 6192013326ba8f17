"""The figures of `plot_posterior`. They need the `report` extra."""

import math
from collections.abc import Sequence

import numpy as np
from matplotlib import pyplot
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from vlip.pipeline.inference.frame_status import Status
from vlip.pipeline.workflows.interactive.plot_data import PlotData

SAMPLE_COLOUR = "#0072b2"
INTERVAL_COLOUR = "#dcebf5"
TRUTH_COLOUR = "#d55e00"
MEAN_COLOUR = "black"
EXCLUDED_COLOUR = "#bbbbbb"

PANEL_INCHES = 1.9
MIN_FIGURE_INCHES = 4.5
BAR_INCHES = 0.3
MAX_BIN_COUNT = 40
MAX_SCATTER_POINT_COUNT = 4000
OPAQUE_POINT_COUNT = 300  # more points are drawn more transparent
TAIL_FRACTION = 0.002  # of the samples, at each end, which may lie outside the axes
MARGIN_FRACTION = 0.08
MAX_CLASS_COUNT = 20
IMAGE_SAMPLE_COUNT = 3


def draw_corner_plot(data: PlotData, truth: np.ndarray, columns: Sequence[int]) -> Figure:
    """Draw a histogram of each of `columns`, and a scatter plot of each pair."""
    count = len(columns)
    size_inches = max(PANEL_INCHES * count + 0.6, MIN_FIGURE_INCHES)
    figure = pyplot.figure(figsize=(size_inches, size_inches), layout="constrained")
    grid = figure.add_gridspec(count, count)
    limits = {column: _compute_limits(data, truth, column) for column in columns}
    for row_index, y_column in enumerate(columns):
        for column_index, x_column in enumerate(columns[: row_index + 1]):
            axes = figure.add_subplot(grid[row_index, column_index], xlim=limits[x_column])
            axes.xaxis.set_major_locator(MaxNLocator(3))
            axes.tick_params(labelsize=8, labelbottom=row_index == count - 1)
            axes.tick_params(labelleft=column_index == 0)
            if row_index == column_index:
                _draw_histogram(axes, data, truth, x_column)
            else:
                _draw_scatter_plot(axes, data, truth, [x_column, y_column])
                axes.set_ylim(limits[y_column])
                if column_index == 0:
                    axes.set_ylabel(_format_label(data, y_column))
            if row_index == count - 1:
                axes.set_xlabel(_format_label(data, x_column))

    handles: list[Artist] = [
        Patch(color=SAMPLE_COLOUR, label=f"{len(data.samples)} samples"),
        Line2D([], [], color=MEAN_COLOUR, linestyle="--", linewidth=1, label="mean"),
        Patch(color=INTERVAL_COLOUR, label=f"{_format_level(data)} interval".strip()),
    ]
    if np.isfinite(truth[list(columns)]).any():
        handles.append(Line2D([], [], color=TRUTH_COLOUR, label="truth"))
    if count == 1:
        figure.legend(handles=handles, loc="outside lower center", ncols=2, frameon=False)
    else:
        figure.legend(handles=handles, loc="upper right", frameon=False, borderaxespad=3)
    _add_title(figure, data, count, "targets")
    return figure


def draw_classes(data: PlotData, true_class: int | None) -> Figure:
    """Draw a bar for each of the most probable classes, and for the true one."""
    assert data.mean is not None and data.prediction_set is not None
    columns = np.argsort(-data.mean)[:MAX_CLASS_COUNT].tolist()
    if true_class is not None and true_class not in columns:
        columns.append(true_class)
    height_inches = 1.5 + BAR_INCHES * len(columns)
    figure, axes = pyplot.subplots(figsize=(6, height_inches), layout="constrained")
    colours = np.where(data.prediction_set[columns], SAMPLE_COLOUR, EXCLUDED_COLOUR)
    labels = [_escape_mathtext(data.names[column]) for column in columns]
    axes.barh(range(len(columns)), data.mean[columns], color=colours, tick_label=labels)
    axes.set(xlim=(0, 1), xlabel="probability")
    axes.invert_yaxis()
    set_label = f"{_format_level(data)} prediction set".strip()
    handles: list[Artist] = [Patch(color=SAMPLE_COLOUR, label=set_label)]
    if true_class is not None:
        position = (data.mean[true_class], columns.index(true_class))
        handles += axes.plot(*position, "D", color=TRUTH_COLOUR, label="truth", clip_on=False)
    figure.legend(handles=handles, loc="outside lower center", ncols=2, frameon=False)
    _add_title(figure, data, len(columns), "classes")
    return figure


def draw_images(data: PlotData, truth: np.ndarray) -> Figure:
    """Draw the truth, the mean and some samples on one colour scale, and the standard deviation."""
    images = {"truth": truth} if np.isfinite(truth).any() else {}
    images["mean"] = data.samples.mean(axis=0)
    for sample_index, sample in enumerate(data.samples[:IMAGE_SAMPLE_COUNT]):
        images[f"sample {sample_index}"] = sample
    low, high = np.nanquantile(list(images.values()), [0, 1])
    size_inches = (PANEL_INCHES * (len(images) + 1.6), PANEL_INCHES + 0.5)
    figure, panels = pyplot.subplots(
        ncols=len(images) + 1,
        figsize=size_inches,
        layout="compressed",
        subplot_kw={"xticks": [], "yticks": []},
    )
    for axes, (title, image) in zip(panels, images.items(), strict=False):
        mappable = axes.imshow(image, vmin=low, vmax=high, cmap="gray")
        axes.set_title(title)
    figure.colorbar(mappable, ax=panels[-2])
    figure.colorbar(panels[-1].imshow(data.samples.std(axis=0), vmin=0))
    panels[-1].set_title("standard deviation")
    _add_title(figure, data, len(data.names), "targets")
    return figure


def _draw_histogram(axes: Axes, data: PlotData, truth: np.ndarray, column: int) -> None:
    assert data.mean is not None and data.interval is not None
    lower, upper = data.interval[:, column]
    mean = data.mean[column]
    bin_count = min(MAX_BIN_COUNT, 2 * math.isqrt(len(data.samples)))
    counts, edges = np.histogram(data.samples[:, column], bin_count, axes.get_xlim())
    axes.axvspan(lower, upper, color=INTERVAL_COLOUR)
    axes.stairs(counts, edges, fill=True, color=SAMPLE_COLOUR, alpha=0.8)
    axes.axvline(mean, color=MEAN_COLOUR, linestyle="--", linewidth=1)
    if np.isfinite(truth[column]):
        axes.axvline(truth[column], color=TRUTH_COLOUR)
    axes.set_yticks([])
    # Two significant digits of the interval's width.
    decimal_count = max(0, 1 - math.floor(math.log10(upper - lower))) if upper > lower else 3
    texts = [f"{value:z.{decimal_count}f}" for value in (mean, lower, upper)]
    summary = "{} [{}, {}]".format(*texts)
    axes.set_title(f"{_format_label(data, column)}\n{summary}", fontsize=8)


def _draw_scatter_plot(axes: Axes, data: PlotData, truth: np.ndarray, columns: list[int]) -> None:
    x, y = data.samples[:MAX_SCATTER_POINT_COUNT, columns].T
    opacity = 0.6 * min(OPAQUE_POINT_COUNT / len(x), 1) ** 0.5
    axes.scatter(x, y, s=6, color=SAMPLE_COLOUR, alpha=opacity, linewidths=0, rasterized=True)
    axes.yaxis.set_major_locator(MaxNLocator(4))
    for draw_line, value in zip((axes.axvline, axes.axhline), truth[columns], strict=True):
        if np.isfinite(value):
            draw_line(value, color=TRUTH_COLOUR, linewidth=0.8)


def _compute_limits(data: PlotData, truth: np.ndarray, column: int) -> tuple[float, float]:
    assert data.interval is not None
    quantiles = np.quantile(data.samples[:, column], [TAIL_FRACTION, 1 - TAIL_FRACTION])
    values = np.array([*quantiles, *data.interval[:, column], truth[column]], float)
    values = values[np.isfinite(values)]
    margin = MARGIN_FRACTION * (np.ptp(values) or abs(values[0]) or 1)
    return values.min() - margin, values.max() + margin


def _add_title(figure: Figure, data: PlotData, shown_count: int, description: str) -> None:
    """State a status other than ok, and how many targets or classes are omitted."""
    notes = [] if data.status in (None, Status.OK) else [f"Status: {data.status}"]
    if shown_count < len(data.names):
        notes.append(f"{shown_count} of {len(data.names)} {description}")
    if notes:
        figure.suptitle(". ".join(notes))


def _format_level(data: PlotData) -> str:
    return "" if data.level is None else f"{100 * data.level:g}%"


def _format_label(data: PlotData, column: int) -> str:
    name = data.names[column]
    unit = data.units[column]
    return _escape_mathtext(f"{name} ({unit})" if unit else name)


def _escape_mathtext(text: str) -> str:
    """Names come from users' files, and invalid mathtext would fail when the figure is drawn."""
    return text.replace("$", r"\$")
