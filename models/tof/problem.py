"""The problem of inferring the image of an object inside a diffuser."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.random import Generator

from vlip.models.core.problem import (
    MULTIPLE_TARGETS,
    NOVEL,
    LabelledSequence,
    ModelSpec,
    Problem,
    flag_anomaly,
)
from vlip.models.core.spaces import TargetSpace
from vlip.models.core.trajectories import RandomTrajectory, generate_frame_blocks
from vlip.models.tof.letters import PLACEMENT_SIZE, Letter
from vlip.models.tof.profile import SlabProfile
from vlip.models.tof.slab import LOG_FLIGHT_TIME_STD, LOG_GAIN_STD, Slab

LETTERS_PER_BATCH = 16
POSES_PER_LETTER = 2
STREAM_SPEED_STD = 0.5  # in crossings of each coordinate's range per second

# The unusual scenes. An error in a setting is beyond `MIN_ERROR_SIGMAS` of those that the profile
# allows, by a logarithm in `LOG_ERROR_RANGE`, which is itself log-uniform.
IMAGES_PER_SCENE_FRAME = 4  # such a sequence is this many times shorter than the others
MIN_ERROR_SIGMAS = 3.5
LOG_ERROR_RANGE = (0.02, 3)
MAX_LOG_TIME_ERROR = 0.7
MIN_SECOND_OBJECT_GAIN = 1.5  # the area of both letters together, relative to the larger one's

# A camera has bad pixels only if the profile's `tolerance` is above this.
BAD_PIXEL_TOLERANCE_THRESHOLD = 0.1
BAD_PIXEL_FRACTION = 0.03  # per unit of `tolerance`
MAX_BAD_PIXEL_GAIN = 2  # their gains are integers from 0


def build_hidden_object_problem(profile: SlabProfile) -> Problem:
    """Build the problem for a setup. Its model sees one video at a time."""
    spec = ModelSpec(
        space=_build_image_space(profile),
        frame_spec=profile.frame_spec,
        front_end="video",
        sensor="tof",
        profile=profile.to_dict(),
    )
    return Problem(
        spec,
        prior=partial(sample_images, profile),
        simulator=partial(simulate_low_fidelity, Slab(profile)),
        sample_high_fidelity=partial(sample_sequence, profile),
        sample_scene=partial(sample_scene, profile),
        stream_frames=partial(stream_frames, profile),
    )


def sample_images(profile: SlabProfile, rng: Generator) -> np.ndarray:
    """Sample flat images (LETTERS_PER_BATCH × POSES_PER_LETTER, pixels²) from the prior."""
    placements = rng.random((LETTERS_PER_BATCH, POSES_PER_LETTER, PLACEMENT_SIZE))
    images = [
        Letter.sample(rng).render_images(uniform_samples, profile.pixels, profile.turn_rad)
        for uniform_samples in placements
    ]
    return np.vstack(images)


def simulate_low_fidelity(slab: Slab, images: np.ndarray, rng: Generator) -> np.ndarray:
    """Simulate noisy frames for `images` (N, pixels²), with the linear approximation."""
    return slab.add_noise(slab.approximate_frames(images), rng)


def simulate_sequence(slab: Slab, images: np.ndarray, rng: Generator) -> LabelledSequence:
    """Simulate frames for `images` (N, pixels²), with the full solver, noise and bad pixels."""
    frames = slab.add_noise(slab.solve_frames(images), rng)
    bad_pixel_probability = 0.0
    if slab.profile.tolerance > BAD_PIXEL_TOLERANCE_THRESHOLD:
        bad_pixel_probability = BAD_PIXEL_FRACTION * slab.profile.tolerance
    is_bad_pixel = rng.random(frames.shape[2:]) < bad_pixel_probability
    frames[..., is_bad_pixel] *= rng.uniform(0, MAX_BAD_PIXEL_GAIN, is_bad_pixel.sum()).round()
    return LabelledSequence.from_arrays(frames, images)


def sample_sequence(profile: SlabProfile, rng: Generator) -> LabelledSequence:
    """Simulate high-fidelity frames of independent images, in a new slab."""
    return simulate_sequence(Slab.sample(profile, rng), sample_images(profile, rng), rng)


def sample_scene(profile: SlabProfile, rng: Generator) -> LabelledSequence:
    """Simulate frames of one random kind of unusual scene, in a new slab. There may be none."""
    simulate_scene = SCENE_SIMULATORS[rng.integers(len(SCENE_SIMULATORS))]
    images = sample_images(profile, rng)[::IMAGES_PER_SCENE_FRAME]
    return simulate_scene(Slab.sample(profile, rng), images, rng)


def simulate_empty_scene(slab: Slab, images: np.ndarray, rng: Generator) -> LabelledSequence:
    """Simulate frames without an object. Their targets are placeholders."""
    signal = np.zeros((len(images), *slab.profile.frame_spec.shape), np.float32)
    return LabelledSequence(slab.add_noise(signal, rng), images, np.zeros(len(images), bool))


def simulate_two_objects(slab: Slab, images: np.ndarray, rng: Generator) -> LabelledSequence:
    """Simulate two letters at once, unless one hides most of the other."""
    unions = np.maximum(images, np.roll(images, 1, 0))
    areas = images.sum(1)
    keep_mask = unions.sum(1) > MIN_SECOND_OBJECT_GAIN * np.maximum(areas, np.roll(areas, 1))
    sequence = simulate_sequence(slab, unions, rng)
    kept_sequence = LabelledSequence.from_arrays(sequence.frames[keep_mask], unions[keep_mask])
    return flag_anomaly(kept_sequence, MULTIPLE_TARGETS)


def simulate_wrong_gain(slab: Slab, images: np.ndarray, rng: Generator) -> LabelledSequence:
    """Simulate another laser power, or else frames that were multiplied with their noise."""
    factor = np.exp(_sample_log_error(LOG_GAIN_STD * slab.profile.tolerance, rng))
    if rng.random() < 0.5:
        return flag_anomaly(simulate_sequence(replace(slab, gain=factor), images, rng), NOVEL)
    sequence = simulate_sequence(replace(slab, gain=1.0), images, rng)
    return flag_anomaly(sequence._replace(frames=np.float32(factor) * sequence.frames), NOVEL)


def simulate_wrong_bin_width(slab: Slab, images: np.ndarray, rng: Generator) -> LabelledSequence:
    """Simulate a video whose time bins have another width."""
    log_error = _sample_log_error(LOG_FLIGHT_TIME_STD * slab.profile.tolerance, rng)
    if abs(log_error) > MAX_LOG_TIME_ERROR:  # the simulator's pulse would repeat within the video
        return simulate_wrong_gain(slab, images, rng)
    profile = replace(slab.profile, bin_s=slab.profile.bin_s * np.exp(log_error))
    return flag_anomaly(simulate_sequence(replace(slab, profile=profile), images, rng), NOVEL)


def _sample_log_error(allowed_std: float, rng: Generator) -> float:
    magnitude = MIN_ERROR_SIGMAS * allowed_std + np.exp(rng.uniform(*np.log(LOG_ERROR_RANGE)))
    return float(rng.choice([-1, 1]) * magnitude)


SCENE_SIMULATORS = (
    simulate_empty_scene,
    simulate_two_objects,
    simulate_wrong_gain,
    simulate_wrong_gain,
    simulate_wrong_bin_width,
)


def stream_frames(profile: SlabProfile, rng: Generator) -> Iterator[LabelledSequence]:
    """Return an infinite iterator over consecutive blocks of frames of one moving letter."""
    slab = Slab.sample(profile, rng)
    letter = Letter.sample(rng)
    trajectory = RandomTrajectory.sample(rng, PLACEMENT_SIZE, STREAM_SPEED_STD)

    def simulate_block(times: np.ndarray) -> LabelledSequence:
        images = letter.render_images(trajectory(times), profile.pixels, profile.turn_rad)
        return simulate_sequence(slab, images, rng)

    return generate_frame_blocks(simulate_block, profile.rate_hz)


def _build_image_space(profile: SlabProfile) -> TargetSpace:
    shape = (profile.pixels, profile.pixels)
    names = tuple(f"image[{row}, {column}]" for row, column in np.ndindex(shape))
    return TargetSpace(
        names=names,
        units=("",) * len(names),
        low=(0.0,) * len(names),
        high=(1.0,) * len(names),
        shape=shape,
        pixel_m=profile.pixel_m,
    )
