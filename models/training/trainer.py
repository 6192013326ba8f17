"""Trains one inverse model with one method."""

import copy
import math
from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from numpy.random import Generator

from vlip.models.core.problem import LabelledSequence, ModelSpec, Problem
from vlip.models.data.pairs import Pairs
from vlip.models.data.splitting import DataSplit, estimate_correlation_length
from vlip.models.factory import build_network
from vlip.models.networks.batch import Batch, extract_sequence_features
from vlip.models.networks.estimators.network import Network
from vlip.models.training.augmentation import SequenceAugmenter
from vlip.models.training.batches import (
    BatchIteratorFactory,
    ChunkSampler,
    RecurrentWindowBatcher,
    WindowBatcher,
    build_sequence_batch,
    iterate_concatenated_batches,
)
from vlip.models.training.data_generators import (
    DataGenerator,
    SequenceSampler,
    build_data_generator,
    build_device_generator,
)
from vlip.models.training.hyperparameters import Hyperparameters
from vlip.models.training.loop import (
    RunContext,
    TrainingStage,
    compute_validation_error,
    train_network,
)
from vlip.models.training.tasks import TASK_CONFIGS
from vlip.models.utils.parallel import WorkerPool

MAX_IN_MEMORY_BYTES = 1 << 26  # a larger training set is read from its files in chunks
MAX_AUGMENTED_ELEMENT_COUNT = 1 << 29  # the feature values that augmentation holds in memory
POOL_BYTES_PER_ROW = 1 << 19  # the size of the pool of generated data, for each row of a batch
MIN_EXAMPLE_ROW_COUNT = 2048
FINE_TUNING_PAIR_THRESHOLD = 1000  # independent pairs
RECURRENT_WINDOW_FACTOR = 4  # the length of a training window, in history lengths


class Trainer:
    """Builds a network, fits its normalisation, and trains it when `train` is called.

    For the method `vici`, the constructor also trains the forward model. Training modifies an
    `initial_network` itself, and does not refit its normalisation.

    Attributes:
        problem: The problem, with the prior that training samples from.
        data_split: The recorded pairs, or None to train on simulations alone.
        method: A key of `methods.METHOD_DESCRIPTIONS`.
        hyperparameters: The structure of the network and the settings of its training.
        run_context: The seed, device, checkpoint and progress callback.
        workers: The processes that run `data_generator`.
        network: The inverse model.
        initial_status_head: The head that `initial_network` had, which training removes.
        step_count: The training steps that produced the network's weights.
        data_generator: The source of generated data, or None if `method` uses none.
        example_frames: One history of frames, as input for exporting the network.
    """

    def __init__(
        self,
        *,
        problem: Problem,
        data_split: DataSplit | None,
        method: str,
        hyperparameters: Hyperparameters,
        run_context: RunContext,
        workers: WorkerPool,
        initial_network: Network | None = None,
    ) -> None:
        self.problem = problem
        self.data_split = data_split
        self.method = method
        self.hyperparameters = hyperparameters
        self.run_context = run_context
        self.workers = workers
        self.step_count = 0

        torch.manual_seed(run_context.seed)
        self.network = initial_network or build_network(problem.spec, hyperparameters.architecture)
        self.initial_status_head = self.network.detach_status_head()
        self._batcher = _build_batcher(problem.spec, hyperparameters.batch_size, run_context.device)
        self.data_generator = build_data_generator(
            method, problem, data_split, run_context, hyperparameters.chunk_size
        )

        if initial_network is None:
            self._fit_normalisation(self.examples)
        example = next(data_split.training.iterate_chunks()) if data_split else self.examples[0]
        self.example_frames = example.frames[: problem.spec.history_length].copy()

    def train(self) -> None:
        """Train the network. For the method `vici`, this is algorithm 2 of the thesis."""
        spec = self.problem.spec
        stage = self.hyperparameters.stage
        if TASK_CONFIGS[spec.task].augments_sequences and spec.history_length > 1:
            self._run_stage(stage, self._build_augmented_batches())
        elif self.data_generator is None:
            validation_batch = self._build_validation_batch() if self._validation_pairs else None
            self._run_stage(stage, self._build_recorded_batches(), validation_batch)
        elif self.method in ("mixed", "init"):
            mixed_batches = partial(
                iterate_concatenated_batches,
                self._build_generated_batches(self.data_generator),
                self._build_recorded_batches(),
            )
            self._run_stage(stage, mixed_batches, self._build_validation_batch())
        else:
            self._run_stage(stage, self._build_generated_batches(self.data_generator))
            if self._needs_fine_tuning():
                self._fine_tune()

    def set_stop_step(self, stop_step: int) -> None:
        """End training at `stop_step`, without shortening the learning rate schedule."""
        stage = replace(self.hyperparameters.stage, stop_step=stop_step)
        self.hyperparameters = replace(self.hyperparameters, stage=stage)

    def scale_step_count(self, factor: float) -> None:
        """Multiply the length of training, and of its learning rate schedule, by `factor`."""
        stage = self.hyperparameters.stage
        stage = replace(stage, step_count=math.ceil(factor * stage.step_count))
        self.hyperparameters = replace(self.hyperparameters, stage=stage)

    def continue_on(self, pairs: Pairs, fold_name: str) -> "Trainer":
        """Return a trainer of all the `pairs`, which starts from a copy of the network."""
        trainer = Trainer(
            problem=self.problem,
            data_split=DataSplit.from_training(pairs),
            method=self.method,
            hyperparameters=self.hyperparameters,
            run_context=self.run_context.enter_fold(fold_name),
            workers=self.workers,
            initial_network=copy.deepcopy(self.network),
        )
        trainer.step_count = self.step_count
        return trainer

    def compute_validation_error(self) -> float:
        """Return the network's error on the validation pairs."""
        return compute_validation_error(self.network, self._build_validation_batch())

    def build_batch(self, sequences: Iterable[LabelledSequence]) -> Batch:
        """Apply the network's front end to `sequences`, and concatenate the results."""
        front_end = self.network.front_end
        return Batch.concatenate(
            build_sequence_batch(self.problem.spec, front_end, sequence) for sequence in sequences
        )

    @cached_property
    def examples(self) -> list[LabelledSequence]:
        """A few thousand typical frames with their targets."""
        if self.data_generator is None:
            return list(self._training_pairs.sample_subset().iterate_chunks())
        sample_sequences = self.data_generator.exclude_edge_cases()
        rng = np.random.default_rng(self.run_context.seed)
        min_row_count = max(2 * self.hyperparameters.chunk_size, MIN_EXAMPLE_ROW_COUNT)
        examples = []
        row_count = 0
        while row_count < min_row_count:
            sequence = sample_sequences(rng)[0]
            examples.append(sequence)
            row_count += len(sequence.frames)
        return examples

    @property
    def all_pairs(self) -> Pairs | None:
        """The pairs of every part of `data_split`."""
        if self.data_split is None:
            return None
        row_indices = np.unique(np.concatenate([pairs.row_indices for pairs in self.data_split]))
        return replace(self.data_split.training, row_indices=row_indices)

    @property
    def _training_pairs(self) -> Pairs:
        assert self.data_split is not None
        return self.data_split.training

    @property
    def _validation_pairs(self) -> Pairs:
        assert self.data_split is not None
        return self.data_split.validation

    def _fit_normalisation(self, examples: list[LabelledSequence]) -> None:
        front_end = self.network.front_end
        frame_spec = self.problem.spec.frame_spec
        features = torch.cat(
            [extract_sequence_features(sequence, front_end, frame_spec) for sequence in examples]
        )
        front_end.fit_normalisation(features)
        del features  # frees memory for the batch
        self.network.fit_normalisation(self.build_batch(examples))

    def _run_stage(
        self,
        stage: TrainingStage,
        iterate_batches: BatchIteratorFactory,
        validation_batch: Batch | None = None,
    ) -> None:
        self.step_count += train_network(
            self.network, iterate_batches, stage, self.run_context, validation_batch
        )

    def _needs_fine_tuning(self) -> bool:
        """Return whether the forward model left many of the training pairs unused.

        A forward model uses a limited number of pairs, and none that lacks a label.
        """
        if self.data_split is None or not self._validation_pairs:
            return False
        pairs = self._training_pairs
        correlation_length = estimate_correlation_length(self.problem.spec.history_length, pairs)
        if len(pairs) > FINE_TUNING_PAIR_THRESHOLD * correlation_length:
            return True
        return 2 * len(pairs.select_labelled()) < len(pairs)

    def _fine_tune(self) -> None:
        stage = TrainingStage(
            name="fine-tuning",
            step_count=self.hyperparameters.stage.step_count // 3,
            learning_rate=5e-4,
            validation_interval=20,
        )
        self._run_stage(stage, self._build_recorded_batches(), self._build_validation_batch())

    def _build_validation_batch(self) -> Batch:
        return self.build_batch(self._validation_pairs.sample_subset().iterate_chunks())

    def _build_recorded_batches(self) -> BatchIteratorFactory:
        pairs = self._training_pairs
        if len(pairs) * pairs.row_bytes <= MAX_IN_MEMORY_BYTES:
            dataset = self.build_batch(pairs.iterate_chunks())
            return partial(self._batcher.iterate_from_memory, dataset)
        return partial(
            self._batcher.iterate_from_pool,
            chunk_sampler=self._build_chunk_sampler(lambda rng: [pairs.sample_chunk(rng)]),
            reuse_factor=1,
            pool_bytes=MAX_IN_MEMORY_BYTES,
            workers=WorkerPool(),
        )

    def _build_generated_batches(self, data_generator: DataGenerator) -> BatchIteratorFactory:
        """Without worker processes, a simulator that supports it runs on the training device."""
        device = "cpu"
        can_use_device = self.method == "device" and self.problem.supports_device
        if can_use_device and self.run_context.device != "cpu" and self.workers == WorkerPool():
            device = self.run_context.device
            data_generator = build_device_generator(self.problem, device)
        return partial(
            self._batcher.iterate_from_pool,
            chunk_sampler=self._build_chunk_sampler(data_generator, device),
            reuse_factor=self.hyperparameters.reuse_factor,
            pool_bytes=self.hyperparameters.batch_size * POOL_BYTES_PER_ROW,
            workers=self.workers,
        )

    def _build_augmented_batches(self) -> BatchIteratorFactory:
        front_end = self.network.front_end
        max_row_count = MAX_AUGMENTED_ELEMENT_COUNT // front_end.feature_count
        pairs = self._training_pairs.sample_subset(max_row_count)
        return SequenceAugmenter(
            self.build_batch(pairs.iterate_chunks()),
            grid_shape=front_end.feature_shape if self.network.architecture.crop_box else None,
            max_sequence_length=2 * self.problem.spec.history_length,
            batch_size=self.hyperparameters.batch_size,
            device=self.run_context.device,
        )

    def _build_chunk_sampler(
        self, sample_sequences: SequenceSampler, device: str = "cpu"
    ) -> ChunkSampler:
        # The sampler is pickled for the workers, so it must not refer to `self`. Its copy of the
        # front end stays on `device`, wherever the network moves.
        front_end = copy.deepcopy(self.network.front_end).to(device)
        spec = self.problem.spec

        def sample_batch(rng: Generator) -> Batch:
            return Batch.concatenate(
                build_sequence_batch(spec, front_end, sequence, rng)
                for sequence in sample_sequences(rng)
            )

        return ChunkSampler(sample_batch, self.hyperparameters.chunk_size, self.run_context.seed)


def _build_batcher(spec: ModelSpec, batch_size: int, device: str) -> WindowBatcher:
    batcher_class = WindowBatcher
    window_length = 1 if spec.history_length == 1 else 2 * spec.history_length
    if spec.is_recurrent:
        batcher_class = RecurrentWindowBatcher
        window_length = RECURRENT_WINDOW_FACTOR * spec.history_length
    return batcher_class(max(1, batch_size // window_length), window_length, device)
