"""The `cpu` back end: a fused kernel or else ONNX Runtime, on one thread and without torch."""

from contextlib import suppress
from typing import override
from weakref import WeakValueDictionary

import numpy as np

from vlip.models.deployment.graph_runner import bind_session, create_session
from vlip.models.deployment.model_file import INPUT_NAMES
from vlip.models.deployment.onnx_graph import (
    extract_subgraph,
    find_shared_values,
    fix_input_shapes,
    parse_graph,
)
from vlip.pipeline.backends.base import SAMPLER, SUMMARY, Executor, ExecutorSpec
from vlip.pipeline.backends.kernels import KernelSource, bind_kernel, find_kernel
from vlip.pipeline.backends.linear_tiling import tile_linear_layers
from vlip.pipeline.backends.summary_graph import (
    allocate_summary,
    append_summary_nodes,
    get_summary_inputs,
    get_summary_outputs,
)


class CpuExecutor(Executor):
    """Splits the model's graph in two, so that the pose and its interval precede the samples.

    Attributes:
        functions: The function that runs each part of the step, by its name in `PARTS`.
        summary_buffers: The arrays that the summary fills, apart from the next state. With the
            noise, they determine every result.
    """

    name = "cpu"

    def __init__(self, spec: ExecutorSpec) -> None:
        self.spec = spec
        self.step = spec.model.probe.allocate_batch(spec.batch_size, spec.total_sample_count)
        self.summary = allocate_summary(spec)
        self._buffers = self.step.get_graph_buffers()
        inputs = {name: self._buffers[name] for name in INPUT_NAMES} | get_summary_inputs(self.step)
        summary_outputs = get_summary_outputs(self.summary)
        self._buffers |= inputs | summary_outputs

        self._graph = _get_shared_graph(spec, inputs, list(summary_outputs))
        summary_inputs = self._graph.protos[SUMMARY].graph.input
        self.summary_reads_noise = any(port.name == "noise" for port in summary_inputs)
        self.functions = {
            part: bind_session(session, self._buffers)
            for part, session in self._graph.sessions.items()
        }
        self.summary_buffers = [
            self._buffers[port.name]
            for port in self._graph.protos[SUMMARY].graph.output
            if port.name != "next_state"
        ]
        for part in spec.allowed_kernels:
            if part in self.functions:
                self._use_kernel(part)

    @override
    def run_summary(self) -> None:
        self.functions[SUMMARY]()

    @override
    def run_sampler(self) -> None:
        if SAMPLER in self.functions:
            self.functions[SAMPLER]()

    def build_kernel_source(self, part: str) -> KernelSource:
        """Return the graph of `part`, with this executor's buffers."""
        proto = self._graph.protos[part]
        if part == SUMMARY and self.spec.batch_size == 1:
            proto = tile_linear_layers(proto)
        return KernelSource(proto, self._buffers)

    def _use_kernel(self, part: str) -> None:
        source = self.build_kernel_source(part)
        if kernel := find_kernel(source):
            with suppress(ValueError, RuntimeError):  # ONNX Runtime replaces a corrupt kernel
                self.functions[part] = bind_kernel(kernel, source)
                self.fused_parts += (part,)


class _SplitGraph:
    """The graph and the session of each part. There is no sampler if the summary needs samples."""

    def __init__(
        self, spec: ExecutorSpec, inputs: dict[str, np.ndarray], summary_outputs: list[str]
    ) -> None:
        outputs = summary_outputs + [name for name in spec.list_outputs() if name != "samples"]
        proto = parse_graph(spec.model.graph)
        fix_input_shapes(proto, inputs)
        append_summary_nodes(proto, spec)
        shared_names = find_shared_values(proto, inputs, outputs, ["samples"])
        outputs = list(dict.fromkeys(outputs + shared_names))
        self.protos = {SUMMARY: extract_subgraph(proto, inputs, outputs)}
        self.sessions = {SUMMARY: create_session(self.protos[SUMMARY])}
        if "samples" not in outputs:
            buffers = dict(inputs)
            bind_session(self.sessions[SUMMARY], buffers)  # adds an array for each output
            sampler_inputs = inputs | {name: buffers[name] for name in shared_names}
            self.protos[SAMPLER] = extract_subgraph(proto, sampler_inputs, ["samples"])
            self.sessions[SAMPLER] = create_session(self.protos[SAMPLER])


_shared_graphs = WeakValueDictionary[tuple, _SplitGraph]()


def _get_shared_graph(
    spec: ExecutorSpec, inputs: dict[str, np.ndarray], summary_outputs: list[str]
) -> _SplitGraph:
    """Executors with equal settings share their sessions, which saves memory and start-up time."""
    key = (spec.model.digest, spec.sample_count, spec.level, spec.batch_size)
    graph = _shared_graphs.get(key)
    if graph is None:
        graph = _SplitGraph(spec, inputs, summary_outputs)
        _shared_graphs[key] = graph
    return graph
