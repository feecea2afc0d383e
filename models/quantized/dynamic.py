"""Dynamic quantization, which traces nothing and so leaves a model its class and its keys.

A weight stays a float parameter whose values lie on a grid for each channel. The layers that
multiply in integers get a hook, which rounds their input by its range in that call.
"""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, NamedTuple

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from models.quantized.layers import FULL_BITS, quantized_class, round_through
from models.structure.layers import EMBEDDINGS, is_transposed_linear, layer_weights
from models.structure.reparametrizations import plain_view
from utilities.copying import copy_of
from utilities.errors import InputError
from utilities.names import listing
from utilities.tensors import Weights

PLAN_ATTRIBUTE = "prunelab_quantization"
# Without VNNI, an x86 processor adds two products in 16 bits, which wider weights would overflow.
SAFE_BITS = 7
INPUT_NAMES = ("input", "x", "query", "key", "value")  # of the layers that multiply in integers
STEP_SUFFIX = "_step"  # In a file, the steps of a weight's grids have its key and this ending.


class DynamicQuantization(BaseModel):
    """The stored facts that make a float model a dynamically quantized one."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    placement: Literal["dynamic"] = "dynamic"
    bits: dict[str, Annotated[int, Field(ge=2, le=FULL_BITS)]]  # by the weight's key
    integer_layers: tuple[str, ...]


class Matrix(NamedTuple):
    weight: Tensor
    axis: int  # Each index of it has its own grid.


def plan_of(model: nn.Module) -> DynamicQuantization | None:
    return vars(model).get(PLAN_ATTRIBUTE)


def matrices(model: nn.Module) -> dict[str, Matrix]:
    """List the weights of all layers and embeddings. A tied one appears under its first key."""
    axes = {weight.form.stored: weight.output_axis for weight in layer_weights(model).values()}
    tables = {layer.weight: 0 for layer in model.modules() if isinstance(layer, EMBEDDINGS)}
    found: dict[Tensor, int] = tables | axes
    return {key: Matrix(p, found[p]) for key, p in model.named_parameters() if p in found}


def linear_layers(model: nn.Module) -> dict[str, set[str]]:
    """List the layers that have fast integer kernels, each with the keys of its weights."""
    keys = {matrix.weight: key for key, matrix in matrices(model).items()}
    found, inner = {}, set[nn.Module]()
    for name, layer in model.named_modules():
        is_linear = isinstance(layer, nn.Linear) or is_transposed_linear(layer)
        is_attention = type(layer).forward is nn.MultiheadAttention.forward
        if layer not in inner and (is_attention or (is_linear and quantized_class(layer))):
            inner.update(layer.modules())
            found[name] = {keys[weight] for weight in layer.parameters() if weight in keys}
    return {name: own for name, own in found.items() if own}


def encoded(weight: Tensor, axis: int, bits: int) -> tuple[Tensor, Tensor]:
    """Return the codes, as floats, and the steps of symmetric grids that clip nothing.

    A step has 16 significant bits. So its product with a code is exact, and the rounded weight
    gives the same step again.
    """
    weight, others = weight.detach(), [other for other in range(weight.dim()) if other != axis]
    peaks = weight.amax(others, keepdim=True).maximum(-weight.amin(others, keepdim=True))
    steps = (peaks / (2 ** (bits - 1) - 1)).clamp(min=torch.finfo(torch.float32).tiny)
    steps = ((steps.view(torch.int32) + 0x80) & ~0xFF).view(torch.float32)
    return (weight / steps).round_().add_(0.0), steps  # Adding turns -0.0 into 0.0.


def rounded(matrix: Matrix, bits: int) -> Tensor:
    codes, steps = encoded(*matrix, bits)
    return codes.mul_(steps)


def round_inputs_of(layer: nn.Module) -> RemovableHandle:
    return layer.register_forward_pre_hook(_round_inputs, with_kwargs=True)


def _round_inputs(layer: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """This hook computes what ONNX's DynamicQuantizeLinear does. Attention has three inputs."""
    named = {name: keywords[name] for name in INPUT_NAMES if name in keywords}
    done = {values: _on_own_grid(values) for values in {*inputs[:3], *named.values()}}
    positional = (*(done[values] for values in inputs[:3]), *inputs[3:])
    return positional, keywords | {name: done[values] for name, values in named.items()}


def _on_own_grid(values: Tensor) -> Tensor:
    if not values.numel():
        return values
    low, high = values.detach().aminmax()
    low, high, most = low.clamp(max=0), high.clamp(min=0), 2**FULL_BITS - 1
    step = ((high - low) / most).where(high > low, 1)
    zero_point = (-low / step).round()
    codes = round_through(values / step) if values.requires_grad else (values / step).round_()
    return codes.clamp_(-zero_point, most - zero_point).mul_(step)


def prepared(model: nn.Module, plan: DynamicQuantization) -> nn.Module:
    """Give the model its hooks, possibly in place. Its weights are still to be rounded."""
    model = plain_view(model)
    misfits = plan.bits.keys() - matrices(model).keys()
    if misfits := misfits | (set(plan.integer_layers) - linear_layers(model).keys()):
        raise InputError(
            f"{type(model).__name__} lacks layers that were quantized: {listing(sorted(misfits))}. "
            "Check that it is the model that these weights came from."
        )
    for name in plan.integer_layers:
        round_inputs_of(model.get_submodule(name))
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False  # A nested tensor cannot tell its range.
    vars(model)[PLAN_ATTRIBUTE] = plan
    return model


def with_float_inputs(model: nn.Module) -> nn.Module:
    """Return a twin that shares the model's parameters, and rounds no layer's input. A model
    that is not dynamically quantized is its own twin.
    """
    if plan_of(model) is None:
        return model
    twin = copy_of(model, shared=tuple(model.parameters()))
    del vars(twin)[PLAN_ATTRIBUTE]
    for hooks in (layer._forward_pre_hooks for layer in twin.modules()):
        for number in [number for number, hook in hooks.items() if hook is _round_inputs]:
            del hooks[number]
    return twin


def coded_weights(model: nn.Module, plan: DynamicQuantization) -> Weights:
    """Return the `state_dict` for a file: each code modulo 2^bits in a uint8, and the steps.

    A tied weight is there once. One that has left its grid, as by training, stays in float.
    """
    weights = dict(model.state_dict())
    for key in _repeated_keys(model):
        del weights[key]
    for key, matrix in matrices(model).items():
        if bits := plan.bits.get(key):
            codes, steps = encoded(*matrix, bits)
            if (codes * steps).equal(matrix.weight):
                weights[key] = codes.remainder_(2**bits).to(torch.uint8)
                weights[key + STEP_SUFFIX] = steps
    return weights


def decoded_weights(
    model: nn.Module, plan: DynamicQuantization, stored: Mapping[str, Tensor]
) -> Weights:
    """Undo `coded_weights`. A run's own weights are floats, and pass as they are."""
    weights = dict(stored)
    for key, bits in plan.bits.items():
        if key in weights and (steps := weights.pop(key + STEP_SUFFIX, None)) is not None:
            half = 2 ** (bits - 1)
            weights[key] = weights[key].float().add_(half).remainder_(2**bits).sub_(half) * steps
    repeated = _repeated_keys(model).items()
    return {key: weights[first] for key, first in repeated if first in weights} | weights


def _repeated_keys(model: nn.Module) -> dict[str, str]:
    """Return the later keys of each tied parameter, with its first."""
    firsts = {parameter: key for key, parameter in model.named_parameters()}
    keys: Collection[str] = model.state_dict().keys()
    named = model.named_parameters(remove_duplicate=False)
    return {key: firsts[p] for key, p in named if key != firsts[p] and key in keys}
