"""The simulator of a built-in sensor as a source of frames."""

from collections.abc import Iterator
from itertools import count, repeat

import numpy as np

from vlip.drivers.source import Reading, Source, Truth
from vlip.drivers.source_address import SIMULATOR_NAME
from vlip.models.core.problem import LabelledSequence, ModelSpec
from vlip.models.core.spaces import TargetSpace
from vlip.models.core.viewpoint import Viewpoint, ViewpointSimulator
from vlip.models.sensors import SENSORS


def supports_viewpoint(model_spec: ModelSpec) -> bool:
    """Return whether the simulator of a built-in sensor can show one target to several sensors."""
    problem = SENSORS[model_spec.sensor].build_problem(model_spec.profile)
    return isinstance(problem.stream_frames, ViewpointSimulator)


def open_simulation(
    model_spec: ModelSpec | None, seed: int, viewpoint: Viewpoint | None = None
) -> Source:
    """Return an endless source of simulated frames for the sensor and profile of `model_spec`.

    With a `viewpoint`, which needs `supports_viewpoint`, the frames have times and show its target.

    Raises:
        ValueError: `model_spec` is not that of a built-in sensor.
    """
    stream_frames = None
    if model_spec and model_spec.profile and model_spec.sensor in SENSORS:
        problem = SENSORS[model_spec.sensor].build_problem(model_spec.profile)
        stream_frames = problem.stream_frames
    if stream_frames is None:
        raise ValueError(
            f"only built-in sensors can be simulated; pass one of {', '.join(SENSORS)} as "
            "`sensor=`, or another `source=`"
        )

    def iter_blocks() -> Iterator[LabelledSequence]:
        rng = np.random.default_rng(seed)
        if viewpoint is None:
            return stream_frames(rng)
        assert isinstance(stream_frames, ViewpointSimulator)
        return stream_frames.stream_from_viewpoint(rng, viewpoint)

    def iter_times() -> Iterator[float | None]:
        if viewpoint is None:
            return repeat(None)
        rate_hz = problem.spec.frame_spec.rate_hz
        return (viewpoint.start_time_s + index / rate_hz for index in count())

    def iter_readings() -> Iterator[Reading]:
        times = iter_times()
        for block in iter_blocks():
            yield from (Reading(frame, next(times)) for frame in block.frames)

    def iter_labelled_readings(space: TargetSpace | None) -> Iterator[Reading]:
        simulated_space = problem.spec.space
        pose_space = simulated_space.pose_space
        columns = list(range(len(pose_space)))
        if space and set(space.names) <= set(pose_space.names):  # a model of some of the targets
            columns = [pose_space.names.index(name) for name in space.names]
        truth_space = pose_space.select_columns(columns)
        times = iter_times()
        for block in iter_blocks():
            poses = simulated_space.compute_pose(block.targets)[:, columns]
            poses[~block.presence_mask] = np.nan
            for frame, pose in zip(block.frames, poses, strict=True):
                yield Reading(frame, next(times), truth=Truth.from_array(truth_space, pose))

    return Source(
        SIMULATOR_NAME, iter_readings, simulated=True, labelled_reader=iter_labelled_readings
    )
