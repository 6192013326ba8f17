"""The `vlip` command: its output files, its printed output and its one-line errors."""

import ast
import json
import shlex
import socket
from pathlib import Path

import numpy as np
import pytest
from typer.main import get_command

from vlip.models.sensors import SENSORS, get_shipped_model_path
from vlip.pipeline import api
from vlip.tools.cli import app
from vlip.tools.console.messages import KEYWORD_PATTERN, format_for_command_line

ROOT_DIRECTORY = Path(__file__).parents[2]
SOLI_OPTIONS = ("--sensor", "soli")


@pytest.fixture(autouse=True)
def change_to_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_simulate_and_infer_write_documented_arrays(run_command):
    run_command("simulate", *SOLI_OPTIONS, "--frames", 125, "--out", "in.npz")
    run_command("infer", "in.npz", *SOLI_OPTIONS, "--samples", 16, "--out", "out.npz")
    with np.load("in.npz") as truth, np.load("out.npz") as result:
        assert truth["frames"].shape == (125, 3, 8, 64)
        assert truth["frames"].dtype == np.complex64
        assert result["samples"].shape == (125, 16, 21)
        assert result["mean"].shape == result["lower"].shape == result["upper"].shape == (125, 21)
        assert list(result["names"]) == list(truth["names"])
        assert list(result["status"][[0, 99, 100]]) == ["warming", "ok", "warming"]
        assert abs(result["mean"] - truth["targets"])[:, -1].mean() < 0.02


def test_seed_determines_simulation(run_command):
    def simulate_frames(seed):
        run_command("simulate", *SOLI_OPTIONS, "--frames", 3, "--seed", seed, "--out", "out.npz")
        with np.load("out.npz") as arrays:
            return arrays["frames"]

    frames = simulate_frames(seed=1)
    assert (simulate_frames(seed=1) == frames).all()
    assert (simulate_frames(seed=2) != frames).any()


def test_help_lists_every_sensor(run_command):
    help_text = " ".join(run_command("infer", "--help").split())
    assert ", ".join(SENSORS) in help_text


def test_echo_prints_json_lines(run_command, launch_command):
    process = launch_command("stream", *SOLI_OPTIONS, topic="health")
    output = run_command("echo", "samples", "--connect", process.endpoint, "--count", 2)
    first, second = [json.loads(line) for line in output.splitlines()]
    assert first["topic"] == "samples/soli"
    assert second["seq"] == first["seq"] + 1
    assert np.shape(first["data"]) == (128, 21)


def test_info_describes_machine_and_files(run_command, soli_recording_path, find_free_endpoint):
    def read_info(*arguments):
        return json.loads(run_command("info", *arguments, "--json"))

    run_command(
        "stream", *SOLI_OPTIONS, "--frames", 3, "--record", "a.mcap", "--bind", find_free_endpoint()
    )
    assert read_info()["back ends"]["cpu"] == "works"
    assert read_info(soli_recording_path)["arrays"]["frames"] == "complex64 (75, 3, 8, 64)"
    assert read_info("a.mcap")["messages"]["pose/soli"] == 3
    assert "calibrated on: simulation" in run_command("info", get_shipped_model_path("soli"))


@pytest.mark.parametrize(
    ("command_line", "expected_message"),
    [
        ("stream --sensor soli --source gone.npz", "no file gone.npz"),
        ("stream --model gone.vlip", "no model file gone.vlip"),
        ("stream --sensor sonar", "no built-in sensor 'sonar'; use soli"),
        ("stream --sensor soli --source wrong.npz", "shape (3, 8, 32), but the model reads"),
        ("stream --sensor soli --source zmq:nowhere", "cannot use nowhere"),
        ("stream --sensor soli --level 0.99999", "needs 99999 "),
        ("stream --sensor soli --backend tpu", "got 'tpu'"),
        ("stream --sensor soli --samples many", "Invalid value for '--samples'"),
        (
            "stream --sensor soli --profile other.toml",
            "vlip fit --sensor soli --profile other.toml",
        ),
        ("stream --sensor soli --record no/a.mcap", "the directory no does not exist"),
        ("replay wrong.npz", "wrong.npz is a NumPy archive (.npz), not a vlip session"),
        ("infer wrong.npz --sensor soli --out wrong.npz", "is an input too"),
        ("fit --sensor soli --pairs wrong.npz --out a.vlip", "wrong.npz"),
        ("evaluate --sensor soli", "there are no pairs"),
        ("convert wrong.npz a.npz --shape wide", "--shape must be positive integers"),
        ("pair wrong.npz wrong.npz --map palm --out a.npz", "--map takes TARGET=MARKER"),
        ("pair wrong.npz wrong.npz --map a=b,a=c --out a.npz", "once for each target"),
    ],
)
def test_invalid_input_is_reported_in_one_line(
    run_failing_command, tmp_path, find_free_endpoint, command_line, expected_message
):
    np.savez("wrong.npz", frames=np.ones((2, 3, 8, 32), np.complex64))
    (tmp_path / "other.toml").write_text("chirps = 32")
    arguments = command_line.split()
    if arguments[0] in ("stream", "replay"):
        arguments += ["--bind", find_free_endpoint()]
    assert expected_message in run_failing_command(*arguments)


def test_python_error_names_keyword_and_command_error_names_flag(run_failing_command):
    with pytest.raises(ValueError, match="`frames=` must be at least 1; got 0"):
        api.simulate(0, sensor="soli")
    message = run_failing_command("simulate", *SOLI_OPTIONS, "--frames", 0, "--out", "a.npz")
    assert message == "vlip: --frames must be at least 1; got 0"


def find_printed_flags(path):
    """Return the flags that are printed for the keywords in a module's strings, not docstrings."""
    nodes = list(ast.walk(ast.parse(path.read_text("utf-8"))))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    flags = set()
    for node in nodes:
        if isinstance(node, ast.Constant | ast.JoinedStr) and node not in docstrings:
            for match in KEYWORD_PATTERN.finditer(ast.unparse(node)):
                flags.add(format_for_command_line(match[0]).split()[0])
    return flags


@pytest.mark.parametrize(
    ("command_name", "module_pattern"),
    [
        ("fit", "pipeline/workflows/fit.py"),
        ("fit", "pipeline/workflows/problems/*.py"),
        ("fit", "models/training/*.py"),
        ("fit", "drivers/datasets/pairs.py"),
        ("calibrate", "pipeline/workflows/calibrate.py"),
        ("evaluate", "pipeline/workflows/evaluate.py"),
        ("infer", "pipeline/inference/model_selection.py"),
        ("simulate", "pipeline/workflows/simulate.py"),
        ("reconstruct", "pipeline/workflows/reconstruct.py"),
        ("align", "pipeline/workflows/align.py"),
        ("pair", "pipeline/workflows/pair.py"),
        ("pair", "drivers/mocap/*.py"),
        ("pair", "calibration/registration/*.py"),
        ("convert", "pipeline/workflows/convert.py"),
        ("collect", "pipeline/workflows/guided/collect.py"),
        ("compile", "pipeline/workflows/performance/compile.py"),
        ("bench", "pipeline/workflows/performance/bench.py"),
        ("selftest", "pipeline/workflows/performance/selftest.py"),
    ],
)
def test_keywords_in_messages_are_flags_of_command(command_name, module_pattern):
    flags = set()
    for parameter in get_command(app).commands[command_name].params:
        flags.update(parameter.opts)
    paths = list(ROOT_DIRECTORY.glob(module_pattern))
    assert paths
    for path in paths:
        assert find_printed_flags(path) <= flags, path


def test_busy_port_is_reported_and_leaves_no_recording(run_failing_command, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        endpoint = f"tcp://127.0.0.1:{server.getsockname()[1]}"
        message = run_failing_command(
            "stream", *SOLI_OPTIONS, "--bind", endpoint, "--record", "a.mcap"
        )
    assert f"{endpoint} is already in use" in message
    assert "--bind" in message
    assert not list(tmp_path.iterdir())


def test_existing_recording_is_not_overwritten(run_failing_command, tmp_path):
    (tmp_path / "a.mcap").write_text("existing data")
    assert "--overwrite" in run_failing_command("stream", *SOLI_OPTIONS, "--record", "a.mcap")
    assert (tmp_path / "a.mcap").read_text() == "existing data"


def test_model_for_another_profile_is_rejected(run_failing_command, soli_recording_path):
    model_path = get_shipped_model_path("bgt60tr13c-gesture")
    message = run_failing_command(
        "infer", soli_recording_path, "--model", model_path, "--out", "a.npz"
    )
    assert "another profile" in message


def test_real_recording_streams_with_shipped_model_for_its_profile(launch_command, data_directory):
    path = data_directory / "deep_soli" / "6_2_0.h5"
    process = launch_command("stream", *SOLI_OPTIONS, "--source", path, topic="pose")
    poses = process.read_until_exit()["pose"]
    assert {pose["source"] for pose in poses} == {"file"}
    assert np.mean([pose["value"] is not None for pose in poses]) > 0.9


@pytest.mark.slow
def test_real_recording_streams_after_suggested_fit_command(
    run_command,
    run_failing_command,
    launch_command,
    find_free_endpoint,
    data_directory,
    tmp_path,
    monkeypatch,
):
    # These frames are slow to simulate, and the test does not depend on the accuracy.
    monkeypatch.setattr("vlip.models.training.packaging.MIN_CALIBRATION_ROW_COUNT", 50)
    monkeypatch.setattr("vlip.models.training.trainer.MIN_EXAMPLE_ROW_COUNT", 256)
    monkeypatch.setattr("vlip.models.training.packaging.CALIBRATION_JOB_COUNT", 4)
    monkeypatch.setattr("vlip.models.training.batches.INITIAL_CHUNK_COUNT", 1)
    monkeypatch.setattr("vlip.models.radar.sensor.BATCH_SIZE", 100)
    path = data_directory / "bgt60tr13c" / "moving_3rx"
    stream_arguments = ["stream", *SOLI_OPTIONS, "--source", path]
    message = run_failing_command(*stream_arguments, "--bind", find_free_endpoint())
    fit_arguments = shlex.split(message.split(": vlip ")[-1])
    run_command(*fit_arguments, "--steps", 4, "--workers", 0)

    model_path = tmp_path / fit_arguments[-1]
    process = launch_command(*stream_arguments, "--model", model_path, "--speed", 0)
    poses = process.read_until_exit()["pose"]
    assert [pose["seq"] for pose in poses] == list(range(31))
    assert "invalid" not in {pose["status"] for pose in poses}
