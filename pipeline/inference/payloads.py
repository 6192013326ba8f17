"""The keys of the `pose`, `uncertainty` and `samples` messages. `docs/streaming.md` lists them."""

import math
from typing import Any

import numpy as np

from vlip.models.core.task import Task
from vlip.pipeline.inference.frame_status import Status
from vlip.pipeline.inference.motion import INTERVAL_KEYS, POSE_KEYS
from vlip.pipeline.inference.nodes import InferenceNode

UNCERTAINTY_KEYS = ("lower", "upper", "std", "covariance", "novelty", "multimodal", *INTERVAL_KEYS)
# The vectors of a `pose` message, and the keys of their intervals in `uncertainty`.
INTERVAL_KEYS_BY_VECTOR = {
    "value": ("lower", "upper"),
    "steady": ("steady_lower", "steady_upper"),
    "velocity": ("velocity_lower", "velocity_upper"),
}
STATUS_NAMES = {status: str(status) for status in Status}  # faster than calling `str`
MAX_COVARIANCE_TARGETS = 2500  # their covariance is then 25 MB

Payload = dict[str, Any]


def build_pose_payload(node: InferenceNode) -> Payload:
    """Return the `pose` message of the node's latest frame."""
    posterior = node.posterior
    payload = _build_status_payload(node) | posterior.space.pose_space.message_metadata
    if not node.monitor.has_pose:
        return payload | dict.fromkeys(("value", *POSE_KEYS, *node.geometry.pose_keys))
    payload["value"] = posterior.pose.tolist()
    if node.motion:
        node.motion.add_pose_keys(payload)
    else:
        payload |= dict.fromkeys(POSE_KEYS)
    node.geometry.add_pose_keys(payload, posterior.pose, posterior.derived_interval)
    return _add_class_keys(payload, node)


def build_uncertainty_payload(node: InferenceNode, samples: np.ndarray | None) -> Payload:
    """Return the `uncertainty` message of the node's latest frame.

    If the frame has a pose, `samples` (S, targets) are required unless a covariance head is in use.
    """
    if not node.monitor.has_pose:
        derived_keys = ("derived",) if node.geometry.derived_space else ()
        return _build_status_payload(node) | dict.fromkeys(UNCERTAINTY_KEYS + derived_keys)
    posterior = node.posterior
    is_class = posterior.task is Task.CLASSIFICATION
    _, lower, upper = posterior.get_pose_interval() if is_class else posterior.pose_interval
    covariance: np.ndarray | None
    if samples is None or posterior.has_covariance_head:
        covariance = posterior.head_covariance
        std = [math.sqrt(variance) for variance in posterior.head_variance.tolist()]
    elif len(lower) <= MAX_COVARIANCE_TARGETS:
        covariance = posterior.compute_covariance(samples)
        std = np.sqrt(covariance.diagonal()).tolist()
    else:
        covariance = None
        std = posterior.compute_std(samples).tolist()
    payload = {
        "status": STATUS_NAMES[node.monitor.status],
        "lower": lower.tolist(),
        "upper": upper.tolist(),
        "std": std,
        "covariance": covariance,
        "novelty": node.monitor.novelty,
        "multimodal": None if posterior.has_covariance_head else _list_modes(node, samples),
    }
    if node.monitor.reason:
        payload["reason"] = node.monitor.reason
    if node.motion:
        node.motion.add_interval_keys(payload)
    else:
        payload |= dict.fromkeys(INTERVAL_KEYS)
    if node.geometry.derived_space is not None:
        payload["derived"] = node.geometry.build_derived_intervals(posterior.derived_interval)
    return _add_class_keys(payload, node) if is_class else payload


def build_samples_payload(node: InferenceNode, samples: np.ndarray | None) -> Payload:
    """Return the `samples` message of the node's latest frame, from flat `samples` or None."""
    data = None if samples is None else samples.reshape(-1, *node.posterior.space.shape)
    return _build_status_payload(node) | {"data": data, "multimodal": _list_modes(node, samples)}


def _list_modes(node: InferenceNode, samples: np.ndarray | None) -> list[bool] | None:
    if samples is None or node.posterior.task is not Task.REGRESSION:
        return None
    return node.posterior.detect_separate_modes(samples).tolist()


def _build_status_payload(node: InferenceNode) -> Payload:
    payload: Payload = {"status": STATUS_NAMES[node.monitor.status]}
    if node.monitor.reason:
        payload["reason"] = node.monitor.reason
    return payload


def _add_class_keys(payload: Payload, node: InferenceNode) -> Payload:
    if node.posterior.task is Task.CLASSIFICATION and node.monitor.has_pose:
        payload["probabilities"] = node.posterior.pose.tolist()
        payload["prediction_set"] = node.posterior.compute_prediction_set().tolist()
    return payload
