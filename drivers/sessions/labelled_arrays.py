"""The frames of a recorded stream and its truth, as the arrays of a file of pairs."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from vlip.drivers.concatenation import concatenate_blocks
from vlip.drivers.source import Reading, Source, Truth


def read_labelled_arrays(source: Source) -> dict[str, np.ndarray]:
    """Return the `frames` of `source`, with `targets` that are NaN where it has no truth.

    Raises:
        ValueError: If no frame has a truth.
    """
    truths: list[Truth | None] = []

    def iter_readings() -> Iterator[Reading]:
        for reading in source.iter_labelled_readings(None):
            truths.append(reading.truth)
            yield reading

    arrays = concatenate_blocks(replace(source, iter_readings=iter_readings).iter_blocks())
    first_truth = next((truth for truth in truths if truth and truth.value), None)
    if first_truth is None:
        raise ValueError(f"{source.name} holds frames but no targets; add them with vlip pair")
    targets = np.full((len(truths), len(first_truth.names)), np.nan, np.float32)
    for row, truth in enumerate(truths):
        if truth and truth.value:
            if truth.names != first_truth.names or truth.units != first_truth.units:
                raise ValueError(
                    f"the streams of {source.name} have truths with different names or units; "
                    "label their frames with vlip pair"
                )
            targets[row] = np.array(truth.value, float)
    metadata = source.get_metadata() | {"names": first_truth.names, "units": first_truth.units}
    return arrays | {"targets": targets} | {key: np.array(value) for key, value in metadata.items()}
