"""Turns a trained network into a `Model`: exports it, calibrates it and records its training."""

import math
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from vlip.calibration.conformal import Calibration, HeldOutScores
from vlip.models.calibrate import (
    concatenate_held_out_scores,
    fit_calibration,
    measure_held_out_scores,
)
from vlip.models.core.problem import PRESENT, LabelledSequence, ModelSpec, Problem
from vlip.models.data.pairs import Pairs
from vlip.models.data.splitting import DataSplit
from vlip.models.deployment.graph_runner import GraphRunner, RunnerFactory
from vlip.models.deployment.model_file import Model
from vlip.models.export import compute_probe_step, export_graph, round_weights
from vlip.models.factory import INVERTIBLE_FRONT_ENDS
from vlip.models.networks.estimators.imputation import ImputationEstimator
from vlip.models.networks.estimators.network import Network
from vlip.models.training.batches import CALIBRATION_RNG_STREAM
from vlip.models.training.covariance import add_covariance_head, has_separate_modes
from vlip.models.training.data_generators import DataGenerator
from vlip.models.training.frame_statistics import measure_frame_statistics
from vlip.models.training.masked_calibration import measure_masked_scores
from vlip.models.training.status.procedure import add_status_head
from vlip.models.training.tasks import TASK_CONFIGS
from vlip.models.training.trainer import Trainer
from vlip.models.utils.parallel import WorkerPool

# Limits on the samples of the prior that a model file stores.
MAX_STORED_PRIOR_ROW_COUNT = 2000
MAX_STORED_PRIOR_ELEMENT_COUNT = 100_000
MIN_TRUNCATED_SEQUENCE_LENGTH = 64

# Calibration on simulations. The limits are in frames for each frame of history.
TRAINING_FRAMES_PER_CALIBRATION_FRAME = 12
MIN_CALIBRATION_ROW_COUNT = 1000
MAX_CALIBRATION_ROW_COUNT = 8000
CALIBRATION_JOB_COUNT = 16
MAX_SERIAL_ELEMENT_COUNT = 1e8  # more frame values than this amortise the workers' start-up


def package_model(trainer: Trainer, held_out: tuple[HeldOutScores, Pairs] | None = None) -> Model:
    """Export and calibrate the network of `trainer`.

    Args:
        trainer: A trainer whose training has finished.
        held_out: Scores and their pairs, to use in place of the calibration set of `trainer`.
    """
    network = trainer.network
    examples = trainer.build_batch(trainer.examples)
    # Only samples show separate modes, and a stream draws none while a head gives the covariance.
    if trainer.method == "device" or not has_separate_modes(network, examples):
        add_covariance_head(network, examples)
    add_status_head(trainer)
    round_weights(network)
    probe = compute_probe_step(network, trainer.example_frames)
    graph, weights = export_graph(network, probe)

    data_split = trainer.data_split
    if data_split is not None and held_out is not None:
        scores, scored_pairs = held_out
        data_split = data_split._replace(calibration=scored_pairs)
        calibration = fit_calibration(network.spec, scores, scored_pairs, aligns_levels=True)
    else:
        calibration = _calibrate_network(trainer, partial(GraphRunner, graph, probe))

    data_generator = trainer.data_generator
    if data_generator and data_generator.forward_model_weights:
        forward_arrays = data_generator.forward_model_weights
    else:
        forward_arrays = _sample_stored_prior(trainer.problem)
    has_edge_cases = data_generator is not None and data_generator.sample_edge_case is not None
    return Model(
        spec=network.spec,
        graph=graph,
        calibration=calibration,
        probe=probe,
        architecture=asdict(network.architecture),
        weights=weights,
        training_metadata=_build_training_metadata(trainer, data_split),
        detects_absence=has_edge_cases or PRESENT in network.architecture.scene_labels,
        forward_arrays=forward_arrays,
        frame_statistics=measure_frame_statistics(trainer),
    )


def _calibrate_network(trainer: Trainer, runner_factory: RunnerFactory) -> Calibration:
    """Calibrate on the held-out pairs, or on new simulations if there are no pairs."""
    spec = trainer.network.spec
    if trainer.data_split is None:
        return fit_calibration(spec, _measure_simulated_scores(trainer, runner_factory), None)
    pairs = trainer.data_split.calibration
    if TASK_CONFIGS[spec.task].calibrates_on_masked_values:
        return _calibrate_on_masked_values(trainer.network, runner_factory, pairs)
    scores = measure_held_out_scores(spec, runner_factory, pairs.iterate_chunks(), len(pairs))
    return fit_calibration(spec, scores, pairs)


def _calibrate_on_masked_values(
    network: Network, runner_factory: RunnerFactory, pairs: Pairs
) -> Calibration:
    assert isinstance(network, ImputationEstimator)
    _, assumed_variance = network.compute_noise_variances()
    noise_std = assumed_variance.detach().sqrt() * network.front_end.scale
    scores = measure_masked_scores(network.spec, runner_factory, pairs, noise_std.numpy())
    calibration = fit_calibration(network.spec, scores, pairs)
    return replace(calibration, calibrated_against="hidden values")


def _build_training_metadata(trainer: Trainer, data_split: DataSplit | None) -> dict[str, Any]:
    metadata: dict[str, Any] = {
        "method": trainer.method,
        "steps": trainer.step_count,
        "batch": trainer.hyperparameters.batch_size,
        "seed": trainer.run_context.seed,
    }
    network = trainer.network
    if isinstance(network, ImputationEstimator):
        max_variance, _ = network.compute_noise_variances()
        max_noise_std = max_variance.detach().sqrt() * network.front_end.scale
        metadata["noise"] = float(max_noise_std.median())
    pairs_by_role = data_split._asdict() if data_split else {}
    metadata["pairs"] = {role: len(pairs) for role, pairs in pairs_by_role.items()}
    if data_split and data_split.calibration.has_static_poses:
        metadata["poses"] = {role: pairs.sequence_count for role, pairs in pairs_by_role.items()}
    return metadata


def _measure_simulated_scores(trainer: Trainer, runner_factory: RunnerFactory) -> HeldOutScores:
    assert trainer.data_generator is not None
    spec = trainer.network.spec
    row_count = _choose_simulated_row_count(trainer)
    run_job = partial(
        _run_calibration_job,
        spec,
        runner_factory,
        trainer.data_generator.exclude_edge_cases(),
        trainer.run_context.seed,
        row_count,
    )
    element_count = row_count * math.prod(spec.frame_spec.real_shape)
    workers = trainer.workers if element_count > MAX_SERIAL_ELEMENT_COUNT else WorkerPool()
    job_scores = []
    for scores in workers.map(run_job, range(CALIBRATION_JOB_COUNT)):
        job_scores.append(scores)
        trainer.run_context.progress("calibration", len(job_scores), CALIBRATION_JOB_COUNT)
    return concatenate_held_out_scores(job_scores)


def _choose_simulated_row_count(trainer: Trainer) -> int:
    """Return how many frames to calibrate on, in proportion to those generated for training."""
    hyperparameters = trainer.hyperparameters
    history_length = trainer.network.spec.history_length
    generated_count = trainer.step_count * hyperparameters.batch_size / hyperparameters.reuse_factor
    proportional_count = generated_count / TRAINING_FRAMES_PER_CALIBRATION_FRAME
    min_row_count = MIN_CALIBRATION_ROW_COUNT * history_length
    max_row_count = MAX_CALIBRATION_ROW_COUNT * history_length
    row_count = round(min(max(proportional_count, min_row_count), max_row_count))
    if trainer.problem.sample_high_fidelity and history_length == 1:
        row_count *= 2  # the rows of a sequence share one simulated device, so they are correlated
    return row_count


def _run_calibration_job(
    spec: ModelSpec,
    runner_factory: RunnerFactory,
    data_generator: DataGenerator,
    seed: int,
    total_row_count: int,
    job_index: int,
) -> HeldOutScores:
    """Simulate and score one job's part of `total_row_count` frames."""

    def iterate_sequences() -> Iterator[LabelledSequence]:
        rng = np.random.default_rng([seed, CALIBRATION_RNG_STREAM, job_index])
        row_count = 0
        while row_count < total_row_count / CALIBRATION_JOB_COUNT:
            sequence = data_generator(rng)[0]
            yield sequence
            row_count += len(sequence.frames)

    return measure_held_out_scores(spec, runner_factory, iterate_sequences(), total_row_count)


def _sample_stored_prior(problem: Problem) -> dict[str, np.ndarray]:
    """Return the samples of the prior from which `vlip simulate --model` takes its targets."""
    if problem.prior is None or problem.spec.front_end not in INVERTIBLE_FRONT_ENDS:
        return {}
    target_count = len(problem.spec.space)
    max_sequence_length = max(
        MAX_STORED_PRIOR_ELEMENT_COUNT // target_count, MIN_TRUNCATED_SEQUENCE_LENGTH
    )
    rng = np.random.default_rng(0)
    sequences = []
    row_count = 0
    while (
        row_count < MAX_STORED_PRIOR_ROW_COUNT
        and row_count * target_count < MAX_STORED_PRIOR_ELEMENT_COUNT
    ):
        targets = problem.prior(rng)[:max_sequence_length]
        sequences.append(targets)
        row_count += len(targets)
    sequence_lengths = [len(targets) for targets in sequences]
    return {
        "examples": np.concatenate(sequences),
        "sequence_indices": np.repeat(np.arange(len(sequences)), sequence_lengths),
    }
