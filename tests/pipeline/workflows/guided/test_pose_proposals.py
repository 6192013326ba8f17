"""Proposing poses from their bounds, and prompting in the user's units."""

import numpy as np
import pytest
from scipy.stats import qmc

from vlip.pipeline.api import collect
from vlip.pipeline.workflows.guided import pose_design
from vlip.pipeline.workflows.guided.pose_design import build_design


@pytest.fixture
def collect_prompts(tmp_path, monkeypatch):
    """Return a function that collects from a file, and returns the prompts and the pairs."""
    monkeypatch.setattr(pose_design, "REVERSAL_TRIALS", 100)
    np.savez(tmp_path / "frames.npz", frames=np.ones((30, 2)))

    def run_collect(poses, **options):
        prompts = []
        paths = (tmp_path / "frames.npz", tmp_path / "pairs.npz")
        collect(poses, *paths, prompts.append, frames=1, **options)
        return prompts, np.load(paths[1])

    return run_collect


def test_design_is_even_short_and_uncorrelated_with_time():
    points = build_design(30, 2, seed=0)
    halton_points = qmc.Halton(2, scramble=False).random(30)
    assert qmc.discrepancy((29 * points + 0.5) / 30) < qmc.discrepancy(halton_points) / 2
    np.testing.assert_allclose(np.sort(points.T), [np.linspace(0, 1, 30)] * 2)
    random_step = 0.5214  # the mean distance between two uniform points of the unit square
    assert np.linalg.norm(np.diff(points, axis=0), axis=1).mean() < 0.7 * random_step
    for drift in (np.arange(30), np.exp(-np.arange(30) / 10)):
        assert abs(np.corrcoef(drift, points.T)[0, 1:]).max() < 0.1


@pytest.mark.parametrize(
    "text",
    ["x (mm),a (deg)\n35,-10\n", "Rig 2\nx;a\nmm;deg\n35,0;-10\n", "x_mm,a [deg]\n35,-10\n"],
)
def test_prompt_has_the_units_of_the_table(collect_prompts, tmp_path, text):
    (tmp_path / "poses.csv").write_text(text)
    prompts, pairs = collect_prompts(tmp_path / "poses.csv")
    assert prompts == ["Pose 1 of 1: x 35 mm, a -10 deg. Press Enter"]
    np.testing.assert_allclose(pairs["targets"], [[0.035, -10]])
    assert pairs["units"].tolist() == ["m", "deg"]


@pytest.mark.parametrize(
    "bounds", [["x=0:200mm", "a=-45:45:15 deg"], {"x (mm)": (0, 200), "a (deg)": (-45, 45, 15)}]
)
def test_stored_pose_is_the_prompted_one(collect_prompts, bounds):
    prompts, pairs = collect_prompts(None, bounds=bounds, propose=14)
    prompted = np.array([[int(prompt.split()[index]) for index in (5, 8)] for prompt in prompts])
    np.testing.assert_allclose(pairs["targets"], prompted * [1e-3, 1])
    assert (prompted[:, 0].min(), prompted[:, 0].max()) == (0, 200)
    assert sorted(prompted[:, 1]) == sorted([-45, -30, -15, 0, 15, 30, 45] * 2)
    assert pairs["units"].tolist() == ["m", "deg"]


def test_rows_of_a_table_bound_a_saved_proposal(collect_prompts, tmp_path, run_command):
    (tmp_path / "bounds.csv").write_text("z (cm)\n30\n10\n")
    path = tmp_path / "poses.csv"
    run_command("collect", tmp_path / "bounds.csv", "--propose", 5, "--out", path)
    assert path.read_text().startswith("z (cm)\n")
    _, pairs = collect_prompts(path)
    np.testing.assert_allclose(np.sort(pairs["targets"].ravel()), [0.1, 0.15, 0.2, 0.25, 0.3])


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ("--propose 9 --bounds x=5:1", "lower bound of x"),
        ("--propose 9 --bounds x=0-5", "NAME=LOW:HIGH"),
        ("--propose 9 --bounds x=0:5:9", "step of x"),
        ("--propose 5000 --bounds x=0:5", "--propose must be from 2 to 1000"),
        ("--propose 9", "--bounds"),
        ("--bounds x=0:5", "--source"),
    ],
)
def test_bad_proposal_is_refused(tmp_path, run_failing_command, arguments, expected_text):
    error = run_failing_command("collect", *arguments.split(), "--out", tmp_path / "a.csv")
    assert expected_text in error
