"""Unlimited training data, from a simulator or from a forward model learned from the pairs."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from numpy.random import Generator

from vlip.models.core.problem import FeatureSequence, LabelledSequence, Problem
from vlip.models.core.sensor import ForwardModelHooks
from vlip.models.core.simulator import SimulatorError
from vlip.models.data.pairs import Pairs
from vlip.models.data.splitting import DataSplit
from vlip.models.factory import build_front_end
from vlip.models.forward.convolutional import ConvolutionalForwardModel, is_image_to_image
from vlip.models.forward.feature_space import to_feature_space
from vlip.models.forward.gp.model import GPForwardModel, compute_max_pair_count
from vlip.models.forward.linear import fit_linear_model
from vlip.models.networks.batch import Batch
from vlip.models.networks.trainable_module import TrainableModule
from vlip.models.sensors import get_front_end_sensor
from vlip.models.training.batches import BatchIterator
from vlip.models.training.loop import RunContext, TrainingStage, train_network
from vlip.models.training.methods import METHODS_WITHOUT_DATA_GENERATOR

MAX_ATTEMPT_COUNT = 10
AMBIGUOUS_SCENE_FRACTION = 0.1
FORWARD_STAGE_NAME = "forward model"

SequenceSampler = Callable[[Generator], list[LabelledSequence]]
SingleSequenceSampler = Callable[[Generator], LabelledSequence]


@dataclass(frozen=True)
class DataGenerator:
    """Samples training sequences.

    Attributes:
        sample_nominal: Samples typical sequences.
        sample_edge_case: Samples rare ones, such as empty scenes.
        forward_model_weights: The state of a sensor's own forward model, for the model file.
        edge_case_fraction: The fraction of the calls that sample an edge case.
        max_pair_count: If not 0, a forward model's accuracy grows with its pairs, up to this many.
        simulate: Gives such sequences for any targets (N, D), even beyond the prior's range.
    """

    sample_nominal: SequenceSampler
    sample_edge_case: SequenceSampler | None = None
    forward_model_weights: Mapping[str, np.ndarray] = field(default_factory=dict)
    edge_case_fraction: float = Problem.edge_case_fraction
    max_pair_count: int = 0
    simulate: Callable[[np.ndarray, Generator], list[LabelledSequence]] | None = None

    def __call__(self, rng: Generator) -> list[LabelledSequence]:
        """Sample one or more sequences, in up to `MAX_ATTEMPT_COUNT` attempts.

        A smoothed prior occasionally gives targets for which the simulator is undefined.
        """
        sample_sequences = self.sample_nominal
        if self.sample_edge_case and rng.random() < self.edge_case_fraction:
            sample_sequences = self.sample_edge_case
        for _ in range(MAX_ATTEMPT_COUNT):
            try:
                return sample_sequences(rng)
            except SimulatorError as error:
                last_error = error
        raise last_error

    def exclude_edge_cases(self) -> "DataGenerator":
        """Return a copy that samples only typical sequences."""
        return replace(self, sample_edge_case=None)


def build_data_generator(
    method: str,
    problem: Problem,
    data_split: DataSplit | None,
    run_context: RunContext,
    row_count: int,
) -> DataGenerator | None:
    """Return the data generator of `method`, if any. For `vici`, this trains the forward model.

    Each call of the generator gives about `row_count` rows, where it can choose their number.
    """
    if method in METHODS_WITHOUT_DATA_GENERATOR:
        return None
    if method == "init":  # a built-in sensor's model must not forget its prior and its statuses
        return _build_high_fidelity_generator(problem) if problem.sample_high_fidelity else None
    if method == "device":
        return _build_high_fidelity_generator(problem)
    if method != "vici":
        return build_simulator_generator(problem)
    assert data_split is not None
    sensor = get_front_end_sensor(problem.spec.front_end)
    hooks = sensor.forward_model if sensor else None
    if hooks and hooks.supports_problem(problem):
        return _fit_sensor_generator(hooks, problem, data_split, run_context)
    return _fit_generic_generator(problem, data_split.training, run_context, row_count)


def build_device_generator(problem: Problem, device: str) -> DataGenerator:
    """Return the generator of the method `device`, whose frames are tensors on a torch `device`."""
    assert problem.sample_high_fidelity is not None and problem.sample_edge_case is not None
    device_problem = replace(
        problem,
        sample_high_fidelity=partial(problem.sample_high_fidelity, device=device),  # type: ignore[call-arg]
        sample_edge_case=partial(problem.sample_edge_case, device=device),  # type: ignore[call-arg]
    )
    return _build_high_fidelity_generator(device_problem)


def build_simulator_generator(problem: Problem) -> DataGenerator:
    """Return a generator that runs the low-fidelity simulator on samples from the prior."""

    def simulate_sequences(targets: np.ndarray, rng: Generator) -> list[LabelledSequence]:
        assert problem.simulator is not None
        return [LabelledSequence.from_arrays(problem.simulator(targets, rng), targets)]

    return DataGenerator(_wrap_in_list(problem.sample_low_fidelity), simulate=simulate_sequences)


def _build_high_fidelity_generator(problem: Problem) -> DataGenerator:
    assert problem.sample_high_fidelity is not None
    if problem.sample_ambiguous_scene:
        return DataGenerator(
            _wrap_in_list(problem.sample_high_fidelity),
            _wrap_in_list(problem.sample_ambiguous_scene),
            edge_case_fraction=AMBIGUOUS_SCENE_FRACTION,
        )
    sample_edge_case = None
    if problem.sample_edge_case:
        sample_edge_case = _wrap_in_list(problem.sample_edge_case)
    return DataGenerator(
        _wrap_in_list(problem.sample_high_fidelity),
        sample_edge_case,
        edge_case_fraction=problem.edge_case_fraction,
    )


def _fit_sensor_generator(
    hooks: ForwardModelHooks, problem: Problem, data_split: DataSplit, run_context: RunContext
) -> DataGenerator:
    """Train a sensor's own forward model. It cannot overfit, so it uses validation pairs too."""
    sequences: list[LabelledSequence] = []
    for pairs in (data_split.training, data_split.validation):
        sequences += pairs.select_labelled().sample_subset(hooks.max_pair_count).iterate_chunks()
    forward_model, dataset = hooks.build(problem.spec, sequences)
    _train_forward_network(
        forward_model,
        dataset,
        run_context,
        step_count=hooks.step_count,
        learning_rate=hooks.learning_rate,
        batch_size=hooks.batch_size,
    )
    return DataGenerator(
        _wrap_in_list(_compose_with_prior(problem, forward_model.sample_sequence)),
        _wrap_in_list(_compose_with_prior(problem, forward_model.sample_edge_case)),
        {name: tensor.numpy() for name, tensor in forward_model.state_dict().items()},
    )


def _fit_generic_generator(
    problem: Problem, training_pairs: Pairs, run_context: RunContext, row_count: int
) -> DataGenerator:
    """Fit a generic forward model, to the frames or to the front end's features of them."""
    labelled_pairs = training_pairs.select_labelled()
    sample_edge_case = None
    if problem.sample_edge_case:
        # No pair shows an empty scene, so those are simulated, in about as many rows as a
        # nominal call gives.
        sample_edge_case = partial(_sample_rows, problem.sample_edge_case, row_count // 2)
    front_end = build_front_end(problem.spec)
    if not front_end.uses_feature_space_model:
        generator = _fit_forward_model(problem, labelled_pairs, run_context, row_count)
        return replace(generator, sample_edge_case=sample_edge_case)

    feature_problem, feature_pairs = to_feature_space(problem, labelled_pairs, front_end)
    generator = _fit_forward_model(feature_problem, feature_pairs, run_context, row_count)

    def sample_feature_sequences(rng: Generator) -> list[LabelledSequence]:
        return [FeatureSequence(*sequence) for sequence in generator.sample_nominal(rng)]

    return DataGenerator(
        sample_feature_sequences, sample_edge_case, max_pair_count=generator.max_pair_count
    )


def _fit_forward_model(
    problem: Problem, labelled_pairs: Pairs, run_context: RunContext, row_count: int
) -> DataGenerator:
    """Fit the first forward model that applies: linear, convolutional or Gaussian process."""
    linear_model = fit_linear_model(problem.spec, labelled_pairs)
    if linear_model:
        sample_sequence = _compose_with_prior(problem, linear_model.sample_sequence)
        return DataGenerator(_wrap_in_list(sample_sequence))

    rng = np.random.default_rng(run_context.seed)
    if is_image_to_image(problem):
        examples = LabelledSequence.concatenate(labelled_pairs.sample_subset().iterate_chunks())
        network = ConvolutionalForwardModel(problem, examples, rng)
        _train_forward_network(
            network, network.dataset, run_context, step_count=500, learning_rate=3e-2, batch_size=24
        )
        return DataGenerator(_compose_with_prior(problem, network.sample_sequences))

    progress = partial(run_context.progress, FORWARD_STAGE_NAME)
    gp_model = GPForwardModel(problem, labelled_pairs, rng, progress)
    max_target_count = None  # a time series is not truncated
    if problem.spec.history_length == 1:
        max_target_count = math.ceil(row_count / gp_model.noise_sample_count)

    def simulate_sequences(targets: np.ndarray, rng: Generator) -> list[LabelledSequence]:
        return gp_model.sample_sequences(targets[:max_target_count], rng)

    return DataGenerator(
        _compose_with_prior(problem, simulate_sequences),
        max_pair_count=compute_max_pair_count(problem),
        simulate=simulate_sequences,
    )


def _train_forward_network(
    network: TrainableModule,
    dataset: Batch,
    run_context: RunContext,
    *,
    step_count: int,
    learning_rate: float,
    batch_size: int,
) -> None:
    """Train `network` on the CPU, on rows of `dataset` that are sampled with replacement."""

    def iterate_batches(first_step: int) -> BatchIterator:
        while True:
            yield dataset.select_rows(torch.randint(dataset.row_count, (batch_size,)))

    stage = TrainingStage(
        name=FORWARD_STAGE_NAME, step_count=step_count, learning_rate=learning_rate, weight_decay=0
    )
    train_network(network, iterate_batches, stage, replace(run_context, device="cpu"))


def _wrap_in_list(sample_sequence: SingleSequenceSampler) -> SequenceSampler:
    return lambda rng: [sample_sequence(rng)]


def _sample_rows(
    sample_sequence: SingleSequenceSampler, row_count: int, rng: Generator
) -> list[LabelledSequence]:
    """Sample as many sequences as fit in `row_count` rows, and at least one."""
    sequences = [sample_sequence(rng)]
    sequence_count = row_count // len(sequences[0].frames)
    while len(sequences) < sequence_count:
        sequences.append(sample_sequence(rng))
    return sequences


def _compose_with_prior[Result](
    problem: Problem, simulate: Callable[[np.ndarray, Generator], Result]
) -> Callable[[Generator], Result]:
    """Return a function that calls `simulate` on targets from the prior of `problem`."""
    prior = problem.prior
    assert prior is not None
    return lambda rng: simulate(prior(rng), rng)
