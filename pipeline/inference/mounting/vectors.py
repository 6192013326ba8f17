"""Converting a frame's pose, velocity and intervals to the rig's frame, in few NumPy calls.

After a pause between frames the caches are cold, and each kind of call costs more than its
arithmetic. So all vectors share one flat array, and no operation broadcasts.
"""

from collections.abc import Sequence

import numpy as np

from vlip.models.core.spaces import TargetSpace
from vlip.pipeline.inference.mounting.space_transform import SpaceTransform
from vlip.pipeline.inference.payloads import INTERVAL_KEYS_BY_VECTOR, Payload


class VectorTransform:
    """Converts the K vectors of D values that `keys` name in a `pose` payload, and their intervals.

    A vector's calibrated half-widths and the posterior's correlations form a covariance matrix.
    The new half-widths are the square roots of its diagonal, once it is rotated.
    """

    def __init__(self, transform: SpaceTransform, space: TargetSpace, keys: Sequence[str]) -> None:
        size = len(space)
        self._transform = transform
        self._size = size
        # Each vector's key, the keys of its interval, and its slice of the flat arrays.
        self._layout = [
            (key, *INTERVAL_KEYS_BY_VECTOR[key], slice(index * size, (index + 1) * size))
            for index, key in enumerate(keys)
        ]
        is_position = np.repeat([key != "velocity" for key in keys], size)
        self._offset = is_position * np.tile(transform.offset, len(keys))
        self._low, self._high = np.where(
            is_position, np.tile(transform.bounds, len(keys)), [[-np.inf], [np.inf]]
        )
        self._half_periods = space.periods / 2
        self._max_half_widths = np.where(is_position, np.tile(space.periods / 2, len(keys)), np.inf)
        self._jacobian = transform.matrix
        self._sensor_values = np.zeros(len(is_position))
        self._rig_values = np.zeros(len(is_position))
        self._rig_rows = self._rig_values.reshape(-1, size)

        # The variance of result i is the sum of J[i, j] J[i, k] a[j] a[k] C[j, k] over the pairs
        # j <= k that it depends on, where a is a vector's half-width over its standard deviation.
        dependencies = transform.dependencies
        self._pairs = np.nonzero(np.triu(dependencies.T @ dependencies))
        first_columns, second_columns = self._pairs
        row_starts = size * np.arange(len(keys))[:, None]
        self._first_indices = row_starts + first_columns
        self._second_indices = row_starts + second_columns
        self._covariance_indices = 0 * row_starts + first_columns * size + second_columns
        self._pair_counts = np.where(first_columns == second_columns, 1, 2)[:, None]
        self._pair_weights = self._compute_pair_weights()

    def transform_pose(self, payload: Payload) -> None:
        """Convert the vectors of a `pose` payload in place."""
        transform = self._transform
        values: list[float] = []
        for key, _, _, _ in self._layout:
            values += payload[key]
        self._sensor_values = np.fromiter(values, float, len(values))
        if transform.nonlinear:
            self._jacobian = transform.compute_jacobian(payload["value"])
        self._sensor_values.reshape(-1, self._size).dot(self._jacobian.T, self._rig_rows)
        self._rig_values += self._offset
        if transform.nonlinear:
            for (key, _, _, _), row in zip(self._layout, self._rig_rows, strict=True):
                if key != "velocity":
                    transform.write_nonlinear_values(payload[key], row)
        values = self._rig_values.tolist()
        for key, _, _, columns in self._layout:
            payload[key] = values[columns]

    def transform_uncertainty(self, payload: Payload) -> None:
        """Convert the intervals and the covariance for the last `transform_pose`, in place."""
        lower_ends: list[float] = []
        upper_ends: list[float] = []
        for _, lower_key, upper_key, _ in self._layout:
            lower_ends += payload[lower_key]
            upper_ends += payload[upper_key]
        values = lower_ends + upper_ends + payload["std"] * len(self._layout)
        lower, upper, std = np.fromiter(values, float, len(values)).reshape(3, -1)
        # An interval is symmetric, except where a bound has cut one side short.
        ratios = np.maximum(self._sensor_values - lower, upper - self._sensor_values) / std
        covariance = payload["covariance"].astype(float)
        products = ratios.take(self._first_indices) * ratios.take(self._second_indices)
        products *= covariance.take(self._covariance_indices)
        jacobian = self._jacobian
        covariance = jacobian.dot(covariance).dot(jacobian.T)
        is_nonlinear = self._transform.nonlinear is not None
        weights = self._compute_pair_weights() if is_nonlinear else self._pair_weights
        half_widths = np.sqrt(products.dot(weights).ravel())
        if is_nonlinear:  # an angle's derivative is unbounded at a pole
            half_widths = np.minimum(half_widths, self._max_half_widths)
            factors = np.minimum(self._half_periods / np.sqrt(covariance.diagonal()), 1)
            covariance *= factors * factors[:, None]
        lower_ends = np.maximum(self._rig_values - half_widths, self._low).tolist()
        upper_ends = np.minimum(self._rig_values + half_widths, self._high).tolist()
        for _, lower_key, upper_key, columns in self._layout:
            payload[lower_key] = lower_ends[columns]
            payload[upper_key] = upper_ends[columns]
        payload["std"] = np.sqrt(covariance.diagonal()).tolist()
        payload["covariance"] = covariance.astype(np.float32)

    def _compute_pair_weights(self) -> np.ndarray:
        """Return the weight (P, D) of each of the P pairs in each result's variance."""
        first_columns, second_columns = self._pairs
        return (
            self._pair_counts * self._jacobian.T[first_columns] * self._jacobian.T[second_columns]
        )
