"""The interface of a baseline, and the data that it is fitted to."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vlip.models.networks.baselines.metric import compute_principal_axes, learn_metric

TUNING_UNIT_STRIDE = 4  # one unit in this many validates the hyperparameters
MAX_TUNING_ROW_COUNT = 600


class BaselinePrediction(NamedTuple):
    """A baseline's output for N rows.

    Attributes:
        mean: The embedded targets, shape (N, E).
        log_distance: The log distance (N, 1) to the nearest training row, if it stores those.
    """

    mean: Tensor
    log_distance: Tensor | None = None


class TrainingSet:
    """Labelled rows in a random order, of which some are held out to choose hyperparameters.

    Args:
        inputs: Shape (N, F), centred.
        targets: The embedded targets, shape (N, E).
        unit_indices: Shape (N,). Rows with equal indices are not independent.
        seed: Of the order, and of the choice of held-out units.

    Attributes:
        order: For each row, its index in the arguments.
        fitting_rows: The indices of the rows that are not held out.
        tuning_rows: The indices of some held-out rows.
    """

    def __init__(self, inputs: Tensor, targets: Tensor, unit_indices: Tensor, seed: int) -> None:
        generator = torch.Generator().manual_seed(seed)
        self.order = order = torch.randperm(len(inputs), generator=generator)
        self.inputs = inputs[order]
        self.targets = targets[order]
        units, inverse = unit_indices[order].unique(return_inverse=True)
        if len(units) == 1:
            units = inverse = torch.arange(len(inputs))
        self.unit_indices = torch.randperm(len(units), generator=generator)[inverse]
        is_held_out = self.unit_indices % TUNING_UNIT_STRIDE == 0
        [self.fitting_rows] = torch.where(~is_held_out)
        self.tuning_rows = torch.where(is_held_out)[0][:MAX_TUNING_ROW_COUNT]

    @cached_property
    def principal_axes(self) -> Tensor:
        """The leading principal axes (F, P) of the inputs."""
        return compute_principal_axes(self.inputs)

    @cached_property
    def metric(self) -> Tensor:
        """The result of `learn_metric` for `fitting_rows`."""
        rows = self.fitting_rows
        return learn_metric(self.inputs[rows], self.targets[rows], self.principal_axes)

    def compute_tuning_error(self, predictions: Tensor) -> float:
        """Return the mean absolute error of `predictions` for `tuning_rows`."""
        return float((predictions - self.targets[self.tuning_rows]).abs().mean())


class Baseline(nn.Module, ABC):
    """Maps inputs (N, F) to embedded targets. The shapes of its buffers depend on the data."""

    def __init__(self, *buffer_names: str) -> None:
        super().__init__()
        resize_buffers_on_load(self, *buffer_names)

    @abstractmethod
    def fit(self, data: TrainingSet) -> None:
        """Choose the hyperparameters, and set the buffers from all the rows of `data`."""

    @abstractmethod
    def forward(self, inputs: Tensor) -> BaselinePrediction:
        """Return the prediction for `inputs` (N, F)."""


def resize_buffers_on_load(module: nn.Module, *buffer_names: str) -> None:
    """Register empty buffers in `module`, which take the shapes of a state that is loaded."""
    for name in buffer_names:
        module.register_buffer(name, torch.empty(0))
    module.register_load_state_dict_pre_hook(_resize_buffers)


def compute_squared_distances(points: Tensor, centres: Tensor) -> Tensor:
    """Return the squared distances (N, M) from `points` (N, P) to `centres` (M, P)."""
    products = nn.functional.linear(-2 * points, centres, centres.square().sum(1))
    return (products + points.square().sum(1, keepdim=True)).clamp(min=0)


def _resize_buffers(
    module: nn.Module, state: Mapping[str, Tensor], prefix: str, *_: object
) -> None:
    for name, _buffer in list(module.named_buffers(recurse=False)):
        setattr(module, name, torch.empty_like(state[prefix + name]))
