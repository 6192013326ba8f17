"""Fits a calibrated model to a problem and its pairs: the entry point of training."""

import hashlib
import logging
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from vlip.models.core.problem import LabelledSequence, ModelSpec, Problem
from vlip.models.core.simulator import SimulatorError
from vlip.models.data.empirical_prior import EmpiricalPrior, build_empirical_prior
from vlip.models.data.pairs import Pairs
from vlip.models.data.splitting import DataSplit, split_pairs
from vlip.models.deployment.correction import Correction
from vlip.models.deployment.model_file import Model
from vlip.models.export import rebuild_network
from vlip.models.factory import build_front_end
from vlip.models.networks.estimators.classifier import Classifier
from vlip.models.networks.estimators.inverse_model import InverseModel
from vlip.models.networks.estimators.network import Network
from vlip.models.training.checkpoint import Checkpoint
from vlip.models.training.data_generators import build_simulator_generator
from vlip.models.training.loop import (
    ProgressCallback,
    RunContext,
    ignore_progress,
    use_single_thread,
)
from vlip.models.training.methods import select_candidate_methods
from vlip.models.training.selection.cross_validation import adjust_hyperparameters_for_fold
from vlip.models.training.selection.labelled_rows import supports_baselines
from vlip.models.training.selection.orientation import find_simulator_mismatch
from vlip.models.training.selection.procedure import Procedure
from vlip.models.training.selection.representation import choose_representation
from vlip.models.training.selection.stacking import Member, detach_members
from vlip.models.training.tasks import TASK_CONFIGS, choose_hyperparameters
from vlip.models.training.trainer import Trainer
from vlip.models.utils.buffers import retain_freed_memory
from vlip.models.utils.parallel import WorkerPool, get_cpu_count

logger = logging.getLogger(__name__)

DEVICES = ("auto", "cpu", "cuda")
SIMULATOR_CHECK_ROW_COUNT = 1000  # of the prior's examples
SMOOTHED_PRIOR_CHECK_COUNT = 4  # sequences
CHECKPOINT_KEY_LENGTH = 16  # hexadecimal digits
INIT_LEARNING_RATE_FACTOR = 0.25


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """The user's settings for a fit. "auto" and None select a default for the data and the machine.

    Attributes:
        method: A key of `methods.METHOD_DESCRIPTIONS`.
        encoder: One of `tasks.ENCODERS`.
        decoder: One of `tasks.DECODERS`.
        noise: The standard deviation of the noise in unlabelled frames. By default it is learned.
        may_extend_history: Whether validation may choose a longer history than the problem's.
        has_measured_rate: Whether the spec's frame rate is that of the pairs, and not a default.
        steps: The number of training steps.
        batch: The frames in each step.
        width: The size of the network's hidden state.
        seed: Seeds the data split, the initial weights and the training data.
        device: One of `DEVICES`.
        workers: The number of processes that generate training data.
        cluster: The address of a cluster that generates them instead.
        checkpoint: A directory for the training state, from which an identical fit resumes.
            None saves no state.
    """

    method: str = "auto"
    encoder: str = "auto"
    decoder: str = "auto"
    noise: float | None = None
    may_extend_history: bool = False
    has_measured_rate: bool = False
    steps: int | None = None
    batch: int | None = None
    width: int | None = None
    seed: int = 0
    device: str = "auto"
    workers: int | None = None
    cluster: str | None = None
    checkpoint: Path | None = None


def fit_model(
    problem: Problem,
    pairs: Pairs | None = None,
    options: FitOptions | None = None,
    progress: ProgressCallback = ignore_progress,
    initial_model: Model | None = None,
) -> Model:
    """Train a model, and calibrate it on held-out pairs or, without pairs, on new simulations.

    With an `initial_model`, whose spec must be that of `problem`, this fine-tunes it on `pairs`.
    Their frames must already have its correction.
    """
    options = options or FitOptions()
    device = _resolve_device(options.device)
    retain_freed_memory()
    with torch.random.fork_rng(), use_single_thread():
        if pairs and initial_model is None:
            problem = _adapt_to_pairs(problem, pairs, options, progress)
        data_split = _split_for_task(problem.spec, pairs, options.seed) if pairs else None
        # Trainers get `problem` itself, since each builds the prior from its own training pairs.
        problem_with_prior = _prepare_prior(problem, data_split)
        initial_network = None
        inherited_members: list[Member] = []
        if initial_model:
            methods = ["init"]
            initial_network, inherited_members = _load_trainable_network(initial_model)
            if initial_network.status_head is not None:
                problem = problem.replace_spec(anomalies=())
        else:
            methods = select_candidate_methods(
                options.method,
                TASK_CONFIGS[problem.spec.task].methods,
                problem_with_prior,
                data_split.training if data_split else None,
            )
        checkpoint_key = _compute_checkpoint_key(problem_with_prior, pairs, options, initial_model)
        run_context = RunContext(
            seed=options.seed,
            device=device,
            checkpoint=Checkpoint(options.checkpoint, checkpoint_key),
            progress=progress,
        )
        procedure = Procedure(
            problem=problem,
            pairs=pairs,
            methods=methods,
            create_trainer=partial(_create_trainer, problem, options, run_context, initial_network),
            inherited_members=inherited_members,
        )
        model = procedure.run(data_split)
    run_context.checkpoint.delete_files()
    metadata = {**model.training_metadata, "tried": methods}
    if options.has_measured_rate:
        metadata["has_measured_rate"] = True
    model = replace(model, training_metadata=metadata)
    if initial_model is None:
        return model
    # The frames were corrected before training, and the network has learned any shift of targets.
    correction = replace(initial_model.correction, target_shift=Correction().target_shift)
    frame_statistics = {**initial_model.frame_statistics, **model.frame_statistics}
    return replace(model, correction=correction, frame_statistics=frame_statistics)


def drop_invalid_pairs(spec: ModelSpec, pairs: Pairs) -> Pairs:
    """Return the pairs whose frames the front end of `spec` does not reject."""
    front_end = build_front_end(spec)
    keep_masks = []
    for chunk in pairs.iterate_chunks():
        frames = torch.tensor(spec.frame_spec.to_real(chunk.frames))
        invalid_flags = front_end.detect_invalid_frames(frames)
        if invalid_flags is None:
            return pairs
        keep_masks.append(invalid_flags[:, 0].numpy() == 0)
    return pairs.select_rows(np.concatenate(keep_masks))


def _adapt_to_pairs(
    problem: Problem, pairs: Pairs, options: FitOptions, progress: ProgressCallback
) -> Problem:
    """Return `problem` with the representation that suits `pairs`, and check its simulator."""
    spec = problem.spec
    if not spec.profile and (mismatch := find_simulator_mismatch(problem, pairs)):
        logger.warning(mismatch)
    if spec.front_end != "plain" or options.encoder == "convolutional":
        return problem
    if supports_baselines(spec):
        spec = choose_representation(
            spec, pairs, progress, may_extend_history=options.may_extend_history
        )
    return replace(problem, spec=spec)


def _load_trainable_network(model: Model) -> tuple[Network, list[Member]]:
    """Return the network of `model` without the parts that follow training, and its baselines."""
    network = rebuild_network(model).requires_grad_()
    if isinstance(network, Classifier):
        network.ensemble = None
        network.architecture = replace(network.architecture, baselines=())
    if not isinstance(network, InverseModel):
        return network, []
    network.covariance_head = None
    network.architecture = replace(network.architecture, has_covariance_head=False)
    return network, detach_members(network)


def _split_for_task(spec: ModelSpec, pairs: Pairs, seed: int) -> DataSplit:
    config = TASK_CONFIGS[spec.task]
    rng = np.random.default_rng(seed)
    data_split = split_pairs(
        pairs, spec.history_length, rng, is_pooled=config.pools_calibration_values
    )
    if config.uses_validation_pairs:
        return data_split
    return data_split.merge_validation_into_training()


def _create_trainer(
    problem: Problem,
    options: FitOptions,
    run_context: RunContext,
    initial_network: Network | None,
    method: str,
    data_split: DataSplit | None,
    fold_name: str,
    *,
    input_indices: tuple[int, ...] = (),
) -> Trainer:
    problem = _prepare_prior(problem, data_split)
    hyperparameters = choose_hyperparameters(
        problem,
        "pairs" if initial_network else method,
        data_split.training if data_split else None,
        encoder=options.encoder,
        decoder=options.decoder,
    )
    architecture = replace(
        hyperparameters.architecture, noise_std=options.noise, input_indices=input_indices
    )
    hyperparameters = replace(hyperparameters, architecture=architecture)
    if input_indices:
        stage = replace(hyperparameters.stage, name="inverse model (selected inputs)")
        hyperparameters = replace(hyperparameters, stage=stage)
    if initial_network:
        learning_rate = INIT_LEARNING_RATE_FACTOR * hyperparameters.stage.learning_rate
        stage = replace(hyperparameters.stage, name="fine-tuning", learning_rate=learning_rate)
        hyperparameters = replace(
            hyperparameters, architecture=initial_network.architecture, stage=stage
        )
    if fold_name:
        hyperparameters = adjust_hyperparameters_for_fold(
            hyperparameters, problem.spec.task, method, fold_name
        )
    hyperparameters = hyperparameters.apply_overrides(
        step_count=options.steps, batch_size=options.batch, width=options.width
    )
    return Trainer(
        problem=problem,
        data_split=data_split,
        method=method,
        hyperparameters=hyperparameters,
        run_context=run_context.enter_fold(fold_name),
        workers=WorkerPool(_choose_worker_count(options, run_context.device), options.cluster),
        initial_network=initial_network,
    )


def _choose_worker_count(options: FitOptions, device: str) -> int:
    if options.workers is not None:
        return options.workers
    if device == "cuda":
        return get_cpu_count() - 1
    return get_cpu_count() // 2


def _prepare_prior(problem: Problem, data_split: DataSplit | None) -> Problem:
    """Return `problem`, with a prior from the training targets if it has none.

    An empirical prior's smoothing is turned off, in place, if the simulator rejects its samples.
    """
    if not TASK_CONFIGS[problem.spec.task].uses_prior:
        return problem
    if problem.prior is None and data_split:
        labelled_pairs = data_split.training.select_labelled()
        if len(labelled_pairs) > 1:
            problem = replace(problem, prior=build_empirical_prior(problem.spec, labelled_pairs))
    if isinstance(problem.prior, EmpiricalPrior) and problem.simulator:
        rng = np.random.default_rng(0)
        # An error on the examples themselves is a defect of the simulator, so it propagates.
        problem.simulator(problem.prior.examples[:SIMULATOR_CHECK_ROW_COUNT], rng)
        try:
            for _ in range(SMOOTHED_PRIOR_CHECK_COUNT):
                problem.sample_low_fidelity(rng)
        except SimulatorError:
            problem.prior.kernel_correlation = 1
    return problem


def _compute_checkpoint_key(
    problem: Problem, pairs: Pairs | None, options: FitOptions, initial_model: Model | None
) -> str:
    """Hash everything that determines the result. Priors and simulators count by their output."""
    if options.checkpoint is None:
        return ""
    result_options = replace(options, device="", workers=None, cluster=None, checkpoint=None)
    digest = hashlib.sha256(repr((problem.spec, result_options)).encode())
    if initial_model:
        digest.update(initial_model.graph)
    if problem.prior:
        rng = np.random.default_rng(0)
        digest.update(problem.prior(rng).tobytes())
        if problem.simulator:
            [sequence] = build_simulator_generator(problem)(rng)
            _hash_sequence(digest, sequence)
    for frames in problem.empty_frames:
        digest.update(frames.tobytes())
    if pairs:
        for ids in (pairs.sequence_ids, pairs.group_ids):
            if ids is not None:
                digest.update(ids.tobytes())
        for chunk in pairs.iterate_chunks():
            _hash_sequence(digest, chunk)
    return digest.hexdigest()[:CHECKPOINT_KEY_LENGTH]


def _hash_sequence(digest: "hashlib._Hash", sequence: LabelledSequence) -> None:
    for array in (sequence.frames, sequence.targets, sequence.presence_mask):
        digest.update(array.tobytes())


def _resolve_device(device: str) -> str:
    if device not in DEVICES:
        raise ValueError(f"`device=` must be one of {', '.join(DEVICES)}; got {device!r}")
    if device == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cuda" and not torch.cuda.is_available():
        raise RuntimeError("torch finds no CUDA GPU; install a CUDA build, or use `device='cpu'`")
    return device
