"""Inference in the user's own process, one frame at a time, with no sockets."""

import time
from pathlib import Path
from typing import Any

import numpy as np

from vlip.drivers.messages import Frame
from vlip.models.deployment.model_file import Model
from vlip.pipeline.backends import ExecutorSpec
from vlip.pipeline.client.answer import Answer
from vlip.pipeline.inference.model_selection import choose_model
from vlip.pipeline.inference.nodes import open_node
from vlip.pipeline.inference.payloads import (
    build_pose_payload,
    build_samples_payload,
    build_uncertainty_payload,
)


class Tracker:
    """Computes the same answers as `vlip stream`, for frames that the caller supplies.

    Args:
        sensor: The name of a built-in sensor, whose shipped model is used by default.
        profile: The sensor's settings: a TOML file, a recording or a shipped profile's name.
        model: A model or a `.vlip` file, in place of a shipped model.
        backend: "auto", "tensorrt", "cuda" or "cpu".
        samples: The number of posterior samples for each frame.
        level: The nominal coverage of each interval.
        seed: The seed of the sampling noise.
    """

    def __init__(
        self,
        sensor: str | None = None,
        *,
        profile: str | Path | None = None,
        model: str | Path | Model | None = None,
        backend: str = "auto",
        samples: int = 128,
        level: float = 0.9,
        seed: int = 0,
    ) -> None:
        self.model = choose_model(sensor, profile, model, None)
        executor_spec = ExecutorSpec(self.model, sample_count=samples, level=level)
        self._node = open_node(backend, executor_spec, seed)
        self._level = level
        self._frame_index = 0
        self._sequence_index = 0

    def __repr__(self) -> str:
        return f"<Tracker at frame {self._frame_index}, level {self._level}: {self.model!r}>"

    def __call__(self, frame: np.ndarray, t: int | None = None) -> Answer:
        """Return the answer for the next frame.

        Args:
            frame: One frame. If its shape or its values are wrong, the status is "invalid".
            t: Its capture time in nanoseconds, by default the current time. Without it, the
                velocity assumes that the frames follow each other at the model's frame rate.

        Raises:
            ValueError: If `frame` is an array of several frames.
        """
        data = np.asarray(frame)
        if data.ndim and data.shape[1:] == self.model.spec.frame_spec.shape and len(data) > 1:
            raise ValueError(
                f"`frame=` holds {len(data)} frames; call the tracker with each, or use `infer`"
            )
        if t is None:
            t = time.time_ns()
            time_s = self._frame_index / self.model.spec.frame_spec.rate_hz
        else:
            time_s = float(t / 1e9)
        posterior = self._node(
            Frame(self._frame_index, t, data, self._sequence_index, source_time=time_s)
        )
        samples = posterior.compute_samples().copy() if posterior else None
        messages: dict[str, dict[str, Any]] = {
            "pose": {"seq": self._frame_index, "t": t} | build_pose_payload(self._node),
            "uncertainty": {"level": self._level} | build_uncertainty_payload(self._node, samples),
            "samples": build_samples_payload(self._node, samples),
            "frame": {"data": data},
        }
        self._frame_index += 1
        return Answer.from_messages(self.model.spec.sensor, messages)

    def reset(self) -> None:
        """Clear the history, so that the next frame starts a new sequence."""
        self._sequence_index += 1
