"""The inference node: from a stream's frames to their statuses and posteriors.

A node uses no socket and no clock, so live and offline runs share it.
"""

from collections.abc import Sequence

import numpy as np

from vlip.drivers.messages import Frame, GapDetector, compute_sensor_time
from vlip.models.core.problem import ModelSpec
from vlip.models.deployment.model_file import SKIPPED_COUNT_INDEX
from vlip.pipeline.backends import Executor, ExecutorSpec, open_executor
from vlip.pipeline.backends.base import PSEUDO_MAXIMUM_INDEX, RANDOM_SAMPLE_SLICE
from vlip.pipeline.inference.frame_rate import RateMonitor
from vlip.pipeline.inference.frame_status import OVERFLOW_REASON, FrameMonitor, Status
from vlip.pipeline.inference.geometry import Geometry
from vlip.pipeline.inference.motion import Motion, create_motion
from vlip.pipeline.inference.noise import NoiseSource
from vlip.pipeline.inference.posterior import Posterior

# A frame is missing if the interval exceeds the frame period by this fraction. Stamps have jitter,
# so that is more than a half.
MIN_MISSING_FRAME_FRACTION = 0.75


class SkipCounter:
    """Counts the frames that a recurrent model has not seen since the last one that it accepted.

    They are those that `seq` omits or, if more, those that the time implies. The time of a live
    source that numbers its sequences is ignored, since it may be an arrival time or a slow replay.

    Attributes:
        previous: The `seq` and the time of the last accepted frame. The caller updates it.
        follows_pause: Whether the last interval was a pause. The caller clears it for a sequence.
    """

    def __init__(self, spec: ModelSpec) -> None:
        self._rate_hz = spec.frame_spec.rate_hz
        self._max_count = spec.history_length // 4  # the most that the model is trained for
        self.follows_pause = False
        self.previous = (0, 0.0)

    def count_skipped_frames(self, frame: Frame, time_s: float) -> int | None:
        """Return the count for `frame`, or None after a pause that is too long to bridge.

        If every interval is such a pause, the times are in another unit, and only `seq` counts.
        """
        previous_seq, previous_time_s = self.previous
        count = frame.seq - previous_seq - 1
        if frame.sequence is None or frame.source_time is not None:
            implied_count = (time_s - previous_time_s) * self._rate_hz - MIN_MISSING_FRAME_FRACTION
            followed_pause = self.follows_pause
            self.follows_pause = implied_count >= count + self._max_count + 1
            if self.follows_pause and not followed_pause:
                return None
            if not self.follows_pause and implied_count > count:
                count = int(implied_count)
        return min(count, self._max_count)


class InferenceNode:
    """One stream's row in an executor's batch, with that stream's history.

    Each frame goes through these phases, between which the caller runs the executor once for
    the whole batch:

    1. `stage_frame`, then `Executor.run_summary`.
    2. `classify_frame`. `monitor` then has the status, `posterior` the pose and its interval, and
       `motion` the velocity.
    3. If samples are needed: `stage_noise`, then `Executor.run_sampler`.
    4. `update_history`.

    Attributes:
        input: The executor's input, with the shape and type of a frame. A frame whose `data` is
            this array is staged without a copy.
        motion: It is None for a model with no velocity, and for a node of offline inference.
        stamp_speed: The multiple of real time at which the frames are stamped, or 0 if the stamps
            say nothing about the sensor's time.
    """

    def __init__(self, executor: Executor, batch_index: int, noise: NoiseSource) -> None:
        self.executor = executor
        self.model = executor.spec.model
        self.monitor = FrameMonitor(self.model)
        self.posterior = Posterior(executor, batch_index)
        self.geometry = Geometry(self.model.spec)
        self.motion: Motion | None = None
        self.stamp_speed = 1.0
        self._noise_source = noise
        self._step = executor.step.get_batch_item(batch_index)
        self._step.noise[PSEUDO_MAXIMUM_INDEX] = 0
        self._signals = executor.summary.signals[batch_index]
        frame_spec = self.model.spec.frame_spec
        self.input = self._step.frame.reshape(-1).view(frame_spec.dtype).reshape(frame_spec.shape)
        self._has_history = self.model.spec.history_length > 1
        self._gap_detector = GapDetector(self.model.spec)
        self._skip_counter = SkipCounter(self.model.spec) if self.model.spec.is_recurrent else None
        self._rate_monitor = RateMonitor(self.model) if RateMonitor.supports(self.model) else None
        self._rate_hz = frame_spec.rate_hz
        self._time_s = 0.0
        self._follows_gap = True
        self._staged_frame: Frame | None = None
        self._noise_seq: int | None = None

    def __call__(self, frame: Frame) -> Posterior | None:
        """Run every phase for `frame` alone. Returns None if it is absent or invalid."""
        self.stage_frame(frame)
        self.executor.run_summary()
        self.classify_frame()
        if self.monitor.has_pose:
            self.stage_noise()
            self.executor.run_sampler()
        self.update_history()
        return self.posterior if self.monitor.has_pose else None

    def stage_frame(self, frame: Frame) -> None:
        """Write `frame` to the executor's input, or mark it invalid if it cannot be converted."""
        self._staged_frame = None
        self._time_s = compute_sensor_time(frame, self.stamp_speed, self._rate_hz)
        if frame.data is not self.input and (reason := self._copy_input(frame)):
            self.monitor.reject(Status.INVALID, reason)
            if self.motion:
                self.motion.update(frame, self._time_s, may_follow_gap=True)
            return
        self._staged_frame = frame
        self._follows_gap = self._gap_detector.detect_gap(frame)
        if self._follows_gap or not self.monitor.history_length:
            self.reset_history()
            if self._skip_counter:
                self._skip_counter.follows_pause = False
        elif self._skip_counter:
            skipped_count = self._skip_counter.count_skipped_frames(frame, self._time_s)
            if skipped_count is None:
                self.reset_history()
            elif skipped_count:
                self._step.state[SKIPPED_COUNT_INDEX] = skipped_count
        if self._rate_monitor:
            if self._follows_gap:
                self._rate_monitor.reset()
            self.monitor.has_wrong_rate = self._rate_monitor.detect_wrong_rate(frame, self._time_s)
        if self.executor.summary_reads_noise:
            self.stage_noise()

    def classify_frame(self) -> None:
        """Give the staged frame its status."""
        if self._staged_frame is None:
            return
        while not self.monitor.classify(self._step.frame, self._signals.tolist()):
            self.reset_history()
            self.executor.run_summary()  # the batch's other rows get the same results again
        self.posterior.history_length = self.monitor.history_length
        if self.motion:
            self.motion.update(self._staged_frame, self._time_s, self._follows_gap)

    def stage_noise(self) -> None:
        """Write the staged frame's noise to the executor's input."""
        frame = self._staged_frame
        if frame is not None and frame.seq != self._noise_seq:
            self._step.noise[RANDOM_SAMPLE_SLICE] = self._noise_source.get_noise(frame.seq)
            self._noise_seq = frame.seq

    def update_history(self) -> None:
        """Make the staged frame part of the history, unless the monitor keeps it out."""
        if self.monitor.was_classified:
            self._gap_detector.previous_frame = self._staged_frame
        if self.motion:
            self.motion.prepare()
        if self._has_history and self.monitor.is_accepted:
            self._step.state[...] = self._step.next_state
            if self._skip_counter and self._staged_frame:
                self._skip_counter.previous = (self._staged_frame.seq, self._time_s)

    def reset_history(self) -> None:
        """Treat the next frame as the first of its stream."""
        self._step.state[...] = 0
        self.monitor.reset()

    def _copy_input(self, frame: Frame) -> str:
        """Return why the frame cannot be the model's input, or "" once it has been copied."""
        data = frame.data
        if data is None:
            return frame.decode_error
        frame_spec = self.model.spec.frame_spec
        if not frame_spec.is_compatible(data.shape, data.dtype):
            return f"wrong shape or type: {data.dtype} {data.shape}, not {frame_spec}"
        if data.itemsize <= self.input.itemsize:  # the conversion cannot overflow
            self.input[...] = data
            return ""
        try:
            with np.errstate(over="raise"):
                self.input[...] = data
        except FloatingPointError:
            return OVERFLOW_REASON
        return ""


def open_nodes(backend: str, spec: ExecutorSpec, seeds: Sequence[int]) -> list[InferenceNode]:
    """Return a node for each of `spec.batch_size` seeds. They share one executor."""
    executor = open_executor(backend, spec)
    noise_sources = {seed: create_noise_source(executor, seed) for seed in set(seeds)}
    nodes = []
    for batch_index, seed in enumerate(seeds):
        node = InferenceNode(executor, batch_index, noise_sources[seed])
        node.motion = create_motion(spec.model, spec.level, node.posterior, node.monitor)
        nodes.append(node)
    return nodes


def open_node(backend: str, spec: ExecutorSpec, seed: int = 0) -> InferenceNode:
    """Return a node that shares its executor with no other."""
    return open_nodes(backend, spec, [seed])[0]


def create_noise_source(executor: Executor, seed: int) -> NoiseSource:
    """Return the source of the noise for the random samples of `executor`."""
    noise_size = executor.step.noise.shape[-1]
    shape = (executor.spec.sample_count, noise_size)
    return NoiseSource(seed, shape, is_pooled=executor.spec.model.supports_batching)
