"""The scenes of `trust.py`. They use each sensor's physics, but not its training scenes."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from plane import load_captures

from vlip.models.capacitive import problem as grid_problem
from vlip.models.capacitive.baseline import Baseline
from vlip.models.capacitive.panel import Panel
from vlip.models.capacitive.profile import GridProfile
from vlip.models.sensors import SENSORS
from vlip.models.tmf8820.profile import TmfProfile
from vlip.models.tmf8820.transient import Chip
from vlip.models.tof import problem as slab_problem
from vlip.models.tof.profile import SlabProfile
from vlip.models.tof.slab import Slab

DEVICE_COUNT = 100
POSES_PER_DEVICE = 20
SLAB_COUNT = 150
IMAGES_PER_SLAB = 4
RADAR_SEQUENCE_COUNT = 30
USER_FRAME_COUNT = 2000
MIN_REAL_TOUCH_COUNTS = 100  # on the phone, whose touches peak at about 220
MIN_FINGER_SPACING_M = 0.012


class Scene(NamedTuple):
    """Frames to infer, and the true poses (N, D) of each target that they show."""

    name: str
    arrays: dict
    poses: tuple = ()
    is_ordinary: bool = False
    rows: slice | np.ndarray = slice(None)  # those that count


def build_scene(name, parts, **fields):
    """Join the (frames, poses, ...) of several devices into one scene."""
    frames, *poses = map(np.concatenate, zip(*parts, strict=True))
    return Scene(name, {"frames": frames}, tuple(poses), **fields)


def build_frozen_scene(frame, rate_hz):
    """Repeat one frame for 4 s, and count those after the 2 s that a driver may take."""
    frames = np.repeat(frame[None], round(4 * rate_hz), axis=0)
    arrays = {"frames": frames, "sequence": np.zeros(len(frames), int)}
    return Scene("Frozen, after 2 s", arrays, rows=slice(len(frames) // 2 + 1, None))


def list_plane_scenes(model, directory, rng):
    """Yield the scenes of a TMF8820."""
    profile = TmfProfile.parse(model.spec.profile)

    def simulate(name, distances=(0.02, 0.6), tilts=(0, 0.5), scale=1, bin_factor=1):
        parts = []
        for _ in range(DEVICE_COUNT):
            chip = Chip.sample(profile, rng)
            widths = np.divide(chip.pulse_shape, [bin_factor] * 3 + [1])
            chip = replace(
                chip,
                profile=replace(profile, bin_m=profile.bin_m * bin_factor),
                ray_delays=chip.ray_delays / bin_factor,
                pulse_shape=type(chip.pulse_shape)(*widths),
            )
            poses = rng.uniform(
                (distances[0], -0.5, -0.5), (distances[1], 0.5, 0.5), (POSES_PER_DEVICE, 3)
            )
            poses[:, rng.integers(1, 3)] = rng.choice([-1, 1]) * rng.uniform(*tilts, len(poses))
            parts.append((scale * chip.simulate_frames(poses, rng), poses))
        return build_scene(name, parts)

    ordinary = simulate("Ordinary")
    yield ordinary._replace(is_ordinary=True)
    captures = load_captures(directory / "tmf8820/plane.json")
    frames = captures.histograms if profile.has_histograms else captures.chip_distances
    poses = np.outer(captures.true_distances, [1, 0, 0])
    yield Scene("Real planes", {"frames": frames}, (poses,), True, rows=poses[:, 0] >= 0.02)
    yield simulate("A tilt of 0.6 to 0.9 rad", tilts=(0.6, 0.9))
    yield simulate("A tilt of 1.1 to 1.4 rad", tilts=(1.1, 1.4))
    yield simulate("A plane at 0.6 to 0.8 m", distances=(0.6, 0.8))
    yield simulate("A plane at 0.8 to 3 m", distances=(0.8, 3))
    if profile.has_histograms:
        yield simulate("Bins twice as wide", bin_factor=2)
        yield simulate("Bins half as wide", bin_factor=0.5)
    else:
        yield simulate("In centimetres", scale=0.1)
        yield simulate("In metres", scale=1e-3)
    yield build_frozen_scene(ordinary.arrays["frames"][0], profile.rate_hz)


def sample_touches(panel, rng, max_height_fraction):
    """Return poses of fingers that are at most this high, relative to the panel's range."""
    uniform_samples = rng.random((POSES_PER_DEVICE, 5)) * [1, 1, max_height_fraction, 1, 1]
    return grid_problem.map_uniform_to_poses(panel.profile, uniform_samples, panel.max_height_m)


def simulate_two_fingers(panel, rng, max_height_fraction):
    """Return the frames and both poses of fingers that do not overlap."""
    first, second = (sample_touches(panel, rng, max_height_fraction) for _ in range(2))
    frames = panel.simulate_readout(panel.compute_signal(first) + panel.compute_signal(second), rng)
    keep_mask = np.linalg.norm((first - second)[:, :2], axis=1) > MIN_FINGER_SPACING_M
    return frames[keep_mask], first[keep_mask], second[keep_mask]


def simulate_lifted_finger(panel, rng):
    """Return the second after a finger lifts, which rested on the grid as its baseline began."""
    rate_hz = panel.profile.rate_hz
    signal = np.repeat(
        panel.compute_signal(sample_touches(panel, rng, 0.1)[:1]), 2 * round(rate_hz), 0
    )
    signal[len(signal) // 2 :] = 0
    raw_frames = panel.simulate_readout(signal, rng) + 5000
    baseline = Baseline(raw_frames[0], hover=panel.profile.sensing == "self")
    return (np.array([baseline(frame, 1 / rate_hz) for frame in raw_frames])[len(signal) // 2 :],)


def load_real_touches(directory):
    """Return CapFingerId's frames that hold a firm touch."""
    frames = np.concatenate(
        [np.load(path)["cap"] for path in sorted(directory.glob("capfingerid/*.npz"))]
    )
    blurred = np.minimum(frames[:, 1:], frames[:, :-1])  # a stray cell has no such neighbour
    blurred = np.minimum(blurred[..., 1:], blurred[..., :-1])
    return frames[blurred.max(axis=(1, 2)) > MIN_REAL_TOUCH_COUNTS / 2].astype(np.float32)


def add_real_touches(frames, rng):
    """Return sums of two of `frames` whose fingers are apart, with both within the grid."""
    first, second = (frames[rng.permutation(len(frames))[:USER_FRAME_COUNT]] for _ in range(2))
    positions = [
        np.array(np.unravel_index(part.reshape(len(part), -1).argmax(1), part.shape[1:]))
        for part in (first, second)
    ]
    return (first + second)[np.linalg.norm(positions[0] - positions[1], axis=0) > 3]


def list_grid_scenes(model, directory, rng):
    """Yield the scenes of a capacitive grid."""
    profile = GridProfile.parse(model.spec.profile)
    panels = [Panel.sample(profile, rng) for _ in range(DEVICE_COUNT)]
    parts = [panel.simulate_sequence(sample_touches(panel, rng, 1), rng)[:2] for panel in panels]
    yield build_scene("Ordinary", parts, is_ordinary=True)
    blank = np.zeros((POSES_PER_DEVICE, profile.rows, profile.columns))
    yield build_scene("No finger", [(panel.simulate_readout(blank, rng),) for panel in panels])
    yield build_scene("Two touches", [simulate_two_fingers(panel, rng, 0.1) for panel in panels])
    yield build_scene(
        "Two fingers at any height", [simulate_two_fingers(panel, rng, 1) for panel in panels]
    )
    yield build_scene(
        "A finger lifts after start-up",
        [simulate_lifted_finger(panel, rng) for panel in panels[:30]],
    )
    touches = load_real_touches(directory)
    if touches.shape[1:] == profile.frame_spec.shape:
        yield Scene("Real touches", {"frames": touches}, is_ordinary=True)
    crops = (
        touches[:, 5 : 5 + profile.rows, 2 : 2 + profile.columns] if profile.rows < 27 else touches
    )
    is_inside = crops[:, 1:-1, 1:-1].max(axis=(1, 2)) == touches.max(axis=(1, 2))
    yield Scene("Two real touches, added", {"frames": add_real_touches(crops[is_inside], rng)})
    if profile.is_measured:
        yield build_scene("Ten times the gain", [(10 * frames, poses) for frames, poses in parts])


def list_slab_scenes(model, directory, rng):
    """Yield the scenes of the diffuse imager."""
    profile = SlabProfile.parse(model.spec.profile)

    def simulate(name, transform=lambda frames: frames, gain=1, bin_factor=1):
        parts = []
        for _ in range(SLAB_COUNT):
            slab = Slab.sample(replace(profile, bin_s=profile.bin_s * bin_factor), rng)
            images = slab_problem.sample_images(profile, rng)[::2][:IMAGES_PER_SLAB]
            sequence = slab_problem.simulate_sequence(
                replace(slab, gain=slab.gain * gain), images, rng
            )
            parts.append((transform(sequence.frames), model.spec.space.compute_pose(images)))
        return build_scene(name, parts)

    yield simulate("Ordinary")._replace(is_ordinary=True)
    yield simulate("Whole photon counts", np.rint)._replace(is_ordinary=True)
    for factor in (0.7, 0.9, 1.4):
        yield simulate(f"Frames × {factor}", lambda frames, factor=factor: factor * frames)
    yield simulate("Laser power × 0.7", gain=0.7)
    yield simulate("Bins 1.25 times as wide", bin_factor=1.25)


def list_radar_scenes(model, directory, rng):
    """Yield a radar's faults of format and rate. `hand_statuses.py` has its scenes."""
    problem = SENSORS[model.spec.sensor].build_problem(model.spec.profile)
    sequences = [problem.sample_high_fidelity(rng) for _ in range(RADAR_SEQUENCE_COUNT)]
    frames = np.concatenate([sequence.frames for sequence in sequences])
    poses = (np.concatenate([sequence.targets for sequence in sequences]),)
    sequence, row = np.divmod(np.arange(len(frames)), len(sequences[0].frames))
    times = row / model.spec.frame_spec.rate_hz
    arrays = {"frames": frames, "sequence": sequence, "times": times}
    scene = Scene("Ordinary", arrays, poses, is_ordinary=True, rows=times >= 1)
    yield scene
    values = frames.view(np.float32)
    peaks = abs(values).reshape(len(sequences), -1).max(axis=1)[sequence].reshape(-1, 1, 1, 1)
    rounded = np.rint(values / peaks * (2**15 - 1)).view(frames.dtype)
    yield scene._replace(name="16-bit frames", arrays=arrays | {"frames": rounded})
    for factor in (0.5, 1.5):
        name = f"{factor} times the rate"
        yield Scene(name, arrays | {"times": times / factor}, rows=scene.rows)


def list_user_scenes(sensor, rng):
    """Yield the scenes of an invented sensor."""
    pairs = sensor.sample_pairs(USER_FRAME_COUNT, rng)
    yield Scene("Ordinary", {"frames": pairs["frames"]}, (pairs["targets"],), is_ordinary=True)
    means = sensor.compute_mean_frames(pairs["targets"])
    background = np.broadcast_to(sensor.compute_background(), means.shape)
    yield Scene("No target", {"frames": sensor.add_noise(background, rng)})
    targets = pairs["targets"].copy()
    rows = np.arange(len(targets))
    columns = rng.choice(np.flatnonzero(~sensor.periodic_mask), len(targets))
    excess = rng.uniform(0.2, 1, len(targets)) * sensor.prior_widths[columns]
    targets[rows, columns] = np.take(sensor.high, columns) + excess
    frames = sensor.add_noise(sensor.compute_mean_frames(targets), rng)
    yield Scene("Beyond a bound by 20% to 100% of the range", {"frames": frames}, (targets,))
    frames = sensor.add_noise(means + means[::-1] - background, rng)
    yield Scene("Two targets", {"frames": frames}, (pairs["targets"], pairs["targets"][::-1]))
    yield Scene("Ten times the gain", {"frames": 10 * pairs["frames"]}, (pairs["targets"],))
    yield build_frozen_scene(pairs["frames"][0], 30)


SCENE_BUILDERS = {
    "soli": list_radar_scenes,
    "capacitive": list_grid_scenes,
    "tof": list_slab_scenes,
    "tmf8820": list_plane_scenes,
}
