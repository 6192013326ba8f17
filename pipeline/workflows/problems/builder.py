"""Combining a sensor, pairs, a prior and a simulator into one `Problem`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from vlip.drivers.arrays.named_arrays import NamedArrays
from vlip.drivers.arrays.target_conversion import convert_to_common_units, convert_to_space
from vlip.drivers.datasets.pairs import (
    check_has_ground_truth,
    estimate_rate_hz,
    has_labels,
    read_pairs,
    read_prior_examples,
)
from vlip.models.core.problem import ModelSpec, Problem
from vlip.models.core.simulator import Simulator, ValidatedSimulator
from vlip.models.data.empirical_prior import EmpiricalPrior, build_empirical_prior
from vlip.models.data.pairs import Pairs
from vlip.models.sensors import SENSORS
from vlip.pipeline.workflows.problems.built_in import (
    find_sensor_problem,
    has_all_targets,
    restrict_to_named_targets,
)
from vlip.pipeline.workflows.problems.custom import (
    build_classification_problem,
    build_custom_problem,
)


def build_problem(
    pair_files: Sequence[NamedArrays],
    *,
    prior_file: NamedArrays | None,
    simulator: Simulator | None,
    sensor: str | None,
    profile: str | Path | None,
    history_length: int | None,
) -> tuple[Problem, Pairs | None]:
    """Return the problem that the inputs of `fit` define, and the pairs if there are any.

    `prior_file`, `simulator` and `history_length` override those of a built-in sensor.
    """
    if not (sensor or pair_files or (prior_file and simulator)):
        raise ValueError(
            "there is nothing to fit; pass `sensor=`, `pairs=`, or both `prior=` and `simulator=`"
        )
    if profile and not sensor:
        raise ValueError("`profile=` applies only to a built-in sensor; pass `sensor=` too")
    for arrays in pair_files:
        check_has_ground_truth(arrays)
    sensor_problem = find_sensor_problem(pair_files, sensor, profile)

    if any(has_labels(arrays) for arrays in pair_files):
        if prior_file or simulator:
            raise ValueError(
                "classes are learned from the pairs alone; drop `prior=` and `simulator=`"
            )
        return build_classification_problem(pair_files, sensor_problem, history_length)

    default_history_length = sensor_problem.spec.history_length if sensor_problem else 1
    has_history = (history_length or default_history_length) > 1
    is_sensor_selected = False
    if sensor_problem:
        is_sensor_selected = (
            bool(sensor) or SENSORS[sensor_problem.spec.sensor].is_inferred_from_pairs
        )
        if not (prior_file or simulator):
            sensor_problem = restrict_to_named_targets(sensor_problem, pair_files)
    if (
        sensor_problem
        and is_sensor_selected
        and has_all_targets(pair_files, sensor_problem.spec.space)
    ):
        problem = sensor_problem
        pair_files = [convert_to_space(arrays, problem.spec.space) for arrays in pair_files]
        if prior_file:
            prior_file = convert_to_space(prior_file, problem.spec.space)
        pairs = None
        prior_examples = None
        if pair_files:
            pairs = read_pairs(
                pair_files,
                problem.spec.frame_spec,
                problem.spec.space.names,
                has_history=has_history,
            )
        if simulator or (prior_file and not pairs):
            # The high-fidelity simulator would ignore the user's simulator and prior.
            problem = replace(
                problem, sample_high_fidelity=None, sample_edge_case=None, sample_scene=None
            )
    else:
        if prior_file:
            *pair_files, prior_file = convert_to_common_units([*pair_files, prior_file])
        else:
            pair_files = convert_to_common_units(pair_files)
        problem, pairs, prior_examples = build_custom_problem(
            pair_files, prior_file, simulator, sensor_problem, has_history=has_history
        )

    if history_length:
        problem = problem.replace_spec(history_length=history_length)
    spec = problem.spec
    if simulator:
        validated_simulator = ValidatedSimulator(simulator, spec.space.shape, spec.frame_spec)
        problem = replace(problem, simulator=validated_simulator)
    if prior_file:
        is_rate_known = bool(sensor_problem or not pair_files or estimate_rate_hz(pair_files))
        examples = prior_examples or read_prior_examples(prior_file, spec.space.names)
        prior = _build_prior(spec, prior_file, examples, is_frame_rate_known=is_rate_known)
        problem = replace(problem, prior=prior)
    return problem, pairs


def _build_prior(
    spec: ModelSpec, prior_file: NamedArrays, examples: Pairs, *, is_frame_rate_known: bool
) -> EmpiricalPrior:
    """Build a prior from the examples, resampled to the frame rate if both rates are known."""
    frame_rate_hz = spec.frame_spec.rate_hz
    prior_rate_hz = estimate_rate_hz([prior_file]) or frame_rate_hz
    rows_per_frame = prior_rate_hz / frame_rate_hz if is_frame_rate_known else 1
    return build_empirical_prior(spec, examples, rows_per_frame)
