"""The small stored models, which need no training."""

from pathlib import Path

import numpy as np
import pytest

from vlip.pipeline import api

ESTIMATOR_DIRECTORY = Path(__file__).parents[3] / "stored" / "estimators"


@pytest.fixture(scope="session")
def load_estimator():
    """Return a function that loads a stored model by name, with an array of frames for it."""

    def load_model_and_frames(name):
        with np.load(ESTIMATOR_DIRECTORY / f"{name}.npz") as arrays:
            return api.Model.load(ESTIMATOR_DIRECTORY / f"{name}.vlip"), arrays["frames"]

    return load_model_and_frames
