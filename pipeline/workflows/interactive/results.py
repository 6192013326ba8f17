"""The dictionaries of arrays that the API returns, with a short `repr`."""

from collections.abc import Mapping
from typing import override

import numpy as np

from vlip.models.core.spaces import TargetSpace


class ArrayDict(dict[str, np.ndarray]):
    """A `dict` of arrays whose `repr` gives each array's shape in place of its values."""

    @override
    def __repr__(self) -> str:
        entries = ", ".join(f"{name}: {np.shape(array)}" for name, array in self.items())
        return f"<{type(self).__name__} {entries}>"


class InferenceResult(ArrayDict):
    """The arrays of `infer`.

    Attributes:
        space: The model's targets.
        level: The nominal coverage of the intervals.
    """

    def __init__(self, arrays: Mapping[str, np.ndarray], space: TargetSpace, level: float) -> None:
        super().__init__(arrays)
        self.space = space
        self.level = level
