"""The public sets of real pairs, each split into pairs to fit and pairs to score.

With `validate`, the scored pairs come from the training part, so that defaults can be tuned.
"""

import json
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

ROW_ARRAYS = ("frames", "targets", "times", "sequence", "group")
SECTOR_DEG = 10
SECTOR_STRIDE = 5
TEST_RUNS_CM = (150, 300, 450)
VALIDATION_RUNS_CM = (200, 400)


class Dataset(NamedTuple):
    """A way to load a set, and the error that its authors or its README use.

    Attributes:
        load: Maps the data directory and `validate` to the training pairs and the scored pairs.
        metric: "MAE" or "RMSE", over the `columns` of the targets.
        unit: The unit of the reported figures.
        unit_factor: The number of those units in one of the targets' own.
        columns: The targets that are scored.
        published: The authors' figure, in `unit`.
    """

    load: Callable
    metric: str
    unit: str
    unit_factor: float
    columns: slice = slice(None)
    published: str = ""


def read_arrays(path):
    """Return the arrays of an `.npz` file."""
    with np.load(path) as archive:
        return dict(archive)


def select_rows(pairs, mask):
    """Return the rows of `pairs` where `mask` is true."""
    return {name: array[mask] if name in ROW_ARRAYS else array for name, array in pairs.items()}


def split_rows(pairs, is_scored):
    """Return the rows to fit, and the rows where `is_scored` is true."""
    return select_rows(pairs, ~is_scored), select_rows(pairs, is_scored)


def load_eflesh(directory, validate):
    """Use the authors' shuffled split."""
    pairs = read_arrays(directory / "eflesh/train.npz")
    if validate:
        return split_rows(pairs, np.arange(len(pairs["frames"])) % 7 == 0)
    return pairs, read_arrays(directory / "eflesh/test.npz")


def load_eflesh_force(directory, validate):
    """Score a third run of presses."""
    pairs = read_arrays(directory / "eflesh/force_train.npz")
    if validate:
        return split_rows(pairs, np.arange(len(pairs["frames"])) >= 0.75 * len(pairs["frames"]))
    return pairs, read_arrays(directory / "eflesh/force_test.npz")


def load_mars(directory, validate):
    """Use the authors' split, which has the same people on both sides."""
    scored_name = "validate" if validate else "test"
    return tuple(read_arrays(directory / f"mars/{name}.npz") for name in ("train", scored_name))


def read_uwb(directory):
    """Return both parts of the authors' split as one set."""
    train, test = (read_arrays(directory / f"uwb_angle/{name}.npz") for name in ("train", "test"))
    return train | {
        name: np.concatenate([train[name], test[name]]) for name in train.keys() & ROW_ARRAYS
    }


def load_uwb_sectors(directory, validate):
    """Hold out every fifth sector of the angle. The sectors are the groups."""
    pairs = read_uwb(directory)
    degrees = np.degrees(pairs["targets"][:, 0]).round().astype(int) % 360
    pairs["group"] = degrees // SECTOR_DEG
    pairs, scored_pairs = split_rows(pairs, pairs["group"] % SECTOR_STRIDE == 0)
    if validate:
        return split_rows(pairs, pairs["group"] % (2 * SECTOR_STRIDE) == 2)
    return pairs, scored_pairs


def load_uwb_runs(directory, validate):
    """Hold out whole runs, each of which has its own distance and so its own echoes."""
    pairs = read_uwb(directory)
    pairs, scored_pairs = split_rows(pairs, np.isin(pairs["group"], TEST_RUNS_CM))
    if validate:
        return split_rows(pairs, np.isin(pairs["group"], VALIDATION_RUNS_CM))
    return pairs, scored_pairs


def load_capcontact(directory, validate):
    """Hold out two people."""
    pairs = read_arrays(directory / "capcontact/touch_pairs.npz")
    pairs, scored_pairs = split_rows(pairs, pairs["group"] > 5)
    return split_rows(pairs, pairs["group"] == 5) if validate else (pairs, scored_pairs)


def load_pyramid(directory, validate):
    """Infer a robot's position from photon histograms of a pyramid. Hold out every fifth.

    The captures go through eight elevations in turn, so the held-out ones include all of those.
    """
    captures = json.loads((directory / "tmf8820/pyramid.json").read_text())
    pairs = {
        "frames": np.array([capture["hists"] for capture in captures], np.float32),
        "targets": np.array([capture["pose"] for capture in captures])[:, :3, 3],
        "names": np.array(["robot.x", "robot.y", "robot.z"]),
    }
    pairs, scored_pairs = split_rows(pairs, np.arange(len(captures)) % 5 == 3)
    if validate:
        return split_rows(pairs, np.arange(len(pairs["frames"])) % 7 == 1)
    return pairs, scored_pairs


DATASETS = {
    "eflesh": Dataset(load_eflesh, "RMSE", "mm in x", 1e3, slice(1), "0.5"),
    "eflesh-force": Dataset(load_eflesh_force, "RMSE", "N", 1),
    "mars": Dataset(load_mars, "MAE", "cm", 100, published="5.87"),
    "uwb-sectors": Dataset(load_uwb_sectors, "MAE", "degrees", 180 / np.pi, slice(1)),
    "uwb-runs": Dataset(load_uwb_runs, "MAE", "degrees", 180 / np.pi, slice(1)),
    "capcontact": Dataset(load_capcontact, "RMSE", "mm", 1e3, slice(2)),
    "pyramid": Dataset(load_pyramid, "RMSE", "mm", 1e3),
}
