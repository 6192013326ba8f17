"""The inverse model of VItamin (Tonolini's thesis, section 4.3)."""

from typing import override

from torch import Tensor

from vlip.models.networks.densities.vitamin import VitaminContext, VitaminDensity
from vlip.models.networks.estimators.inverse_model import InverseModel, PosteriorSummary


class VitaminEstimator(InverseModel):
    """An inverse model whose density is over the standardised targets, and not their residuals."""

    @override
    def sample(self, summary: PosteriorSummary, noise: Tensor) -> Tensor:
        context = VitaminContext(
            summary.context, summary.mean, summary.log_scale, self.target_transform
        )
        return self.target_transform.destandardise(self.density.sample(context, noise))

    @override
    def _build_density(self) -> VitaminDensity:
        return VitaminDensity(self.spec.space, self.architecture.context_size)

    @override
    def compute_nll(self, standardised: Tensor, summary: PosteriorSummary) -> Tensor:
        # The mean and the scale have their own loss terms.
        context = VitaminContext(
            summary.context,
            summary.mean.detach(),
            summary.log_scale.detach(),
            self.target_transform,
        )
        return self.density.compute_nll(standardised, context)
