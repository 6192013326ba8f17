"""Frame rate, frame loss and latency of a rig's streams, measured at one subscriber.

python benchmarks/rig.py soli capacitive tof tmf8820 --seconds 600 --record
python benchmarks/rig.py capacitive --copies 16
"""

import argparse
import subprocess
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from itertools import product
from pathlib import Path

import msgpack
import numpy as np
import psutil
import zmq
from processes import build_vlip_command
from tables import print_table

from vlip.pipeline.workflows.performance.latency_probe import find_free_endpoint

TOPIC_PREFIXES = ("pose", "uncertainty", "health")
READINESS_WINDOW_S = 1


def start_rig(exit_stack, sensors, copy_count, endpoint, is_recorded, is_fused):
    """Start `vlip stream` with `copy_count` simulated streams per sensor, and return its process.

    The streams are named SENSOR-INDEX. With `is_fused`, the stream `fused-0` combines them. The
    process is terminated when `exit_stack` closes.
    """
    directory = Path(exit_stack.enter_context(tempfile.TemporaryDirectory()))
    config_path = directory / "rig.toml"
    stream_tables = [
        f"[streams.{sensor}-{copy_index}]\nsensor='{sensor}'\n"
        for sensor, copy_index in product(sensors, range(copy_count))
    ]
    if is_fused:
        names = [f"{sensor}-{index}" for sensor, index in product(sensors, range(copy_count))]
        stream_tables.append(f"[fusion.fused-0]\nstreams={names}\n")
    config_path.write_text("".join(stream_tables))
    options = ["--config", config_path, "--bind", endpoint]
    if is_recorded:
        options += ["--record", directory / "rig.mcap"]
    command = build_vlip_command("stream", *options)
    process = exit_stack.enter_context(psutil.Popen(command, stdout=subprocess.DEVNULL))
    exit_stack.callback(process.terminate)
    return process


def connect_subscribers(exit_stack, endpoint, subscriber_count):
    """Return `subscriber_count` SUB sockets, which are closed when `exit_stack` closes."""
    context = exit_stack.enter_context(zmq.Context())
    sockets = []
    for _ in range(subscriber_count):
        socket = exit_stack.enter_context(context.socket(zmq.SUB))
        socket.rcvhwm = 0  # an unlimited queue, so a socket that is never read still receives
        socket.connect(endpoint)
        for prefix in TOPIC_PREFIXES:
            socket.subscribe(prefix)
        sockets.append(socket)
    return sockets


def collect_messages(socket, duration_s):
    """Read `socket` for `duration_s` seconds.

    Returns:
        Two dictionaries keyed by stream name. The first holds a tuple (frame number, timestamp in
        ns, latency in ns) for each `uncertainty` message, and the second the last `health` message.
    """
    arrivals_by_stream = defaultdict(list)
    health_by_stream = {}
    deadline = time.monotonic() + duration_s
    while time.monotonic() < deadline:
        topic, payload = socket.recv_multipart()
        message_type, stream_name = topic.decode().split("/")
        message = msgpack.unpackb(payload)
        if message_type == "uncertainty":
            latency_ns = time.time_ns() - message["t"]
            arrivals_by_stream[stream_name].append((message["seq"], message["t"], latency_ns))
        elif message_type == "health":
            health_by_stream[stream_name] = message
    return arrivals_by_stream, health_by_stream


def wait_until_streaming(socket, stream_count):
    """Block until `stream_count` streams all publish within one `READINESS_WINDOW_S`."""
    while True:
        arrivals_by_stream, _ = collect_messages(socket, READINESS_WINDOW_S)
        if len(arrivals_by_stream) >= stream_count:
            return


def format_row(sensor, arrivals_by_stream, health_by_stream):
    """Return the table row for the streams of `sensor`.

    The rate is that of the slowest stream. The counts and latencies cover all of the streams.
    """
    rates_hz = []
    latencies_ms = []
    unanswered_count = 0
    lost_count = 0
    for stream_name, arrivals in arrivals_by_stream.items():
        if not stream_name.startswith(f"{sensor}-"):
            continue
        frame_numbers, timestamps_ns, latencies_ns = np.array(arrivals).T
        rates_hz.append(1e9 * (len(arrivals) - 1) / np.ptp(timestamps_ns))
        latencies_ms.extend(latencies_ns / 1e6)
        unanswered_count += np.ptp(frame_numbers) + 1 - len(arrivals)
        lost_count += health_by_stream[stream_name]["lost"]
    answered_count = len(latencies_ms)
    count_cells = [f"{count:,}" for count in (answered_count, unanswered_count, lost_count)]
    median_ms, p99_ms = np.percentile(latencies_ms, [50, 99])
    return [
        f"`{sensor}`",
        f"{min(rates_hz):.2f}",
        *count_cells,
        f"{median_ms:.2f}",
        f"{p99_ms:.2f}",
    ]


def parse_arguments():
    """Return the command-line arguments."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sensors", nargs="+")
    parser.add_argument("--copies", type=int, default=1, help="the number of streams per sensor")
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument(
        "--subscribers", type=int, default=1, help="all receive, but only the first is measured"
    )
    parser.add_argument("--record", action="store_true")
    parser.add_argument("--fused", action="store_true", help="also fuse all the streams")
    return parser.parse_args()


def main():
    """Run the rig, and print its CPU use and one row for each sensor."""
    arguments = parse_arguments()
    endpoint = find_free_endpoint()
    with ExitStack() as exit_stack:
        launcher = start_rig(
            exit_stack,
            arguments.sensors,
            arguments.copies,
            endpoint,
            arguments.record,
            arguments.fused,
        )
        measured_socket, *_ = connect_subscribers(exit_stack, endpoint, arguments.subscribers)
        wait_until_streaming(measured_socket, len(arguments.sensors) * arguments.copies)
        # `cpu_percent` covers the time since its previous call, so these calls start the interval.
        psutil.cpu_percent()
        launcher.cpu_percent()
        arrivals_by_stream, health_by_stream = collect_messages(measured_socket, arguments.seconds)
        system_cpu_percent = psutil.cpu_percent()
        launcher_cpu_percent = launcher.cpu_percent()
    print(
        f"The machine was {system_cpu_percent:.0f}% busy, "
        f"and the launcher used {launcher_cpu_percent:.0f}% of a core"
    )
    count_columns = ["Answered", "Unanswered", "Lost"]
    header = ["Sensor", "Rate, Hz", *count_columns, "Median, ms", "99th percentile"]
    row_names = [*arguments.sensors, "fused"] if arguments.fused else arguments.sensors
    rows = (format_row(sensor, arrivals_by_stream, health_by_stream) for sensor in row_names)
    print_table(header, rows)


if __name__ == "__main__":
    main()
