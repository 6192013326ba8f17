"""The problem of inferring a plane's distance and tilt from a TMF8820."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.random import Generator

from vlip.models.core.problem import (
    MULTIPLE_TARGETS,
    NOVEL,
    OUT_OF_RANGE,
    LabelledSequence,
    ModelSpec,
    Problem,
    flag_anomaly,
)
from vlip.models.core.spaces import TargetSpace
from vlip.models.core.trajectories import RandomTrajectory, generate_frame_blocks
from vlip.models.tmf8820.profile import TmfProfile
from vlip.models.tmf8820.transient import RAY_SLOPES, Chip, PulseShape, trace_rays
from vlip.models.utils.sampling import sample_log_uniform

POSE_NAMES = ("distance", "tilt_x", "tilt_y")
POSE_SIZE = len(POSE_NAMES)
MIN_DISTANCE_M = 0.02
MAX_TILT_RAD = 1.0
# A tilt is uniform up to the usual one, except in a fraction of the poses. The zones' unknown
# delays blur a tilt too much for any sharp limit within these to be detected.
USUAL_TILT_RAD = 0.5
STEEP_TILT_FRACTION = 0.12
POSES_PER_CHIP = 16
PRIOR_BATCH_SIZE = 256
STREAM_SPEED_STD = 0.3  # in crossings of each coordinate's range per second

# The unusual scenes.
DISTANT_PLANE_RANGE = (1.03, 5)  # relative to `reach_m`; log-uniform
STEEP_TILT_RANGE_RAD = (1.1, 1.45)
STEP_DEPTH_RANGE_M = (0.04, 1.5)  # from a plane to a second one behind its edge; log-uniform
MAX_EDGE_OFFSET = 0.17  # from the optical axis, as a ray's slope
WRONG_SCALES = (1e-3, 1e-2, 1 / 25.4, 0.1)  # on millimetres, or on counts
BIN_WIDTH_FACTOR_RANGE = (1.7, 4)  # or its inverse


def build_plane_problem(profile: TmfProfile) -> Problem:
    """Build the problem for a TMF8820. Its model sees one frame at a time."""
    space = TargetSpace(
        names=POSE_NAMES,
        units=("m", "rad", "rad"),
        low=(0.0, -MAX_TILT_RAD, -MAX_TILT_RAD),
        high=(profile.reach_m, MAX_TILT_RAD, MAX_TILT_RAD),
        shape=(POSE_SIZE,),
    )
    spec = ModelSpec(
        space=space,
        frame_spec=profile.frame_spec,
        front_end="histograms" if profile.has_histograms else "distances",
        sensor="tmf8820",
        profile=profile.to_dict(),
    )
    return Problem(
        spec,
        prior=partial(sample_poses, profile),
        simulator=Chip(profile).simulate_frames,
        sample_high_fidelity=partial(sample_sequence, profile),
        sample_scene=partial(sample_scene, profile),
        stream_frames=partial(stream_frames, profile),
    )


def map_uniform_to_poses(profile: TmfProfile, uniform_samples: np.ndarray) -> np.ndarray:
    """Map `uniform_samples` (N, 3) between 0 and 1 to poses (N, 3) that follow the prior."""
    distances = MIN_DISTANCE_M + (profile.reach_m - MIN_DISTANCE_M) * uniform_samples[:, :1]
    tilts = np.interp(
        uniform_samples[:, 1:],
        (0, STEEP_TILT_FRACTION / 2, 1 - STEEP_TILT_FRACTION / 2, 1),
        (-MAX_TILT_RAD, -USUAL_TILT_RAD, USUAL_TILT_RAD, MAX_TILT_RAD),
    )
    return np.hstack([distances, tilts], dtype=np.float32)


def sample_poses(
    profile: TmfProfile, rng: Generator, pose_count: int = PRIOR_BATCH_SIZE
) -> np.ndarray:
    """Sample independent poses (pose_count, 3) from the prior."""
    return map_uniform_to_poses(profile, rng.random((pose_count, POSE_SIZE)))


def sample_sequence(profile: TmfProfile, rng: Generator) -> LabelledSequence:
    """Simulate high-fidelity frames of independent poses, with a new chip."""
    poses = sample_poses(profile, rng, POSES_PER_CHIP)
    frames = Chip.sample(profile, rng).simulate_frames(poses, rng)
    return LabelledSequence.from_arrays(frames, poses)


def sample_scene(profile: TmfProfile, rng: Generator) -> LabelledSequence:
    """Simulate frames of one random kind of unusual scene, with a new chip."""
    simulate_scene = SCENE_SIMULATORS[rng.integers(len(SCENE_SIMULATORS))]
    poses = sample_poses(profile, rng, POSES_PER_CHIP)
    return simulate_scene(Chip.sample(profile, rng), poses, rng)


def simulate_empty_scene(chip: Chip, poses: np.ndarray, rng: Generator) -> LabelledSequence:
    """Simulate frames labelled absent: most with a plane beyond `reach_m`, and some with none."""
    poses[:, 0] = chip.profile.reach_m * sample_log_uniform(rng, DISTANT_PLANE_RANGE, len(poses))
    poses[::4, 0] = 100
    return LabelledSequence(chip.simulate_frames(poses, rng), poses, np.zeros(len(poses), bool))


def simulate_steep_planes(chip: Chip, poses: np.ndarray, rng: Generator) -> LabelledSequence:
    """Simulate planes with one tilt beyond `MAX_TILT_RAD`."""
    signs = rng.choice([-1, 1], len(poses))
    poses[:, rng.integers(1, POSE_SIZE)] = signs * rng.uniform(*STEEP_TILT_RANGE_RAD, len(poses))
    sequence = LabelledSequence.from_arrays(chip.simulate_frames(poses, rng), poses)
    return flag_anomaly(sequence, OUT_OF_RANGE)


def simulate_two_planes(chip: Chip, poses: np.ndarray, rng: Generator) -> LabelledSequence:
    """Simulate planes that end within the field of view, each before a second one."""
    rear_poses = sample_poses(chip.profile, rng, len(poses))
    rear_poses[:, 0] = poses[:, 0] + sample_log_uniform(rng, STEP_DEPTH_RANGE_M, len(poses))
    angles = rng.uniform(0, 2 * np.pi, len(poses))
    offsets = np.tensordot(np.stack([np.cos(angles), np.sin(angles)], 1), RAY_SLOPES, 1)
    is_front = offsets < rng.uniform(-MAX_EDGE_OFFSET, MAX_EDGE_OFFSET, (len(poses), 1, 1))
    rays = np.where(is_front, trace_rays(poses), trace_rays(rear_poses))
    sequence = LabelledSequence.from_arrays(chip.simulate_rays(rays[0], rays[1], rng), poses)
    return flag_anomaly(sequence, MULTIPLE_TARGETS)


def simulate_wrong_settings(chip: Chip, poses: np.ndarray, rng: Generator) -> LabelledSequence:
    """Simulate frames in other units, or histograms whose bins have another width."""
    if chip.profile.has_histograms and rng.random() < 0.75:
        factor = rng.uniform(*BIN_WIDTH_FACTOR_RANGE) ** rng.choice([-1, 1])
        std, fast_decay, slow_decay, slow_fraction = chip.pulse_shape
        shape = PulseShape(std / factor, fast_decay / factor, slow_decay / factor, slow_fraction)
        profile = replace(chip.profile, bin_m=chip.profile.bin_m * factor)
        chip = replace(
            chip, profile=profile, pulse_shape=shape, ray_delays=chip.ray_delays / factor
        )
        frames = chip.simulate_frames(poses, rng)
    else:
        scales = WRONG_SCALES[:2] if chip.profile.has_histograms else WRONG_SCALES
        frames = chip.simulate_frames(poses, rng) * np.float32(rng.choice(scales))
    return flag_anomaly(LabelledSequence.from_arrays(frames, poses), NOVEL)


SCENE_SIMULATORS = (
    simulate_empty_scene,
    simulate_empty_scene,
    simulate_steep_planes,
    simulate_two_planes,
    simulate_wrong_settings,
    simulate_wrong_settings,
)


def stream_frames(profile: TmfProfile, rng: Generator) -> Iterator[LabelledSequence]:
    """Return an infinite iterator over consecutive blocks of frames of one moving plane."""
    chip = Chip.sample(profile, rng)
    trajectory = RandomTrajectory.sample(rng, POSE_SIZE, STREAM_SPEED_STD)

    def simulate_block(times: np.ndarray) -> LabelledSequence:
        poses = map_uniform_to_poses(profile, trajectory(times))
        return LabelledSequence.from_arrays(chip.simulate_frames(poses, rng), poses)

    return generate_frame_blocks(simulate_block, profile.rate_hz)
