"""The driver process: it paces a source, stamps its frames and pushes them to the launcher.

The launcher writes a `DriverConfig` to its standard input as a line of JSON, and then an empty
line to start it. The end of that pipe ends this process, so it cannot outlive its launcher.
"""

import ctypes
import json
import logging
import math
import os
import shutil
import signal
import sys
import threading
import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

import msgpack
import zmq

from vlip.calibration.registration.driver_clock import MIN_STEP_NS, DriverClock
from vlip.drivers.messages import DEFAULT_RATE_HZ, TRUTH_KIND, Frame, RawMessage, pack_frame
from vlip.drivers.source import DriverState, Reading
from vlip.drivers.source_address import SimulatorAddress, parse_source
from vlip.models.core.problem import ModelSpec
from vlip.models.core.viewpoint import Viewpoint
from vlip.pipeline.sockets import send_message

# The topics of control messages.
END = b"end"
ERROR = b"error"
STATE = b"state"

HEARTBEAT = (STATE, msgpack.packb(DriverState("running")))
HEARTBEAT_INTERVAL_S = 0.5
QUEUE_LENGTH = 64
MAX_PAUSE_S = 5.0
STOP_GRACE_S = 0.4
SEQUENCES_PER_PROCESS = 1 << 32  # a restart changes `sequence`, which resets the history
PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class DriverConfig:
    """What a driver process reads, and where it sends it. Every field is JSON-serialisable.

    Attributes:
        source: The address of a file, a device or the simulator.
        stream_name: The name in the topics. In a replay, an empty name keeps the recorded ones.
        speed: The playback rate as a multiple of real time, or 0 for no pacing.
        seed: The simulator's seed.
        spec_json: The result of `ModelSpec.to_json`, if the spec is known.
        device_arguments: The fields of a `Device`, if `source` is one.
        wait_for_device: Whether the device may be missing at the start.
        simulator_niceness: The increment to the niceness of a simulator's process.
        replayed_kinds: The kinds of recorded message to forward besides `truth`, in a replay.
        time_origin_s: The source's time at the start, if it must keep time with other drivers. The
            process then reports its state as soon as it is ready to start.
        viewpoint: The fields of the simulator's `Viewpoint`, if it has one.
        epoch_ns: Unix time minus the monotonic clock.
        address: The launcher's `endpoint`, its temporary `directory` and any CURVE `key`.
        received_count: The number of messages that earlier processes have delivered.
        first_seq: The number of the first frame.
        restart_count: The number of earlier processes.
        started_at: When the first of them was started, by `time.monotonic`.
    """

    source: str
    stream_name: str = ""
    speed: float = 1
    seed: int = 0
    spec_json: dict[str, Any] | None = None
    device_arguments: Mapping[str, Any] | None = None
    wait_for_device: bool = False
    simulator_niceness: int = 0
    replayed_kinds: tuple[str, ...] = ()
    time_origin_s: float | None = None
    viewpoint: Sequence[Any] | None = None
    epoch_ns: int = 0
    address: dict[str, str] = field(default_factory=dict)
    received_count: int = 0
    first_seq: int = 0
    restart_count: int = 0
    started_at: float = 0.0


class RateLimiter:
    """Waits until each item is due: by its time stamp if it has one, or else by `period_s`."""

    def __init__(self, period_s: float, speed: float) -> None:
        self._period_s = period_s
        self._speed = speed
        self._due_at: float | None = None
        self._last_time_s: float | None = None

    def set_origin(self, time_s: float) -> None:
        """Make the present moment that of the time stamp `time_s`."""
        self._due_at = time.monotonic()
        self._last_time_s = time_s

    def wait_until_due(self, time_s: float | None) -> Iterator[RawMessage]:
        """Sleep until the item with the time stamp `time_s` is due. Yields heartbeats."""
        gap_s = self._period_s
        if time_s is not None and self._last_time_s is not None and time_s - self._last_time_s >= 0:
            gap_s = min(time_s - self._last_time_s, MAX_PAUSE_S)
        self._last_time_s = time_s
        now = time.monotonic()
        if self._due_at is None or not self._speed or now > self._due_at + MAX_PAUSE_S:
            self._due_at = now
            return
        self._due_at += gap_s / self._speed
        while self._due_at - time.monotonic() > HEARTBEAT_INTERVAL_S:
            time.sleep(HEARTBEAT_INTERVAL_S)
            yield HEARTBEAT
        remaining_s = self._due_at - time.monotonic()
        if remaining_s > 0:
            time.sleep(remaining_s)


def _pack_events(
    config: DriverConfig, events: Iterable[Reading | DriverState], limiter: RateLimiter | None
) -> Iterator[RawMessage]:
    """Number and stamp each reading. An unchanged state is repeated only as a heartbeat."""
    topic = f"frame/{config.stream_name}".encode()
    seq = config.first_seq
    t = 0
    clock = DriverClock(config.epoch_ns + time.monotonic_ns(), is_device=True)
    last_state = None
    state_sent_at = -math.inf
    for event in events:
        if isinstance(event, DriverState):
            state = event._replace(time_repair=clock.repair)
            if state != last_state or time.monotonic() > state_sent_at + HEARTBEAT_INTERVAL_S:
                last_state = state
                state_sent_at = time.monotonic()
                yield STATE, msgpack.packb(state)
            continue
        packed_truth = msgpack.packb(event.truth._asdict()) if event.truth else None
        if limiter:
            yield from limiter.wait_until_due(event.time)
        seq += event.missed_frame_count
        capture_ns = config.epoch_ns + time.monotonic_ns()
        if not limiter and event.time is not None and math.isfinite(event.time):
            previous_repair = clock.repair
            stamp = config.epoch_ns + int(1e9 * event.time)
            capture_ns = clock.convert_stamp(stamp, seq, capture_ns)
            if clock.repair != previous_repair:
                garbled_count = last_state.garbled if last_state else 0
                last_state = DriverState("running", "", garbled_count, clock.repair)
                yield STATE, msgpack.packb(last_state)
        t = max(t + MIN_STEP_NS, capture_ns)
        sequence = event.sequence + config.restart_count * SEQUENCES_PER_PROCESS
        source_time = float(event.time) if limiter and event.time is not None else None
        frame = Frame(seq, t, event.data, sequence, raw=event.raw, source_time=source_time)
        yield topic, pack_frame(frame, packed_truth)
        seq += 1


def _read_file_or_simulator(config: DriverConfig, started: threading.Event) -> Iterator[RawMessage]:
    spec = ModelSpec.from_json(config.spec_json) if config.spec_json else None
    space = spec.space if spec else None
    rate_hz = spec.frame_spec.rate_hz if spec else DEFAULT_RATE_HZ
    limiter = RateLimiter(period_s=1 / rate_hz, speed=config.speed)
    if isinstance(parse_source(config.source), SimulatorAddress):
        from vlip.drivers.simulation import open_simulation

        if hasattr(os, "nice"):
            os.nice(config.simulator_niceness)
        viewpoint = Viewpoint(*config.viewpoint) if config.viewpoint else None
        if viewpoint and config.restart_count:  # the other simulators have gone on meanwhile
            elapsed_s = config.speed * (time.monotonic() - config.started_at)
            viewpoint = viewpoint._replace(start_time_s=elapsed_s or config.first_seq / rate_hz)
            limiter.set_origin(viewpoint.start_time_s)
        source = open_simulation(spec, config.seed + config.restart_count, viewpoint)
        readings = source.iter_labelled_readings(space)
    else:
        from vlip.drivers.formats import open_frames

        readings = open_frames(config.source, spec).iter_labelled_readings(space)
        readings = islice(readings, config.received_count, None)
    prefetched = list(islice(readings, 1))  # while the launcher loads its model
    if config.time_origin_s is None or config.restart_count:
        started.wait()
    else:
        yield STATE, msgpack.packb(DriverState("starting"))
        started.wait()
        limiter.set_origin(config.time_origin_s)
    yield from _pack_events(config, chain(prefetched, readings), limiter)


def _read_device(
    config: DriverConfig, arguments: Mapping[str, Any], started: threading.Event
) -> Iterator[RawMessage]:
    from vlip.drivers.devices.device import Device

    shape = tuple(arguments["shape"]) if arguments["shape"] is not None else None
    device = replace(Device(**arguments), shape=shape)
    started.wait()
    wait_for_device = config.wait_for_device or config.restart_count > 0
    with closing(device.iter_events(wait_for_device)) as events:
        yield from _pack_events(config, events, limiter=None)


def _read_session(config: DriverConfig, started: threading.Event) -> Iterator[RawMessage]:
    from vlip.drivers.sessions.reader import Session

    session = Session.open(config.source)
    limiter = RateLimiter(period_s=0, speed=config.speed)
    kinds = {*config.replayed_kinds, TRUTH_KIND}  # no replay can recompute the truth
    if session.is_converted:  # its topic of that name holds a file's arrays instead
        kinds.remove(TRUTH_KIND)
    messages = (
        message for message in session.iter_messages() if message.topic.partition("/")[0] in kinds
    )
    started.wait()
    for topic, payload, time_s in islice(messages, config.received_count, None):
        kind, _, stream_name = topic.partition("/")
        if stream_name and config.stream_name:
            topic = f"{kind}/{config.stream_name}"
        yield from limiter.wait_until_due(time_s)
        yield topic.encode(), payload


def _generate_messages(
    config: DriverConfig, started: threading.Event
) -> Generator[RawMessage, None, None]:
    try:
        if config.replayed_kinds:
            yield from _read_session(config, started)
        elif config.device_arguments:
            yield from _read_device(config, config.device_arguments, started)
        else:
            yield from _read_file_or_simulator(config, started)
    except (OSError, ValueError, ModuleNotFoundError) as error:
        yield ERROR, str(error).encode(errors="replace")
    yield END, b""


def _read_control_pipe(
    config: DriverConfig, started: threading.Event, stopped: threading.Event
) -> None:
    """Set `started` at the first line of standard input, and end the process when it closes."""
    for _ in sys.stdin:
        started.set()
    stopped.set()
    if directory := config.address.get("directory"):  # a killed launcher leaves it behind
        shutil.rmtree(directory, ignore_errors=True)
    if config.device_arguments:
        time.sleep(STOP_GRACE_S)  # the main thread tells the board to stop
    os._exit(0)


def _connect_to_launcher(address: dict[str, str]) -> zmq.Socket:
    socket: zmq.Socket = zmq.Context.instance().socket(zmq.PUSH)
    socket.sndhwm = QUEUE_LENGTH
    if server_key := address.get("key"):
        socket.curve_publickey, socket.curve_secretkey = zmq.curve_keypair()
        socket.curve_serverkey = server_key.encode()
    socket.connect(address["endpoint"])
    return socket


def main() -> None:
    """Read a `DriverConfig` from standard input, and send messages until that pipe closes."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":
        # A suspended process must resume to detect that its launcher has exited.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGCONT)
    line = sys.stdin.readline()
    if not line:
        return
    config = DriverConfig(**json.loads(line))
    # The launcher has opened the same file, and has logged these warnings already.
    for package in ("mocap", "sessions", "tables", "vendors"):
        logging.getLogger(f"vlip.drivers.{package}").setLevel(logging.ERROR)
    started = threading.Event()
    stopped = threading.Event()
    control_thread = threading.Thread(target=_read_control_pipe, args=[config, started, stopped])
    control_thread.start()
    try:
        socket = _connect_to_launcher(config.address)
        with closing(_generate_messages(config, started)) as messages:
            for topic, payload in messages:
                if stopped.is_set():
                    break
                send_message(socket, topic, payload)
    except Exception:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    if stopped.is_set():
        os._exit(0)
    control_thread.join()


if __name__ == "__main__":
    main()
