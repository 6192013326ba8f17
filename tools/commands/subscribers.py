"""The commands that display a stream or forward it."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from vlip.pipeline.sockets import DEFAULT_ENDPOINT
from vlip.tools.commands import options


def view(
    source: Annotated[
        str | None, Argument(metavar="[FILE]", help="A recording, or any file of frames.")
    ] = None,
    connect: options.ConnectEndpoint = DEFAULT_ENDPOINT,
    sensor: options.Sensor = None,
    profile: options.Profile = None,
    model: options.ModelFile = None,
    column: options.ColumnRoles = None,
    web: Annotated[bool, Option("--web", help="Show it in a browser, not a window.")] = False,
    port: Annotated[
        int | None, Option(metavar="N", min=1, max=65535, help="The web page's port.")
    ] = None,
    relay_port: Annotated[
        int | None, Option(metavar="N", min=1, max=65535, help="The port for the viewer's data.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="FILE", help="Write an .rrd file instead.")] = None,
    overwrite: options.Overwrite = False,
    keys: options.KeyDirectory = None,
) -> None:
    """Display the frames, the pose and its uncertainty, live or from a file.

    Example: vlip view session.mcap --web
    """
    from vlip.tools.viewer import showing

    showing.view(
        source or connect,
        sensor=sensor,
        profile=profile,
        model=model,
        column=column,
        web=web,
        port=port,
        relay_port=relay_port,
        out=out,
        overwrite=overwrite,
        keys=keys,
    )


def bridge(
    osc: Annotated[str | None, Option(metavar="HOST:PORT", help="The OSC destination.")] = None,
    lsl: Annotated[bool, Option("--lsl", help="Publish each stream on LSL; needs --open.")] = False,
    ros: Annotated[bool, Option("--ros", help="Publish each stream as ROS 2 topics.")] = False,
    stream: Annotated[str | None, Option(metavar="NAME", help="Only this stream.")] = None,
    connect: options.ConnectEndpoint = DEFAULT_ENDPOINT,
    smooth: Annotated[float, Option(metavar="S", help="Smooth OSC values over S seconds.")] = 0,
    ranges: Annotated[
        list[str] | None,
        Option("--range", metavar="NAME=LOW:HIGH", help="Map a target's OSC values to 0–1."),
    ] = None,
    is_open: Annotated[
        bool, Option("--open", help="Let any machine on the network read LSL or ROS.")
    ] = False,
    keys: options.KeyDirectory = None,
) -> None:
    """Forward poses, intervals and statuses to OSC, Lab Streaming Layer or ROS 2.

    Example: vlip bridge --osc 127.0.0.1:9000 --smooth 0.3 --range palm.z=0.05:0.3
    """
    from vlip.tools import bridges

    with suppress(KeyboardInterrupt):
        bridges.bridge(
            osc=osc,
            lsl=lsl,
            ros=ros,
            stream=stream,
            connect=connect,
            smooth=smooth,
            ranges=bridges.parse_ranges(ranges or []),
            is_open=is_open,
            keys=keys,
        )
