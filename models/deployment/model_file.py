"""A trained model, and the `.vlip` file that holds it. `docs/files.md` gives the format."""

import hashlib
import io
import json
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vlip.calibration.conformal import Calibration
from vlip.calibration.drift import FrameStatistics
from vlip.calibration.novelty import NoveltyThresholds
from vlip.models.core.problem import ModelSpec
from vlip.models.deployment.correction import Correction
from vlip.models.deployment.migrations import migrate_model
from vlip.models.utils.buffers import allocate_aligned
from vlip.models.utils.file_signatures import Content, check_content
from vlip.models.utils.files import atomic_write

FORMAT_VERSION = 5
MAX_MODEL_BYTES = 1 << 30
MAX_REPR_NAME_COUNT = 5
COVARIANCE_HEAD_SAMPLE_COUNT = 128  # a covariance head is at least as accurate as this many samples
# In the state of a recurrent model, where its caller writes how many frames were skipped before
# this one. It is 0 in `next_state`.
SKIPPED_COUNT_INDEX = 0

# The members of the zip archive. Each array is stored under its name plus `ARRAY_SUFFIX`.
METADATA_MEMBER = "metadata.json"
GRAPH_MEMBER = "graph.onnx"
ARRAY_SUFFIX = ".npy"
SCORE_QUANTILES_ARRAY = "radii"
SAMPLE_SCALE_ARRAY = "widening"
PROBE_PREFIX = "probe/"
WEIGHTS_PREFIX = "weights/"
FORWARD_PREFIX = "forward/"
CORRECTION_PREFIX = "correction/"
STATISTICS_PREFIX = "statistics/"
# The keys of `Model.frame_statistics`.
TARGET_SCENE = "target"
EMPTY_SCENE = "empty"

CORRUPT_MODEL_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    KeyError,
    RuntimeError,
    TypeError,
    ValueError,
)


class Step(NamedTuple):
    """The inputs and outputs of one step of a model's graph, with or without a batch axis.

    Attributes:
        frame: The input frame, with the shape `FrameSpec.real_shape`.
        state: The history of the earlier frames, which is zero at the start of a sequence.
        noise: Standard normal noise, shape (samples, noise size).
        samples: The uncalibrated posterior samples, shape (samples, targets).
        next_state: `state` after this frame.
        scores: The summary of the posterior, to be read with `unpack_scores`.
        covariance: Shape (targets, targets), or (0, 0) for a model with no covariance head.
    """

    frame: np.ndarray
    state: np.ndarray
    noise: np.ndarray
    samples: np.ndarray
    next_state: np.ndarray
    scores: np.ndarray
    covariance: np.ndarray

    def get_batch_item(self, batch_index: int) -> "Step":
        """Return a view of one step of a batch."""
        return Step(*(array[batch_index, ...] for array in self))

    def transpose_samples(self) -> "Step":
        """Return a view with the sample axis swapped. In a graph, that axis is the last."""
        return self._replace(noise=self.noise.mT, samples=self.samples.mT)

    def allocate_batch(self, batch_size: int, sample_count: int) -> "Step":
        """Return buffers for a batch of steps like this one, laid out in memory as in a graph."""
        arrays = []
        for name, example in self._asdict().items():
            has_sample_axis = name in ("noise", "samples")
            shape = (example.shape[1], sample_count) if has_sample_axis else example.shape
            arrays.append(allocate_aligned((batch_size, *shape)))
        return Step(*arrays).transpose_samples()

    def get_graph_buffers(self) -> dict[str, np.ndarray]:
        """Return a view for each input and output that the graph has, in the graph's layout."""
        arrays = self.transpose_samples()._asdict()
        return {name: array for name, array in arrays.items() if array.size}


INPUT_NAMES = Step._fields[:3]
OUTPUT_NAMES = Step._fields[3:]


@dataclass(frozen=True, repr=False)
class Model:
    """A trained and calibrated model, which `fit` returns and `Model.load` reads.

    Attributes:
        spec: Its frames and targets.
        graph: The serialised ONNX graph of one `Step`.
        calibration: Its conformal quantiles, sample scale and novelty thresholds.
        probe: One step with known outputs, which every back end must reproduce.
        architecture: The fields of the `Architecture` from which torch rebuilds the network.
        weights: The network's weights that `graph` does not hold under their own names.
        training_metadata: How it was trained.
        detects_absence: Whether its presence logit was trained on frames with no target.
        forward_arrays: What simulating from the model needs in addition to the network.
        supports_batching: Whether `graph` accepts a batch size above 1.
        correction: What is applied to each frame before `graph`, and to its answer.
        frame_statistics: Those of the training frames, by the kind of scene.
    """

    spec: ModelSpec
    graph: bytes
    calibration: Calibration
    probe: Step
    architecture: Mapping[str, Any]
    weights: Mapping[str, np.ndarray]
    training_metadata: Mapping[str, Any]
    detects_absence: bool
    forward_arrays: Mapping[str, np.ndarray]
    supports_batching: bool = True
    correction: Correction = field(default_factory=Correction)
    frame_statistics: Mapping[str, FrameStatistics] = field(default_factory=dict)
    # Set by `from_bytes`. As it has `init=False`, a copy by `dataclasses.replace` drops it.
    _source_bytes: bytes | None = field(default=None, init=False, repr=False, compare=False)

    def __repr__(self) -> str:
        spec = self.spec
        noun = "classes" if spec.space.is_categorical else "targets"
        names = ", ".join(spec.space.names[:MAX_REPR_NAME_COUNT])
        if len(spec.space) > MAX_REPR_NAME_COUNT:
            names += f" and {len(spec.space) - MAX_REPR_NAME_COUNT} more"
        history = "recurrent" if spec.is_recurrent else f"history {spec.history_length}"
        return (
            f"<Model {spec.sensor}: frames {spec.frame_spec}; {noun} {names}; {history}; "
            f"calibrated on {self.calibration.calibrated_on}>"
        )

    @cached_property
    def digest(self) -> str:
        """The SHA-256 hash of `to_bytes`, in hexadecimal."""
        return hashlib.sha256(self.to_bytes()).hexdigest()

    def save(self, path: str | Path) -> None:
        """Write the model to `path` atomically."""
        with atomic_write(Path(path)) as file:
            file.write(self.to_bytes())

    @classmethod
    def load(cls, path: str | Path) -> "Model":
        """Read a `.vlip` file of any format version up to `FORMAT_VERSION`."""
        file_path = Path(path)
        if not file_path.is_file():
            raise FileNotFoundError(
                f"no model file {path}; check the path, or create one with vlip fit"
            )
        if file_path.stat().st_size > MAX_MODEL_BYTES:
            raise ValueError(
                f"{path} is over {MAX_MODEL_BYTES >> 20} MB; expected a .vlip file from vlip fit"
            )
        try:
            return cls.from_bytes(file_path.read_bytes(), str(path))
        except ValueError as error:
            if error.__cause__:  # otherwise it is a model of a newer format
                advice = "expected a .vlip file from vlip fit"
                check_content(file_path, [Content.MODEL, Content.UNKNOWN], "a vlip model", advice)
            raise

    def to_bytes(self) -> bytes:
        """Return the bytes that the model was read from, or else its serialisation.

        A loaded model thus has the `digest` of its file, whatever the format of that file.
        """
        if self._source_bytes is not None:
            return self._source_bytes
        return self.serialise()

    def serialise(self) -> bytes:
        """Return the model's file in the current format. Equal models give equal bytes."""
        members = {
            METADATA_MEMBER: json.dumps(self._build_metadata(), indent=1).encode(),
            GRAPH_MEMBER: self.graph,
        }
        for name, array in self._collect_arrays().items():
            members[name + ARRAY_SUFFIX] = _serialise_array(array)
        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for name, data in members.items():
                archive.writestr(zipfile.ZipInfo(name), data)  # `ZipInfo` has a fixed timestamp
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes, source_name: str) -> "Model":
        """Parse the content of a `.vlip` file. Error messages call it `source_name`."""
        try:
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                metadata = _read_metadata(archive)
                if metadata["format_version"] <= FORMAT_VERSION:
                    model = cls._read_archive(archive, metadata)
                    object.__setattr__(model, "_source_bytes", data)
                    return model
        except CORRUPT_MODEL_ERRORS as error:
            raise ValueError(
                f"{source_name} is not a valid vlip model ({error}); expected a .vlip file from "
                "vlip fit"
            ) from error
        raise ValueError(
            f"{source_name} has model format {metadata['format_version']}, and this release reads "
            f"formats up to {FORMAT_VERSION}; upgrade vlip"
        )

    def _build_metadata(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "spec": self.spec.to_json(),
            "architecture": self.architecture,
            "training": self.training_metadata,
            "detects_absence": self.detects_absence,
            "supports_batching": self.supports_batching,
            "novelty_thresholds": self.calibration.novelty_thresholds._asdict(),
            "calibrated_on": self.calibration.calibrated_on,
            "calibrated_against": self.calibration.calibrated_against,
        }

    def _collect_arrays(self) -> dict[str, np.ndarray]:
        statistics: dict[str, np.ndarray] = {}
        for scene, values in self.frame_statistics.items():
            statistics |= _add_prefix(f"{STATISTICS_PREFIX}{scene}/", values._asdict())
        return {
            SCORE_QUANTILES_ARRAY: self.calibration.score_quantiles,
            SAMPLE_SCALE_ARRAY: self.calibration.sample_scale,
            **_add_prefix(PROBE_PREFIX, self.probe._asdict()),
            **_add_prefix(WEIGHTS_PREFIX, self.weights),
            **_add_prefix(FORWARD_PREFIX, self.forward_arrays),
            **_add_prefix(CORRECTION_PREFIX, self.correction.to_arrays()),
            **statistics,
        }

    @classmethod
    def _read_archive(cls, archive: zipfile.ZipFile, metadata: dict[str, Any]) -> "Model":
        arrays = _read_arrays(archive)
        graph = migrate_model(metadata, arrays, archive.read(GRAPH_MEMBER))
        calibration = Calibration(
            score_quantiles=arrays[SCORE_QUANTILES_ARRAY],
            sample_scale=arrays[SAMPLE_SCALE_ARRAY],
            novelty_thresholds=NoveltyThresholds(**metadata["novelty_thresholds"]),
            calibrated_on=metadata["calibrated_on"],
            calibrated_against=metadata["calibrated_against"],
        )
        return cls(
            spec=ModelSpec.from_json(metadata["spec"]),
            graph=graph,
            calibration=calibration,
            probe=Step(*(arrays[PROBE_PREFIX + name] for name in Step._fields)),
            architecture=metadata["architecture"],
            weights=filter_by_prefix(WEIGHTS_PREFIX, arrays),
            training_metadata=metadata["training"],
            detects_absence=metadata["detects_absence"],
            forward_arrays=filter_by_prefix(FORWARD_PREFIX, arrays),
            supports_batching=metadata["supports_batching"],
            correction=Correction.from_arrays(filter_by_prefix(CORRECTION_PREFIX, arrays)),
            frame_statistics={
                scene: FrameStatistics(**values)
                for scene in (TARGET_SCENE, EMPTY_SCENE)
                if (values := filter_by_prefix(f"{STATISTICS_PREFIX}{scene}/", arrays))
            },
        )


def filter_by_prefix[Item](prefix: str, mapping: Mapping[str, Item]) -> dict[str, Item]:
    """Return the items whose key starts with `prefix`, with that prefix removed."""
    return {
        key.removeprefix(prefix): item for key, item in mapping.items() if key.startswith(prefix)
    }


def _add_prefix[Item](prefix: str, mapping: Mapping[str, Item]) -> dict[str, Item]:
    return {prefix + key: item for key, item in mapping.items()}


def _read_metadata(archive: zipfile.ZipFile) -> dict[str, Any]:
    """Check the uncompressed size of `archive` before any member is read."""
    if sum(member.file_size for member in archive.infolist()) > MAX_MODEL_BYTES:
        raise ValueError(f"it decompresses to more than {MAX_MODEL_BYTES >> 20} MB")
    return json.loads(archive.read(METADATA_MEMBER))


def _read_arrays(archive: zipfile.ZipFile) -> dict[str, np.ndarray]:
    arrays = {}
    for member_name in archive.namelist():
        if member_name.endswith(ARRAY_SUFFIX):
            buffer = io.BytesIO(archive.read(member_name))
            arrays[member_name.removesuffix(ARRAY_SUFFIX)] = np.load(buffer, allow_pickle=False)
    return arrays


def _serialise_array(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array, allow_pickle=False)
    return buffer.getvalue()
