"""Simulates frames from a model file alone, with the forward model that it learned."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.random import Generator

from vlip.models.core.problem import LabelledSequence, ModelSpec, Problem
from vlip.models.core.task import Task
from vlip.models.data.empirical_prior import EmpiricalPrior
from vlip.models.deployment.model_file import Model
from vlip.models.export import rebuild_network
from vlip.models.factory import INVERTIBLE_FRONT_ENDS
from vlip.models.networks.encoders.front_end import PlainFrontEnd, RelativeFrontEnd
from vlip.models.networks.estimators.image import ImageEstimator
from vlip.models.networks.estimators.inverse_model import InverseModel
from vlip.models.sensors import SENSORS, get_front_end_sensor

Prior = Callable[[Generator], np.ndarray]
SequenceSimulator = Callable[[np.ndarray, Generator], LabelledSequence]


def build_model_simulator(
    model: Model, prior: Prior | None = None
) -> Callable[[Generator], LabelledSequence]:
    """Return a function that samples one sequence of targets with its simulated frames.

    The targets come from `prior`, or by default from the prior that `model` was trained on. The
    frames are as the sensor sends them, before the model's correction.

    Raises:
        ValueError: The model holds no forward model that gives whole frames, or there is no prior.
    """
    sample_sequence = _build_graph_simulator(model, prior)
    correction = model.correction
    frame_spec = model.spec.frame_spec
    if not correction.to_arrays():
        return sample_sequence

    def sample_sensor_sequence(rng: Generator) -> LabelledSequence:
        sequence = sample_sequence(rng)
        values = correction.distort_frames(frame_spec.flatten(sequence.frames))
        shift = np.resize(correction.target_shift, len(model.spec.space))
        return sequence._replace(
            frames=frame_spec.from_real(values), targets=sequence.targets + shift
        )

    return sample_sensor_sequence


def _build_graph_simulator(
    model: Model, prior: Prior | None
) -> Callable[[Generator], LabelledSequence]:
    spec = model.spec
    if spec.task is Task.CLASSIFICATION:
        raise ValueError(
            "a classifier cannot simulate frames; pass a `model=` of continuous targets"
        )
    arrays = model.forward_arrays
    has_invertible_front_end = spec.front_end in INVERTIBLE_FRONT_ENDS
    sensor = get_front_end_sensor(spec.front_end)
    hooks = sensor.forward_model if sensor else None
    problem = _build_sensor_problem(spec)
    is_trained_on_device = model.training_metadata["method"] == "device"

    if has_invertible_front_end and (prior or arrays):
        simulate = _build_likelihood_simulator(model)
        sample_targets = prior or EmpiricalPrior(
            spec, arrays["examples"], arrays["sequence_indices"]
        )
    elif hooks and arrays and problem and problem.prior:
        simulate = hooks.load(spec, arrays).sample_sequence
        sample_targets = prior or problem.prior
    elif is_trained_on_device and problem and problem.sample_high_fidelity and not prior:
        return problem.sample_moving_target
    elif problem and not has_invertible_front_end and not hooks:
        raise ValueError(
            "`model=` has learned only the features of frames, so it cannot simulate whole "
            f"frames; use `sensor={problem.spec.sensor!r}` instead"
        )
    elif spec.front_end == "points":
        raise ValueError("`model=` has learned only the density of points, so it cannot list them")
    else:
        raise ValueError(
            "`model=` holds no forward model or no prior; fit a model on labelled pairs"
        )
    return lambda rng: simulate(sample_targets(rng), rng)


def _build_sensor_problem(spec: ModelSpec) -> Problem | None:
    """Return the problem of the built-in sensor whose profile `spec` holds, if it holds one."""
    sensor = get_front_end_sensor(spec.front_end) or SENSORS.get(spec.sensor)
    if sensor is None or not spec.profile:
        return None
    return sensor.build_problem(spec.profile)


def _build_likelihood_simulator(model: Model) -> SequenceSimulator:
    """Sample frames from the model's likelihood network.

    That network was trained on the forward model's output, so it needs no simulator.
    """
    network = rebuild_network(model)
    front_end = network.front_end
    assert isinstance(front_end, PlainFrontEnd | RelativeFrontEnd)
    assert isinstance(network, InverseModel | ImageEstimator)

    def simulate_sequence(targets: np.ndarray, rng: Generator) -> LabelledSequence:
        noise = rng.standard_normal((len(targets), front_end.feature_count), np.float32)
        features = network.sample_features(torch.tensor(targets), torch.tensor(noise))
        real_frames = front_end.inverse_transform(features).numpy()
        return LabelledSequence.from_arrays(model.spec.frame_spec.from_real(real_frames), targets)

    return simulate_sequence
