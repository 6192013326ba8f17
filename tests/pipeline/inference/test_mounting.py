"""Converting answers to a rig's frame, against SciPy's rotations and the simulators' truth."""

import copy
import math

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from vlip.calibration.registration.rigid_transform import RigidTransform
from vlip.drivers.messages import Frame
from vlip.models.core.spaces import TargetSpace
from vlip.pipeline.api import simulate
from vlip.pipeline.backends import ExecutorSpec
from vlip.pipeline.inference.model_selection import choose_model
from vlip.pipeline.inference.mounting.angles import rotate_euler_half_widths
from vlip.pipeline.inference.mounting.mount import Mount
from vlip.pipeline.inference.mounting.space_transform import SpaceTransform
from vlip.pipeline.inference.nodes import open_node
from vlip.pipeline.inference.payloads import build_pose_payload, build_uncertainty_payload

POSITION = np.array([0.3, -0.2, 1.0])
ROTATION = Rotation.from_euler("xyz", [25, -30, 70], degrees=True)
SENSOR_POSE = RigidTransform(POSITION, ROTATION.as_matrix())
ANGLE_NAMES = ("palm_yaw", "palm_pitch", "palm_roll")


def build_space(names, units):
    size = len(names)
    return TargetSpace(names, units, (-math.inf,) * size, (math.inf,) * size, (size,))


def infer_payloads(model, frames):
    """Return the `pose` and `uncertainty` payloads of each frame, in the sensor's frame."""
    node = open_node("cpu", ExecutorSpec(model))
    payloads = []
    for seq, data in enumerate(frames):
        node(Frame(seq, 0, data, 0, source_time=seq / model.spec.frame_spec.rate_hz))
        uncertainty = copy.deepcopy(build_uncertainty_payload(node, None))
        payloads.append((build_pose_payload(node), uncertainty))
    return payloads


def transform_payloads(mount, payloads):
    pose, uncertainty = copy.deepcopy(payloads)
    mount.transform_pose(pose)
    mount.transform_uncertainty(uncertainty)
    return pose, uncertainty


@pytest.fixture(scope="module")
def hand_payloads(soli_model, soli_recording):
    return infer_payloads(soli_model, soli_recording["frames"][:30])[-1]


def test_quaternion_matches_scipy():
    half_turns = Rotation.from_rotvec(np.pi * np.eye(3))
    for rotation in (*Rotation.random(20, rng=0), *half_turns):
        quaternion = RigidTransform(POSITION, rotation.as_matrix()).compute_quaternion()
        assert Rotation.from_quat(quaternion).approx_equal(rotation)


def test_hand_is_moved_rigidly(soli_model, hand_payloads):
    sensor_pose, sensor_uncertainty = hand_payloads
    pose, uncertainty = transform_payloads(Mount(SENSOR_POSE, soli_model.spec), hand_payloads)
    for key, offset in (("value", POSITION), ("steady", POSITION), ("velocity", 0)):
        expected = ROTATION.apply(np.reshape(sensor_pose[key], (-1, 3))) + offset
        np.testing.assert_allclose(pose[key], expected.ravel(), atol=1e-9)
    matrix = np.kron(np.eye(7), ROTATION.as_matrix())
    expected_covariance = matrix @ sensor_uncertainty["covariance"] @ matrix.T
    np.testing.assert_allclose(uncertainty["covariance"], expected_covariance, atol=1e-9)
    np.testing.assert_allclose(uncertainty["std"], expected_covariance.diagonal() ** 0.5)
    expected_rotation = ROTATION * Rotation.from_quat(sensor_pose["orientation"])
    assert Rotation.from_quat(pose["orientation"]).approx_equal(expected_rotation)
    angles = [pose["derived"][name] for name in ANGLE_NAMES]
    np.testing.assert_allclose(angles, expected_rotation.as_euler("ZXY"))
    assert pose["derived"]["pinch_distance"] == sensor_pose["derived"]["pinch_distance"]


def test_quarter_turn_exchanges_intervals(soli_model, hand_payloads):
    quarter_turn = RigidTransform.from_quaternion(np.zeros(3), np.array([1, 0, 0, 1]))
    _, uncertainty = transform_payloads(Mount(quarter_turn, soli_model.spec), hand_payloads)
    for prefix in ("", "velocity_"):
        x, y, _ = hand_payloads[1][f"{prefix}lower"][-3:]
        z = hand_payloads[1][f"{prefix}upper"][-1]
        np.testing.assert_allclose(uncertainty[f"{prefix}lower"][-3:], [x, -z, y], atol=1e-6)


def test_rotated_intervals_cover_correlated_errors(soli_model, hand_payloads):
    pose, uncertainty = copy.deepcopy(hand_payloads)
    point_covariance = 1e-6 * np.array([[25, 14, 0], [14, 9, 0], [0, 0, 1]])
    covariance = np.kron(np.eye(7), point_covariance)
    std = covariance.diagonal() ** 0.5
    mean = np.array(pose["value"])
    uncertainty |= {
        "covariance": covariance,
        "std": std.tolist(),
        "lower": (mean - 1.645 * std).tolist(),
        "upper": (mean + 1.645 * std).tolist(),
    }
    _, uncertainty = transform_payloads(Mount(SENSOR_POSE, soli_model.spec), (pose, uncertainty))
    points = np.random.default_rng(0).multivariate_normal(mean[-3:], point_covariance, 20_000)
    points = ROTATION.apply(points) + POSITION
    is_covered = (uncertainty["lower"][-3:] < points) & (points < uncertainty["upper"][-3:])
    np.testing.assert_allclose(is_covered.mean(axis=0), 0.9, atol=0.01)


def test_euler_half_widths_match_rotated_samples():
    angles = np.array([0.3, 0.2, -0.4])
    std = np.array([0.03, 0.01, 0.02])
    samples = np.random.default_rng(0).normal(angles, std, (20_000, 3))
    rig_samples = (ROTATION * Rotation.from_euler("ZXY", samples)).as_euler("ZXY")
    rig_std = rotate_euler_half_widths(ROTATION.as_matrix(), std, angles, rig_samples.mean(axis=0))
    np.testing.assert_allclose(rig_std, rig_samples.std(axis=0), rtol=0.03)


def convert_fingers(poses):
    turns = Rotation.from_euler("ZX", np.column_stack([poses[:, 4], -poses[:, 3]]))
    x, y, z = (ROTATION * turns).apply([0, 1, 0]).T
    points = ROTATION.apply(poses[:, :3]) + POSITION
    return np.column_stack([points, -np.arcsin(z), np.arctan2(-x, y)])


def convert_planes(poses):
    """Move three points of each plane, and solve for the plane through them."""
    results = []
    for distance, *tilts in poses.astype(float):
        heights = distance + np.array([0, *np.tan(tilts)])
        x, y, z = (ROTATION.apply(np.column_stack([[0, 1, 0], [0, 0, 1], heights])) + POSITION).T
        intercept, *slopes = np.linalg.solve(np.column_stack([np.ones(3), x, y]), z)
        results.append([intercept, *np.arctan(slopes)])
    return np.array(results)


@pytest.mark.parametrize(
    ("sensor", "convert_poses"), [("capacitive", convert_fingers), ("tmf8820", convert_planes)]
)
def test_angles_of_built_in_sensors_stay_calibrated(sensor, convert_poses):
    model = choose_model(sensor, None, None, None)
    pairs = simulate(500, sensor=sensor, seed=1, workers=0)
    mount = Mount(SENSOR_POSE, model.spec)
    expected_truths = convert_poses(pairs["targets"])
    samples = {"data": pairs["targets"], "multimodal": None}
    mount.transform_samples(samples)
    np.testing.assert_allclose(samples["data"], expected_truths, rtol=1e-3, atol=1e-4)
    is_covered = []
    for payloads, truth in zip(
        infer_payloads(model, pairs["frames"]), expected_truths, strict=True
    ):
        if payloads[0]["status"] == "ok":
            pose, uncertainty = transform_payloads(mount, payloads)
            truth = pose["value"] + model.spec.space.compute_difference(
                truth, np.array(pose["value"])
            )
            is_covered.append((uncertainty["lower"] <= truth) & (truth <= uncertainty["upper"]))
    np.testing.assert_allclose(np.mean(is_covered, axis=0), 0.9, atol=0.06)


def test_units_decide_what_is_translated():
    names = ("Tip_X", "Tip_Y", "Tip_Z", "force.x", "force.y", "force.z", "pressure")
    space = build_space(names, ("mm", "mm", "cm", "N", "N", "N", "Pa"))
    transform = SpaceTransform(space, SENSOR_POSE, is_built_in=False)
    tip_m = ROTATION.apply([0.01, 0.02, 0.3]) + POSITION
    expected = [*(tip_m * [1e3, 1e3, 1e2]), *ROTATION.apply([1, 2, 3]), 7]
    np.testing.assert_allclose(transform.transform_labels([10, 20, 30, 1, 2, 3, 7]), expected)
    assert transform.transform_labels([10, None, 30, 1, 2, 3, 7])[:3] == [None] * 3
    assert transform.unchanged_names == ["pressure"]


def test_planar_point_turns_about_z():
    pose = RigidTransform.from_quaternion(POSITION, np.array([0, 0, 1, 1]))
    transform = SpaceTransform(build_space(("x", "y"), ("m", "m")), pose, is_built_in=False)
    np.testing.assert_allclose(transform.transform_labels([1, 2]), [0.3 - 2, -0.2 + 1])


@pytest.mark.parametrize(
    ("space", "cause"),
    [
        (build_space(("x", "y"), ("m", "m")), "have no z"),
        (build_space(("a", "b"), ("m", "m")), "targets that form a point"),
        (build_space(("x", "y", "z"), ("m", "m", "N")), "convertible units"),
        (TargetSpace(("x", "y"), ("", ""), (0, 0), (1, 1), (2,), is_categorical=True), "classes"),
    ],
)
def test_targets_without_geometry_are_refused(space, cause):
    with pytest.raises(ValueError, match=cause):
        SpaceTransform(space, SENSOR_POSE, is_built_in=False)
