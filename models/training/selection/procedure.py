"""The order of a fit: its folds or its hold-out split, then the baselines, then packaging."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from vlip.models.core.problem import Problem
from vlip.models.data.pairs import Pairs
from vlip.models.data.splitting import DataSplit, find_unit_indices
from vlip.models.deployment.model_file import Model
from vlip.models.networks.estimators.classifier import Classifier
from vlip.models.networks.estimators.inverse_model import InverseModel
from vlip.models.training.packaging import package_model
from vlip.models.training.selection.class_stacking import apply_class_blend, blend_classifier
from vlip.models.training.selection.cross_validation import (
    FINAL_FIT_NAME,
    TrainerFactory,
    build_folds,
    cross_validate,
    format_fold_name,
    measure_fold_scores,
    select_scored_pairs,
)
from vlip.models.training.selection.input_selection import measure_information, select_inputs
from vlip.models.training.selection.labelled_rows import supports_baselines
from vlip.models.training.selection.representation import have_distinct_groups
from vlip.models.training.selection.stacking import STAGE_NAME, HoldOut, Member, add_baselines
from vlip.models.training.trainer import Trainer

METHODS_WITH_BASELINES = ("pairs", "vici", "mixed", "init")
NEAR_UNIT_STRIDE = 10  # one training unit in this many tests a model on the groups that it knows
MIN_NEAR_UNIT_COUNT = 5
# The baselines are tested on parts of the calibration set, so that they lack few of the pairs.
MAX_PART_FRACTION = 0.12
MAX_PART_COUNT = 3
# A forward model is fitted again to all the pairs if they are this many times its training pairs.
# The network then trains on it for as long as it did on the first.
MIN_SECOND_STAGE_PAIR_RATIO = 1.25
FIRST_STAGE_FRACTION = 0.5


@dataclass(frozen=True, kw_only=True)
class Procedure:
    """Trains with one of `methods`, and returns the calibrated model.

    Attributes:
        problem: The problem as the user gave it, with no prior from the pairs.
        pairs: All the pairs, if there are any.
        methods: The candidates. If there are several, the validation error decides.
        create_trainer: Builds the trainer of a method and a split.
        inherited_members: The baselines of the model that the method `init` starts from.
    """

    problem: Problem
    pairs: Pairs | None
    methods: list[str]
    create_trainer: TrainerFactory
    inherited_members: Sequence[Member] = ()

    def run(self, data_split: DataSplit | None) -> Model:
        """Cross-validate where that is needed, and otherwise use `data_split`."""
        if self.pairs is None or data_split is None:
            return package_model(self._train_best_method(None))
        spec = self.problem.spec
        folds = build_folds(spec, self.pairs, self.methods)
        has_distinct_groups = False
        if supports_baselines(spec) and self.methods == ["pairs"]:
            has_distinct_groups = have_distinct_groups(spec, self.pairs)
            if not has_distinct_groups:
                folds = []
        model = self._run_folds(self.pairs, folds, has_distinct_groups) if folds else None
        return model or self._run_hold_out(self.pairs, data_split, has_distinct_groups)

    def _run_folds(
        self, pairs: Pairs, folds: Sequence[DataSplit], has_distinct_groups: bool
    ) -> Model | None:
        splits = [self._withhold_near_pairs(fold, has_distinct_groups) for fold in folds]
        folds = [fold for fold, _ in splits]
        fold_name = format_fold_name(0, len(folds))
        first_trainer = self.create_trainer(self.methods[0], folds[0], fold_name)
        first_trainer.train()
        if has_distinct_groups:
            first_trainer = self._try_selected_inputs(first_trainer, fold_name)
        result = cross_validate(first_trainer, pairs, folds, self.create_trainer)
        if result is None:
            return None
        if isinstance(result.final_trainer.network, Classifier):
            errors = _add_class_baselines(result.fold_trainers[0], result.final_trainer)
            scores = measure_fold_scores(result.fold_trainers)
            return _record_errors(package_model(result.final_trainer, scores), errors)
        hold_outs = [
            HoldOut(trainer.network, fold.training, select_scored_pairs(trainer), near_pairs)
            for trainer, (fold, near_pairs) in zip(result.fold_trainers, splits, strict=True)
            if isinstance(trainer.network, InverseModel)
        ]
        model = self._package_with_baselines(result.final_trainer, pairs, hold_outs)
        return model or package_model(
            result.final_trainer, measure_fold_scores(result.fold_trainers)
        )

    def _run_hold_out(
        self, pairs: Pairs, data_split: DataSplit, has_distinct_groups: bool
    ) -> Model:
        data_split, near_pairs = self._withhold_near_pairs(data_split, has_distinct_groups)
        trainer = self._train_best_method(data_split)
        if has_distinct_groups:
            trainer = self._try_selected_inputs(trainer, "")
        if isinstance(trainer.network, Classifier):
            errors = _add_class_baselines(trainer)
            return _record_errors(package_model(trainer), errors)
        hold_outs = []
        if isinstance(trainer.network, InverseModel):
            for index, part in enumerate(self._split_calibration_pairs(pairs, data_split)):
                is_training = ~np.isin(pairs.row_indices, part.row_indices)
                if near_pairs:
                    is_training &= ~np.isin(pairs.row_indices, near_pairs.row_indices)
                training_pairs = pairs.select_rows(is_training)
                near = None if index else near_pairs
                hold_outs.append(HoldOut(trainer.network, training_pairs, part, near))
        if not self._has_second_stage(trainer):
            return self._package_with_baselines(trainer, pairs, hold_outs) or package_model(trainer)
        final_trainer = trainer.continue_on(pairs, FINAL_FIT_NAME)
        final_trainer.train()
        model = self._package_with_baselines(final_trainer, pairs, hold_outs)
        return model or package_model(final_trainer, measure_fold_scores([trainer]))

    def _has_second_stage(self, trainer: Trainer) -> bool:
        """Return whether the held-out pairs would add much to the trainer's forward model."""
        if self.pairs is None or trainer.data_split is None or trainer.data_generator is None:
            return False
        # The few scores of static poses are conservative already, and would be more so.
        if self.pairs.has_static_poses or len(self.pairs.select_labelled()) < len(self.pairs):
            return False
        usable_count = min(len(self.pairs), trainer.data_generator.max_pair_count)
        return usable_count >= MIN_SECOND_STAGE_PAIR_RATIO * len(trainer.data_split.training)

    def _try_selected_inputs(self, trainer: Trainer, fold_name: str) -> Trainer:
        """Return a trainer whose network reads a few features, if that suits new groups better."""
        network = trainer.network
        assert trainer.data_split is not None
        training_pairs, validation_pairs, _ = trainer.data_split
        if type(network) is not InverseModel or network.linear_baseline or not validation_pairs:
            return trainer
        indices = select_inputs(network, training_pairs, validation_pairs)
        if not indices:
            return trainer
        alternative = self.create_trainer(
            trainer.method, trainer.data_split, fold_name, input_indices=indices
        )
        alternative.train()
        assert isinstance(alternative.network, InverseModel)
        gain = measure_information(alternative.network, training_pairs, validation_pairs)
        gain -= measure_information(network, training_pairs, validation_pairs)
        return alternative if gain.mean() > 0 else trainer

    def _train_best_method(self, data_split: DataSplit | None) -> Trainer:
        trainers = []
        for method in self.methods:
            trainer = self.create_trainer(method, data_split, "")
            if self._has_second_stage(trainer):
                trainer.scale_step_count(FIRST_STAGE_FRACTION)
            trainer.train()
            trainers.append(trainer)
        if len(trainers) == 1:
            return trainers[0]
        return min(trainers, key=Trainer.compute_validation_error)

    def _package_with_baselines(
        self, trainer: Trainer, pairs: Pairs, hold_outs: Sequence[HoldOut]
    ) -> Model | None:
        """Return None if baselines do not apply to the trainer's network or to its pairs."""
        network = trainer.network
        if not (
            type(network) is InverseModel  # a subclass may sample without its mean
            and supports_baselines(network.spec)
            and trainer.method in METHODS_WITH_BASELINES
        ):
            return None
        result = add_baselines(
            network,
            pairs,
            hold_outs,
            trainer.run_context.progress,
            has_wider_prior=self.problem.prior is not None and trainer.method != "pairs",
            inherited_members=self.inherited_members,
        )
        if result is None:
            return None
        return _record_errors(package_model(trainer, (result.scores, result.pairs)), result.errors)

    def _withhold_near_pairs(
        self, data_split: DataSplit, has_distinct_groups: bool
    ) -> tuple[DataSplit, Pairs | None]:
        """Return the split without some units of its training groups, and those units' pairs."""
        training_pairs = data_split.training
        unit_indices = find_unit_indices(training_pairs, self.problem.spec.history_length)
        unit_count = int(unit_indices[-1]) + 1
        if not has_distinct_groups or unit_count < NEAR_UNIT_STRIDE * MIN_NEAR_UNIT_COUNT:
            return data_split, None
        is_near = np.random.default_rng(0).permutation(unit_count) % NEAR_UNIT_STRIDE == 0
        is_near = is_near[unit_indices]
        remaining_split = data_split._replace(training=training_pairs.select_rows(~is_near))
        return remaining_split, training_pairs.select_rows(is_near)

    def _split_calibration_pairs(self, pairs: Pairs, data_split: DataSplit) -> list[Pairs]:
        """Return parts of the calibration set that are as independent of each other as it is."""
        calibration_pairs = data_split.calibration
        unit_indices = calibration_pairs.sequence_indices
        if pairs.group_ids is not None:
            group_ids = pairs.group_ids[calibration_pairs.row_indices]
            if not np.isin(group_ids, pairs.group_ids[data_split.training.row_indices]).any():
                unit_indices = np.unique_inverse(group_ids).inverse_indices
        part_count = math.ceil(len(calibration_pairs) / len(pairs) / MAX_PART_FRACTION)
        part_indices = unit_indices % min(part_count, MAX_PART_COUNT)
        return [
            calibration_pairs.select_rows(part_indices == index)
            for index in np.unique(part_indices)
        ]


def _add_class_baselines(
    trainer: Trainer, final_trainer: Trainer | None = None
) -> dict[str, float]:
    """Blend the classifiers as the held-out pairs of `trainer` favour, and return the errors."""
    assert isinstance(trainer.network, Classifier) and trainer.data_split is not None
    progress = (final_trainer or trainer).run_context.progress
    progress(STAGE_NAME, 0, 1)
    training_pairs, _, held_out_pairs = trainer.data_split
    blend = blend_classifier(trainer.network, training_pairs, held_out_pairs)
    if blend and final_trainer:
        assert isinstance(final_trainer.network, Classifier) and final_trainer.data_split
        apply_class_blend(final_trainer.network, final_trainer.data_split.training, blend)
    progress(STAGE_NAME, 1, 1)
    return blend.errors if blend else {}


def _record_errors(model: Model, errors: dict[str, float]) -> Model:
    return replace(model, training_metadata={**model.training_metadata, "held_out_errors": errors})
