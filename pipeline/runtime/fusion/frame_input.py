"""The frames of a fused stream, which come from the other streams of its rig."""

import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import msgpack
import numpy as np

from vlip.drivers.messages import DEFAULT_RATE_HZ, Frame, compute_sensor_time, pack_frame
from vlip.drivers.sessions.alignment import FrameAligner, FrameGroup
from vlip.drivers.sessions.joining import SequenceCounter, join_frames
from vlip.drivers.source import Truth
from vlip.pipeline.runtime.stream import Stream

MISSING_SEQ = -1
PLAYED_TIMEOUT_S = 0.5  # a file or a simulator may stall for longer than a device's frames are old
MAX_WAIT_S = 1.0  # for a stream that sends frames, but late
MAX_PENDING_COUNT = 256  # an unpaced stream that is this far ahead of the others is paused


class MemberFrame(NamedTuple):
    """A frame of one stream, its `truth` payload if any, and its arrival by `time.perf_counter`."""

    frame: Frame
    truth: bytes | None
    arrived_at: float


class FusionFeeder:
    """Queues a `frame` message for `stream` whenever the frames of `members` form a group.

    Its `data` are the joined frames. If the stream combines posteriors, they are instead a row for
    each member: the `seq` and `t` of its frame, and that frame's age in nanoseconds.
    """

    def __init__(self, stream: Stream, members: Sequence[Stream]) -> None:
        member_plans = [member.plan for member in members]
        self.stream = stream
        self._members = members
        self._rates_hz = [
            plan.spec.frame_spec.rate_hz if plan.spec else DEFAULT_RATE_HZ for plan in member_plans
        ]
        self._aligner = FrameAligner[MemberFrame]([1 / rate_hz for rate_hz in self._rates_hz])
        self._sequence_counter = SequenceCounter()
        self._is_played = all(plan.is_played for plan in member_plans)
        self._speed = stream.plan.stamp_speed
        self._first_t: int | None = None
        self._arrival_times: list[float] = []
        self._seq = 0
        self._t = 0
        for index, member in enumerate(members):
            member.observers.append(partial(self._add_frame, index))

    def list_paused_streams(self) -> list[Stream]:
        """Return the unpaced members that must not be read until the others catch up."""
        timelines = zip(self._members, self._aligner.timelines, strict=True)
        return [
            member
            for member, timeline in timelines
            if not self._speed and len(timeline.pending) > MAX_PENDING_COUNT
        ]

    def enqueue_frames(self) -> None:
        """Queue the message of each group that is complete, or that cannot wait any longer."""
        stream = self.stream
        while group := self._aligner.pop_group(self._list_awaited_indices()):
            stream.queue.append((stream.output.topics["frame"], self._pack_group(group)))
            leading_entry = group.entries[group.leader_index]
            assert leading_entry
            stream.received_at = leading_entry.item.arrived_at

    def _add_frame(self, index: int, frame: Frame, truth: bytes | None) -> None:
        if self._is_played:
            sensor_time_s = compute_sensor_time(frame, 0, self._rates_hz[index])
            time_s = sensor_time_s - (self._members[index].plan.time_origin_s or 0)
        else:
            self._first_t = self._first_t or frame.t
            time_s = (frame.t - self._first_t) / 1e9
        needs_data = frame.data is not None and not self.stream.plan.combines_posteriors
        frame = frame._replace(data=np.array(frame.data) if needs_data else None)  # it is a buffer
        arrived_at = self._members[index].received_at
        self._aligner.timelines[index].append(time_s, MemberFrame(frame, truth, arrived_at))
        self._arrival_times = self._arrival_times or [arrived_at] * len(self._members)
        self._arrival_times[index] = arrived_at

    def _list_awaited_indices(self) -> list[int]:
        indices = [index for index, member in enumerate(self._members) if not member.is_finished]
        if not (self._speed and self._arrival_times):
            return indices
        now = time.perf_counter()
        timelines = self._aligner.timelines
        heads = [timeline.pending[0].item for timeline in timelines if timeline.pending]
        if any(now > head.arrived_at + MAX_WAIT_S / min(self._speed, 1) for head in heads):
            return []
        min_timeout_s = PLAYED_TIMEOUT_S if self._is_played else 0
        return [
            index
            for index in indices
            if now - self._arrival_times[index]
            < max(timelines[index].max_age_s / self._speed, min_timeout_s)
        ]

    def _pack_group(self, group: FrameGroup[MemberFrame]) -> bytes:
        frames = {index: entry.item.frame for index, entry in enumerate(group.entries) if entry}
        leading_frame = frames[group.leader_index]
        sequence = self._sequence_counter.update(
            {index: frame.sequence for index, frame in frames.items()}
        )
        self._t = max(self._t + 1, leading_frame.t)
        data, error = self._build_data(group)
        frame = Frame(
            self._seq,
            self._t,
            data,
            None if leading_frame.sequence is None else sequence,
            decode_error=error,
            source_time=group.time_s if self._is_played else None,
        )
        self._seq += 1
        return pack_frame(frame, _select_truth(group))

    def _build_data(self, group: FrameGroup[MemberFrame]) -> tuple[np.ndarray | None, str]:
        """Return the frame's `data`, or else None and the cause."""
        if self.stream.plan.combines_posteriors:
            rows = []
            for entry in group.entries:
                if entry:
                    age_ns = round(1e9 * (group.time_s - entry.time_s))
                    rows.append((entry.item.frame.seq, entry.item.frame.t, age_ns))
                else:
                    rows.append((MISSING_SEQ, 0, 0))
            return np.array(rows, np.int64), ""
        frames = {}
        for member, entry in zip(self._members, group.entries, strict=True):
            if entry is None or entry.item.frame.data is None:
                return None, f"the stream {member.name} has no recent frame"
            frames[member.name] = entry.item.frame.data
        return join_frames(frames), ""


def _select_truth(group: FrameGroup[MemberFrame]) -> bytes | None:
    """Return the fields of the nearest truth that has a value, or else of any, as a msgpack map."""
    messages = [msgpack.unpackb(item.truth) for item in group.list_items() if item.truth]
    if not messages:
        return None
    message = next((message for message in messages if message["value"]), messages[0])
    return msgpack.packb({key: message[key] for key in Truth._fields})
