"""Matching and joining the frames of several streams."""

import numpy as np

from vlip.drivers.sessions.alignment import FrameAligner
from vlip.drivers.sessions.joining import join_frames, join_readings
from vlip.drivers.source import Reading


def align_times(*streams):
    """Return the times in each group, for streams whose nominal periods are all wrong."""
    aligner = FrameAligner([1 / 30] * len(streams))
    for timeline, times in zip(aligner.timelines, streams, strict=True):
        for time_s in times:
            timeline.append(time_s, time_s)
    groups = iter(lambda: aligner.pop_group(awaited_indices=[]), None)
    return [tuple(entry and entry.item for entry in group.entries) for group in groups]


def test_fastest_stream_leads():
    groups = align_times(range(0, 60, 3), range(60))
    assert groups[-30:] == [(time_s - time_s % 3, time_s) for time_s in range(30, 60)]


def test_other_stream_leads_during_a_gap():
    groups = align_times([*range(10), *range(20, 30)], range(30))
    assert groups[10:18] == [(None, time_s) for time_s in range(12, 20)]
    assert groups[18:] == [(time_s, time_s) for time_s in range(20, 30)]


def test_time_that_restarts_continues():
    times = [0, 1, 2, 3, 0, 1, 2, 3]
    assert align_times(times, times) == [(time_s, time_s) for time_s in times]


def test_group_waits_only_for_a_frame_that_is_due():
    aligner = FrameAligner([1, 2])
    fast, slow = aligner.timelines
    slow.append(0, "slow")
    for time_s in range(3):
        fast.append(time_s, "fast")
    assert [aligner.pop_group([0, 1]).time_s for _ in range(2)] == [0, 1]
    assert aligner.pop_group([0, 1]) is None
    assert aligner.pop_group([0]).time_s == 2


def test_frames_are_joined_in_the_order_of_their_names():
    assert join_frames({"b": np.ones(2, int), "a": np.zeros(2)}).tolist() == [[0, 0], [1, 1]]
    assert join_frames({"b": np.array([1 + 2j]), "a": np.array([[3, 4]])}).tolist() == [3, 4, 1, 2]


def test_files_with_unrelated_clocks_start_together():
    streams = {
        "a": (Reading(np.array([index]), index / 10) for index in range(20)),
        "b": (Reading(np.array([index]), 1000 + index / 5) for index in range(10)),
    }
    frames = [reading.data.ravel().tolist() for reading in join_readings(streams, [10, 5], True)]
    assert frames == [[index, index // 2] for index in range(20)]
