"""A model that runs on the sparse kernels wherever they are faster, and on PyTorch elsewhere.

A module whose call can be traced gets a graph with fused segments. Any other keeps its own Python
code, and its children are tried in its place, down to single layers.
"""

import copy
import inspect
import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, fx, nn

from models.quantized.layers import QuantizedLayer
from models.quantized.model import QuantizedModel
from models.runtime.attention import expose_projections
from models.runtime.native import kernels
from models.runtime.rewriting import Verdict, annotate, with_segments
from models.runtime.steps import Unfit
from models.runtime.tracing import CALLED, is_plain, split, traced_call
from models.runtime.tuning import least_seconds, remembered
from models.structure.layers import layer_weights, weight_axes
from models.structure.reparametrizations import plain_copy
from utilities.calls import Arguments, as_arguments
from utilities.errors import InputError
from utilities.nesting import Outputs, compared
from utilities.seeding import forked

logger = logging.getLogger("prunelab")

TOLERANCE = 1e-4  # of the largest output
# A value that falls on the other side of a rounding step changes all that follows.
QUANTIZED_TOLERANCE = 0.25
N_FINAL_ROUNDS = 2


@dataclass(frozen=True)
class Placement:
    layer: str
    sparsity: float
    runs_on: str  # float kernel, int8 kernel or PyTorch
    reason: str
    milliseconds: float = 0.0  # on the example; 0 if it was not timed


class Accelerated(nn.Module):
    """It is called like the model, for inference on the CPU. `table` says where each layer runs."""

    def __init__(self, model: nn.Module, table: list[Placement]) -> None:
        super().__init__()
        self.model, self.table = model, table
        self.eval()

    def forward(self, *positional: Any, **keywords: Any) -> Any:
        with torch.no_grad():
            return self.model(*positional, **keywords)

    def train(self, mode: bool = True) -> "Accelerated":
        if mode:
            raise InputError("An accelerated model is for inference. Train the model it came from.")
        return super().train(False)

    def __repr__(self) -> str:
        rows = [("Layer", "Zeros", "Runs on", "")]
        rows += [(p.layer, f"{p.sparsity:.1%}", p.runs_on, p.reason) for p in self.table]
        name, kernel = (max(len(row[column]) for row in rows) for column in (0, 2))
        return "\n".join(f"{a:{name}}  {b:>6}  {c:{kernel}}  {d}".rstrip() for a, b, c, d in rows)


@torch.no_grad()
def accelerate(model: nn.Module, example: Any, tune: bool = True) -> Accelerated:
    """`model` is left as it is. Without `tune` nothing is timed, and every layer that the kernels
    cover runs on them.
    """
    call, library = as_arguments(example), kernels()
    if call.through:
        raise InputError("prunelab.accelerate needs a model whose forward the loss calls.")
    plain, fast = _inference_copy(model), _inference_copy(model)
    with forked():
        try:
            expected = _fresh(call)(plain)
        except Exception as error:  # the model's own code can raise anything
            raise InputError(
                f"The model fails on the example input ({type(error).__name__}: {error})."
            ) from error
        expose_projections(fast)
        verdicts = dict(_speed_up(fast, "", call, tune))
        table = _table(fast, verdicts)
        if all(placement.runs_on == "PyTorch" for placement in table):
            return Accelerated(plain, table)
        if not _is_close(fast, _fresh(call)(fast), expected, TOLERANCE):
            return _in_pytorch(plain, table, "on the kernels, the whole model gave other outputs")
        if not tune:
            return Accelerated(fast, table)
        sizes = [list(tensor.shape) for tensor in split(call)[0]]
        layers = [(p.layer, round(p.sparsity, 2), p.runs_on) for p in table]
        times = partial(_least_of_each, call, fast, plain)
        ours, theirs = remembered(library, [repr(plain), sizes, layers], times)
    if ours < theirs:
        return Accelerated(fast, table)
    reason = f"on the kernels, the whole model took {ours / theirs:.2f} times as long"
    return _in_pytorch(plain, table, reason)


def _in_pytorch(model: nn.Module, table: list[Placement], reason: str) -> Accelerated:
    return Accelerated(model, [replace(p, runs_on="PyTorch", reason=reason) for p in table])


def _is_close(module: nn.Module, output: Any, expected: Any, tolerance: float) -> bool:
    is_quantized = isinstance(module, QuantizedModel)
    return compared(output, expected, QUANTIZED_TOLERANCE if is_quantized else tolerance)[1]


def _least_of_each(call: Arguments, *models: nn.Module) -> list[float]:
    """Seconds, with the models taking turns."""
    works = [lambda model=model: _fresh(call)(model) for model in models]
    rounds = [list(map(least_seconds, works)) for _ in range(N_FINAL_ROUNDS)]
    return list(map(min, zip(*rounds, strict=True)))


class _GraphCall:
    """Stands in for a module's `forward`. A call of another form goes to the module's own."""

    def __init__(self, module: nn.Module, network: fx.GraphModule, call: Arguments) -> None:
        self.module, self.network, self.form = module, network, split(call)[1]

    def __call__(self, *positional: Any, **keywords: Any) -> Any:
        own = partial(type(self.module).forward, self.module)
        tensors, form = split(_by_position(self.module, positional, keywords))
        if form != self.form:
            return own(*positional, **keywords)
        try:
            output = self.network.forward(tensors)
        except Unfit as unfit:
            try:
                return own(*positional, **keywords)
            except (RuntimeError, ValueError, TypeError, IndexError, AttributeError) as error:
                raise InputError(f"This input does not fit the model: {unfit}.") from error
        is_bare = isinstance(self.module, QuantizedModel) and isinstance(output, dict)
        return Outputs(output) if is_bare else output


def _speed_up(
    module: nn.Module, path: str, call: Arguments, tune: bool
) -> Iterator[tuple[str, Verdict]]:
    """Changes the module, and yields the verdict on each layer by its name."""
    if not any(map(weight_axes, module.modules())):
        return
    call = _by_position(module, call.positional, call.keywords)
    found = (
        _graph_for(module, call, tune) if is_plain(call) and "forward" not in vars(module) else None
    )
    if found:
        network, verdicts = found
        for target, verdict in verdicts.items():
            yield (path + target.removeprefix(CALLED)).strip("."), verdict
        module.forward = _GraphCall(module, network, call)
        return
    for name, inner in _calls_of_children(module, call).items():
        yield from _speed_up(module.get_submodule(name), f"{path}.{name}".strip("."), inner, tune)


def _graph_for(
    module: nn.Module, call: Arguments, tune: bool
) -> tuple[fx.GraphModule, dict[str, Verdict]] | None:
    """None unless the graph shows all layers, and gives what the module gives."""

    def tensors() -> list[Tensor]:
        return split(_fresh(call))[0]

    try:
        network = traced_call(module, call)
        annotate(network, tensors())
    except Exception:  # the model's own code can raise anything on a tracer's proxies
        return None
    called = (network.get_submodule(n.target) for n in network.graph.nodes if n.op == "call_module")
    if any(weight_axes(inner) for leaf in called for inner in list(leaf.modules())[1:]):
        return None
    fresh = _fresh(call)
    try:
        expected = type(module).forward(module, *fresh.positional, **fresh.keywords)
        network, verdicts = with_segments(network, tensors, tune)
        output = network.forward(tensors())
    except Exception:  # PyTorch can run whatever the kernels cannot
        logger.debug("%s gets no graph.", type(module).__name__, exc_info=True)
        return None
    is_alike = isinstance(module, QuantizedModel) or type(output) is type(expected)
    is_right = is_alike and _is_close(module, output, expected, TOLERANCE / 2)
    return (network, verdicts) if is_right else None


def _calls_of_children(module: nn.Module, call: Arguments) -> dict[str, Arguments]:
    """The first call of each module below it that no other module below it has made."""
    calls: dict[str, Arguments] = {}
    running: list[str] = []

    def enter(name: str, _child: nn.Module, positional: Any, keywords: Any) -> None:
        if not running and name not in calls:
            calls[name] = _fresh(Arguments(positional, keywords))
        running.append(name)

    # A module that keeps state may fail when it is called again, and then stays as it is.
    with suppress(Exception), ExitStack() as hooks:
        for name, child in list(module.named_modules())[1:]:
            hooks.enter_context(
                child.register_forward_pre_hook(partial(enter, name), with_kwargs=True)
            )
            hooks.enter_context(child.register_forward_hook(lambda *_: running.pop() and None))
        fresh = _fresh(call)
        module.forward(*fresh.positional, **fresh.keywords)
    return calls


def _table(model: nn.Module, verdicts: Mapping[str, Verdict]) -> list[Placement]:
    table, paths = [], {layer: path for path, layer in model.named_modules()}
    unseen = Verdict("PyTorch", "the example does not call it as a convolution or linear layer")
    for weight in layer_weights(model).values():
        # The path of the layer, where a tied weight's key would be that of its embedding.
        attribute = weight.form.attribute.removesuffix("weight").rstrip("_")
        name, values = f"{paths[weight.layer]}.{attribute}".strip("."), weight.form.stored
        verdict, sparsity = verdicts.get(name, unseen), float((values == 0).float().mean())
        where = verdict.runs_on, verdict.reason, 1000 * verdict.seconds
        table.append(Placement(name or type(model).__name__, sparsity, *where))
    return table


def _inference_copy(model: nn.Module) -> nn.Module:
    twin = plain_copy(model).cpu().eval().requires_grad_(False)
    for layer in twin.modules():
        if isinstance(layer, QuantizedLayer):
            layer.freeze()
    return twin


def _fresh(call: Arguments) -> Arguments:
    """A model may write to its input, or to a cache that it is given. Tensors that were one stay
    one, as attention asks.
    """
    if not is_plain(call):
        with suppress(TypeError):  # an object that cannot be copied is passed as it is
            return copy.deepcopy(call)
    copies: dict[Tensor, Tensor] = {}
    return call.mapped(lambda t: copies[t] if t in copies else copies.setdefault(t, t.clone()))


def _by_position(module: nn.Module, positional: Any, keywords: Mapping[str, Any]) -> Arguments:
    """So that a call has one form, whether it names its arguments or not."""
    if not keywords:
        return Arguments(tuple(positional))
    bound = inspect.signature(type(module).forward).bind(module, *positional, **keywords)
    return Arguments(bound.args[1:], bound.kwargs)
