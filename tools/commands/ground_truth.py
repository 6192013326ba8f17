"""The commands that produce ground truth: convert, pair and collect."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from vlip.models.utils.outputs import stage_output
from vlip.tools.commands import options
from vlip.tools.console.terminal import print_lines

INTERRUPTED_EXIT_STATUS = 130

Units = Annotated[
    str | None,
    Option(metavar="UNIT", help="The unit of length, if the file states none: mm, cm or m."),
]
Group = Annotated[
    str | None, Option("--group", "--person", metavar="NAME", help="The person who was recorded.")
]


def convert(
    given: Annotated[
        list[Path],
        Argument(
            metavar="IN...", help="A recording, a table or motion capture; or several sessions."
        ),
    ],
    out: Annotated[Path, Argument(metavar="OUT", help="An .npz, a .csv, an .mcap or a ROS 2 bag.")],
    holds: Annotated[
        str | None,
        Option(metavar="ROLE", help="What every column of a table holds: frames or targets."),
    ] = None,
    targets: Annotated[
        str, Option(metavar="A,B", help="A table's target columns. Its other columns are frames.")
    ] = "",
    shape: Annotated[str, Option(metavar="16x10", help="The shape of a table's frames.")] = "",
    units: Units = None,
    poses: Annotated[
        bool,
        Option("--poses", help="Write the sessions' poses. As an .mcap they open in Foxglove."),
    ] = False,
    events: Annotated[
        bool, Option("--events", help="Write the sessions' events, one to a row.")
    ] = False,
    stream: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A session's stream, or a ROS bag's topic; repeatable."),
    ] = None,
    ros: Annotated[
        bool,
        Option("--ros", help="Write a session as a ROS 2 bag: a directory, a .db3 or an .mcap."),
    ] = False,
    column: options.ColumnRoles = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Convert a recording, a table or motion capture, or join sessions into one table.

    Example: vlip convert take.c3d take.npz
    """
    from vlip.pipeline.workflows import convert as workflow

    workflow.convert(
        given,
        out,
        holds=holds,
        targets=_split_list(targets),
        shape=_parse_shape(shape) if shape else None,
        units=units,
        column=column,
        poses=poses,
        events=events,
        stream=stream,
        ros=ros,
        overwrite=overwrite,
    )
    print_lines(f"Wrote {out}")


def pair(
    recording: Annotated[Path, Argument(metavar="RECORDING", help="Any file of frames.")],
    capture: Annotated[Path, Argument(metavar="MOCAP", help="Simultaneous motion capture.")],
    out: options.OutputFile,
    markers: Annotated[
        list[str] | None,
        Option("--map", metavar="TARGET=MARKER", help="Keep and rename a marker; repeatable."),
    ] = None,
    group: Group = None,
    offset: Annotated[
        float | None, Option(metavar="S", help="The capture's time at the first frame, if known.")
    ] = None,
    drift: Annotated[
        float | None,
        Option(metavar="PPM", help="How much faster the capture's clock runs, with --offset."),
    ] = None,
    origin: Annotated[
        str | None,
        Option(metavar="POSE", help="The sensor's pose: x,y,z[,qx,qy,qz,qw] in metres, or a body."),
    ] = None,
    rate: Annotated[
        float | None,
        Option(metavar="HZ", min=1e-3, help="The frame rate, if the recording has no times."),
    ] = None,
    units: Units = None,
    sensor: options.Sensor = None,
    profile: options.Profile = None,
    model: options.ModelFile = None,
    column: options.ColumnRoles = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Join a recording with motion capture, and write pairs.

    Example: vlip pair session.mcap take.csv --map palm=Hand --group p01 --out pairs.npz
    """
    from vlip.pipeline.workflows.pair import pair_chunks

    marker_by_target = _parse_marker_map(markers or [])
    with stage_output(
        out,
        ".npz",
        command="pair",
        inputs=[recording, capture],
        auxiliary_inputs=[profile],
        overwrite=overwrite,
    ) as staging_path:
        chunks = pair_chunks(
            recording,
            capture,
            markers=marker_by_target,
            group=group,
            offset=offset,
            drift=drift,
            origin=origin,
            rate=rate,
            units=units,
            column=column,
            sensor=sensor,
            profile=profile,
            model=model,
        )
        chunks.save(staging_path)
    print_lines(f"Wrote {out}")


def collect(
    out: options.OutputFile,
    poses: Annotated[
        Path | None, Argument(metavar="[POSES]", help="A table or .npz with a pose per row.")
    ] = None,
    source: Annotated[
        str | None,
        Option(help="A board, zmq:ENDPOINT or a file. Without it, --propose writes a .csv."),
    ] = None,
    propose: Annotated[
        int | None,
        Option(metavar="N", help="Propose N well-spread poses within --bounds, or within POSES."),
    ] = None,
    bounds: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=LOW:HIGH",
            help="A target's range, as in x=0:200mm, or x=0:200:25mm with a step; repeatable.",
        ),
    ] = None,
    seed: options.Seed = 0,
    frames: Annotated[int, Option(metavar="N", help="Frames to record for each pose.")] = 25,
    group: Group = None,
    sensor: options.Sensor = None,
    profile: options.Profile = None,
    column: options.ColumnRoles = None,
    empty: Annotated[bool, Option(help="End by recording the empty scene, for fit.")] = True,
    overwrite: options.Overwrite = False,
) -> None:
    """Prompt for each pose of a list or a proposal, record it, and write pairs.

    Example: vlip collect poses.csv --source zmq:tcp://127.0.0.1:5571 --out pairs.npz
    """
    from vlip.pipeline.workflows.guided import collect as workflow

    try:
        pose_count = workflow.collect(
            poses,
            source,
            out,
            prompt=_prompt_user,
            propose=propose,
            bounds=bounds,
            seed=seed,
            frames=frames,
            group=group,
            column=column,
            sensor=sensor,
            profile=profile,
            empty=empty,
            overwrite=overwrite,
        )
    except (KeyboardInterrupt, EOFError):
        print_lines(f"Stopped. Any poses that were completed are in {out}")
        raise Exit(INTERRUPTED_EXIT_STATUS) from None
    print_lines(f"Wrote {out}: {pose_count} poses")


def orient(
    source: Annotated[str, Option(help="A device, zmq:ENDPOINT, or a file of the moves.")],
    out: options.OutputFile,
    model: options.ModelFile = None,
    sensor: options.Sensor = None,
    profile: options.Profile = None,
    frames: Annotated[
        int | None, Option(metavar="N", help="Frames to record for each move; by default 3 s.")
    ] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Prompt for a move along each axis, and correct a mirrored grid or swapped receivers.

    Example: vlip orient --sensor soli --source zmq:tcp://127.0.0.1:5571 --out mine.vlip
    """
    from vlip.pipeline.workflows.guided import orient as workflow

    with stage_output(
        out,
        ".vlip",
        command="orient",
        inputs=[source, model],
        auxiliary_inputs=[profile],
        overwrite=overwrite,
    ) as staging_path:
        try:
            oriented_model = workflow.orient(
                source, _prompt_user, model=model, sensor=sensor, profile=profile, frames=frames
            )
        except EOFError:
            raise ValueError("the input ended at a prompt; press Enter for each move") from None
        oriented_model.save(staging_path)
    print_lines(f"Wrote {out}. Pass it as --model")


def _prompt_user(message: str) -> None:
    """Print `message`, and wait for Enter."""
    print_lines(message)
    input()


def _split_list(text: str) -> list[str]:
    """Return the non-empty items of a comma-separated list."""
    return [item.strip() for item in text.split(",") if item.strip()]


def _parse_shape(text: str) -> tuple[int, ...]:
    if re.search(r"[.-]", text) or not re.search(r"\d", text):
        raise ValueError(f"--shape must be positive integers, such as 16x10; got {text!r}")
    return tuple(int(digits) for digits in re.findall(r"\d+", text))


def _parse_marker_map(values: list[str]) -> dict[str, str]:
    """Return the marker for each target. Each value of --map may be a comma-separated list."""
    marker_by_target = {}
    for item in _split_list(",".join(values)):
        target, _, marker = (part.strip() for part in item.partition("="))
        if not target or not marker or target in marker_by_target:
            raise ValueError(
                f"--map takes TARGET=MARKER, once for each target, such as palm=Hand; got {item!r}"
            )
        marker_by_target[target] = marker
    return marker_by_target
