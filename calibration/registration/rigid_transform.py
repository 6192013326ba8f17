"""The position and orientation of a sensor in the coordinates of a motion capture or a rig."""

from typing import NamedTuple

import numpy as np

MAX_IDENTITY_ERROR_RATIO = 2.0  # the identity's RMS error, divided by the best transform's


class RigidTransform(NamedTuple):
    """A sensor's pose in the capture's coordinates. The default is the identity.

    Attributes:
        position: The sensor's origin, shape (3,).
        rotation: A matrix whose columns are the sensor's axes, shape (3, 3).
    """

    position: np.ndarray = np.zeros(3)
    rotation: np.ndarray = np.eye(3)

    @classmethod
    def from_quaternion(cls, position: np.ndarray, quaternion: np.ndarray) -> "RigidTransform":
        """Build a transform from a `quaternion` of any norm, in Motive's order: x, y, z, w."""
        *vector_part, scalar_part = quaternion / np.linalg.norm(quaternion)
        cross_matrix = np.cross(np.eye(3), vector_part)
        rotation = np.eye(3) + 2 * scalar_part * cross_matrix + 2 * cross_matrix @ cross_matrix
        return cls(position, rotation)

    def compute_quaternion(self) -> np.ndarray:
        """Return the unit quaternion [x, y, z, w] of `rotation`, with w >= 0."""
        rotation = self.rotation
        trace = rotation.trace()
        outer_product = np.empty((4, 4))  # 4 q qᵀ
        outer_product[:3, :3] = rotation + rotation.T + (1 - trace) * np.eye(3)
        outer_product[3] = [*(rotation - rotation.T)[[2, 0, 1], [1, 2, 0]], 1 + trace]
        outer_product[:, 3] = outer_product[3]
        row = outer_product[outer_product.diagonal().argmax()]
        return row / np.copysign(np.linalg.norm(row), row[3])

    def relative_to(self, reference: "RigidTransform") -> "RigidTransform":
        """Return this pose in the coordinates of the sensor at `reference`."""
        return RigidTransform(
            reference.to_sensor(self.position), reference.rotation.T @ self.rotation
        )

    def to_sensor(self, points: np.ndarray) -> np.ndarray:
        """Convert `points` (..., 3) from the capture's coordinates to the sensor's."""
        return (points - self.position) @ self.rotation

    def compute_rms_error(self, capture_points: np.ndarray, sensor_points: np.ndarray) -> float:
        """Return the RMS distance of the converted `capture_points` from `sensor_points` (N, 3)."""
        residuals = self.to_sensor(capture_points) - sensor_points
        return float(np.sqrt(np.square(residuals).sum(1).mean()))


def estimate_rigid_transform(
    capture_points: np.ndarray, sensor_points: np.ndarray
) -> RigidTransform:
    """Fit a transform to the same points (N, 3) in both coordinate systems (Kabsch, 1976).

    `sensor_points` are noisy estimates, so the result is the identity if that fits nearly as well:
    the capture is then probably in the sensor's coordinates already.
    """
    capture_centroid = capture_points.mean(0)
    sensor_centroid = sensor_points.mean(0)
    cross_covariance = (capture_points - capture_centroid).T @ (sensor_points - sensor_centroid)
    left_vectors, _, right_vectors = np.linalg.svd(cross_covariance)
    handedness = np.linalg.det(left_vectors @ right_vectors)  # -1 for a reflection
    rotation = (left_vectors * [1, 1, handedness]) @ right_vectors
    fitted = RigidTransform(capture_centroid - rotation @ sensor_centroid, rotation)

    identity = RigidTransform()
    identity_error = identity.compute_rms_error(capture_points, sensor_points)
    fitted_error = fitted.compute_rms_error(capture_points, sensor_points)
    if identity_error < MAX_IDENTITY_ERROR_RATIO * fitted_error:
        return identity
    return fitted
