"""Round-trip latency between processes, from sending a frame to receiving its interval.

    python benchmarks/latency.py

One client sends frames at the sensor's frame rate and waits for each interval. vlip and the
baselines of `baseline_servers.py` alternate as the server. Each baseline network runs with one
thread and with two, and the configuration with the lower median is reported.
"""

import argparse
import socket
import subprocess
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from processes import build_baseline_command, build_vlip_command
from tables import print_table

from vlip.drivers.simulation import open_simulation
from vlip.pipeline.backends import ExecutorSpec, UnavailableError, open_executor
from vlip.pipeline.inference.model_selection import choose_model
from vlip.pipeline.workflows.performance.latency_probe import open_latency_probe

WARM_UP_FRAME_COUNT = 10
BACKENDS = ("cpu", "cuda", "tensorrt")
BASELINE_THREAD_COUNTS = (1, 2)
BASELINE_LABELS = {
    "mdn": "sbi's MDN",
    "posterior": "sbi's `posterior.sample`",
    "eager": "Eager PyTorch",
}
SENSORS_WITH_SBI_BASELINES = ("soli", "capacitive")


class ServerConfig(NamedTuple):
    """Identifies one server. Servers with the same `label` share one row of the table."""

    label: str
    thread_count: int = 1


RELAY = ServerConfig("Relay")
VLIP_WITH_SUBSCRIBERS = ServerConfig("vlip, viewed and bridged")
VLIP_MOUNTED = ServerConfig("vlip, mounted")
MOUNTING_LINES = "position = [0.1, 0.2, 0.3]\norientation = [0.1, 0.2, 0.1, 0.9695]\n"


@dataclass
class Measurements:
    """One server's latency per frame, and its CPU use per round as a fraction of a core."""

    latencies_ms: list = field(default_factory=list)
    cpu_fractions: list = field(default_factory=list)


def build_stream_command(sensor, backend, source_endpoint, bind_endpoint):
    """Return the command line of a `vlip stream` that receives its frames over ZeroMQ."""
    model_options = ["--sensor", sensor, "--backend", backend]
    endpoint_options = ["--source", f"zmq:{source_endpoint}", "--bind", bind_endpoint]
    return build_vlip_command("stream", *model_options, *endpoint_options)


def start_subscribers_and_build_command(exit_stack, sensor, source_endpoint, bind_endpoint):
    """Connect a viewer server and an OSC bridge to `bind_endpoint`, and return the stream command.

    Both processes are terminated when `exit_stack` closes.
    """
    osc_socket = exit_stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
    osc_socket.bind(("127.0.0.1", 0))
    osc_host, osc_port = osc_socket.getsockname()
    for arguments in (["view", "--web"], ["bridge", "--osc", f"{osc_host}:{osc_port}"]):
        command = build_vlip_command(*arguments, "--connect", bind_endpoint)
        process = exit_stack.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
        exit_stack.callback(process.terminate)
    return build_stream_command(sensor, "cpu", source_endpoint, bind_endpoint)


def write_rig_and_build_command(exit_stack, sensor, source_endpoint, bind_endpoint):
    """Write a rig of one rotated sensor, which lasts until `exit_stack` closes, and stream it."""
    path = Path(exit_stack.enter_context(tempfile.TemporaryDirectory())) / "rig.toml"
    source_lines = f"sensor = '{sensor}'\nsource = 'zmq:{source_endpoint}'\nbackend = 'cpu'\n"
    path.write_text(f"[streams.{sensor}]\n{source_lines}{MOUNTING_LINES}")
    return build_vlip_command("stream", "--config", path, "--bind", bind_endpoint)


def is_backend_available(backend, model):
    """Return whether `backend` can run `model` on this machine."""
    try:
        open_executor(backend, ExecutorSpec(model))
    except UnavailableError:
        return False
    return True


def create_command_builders(sensor, model, baseline_names):
    """Map each `ServerConfig` to a function from the two endpoints to the server's command line."""
    builders = {RELAY: partial(build_baseline_command, "relay", sensor, RELAY.thread_count)}
    for name in baseline_names:
        if name != "eager" and sensor not in SENSORS_WITH_SBI_BASELINES:
            continue
        for thread_count in BASELINE_THREAD_COUNTS:
            server = ServerConfig(BASELINE_LABELS[name], thread_count)
            builders[server] = partial(build_baseline_command, name, sensor, thread_count)
    for backend in BACKENDS:
        if is_backend_available(backend, model):
            server = ServerConfig(f"vlip, `{backend}`")
            builders[server] = partial(build_stream_command, sensor, backend)
    return builders


def measure_servers(probes, frames, rate_hz, round_count):
    """Send `frames` to each server once per round, and return `Measurements` by server."""
    measurements = {server: Measurements() for server in probes}
    round_duration_s = len(frames) / rate_hz
    for _ in range(round_count):
        for server, probe in probes.items():
            initial_cpu_s = probe.get_cpu_seconds()
            latencies_ms = probe.measure_latencies(frames, rate_hz)
            cpu_s = probe.get_cpu_seconds() - initial_cpu_s
            measurements[server].latencies_ms += latencies_ms[WARM_UP_FRAME_COUNT:]
            measurements[server].cpu_fractions.append(cpu_s / round_duration_s)
    return measurements


def format_rows(sensor, measurements):
    """Yield one table row per label, for the thread count with the lowest median latency."""
    medians_ms = {server: np.median(result.latencies_ms) for server, result in measurements.items()}
    for label in dict.fromkeys(server.label for server in measurements):
        candidates = [server for server in measurements if server.label == label]
        fastest = measurements[min(candidates, key=medians_ms.get)]
        median_ms, p99_ms = np.percentile(fastest.latencies_ms, [50, 99])
        overhead_ms = median_ms - medians_ms[RELAY]
        latency_cells = [f"{value:.2f}" for value in (median_ms, p99_ms, overhead_ms)]
        yield [f"`{sensor}`", label, *latency_cells, f"{np.mean(fastest.cpu_fractions):.1%}"]


def measure_sensor(sensor, arguments):
    """Start every server for `sensor`, measure them, and return their table rows."""
    model = choose_model(sensor, profile=None, model=None, source=None)
    rate_hz = model.spec.frame_spec.rate_hz
    frame_count = WARM_UP_FRAME_COUNT + round(arguments.seconds * rate_hz)
    readings = open_simulation(model.spec, seed=5).iter_readings()
    frames = [reading.data for reading in islice(readings, frame_count)]
    with ExitStack() as exit_stack:
        command_builders = create_command_builders(sensor, model, arguments.peers)
        if arguments.watched:
            command_builders[VLIP_WITH_SUBSCRIBERS] = partial(
                start_subscribers_and_build_command, exit_stack, sensor
            )
        if arguments.mounted:
            command_builders[VLIP_MOUNTED] = partial(
                write_rig_and_build_command, exit_stack, sensor
            )
        probes = {
            server: exit_stack.enter_context(open_latency_probe(build_command, sensor, frames[0]))
            for server, build_command in command_builders.items()
        }
        measurements = measure_servers(probes, frames, rate_hz, round_count=arguments.turns)
    return format_rows(sensor, measurements)


def main():
    """Print the latency table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sensors", nargs="*", default=["soli", "capacitive", "tof", "tmf8820"])
    parser.add_argument(
        "--peers", nargs="*", default=list(BASELINE_LABELS), help="the baselines to measure"
    )
    parser.add_argument("--seconds", type=float, default=3, help="per server in each round")
    parser.add_argument(
        "--watched", action="store_true", help="also measure vlip with a viewer and an OSC bridge"
    )
    parser.add_argument("--mounted", action="store_true", help="also measure a mounted stream")
    parser.add_argument("--turns", type=int, default=3, help="the number of rounds")
    arguments = parser.parse_args()
    header = ["Sensor", "In the middle", "Median, ms", "99th percentile", "Added", "Of a core"]
    rows = chain.from_iterable(measure_sensor(sensor, arguments) for sensor in arguments.sensors)
    print_table(header, rows)


if __name__ == "__main__":
    main()
