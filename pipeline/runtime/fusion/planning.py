"""Resolving a rig's `[fusion.NAME]` tables into plans, and preparing the streams that they use."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from vlip.calibration.registration.rigid_transform import RigidTransform
from vlip.drivers.formats import open_frames
from vlip.drivers.sessions.alignment import MAX_START_SPREAD_S, choose_time_origins
from vlip.drivers.sessions.joining import join_frames
from vlip.drivers.simulation import supports_viewpoint
from vlip.drivers.source_address import SimulatorAddress, parse_source
from vlip.models.core.viewpoint import Viewpoint
from vlip.models.deployment.model_file import Model
from vlip.pipeline.backends import ExecutorSpec
from vlip.pipeline.inference.fusion.fuser import Fuser
from vlip.pipeline.inference.fusion.member import Member
from vlip.pipeline.inference.model_selection import load_model
from vlip.pipeline.runtime.settings import Settings
from vlip.pipeline.runtime.stream_plan import StreamPlan

logger = logging.getLogger(__name__)

MIN_MEAN_BORESIGHT_NORM = 0.5  # sensors that face each other have no mean direction


def plan_fusion(
    settings: Settings, member_names: Sequence[str], plans: Mapping[str, StreamPlan]
) -> StreamPlan:
    """Return the plan of a fused stream, given the `plans` of the rig's own streams by name."""
    if unknown_names := [name for name in member_names if name not in plans]:
        raise ValueError(f"there is no stream {unknown_names[0]}; use {', '.join(plans)}")
    if len(member_names) < 2 or len(set(member_names)) < len(member_names):
        raise ValueError(f"streams must list two or more different streams; got {member_names}")
    members = [plans[name] for name in member_names]
    model = load_model(settings.model)
    combines_posteriors = not (model or settings.no_model)
    spec = model.spec if model else None
    plan = StreamPlan(
        str(settings.name),
        replace(settings, source=" + ".join(member_names), frames=None),
        model,
        origin="sim" if any(member.origin == "sim" for member in members) else members[0].origin,
        stamp_speed=settings.speed if all(member.is_played for member in members) else 1,
        spec=members[0].spec if combines_posteriors else spec,
        member_names=tuple(member_names),
        combines_posteriors=combines_posteriors,
    )
    if combines_posteriors:
        create_fuser(plan, plans)  # raises if the streams do not match
    elif model:
        _check_joined_frames(model, members)
    return plan


def create_fuser(plan: StreamPlan, plans: Mapping[str, StreamPlan]) -> Fuser:
    """Return the node of the fused stream `plan`, whose streams are among `plans`."""
    members = {}
    for name in plan.member_names:
        model = plans[name].model
        settings = plans[name].settings
        if model is None or plan.spec is None:
            raise ValueError(
                f"the stream {name} has no model; give it one, or give the fusion a joint `model`"
            )
        ExecutorSpec(model, plan.settings.samples, plan.settings.level)  # validates both
        sensor_pose = settings.sensor_pose if settings.is_mounted else None
        try:
            members[name] = Member(model, settings.level, sensor_pose, plan.spec.space)
        except ValueError as error:
            raise ValueError(f"cannot fuse the stream {name}: {error}") from error
    assert plan.spec
    return Fuser(members, plan.spec, plan.settings.level, plan.settings.samples, plan.settings.seed)


def synchronise_members(
    plans: Mapping[str, StreamPlan], fusions: Sequence[StreamPlan]
) -> dict[str, StreamPlan]:
    """Return `plans`, in which fused files share a clock and fused simulators share a target."""
    groups: list[set[str]] = []
    for fusion in fusions:
        names = set(fusion.member_names)
        names = names.union(*(group for group in groups if group & names))
        groups = [*(group for group in groups if not group & names), names]
    result = dict(plans)
    for names in groups:
        played = [plan for plan in plans.values() if plan.name in names and plan.is_played]
        viewpoints = _choose_viewpoints(played)
        for plan, origin_s in zip(played, _read_time_origins(played), strict=True):
            viewpoint = viewpoints.get(plan.name)
            result[plan.name] = replace(plan, time_origin_s=origin_s, viewpoint=viewpoint)
    return result


def _check_joined_frames(model: Model, members: Sequence[StreamPlan]) -> None:
    frames = {
        member.name: np.zeros(member.spec.frame_spec.shape, member.spec.frame_spec.dtype)
        for member in members
        if member.spec
    }
    if len(frames) < len(members):
        return
    frame = join_frames(frames)
    if not model.spec.frame_spec.is_compatible(frame.shape, frame.dtype):
        raise ValueError(
            f"its model reads {model.spec.frame_spec}, but the joined frames are {frame.dtype} "
            f"{frame.shape}; fit it on a session of the same streams"
        )


def _is_simulator(plan: StreamPlan) -> bool:
    return isinstance(parse_source(str(plan.settings.source)), SimulatorAddress)


def _read_time_origins(plans: Sequence[StreamPlan]) -> list[float]:
    start_times_s = [0.0 if _is_simulator(plan) else _read_start_time(plan) for plan in plans]
    origins_s = choose_time_origins(start_times_s) if plans else []
    if len(set(origins_s)) > 1:
        logger.warning(
            "The first times of the streams %s differ by over %g s, so they are fused as if they "
            "started together",
            ", ".join(plan.name for plan in plans),
            MAX_START_SPREAD_S,
        )
    return origins_s


def _read_start_time(plan: StreamPlan) -> float:
    reading = next(open_frames(Path(plan.settings.source), plan.spec).iter_readings(), None)
    return float(np.nan_to_num(reading.time or 0)) if reading else 0.0


def _choose_viewpoints(plans: Sequence[StreamPlan]) -> dict[str, Viewpoint]:
    """Put one target in front of the mean pose of the simulated sensors that can share it."""
    simulated = [plan for plan in plans if _is_simulator(plan)]
    sharing = [plan for plan in simulated if plan.spec and supports_viewpoint(plan.spec)]
    if len(sharing) < len(simulated) and len({plan.settings.seed for plan in simulated}) > 1:
        logger.warning(
            "The streams %s simulate separate targets, so they will contradict each other",
            ", ".join(plan.name for plan in simulated),
        )
    if not sharing:
        return {}
    reference = _compute_mean_pose([plan.settings.sensor_pose for plan in sharing])
    first = sharing[0]
    assert first.spec
    viewpoints = {}
    for plan in sharing:
        pose = plan.settings.sensor_pose.relative_to(reference)
        viewpoints[plan.name] = Viewpoint(
            first.settings.seed,
            first.spec.profile,
            pose.position.tolist(),
            pose.compute_quaternion().tolist(),
        )
    return viewpoints


def _compute_mean_pose(poses: Sequence[RigidTransform]) -> RigidTransform:
    """Return the first pose, moved to the mean position and tilted to the mean z axis."""
    boresight = np.mean([pose.rotation[:, 2] for pose in poses], axis=0)
    norm = np.linalg.norm(boresight)
    if norm < MIN_MEAN_BORESIGHT_NORM:
        return poses[0]
    x, y, z = poses[0].rotation.T @ boresight
    tilt = RigidTransform.from_quaternion(np.zeros(3), np.array([-y, x, 0, norm + z]))
    position = np.mean([pose.position for pose in poses], axis=0)
    return RigidTransform(position, poses[0].rotation @ tilt.rotation)
