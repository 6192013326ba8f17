"""Adding the verdicts of a `SceneClassifier` and a `Support` to a network's scores."""

import torch
from torch import Tensor, nn

from vlip.models.core.problem import OUT_OF_RANGE, PRESENT, ModelSpec
from vlip.models.core.scores import Scores
from vlip.models.core.task import Task
from vlip.models.networks.config import Architecture
from vlip.models.networks.encoders.front_end import FrontEnd
from vlip.models.networks.status.scene_classifier import SceneClassifier
from vlip.models.networks.status.support import Support

MAX_POSE_SIZE = 16  # a larger pose is no input of the classifier
SCENE_CLASSIFIER_WIDTH = 64


class StatusHead(nn.Module):
    """Reads a frame's features and its posterior. It is fitted last, so it costs no accuracy.

    Attributes:
        anomalies: The anomalies that it detects, in the order of their logits.
    """

    def __init__(self, spec: ModelSpec, architecture: Architecture, front_end: FrontEnd) -> None:
        super().__init__()
        self.scene_labels = architecture.scene_labels
        self.target_count = len(spec.space)
        pose_size = len(spec.space.pose_space)
        pose_start = self.target_count if spec.task is Task.SILHOUETTE else 0
        pose_size = pose_size if pose_size <= MAX_POSE_SIZE else 0
        self.pose_slice = slice(pose_start, pose_start + pose_size)

        self.residual_count = architecture.status_residual_count
        self.classifier: SceneClassifier | None = None
        if self.scene_labels:
            input_size = front_end.feature_count + front_end.status_feature_count + 2 * pose_size
            input_size += self.residual_count
            label_count = len(self.scene_labels)
            self.classifier = SceneClassifier(input_size, SCENE_CLASSIFIER_WIDTH, label_count)
        self.support = Support() if architecture.has_support else None
        anomalies = [label for label in self.scene_labels if label != PRESENT]
        if self.support is not None:
            anomalies.append(OUT_OF_RANGE)
        self.anomalies = tuple(dict.fromkeys(anomalies))

    def build_inputs(
        self,
        features: Tensor,
        status_features: Tensor | None,
        scores: Scores[Tensor],
        residuals: Tensor | None,
    ) -> Tensor:
        """Return the classifier's inputs for N rows."""
        columns = [features] if status_features is None else [features, status_features]
        if self.pose_slice.stop > self.pose_slice.start:
            columns += [scores.mean[:, self.pose_slice], scores.scale[:, self.pose_slice].log()]
        if self.residual_count:
            assert residuals is not None
            columns.append(residuals)
        return torch.cat(columns, 1)

    def forward(
        self,
        frames: Tensor,
        features: Tensor,
        status_features: Tensor | None,
        scores: Scores[Tensor],
        unclipped_mean: Tensor,
        residuals: Tensor | None,
    ) -> Scores[Tensor]:
        """Return `scores` with the head's presence, anomalies and novelty."""
        logits = {}
        if self.classifier is not None:
            outputs = self.classifier(
                self.build_inputs(features, status_features, scores, residuals)
            )
            logits = dict(zip(self.scene_labels, outputs.split(1, 1), strict=True))
        residual_score = scores.residual_score
        if self.support is not None:
            residual_score = residual_score + self.support.compute_novelty(frames, features)
            range_logit = self.support.compute_range_logit(
                unclipped_mean, scores.scale[:, : self.target_count]
            )
            logits[OUT_OF_RANGE] = range_logit.maximum(logits.get(OUT_OF_RANGE, range_logit))
        anomaly_logits = [logits[name] for name in self.anomalies]
        return scores._replace(
            presence_logit=logits.get(PRESENT, scores.presence_logit),
            residual_score=residual_score,
            anomaly_logits=torch.cat(anomaly_logits, 1) if anomaly_logits else None,
        )
