"""Recording pairs without motion capture: the user holds each pose of a list in turn."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from vlip.drivers.arrays.chunked_arrays import Block, ChunkedArrays
from vlip.drivers.arrays.named_arrays import ArraySource
from vlip.drivers.datasets.unlabelled import EMPTY_ARRAY
from vlip.drivers.tables.column_rules import ColumnOption
from vlip.drivers.tables.csv_writer import save_csv
from vlip.models.utils.files import check_recording_path
from vlip.models.utils.outputs import lock_output
from vlip.pipeline.inference.model_selection import load_problem
from vlip.pipeline.runtime.settings import Settings
from vlip.pipeline.workflows.guided.pose_list import BoundsOption, build_pose_list
from vlip.pipeline.workflows.guided.recording import FrameSource, open_frame_source, record_frames

logger = logging.getLogger(__name__)

MIN_EMPTY_FRAME_COUNT = 100
# An empty scene's mean frame must differ from each pose's by this much more than noise explains.
MAX_CHANCE_RATIO = 4


def collect(
    poses: ArraySource | None = None,
    source: str | Path | None = None,
    out: str | Path | None = None,
    prompt: Callable[[str], object] = input,
    *,
    propose: int | None = None,
    bounds: BoundsOption | None = None,
    seed: int = 0,
    frames: int = 25,
    group: str | None = None,
    sensor: str | None = None,
    profile: str | Path | None = None,
    column: ColumnOption = None,
    empty: bool = True,
    overwrite: bool = False,
) -> int:
    """Prompt for each pose, record frames of it, and return the number of poses written.

    Args:
        poses: A table or arrays with the targets of one pose in each row.
        source: A device's address, `zmq:ENDPOINT` or a file of frames. Without one, the proposed
            poses are written to `out`, and nothing is recorded.
        out: A new `.npz` file. It is saved after each pose, so an interruption loses no data.
            Without a `source`, a new `.csv` file.
        prompt: Shows a line of text, and returns once the user holds the pose.
        propose: The number of well-spread poses to propose, within `bounds` or else within the
            range of the rows of `poses`.
        bounds: The range of each target, in place of `poses`: strings such as "x=0:200mm", or a
            mapping such as {"x (mm)": (0, 200)}. A third number is the step between values.
        seed: The seed of the proposal.
        frames: The number of frames to record for each pose.
        group: The name of the person, which is stored with each pair.
        sensor: The name of the built-in sensor that produces the frames.
        profile: That sensor's settings.
        column: The roles of the columns of `poses`, as "NAME=ROLE" or by name.
        empty: Whether to end by recording the empty scene of a live source, for `fit`.
        overwrite: Whether to replace an existing `out`.
    """
    if out is None:
        raise ValueError("`out=` must name the file to write")
    output_path = Path(out)
    if source is None and (propose is None or output_path.suffix.lower() != ".csv"):
        raise ValueError(
            "`source=` must name the sensor, unless `propose=` writes its poses to a .csv"
        )
    input_paths = [path for path in (poses, source, profile) if isinstance(path, str | Path)]
    suffix = ".csv" if source is None else ".npz"
    check_recording_path(output_path, suffix, *input_paths, overwrite=overwrite)
    if frames < 1:
        raise ValueError(f"`frames=` must be at least 1; got {frames}")
    pose_list = build_pose_list(poses, bounds, propose, seed, column)
    pose_count = len(pose_list.values)
    if source is None:
        save_csv(pose_list.to_table(), output_path)
        return pose_count
    metadata: dict[str, Any] = {**pose_list.metadata, "names": pose_list.names}
    blocks: list[Block] = []
    settings = Settings(sensor=sensor, source=source, profile=profile)
    with lock_output(output_path), open_frame_source(settings) as frame_source:
        metadata |= frame_source.metadata
        if sensor and not frame_source.metadata:
            metadata |= load_problem(sensor, profile).spec.to_metadata()
        for pose_index in range(pose_count):
            description = pose_list.format_pose(pose_index)
            prompt(f"Pose {pose_index + 1} of {pose_count}: {description}. Press Enter")
            first_frame = blocks[0]["frames"][0] if blocks else None
            try:
                block = record_frames(frame_source.read_new_frames(), frames, first_frame)
            except ValueError as error:
                raise ValueError(f"{error}; the earlier poses are saved") from error
            block["targets"] = np.array([pose_list.get_stored_pose(pose_index)] * frames)
            block["sequence"] = np.full(frames, pose_index)
            if group:
                block["group"] = np.full(frames, group)
            blocks.append(block)
            ChunkedArrays(blocks, metadata).save(output_path)
        if empty and blocks and frame_source.is_live:
            empty_frames = _record_empty_scene(frame_source, prompt, blocks)
            if empty_frames is not None:
                ChunkedArrays(blocks, metadata | {EMPTY_ARRAY: empty_frames}).save(output_path)
    return len(blocks)


def _record_empty_scene(
    frame_source: FrameSource, prompt: Callable[[str], object], blocks: list[Block]
) -> np.ndarray | None:
    """Return the frames, or None if the user or the source has left, or the target has not."""
    last_frames = blocks[-1]["frames"]
    try:
        prompt("Last, the empty scene: take the target out of range. Press Enter")
        frame_count = max(len(last_frames), MIN_EMPTY_FRAME_COUNT)
        frames = record_frames(frame_source.read_new_frames(), frame_count, last_frames[0])[
            "frames"
        ]
    except (EOFError, TimeoutError, ValueError):
        logger.warning("The empty scene was not recorded")
        return None
    noise_variance = frames.var(0).sum()
    for block in blocks:
        squared_distance = (abs(block["frames"].mean(0) - frames.mean(0)) ** 2).sum()
        chance_variance = noise_variance * (1 / len(block["frames"]) + 1 / len(frames))
        if squared_distance <= MAX_CHANCE_RATIO * chance_variance:
            logger.warning("Left out the empty scene: its frames are like those of a pose")
            return None
    return frames
