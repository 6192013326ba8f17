"""The table of tasks, and the choice of method, encoder, decoder and hyperparameters."""

import math

import numpy as np
import pytest

from vlip.models.core.problem import ModelSpec, Problem
from vlip.models.core.spaces import FrameSpec, TargetSpace
from vlip.models.core.task import Task
from vlip.models.data.pairs import Pairs
from vlip.models.factory import ESTIMATORS
from vlip.models.sensors import SENSORS
from vlip.models.training.methods import (
    METHOD_DESCRIPTIONS,
    METHOD_REQUIREMENTS,
    select_candidate_methods,
)
from vlip.models.training.tasks import (
    TASK_CONFIGS,
    choose_decoder,
    choose_encoder,
    choose_hyperparameters,
)


def build_spec(shape, front_end="plain", **space_options):
    """Return a spec whose frames and targets both have `shape`."""
    count = math.prod(shape)
    names = tuple(f"value[{index}]" for index in range(count))
    space = TargetSpace(
        names, ("",) * count, (0.0,) * count, (1.0,) * count, shape, **space_options
    )
    return ModelSpec(space, FrameSpec(shape, is_complex=False, rate_hz=10), front_end=front_end)


def select_methods(method, problem, pairs=None):
    return select_candidate_methods(method, TASK_CONFIGS[problem.spec.task].methods, problem, pairs)


def test_the_tables_cover_every_task_and_method():
    assert TASK_CONFIGS.keys() == ESTIMATORS.keys() == set(Task)
    methods = {"init"}  # `init=` selects it, for any task that has targets
    for config in TASK_CONFIGS.values():
        methods.update(config.methods)
    assert methods == METHOD_DESCRIPTIONS.keys() == METHOD_REQUIREMENTS.keys()


@pytest.mark.parametrize(
    ("spec", "encoder", "decoder"),
    [
        (build_spec((3,)), "dense", ""),
        (build_spec((2,), directions=((0, 1),)), "dense", "vitamin"),
        (build_spec((3,), is_categorical=True), "dense", ""),
        (build_spec((8, 8)), "dense", "structured"),
        (build_spec((65, 64)), "convolutional", "structured"),
        (build_spec((8, 8), pixel_m=1e-3), "dense", ""),
        (build_spec((3,), "gaps"), "dense", ""),
        (build_spec((8, 8), "gaps"), "convolutional", ""),
        (build_spec((8, 8), "image"), "dense", "structured"),
    ],
)
def test_default_encoder_and_decoder(spec, encoder, decoder):
    assert choose_encoder(spec, "auto") == encoder
    assert choose_decoder(spec, "auto") == decoder


@pytest.mark.parametrize(
    ("choose", "spec", "name", "message"),
    [
        (choose_encoder, build_spec((3,)), "deep", "dense, convolutional; got 'deep'"),
        (choose_encoder, build_spec((3,), "gaps"), "convolutional", "drop `encoder=`"),
        (choose_decoder, build_spec((3,)), "deep", "autoregressive; got 'deep'"),
        (choose_decoder, build_spec((3,)), "diagonal", "use one of auto, vitamin"),
        (choose_decoder, build_spec((8, 8), "gaps"), "diagonal", "drop `decoder=`"),
    ],
)
def test_unsupported_encoders_and_decoders_are_rejected(choose, spec, name, message):
    with pytest.raises(ValueError, match=message):
        choose(spec, name)


@pytest.mark.parametrize(
    ("front_end", "method", "message"),
    [
        ("plain", "auto", "no training data"),
        ("plain", "guess", "got 'guess'"),
        ("plain", "simulator", "requires a prior and a simulator"),
        ("plain", "tae", "requires `unlabelled=` frames"),
        ("gaps", "vici", "drop `method=`"),
    ],
)
def test_infeasible_methods_are_rejected(front_end, method, message):
    with pytest.raises(ValueError, match=message):
        select_methods(method, Problem(build_spec((3,), front_end)))


@pytest.mark.parametrize(("output", "expected"), [("complex", "vici"), ("magnitude", "device")])
def test_a_sensor_can_choose_the_method(output, expected):
    problem = SENSORS["soli"].build_problem({"output": output})
    frames = np.zeros((100, *problem.spec.frame_spec.shape), problem.spec.frame_spec.dtype)
    pairs = Pairs(frames, np.zeros((100, len(problem.spec.space)), np.float32))
    assert select_methods("auto", problem, pairs) == [expected]


def test_hyperparameters_follow_the_front_end_and_not_the_sensor_name():
    def choose_defaults(problem):
        return choose_hyperparameters(problem, "simulator", None, encoder="auto", decoder="auto")

    radar_problem = SENSORS["soli"].build_problem({})
    plain_problem = radar_problem.replace_spec(front_end="plain")
    assert choose_defaults(radar_problem) != choose_defaults(plain_problem)
    for problem in (radar_problem, plain_problem):
        assert choose_defaults(problem.replace_spec(sensor="mine")) == choose_defaults(problem)
