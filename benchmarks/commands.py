"""Wall time and peak memory of the file commands and parsers, through Python and the command line.

    python benchmarks/commands.py ../shared/data/mocap

Each measurement runs once, in a new process, with cached bytecode and its input in the page cache.
The Python time excludes `import vlip.pipeline.api`, and the command's time includes start-up.
Memory is the peak resident size of the process. `evaluate` includes its inference.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from itertools import product
from pathlib import Path
from typing import NamedTuple

from command_inputs import DURATIONS_S, PROTOCOLS, write_inputs
from tables import print_table

# Linux counts the parent's resident size in a child's peak, so NumPy and vlip are imported only in
# the functions that run in child processes.

SERIAL_CHUNK_BYTES = 4096
WARM_UP_FEATURES = ("`view`", "`evaluate`")  # these commands import the largest libraries
BENCHMARK_DIRECTORY = Path(__file__).resolve().parent
TIMED_PROGRAM = """
import time
from pathlib import Path
from commands import parse_serial
from vlip.drivers.formats import open_named_arrays
from vlip.pipeline import api
from vlip.tools.viewer.showing import view
started_at = time.perf_counter()
{statement}
print(time.perf_counter() - started_at)
"""


class Case(NamedTuple):
    """One operation to measure.

    Attributes:
        feature: The label in the table, which `--match` searches.
        input_name: The input file whose size is reported.
        statement: The Python code that is timed in `TIMED_PROGRAM`.
        command: The arguments of the equivalent `vlip` command, if there is one.
    """

    feature: str
    input_name: str
    statement: str
    command: str | None = None


def build_convert_case(feature, input_name, output_suffix, poses=False):
    """Return the case that converts the file `input_name` to the format of `output_suffix`."""
    output_name = f"out{output_suffix}"
    statement = f"api.convert({input_name!r}, {output_name!r}, poses={poses})"
    command = f"convert {input_name} {output_name}"
    if poses:
        command += " --poses"
    return Case(f"`convert`, {feature}", input_name, statement, command)


CASES = [
    build_convert_case("session to npz", "session.mcap", ".npz"),
    build_convert_case("npz to session", "pairs.npz", ".mcap"),
    build_convert_case("converted session to npz", "converted.mcap", ".npz"),
    build_convert_case("poses to npz", "session.mcap", ".npz", poses=True),
    build_convert_case("poses to CSV", "session.mcap", ".csv", poses=True),
    build_convert_case("poses to Foxglove", "session.mcap", ".mcap", poses=True),
    build_convert_case("touch session to CSV", "touch.mcap", ".csv"),
    build_convert_case("touch CSV to npz", "touch.csv", ".npz"),
    build_convert_case("Qualisys to npz", "qualisys.tsv", ".npz"),
    build_convert_case("Motive to npz", "motive.csv", ".npz"),
    build_convert_case("C3D to npz", "markers.c3d", ".npz"),
    Case(
        "`convert`, two sessions to one table",
        "session.mcap",
        "api.convert(['session.mcap', 'touch.mcap'], 'out.csv', poses=True)",
        "convert session.mcap touch.mcap out.csv --poses",
    ),
    build_convert_case("session to ROS bag", "session.mcap", ".db3"),
    Case(
        "`convert`, ROS bag to npz",
        "touch.db3",
        "api.convert('touch.db3:/vlip/capacitive/frame', 'out.npz')",
        "convert touch.db3:/vlip/capacitive/frame out.npz",
    ),
    Case(
        "`calibrate --unlabelled`",
        "drifted.npz",
        "api.calibrate('touch.vlip', unlabelled='drifted.npz')",
        "calibrate --model touch.vlip --unlabelled drifted.npz --out out.vlip",
    ),
    Case("`log_prob`", "touch.npz", "api.log_prob(None, 'touch.npz', sensor='capacitive')"),
    Case(
        "`plot_posterior`",
        "touch.npz",
        "api.plot_posterior(api.infer('touch.npz'), index=0).savefig('out.png')",
    ),
    Case(
        "`collect --propose 100`",
        "touch.npz",
        "api.collect(out='out.csv', propose=100, bounds=['x=0:200mm', 'y=0:90mm'])",
        "collect --propose 100 --bounds x=0:200mm --bounds y=0:90mm --out out.csv",
    ),
    Case(
        "`view`",
        "session.mcap",
        "view('session.mcap', out=Path('out.rrd'))",
        "view session.mcap --out out.rrd",
    ),
    Case("`read_recording`", "session.mcap", "api.read_recording('session.mcap')"),
    Case(
        "`pair`",
        "radar.npz",
        "api.pair('radar.npz', 'fingertip.npz')",
        "pair radar.npz fingertip.npz --out out.npz",
    ),
    Case(
        "`evaluate`",
        "pairs.npz",
        "api.evaluate(None, 'pairs.npz', sensor='soli').summary()",
        "evaluate --sensor soli --pairs pairs.npz --out out.html",
    ),
    Case("Table of integers", "counts.csv", "open_named_arrays('counts.csv')"),
    *(
        Case(f"Serial, `{protocol}`", f"{protocol}.bin", f"parse_serial({protocol!r})")
        for protocol in PROTOCOLS
    ),
]


def parse_serial(protocol):
    """Parse the byte stream in the file PROTOCOL.bin, and check that every message is valid."""
    from vlip.drivers.devices.device import Device

    parser = Device(f"serial:x?protocol={protocol}").create_parser()
    parser.tick(is_idle=True)
    frame_count = 0
    with Path(f"{protocol}.bin").open("rb") as file:
        while chunk := file.read(SERIAL_CHUNK_BYTES):
            frame_count += len(parser.feed(chunk))
    assert frame_count > 0
    assert parser.garbled_count == 0


def build_child_environment():
    """Return an environment in which Python can import this module and caches its bytecode."""
    environment = dict(os.environ)
    search_path = [str(BENCHMARK_DIRECTORY)]
    if environment.get("PYTHONPATH"):
        search_path.append(environment["PYTHONPATH"])
    environment["PYTHONPATH"] = os.pathsep.join(search_path)
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    return environment


def run_python(arguments, directory):
    """Run Python with `arguments` in `directory`, and delete the files `out.*` that it writes.

    Returns:
        The standard output, the wall time in seconds, and the peak resident size in MB.
    """
    environment = build_child_environment()
    bytecode_directory = directory.parent / "bytecode"
    command = [sys.executable, "-X", f"pycache_prefix={bytecode_directory}", *arguments]
    started_at = time.perf_counter()
    with subprocess.Popen(command, cwd=directory, env=environment, stdout=subprocess.PIPE) as child:
        output = child.stdout.read()
        _, wait_status, usage = os.wait4(child.pid, 0)
    duration_s = time.perf_counter() - started_at
    if wait_status != 0:
        raise subprocess.CalledProcessError(os.waitstatus_to_exitcode(wait_status), command)
    for path in directory.glob("out.*"):
        path.unlink()
    peak_mb = usage.ru_maxrss * 1024 / 1e6  # Linux reports KiB
    return output, duration_s, peak_mb


def run_case_command(case, directory):
    """Run the `vlip` command of `case`, and return the result of `run_python`."""
    return run_python(["-m", "vlip.tools", *case.command.split()], directory)


def measure_case(case, directory):
    """Return the table row for `case`, with the input files in `directory`."""
    input_mb = (directory / case.input_name).stat().st_size / 1e6
    program = TIMED_PROGRAM.format(statement=case.statement)
    output, _, python_mb = run_python(["-c", program], directory)
    python_s = float(output)
    row = [case.feature, f"{input_mb:.1f}", f"{python_s:.2f}", f"{python_mb:.0f}"]
    if case.command is None:
        return [*row, "", ""]
    _, command_s, command_mb = run_case_command(case, directory)
    return [*row, f"{command_s:.2f}", f"{command_mb:.0f}"]


def warm_up_bytecode_cache(directory):
    """Run the commands of `WARM_UP_FEATURES`, so that the measurements exclude compilation."""
    for case in CASES:
        if case.feature in WARM_UP_FEATURES:
            run_case_command(case, directory)


def main():
    """Print one row for each selected case and input size."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mocap_directory", type=Path)
    parser.add_argument("--match", default="", help="a regular expression that selects features")
    parser.add_argument("--inputs", type=Path, help="a directory that caches the generated inputs")
    arguments = parser.parse_args()
    cases = [case for case in CASES if re.search(arguments.match, case.feature)]
    with tempfile.TemporaryDirectory() as temporary_directory:
        input_directory = Path(arguments.inputs or temporary_directory).resolve()
        if not (input_directory / "large").exists():
            write_inputs(input_directory, arguments.mocap_directory)
        warm_up_bytecode_cache(input_directory / "small")
        rows = (
            measure_case(case, input_directory / size) for case, size in product(cases, DURATIONS_S)
        )
        header = ["Feature", "Input, MB", "Python, s", "Python, MB", "Command, s", "Command, MB"]
        print_table(header, rows)


if __name__ == "__main__":
    main()
