"""Starting a driver process, restarting it when it fails, and stopping it."""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from threading import Event
from typing import override

import msgpack
import zmq

from vlip.drivers.messages import RawMessage, unpack_frame
from vlip.drivers.source import DriverState
from vlip.pipeline.runtime import driver_process
from vlip.pipeline.runtime.driver_process import END, ERROR, STATE, STOP_GRACE_S, DriverConfig
from vlip.pipeline.runtime.input import MAX_RECEIVE_COUNT, Input
from vlip.pipeline.sockets import SOCKET_TIMEOUT_MS, is_readable, open_socket

MAX_IPC_PATH_BYTES = 100
DEVICE_STATE_FILE = "device.json"
HEARTBEAT_TIMEOUT_S = 4.0
START_TIMEOUT_S = 120.0
MIN_RESTART_DELAY_S = 0.25
MAX_RESTART_DELAY_S = 8.0
MAX_CONSECUTIVE_FAILURES = 6  # for a file or the simulator; a device has no limit


class DriverInput(Input):
    """Restarts the driver process when it exits or sends nothing for `HEARTBEAT_TIMEOUT_S`.

    The delay doubles after each consecutive failure, from 0.25 s to 8 s.
    """

    state = DriverState("starting")

    def __init__(self, socket: zmq.Socket, config: DriverConfig) -> None:
        super().__init__(socket)
        self._config = config
        self._received_count = 0
        self._consecutive_failures = 0
        self._restart_delay_s = MIN_RESTART_DELAY_S
        self._error = ""
        self._last_payload = b""
        self._deadline = math.inf  # of the next message or, with no process, of the restart
        self._process: subprocess.Popen | None = None
        self._spawn_process(config)

    @override
    def wait_until_ready(self, stop: Event) -> None:
        deadline = time.monotonic() + START_TIMEOUT_S
        while self._config.time_origin_s is not None and not self.socket.poll(SOCKET_TIMEOUT_MS):
            is_running = self._process and self._process.poll() is None
            if not is_running or stop.is_set() or time.monotonic() > deadline:
                break

    @override
    def start(self) -> None:
        self._send_command("")
        if not self.restart_count:
            self._config = replace(self._config, started_at=time.monotonic())
        self._deadline = time.monotonic() + START_TIMEOUT_S

    @override
    def receive(self, max_count: int = MAX_RECEIVE_COUNT) -> list[RawMessage]:
        messages = super().receive(max_count)
        if messages:
            self._deadline = time.monotonic() + HEARTBEAT_TIMEOUT_S
        messages = [message for message in messages if not self._handle_control(*message)]
        if messages:
            self._received_count += len(messages)
            self._last_payload = messages[-1][1]
            self._consecutive_failures = 0
            self._restart_delay_s = MIN_RESTART_DELAY_S
            if self.state.driver not in ("running", "ended"):
                self.state = self.state._replace(driver="running", detail="")
        return messages

    @override
    def check_health(self) -> None:
        if self._error:
            raise ValueError(self._error)
        if self.has_ended or is_readable(self.socket):
            return
        if self._process is None:
            if time.monotonic() > self._deadline:
                self._restart_process()
        elif (exit_status := self._process.poll()) is not None:
            self._schedule_restart(f"the driver process ended with status {exit_status}")
        elif time.monotonic() > self._deadline:
            self._schedule_restart("the driver process hung")

    @override
    def request_stop(self) -> None:
        self.has_ended = True
        if self._process and self._process.stdin:
            with suppress(OSError):
                self._process.stdin.close()

    def close(self) -> None:
        """End the process. The driver of a device first gets time to stop its board."""
        self.request_stop()
        if self._process and self._config.device_arguments:
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(2 * STOP_GRACE_S)
        self._kill_process()

    def _handle_control(self, topic: bytes, payload: bytes) -> bool:
        """Apply a control message. Returns False for any other message."""
        if topic not in (STATE, ERROR, END):
            return False
        if topic == STATE:
            self.state = DriverState(*msgpack.unpackb(payload))
        elif topic == ERROR:
            self._error = payload.decode()
        elif not self._error:
            self.state = self.state._replace(driver="ended")
            self.has_ended = True
        return True

    def _schedule_restart(self, cause: str) -> None:
        self._kill_process()
        self._consecutive_failures += 1
        failure_count = self._consecutive_failures
        if failure_count >= MAX_CONSECUTIVE_FAILURES and not self._config.device_arguments:
            raise RuntimeError(f"{cause}, {failure_count} consecutive times; check `source=`")
        self.state = DriverState("restarting", cause)
        self._deadline = time.monotonic() + self._restart_delay_s
        self._restart_delay_s = min(2 * self._restart_delay_s, MAX_RESTART_DELAY_S)

    def _restart_process(self) -> None:
        self.restart_count += 1
        last_frame = unpack_frame(self._last_payload)
        config = replace(
            self._config,
            restart_count=self.restart_count,
            received_count=self._received_count,
            first_seq=last_frame.seq + 1 if last_frame else 0,
        )
        self._spawn_process(config)
        self.start()

    def _spawn_process(self, config: DriverConfig) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", driver_process.__name__],
            stdin=subprocess.PIPE,
            bufsize=0,
            process_group=0,  # the launcher handles Ctrl-C
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
        )
        self._deadline = math.inf
        self._send_command(json.dumps(asdict(config)))

    def _send_command(self, line: str) -> None:
        if self._process and self._process.stdin:
            with suppress(OSError):  # `check_health` detects a driver that has exited
                self._process.stdin.write(f"{line}\n".encode())

    def _kill_process(self) -> None:
        if self._process:
            with suppress(OSError), self._process:  # closes the pipe, and waits
                self._process.kill()
        self._process = None


@contextmanager
def launch_driver(context: zmq.Context, config: DriverConfig) -> Iterator[DriverInput]:
    """Start a driver process, which has ended by the time that the block is left."""
    with (
        tempfile.TemporaryDirectory(prefix="vlip-", ignore_cleanup_errors=True) as directory,
        open_socket(context, zmq.PULL) as socket,
    ):
        socket.rcvhwm = driver_process.QUEUE_LENGTH
        if config.device_arguments:
            state_path = str(Path(directory) / DEVICE_STATE_FILE)
            device_arguments = {**config.device_arguments, "state_path": state_path}
            config = replace(config, device_arguments=device_arguments)
        driver = DriverInput(socket, replace(config, address=_bind_privately(socket, directory)))
        try:
            yield driver
        finally:
            driver.close()


def _bind_privately(socket: zmq.Socket, directory: str) -> dict[str, str]:
    """Bind in a `directory` that only the user can read or, with no ipc, behind a secret key."""
    if zmq.has("ipc") and len(os.fsencode(directory)) < MAX_IPC_PATH_BYTES:
        endpoint = f"ipc://{directory}/in"
        socket.bind(endpoint)
        return {"endpoint": endpoint, "directory": directory}
    public_key, socket.curve_secretkey = zmq.curve_keypair()
    socket.curve_server = True
    socket.zap_enforce_domain = True  # a socket with no domain then bypasses the authenticator
    socket.bind("tcp://127.0.0.1:*")
    endpoint = socket.get_string(zmq.LAST_ENDPOINT)
    return {"endpoint": endpoint, "directory": directory, "key": public_key.decode()}
