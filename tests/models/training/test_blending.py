"""The blend of a network with baselines, against the weights that theory gives."""

import numpy as np
import torch

from vlip.models.core.spaces import TargetSpace
from vlip.models.networks.target_transform import TargetTransform
from vlip.models.training.selection.blending import Blender, HeldOutPredictions

ROW_COUNT = 8000
TRANSFORM = TargetTransform(TargetSpace(("x",), ("m",), (-np.inf,), (np.inf,), (1,)))


def build_blender(error_stds, is_near=None):
    """Return a blender of independent errors, with the network's in column 0 of `error_stds`."""
    generator = torch.Generator().manual_seed(0)
    error_stds = torch.as_tensor(error_stds).expand(ROW_COUNT, -1)
    errors = error_stds * torch.randn(error_stds.shape, generator=generator)
    is_near = torch.zeros(ROW_COUNT, dtype=torch.bool) if is_near is None else is_near
    log_distance = 0.1 * torch.randn(ROW_COUNT, generator=generator) - is_near.float()
    rows = HeldOutPredictions(
        mean=errors[:, :1],
        log_scale=error_stds[:, :1].log(),
        member_means=errors[:, 1:, None],
        log_distances=log_distance[:, None].expand_as(errors[:, 1:]),
        targets=torch.zeros(ROW_COUNT, 1),
        is_near=is_near,
        unit_indices=torch.arange(ROW_COUNT),
    )
    return Blender(rows, TRANSFORM)


def test_independent_errors_are_weighted_by_their_precisions():
    stds = np.float32([1, 2, 0.5])
    blend = build_blender(stds).fit([0, 1])
    total_precision = np.sum(stds**-2)
    np.testing.assert_allclose(blend.weights[0, :, 0], stds[1:] ** -2 / total_precision, atol=0.02)
    np.testing.assert_allclose(blend.log_scale_offsets.exp(), total_precision**-0.5, rtol=0.04)


def test_baseline_that_adds_little_is_dropped():
    assert build_blender([1.0, 20, 1, 20]).select_members() == [1]
    assert build_blender([1.0, 20]).select_members() == []


def test_neighbours_count_only_near_the_training_rows():
    is_near = torch.arange(ROW_COUNT) % 5 == 0
    stds = torch.stack([torch.ones(ROW_COUNT), torch.where(is_near, 0.1, 10)], 1)
    blend = build_blender(stds, is_near).fit([0])
    np.testing.assert_allclose(blend.weights.flatten(), [0.01, 0.99], atol=0.02)
    np.testing.assert_allclose(blend.log_scale_offsets.exp().flatten(), [1, 0.1], rtol=0.1)
