"""Writing named arrays as a CSV table that `plain_table` reads back."""

import csv
import io
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from vlip.drivers.arrays.chunked_arrays import Block, ChunkedArrays
from vlip.models.utils.files import atomic_write

LEADING_ARRAY_NAMES = ("times", "sequence", "group", "targets")
COLUMN_NAME_STEMS = {"times": "time (s)", "frames": "frame", "targets": "target"}
VELOCITY_ARRAY_NAMES = ("velocity", "velocity_lower", "velocity_upper")
DERIVED_SUFFIXES = {"derived": "mean", "derived_lower": "lower", "derived_upper": "upper"}
QUATERNION_AXES = "xyzw"
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r", "\n", "'")
NEGATIVE_NUMBER_PATTERN = re.compile(r"-[0-9]+(?:\.[0-9]+)?")  # no formula, despite its prefix
MAX_BATCH_CELLS = 1 << 17  # a cell takes over 100 bytes while it is formatted


def save_csv(arrays: ChunkedArrays, path: Path) -> None:
    """Write `arrays` atomically, with a column for each element of a row.

    Of the metadata, only the names and the units are written, in the header.
    """
    with atomic_write(path) as file:
        text_file = io.TextIOWrapper(file, "utf-8", newline="")
        writer = csv.writer(text_file)
        for block_index, block in enumerate(arrays.blocks):
            ordered_block = _order_arrays(block)
            if block_index == 0:
                writer.writerow(_build_header(ordered_block, arrays.metadata))
            for batch in _iter_formatted_batches(list(ordered_block.values())):
                writer.writerows(batch.tolist())
        text_file.detach()  # flushes, and leaves `file` for `atomic_write` to close


def _order_arrays(block: Block) -> Block:
    leading_arrays = {name: block[name] for name in LEADING_ARRAY_NAMES if name in block}
    return leading_arrays | dict(block)


def _build_header(block: Block, metadata: Mapping[str, Any]) -> list[str]:
    target_names = np.ravel(metadata.get("names", [])).astype(str)
    headings = []
    for array_name, rows in block.items():
        can_be_per_target = array_name == "targets" or (array_name != "frames" and rows.ndim > 1)
        if array_name in DERIVED_SUFFIXES and "derived_names" in metadata:
            headings += _build_named_headings(
                DERIVED_SUFFIXES[array_name], metadata["derived_names"], metadata["derived_units"]
            )
        elif array_name == "orientation" and rows.shape[1:] == (len(QUATERNION_AXES),):
            headings += [f"orientation.{axis}" for axis in QUATERNION_AXES]
        elif can_be_per_target and rows[0].size == len(target_names):
            units = np.resize(metadata.get("units", ""), len(target_names)).astype(str)
            if array_name in VELOCITY_ARRAY_NAMES:
                units = np.array([f"{unit or 1}/s" for unit in units])
            headings += _build_named_headings(array_name, target_names, units)
        else:
            headings += _build_indexed_headings(array_name, rows)
    return [_escape_formula(heading) for heading in headings]


def _build_named_headings(
    array_name: str, target_names: np.ndarray, units: np.ndarray
) -> list[str]:
    """Return headings such as `x (m)` for `targets`, or `x mean (m)` for the array `mean`."""
    array_suffix = "" if array_name == "targets" else f" {array_name}"
    headings = []
    for target_name, unit in zip(target_names, units, strict=True):
        unit_suffix = f" ({unit})" if unit else ""
        headings.append(f"{target_name}{array_suffix}{unit_suffix}")
    return headings


def _build_indexed_headings(array_name: str, rows: np.ndarray) -> list[str]:
    """Return headings such as `frame[2,7].re`, or just the stem if a row is a scalar."""
    stem = COLUMN_NAME_STEMS.get(array_name, array_name)
    row_shape = rows.shape[1:]
    if array_name == "frames" and not row_shape:
        row_shape = (1,)  # a column named just `frame` would be read as a row counter
    component_suffixes = (".re", ".im") if rows.dtype.kind == "c" else ("",)
    headings = []
    for indices in np.ndindex(row_shape):
        subscript = f"[{','.join(map(str, indices))}]" if indices else ""
        headings += [stem + subscript + suffix for suffix in component_suffixes]
    return headings


def _iter_formatted_batches(arrays: list[np.ndarray]) -> Iterator[np.ndarray]:
    """Yield the cells of `arrays` side by side, about `MAX_BATCH_CELLS` at a time."""
    values_per_row = sum(array[:1].size for array in arrays)
    batch_size = 1 + MAX_BATCH_CELLS // max(values_per_row, 1)
    for start in range(0, len(arrays[0]), batch_size):
        yield np.hstack([_format_cells(array[start : start + batch_size]) for array in arrays])


def _format_cells(rows: np.ndarray) -> np.ndarray:
    """Return a (rows, columns) object array of strings. A complex value takes two columns."""
    values = np.ascontiguousarray(rows).reshape(len(rows), -1)
    if values.dtype.kind in "US":
        return np.vectorize(_escape_formula, otypes=[object])(values.astype(str))
    if values.dtype.kind == "c":
        values = values.view(values.real.dtype)
    elif values.dtype.kind == "b":
        values = values.astype(int)
    return _format_values(values)


def _format_values(values: np.ndarray) -> np.ndarray:
    """Return an object array of strings. Quantised values repeat, so each is formatted once."""
    if values.dtype.kind not in "fiu" or values.itemsize > np.dtype(np.uint64).itemsize:
        return values.astype(str).astype(object)
    # Comparing bit patterns keeps -0.0 distinct from 0.0.
    bit_patterns, inverse_indices = np.unique_inverse(values.view(f"u{values.itemsize}"))
    unique_texts = bit_patterns.view(values.dtype).astype(str).astype(object)
    return unique_texts[inverse_indices]


def _escape_formula(cell: str) -> str:
    """Prefix a quote to text that a spreadsheet would otherwise evaluate (CSV injection)."""
    is_formula = cell.startswith(FORMULA_PREFIXES) and not NEGATIVE_NUMBER_PATTERN.fullmatch(cell)
    return f"'{cell}" if is_formula else str(cell)
