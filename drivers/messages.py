"""The wire format: a topic, then one msgpack map. `docs/streaming.md` lists the keys.

An array is encoded as an array map, which has the keys `dtype`, `shape` and `bytes`.
"""

import reprlib
from typing import Any, NamedTuple

import msgpack
import numpy as np

from vlip.models.core.problem import ModelSpec

PROTOCOL_VERSION = 1
TRUTH_KIND = "truth"
MESSAGE_KINDS = ("frame", "samples", "pose", "uncertainty", "health", TRUTH_KIND)
EMBEDDED_TRUTH_KEY = "_truth"  # only between a driver process and its launcher
EVENT_TOPIC = "event"  # shared by all streams of a run
RIG_FRAME_ID = "rig"  # the `frame_id` of a mounted or fused stream
SENSOR_TRUTH_KEY = "sensor_value"  # in `truth` of a mounted stream: `value` in the sensor's frame
MAX_MESSAGE_BYTES = 64 << 20
INITIAL_BUFFER_BYTES = 1 << 14
PLAYED_ORIGINS = ("sim", "file")  # the values of `source` for frames with a time of their own
DEFAULT_RATE_HZ = 30  # of a stream whose frames have no spec
MAX_INT64 = 2**63 - 1
MAX_UINT64 = 2**64 - 1
LITTLE_ENDIAN_FLOAT32 = np.dtype("<f4")  # with cold caches, formatting its name is slow
# The motion filter bridges lost frames for this long, and at any rate this step of `seq`.
MAX_FILTER_GAP_S = 0.25
MIN_FILTER_SEQ_STEP = 5

RawMessage = tuple[bytes, bytes]  # the topic and the payload


class Frame(NamedTuple):
    """A decoded `frame` message.

    Attributes:
        seq: The frame number.
        t: The capture time in Unix nanoseconds.
        data: The frame, or None if the message has no valid array.
        sequence: Identifies a run of consecutive frames, if the driver sends it.
        decode_error: The reason why `data` is None.
        raw: The device's samples, if `data` was computed from them.
        source_time: The frame's time in seconds in the file that is being played, if it has one.
    """

    seq: int
    t: int
    data: np.ndarray | None
    sequence: int | None = None
    decode_error: str = ""
    raw: np.ndarray | None = None
    source_time: float | None = None


class FrameBuffer:
    """An array that `unpack_frame` fills directly, which saves several NumPy calls per frame."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = array
        self._bytes = array.reshape(-1).view(np.uint8).data
        self._header = (array.dtype.str, list(array.shape), array.nbytes)

    def fill(self, array_map: dict[str, Any]) -> bool:
        """Copy an array map that has the buffer's type and shape. Returns False for any other."""
        if (array_map["dtype"], array_map["shape"], len(array_map["bytes"])) != self._header:
            return False
        self._bytes[:] = array_map["bytes"]
        return True


class MessagePacker:
    """Packs messages that share `constant_fields`. It is not thread-safe."""

    def __init__(self, **constant_fields: Any) -> None:
        self._header = {"v": PROTOCOL_VERSION, "seq": 0, "t": 0} | constant_fields
        self._packer = msgpack.Packer(default=_encode_array, buf_size=INITIAL_BUFFER_BYTES)

    def pack(self, seq: int, t: int, fields: dict[str, Any]) -> bytes:
        """Return the payload for frame `seq` at time `t` in ns. Arrays become array maps."""
        message = self._header | fields
        message["seq"] = seq
        message["t"] = t
        return self._packer.pack(message)


def pack_message(seq: int, t: int, **fields: Any) -> bytes:
    """Return the payload for frame `seq` at time `t` in ns. Arrays become array maps."""
    return MessagePacker().pack(seq, t, fields)


def unpack_message(payload: bytes) -> dict[str, Any]:
    """Decode a payload. Array maps become read-only NumPy arrays."""
    return msgpack.unpackb(payload, object_hook=_decode_map)


def pack_frame(frame: Frame, packed_truth: bytes | None = None) -> bytes:
    """Return the payload of a `frame` message.

    `packed_truth` is a msgpack map of the fields of the frame's `truth` message. It travels as
    opaque bytes, so that nothing decodes it until `split_truth` does, after the pose is published.
    """
    fields: dict[str, Any] = {"data": frame.data, "sequence": frame.sequence}
    if frame.decode_error:
        fields["error"] = frame.decode_error
    if frame.raw is not None:
        fields["raw"] = frame.raw
    if frame.source_time is not None:
        fields["source_time"] = frame.source_time
    if packed_truth is not None:
        fields[EMBEDDED_TRUTH_KEY] = packed_truth
    return MessagePacker().pack(frame.seq, frame.t, fields)


def split_truth(payload: bytes) -> tuple[bytes, bytes | None]:
    """Return the `frame` payload without its embedded truth, and the `truth` payload if any."""
    message = msgpack.unpackb(payload)
    if EMBEDDED_TRUTH_KEY not in message:
        return payload, None
    truth_fields = msgpack.unpackb(message.pop(EMBEDDED_TRUTH_KEY))
    frame_payload = msgpack.packb(message, buf_size=len(payload))
    return frame_payload, pack_message(message["seq"], message["t"], **truth_fields)


def unpack_frame(
    payload: bytes, with_raw: bool = False, buffer: FrameBuffer | None = None
) -> Frame | None:
    """Decode a `frame` message, or return None if it has no valid `v`, `seq` and `t`.

    The frame's `data` is `buffer.array` if it has that type and shape, and otherwise a read-only
    array. Its `raw` is decoded only if `with_raw` is true.
    """
    try:
        message = msgpack.unpackb(payload)
        seq = message["seq"]
        t = message["t"]
        if message["v"] != PROTOCOL_VERSION or type(seq) is not int or type(t) is not int:
            return None
    except (ValueError, KeyError, TypeError):
        return None
    if not (0 <= seq <= MAX_INT64 and 0 <= t <= MAX_INT64):
        return None
    sequence = message.get("sequence")
    source_time = message.get("source_time")
    if type(source_time) is not float:
        source_time = None
    try:
        raw = _decode_array(message["raw"]) if with_raw and "raw" in message else None
        array_map = message["data"]
        if buffer and buffer.fill(array_map):
            # With cold caches, the constructor of a named tuple takes several microseconds.
            return tuple.__new__(Frame, (seq, t, buffer.array, sequence, "", raw, source_time))
        return Frame(seq, t, _decode_array(array_map), sequence, "", raw, source_time)
    except (ValueError, KeyError, TypeError, SyntaxError) as error:
        reason = str(message.get("error") or f"`data` is not an array map ({error!r})")
        return Frame(seq, t, None, sequence, reason, None, source_time)


def compute_sensor_time(frame: Frame, stamp_speed: float, rate_hz: float) -> float:
    """Return the time of `frame` in seconds at the sensor's own pace, however fast it is played.

    Args:
        frame: The frame.
        stamp_speed: The multiple of real time at which it was stamped, or 0 if it was not paced.
        rate_hz: The frame rate, which gives the time of an unpaced frame with no `source_time`.
    """
    if frame.source_time is not None:
        return frame.source_time
    return frame.t / 1e9 * stamp_speed if stamp_speed else frame.seq / rate_hz


def read_time_stamp(payload: bytes) -> float:
    """Return the `t` of a driver's `frame` message, which may be a float or negative.

    Raises:
        ValueError: If the message has no valid `v`, `seq` and `t`. The error names the cause.
    """
    try:
        message = msgpack.unpackb(payload)
    except (ValueError, TypeError):
        message = None
    if not isinstance(message, dict):
        raise ValueError("a message must have two parts: the topic, and one msgpack map")
    for key in ("v", "seq", "t"):
        if key not in message:
            raise ValueError(f"the message has no key {key!r}")
    version = message["v"]
    seq = message["seq"]
    t = message["t"]
    if version != PROTOCOL_VERSION:
        raise ValueError(f"v must be {PROTOCOL_VERSION}; got {reprlib.repr(version)}")
    if type(seq) is not int or not 0 <= seq <= MAX_INT64:
        raise ValueError(f"seq must be an integer from 0 to 2**63 - 1; got {reprlib.repr(seq)}")
    if type(t) not in (int, float) or not abs(t) <= MAX_UINT64:
        raise ValueError(f"t must be a Unix time in nanoseconds; got {reprlib.repr(t)}")
    return t


def replace_time_stamp(payload: bytes, t: int) -> bytes:
    """Return `payload` with another `t`. All of its other keys are kept."""
    message = msgpack.unpackb(payload)
    message["t"] = t
    return msgpack.packb(message, buf_size=len(payload) + INITIAL_BUFFER_BYTES)


def _encode_array(array: np.ndarray) -> dict[str, Any]:
    dtype_name = "<f4" if array.dtype is LITTLE_ENDIAN_FLOAT32 else array.dtype.str
    return {"dtype": dtype_name, "shape": array.shape, "bytes": array.tobytes()}


def _decode_array(array_map: dict[str, Any]) -> np.ndarray:
    values = np.frombuffer(array_map["bytes"], np.dtype(str(array_map["dtype"])))
    return values.reshape(array_map["shape"])


def _decode_map(mapping: dict[str, Any]) -> dict[str, Any] | np.ndarray:
    return _decode_array(mapping) if "bytes" in mapping else mapping


class GapDetector:
    """Decides where the history must be reset. It reads no clock, so a replay decides the same.

    Attributes:
        previous_frame: The last frame in the history. The caller updates it.
    """

    def __init__(self, model_spec: ModelSpec | None) -> None:
        history_length = model_spec.history_length if model_spec else 1
        rate_hz = model_spec.frame_spec.rate_hz if model_spec else 1
        self._max_seq_step = max(2, history_length // 4)
        if model_spec and model_spec.is_recurrent:
            self._max_seq_step = max(2, 1 + history_length // 4)
        elif model_spec and history_length == 1:  # only the motion filter has a history
            self._max_seq_step = max(MIN_FILTER_SEQ_STEP, int(MAX_FILTER_GAP_S * rate_hz))
        self._max_pause_ns = 1e9 * max(1, history_length / rate_hz)
        self.previous_frame: Frame | None = None

    def detect_gap(self, frame: Frame) -> bool:
        """Return whether `frame` starts a sequence, is out of order, or follows a long gap."""
        previous = self.previous_frame
        if previous is None or frame.sequence != previous.sequence:
            return True
        # A driver that numbers its sequences may be playing a file slowly, so it may pause.
        if frame.sequence is None and abs(frame.t - previous.t) > self._max_pause_ns:
            return True
        return not 0 < frame.seq - previous.seq <= self._max_seq_step
