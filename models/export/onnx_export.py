"""The one export to ONNX, for any model, inputs and outputs. It starts at `to_onnx`."""

import ast
import inspect
import json
import logging
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import onnx
import torch
from google.protobuf.message import EncodeError, Message
from onnx_ir.passes.common import NameFixPass
from onnxscript import ir
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from models.export.conditions import add_conditions, axis_symbol, recorded_answers
from models.export.editing import sizes_of
from models.export.files import refuse_if_too_large_for_onnx
from models.export.integers import use_integers
from models.export.onnx_model import (
    CONSTANTS_KEY,
    LAYOUT_KEY,
    REQUIRED_KEY,
    WEIGHTED_OPERATORS,
    WITH_NORM,
    constants_in,
    widened,
)
from models.export.qdq import code_names, shield_float_constants, with_qdq_nodes
from models.export.simplifying import simplify
from models.export.transformers import attention, fuse_attention, keep_sums_from_norms
from models.quantized.dynamic import plan_of, with_float_inputs
from models.quantized.model import QuantizedModel
from models.structure.capture import symbolic_len
from models.structure.inputs import ModelInputs
from models.structure.reparametrizations import plain_view
from utilities.calls import Arguments
from utilities.copying import copy_of
from utilities.errors import InputError, RunError
from utilities.modes import evaluating
from utilities.nesting import layout_of, named_tensors

ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
OUTPUT = "output"  # the name of an output that has none, and the stem of a tuple's
TRACED_BATCH_SIZE = 2  # a tracer takes a size of 1 for a constant


class Signature(NamedTuple):
    """The names of a graph's flat lists of tensors, and what `OnnxModel` needs to nest them."""

    inputs: list[str]
    outputs: list[str]
    metadata: dict[str, str]


# The inputs of fixed size are those of a data set of images. Their files all have these names.
IMAGE_CLASSIFIER = Signature(["images"], ["logits"], {})


def to_onnx(
    model: nn.Module,
    inputs: ModelInputs,
    metadata: dict[str, str] | None = None,
    int8_weights: bool = False,
) -> onnx.ModelProto:
    """Trace a float or quantized model, which is left as it is.

    Args:
        model: The model, on the CPU.
        inputs: Example arguments. The batch's axis is free in the graph, and so are the axes of
            `inputs.free` that the exporter leaves so.
        metadata: More entries for the graph's metadata.
        int8_weights: Store a quantized model's 8-bit weights as int8, and not as uint8.

    Example:
        graph = to_onnx(model, task.inputs(model).with_free_axes(model))
    """
    refuse_if_too_large_for_onnx(model)
    if not inputs.holds_only(int, float, str):
        raise InputError(
            "ONNX needs a model whose forward the loss calls, with tensors in tuples, lists or "
            "dicts. Choose another --format."
        )
    if isinstance(model, QuantizedModel):
        inputs = replace(inputs, arguments=Arguments(tuple(inputs.tensors)))
        names, outputs, entries = _signature(model, inputs, [model.input_name])
        network = with_qdq_nodes(model, int8_weights)
        proto = _serialised(_traced(network, inputs, names, [*outputs, *code_names(model)]))
        del proto.graph.output[len(outputs) :]  # the codes were outputs only to get their names
        shield_float_constants(proto.graph)
    else:
        plan = plan_of(model)
        model, inputs = without_bfloat16(with_float_inputs(model), inputs)
        names, outputs, entries = _signature(model, inputs)
        traced = _traced(model, inputs, names, outputs)
        simplify(traced.graph)
        if plan:
            fuse_attention(traced.graph)
            use_integers(traced.graph, plan, int8_weights)
            keep_sums_from_norms(traced.graph)
        proto = _serialised(traced)
    _rename_axes(proto.graph, names, _axis_names(inputs))
    onnx.helper.set_model_props(proto, (metadata or {}) | entries)
    # Older runtimes refuse a version that they do not know, whatever the graph holds.
    proto.ir_version = onnx.helper.find_min_ir_version_for(proto.opset_import, ignore_unknown=True)
    return proto


def write_onnx(
    model: nn.Module,
    metadata: dict[str, str],
    inputs: ModelInputs,
    int8_weights: bool = False,
    **_for_others: Any,
) -> bytes:
    proto = to_onnx(model, inputs, metadata, int8_weights)
    try:
        return bytes(proto.SerializeToString())
    except (EncodeError, ValueError):
        raise RunError("The graph exceeds ONNX's 2 GiB. Choose another --format.") from None


def without_bfloat16(model: nn.Module, inputs: ModelInputs) -> tuple[nn.Module, ModelInputs]:
    """Return a plain copy of the model and its inputs, with float32 in the place of that type. It
    shares the parameters of any other type.
    """
    shared = tuple(p for p in model.parameters() if p.dtype != torch.bfloat16)
    model = plain_view(copy_of(model, shared))._apply(widened)
    for module in model.modules():
        vars(module).update({k: widened(v) for k, v in vars(module).items() if type(v) is Tensor})
    return model, inputs.with_tensors(list(map(widened, inputs.tensors)))


def _signature(model: nn.Module, inputs: ModelInputs, names: Sequence[str] = ()) -> Signature:
    """Name the inputs after the parameters of `forward`, unless they have `names`, and the outputs
    after their keys.
    """
    if inputs.is_fixed:
        return IMAGE_CLASSIFIER
    with evaluating(model):
        output = inputs.arguments(model)
    layout = layout_of(output)
    outputs = named_tensors(output, "" if isinstance(layout, dict) else OUTPUT)
    if not (outputs and inputs.tensors):
        raise InputError(
            f"{type(model).__name__} {'takes' if outputs else 'returns'} no tensor, so it has no "
            "ONNX graph. Choose another --format."
        )
    parameters = list(inspect.signature(model.forward).parameters.values())
    given = _by_parameter(inputs.arguments, parameters)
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
    names = list(names or named_tensors(given))
    entries = {LAYOUT_KEY: layout, CONSTANTS_KEY: constants, REQUIRED_KEY: required}
    return Signature(
        names,
        [f"{OUTPUT}.{name}" if name in names else name for name in outputs],
        {key: json.dumps(entry) for key, entry in entries.items()},
    )


def _by_parameter(arguments: Arguments, parameters: list[inspect.Parameter]) -> dict[str, Any]:
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    names += [f"input_{number}" for number in range(len(names), len(arguments.positional))]
    return {**dict(zip(names, arguments.positional, strict=False)), **arguments.keywords}


class _PoolingInTwoAxes(TorchFunctionMode):
    """PyTorch's 1-D max pooling fixes the length that it is traced with. Its 2-D one does not."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_pooling = func in (functional.max_pool1d, torch.max_pool1d)
        return (_max_pool1d if is_pooling else func)(*args, **(kwargs or {}))


def _max_pool1d(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tensor:
    """These are the names of PyTorch's parameters. With indices, it calls another function."""
    parts = zip((1, 1, 0, 1), (kernel_size, stride or kernel_size, padding, dilation), strict=True)
    window, step, margin, gap = ((row, p if isinstance(p, int) else p[0]) for row, p in parts)
    pooled = functional.max_pool2d(input.unsqueeze(-2), window, step, margin, gap, ceil_mode)
    return pooled.squeeze(-2)


class _Flat(nn.Module):
    """It takes and returns the model's tensors in flat tuples, as a graph does."""

    def __init__(self, model: nn.Module, inputs: ModelInputs) -> None:
        super().__init__()
        self.model, self.has_free_axes = model, bool(inputs.free)
        # In a function, the examples are out of the exporter's sight, which would store them.
        self.arguments = lambda tensors: inputs.with_tensors(tensors).arguments

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        with _PoolingInTwoAxes() if self.has_free_axes else nullcontext():
            return tuple(named_tensors(self.arguments(list(tensors))(self.model)).values())


def _traced(
    model: nn.Module, inputs: ModelInputs, input_names: list[str], output_names: list[str]
) -> ir.Model:
    inputs = inputs.batch(TRACED_BATCH_SIZE)
    flat, axes = _Flat(model, inputs).eval(), _axis_names(inputs)
    try:
        # Fused attention gives other strides than its translation, and a later `view` then fails.
        unfused = sdpa_kernel(SDPBackend.MATH)
        with _quiet_exporter(), symbolic_len(flat), unfused, recorded_answers() as answers:
            program = torch.onnx.export(
                flat,
                # Copies, since the exporter takes one tensor that is passed twice for one input.
                tuple(map(torch.clone, inputs.tensors)),
                input_names=input_names,
                output_names=output_names,
                dynamic_shapes=(tuple(dict.fromkeys(own, torch.export.Dim.AUTO) for own in axes),),
                custom_translation_table={ATTENTION: attention},
                verbose=False,
            )
    except (torch.onnx.OnnxExporterError, ir.passes.PassError) as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise RunError(
            f"PyTorch cannot express this model in ONNX ({cause}). Choose another --format."
        ) from None
    assert program is not None
    conditions, graph = add_conditions(program, answers), program.model.graph
    for value, axis in zip(graph.inputs, inputs.batch_axes, strict=True):
        if axis is None:
            continue
        is_constant = isinstance(sizes_of(value)[axis], int)
        if is_constant or f"Eq({axis_symbol(value, axis)}, {TRACED_BATCH_SIZE})" in conditions:
            raise RunError(
                "This model fixes the batch size when it is traced. Keep it as x.shape[0]: do not "
                "loop or branch on it, or pass it to int()."
            )
    _name_layers(graph)
    # The inputs go in the order of `forward`, and not as a batch's dict happened to list them.
    places = {name: n for n, name in enumerate(inspect.signature(model.forward).parameters)}
    graph.inputs[:] = sorted(
        graph.inputs, key=lambda value: places.get(str(value.name).partition(".")[0], len(places))
    )
    return program.model


def _serialised(model: ir.Model) -> onnx.ModelProto:
    NameFixPass()(model)
    proto = ir.to_proto(model)
    _drop_notes(proto)
    return proto


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    with ExitStack() as restoring, warnings.catch_warnings(action="ignore"):
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir")):
            restoring.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


def _axis_names(inputs: ModelInputs) -> list[dict[int, str]]:
    """Name the free axes of each tensor."""
    free = [extent for extent, _ in inputs.free]
    return [
        ({} if batch is None else {batch: "batch"})
        | {extent[0]: f"size_{free.index(extent) + 1}" for extent in extents if extent in free}
        for batch, extents in zip(inputs.batch_axes, inputs.extents(), strict=True)
    ]


def _rename_axes(graph: onnx.GraphProto, inputs: list[str], axes: list[dict[int, str]]) -> None:
    """The exporter numbers the axes, as in `s27`, and writes other sizes as formulas of those."""
    names: dict[str, str] = {}
    shapes = {value.name: value.type.tensor_type.shape.dim for value in graph.input}
    for tensor, own in zip(inputs, axes, strict=True):
        for axis, name in own.items():
            names.setdefault(shapes[tensor][axis].dim_param, name)
    for value in (*graph.input, *graph.output, *graph.value_info):
        for size in (size for size in value.type.tensor_type.shape.dim if size.dim_param):
            size.dim_param = re.sub(r"\w+", lambda m: names.get(m[0], m[0]), size.dim_param)


def _name_layers(graph: Any) -> None:
    """Put each layer's path in the model before its node's name, as in `layer1.0.conv1/node_3`."""
    for node in (node for node in graph if node.op_type in WEIGHTED_OPERATORS):
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        path, operator = ["", "", *scopes][-2:]
        # A node that a BatchNorm is folded into has the place of that, but keeps its weight's name.
        if "batch_norm" in operator:
            path, node.name = node.inputs[1].name.removesuffix(".weight"), node.name + WITH_NORM
        node.name = f"{path.partition('.')[2]}/{node.name}"


def _drop_notes(part: Message) -> None:
    """The exporter's notes hold stack traces with this machine's paths, in subgraphs too."""
    # Listing the fields of a tensor would copy its values.
    if isinstance(part, onnx.TensorProto):
        part.ClearField("metadata_props")
        return
    for field, value in part.ListFields():
        if field.name == "metadata_props":
            part.ClearField(field.name)
        elif field.message_type:
            for inner in [value] if isinstance(value, Message) else value:
                _drop_notes(inner)
