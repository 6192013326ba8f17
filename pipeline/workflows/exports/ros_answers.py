"""One stream's answers as ROS messages. `docs/ros.md` lists the topics."""

from collections.abc import Iterator

import numpy as np
from cyclonedds.idl import IdlStruct

from vlip.drivers.ros import interfaces as ros
from vlip.drivers.ros.conventions import TF_TOPIC, TOPIC_NAMESPACE
from vlip.drivers.ros.encoding import build_multi_array, build_point_cloud, build_transform
from vlip.pipeline.client.answer import Answer
from vlip.pipeline.workflows.exports import ros_geometry as geometry

IDENTITY_QUATERNION = (0.0, 0.0, 0.0, 1.0)
SENSOR_FRAME_SUFFIX = "link"
UNNAMED_POINT_TOKEN = "target"
MAX_POINT_TOPICS = 32  # further points are only in `value` and `samples`
MAX_MATRIX_TARGETS = 256  # with more, there is no `covariance`, and `samples` holds only points
CLOUD_FIELD_NAMES = ("x", "y", "z", "point")

type TopicContent = tuple[str, IdlStruct]


class AnswerEncoder:
    """Encodes the answers of one stream, which all have the targets of `first_answer`.

    Args:
        stream_token: The stream's name as a level of a ROS name.
        first_answer: Any answer of the stream, with or without a pose.
    """

    def __init__(self, stream_token: str, first_answer: Answer) -> None:
        self._targets = (first_answer.names, first_answer.units)
        self._stream_token = stream_token
        self._namespace = f"{TOPIC_NAMESPACE}/{stream_token}"
        self._names = first_answer.names
        self._scales = geometry.compute_si_scales(first_answer.units)
        self._is_classifier = first_answer.prediction_set is not None
        # A class may be called `x` or `y`.
        points = (
            {} if self._is_classifier else geometry.find_points(first_answer.stream, *self._targets)
        )
        self._position_jacobians = [
            geometry.build_position_jacobian(columns, self._scales) for columns in points.values()
        ]
        self._point_tokens: list[str] = []
        self._point_namespaces: list[list[str]] = []
        for name in list(points)[:MAX_POINT_TOPICS]:
            used_tokens = [SENSOR_FRAME_SUFFIX, *self._point_tokens]
            token = ros.build_name_token(name or UNNAMED_POINT_TOKEN, used_tokens)
            namespaces = [] if self._point_tokens else [self._namespace]
            if name:
                namespaces.append(f"{self._namespace}/{token}")
            self._point_tokens.append(token)
            self._point_namespaces.append(namespaces)

    def can_encode(self, answer: Answer) -> bool:
        """Return whether `answer` has the same targets. Only one with a pose shows a classifier."""
        is_new_classifier = answer.prediction_set is not None and not self._is_classifier
        return (answer.names, answer.units) == self._targets and not is_new_classifier

    def iter_topic_types(self) -> Iterator[tuple[str, type[IdlStruct]]]:
        """Yield the main topics and their types, so that they can be listed before any pose."""
        for name in ("value", "lower", "upper"):
            yield f"{self._namespace}/{name}", ros.JointState
        for namespaces in self._point_namespaces:
            for namespace in namespaces:
                yield f"{namespace}/pose", ros.PoseWithCovarianceStamped
                yield f"{namespace}/twist", ros.TwistWithCovarianceStamped

    def encode_answer(self, answer: Answer, header: ros.Header) -> Iterator[TopicContent]:
        """Yield the messages that hold the values of `answer`, and none unless it is `ok`."""
        if not answer.ok or answer.value is None:
            return
        if self._point_tokens:
            yield from self._encode_points(answer, answer.value, header)
        for name, values, velocity in (
            ("value", answer.value, answer.velocity),
            ("lower", answer.lower, answer.velocity_lower),
            ("upper", answer.upper, answer.velocity_upper),
        ):
            positions = self._convert_to_si(values)
            state = ros.JointState(
                header, self._names, positions, self._convert_to_si(velocity), []
            )
            yield f"{self._namespace}/{name}", state
        if answer.covariance is not None and len(self._names) <= MAX_MATRIX_TARGETS:
            covariance = answer.covariance * np.outer(self._scales, self._scales)
            yield f"{self._namespace}/covariance", build_multi_array(covariance)
        if answer.derived:
            state = ros.JointState(header, [*answer.derived], [*answer.derived.values()], [], [])
            yield f"{self._namespace}/derived", state
        if answer.prediction_set is not None:
            yield f"{self._namespace}/class", ros.String(self._names[answer.value.argmax()])
            membership = answer.prediction_set.astype(float).tolist()
            state = ros.JointState(header, self._names, membership, [], [])
            yield f"{self._namespace}/prediction_set", state

    def encode_samples(self, answer: Answer | None, header: ros.Header) -> Iterator[TopicContent]:
        """Yield the samples as a cloud. It is empty, which clears a display, unless `ok`."""
        has_points = bool(self._position_jacobians)
        if not has_points and len(self._names) > MAX_MATRIX_TARGETS:
            return
        samples = np.empty((0, len(self._names)))
        if answer and answer.ok:
            samples = answer.get_pose_samples()
        if has_points:
            blocks = [
                np.column_stack([samples @ jacobian.T, np.full(len(samples), index)])
                for index, jacobian in enumerate(self._position_jacobians)
            ]
            cloud = build_point_cloud(header, CLOUD_FIELD_NAMES, np.concatenate(blocks))
        else:
            cloud = build_point_cloud(header, self._names, samples * self._scales)
        yield f"{self._namespace}/samples", cloud

    def _convert_to_si(self, values: np.ndarray | None) -> list[float]:
        return [] if values is None else (values * self._scales).tolist()

    def _encode_points(
        self, answer: Answer, value: np.ndarray, header: ros.Header
    ) -> Iterator[TopicContent]:
        """Only the main point, which is the first, has the answer's orientation."""
        velocity_covariance = geometry.compute_velocity_covariance(answer)
        covariance = answer.covariance
        if covariance is None:
            covariance = np.diag(np.square(np.asarray(answer.std)))
        transforms = []
        for index, token in enumerate(self._point_tokens):
            jacobian = np.zeros((6, len(self._names)))
            jacobian[:3] = self._position_jacobians[index]
            quaternion = IDENTITY_QUATERNION
            if index == 0 and answer.orientation is not None:
                jacobian[3:] = geometry.compute_rotation_jacobian(answer)
                orientation = answer.orientation.astype(float)
                quaternion = tuple(orientation / np.linalg.norm(orientation))
            axes = geometry.find_unmeasured_axes(answer, jacobian[3:])
            projection = axes @ axes.T
            position = (jacobian[:3] @ value).tolist()
            pose = ros.Pose(ros.Point(*position), ros.Quaternion(*quaternion))
            matrix = geometry.propagate_covariance(
                jacobian, covariance, geometry.UNMEASURED_ANGLE_VARIANCE * projection
            )
            contents: dict[str, IdlStruct] = {
                "pose": ros.PoseWithCovarianceStamped(
                    header, ros.PoseWithCovariance(pose, matrix.ravel().tolist())
                )
            }
            if answer.velocity is not None and velocity_covariance is not None:
                twist = _build_twist(jacobian, answer.velocity, velocity_covariance, projection)
                contents["twist"] = ros.TwistWithCovarianceStamped(header, twist)
            for namespace in self._point_namespaces[index]:
                for name, content in contents.items():
                    yield f"{namespace}/{name}", content
            child_frame_id = f"{self._stream_token}_{token}"
            transforms.append(build_transform(header, child_frame_id, position, quaternion))
        yield TF_TOPIC, ros.TFMessage(transforms)


def _build_twist(
    jacobian: np.ndarray, velocity: np.ndarray, covariance: np.ndarray, projection: np.ndarray
) -> ros.TwistWithCovariance:
    """`projection` (3, 3) projects onto the axes about which the rotation is unknown."""
    components = (jacobian @ velocity).tolist()
    twist = ros.Twist(ros.Vector3(*components[:3]), ros.Vector3(*components[3:]))
    matrix = geometry.propagate_covariance(
        jacobian, covariance, geometry.UNMEASURED_VARIANCE * projection
    )
    return ros.TwistWithCovariance(twist, matrix.ravel().tolist())
