"""Checking whether a simulator's frames match the pairs better when mirrored or transposed."""

from itertools import product

import numpy as np

from vlip.models.core.problem import LabelledSequence, Problem
from vlip.models.data.pairs import Pairs

MAX_ROW_COUNT = 500
MIN_CORRELATION = 0.3
MIN_CORRELATION_GAIN = 0.2  # of the gap between the simulator's own correlation and 1


def find_simulator_mismatch(problem: Problem, pairs: Pairs) -> str | None:
    """Return a sentence that names the change to the simulator's frames, if one clearly helps."""
    pairs = pairs.sample_subset().select_labelled().sample_subset(MAX_ROW_COUNT)
    if problem.simulator is None or not problem.spec.frame_spec.shape or len(pairs) < 2:
        return None
    rng = np.random.default_rng(0)
    sequences = list(pairs.iterate_chunks())
    recorded = _standardise(LabelledSequence.concatenate(sequences).frames)
    simulated = _standardise(
        np.concatenate([problem.simulator(sequence.targets, rng) for sequence in sequences])
    )
    correlations = {
        expression: abs(float((frames * recorded).sum()))
        for expression, frames in _list_orientations(simulated).items()
    }
    best = max(correlations, key=correlations.__getitem__)
    own_correlation = correlations["frames"]
    min_correlation = own_correlation + MIN_CORRELATION_GAIN * (1 - own_correlation)
    if best == "frames" or correlations[best] < max(min_correlation, MIN_CORRELATION):
        return None
    return (
        f"The simulator matches the pairs better as `{best}`, with a correlation of "
        f"{correlations[best]:.2f} instead of {own_correlation:.2f}; return that, and fit again"
    )


def _standardise(frames: np.ndarray) -> np.ndarray:
    """Return the magnitudes of complex frames or else their values, centred and of unit norm."""
    values = (abs(frames) if np.iscomplexobj(frames) else frames).astype(float)
    values -= values.mean(axis=0)
    return values / (np.linalg.norm(values) or 1)


def _list_orientations(frames: np.ndarray) -> dict[str, np.ndarray]:
    """Return each mirroring and transposition of the last two axes, by its Python expression."""
    if frames.ndim == 2:
        return {"frames": frames, "frames[..., ::-1]": frames[..., ::-1]}
    variants = {"frames": frames}
    if frames.shape[-1] == frames.shape[-2]:
        variants["frames.mT"] = frames.mT
    indices = {"": (1, 1), "[..., ::-1]": (1, -1), "[..., ::-1, :]": (-1, 1)}
    indices["[..., ::-1, ::-1]"] = (-1, -1)
    return {
        name + index: variants[name][..., :: indices[index][0], :: indices[index][1]]
        for name, index in product(variants, indices)
    }
