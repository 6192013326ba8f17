"""Formatting an evaluation as terminal lines or as a self-contained HTML page."""

import textwrap
from collections.abc import Callable, Iterator
from html import escape
from typing import Any, NamedTuple

from vlip.models.core.spaces import TargetSpace
from vlip.models.utils.extras import format_install_hint, has_extra
from vlip.pipeline.workflows.interactive.verdict import Verdict
from vlip.pipeline.workflows.metrics import ClassEvaluation, Evaluation
from vlip.tools.console.terminal import format_table
from vlip.tools.reports.baselines import format_comparison

MAX_TERMINAL_ROWS = 32  # of each table, without its header
TERMINAL_WIDTH = 100
STYLESHEET = """
body { font: 16px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .1rem .8rem; text-align: right; border-bottom: 1px solid #ddd }
th:first-child, td:first-child { text-align: left }
.table { max-height: 44rem; overflow: auto }
.verdict { padding: .1rem 1rem; border-left: .4rem solid #999; background: #f6f6f6 }
.verdict.holds { border-color: #009e73 }
.verdict.too_low { border-color: #d55e00 }
img { max-width: 100% }
"""

METRIC_DEFINITIONS = {
    Evaluation: (
        "RMSE is the root mean square error of the posterior mean. Coverage is the fraction of "
        "true values within their interval, and width is the interval's mean width."
    ),
    ClassEvaluation: (
        "Coverage is the fraction of frames whose prediction set holds the true class, and set "
        "size is the mean number of classes in it."
    ),
}

MOTION_CAPTION = (
    "Jitter is the movement of the estimate while the target rests, and step error is the error "
    "of its change from frame to frame. The velocity error is per second, and then relative to the "
    "true speed. Coverage is that of the velocity's intervals. A dash was not measurable."
)

# The key, the title and the format of each metric of motion.
MOTION_COLUMNS: tuple[tuple[str, str, Callable[[float], str]], ...] = (
    ("jitter", "Jitter", "{:.3g}".format),
    ("step_error", "Step error", "{:.3g}".format),
    ("lag", "Lag, ms", lambda lag_s: f"{1000 * lag_s:z.0f}"),
    ("velocity_error", "Velocity error", "{:.3g}".format),
    ("relative_velocity_error", "Relative", "{:.2f}".format),
    ("velocity_coverage", "Coverage", "{:.1%}".format),
)

type Summary = dict[str, Any]  # the result of an evaluation's `summary`


class MetricTable(NamedTuple):
    """Formatted metrics, with one row for each value of `category`, such as each target."""

    category: str
    metric_names: list[str]
    rows: list[list[str]]  # each holds a value of the category, then its metrics
    heading: str = ""  # in HTML; the default names the category
    caption: str = ""  # in HTML

    @property
    def header(self) -> list[str]:
        """The title of each column."""
        return [self.category.capitalize(), *self.metric_names]


def format_lines(evaluation: Evaluation | ClassEvaluation) -> list[str]:
    """Return the verdict, the metric tables and the overall results as lines of plain text."""
    summary = evaluation.summary()
    lines = []
    for paragraph in evaluation.verdict.format_lines():
        lines += textwrap.wrap(paragraph, TERMINAL_WIDTH, subsequent_indent="  ")
    lines.append("")
    for table in _build_tables(evaluation, summary):
        lines += format_table(table.header, table.rows[:MAX_TERMINAL_ROWS])
        if len(table.rows) > MAX_TERMINAL_ROWS:
            lines.append(f"and {len(table.rows) - MAX_TERMINAL_ROWS} more in the report")
        lines.append("")
    return lines + _format_overall_results(summary)


def render_html(evaluation: Evaluation | ClassEvaluation, title: str) -> str:
    """Return an HTML page that references no other file.

    It has figures if the targets are continuous and the `report` extra is installed.
    """
    summary = evaluation.summary()
    elements = [f"<h1>Evaluation of {escape(title)}</h1>", _render_html_verdict(evaluation.verdict)]
    elements.append(f"<p>{METRIC_DEFINITIONS[type(evaluation)]}</p>")
    elements += map(_render_html_table, _build_tables(evaluation, summary))
    details = "".join(f"<li>{escape(line)}</li>" for line in _format_overall_results(summary))
    elements.append(f"<h2>Details</h2><ul>{details}</ul>")
    if isinstance(evaluation, Evaluation) and has_extra("report"):
        elements += _render_html_figures(evaluation)
    head = f'<meta charset="utf-8"><title>{escape(title)}</title><style>{STYLESHEET}</style>'
    body = "\n".join(elements)
    return f'<!doctype html>\n<html lang="en"><head>{head}</head><body>\n{body}\n</body></html>\n'


def _format_overall_results(summary: Summary) -> list[str]:
    frame_label = "Simulated frames" if summary["pairs"] == "simulation" else "Frames"
    status_counts = ", ".join(f"{count} {status}" for status, count in summary["statuses"].items())
    lines = [f"{frame_label}: {status_counts}"]
    level = summary["level"]
    if "classes" in summary:
        return [*lines, f"The prediction sets are for the level {level:.1%}"]
    rmse = f"{summary['rmse']:.4g} {summary['unit']}".strip()
    lines.append(f"RMSE {rmse}, and the {level:.1%} intervals cover {summary['coverage']:.1%}")
    if "motion" in summary:
        lines += _format_motion_results(summary["motion"], level)
    lines.append(
        f"Largest gap from ideal coverage: {summary['sbc_distance']:.1%} by target (SBC), "
        f"{summary['tarp_distance']:.1%} jointly (TARP)"
    )
    bound = summary["log_likelihood_bound"]
    bound_text = "needs the train extra" if bound is None else f"{bound:.2f} nats per frame"
    lines.append(f"Log-likelihood bound: {bound_text}")
    lines += format_comparison(summary["held_out_errors"])
    if not has_extra("report"):
        lines.append(f"The plots need the report extra; {format_install_hint('report')}")
    return lines


def _format_motion_results(motion: Summary, level: float) -> list[str]:
    if motion["step_error"] is None:
        return ["Jitter and lag: not measured, as no consecutive frames have a pose and a label"]
    unit = motion["unit"]
    jitter = "not measured (no target rests for a second)"
    if motion["jitter"] is not None:
        jitter = f"{motion['jitter']:.3g} {unit}".strip()
    lag = "not measured (no sequence has enough motion that the estimates follow)"
    if motion["lag"] is not None:
        lag = f"{1000 * motion['lag']:z.0f} ms"
    step_error = f"{motion['step_error']:.3g} {unit}".strip()
    lines = [f"Jitter {jitter}, step error {step_error}, lag {lag}"]
    if motion["velocity_error"] is None:
        return [*lines, "Velocity error: not measured, as no frame has a velocity and its truth"]
    velocity_error = f"{motion['velocity_error']:.3g} {unit}".strip()
    line = f"Velocity error {velocity_error} per second"
    if motion["relative_velocity_error"] is not None:
        line += f", which is {motion['relative_velocity_error']:.2f} of the RMS true velocity"
    if motion["velocity_coverage"] is not None:
        line += f"; its {level:.1%} intervals cover {motion['velocity_coverage']:.1%}"
    return [*lines, line]


def _build_tables(evaluation: Evaluation | ClassEvaluation, summary: Summary) -> list[MetricTable]:
    """Return the tables that have at least one row."""
    if isinstance(evaluation, ClassEvaluation):
        frame_subsets = {"All": summary, "Last of each sequence": summary["last_frames"]}
        tables = [
            _build_classification_table("frames", frame_subsets),
            _build_classification_table("class", summary["classes"]),
            _build_classification_table("person", summary["groups"]),
        ]
    else:
        target_units = dict(zip(evaluation.space.names, evaluation.space.units, strict=True))
        pooled_unit: str = summary["unit"]
        group_units = dict.fromkeys(summary["groups"], pooled_unit)
        size_units = dict.fromkeys(summary["sizes"], pooled_unit)
        tables = [
            _build_regression_table("target", summary["targets"], target_units),
            _build_regression_table("person", summary["groups"], group_units),
            _build_regression_table("size of interval", summary["sizes"], size_units),
        ]
        if "motion" in summary:
            tables.append(_build_motion_table(evaluation.space, summary["motion"]))
    return [table for table in tables if table.rows]


def _build_classification_table(category: str, metrics_by_name: dict[str, Any]) -> MetricTable:
    rows = []
    for name, metrics in metrics_by_name.items():
        if metrics:
            accuracy = f"{metrics['accuracy']:.1%}"
            coverage = f"{metrics['coverage']:.1%}"
            set_size = f"{metrics['set_size']:.2f}"
            rows.append([name, accuracy, coverage, set_size])
    return MetricTable(category, ["Accuracy", "Coverage", "Set size"], rows)


def _build_regression_table(
    category: str, metrics_by_name: dict[str, Any], unit_by_name: dict[str, str]
) -> MetricTable:
    rows = []
    for name, metrics in metrics_by_name.items():
        rmse = f"{metrics['rmse']:.4g}"
        coverage = f"{metrics['coverage']:.1%}"
        width = f"{metrics['width']:.4g}"
        rows.append([name, rmse, coverage, width, unit_by_name[name]])
    return MetricTable(category, ["RMSE", "Coverage", "Width", "Unit"], rows)


def _build_motion_table(space: TargetSpace, motion: Summary) -> MetricTable:
    """Return a row for each named 3-D point, and for each target that is in none."""
    metrics_by_name = {name: metrics for name, metrics in motion["points"].items() if name}
    pooled_names = {
        space.names[column] for name in metrics_by_name for column in space.point_columns[name]
    }
    for name, metrics in motion["targets"].items():
        if name not in pooled_names:
            metrics_by_name[name] = metrics
    rows = []
    for name, metrics in metrics_by_name.items():
        if metrics["step_error"] is not None:
            cells = [
                "-" if metrics[key] is None else format_value(metrics[key])
                for key, _, format_value in MOTION_COLUMNS
            ]
            rows.append([name, *cells, metrics["unit"]])
    titles = [title for _, title, _ in MOTION_COLUMNS]
    return MetricTable("motion", [*titles, "Unit"], rows, heading="Motion", caption=MOTION_CAPTION)


def _render_html_verdict(verdict: Verdict) -> str:
    paragraphs = []
    for line in verdict.format_lines():
        heading, _, text = line.partition(":")
        paragraphs.append(f"<p><b>{heading}:</b>{escape(text)}</p>")
    return f'<div class="verdict {verdict.outcome}">{"".join(paragraphs)}</div>'


def _render_html_table(table: MetricTable) -> str:
    rows = [_render_html_row(table.header, "th")]
    rows += [_render_html_row(row, "td") for row in table.rows]
    content = "\n".join(rows)
    heading = table.heading or f"By {table.category}"
    caption = f"<p>{table.caption}</p>" if table.caption else ""
    return f'<h2>{heading}</h2>{caption}<div class="table"><table>\n{content}\n</table></div>'


def _render_html_row(cells: list[str], cell_tag: str) -> str:
    content = "".join(f"<{cell_tag}>{escape(cell)}</{cell_tag}>" for cell in cells)
    return f"<tr>{content}</tr>"


def _render_html_figures(evaluation: Evaluation) -> Iterator[str]:
    from vlip.tools.reports.evaluation_plots import render_figures

    for figure in render_figures(evaluation):
        yield f"<h2>{figure.heading}</h2><p>{figure.caption}</p>"
        yield f'<img alt="{figure.heading}" src="data:image/png;base64,{figure.png_base64}">'
