"""Capturing a model as a torch.fx graph for evaluation, in which nothing works in place.

Plain torch.fx refuses code that checks, branches or loops on shapes. For such code each node is
also run on tensors without values, at several batch sizes, so that the tracer can answer the
code's questions about sizes. Each answer becomes a condition in the graph, which every call checks.
The batch size is never handed out as a number.
"""

import inspect
import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, Literal, get_args
from unittest import mock

import torch
from torch import Tensor, fx, nn
from torch.nn.modules.dropout import _DropoutNd

from models.loading.fitting import takes_contiguous_images
from models.structure.layers import PRUNABLE_LAYERS, weight_axes
from models.structure.operators import (
    STATIC_ATTRIBUTES,
    Kind,
    bypass,
    called_module,
    classify,
    insert_after,
    kind,
    node_values,
)
from utilities.calls import Arguments
from utilities.copying import copy_of
from utilities.errors import InputError
from utilities.names import listing
from utilities.nesting import compared

# What the model's code learns of sizes while it is traced: nothing, as in plain torch.fx; the
# outcomes of its comparisons; or the sizes as plain numbers. Each leaves fewer sizes free.
Sizes = Literal["unknown", "compared", "fixed"]
TOLERANCE = 1e-3
BATCH_SIZES = (2, 1, 4099)  # the first is the usual case; code may treat the others apart
TENSOR_MAKERS = ("zeros", "ones", "empty")


class Undecidable(Exception):
    """The model's code asks something that no one graph can answer."""


def capture(model: nn.Module, inputs: Tensor, version: int, sizes: Sizes) -> fx.GraphModule:
    """Trace a copy of the model, and note each node's kind. `version` is that of `Quantization`."""
    model = copy_of(model).eval()
    if version > 2:  # a cache is then filled, whether or not this instance has ever run
        model(inputs.clone())
    graph = _trace(model, inputs.shape[1:], version, sizes)
    network = fx.GraphModule(model, graph)
    for node in list(graph.nodes):
        _simplify(node, called_module(network, node))
    if takes_contiguous_images(model):
        clone = insert_after(next(iter(graph.nodes)), "call_method", "clone")
        clone.kwargs = {"memory_format": torch.contiguous_format}
    graph.eliminate_dead_code()
    needed, from_input = {graph.output_node()}, set[fx.Node]()
    for node in reversed(graph.nodes):
        needed.update(node.all_input_nodes if node in needed else ())
    for node, value in node_values(network, graph, inputs):
        if node not in needed:  # it only serves a condition
            node.meta["kind"] = Kind.SHAPE
            continue
        depends = node.op == "placeholder" or not from_input.isdisjoint(node.all_input_nodes)
        if depends and isinstance(value, Tensor) and value.is_floating_point():
            node.meta["n_dims"] = value.dim()
        node.meta["kind"] = classify(node, called_module(network, node))
        if depends and kind(node) is not Kind.SHAPE:
            from_input.add(node)
    return network


def only_input(model: nn.Module, arguments: Arguments) -> Tensor:
    """Return the one tensor that a graph can take. Other arguments stay at their defaults."""
    name, signature = type(model).__name__, inspect.signature(model.forward)
    if arguments.through:
        raise InputError(f"Quantization traces {name}'s forward, and the loss never calls that.")
    first = next(iter(signature.parameters), None)
    given = [*arguments.positional, *arguments.keywords.values()]
    if len(given) != 1 or not isinstance(given[0], Tensor) or arguments.keywords.keys() - {first}:
        found = [f"a {type(value).__name__}" for value in arguments.positional]
        raise InputError(
            f"Quantization needs a model that takes one tensor, as its first argument, and {name} "
            f"gets {listing([*found, *arguments.keywords])}. Wrap it in a module that takes one, "
            "or quantize a part of it."
        )
    (tensor,) = given
    weights = {p.dtype for p in model.parameters() if p.is_floating_point()}
    if others := sorted(map(str, {tensor.dtype, *weights} - {torch.float32})):
        remedy = "Convert both with .float()."
        if not tensor.is_floating_point():
            remedy = "If these are tokens, quantize the part that follows the embedding."
        raise InputError(
            f"Quantization needs inputs and weights of float32, and {name} or its input has "
            f"{listing(others)}. {remedy}"
        )
    return tensor


def most_general_sizes(model: nn.Module, samples: Tensor, version: int) -> Sizes:
    """Find the first way of tracing whose graph computes what the model does, at any size."""
    trials = [(inputs, _output(model, inputs)) for inputs in _in_other_sizes(samples)]
    *general, last = get_args(Sizes)
    for sizes in general:
        with suppress(Exception):  # the model's own code can raise anything on a tracer's nodes
            _check_graph(capture(model, trials[0][0], version, sizes), model, trials)
            return sizes
    _check_graph(capture(model, trials[0][0], version, last), model, trials)
    return last


def stored_sizes(model: nn.Module, inputs: Tensor, version: int) -> Sizes:
    """Find the `Sizes` of a model that was stored without them. Fixed sizes make constants, which
    are stored with the weights, so only a graph without constants can be traced more generally.
    """
    with suppress(Exception):
        _Tracer(version).trace(copy_of(model).eval())
        return "unknown"
    keys = capture(model, inputs, version, "fixed").state_dict().keys()
    with suppress(Exception):
        network = capture(model, inputs, version, "compared")
        _check_graph(network, model, [(inputs, _output(model, inputs))])
        if network.state_dict().keys() == keys:
            return "compared"
    return "fixed"


def refuse_other_outputs(model: nn.Module, found: Any, expected: Any) -> None:
    if not compared(found, expected, TOLERANCE)[1]:
        raise InputError(
            f"{type(model).__name__} computes other logits once it is traced, so it cannot be "
            "quantized. Does it have hooks, change a shared tensor in place, or draw random "
            "numbers in evaluation?"
        )


def _in_other_sizes(samples: Tensor) -> Iterator[Tensor]:
    """Yield two samples, three, one, and then that one repeated or cut along each axis."""
    yield from (samples[torch.arange(size) % len(samples)] for size in (2, 3, 1))
    for axis, size in list(enumerate(samples.shape))[1:]:
        for other in filter(None, (2 * size, size + 1, size // 2)):
            yield samples[:1].index_select(axis, torch.arange(other) % size)


def _output(model: nn.Module, inputs: Tensor) -> Any:
    """Run a copy, since a model may keep state. Return None if it does not take this input."""
    with suppress(Exception):
        return copy_of(model, (*model.parameters(),))(inputs.clone())


def _check_graph(
    network: fx.GraphModule, model: nn.Module, trials: list[tuple[Tensor, Any]]
) -> None:
    """The graph may refuse an input, but must not crash or answer differently."""
    for inputs, expected in (trial for trial in trials if trial[1] is not None):
        try:
            found = fx.Interpreter(network).run(inputs)
        except InputError:
            continue
        except Exception as error:  # the model's own operations can raise anything
            reason = str(error).strip().partition("\n")[0]
            raise InputError(
                f"{type(model).__name__} takes an input of {list(inputs.shape)}, but fails on it "
                f"once it is traced ({reason}), so it cannot be quantized."
            ) from None
        refuse_other_outputs(model, found, expected)


def _simplify(node: fx.Node, module: nn.Module | None) -> None:
    if node.target is torch._assert:
        node.graph.erase_node(node)
    elif isinstance(module, nn.Identity | _DropoutNd):
        bypass(node)
    elif _make_out_of_place(node, module):
        # Whatever read the changed tensor afterwards now reads the result.
        node.all_input_nodes[0].replace_all_uses_with(node, lambda user: user > node)


def _make_out_of_place(node: fx.Node, module: nn.Module | None) -> bool:
    """Tell whether the node worked in place, which would change cached or observed values."""
    if module is not None and hasattr(module, "inplace"):
        vars(module).setdefault("was_inplace", module.inplace)  # it may be called again
        vars(module)["inplace"] = False
        return bool(module.was_inplace)
    if node.kwargs.get("inplace"):
        node.update_kwarg("inplace", False)
        return True
    name = str(node.target if node.op == "call_method" else getattr(node.target, "__name__", ""))
    if name.endswith("_") and callable(getattr(torch.Tensor, name[:-1], None)):
        node.op, node.target = "call_method", name[:-1]
        return True
    return False


def _trace(model: nn.Module, input_shape: Sequence[int], version: int, sizes: Sizes) -> fx.Graph:
    try:
        if sizes != "unknown":
            return _trace_with_sizes(model, partial(_SizeTracer, version, input_shape, sizes))
        graph = (tracer := _Tracer(version)).trace(model)
        if tracer.was_asked and version > 2:
            raise Undecidable("it asks about a size")
        return graph
    except Exception as error:  # the model's own code can raise anything
        reason = str(error).strip().partition("\n")[0].partition(". ")[0]
        advice = (
            " Its forward may branch and loop on shapes, but not on a tensor's values or on the "
            "batch size, and must not pass those to int() or range()."
        )
        if not isinstance(error, Undecidable):
            reason = f"{type(error).__name__}: {reason}"
            advice = advice if "as an integer" in reason else ""
        raise InputError(
            f"{type(model).__name__} cannot be traced by torch.fx, so it cannot be quantized "
            f"({reason}).{advice}"
        ) from None


def _trace_with_sizes(model: nn.Module, new_tracer: Callable[..., "_SizeTracer"]) -> fx.Graph:
    makers = {name: _with_sizes_in_a_tuple(getattr(torch, name)) for name in TENSOR_MAKERS}
    with symbolic_len(model), mock.patch.multiple(torch, **makers):
        graph = (tracer := new_tracer()).trace(model)
        # A condition on the batch size may only be a check: one whose other outcome is an error.
        for number in range(tracer.n_batch_conditions):
            with suppress(AssertionError, ValueError):
                new_tracer(negated=number).trace(model)
                raise Undecidable("it branches on the batch size, which must stay free")
    return graph


def _with_sizes_in_a_tuple(make: Callable[..., Tensor]) -> Any:
    """PyTorch takes a node as the first size only in a tuple, as in `zeros((batch, 4))`."""
    return lambda *sizes, **options: make(*([sizes] if len(sizes) > 1 else sizes), **options)


@contextmanager
def symbolic_len(model: nn.Module) -> Iterator[None]:
    """Within the block, `len(x)` gives a traced size in the files that define the model.

    Python's own `len` turns any size into an int, which would fix the batch size in the graph.
    Like `torch.fx.wrap`, this shadows it among those files' globals.
    """
    classes = {base for module in model.modules() for base in type(module).__mro__}
    forwards = (
        inspect.unwrap(vars(base)["forward"]) for base in classes if "forward" in vars(base)
    )
    with ExitStack() as shadows:
        for namespace in (f.__globals__ for f in forwards if inspect.isfunction(f)):
            if "len" not in namespace and not namespace.get("__name__", "").startswith("torch."):
                namespace["len"] = _len
                shadows.callback(namespace.pop, "len")
        yield


def _len(value: Any) -> Any:
    if isinstance(value, fx.Proxy):
        return value.__len__()
    return value.shape[0] if isinstance(value, Tensor) and value.dim() else len(value)


@fx.node.has_side_effect
def require(value: Any, answer: Any, message: str) -> None:
    """Check that the model's code would get the answer that it got when it was traced."""
    if (bool(value) if isinstance(answer, bool) else value) != answer:
        raise InputError(message)


class _Tracer(fx.Tracer):
    """Plain torch.fx, which calls `forward` with one tensor and leaves the other defaults."""

    def __init__(self, version: int) -> None:
        super().__init__()
        # Asking about a node raises an error, but the model's code may catch it and go on.
        self.version, self.was_asked = version, False

    def create_args_for_root(self, root_fn: Any, *_: Any, **__: Any) -> tuple[Any, list[Any]]:
        name = list(inspect.signature(root_fn).parameters)[1]
        return root_fn, [self.root, self.create_proxy("placeholder", name, (), {})]

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        is_layer = weight_axes(module) if self.version > 1 else isinstance(module, PRUNABLE_LAYERS)
        return bool(is_layer) or super().is_leaf_module(module, name)

    def to_bool(self, obj: fx.Proxy) -> bool:
        self.was_asked = True
        return super().to_bool(obj)

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)


class _Proxy(fx.Proxy):
    tracer: _Tracer

    def __hash__(self) -> int:
        self.tracer.was_asked = True
        return id(self)


class _SizeTracer(_Tracer):
    """A tracer that answers the code's questions about sizes."""

    proxy_buffer_attributes = True  # like a parameter's, their values are loaded after tracing

    def __init__(
        self, version: int, input_shape: Sequence[int], sizes: Sizes, negated: int = -1
    ) -> None:
        """The condition on the batch size with the number `negated` gets its unusual outcome."""
        from torch._subclasses import FakeTensorMode

        super().__init__(version)
        self.input_shape, self.sizes, self.negated = input_shape, sizes, negated
        self.without_values = FakeTensorMode(allow_non_fake_inputs=True)
        # Each node's value at each batch size, unless it cannot be run without real values.
        self.examples: dict[fx.Node, list[Any]] = {}
        self.from_input: set[fx.Node] = set()
        self.is_running, self.n_batch_conditions = False, 0

    # While it traces, torch.fx sends every module's calls and parameters through these two.
    def call_module(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if self.is_running:
            return forward(*args, **kwargs)
        return super().call_module(module, forward, args, kwargs)

    def getattr(self, name: str, value: Any, cache: dict[str, Any]) -> Any:
        return value if self.is_running else super().getattr(name, value, cache)

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _SizeProxy(node, self)

    def create_arg(self, value: Any) -> Any:
        return super().create_arg(tuple(value) if isinstance(value, _Shape) else value)

    def create_node(self, *arguments: Any, **options: Any) -> fx.Node:
        node = super().create_node(*arguments, **options)
        if not self.from_input or self.from_input.intersection(node.all_input_nodes):
            self.from_input.add(node)
        if node.op != "output" and all(source in self.examples for source in node.all_input_nodes):
            self._run(node)
        return node

    def create_proxy(self, *arguments: Any, **options: Any) -> Any:
        proxy = super().create_proxy(*arguments, **options)
        node, first = proxy.node, self.examples.get(proxy.node, [None])[0]
        if isinstance(first, torch.dtype):
            return first
        counts_axes = node.target == "dim" or (node.target is getattr and node.args[1] == "ndim")
        is_handed_out = self.sizes == "fixed" or counts_axes or node not in self.from_input
        if is_handed_out and self.is_constant(node):
            return self.answered(node, first)
        return _Shape(self.iter(proxy)) if isinstance(first, torch.Size) else proxy

    def is_constant(self, node: fx.Node) -> bool:
        """Tell whether the node is a number or a shape that does not depend on the batch size."""
        first, *others = self.examples.get(node, [None])
        return isinstance(first, int | float | torch.Size) and all(o == first for o in others)

    def answered(self, node: fx.Node, answer: Any) -> Any:
        """Return the answer for the model's code, and make it a condition of the graph."""
        if node in self.from_input:
            frames = reversed(traceback.extract_stack())
            code = next(f.line for f in frames if f.filename not in (__file__, fx.proxy.__file__))
            place = f" at `{code}`" if code else ""
            message = (
                f"This quantized model was traced for samples of {list(self.input_shape)}, and at "
                f"this input's size its source would go another way{place}. Quantize it on samples "
                "of this size."
            )
            plain = tuple(answer) if isinstance(answer, torch.Size) else answer
            self.graph.call_function(require, (node, plain, message))
        return answer

    def number(self, proxy: fx.Proxy) -> Any:
        if not self.is_constant(proxy.node):
            raise Undecidable("it makes a plain number of the batch size or of a tensor's value")
        return self.answered(proxy.node, self.examples[proxy.node][0])

    def to_bool(self, proxy: fx.Proxy) -> bool:
        if isinstance(self._examples(proxy, "branches")[0], Tensor):
            del self.examples[proxy.node]  # such a tensor has no value to branch on
        usual, *others = map(bool, self._examples(proxy, "branches"))
        if all(other == usual for other in others):
            return self.answered(proxy.node, usual)
        self.n_batch_conditions += 1
        return self.answered(proxy.node, usual != (self.n_batch_conditions - 1 == self.negated))

    def iter(self, proxy: fx.Proxy) -> Iterator[Any]:
        length = self.length(proxy)
        if isinstance(length, fx.Proxy) and not self.is_constant(length.node):
            raise Undecidable("it loops over the batch, whose size must stay free")
        return (proxy[index] for index in range(int(length)))  # type: ignore[index]

    def length(self, proxy: fx.Proxy) -> Any:
        examples = self._examples(proxy, "loops")
        if isinstance(examples[0], Tensor):
            return proxy.size(0)
        if len(set(map(len, examples))) > 1:
            raise Undecidable("it loops over the batch, whose size must stay free")
        if proxy.node not in self.from_input:
            return len(examples[0])
        length = self.create_node("call_function", len, (proxy.node,), {})
        return self.answered(length, len(examples[0]))

    def _examples(self, proxy: fx.Proxy, verb: str) -> list[Any]:
        if proxy.node not in self.examples:
            raise Undecidable(
                f"it {verb} on the values of a tensor, and a graph has no control flow"
            )
        return self.examples[proxy.node]

    def _run(self, node: fx.Node) -> None:
        self.is_running = True
        # An operator such as `item` fails, which matters only if the code then asks about it.
        with suppress(Exception), self.without_values:
            self.examples[node] = [self._value(node, n) for n in range(len(BATCH_SIZES))]
        self.is_running = False

    def _value(self, node: fx.Node, number: int) -> Any:
        if node.op == "placeholder":
            return torch.empty(BATCH_SIZES[number], *self.input_shape)
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda n: self.examples[n][number])
        runner = fx.Interpreter(self.root, graph=fx.Graph())
        return getattr(runner, node.op)(node.target, args, kwargs)


class _SizeProxy(fx.Proxy):
    tracer: _SizeTracer

    def __getattr__(self, name: str) -> Any:
        if name in STATIC_ATTRIBUTES:
            return self.tracer.create_proxy("call_function", getattr, (self, name), {})
        return super().__getattr__(name)

    def __len__(self) -> Any:
        return self.tracer.length(self)

    def __int__(self) -> int:
        return int(self.tracer.number(self))

    def __float__(self) -> float:
        return float(self.tracer.number(self))

    def __hash__(self) -> int:
        """A size may be the key of a table or a cache."""
        return hash(self.tracer.number(self)) if self.tracer.is_constant(self.node) else id(self)


class _Shape(tuple[Any, ...]):
    """A torch.Size with nodes for the sizes that stay free."""

    def numel(self) -> Any:
        return math.prod(self)

    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        return _Shape(part) if isinstance(index, slice) else part
