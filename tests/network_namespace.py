"""Running a file of tests in a network namespace, from which no packet can leave."""

import shutil
import subprocess
import sys

import pytest

NAMESPACE_COMMAND = ("unshare", "-rn")
ENABLE_LOOPBACK_SCRIPT = """
import fcntl, os, socket, struct, sys
SIOCSIFFLAGS = 0x8914
IFF_UP = 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
os.execv(sys.executable, [sys.executable, *sys.argv[1:]])
"""


def run_tests_in_namespace(cases_path):
    """Assert that the tests in `cases_path` pass in a namespace that has only loopback."""
    if not shutil.which("unshare") or subprocess.run([*NAMESPACE_COMMAND, "true"]).returncode:
        pytest.skip("needs a network namespace")
    command = [*NAMESPACE_COMMAND, sys.executable, "-c", ENABLE_LOOPBACK_SCRIPT]
    command += ["-m", "pytest", "-q", "-p", "no:cacheprovider", cases_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
