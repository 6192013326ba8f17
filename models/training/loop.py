"""The gradient descent loop, with weight averaging, early stopping and checkpoints."""

import copy
import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from vlip.models.deployment.model_file import filter_by_prefix
from vlip.models.networks.batch import Batch
from vlip.models.networks.trainable_module import TrainableModule
from vlip.models.training.batches import BatchIterator, BatchIteratorFactory
from vlip.models.training.checkpoint import Checkpoint
from vlip.models.training.soap import FIRST_MOMENT_DECAY, SECOND_MOMENT_DECAY, Soap

# Called with the name of a stage, its completed steps and its total steps.
ProgressCallback = Callable[[str, int, int], None]

WARM_UP_FRACTION = 0.03  # of a stage's steps
MAX_GRADIENT_NORM = 1.0
# The moving average gives step t the weight k / (t + k), for this k, down to the minimum.
AVERAGING_OFFSET = 8
MIN_AVERAGING_WEIGHT = 0.004
EARLY_STOPPING_PATIENCE = 8  # in validations; extended to `best_step` / 3 steps if that is longer
CHECKPOINT_INTERVAL_S = 10
NETWORK_ATTRIBUTE_NAMES = ("network", "averaged_network", "best_network")


def ignore_progress(stage_name: str, completed_count: int, total_count: int) -> None:
    """Discard a progress report."""


@dataclass(frozen=True)
class RunContext:
    """The settings that all the stages of one fit share."""

    seed: int = 0
    device: str = "cpu"
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    progress: ProgressCallback = ignore_progress

    def enter_fold(self, fold_name: str) -> "RunContext":
        """Return a context with the fold's own checkpoints, and its name in progress reports."""
        if not fold_name:
            return self

        def report_progress(stage_name: str, completed_count: int, total_count: int) -> None:
            self.progress(f"{fold_name}: {stage_name}", completed_count, total_count)

        checkpoint = replace(self.checkpoint, key=f"{self.checkpoint.key}-{fold_name}")
        return replace(self, checkpoint=checkpoint, progress=report_progress)


@dataclass(frozen=True, kw_only=True)
class TrainingStage:
    """The settings of one run of gradient descent.

    Attributes:
        name: Identifies the stage in progress reports and checkpoint files.
        step_count: The length of the learning rate schedule.
        learning_rate: The peak of the schedule.
        weight_decay: The decoupled weight decay, which applies only to matrices.
        validation_interval: The steps between validations, if there is a validation batch.
        preconditioned: Whether matrices are optimised with SOAP instead of AdamW.
        matmul_precision: torch's float32 precision. "medium" is faster, with about 3 digits.
        stop_step: If not 0, the step at which training ends, before the schedule does.
    """

    name: str
    step_count: int
    learning_rate: float = 2e-3
    weight_decay: float = 0.02
    validation_interval: int = 50
    preconditioned: bool = False
    matmul_precision: str = "highest"
    stop_step: int = 0

    def compute_learning_rate(self, step: int) -> float:
        """Return the learning rate at `step`: a linear warm-up, then a linear decay to zero."""
        warm_up_factor = (step + 1) / math.ceil(WARM_UP_FRACTION * self.step_count)
        decay_factor = 1 - step / self.step_count
        return self.learning_rate * min(warm_up_factor, decay_factor)


class TrainingState:
    """Everything that a checkpoint of one stage holds.

    Attributes:
        network: The network that the optimisers update.
        averaged_network: A moving average of its weights, which removes the noise of the steps.
        best_network: The averaged weights that had the lowest validation error.
        step: The number of completed steps.
        best_step: The step at which `best_network` was stored.
        best_validation_error: Its error, which is infinite before the first validation.
    """

    def __init__(self, network: TrainableModule, stage: TrainingStage) -> None:
        self.stage = stage
        self.network = network
        self.averaged_network = copy.deepcopy(network).eval().requires_grad_(False)
        self.best_network = copy.deepcopy(network)
        self.step = 0
        self.best_step = 0
        self.best_validation_error = math.inf
        self._parameters: list[Tensor] = list(network.parameters())
        self._averaged_parameters: list[Tensor] = list(self.averaged_network.parameters())
        self._optimisers = _build_optimisers(self._parameters, stage)

    @property
    def is_finished(self) -> bool:
        """Whether the stage has reached its last step, or early stopping ends it."""
        if self.step >= (self.stage.stop_step or self.stage.step_count):
            return True
        if self.best_validation_error == math.inf:
            return False
        patience = max(EARLY_STOPPING_PATIENCE * self.stage.validation_interval, self.best_step / 3)
        return self.step - self.best_step > patience

    def train_step(self, batch: Batch) -> None:
        """Take one optimiser step on `batch`, and update the moving average."""
        self.network.compute_loss(batch).backward()
        torch.nn.utils.clip_grad_norm_(self._parameters, MAX_GRADIENT_NORM, foreach=True)
        for optimiser in self._optimisers:
            optimiser.param_groups[0]["lr"] = self.stage.compute_learning_rate(self.step)
            optimiser.step()
            optimiser.zero_grad()
        self.step += 1
        weight = max(AVERAGING_OFFSET / (self.step + AVERAGING_OFFSET), MIN_AVERAGING_WEIGHT)
        with torch.no_grad():
            torch._foreach_lerp_(self._averaged_parameters, self._parameters, weight)

    def update_best_network(self, validation_batch: Batch) -> None:
        """Store the averaged weights, if their error on `validation_batch` is the lowest so far."""
        error = compute_validation_error(self.averaged_network, validation_batch)
        if error < self.best_validation_error:
            self.best_validation_error = error
            self.best_step = self.step
            self.best_network.load_state_dict(self.averaged_network.state_dict())

    def state_dict(self) -> dict[str, Tensor]:
        """Return the counters, the three networks and the optimisers' state as named tensors."""
        counters = [self.step, self.best_step, self.best_validation_error]
        tensors = {"counters": torch.tensor(counters, dtype=torch.float64)}
        for name in NETWORK_ATTRIBUTE_NAMES:
            tensors |= getattr(self, name).state_dict(prefix=f"{name}/")
        for optimiser_index, optimiser in enumerate(self._optimisers):
            for parameter_index, parameter_state in optimiser.state_dict()["state"].items():
                for name, tensor in parameter_state.items():
                    tensors[f"{optimiser_index}/{parameter_index}/{name}"] = tensor
        return tensors

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        """Restore the state from the result of `state_dict`."""
        step, best_step, self.best_validation_error = tensors["counters"].tolist()
        self.step = int(step)
        self.best_step = int(best_step)
        for name in NETWORK_ATTRIBUTE_NAMES:
            getattr(self, name).load_state_dict(filter_by_prefix(f"{name}/", tensors))
        for optimiser_index, optimiser in enumerate(self._optimisers):
            optimiser_state = optimiser.state_dict()
            [parameter_group] = optimiser_state["param_groups"]
            optimiser_state["state"] = {
                parameter_index: filter_by_prefix(f"{optimiser_index}/{parameter_index}/", tensors)
                for parameter_index in parameter_group["params"]
            }
            optimiser.load_state_dict(optimiser_state)


def train_network(
    network: TrainableModule,
    iterate_batches: BatchIteratorFactory,
    stage: TrainingStage,
    run_context: RunContext,
    validation_batch: Batch | None = None,
) -> int:
    """Train `network` in place, resuming from the stage's checkpoint if there is one.

    The network ends on the CPU, in evaluation mode, with the moving average of its weights. With a
    `validation_batch`, training stops early and keeps the average that had the lowest error.

    Returns:
        The number of steps that produced the final weights.
    """
    state = TrainingState(network.to(run_context.device).train(), stage)
    if validation_batch is not None:
        validation_batch = validation_batch.to(run_context.device)
    saved_tensors = run_context.checkpoint.load(stage.name)
    if saved_tensors:
        state.load_state_dict(saved_tensors)
    elif validation_batch is not None:
        state.update_best_network(validation_batch)
    with closing(iterate_batches(state.step)) as batches:
        _run_steps(state, batches, run_context, validation_batch)
    run_context.progress(stage.name, state.step, state.step)

    if validation_batch is None:
        final_network = state.averaged_network
        step_count = state.step
    else:
        final_network = state.best_network
        step_count = state.best_step
    network.load_state_dict(final_network.state_dict())
    network.cpu().eval()
    return step_count


@torch.no_grad()
def compute_validation_error(network: TrainableModule, validation_batch: Batch) -> float:
    """Return the network's error, or infinity for NaN. This resets torch's seed to 0."""
    torch.manual_seed(0)  # so that stochastic errors are comparable
    return float(network.compute_validation_error(validation_batch).nan_to_num(math.inf))


@contextmanager
def use_single_thread() -> Iterator[None]:
    """Run torch on one thread, and flush denormal numbers to zero.

    These networks gain little from more threads, and sums then do not depend on the core count.
    """
    previous_thread_count = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # a mixture's vanishing weights would slow every step
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(previous_thread_count)


def _build_optimisers(
    parameters: list[Tensor], stage: TrainingStage
) -> list[torch.optim.Optimizer]:
    """Return one optimiser for the parameters that are not matrices, and one for the matrices."""
    matrices = [parameter for parameter in parameters if parameter.ndim == 2]
    other_parameters = [parameter for parameter in parameters if parameter.ndim != 2]
    build_adam = partial(
        torch.optim.AdamW, betas=(FIRST_MOMENT_DECAY, SECOND_MOMENT_DECAY), fused=True
    )
    build_matrix_optimiser = Soap if stage.preconditioned else build_adam
    return [
        build_adam([{"params": other_parameters}], weight_decay=0),
        build_matrix_optimiser([{"params": matrices}], weight_decay=stage.weight_decay),
    ]


def _run_steps(
    state: TrainingState,
    batches: BatchIterator,
    run_context: RunContext,
    validation_batch: Batch | None,
) -> None:
    stage = state.stage
    last_save_time = time.monotonic()
    while not state.is_finished:
        run_context.progress(stage.name, state.step, stage.step_count)
        _seed_step(run_context, state.step)
        batch = next(batches)
        with _use_matmul_precision(stage.matmul_precision):
            state.train_step(batch)
        is_validation_step = (
            state.step % stage.validation_interval == 0 or state.step == stage.step_count
        )
        if validation_batch is not None and is_validation_step:
            state.update_best_network(validation_batch)
        if state.is_finished or time.monotonic() > last_save_time + CHECKPOINT_INTERVAL_S:
            run_context.checkpoint.save(stage.name, state.state_dict())
            last_save_time = time.monotonic()


@contextmanager
def _use_matmul_precision(precision: str) -> Iterator[None]:
    previous_precision = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(previous_precision)


def _seed_step(run_context: RunContext, step: int) -> None:
    """Seed torch from the step, so that a resumed run equals an uninterrupted one.

    This is several times faster than `torch.manual_seed`, which seeds every kind of device.
    """
    seed = hash((run_context.seed, step))
    torch.default_generator.manual_seed(seed)
    if run_context.device == "cuda":
        torch.cuda.manual_seed(seed)
