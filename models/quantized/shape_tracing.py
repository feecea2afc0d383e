"""Tracing code that checks, branches or loops on shapes, which torch.fx alone refuses.

Each node is also run on tensors without values, at several batch sizes, so the tracer can answer
the code's questions about sizes. Each answer becomes a condition in the graph, which every call
checks. The batch size is never handed out as a number.
"""

import inspect
import math
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor, fx, nn

from models.structure.batch_size import symbolic_len
from utilities.errors import InputError

BATCH_SIZES = (2, 1, 4099)  # the first is the usual case; code may treat the others apart
STATIC_ATTRIBUTES = ("shape", "ndim", "dtype")
TENSOR_MAKERS = ("zeros", "ones", "empty")

IsLeaf = Callable[[nn.Module, str], bool]


class Undecidable(Exception):
    """The model's code asks something that no one graph can answer."""


class OneInputTracer(fx.Tracer):
    """It calls `forward` with one tensor, so any other arguments keep their defaults."""

    def create_args_for_root(self, root_fn: Any, *_: Any, **__: Any) -> tuple[Any, list[Any]]:
        name = list(inspect.signature(root_fn).parameters)[1]
        return root_fn, [self.root, self.create_proxy("placeholder", name, (), {})]


@fx.node.has_side_effect
def require(value: Any, answer: Any, message: str) -> None:
    """A condition: the model's code must get the answer that it got when it was traced."""
    if (bool(value) if isinstance(answer, bool) else value) != answer:
        raise InputError(message)


def trace_with_shapes(
    model: nn.Module,
    input_shape: Sequence[int],
    is_leaf: IsLeaf,
    fixes_sizes: bool,
) -> fx.Graph:
    """With `fixes_sizes`, every size that the code reads is a plain number. Otherwise sizes stay
    nodes, and only what the code decides by them is fixed.
    """
    tracer = _ShapeTracer(input_shape, is_leaf, fixes_sizes)
    makers = {name: _with_sizes_in_a_tuple(getattr(torch, name)) for name in TENSOR_MAKERS}
    with symbolic_len(model), mock.patch.multiple(torch, **makers):
        graph = tracer.trace(model)
        # A condition on the batch size may only be a check: one whose other outcome is an error.
        for number in range(tracer.n_batch_conditions):
            try:
                _ShapeTracer(input_shape, is_leaf, fixes_sizes, number).trace(model)
            except (AssertionError, ValueError):
                continue
            raise Undecidable("it branches on the batch size, which must stay free")
    return graph


def _with_sizes_in_a_tuple(make: Callable[..., Tensor]) -> Any:
    """PyTorch takes a node as the first size only there: `zeros((batch, 4))`."""
    return lambda *sizes, **options: make(*([sizes] if len(sizes) > 1 else sizes), **options)


class _ShapeTracer(OneInputTracer):
    proxy_buffer_attributes = True  # like a parameter's, their values are loaded after tracing

    def __init__(
        self, input_shape: Sequence[int], is_leaf: IsLeaf, fixes_sizes: bool, negated: int = -1
    ) -> None:
        """Of the conditions on the batch size, number `negated` gets the unusual outcome."""
        from torch._subclasses import FakeTensorMode

        super().__init__()
        self.input_shape, self.is_leaf, self.negated = input_shape, is_leaf, negated
        self.without_values = FakeTensorMode(allow_non_fake_inputs=True)
        # At each batch size. A node is missing if it cannot be run without values.
        self.examples: dict[fx.Node, list[Any]] = {}
        self.from_input: set[fx.Node] = set()
        self.fixes_sizes, self.is_running = fixes_sizes, False
        self.n_batch_conditions = 0

    def is_leaf_module(self, module: nn.Module, name: str) -> bool:
        return self.is_leaf(module, name)

    # While it traces, torch.fx sends every module's calls and parameters through these two.
    def call_module(self, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
        if self.is_running:
            return forward(*args, **kwargs)
        return super().call_module(module, forward, args, kwargs)

    def getattr(self, name: str, value: Any, cache: dict[str, Any]) -> Any:
        return value if self.is_running else super().getattr(name, value, cache)

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return _Proxy(node, self)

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
        if self.is_constant(node) and (
            self.fixes_sizes or counts_axes or node not in self.from_input
        ):
            return self.answered(node, first)
        return _Shape(self.iter(proxy)) if isinstance(first, torch.Size) else proxy

    def is_constant(self, node: fx.Node) -> bool:
        """Whether the node is a number or a shape that does not depend on the batch size."""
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
        usual, *others = map(bool, self._plain_examples(proxy, "branches"))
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
        return self.answered(
            self.create_node("call_function", len, (proxy.node,), {}), len(examples[0])
        )

    def _examples(self, proxy: fx.Proxy, verb: str) -> list[Any]:
        if proxy.node not in self.examples:
            raise Undecidable(
                f"it {verb} on the values of a tensor, and a graph has no control flow"
            )
        return self.examples[proxy.node]

    def _plain_examples(self, proxy: fx.Proxy, verb: str) -> list[Any]:
        if isinstance(self._examples(proxy, verb)[0], Tensor):
            del self.examples[proxy.node]
        return self._examples(proxy, verb)

    def _run(self, node: fx.Node) -> None:
        self.is_running = True
        try:
            with self.without_values:
                self.examples[node] = [self._value(node, n) for n in range(len(BATCH_SIZES))]
        except Exception:  # such as `item`; that matters only if the code then asks about it
            pass
        finally:
            self.is_running = False

    def _value(self, node: fx.Node, number: int) -> Any:
        if node.op == "placeholder":
            return torch.empty(BATCH_SIZES[number], *self.input_shape)
        args, kwargs = fx.map_arg((node.args, node.kwargs), lambda n: self.examples[n][number])
        runner = fx.Interpreter(self.root, graph=fx.Graph())
        return getattr(runner, node.op)(node.target, args, kwargs)


class _Proxy(fx.Proxy):
    tracer: _ShapeTracer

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
    """Like torch.Size, with nodes for the sizes that stay free."""

    def numel(self) -> Any:
        return math.prod(self)

    def __getitem__(self, index: Any) -> Any:
        part = super().__getitem__(index)
        return _Shape(part) if isinstance(index, slice) else part
