"""The jobs of offline inference, and the arrays that hold their results."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vlip.drivers.messages import Frame
from vlip.models.core.task import Task
from vlip.pipeline.inference.frame_status import OVERFLOW_REASON, FrameMonitor, Status
from vlip.pipeline.inference.geometry import Geometry
from vlip.pipeline.inference.motion import needs_filter
from vlip.pipeline.inference.posterior import Interval, Posterior

STATUS_DTYPE = np.dtype((np.str_, max(len(status) for status in Status)))
REASON_DTYPE = np.dtype((np.str_, len(OVERFLOW_REASON)))  # the longest for a frame of a file
FLAT_ARRAY_PREFIXES = ("pose", "derived")  # the other arrays have the shape of the targets

Results = dict[str, np.ndarray]


class Job(NamedTuple):
    """Consecutive frames of a file.

    Attributes:
        first_seq: The `seq` of the first frame, which is its row in the file.
        frames: Shape (N, ...).
        sequence: The id of each frame's sequence, shape (N,).
        times: The time of each frame in seconds, shape (N,), if the file has them.
        warm_up_count: The number of leading frames that are only history, and get no result.
    """

    first_seq: int
    frames: np.ndarray
    sequence: np.ndarray
    times: np.ndarray | None
    warm_up_count: int = 0

    def select_rows(self, start: int, end: int) -> "Job":
        """Return the rows from `start` to `end`, as a job with no warm-up."""
        times = None if self.times is None else self.times[start:end]
        return Job(self.first_seq + start, self.frames[start:end], self.sequence[start:end], times)

    def get_frame(self, row: int) -> Frame:
        """Return the frame at `row`, as a stream of the file would receive it."""
        time_s = None if self.times is None else self.times.item(row)
        data = self.frames[row, ...]
        return Frame(self.first_seq + row, 0, data, self.sequence.item(row), source_time=time_s)

    def find_sequence_starts(self) -> np.ndarray:
        """Return the rows after the first at which a sequence starts."""
        return 1 + np.flatnonzero(self.sequence[1:] != self.sequence[:-1])


class FrameStatuses:
    """The status, the reason and the novelty of each row of a job's results."""

    def __init__(self, row_count: int) -> None:
        self.statuses = [""] * row_count
        self.reasons = [""] * row_count
        self.novelties = [0.0] * row_count

    def copy_status(self, row: int, monitor: FrameMonitor) -> None:
        """Copy the values of the monitor's latest frame to `row`."""
        self.statuses[row] = monitor.status
        self.reasons[row] = monitor.reason
        self.novelties[row] = monitor.novelty


class ResultWriter:
    """Collects the results of a job's runs, in the shapes that users see."""

    def __init__(self, posterior: Posterior, geometry: Geometry, statuses: FrameStatuses) -> None:
        self.statuses = statuses
        self._posterior = posterior
        self._geometry = geometry
        self._row_count = len(statuses.statuses)
        self._arrays: Results = {}

    def add_posteriors(
        self,
        rows: slice | Sequence[int],
        batch_indices: slice | Sequence[int],
        history_lengths: int | np.ndarray,
    ) -> None:
        """Copy the executor's results at `batch_indices` to `rows`."""
        self._posterior.history_length = history_lengths
        for name, batch in self._compute_batch_results().items():
            if name not in self._arrays:
                self._arrays[name] = np.empty((self._row_count, *batch.shape[1:]), batch.dtype)
            self._arrays[name][rows] = batch[batch_indices]

    def build_results(self, job: Job) -> Results:
        """Return the arrays of `job`, with NaN or False in each row that has no pose.

        If the model `needs_filter`, they include `pose_scale`, which is the filter's input.
        """
        target_shape = self._posterior.space.shape
        novelty = np.array(self.statuses.novelties, np.float32)
        has_no_pose = np.isnan(novelty)
        results = {}
        for name, array in self._arrays.items():
            array[has_no_pose] = False if array.dtype == bool else np.nan
            if name.startswith(FLAT_ARRAY_PREFIXES):
                results[name] = array
            else:
                results[name] = array.reshape(*array.shape[:-1], *target_shape)
        if self._posterior.spec.is_recurrent:
            results["steady"] = results["mean"].copy()
            results["steady_lower"] = results["lower"].copy()
            results["steady_upper"] = results["upper"].copy()
        if self._geometry.pose_keys:
            results |= self._compute_geometry(~has_no_pose)
        if job.times is not None:
            results["times"] = job.times[job.warm_up_count :]
        return results | {
            "novelty": novelty,
            "status": np.array(self.statuses.statuses, STATUS_DTYPE),
            "reason": np.array(self.statuses.reasons, REASON_DTYPE),
        }

    def _compute_geometry(self, has_pose: np.ndarray) -> Results:
        poses = self._arrays["mean"][has_pose]
        derived = Interval._make(
            self._arrays[name][has_pose] if name in self._arrays else poses[:, :0]
            for name in ("derived", "derived_lower", "derived_upper")
        )
        results = {}
        for name, rows in self._geometry.compute_arrays(poses, derived).items():
            results[name] = np.full((self._row_count, rows.shape[1]), np.nan, np.float32)
            results[name][has_pose] = rows
        return results

    def _compute_batch_results(self) -> Results:
        posterior = self._posterior
        samples = posterior.compute_samples()
        results = posterior.get_target_interval()._asdict()
        if posterior.has_covariance_head:
            results["std"] = np.sqrt(posterior.head_variance)
        else:
            results["std"] = posterior.compute_std(samples)
        results["pseudo_maximum"] = posterior.pseudo_maximum
        results["samples"] = samples
        if posterior.task is Task.REGRESSION:
            results["multimodal"] = posterior.detect_separate_modes(samples)
        if posterior.task is Task.SILHOUETTE:
            results |= _name_arrays("pose", posterior.get_pose_interval())
        if posterior.task is Task.CLASSIFICATION:
            results["probabilities"] = posterior.mean
            results["prediction_set"] = posterior.compute_prediction_set()
        if posterior.spec.is_recurrent:
            results |= _name_arrays("velocity", posterior.velocity_interval)
        if posterior.spec.derived_space:
            results |= _name_arrays("derived", posterior.derived_interval)
        if needs_filter(posterior.spec):
            results["pose_scale"] = posterior.pose_scale
        return results


def _name_arrays(name: str, interval: Interval) -> Results:
    return {name: interval.mean, f"{name}_lower": interval.lower, f"{name}_upper": interval.upper}
