"""The problem of fine-tuning an existing model on new pairs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from vlip.drivers.arrays.named_arrays import NamedArrays
from vlip.models.core.problem import Problem
from vlip.models.core.task import Task
from vlip.models.data.pairs import Pairs
from vlip.models.deployment.model_file import Model
from vlip.models.sensors import get_front_end_sensor
from vlip.pipeline.workflows.calibrate import match_model_and_pairs


def build_fine_tuning_problem(
    model: Model, pair_files: Sequence[NamedArrays], fixed_options: Mapping[str, object]
) -> tuple[Problem, Pairs]:
    """Return the problem that `model` solves, and the pairs in its targets and units.

    Args:
        model: The model to start from.
        pair_files: The new pairs.
        fixed_options: The arguments of `fit` that `model` determines, by name. Each must be None
            or "auto".
    """
    spec = model.spec
    for name, value in fixed_options.items():
        if value is not None and value != "auto":
            raise ValueError(f"`init=` fine-tunes a model on `pairs=` alone; drop `{name}=`")
    if spec.task in (Task.IMPUTATION, Task.IMAGE_PRIOR):
        raise ValueError(
            f"`init=` needs a model that infers targets or classes; got one for "
            f"{spec.task.name.lower().replace('_', ' ')}"
        )
    if not pair_files:
        raise ValueError("`init=` needs new pairs to fine-tune on; pass `pairs=`")
    _, pairs = match_model_and_pairs(model, pair_files)
    sensor = get_front_end_sensor(spec.front_end)
    if sensor and spec.profile:
        problem = sensor.build_problem(spec.profile)
        if problem.spec.space == spec.space:
            return replace(problem, spec=spec), pairs
    return Problem(spec), pairs


def apply_model_correction(
    model: Model, problem: Problem, pairs: Pairs | None
) -> tuple[Problem, Pairs | None]:
    """Return the problem and the pairs with their frames as the graph of `model` reads them."""
    frame_spec = model.spec.frame_spec
    empty_frames = [
        frame_spec.from_real(model.correction.correct_frames(frame_spec.flatten(frames)))
        for frames in problem.empty_frames
    ]
    corrected_pairs = model.correction.correct_pairs(pairs, frame_spec) if pairs else None
    return replace(problem, empty_frames=empty_frames), corrected_pairs
