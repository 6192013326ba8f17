"""The back ends, each of which runs the step of a model through an `Executor`."""

from vlip.models.utils.extras import format_install_hint, has_extra
from vlip.pipeline.backends.base import Executor, ExecutorSpec, UnavailableError
from vlip.pipeline.backends.benchmark_cache import get_fastest_backend
from vlip.pipeline.backends.corrected import apply_correction

__all__ = [
    "BACKENDS",
    "Executor",
    "ExecutorSpec",
    "UnavailableError",
    "choose_backend",
    "open_executor",
]

BACKENDS = ("tensorrt", "cuda", "cpu")


def open_executor(backend: str, spec: ExecutorSpec) -> Executor:
    """Open `backend`, which is one of `BACKENDS` or "auto". Only "auto" falls back to the CPU."""
    if backend != "auto":
        return apply_correction(_open_backend(backend, spec))
    preferred_backend = choose_backend(backend, spec)
    try:
        executor = open_executor(preferred_backend, spec)
        if preferred_backend != "cpu":
            executor.selection_reason = "the fastest in vlip bench"
    except UnavailableError as error:
        executor = open_executor("cpu", spec)
        executor.selection_reason = f"{preferred_backend} {error.cause}"
    return executor


def choose_backend(backend: str, spec: ExecutorSpec) -> str:
    """Resolve "auto" to the CPU, unless `vlip bench` has measured a GPU to be faster."""
    if backend != "auto":
        return backend
    fastest_backend = get_fastest_backend(spec.model, spec.sample_count)
    if fastest_backend is None or fastest_backend not in BACKENDS:
        return "cpu"
    return fastest_backend


def _open_backend(backend: str, spec: ExecutorSpec) -> Executor:
    if backend not in BACKENDS:
        raise ValueError(f"`backend=` must be one of auto, {', '.join(BACKENDS)}; got {backend!r}")
    if backend == "cpu":
        from vlip.pipeline.backends.cpu import CpuExecutor

        return CpuExecutor(spec)
    extras = ["train"] if backend == "cuda" else ["tensorrt", "tensorrt-rtx"]
    if not any(map(has_extra, extras)):
        raise UnavailableError(backend, "is not installed", format_install_hint(extras[0]))
    try:
        return _open_gpu_backend(backend, spec)
    except UnavailableError:
        raise
    except Exception as error:  # drivers and compilers raise no narrower common class
        first_line = str(error).strip().partition("\n")[0]
        cause = f"failed to start ({type(error).__name__}: {first_line})"
        raise UnavailableError(backend, cause, "check the GPU's driver") from error


def _open_gpu_backend(backend: str, spec: ExecutorSpec) -> Executor:
    from vlip.pipeline.backends.gpu import require_gpu

    require_gpu(backend)
    if backend == "cuda":
        from vlip.pipeline.backends.cuda import open_torch_executor

        return open_torch_executor(spec)
    from vlip.pipeline.backends.tensorrt import open_tensorrt_executor

    return open_tensorrt_executor(spec)
