"""The density of a model's calibrated samples.

Calibration maps a network's sample x to mean + sample scale × (x − the network's mean), which it
then wraps or clips to the bounds. The mean includes the correction's shift of the targets.
"""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from vlip.models.core.task import Task
from vlip.models.deployment.model_file import Model
from vlip.models.export import rebuild_network
from vlip.models.networks.estimators.inverse_model import InverseModel
from vlip.models.solvers.network_density import (
    InverseModelDensity,
    LowerBoundDensity,
    NetworkDensity,
)

MAX_BATCH_DRAW_COUNT = 1 << 13  # so that the intermediate arrays stay in the CPU's caches
MAX_BATCH_VALUE_COUNT = 1 << 22  # draws × targets
MAX_WRAPPED_TARGET_COUNT = 4  # each multiplies the number of terms by 3 or more


class PosteriorDensity:
    """Evaluates the posterior of a model of continuous targets.

    Args:
        model: The model. Unless its task is regression, it must have no history.
        seed: The seed of the noise in the estimates.
    """

    def __init__(self, model: Model, seed: int) -> None:
        self._space = model.spec.space
        target_count = len(self._space)
        self._sample_scale = np.resize(model.calibration.sample_scale, target_count)
        self._target_shift = np.resize(model.correction.target_shift, target_count)
        self._is_circular = np.isfinite(self._space.periods)
        self._seed = seed
        self._density: NetworkDensity
        with self._use_seed():
            network = rebuild_network(model)
            if model.spec.task is Task.REGRESSION and isinstance(network, InverseModel):
                self._density = InverseModelDensity(network)
            else:
                self._density = LowerBoundDensity(network)
        draw_count = min(MAX_BATCH_DRAW_COUNT, MAX_BATCH_VALUE_COUNT // target_count)
        self._batch_size = max(draw_count // self._density.draws_per_row, 1)

    def __call__(
        self, frames: np.ndarray, states: np.ndarray, means: np.ndarray, targets: np.ndarray
    ) -> np.ndarray:
        """Return the log density (N, M) of M rows of targets for each of N frames.

        Args:
            frames: The frames as the model's graph reads them, shape (N, *real shape).
            states: The graph's state before each frame, shape (N, state size).
            means: The calibrated posterior means, shape (N, D).
            targets: Shape (N, M, D). A row outside the bounds, or with NaN, gets −inf.
        """
        means = means[:, None]
        raw_means = means - self._target_shift
        with np.errstate(invalid="ignore"):  # for an infinite target
            offsets = self._space.compute_difference(targets, means)
        log_density = np.full(targets.shape[:2], -np.inf)
        with self._use_seed():
            self._density.condition(torch.tensor(frames), torch.tensor(states))
            for turn_offsets in self._iter_turn_offsets():
                raw_offsets = (offsets + turn_offsets) / self._sample_scale
                raw_targets = raw_means + raw_offsets
                is_possible = (
                    self._is_within_bounds(targets)
                    & self._is_within_bounds(raw_targets)
                    & (abs(raw_offsets) <= self._space.periods / 2).all(axis=-1)
                )
                terms = self._compute_raw_density(
                    is_possible.nonzero()[0], raw_targets[is_possible]
                )
                log_density[is_possible] = np.logaddexp(log_density[is_possible], terms)
            log_mass = self._estimate_log_unclipped_mass(means)
        return log_density - np.log(self._sample_scale).sum() - log_mass

    @contextmanager
    def _use_seed(self) -> Iterator[None]:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.manual_seed(self._seed)
            yield

    def _iter_turn_offsets(self) -> Iterator[np.ndarray]:
        """Yield the multiples (D,) of the periods by which a widened sample may have wrapped."""
        scales = np.where(self._is_circular, self._sample_scale, 0)
        columns = np.argsort(-scales)[: min((scales > 1).sum(), MAX_WRAPPED_TARGET_COUNT)]
        max_turns = [math.ceil((scales[column] - 1) / 2) for column in columns]
        for turns in itertools.product(*(range(-count, count + 1) for count in max_turns)):
            offsets = np.zeros(len(scales))
            offsets[columns] = self._space.periods[columns] * turns
            yield offsets

    def _is_within_bounds(self, targets: np.ndarray) -> np.ndarray:
        """Compare in single precision, in which the bounds are stored."""
        low, high = self._space.bounds
        with np.errstate(over="ignore"):
            values = targets.astype(np.float32)
        is_inside = (low <= values) & (values <= high) | self._is_circular
        return (is_inside & np.isfinite(values)).all(axis=-1)

    def _compute_raw_density(self, frame_indices: np.ndarray, targets: np.ndarray) -> np.ndarray:
        log_density = np.empty(len(targets))
        for start in range(0, len(targets), self._batch_size):
            rows = slice(start, start + self._batch_size)
            log_density[rows] = self._density.compute_log_density(
                torch.tensor(frame_indices[rows]), torch.tensor(targets[rows], dtype=torch.float32)
            ).numpy()
        return np.nan_to_num(log_density, nan=-np.inf, neginf=-np.inf)  # NaN is from an overflow

    def _estimate_log_unclipped_mass(self, means: np.ndarray) -> np.ndarray | float:
        """Return the log fraction (N, 1) of the samples that no bound clips."""
        low, high = self._space.bounds[:, ~self._is_circular]
        if np.isinf([low, high]).all() or (samples := self._density.sample_targets()) is None:
            return 0.0
        raw_samples = samples.numpy()
        moved_samples = means + self._sample_scale * (raw_samples - means + self._target_shift)
        values = np.stack([raw_samples, moved_samples])[..., ~self._is_circular]
        is_unclipped = ((low < values) & (values < high)).all(axis=(0, -1))
        unclipped_count = is_unclipped.sum(axis=1, keepdims=True)
        return np.log(np.maximum(unclipped_count, 1) / is_unclipped.shape[1])
