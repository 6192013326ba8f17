"""The layout of `scores`, the output of a model's step that summarises its posterior.

For K scored values (`ModelSpec.scored_space`) and A `ModelSpec.anomalies`, the columns of `scores`
are K means, K scales, the presence logit, the residual score and A anomaly logits.
"""

import math
from typing import NamedTuple

import numpy as np

TRAILING_COLUMN_COUNT = 2  # the presence logit and the residual score
REJECTED_FRAME_SCORE = 1e9  # added to the residual score of a frame that its front end rejects

# In log odds of presence. It is below 0, since an uncertain pose is better than a missed target.
ABSENCE_THRESHOLD = math.log(1 / 4)
# Below these log odds, a target is too faint for `ok`, if the model detects `OUT_OF_RANGE`.
FAINT_THRESHOLD = math.log(4)
# A frame is unfamiliar if the model gives one of its anomalies a higher probability than this.
ANOMALY_PROBABILITY_THRESHOLD = 0.3
ANOMALY_THRESHOLD = math.log(ANOMALY_PROBABILITY_THRESHOLD / (1 - ANOMALY_PROBABILITY_THRESHOLD))


class Scores[Array](NamedTuple):
    """The parts of `scores` in their stored order, as NumPy arrays or torch tensors.

    Concatenating the fields along their last axis gives `scores`.

    Attributes:
        mean: The posterior mean of each scored value, shape (..., K), in its own units.
        scale: The predicted scale of each value's error, shape (..., K), in the same units.
        presence_logit: The log odds that a target is present, shape (..., 1).
        residual_score: How badly the frame fits the predicted pose, shape (..., 1).
        anomaly_logits: The log odds of each anomaly if a target is present, shape (..., A), or
            None if A is 0.
    """

    mean: Array
    scale: Array
    presence_logit: Array
    residual_score: Array
    anomaly_logits: Array | None = None


def unpack_scores(scores: np.ndarray, anomaly_count: int = 0) -> Scores[np.ndarray]:
    """Return views of the parts of `scores`, whose shape is (..., 2K + 2 + `anomaly_count`)."""
    value_count = (scores.shape[-1] - TRAILING_COLUMN_COUNT - anomaly_count) // 2
    trailing_columns = scores[..., 2 * value_count :]
    return Scores(
        mean=scores[..., :value_count],
        scale=scores[..., value_count : 2 * value_count],
        presence_logit=trailing_columns[..., :1],
        residual_score=trailing_columns[..., 1:2],
        anomaly_logits=trailing_columns[..., TRAILING_COLUMN_COUNT:] if anomaly_count else None,
    )
