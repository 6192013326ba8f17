"""The mistakes in a frame's layout that no single frame reveals, such as a mirrored grid."""

import math
from collections.abc import Iterator
from itertools import permutations, product
from typing import NamedTuple

import numpy as np

MAX_RECEIVER_COUNT = 4


class Layout(NamedTuple):
    """A rearrangement of a frame's F real values.

    Attributes:
        mistakes: What it undoes, as phrases. There are none for the identity.
        value_indices: The index of the sensor's value for each of the model's, shape (F,).
        value_signs: The factor on each of those, shape (F,).
    """

    mistakes: tuple[str, ...]
    value_indices: np.ndarray
    value_signs: np.ndarray


type _Rearrangement = tuple[tuple[str, ...], np.ndarray]  # the mistakes, and each cell's index


def list_layouts(shape: tuple[int, ...], is_complex: bool) -> list[Layout]:
    """Return the plausible layouts of frames of `shape`, with the identity first."""
    cells = np.arange(math.prod(shape)).reshape(shape)
    layouts: dict[bytes, Layout] = {}
    for mistakes, indices in _rearrange_radar(cells) if is_complex else _rearrange_grids(cells):
        indices = indices.ravel()
        variants = [Layout(mistakes, indices, np.ones(len(indices), np.float32))]
        if is_complex:
            indices = (2 * indices[:, None] + np.arange(2)).ravel()
            signs = np.resize(np.float32([1, -1]), len(indices))
            variants = [
                Layout(mistakes, indices, abs(signs)),
                Layout((*mistakes, "the samples are conjugated"), indices, signs),
            ]
        for layout in variants:
            layouts.setdefault(indices.tobytes() + layout.value_signs.tobytes(), layout)
    return sorted(layouts.values(), key=lambda layout: len(layout.mistakes))


def _rearrange_radar(cells: np.ndarray) -> Iterator[_Rearrangement]:
    """Permute a short first axis of receivers, and reverse the Doppler axis about its middle."""
    has_receivers = cells.ndim > 1 and len(cells) <= MAX_RECEIVER_COUNT
    orders = list(permutations(range(len(cells)))) if has_receivers else [()]
    for order, is_reversed in product(orders, (False, True)):
        mistakes = []
        indices = cells
        if order != orders[0]:
            arrival_order = ", ".join(str(1 + index) for index in np.argsort(order))
            mistakes.append(f"the receivers arrive in the order {arrival_order}")
            indices = indices[list(order)]
        if is_reversed and cells.ndim:
            mistakes.append("the Doppler axis is reversed")
            indices = np.roll(indices[..., ::-1], 1 - cells.shape[-1] % 2, axis=-1)
        yield tuple(mistakes), indices


def _rearrange_grids(cells: np.ndarray) -> Iterator[_Rearrangement]:
    """Mirror and transpose the last two axes, and a first axis that is a flat square of zones."""
    yield (), cells
    if cells.ndim >= 2:
        yield from _rearrange_grid(cells.reshape(-1, *cells.shape[-2:], 1))
    if cells.ndim and (side := math.isqrt(len(cells))) ** 2 == len(cells):
        yield from _rearrange_grid(cells.reshape(1, side, side, -1))
    if cells.ndim == 1:
        yield ("the values are in reverse order",), cells[::-1]


def _rearrange_grid(cells: np.ndarray) -> Iterator[_Rearrangement]:
    """Rearrange axes 1 and 2 of the four-dimensional `cells`."""
    channel_count, row_count, column_count, _ = cells.shape
    for is_transposed, mirrors_rows, mirrors_columns in product((False, True), repeat=3):
        mistakes = []
        indices = cells
        if is_transposed:
            mistakes.append("rows and columns are swapped")
            indices = indices.reshape(channel_count, column_count, row_count, -1).swapaxes(1, 2)
        if mirrors_rows:
            mistakes.append("the rows are in reverse order")
            indices = indices[:, ::-1]
        if mirrors_columns:
            mistakes.append("the columns are in reverse order")
            indices = indices[:, :, ::-1]
        yield tuple(mistakes), indices
