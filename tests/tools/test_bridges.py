"""The OSC bridge with a real client, and the example subscriber in Node.js."""

import json
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from pythonosc.osc_packet import OscPacket

from vlip.pipeline.api import Tracker, simulate
from vlip.tools.bridges import OscSink
from vlip.tools.cli import app

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
BRIDGE_COMMAND = (sys.executable, "-m", "vlip.tools", "bridge")
TIMEOUT_S = 60
MAX_DATAGRAM_BYTES = 9999


@pytest.fixture
def start_process():
    """A function that starts a process, which is killed when the test ends."""
    processes = []

    def start_command(*command, **popen_options):
        process = subprocess.Popen(list(map(str, command)), **popen_options)
        processes.append(process)
        return process

    yield start_command
    for process in processes:
        process.kill()
        process.communicate()


def test_osc_bridge_sends_targets_intervals_and_status(launch_command, start_process):
    stream = launch_command("stream", "--sensor", "tmf8820", topic="")
    with socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.settimeout(TIMEOUT_S)
        _, port = listener.getsockname()
        osc_options = ["--osc", f"127.0.0.1:{port}", "--range", "distance=0:2"]
        start_process(*BRIDGE_COMMAND, "--connect", stream.endpoint, *osc_options)
        packet = OscPacket(listener.recv(MAX_DATAGRAM_BYTES))
    values = {}
    for timed_message in packet.messages:
        message = timed_message.message
        values[message.address.removeprefix("/vlip/tmf8820/")] = message.params[0]
    pose = stream.wait_for_message("pose", seq=values["seq"])
    uncertainty = stream.wait_for_message("uncertainty")
    assert values["status"] == ["ok", "warming", "unfamiliar"].index(pose["status"])
    assert values["distance"] == pose["value"][0] / 2
    assert values["distance/upper"] == uncertainty["upper"][0] / 2
    assert values["tilt_x"] == pose["value"][1]
    assert values["tilt_y/lower"] == uncertainty["lower"][2]


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ("", "pass --osc HOST:PORT, --lsl or --ros"),
        ("--lsl", "every network interface and has no access control; pass --open"),
        ("--osc 127.0.0.1:9000 --smooth -1", "--smooth must be"),
        ("--osc 127.0.0.1:9000 --range x=1:1", "--range must be"),
        ("--osc 127.0.0.1:9000 --range 0:1", "--range must be"),
    ],
)
def test_bridge_names_the_invalid_flag(run_failing_command, arguments, expected_text):
    assert expected_text in run_failing_command("bridge", *arguments.split())


@pytest.mark.parametrize("host", ["localhost", "osc://localhost"])
def test_osc_to_localhost_reaches_an_ipv4_receiver(monkeypatch, host):
    get_address_infos = socket.getaddrinfo

    def resolve_ipv6_first(name, *arguments, **keywords):
        addresses = ["::1", "127.0.0.1"] if name == "localhost" else [name]
        return [info for ip in addresses for info in get_address_infos(ip, *arguments, **keywords)]

    monkeypatch.setattr(socket, "getaddrinfo", resolve_ipv6_first)
    answer = Tracker("tmf8820", backend="cpu")(simulate(1, sensor="tmf8820")["frames"][0])
    with socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.settimeout(TIMEOUT_S)
        OscSink(f"{host}:{listener.getsockname()[1]}", 0, {})(answer)
        packet = OscPacket(listener.recv(MAX_DATAGRAM_BYTES))
    assert packet.messages[0].message.address.endswith("/status")


@pytest.mark.skipif(not shutil.which("npm"), reason="needs Node.js")
def test_node_subscriber_prints_the_poses(launch_command, start_process, tmp_path):
    for filename in ("package.json", "subscriber.mjs"):
        shutil.copy(EXAMPLES_DIRECTORY / filename, tmp_path)
    subprocess.run(["npm", "install", "--no-audit", "--no-fund"], cwd=tmp_path, check=True)
    stream = launch_command("stream", "--sensor", "tmf8820", topic="pose")
    subscriber = start_process(
        "node", "subscriber.mjs", stream.endpoint, cwd=tmp_path, stdout=subprocess.PIPE
    )
    output = json.loads(subscriber.stdout.readline())
    expected = stream.wait_for_message("pose", seq=output["seq"])["value"]
    assert list(output["pose"].values()) == expected


def test_help_of_every_command_has_an_example(run_command):
    for command in app.registered_commands:
        assert "Example: vlip" in run_command(command.callback.__name__, "--help")


def test_osc_sends_velocity_orientation_and_derived_values(soli_model, soli_recording):
    tracker = Tracker(model=soli_model)
    answer = [tracker(frame) for frame in soli_recording["frames"][:10]][-1]
    values = {}
    with socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind(("127.0.0.1", 0))
        listener.settimeout(TIMEOUT_S)
        ranges = {"palm.z": (0.5, 0), "pinch_distance": (0, 2)}
        OscSink(f"127.0.0.1:{listener.getsockname()[1]}", 0, ranges)(answer)
        while "pinch_distance" not in values:
            for timed_message in OscPacket(listener.recv(MAX_DATAGRAM_BYTES)).messages:
                message = timed_message.message
                values[message.address.removeprefix("/vlip/soli/")] = message.params[0]
    assert values["palm.z/velocity"] == -2 * answer.velocity[answer.names.index("palm.z")]
    assert values["orientation/w"] == answer.orientation[3]
    assert values["pinch_distance"] == pytest.approx(answer.derived["pinch_distance"] / 2)
