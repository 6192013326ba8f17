"""Simulating frames in which one target is beyond the range of the prior."""

import copy
import math
import warnings
from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from vlip.models.core.problem import LabelledSequence, Problem
from vlip.models.core.simulator import SimulatorError
from vlip.models.training.data_generators import DataGenerator

MIN_DISTINCT_VALUE_COUNT = 13  # a target with fewer values may be undefined between them
RANGE_SAMPLE_COUNT = 4096
SERIES_MOTION_FRACTION = 0.05  # of its motion, that a target out of range keeps
MAX_INDEPENDENT_ROW_COUNT = 48  # in one call, so that the calls cover every side of every target
NOISE_SAMPLE_COUNT = 2  # sequences for each set of targets
SLOPE_STEP = 0.15  # relative to a target's range
MAX_BEYOND_MARGIN_FRACTION = 0.005  # of new poses
MAX_RANGE_MARGIN = 0.1


def compute_range_margin(unit_count: int, target_count: int) -> float:
    """Return how far new poses may lie beyond the range of `unit_count` ones, relative to it.

    Of uniform poses, a fraction exp(-margin · n) / n lies beyond each side of n earlier ones.
    """
    ratio = 2 * target_count / (MAX_BEYOND_MARGIN_FRACTION * unit_count)
    return min(max(math.log(ratio), 0) / unit_count, MAX_RANGE_MARGIN)


class Extrapolator:
    """Moves one target of the prior's samples beyond an edge, and simulates their frames.

    Attributes:
        target_indices: The targets that can be moved.
    """

    def __init__(self, problem: Problem, generator: DataGenerator) -> None:
        assert problem.prior is not None and generator.simulate is not None
        self._prior = problem.prior
        self._simulate = generator.simulate
        self._bounds = problem.spec.space.bounds
        self._is_series = problem.spec.history_length > 1
        self._has_simulator = problem.simulator is not None
        rng = np.random.default_rng(0)
        examples = self._prior(rng)
        while len(examples) < RANGE_SAMPLE_COUNT:
            examples = np.concatenate([examples, self._prior(rng)])
        self._edges = np.stack([examples.min(0), examples.max(0)])
        self.target_indices = [
            index
            for index, values in enumerate(examples.T)
            if index not in problem.spec.space.circular_indices
            and len(np.unique(values)) >= MIN_DISTINCT_VALUE_COUNT
        ]

    def sample(
        self, sample_excess: Callable[[int], np.ndarray], rng: Generator, is_bounded: bool
    ) -> list[LabelledSequence]:
        """Return sequences for one side of one target, or none if the simulator fails there.

        Args:
            sample_excess: Maps a count to distances beyond the edge, relative to the range.
            rng: The source of all other randomness.
            is_bounded: Whether to keep the targets within their bounds.
        """
        targets = self._prior(rng)[: None if self._is_series else MAX_INDEPENDENT_ROW_COUNT].copy()
        index = rng.choice(self.target_indices)
        side = rng.integers(2)
        edge, opposite_edge = self._edges[side, index], self._edges[1 - side, index]
        motion = SERIES_MOTION_FRACTION * (targets[:, index] - edge) if self._is_series else 0
        excess = sample_excess(1 if self._is_series else len(targets))
        targets[:, index] = edge + motion
        direction = np.eye(targets.shape[1], dtype=targets.dtype)[index] * (edge - opposite_edge)
        try:
            with warnings.catch_warnings(action="ignore"):
                if is_bounded or self._has_simulator:
                    targets += excess[:, None] * direction
                    targets = targets.clip(*self._bounds) if is_bounded else targets
                    sequences = self._simulate(targets, rng)[:NOISE_SAMPLE_COUNT]
                else:
                    sequences = self._extrapolate_linearly(targets, direction, excess, rng)
        except SimulatorError:
            return []
        return [sequence for sequence in sequences if np.isfinite(sequence.frames).all()]

    def _extrapolate_linearly(
        self, targets: np.ndarray, direction: np.ndarray, excess: np.ndarray, rng: Generator
    ) -> list[LabelledSequence]:
        """Continue the frames' slope at the edge, since a Gaussian process reverts to its mean."""
        # A copy of the generator gives the same noise, which then cancels in the difference.
        inner_sequences = self._simulate(targets - SLOPE_STEP * direction, copy.deepcopy(rng))
        edge_sequences = self._simulate(targets, rng)[:NOISE_SAMPLE_COUNT]
        sequences = []
        for edge, inner in zip(edge_sequences, inner_sequences, strict=False):
            step_counts = np.resize(excess / SLOPE_STEP, len(edge.frames)).astype(np.float32)
            changes = (step_counts * (edge.frames - inner.frames).T).T
            far_targets = edge.targets + np.outer(step_counts * SLOPE_STEP, direction)
            sequences.append(LabelledSequence.from_arrays(edge.frames + changes, far_targets))
        return sequences
