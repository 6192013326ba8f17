"""The unusual scenes of a capacitive grid: no finger, several, one out of range, or a fault."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from vlip.models.capacitive.panel import MAX_HEIGHT_M, MIN_PEAK_SNR, Panel
from vlip.models.capacitive.profile import GridProfile
from vlip.models.core.problem import (
    MULTIPLE_TARGETS,
    NOVEL,
    OUT_OF_RANGE,
    LabelledSequence,
    flag_anomaly,
)

# Some empty frames have a finger that is too high to count as present.
DISTANT_FINGER_PROBABILITY = 0.5
DISTANT_HEIGHT_RANGE = (1.25, 4)  # relative to the panel's `max_height_m`
MAX_DISTANT_PEAK_FRACTION = 0.7  # of the weakest peak that counts as present
MIN_PEAK_COUNTS = 1e-9  # avoids dividing by 0 in frames without a finger

FINGER_COUNTS = (2, 2, 2, 2, 2, 3, 4)
MIN_FINGER_SPACING = 2.2  # in finger radii
MIN_FINGER_SPACING_M = 0.012  # nearer tips would overlap, and look like one flat finger
# Between two fingers' peaks. A fainter second one hardly moves the first's pose.
MIN_SELF_PEAK_RATIO = 0.04
MIN_MUTUAL_PEAK_RATIO = 0.2
ADJACENT_SPACING_RANGE_M = (0.011, 0.025)
EDGE_DISTANCE_RANGE = (0.7, 4)  # of a finger beyond the grid's edge, in pitches
# A measured profile's model reads the height from the signal's size, so it needs the right gain.
WRONG_GAIN_RANGE = (1.6, 30)  # or its inverse; log-uniform

SceneSimulator = Callable[[Panel, np.ndarray, Generator], LabelledSequence]


def simulate_empty_scene(panel: Panel, poses: np.ndarray, rng: Generator) -> LabelledSequence:
    """Simulate frames labelled absent: with no finger, or with one well above `max_height_m`."""
    poses[:, 2] = panel.max_height_m * rng.uniform(*DISTANT_HEIGHT_RANGE, len(poses))
    has_finger = rng.random(len(poses)) < DISTANT_FINGER_PROBABILITY
    signal = np.zeros((len(poses), *panel.profile.frame_spec.shape), np.float32)
    if has_finger.any():
        signal[has_finger] = panel.compute_signal(poses[has_finger])
    if not panel.profile.is_measured and panel.max_height_m < MAX_HEIGHT_M:
        # Here the SNR defines presence, so rescale each peak to below its threshold.
        peaks = signal.max((1, 2), keepdims=True).clip(MIN_PEAK_COUNTS)
        peak_fractions = rng.uniform(0, MAX_DISTANT_PEAK_FRACTION, peaks.shape)
        signal *= panel.noise_std * MIN_PEAK_SNR * peak_fractions / peaks
    frames = panel.simulate_readout(signal, rng)
    return LabelledSequence(frames, poses, presence_mask=np.zeros(len(poses), bool))


def simulate_lifted_finger(panel: Panel, poses: np.ndarray, rng: Generator) -> LabelledSequence:
    """Simulate a baseline that holds a finger, which has since left. The frames are absent."""
    signal = -_compute_low_signal(panel, poses, rng)
    frames = panel.simulate_readout(signal, rng)
    return LabelledSequence(frames, poses, presence_mask=np.zeros(len(poses), bool))


def simulate_moved_finger(panel: Panel, poses: np.ndarray, rng: Generator) -> LabelledSequence:
    """Simulate a baseline that holds a finger, which has since moved."""
    signal = _compute_low_signal(panel, poses, rng)
    return _read_anomaly(panel, signal - np.roll(signal, 1, 0), poses, NOVEL, rng)


def simulate_several_fingers(panel: Panel, poses: np.ndarray, rng: Generator) -> LabelledSequence:
    """Simulate fingers that do not overlap and that are all detectable."""
    is_near = rng.random(len(poses)) < 0.3  # such pairs are the hardest, and rare on a large grid
    offsets = rng.normal(0, 3 * panel.finger_radius_m, (len(poses), 2))
    limits = [edges[-1] for edges in panel.profile.pad_edges]
    near_positions = np.clip(np.roll(poses[:, :2], 1, 0) + offsets, np.negative(limits), limits)
    poses[is_near, :2] = near_positions[is_near]
    if rng.random() < 0.5:
        signal = _compute_low_signal(panel, poses, rng)
    else:
        signal = panel.compute_signal(poses)

    peaks = signal.max((1, 2)).clip(MIN_PEAK_COUNTS)
    spacings = np.linalg.norm(poses[:, :2] - np.roll(poses[:, :2], 1, 0), axis=1)
    min_ratio = MIN_MUTUAL_PEAK_RATIO if panel.mutual_response else MIN_SELF_PEAK_RATIO
    min_spacing_m = max(MIN_FINGER_SPACING * panel.finger_radius_m, MIN_FINGER_SPACING_M)
    keep_mask = (spacings > min_spacing_m) & (
        abs(np.log(peaks / np.roll(peaks, 1))) < -np.log(min_ratio)
    )
    total = np.add.reduce([np.roll(signal, shift, 0) for shift in range(rng.choice(FINGER_COUNTS))])
    return _read_anomaly(panel, total[keep_mask], poses[keep_mask], MULTIPLE_TARGETS, rng)


def simulate_adjacent_fingers(
    panel: Panel, first_poses: np.ndarray, second_poses: np.ndarray, rng: Generator
) -> LabelledSequence:
    """Move each second finger beside a first one, and label the frame with the stronger's pose."""
    angles = rng.uniform(0, 2 * np.pi, len(first_poses))
    spacings = rng.uniform(*ADJACENT_SPACING_RANGE_M, len(first_poses))
    offsets = (spacings * np.stack([np.cos(angles), np.sin(angles)])).T
    positions = first_poses[:, :2] + offsets
    limits = [edges[-1] for edges in panel.profile.pad_edges]
    positions = np.where(abs(positions) > limits, positions - 2 * offsets, positions)
    second_poses[:, :2] = np.clip(positions, np.negative(limits), limits)
    first_signal, second_signal = map(panel.compute_signal, (first_poses, second_poses))
    is_first_stronger = first_signal.max((1, 2)) >= second_signal.max((1, 2))
    poses = np.where(is_first_stronger[:, None], first_poses, second_poses)
    frames = panel.simulate_readout(first_signal + second_signal, rng)
    return LabelledSequence.from_arrays(frames, poses)


def simulate_finger_beyond_edge(
    panel: Panel, poses: np.ndarray, rng: Generator
) -> LabelledSequence:
    """Simulate detectable fingers whose tip is beside the grid."""
    axis = rng.integers(2)
    distances = panel.profile.pitch_m * rng.uniform(*EDGE_DISTANCE_RANGE, len(poses))
    distances += poses[:, 2] / 2  # a high finger's position is less certain
    poses[:, axis] = np.sign(poses[:, axis]) * (panel.profile.pad_edges[axis][-1] + distances)
    signal = panel.compute_signal(poses)
    keep_mask = signal.max((1, 2)) > MIN_PEAK_SNR * panel.noise_std
    return _read_anomaly(panel, signal[keep_mask], poses[keep_mask], OUT_OF_RANGE, rng)


def simulate_wrong_gain(panel: Panel, poses: np.ndarray, rng: Generator) -> LabelledSequence:
    """Simulate frames in other units. A larger gain scales the noise too."""
    gain = np.exp(rng.uniform(*np.log(WRONG_GAIN_RANGE)) * rng.choice([-1, 1]))
    frames = panel.simulate_readout(_compute_low_signal(panel, poses, rng), rng)
    return flag_anomaly(LabelledSequence.from_arrays(np.float32(gain) * frames, poses), NOVEL)


def simulate_other_panel(panel: Panel, poses: np.ndarray, rng: Generator) -> LabelledSequence:
    """Simulate one or several fingers on an unknown panel of mutual sensing."""
    profile = replace(panel.profile, sensing="mutual", touch_counts=0.0, noise_counts=0.0)
    other_panel = Panel.sample(profile, rng)
    poses[:, 2] *= other_panel.max_height_m / panel.max_height_m
    if rng.random() < 0.5:
        return simulate_several_fingers(other_panel, poses, rng)
    signal = _compute_low_signal(other_panel, poses, rng)
    return _read_anomaly(other_panel, signal, poses, NOVEL, rng)


def list_scene_simulators(profile: GridProfile) -> list[SceneSimulator]:
    """Return the kinds of scene for `profile`. One that is listed twice is twice as frequent."""
    simulators: list[SceneSimulator] = [
        *[simulate_empty_scene] * 3,
        *[simulate_several_fingers] * 5,
        simulate_lifted_finger,
        simulate_moved_finger,
        simulate_finger_beyond_edge,
    ]
    if profile.is_measured:
        simulators.append(simulate_wrong_gain)
    if profile.sensing == "self":
        simulators.append(simulate_other_panel)
    return simulators


def _compute_low_signal(panel: Panel, poses: np.ndarray, rng: Generator) -> np.ndarray:
    """Lower `poses` in place, so that most of them nearly touch, and return their signal."""
    poses[:, 2] *= rng.random(len(poses)) ** 3
    return panel.compute_signal(poses)


def _read_anomaly(
    panel: Panel, signal: np.ndarray, poses: np.ndarray, name: str, rng: Generator
) -> LabelledSequence:
    frames = panel.simulate_readout(signal, rng) if len(signal) else signal.astype(np.float32)
    return flag_anomaly(LabelledSequence.from_arrays(frames, poses), name)
