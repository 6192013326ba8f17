"""Checks for the optional dependencies, which `pyproject.toml` groups into extras."""

from importlib.util import find_spec

MODULES_BY_EXTRA = {
    "cluster": ("distributed",),
    "compile": ("iree", "iree.compiler"),
    "lsl": ("pylsl",),
    "mat": ("scipy",),
    "osc": ("pythonosc",),
    "report": ("matplotlib",),
    "ros": ("cyclonedds", "rosbags"),
    "tensorrt": ("tensorrt", "torch"),
    "tensorrt-rtx": ("tensorrt_rtx", "torch"),
    "train": ("torch", "onnxscript", "safetensors", "scipy"),
    "view": ("rerun", "scipy"),
}


def has_extra(name: str) -> bool:
    """Return whether every module of the extra `name` is installed."""
    return all(find_spec(module_name) for module_name in MODULES_BY_EXTRA[name])


def format_install_hint(name: str) -> str:
    """Return the instruction that installs the extra `name`, for an error message."""
    return f'run pip install ".[{name}]"'


def require_extra(name: str, feature_name: str) -> None:
    """Raise `ModuleNotFoundError`, naming `feature_name`, unless the extra `name` is installed."""
    if not has_extra(name):
        raise ModuleNotFoundError(
            f"{feature_name} needs the {name} extra; {format_install_hint(name)}"
        )
