"""Finding repeated poses and correlated neighbours in pairs that have no sequences."""

import numpy as np
import pytest

from vlip.models.core.problem import ModelSpec
from vlip.models.core.spaces import FrameSpec, TargetSpace
from vlip.models.data.independence import group_dependent_rows
from vlip.models.data.pairs import Pairs
from vlip.models.data.splitting import split_pairs

SPACE = TargetSpace(("x", "y", "z"), ("m",) * 3, (-np.inf,) * 3, (np.inf,) * 3, (3,))
SPEC = ModelSpec(SPACE, FrameSpec((1,), is_complex=False, rate_hz=10))


def group_rows(targets, **fields):
    """Group pairs whose frames hold their original row indices."""
    frames = np.arange(len(targets))[:, None]
    return group_dependent_rows(SPEC, Pairs(frames, targets.astype(np.float32), **fields))


def read_original_rows(pairs):
    return pairs.frames[pairs.row_indices][:, 0]


@pytest.mark.parametrize(
    ("is_shuffled", "jitter"),
    [(False, 0), (True, 0), (False, 1e-3)],
    ids=["runs", "shuffled", "jitter"],
)
def test_no_pose_is_on_both_sides_of_a_split(is_shuffled, jitter):
    rng = np.random.default_rng(0)
    pose_indices = np.repeat(np.arange(80), 15)
    if is_shuffled:
        rng.shuffle(pose_indices)
    targets = rng.random((80, 3))[pose_indices] + rng.normal(0, jitter, (1200, 3))
    pairs = group_rows(targets)
    assert 76 <= pairs.sequence_count <= 80
    np.testing.assert_allclose(
        pairs.targets[pairs.row_indices], targets[read_original_rows(pairs)], 1e-6
    )
    poses_by_set = [
        set(pose_indices[read_original_rows(part)]) for part in split_pairs(pairs, 1, rng)
    ]
    assert sum(map(len, poses_by_set)) == 80


def test_slow_trajectory_is_cut_into_segments():
    times = np.linspace(0, 60, 3000)[:, None]
    pairs = group_rows(np.sin(times * [0.31, 0.53, 0.83] + [0, 1, 2]))
    assert 20 <= pairs.sequence_count <= 100


def test_pose_that_two_groups_share_stays_in_each():
    targets = np.tile(np.random.default_rng(0).random((20, 3)), (6, 1))
    group_ids = np.repeat(["a", "b"], 60)
    pairs = group_rows(targets, group_ids=group_ids)
    assert pairs.sequence_count == 40
    np.testing.assert_array_equal(pairs.group_ids, group_ids[read_original_rows(pairs)])


@pytest.mark.parametrize("layout", ["random", "sorted", "raster", "idle", "levels", "constant"])
def test_independent_rows_are_unchanged(layout):
    rng = np.random.default_rng(0)
    targets = rng.random((1000, 3))
    variants = {
        "random": targets,
        "sorted": np.sort(targets, axis=0),
        "raster": np.indices((10, 10, 10)).reshape(3, -1).T,
        "idle": targets * (rng.random((1000, 1)) < 0.4),
        "levels": targets[rng.integers(5, size=1000)],
        "constant": np.ones_like(targets),
    }
    assert group_rows(variants[layout]).sequence_ids is None
