"""Finding the few features whose relation to the targets holds in a new group.

Given many features, a network can identify each training group, such as a room by its echoes, and
then ignores a feature that is ambiguous but holds everywhere. Both are compared by their
information: the mean log ratio of a smoothed posterior to the prior, at each true target.
"""

import math

import torch
from torch import Tensor

from vlip.models.data.pairs import Pairs
from vlip.models.networks.estimators.inverse_model import InverseModel
from vlip.models.training.selection.labelled_rows import MIN_ROW_COUNT, LabelledRows

MAX_TARGET_COUNT = 8
MAX_FEATURE_COUNT = 1024
MIN_FEATURE_COUNT = 8
MAX_CENTRE_COUNT = 1500
MAX_QUERY_COUNT = 300
SAMPLE_COUNT = 256
SAMPLE_SCALES = (1, 2, 4)  # calibration would widen an overconfident posterior
TARGET_BANDWIDTH = 0.2  # in standard deviations, or in radians
PRIOR_WEIGHT = 0.02  # in each posterior, so that one miss has a bounded cost
RANK_BANDWIDTHS = (0.03, 0.05, 0.08)  # for one, two and three features
MIN_FEATURE_GAIN = 0.1  # nats, for each selected feature
MIN_GAIN = 0.25  # nats for each target, over the network that reads every feature
# A network with this information on every target, in nats, is near the limit that the bandwidth
# sets, so the search is skipped.
SUFFICIENT_INFORMATION = 0.8


@torch.no_grad()
def measure_information(network: InverseModel, training: Pairs, held_out: Pairs) -> Tensor:
    """Return the information (D,) of the network's posterior about the `held_out` targets."""
    rows = _read_rows(network, held_out, MAX_QUERY_COUNT)
    is_labelled = rows.labelled_mask
    targets = network.target_transform(rows.batch.targets)[is_labelled]
    training_targets = _get_targets(network, _read_rows(network, training, MAX_CENTRE_COUNT))
    prior = _compute_target_kernel(network, targets[:, None] - training_targets).mean(1)

    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(len(is_labelled), network.noise_size, SAMPLE_COUNT, generator=generator)
    summary = network.summarise_batch(rows.batch)
    scores = []
    for scale in SAMPLE_SCALES:
        scaled_summary = summary._replace(log_scale=summary.log_scale + math.log(scale))
        samples = network.target_transform(network.sample(scaled_summary, noise).mT)[is_labelled]
        posterior = _compute_target_kernel(network, targets[:, None] - samples).mean(1)
        scores.append(_compute_information(posterior, prior))
    return torch.stack(scores).amax(0)


@torch.no_grad()
def select_inputs(network: InverseModel, training: Pairs, held_out: Pairs) -> tuple[int, ...]:
    """Return the indices of a few features that promise more than `network` gives, or else ()."""
    feature_count = network.front_end.feature_count
    if len(network.spec.space) > MAX_TARGET_COUNT:
        return ()
    if not MIN_FEATURE_COUNT <= feature_count <= MAX_FEATURE_COUNT:
        return ()
    network_information = measure_information(network, training, held_out)
    if not network_information.min() < SUFFICIENT_INFORMATION:
        return ()

    rows = _read_rows(network, training, MAX_CENTRE_COUNT)
    assert rows.pairs.group_ids is not None
    group_ids = rows.pairs.group_ids[rows.pairs.row_indices][rows.labelled_mask.numpy()]
    queries = slice(None, None, math.ceil(max(len(group_ids), 1) / MAX_QUERY_COUNT))
    is_other_group = torch.tensor(group_ids[queries, None] != group_ids)
    if len(group_ids) < MIN_ROW_COUNT or not is_other_group.any(1).all():
        return ()
    features = rows.inputs[rows.labelled_mask, :feature_count].T.contiguous()
    ranks = torch.searchsorted(features.sort().values, features) / features.shape[1]
    targets = _get_targets(network, rows)
    kernels = _compute_target_kernel(network, targets[queries, None] - targets)

    results = [
        _search_features(ranks, queries, is_other_group, kernel) for kernel in kernels.unbind(2)
    ]
    gains = torch.tensor([information for information, _ in results]) - network_information
    if gains.mean() < MIN_GAIN:
        return ()
    return tuple(sorted({index for _, indices in results for index in indices}))


def _search_features(
    ranks: Tensor, queries: slice, is_other_group: Tensor, target_kernel: Tensor
) -> tuple[float, list[int]]:
    """Add features greedily to a kernel estimate of one target's posterior, from other groups.

    Args:
        ranks: Each feature's rank in each of N rows, from 0 to 1, shape (F, N).
        queries: The Q rows that are scored.
        is_other_group: Shape (Q, N).
        target_kernel: The kernel between the rows' targets, shape (Q, N).

    Returns:
        The information of the selected features, and their indices.
    """
    mask = is_other_group.float()
    prior = (target_kernel * mask).sum(1) / mask.sum(1)
    squared_distances = torch.zeros_like(mask)
    best_information = 0.0
    indices = []
    for bandwidth in RANK_BANDWIDTHS:
        scores = []
        for values in ranks:
            distances = squared_distances + (values[queries, None] - values).square_()
            weights = distances.mul_(-0.5 / bandwidth**2).clamp_(min=-50).exp_().mul_(mask)
            posterior = ((weights * target_kernel).sum(1) + prior) / (weights.sum(1) + 1)
            scores.append(_compute_information(posterior, prior))
        information, index = torch.stack(scores).max(0)
        if information < best_information + MIN_FEATURE_GAIN:
            break
        best_information = float(information)
        indices.append(int(index))
        squared_distances += (ranks[index, queries, None] - ranks[index]).square()
    return best_information, indices


def _read_rows(network: InverseModel, pairs: Pairs, row_count: int) -> LabelledRows:
    is_series = network.spec.history_length > 1
    return LabelledRows.read(network, pairs.sample_subset(row_count, not is_series))


def _get_targets(network: InverseModel, rows: LabelledRows) -> Tensor:
    return network.target_transform(rows.batch.targets)[rows.labelled_mask]


def _compute_target_kernel(network: InverseModel, differences: Tensor) -> Tensor:
    """Return a Gaussian kernel of the `differences` (..., D) between standardised targets."""
    wrapped = (differences + math.pi) % (2 * math.pi) - math.pi
    differences = wrapped.where(network.target_transform.is_circular, differences)
    return (-0.5 * (differences / TARGET_BANDWIDTH).square()).clamp(min=-50).exp()


def _compute_information(posterior: Tensor, prior: Tensor) -> Tensor:
    """Return the mean log ratio over the rows. A target that no training row is near counts 0."""
    ratio = (posterior + PRIOR_WEIGHT * prior.mean(0)) / (prior + PRIOR_WEIGHT * prior.mean(0))
    return ratio.log().mean(0)
