"""Drawing one stream: its frame, its pose with the uncertainty around it, and its plots."""

import math
from collections import deque
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import rerun as rr

from vlip.models.core.spaces import find_point_columns
from vlip.pipeline.client.answer import Answer
from vlip.tools.viewer.colours import (
    COLOUR_KEY,
    INTERVAL_COLOUR,
    PINCH_COLOUR,
    POSE_COLOUR,
    SAMPLE_COLOUR,
    SENSOR_COLOUR,
    TRUTH_COLOUR,
    VELOCITY_COLOUR,
)
from vlip.tools.viewer.frame_batch import FrameBatch, Style
from vlip.tools.viewer.hand_geometry import find_pinch_columns
from vlip.tools.viewer.heat_maps import normalise_frames
from vlip.tools.viewer.outlines import Outline, select_outline
from vlip.tools.viewer.plots import EVENT_LINE_OFFSETS_S, PLOT_WINDOW_S, Plots
from vlip.tools.viewer.records import FrameRecord
from vlip.tools.viewer.viewport import build_viewport

POSE_LINE_STYLE = Style(POSE_COLOUR, radius_points=2.5)
POSE_POINT_STYLE = Style(POSE_COLOUR, radius_points=5)
SAMPLE_LINE_STYLE = Style((*SAMPLE_COLOUR, 90), radius_points=0.5)
SAMPLE_POINT_STYLE = Style(SAMPLE_COLOUR, radius_points=1)
TRUTH_LINE_STYLE = Style(TRUTH_COLOUR, radius_points=1.2)
TRUTH_POINT_STYLE = Style(TRUTH_COLOUR, radius_points=4)
PINCH_LINE_STYLE = Style(PINCH_COLOUR, radius_points=1.5)
VELOCITY_LINE_STYLE = Style(VELOCITY_COLOUR, radius_points=1.5)
ELLIPSOID_STYLE = Style((*INTERVAL_COLOUR, 110), radius_points=0.4)

SENSOR_HALF_THICKNESS_M = 5e-4
SILHOUETTE_POSE_NAMES = ("x", "y", "area")  # its samples are images
VELOCITY_LINE_S = 0.2
MIN_EVENT_SPACING_S = 0.1  # closer events share one line
SCALE_INTERVAL_S = PLOT_WINDOW_S / 2
SIMULATED_TEXT = "SIMULATED DATA"
NUMERIC_DTYPE_KINDS = "fiubc"
MAX_DRAWN_SAMPLES = 128
MAX_PENDING_FRAMES = 1024
MAX_PENDING_BYTES = 1 << 23


class _PendingFrame(NamedTuple):
    time_s: float
    status_text: str
    record: FrameRecord


class Scene:
    """Logs one stream to `recording`, under the entity path `root_path`.

    `first_record` decides what is drawn. Entity paths hold a target's column index, because its
    name might not be a valid path.

    Attributes:
        outline: How a pose is drawn in 3-D, or None if the stream has no 3-D view.
        viewport: The camera and the axes of that view.
        plots: Its time series.
    """

    def __init__(
        self, recording: rr.RecordingStream, root_path: str, first_record: FrameRecord
    ) -> None:
        answer = first_record.answer
        self.root_path = root_path
        self.stream = first_record.stream
        self.names = answer.names if answer else ()
        self.units = answer.units if answer else ()
        self.point_columns = find_point_columns(self.names)
        self.outline = select_outline(self.names)
        self.is_silhouette = self.names == SILHOUETTE_POSE_NAMES
        self.has_truth_images = self._is_truth_image(first_record.truth)
        self.has_frames = first_record.frame is not None
        self.is_simulated = first_record.is_simulated
        self.is_in_rig_frame = first_record.is_in_rig_frame
        self.level = answer.level if answer else None
        self.viewport = None
        self._has_pose = answer is not None and answer.value is not None
        self._recent_answers = deque[tuple[float, Answer]]()  # with their times
        self._last_event_time_s = -math.inf
        self._last_scale_time_s = -math.inf
        self._first_frame = first_record.frame
        self._is_sensor_drawn = False
        self._recording = recording
        self._pinch_columns = find_pinch_columns(self.point_columns)
        self._health_text = ""
        self._pending_frames: list[_PendingFrame] = []
        self._pending_bytes = 0
        self.plots = Plots(self.names, self._log_static)
        latency_style = rr.SeriesLines(colors=[POSE_COLOUR, INTERVAL_COLOUR], names=["p50", "p99"])
        self._log_static("latency", latency_style)
        if self.outline and answer:
            self._log_static("space", rr.ViewCoordinates.RIGHT_HAND_Z_UP)
            self.viewport = build_viewport(self.outline, answer, self.is_in_rig_frame)
            self.viewport.log_axes(self._log_static)
            if self.outline.has_known_size() and not self.is_in_rig_frame:
                self._log_sensor(self.outline)

    def is_outdated_by(self, record: FrameRecord) -> bool:
        """Return whether `record` has the stream's first answer or first pose, so shows more."""
        answer = record.answer
        if answer is None or self._has_pose:
            return False
        return not self.names or answer.value is not None

    def add_missing_plots(self, answer: Answer | None) -> bool:
        """Add a plot for each velocity and derived value that is new. Returns whether any is."""
        if answer is None or answer.names != self.names or not self.plots.is_missing_plots(answer):
            return False
        self.flush()  # the queued frames have none of the new values
        self.plots.add_missing_plots(answer)
        return True

    def add_frame(self, record: FrameRecord, time_s: float) -> None:
        """Queue `record` for the time `time_s`, and flush the queue if it is full."""
        answer = record.answer
        status = f"{answer.status} {answer.reason}" if answer else "frames only"
        if answer and answer.names != self.names:  # the stream restarted with another model
            record = record._replace(answer=None)
        status_text = f"{self.stream}: {status}\n{self._health_text}"
        if answer:
            status_text += f"\n\n{COLOUR_KEY}"
        if self.is_simulated or record.is_simulated:
            status_text = f"{SIMULATED_TEXT}\n{status_text}"
        if record.answer:
            self._add_recent_answer(record.answer, time_s)
        self._pending_frames.append(_PendingFrame(time_s, status_text, record))
        for array in _list_arrays(record):
            if array is not None:
                self._pending_bytes += array.nbytes
        if (
            len(self._pending_frames) >= MAX_PENDING_FRAMES
            or self._pending_bytes >= MAX_PENDING_BYTES
        ):
            self.flush()
            self._recording.flush()  # so that no later call has to wait for more than one batch

    def flush(self) -> None:
        """Send the queued frames, in one batch for each combination of array shapes and dtypes."""
        groups: dict[tuple, list[_PendingFrame]] = {}
        for pending_frame in self._pending_frames:
            array_types = tuple(
                None if array is None else (array.shape, array.dtype)
                for array in _list_arrays(pending_frame.record)
            )
            truth = pending_frame.record.truth
            label_mask = b"" if truth is None else np.isfinite(truth).tobytes()
            groups.setdefault((array_types, label_mask), []).append(pending_frame)
        self._pending_frames = []
        self._pending_bytes = 0
        for group in groups.values():
            self._draw_group(group)

    def mark_event(self, time_s: float) -> None:
        """Draw a vertical line at `time_s` on each plot."""
        if self._recent_answers and abs(time_s - self._last_event_time_s) >= MIN_EVENT_SPACING_S:
            self._last_event_time_s = time_s
            batch = FrameBatch(
                self._recording, self.root_path, (time_s + EVENT_LINE_OFFSETS_S).tolist()
            )
            self.plots.draw_event(batch, [answer for _, answer in self._recent_answers])

    def log_health(self, health: dict[str, Any]) -> bool:
        """Plot the latency of a health report, and add its counters to later frames' status.

        Returns whether the layout has changed.
        """
        had_frames = self.has_frames
        counts = ", ".join(f"{health[key]} {key}" for key in ("skipped", "lost", "invalid"))
        self._health_text = f"{health['rate']:.1f} Hz, driver {health['driver']}\n{counts}"
        if "streams" in health:  # a fusion, whose frames only list those of its members
            self.has_frames = False
            for name, status in health["streams"].items():
                self._health_text += f"\nfrom {name}: {status}"
        if self.outline and "sensor_position" in health and not self._is_sensor_drawn:
            sensor_pose = rr.Transform3D(
                translation=health["sensor_position"], quaternion=health["sensor_orientation"]
            )
            self._log_static("space/sensor", sensor_pose)
            self._log_sensor(self.outline)
        latency_ms = health["latency_ms"]
        if latency_ms["p50"] is not None:
            percentiles = rr.Scalars([latency_ms["p50"], latency_ms["p99"]])
            self._recording.log(f"{self.root_path}/latency", percentiles)
        return self.has_frames != had_frames

    def _add_recent_answer(self, answer: Answer, time_s: float) -> None:
        """Keep the answers of one plot window, and update the plots' scales if that is due."""
        small_answer = replace(answer, samples=None, frame=None, covariance=None)
        self._recent_answers.append((time_s, small_answer))
        while not 0 <= time_s - self._recent_answers[0][0] <= PLOT_WINDOW_S:
            self._recent_answers.popleft()
        if abs(time_s - self._last_scale_time_s) >= SCALE_INTERVAL_S:
            self._last_scale_time_s = time_s
            batch = FrameBatch(self._recording, self.root_path, [time_s])
            self.plots.draw_scales(batch, [answer for _, answer in self._recent_answers])

    def _is_truth_image(self, truth: np.ndarray | None) -> bool:
        return self.is_silhouette and truth is not None and truth.size != len(self.names)

    def _log_static(self, path: str, archetype: Any) -> None:
        self._recording.log(f"{self.root_path}/{path}", archetype, static=True)

    def _log_sensor(self, outline: Outline) -> None:
        self._is_sensor_drawn = True
        half_size = [*outline.get_sensor_half_size(self._first_frame), SENSOR_HALF_THICKNESS_M]
        box = rr.Boxes3D(half_sizes=[half_size], colors=SENSOR_COLOUR, fill_mode="majorwireframe")
        self._log_static("space/sensor", box)

    def _draw_group(self, group: list[_PendingFrame]) -> None:
        """Draw frames whose arrays have equal shapes, so the first one stands for all of them."""
        times_s, status_texts, records = zip(*group, strict=True)
        batch = FrameBatch(self._recording, self.root_path, times_s)
        first_record = records[0]
        frame = first_record.frame
        if frame is not None and frame.size and frame.dtype.kind in NUMERIC_DTYPE_KINDS:
            frames = np.stack([record.frame for record in records])
            batch.send_images("frame", normalise_frames(frames))
        documents = rr.TextDocument.from_fields(text=list(status_texts))  # type: ignore[arg-type]
        batch.send_archetype("status", documents)
        if first_record.answer is None:
            return
        answers = [record.answer for record in records]
        truths = None
        if first_record.truth is not None:
            truths = np.stack([record.truth for record in records])
        truth_images = None
        if self._is_truth_image(first_record.truth):
            truth_images = truths
            truths = None
        if self.is_silhouette and first_record.answer.samples is not None:
            _draw_images(batch, np.stack([answer.samples for answer in answers]), truth_images)
        self.plots.draw(batch, answers, truths)
        if self.outline is None:
            return
        if truths is not None:
            self._draw_truths(batch, self.outline, truths)
        if first_record.answer.value is None:
            batch.clear("space/pose")
            return
        poses = np.stack([answer.value for answer in answers])
        samples = np.stack([answer.get_pose_samples()[:MAX_DRAWN_SAMPLES] for answer in answers])
        _draw_outlines(batch, self.outline, poses, samples)
        if self.point_columns:
            points = poses[:, list(self.point_columns.values())]
            batch.send_points("space/pose/points", points, POSE_POINT_STYLE)
            _draw_uncertainty(batch, self.outline.get_uncertain_points(), poses, samples)
        if self._pinch_columns:
            batch.send_lines("space/pose/pinch", poses[:, self._pinch_columns], PINCH_LINE_STYLE)
        if self.point_columns and self.plots.velocity_columns:
            _draw_velocity_line(batch, list(self.point_columns.values())[-1], poses, answers)

    def _draw_truths(self, batch: FrameBatch, outline: Outline, truths: np.ndarray) -> None:
        """Draw `truths` (N, targets), which all lack the same targets."""
        has_label = np.isfinite(truths[0])
        if has_label.all():
            batch.send_lines("space/truth/shape", outline.build_strips(truths), TRUTH_LINE_STYLE)
        else:
            batch.clear("space/truth/shape")
        point_columns = [
            columns for columns in self.point_columns.values() if has_label[columns].all()
        ]
        if point_columns:
            batch.send_points("space/truth/points", truths[:, point_columns], TRUTH_POINT_STYLE)
        elif self.point_columns:
            batch.clear("space/truth/points")


def _list_arrays(record: FrameRecord) -> list[np.ndarray | None]:
    """Return the arrays whose shapes decide which frames can be drawn in one batch."""
    arrays = [record.frame, record.truth]
    if record.answer:
        arrays += [record.answer.value, record.answer.samples]
    return arrays


def _draw_images(batch: FrameBatch, samples: np.ndarray, truths: np.ndarray | None) -> None:
    """Draw the statistics of the image `samples` (N, S, H, W), and `truths` (N, H * W)."""
    first_samples = samples[:, 0]
    batch.send_images("image/mean", samples.mean(axis=1))
    # Values from 0 to 1 have a standard deviation of at most 0.5.
    batch.send_images("image/spread", 2 * samples.std(axis=1))
    batch.send_images("image/draw", first_samples)
    if truths is not None:
        batch.send_images("image/truth", truths.reshape(first_samples.shape))


def _draw_outlines(
    batch: FrameBatch, outline: Outline, poses: np.ndarray, samples: np.ndarray
) -> None:
    """Draw `poses` (N, targets), and the first of `samples` (N, S, targets)."""
    batch.send_lines("space/pose/shape", outline.build_strips(poses), POSE_LINE_STYLE)
    if outline.outlined_sample_count:
        sample_poses = samples[:, : outline.outlined_sample_count].reshape(-1, poses.shape[1])
        batch.send_lines("space/pose/draws", outline.build_strips(sample_poses), SAMPLE_LINE_STYLE)


def _draw_uncertainty(
    batch: FrameBatch, point_columns: list[list[int]], poses: np.ndarray, samples: np.ndarray
) -> None:
    """Draw the samples and the ellipsoid of each 3-D point. The shapes are as for outlines."""
    points = poses[:, point_columns]
    point_clouds = np.ascontiguousarray(samples[:, :, point_columns].swapaxes(1, 2))
    batch.send_points("space/pose/cloud", point_clouds, SAMPLE_POINT_STYLE)
    batch.send_ellipsoids("space/pose/spread", points, point_clouds, ELLIPSOID_STYLE)


def _draw_velocity_line(
    batch: FrameBatch, columns: list[int], poses: np.ndarray, answers: list[Answer]
) -> None:
    """Draw the path of the point at `columns` over the next `VELOCITY_LINE_S`, at its velocity."""
    starts = poses[:, columns]
    ends = starts.copy()
    for end, answer in zip(ends, answers, strict=True):
        if answer.velocity is not None:
            end += VELOCITY_LINE_S * np.nan_to_num(answer.velocity[columns])
    batch.send_lines("space/pose/velocity", np.stack([starts, ends], axis=1), VELOCITY_LINE_STYLE)
