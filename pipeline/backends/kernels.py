"""Fused kernels: machine code that IREE has compiled from a graph's structure.

A kernel holds no weights, so it serves every model with the same layers, at any level and with any
calibration. It comes from this package or from the user's cache, and never from a model's file.
"""

import hashlib
from collections.abc import Callable, Mapping
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import platformdirs
from onnx import ModelProto, TensorProto, helper, numpy_helper

from vlip.models.deployment.onnx_graph import build_value_infos

KERNEL_REVISION = "iree-3.14/1"  # part of each kernel's name; change it with the compiler's flags
BUNDLED_DIRECTORY = Path(__file__).with_name("bundled_kernels")
ENTRY_POINT = "run"
PARAMETER_SCOPE = "model"
WEIGHT_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16)
HASH_LENGTH = 24  # hexadecimal digits


class KernelSource:
    """A graph with static shapes, as a `structure` to compile and the `weights` to run it with.

    Args:
        proto: The graph, with its weights as initializers.
        buffers: An array for each input and output of `proto`.

    Attributes:
        inputs: The arrays that the kernel reads, by name.
        outputs: The arrays that it fills, by name.
        weights: The float arrays among the initializers, by name.
        structure: The graph, with `weights` as further inputs.
        file_name: The name of the kernel's file, which is a hash of `structure`.
    """

    def __init__(self, proto: ModelProto, buffers: Mapping[str, np.ndarray]) -> None:
        graph = proto.graph
        self.inputs = {port.name: buffers[port.name] for port in graph.input}
        self.outputs = {port.name: buffers[port.name] for port in graph.output}
        self.weights: dict[str, np.ndarray] = {}
        constants = []
        for tensor in graph.initializer:
            is_inline = tensor.data_location == TensorProto.DEFAULT
            if tensor.data_type in WEIGHT_TYPES and tensor.dims and is_inline:
                self.weights[tensor.name] = numpy_helper.to_array(tensor)
            else:
                constants.append(tensor)
        inputs = build_value_infos(self.inputs | self.weights)
        outputs = build_value_infos(self.outputs)
        structure = helper.make_graph(graph.node, graph.name, inputs, outputs, constants)
        self.structure = helper.make_model(
            structure, ir_version=proto.ir_version, opset_imports=proto.opset_import
        )
        self.file_name = f"{self._hash_structure()}.vmfb"

    def _hash_structure(self) -> str:
        """Hash plain values, since another release of onnx may serialise a graph differently."""
        graph = self.structure.graph
        arrays = self.inputs | self.weights | self.outputs
        shapes = [(name, array.shape, array.itemsize) for name, array in arrays.items()]
        parts: list[object] = [KERNEL_REVISION, shapes]
        parts += [(tensor.name, _convert_to_builtins(tensor)) for tensor in graph.initializer]
        for node in graph.node:
            attributes = {
                attribute.name: _convert_to_builtins(helper.get_attribute_value(attribute))
                for attribute in node.attribute
            }
            parts.append((node.op_type, list(node.input), list(node.output), attributes))
        return hashlib.sha256(repr(parts).encode()).hexdigest()[:HASH_LENGTH]


def _convert_to_builtins(value: object) -> object:
    if isinstance(value, TensorProto) and value.data_location == TensorProto.DEFAULT:
        return value.data_type, numpy_helper.to_array(value).tolist()
    return value


def get_cache_directory() -> Path:
    """Return the directory of the kernels that the user has compiled."""
    return platformdirs.user_cache_path("vlip") / "kernels"


def find_kernel(source: KernelSource) -> bytes | None:
    """Return the kernel that was compiled for `source`, if there is one that this machine runs."""
    if not is_machine_supported():
        return None
    for directory in (BUNDLED_DIRECTORY, get_cache_directory()):
        path = directory / source.file_name
        if path.is_file():
            return path.read_bytes()
    return None


def bind_kernel(kernel: bytes, source: KernelSource) -> Callable[[], None]:
    """Return a function that runs `kernel` in place on the aligned arrays of `source`."""
    from iree import runtime

    instance = runtime.VmInstance()
    device = runtime.get_driver("local-sync").create_default_device()
    parameters = runtime.ParameterIndex()
    for name, weight in source.weights.items():
        parameters.add_buffer(name, weight.copy())
    module = runtime.VmModule.copy_buffer(instance, kernel)
    imports = [
        runtime.create_io_parameters_module(instance, parameters.create_provider(PARAMETER_SCOPE)),
        runtime.create_hal_module(instance, device),
    ]
    context = runtime.VmContext(instance, [*imports, module])
    function = module.lookup_function(ENTRY_POINT)
    arguments = runtime.VmVariantList(len(source.inputs) + len(source.outputs))
    buffers = []
    for array in (*source.inputs.values(), *source.outputs.values()):
        buffer = device.allocator.import_host_allocation(
            array, runtime.MemoryType.DEVICE_LOCAL, runtime.BufferUsage.DEFAULT
        )
        buffers.append(buffer)
        arguments.push_ref(
            runtime.HalBufferView(buffer, array.shape, runtime.HalElementType.FLOAT_32)
        )
    results = runtime.VmVariantList(0)

    # The default argument keeps alive the objects that `context` refers to.
    def run_kernel(owners: object = (instance, device, parameters, module, buffers)) -> None:
        context.invoke(function, arguments, results)

    return run_kernel


@cache
def is_machine_supported() -> bool:
    """Return whether IREE is installed, and the CPU is x86-64-v3, which has AVX2 and FMA."""
    extensions = np.show_config(mode="dicts")["SIMD Extensions"]
    has_avx2 = "X86_V3" in (*extensions["baseline"], *extensions.get("found", ()))
    return has_avx2 and find_spec("iree") is not None
