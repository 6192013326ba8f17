"""Fitting a `Support` to the frames and the targets that a network was trained on."""

from typing import NamedTuple

import torch
from torch import Tensor

from vlip.models.core.spaces import TargetSpace
from vlip.models.networks.baselines.base import compute_squared_distances
from vlip.models.networks.status.support import Support

MAX_DIMENSION_COUNT = 128  # more features are projected at random, which preserves distances
PROTOTYPE_COUNT = 256
NEIGHBOUR_COUNT = 16  # the prototypes whose mean distance sets one's relative radius
RELATIVE_RADIUS_RANGE = (0.5, 1.5)  # relative to the median
FAMILIAR_QUANTILE = 0.997
RADIUS_MARGIN = 1.15  # on the radius that holds that quantile
SMALL_SAMPLE_MARGIN = 10  # the radius is also multiplied by 1 + this / the number of units

LEVEL_CLIP_DEVIATIONS = 6  # median absolute deviations
LEVEL_MARGIN = 1.6  # on the distance from the median level to each end of the usual ones
MIN_LEVEL_HALF_WIDTH = 0.05

MAX_RANGE_TARGET_COUNT = 16  # with more, a new person is often beyond the range of some target
MAX_BOUND_GAP = 0.01  # between a bound and the nearest target, relative to the targets' range
MAX_BEYOND_FRACTION = 0.01  # of the ordinary frames, on all sides together
MEMORISED_LIMIT_MARGIN = 1.0  # in median predicted scales
NO_LIMIT = 1e30


class OrdinaryRows(NamedTuple):
    """N frames that a model must accept.

    Attributes:
        features: The centred features, shape (N, F).
        targets: Shape (N, D), with NaN where there is no label.
        mean: The posterior mean before it is clipped to the bounds, shape (N, D).
        scale: The posterior's scale, shape (N, D).
        unit_indices: Shape (N,). Rows with equal indices are not independent.
        is_recorded: Whether each row is from the pairs, shape (N,).
        frames: Real frames of the pairs, or else generated ones, shape (M, ...).
    """

    features: Tensor
    targets: Tensor
    mean: Tensor
    scale: Tensor
    unit_indices: Tensor
    is_recorded: Tensor
    frames: Tensor


def fit_support(
    support: Support,
    rows: OrdinaryRows,
    space: TargetSpace,
    range_margin: float,
    previous: Support | None,
) -> None:
    """Fit `support` to `rows`. It also covers all that `previous`, of the same features, does.

    `range_margin` is how far a new pose may lie beyond the rows' range, relative to its width.
    """
    generator = torch.Generator().manual_seed(0)
    feature_count = rows.features.shape[1]
    if feature_count > MAX_DIMENSION_COUNT:
        matrix = torch.randn(feature_count, MAX_DIMENSION_COUNT, generator=generator)
        support.projection = torch.linalg.qr(matrix).Q.contiguous()
    if previous is not None:
        support.projection = previous.projection
    order = torch.randperm(len(rows.features), generator=generator)
    _fit_prototypes(support, support.project(rows.features[order]), rows.unit_indices[order])
    _fit_range(support, rows, space, range_margin)
    _fit_level(support, rows.frames.reshape(len(rows.frames), -1), previous)
    if previous is not None:
        support.prototypes = torch.cat([previous.prototypes, support.prototypes])
        support.inverse_squared_radii = torch.cat(
            [previous.inverse_squared_radii, support.inverse_squared_radii]
        )
        support.edges = _join_ranges(previous.edges, support.edges)
        support.limits = _join_ranges(previous.limits, support.limits)


def _fit_prototypes(support: Support, points: Tensor, unit_indices: Tensor) -> None:
    """Choose radii within which nearly every point has a prototype from another unit."""
    if len(unit_indices.unique()) == 1:
        unit_indices = torch.arange(len(points))
    support.prototypes = points[:PROTOTYPE_COUNT].clone()
    squared_distances = compute_squared_distances(points, support.prototypes)
    is_same_unit = unit_indices[:, None] == unit_indices[:PROTOTYPE_COUNT]
    squared_distances = squared_distances.masked_fill(is_same_unit, torch.inf)

    neighbour_count = min(NEIGHBOUR_COUNT, 1 + len(support.prototypes) // NEIGHBOUR_COUNT)
    nearest = squared_distances[:PROTOTYPE_COUNT].topk(neighbour_count, largest=False).values
    radii = nearest.sqrt().nan_to_num(posinf=torch.nan).nanmean(1)
    radii = (radii / radii.nanmedian()).nan_to_num(1).clamp(*RELATIVE_RADIUS_RANGE)
    relative_distances = (squared_distances.sqrt() / radii).amin(1)
    margin = RADIUS_MARGIN * (1 + SMALL_SAMPLE_MARGIN / len(unit_indices.unique()))
    radius = margin * relative_distances.nan_to_num(posinf=0).quantile(FAMILIAR_QUANTILE)
    # Repeated frames would give a radius of 0, which is below the rounding error of a distance.
    radius = radius.maximum(0.1 * points.var(0).sum().sqrt()).clamp(min=1e-3)
    support.inverse_squared_radii = (radius * radii) ** -2


def _fit_level(support: Support, frames: Tensor, previous: Support | None) -> None:
    support.frame_centre = frames.median(0).values
    deviations = (frames - support.frame_centre).abs().median(0).values
    support.frame_gain = (1 / (LEVEL_CLIP_DEVIATIONS * deviations)).nan_to_num(posinf=0)
    if previous is not None:
        support.frame_centre = previous.frame_centre
        support.frame_gain = previous.frame_gain
    levels = support.compute_level(frames)[:, 0]
    low, median, high = levels.quantile(
        torch.tensor([1 - FAMILIAR_QUANTILE, 0.5, FAMILIAR_QUANTILE])
    )
    margin = LEVEL_MARGIN * (1 + SMALL_SAMPLE_MARGIN / len(frames))
    limits = median + margin * (torch.stack([low, high]) - median)
    if previous is not None:
        factor, offset = previous.level_transform
        limits = _join_ranges(limits, (torch.tensor([-1.0, 1.0]) - offset) / factor)
    half_width = (limits.diff()[0] / 2).clamp(min=MIN_LEVEL_HALF_WIDTH)
    support.level_transform = torch.stack([1 / half_width, -limits.mean() / half_width])


def _fit_range(support: Support, rows: OrdinaryRows, space: TargetSpace, margin: float) -> None:
    """Set the edges and the limits beyond nearly all ordinary posteriors.

    A side has a limit only if the targets reach its bound, so that its end is known. A forward
    model's rare, unrealistic frames have wild means, so only pairs move an edge if there are any.
    """
    signs = torch.tensor([[-1.0], [1.0]])
    extremes = (signs[:, None] * rows.targets).nan_to_num(-torch.inf).amax(1)
    spans = extremes.sum(0)
    level = 1 - MAX_BEYOND_FRACTION / extremes.numel()
    signed_means = signs[:, None] * rows.mean
    mask = rows.is_recorded | ~rows.is_recorded.any()
    usual_extremes = (signed_means - rows.scale)[:, mask].nanquantile(level, dim=1)
    limits = signed_means.nanquantile(level, dim=1)
    limits = limits.maximum(signed_means[:, mask].nanquantile(level, dim=1))
    limits = limits + margin * spans
    if rows.is_recorded.all():  # the network has memorised these rows, and overshoots new ones more
        limits += MEMORISED_LIMIT_MARGIN * rows.scale.median(0).values
    reaches_bound = signs * torch.tensor(space.bounds) - extremes < MAX_BOUND_GAP * spans

    is_checked = (spans > 0) & (len(space) <= MAX_RANGE_TARGET_COUNT)
    is_checked[list(space.circular_indices)] = False
    edges = extremes.maximum(usual_extremes) + margin * spans
    support.edges = signs * edges.where(is_checked, NO_LIMIT)
    support.limits = signs * limits.where(is_checked & reaches_bound, NO_LIMIT)


def _join_ranges(first: Tensor, second: Tensor) -> Tensor:
    return torch.stack([first[0].minimum(second[0]), first[1].maximum(second[1])])
