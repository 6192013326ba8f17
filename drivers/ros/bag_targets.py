"""A topic of a ROS bag as ground truth: poses, points, joint positions or a tf tree."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vlip.drivers.mocap.capture import POSE_SUFFIXES, MotionCapture
from vlip.drivers.mocap.tracks import build_track_arrays, format_labels
from vlip.drivers.ros.bag_topic import BagTopic, get_stamp_ns
from vlip.drivers.ros.conventions import STATIC_TF_TOPIC
from vlip.models.core.spaces import TargetSpace

logger = logging.getLogger(__name__)

TF_TYPE = "tf2_msgs/msg/TFMessage"
JOINT_STATE_TYPE = "sensor_msgs/msg/JointState"
# The prefixes of the position's fields, and of the quaternion's if there is one.
POSE_FIELDS_BY_TYPE = {
    "geometry_msgs/msg/Point": ("", None),
    "geometry_msgs/msg/PointStamped": ("point.", None),
    "geometry_msgs/msg/Pose": ("position.", "orientation."),
    "geometry_msgs/msg/PoseStamped": ("pose.position.", "pose.orientation."),
    "geometry_msgs/msg/PoseWithCovarianceStamped": (
        "pose.pose.position.",
        "pose.pose.orientation.",
    ),
    "geometry_msgs/msg/TransformStamped": ("transform.translation.", "transform.rotation."),
    "nav_msgs/msg/Odometry": ("pose.pose.position.", "pose.pose.orientation."),
    TF_TYPE: ("transform.translation.", "transform.rotation."),
}
TARGET_TYPES = (*POSE_FIELDS_BY_TYPE, JOINT_STATE_TYPE)
GENERIC_TOPIC_NAMES = ("pose", "point", "position", "transform", "odom", "odometry")
POSE_UNITS = ("m", "m", "m", "", "", "", "")


class _Sample(NamedTuple):
    """The values of one body or joint in one message, with both of its times in nanoseconds."""

    stamp_ns: int
    recorded_ns: int
    values: Sequence[float]


def read_topic_targets(topic: BagTopic) -> dict[str, np.ndarray]:
    """Return the arrays of a motion capture for `topic`, whose type is in `TARGET_TYPES`.

    The transforms of a tf topic are chained, with those of `/tf_static`, up to the tree's root.
    """
    samples_by_name: dict[str, list[_Sample]] = defaultdict(list)
    parent_by_name: dict[str, str] = {}
    for name, parent, sample in _iter_samples(topic):
        if parent_by_name.setdefault(name, parent) != parent:
            raise ValueError(
                f"{name} in {topic} is given in both the frames {parent_by_name[name]!r} and "
                f"{parent!r}; record it in one"
            )
        samples_by_name[name].append(sample)
    if not samples_by_name:
        raise ValueError(f"every message of {topic} is empty; name another topic")
    times, values_by_name = _align_samples(samples_by_name)
    if topic.type_name == TF_TYPE:
        for name, parent, sample in _iter_samples(BagTopic(topic.path, STATIC_TF_TOPIC, TF_TYPE)):
            if name not in samples_by_name:
                values_by_name[name] = np.tile(sample.values, (len(times), 1))
                parent_by_name[name] = parent
        values_by_name = _chain_transforms(values_by_name, parent_by_name, topic)
    names: list[str] = []
    units: list[str] = []
    for name, values in values_by_name.items():
        if topic.type_name == JOINT_STATE_TYPE:
            names.append(name)
            units.append("")
        else:
            names += [name + suffix for suffix in POSE_SUFFIXES[: values.shape[1]]]
            units += POSE_UNITS[: values.shape[1]]
    targets = np.hstack(list(values_by_name.values()))
    return build_track_arrays(Path(str(topic)), names, units, targets, times)


def _iter_samples(topic: BagTopic) -> Iterator[tuple[str, str, _Sample]]:
    """Yield the name of a body or joint, the frame of its values, and each sample."""
    if topic.type_name == JOINT_STATE_TYPE:
        for recorded_ns, message in topic.iter_messages():
            for name, position in zip(message.name, message.position, strict=False):
                yield name, "", _Sample(get_stamp_ns(message), recorded_ns, [position])
        return
    position_prefix, quaternion_prefix = POSE_FIELDS_BY_TYPE[topic.type_name]
    field_paths = [position_prefix + axis for axis in "xyz"]
    if quaternion_prefix:
        field_paths += [quaternion_prefix + axis for axis in "xyzw"]
    get_values = attrgetter(*field_paths)
    levels = topic.name.strip("/").split("/")
    has_generic_name = len(levels) > 1 and levels[-1].lower() in GENERIC_TOPIC_NAMES
    default_name = levels[-2] if has_generic_name else levels[-1]
    for recorded_ns, message in topic.iter_messages():
        for item in message.transforms if topic.type_name == TF_TYPE else [message]:
            name = getattr(item, "child_frame_id", "").lstrip("/") or default_name
            parent = item.header.frame_id.lstrip("/") if hasattr(item, "header") else ""
            yield name, parent, _Sample(get_stamp_ns(item), recorded_ns, get_values(item))


def _align_samples(
    samples_by_name: Mapping[str, list[_Sample]],
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return increasing times (N,) in seconds, and each track's values (N, D) at those times.

    Tracks with different times are interpolated at about the rate of the fastest, with NaN in gaps.
    """
    tracks = {name: _sort_samples(samples) for name, samples in samples_by_name.items()}
    times = np.unique(np.concatenate([track_times for track_times, _ in tracks.values()]))
    time_steps = [np.median(np.diff(track[0])) for track in tracks.values() if len(track[0]) > 1]
    if time_steps and len(times) > max(len(track_times) for track_times, _ in tracks.values()):
        bins = np.rint((times - times[0]) / min(time_steps))
        times = times[np.unique(bins, return_index=True)[1]]
    return times, {name: _resample_track(*track, times) for name, track in tracks.items()}


def _sort_samples(samples: list[_Sample]) -> tuple[np.ndarray, np.ndarray]:
    """Return distinct, increasing times in seconds and their values.

    The times are the headers', unless those are missing or constant.
    """
    stamps_ns, recorded_ns, values = map(np.array, zip(*samples, strict=True))
    has_stamps = stamps_ns.all() and (len(samples) == 1 or np.ptp(stamps_ns) > 0)
    times, indices = np.unique((stamps_ns if has_stamps else recorded_ns) / 1e9, return_index=True)
    return times, values[indices].astype(float)


def _resample_track(track_times: np.ndarray, values: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Rows of `times` that the track has are copied, and the others are interpolated."""
    size = values.shape[1]
    result = np.full((len(times), size), np.nan)
    if len(track_times) > 1:
        names = POSE_SUFFIXES[:size]
        space = TargetSpace(names, POSE_UNITS[:size], (-np.inf,) * size, (np.inf,) * size, (size,))
        result[:] = MotionCapture("", space, track_times, values).interpolate_values(times)
    _, result_indices, track_indices = np.intersect1d(times, track_times, return_indices=True)
    result[result_indices] = values[track_indices]
    return result


def _chain_transforms(
    pose_by_frame: Mapping[str, np.ndarray], parent_by_frame: Mapping[str, str], topic: BagTopic
) -> dict[str, np.ndarray]:
    """Return each frame's poses (N, 7) in its tree's root, from its poses in its parent."""
    result = {}
    root_names = set()
    for name, poses in pose_by_frame.items():
        ancestors = [name]
        while (parent := parent_by_frame[ancestors[-1]]) in pose_by_frame:
            if parent in ancestors:
                raise ValueError(f"the frames {format_labels(ancestors)} of {topic} form a loop")
            ancestors.append(parent)
            poses = _compose_poses(pose_by_frame[parent], poses)
        root_names.add(parent)
        result[name] = poses
    if len(root_names) > 1:
        logger.warning(
            "%s has unconnected trees, so each body is in the axes of its own root: %s",
            topic,
            format_labels(sorted(root_names)),
        )
    return result


def _compose_poses(parent_poses: np.ndarray, child_poses: np.ndarray) -> np.ndarray:
    """Return `child_poses`, which are relative to `parent_poses`, in the parent's own parent.

    Each row is a position and a unit quaternion: x, y, z, qx, qy, qz, qw.
    """
    parent_position, parent_vector, parent_scalar = np.split(parent_poses, [3, 6], axis=1)
    position, vector, scalar = np.split(child_poses, [3, 6], axis=1)
    cross_term = 2 * np.cross(parent_vector, position)
    rotated = position + parent_scalar * cross_term + np.cross(parent_vector, cross_term)
    return np.hstack(
        [
            parent_position + rotated,
            parent_scalar * vector + scalar * parent_vector + np.cross(parent_vector, vector),
            parent_scalar * scalar - np.sum(parent_vector * vector, axis=1, keepdims=True),
        ]
    )
