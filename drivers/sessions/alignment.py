"""Matching the frames of several streams by time, for live and recorded streams alike."""

import math
import statistics
from collections import deque
from collections.abc import Collection, Sequence
from typing import NamedTuple

MAX_START_SPREAD_S = 5.0  # files whose first times differ by more have unrelated clocks
PERIOD_WINDOW_LENGTH = 5
MAX_AGE_PERIODS = 2.5
MIN_MAX_AGE_S = 0.1
TOLERANCE_PERIODS = 0.25  # of the leading stream: frames this close together are simultaneous
LEADER_PERIOD_RATIO = 0.8  # a stream must be this much faster than the leading one to replace it


class TimedItem[Item](NamedTuple):
    """A frame, or anything that stands for one, and its time in seconds."""

    time_s: float
    item: Item


class FrameGroup[Item](NamedTuple):
    """A frame of the leading stream, with the latest frame of every stream.

    Attributes:
        time_s: The time of the leading frame.
        leader_index: The index of its stream.
        entries: An entry for each stream, which is None if that has no recent frame.
    """

    time_s: float
    leader_index: int
    entries: list[TimedItem[Item] | None]

    def list_items(self) -> list[Item]:
        """Return the items that are there, from the nearest in time to the farthest."""
        entries = sorted(filter(None, self.entries), key=lambda e: abs(e.time_s - self.time_s))
        return [entry.item for entry in entries]


def choose_time_origins(start_times_s: Sequence[float]) -> list[float]:
    """Return the time at which each of several files is taken to start, from their first times."""
    if max(start_times_s) - min(start_times_s) > MAX_START_SPREAD_S:
        return list(start_times_s)
    return [min(start_times_s)] * len(start_times_s)


class Timeline[Item]:
    """The frames of one stream.

    Attributes:
        pending: Those that no group has reached.
        latest: The last one that a group has reached.
        period_s: The median of the recent intervals between frames.
    """

    def __init__(self, period_s: float) -> None:
        self.pending: deque[TimedItem[Item]] = deque()
        self.latest: TimedItem[Item] | None = None
        self.period_s = period_s
        self._intervals_s = deque([period_s], maxlen=PERIOD_WINDOW_LENGTH)
        self._last_time_s = -math.inf
        self._offset_s = 0.0

    @property
    def max_age_s(self) -> float:
        """The time after which a frame is too old to use."""
        return max(MAX_AGE_PERIODS * self.period_s, MIN_MAX_AGE_S)

    def append(self, time_s: float, item: Item) -> None:
        """Add a frame. A time that is NaN or steps back continues from the previous frame's."""
        interval_s = time_s + self._offset_s - self._last_time_s
        if interval_s > 0:
            self._last_time_s = time_s + self._offset_s
            if math.isfinite(interval_s):
                self._intervals_s.append(interval_s)
                self.period_s = statistics.median_low(self._intervals_s)
        else:
            has_frames = math.isfinite(self._last_time_s)
            self._last_time_s = self._last_time_s + self.period_s if has_frames else 0.0
            if math.isfinite(time_s):
                self._offset_s = self._last_time_s - time_s
        self.pending.append(TimedItem(self._last_time_s, item))

    def is_due(self, time_s: float) -> bool:
        """Return whether a frame from before `time_s` may still arrive."""
        return not self.pending and self._last_time_s + self.period_s <= time_s

    def advance_to(self, time_s: float) -> None:
        """Make the last frame up to `time_s` the `latest`."""
        while self.pending and self.pending[0].time_s <= time_s:
            self.latest = self.pending.popleft()

    def get_recent_entry(self, time_s: float) -> TimedItem[Item] | None:
        """Return `latest`, unless it is too far from `time_s`."""
        is_recent = self.latest and abs(time_s - self.latest.time_s) <= self.max_age_s
        return self.latest if is_recent else None


class FrameAligner[Item]:
    """Forms a group for each frame of the fastest stream that is running. It reads no clock.

    Args:
        periods_s: The nominal frame period of each stream.

    Attributes:
        timelines: Append each stream's frames to these.
    """

    def __init__(self, periods_s: Sequence[float]) -> None:
        self.timelines = [Timeline[Item](period_s) for period_s in periods_s]
        self._leader = min(self.timelines, key=lambda timeline: timeline.period_s)
        self._last_time_s = -math.inf

    def pop_group(self, awaited_indices: Collection[int]) -> FrameGroup[Item] | None:
        """Return the next group, or None if it needs a frame that has not arrived.

        Only the frames of the streams at `awaited_indices` are waited for.
        """
        while candidates := [timeline for timeline in self.timelines if timeline.pending]:
            timeline = min(candidates, key=lambda timeline: timeline.pending[0].time_s)
            time_s = timeline.pending[0].time_s
            end_time_s = time_s + TOLERANCE_PERIODS * self._leader.period_s
            if any(self.timelines[index].is_due(end_time_s) for index in awaited_indices):
                return None
            timeline.advance_to(time_s)
            self._update_leader(timeline, time_s, end_time_s)
            if timeline is self._leader and time_s > self._last_time_s:
                self._last_time_s = time_s
                for other in self.timelines:
                    if other is not timeline:
                        other.advance_to(end_time_s)
                entries = [other.get_recent_entry(time_s) for other in self.timelines]
                return FrameGroup(time_s, self.timelines.index(timeline), entries)
        return None

    def _update_leader(self, timeline: Timeline[Item], time_s: float, end_time_s: float) -> None:
        leader = self._leader
        has_frame = bool(leader.pending) and leader.pending[0].time_s <= end_time_s
        is_running = leader.latest and time_s - leader.latest.time_s <= leader.max_age_s
        is_slower = timeline.period_s < LEADER_PERIOD_RATIO * leader.period_s
        if is_slower or not (has_frame or is_running):
            self._leader = timeline
