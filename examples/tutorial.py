"""Record, pair, fit, evaluate and stream, with a simulated sensor and simulated motion capture.

python examples/tutorial.py DIRECTORY [--quick]
"""

import argparse
import contextlib
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import msgpack
import numpy as np
import zmq
from rough_grid import CELLS

RATE_HZ = 30
DURATION_S = 60
SENSOR_DELAY_S = 3.2  # the sensor starts this long after the motion capture
SENSOR_POSITION_M = np.array([0.4, 0.1, 0.75])  # in the motion capture's coordinates
CAPTURE_PERIOD_S = 0.01
CAPTURE_DURATION_S = DURATION_S + 10

MOTION_CENTRE_M = np.array([0, 0, 0.025])
MOTION_AMPLITUDE_M = np.array([0.03, 0.03, 0.015])
SINUSOID_COUNT = 6  # for each axis

CELL_POSITION_STD_M = 0.002
LOG_GAIN_STD = 0.2
HALF_RESPONSE_DISTANCE_M = 0.02
BASELINE_READING = 0.1
NOISE_STD = 0.005

SUBSCRIPTION_TIMEOUT_MS = 60_000
QUICK_STEP_COUNT = 200


def compute_fingertip_positions(times_s, seed):
    """Return a smooth, aperiodic trajectory (T, 3), in metres from the sensor."""
    rng = np.random.default_rng(seed)
    angular_frequencies = rng.uniform(0.5, 7, (SINUSOID_COUNT, 3))
    phases = rng.uniform(0, 7, (SINUSOID_COUNT, 3))
    sinusoid_sum = np.sin(times_s[:, None, None] * angular_frequencies + phases).sum(1)
    return np.tanh(sinusoid_sum / 2.5) * MOTION_AMPLITUDE_M + MOTION_CENTRE_M


def simulate_true_frames(seed):
    """Return the frames (T, 4, 4) that stand in for a real sensor's recording.

    Unlike in `rough_grid.py`, each cell has its own position error and gain, the readings have a
    baseline, and the response is Lorentzian. `seed` sets the motion and the noise, not the cells.
    """
    sensor_rng = np.random.default_rng(0)
    cell_positions_m = CELLS + sensor_rng.normal(0, CELL_POSITION_STD_M, CELLS.shape)
    gains = sensor_rng.lognormal(0, LOG_GAIN_STD, CELLS.shape[:2])
    times_s = SENSOR_DELAY_S + np.arange(DURATION_S * RATE_HZ) / RATE_HZ
    fingertip_m = compute_fingertip_positions(times_s, seed)
    squared_distances = np.square(fingertip_m[:, None, None] - cell_positions_m).sum(-1)
    responses = gains / (1 + squared_distances / HALF_RESPONSE_DISTANCE_M**2)
    noise_rng = np.random.default_rng(seed)
    return noise_rng.normal(responses + BASELINE_READING, NOISE_STD).astype("<f4")


def write_motion_capture(path, seed):
    """Write the trajectory for `seed` as a motion capture's CSV export."""
    times_s = np.arange(0, CAPTURE_DURATION_S, CAPTURE_PERIOD_S)
    positions_mm = 1000 * (compute_fingertip_positions(times_s, seed) + SENSOR_POSITION_M)
    table = np.column_stack([times_s, positions_mm])
    header = "time (s),Index.x (mm),Index.y (mm),Index.z (mm)"
    np.savetxt(path, table, fmt="%.3f", delimiter=",", header=header, comments="")


def start_command(command):
    """Print the command line `vlip {command}`, start it, and return its process."""
    print(f"\n$ vlip {command}", flush=True)
    return subprocess.Popen([sys.executable, "-m", "vlip.tools", *shlex.split(command)])


def wait_for_success(process):
    """Wait for `process`, and exit with its status if it fails."""
    exit_status = process.wait()
    if exit_status != 0:
        sys.exit(exit_status)


def run_command(command):
    """Run `vlip {command}`, and exit if it fails."""
    wait_for_success(start_command(command))


def stream_frames(options, seed):
    """Run `vlip stream {options}`, and publish frames to it as a driver does, but unthrottled."""
    frames = simulate_true_frames(seed)
    with zmq.Context() as context, context.socket(zmq.XPUB) as publisher:
        publisher.sndhwm = 0  # an unbounded queue, so that no frame is dropped
        publisher.rcvtimeo = SUBSCRIPTION_TIMEOUT_MS
        port = publisher.bind_to_random_port("tcp://127.0.0.1")
        process = start_command(
            f"stream {options} --source zmq:tcp://127.0.0.1:{port} "
            f"--speed 0 --frames {len(frames)} --bind tcp://127.0.0.1:*"
        )
        publisher.recv()  # blocks until vlip subscribes
        for frame_index, frame in enumerate(frames):
            data = {"dtype": "<f4", "shape": frame.shape, "bytes": frame.tobytes()}
            time_ns = frame_index * 10**9 // RATE_HZ
            message = {"v": 1, "seq": frame_index, "t": time_ns, "data": data}
            publisher.send_multipart([b"frame/grid", msgpack.packb(message)])
        wait_for_success(process)


def run_tutorial(quick):
    """Record, pair, fit, evaluate and stream, writing every file to the current directory."""
    shutil.copy(Path(__file__).with_name("rough_grid.py"), ".")
    origin = ",".join(map(str, SENSOR_POSITION_M))
    for recording_index in (1, 2):
        name = f"take{recording_index}"
        stream_frames(f"--no-model --record {name}.mcap", seed=recording_index)
        write_motion_capture(f"{name}.csv", seed=recording_index)
        run_command(
            f"pair {name}.mcap {name}.csv --map tip=Index --origin {origin} "
            f"--group {name} --out pairs{recording_index}.npz"
        )
    fit_command = "fit --simulator rough_grid.py:simulate --name grid"
    if quick:
        fit_command += f" --steps {QUICK_STEP_COUNT}"
    run_command(f"{fit_command} --pairs pairs1.npz --out grid.vlip")
    run_command("evaluate --model grid.vlip --pairs pairs2.npz --out report.html")
    stream_frames("--model grid.vlip", seed=3)


def main():
    """Run the tutorial in the directory that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="a new directory for the output files")
    parser.add_argument("--quick", action="store_true", help=f"train for {QUICK_STEP_COUNT} steps")
    arguments = parser.parse_args()
    arguments.directory.mkdir(exist_ok=True)
    if any(arguments.directory.glob("*.mcap")):
        parser.error(f"{arguments.directory} holds recordings already; choose a new directory")
    with contextlib.chdir(arguments.directory):
        run_tutorial(quick=arguments.quick)


if __name__ == "__main__":
    main()
