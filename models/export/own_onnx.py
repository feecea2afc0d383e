"""ONNX of a model with any inputs and outputs, as the user's own data brings them."""

import inspect
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import onnx
import torch
from pydantic import JsonValue
from torch import Tensor, nn

from models.export.onnx_file import (
    CONSTANTS_KEY,
    LAYOUT_KEY,
    REQUIRED_KEY,
    constants_in,
    refuse_fixed_batch,
    serialised,
    traced_graph,
    widened,
)
from models.structure.inputs import ModelInputs
from models.structure.reparametrizations import plain_copy
from utilities.errors import InputError
from utilities.modes import evaluating
from utilities.nesting import layout_of, named_tensors

OUTPUT = "output"  # the name of one that has none, and the stem of a tuple's


def to_own_onnx(model: nn.Module, inputs: ModelInputs, metadata: dict[str, str]) -> bytes:
    """The batch's axis is free, and so are those of `inputs.free` that the exporter leaves so."""
    model, inputs = without_bfloat16(model, inputs)
    signature = Signature.of(model, inputs)
    return serialised(signature.traced(model, inputs), metadata | signature.metadata())


def without_bfloat16(model: nn.Module, inputs: ModelInputs) -> tuple[nn.Module, ModelInputs]:
    """Return a plain copy of the model and its inputs, with float32 in the place of that type."""
    model = plain_copy(model)._apply(widened)
    for module in model.modules():
        vars(module).update({k: widened(v) for k, v in vars(module).items() if type(v) is Tensor})
    return model, inputs.with_tensors(list(map(widened, inputs.tensors)))


@dataclass(frozen=True)
class Signature:
    """A graph has only flat lists of tensors. They are named after the model's own."""

    inputs: list[str]
    outputs: list[str]
    layout: JsonValue  # of the outputs
    constants: dict[str, list[Any]]  # by parameter, in the order of `forward`
    required: list[str]  # the parameters whose constants are not their defaults

    @classmethod
    def of(cls, model: nn.Module, inputs: ModelInputs) -> Self:
        with evaluating(model):
            output = inputs.arguments(model)
        layout = layout_of(output)
        outputs = named_tensors(output, "" if isinstance(layout, dict) else OUTPUT)
        if not (outputs and inputs.tensors):
            raise InputError(
                f"{type(model).__name__} {'takes' if outputs else 'returns'} no tensor, so it has "
                "no ONNX graph. Choose another --format."
            )
        names = list(named_tensors(given := _by_parameter(model, inputs)))
        parameters = inspect.signature(model.forward).parameters.values()
        named = (p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
        defaults = {p.name: None if p.default is p.empty else p.default for p in named}
        constants = {name: constants_in(value) for name, value in (defaults | given).items()}
        # Leaving out a parameter that has no default can only mean the traced value.
        mandatory = {p.name for p in parameters if p.default is p.empty}
        required = [
            name
            for name in given
            if name not in mandatory and constants[name] != constants_in(defaults.get(name))
        ]
        renamed = [f"{OUTPUT}.{name}" if name in names else name for name in outputs]
        return cls(names, renamed, layout, constants, required)

    def metadata(self) -> dict[str, str]:
        parts = {
            LAYOUT_KEY: self.layout,
            CONSTANTS_KEY: self.constants,
            REQUIRED_KEY: self.required,
        }
        return {key: json.dumps(part) for key, part in parts.items()}

    def traced(
        self, model: nn.Module, inputs: ModelInputs, more_outputs: Sequence[str] = ()
    ) -> onnx.ModelProto:
        inputs = inputs.batch(2)
        axes = _axis_names(inputs)
        shapes = tuple(dict.fromkeys(own, torch.export.Dim.AUTO) for own in axes)
        # Copies, since the exporter takes one tensor that is passed twice for one input.
        tensors = dict(zip(self.inputs, map(torch.clone, inputs.tensors), strict=True))
        model_proto = traced_graph(
            _Flat(model, inputs), tensors, [*self.outputs, *more_outputs], (shapes,)
        )
        graph = model_proto.graph
        for value, axis in zip(graph.input, inputs.batch_axes, strict=True):
            if axis is not None:
                refuse_fixed_batch(value, axis)
        _rename_axes(graph, axes)
        _order_inputs(graph, list(inspect.signature(model.forward).parameters))
        return model_proto


class _Flat(nn.Module):
    def __init__(self, model: nn.Module, inputs: ModelInputs) -> None:
        super().__init__()
        self.model = model
        # In a function, the examples are out of the exporter's sight, which would store them.
        self.arguments = lambda tensors: inputs.with_tensors(tensors).arguments

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(named_tensors(self.arguments(list(tensors))(self.model)).values())


def _by_parameter(model: nn.Module, inputs: ModelInputs) -> dict[str, Any]:
    parameters = inspect.signature(model.forward).parameters.values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    positional = inputs.arguments.positional
    names += [f"input_{number}" for number in range(len(names), len(positional))]
    return {**dict(zip(names, positional, strict=False)), **inputs.arguments.keywords}


def _axis_names(inputs: ModelInputs) -> list[dict[int, str]]:
    """For each tensor, its free axes with their names."""
    free = [extent for extent, _ in inputs.free]
    return [
        ({} if batch is None else {batch: "batch"})
        | {extent[0]: f"size_{free.index(extent) + 1}" for extent in extents if extent in free}
        for batch, extents in zip(inputs.batch_axes, inputs.extents(), strict=True)
    ]


def _rename_axes(graph: onnx.GraphProto, axes: list[dict[int, str]]) -> None:
    """The exporter numbers them, as in `s27`, and describes other sizes by formulas of those."""
    names: dict[str, str] = {}
    for value, own in zip(graph.input, axes, strict=True):
        for axis, name in own.items():
            names.setdefault(value.type.tensor_type.shape.dim[axis].dim_param, name)
    for value in (*graph.input, *graph.output, *graph.value_info):
        for size in (size for size in value.type.tensor_type.shape.dim if size.dim_param):
            size.dim_param = re.sub(
                r"\w+", lambda word: names.get(word[0], word[0]), size.dim_param
            )


def _order_inputs(graph: onnx.GraphProto, parameters: list[str]) -> None:
    """As `forward` takes them, and not as a batch's dict happened to list them."""
    places = {name: number for number, name in enumerate(parameters)}
    graph.input.sort(key=lambda value: places.get(value.name.partition(".")[0], len(places)))
