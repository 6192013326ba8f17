"""The margin by which new poses may exceed the range of earlier ones."""

import numpy as np
import pytest

from vlip.models.training.status.extrapolation import (
    MAX_BEYOND_MARGIN_FRACTION,
    compute_range_margin,
)


@pytest.mark.parametrize(("pose_count", "target_count"), [(50, 2), (80, 3), (400, 5)])
def test_few_new_poses_lie_beyond_the_margin(pose_count, target_count):
    poses = np.random.default_rng(0).random((3000, pose_count, target_count))
    low, high = poses.min(1), poses.max(1)
    margins = compute_range_margin(pose_count, target_count) * (high - low)
    beyond_fractions = ((low - margins).clip(0) + (1 - high - margins).clip(0)).sum(1)
    assert beyond_fractions.mean() == pytest.approx(MAX_BEYOND_MARGIN_FRACTION, rel=0.3)
