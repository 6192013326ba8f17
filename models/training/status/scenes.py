"""The ordinary and the unusual scenes that a `SceneClassifier` learns to tell apart."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import Generator

from vlip.models.core.problem import (
    OUT_OF_RANGE,
    PRESENT,
    SCENE_ANOMALIES,
    LabelledSequence,
    Problem,
    flag_anomaly,
)
from vlip.models.core.task import Task
from vlip.models.data.pairs import Pairs
from vlip.models.training.data_generators import (
    DataGenerator,
    SequenceSampler,
    build_simulator_generator,
)
from vlip.models.training.status.extrapolation import Extrapolator
from vlip.models.utils.sampling import sample_log_uniform

# Each source's fraction of the rows, before these are normalised. An anomaly is rare, so that a
# frame that could be either stays ordinary.
ORDINARY_WEIGHT = 1.0
UNUSUAL_WEIGHT = 1.0
OUT_OF_RANGE_WEIGHT = 0.3
MARGIN_WEIGHT = 0.15
EMPTY_WEIGHT = 0.3

MAX_EXTRAPOLATED_TARGET_COUNT = 16
# With a larger margin, the poses are too few to extrapolate from without a simulator.
MAX_LEARNED_RANGE_MARGIN = 0.01
EXCESS_RANGE = (0.1, 1.5)  # beyond an edge of the prior, relative to its width; log-uniform


@dataclass(frozen=True)
class SceneSource:
    """Samples sequences of one kind.

    Attributes:
        sample: It may return no sequence, if a simulator is undefined for the targets.
        weight: Its relative number of rows.
        labels: The labels whose positive or, for `PRESENT`, negative examples it has.
        accepts_accurate_poses: Whether a row whose pose is inferred well counts as in range.
    """

    sample: SequenceSampler
    weight: float
    labels: tuple[str, ...] = ()
    accepts_accurate_poses: bool = False


def list_scene_sources(
    problem: Problem, generator: DataGenerator | None, pairs: Pairs | None, range_margin: float
) -> list[SceneSource]:
    """Return the sources, or none if there is no example of an unusual scene.

    Where the unusual scenes are simulated, ordinary ones come from the same simulator too.
    Otherwise the classifier could learn the simulator's defects in place of the scenes. A target is
    ordinary up to `range_margin` beyond the prior's range, relative to its width.
    """
    has_precise_forward_model = (
        generator and generator.simulate and range_margin < MAX_LEARNED_RANGE_MARGIN
    )
    sources = []
    ordinary_samplers: list[SequenceSampler] = []
    if problem.sample_scene and problem.sample_high_fidelity:
        labels = (PRESENT, *SCENE_ANOMALIES)
        sources.append(SceneSource(_wrap(problem.sample_scene), UNUSUAL_WEIGHT, labels))
        ordinary_samplers.append(_wrap(problem.sample_high_fidelity))
    elif _can_extrapolate(problem) and (problem.simulator or has_precise_forward_model):
        if generator is None or generator.simulate is None:
            generator = build_simulator_generator(problem)
        sources += _list_range_sources(problem, generator, range_margin)
        if sources:
            ordinary_samplers.append(generator.exclude_edge_cases())
    if problem.empty_frames:
        sources.append(SceneSource(partial(_sample_empty, problem), EMPTY_WEIGHT, (PRESENT,)))
        if generator and not ordinary_samplers and not pairs:
            ordinary_samplers.append(generator.exclude_edge_cases())
    if not sources:
        return []
    if pairs:
        ordinary_samplers.append(lambda rng: [pairs.sample_chunk(rng)])
    weight = ORDINARY_WEIGHT / len(ordinary_samplers)
    return [*(SceneSource(sample, weight) for sample in ordinary_samplers), *sources]


def _wrap(sample: Callable[[Generator], LabelledSequence]) -> SequenceSampler:
    return lambda rng: [sample(rng)]


def _sample_empty(problem: Problem, rng: Generator) -> list[LabelledSequence]:
    frames = problem.empty_frames[int(rng.integers(len(problem.empty_frames)))]
    targets = np.full((len(frames), len(problem.spec.space)), np.nan, np.float32)
    return [LabelledSequence(frames, targets, np.zeros(len(frames), bool))]


def _can_extrapolate(problem: Problem) -> bool:
    spec = problem.spec
    return (
        spec.task is Task.REGRESSION
        and len(spec.space) <= MAX_EXTRAPOLATED_TARGET_COUNT
        and not (spec.space.directions or problem.sample_edge_case)
        and problem.prior is not None
    )


def _list_range_sources(
    problem: Problem, generator: DataGenerator, margin: float
) -> list[SceneSource]:
    """Return ordinary frames within `margin` of the prior's range, and frames far beyond it."""
    extrapolator = Extrapolator(problem, generator)
    if not extrapolator.target_indices:
        return []

    def sample_within_margin(rng: Generator) -> list[LabelledSequence]:
        return extrapolator.sample(lambda count: rng.uniform(0, margin, count), rng, True)

    def sample_out_of_range(rng: Generator) -> list[LabelledSequence]:
        sequences = extrapolator.sample(
            lambda count: margin + sample_log_uniform(rng, EXCESS_RANGE, count), rng, False
        )
        return [flag_anomaly(sequence, OUT_OF_RANGE) for sequence in sequences]

    return [
        SceneSource(sample_within_margin, MARGIN_WEIGHT),
        SceneSource(
            sample_out_of_range, OUT_OF_RANGE_WEIGHT, (OUT_OF_RANGE,), accepts_accurate_poses=True
        ),
    ]
