"""Noticing a simulator whose frames are mirrored or transposed."""

import numpy as np
import pytest

from vlip.models.core.problem import ModelSpec, Problem
from vlip.models.core.spaces import FrameSpec, TargetSpace
from vlip.models.data.pairs import Pairs
from vlip.models.training.selection.orientation import find_simulator_mismatch

SPACE = TargetSpace(("x", "y"), ("m",) * 2, (0, 0), (5, 5), (2,))


def simulate_blobs(targets, rng):
    offsets = np.indices((6, 6)) - targets[:, :, None, None]
    return np.exp(-np.square(offsets).sum(1) / 2)


@pytest.mark.parametrize(
    ("transform", "expression"),
    [
        (lambda frames: frames, None),
        (lambda frames: frames[..., ::-1], "`frames[..., ::-1]`"),
        (lambda frames: frames.mT, "`frames.mT`"),
        (lambda frames: frames.mT[..., ::-1, :], "`frames.mT[..., ::-1, :]`"),
    ],
)
def test_message_names_the_change(transform, expression):
    rng = np.random.default_rng(0)
    targets = rng.uniform(0, 5, (60, 2))
    frames = rng.normal(3 * transform(simulate_blobs(targets + 0.3, rng)) + 10, 0.2)
    spec = ModelSpec(SPACE, FrameSpec((6, 6), is_complex=False, rate_hz=10))
    message = find_simulator_mismatch(
        Problem(spec, simulator=simulate_blobs), Pairs(frames, targets)
    )
    assert message is None if expression is None else expression in message
