"""The Rerun blueprint, which arranges the views of each stream on the screen."""

import math
from collections.abc import Sequence

import rerun.blueprint as rrb

from vlip.models.sensors import SENSORS
from vlip.tools.viewer.frame_batch import TIMELINE
from vlip.tools.viewer.plots import PINCH_DISTANCE_NAME, PLOT_WINDOW_S
from vlip.tools.viewer.scene import Scene
from vlip.tools.viewer.viewport import Viewport

BACKGROUND_COLOUR = (18, 18, 24)
# Rerun labels only the powers of ten that have room, so a small plot would have no scale.
MAX_PLOTS_PER_COLUMN = 3
SIDEBAR_WIDTH_SHARE = 2
PANEL_WIDTH_SHARE = 4
# The messages do not carry these units, and only built-in sensors have derived values.
DERIVED_UNITS = {
    name: unit
    for sensor in SENSORS.values()
    if sensor.derived_space
    for name, unit in zip(sensor.derived_space.names, sensor.derived_space.units, strict=True)
}

type Panel = rrb.Container | rrb.View


def build_blueprint(scenes: Sequence[Scene]) -> rrb.Blueprint:
    """Return a blueprint with a page for each scene, in tabs if there are several."""
    pages = [_build_page(scene) for scene in scenes]
    return rrb.Blueprint(
        pages[0] if len(pages) == 1 else rrb.Tabs(*pages),
        rrb.BlueprintPanel(state="collapsed"),
        rrb.SelectionPanel(state="collapsed"),
        rrb.TimePanel(state="collapsed", timeline=TIMELINE),
    )


def _build_page(scene: Scene) -> rrb.Container:
    plots = [_build_target_plot(scene, column) for column in scene.plots.primary_columns]
    if PINCH_DISTANCE_NAME in scene.plots.derived_names:
        plots.append(_build_derived_plot(scene, PINCH_DISTANCE_NAME))
    panels: list[Panel] = []
    if scene.is_silhouette:
        panels.append(_build_image_grid(scene))
    elif scene.viewport:
        panels.append(_build_3d_view(scene, scene.viewport))
    if panels and len(plots) > MAX_PLOTS_PER_COLUMN:
        plot_row = rrb.Horizontal(*plots[MAX_PLOTS_PER_COLUMN:])
        panels = [rrb.Vertical(*panels, plot_row, row_shares=[MAX_PLOTS_PER_COLUMN - 1, 1])]
        plots = plots[:MAX_PLOTS_PER_COLUMN]
    if plots:
        panels.append(_build_plot_tabs(scene, plots))
    shares = [2 * PANEL_WIDTH_SHARE / len(panels) for _ in panels]
    return rrb.Horizontal(
        _build_sidebar(scene),
        *panels,
        column_shares=[SIDEBAR_WIDTH_SHARE, *shares],
        name=scene.stream,
    )


def _build_sidebar(scene: Scene) -> rrb.Container:
    views: list[Panel] = []
    if scene.has_frames:
        title = "Simulated frame" if scene.is_simulated else "Frame"
        views.append(rrb.Spatial2DView(origin=f"{scene.root_path}/frame", name=title))
    event_columns = rrb.TextLogColumns(text_log_columns=[rrb.encodings.TextLogColumn("Body")])
    views += [
        rrb.TextDocumentView(origin=f"{scene.root_path}/status", name="Status"),
        _build_plot(f"{scene.root_path}/latency", "Latency (ms)", has_legend=True),
        rrb.TextLogView(origin="events", name="Events", columns=event_columns),
    ]
    return rrb.Vertical(*views)


def _build_image_grid(scene: Scene) -> rrb.Container:
    title_by_entity = {"mean": "Mean", "spread": "2 × spread", "draw": "One sample"}
    if scene.has_truth_images:
        title_by_entity["truth"] = "Truth"
    views = [
        rrb.Spatial2DView(origin=f"{scene.root_path}/image/{entity}", name=title)
        for entity, title in title_by_entity.items()
    ]
    return rrb.Grid(*views, grid_columns=2)


def _build_3d_view(scene: Scene, viewport: Viewport) -> rrb.View:
    camera = rrb.EyeControls3D(
        position=viewport.camera_position, look_target=viewport.camera_target, eye_up=[0, 0, 1]
    )
    subject = "Simulated pose" if scene.is_simulated else "Pose"
    frame_name = "rig" if scene.is_in_rig_frame else "sensor"
    spacing = f"{viewport.axis_length:g} {viewport.unit}".strip()
    return rrb.Spatial3DView(
        origin=f"{scene.root_path}/space",
        name=f"{subject} in the {frame_name}'s frame (grid: {spacing})",
        eye_controls=camera,
        background=BACKGROUND_COLOUR,
        line_grid=rrb.LineGrid3D(spacing=viewport.axis_length),
    )


def _build_plot_tabs(scene: Scene, primary_plots: list[rrb.TimeSeriesView]) -> rrb.Container:
    """Return `primary_plots` and, if there are others, tabs with those."""
    plots = scene.plots
    plots_by_title = {
        f"Pose, {scene.level:.0%} interval": primary_plots,
        "Velocity": [_build_velocity_plot(scene, column) for column in plots.velocity_columns],
        "Derived values": [
            _build_derived_plot(scene, name)
            for name in plots.derived_names
            if name != PINCH_DISTANCE_NAME
        ],
    }
    tabs: list[rrb.Container] = [
        _build_plot_grid(views, title) for title, views in plots_by_title.items() if views
    ]
    if len(plots.primary_columns) < len(scene.names):
        tabs.append(_build_target_pages(scene))
    return rrb.Tabs(*tabs, active_tab=0)


def _build_target_pages(scene: Scene) -> rrb.Container:
    """Return a tab for each few targets, which is named after the first."""
    plots = [_build_target_plot(scene, column) for column in scene.plots.target_columns]
    pages = [
        _build_plot_grid(
            plots[start : start + MAX_PLOTS_PER_COLUMN], scene.names[start].removesuffix(".x")
        )
        for start in range(0, len(plots), MAX_PLOTS_PER_COLUMN)
    ]
    return rrb.Tabs(*pages, name="All targets", active_tab=0)


def _build_plot_grid(plots: list[rrb.TimeSeriesView], title: str) -> rrb.Container:
    column_count = math.ceil(len(plots) / MAX_PLOTS_PER_COLUMN)
    return rrb.Grid(*plots, grid_columns=column_count, name=title)


def _build_target_plot(scene: Scene, column: int) -> rrb.TimeSeriesView:
    name = scene.names[column]
    unit = scene.units[column]
    return _build_plot(f"{scene.root_path}/targets/{column}", f"{name} ({unit})" if unit else name)


def _build_velocity_plot(scene: Scene, column: int) -> rrb.TimeSeriesView:
    title = f"{scene.names[column]} velocity ({scene.units[column] or 1}/s)"
    return _build_plot(f"{scene.root_path}/velocity/{column}", title)


def _build_derived_plot(scene: Scene, name: str) -> rrb.TimeSeriesView:
    unit = DERIVED_UNITS.get(name)
    origin = f"{scene.root_path}/derived/{scene.plots.derived_names.index(name)}"
    return _build_plot(origin, f"{name} ({unit})" if unit else name)


def _build_plot(origin: str, title: str, has_legend: bool = False) -> rrb.TimeSeriesView:
    time_range = rrb.TimeRange(
        start=rrb.TimeRangeBoundary.cursor_relative(seconds=-PLOT_WINDOW_S),
        end=rrb.TimeRangeBoundary.cursor_relative(),
    )
    return rrb.TimeSeriesView(
        origin=origin,
        name=title,
        plot_legend=rrb.PlotLegend(visible=has_legend),
        axis_x=rrb.TimeAxis(view_range=time_range),
    )
