"""The problem of inferring a hand's markers from radar frames."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.random import Generator

from vlip.calibration.registration.rigid_transform import RigidTransform
from vlip.models.core.problem import ANOMALIES, LabelledSequence, ModelSpec, Problem
from vlip.models.core.spaces import TargetSpace
from vlip.models.core.trajectories import generate_frame_blocks
from vlip.models.core.viewpoint import Viewpoint
from vlip.models.radar import analytic
from vlip.models.radar.hand import MARKERS, Hand, compute_markers
from vlip.models.radar.hand_pose import DERIVED_SPACE
from vlip.models.radar.profile import RadarProfile
from vlip.models.radar.simulation.arrays import Device, get_namespace
from vlip.models.radar.simulation.edge_cases import EDGE_CASE_WEIGHTS
from vlip.models.radar.simulation.sampling import choose_by_weight
from vlip.models.radar.simulation.scene import MovingHand, Scene
from vlip.models.radar.simulation.trajectory import GestureTrajectory, get_gesture_weights

SEQUENCE_DURATION_S = 4
LONG_SEQUENCE_DURATION_S = 20
HAND_MARGIN_M = 0.25  # how far a marker may be beyond the palm's maximum distance

EDGE_CASE_FRACTION = 0.33  # of the training sequences
# Fractions of those edge cases.
LONG_SEQUENCE_FRACTION = 0.16
LONG_ORDINARY_FRACTION = 0.75  # of the long sequences, which then hold one hand in range
SCENE_CHANGE_FRACTION = 0.04

RATE_ERROR_STD = 0.025  # relative; a board's real frame rate differs from its profile's
SHARED_HAND_SEED_KEY = 1  # makes a shared hand independent of the board that has its seed


def build_hand_problem(profile: RadarProfile) -> Problem:
    """Build the problem for a radar. Its model is recurrent, with a time scale of one second."""
    spec = ModelSpec(
        space=_build_marker_space(profile.max_palm_distance_m + HAND_MARGIN_M),
        frame_spec=profile.frame_spec,
        history_length=round(profile.rate_hz),
        front_end="radar-motion",
        sensor="soli",
        profile=profile.to_dict(),
        is_recurrent=True,
        derived_space=DERIVED_SPACE,
        anomalies=ANOMALIES,
    )
    return Problem(
        spec,
        prior=partial(sample_markers, profile),
        simulator=partial(analytic.simulate_low_fidelity, profile),
        sample_high_fidelity=partial(sample_sequence, profile),
        sample_edge_case=partial(sample_edge_case, profile),
        edge_case_fraction=EDGE_CASE_FRACTION,
        stream_frames=HandSimulator(profile),
        supports_device=True,
    )


def compute_frame_times(profile: RadarProfile, duration_s: int = SEQUENCE_DURATION_S) -> np.ndarray:
    """Return the times (T,) of the frames of one sequence, in seconds."""
    return np.arange(duration_s * round(profile.rate_hz)) / profile.rate_hz


def sample_markers(profile: RadarProfile, rng: Generator) -> np.ndarray:
    """Sample one sequence of marker positions (T, 21) from the prior, in metres."""
    trajectory = GestureTrajectory.sample(
        rng, profile.max_palm_distance_m, get_gesture_weights(profile)
    )
    postures = trajectory.compute_postures(compute_frame_times(profile))
    return compute_markers(Hand.sample(rng).compute_skeleton(postures))


def sample_sequence(
    profile: RadarProfile, rng: Generator, device: Device = None
) -> LabelledSequence:
    """Simulate one high-fidelity sequence with a new person, room and board."""
    times = rng.normal(1, RATE_ERROR_STD) * compute_frame_times(profile)
    return Scene.sample(profile, rng).simulate_sequence(times, rng, device)


def sample_edge_case(
    profile: RadarProfile, rng: Generator, device: Device = None
) -> LabelledSequence:
    """Simulate a long sequence, one of `EDGE_CASE_WEIGHTS`, or a cut between two scenes."""
    scene = Scene.sample(profile, rng)
    is_long = rng.random() < LONG_SEQUENCE_FRACTION
    duration_s = LONG_SEQUENCE_DURATION_S if is_long else SEQUENCE_DURATION_S
    times = compute_frame_times(profile, duration_s)
    if rng.random() < SCENE_CHANGE_FRACTION:
        return _simulate_scene_change(scene, times, rng, device)
    if not (is_long and rng.random() < LONG_ORDINARY_FRACTION):
        scene = choose_by_weight(rng, EDGE_CASE_WEIGHTS)(scene, duration_s, rng)
    return scene.simulate_sequence(times, rng, device)


@dataclass(frozen=True)
class HandSimulator:
    """Simulates an infinite sequence from one scene, as consecutive blocks of frames."""

    profile: RadarProfile

    def __call__(self, rng: Generator) -> Iterator[LabelledSequence]:
        """Return the blocks for a new board, room and person."""
        return self._stream_scene(Scene.sample(self.profile, rng), rng, start_time_s=0)

    def stream_from_viewpoint(
        self, rng: Generator, viewpoint: Viewpoint
    ) -> Iterator[LabelledSequence]:
        """Return the blocks for a new board and room, with the hand that `viewpoint` defines."""
        hand_rng = np.random.default_rng([viewpoint.seed, SHARED_HAND_SEED_KEY])
        hand = MovingHand.sample(RadarProfile.parse(viewpoint.profile), hand_rng)
        sensor_pose = RigidTransform.from_quaternion(
            np.array(viewpoint.position), np.array(viewpoint.orientation)
        )
        scene = Scene.sample(self.profile, rng).replace_hands(
            replace(hand, sensor_pose=sensor_pose)
        )
        return self._stream_scene(scene, rng, viewpoint.start_time_s)

    def _stream_scene(
        self, scene: Scene, rng: Generator, start_time_s: float
    ) -> Iterator[LabelledSequence]:
        return generate_frame_blocks(
            lambda times: scene.simulate_sequence(start_time_s + times, rng), self.profile.rate_hz
        )


def _simulate_scene_change(
    scene: Scene, times: np.ndarray, rng: Generator, device: Device
) -> LabelledSequence:
    """Simulate `scene` and then another, as when recordings are joined without `sequence`."""
    first_times, second_times = np.split(times, [rng.integers(1, len(times))])
    first = scene.simulate_sequence(first_times, rng, device)
    second = Scene.sample(scene.board.profile, rng).simulate_sequence(second_times, rng, device)
    assert first.anomaly_mask is not None and second.anomaly_mask is not None
    second.targets[0] = np.nan  # or the jump would count as a velocity
    return LabelledSequence(
        frames=get_namespace(device).concat([first.frames, second.frames]),
        targets=np.concatenate([first.targets, second.targets]),
        presence_mask=np.concatenate([first.presence_mask, second.presence_mask]),
        anomaly_mask=np.concatenate([first.anomaly_mask, second.anomaly_mask]),
    )


def _build_marker_space(max_coordinate_m: float) -> TargetSpace:
    names = tuple(f"{marker}.{axis}" for marker in MARKERS for axis in "xyz")
    return TargetSpace(
        names=names,
        units=("m",) * len(names),
        low=(-max_coordinate_m, -max_coordinate_m, 0.0) * len(MARKERS),
        high=(max_coordinate_m,) * len(names),
        shape=(len(names),),
    )
