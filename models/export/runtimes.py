"""The CPU runtimes: each makes of a model and its inputs a module that is called like the model.

That module uses as many threads as PyTorch has when it is made.
"""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import onnx
import torch
from torch import Tensor, nn

from models.description import ModelDescription
from models.export import runtime_names as names
from models.export.graphs import is_quantized
from models.export.metadata import FileMetadata
from models.export.onnx_file import OnnxModel
from models.export.onnx_writing import write_onnx
from models.export.openvino_model import OpenVinoModel, imported_openvino
from models.export.processor import has_exact_int8
from models.export.static_int8 import quantized_statically
from models.quantized.model import QuantizedModel
from models.runtime.acceleration import accelerate
from models.structure.inputs import ModelInputs
from models.structure.layers import prunable
from models.structure.reparametrizations import plain_copy
from utilities.calls import Arguments, as_arguments
from utilities.errors import InputError, RunError, memory_advice
from utilities.metrics import latency
from utilities.names import canonical
from utilities.nesting import n_samples_in

Example = Tensor | tuple[Any, ...] | Mapping[str, Any] | Arguments

# A graph that is only run here, and never saved, needs no description.
_NO_RECORD = FileMetadata(
    run="",
    description=ModelDescription(arch="", input_shape=(), class_names=(), mean=(), std=()),
    settings={},
)


class Deployment:
    """A model on its way into runtimes, which share its ONNX graph.

    Args:
        model: A float module, a `QuantizedModel` or an `OnnxModel`. It is left as it is.
        example: A batch, with its samples on the first axis, or `ModelInputs`.
        calibration: The batches by which `onnxruntime_int8` quantizes a float model. By default
            it is the example, which is good enough for a timing.

    Example:
        deployment = Deployment(model, images)
        rivals = {name: deployment.running_in(name) for name in ("onnxruntime", "openvino")}
    """

    def __init__(
        self, model: nn.Module, example: Example | ModelInputs, calibration: Iterable[Example] = ()
    ) -> None:
        self.model = model if isinstance(model, OnnxModel) else plain_copy(model).cpu().eval()
        self.inputs = example if isinstance(example, ModelInputs) else _batched(example)
        self._calibration = calibration
        self._graphs: dict[bool, bytes | RunError] = {}
        self.left_out: dict[str, str] = {}  # why a runtime of `running_in_each` was skipped

    def running_in(self, runtime: str, batch_size: int | None = None) -> nn.Module:
        """Tuned for that batch size, by default the example's. It takes others too.

        Raises:
            InputError: The runtime is not installed, or does not take such a model.
            RunError: The model could not be converted.
        """
        inputs = self.inputs if batch_size is None else self.inputs.batch(batch_size)
        return RUNTIMES[canonical(runtime, RUNTIMES, "runtime")](self, inputs.arguments)

    def running_in_each(
        self, runtimes: Iterable[str], batch_size: int
    ) -> Iterator[tuple[str, nn.Module]]:
        """Yield each runtime that runs the model, with its module. None at all is an error."""
        arguments, runs_somewhere = self.inputs.batch(batch_size).arguments, False
        for runtime in (name for name in runtimes if name not in self.left_out):
            try:
                module = self.running_in(runtime, batch_size)
                _try_out(module, arguments)
            except (InputError, RunError) as error:
                self.left_out[runtime] = str(error)
                continue
            runs_somewhere = True
            yield runtime, module
        if not runs_somewhere:
            raise InputError(" ".join(f"{name}: {why}" for name, why in self.left_out.items()))

    @cached_property
    def is_quantized(self) -> bool:
        if isinstance(self.model, OnnxModel):
            return is_quantized(onnx.load_from_string(self.model.content).graph)
        return isinstance(self.model, QuantizedModel)

    def module(self) -> nn.Module:
        if isinstance(self.model, OnnxModel):
            raise InputError(
                "An ONNX file holds no PyTorch model. Name its run, or a compact file."
            )
        return self.model

    def graph(self, int8_weights: bool = False) -> bytes:
        """What `export` writes as ONNX. A failure is kept too, since it takes as long."""
        if int8_weights not in self._graphs:
            try:
                self._graphs[int8_weights] = self._exported(self.inputs, int8_weights)
            except RunError as error:
                self._graphs[int8_weights] = error
        if isinstance(graph := self._graphs[int8_weights], RunError):
            raise graph
        return graph

    @cached_property
    def int8_graph(self) -> bytes:
        """A quantized model's own, and else what ONNX Runtime's quantizer makes."""
        if isinstance(self.model, QuantizedModel):
            return self.graph(has_exact_int8() and self.model.quantization.placement == "deploy")
        if self.is_quantized:
            return self.graph()
        batches = list(map(as_arguments, self._calibration)) or [self.inputs.arguments]
        return quantized_statically(_in_session(self.graph()), batches, has_exact_int8())

    def _exported(self, inputs: ModelInputs, int8_weights: bool) -> bytes:
        if isinstance(self.model, OnnxModel):
            return bytes(self.model.whole_graph().SerializeToString())
        if not inputs.holds_only(int, float, str):
            raise InputError(
                "ONNX needs a model whose forward the loss calls, with tensors in tuples, lists or "
                "dicts."
            )
        if inputs.free:
            with contextlib.suppress(RunError):  # the sizes of the example may still do
                return write_onnx(self.model, _NO_RECORD, inputs, int8_weights)
        return write_onnx(self.model, _NO_RECORD, replace(inputs, free=()), int8_weights)


@torch.no_grad()
def _pytorch(deployment: Deployment, example: Arguments) -> nn.Module:
    """In the faster of the two memory layouts. A convolution's output follows its weight's."""
    model = deployment.module()
    if all(parameter.dim() != 4 for parameter in model.parameters()):
        return model
    copies = []
    for layout in (torch.contiguous_format, torch.channels_last):
        copy = plain_copy(model)
        for parameter in (parameter for parameter in copy.parameters() if parameter.dim() == 4):
            parameter.data = parameter.data.clone(memory_format=layout)
        with contextlib.suppress(RuntimeError):  # a `view` in the model may need the other layout
            example(copy)
            copies.append(copy)
    if len(copies) < 2:
        return copies[0] if copies else model
    return latency.take_turns({c: c for c in copies}, example, latency.SECONDS / 5).fastest(copies)


def _onnxruntime(deployment: Deployment, _example: Arguments) -> nn.Module:
    return _in_session(deployment.graph())


def _onnxruntime_int8(deployment: Deployment, _example: Arguments) -> nn.Module:
    return _in_session(deployment.int8_graph)


def _openvino(deployment: Deployment, example: Arguments) -> nn.Module:
    imported_openvino()  # its absence shows before the export, which is slow
    if deployment.is_quantized:
        raise InputError("OpenVINO is only run in float32, and this model is quantized.")
    return OpenVinoModel(_in_session(deployment.graph()), example)


def _prunelab(deployment: Deployment, example: Arguments) -> nn.Module:
    return accelerate(deployment.module(), example)


RUNTIMES: dict[str, Callable[[Deployment, Arguments], nn.Module]] = {
    names.PYTORCH: _pytorch,
    names.ONNXRUNTIME: _onnxruntime,
    names.ONNXRUNTIME_INT8: _onnxruntime_int8,
    names.OPENVINO: _openvino,
    names.PRUNELAB: _prunelab,
}


@torch.no_grad()
def layer_seconds(model: nn.Module, arguments: Arguments, runtime: str) -> dict[str, float]:
    """Time the layer of each prunable weight, by its key, in `pytorch` or in `prunelab`."""
    plain = plain_copy(model).cpu().eval()
    if runtime == names.PRUNELAB:
        seconds = {p.layer: p.milliseconds / 1000 for p in accelerate(plain, arguments).table}
    else:
        seconds = _seconds_between_hooks(plain, arguments)
    return {key: seconds.get(_path(weight.name), 0.0) for key, weight in prunable(model).items()}


def _seconds_between_hooks(model: nn.Module, arguments: Arguments) -> dict[str, float]:
    passes: list[dict[str, float]] = []

    def note(name: str, sign: int, *_call: object) -> None:
        passes[-1][name] += sign * time.perf_counter()

    for weight in prunable(model).values():
        weight.layer.register_forward_pre_hook(partial(note, _path(weight.name), -1))
        weight.layer.register_forward_hook(partial(note, _path(weight.name), 1))
    for _ in range(latency.LEAST_ROUNDS):
        passes.append(defaultdict(float))
        arguments.mapped(torch.clone)(model)
    return {name: min(seconds[name] for seconds in passes) for name in passes[0]}


def _path(weight_name: str) -> str:
    return weight_name.removesuffix("weight").rstrip("._")


@torch.no_grad()
def _try_out(module: nn.Module, arguments: Arguments) -> None:
    try:
        arguments.mapped(torch.clone)(module)
    except Exception as error:  # the runtimes' errors share no other base
        if memory_advice(error):
            raise
        raise RunError(f"The model fails there: {error}") from None


def _in_session(graph: bytes) -> OnnxModel:
    try:
        return OnnxModel(graph)
    except Exception as error:  # its errors share no other base
        raise RunError(f"ONNX Runtime cannot run this model: {error}") from None


def _batched(example: Example) -> ModelInputs:
    arguments = as_arguments(example)
    tensors = arguments.tensors
    size = n_samples_in(tensors)
    return ModelInputs(arguments, tuple(0 if t.shape[:1] == (size,) else None for t in tensors))
