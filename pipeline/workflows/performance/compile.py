"""`vlip compile`: build fused kernels for a model, check them against ONNX Runtime, cache them."""

import timeit
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np

from vlip.models.core.task import Task
from vlip.models.deployment.model_file import Model
from vlip.models.utils.extras import require_extra
from vlip.models.utils.files import atomic_write
from vlip.pipeline.backends import ExecutorSpec
from vlip.pipeline.backends.base import SAMPLER, SUMMARY
from vlip.pipeline.backends.cpu import CpuExecutor
from vlip.pipeline.backends.kernels import bind_kernel, get_cache_directory, is_machine_supported
from vlip.pipeline.backends.summary_graph import SIGNALS
from vlip.pipeline.workflows.infer import Inference

RELATIVE_TOLERANCE = 1e-3  # relative to each value, and to the typical magnitude of its output
MIN_ABSOLUTE_TOLERANCE = 1e-7
# The speedup over ONNX Runtime, with warm caches, that a kernel needs to be stored. In a stream
# the summary runs with cold caches, where a kernel gains far more.
MIN_SPEEDUP = {SUMMARY: 0.8, SAMPLER: 1.5}
TIMING_RUN_COUNT = 30
MISSING_VALUE_FRACTION = 0.3  # in the test frame of an imputation model
LEVEL = 0.5  # a kernel does not depend on the level, and every model supports this one


def compile_model(
    model: str | Path | Model,
    samples: int = 128,
    directory: Path | None = None,
    summary_only: bool = False,
) -> list[Path]:
    """Compile the fused kernels that `model` then uses on the CPU, and return their paths.

    The first kernel computes the summary of one frame, which sets a stream's latency. The
    samplers of streams and of `infer` follow. A kernel is stored only if its speedup over ONNX
    Runtime is at least `MIN_SPEEDUP`.

    Args:
        model: A model or its path.
        samples: The number of posterior samples. A sampler is valid for exactly this number. The
            summary is valid either for all numbers up to 128, or for all numbers above that.
        directory: Where to store the kernels. By default it is the user's cache.
        summary_only: Whether to skip the samplers.

    Raises:
        ValueError: If the processor is not supported, or the summary cannot be compiled.
    """
    if not isinstance(model, Model):
        model = Model.load(model)
    if not is_machine_supported():
        raise ValueError("a fused kernel needs an x86-64 processor with AVX2")
    require_extra("compile", "compiling a model")
    directory = directory or get_cache_directory()
    stream_spec = ExecutorSpec(model, samples, LEVEL)
    parts = [(stream_spec, SUMMARY)]
    if not summary_only:
        batch_spec = Inference(model, backend="cpu", samples=samples, level=LEVEL).build_spec()
        parts += [(stream_spec, SAMPLER), (batch_spec, SAMPLER)]
    paths = []
    for spec, part in parts:
        executor = CpuExecutor(replace(spec, allowed_kernels=()))
        if part not in executor.functions:
            continue
        path = _compile_part(executor, part, Path(directory))
        if path and path not in paths:  # the samplers are equal if the batch size is 1
            paths.append(path)
    return paths


def _compile_part(executor: CpuExecutor, part: str, directory: Path) -> Path | None:
    """Store a kernel and return its path. Return None for a slow kernel or an incorrect sampler."""
    from vlip.pipeline.backends.kernel_compiler import compile_kernel

    source = executor.build_kernel_source(part)
    try:
        kernel = compile_kernel(source, tiles_weights=part == SUMMARY)
        run_kernel = bind_kernel(kernel, source)
        _check_kernel(run_kernel, executor, part)
    except ValueError:
        if part == SUMMARY:
            raise
        return None
    reference_s = _measure_seconds(executor.functions[part])
    if reference_s < MIN_SPEEDUP[part] * _measure_seconds(run_kernel):
        return None
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    path = directory / source.file_name
    with atomic_write(path) as file:
        file.write(kernel)
    return path


def _check_kernel(run_kernel: Callable[[], None], executor: CpuExecutor, part: str) -> None:
    """Raise `ValueError` unless the kernel agrees with `executor` on variants of the probe."""
    outputs = executor.build_kernel_source(part).outputs
    model = executor.spec.model
    rng = np.random.default_rng(0)
    executor.step.state[...] = model.probe.state
    for frame in _build_test_frames(model, rng):
        executor.step.frame[...] = frame
        executor.step.noise[...] = rng.standard_normal(executor.step.noise.shape)
        executor.run_summary()
        executor.run_sampler()
        expected = {name: array.copy() for name, array in outputs.items()}
        for array in outputs.values():
            array.fill(np.inf)  # reveals any value that the kernel does not write
        run_kernel()
        for name, actual in outputs.items():
            if not _is_close(actual, expected[name], model.spec.space.is_image):
                raise ValueError(f"IREE's kernel for this model gets {name} wrong")
    if part == SUMMARY:
        executor.step.frame[...] = np.nan
        run_kernel()
        if np.isfinite(executor.summary.signals[0, SIGNALS.index("energy") - len(SIGNALS)]):
            raise ValueError("IREE's kernel for this model does not detect a frame of NaN")
        executor.step.frame[...] = model.probe.frame


def _build_test_frames(model: Model, rng: np.random.Generator) -> list[np.ndarray]:
    """Return arbitrary distortions of the model's probe frame, and then that frame itself."""
    frame = model.probe.frame
    frames = [np.flip(frame), 0.7 * np.roll(frame, 3), frame]
    if model.spec.task is Task.IMPUTATION:
        missing_mask = rng.random(frame.shape) < MISSING_VALUE_FRACTION
        frames.insert(0, np.where(missing_mask, np.nan, frame))
    return frames


def _is_close(actual: np.ndarray, expected: np.ndarray, is_image: bool) -> bool:
    # Most pixels of an image are about 0, and so would their median be.
    typical_magnitude = np.quantile(abs(np.nan_to_num(expected)), 0.9 if is_image else 0.5)
    absolute_tolerance = RELATIVE_TOLERANCE * typical_magnitude + MIN_ABSOLUTE_TOLERANCE
    return np.allclose(
        actual, expected, rtol=RELATIVE_TOLERANCE, atol=absolute_tolerance, equal_nan=True
    )


def _measure_seconds(function: Callable[[], None]) -> float:
    return min(timeit.repeat(function, number=1, repeat=TIMING_RUN_COUNT))
