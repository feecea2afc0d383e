"""Any layer as products of matrices: rows of inputs, times weights of outputs x inputs.

Both have a leading axis of groups. A convolution's inputs are its patches, with the channels last,
so that consecutive columns are the runs of an N:M pattern.
"""

import inspect
import math
import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn import functional
from torch.nn.modules.conv import _ConvNd
from torch.nn.utils.rnn import PackedSequence

from models.structure.layers import LayerWeight, holds_experts
from utilities.calls import Arguments
from utilities.nesting import mapped

RECURRENT_WEIGHT = re.compile(r"weight_(ih|hh|hr)_l(\d+)(_reverse)?")


def as_matrices(weight: LayerWeight, values: Tensor) -> Tensor:
    """Arrange a tensor of the weight's shape as (groups, outputs, inputs)."""
    layer = weight.layer
    if isinstance(layer, _ConvNd):
        grouped = values.unflatten(0, (layer.groups, -1))
        if layer.transposed:  # it is a convolution with the mirrored kernel
            grouped = grouped.transpose(1, 2).flip(list(range(3, grouped.dim())))
        return grouped.movedim(2, -1).flatten(2)
    if holds_experts(layer):
        return values.movedim(weight.input_axis, -1)
    n_groups = 3 if _attribute(weight) == "in_proj_weight" else 1  # queries, keys and values
    return values.movedim(weight.output_axis, 0).flatten(1).unflatten(0, (n_groups, -1))


def from_matrices(weight: LayerWeight, matrices: Tensor) -> Tensor:
    shape = weight.form.stored.shape
    places = as_matrices(weight, torch.arange(shape.numel(), device=matrices.device).view(shape))
    return matrices.flatten()[places.flatten().argsort()].view(shape)


def site_of(model: nn.Module, weight: LayerWeight) -> str:
    """Name the module whose call shows the weight's inputs. Attention never calls `out_proj`."""
    name = next(name for name, module in model.named_modules() if module is weight.layer)
    parent = name.rpartition(".")[0]
    is_inner = name and isinstance(model.get_submodule(parent), nn.MultiheadAttention)
    return parent if is_inner else name


def input_rows(
    weight: LayerWeight,
    site: nn.Module,
    call: Arguments,
    most: int,
    seed: int,
    counted: Callable[[Tensor], Tensor] = lambda values: values,
) -> Tensor | None:
    """Return what the weight multiplies in this call of its site, as (groups, rows, inputs), or
    None if that cannot be seen. The seed picks at most `most` rows. `counted` drops the padding.
    """
    bound = inspect.signature(site.forward).bind(*call.positional, **call.keywords)
    inputs = [*bound.args, *bound.kwargs.values()]
    if isinstance(site, _ConvNd):
        return patches(site, inputs[0], lambda n_rows: _sampled_rows(n_rows, most, seed))
    if holds_experts(site):
        parts = _routed(weight, site, [counted(t) for t in inputs if isinstance(t, Tensor)])
    else:
        parts = list(map(counted, _group_inputs(weight, site, inputs, call)))
    if not parts:
        return None
    rows = [part.reshape(-1, part.shape[-1]) for part in parts]
    rows = [part[_sampled_rows(len(part), most, seed)] for part in rows]
    return nn.utils.rnn.pad_sequence(rows, batch_first=True)  # a row of zeros adds nothing


def _attribute(weight: LayerWeight) -> str:
    return weight.name.rpartition(".")[2]


def _sampled_rows(n_rows: int, most: int, seed: int) -> Tensor:
    if n_rows <= most:
        return torch.arange(n_rows)
    generator = torch.Generator().manual_seed(seed)
    return torch.randperm(n_rows, generator=generator)[:most].sort().values


def _group_inputs(
    weight: LayerWeight, site: nn.Module, inputs: list[Any], call: Arguments
) -> list[Tensor]:
    """Return a tensor for each group, with the weight's inputs along its last axis."""
    attribute = _attribute(weight)
    if isinstance(site, nn.MultiheadAttention):
        if weight.layer is not site:
            return [_attended(site, call)]
        return inputs[:3] if attribute == "in_proj_weight" else [inputs["qkv".index(attribute[0])]]
    if isinstance(site, nn.Bilinear):
        return [(inputs[0][..., :, None] * inputs[1][..., None, :]).flatten(-2)]
    state = inputs[1] if len(inputs) > 1 else None
    if isinstance(site, nn.RNNBase):
        return _recurrent_inputs(attribute, site, inputs[0], state)
    if isinstance(site, nn.RNNCellBase) and attribute == "weight_hh":
        # The state after the first step stands for those of later steps, which are not seen.
        output = site.forward(inputs[0], state)
        return [output[0] if isinstance(output, tuple) else output]
    return inputs[:1]


def _routed(weight: LayerWeight, experts: Any, inputs: list[Tensor]) -> list[Tensor]:
    """Return each expert's rows, if the experts have Hugging Face's usual form: they are called
    with the tokens, each token's experts, and their shares.
    """
    if len(inputs) != 3 or inputs[1].is_floating_point() or not hasattr(experts, "has_gate"):
        return []
    tokens, choices, _ = inputs
    rows = [tokens[(choices == n).any(-1)] for n in range(len(weight.form.stored))]
    if _attribute(weight) != "down_proj":
        return rows
    first = "gate_up_proj" if experts.has_gate else "up_proj"
    matrices = getattr(experts, first).movedim(weight.input_axis, 1)
    biases = getattr(experts, f"{first}_bias") if experts.has_bias else [0] * len(rows)
    activation = experts._apply_gate if experts.has_gate else experts.act_fn
    return [activation(x @ w + b) for x, w, b in zip(rows, matrices, biases, strict=True)]


def _attended(attention: nn.MultiheadAttention, call: Arguments) -> Tensor:
    """Compute what the heads give, before the output projection."""
    last = attention.out_proj
    plain = {"out_proj.weight": torch.eye(last.in_features).to(last.weight)}
    plain |= {} if last.bias is None else {"out_proj.bias": torch.zeros_like(last.bias)}
    return functional_call(attention, plain, call.positional, dict(call.keywords))[0]


def _recurrent_inputs(attribute: str, rnn: nn.RNNBase, sequence: Any, state: Any) -> list[Tensor]:
    match = RECURRENT_WEIGHT.fullmatch(attribute)
    if match is None or match[1] == "hr":  # an LSTM's projection reads values that it never shows
        return []
    # A layer reads the outputs of the layer below, and its own of the step before.
    n_layers = int(match[2]) + (match[1] == "hh")
    values = _lower_layers(rnn, n_layers, sequence, state) if n_layers else sequence
    values = values.data if isinstance(values, PackedSequence) else values
    if match[1] == "hh" and rnn.bidirectional:
        return [values.chunk(2, -1)[bool(match[3])]]
    return [values]


def _lower_layers(rnn: nn.RNNBase, n_layers: int, sequence: Any, state: Any) -> Any:
    """Compute the outputs of the first layers of a stack."""
    options = {name: getattr(rnn, name) for name in ("bias", "batch_first", "bidirectional")}
    options |= {"proj_size": rnn.proj_size} if rnn.proj_size else {}
    options |= {"nonlinearity": rnn.nonlinearity} if isinstance(rnn, nn.RNN) else {}
    kind = {"LSTM": nn.LSTM, "GRU": nn.GRU}.get(rnn.mode, nn.RNN)
    lower = kind(rnn.input_size, rnn.hidden_size, n_layers, device="meta", **options)
    weights = {name: getattr(rnn, name) for name, _ in lower.named_parameters()}
    n_states = n_layers * (1 + rnn.bidirectional)
    state = mapped(lambda states: states[:n_states], state)  # an LSTM has two
    return functional_call(lower, weights, (sequence, state))[0]


def patches(layer: _ConvNd, images: Tensor, choose: Callable[[int], Tensor]) -> Tensor:
    """`choose` gets the number of output positions, and picks the indices of some."""
    n_axes = len(layer.kernel_size)
    images = images if images.dim() == n_axes + 2 else images[None]
    spans = [
        (size - 1) * gap + 1 for size, gap in zip(layer.kernel_size, layer.dilation, strict=True)
    ]
    if layer.transposed:
        images, strides = _spread(layer, images, spans), (1,) * n_axes
    else:
        mode = "constant" if layer.padding_mode == "zeros" else layer.padding_mode
        images = functional.pad(images, layer._reversed_padding_repeated_twice, mode)
        strides = layer.stride
    view = images.movedim(1, -1).contiguous()
    for axis, (span, stride, gap) in enumerate(zip(spans, strides, layer.dilation, strict=True)):
        view = view.unfold(axis + 1, span, stride)[..., ::gap]
    view = view.movedim(n_axes + 1, -1)  # samples, positions, kernel, channels
    places = view.shape[: n_axes + 1]
    # Only the chosen patches are copied out of the view.
    chosen = view[torch.unravel_index(choose(math.prod(places)), places)]
    return chosen.unflatten(-1, (layer.groups, -1)).movedim(-2, 0).flatten(2)


def _spread(layer: Any, images: Tensor, spans: list[int]) -> Tensor:
    """Insert the zeros into a transposed convolution's input that make it a plain convolution."""
    sizes = [(n - 1) * stride + 1 for n, stride in zip(images.shape[2:], layer.stride, strict=True)]
    spread = images.new_zeros(*images.shape[:2], *sizes)
    steps: Any = (..., *(slice(None, None, stride) for stride in layer.stride))
    spread[steps] = images
    margins = [span - 1 - int(padding) for span, padding in zip(spans, layer.padding, strict=True)]
    sides = [(m, m + extra) for m, extra in zip(margins, layer.output_padding, strict=True)]
    return functional.pad(spread, [n for pair in reversed(sides) for n in pair])
