"""The inputs and the targets that baselines read from pairs."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from vlip.models.core.problem import ModelSpec
from vlip.models.core.task import Task
from vlip.models.data.pairs import Pairs
from vlip.models.data.splitting import find_unit_indices
from vlip.models.networks.baselines.base import TrainingSet
from vlip.models.networks.baselines.ensemble import append_moving_averages
from vlip.models.networks.batch import Batch
from vlip.models.networks.estimators.inverse_model import InverseModel

MAX_FRAME_SIZE = 1 << 14  # values
MAX_TARGET_COUNT = 256
MAX_ROW_COUNT = 1 << 15
MAX_VALUE_COUNT = 1 << 23  # in the frames of all rows
MIN_ROW_COUNT = 8  # with every target labelled


def supports_baselines(spec: ModelSpec) -> bool:
    """Return whether `spec` is a regression from a window of frames, of a size that they handle."""
    return (
        spec.task is Task.REGRESSION
        and not spec.is_recurrent
        and math.prod(spec.frame_spec.real_shape) <= MAX_FRAME_SIZE
        and len(spec.space) <= MAX_TARGET_COUNT
    )


class LabelledRows(NamedTuple):
    """Some pairs, in the form in which a network gives them to its baselines.

    Attributes:
        pairs: The N pairs.
        batch: The same, after the network's front end.
        inputs: The centred features with their moving averages, shape (N, F).
        targets: The embedded targets, shape (N, E), with NaN where there is no label.
        unit_indices: The result of `find_unit_indices`, shape (N,).
    """

    pairs: Pairs
    batch: Batch
    inputs: Tensor
    targets: Tensor
    unit_indices: Tensor

    @classmethod
    def read(cls, network: InverseModel, pairs: Pairs, max_row_count: int = MAX_ROW_COUNT) -> Self:
        """Read `pairs`, or a subset of about `max_row_count` rows, or of fewer large frames."""
        spec = network.spec
        affordable_row_count = MAX_VALUE_COUNT // math.prod(spec.frame_spec.real_shape)
        pairs = pairs.sample_subset(min(max_row_count, affordable_row_count))
        batch = Batch.concatenate(
            Batch.from_sequence(chunk, network.front_end, spec.frame_spec)
            for chunk in pairs.iterate_chunks()
        )
        transform = network.target_transform
        return cls(
            pairs=pairs,
            batch=batch,
            inputs=append_moving_averages(*network.prepare_inputs(batch), network.feature_lookback),
            targets=transform.embed(transform(batch.targets)),
            unit_indices=torch.tensor(find_unit_indices(pairs, spec.history_length)),
        )

    @property
    def labelled_mask(self) -> Tensor:
        """Whether every target of each row has a label."""
        return self.targets.isfinite().all(1)

    def build_training_set(self, seed: int = 0) -> TrainingSet | None:
        """Return the fully labelled rows, or None if they are fewer than `MIN_ROW_COUNT`."""
        mask = self.labelled_mask
        if mask.sum() < MIN_ROW_COUNT:
            return None
        return TrainingSet(self.inputs[mask], self.targets[mask], self.unit_indices[mask], seed)
