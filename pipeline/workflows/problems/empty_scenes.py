"""Adding recorded frames with no target to a problem."""

from collections.abc import Sequence
from dataclasses import replace

from vlip.drivers.arrays.named_arrays import NamedArrays
from vlip.drivers.datasets.unlabelled import EMPTY_ARRAY, read_unlabelled_sequences
from vlip.models.core.problem import Problem
from vlip.models.core.task import Task


def add_empty_scenes(
    problem: Problem, empty_files: Sequence[NamedArrays], pair_files: Sequence[NamedArrays]
) -> Problem:
    """Return `problem` with the frames of `empty_files`, and the `empty` arrays of `pair_files`.

    Raises:
        ValueError: If there are `empty_files`, and the model cannot learn from them.
    """
    obstacle = _describe_obstacle(problem)
    if obstacle and empty_files:
        raise ValueError(f"`empty=` does not apply to {obstacle}; drop it")
    if obstacle:
        return problem
    frame_spec = problem.spec.frame_spec
    collected_files = [arrays for arrays in pair_files if EMPTY_ARRAY in arrays]
    empty_frames = read_unlabelled_sequences(empty_files, frame_spec)
    empty_frames += read_unlabelled_sequences(collected_files, frame_spec, EMPTY_ARRAY)
    return replace(problem, empty_frames=empty_frames)


def _describe_obstacle(problem: Problem) -> str:
    task = problem.spec.task
    if task is Task.CLASSIFICATION:
        return "classes, for which an empty scene is one more class"
    if task in (Task.IMPUTATION, Task.IMAGE_PRIOR):
        return "a model that has no target"
    if problem.sample_edge_case:
        return "this sensor, whose model learns empty scenes from simulated motion"
    return ""
