"""Builds the front end and the estimator that a `ModelSpec` and an `Architecture` describe."""

from collections.abc import Callable
from dataclasses import replace

from vlip.models.core.problem import ModelSpec
from vlip.models.core.spaces import FrameSpec
from vlip.models.core.task import Task
from vlip.models.networks.config import Architecture
from vlip.models.networks.encoders.foreground import ForegroundFrontEnd
from vlip.models.networks.encoders.front_end import (
    FrontEnd,
    LinearFrontEnd,
    LogarithmicFrontEnd,
    MissingValueFrontEnd,
    PlainFrontEnd,
    RelativeFrontEnd,
)
from vlip.models.networks.encoders.point_set import PointSetFrontEnd
from vlip.models.networks.estimators.classifier import Classifier, ImageStackFrontEnd
from vlip.models.networks.estimators.image import ImageEstimator, ImagePrior
from vlip.models.networks.estimators.imputation import ImputationEstimator
from vlip.models.networks.estimators.inverse_model import InverseModel
from vlip.models.networks.estimators.network import Network
from vlip.models.networks.estimators.recurrent import RecurrentModel
from vlip.models.networks.estimators.silhouette import SilhouetteEstimator
from vlip.models.networks.estimators.vitamin import VitaminEstimator
from vlip.models.networks.status.head import StatusHead
from vlip.models.sensors import get_front_end_sensor

EstimatorFactory = Callable[[ModelSpec, Architecture, FrontEnd], Network]

GENERIC_FRONT_ENDS: dict[str, Callable[[FrameSpec], FrontEnd]] = {
    "plain": PlainFrontEnd,
    "relative": RelativeFrontEnd,
    "logarithmic": LogarithmicFrontEnd,
    "foreground": ForegroundFrontEnd,
    "points": PointSetFrontEnd,
    "gaps": MissingValueFrontEnd,
    "image": LinearFrontEnd,
}
# Their features can be mapped back to frames.
INVERTIBLE_FRONT_ENDS = ("plain", "relative", "logarithmic", "foreground")

DEFAULT_DECODER = ""
IMAGE_DECODERS = ("structured", "diagonal", "autoregressive")

_IMAGE_ESTIMATORS: dict[str, EstimatorFactory] = dict.fromkeys(IMAGE_DECODERS, ImageEstimator)
_CONTINUOUS_ESTIMATORS: dict[str, EstimatorFactory] = {
    DEFAULT_DECODER: InverseModel,
    "vitamin": VitaminEstimator,
    **_IMAGE_ESTIMATORS,
}
# The estimator for each task and decoder. A decoder with no entry gets the default one's.
ESTIMATORS: dict[Task, dict[str, EstimatorFactory]] = {
    Task.REGRESSION: _CONTINUOUS_ESTIMATORS,
    Task.IMAGE: _CONTINUOUS_ESTIMATORS,
    Task.SILHOUETTE: {DEFAULT_DECODER: SilhouetteEstimator, **_IMAGE_ESTIMATORS},
    Task.CLASSIFICATION: {DEFAULT_DECODER: Classifier},
    Task.IMPUTATION: {DEFAULT_DECODER: ImputationEstimator},
    Task.IMAGE_PRIOR: {DEFAULT_DECODER: ImagePrior},
}


def build_front_end(spec: ModelSpec) -> FrontEnd:
    """Return the front end that `spec.front_end` names, before its normalisation is fitted."""
    if spec.front_end in GENERIC_FRONT_ENDS:
        return GENERIC_FRONT_ENDS[spec.front_end](spec.frame_spec)
    sensor = get_front_end_sensor(spec.front_end)
    if sensor is None:
        raise ValueError(
            f"the front end {spec.front_end!r} is neither a built-in sensor's nor one of "
            f"{', '.join(GENERIC_FRONT_ENDS)}"
        )
    return sensor.front_ends[spec.front_end](spec)


def build_network(spec: ModelSpec, architecture: Architecture) -> Network:
    """Return an untrained estimator, with initial weights from torch's global generator."""
    if not (architecture.scene_labels or architecture.has_support):
        return _build_estimator(spec, architecture)
    network = _build_estimator(replace(spec, anomalies=()), architecture)
    network.attach_status_head(StatusHead(spec, architecture, network.front_end), architecture)
    return network


def _build_estimator(spec: ModelSpec, architecture: Architecture) -> Network:
    front_end = _build_network_front_end(spec, architecture)
    if spec.is_recurrent:
        return RecurrentModel(spec, architecture, front_end)
    estimators = ESTIMATORS[spec.task]
    build_estimator = estimators.get(architecture.decoder, estimators[DEFAULT_DECODER])
    return build_estimator(spec, architecture, front_end)


def _build_network_front_end(spec: ModelSpec, architecture: Architecture) -> FrontEnd:
    """Return the spec's front end, unless `architecture` needs another."""
    if architecture.crop_box:
        return ImageStackFrontEnd(
            spec.frame_spec, architecture.crop_box, architecture.averages_channels
        )
    needs_linear_features = (
        architecture.decoder in IMAGE_DECODERS or architecture.encoder == "convolutional"
    )
    if spec.front_end == "plain" and needs_linear_features:
        return LinearFrontEnd(spec.frame_spec)
    return build_front_end(spec)
