"""Sending records to Rerun from a background thread."""

import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from queue import Empty, Full, Queue
from threading import Event, Thread

import rerun as rr

from vlip.tools.viewer.frame_batch import TIMELINE
from vlip.tools.viewer.layout import build_blueprint
from vlip.tools.viewer.records import FrameRecord, Notification, Record
from vlip.tools.viewer.scene import Scene

MAX_QUEUED_RECORDS = 64
POLL_INTERVAL_S = 0.05
DROP_TIMEOUT_S = 1


class SinkError(OSError):
    """Rerun's sink accepts no more data."""


class Sender:
    """Makes every blocking call to Rerun in a daemon thread.

    If its sink accepts no data, Rerun blocks in native code with no timeout, where Ctrl-C has no
    effect. The methods of this class can be interrupted, and they raise the thread's exception.

    Args:
        recording: The Rerun stream, which has its sink.
        is_live: Whether to send each frame at once, instead of in batches.
        timeout_s: How long Rerun may block before `put`, `flush` or `close` raises `SinkError`.
        stop: While it is set, `put`, `flush` and `close` raise `SinkError` instead of waiting.
    """

    def __init__(
        self, recording: rr.RecordingStream, is_live: bool, timeout_s: float, stop: Event | None
    ) -> None:
        self._recording = recording
        self._timeout_s = timeout_s
        self._stop = stop
        self._queue = Queue[Record](MAX_QUEUED_RECORDS)
        self._progress_time = time.monotonic()
        self._error: Exception | None = None
        self._input_ended = Event()
        self._flushed = Event()
        self._close_requested = Event()
        self._closed = Event()
        Thread(target=self._run, args=(is_live,), name="rerun-sender", daemon=True).start()

    def put(self, record: Record) -> None:
        """Queue `record`, and block while the queue is full."""
        start_time = time.monotonic()
        while True:
            self._check_progress(start_time)
            with suppress(Full):
                self._queue.put(record, timeout=POLL_INTERVAL_S)
                return

    def put_or_drop(self, record: Record) -> None:
        """Queue `record`, or drop it if the queue is full and Rerun is blocked."""
        self._raise_thread_error()
        timeout_s = self._progress_time + DROP_TIMEOUT_S - time.monotonic()
        with suppress(Full):
            self._queue.put(record, timeout=max(timeout_s, 0))

    def flush(self) -> None:
        """End the input, and block until the sink has received every record."""
        self._input_ended.set()
        self._wait_for(self._flushed)

    def close(self) -> None:
        """Flush and then close the sink."""
        self._close_requested.set()
        self.flush()
        self._wait_for(self._closed)

    def abort(self, timeout_s: float) -> None:
        """Give the sink `timeout_s` to close. If it does not, let the process exit without it."""
        self._input_ended.set()
        self._close_requested.set()
        try:
            self._closed.wait(timeout_s)
        finally:
            if not self._closed.is_set():
                rr.unregister_shutdown()  # Rerun's exit handler would block too

    def _wait_for(self, event: Event) -> None:
        start_time = time.monotonic()
        while not event.wait(POLL_INTERVAL_S):
            self._check_progress(start_time)
        self._raise_thread_error()

    def _check_progress(self, start_time: float) -> None:
        self._raise_thread_error()
        if self._stop and self._stop.is_set():
            raise SinkError("stopped")
        if time.monotonic() - max(start_time, self._progress_time) > self._timeout_s:
            raise SinkError(f"no data was accepted for {self._timeout_s:g} s")

    def _raise_thread_error(self) -> None:
        if self._error:
            raise self._error

    def _iter_queue(self) -> Iterator[Record]:
        while not (self._input_ended.is_set() and self._queue.empty()):
            with suppress(Empty):
                yield self._queue.get(timeout=POLL_INTERVAL_S)
            self._progress_time = time.monotonic()

    def _run(self, is_live: bool) -> None:
        try:
            send_records(self._recording, self._iter_queue(), is_live)
            self._progress_time = time.monotonic()
            self._recording.flush()
        except RuntimeError as error:  # from a flush
            self._error = SinkError(str(error))
        except Exception as error:
            self._error = error
        self._flushed.set()
        self._close_requested.wait()
        self._recording.disconnect()
        self._closed.set()


def send_records(recording: rr.RecordingStream, records: Iterable[Record], is_live: bool) -> None:
    """Send `records` to `recording`: each frame at once if `is_live`, and otherwise in batches.

    The timeline starts at the first frame.
    """
    scenes: dict[str, Scene] = {}  # by stream
    start_ns = None
    try:
        for record in records:
            if not isinstance(record, FrameRecord):
                time_s = 0 if start_ns is None else (record.message["t"] - start_ns) / 1e9
                _log_notification(recording, scenes, record, time_s)
                continue
            if start_ns is None:
                start_ns = record.t
            scene = scenes.get(record.stream)
            is_new_scene = scene is None or scene.is_outdated_by(record)
            if scene is None:
                scene = Scene(recording, f"stream{len(scenes)}", record)
            elif is_new_scene:
                scene.flush()
                scene = Scene(recording, scene.root_path, record)
            scenes[record.stream] = scene
            if scene.add_missing_plots(record.answer) or is_new_scene:
                recording.send_blueprint(build_blueprint(list(scenes.values())))
            scene.add_frame(record, time_s=(record.t - start_ns) / 1e9)
            if is_live:
                scene.flush()
    finally:
        for scene in scenes.values():
            scene.flush()


def _log_notification(
    recording: rr.RecordingStream,
    scenes: dict[str, Scene],
    notification: Notification,
    time_s: float,
) -> None:
    recording.set_time(TIMELINE, duration=time_s)
    stream = notification.topic.partition("/")[2]
    if "label" in notification.message:
        data = notification.message.get("data")
        fields = data.items() if isinstance(data, dict) else ()
        words = [str(notification.message["label"]), *(f"{key}={value}" for key, value in fields)]
        recording.log("events", rr.TextLog(" ".join(words)))
        for scene in scenes.values():
            scene.mark_event(time_s)
    elif stream in scenes and scenes[stream].log_health(notification.message):
        recording.send_blueprint(build_blueprint(list(scenes.values())))
