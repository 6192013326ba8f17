"""Applying a model's `Correction` around any back end, whose graph and kernels stay the same."""

from typing import override

import numpy as np

from vlip.models.utils.buffers import allocate_aligned
from vlip.pipeline.backends.base import Executor


def apply_correction(executor: Executor) -> Executor:
    """Return `executor`, or a wrapper of it if its model has a correction."""
    correction = executor.spec.model.correction
    if correction.changes_frames or correction.target_shift.size:
        return CorrectedExecutor(executor)
    return executor


class CorrectedExecutor(Executor):
    """Has its own `step.frame` for the sensor's frames. `Posterior` shifts the samples."""

    def __init__(self, executor: Executor) -> None:
        self.name = executor.name
        self.spec = executor.spec
        self.step = executor.step._replace(frame=allocate_aligned(executor.step.frame.shape))
        self.summary = executor.summary
        self.summary_reads_noise = executor.summary_reads_noise
        self.fused_parts = executor.fused_parts
        self._executor = executor
        self._correction = self.spec.model.correction
        self._sensor_values = self.step.frame.reshape(self.spec.batch_size, -1)
        self._graph_values = executor.step.frame.reshape(self.spec.batch_size, -1)

    @override
    def run_summary(self) -> None:
        with np.errstate(over="ignore", invalid="ignore"):  # an invalid frame has any values
            self._graph_values[...] = self._correction.correct_frames(self._sensor_values)
            self._executor.run_summary()
            if self._correction.target_shift.size:
                self._shift_intervals()

    @override
    def run_sampler(self) -> None:
        self._executor.run_sampler()

    def _shift_intervals(self) -> None:
        """An end that a bound has clipped stays there, since it may have been far beyond it."""
        space = self.spec.model.spec.space
        shift = self._correction.target_shift
        _, mean, lower, upper, _ = (array[:, : len(space)] for array in self.summary)
        new_mean = space.project_to_bounds(mean + shift)
        is_circular = np.isfinite(space.periods)
        low, high = space.bounds
        for end, bound in ((lower, low), (upper, high)):
            shifted_end = np.where(end == bound, end, (end + shift).clip(low, high))
            end[...] = np.where(is_circular, end + (new_mean - mean), shifted_end)
        mean[...] = new_mean
