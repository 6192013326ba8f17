"""How often each model is `ok` and wrong, in ordinary scenes and in those beyond its range.

Usage:
    python benchmarks/trust.py $VLIP_DATA [MODEL ...] [--models DIRECTORY]

A frame is wrong if it is `ok` and, for every target in the scene, some value of the pose is off by
more than its interval's whole width. Where there is no true pose, every `ok` frame is wrong. In an
ordinary scene, every frame that is not `ok` is a false alarm. The users' sensors are fitted first.
"""

import argparse
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
from synthetic_sensors import SENSORS as INVENTED_SENSORS
from tables import print_table
from trust_scenes import SCENE_BUILDERS, list_user_scenes

from vlip.models.sensors import SENSORS, get_shipped_model_path
from vlip.pipeline.api import Model, fit, infer

SEED = 19
TRAINING_PAIR_COUNT = 500
HEADER = ["Scene", "`ok`", "`ok` and wrong", "`absent`", "Commonest reason", "Coverage", "Widths"]


class SceneResult(NamedTuple):
    """Fractions of a scene's frames, and for one target the coverage and width of each value."""

    ok: float
    wrong: float
    absent: float
    commonest_reason: str
    coverages: np.ndarray | None
    widths: np.ndarray | None


def measure_scene(model, scene):
    """Return the `SceneResult`. Coverage counts the frames that have a pose."""
    result = infer(scene.arrays, model=model, samples=2, workers=0)
    statuses = result["status"][scene.rows]
    keys = ("pose", "pose_lower", "pose_upper") if "pose" in result else ("mean", "lower", "upper")
    mean, lower, upper = (result[key][scene.rows].reshape(len(statuses), -1) for key in keys)
    is_ok = statuses == "ok"
    is_wrong = is_ok.copy()
    coverages = widths = None
    for poses in scene.poses:
        errors = model.spec.space.pose_space.compute_difference(poses[scene.rows], mean)
        is_wrong &= (abs(errors) > upper - lower).any(axis=1)
        if len(scene.poses) == 1 and is_ok.mean() > 0.5:
            is_covered = (lower <= mean + errors) & (mean + errors <= upper)
            coverages = is_covered[statuses != "absent"].mean(axis=0)
            widths = np.nanmedian(upper - lower, axis=0)
    reasons = Counter(result["reason"][scene.rows][statuses == "unfamiliar"]).most_common(1)
    reason = reasons[0][0] if reasons else ""
    absent = np.mean(statuses == "absent")
    return SceneResult(is_ok.mean(), is_wrong.mean(), absent, reason, coverages, widths)


def format_row(scene, result):
    """Return the table's row for `scene`."""
    has_truth = scene.poses or not scene.is_ordinary
    row = [scene.name, f"{result.ok:.1%}", f"{result.wrong:.1%}" if has_truth else ""]
    row += [f"{result.absent:.1%}", result.commonest_reason]
    if result.coverages is None:
        return [*row, "", ""]
    coverage = f"{result.coverages.min():.0%} to {result.coverages.max():.0%}"
    return [*row, coverage, ", ".join(f"{width:.2g}" for width in result.widths[:3])]


def iterate_models(name, arguments):
    """Yield the title, the model and the scenes of each table for `name`."""
    rng = np.random.default_rng(SEED)
    if name not in INVENTED_SENSORS:
        path = get_shipped_model_path(name)
        model = Model.load(arguments.models / path.name if arguments.models else path)
        yield name, model, SCENE_BUILDERS[model.spec.sensor](model, arguments.directory, rng)
        return
    sensor = INVENTED_SENSORS[name]
    pairs = sensor.sample_pairs(TRAINING_PAIR_COUNT, rng)
    for title, simulator in ((name, sensor.simulator), (f"{name}, no simulator", None)):
        yield title, fit(pairs, simulator=simulator, workers=0), list_user_scenes(sensor, rng)


def main():
    """Print a table for each model."""
    shipped_names = [name for sensor in SENSORS.values() for name in sensor.shipped_profile_names]
    names = [*shipped_names, *INVENTED_SENSORS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="the directory of the public recordings")
    parser.add_argument("names", nargs="*", choices=names)
    parser.add_argument("--models", type=Path, help="a directory to use for the shipped models")
    arguments = parser.parse_args()
    for name in arguments.names or names:
        for title, model, scenes in iterate_models(name, arguments):
            rows = (format_row(scene, measure_scene(model, scene)) for scene in scenes)
            print_table([title, *HEADER[1:]], rows)


if __name__ == "__main__":
    main()
