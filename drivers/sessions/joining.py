"""Joining the frames of several streams into the frames of one model."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain

import numpy as np

from vlip.drivers.sessions.alignment import FrameAligner, choose_time_origins
from vlip.drivers.source import Reading


def join_frames(frames: Mapping[str, np.ndarray]) -> np.ndarray:
    """Return one frame for those of several streams, in the alphabetical order of their names.

    Frames of one shape and kind are stacked. Any others are flattened, with complex numbers as
    pairs of real ones, and concatenated.
    """
    arrays = [
        frames[name].astype(np.complex64 if np.iscomplexobj(frames[name]) else np.float32)
        for name in sorted(frames)
    ]
    if len({(array.shape, array.dtype) for array in arrays}) == 1:
        return np.stack(arrays)
    return np.concatenate([array.ravel().view(np.float32) for array in arrays])


class SequenceCounter:
    """Numbers the sequences of joined frames: one starts whenever that of any stream does."""

    def __init__(self) -> None:
        self._sequence = 0
        self._stream_sequences: dict[int, int | None] = {}

    def update(self, stream_sequences: Mapping[int, int | None]) -> int:
        """Return the number for frames with these sequences, by the indices of their streams."""
        previous = self._stream_sequences
        if any(previous.get(index, value) != value for index, value in stream_sequences.items()):
            self._sequence += 1
        previous.update(stream_sequences)
        return self._sequence


def join_readings(
    streams: Mapping[str, Iterator[Reading]], rates_hz: Sequence[float], is_played: bool
) -> Iterator[Reading]:
    """Yield a joined frame for each time at which all `streams` have a recent and valid one.

    Every reading must have a time, on a shared clock unless the streams were played from files.
    The truth is that of the nearest frame that has one.
    """
    first_readings = [next(readings, None) for readings in streams.values()]
    start_times_s = [reading.time or 0.0 for reading in first_readings if reading]
    if len(start_times_s) < len(streams):
        return
    origins_s = (
        choose_time_origins(start_times_s) if is_played else [min(start_times_s)] * len(streams)
    )
    iterators = dict(enumerate(map(chain, zip(first_readings), streams.values())))
    aligner = FrameAligner[Reading]([1 / rate_hz for rate_hz in rates_hz])
    sequence_counter = SequenceCounter()
    while iterators:
        for index, iterator in list(iterators.items()):
            if not aligner.timelines[index].pending:
                if reading := next(iterator, None):
                    aligner.timelines[index].append((reading.time or 0) - origins_s[index], reading)
                else:
                    del iterators[index]
        while group := aligner.pop_group(iterators):
            readings = [entry.item for entry in group.entries if entry and entry.item.data.size]
            if len(readings) < len(streams):
                continue
            truths = [item.truth for item in group.list_items() if item.truth and item.truth.value]
            yield Reading(
                join_frames(dict(zip(streams, (item.data for item in readings), strict=True))),
                group.time_s + min(origins_s),
                sequence_counter.update(dict(enumerate(item.sequence for item in readings))),
                truth=truths[0] if truths else None,
            )
