"""What the differences between streams show: how correlated their errors are, and any conflict.

Calibrated streams with independent errors differ by the sum of their variances. Smaller
differences mean shared errors, and larger ones that the streams contradict each other.
"""

from collections.abc import Sequence

import numpy as np

MIN_CORRELATION = 0.2  # a margin for heavy tails and for the error of the estimate
CORRELATION_TIME_CONSTANT_S = 30.0
INITIAL_WEIGHT_S = 0.25  # the correlation starts at 1, with the weight of this much data
DISAGREEMENT_TIME_CONSTANT_S = 1.0
MAX_FRAME_WEIGHT_S = 0.1
# Limits on a squared difference, as a multiple of the sum of the two variances.
MAX_CORRELATION_SCORE = 9.0  # a larger one is clipped when the correlation is estimated
MAX_FRAME_SCORE = 16.0  # of any value in one frame
MAX_RECENT_MEAN_SCORE = 3.0  # of the recent averages' mean over the values


class AgreementMonitor:
    """Tracks the differences between each two of `member_count` streams, in `target_count` values.

    Attributes:
        conflict: The indices of two streams that contradict each other in the latest frame, if any.
        variance_factors: By how much each value's variance (D,) must grow to explain the recent
            differences. It is at least 1.
    """

    def __init__(self, member_count: int, target_count: int) -> None:
        self.conflict: tuple[int, int] | None = None
        self.variance_factors = np.ones(target_count)
        self._score_sums = np.zeros((member_count, member_count, 2, target_count))
        self._score_weights = np.zeros((member_count, member_count, 2, 1))
        self._product_sum = 0.0
        self._square_sum = 0.0

    @property
    def correlation(self) -> float:
        """The correlation of the streams' noise, from `MIN_CORRELATION` to 1."""
        estimate = (self._product_sum + INITIAL_WEIGHT_S) / (self._square_sum + INITIAL_WEIGHT_S)
        return MIN_CORRELATION + (1 - MIN_CORRELATION) * min(max(estimate, 0), 1)

    def update(
        self,
        indices: Sequence[int],
        scores: np.ndarray,
        prior_fractions: np.ndarray,
        noise_fractions: np.ndarray,
        interval_s: float,
    ) -> None:
        """Take the differences between the M streams at `indices`.

        Args:
            indices: The streams that have an answer.
            scores: The squared differences over the sums of the variances, shape (M, M, V, D). The
                V vectors are the pose and, if it is known, the velocity.
            prior_fractions: How much of a pose's expected score (M, M, D) the shared prior removes.
            noise_fractions: How much more of it fully correlated noise would remove.
            interval_s: The time since the previous frame.
        """
        weight_s = min(interval_s, MAX_FRAME_WEIGHT_S)
        pairs = np.triu_indices(len(indices), 1)
        scores = scores[pairs]
        pair_indices = np.array(indices)[np.array(pairs)]
        recent_scores = self._average_scores(pair_indices, scores, weight_s)
        self.variance_factors = np.maximum(recent_scores[:, 0].max(axis=0), 1)
        is_conflicting = (scores[:, 0].max(axis=1) > MAX_FRAME_SCORE) | (
            recent_scores.mean(axis=2).max(axis=1) > MAX_RECENT_MEAN_SCORE
        )
        self.conflict = None
        if is_conflicting.any():
            first_index, second_index = pair_indices[:, is_conflicting.argmax()].tolist()
            self.conflict = (first_index, second_index)
            return
        # This is a least-squares fit of `deficits` = r × `slopes`.
        deficits = 1 - prior_fractions[pairs] - np.minimum(scores[:, 0], MAX_CORRELATION_SCORE)
        slopes = noise_fractions[pairs]
        decay = 1 - weight_s / CORRELATION_TIME_CONSTANT_S
        self._product_sum = decay * self._product_sum + weight_s * float(np.mean(slopes * deficits))
        self._square_sum = decay * self._square_sum + weight_s * float(np.mean(slopes * slopes))

    def _average_scores(
        self, pair_indices: np.ndarray, scores: np.ndarray, weight_s: float
    ) -> np.ndarray:
        """Update and return the moving averages (P, V, D) of the P pairs in `pair_indices`."""
        index = (*pair_indices, slice(scores.shape[1]))
        decay = 1 - weight_s / DISAGREEMENT_TIME_CONSTANT_S
        sums = decay * self._score_sums[index] + weight_s * np.minimum(scores, MAX_FRAME_SCORE)
        weights = decay * self._score_weights[index] + weight_s
        self._score_sums[index] = sums
        self._score_weights[index] = weights
        return sums / weights
