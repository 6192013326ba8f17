"""The definition of an inference problem: all that training and inference know about a sensor."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.random import Generator

from vlip.models.core.spaces import FrameSpec, TargetSpace
from vlip.models.core.task import Task

CUSTOM_SENSOR_NAME = "custom"  # the default `sensor` of a model that is not for a built-in sensor
# The scenes with a target but no meaningful pose. Each name is a `reason` of the status unfamiliar.
OUT_OF_RANGE = "out_of_range"
MULTIPLE_TARGETS = "multiple_targets"
NOVEL = "novel"
ANOMALIES = (OUT_OF_RANGE, MULTIPLE_TARGETS)  # those that a recurrent model learns with its pose
SCENE_ANOMALIES = (*ANOMALIES, NOVEL)  # those that a scene classifier may learn
PRESENT = "present"  # its one other label
SPACE_FIELDS = ("space", "derived_space")  # the fields of `ModelSpec` that hold a `TargetSpace`


class LabelledSequence(NamedTuple):
    """T consecutive frames with their labels.

    Attributes:
        frames: Shape (T, ...).
        targets: The flat targets, shape (T, D).
        presence_mask: Whether a target is present in each frame, shape (T,).
        anomaly_mask: Whether each frame shows each of `ModelSpec.anomalies`, shape (T, A), or None
            if no frame shows any. For a scene classifier, the columns are `SCENE_ANOMALIES`.
    """

    frames: np.ndarray
    targets: np.ndarray
    presence_mask: np.ndarray
    anomaly_mask: np.ndarray | None = None

    @classmethod
    def from_arrays(cls, frames: np.ndarray, targets: np.ndarray) -> "LabelledSequence":
        """Return a sequence in which a target is present in every frame."""
        return cls(frames, targets, np.ones(len(frames), bool))

    @classmethod
    def concatenate(cls, sequences: Iterable["LabelledSequence"]) -> "LabelledSequence":
        """Join `sequences` along the time axis, without their anomalies."""
        *arrays_by_field, _ = zip(*sequences, strict=True)
        return cls(*(np.concatenate(arrays) for arrays in arrays_by_field))


class FeatureSequence(LabelledSequence):
    """A sequence whose `frames` already hold the features that the front end would extract."""


def flag_anomaly(sequence: LabelledSequence, name: str) -> LabelledSequence:
    """Return `sequence`, with every frame labelled as one of `SCENE_ANOMALIES`."""
    flags = np.tile(np.equal(SCENE_ANOMALIES, name), (len(sequence.frames), 1))
    return sequence._replace(anomaly_mask=flags)


@dataclass(frozen=True)
class ModelSpec:
    """The inputs and outputs of a model. The model's file stores these fields by name.

    Attributes:
        space: The targets that the model infers.
        frame_spec: The frames that it reads.
        history_length: The number of frames that one answer depends on. With 1, frames are
            independent.
        front_end: The name of the fixed feature extractor.
        sensor: The name of a built-in sensor, or a name that the user chose.
        profile: The hardware settings of a built-in sensor.
        is_recurrent: Whether the model's state lasts for a whole sequence. It then also infers
            velocities, and `history_length` is only the time scale of its warm-up and of gaps.
        derived_space: The values of the sensor's `compute_derived` that a recurrent model infers.
        anomalies: Those of `SCENE_ANOMALIES` that the model detects.
    """

    space: TargetSpace
    frame_spec: FrameSpec
    _: KW_ONLY
    history_length: int = 1
    front_end: str = "plain"
    sensor: str = CUSTOM_SENSOR_NAME
    profile: Mapping[str, Any] = field(default_factory=dict)
    is_recurrent: bool = False
    derived_space: TargetSpace | None = None
    anomalies: tuple[str, ...] = ()

    @cached_property
    def task(self) -> Task:
        """The kind of inference that a model of this spec performs."""
        if self.space.is_categorical:
            return Task.CLASSIFICATION
        if self.accepts_missing_values:
            return Task.IMPUTATION
        if self.front_end == "image":
            return Task.IMAGE_PRIOR
        if self.space.pixel_m:
            return Task.SILHOUETTE
        if self.space.is_image:
            return Task.IMAGE
        return Task.REGRESSION

    @cached_property
    def scored_space(self) -> TargetSpace:
        """The values that have a mean and a scale.

        They are the targets, followed by a silhouette's pose, or by a recurrent model's velocities
        and derived values.
        """
        spaces = []
        if self.space.pixel_m:
            spaces.append(self.space.pose_space)
        if self.is_recurrent:
            spaces.append(self.space.velocity_space)
        if self.derived_space:
            spaces.append(self.derived_space)
        return self.space.concatenate(spaces)

    @property
    def velocity_slice(self) -> slice:
        """The velocities in `scored_space`. It is empty unless the model is recurrent."""
        target_count = len(self.space)
        return slice(target_count, 2 * target_count if self.is_recurrent else target_count)

    @property
    def derived_slice(self) -> slice:
        """The derived values in `scored_space`. It is empty if there is no `derived_space`."""
        start = self.velocity_slice.stop
        return slice(start, start + len(self.derived_space or ()))

    @property
    def accepts_missing_values(self) -> bool:
        """Whether NaN in a frame is a missing value, which the model imputes."""
        return self.front_end == "gaps"

    def to_metadata(self) -> dict[str, Any]:
        """Return the entries by which a file of frames selects its model, if there is a profile."""
        if not self.profile:
            return {}
        return {"sensor": self.sensor, "profile": json.dumps(self.profile)}

    def to_json(self) -> dict[str, Any]:
        """Return the fields as JSON values. JSON has no infinity, so an infinite bound is None."""
        values = asdict(self)
        for space in filter(None, map(values.get, SPACE_FIELDS)):
            for key in ("low", "high"):
                space[key] = [bound if math.isfinite(bound) else None for bound in space[key]]
        return values

    @staticmethod
    def from_json(values: Mapping[str, Any]) -> "ModelSpec":
        """Invert `to_json`. Raises `ValueError` for a field of the wrong type."""
        spaces = {name: dict(values[name]) for name in SPACE_FIELDS if values.get(name)}
        for space in spaces.values():
            for key, infinity in (("low", -math.inf), ("high", math.inf)):
                space[key] = [infinity if bound is None else bound for bound in space[key]]
        return msgspec.convert({**values, **spaces}, ModelSpec)


@dataclass(frozen=True)
class Problem:
    """Everything that is known about a sensor before any recording is made.

    Attributes:
        spec: The inputs and outputs of the model to train.
        prior: Samples one sequence of targets, shape (T, D).
        simulator: The cheap, low-fidelity forward model, from targets (T, D) to frames (T, ...).
        sample_high_fidelity: Samples one realistic sequence.
        sample_edge_case: Samples one of the rare sequences that training must also cover, such as
            an empty scene.
        edge_case_fraction: The fraction of the training sequences that are edge cases.
        sample_scene: Samples a sequence that is empty or an anomaly, for a scene classifier. It
            replaces `sample_edge_case` where a single frame shows the difference.
        sample_ambiguous_scene: Samples anomalies that can look ordinary, labelled with the pose to
            report. The posterior learns a few, so that it is wider where one cannot be ruled out.
        empty_frames: Recorded sequences of frames with no target.
        stream_frames: Yields one infinite realistic sequence, in blocks.
        supports_device: Whether `sample_high_fidelity` and `sample_edge_case` take the keyword
            `device`, and then return their frames as a tensor on that torch device.
    """

    spec: ModelSpec
    _: KW_ONLY
    prior: Callable[[Generator], np.ndarray] | None = None
    simulator: Callable[[np.ndarray, Generator], np.ndarray] | None = None
    sample_high_fidelity: Callable[[Generator], LabelledSequence] | None = None
    sample_edge_case: Callable[[Generator], LabelledSequence] | None = None
    edge_case_fraction: float = 0.2
    sample_scene: Callable[[Generator], LabelledSequence] | None = None
    sample_ambiguous_scene: Callable[[Generator], LabelledSequence] | None = None
    empty_frames: Sequence[np.ndarray] = ()
    stream_frames: Callable[[Generator], Iterator[LabelledSequence]] | None = None
    supports_device: bool = False

    def replace_spec(self, **changes: Any) -> "Problem":
        """Return a copy whose `spec` has the field values in `changes`."""
        return replace(self, spec=replace(self.spec, **changes))

    def sample_moving_target(self, rng: Generator) -> LabelledSequence:
        """Sample one sequence of a target in motion, at the highest fidelity available."""
        # For a model with no history, `sample_high_fidelity` returns independent poses.
        if self.spec.history_length == 1 and self.stream_frames:
            return next(self.stream_frames(rng))
        if self.sample_high_fidelity:
            return self.sample_high_fidelity(rng)
        return self.sample_low_fidelity(rng)

    def sample_low_fidelity(self, rng: Generator) -> LabelledSequence:
        """Sample one sequence of targets from `prior`, with its frames from `simulator`."""
        if self.prior is None or self.simulator is None:
            raise ValueError("simulating needs both `prior=` and `simulator=`")
        targets = self.prior(rng)
        frames = self.simulator(targets, rng)
        return LabelledSequence.from_arrays(frames, targets)
