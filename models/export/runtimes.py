"""Running one model in each of the CPU runtimes that `registry.py` lists, to compare them."""

import logging
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from models.export.onnx_export import write_onnx
from models.export.onnx_model import OnnxModel, has_sparse_layers
from models.export.registry import PRUNELAB, RUNTIMES
from models.quantized.model import QuantizedModel, is_quantized
from models.runtime.acceleration import accelerate, seconds_on_kernels
from models.structure.inputs import ModelInputs
from models.structure.layers import prunable
from models.structure.reparametrizations import plain_copy
from utilities import latency
from utilities.calls import Arguments, as_arguments
from utilities.devices import has_exact_int8
from utilities.errors import InputError, RunError, memory_advice

OPENVINO_TELEMETRY = "openvino_telemetry"


class Deployment:
    """A model on its way into runtimes, which share its ONNX graph.

    Args:
        model: A float module, a `QuantizedModel` or an `OnnxModel`. It is left as it is.
        example: `ModelInputs`, or a batch with its samples on the first axis.
        calibration: The batches by which `onnxruntime_int8` quantizes a float model. By default
            it is the example, which is good enough for a timing.

    Example:
        modules = dict(Deployment(model, images).running_in_each(["pytorch", "onnxruntime"], 1))
        take_turns(modules, Arguments((images[:1],))).fastest(modules)
    """

    def __init__(
        self,
        model: nn.Module,
        example: ModelInputs | Arguments | Tensor,
        calibration: Iterable[Arguments | Tensor] = (),
    ) -> None:
        self.model = model if isinstance(model, OnnxModel) else plain_copy(model).cpu().eval()
        self.inputs = (
            example
            if isinstance(example, ModelInputs)
            else ModelInputs.batched(as_arguments(example))
        )
        self.left_out: dict[str, str] = {}  # why `running_in_each` skipped a runtime
        self._calibration = calibration
        self._graphs: dict[bool, bytes | RunError] = {}

    def running_in(self, runtime: str, batch_size: int) -> nn.Module:
        """Return a module that is tuned for this batch size and PyTorch's number of threads.

        Raises:
            InputError: The runtime is not installed, or does not take such a model.
            RunError: The model could not be converted.
        """
        module: nn.Module = RUNTIMES[runtime](self, self.inputs.batch(batch_size).arguments)
        return module

    def running_in_each(
        self, runtimes: Iterable[str], batch_size: int
    ) -> Iterator[tuple[str, nn.Module]]:
        """Yield each runtime that runs the model, with its module. None at all is an InputError."""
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
            return self.model.is_quantized()
        return is_quantized(self.model)

    def module(self) -> nn.Module:
        if isinstance(self.model, OnnxModel):
            raise InputError(
                "An ONNX file holds no PyTorch model. Name its run, or a compact file."
            )
        return self.model

    def graph(self, int8_weights: bool = False) -> bytes:
        """Export the model once. A failure is remembered too, since it takes as long."""
        if int8_weights not in self._graphs:
            try:
                self._graphs[int8_weights] = self._exported(int8_weights)
            except RunError as error:
                self._graphs[int8_weights] = error
        if isinstance(graph := self._graphs[int8_weights], RunError):
            raise graph
        return graph

    @cached_property
    def int8_graph(self) -> bytes:
        """A quantized model has a graph of its own. ONNX Runtime's quantizer makes any other's."""
        if isinstance(self.model, QuantizedModel):
            return self.graph(has_exact_int8() and self.model.quantization.placement == "deploy")
        if self.is_quantized:
            return self.graph()
        if has_sparse_layers(self.graph()):
            raise InputError("ONNX Runtime's quantizer cannot read sparse layers.")
        batches = list(map(as_arguments, self._calibration)) or [self.inputs.arguments]
        return quantized_statically(OnnxModel(self.graph()), batches, has_exact_int8())

    def _exported(self, int8_weights: bool) -> bytes:
        if isinstance(self.model, OnnxModel):
            return bytes(self.model.whole_graph().SerializeToString())
        if self.inputs.free:
            with suppress(RunError):  # the sizes of the example may still do
                return write_onnx(self.model, {}, self.inputs, int8_weights)
        return write_onnx(self.model, {}, replace(self.inputs, free=()), int8_weights)


@torch.no_grad()
def _try_out(module: nn.Module, arguments: Arguments) -> None:
    try:
        arguments.copy()(module)
    except Exception as error:  # the runtimes' errors share no other base
        if memory_advice(error):
            raise
        raise RunError(f"The model fails there: {error}") from None


@torch.no_grad()
def in_pytorch(deployment: Deployment, example: Arguments) -> nn.Module:
    """Choose the faster of the two memory layouts. A convolution's output follows its weight's."""
    model = deployment.module()
    if all(parameter.dim() != 4 for parameter in model.parameters()):
        return model
    copies = []
    for layout in (torch.contiguous_format, torch.channels_last):
        copy = plain_copy(model)
        for parameter in (parameter for parameter in copy.parameters() if parameter.dim() == 4):
            parameter.data = parameter.data.clone(memory_format=layout)
        with suppress(RuntimeError):  # a `view` in the model may need the other layout
            example(copy)
            copies.append(copy)
    if len(copies) < 2:
        return copies[0] if copies else model
    return latency.take_turns({c: c for c in copies}, example, latency.SECONDS / 5).fastest(copies)


def in_onnxruntime(deployment: Deployment, _example: Arguments) -> nn.Module:
    return OnnxModel(deployment.graph())


def in_onnxruntime_int8(deployment: Deployment, _example: Arguments) -> nn.Module:
    return OnnxModel(deployment.int8_graph)


def on_sparse_kernels(deployment: Deployment, example: Arguments) -> nn.Module:
    return accelerate(deployment.module(), example)


def in_openvino(deployment: Deployment, example: Arguments) -> nn.Module:
    openvino = _imported_openvino()  # its absence shows before the export, which is slow
    if deployment.is_quantized:
        raise InputError("OpenVINO is only run in float32, and this model is quantized.")
    example(module := OpenVinoModel(OnnxModel(deployment.graph()), openvino))
    return module


def _imported_openvino() -> ModuleType:
    """Hide its telemetry package, which would report the import over the network."""
    is_hidden = sys.modules.setdefault(OPENVINO_TELEMETRY, None) is None  # type: ignore[arg-type]
    try:
        import openvino
    except ImportError:
        raise InputError("OpenVINO is not installed. `pip install openvino` adds it.") from None
    finally:
        if is_hidden:
            del sys.modules[OPENVINO_TELEMETRY]
    return openvino  # type: ignore[no-any-return, unused-ignore]


class OpenVinoModel(nn.Module):
    """It compiles the graph for each size of input, since OpenVINO is fastest on fixed sizes."""

    def __init__(self, model: OnnxModel, openvino: ModuleType) -> None:
        super().__init__()
        self.onnx, self._core, self.n_threads = model, openvino.Core(), torch.get_num_threads()
        self._requests: dict[tuple[tuple[int, ...], ...], Any] = {}

    def forward(self, *positional: Any, **keywords: Any) -> Any:
        feeds = self.onnx.feeds(*positional, **keywords)
        return self.onnx.joined([self._request(feed).infer(feed).to_tuple() for feed in feeds])

    def _read(self) -> Any:
        return self._core.read_model(self.onnx.content)

    def _request(self, feed: dict[str, Any]) -> Any:
        shapes = tuple(array.shape for array in feed.values())
        if shapes not in self._requests:
            options = {
                "PERFORMANCE_HINT": "LATENCY",
                "INFERENCE_PRECISION_HINT": "f32",  # or it takes bfloat16 where it can
                "INFERENCE_NUM_THREADS": self.n_threads,
                "ENABLE_CPU_PINNING": False,  # which would outlast its calls
            }
            try:
                graph = self._read()
                graph.reshape(dict(zip(feed, map(list, shapes), strict=True)))
                compiled = self._core.compile_model(graph, "CPU", options)
            except RuntimeError as error:
                cause = str(error).strip().rpartition("\n")[2]
                raise RunError(f"OpenVINO cannot run this model: {cause}") from None
            self._requests[shapes] = compiled.create_infer_request()
        return self._requests[shapes]


def quantized_statically(
    model: OnnxModel, batches: Iterable[Arguments], int8_weights: bool
) -> bytes:
    """Quantize a float graph with ONNX Runtime's own quantizer, on the batches' extreme values.

    It follows that manual's advice: pre-processed, QDQ, per channel, with uint8 activations.
    Without `int8_weights` the weights are uint8, which is exact on every processor.
    """
    from onnxruntime.quantization import QuantType, quant_pre_process, quantize_static

    feeds = iter([feed for b in batches for feed in model.feeds(*b.positional, **b.keywords)])
    with tempfile.TemporaryDirectory() as directory, ExitStack() as restoring:
        # The quantizer calls `logging.warning`, which gives a bare root logger a handler for good.
        logging.root.addHandler(handler := logging.NullHandler())
        restoring.callback(logging.root.removeHandler, handler)
        given, prepared, output = (Path(directory, f"{name}.onnx") for name in "abc")
        given.write_bytes(model.content)
        try:
            quant_pre_process(given, prepared, skip_symbolic_shape=True)
            quantize_static(
                prepared,
                output,
                SimpleNamespace(get_next=lambda: next(feeds, None)),
                per_channel=True,
                activation_type=QuantType.QUInt8,
                weight_type=QuantType.QInt8 if int8_weights else QuantType.QUInt8,
            )
        except Exception as error:  # its errors share no other base
            raise RunError(f"ONNX Runtime cannot quantize this model: {error}") from None
        return output.read_bytes()


@torch.no_grad()
def layer_seconds(model: nn.Module, arguments: Arguments, runtime: str) -> dict[str, float]:
    """Time the layer of each prunable weight, by its key, in `pytorch` or in `prunelab`."""
    plain = plain_copy(model).cpu().eval()
    if runtime == PRUNELAB:
        seconds = seconds_on_kernels(plain, arguments, latency.LEAST_ROUNDS)
    else:
        seconds = _seconds_between_hooks(plain, arguments)
    return {key: seconds.get(_path(weight.name), 0.0) for key, weight in prunable(model).items()}


def _seconds_between_hooks(model: nn.Module, arguments: Arguments) -> dict[str, float]:
    """The hooks stay on the model. The best pass counts, since other work only adds time."""
    passes: list[dict[str, float]] = []

    def note(name: str, sign: int, *_call: object) -> None:
        passes[-1][name] += sign * time.perf_counter()

    for weight in prunable(model).values():
        weight.layer.register_forward_pre_hook(partial(note, _path(weight.name), -1))
        weight.layer.register_forward_hook(partial(note, _path(weight.name), 1))
    for _ in range(latency.LEAST_ROUNDS):
        passes.append(defaultdict(float))
        arguments.copy()(model)
    return {name: min(seconds[name] for seconds in passes) for name in passes[0]}


def _path(weight_name: str) -> str:
    return weight_name.removesuffix("weight").rstrip("._")
