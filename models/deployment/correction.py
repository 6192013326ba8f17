"""Corrections that a model file applies around its graph: to each frame, and to each answer."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from vlip.calibration.drift import remove_drift
from vlip.models.core.spaces import FrameSpec
from vlip.models.data.lazy_arrays import LazyArray
from vlip.models.data.pairs import Pairs


def _create_empty_array() -> np.ndarray:
    return np.zeros(0, np.float32)


@dataclass(frozen=True, kw_only=True)
class Correction:
    """The default changes nothing. A model file stores the fields by name.

    Attributes:
        value_indices: For each of the F real values of a frame, the index of the sensor's value
            that it is, shape (F,). Empty keeps their order.
        value_signs: The factor, 1 or -1, on each of those values, shape (F,). Or else empty.
        gain: The sensor reads `gain` · x + `offset` where it read x in training.
        offset: In the units of a frame.
        target_shift: What is added to each target, shape (D,). Or else empty.
    """

    value_indices: np.ndarray = field(default_factory=_create_empty_array)
    value_signs: np.ndarray = field(default_factory=_create_empty_array)
    gain: float = 1.0
    offset: float = 0.0
    target_shift: np.ndarray = field(default_factory=_create_empty_array)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> "Correction":
        """Invert `to_arrays`."""
        values: dict[str, Any] = {
            name: array if array.ndim else float(array) for name, array in arrays.items()
        }
        return cls(**values)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Return the fields by name, or nothing if they are the defaults."""
        if not (self.changes_frames or self.target_shift.size):
            return {}
        return {field.name: np.asarray(getattr(self, field.name)) for field in fields(self)}

    @property
    def has_drift(self) -> bool:
        """Whether the gain or the offset differs from that in training."""
        return self.gain != 1 or self.offset != 0

    @property
    def changes_frames(self) -> bool:
        """Whether `correct_frames` does anything."""
        return self.has_drift or bool(self.value_indices.size)

    def correct_frames(self, values: np.ndarray) -> np.ndarray:
        """Return the sensor's flat, real frames (N, F) as the graph expects them."""
        if self.value_indices.size:
            values = values.take(self.value_indices, axis=1) * self.value_signs
        return remove_drift(values, self.gain, self.offset) if self.has_drift else values

    def distort_frames(self, values: np.ndarray) -> np.ndarray:
        """Invert `correct_frames`."""
        values = self.gain * values + self.offset * (values != 0)
        if not self.value_indices.size:
            return values
        return (values * self.value_signs).take(self.value_indices.argsort(), axis=1)

    def correct_pairs(self, pairs: Pairs, frame_spec: FrameSpec) -> Pairs:
        """Return a view of `pairs` with corrected frames. Their targets are unchanged."""
        if not self.changes_frames:
            return pairs
        return replace(pairs, frames=CorrectedFrames(pairs.frames, self, frame_spec))


@dataclass(frozen=True)
class CorrectedFrames:
    """A `LazyArray` of the `frames` after a `correction`."""

    frames: LazyArray
    correction: Correction
    frame_spec: FrameSpec

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `frames`."""
        return self.frames.shape

    @property
    def dtype(self) -> np.dtype:
        """The type that a model reads."""
        return self.frame_spec.dtype

    def __getitem__(self, row_indices: np.ndarray) -> np.ndarray:
        values = self.frame_spec.flatten(self.frames[row_indices])
        return self.frame_spec.from_real(self.correction.correct_frames(values))
