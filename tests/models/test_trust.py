"""The shipped models in the scenes of `benchmarks/trust.py`, which are beyond their range."""

from functools import cache

import numpy as np
import pytest
from trust import measure_scene
from trust_scenes import SCENE_BUILDERS

from vlip.models.sensors import get_shipped_model_path
from vlip.pipeline.api import Model

MAX_WRONG_FRACTION = 0.03
MIN_ORDINARY_OK_FRACTION = 0.96
PROFILE_NAMES = ["capacitive", "phone", "muca", "mtk", "tof", "tmf8820", "tmf8820-distances"]

pytestmark = pytest.mark.slow


@cache
def measure_scenes(name, data_directory):
    model = Model.load(get_shipped_model_path(name))
    scenes = SCENE_BUILDERS[model.spec.sensor](model, data_directory, np.random.default_rng(0))
    return {scene.name: (scene.is_ordinary, measure_scene(model, scene)) for scene in scenes}


@pytest.mark.parametrize("name", PROFILE_NAMES)
def test_ok_is_rarely_wrong_and_ordinary_frames_stay_ok(name, data_directory):
    for scene_name, (is_ordinary, result) in measure_scenes(name, data_directory).items():
        if is_ordinary:
            assert result.ok >= MIN_ORDINARY_OK_FRACTION, scene_name
        else:
            assert result.wrong <= MAX_WRONG_FRACTION, scene_name


@pytest.mark.parametrize("name", ["capacitive", "phone", "muca", "mtk"])
def test_two_real_fingers_are_never_absent(name, data_directory):
    _, result = measure_scenes(name, data_directory)["Two real touches, added"]
    assert result.absent == 0
    assert result.commonest_reason == "multiple_targets"


@pytest.mark.parametrize("name", ["tmf8820", "tmf8820-distances"])
def test_real_planes_are_covered_by_narrow_intervals(name, data_directory):
    _, result = measure_scenes(name, data_directory)["Real planes"]
    assert result.coverages.min() >= 0.85
    assert (result.widths < [0.035, 0.6, 0.6]).all()
