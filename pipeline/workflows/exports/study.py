"""One table of answers, or of events, from several sessions and streams.

Each input is read twice: once for its columns, and once for its rows. Only one is open at a time.
"""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vlip.drivers.arrays.chunked_arrays import Block, ChunkedArrays
from vlip.drivers.arrays.units import compute_conversion_factor
from vlip.drivers.messages import unpack_message
from vlip.drivers.sessions.reader import Session
from vlip.drivers.source_address import split_session_address
from vlip.pipeline.workflows.exports.recordings import (
    DERIVED_ARRAY_NAMES,
    TARGET_ARRAY_NAMES,
    read_answer_chunks,
)
from vlip.pipeline.workflows.exports.session_events import (
    DATA_COLUMN_PREFIX,
    RENAMED_KEY_PREFIX,
    NoRowsError,
    read_event_table,
)

logger = logging.getLogger(__name__)

# An identifying column takes its second name if a `--meta` key has its first.
ALTERNATIVE_NAMES = {
    "session": "session.file",
    "stream": "stream.name",
    "frame_id": "stream.frame_id",
}
NUMBER_TEXT_DTYPE = np.dtype("U24")  # fits any float64


class _Part(NamedTuple):
    """The rows of one stream or session, and the text columns that identify them."""

    read_rows: Callable[[], ChunkedArrays]
    identifiers: dict[str, str]
    meta_keys: Sequence[str]


def read_study_answers(addresses: Sequence[str | Path]) -> ChunkedArrays:
    """Return a row for each frame of each stream of `addresses`: `PATH` or `PATH:NAME`."""
    return _concatenate_parts(partial(_iter_stream_parts, addresses))


def read_study_events(addresses: Sequence[str | Path]) -> ChunkedArrays:
    """Return a row for each event of each session of `addresses`."""
    return _concatenate_parts(partial(_iter_event_parts, addresses))


def _iter_stream_parts(addresses: Sequence[str | Path]) -> Iterator[_Part]:
    visited = set()
    for label, session in _iter_sessions(addresses):
        for name, stream in session.streams.items():
            if (label, name) not in visited:
                visited.add((label, name))
                stream_session = replace(session, streams={name: stream})
                identifiers = {
                    "session": label,
                    "stream": name,
                    "source": stream.settings.get("origin", ""),
                    "frame_id": _read_frame_id(stream_session),
                }
                read_rows = partial(read_answer_chunks, stream_session)
                yield _Part(read_rows, identifiers, list(session.meta))


def _iter_event_parts(addresses: Sequence[str | Path]) -> Iterator[_Part]:
    visited = set()
    for label, session in _iter_sessions(addresses):
        if label not in visited:
            visited.add(label)
            yield _Part(partial(read_event_table, session), {"session": label}, list(session.meta))


def _read_frame_id(session: Session) -> str:
    """Return the frame of reference of the poses of the only stream of `session`."""
    for topic, payload, _ in session.iter_messages():
        if topic.startswith("pose/"):
            return unpack_message(payload).get("frame_id", "sensor")
    return ""


def _iter_sessions(addresses: Sequence[str | Path]) -> Iterator[tuple[str, Session]]:
    """Yield each session with its path from the directory that holds all of them."""
    paths = [split_session_address(address)[0] for address in addresses]
    paths = [path.parent.resolve() / path.name for path in paths]
    has_one_drive = len({path.drive for path in paths}) == 1
    root = os.path.commonpath([path.parent for path in paths]) if has_one_drive else None
    for address, path in zip(addresses, paths, strict=True):
        yield (path.relative_to(root) if root else path).as_posix(), Session.open(address)


class QuantityAxis:
    """The union of several streams' targets, or of their derived values.

    A quantity has the unit of its first stream. One with the same name, but with a unit that cannot
    be converted to that, is another quantity.
    """

    def __init__(self, prefix: str, array_names: Sequence[str]) -> None:
        self.array_names = array_names
        self.count = 0
        self._keys = (f"{prefix}names", f"{prefix}units")
        self._quantities: dict[tuple[str, str], int] = {}
        self._units_by_name: dict[str, list[str]] = {}

    def add_quantities(self, metadata: Mapping[str, Any]) -> tuple[list[int], np.ndarray]:
        """Return the index in the union, and the conversion factor, of each of a stream's own."""
        indices = []
        factors = []
        for name, unit in zip(*(metadata.get(key, ()) for key in self._keys), strict=True):
            known_units = self._units_by_name.setdefault(name, [])
            for known_unit in (*known_units, unit):
                if factor := compute_conversion_factor(unit, known_unit):
                    break
            if known_unit not in known_units:
                known_units.append(known_unit)
            indices.append(self._quantities.setdefault((name, known_unit), len(self._quantities)))
            factors.append(factor)
        self.count = len(self._quantities)
        return indices, np.array(factors, np.float32)

    def get_metadata(self) -> dict[str, tuple[str, ...]]:
        """Return the names and the units of the union, unless it is empty."""
        return dict(zip(self._keys, zip(*self._quantities, strict=True), strict=False))


class _Schema:
    """The union of the columns of several parts."""

    def __init__(self) -> None:
        self._axes = [
            QuantityAxis("", TARGET_ARRAY_NAMES),
            QuantityAxis("derived_", DERIVED_ARRAY_NAMES),
        ]
        self._templates: dict[str, np.ndarray] = {}  # no rows, but a dtype and a row shape
        self._meta_keys: set[str] = set()
        self._identifier_dtypes: dict[str, np.dtype] = {}

    def add_part(self, part: _Part, arrays: ChunkedArrays) -> None:
        """Add the columns of `part`, which are those of the first block of `arrays`."""
        for name, rows in next(iter(arrays.blocks)).items():
            dtype = _promote_dtypes(self._templates.get(name, rows).dtype, rows.dtype)
            self._templates[name] = np.empty((0, *rows.shape[1:]), dtype)
        for name, text in part.identifiers.items():
            dtype = np.array(text).dtype
            self._identifier_dtypes[name] = np.result_type(
                self._identifier_dtypes.get(name, dtype), dtype
            )
        self._meta_keys.update(part.meta_keys)
        for axis in self._axes:
            axis.add_quantities(arrays.metadata)

    def get_metadata(self) -> dict[str, Any]:
        """Return the names and the units of the targets and of the derived values."""
        return {key: value for axis in self._axes for key, value in axis.get_metadata().items()}

    def iter_blocks(self, part: _Part, arrays: ChunkedArrays) -> Iterator[Block]:
        """Yield the blocks of `arrays` with every column. A missing value is NaN or ""."""
        mappings: dict[str, tuple[int, list[int], np.ndarray]] = {}
        for axis in self._axes:
            mapping = (axis.count, *axis.add_quantities(arrays.metadata))
            mappings |= dict.fromkeys(axis.array_names, mapping)
        names = sorted(self._templates, key=self._get_column_rank)
        for block in arrays.blocks:
            row_count = len(block["times"])
            columns = {}
            for name, dtype in self._identifier_dtypes.items():
                column_name = ALTERNATIVE_NAMES.get(name, name) if name in self._meta_keys else name
                columns[column_name] = np.full(row_count, part.identifiers[name], dtype)
            for name in names:
                template = self._templates[name]
                if template.ndim > 1 and name in mappings:
                    count, indices, factors = mappings[name]
                    columns[name] = np.full((row_count, count), np.nan, template.dtype)
                    if name in block:
                        columns[name][:, indices] = block[name] * factors
                else:
                    columns[name] = _conform_rows(block.get(name), template, row_count)
            yield columns

    def _get_column_rank(self, name: str) -> int:
        """The conditions come before the measurements."""
        if (
            name.removeprefix(RENAMED_KEY_PREFIX) in self._meta_keys
            and self._templates[name].ndim == 1
        ):
            return 0
        if name in ("event", "label"):
            return 1
        return 2 if name.startswith(DATA_COLUMN_PREFIX) else 3


def _concatenate_parts(iter_parts: Callable[[], Iterator[_Part]]) -> ChunkedArrays:
    schema = _Schema()
    causes: dict[int, str] = {}  # why a part has no rows, by its index
    included_count = 0
    metadata: Mapping[str, Any] = {}
    for index, part in enumerate(iter_parts()):
        try:
            arrays = part.read_rows()
            schema.add_part(part, arrays)
        except NoRowsError as error:
            causes[index] = str(error)
        else:
            included_count += 1
            metadata = arrays.metadata if included_count == 1 else {}
    if not included_count:
        raise ValueError(causes[0])
    for cause in causes.values():
        logger.warning("Left out: %s", cause)
    blocks = chain.from_iterable(
        schema.iter_blocks(part, part.read_rows())
        for index, part in enumerate(iter_parts())
        if index not in causes
    )
    return ChunkedArrays(blocks, {**metadata, **schema.get_metadata()})


def _promote_dtypes(first: np.dtype, second: np.dtype) -> np.dtype:
    if (first.kind == "U") == (second.kind == "U"):
        return np.result_type(first, second)
    return np.result_type(first if first.kind == "U" else second, NUMBER_TEXT_DTYPE)


def _conform_rows(rows: np.ndarray | None, template: np.ndarray, row_count: int) -> np.ndarray:
    is_text = template.dtype.kind == "U"
    if rows is None:
        return np.full((row_count, *template.shape[1:]), "" if is_text else np.nan, template.dtype)
    if is_text and rows.dtype.kind != "U":  # another session has text under this event key
        texts = ["" if np.isnan(value) else str(value).removesuffix(".0") for value in rows]
        return np.array(texts, template.dtype)
    return rows.astype(template.dtype, copy=False)
