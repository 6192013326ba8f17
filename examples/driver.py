"""A complete vlip driver. Replace `read_frames` with code that reads your sensor.

python examples/driver.py [ENDPOINT]
"""

import contextlib
import sys
import time

import msgpack
import numpy as np
import zmq

DEFAULT_ENDPOINT = "tcp://127.0.0.1:5571"
TOPIC = b"frame/grid"
RATE_HZ = 30


def read_frames():
    """Yield each frame as an array of a fixed shape. This placeholder yields 4 × 4 noise."""
    rng = np.random.default_rng()
    while True:
        time.sleep(1 / RATE_HZ)  # a real read blocks until the sensor has a frame
        yield rng.normal(100, 2, (4, 4))


def encode_frame(frame, frame_index):
    """Return the msgpack payload of one frame, stamped with the current time."""
    array = np.asarray(frame, "<f4")  # little-endian float32
    data = {"dtype": array.dtype.str, "shape": array.shape, "bytes": array.tobytes()}
    return msgpack.packb({"v": 1, "seq": frame_index, "t": time.time_ns(), "data": data})


def publish_frames(endpoint):
    """Bind `endpoint`, and publish every frame of `read_frames`."""
    with zmq.Context() as context, context.socket(zmq.PUB) as publisher:
        publisher.linger = 0  # exit without waiting for queued frames
        publisher.bind(endpoint)
        for frame_index, frame in enumerate(read_frames()):
            publisher.send_multipart([TOPIC, encode_frame(frame, frame_index)])


if __name__ == "__main__":
    with contextlib.suppress(KeyboardInterrupt):
        publish_frames(sys.argv[1] if len(sys.argv) > 1 else DEFAULT_ENDPOINT)
