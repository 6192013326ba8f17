"""The fusion of M Gaussian posteriors over D values, whose errors are correlated.

A posterior's precision is that of its prior plus the information in its frames. The fusion counts
the prior once. With the correlation r between the streams' noise, it weights their information by
1 / (1 + (M - 1) r²): that is Bayes' rule for r = 0, and covariance intersection for r = 1. The
covariance is that of the result's error, so it holds for any such weight.
"""

import numpy as np


class PosteriorSet:
    """Splits each posterior into its prior and its information. Values should be near unit scale.

    Args:
        means: Shape (M, D).
        covariances: Shape (M, D, D).
        prior_means: Shape (M, D).
        prior_precisions: Shape (M, D, D). The fusion's prior is their average.
    """

    def __init__(
        self,
        means: np.ndarray,
        covariances: np.ndarray,
        prior_means: np.ndarray,
        prior_precisions: np.ndarray,
    ) -> None:
        self._covariances = covariances
        eigenvalues, eigenvectors = np.linalg.eigh(np.linalg.inv(covariances) - prior_precisions)
        # A posterior that is wider than its prior holds no information.
        root_eigenvalues = np.sqrt(np.maximum(eigenvalues, 0))
        self._information_roots = eigenvectors * root_eigenvalues[:, None] @ eigenvectors.mT
        informations = self._information_roots @ self._information_roots
        prior_vectors = np.matvec(prior_precisions, prior_means)
        vectors = np.matvec(informations + prior_precisions, means) - prior_vectors
        self._information = informations.sum(axis=0)
        self._information_vector = vectors.sum(axis=0)
        self._prior_precision = prior_precisions.mean(axis=0)
        self._prior_vector = prior_vectors.mean(axis=0)

    def compute_cross_variances(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the covariance (M, M, D) between two streams' errors in each value, in two parts.

        The first is due to the shared prior. The second is due to the noise, if r is 1.
        """
        covariances = self._covariances
        noise_gains = covariances @ self._information_roots
        return (
            np.vecdot((covariances @ self._prior_precision)[:, None], covariances),
            np.vecdot(noise_gains[:, None], noise_gains),
        )

    def fuse(self, correlation: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean (D,) and the covariance (D, D) of its error, for r = `correlation`."""
        weight = 1 / (1 + (len(self._covariances) - 1) * correlation**2)
        gain = np.linalg.inv(self._prior_precision + weight * self._information)
        root_sum = self._information_roots.sum(axis=0)
        noise = (1 - correlation) * self._information + correlation * root_sum @ root_sum
        mean = gain @ (self._prior_vector + weight * self._information_vector)
        return mean, gain @ (self._prior_precision + weight**2 * noise) @ gain


def compute_weights(stds: np.ndarray) -> np.ndarray:
    """Return inverse-variance weights for `stds` (M, ...), whose sum over the streams is 1."""
    weights = np.square(stds.min(axis=0) / stds)
    return weights / weights.sum(axis=0)


def compute_average_std(weights: np.ndarray, stds: np.ndarray, correlation: float) -> np.ndarray:
    """Return the standard deviation of a weighted average of M errors with `correlation`."""
    terms = weights * stds
    independent_variance = np.square(terms).sum(axis=0)
    dependent_variance = np.square(terms.sum(axis=0))
    return np.sqrt((1 - correlation) * independent_variance + correlation * dependent_variance)
