"""The density of a frame's features given a pose. It scores novelty, and simulates features."""

import torch
from torch import Tensor, nn

from vlip.models.networks.layers import build_mlp

MAX_FACTOR_COUNT = 8
INITIAL_FACTOR_STD = 0.1
FACTOR_GAIN = 3
LOG_SCALE_RANGE = (-6, 4)


class Likelihood(nn.Module):
    """A Gaussian over F features, whose mean and scales depend on a pose (N, pose size).

    The correlations do not depend on the pose. Standardised errors are whitened by I − U Uᵀ, where
    U holds a few learned factors.
    """

    def __init__(self, pose_size: int, hidden_size: int, feature_count: int) -> None:
        super().__init__()
        self.moment_network = build_mlp(pose_size, hidden_size, 2 * feature_count)
        factor_count = min(MAX_FACTOR_COUNT, feature_count)
        self.low_rank_factors = nn.Parameter(
            INITIAL_FACTOR_STD * torch.randn(feature_count, factor_count)
        )

    def forward(self, features: Tensor, pose: Tensor) -> Tensor:
        """Return the residual score (N, 1), which is about 1 where `features` fit `pose`."""
        return self.compute_residuals(features, pose).square().mean(1, keepdim=True)

    def compute_residuals(self, features: Tensor, pose: Tensor) -> Tensor:
        """Return the errors (N, F) of `features`, which are standard normal if they fit `pose`."""
        whitened, _ = self._whiten_errors(features, pose)
        return whitened

    def compute_nll(self, features: Tensor, pose: Tensor) -> Tensor:
        """Return the negative log density (N,) per feature, without its constant term."""
        whitened, log_scale = self._whiten_errors(features, pose)
        log_determinant = torch.linalg.slogdet(self._compute_woodbury_matrix()).logabsdet
        log_determinant_per_feature = log_determinant / features.shape[1]
        return (0.5 * whitened.square() + log_scale).mean(1) - log_determinant_per_feature

    def sample(self, pose: Tensor, noise: Tensor) -> Tensor:
        """Map standard normal `noise` (N, F) to features (N, F)."""
        mean, log_scale = self._compute_moments(pose)
        factors = self._scale_factors()
        # The inverse of the whitening, by the Woodbury identity.
        correction = (
            noise @ factors @ torch.linalg.solve(self._compute_woodbury_matrix(), factors.T)
        )
        return mean + log_scale.exp() * (noise + correction)

    def _whiten_errors(self, features: Tensor, pose: Tensor) -> tuple[Tensor, Tensor]:
        """Return the whitened errors of `features`, and the log scales."""
        mean, log_scale = self._compute_moments(pose)
        errors = (features - mean) * (-log_scale).exp()
        factors = self._scale_factors()
        return torch.addmm(errors, errors @ factors, -factors.T), log_scale

    def _compute_moments(self, pose: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_scale = self.moment_network(pose).chunk(2, 1)
        return mean, log_scale.clamp(*LOG_SCALE_RANGE)

    def _scale_factors(self) -> Tensor:
        """Return U, scaled so that its norm does not grow with the number of features."""
        feature_count = len(self.low_rank_factors)
        return self.low_rank_factors * (FACTOR_GAIN / feature_count**0.5)

    def _compute_woodbury_matrix(self) -> Tensor:
        """Return I − Uᵀ U, which is small and has the determinant of I − U Uᵀ."""
        factors = self._scale_factors()
        return torch.eye(factors.shape[1], device=factors.device) - factors.T @ factors
