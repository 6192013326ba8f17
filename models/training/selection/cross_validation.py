"""Cross-validation, for pairs that are too few, or from too few groups, to hold any out.

Each fold's model is scored on its held-out pairs, and those scores calibrate a final model that
trains on all the pairs. The final model has more training data, so its intervals are conservative.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np

from vlip.calibration.conformal import HeldOutScores
from vlip.models.calibrate import concatenate_held_out_scores, measure_held_out_scores
from vlip.models.core.problem import ModelSpec
from vlip.models.core.task import Task
from vlip.models.data.pairs import Pairs
from vlip.models.data.splitting import DataSplit
from vlip.models.deployment.graph_runner import GraphRunner, RunnerFactory
from vlip.models.export import EagerRunner, compute_probe_step, export_graph
from vlip.models.training.hyperparameters import Hyperparameters
from vlip.models.training.methods import SMALL_DATASET_POSE_COUNT
from vlip.models.training.selection.labelled_rows import supports_baselines
from vlip.models.training.tasks import TASK_CONFIGS
from vlip.models.training.trainer import Trainer

MAX_FOLD_COUNT = 5
MAX_TIME_SERIES_FOLD_COUNT = 2  # they take longer to train
POSE_FOLD_COUNT = 4  # where the pairs are split by pose, and not by group
TRIAL_FOLD_COUNT = 2  # the folds after which cross-validation may prove unnecessary
GROUP_COUNT_RANGE = range(3, 13)  # group counts for which the method `pairs` is cross-validated
POSE_COUNT_RANGE = range(20, SMALL_DATASET_POSE_COUNT + 1)  # likewise for the method `vici`
FINAL_FIT_NAME = "all pairs"
MAX_FOLD_STEP_COUNT = 4000  # for the method `pairs`
NEARLY_COMPLETE_FRACTION = 0.9  # of `MAX_FOLD_STEP_COUNT`
SINGLE_FOLD_STEP_DIVISOR = 4
MIN_SINGLE_FOLD_STEP_COUNT = 300
MAX_SCORED_ROW_COUNT = 1500  # for each fold, so that the groups have about equal weight


class TrainerFactory(Protocol):
    """Builds a trainer."""

    def __call__(
        self,
        method: str,
        data_split: DataSplit | None,
        fold_name: str,
        *,
        input_indices: tuple[int, ...] = (),
    ) -> Trainer:
        """`fold_name` is "" outside cross-validation. `input_indices` is the architecture's."""


class CrossValidation(NamedTuple):
    """The trainer of all the pairs, and those of the folds. All have finished training."""

    final_trainer: Trainer
    fold_trainers: list[Trainer]


def measure_fold_scores(trainers: Sequence[Trainer]) -> tuple[HeldOutScores, Pairs]:
    """Return the held-out scores of all the `trainers`, with the pairs that they are from."""
    scored_pairs = [select_scored_pairs(trainer) for trainer in trainers]
    scores = concatenate_held_out_scores(map(_score_fold, trainers, scored_pairs))
    row_indices = np.sort(np.concatenate([pairs.row_indices for pairs in scored_pairs]))
    return scores, replace(scored_pairs[0], row_indices=row_indices)


def build_folds(spec: ModelSpec, pairs: Pairs, methods: Sequence[str]) -> list[DataSplit]:
    """Return the cross-validation folds, or an empty list if one hold-out split should be used.

    A fold's held-out pairs serve for both validation and calibration.
    """
    is_time_series = spec.task is not Task.CLASSIFICATION and spec.history_length > 1
    if is_time_series and not (supports_baselines(spec) and methods == ["pairs"]):
        return []
    if spec.task is not Task.CLASSIFICATION and len(pairs.select_labelled()) < len(pairs):
        return []
    fold_indices = _assign_folds(pairs, methods)
    if fold_indices is None:
        return []
    folds = []
    for fold_index in range(fold_indices.max() + 1):
        is_held_out = fold_indices == fold_index
        held_out_pairs = pairs.select_rows(is_held_out)
        folds.append(DataSplit(pairs.select_rows(~is_held_out), held_out_pairs, held_out_pairs))
    if min(len(fold.training) for fold in folds) < len(pairs) / 2:
        return []
    if TASK_CONFIGS[spec.task].uses_single_fold:
        return [max(folds, key=lambda fold: len(fold.calibration))]
    return folds[:MAX_TIME_SERIES_FOLD_COUNT] if is_time_series else folds


def format_fold_name(fold_index: int, fold_count: int) -> str:
    """Return the name of a fold, for progress reports and checkpoints."""
    return f"fold {fold_index + 1} of {fold_count}"


def cross_validate(
    first_trainer: Trainer, pairs: Pairs, folds: Sequence[DataSplit], create_trainer: TrainerFactory
) -> CrossValidation | None:
    """Train on the other folds as the finished `first_trainer` did, and then on all the pairs.

    Returns None if the first folds train almost to `MAX_FOLD_STEP_COUNT`: the groups are then
    similar enough for one hold-out split.
    """
    method = first_trainer.method
    input_indices = first_trainer.network.architecture.input_indices
    create_trainer = partial(create_trainer, input_indices=input_indices)
    task = first_trainer.network.spec.task
    stops_early = method == "pairs" and not TASK_CONFIGS[task].uses_single_fold
    trainers = [first_trainer]
    for fold in folds[1:]:
        trainer = create_trainer(method, fold, format_fold_name(len(trainers), len(folds)))
        trainer.train()
        trainers.append(trainer)
        if stops_early and len(trainers) == TRIAL_FOLD_COUNT:
            min_step_count = min(trainer.step_count for trainer in trainers)
            if min_step_count > NEARLY_COMPLETE_FRACTION * MAX_FOLD_STEP_COUNT:
                return None

    final_trainer = create_trainer(method, DataSplit.from_training(pairs), FINAL_FIT_NAME)
    if stops_early:
        mean_step_count = np.mean([trainer.step_count for trainer in trainers])
        final_trainer.set_stop_step(max(round(mean_step_count), 1))
    final_trainer.train()
    return CrossValidation(final_trainer, trainers)


def select_scored_pairs(trainer: Trainer) -> Pairs:
    """Return those of a fold's held-out pairs that calibration uses."""
    assert trainer.data_split is not None
    row_count = MAX_SCORED_ROW_COUNT * trainer.network.spec.history_length
    return trainer.data_split.calibration.sample_subset(row_count)


def adjust_hyperparameters_for_fold(
    hyperparameters: Hyperparameters, task: Task, method: str, fold_name: str
) -> Hyperparameters:
    """Return the hyperparameters of one fold, or of the final fit if that is `fold_name`."""
    stage = hyperparameters.stage
    if TASK_CONFIGS[task].uses_single_fold:
        if fold_name == FINAL_FIT_NAME:
            return hyperparameters
        min_step_count = min(stage.step_count, MIN_SINGLE_FOLD_STEP_COUNT)
        step_count = max(stage.step_count // SINGLE_FOLD_STEP_DIVISOR, min_step_count)
        return replace(hyperparameters, stage=replace(stage, step_count=step_count))
    if method != "pairs":
        return hyperparameters
    # A network soon becomes overconfident on the training groups. Calibration corrects the scale
    # but not the mean, so early stopping monitors the mean.
    architecture = hyperparameters.architecture
    if not architecture.input_indices:  # those were selected for their density in new groups
        architecture = replace(architecture, dropout=0.2, validates_on_mean=True)
    stage = replace(
        stage, step_count=min(stage.step_count, MAX_FOLD_STEP_COUNT), validation_interval=50
    )
    return replace(hyperparameters, architecture=architecture, stage=stage)


def _assign_folds(pairs: Pairs, methods: Sequence[str]) -> np.ndarray | None:
    """Return the fold in which each pair is held out, or None to skip cross-validation."""
    if pairs.group_ids is None:
        group_indices = np.zeros(len(pairs), int)
    else:
        group_indices = np.unique_inverse(pairs.group_ids[pairs.row_indices]).inverse_indices
    group_count = int(group_indices.max()) + 1
    if methods == ["pairs"] and group_count in GROUP_COUNT_RANGE:
        return group_indices % MAX_FOLD_COUNT
    if methods == ["vici"] and pairs.sequence_count in POSE_COUNT_RANGE:
        if group_count > 1:
            return group_indices % MAX_FOLD_COUNT
        return pairs.sequence_indices % POSE_FOLD_COUNT
    return None


def _score_fold(trainer: Trainer, held_out_pairs: Pairs) -> HeldOutScores:
    network = trainer.network
    probe = compute_probe_step(network, trainer.example_frames)
    runner_factory: RunnerFactory
    if len(held_out_pairs) > MAX_SCORED_ROW_COUNT:  # enough frames to amortise the export
        graph, _ = export_graph(network, probe)
        runner_factory = partial(GraphRunner, graph, probe)
    else:
        runner_factory = partial(EagerRunner, network, probe)
    total_frame_count = MAX_FOLD_COUNT * len(held_out_pairs)
    return measure_held_out_scores(
        network.spec, runner_factory, held_out_pairs.iterate_chunks(), total_frame_count
    )
