"""Random values that NumPy has no method for."""

import numpy as np
from numpy.random import Generator


def sample_log_uniform(rng: Generator, bounds: tuple[float, float], count: int) -> np.ndarray:
    """Sample `count` values between `bounds` whose logarithms are uniformly distributed."""
    return np.exp(rng.uniform(np.log(bounds[0]), np.log(bounds[1]), count))
