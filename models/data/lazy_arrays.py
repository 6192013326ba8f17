"""Arrays whose rows are read or computed only when they are indexed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np


class LazyArray(Protocol):
    """A NumPy array, or an object that accepts only an ascending array of row indices."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the full array, with rows on the first axis."""

    @property
    def dtype(self) -> np.dtype:
        """The type of the arrays that indexing returns."""

    def __getitem__(self, row_indices: Any, /) -> np.ndarray: ...


@dataclass(frozen=True)
class DiskArray:
    """An array that starts `offset` bytes into a file.

    Each read maps the file again, so that pages do not accumulate in the process's memory.
    """

    path: Path
    offset: int
    shape: tuple[int, ...]
    dtype: np.dtype
    fortran_order: bool

    def __post_init__(self) -> None:
        required_bytes = self.offset + math.prod(self.shape) * self.dtype.itemsize
        file_bytes = self.path.stat().st_size
        if file_bytes < required_bytes:
            raise ValueError(
                f"the file is shorter than its header says: {file_bytes} of {required_bytes} bytes"
            )

    def __getitem__(self, row_indices: np.ndarray) -> np.ndarray:
        order: Literal["F", "C"] = "F" if self.fortran_order else "C"
        with self.path.open("rb") as file:
            mapped_array = np.memmap(file, self.dtype, "r", self.offset, self.shape, order)
            return np.asarray(mapped_array[row_indices])


class ConcatenatedArray:
    """Several arrays, concatenated along their first axis."""

    def __init__(self, arrays: Sequence[LazyArray]) -> None:
        self.arrays = arrays
        row_counts = [array.shape[0] for array in arrays]
        self.start_indices = np.cumsum([0, *row_counts])  # the last is the total row count
        self.shape = (int(self.start_indices[-1]), *arrays[0].shape[1:])
        self.dtype = np.result_type(*(array.dtype for array in arrays))

    def __getitem__(self, row_indices: np.ndarray) -> np.ndarray:
        split_positions = np.searchsorted(row_indices, self.start_indices[1:-1])
        indices_by_array = np.split(row_indices, split_positions)
        requests = zip(self.arrays, indices_by_array, self.start_indices[:-1], strict=True)
        return np.concatenate([array[indices - start] for array, indices, start in requests])


class PermutedArray:
    """The rows of `array` at `source_indices`, which may be in any order."""

    def __init__(self, array: LazyArray, source_indices: np.ndarray) -> None:
        self.array = array
        self.source_indices = source_indices
        self.shape = (len(source_indices), *array.shape[1:])
        self.dtype = array.dtype

    def __getitem__(self, row_indices: np.ndarray) -> np.ndarray:
        sorted_indices, positions = np.unique_inverse(self.source_indices[row_indices])
        return self.array[sorted_indices][positions]


class ColumnView:
    """Selected columns of an array's flattened rows, as float32. The index -1 gives NaN."""

    dtype = np.dtype(np.float32)

    def __init__(self, array: LazyArray, column_indices: Sequence[int]) -> None:
        self.array = array
        self.column_indices = np.array(column_indices)
        self.shape = (array.shape[0], len(column_indices))

    def __getitem__(self, row_indices: np.ndarray) -> np.ndarray:
        row_size = math.prod(self.array.shape[1:])
        flat_rows = self.array[row_indices].reshape(len(row_indices), row_size)
        columns = flat_rows[:, self.column_indices]
        return np.where(self.column_indices < 0, np.nan, columns).astype(self.dtype)


class OneHotArray:
    """The one-hot encoding of class indices, as float32. The index -1 gives a row of NaN."""

    dtype = np.dtype(np.float32)

    def __init__(self, class_indices: np.ndarray, class_count: int) -> None:
        self.class_indices = class_indices
        self.shape = (len(class_indices), class_count)

    def __getitem__(self, row_indices: np.ndarray) -> np.ndarray:
        class_indices = self.class_indices[row_indices, None]
        one_hot = class_indices == np.arange(self.shape[1])
        return np.where(class_indices < 0, np.nan, one_hot).astype(self.dtype)
