"""A model that runs on the sparse kernels: as one ONNX graph, or else layer by layer."""

import copy
import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from models.kernels.build import sparse_library
from models.quantized.dynamic import with_float_inputs
from models.quantized.layers import QuantizedLayer
from models.quantized.model import QuantizedModel
from models.runtime.accelerated import Accelerated, GraphCall, Placement, layer_calls
from models.runtime.attention import expose_projections
from models.runtime.layerwise import LayerCall
from models.runtime.program import Step
from models.runtime.rewriting import INT16_TOLERANCE, SparseGraph, are_close, is_checked
from models.runtime.watching import Watch
from models.structure.inputs import ModelInputs
from models.structure.layers import is_transposed_linear, layer_weights
from models.structure.reparametrizations import plain_copy
from utilities.calls import Arguments
from utilities.errors import InputError, RunError
from utilities.latency import take_turns
from utilities.modes import eagerly
from utilities.nesting import compared, leaves
from utilities.seeding import forked

logger = logging.getLogger("prunelab")

# These are shares of the largest output. In eight bits, one value that is rounded the other way
# changes all that follows.
TOLERANCE, QUANTIZED_TOLERANCE = 1e-4, 0.25
LEAST_ZEROS = 0.6  # With fewer, a dense float kernel may be the faster one.
SECONDS_FOR_EACH = 0.2  # of the ways to run a model that are timed
LEAST_LEAD = 1.05  # A smaller one over ONNX Runtime may be the noise of so short a timing.
PYTORCH, ONNX_RUNTIME = "PyTorch", "ONNX Runtime"


@eagerly()
@torch.inference_mode(False)
@torch.no_grad()
def accelerate(
    model: nn.Module, example: Arguments, tune: bool = True, calibration: Sequence[Arguments] = ()
) -> Accelerated:
    """Return the fastest form of a model, which is left as it is.

    Without `tune` nothing is timed, and the kernels take every layer that they cover. With
    `calibration` they compute in 16 bits.
    """
    sparse_library()  # A missing compiler shows before the export, which is slow.
    if example.through:
        raise InputError("prunelab.accelerate needs a model whose forward the loss calls.")
    plain, prepared = _inference_copy(model), _inference_copy(model)
    with forked():
        try:
            expected = _fresh(example)(plain)
        except Exception as error:  # The model's own code can raise anything.
            raise InputError(
                f"The model fails on the example input ({type(error).__name__}: {error})."
            ) from error
        obstacle = _obstacle_to_graph(prepared, example, expected)
        expose_projections(prepared)
        tolerance = QUANTIZED_TOLERANCE if isinstance(model, QuantizedModel) else TOLERANCE
        if not compared(_fresh(example)(prepared), expected, tolerance)[1]:
            reason = "with its layers in reach of the kernels, the model gave other outputs"
            return Accelerated(plain, _table(plain, lambda *_: (PYTORCH, reason)), reason, False)
        try:
            graphs = (
                _graphs(prepared, example, tune, calibration, tolerance) if not obstacle else []
            )
        except (InputError, RunError) as error:
            graphs, obstacle = [], str(error).removesuffix(" Choose another --format.").rstrip(".")
        _replace_layers(prepared, tune)
        if obstacle:
            return _layer_by_layer(plain, prepared, example, tune, calibration, obstacle)
        return _fastest(plain, prepared, example, graphs, tune)


def _obstacle_to_graph(twin: nn.Module, example: Arguments, expected: Any) -> str:
    if any(module._forward_hooks or module._forward_pre_hooks for module in twin.modules()):
        return "it has hooks, which a graph would not call"
    if not all(leaf is None or isinstance(leaf, Tensor) for leaf in leaves(expected)):
        return "it returns more than tensors, such as a cache"
    _fresh(example)(twin)  # The first call may fill a cache of the model's.
    watch = Watch(twin)
    _fresh(example)(twin)
    return "it changes from call to call" if watch.has_changed() else ""


def _graphs(
    model: nn.Module,
    example: Arguments,
    tune: bool,
    calibration: Sequence[Arguments],
    tolerance: float,
) -> list[GraphCall]:
    """Return the graph with all layers on the kernels, and with `tune` those with fewer."""
    from models.export.onnx_export import to_onnx  # It is slow to import.

    def variants(dense: onnx.ModelProto, inputs: ModelInputs) -> list[GraphCall]:
        found: list[GraphCall] = []
        rules: list[Callable[[Step], bool]] = [lambda _: True]
        if tune:
            rules += [lambda step: float(np.mean(step.weight == 0)) >= LEAST_ZEROS, lambda _: False]
        for is_wanted in rules:
            graph = SparseGraph(dense, is_wanted)
            if found and graph.layers().keys() == found[-1].layers.keys():
                continue
            call = GraphCall(model, inputs, graph, tolerance)
            call.check(like=found[0] if found else None)
            if calibration and graph.calibrate(list(map(call.feed, calibration))):
                call.use(graph, max(tolerance, INT16_TOLERANCE))
            found.append(call)
        return found

    fixed = ModelInputs.batched(example)
    if (inputs := fixed.with_free_axes(model)).free:
        with suppress(RunError):  # The example's own sizes may still do.
            return variants(to_onnx(model, inputs), inputs)
    return variants(to_onnx(model, fixed), fixed)


def _fastest(
    plain: nn.Module, prepared: nn.Module, example: Arguments, graphs: list[GraphCall], tune: bool
) -> Accelerated:
    whole = graph = graphs[0]
    is_slower, slowdown = False, ""
    if tune:
        timings = take_turns(
            {m: m for m in (*graphs, plain)}, _fresh(example), SECONDS_FOR_EACH * (len(graphs) + 1)
        )
        graph = timings.fastest(graphs)  # type: ignore[assignment]
        if timings.speedup(graph, over=graphs[-1]).median < LEAST_LEAD:
            graph = graphs[-1]  # which has no layer on the kernels
        is_slower = timings.ms(plain) < timings.ms(graph)
        ratio = timings.ms(whole) / timings.ms(plain if is_slower else graph)
        slowdown = f"with all layers on the kernels, the model took {ratio:.2f} times as long"

    def place(name: str, layer: nn.Module) -> tuple[Any, ...]:
        if name not in whole.layers:
            return PYTORCH if is_slower else ONNX_RUNTIME, _why_not_covered(layer)
        milliseconds = 1000 * float(whole.least_seconds[whole.layers[name].report])
        if is_slower or name not in graph.layers:
            return PYTORCH if is_slower else ONNX_RUNTIME, slowdown, milliseconds
        _, arithmetic, fused = graph.layers[name]
        return f"{arithmetic} kernel", f"fused with {', '.join(fused)}" * bool(fused), milliseconds

    graph.n_saturated = 0
    return Accelerated(
        plain if is_slower else prepared, _table(prepared, place), graph, not is_slower
    )


def _replace_layers(model: nn.Module, tune: bool) -> None:
    for layer in model.modules():
        is_covered = isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d) or is_transposed_linear(
            layer
        )
        if (
            is_covered
            and "forward" not in vars(layer)
            and not (tune and _zeros(layer.weight) < LEAST_ZEROS)
        ):
            layer.forward = LayerCall(layer)


def _layer_by_layer(
    plain: nn.Module,
    prepared: nn.Module,
    example: Arguments,
    tune: bool,
    calibration: Sequence[Arguments],
    obstacle: str,
) -> Accelerated:
    logger.info("The layers are replaced one by one. The model gets no graph: %s.", obstacle)
    calls = layer_calls(prepared)
    if calibration:
        for call in calls.values():
            call.is_calibrating = True
        outputs = (_fresh(batch)(prepared) for batch in calibration)
        expected = {n: old for n, old in enumerate(outputs) if is_checked(n, len(calibration))}
        for call in calls.values():
            call.is_calibrating = False
        if not are_close((_fresh(calibration[n])(prepared), old) for n, old in expected.items()):
            for call in calls.values():
                call.ranges, call.loaded = {}, {}
    _fresh(example)(prepared)
    slowdown = ""
    if tune:
        timings = take_turns(
            {m: _OnCopies(m) for m in (prepared, plain)}, example, 2 * SECONDS_FOR_EACH
        )
        if (ratio := timings.ms(prepared) / timings.ms(plain)) > 1:
            slowdown = f"on the kernels, the model took {ratio:.2f} times as long"

    def place(_name: str, layer: nn.Module) -> tuple[Any, ...]:
        if (call := calls.get(layer)) is None or call.seconds == math.inf:
            has_few_zeros = (
                tune
                and isinstance(getattr(layer, "weight", None), Tensor)
                and _zeros(layer.weight) < LEAST_ZEROS
            )
            return PYTORCH, "it has too few zeros" if has_few_zeros else _why_not_covered(layer)
        call.n_saturated, kernel = 0, "int16 kernel" if call.ranges else "float kernel"
        return PYTORCH if slowdown else kernel, slowdown, 1000 * call.seconds

    return Accelerated(plain if slowdown else prepared, _table(prepared, place), obstacle, False)


@torch.no_grad()
def seconds_on_kernels(model: nn.Module, example: Arguments, n_passes: int) -> dict[str, float]:
    """Time the kernel of each layer, by its path. The best pass counts."""
    expose_projections(twin := _inference_copy(model))
    _replace_layers(twin, tune=False)
    for _ in range(n_passes):
        _fresh(example)(twin)
    calls = layer_calls(twin)
    timed = ((path, calls[layer].seconds) for path, layer in twin.named_modules() if layer in calls)
    return {path: seconds for path, seconds in timed if seconds < math.inf}


class _OnCopies(nn.Module):
    """It gives each call its own arguments, since a model may write to a cache that it is given."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *positional: Any, **keywords: Any) -> Any:
        return _fresh(Arguments(positional, keywords))(self.model)


def _why_not_covered(layer: nn.Module) -> str:
    if not (
        isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d | QuantizedLayer)
        or is_transposed_linear(layer)
    ):
        return f"the kernels have no {type(layer).__name__}"
    return "the example does not call it as a float32 convolution or linear layer"


def _zeros(weight: Any) -> float:
    return float((weight == 0).float().mean())


def _table(model: nn.Module, place: Callable[[str, nn.Module], tuple[Any, ...]]) -> list[Placement]:
    table, paths = [], {layer: path for path, layer in model.named_modules()}
    for weight in layer_weights(model).values():
        # This is the layer's path, where a tied weight's key would be that of its embedding.
        attribute = weight.form.attribute.removesuffix("weight").rstrip("_")
        name = f"{paths[weight.layer]}.{attribute}".strip(".")
        where = place(name, model.get_submodule(name) if name in paths.values() else weight.layer)
        table.append(Placement(name or type(model).__name__, _zeros(weight.form.stored), *where))
    return table


def _inference_copy(model: nn.Module) -> nn.Module:
    twin = plain_copy(with_float_inputs(model)).cpu().eval().requires_grad_(False)
    for layer in twin.modules():
        if isinstance(layer, QuantizedLayer):
            layer.freeze()
    return twin


def _fresh(call: Arguments) -> Arguments:
    """Copy the arguments, which a model may write to. Tensors that were one stay one."""
    with suppress(TypeError):  # An object that cannot be copied is passed as it is.
        return copy.deepcopy(call)
    return call.copy()
