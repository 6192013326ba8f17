"""The region of features, and the range of targets, that a network was trained on."""

import torch
from torch import Tensor, nn

from vlip.models.networks.baselines.base import compute_squared_distances, resize_buffers_on_load

# The residual score that is added for each squared radius beyond the limit. The score of an
# ordinary frame is about 1.
NOVELTY_GAIN = 20.0
RANGE_LOGIT_GAIN = 4.0  # for each predicted scale beyond a limit
MAX_ABS_RANGE_LOGIT = 30.0


class Support(nn.Module):
    """Measures how far a frame is from the training frames, whatever their learned noise is.

    Attributes:
        projection: Shape (F, P), or empty if the features are few enough to use as they are.
        prototypes: Some projected training frames, shape (M, P).
        inverse_squared_radii: A frame is familiar within the radius of any prototype, shape (M,).
        edges: The lowest and the highest training value of each target, shape (2, D).
        limits: Values (2, D) beyond which a mean is out of range, however wide its scale is.
        frame_centre: The median of each of a frame's V real values, shape (V,).
        frame_gain: The inverse of the deviation at which each is clipped, shape (V,).
        level_transform: The factor and the offset (2,) that map a usual level to within ±1.
    """

    projection: Tensor
    prototypes: Tensor
    inverse_squared_radii: Tensor
    edges: Tensor
    limits: Tensor
    frame_centre: Tensor
    frame_gain: Tensor
    level_transform: Tensor

    def __init__(self) -> None:
        super().__init__()
        resize_buffers_on_load(self, "projection", "prototypes", "inverse_squared_radii")
        resize_buffers_on_load(self, "edges", "limits")
        resize_buffers_on_load(self, "frame_centre", "frame_gain", "level_transform")

    def project(self, features: Tensor) -> Tensor:
        """Map `features` (N, F) to the space (N, P) of the prototypes."""
        return features @ self.projection if self.projection.numel() else features

    def compute_level(self, frames: Tensor) -> Tensor:
        """Return the mean clipped deviation (N, 1) of real `frames` from the median frame.

        It follows a drift of the background, which a target's far larger changes would hide.
        """
        deviations = (
            frames.reshape(-1, len(self.frame_centre)) - self.frame_centre
        ) * self.frame_gain
        return deviations.clamp(-1.0, 1.0).mean(1, keepdim=True)

    def compute_novelty(self, frames: Tensor, features: Tensor) -> Tensor:
        """Return a term (N, 1) of the residual score, which is 0 for a familiar frame."""
        squared_distances = compute_squared_distances(self.project(features), self.prototypes)
        relative_distance = (squared_distances * self.inverse_squared_radii).amin(1, keepdim=True)
        level = self.compute_level(frames) * self.level_transform[:1] + self.level_transform[1:]
        return NOVELTY_GAIN * (relative_distance.maximum(level.square()) - 1).relu()

    def compute_excess(self, mean: Tensor, scale: Tensor) -> Tensor:
        """Return how far each mean (N, D) is below and above its range, (2, N, D) in scales.

        A mean is out of range one scale beyond an edge, or at a limit. A posterior that is piled
        against a bound has its unclipped mean beyond that of any ordinary one.
        """
        low = (self.edges[0] - scale).maximum(self.limits[0])
        high = (self.edges[1] + scale).minimum(self.limits[1])
        return torch.stack([low - mean, mean - high]) / scale

    def compute_range_logit(self, mean: Tensor, scale: Tensor) -> Tensor:
        """Return the log odds (N, 1) that a target is out of range."""
        excess = self.compute_excess(mean, scale).amax(0).amax(1, keepdim=True)
        logit = RANGE_LOGIT_GAIN * (excess - (excess < 0).float())
        return logit.clamp(-MAX_ABS_RANGE_LOGIT, MAX_ABS_RANGE_LOGIT)
