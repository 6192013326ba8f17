"""Running streams: live, as a rig, or as the replay of a recording."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Any

from vlip.drivers.messages import EVENT_TOPIC, MESSAGE_KINDS
from vlip.pipeline.backends.base import PARTS
from vlip.pipeline.inference.model_selection import choose_model
from vlip.pipeline.runtime.driver_process import DriverConfig
from vlip.pipeline.runtime.launcher import Report, open_launcher
from vlip.pipeline.runtime.output import SKIPPED
from vlip.pipeline.runtime.rig import read_rig
from vlip.pipeline.runtime.settings import INFERENCE_SETTINGS, MOUNT_SETTINGS, Settings
from vlip.pipeline.runtime.stream import Snapshot, SnapshotCallback
from vlip.pipeline.runtime.stream_plan import StreamPlan, plan_stream

if TYPE_CHECKING:
    from vlip.drivers.sessions.reader import Session

__all__ = ["Settings", "replay", "stream", "stream_in_background"]


def _ignore_snapshot(snapshot: Snapshot) -> None:
    """Do nothing: the default of `on_snapshot`."""


def stream(
    settings: Settings, on_snapshot: SnapshotCallback = _ignore_snapshot, stop: Event | None = None
) -> Report:
    """Run until the input ends, `stop` is set or Ctrl-C is pressed.

    Args:
        settings: The options of `vlip stream`.
        on_snapshot: Called with a `Snapshot` of each stream a few times per second.
        stop: An event that another thread can set.

    Returns:
        The last health report or, for a rig, the report of each stream by name.
    """
    is_rig = settings.config is not None
    if is_rig:
        settings, plans = _plan_rig(settings)
    else:
        plans = [plan_stream(settings)]
    with open_launcher(settings, plans, is_rig, stop) as launcher:
        inputs = [launcher.open_input(plan) for plan in plans]
        return launcher.run(plans, inputs, on_snapshot)


@contextmanager
def stream_in_background(settings: Settings) -> Iterator[tuple[StreamPlan, str]]:
    """Run one stream on another thread. Yields its plan and the endpoint that it publishes on."""
    plan = plan_stream(settings)
    stop = Event()
    with (
        open_launcher(settings, [plan], is_rig=False, stop=stop) as launcher,
        ThreadPoolExecutor(max_workers=1) as pool,
    ):
        future = pool.submit(launcher.run, [plan], [launcher.open_input(plan)], _ignore_snapshot)
        try:
            yield plan, launcher.publisher.endpoint
        finally:
            stop.set()
            future.result()


def replay(
    path: str | Path,
    as_recorded: bool = False,
    on_snapshot: SnapshotCallback = _ignore_snapshot,
    stop: Event | None = None,
    **overrides: Any,
) -> Report:
    """Run a session again with its recorded models, settings and skipped frames.

    Args:
        path: The session, or `PATH:NAME` for one of its streams.
        as_recorded: Whether to publish the recorded answers instead of running inference.
        on_snapshot: Called with a `Snapshot` of each stream a few times per second.
        stop: An event that another thread can set.
        **overrides: Fields of `Settings` that replace the recorded values.

    Returns:
        The last health report or, for several streams, the report of each by name.
    """
    from vlip.drivers.sessions.reader import Session

    session = Session.open(path)
    settings = replace(Settings(source=path, meta=session.meta), **overrides)
    conflicting_names = overrides.keys() & {*INFERENCE_SETTINGS, "model", "record"}
    if as_recorded and conflicting_names:
        raise ValueError(
            f"`as_recorded=True` only publishes the recorded messages, so "
            f"`{min(conflicting_names)}=` has no effect; remove one of them"
        )
    if overrides.keys() & {"sensor", "profile", "model"}:
        session.check_single_stream()
    names = [] if as_recorded else list(session.streams)
    plans = [_plan_replay(session, name, path, overrides) for name in names]
    is_rig = len(session.streams) > 1
    with open_launcher(settings, plans, is_rig, stop) as launcher:
        config = DriverConfig(
            str(path), speed=settings.speed, replayed_kinds=(*MESSAGE_KINDS, EVENT_TOPIC)
        )
        if as_recorded:
            return launcher.republish(launcher.start_driver(config))
        config = replace(
            config,
            stream_name="" if is_rig else plans[0].name,
            replayed_kinds=("frame", SKIPPED, EVENT_TOPIC),
        )
        inputs = [launcher.start_driver(config)] * len(plans)  # one driver serves all streams
        return launcher.run(plans, inputs, on_snapshot, is_replay=True)


def _plan_rig(options: Settings) -> tuple[Settings, list[StreamPlan]]:
    rig = read_rig(options)
    plans: dict[str, StreamPlan] = {}
    for settings in rig.streams:
        try:
            plan = plan_stream(settings)
            if mount := plan.create_mount():
                mount.log_assumptions(plan.name)
        except (OSError, ValueError) as error:
            label = settings.name or settings.sensor or settings.source
            raise ValueError(f"in {options.config}, the stream {label}: {error}") from error
        if plan.name in plans:
            raise ValueError(f"{options.config} has two streams named {plan.name}; rename one")
        plans[plan.name] = plan
    if not rig.fusions:
        return rig.settings, list(plans.values())
    from vlip.pipeline.runtime.fusion.planning import plan_fusion, synchronise_members

    fusions: list[StreamPlan] = []
    for settings, member_names in rig.fusions:
        try:
            if settings.name in (*plans, *(fusion.name for fusion in fusions)):
                raise ValueError("another stream has that name; rename one")
            fusions.append(plan_fusion(settings, member_names, plans))
        except (OSError, ValueError) as error:
            raise ValueError(f"in {options.config}, the fusion {settings.name}: {error}") from error
    return rig.settings, [*synchronise_members(plans, fusions).values(), *fusions]


def _plan_replay(
    session: "Session", name: str, path: str | Path, overrides: dict[str, Any]
) -> StreamPlan:
    from vlip.drivers.sessions.header import FUSED_STREAMS_KEY, JOINED_STREAMS_KEY
    from vlip.drivers.sessions.reader import open_session

    metadata, model = session.streams[name]
    recorded_settings = {key: metadata[key] for key in INFERENCE_SETTINGS} if model else {}
    recorded_settings |= {key: metadata.get(key) for key in MOUNT_SETTINGS}
    settings = replace(Settings(source=path, model=model, **recorded_settings), **overrides)
    fused_names = metadata.get(FUSED_STREAMS_KEY, ())
    if not session.streams.keys() >= set(fused_names):
        raise ValueError(
            f"{name} is fused from {', '.join(fused_names)}; replay all of {session.path}, or pass "
            "`as_recorded=True`"
        )
    if not fused_names and (
        model or session.is_converted or overrides.keys() & {"sensor", "model"}
    ):
        source = open_session(replace(session, streams={name: session.streams[name]}))
        has_custom_name = session.is_rig or (model and name != model.spec.sensor)
        model = choose_model(settings.sensor, settings.profile, settings.model, source)
        if not has_custom_name:
            name = model.spec.sensor
    # A replay must use the kernels that its run used, to round in the same way.
    allowed_kernels = tuple(metadata.get("kernels", ())) if "backend" in metadata else PARTS
    return StreamPlan(
        name,
        settings,
        None if fused_names else model,
        origin=metadata.get("origin", "file"),
        stamp_speed=metadata.get("pace", 1),
        spec=model.spec if model else None,
        allowed_kernels=allowed_kernels,
        member_names=tuple(fused_names or metadata.get(JOINED_STREAMS_KEY, ())),
        combines_posteriors=bool(fused_names),
    )
