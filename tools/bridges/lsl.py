"""Forwarding answers to Lab Streaming Layer (LSL)."""

import math
import time
from collections.abc import Sequence
from typing import Any

from vlip.pipeline.client.answer import Answer
from vlip.tools.bridges.status_codes import STATUSES

INTERVAL_SUFFIXES = ("", ".lower", ".upper")


class LslSink:
    """Publishes each stream as two LSL outlets, with capture times converted to LSL's clock.

    A sample of the first holds the pose, the lower bounds, the upper bounds and the status. With no
    pose, all but the status are NaN. The second starts with the stream's first velocity, and holds
    that, its bounds, the orientation and the derived values. Both listen on every interface.
    """

    def __init__(self) -> None:
        from vlip.drivers.devices.lsl import import_pylsl

        self._pylsl = import_pylsl(allow_network=True)
        self._outlets: dict[tuple[str, tuple[str, ...]], Any] = {}  # by name and target names

    def __call__(self, answer: Answer) -> None:
        """Push `answer` to its stream's outlets, which are created on first use."""
        age_s = (time.time_ns() - answer.t) / 1e9
        lsl_time = self._pylsl.local_clock() - age_s
        outlet_key = (f"vlip-{answer.stream}", answer.names)
        if outlet_key not in self._outlets:
            self._create_outlet(outlet_key, "Pose", _list_pose_channels(answer), answer.level)
        sample: list[float] = []
        for values in (answer.value, answer.lower, answer.upper):
            sample += [math.nan] * len(answer.names) if values is None else values.tolist()
        sample.append(STATUSES.index(answer.status))
        self._outlets[outlet_key].push_sample(sample, lsl_time)
        if answer.velocity is not None:
            self._push_motion(answer, lsl_time)

    def _push_motion(self, answer: Answer, lsl_time: float) -> None:
        outlet_key = (f"vlip-{answer.stream}-motion", answer.names)
        if outlet_key not in self._outlets:
            self._create_outlet(outlet_key, "Motion", _list_motion_channels(answer), answer.level)
        arrays = (answer.velocity, answer.velocity_lower, answer.velocity_upper, answer.orientation)
        sample = [number for array in arrays if array is not None for number in array.tolist()]
        self._outlets[outlet_key].push_sample([*sample, *answer.derived.values()], lsl_time)

    def _create_outlet(
        self,
        outlet_key: tuple[str, tuple[str, ...]],
        content_type: str,
        channels: Sequence[tuple[str, str]],
        level: float,
    ) -> None:
        outlet_name, _ = outlet_key
        stream_info = self._pylsl.StreamInfo(
            name=outlet_name,
            type=content_type,
            channel_count=len(channels),
            nominal_srate=self._pylsl.IRREGULAR_RATE,
            channel_format="float32",
            source_id=outlet_name,
        )
        stream_info.set_channel_labels([label for label, _ in channels])
        stream_info.set_channel_units([unit or "none" for _, unit in channels])
        stream_info.desc().append_child_value("level", str(level))
        self._outlets[outlet_key] = self._pylsl.StreamOutlet(stream_info)


def _list_pose_channels(answer: Answer) -> list[tuple[str, str]]:
    """Return the label and the unit of each channel."""
    targets = list(zip(answer.names, answer.units, strict=True))
    channels = [(name + suffix, unit) for suffix in INTERVAL_SUFFIXES for name, unit in targets]
    return [*channels, ("status", "")]


def _list_motion_channels(answer: Answer) -> list[tuple[str, str]]:
    """Return the label and the unit of each channel. A message has no unit for a derived value."""
    channels = [
        (f"{name}.velocity{suffix}", f"{unit or 1}/s")
        for suffix in INTERVAL_SUFFIXES
        for name, unit in zip(answer.names, answer.units, strict=True)
    ]
    if answer.orientation is not None:
        channels += [(f"orientation.{axis}", "") for axis in "xyzw"]
    return channels + [(name, "unspecified") for name in answer.derived]
