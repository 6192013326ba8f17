"""The hyperparameters that define a network's structure. This module does not import torch."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The structure of a network. A model file stores these fields by name.

    Attributes:
        width: The size of the hidden state.
        depth: The number of residual blocks, not counting those that read earlier frames.
        dropout: The dropout probability during training.
        context_size: The size of the context vector that conditions the density.
        component_count: The number of Gaussian mixture components. With 0, the density is a VAE.
        likelihood_width: The hidden size of the likelihood network, which scores novelty.
        has_linear_baseline: Whether the network only corrects a linear regression.
        validates_on_mean: Whether early stopping uses the error of the mean, not the density.
        crop_box: The rows and columns of a frame that a classifier reads. Empty for no crop.
        averages_channels: Whether a classifier reads only the mean of a frame's images.
        encoder: "dense" or "convolutional".
        decoder: The name of the decoder, or "" for the default one of the task.
        noise_std: The noise level of unlabelled frames, or None to learn it.
        has_covariance_head: Whether the network also predicts the posterior covariance.
        truncates_mode: Whether the pose that scores novelty is truncated like a sample.
        row_embedding_size: The size of the encoding of each row of a grid of features.
        derived_weights: The weight in the loss of the log RMS error of each leading derived value.
        status_weight: The weight in a recurrent model's loss of presence and anomalies.
        missed_target_cost: That loss's cost of a missed target, relative to a false alarm.
        baselines: The members of the `Ensemble` that the network's mean is blended with.
        input_indices: The features that the trunk reads. Empty for all of them.
        scene_labels: What the scene classifier of the `StatusHead` detects. Empty if it has none.
        has_support: Whether the `StatusHead` has a `Support`.
        status_residual_count: How many of the likelihood's residuals its scene classifier reads.
    """

    width: int = 128
    depth: int = 1
    dropout: float = 0.0
    context_size: int = 64
    component_count: int = 0
    likelihood_width: int = 48
    has_linear_baseline: bool = False
    validates_on_mean: bool = False
    crop_box: tuple[int, ...] = ()
    averages_channels: bool = False
    encoder: str = "dense"
    decoder: str = ""
    noise_std: float | None = None
    has_covariance_head: bool = False
    truncates_mode: bool = False
    row_embedding_size: int = 64
    derived_weights: tuple[float, ...] = ()
    status_weight: float = 1.2
    missed_target_cost: float = 4.0
    baselines: tuple[str, ...] = ()
    input_indices: tuple[int, ...] = ()
    scene_labels: tuple[str, ...] = ()
    has_support: bool = False
    status_residual_count: int = 0
