"""The problem of inferring a finger's pose from a capacitive grid."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.random import Generator

from vlip.models.capacitive.field import approximate_finger_charges, compute_induced_charge
from vlip.models.capacitive.panel import MAX_HEIGHT_M, Panel, compute_touch_charge
from vlip.models.capacitive.profile import GridProfile
from vlip.models.capacitive.scenes import list_scene_simulators, simulate_adjacent_fingers
from vlip.models.core.problem import LabelledSequence, ModelSpec, Problem
from vlip.models.core.spaces import TargetSpace
from vlip.models.core.trajectories import RandomTrajectory, generate_frame_blocks

POSE_NAMES = ("x", "y", "z", "pitch", "yaw")
POSE_SIZE = len(POSE_NAMES)
POSES_PER_PANEL = 24
PRIOR_BATCH_SIZE = 256
STREAM_SPEED_STD = 0.8  # in crossings of each coordinate's range per second

MIN_PITCH_RAD = math.radians(15)
TOUCH_FRACTION = 0.1  # of the poses
TOUCH_GAP_SCALE_M = 2e-4  # spreads the heights of touches, which would otherwise all be 0
# For u uniform in ±1, yaw / π is YAW_LINEAR_WEIGHT · u + YAW_TAIL_WEIGHT · u ** YAW_TAIL_EXPONENT.
YAW_LINEAR_WEIGHT = 0.45
YAW_TAIL_WEIGHT = 0.55
YAW_TAIL_EXPONENT = 7

# For the low-fidelity simulator, if the profile does not give them.
DEFAULT_TOUCH_COUNTS = 1000
DEFAULT_NOISE_COUNTS = 1


def build_finger_problem(profile: GridProfile) -> Problem:
    """Build the problem for a grid. Its model sees one frame at a time."""
    spec = ModelSpec(
        space=_build_pose_space(profile),
        frame_spec=profile.frame_spec,
        front_end="grid",
        sensor="capacitive",
        profile=profile.to_dict(),
    )
    return Problem(
        spec,
        prior=partial(sample_poses, profile),
        simulator=partial(simulate_low_fidelity, profile),
        sample_high_fidelity=partial(sample_sequence, profile),
        sample_scene=partial(sample_scene, profile),
        sample_ambiguous_scene=partial(sample_ambiguous_scene, profile),
        stream_frames=partial(stream_frames, profile),
    )


def map_uniform_to_poses(
    profile: GridProfile, uniform_samples: np.ndarray, max_height_m: float
) -> np.ndarray:
    """Map `uniform_samples` (N, 5) between 0 and 1 to poses (N, 5) that follow the prior.

    The finger mostly points along +y. It touches the grid in `TOUCH_FRACTION` of the poses.
    """
    x_uniform, y_uniform, z_uniform, pitch_uniform, yaw_uniform = uniform_samples.T
    x_edges, y_edges = profile.pad_edges
    x = (2 * x_uniform - 1) * x_edges[-1]
    y = (2 * y_uniform - 1) * y_edges[-1]
    relative_height = (z_uniform - TOUCH_FRACTION).clip(0) / (1 - TOUCH_FRACTION)
    z = max_height_m * relative_height + TOUCH_GAP_SCALE_M * z_uniform * (1 - relative_height)
    pitch = MIN_PITCH_RAD + (math.pi / 2 - MIN_PITCH_RAD) * pitch_uniform
    u = 2 * yaw_uniform - 1
    yaw = math.pi * (YAW_LINEAR_WEIGHT * u + YAW_TAIL_WEIGHT * u**YAW_TAIL_EXPONENT)
    return np.stack([x, y, z, pitch, yaw], 1, dtype=np.float32)


def sample_poses(profile: GridProfile, rng: Generator) -> np.ndarray:
    """Sample independent poses (PRIOR_BATCH_SIZE, 5) from the prior."""
    max_height_m = MAX_HEIGHT_M
    if profile.sensing == "mutual":
        max_height_m = Panel.sample(profile, rng).max_height_m
    return map_uniform_to_poses(profile, rng.random((PRIOR_BATCH_SIZE, POSE_SIZE)), max_height_m)


def simulate_low_fidelity(profile: GridProfile, poses: np.ndarray, rng: Generator) -> np.ndarray:
    """Simulate frames (N, rows, columns) from approximate charges, with white noise only."""
    touch_counts = profile.touch_counts or DEFAULT_TOUCH_COUNTS
    noise_std = profile.noise_counts or DEFAULT_NOISE_COUNTS
    gain = touch_counts / compute_touch_charge(profile, approximate_finger_charges)
    signal = gain * compute_induced_charge(approximate_finger_charges(poses), profile)
    return signal + noise_std * rng.standard_normal(signal.shape, np.float32)


def sample_sequence(profile: GridProfile, rng: Generator) -> LabelledSequence:
    """Simulate high-fidelity frames of independent poses, on a new panel."""
    panel = Panel.sample(profile, rng)
    return panel.simulate_sequence(_sample_detectable_poses(panel, rng), rng)


def sample_scene(profile: GridProfile, rng: Generator) -> LabelledSequence:
    """Simulate frames of one random kind of unusual scene, on a new panel. There may be none."""
    panel = Panel.sample(profile, rng)
    simulators = list_scene_simulators(profile)
    simulate_scene = simulators[rng.integers(len(simulators))]
    return simulate_scene(panel, _sample_detectable_poses(panel, rng), rng)


def sample_ambiguous_scene(profile: GridProfile, rng: Generator) -> LabelledSequence:
    """Simulate pairs of fingers that may look like one, on a new panel."""
    panel = Panel.sample(profile, rng)
    first_poses, second_poses = (_sample_detectable_poses(panel, rng) for _ in range(2))
    return simulate_adjacent_fingers(panel, first_poses, second_poses, rng)


def stream_frames(profile: GridProfile, rng: Generator) -> Iterator[LabelledSequence]:
    """Return an infinite iterator over consecutive blocks of frames of one moving finger."""
    panel = Panel.sample(profile, rng)
    trajectory = RandomTrajectory.sample(rng, POSE_SIZE, STREAM_SPEED_STD)

    def simulate_block(times: np.ndarray) -> LabelledSequence:
        poses = map_uniform_to_poses(profile, trajectory(times), panel.max_height_m)
        return panel.simulate_sequence(poses, rng)

    return generate_frame_blocks(simulate_block, profile.rate_hz)


def _sample_detectable_poses(panel: Panel, rng: Generator) -> np.ndarray:
    uniform_samples = rng.random((POSES_PER_PANEL, POSE_SIZE))
    return map_uniform_to_poses(panel.profile, uniform_samples, panel.max_height_m)


def _build_pose_space(profile: GridProfile) -> TargetSpace:
    max_x, max_y = (float(edges[-1]) for edges in profile.pad_edges)
    return TargetSpace(
        names=POSE_NAMES,
        units=("m", "m", "m", "rad", "rad"),
        low=(-max_x, -max_y, 0.0, 0.0, -math.pi),
        high=(max_x, max_y, MAX_HEIGHT_M, math.pi / 2, math.pi),
        shape=(POSE_SIZE,),
        circular_indices=(POSE_NAMES.index("yaw"),),
    )
