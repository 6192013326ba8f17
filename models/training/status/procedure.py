"""Giving a trained network its `StatusHead`."""

from dataclasses import replace

import numpy as np
import torch

from vlip.models.core.problem import PRESENT, SCENE_ANOMALIES, LabelledSequence, ModelSpec
from vlip.models.core.task import Task
from vlip.models.data.pairs import Pairs
from vlip.models.data.splitting import find_coarsest_units, find_unit_indices
from vlip.models.networks.batch import Batch
from vlip.models.networks.status.head import StatusHead
from vlip.models.training.batches import CALIBRATION_RNG_STREAM
from vlip.models.training.status.classification import (
    MAX_TEST_ROW_COUNT,
    limit_false_alarms,
    sample_rows,
    train_scene_classifier,
)
from vlip.models.training.status.extrapolation import compute_range_margin
from vlip.models.training.status.scenes import list_scene_sources
from vlip.models.training.status.support import OrdinaryRows, fit_support
from vlip.models.training.trainer import Trainer

# The classifier's steps, relative to the network's. A built-in sensor has more kinds of scenes.
STEP_FRACTION = 0.5
SENSOR_STEP_FRACTION = 1.5
MIN_STEP_COUNT = 100
MIN_RECORDED_STEP_COUNT = 600  # early stopping may have ended the network's training much sooner
TEST_ROWS_PER_STEP = 4
MAX_SIMULATED_ROW_COUNT = 30_000
MAX_RESIDUAL_COUNT = 512
MAX_FALSE_ALARM_RATE = 0.006  # for each label
# A forward model's frames include its own error, so they are harder than recorded ones.
MAX_GENERATED_FALSE_ALARM_RATE = 0.02
TEST_UNIT_STRIDE = 4  # one unit of the pairs in this many measures the false alarms


def add_status_head(trainer: Trainer) -> None:
    """Fit a head to the network of `trainer`, whose posterior is final, if one applies.

    What the head of an initial network knew is kept.
    """
    previous = trainer.initial_status_head
    network = trainer.network
    spec = network.spec
    if spec.anomalies or spec.task not in (Task.REGRESSION, Task.SILHOUETTE, Task.IMAGE):
        return
    pairs = trainer.all_pairs
    training_pairs, test_pairs = _split_pairs(spec, pairs) if pairs else (None, None)
    range_margin = 0.0
    if pairs:
        unit_count = len(np.unique(find_unit_indices(pairs, spec.history_length)))
        range_margin = compute_range_margin(unit_count, len(spec.space))
    sources = list_scene_sources(
        trainer.problem, trainer.data_generator, training_pairs, range_margin
    )
    labels = {label for source in sources for label in source.labels}
    scene_labels = tuple(label for label in (PRESENT, *SCENE_ANOMALIES) if label in labels)
    if previous is not None and not sources:
        scene_labels = previous.scene_labels
    # A built-in sensor's simulator covers far more than its few examples here would.
    has_support = spec.task is Task.REGRESSION and trainer.method not in ("device", "init")
    if trainer.method == "init":
        has_support = previous is not None and previous.support is not None
    if trainer.problem.sample_edge_case or not (scene_labels or has_support):
        return

    torch.manual_seed(trainer.run_context.seed)
    residual_count = previous.residual_count if previous is not None and not sources else 0
    if any(source.accepts_accurate_poses for source in sources):
        residual_count = _count_residuals(trainer)
    architecture = replace(
        network.architecture,
        scene_labels=scene_labels,
        has_support=has_support,
        status_residual_count=residual_count,
    )
    head = StatusHead(spec, architecture, network.front_end).eval()
    if sources:
        step_count = _choose_step_count(trainer)
        train_scene_classifier(network, head, sources, step_count, trainer.run_context)
    elif previous is not None:
        head.classifier = previous.classifier
    if head.classifier is not None and test_pairs:
        sequences = test_pairs.sample_subset(MAX_TEST_ROW_COUNT).iterate_chunks()
        limit_false_alarms(network, head, sequences, MAX_FALSE_ALARM_RATE)
    if sources:  # the first one is ordinary, and is simulated if any is
        rng = np.random.default_rng([trainer.run_context.seed, CALIBRATION_RNG_STREAM])
        row_count = min(TEST_ROWS_PER_STEP * _choose_step_count(trainer), MAX_SIMULATED_ROW_COUNT)
        rate = MAX_GENERATED_FALSE_ALARM_RATE if trainer.method == "vici" else MAX_FALSE_ALARM_RATE
        limit_false_alarms(network, head, sample_rows(sources[0], row_count, rng), rate)
    if head.support is not None:
        rows = _read_ordinary_rows(trainer, pairs)
        fit_support(
            head.support, rows, spec.space, range_margin, previous.support if previous else None
        )
    network.attach_status_head(head, architecture)


@torch.no_grad()
def _count_residuals(trainer: Trainer) -> int:
    """Return how many residuals the classifier reads. They show a pose that is stuck at a bound."""
    _, prediction = trainer.network.score_batch(trainer.build_batch(trainer.examples[:1]))
    if prediction.residuals is None or prediction.residuals.shape[1] > MAX_RESIDUAL_COUNT:
        return 0
    return prediction.residuals.shape[1]


def _choose_step_count(trainer: Trainer) -> int:
    fraction = SENSOR_STEP_FRACTION if trainer.problem.sample_scene else STEP_FRACTION
    min_count = MIN_RECORDED_STEP_COUNT if trainer.problem.empty_frames else MIN_STEP_COUNT
    return max(round(fraction * trainer.step_count), min_count)


def _split_pairs(spec: ModelSpec, pairs: Pairs) -> tuple[Pairs, Pairs]:
    is_test = find_unit_indices(pairs, spec.history_length) % TEST_UNIT_STRIDE == 1
    return pairs.select_rows(~is_test), pairs.select_rows(is_test)


@torch.no_grad()
def _read_ordinary_rows(trainer: Trainer, pairs: Pairs | None) -> OrdinaryRows:
    """Return a subset of `pairs`, and generated frames, since a prior may be wider than they."""
    spec = trainer.network.spec
    batches = []
    unit_indices = []
    examples = trainer.examples
    if trainer.data_generator:
        for sequence in examples:
            batches.append(trainer.build_batch([sequence]))
            # The sequences of one call share their targets, so rows with equal targets are a unit.
            keys = sequence.targets if spec.history_length == 1 else sequence.targets[:1]
            hashes = [-1 - abs(hash(tuple(row.tolist()))) for row in keys]
            unit_indices.append(np.resize(hashes, len(sequence.targets)))
    if pairs:
        subset = pairs.sample_subset().sample_subset(MAX_TEST_ROW_COUNT)
        examples = list(subset.iterate_chunks())
        batches.append(trainer.build_batch(examples))
        unit_indices.append(find_coarsest_units(subset, spec.history_length))
    batch = Batch.concatenate(batches)
    features, prediction = trainer.network.score_batch(batch)
    target_count = len(spec.space)
    units = torch.tensor(np.concatenate(unit_indices))
    return OrdinaryRows(
        features=features,
        targets=batch.targets,
        mean=prediction.get_unclipped_mean(),
        scale=prediction.scores.scale[:, :target_count],
        unit_indices=units,
        is_recorded=units >= 0,
        frames=torch.tensor(spec.frame_spec.to_real(LabelledSequence.concatenate(examples).frames)),
    )
