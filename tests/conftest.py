"""Fixtures that several test directories share."""

import os
import runpy
import socket
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path

import msgpack
import numpy as np
import pytest
import zmq
from filelock import FileLock
from hypothesis import settings
from synchronisation import TIMEOUT_S

from vlip.models.deployment.model_file import Model
from vlip.models.sensors import SENSORS, get_shipped_model_path
from vlip.pipeline.api import simulate
from vlip.tools import cli

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30)
settings.load_profile("seeded")

POLL_INTERVAL_MS = 100
BENCHMARK_DIRECTORY = Path(__file__).parents[1] / "benchmarks"
SHIPPED_PROFILE_NAMES = [
    name for sensor in SENSORS.values() for name in sensor.shipped_profile_names
]
# The files that take longest. They start first, so that no core is idle at the end of a run.
SLOWEST_FILES = [
    "pipeline/workflows/test_fit.py",
    "pipeline/workflows/test_classification.py",
    "models/training/test_selection.py",
    "test_examples.py",
    "models/training/test_status.py",
    "models/test_shipped.py",
    "models/training/test_fit.py",
    "models/tmf8820/test_tmf8820.py",
    "tools/test_cli.py",
    "test_install.py",
    "tools/test_tutorial.py",
]


def pytest_collection_modifyitems(items):
    """Move `SLOWEST_FILES` to the front, and mark the tests that need a trained model as slow."""
    ranks = {Path(__file__).parent / name: rank for rank, name in enumerate(SLOWEST_FILES)}
    items.sort(key=lambda item: ranks.get(item.path, len(ranks)))
    for item in items:
        if "ring_model_path" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def isolate_cache_directory(tmp_path_factory, monkeypatch):
    """Give each test an empty user cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def data_directory():
    """Return the directory of public recordings, or skip the test if there is none."""
    if "VLIP_DATA" not in os.environ:
        pytest.skip("VLIP_DATA does not name the directory of public recordings")
    return Path(os.environ["VLIP_DATA"])


@pytest.fixture(scope="session")
def soli_model():
    """Return the shipped model of the default radar profile."""
    return Model.load(get_shipped_model_path("soli"))


@pytest.fixture(scope="session", params=SHIPPED_PROFILE_NAMES)
def shipped_model(request):
    """Return each shipped model in turn."""
    return Model.load(get_shipped_model_path(request.param))


@pytest.fixture(scope="session", params=SENSORS["soli"].shipped_profile_names)
def radar_model(request):
    """Return each shipped radar model in turn."""
    return Model.load(get_shipped_model_path(request.param))


@pytest.fixture(scope="session")
def load_benchmark():
    """Return a function that loads a script in `benchmarks/`, and returns its global names."""
    return lambda name: runpy.run_path(BENCHMARK_DIRECTORY / f"{name}.py")


@pytest.fixture(scope="session")
def soli_recording():
    """Return three seconds of the default radar, as `vlip simulate` writes them."""
    return simulate(75, sensor="soli", seed=3)


@pytest.fixture
def soli_recording_path(soli_recording, tmp_path):
    """Return the path of an `.npz` file that holds `soli_recording`."""
    path = tmp_path / "take.npz"
    np.savez(path, **soli_recording)
    return path


class RingSensor:
    """Sixteen cells that are linear in two standard normal targets, with an analytic posterior."""

    angles = np.arange(16) * np.pi / 8
    mixing_matrix = np.stack([1 + np.cos(angles), np.sin(angles)])
    offset = 3
    noise_std = 0.5
    posterior_covariance = np.linalg.inv(np.eye(2) + mixing_matrix @ mixing_matrix.T / noise_std**2)

    def sample_pairs(self, pair_count, seed, gain=1):
        """Return arrays of targets from the prior and of their frames, multiplied by `gain`."""
        rng = np.random.default_rng(seed)
        targets = rng.standard_normal((pair_count, 2))
        frames = gain * rng.normal(self.offset + targets @ self.mixing_matrix, self.noise_std)
        return {"frames": frames, "targets": targets, "names": ["a", "b"]}

    def compute_posterior_mean(self, frames):
        """Return the exact posterior mean (N, 2) for `frames` (N, 16)."""
        projections = (frames - self.offset) @ self.mixing_matrix.T
        return projections @ self.posterior_covariance / self.noise_std**2


@pytest.fixture(scope="session")
def ring_sensor():
    """Return the linear Gaussian sensor."""
    return RingSensor()


@pytest.fixture(scope="session")
def ring_model_path(ring_sensor, tmp_path_factory):
    """Return the model that `vlip fit` writes for 500 pairs and a simulator with wrong gains."""
    run_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        run_directory = run_directory.parent  # shared, so that only one worker fits the model
    model_path = run_directory / "ring" / "ring.vlip"
    with FileLock(run_directory / "ring.lock"):
        if not model_path.exists():
            fit_ring_model(ring_sensor, model_path)
    return model_path


def fit_ring_model(ring_sensor, model_path):
    """Run `vlip fit`, with its input files beside `model_path`."""
    directory = model_path.parent
    directory.mkdir(exist_ok=True)
    np.savez(directory / "pairs.npz", **ring_sensor.sample_pairs(500, seed=0))
    prior_examples = ring_sensor.sample_pairs(5000, seed=1)["targets"]
    np.savez(directory / "prior.npz", targets=prior_examples, names=["a", "b"])
    wrong_matrix = ring_sensor.mixing_matrix * np.linspace(0.5, 2, 16)
    (directory / "rough.py").write_text(
        f"def simulate(targets, rng):\n    return targets @ {wrong_matrix.tolist()}\n"
    )
    arguments = [
        "fit",
        f"--pairs={directory / 'pairs.npz'}",
        f"--prior={directory / 'prior.npz'}",
        f"--simulator={directory / 'rough.py'}:simulate",
        "--steps=500",
        f"--out={model_path}",
    ]
    assert cli.run_command_line(arguments) == 0


@pytest.fixture
def find_free_endpoint():
    """Return a function that returns an unused loopback endpoint."""

    def find_endpoint():
        with socket.create_server(("127.0.0.1", 0)) as server:
            return f"tcp://127.0.0.1:{server.getsockname()[1]}"

    return find_endpoint


@pytest.fixture
def driver_socket(find_free_endpoint):
    """Return a bound socket on which a test publishes frames, as a user's driver does."""
    with zmq.Context() as context, context.socket(zmq.XPUB) as publisher:
        publisher.linger = 0
        publisher.rcvtimeo = 1000 * TIMEOUT_S
        publisher.bind(find_free_endpoint())
        yield publisher


@pytest.fixture
def run_command(capsys):
    """Return a function that runs a command, asserts that it succeeds, and returns its stdout."""

    def run_successfully(*arguments):
        exit_status = cli.run_command_line(list(map(str, arguments)))
        output = capsys.readouterr()
        assert exit_status == 0, output.err
        return output.out

    return run_successfully


@pytest.fixture
def run_failing_command(capsys):
    """Return a function that runs a command, asserts that it fails, and returns its error line."""

    def run_to_failure(*arguments):
        assert cli.run_command_line(list(map(str, arguments))) != 0
        [error_line] = capsys.readouterr().err.splitlines()
        return error_line

    return run_to_failure


class CommandProcess:
    """A streaming command in a child process, and a plain ZeroMQ subscriber to its `topic`."""

    def __init__(self, exit_stack, endpoint, arguments, topic, **popen_options):
        self.endpoint = endpoint
        context = exit_stack.enter_context(zmq.Context())
        self.socket = exit_stack.enter_context(context.socket(zmq.SUB))
        self.socket.rcvtimeo = 1000 * TIMEOUT_S
        self.socket.subscribe(topic)
        self.socket.connect(endpoint)
        command = [sys.executable, "-m", "vlip.tools", *map(str, arguments)]
        command += ["--bind", endpoint, "--wait-for-subscriber"]
        self.process = exit_stack.enter_context(
            subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **popen_options
            )
        )
        exit_stack.callback(self.process.kill)

    def receive_message(self):
        """Return the next message's topic and its decoded payload."""
        topic, payload = self.socket.recv_multipart()
        return topic.decode(), msgpack.unpackb(payload)

    def iter_messages(self, topic_prefix=""):
        """Yield the messages under `topic_prefix`, and raise `TimeoutError` after `TIMEOUT_S`."""
        deadline = time.monotonic() + TIMEOUT_S
        while time.monotonic() < deadline:
            topic, message = self.receive_message()
            if topic.startswith(topic_prefix):
                yield message
        raise TimeoutError(f"no expected message under {topic_prefix!r} in {TIMEOUT_S} s")

    def wait_for_message(self, topic_prefix, **expected_fields):
        """Return the next message under `topic_prefix` that has all of `expected_fields`."""
        return next(
            message
            for message in self.iter_messages(topic_prefix)
            if all(message[key] == value for key, value in expected_fields.items())
        )

    def read_until_exit(self, by_topic=False):
        """Return the remaining messages, and assert that the command exits with no error.

        The messages are grouped by the part of their topic before `/`, or with `by_topic` by the
        full topic. The command's output is stored in `stdout_text`.
        """
        messages = defaultdict(list)
        deadline = time.monotonic() + TIMEOUT_S
        while True:
            has_exited = self.process.poll() is not None  # before the poll, to miss no message
            if self.socket.poll(POLL_INTERVAL_MS):
                topic, message = self.receive_message()
                key = topic if by_topic else topic.split("/")[0]
                messages[key].append(message)
                deadline = time.monotonic() + TIMEOUT_S
            elif has_exited or time.monotonic() > deadline:
                break
        self.stdout_text, stderr_text = self.process.communicate(timeout=TIMEOUT_S)
        assert (self.process.returncode, stderr_text) == (0, "")
        return dict(messages)


@pytest.fixture
def launch_command(find_free_endpoint):
    """Return a function that starts a `CommandProcess`, which is killed after the test."""
    with ExitStack() as exit_stack:

        def start_process(*arguments, topic="", **popen_options):
            endpoint = find_free_endpoint()
            return CommandProcess(exit_stack, endpoint, arguments, topic, **popen_options)

        yield start_process
