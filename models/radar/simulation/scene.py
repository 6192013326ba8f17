"""A board in a room with the people in front of it, and the frames and labels that they give."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.random import Generator

from vlip.calibration.registration.rigid_transform import RigidTransform
from vlip.models.core.problem import LabelledSequence
from vlip.models.radar import dsp
from vlip.models.radar.hand import (
    AXIS_INDICES,
    CENTRE_INDEX,
    MARKERS,
    POSITION_COLUMNS,
    Hand,
    compute_markers,
)
from vlip.models.radar.profile import RadarProfile
from vlip.models.radar.simulation.arrays import Device, get_namespace
from vlip.models.radar.simulation.beat_signal import Scatterers, compute_distances
from vlip.models.radar.simulation.board import Board
from vlip.models.radar.simulation.firmware import Firmware, sample_firmware
from vlip.models.radar.simulation.reflectors import HandSurface, Torso, sample_static_reflectors
from vlip.models.radar.simulation.trajectory import Gesture, GestureTrajectory, get_gesture_weights

TORSO_PROBABILITY = 0.25

# A palm is in range up to `RadarProfile.max_tracked_distance_m`, and 70° from the boresight.
MIN_BORESIGHT_COSINE = 0.34
# A hand out of range counts as present if its echo has this signal-to-noise ratio in one cell.
MIN_DETECTABLE_SNR = 3
# In magnitude frames it also needs this fraction of the static peak's power, to pass the threshold.
MIN_VISIBLE_POWER_RATIO = 0.1
MIN_SECOND_HAND_POWER_RATIO = 0.05  # a weaker echo does not disturb the first hand's


class HandState(NamedTuple):
    """One hand during T bursts.

    Attributes:
        echoes: Its scatterers, with their amplitudes at the ADC.
        markers: Shape (T, 21), in metres.
        is_in_range: Whether it is there and within the model's range, shape (T,).
        power: The power of its echo in the range bins that a model reads, shape (T,).
    """

    echoes: Scatterers
    markers: np.ndarray
    is_in_range: np.ndarray
    power: np.ndarray


@dataclass(frozen=True, kw_only=True)
class MovingHand:
    """A hand that performs gestures.

    Attributes:
        hand: Its proportions.
        surface: Its scatterers.
        trajectory: Its gestures.
        compute_offset: Maps times (T,) in seconds to a displacement (T, 3) or (3,) in metres.
        compute_presence: Maps times (T,) in seconds to whether the hand is there.
        sensor_pose: The radar's pose in the coordinates of `trajectory`, unless it is their origin.
    """

    hand: Hand
    surface: HandSurface
    trajectory: GestureTrajectory
    compute_offset: Callable[[np.ndarray], np.ndarray] | None = None
    compute_presence: Callable[[np.ndarray], np.ndarray] | None = None
    sensor_pose: RigidTransform | None = None

    @classmethod
    def sample(
        cls,
        profile: RadarProfile,
        rng: Generator,
        gestures: Mapping[Gesture, float] | None = None,
    ) -> Self:
        """Sample a person's hand, which performs `gestures` within the range of `profile`."""
        gestures = gestures or get_gesture_weights(profile)
        return cls(
            hand=Hand.sample(rng),
            surface=HandSurface.sample(rng),
            trajectory=GestureTrajectory.sample(rng, profile.max_palm_distance_m, gestures),
        )

    def compute_state(self, board: Board, instants: np.ndarray) -> HandState:
        """Return the hand at 3T `instants` in seconds: T burst starts, T middles and T ends."""
        middles = slice(len(instants) // 3, 2 * len(instants) // 3)
        postures = self.trajectory.compute_postures(instants)
        if self.compute_offset:
            postures[:, POSITION_COLUMNS] += self.compute_offset(instants)
        skeleton = self.hand.compute_skeleton(postures)
        if self.sensor_pose:
            axes = skeleton.T[:, AXIS_INDICES] @ self.sensor_pose.rotation  # not translated
            skeleton.T[...] = self.sensor_pose.to_sensor(skeleton.T)
            skeleton.T[:, AXIS_INDICES] = axes
        echoes = board.attenuate_echoes(self.surface.compute_scatterers(skeleton))

        profile = board.profile
        centre = skeleton[:, CENTRE_INDEX, middles]
        distance = compute_distances(centre)
        is_in_range = (distance < profile.max_tracked_distance_m) & (
            centre[2] > MIN_BORESIGHT_COSINE * distance
        )
        if self.compute_presence:
            is_present = self.compute_presence(instants[middles])
            echoes.strength[~is_present] = 0
            is_in_range &= is_present
        power = np.square(echoes.strength)
        if profile.tracked_bin_count < profile.range_bin_count:
            max_distance_m = profile.tracked_bin_count * profile.range_step
            power *= compute_distances(echoes.trajectories[:, 1]) < max_distance_m
        return HandState(echoes, compute_markers(skeleton[..., middles]), is_in_range, power.sum(1))


@dataclass(frozen=True, kw_only=True)
class Scene:
    """Everything that is constant during one sequence.

    Attributes:
        board: The radar.
        firmware: Its processing.
        clutter: The beat signal of the room, shape (receivers, samples, chirps).
        hands: None, one or two hands.
        torso: A person behind the hands, if there is one.
    """

    board: Board
    firmware: Firmware
    clutter: np.ndarray
    hands: tuple[MovingHand, ...]
    torso: Torso | None

    @classmethod
    def sample(
        cls,
        profile: RadarProfile,
        rng: Generator,
        gestures: Mapping[Gesture, float] | None = None,
    ) -> Self:
        """Sample a board, a room, and a person who performs `gestures` with one hand."""
        firmware = sample_firmware(profile, rng)
        board = Board.sample(profile, rng)
        board = replace(board, range_offset_m=board.range_offset_m + firmware.range_offset_m)
        reflectors = sample_static_reflectors(profile.max_palm_distance_m, rng)
        [[clutter]] = board.iterate_echoes(board.attenuate_echoes(reflectors))
        torso = Torso(int(rng.integers(2**63)), profile.max_palm_distance_m)
        return cls(
            board=board,
            firmware=firmware,
            clutter=clutter,
            hands=(MovingHand.sample(profile, rng, gestures),),
            torso=torso if rng.random() < TORSO_PROBABILITY else None,
        )

    def replace_hands(self, *hands: MovingHand) -> Self:
        """Return the same board and room with `hands`."""
        return replace(self, hands=hands)

    def simulate_sequence(
        self, times: np.ndarray, rng: Generator, device: Device = None
    ) -> LabelledSequence:
        """Simulate frames with their labels. The targets are NaN unless one hand is in range.

        Args:
            times: The middle of each frame's burst, shape (T,), in seconds.
            rng: The source of the noise.
            device: Where to compute the frames. Unless it is None, they are a torch tensor.
        """
        half_burst_s = self.board.profile.burst_duration / 2
        instants = np.concatenate([times - half_burst_s, times, times + half_burst_s])
        hand_states = [hand.compute_state(self.board, instants) for hand in self.hands]
        groups = [state.echoes for state in hand_states]
        if self.torso:
            groups.append(self.board.attenuate_echoes(self.torso.compute_scatterers(instants)))
        echoes = Scatterers.concatenate(groups) if groups else Scatterers.build_silent(len(times))
        adc_blocks = self.board.iterate_adc_samples(echoes, self.clutter, rng, device)
        blocks = list(self.firmware.iterate_frames(adc_blocks, rng, device))
        return self._label_frames(get_namespace(device).concat(blocks), hand_states)

    def _label_frames(self, frames: np.ndarray, hand_states: list[HandState]) -> LabelledSequence:
        max_power = np.max([np.zeros(len(frames)), *(state.power for state in hand_states)], 0)
        targets = np.full((len(frames), 3 * len(MARKERS)), np.nan, np.float32)
        hand_counts = np.zeros(len(frames), int)
        for state in hand_states:
            is_counted = state.is_in_range & (
                state.power >= MIN_SECOND_HAND_POWER_RATIO * max_power
            )
            targets[is_counted] = state.markers[is_counted]
            hand_counts += is_counted
        targets[hand_counts > 1] = np.nan
        presence_mask = (hand_counts > 0) | (max_power > self._compute_min_detectable_power())
        is_out_of_range = presence_mask & (hand_counts == 0)
        anomaly_mask = np.column_stack([is_out_of_range, hand_counts > 1])
        return LabelledSequence(frames, targets, presence_mask, anomaly_mask)

    def _compute_min_detectable_power(self) -> float:
        profile = self.board.profile
        # The noise power of a cell after two Hann windows, relative to a tone of amplitude 1.
        noise_power = 9 * self.board.noise_std**2 / (profile.chirps * profile.samples_per_chirp)
        if profile.frame_spec.is_complex:
            return MIN_DETECTABLE_SNR * noise_power
        static_spectrum = dsp.compute_range_spectrum((self.board.leakage + self.clutter)[..., 0])
        static_power = np.square(abs(static_spectrum[:, 1:])).max(1).mean()
        return max(MIN_DETECTABLE_SNR * noise_power, MIN_VISIBLE_POWER_RATIO * static_power)
