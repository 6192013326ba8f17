"""Recording a few frames at a time from any source, between prompts."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import NamedTuple

import numpy as np
import zmq

from vlip.drivers.formats import open_frames
from vlip.drivers.source import Reading
from vlip.drivers.source_address import DeviceAddress, SimulatorAddress, ZmqAddress, parse_source
from vlip.models.core.problem import CUSTOM_SENSOR_NAME
from vlip.pipeline.runtime.frame_decoder import FrameDecoder
from vlip.pipeline.runtime.input import subscribe_to_driver
from vlip.pipeline.runtime.settings import Settings
from vlip.pipeline.supervisor import stream_in_background

logger = logging.getLogger(__name__)

FRAME_TIMEOUT_S = 10
NUMERIC_DTYPE_KINDS = "fiubc"


class FrameSource(NamedTuple):
    """An open source.

    Attributes:
        read_new_frames: Returns an iterator that starts at the next frame to arrive.
        metadata: The sensor and the profile, if the source knows them.
        is_live: Whether the frames show what the user does now, unlike those of a file.
    """

    read_new_frames: Callable[[], Iterator[Reading]]
    metadata: dict[str, str]
    is_live: bool = True


@contextmanager
def open_frame_source(settings: Settings) -> Iterator[FrameSource]:
    """Open a device, a driver's endpoint or a file, as `settings.source` names it."""
    source = str(settings.source)
    match parse_source(source):
        case SimulatorAddress():
            raise ValueError(
                "`source='sim'` cannot hold a pose; for simulated pairs, use vlip simulate"
            )
        case DeviceAddress():
            settings = replace(settings, no_model=True, bind="tcp://127.0.0.1:*")
            with stream_in_background(settings) as (plan, endpoint):
                metadata = plan.spec.to_metadata() if plan.spec else {}
                decoder = FrameDecoder(time.perf_counter())
                yield FrameSource(partial(_receive_frames, ZmqAddress(endpoint), decoder), metadata)
        case ZmqAddress() as address:
            decoder = FrameDecoder(time.perf_counter())
            yield FrameSource(partial(_receive_frames, address, decoder), metadata={})
            if decoder.clock.repair:
                logger.warning("The driver's %s", decoder.clock.repair)
        case _:
            file_source = open_frames(source)
            readings = file_source.iter_readings()
            yield FrameSource(lambda: readings, file_source.get_metadata(), is_live=False)


def _receive_frames(address: ZmqAddress, decoder: FrameDecoder) -> Iterator[Reading]:
    """Yield the finite frames published at `address`.

    Each call opens a new connection, so no frame from before the call is queued.
    """
    remedy = "start the driver"
    with (
        zmq.Context() as context,
        subscribe_to_driver(
            context, address, CUSTOM_SENSOR_NAME, accepts_any_topic=True
        ) as driver_input,
    ):
        deadline = time.monotonic() + FRAME_TIMEOUT_S
        while time.monotonic() < deadline:
            messages = driver_input.receive()
            received_at = time.perf_counter()
            for index, (_, payload) in enumerate(messages, start=1):
                try:
                    frame, _ = decoder.decode_frame(payload, received_at, len(messages) - index)
                except ValueError as error:
                    remedy = str(error)
                    continue
                if frame.data is not None and _is_finite(frame.data):
                    yield Reading(frame.data, frame.t / 1e9)
                    deadline = time.monotonic() + FRAME_TIMEOUT_S
                else:
                    remedy = frame.decode_error or "`data` must hold only finite numbers"
    raise TimeoutError(
        f"no valid frame arrived from {address.endpoint} in {FRAME_TIMEOUT_S} s; {remedy}"
    )


def _is_finite(data: np.ndarray) -> bool:
    return data.dtype.kind in NUMERIC_DTYPE_KINDS and bool(np.isfinite(data).all())


def record_frames(
    readings: Iterator[Reading], frame_count: int, reference_frame: np.ndarray | None = None
) -> dict[str, np.ndarray]:
    """Return the next `frame_count` readings as `frames` and, if they all have one, `times`.

    They must have the shape and the dtype of `reference_frame`, or else of the first of them.
    """
    new_readings = list(islice(readings, frame_count))
    if len(new_readings) < frame_count:
        raise ValueError(f"the source ended after {len(new_readings)} of {frame_count} frames")
    frames = [reading.data for reading in new_readings]
    expected = frames[0] if reference_frame is None else reference_frame
    for frame in frames:
        if frame.shape != expected.shape or frame.dtype != expected.dtype:
            raise ValueError(
                f"the frames changed from {expected.dtype} {expected.shape} to {frame.dtype} "
                f"{frame.shape}"
            )
    block = {"frames": np.array(frames)}
    times_s = [reading.time for reading in new_readings]
    if None not in times_s:
        block["times"] = np.array(times_s)
    return block
