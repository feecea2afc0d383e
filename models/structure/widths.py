"""Making layers narrower in place, so that a model keeps its class and its `state_dict` keys."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd

from models.structure.layers import is_transposed_linear, weight_axes
from models.structure.reparametrizations import computed_forms, form_of

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
# What timm's and Hugging Face's attention modules call the sizes that shrink with their heads.
HEAD_COUNTS = ("num_heads", "n_heads", "num_attention_heads")
SIZES_OF_ALL_HEADS = ("attn_dim", "all_head_size", "split_size")
QUERIES = ("qkv", "c_attn", "query", "q_proj", "q_lin", "q")  # and the layer that makes the queries

# By module name: the number of input channels and of output channels.
Widths = dict[str, tuple[int, int]]


class Emptied(nn.Module):
    """This stands for a module with a width of 0, and its empty `weight` shows that in a file.

    A linear layer without inputs gives its bias. One without outputs gives zeros, so that the code
    around it runs as before and still fills a decoder's cache. Nothing reads what comes of those,
    so an export drops the whole branch. A block with neither passes its input on.
    """

    def __init__(self, module: nn.Module, widths: tuple[int, int]) -> None:
        super().__init__()
        self.widths, self.training = widths, module.training
        self.n_outputs = layer_widths(module)[""][1] if any(widths) else 0
        shape = widths if _has_inputs_first(module) else widths[::-1]
        self.register_buffer("weight", next(module.parameters()).new_zeros(shape))
        self.bias: nn.Parameter | None = getattr(module, "bias", None) if widths[1] else None

    def forward(self, inputs: Tensor, *_others: object, **_options: object) -> Tensor:
        if not self.n_outputs:
            return inputs
        shape = inputs.shape[:-1] + (self.n_outputs,)  # noqa: RUF005, as a tracer cannot unpack
        return inputs.new_zeros(shape) if self.bias is None else self.bias.expand(shape).clone()

    def extra_repr(self) -> str:
        return f"inputs={self.widths[0]}, outputs={self.widths[1]}"


def is_channelwise(layer: nn.Module) -> bool:
    """Tell whether each output channel comes from its own input channel alone, or in a GroupNorm
    from its own group. A frozen BatchNorm has no common class, so its statistics give it away.
    """
    if isinstance(layer, _ConvNd):
        return 1 < layer.groups == layer.in_channels == layer.out_channels
    if isinstance(layer, nn.GroupNorm):  # without weights, no saved file would show its width
        return layer.num_groups > 1 and layer.affine
    if isinstance(layer, nn.PReLU):
        return layer.num_parameters > 1
    return isinstance(layer, _NormBase) or is_frozen_norm(layer)


def is_frozen_norm(layer: nn.Module) -> bool:
    vectors = {name for name, buffer in layer.named_buffers(recurse=False) if buffer.dim() == 1}
    return vectors >= {"running_mean", "running_var", "weight", "bias"}


def channels_together(layer: nn.Module) -> int:
    """Return how many neighbouring channels can only stay or go as one."""
    return layer.num_channels // layer.num_groups if isinstance(layer, nn.GroupNorm) else 1


def makes_channels(layer: nn.Module) -> bool:
    """Tell whether the layer's outputs are other channels than its inputs. That is so for any
    linear layer or convolution, grouped and transposed ones too, but for no depthwise one.
    """
    has_one_input = "weight" in weight_axes(layer) and not isinstance(layer, nn.Bilinear)
    return has_one_input and not is_channelwise(layer)


def mixes_channels(layer: nn.Module) -> bool:
    """Tell whether this is a plain linear layer or convolution, whose outputs read all inputs."""
    return isinstance(layer, nn.Linear) or (isinstance(layer, CONVOLUTIONS) and layer.groups == 1)


def has_fixed_shape(layer: nn.Module) -> bool:
    """Tell whether the layer computes a tensor by a rule that fits no other widths."""
    return any(form.obstacle for form in computed_forms(layer).values())


def layer_widths(model: nn.Module) -> Widths:
    """Return the widths of every layer that can be narrowed."""
    widths = {}
    for name, layer in model.named_modules():
        if makes_channels(layer) or is_channelwise(layer):
            if is_transposed_linear(layer):  # whose copies often lack `nx`
                widths[name] = widths_for(layer, form_of(layer).stored.shape)
            elif is_frozen_norm(layer):  # which often lacks `num_features`
                widths[name] = widths_for(layer, layer.get_buffer("weight").shape)
            else:
                inputs, *_, outputs = _width_attributes(layer)
                widths[name] = (getattr(layer, inputs), getattr(layer, outputs))
    return widths


def stored_widths(model: nn.Module) -> Widths:
    """Return the `layer_widths` and those of the emptied modules, which `resize` can restore."""
    emptied = {name: m.widths for name, m in model.named_modules() if isinstance(m, Emptied)}
    return layer_widths(model) | emptied


def channels_of_weight(layer: nn.Module) -> list[Tensor]:
    """Return the input channel and the output channel that each entry of the weight joins, as two
    matrices over its first two axes. The layer must be one that makes channels.
    """
    (n_rows, n_columns, *_), n_groups = form_of(layer).stored.shape, getattr(layer, "groups", 1)
    rows = torch.arange(n_rows)[:, None].expand(-1, n_columns)
    columns = rows // (n_rows // n_groups) * n_columns + torch.arange(n_columns)
    return [rows, columns] if _has_inputs_first(layer) else [columns, rows]


def widths_for(layer: nn.Module, shape: Sequence[int]) -> tuple[int, int]:
    """Return the widths that the layer would have with a weight of this shape."""
    if is_channelwise(layer):
        return shape[0], shape[0]
    rows, columns = shape[0], shape[1] * getattr(layer, "groups", 1)
    return (rows, columns) if _has_inputs_first(layer) else (columns, rows)


def can_become(module: nn.Module, new: tuple[int, int]) -> bool:
    """Tell whether narrowing can give the module the new widths."""
    if (old := stored_widths(module).get("")) is None:
        return new == (0, 0) and bool(layer_widths(module))
    can_empty = any(new) and (isinstance(module, nn.Linear) or is_transposed_linear(module))
    if 0 in (*old, *new) and old != new and not can_empty:
        return False
    step = getattr(module, "groups", 1) if makes_channels(module) else channels_together(module)
    return all(n <= most and n % step == 0 for n, most in zip(new, old, strict=True))


def keep_channels(layer: nn.Module, inputs: Tensor, outputs: Tensor) -> None:
    """Cut a layer down to the channels at these indices. A channelwise layer follows `outputs`,
    and a grouped one has to keep equally many in each group.
    """
    is_mixing, forms = makes_channels(layer), computed_forms(layer)
    rows, columns = (inputs, outputs) if _has_inputs_first(layer) else (outputs, inputs)
    joining = form_of(layer).stored.shape if is_mixing else None

    def part_of(tensor: Tensor, layout: torch.memory_format) -> Tensor:
        if tensor.shape == joining:  # unlike a bias, or a gain for each filter
            n_groups = getattr(layer, "groups", 1)
            within = (columns % tensor.shape[1]).view(n_groups, 1, -1)
            part = tensor.detach()[rows.view(n_groups, -1, 1), within].flatten(0, 1)
        else:
            part = tensor.detach()[outputs]
        return torch.empty_like(part, memory_format=layout).copy_(part)

    for form in forms.values():
        form.reshape(part_of(form.value(), _layout(form.stored)))
    for name, tensor in (
        *layer.named_parameters(recurse=False),
        *layer.named_buffers(recurse=False),
    ):
        # Neither BatchNorm's counter, nor what a hook computes a weight from, such as `weight_g`.
        if tensor.dim() and name.rpartition("_")[0] not in forms:
            part = part_of(tensor, _layout(tensor))
            is_parameter = isinstance(tensor, nn.Parameter)
            setattr(layer, name, nn.Parameter(part, tensor.requires_grad) if is_parameter else part)
    if isinstance(layer, nn.GroupNorm):
        layer.num_groups = len(outputs) // channels_together(layer)
    for number, attribute in enumerate(_width_attributes(layer)):
        setattr(layer, attribute, len(inputs if is_mixing and number == 0 else outputs))


def resize(model: nn.Module, widths: Mapping[str, Any]) -> None:
    """Give layers these widths, ready for weights that are about to be loaded."""
    now = layer_widths(model)
    with sizes_following(model):
        for name, sides in widths.items():
            if any(sides):
                counts = (new or old for new, old in zip(sides, now[name], strict=True))
                indices = (torch.zeros(n, dtype=torch.int64) for n in counts)
                keep_channels(model.get_submodule(name), *indices)
    empty(model, {name: tuple(sides) for name, sides in widths.items() if 0 in sides})


def empty(model: nn.Module, widths: Mapping[str, Any]) -> None:
    """Put `Emptied` modules with these widths in the place of the named ones."""
    for name, sides in widths.items():
        model.set_submodule(name, Emptied(model.get_submodule(name), sides))


@contextmanager
def sizes_following(model: nn.Module) -> Iterator[None]:
    """After the block has narrowed layers, the modules around them learn their new sizes: attention
    by its usual attributes, and any other module through a method `follow_widths`.
    """
    before = layer_widths(model)
    yield
    after = layer_widths(model)
    for path, module in model.named_modules():
        if hasattr(module, "follow_widths"):
            module.follow_widths()
        sizes = {key: size for key, size in vars(module).items() if type(size) is int}
        queries = [f"{path}.{name}".lstrip(".") for name in QUERIES if name in module._modules]
        if sizes.keys() & HEAD_COUNTS and queries and queries[0] in after:
            old, new = before[queries[0]][1], after[queries[0]][1]
            for key in sizes.keys() & {*HEAD_COUNTS, *SIZES_OF_ALL_HEADS}:
                setattr(module, key, sizes[key] * new // old)


def _has_inputs_first(layer: nn.Module) -> bool:
    return weight_axes(layer).get("weight") == (0, 1)


def _width_attributes(layer: nn.Module) -> tuple[str, ...]:
    """Name the attributes that hold the layer's widths, the input's first and the output's last."""
    if isinstance(layer, nn.Linear):
        return "in_features", "out_features"
    if isinstance(layer, _ConvNd):
        return "in_channels", *(["groups"] if is_channelwise(layer) else []), "out_channels"
    if is_transposed_linear(layer):
        return "nx", "nf"
    if isinstance(layer, nn.GroupNorm):
        return ("num_channels",) * 2
    return ("num_parameters" if isinstance(layer, nn.PReLU) else "num_features",) * 2


def _layout(tensor: Tensor) -> torch.memory_format:
    """Read the layout from the strides, since a 1 x 1 kernel is contiguous in both."""
    if tensor.dim() == 4 and tensor.stride(1) == 1 and tensor.stride(3) == tensor.shape[1]:
        return torch.channels_last
    return torch.contiguous_format
