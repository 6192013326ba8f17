"""The rules that give a frame its status, for live and offline use alike."""

import math
from collections.abc import Sequence
from enum import StrEnum

import numpy as np

from vlip.calibration.novelty import count_ties
from vlip.models.core.problem import NOVEL, OUT_OF_RANGE, ModelSpec
from vlip.models.core.scores import (
    ABSENCE_THRESHOLD,
    ANOMALY_PROBABILITY_THRESHOLD,
    ANOMALY_THRESHOLD,
    FAINT_THRESHOLD,
)
from vlip.models.deployment.model_file import Model

# A target below `FAINT_THRESHOLD` is absent if its probability of being there and in range is
# below this.
MIN_IN_RANGE_PROBABILITY = 0.03

# Thresholds on a frame's novelty, and the minimum novelty of four kinds of fault.
UNFAMILIAR_THRESHOLD = 1.0
OUTLIER_THRESHOLD = 3.0
SATURATED_NOVELTY = 2 * OUTLIER_THRESHOLD
FROZEN_NOVELTY = 2.0
WRONG_RATE_NOVELTY = 2.0
MIN_ANOMALY_NOVELTY = 1.001  # stays above 1 in single precision

SATURATED_FRACTION = 0.45  # the minimum fraction of a saturated frame's values at its peak
FROZEN_AFTER_S = 2.0
MIN_FROZEN_FRAME_COUNT = 8
MIN_FRAME_SIZE = 16  # values; a smaller frame may look saturated by chance

# Fractions of a model's history length.
WARM_UP_FRACTION = 0.25
OUTLIER_RUN_FRACTION = 0.25

OVERFLOW_REASON = "values too large for the model"
# The reasons for an unfamiliar frame, in addition to `ModelSpec.anomalies`.
SATURATED_REASON = "saturated"
FROZEN_REASON = "frozen"
WRONG_RATE_REASON = "wrong_rate"


class Status(StrEnum):
    """The status of one frame's answer. `docs/concepts.md` defines each value."""

    OK = "ok"
    WARMING = "warming"
    UNFAMILIAR = "unfamiliar"
    ABSENT = "absent"
    INVALID = "invalid"


class RepeatCounter:
    """Counts the consecutive frames that are equal to their predecessor."""

    def __init__(self) -> None:
        self.count = 0
        self._previous_bytes = b""

    def update(self, frame: np.ndarray) -> int:
        """Record the next frame, and return the new count, which is 0 if the frame differs."""
        frame_bytes = frame.tobytes()
        self.count = self.count + 1 if frame_bytes == self._previous_bytes else 0
        self._previous_bytes = frame_bytes
        return self.count


def get_frozen_frame_count(spec: ModelSpec) -> int:
    """Return how many repeats of one frame mean that the sensor is frozen."""
    return max(math.ceil(FROZEN_AFTER_S * spec.frame_spec.rate_hz), MIN_FROZEN_FRAME_COUNT)


def get_max_outlier_run(spec: ModelSpec) -> int:
    """Return how many consecutive outliers are kept out of a model's history."""
    return int(OUTLIER_RUN_FRACTION * spec.history_length)


class FrameMonitor:
    """Classifies the consecutive frames of one stream, and decides which enter its history.

    Attributes:
        status: The `Status` of the latest frame, which the next attributes describe too.
        reason: Why the frame is invalid or unfamiliar, or else "".
        has_pose: Whether the frame is neither absent nor invalid.
        novelty: Above 1 is unfamiliar. It is NaN if `has_pose` is false.
        was_classified: Whether the status came from the model's scores. It does not for a blank
            or invalid frame, which counts as a frame that never arrived.
        is_accepted: Whether the model's next state may become its state.
        history_length: How many frames have been accepted since the history was reset.
        has_wrong_rate: Whether frames arrive at another rate than the model's. The caller sets it.
    """

    def __init__(self, model: Model) -> None:
        frame_size = model.probe.frame.size
        self._thresholds = model.calibration.novelty_thresholds
        self._max_peak_count = math.inf
        self._max_repeat_count = math.inf
        if frame_size >= MIN_FRAME_SIZE:
            calibrated_peak_count = self._thresholds.max_peak_count
            self._max_peak_count = max(calibrated_peak_count, SATURATED_FRACTION * frame_size)
        if frame_size >= MIN_FRAME_SIZE or not self._thresholds.allows_repeats:
            self._max_repeat_count = get_frozen_frame_count(model.spec)
        self._anomalies = model.spec.anomalies
        detects_faint_targets = model.detects_absence and OUT_OF_RANGE in self._anomalies
        self._faint_threshold = FAINT_THRESHOLD if detects_faint_targets else -math.inf
        self._is_recurrent = model.spec.is_recurrent
        self._detects_absence = model.detects_absence
        self._absence_threshold = ABSENCE_THRESHOLD if model.detects_absence else -math.inf
        self._warm_up_length = WARM_UP_FRACTION * model.spec.history_length
        self._max_outlier_run = get_max_outlier_run(model.spec)
        self.has_wrong_rate = False
        self.reject(Status.ABSENT)
        self.reset()

    def reset(self) -> None:
        """Clear the history, as after a gap."""
        self.history_length = 0
        self._history_has_outliers = False
        self._outlier_run = self._max_outlier_run
        self._repeat_counter = RepeatCounter()

    def reject(self, status: Status, reason: str = "") -> None:
        """Give the latest frame no pose, and leave the history as it is."""
        self.status = status
        self.reason = reason
        self.novelty = math.nan
        self.has_pose = False
        self.was_classified = False
        self.is_accepted = False

    def classify(self, frame: np.ndarray, signals: Sequence[float]) -> bool:
        """Classify a real-valued `frame`, given its row of `Summary.signals`.

        Returns False if the signals came from a history of outliers that this frame ends. The
        caller must then reset the history, run the model again, and call this again.
        """
        presence_logit, residual_score, *anomaly_logits, energy, peak, zero_count = signals
        if not math.isfinite(energy):
            self.reject(Status.INVALID, describe_non_finite(frame))
            return True
        if energy == 0 and self._detects_absence:
            self.reject(Status.ABSENT)
            return True
        if not math.isfinite(presence_logit + residual_score):  # the latter depends on the mean
            self.reject(Status.INVALID, OVERFLOW_REASON)
            self.history_length = 0
            return True

        if zero_count > self._thresholds.max_zero_count:
            zero_count = self._thresholds.count_unexplained_zeros(frame, zero_count)
        novelty = self._thresholds.compute_novelty(residual_score, zero_count)
        # Each value at the peak adds peak² to the energy, so this bound usually avoids the count.
        could_be_saturated = peak * peak * self._max_peak_count <= energy
        is_saturated = False
        if could_be_saturated:
            _, peak_count = count_ties(frame)
            is_saturated = peak_count > self._max_peak_count
            if is_saturated:
                novelty = max(novelty, SATURATED_NOVELTY)
        is_absent = presence_logit < self._absence_threshold
        if presence_logit < self._faint_threshold and not is_absent:
            out_of_range_logit = anomaly_logits[self._anomalies.index(OUT_OF_RANGE)]
            probability = _compute_sigmoid(presence_logit) * _compute_sigmoid(-out_of_range_logit)
            is_absent = probability < MIN_IN_RANGE_PROBABILITY
        is_anomalous = bool(anomaly_logits) and max(anomaly_logits) > ANOMALY_THRESHOLD
        is_ordinary = not (is_absent or is_anomalous)
        if self._history_has_outliers and novelty <= UNFAMILIAR_THRESHOLD and is_ordinary:
            return False

        if novelty <= OUTLIER_THRESHOLD:
            self._outlier_run = 0
            self.is_accepted = True
        else:
            is_recognised = self._is_recurrent and not (is_ordinary or is_saturated)
            is_first_frame = self.history_length == 0
            self.is_accepted = self._accept_outlier(is_recognised, is_absent) or is_first_frame
        if self.is_accepted:
            self.history_length += 1

        reason = NOVEL
        if is_anomalous:
            logit = max(anomaly_logits)
            reason = self._anomalies[anomaly_logits.index(logit)]
            novelty = max(novelty, _compute_anomaly_novelty(logit))
        elif presence_logit < self._faint_threshold and self.history_length >= self._warm_up_length:
            reason = OUT_OF_RANGE
            novelty = max(novelty, MIN_ANOMALY_NOVELTY)
        if self.has_wrong_rate:
            reason = WRONG_RATE_REASON
            novelty = max(novelty, WRONG_RATE_NOVELTY)
        if self._repeat_counter.update(frame) >= self._max_repeat_count:
            reason = FROZEN_REASON
            novelty = max(novelty, FROZEN_NOVELTY)
        self.reason = ""
        self.was_classified = True
        self.has_pose = not is_absent
        self.novelty = math.nan if is_absent else novelty
        if is_absent:
            self.status = Status.ABSENT
        elif novelty > UNFAMILIAR_THRESHOLD:
            self.status = Status.UNFAMILIAR
            self.reason = SATURATED_REASON if is_saturated else reason
        elif self.history_length < self._warm_up_length:
            self.status = Status.WARMING
        else:
            self.status = Status.OK
        return True

    def _accept_outlier(self, is_recognised: bool, is_absent: bool) -> bool:
        """Return false until the outliers outlast `get_max_outlier_run` frames.

        A recurrent model has learned the absences and anomalies that it recognises, and must see
        them. Only the first is kept out, since it may be an isolated fault.
        """
        self._outlier_run += 1
        if is_recognised:
            return self._outlier_run > 1
        if self._outlier_run <= self._max_outlier_run:
            return False
        if self._max_outlier_run and not is_absent:
            self._history_has_outliers = True
        return True


def _compute_sigmoid(logit: float) -> float:
    return 0.5 + 0.5 * math.tanh(0.5 * logit)  # this form cannot overflow


def _compute_anomaly_novelty(logit: float) -> float:
    """Return an anomaly's probability relative to its threshold, for a `logit` above that."""
    novelty = _compute_sigmoid(logit) / ANOMALY_PROBABILITY_THRESHOLD
    return max(novelty, MIN_ANOMALY_NOVELTY)


def describe_non_finite(frame: np.ndarray) -> str:
    """Return why the sum of squares of `frame` is not finite."""
    if np.isinf(frame).any():
        return "an infinity in the frame"
    if np.isnan(frame).any():
        return "all NaN" if np.isnan(frame).all() else "NaN in the frame"
    return OVERFLOW_REASON
