"""Detecting a posterior with separate modes, whose mean may lie where hardly any sample does."""

import numpy as np

TAIL_FRACTION = 0.1  # of the samples at each end, which are ignored; so is a mode that small
GAP_SAMPLE_FRACTION = 1 / 32  # a gap may hold this many of the samples
# A gap must span this much of the remaining range, plus a margin for chance over the sample count.
MIN_GAP_FRACTION = 0.26
GAP_MARGIN = 10


def detect_separate_modes(offsets: np.ndarray) -> np.ndarray:
    """Return a mask (..., D) of the targets, from the samples less their mean, (..., S, D)."""
    values = np.sort(offsets.mT, axis=-1)
    sample_count = values.shape[-1]
    tail_count = int(TAIL_FRACTION * sample_count)
    values = values[..., tail_count : sample_count - tail_count]
    step = max(int(GAP_SAMPLE_FRACTION * sample_count), 1)
    gaps = (values[..., step:] - values[..., :-step]).max(-1)
    min_fraction = MIN_GAP_FRACTION + GAP_MARGIN / sample_count
    return gaps > min_fraction * (values[..., -1] - values[..., 0])
