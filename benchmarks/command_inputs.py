"""Generates the input files that `commands.py` measures, in a small and a large size."""

import gzip
import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from pathlib import Path

# Linux counts the parent's resident size in a child's peak, so NumPy and vlip are imported only in
# the functions that run in worker processes.

DURATIONS_S = {"small": 10, "large": 360}
WORKER_COUNT = 2
RADAR_RATE_HZ = 25
TABLE_ROWS_PER_S = 250
INTEGER_COLUMN_COUNT = 64
QUALISYS_HEADER_LINE_COUNT = 12
MOTIVE_HEADER_LINE_COUNT = 7
C3D_RATE_HZ = 100
C3D_MARKER_COUNT = 21
MIN_PAIRING_DURATION_S = 30
CAPTURE_CLOCK_OFFSET_S = 2
CAPTURE_MARGIN_S = 5  # how far the capture's timestamps extend past the radar's
PROTOCOLS = ("lines&shape=8x8", "muca", "mtk", "vl53l5cx", "tmf882x", "tsp")
SERIAL_BYTES_PER_S = 11_520  # 115,200 baud
TEST_DIRECTORY = Path(__file__).resolve().parents[1] / "tests"


def write_sessions(directory, duration_s):
    """Write simulated radar and touch data as `.npz` files, recorded sessions and conversions."""
    import numpy as np

    from vlip.pipeline import api
    from vlip.pipeline.runtime.settings import Settings
    from vlip.pipeline.supervisor import stream
    from vlip.pipeline.workflows.performance.latency_probe import find_free_endpoint

    frame_count = RADAR_RATE_HZ * duration_s
    for sensor, pairs_name, session_name in (
        ("soli", "pairs.npz", "session.mcap"),
        ("capacitive", "touch.npz", "touch.mcap"),
    ):
        pairs_path = directory / pairs_name
        session_path = directory / session_name
        np.savez(pairs_path, **api.simulate(frame_count, sensor=sensor))
        stream(Settings(source=pairs_path, record=session_path, speed=0, bind=find_free_endpoint()))
    api.convert(directory / "pairs.npz", directory / "converted.mcap")
    api.convert(directory / "touch.npz", directory / "touch.csv")
    api.convert(directory / "touch.mcap", directory / "touch.db3")


def write_drift_inputs(directory, duration_s):
    """Write a briefly trained model of a synthetic sensor, and its frames after a drift."""
    import numpy as np
    from synthetic_sensors import SENSORS

    from vlip.pipeline import api

    rng = np.random.default_rng(0)
    sensor = SENSORS["touch"]
    api.fit(sensor.sample_pairs(500, rng), method="pairs", workers=0).save(directory / "touch.vlip")
    frames = sensor.sample_pairs(RADAR_RATE_HZ * duration_s, rng)["frames"]
    np.savez(directory / "drifted.npz", frames=1.2 * frames + 0.05)


def repeat_rows(text, header_line_count, row_count):
    """Return the table `text` with its data rows repeated cyclically to `row_count` rows."""
    lines = text.splitlines(keepends=True)
    header = lines[:header_line_count]
    rows = islice(cycle(lines[header_line_count:]), row_count)
    return "".join([*header, *rows])


def write_c3d(path, duration_s, rng):
    """Write a C3D file of random marker positions."""
    import ezc3d

    capture = ezc3d.c3d()
    point_parameters = capture["parameters"]["POINT"]
    point_parameters["RATE"]["value"] = [C3D_RATE_HZ]
    point_parameters["LABELS"]["value"] = [f"marker{index}" for index in range(C3D_MARKER_COUNT)]
    point_parameters["UNITS"]["value"] = ["mm"]
    shape = (4, C3D_MARKER_COUNT, C3D_RATE_HZ * duration_s)  # ezc3d uses homogeneous coordinates
    capture["data"]["points"] = rng.uniform(1, 1000, shape)
    capture.write(str(path))


def write_tables(directory, duration_s, mocap_directory):
    """Write Qualisys, Motive and C3D motion capture, and a CSV file of integers."""
    import numpy as np

    row_count = TABLE_ROWS_PER_S * duration_s
    compressed_qualisys = (mocap_directory / "qualisys_hand.tsv.gz").read_bytes()
    qualisys_example = gzip.decompress(compressed_qualisys).decode()
    qualisys_text = repeat_rows(qualisys_example, QUALISYS_HEADER_LINE_COUNT, row_count)
    (directory / "qualisys.tsv").write_text(qualisys_text)

    motive_example = (mocap_directory / "v1.21_sample_optitrack_take.csv").read_text()
    motive_text = repeat_rows(motive_example, MOTIVE_HEADER_LINE_COUNT, row_count)
    (directory / "motive.csv").write_text(motive_text)

    rng = np.random.default_rng(0)
    counts = rng.integers(0, 1024, (row_count, INTEGER_COLUMN_COUNT))
    np.savetxt(directory / "counts.csv", counts, fmt="%d", delimiter=",")
    write_c3d(directory / "markers.c3d", duration_s, rng)


def write_pairing_inputs(directory, duration_s, mocap_directory):
    """Write a fingertip's motion capture, and radar frames simulated from it on an offset clock."""
    import numpy as np
    import pairing

    capture, interpolate_points = pairing.load_fingertip_capture(mocap_directory)
    frame_count = RADAR_RATE_HZ * max(duration_s, MIN_PAIRING_DURATION_S)
    radar_times = np.arange(frame_count) / RADAR_RATE_HZ
    frames = pairing.simulate_analytic_radar(
        interpolate_points, radar_times + CAPTURE_CLOCK_OFFSET_S, np.random.default_rng(0)
    )
    np.savez(directory / "radar.npz", frames=frames, times=radar_times)
    keep_mask = capture["times"] < radar_times[-1] + CAPTURE_MARGIN_S
    trimmed_capture = {name: array[keep_mask] for name, array in capture.items()}
    np.savez(directory / "fingertip.npz", **trimmed_capture)


def write_serial_streams(directory, duration_s):
    """Write PROTOCOL.bin for each protocol: one message, repeated to saturate the serial link."""
    import numpy as np

    sys.path.append(str(TEST_DIRECTORY))
    import fake_boards

    rng = np.random.default_rng(0)
    grid = rng.integers(0, 1000, (8, 8))
    histograms = rng.integers(0, 1 << 24, (9, 128))
    messages = (
        fake_boards.encode_lines_frame(grid),
        fake_boards.encode_muca_frame(rng.integers(0, 3, (21, 12)) * 20_000),
        fake_boards.encode_mtk_frame(grid),
        fake_boards.encode_vl53l5cx_rows(grid),
        fake_boards.encode_tmf_histograms(histograms, histograms[0]),
        fake_boards.encode_tsp_chunk(0, rng.integers(0, 4096, (1, 3, 32, 64))),
    )
    for protocol, message in zip(PROTOCOLS, messages, strict=True):
        handshake = b""
        if protocol == "tsp":
            handshake = fake_boards.TSP_CAPABILITIES + fake_boards.TSP_CONFIG
        message_count = SERIAL_BYTES_PER_S * duration_s // len(message)
        (directory / f"{protocol}.bin").write_bytes(handshake + message * message_count)


def write_inputs(input_directory, mocap_directory):
    """Write every input file, in one subdirectory of `input_directory` per key of `DURATIONS_S`."""
    with ProcessPoolExecutor(WORKER_COUNT) as executor:
        futures = []
        for size, duration_s in DURATIONS_S.items():
            directory = input_directory / size
            directory.mkdir(parents=True)
            futures += [
                executor.submit(write_sessions, directory, duration_s),
                executor.submit(write_drift_inputs, directory, duration_s),
                executor.submit(write_tables, directory, duration_s, mocap_directory),
                executor.submit(write_pairing_inputs, directory, duration_s, mocap_directory),
                executor.submit(write_serial_streams, directory, duration_s),
            ]
        for future in futures:
            future.result()
