"""Maximum a posteriori (MAP) images under a learned prior (Duff et al., 2023).

The objective is the data term plus the prior's negative log likelihood. It is minimised over the
prior's latent and over the image, alternately.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from vlip.models.core.simulator import describe_exception
from vlip.models.deployment.model_file import Model
from vlip.models.export import rebuild_network
from vlip.models.networks.estimators.image import ImagePrior
from vlip.models.solvers.conjugate_gradient import (
    Objective,
    compute_value_and_gradient,
    minimise_conjugate_gradient,
)

Operator = Callable[[Tensor], Tensor]  # from images (N, height, width) to their measurements
PixelParameters = tuple[Tensor, Tensor, Tensor]  # the centre, log scale and neighbour weights

INITIAL_STEP_COUNT = 6  # on the data term alone
OUTER_ITERATION_COUNT = 4
LATENT_STEP_COUNT = 2  # in each outer iteration but the first
IMAGE_STEP_COUNT = 24  # in each outer iteration
BOUND_PENALTY_WEIGHT = 400.0  # of the squared distance by which a pixel exceeds its bounds
FINITE_DIFFERENCE_STEP = 0.1  # in standardised units


class MapReconstructor:
    """Reconstructs images from noisy measurements.

    The private methods take images as standardised columns, shape (pixels, N).

    Args:
        model: A model of the task `IMAGE_PRIOR`.
        operator: The measurement operator, which torch must be able to differentiate.
        noise_std: The standard deviation of the measurements' Gaussian noise.
        prior_weight: The weight of the prior, relative to the data term.
    """

    def __init__(
        self, model: Model, operator: Operator, noise_std: float, prior_weight: float
    ) -> None:
        prior = rebuild_network(model)
        assert isinstance(prior, ImagePrior)
        self._vae = prior.vae
        self._transform = prior.target_transform
        self._image_shape = model.spec.space.shape
        self._operator = operator
        self._noise_std = noise_std
        self._prior_weight = prior_weight

    @torch.no_grad()
    def __call__(self, frames: np.ndarray) -> np.ndarray:
        """Return the images (N, height, width) for N measurements, in which NaN is missing."""
        dtype = np.complex64 if frames.dtype.kind == "c" else np.float32
        measurements = torch.tensor(frames.astype(dtype))
        if measurements.isinf().any():
            raise ValueError("the frames hold an infinity; mark missing values with NaN")
        images = torch.zeros(math.prod(self._image_shape), len(frames))
        self._validate_operator(images, measurements)

        is_observed = ~measurements.isnan()
        data_term = partial(
            self._compute_data_term, measurements.nan_to_num(), is_observed / self._noise_std
        )
        # The first step is along the operator's adjoint.
        images = minimise_conjugate_gradient(data_term, images, INITIAL_STEP_COUNT)
        data_curvature = _estimate_curvature(data_term, images)
        for iteration in range(OUTER_ITERATION_COUNT):
            latent = self._vae.encode(images)[0].T
            if iteration > 0:
                latent_objective = partial(self._compute_latent_objective, images)
                latent = minimise_conjugate_gradient(latent_objective, latent, LATENT_STEP_COUNT)
            pixel_parameters = self._decode_latent(latent)
            centre, log_scale, _ = pixel_parameters
            if iteration == 0:
                images = centre
            preconditioner = 1 / (data_curvature + self._prior_weight * (-2 * log_scale).exp())
            image_objective = partial(self._compute_image_objective, data_term, pixel_parameters)
            images = minimise_conjugate_gradient(
                image_objective, images, IMAGE_STEP_COUNT, preconditioner
            )
        flat_images = self._transform.inverse_transform(images.T)
        return flat_images.reshape(-1, *self._image_shape).numpy()

    def _apply_operator(self, images: Tensor) -> Tensor:
        flat_images = images.T * self._transform.scale + self._transform.centre
        return self._operator(flat_images.reshape(-1, *self._image_shape))

    def _decode_latent(self, latent: Tensor) -> PixelParameters:
        return self._vae.compute_pixel_parameters(self._vae.decode(latent.T))

    def _compute_data_term(self, measurements: Tensor, weights: Tensor, images: Tensor) -> Tensor:
        """Return half the weighted squared residual, plus the penalty for exceeding the bounds."""
        residuals = (self._apply_operator(images) - measurements) * weights
        if residuals.is_complex():
            residuals = torch.view_as_real(residuals)
        low, high = self._transform(self._transform.bounds)[..., None]
        bound_violations = images - images.clamp(low, high)
        squared_error = residuals.reshape(len(residuals), -1).square().sum(1).float()
        return (squared_error + BOUND_PENALTY_WEIGHT * bound_violations.square().sum(0)) / 2

    def _compute_latent_objective(self, images: Tensor, latent: Tensor) -> Tensor:
        """Return the negative log of the joint density of `latent` and `images`."""
        pixel_parameters = self._decode_latent(latent)
        return latent.square().sum(0) / 2 - self._vae.log_prob(images, *pixel_parameters)

    def _compute_image_objective(
        self, data_term: Objective, pixel_parameters: PixelParameters, images: Tensor
    ) -> Tensor:
        data_value = data_term(images)
        return data_value - self._prior_weight * self._vae.log_prob(images, *pixel_parameters)

    def find_measurement_shape(self) -> tuple[int, ...]:
        """Return the shape of one image's measurement."""
        return tuple(self._probe_operator(torch.zeros(math.prod(self._image_shape), 1)).shape[1:])

    def _probe_operator(self, images: Tensor) -> Tensor:
        try:
            with torch.enable_grad():
                output = self._apply_operator(images.clone().requires_grad_())
        except Exception as error:
            raise ValueError(
                f"`operator=` raised {describe_exception(error)}; write it with torch operations"
            ) from error
        if not isinstance(output, Tensor):
            raise ValueError(f"`operator=` must return a torch tensor; got {type(output).__name__}")
        if not output.requires_grad:
            raise ValueError("`operator=` must be differentiable, but its result has no gradient")
        if not output.isfinite().all():
            raise ValueError("`operator=` must return finite values; got NaN or infinity")
        return output

    def _validate_operator(self, images: Tensor, measurements: Tensor) -> None:
        output = self._probe_operator(images)
        if output.shape != measurements.shape:
            raise ValueError(
                f"images of shape {self._image_shape} give measurements of shape "
                f"{tuple(output.shape[1:])}, but the frames are {tuple(measurements.shape[1:])}; "
                "pass the `operator=` that produced them"
            )


def _estimate_curvature(objective: Objective, point: Tensor) -> Tensor:
    """Return each column's mean of the Hessian's diagonal, (N,), by Hutchinson's estimator."""
    signs = torch.randn(len(point), 1, generator=torch.Generator().manual_seed(0)).sign()
    _, shifted_gradient = compute_value_and_gradient(
        objective, point + FINITE_DIFFERENCE_STEP * signs
    )
    _, gradient = compute_value_and_gradient(objective, point)
    hessian_product = (1 / FINITE_DIFFERENCE_STEP) * (shifted_gradient - gradient)
    return (hessian_product * signs).mean(0).abs()
