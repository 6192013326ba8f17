"""Forwarding answers to Open Sound Control (OSC)."""

import math
import re
import socket
import time
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from vlip.models.utils.extras import require_extra
from vlip.pipeline.client.answer import Answer, format_unknown_target
from vlip.pipeline.client.smoothing import Steady, check_time_constant
from vlip.pipeline.runtime.events import parse_host_and_port
from vlip.tools.bridges.status_codes import STATUSES

MAX_BUNDLE_MESSAGES = 24  # so that a bundle fits in one Ethernet packet
OSC_INTEGER_MODULUS = 1 << 31  # an OSC integer is an int32
STREAM_DISCOVERY_S = 3  # the time allowed for every stream of a rig to send an answer

type Ranges = Mapping[str, tuple[float, float]]  # the values that map to 0 and 1, by target


def parse_ranges(entries: Sequence[str]) -> Ranges:
    """Parse `NAME=LOW:HIGH` entries, such as `palm.z=0.05:0.3`. A decimal comma is accepted."""
    ranges = {}
    for entry in entries:
        name, _, bounds = entry.rpartition("=")
        try:
            low, high = map(float, bounds.replace(",", ".").split(":"))
            is_valid = name != "" and math.isfinite(high - low) and low != high
        except ValueError:
            is_valid = False
        if not is_valid:
            raise ValueError(
                "--range must be NAME=LOW:HIGH with two different finite bounds, such as "
                f"palm.z=0.05:0.3; got {entry!r}"
            )
        ranges[name] = (low, high)
    return ranges


class OscSink:
    """Sends each answer over UDP, as bundles of OSC messages that hold one number each.

    With no pose, only the status and `seq` are sent, so a receiver's control keeps its value.

    Args:
        destination: `HOST:PORT`, after an optional scheme such as `osc://`.
        smoothing_s: The time constant of `Steady`.
        ranges: For each of some targets, the values that map to 0 and 1.
    """

    def __init__(self, destination: str, smoothing_s: float, ranges: Ranges) -> None:
        require_extra("osc", "--osc")
        from pythonosc.udp_client import UDPClient

        host, port = parse_host_and_port(destination.rpartition("//")[2], "--osc")
        try:
            self._client = UDPClient(_resolve_host(host), port)
        except OSError as error:
            raise OSError(
                f"cannot send to {destination} ({error.strerror}); check the host"
            ) from error
        check_time_constant(smoothing_s, "smooth")
        self._smoothing_s = smoothing_s
        self._ranges = ranges
        self._filters: dict[str, Steady] = {}  # by stream
        self._unmatched_range_names = set(ranges)
        self._streams_with_pose: set[str] = set()
        self._discovery_deadline: float | None = None

    def __call__(self, answer: Answer) -> None:
        """Send `answer`. Raises `ValueError` if a range names a target that no stream has."""
        from pythonosc.osc_bundle_builder import IMMEDIATELY, OscBundleBuilder
        from pythonosc.osc_message_builder import build_msg

        if answer.stream not in self._filters:
            self._filters[answer.stream] = Steady(self._smoothing_s)
        if self._unmatched_range_names:
            self._unmatched_range_names.difference_update(answer.names, answer.derived)
        self._check_range_names(answer)
        messages = [build_msg(address, value) for address, value in self._iter_values(answer)]
        for start in range(0, len(messages), MAX_BUNDLE_MESSAGES):
            bundle = OscBundleBuilder(IMMEDIATELY)
            for message in messages[start : start + MAX_BUNDLE_MESSAGES]:
                bundle.add_content(message)
            self._client.send(bundle.build())

    def _check_range_names(self, answer: Answer) -> None:
        now = time.monotonic()
        if self._discovery_deadline is None:
            self._discovery_deadline = now + STREAM_DISCOVERY_S
        if answer.value is not None:
            self._streams_with_pose.add(answer.stream)
        # Only a pose names its derived values.
        knows_all_names = len(self._streams_with_pose) == len(self._filters)
        if self._unmatched_range_names and knows_all_names and now > self._discovery_deadline:
            names = (*answer.names, *answer.derived)
            raise ValueError(format_unknown_target(min(self._unmatched_range_names), names))

    def _iter_values(self, answer: Answer) -> Iterator[tuple[str, float]]:
        """Yield the address and the value of each OSC message for `answer`."""
        stream_address = f"/vlip/{_sanitise_osc_name(answer.stream)}"
        yield f"{stream_address}/status", STATUSES.index(answer.status)
        yield f"{stream_address}/seq", answer.seq % OSC_INTEGER_MODULUS
        pose = self._filters[answer.stream](answer)
        if pose is None or answer.lower is None or answer.upper is None:
            return
        target_rows = np.stack([pose, answer.lower, answer.upper], axis=1, dtype=float)
        for name, row in zip(answer.names, target_rows.tolist(), strict=True):
            value, lower, upper = self._apply_range(name, row)
            target_address = f"{stream_address}/{_sanitise_osc_name(name)}"
            yield target_address, value
            yield f"{target_address}/lower", lower
            yield f"{target_address}/upper", upper
        yield from self._iter_motion_values(answer, stream_address)

    def _iter_motion_values(
        self, answer: Answer, stream_address: str
    ) -> Iterator[tuple[str, float]]:
        """Yield the velocities, the orientation and the derived values that `answer` has."""
        if answer.velocity is not None:
            for name, velocity in zip(answer.names, answer.velocity.tolist(), strict=True):
                low, high = self._ranges.get(name, (0, 1))
                address = f"{stream_address}/{_sanitise_osc_name(name)}/velocity"
                yield address, velocity / (high - low)
        if answer.orientation is not None:
            for axis, component in zip("xyzw", answer.orientation.tolist(), strict=True):
                yield f"{stream_address}/orientation/{axis}", component
        for name, value in answer.derived.items():
            address = f"{stream_address}/{_sanitise_osc_name(name)}"
            row = self._apply_range(name, [value, *answer.derived_intervals.get(name, ())])
            yield from zip((address, f"{address}/lower", f"{address}/upper"), row, strict=False)

    def _apply_range(self, name: str, row: list[float]) -> list[float]:
        """Map a value and the bounds that follow it to between 0 and 1, if `name` has a range."""
        if name not in self._ranges:
            return row
        low, high = self._ranges[name]
        value, *bounds = (min(max((number - low) / (high - low), 0.0), 1.0) for number in row)
        return [value, *sorted(bounds)]  # a descending range swaps the interval's bounds


def _resolve_host(host: str) -> str:
    """Return an IP address of `host`. IPv4 is preferred, as most OSC receivers bind no other."""
    address_infos = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_DGRAM)
    *_, socket_address = min(address_infos, key=lambda info: info[0] != socket.AF_INET)
    return str(socket_address[0])


def _sanitise_osc_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.-]+", "_", name)
