"""Recording the statistics of the training frames, against which drift is later measured."""

import math

import numpy as np

from vlip.calibration.drift import FrameStatistics
from vlip.models.core.problem import FeatureSequence, LabelledSequence
from vlip.models.core.task import Task
from vlip.models.data.splitting import find_unit_indices
from vlip.models.deployment.model_file import EMPTY_SCENE, TARGET_SCENE
from vlip.models.training.trainer import Trainer

MAX_FRAME_SIZE = 1 << 12  # values; the statistics hold about 18 frames' worth
MAX_FRAME_COUNT = 4000
MAX_VALUE_COUNT = 1 << 20
EMPTY_UNIT_COUNT = 100  # consecutive empty frames may be correlated, so they count as this many


def measure_frame_statistics(trainer: Trainer) -> dict[str, FrameStatistics]:
    """Return the statistics of each kind of scene that has enough frames."""
    spec = trainer.network.spec
    frame_size = math.prod(spec.frame_spec.real_shape)
    if frame_size > MAX_FRAME_SIZE or spec.task in (Task.IMPUTATION, Task.IMAGE_PRIOR):
        return {}
    row_count = min(MAX_FRAME_COUNT, MAX_VALUE_COUNT // frame_size)
    statistics = {}
    if pairs := trainer.all_pairs:
        pairs = pairs.sample_subset(row_count, independent_rows=spec.history_length == 1)
        examples = LabelledSequence.concatenate(pairs.iterate_chunks())
        frames = spec.frame_spec.flatten(examples.frames)
        unit_indices = find_unit_indices(pairs, spec.history_length)
        if trainer.all_pairs.has_static_poses:  # a subset's gaps would split a pose
            unit_indices = np.unique(examples.targets, axis=0, return_inverse=True)[1]
        statistics[TARGET_SCENE] = FrameStatistics.fit(frames, examples.targets, unit_indices)
    elif trainer.method != "device" and not isinstance(trainer.examples[0], FeatureSequence):
        examples = LabelledSequence.concatenate(trainer.examples)
        frames = spec.frame_spec.flatten(examples.frames[:row_count])
        unit_indices = np.arange(len(frames)) // spec.history_length
        statistics[TARGET_SCENE] = FrameStatistics.fit(
            frames, examples.targets[:row_count], unit_indices
        )
    if trainer.problem.empty_frames:
        frames = spec.frame_spec.flatten(np.concatenate(trainer.problem.empty_frames)[:row_count])
        unit_indices = np.arange(len(frames)) * EMPTY_UNIT_COUNT // len(frames)
        statistics[EMPTY_SCENE] = FrameStatistics.fit(frames, frames[:, :0], unit_indices)
    return {scene: values for scene, values in statistics.items() if values}
