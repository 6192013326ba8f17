"""Conversion between a torch network and the ONNX graph that a model file stores."""

import logging
import warnings
from collections.abc import Iterable

import numpy as np
import onnx
import torch
from torch import nn

from vlip.models.core.problem import LabelledSequence
from vlip.models.deployment.model_file import INPUT_NAMES, OUTPUT_NAMES, Model, Step
from vlip.models.factory import build_network
from vlip.models.networks.batch import Batch
from vlip.models.networks.config import Architecture
from vlip.models.networks.estimators.network import Network

PROBE_SAMPLE_COUNT = 4
EXAMPLE_BATCH_SIZE = 3  # the exporter would make an axis of size 1 static
ONNX_OPSET_VERSION = 18


@torch.no_grad()
def round_weights(network: Network) -> None:
    """Round the matrices of the linear and recurrent layers to half precision, in place.

    They stay float32. A fused kernel then reads half as many bytes, with the same results.
    """
    for module in network.modules():
        if isinstance(module, nn.Linear | nn.LSTM):
            for weight in module.parameters():
                if weight.ndim == 2:
                    weight.copy_(weight.half())


@torch.no_grad()
def compute_probe_step(network: Network, frames: np.ndarray) -> Step:
    """Return the step on the last of `frames`, with the others as its history."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(1, network.noise_size, PROBE_SAMPLE_COUNT, generator=generator)
    *earlier_frames, frame = torch.tensor(network.spec.frame_spec.to_real(frames))[:, None]
    state = torch.zeros(1, network.compute_state_size())
    for earlier_frame in earlier_frames:
        _, state, *_ = network(earlier_frame, state, noise)

    tensors = (frame, state, noise, *network(frame, state, noise))
    arrays = {name: tensor.numpy() for name, tensor in zip(Step._fields, tensors, strict=False)}
    arrays.setdefault("covariance", np.zeros((1, 0, 0), np.float32))
    step = Step(**arrays).transpose_samples().get_batch_item(0)
    return Step(*(array.copy() for array in step))


class EagerRunner:
    """A `StepRunner` in eager torch. For a few frames, it is faster than exporting a graph.

    Args:
        network: The network to run.
        example_step: A step without a batch axis, which gives the shapes of the buffers.
        batch_size: The number of streams in each step.
        sample_count: The number of samples for each stream.
    """

    def __init__(
        self, network: Network, example_step: Step, batch_size: int, sample_count: int
    ) -> None:
        self.step = example_step.allocate_batch(batch_size, sample_count)
        self._network = network
        tensors = [torch.from_numpy(array) for array in self.step.get_graph_buffers().values()]
        self._inputs = tensors[: len(INPUT_NAMES)]
        self._outputs = tensors[len(INPUT_NAMES) :]

    @torch.no_grad()
    def run(self) -> None:
        """Compute the outputs of `step` from its inputs, in place."""
        results = self._network(*self._inputs)
        for output, result in zip(self._outputs, results, strict=True):
            output.copy_(result)


def export_graph(network: Network, example_step: Step) -> tuple[bytes, dict[str, np.ndarray]]:
    """Export one step of `network`, with a dynamic batch size and sample count.

    Returns:
        The serialised ONNX graph, and the weights that the graph does not hold under their own
        names. `rebuild_network` needs both.
    """
    proto = _export_onnx(network, example_step)
    graph = proto.graph
    for message in (graph, *graph.node, *graph.initializer, *graph.input, *graph.value_info):
        message.ClearField("metadata_props")  # stack traces, with paths of the training machine

    initializers = _read_initializers(proto)
    extra_weights = {}
    for name, tensor in network.state_dict().items():
        weight = tensor.numpy()
        if name not in initializers or not np.array_equal(weight, initializers[name]):
            extra_weights[name] = weight
    return proto.SerializeToString(), extra_weights


def rebuild_network(model: Model) -> Network:
    """Return the torch network of `model`, frozen and in evaluation mode."""
    network = build_network(model.spec, Architecture(**model.architecture))
    weights = _read_initializers(onnx.load_from_string(model.graph)) | dict(model.weights)
    network.load_state_dict({name: torch.tensor(weights[name]) for name in network.state_dict()})
    return network.eval().requires_grad_(False)


@torch.no_grad()
def compute_mean_log_density(model: Model, sequences: Iterable[LabelledSequence]) -> float:
    """Return the mean log density of the labelled targets in `sequences`, in nats for each frame.

    It is the density before calibration: exact for a mixture, and a lower bound for a VAE.
    """
    network = rebuild_network(model)
    frame_spec = model.spec.frame_spec
    correction = model.correction
    log_densities = []
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for sequence in sequences:
            frames = frame_spec.from_real(
                correction.correct_frames(frame_spec.flatten(sequence.frames))
            )
            targets = sequence.targets - np.resize(correction.target_shift, len(model.spec.space))
            sequence = sequence._replace(frames=frames, targets=targets)
            batch = Batch.from_sequence(sequence, network.front_end, frame_spec)
            is_labelled = ~batch.targets.isnan().all(1)
            log_densities.append(network.log_prob(batch)[is_labelled])
    return float(torch.cat(log_densities).nanmean())


def _export_onnx(network: Network, example_step: Step) -> onnx.ModelProto:
    for logger_name in ("torch.onnx", "onnxscript"):
        logging.getLogger(logger_name).setLevel(logging.ERROR)
    buffers = example_step.get_graph_buffers()
    example_inputs = tuple(
        torch.tensor(np.stack([buffers[name]] * EXAMPLE_BATCH_SIZE)) for name in INPUT_NAMES
    )
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            network.eval(),
            example_inputs,
            input_names=INPUT_NAMES,
            output_names=[name for name in OUTPUT_NAMES if name in buffers],
            dynamic_shapes=(
                {0: "batch_size"},
                {0: "batch_size"},
                {0: "batch_size", 2: "sample_count"},
            ),
            opset_version=ONNX_OPSET_VERSION,
            verbose=False,
        )
    assert program is not None
    return program.model_proto


def _read_initializers(proto: onnx.ModelProto) -> dict[str, np.ndarray]:
    """Return the initializers that are stored inside `proto`. External data are never loaded."""
    return {
        tensor.name: onnx.numpy_helper.to_array(tensor)
        for tensor in proto.graph.initializer
        if tensor.data_location == onnx.TensorProto.DEFAULT
    }
