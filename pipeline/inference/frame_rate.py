"""Detecting frames that arrive at another rate than a model with history was trained for."""

from collections import deque

from vlip.drivers.messages import Frame
from vlip.models.deployment.model_file import Model

MAX_RATE_RATIO = 1.25  # or its inverse
# Beyond this ratio, frames are played without a pace, or their times are not in seconds.
MAX_PLAUSIBLE_RATE_RATIO = 8
MAX_INTERVAL_COUNT = 24
MIN_INTERVAL_COUNT = 4
MIN_WRONG_FRACTION = 0.8  # of the intervals; dropped frames and bursts affect fewer


class RateMonitor:
    """Compares the latest intervals, which all lie within one history, with the frame period."""

    def __init__(self, model: Model) -> None:
        self._rate_hz = model.spec.frame_spec.rate_hz
        self._interval_count = min(model.spec.history_length - 1, MAX_INTERVAL_COUNT)
        self._ratios: deque[float] = deque(maxlen=self._interval_count)  # to the frame period
        self._previous: tuple[int, float] | None = None

    @staticmethod
    def supports(model: Model) -> bool:
        """Return whether the rate matters to `model`, and was known when it was trained."""
        is_known = model.spec.profile or model.training_metadata.get("has_measured_rate")
        return bool(is_known) and model.spec.history_length > MIN_INTERVAL_COUNT

    def reset(self) -> None:
        """Forget the earlier frames, as at the start of a sequence."""
        self._ratios.clear()
        self._previous = None

    def detect_wrong_rate(self, frame: Frame, time_s: float) -> bool:
        """Record `frame`, whose time at the sensor is `time_s`, and return the verdict.

        A live source that numbers its sequences may be a slow replay, so its stamps are ignored.
        """
        previous = self._previous
        self._previous = (frame.seq, time_s)
        if previous is None or frame.seq <= previous[0]:
            return False
        if frame.sequence is not None and frame.source_time is None:
            return False
        ratio = (time_s - previous[1]) * self._rate_hz / (frame.seq - previous[0])
        ratios = self._ratios
        ratios.append(ratio)
        mean_ratio = sum(ratios) / len(ratios)
        if 1 / MAX_RATE_RATIO <= mean_ratio <= MAX_RATE_RATIO:
            return False
        # A live driver is often irregular as it starts, so its verdict needs every interval.
        is_live = frame.source_time is None
        if len(ratios) < (self._interval_count if is_live else MIN_INTERVAL_COUNT):
            return False
        if not 1 / MAX_PLAUSIBLE_RATE_RATIO < mean_ratio < MAX_PLAUSIBLE_RATE_RATIO:
            return False
        # The threshold on one interval is halfway to the limit, which allows for jitter.
        threshold = MAX_RATE_RATIO**0.5
        if mean_ratio > 1:
            wrong_count = sum(ratio > threshold for ratio in ratios)
        else:
            wrong_count = sum(ratio < 1 / threshold for ratio in ratios)
        return wrong_count >= MIN_WRONG_FRACTION * len(ratios)
