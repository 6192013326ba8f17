"""Extremely randomised trees, which scikit-learn grows and the step walks level by level."""

from typing import override

import numpy as np
import torch
from torch import Tensor

from vlip.models.networks.baselines.base import Baseline, BaselinePrediction, TrainingSet

TREE_COUNT = 48
MAX_DEPTH = 14
MAX_ROW_COUNT = 4096
MAX_STORED_VALUE_COUNT = 1 << 20  # nodes × targets, in all trees
MAX_SPLIT_CANDIDATE_COUNT = 32
LEAF_MARKER = -1  # scikit-learn's index for the child of a leaf


class Trees(Baseline):
    """The nodes of all trees are in one table, in which a leaf is its own child."""

    roots: Tensor  # (1, trees)
    input_indices: Tensor  # (nodes,)
    thresholds: Tensor  # (nodes,)
    child_indices: Tensor  # (2 × nodes,); the left and then the right child of each
    values: Tensor  # (nodes, E)

    def __init__(self) -> None:
        super().__init__("roots", "input_indices", "thresholds", "child_indices", "values")

    @override
    def fit(self, data: TrainingSet) -> None:
        from sklearn.ensemble import ExtraTreesRegressor

        inputs = data.inputs[:MAX_ROW_COUNT].numpy()
        targets = data.targets[:MAX_ROW_COUNT].numpy()
        max_leaf_count = MAX_STORED_VALUE_COUNT // (2 * TREE_COUNT * targets.shape[1])
        forest = ExtraTreesRegressor(
            TREE_COUNT,
            max_depth=MAX_DEPTH,
            min_samples_leaf=max(2, len(inputs) // max(max_leaf_count, 1)),
            max_features=min(inputs.shape[1], MAX_SPLIT_CANDIDATE_COUNT),
            random_state=0,
        ).fit(inputs, targets[:, 0] if targets.shape[1] == 1 else targets)
        trees = [estimator.tree_ for estimator in forest.estimators_]
        roots = np.cumsum([0] + [tree.node_count for tree in trees[:-1]])
        child_indices = []
        for root, tree in zip(roots, trees, strict=True):
            children = np.column_stack([tree.children_left, tree.children_right])
            own_indices = np.arange(tree.node_count)[:, None]
            child_indices.append(root + np.where(children == LEAF_MARKER, own_indices, children))

        def join_arrays(arrays: list[np.ndarray], dtype: torch.dtype) -> Tensor:
            return torch.tensor(np.concatenate(arrays), dtype=dtype)

        self.roots = torch.tensor(roots)[None]
        self.input_indices = join_arrays([tree.feature.clip(0) for tree in trees], torch.int64)
        self.thresholds = join_arrays([tree.threshold for tree in trees], torch.float32)
        self.child_indices = join_arrays(child_indices, torch.int64).flatten()
        self.values = join_arrays([tree.value[..., 0] for tree in trees], torch.float32)

    @override
    def forward(self, inputs: Tensor) -> BaselinePrediction:
        nodes = self.roots.expand(inputs.shape[0], -1)
        for _ in range(MAX_DEPTH):
            is_right = inputs.gather(1, self.input_indices[nodes]) > self.thresholds[nodes]
            nodes = self.child_indices[2 * nodes + is_right.long()]
        return BaselinePrediction(self.values[nodes].mean(1))
