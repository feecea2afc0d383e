"""Making an ONNX graph refuse the sizes for which its trace does not hold.

`torch.export` follows one path through the model's code and notes what that assumes about sizes,
but the translation to ONNX drops those notes.
"""

import functools
import inspect
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import sympy
import torch
from onnxscript import ir
from torch.fx.experimental.sym_node import SymNode

from models.export.onnx_model import REFUSAL
from utilities.errors import RunError

# These modules pass a question about a size on, and the code that called them has asked it.
RELAYS = ("torch", "torch.fx.experimental.sym_node", "torch.fx.experimental.symbolic_shapes")
ONNX_NAMES = {  # of SymPy's operators
    **{name: name for name in ("Add", "Mul", "Max", "Min", "Mod", "Abs", "And", "Or", "Not")},
    "PythonMod": "Mod",
    "Equality": "Equal",
    "StrictLessThan": "Less",
    "LessThan": "LessOrEqual",
    "StrictGreaterThan": "Greater",
    "GreaterThan": "GreaterOrEqual",
}

Answer = tuple[SymNode, bool | int | float]  # a formula of sizes, and its value on the example


@contextmanager
def recorded_answers() -> Iterator[list[Answer]]:
    """Collect the sizes that became numbers, and the comparisons that the model's code made.

    PyTorch's own operators compare sizes too, but only to choose strides and kernels.
    """
    answers: list[Answer] = []
    evaluate = SymNode.evaluate

    def recording(node: SymNode, *arguments: Any, **options: Any) -> Any:
        answer = evaluate(node, *arguments, **options)
        if not node.is_bool() or _is_asked_by_the_model():
            answers.append((node, answer))
        return answer

    with mock.patch.object(SymNode, "evaluate", recording):
        yield answers


def add_conditions(program: torch.onnx.ONNXProgram, answers: Sequence[Answer]) -> list[str]:
    """Make the graph check its conditions, and return them as text.

    Its first output is reshaped to its own shape, in a node that waits for every check.
    """
    graph, axes = program.model.graph, _free_axes(program)
    conditions = _conditions(answers, axes)
    if not conditions:
        return []
    nodes, names = _Nodes(graph, axes), {s: axis_symbol(*places[0]) for s, places in axes.items()}
    checks = {str(c.xreplace(names)): nodes.value(c) for c in conditions if c is not sympy.true}
    if sympy.true in conditions:
        for first, *others in axes.values():
            for other in others:
                text = f"{axis_symbol(*first)} == {axis_symbol(*other)}"
                checks[text] = nodes.add("Equal", nodes.size(*first), nodes.size(*other))
    output = graph.outputs[0]
    shape = nodes.add("Shape", output)
    for text, holds in checks.items():
        length = nodes.add("Cast", holds, to=ir.DataType.INT64)  # one zero fits no length of 0
        zero = nodes.add("Reshape", nodes.constant(0), length, allowzero=1)
        zero.producer().name = f"{REFUSAL}{text}."  # type: ignore[union-attr]
        shape = nodes.add("Add", shape, zero)
    graph.outputs[0] = checked = nodes.add("Reshape", output, shape, allowzero=1)
    name, output.name = output.name, f"{output.name}_unchecked"
    checked.name, checked.type, checked.shape = name, output.type, output.shape
    return list(checks)


def _is_asked_by_the_model() -> bool:
    frame: Any = inspect.currentframe()
    frame = frame.f_back.f_back
    while (module := frame.f_globals.get("__name__", "")) in RELAYS:
        frame = frame.f_back
    # Where the exporter falls back on Dynamo, that interprets the model's code.
    return not module.startswith("torch.") or module.startswith(("torch.nn.", "torch._dynamo.var"))


def _free_axes(program: torch.onnx.ONNXProgram) -> dict[Any, list[tuple[ir.Value, int]]]:
    """Return each of the exporter's symbols with the inputs' axes that it stands for."""
    exported: Any = program.exported_program
    examples = {node.name: node.meta.get("val") for node in exported.graph.nodes}
    axes: dict[Any, list[tuple[ir.Value, int]]] = {}
    names = exported.graph_signature.user_inputs
    for value, name in zip(program.model.graph.inputs, names, strict=True):
        for axis, size in enumerate(examples[name].shape):
            if isinstance(size, torch.SymInt) and size.node.expr.free_symbols:
                axes.setdefault(size.node.expr, []).append((value, axis))
    return axes


def _conditions(answers: Sequence[Answer], axes: dict[Any, Any]) -> list[Any]:
    """Return what must hold. `true` says that the code compared two axes, which now are one."""
    above_one = {s: sympy.Symbol(str(s), integer=True, positive=True) + 1 for s in axes}
    found = []
    for node, answer in answers:
        if node.is_bool():
            condition = node.expr if answer else sympy.Not(node.expr)
        else:
            condition = sympy.Eq(node.expr, answer)
        if condition == sympy.true and len(getattr(node._expr, "free_symbols", ())) > 1:
            found.append(sympy.true)
        # Code often treats a size of 1 apart, mostly to the same effect. `export` tries that size.
        is_about_inputs = condition.free_symbols <= axes.keys()
        if is_about_inputs and condition.xreplace(above_one) != sympy.true:
            found.append(condition)
    return list(dict.fromkeys(found))


def axis_symbol(value: ir.Value, axis: int) -> Any:
    return sympy.Symbol(f"{value.name}.shape[{axis}]")


class _Nodes:
    """It appends arithmetic on sizes to a graph. Each number is a tensor of one element."""

    def __init__(self, graph: ir.Graph, axes: dict[Any, list[tuple[ir.Value, int]]]) -> None:
        self.graph, self.axes, self.numbers = graph, axes, itertools.count()

    def add(self, operator: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        node = ir.node(operator, inputs, attributes, name=f"condition_{next(self.numbers)}")
        node.outputs[0].name = node.name
        self.graph.append(node)
        return node.outputs[0]

    def constant(self, number: int) -> ir.Value:
        return self.add("Constant", value_ints=[number])

    def size(self, value: ir.Value, axis: int) -> ir.Value:
        return self.add("Shape", value, start=axis, end=axis + 1)

    def value(self, formula: Any) -> ir.Value:
        if formula in self.axes:
            return self.size(*self.axes[formula][0])
        if formula.is_Atom and getattr(formula, "is_Integer", False):
            return self.constant(int(formula))
        kind, parts = type(formula).__name__, list(map(self.value, formula.args))
        if kind == "Unequality":
            return self.add("Not", self.add("Equal", *parts))
        if kind in ("FloorDiv", "CleanDiv"):  # ONNX's division rounds towards zero
            return self.add("Div", self.add("Sub", parts[0], self.add("Mod", *parts)), parts[1])
        if kind in ("Pow", "PowByNatural") and formula.args[1].is_positive:
            return self.add("Pow", *parts)
        if kind not in ONNX_NAMES:
            raise RunError(f"This model decides by {formula}, which an ONNX graph cannot check.")
        if len(parts) == 1:
            return self.add(ONNX_NAMES[kind], *parts)
        return functools.reduce(functools.partial(self.add, ONNX_NAMES[kind]), parts)
