"""The widths of timm's VisionTransformer: which tensors have which, and making them narrower."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, PositiveInt
from torch import nn

from utilities.errors import InputError
from utilities.names import listing

EMBEDDING = "embedding"


class BlockWidths(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    heads: PositiveInt
    head_channels: PositiveInt
    mlp: PositiveInt


class Subnet(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    embedding: PositiveInt
    blocks: tuple[BlockWidths, ...]

    def shapes(self) -> dict[str, tuple[int, int]]:
        """Return each dimension as groups by channels. Only attention has several: its heads."""
        shapes = {EMBEDDING: (1, self.embedding)}
        for number, block in enumerate(self.blocks):
            shapes[f"blocks.{number}.attn"] = block.heads, block.head_channels
            shapes[f"blocks.{number}.mlp"] = 1, block.mlp
        return shapes

    @classmethod
    def of_shapes(cls, shapes: dict[str, tuple[int, int]]) -> "Subnet":
        (_, embedding), *rest = shapes.values()
        blocks = (
            BlockWidths(heads=heads, head_channels=channels, mlp=mlp)
            for (heads, channels), (_, mlp) in zip(rest[::2], rest[1::2], strict=True)
        )
        return cls(embedding=embedding, blocks=tuple(blocks))


class Axis(NamedTuple):
    """An axis of a parameter that runs over a dimension's units."""

    key: str
    axis: int
    is_gated: bool = False  # whether a search multiplies it by the dimension's gate
    n_parts: int = 1  # queries, keys and values lie one after the other


def subnet_of(model: Any) -> Subnet:
    blocks = (
        BlockWidths(
            heads=b.attn.num_heads, head_channels=b.attn.head_dim, mlp=b.mlp.fc1.out_features
        )
        for b in model.blocks
    )
    return Subnet(embedding=model.embed_dim, blocks=tuple(blocks))


def axes_of(model: Any) -> dict[str, list[Axis]]:
    """List for each dimension the parameters' axes that run over its units."""

    def outputs(layer: str, is_gated: bool = False, n_parts: int = 1) -> Iterator[Axis]:
        return (Axis(f"{layer}.{name}", 0, is_gated, n_parts) for name in ("weight", "bias"))

    def inputs(*layers: str) -> Iterator[Axis]:
        return (Axis(f"{layer}.weight", 1) for layer in layers)

    embedding = [
        *outputs("patch_embed.proj", is_gated=True),
        *(Axis(key, 2, True) for key in ("cls_token", "dist_token", "reg_token", "pos_embed")),
        *(axis for norm in ("norm_pre", "norm", "fc_norm") for axis in outputs(norm)),
        *inputs("head", "head_dist"),
    ]
    table = {EMBEDDING: embedding}
    for block in (f"blocks.{number}" for number in range(len(model.blocks))):
        for layer in ("norm1", "norm2", "attn.proj", "mlp.fc2"):
            embedding += outputs(f"{block}.{layer}")
        embedding += inputs(f"{block}.attn.qkv", f"{block}.mlp.fc1")
        embedding += [Axis(f"{block}.{scale}.gamma", 0) for scale in ("ls1", "ls2")]
        attention, mlp = f"{block}.attn", f"{block}.mlp"
        table[attention] = [*outputs(f"{attention}.qkv", True, 3), *inputs(f"{attention}.proj")]
        table[mlp] = [*outputs(f"{mlp}.fc1", is_gated=True), *inputs(f"{mlp}.fc2")]
    keys = dict(model.named_parameters()).keys()
    return {name: [axis for axis in axes if axis.key in keys] for name, axes in table.items()}


def check_covered(model: Any, arch: str) -> None:
    """Refuse a model that would compute something else once the table has sliced it."""
    from timm import layers
    from timm.models import deit, vision_transformer

    if type(model) not in (vision_transformer.VisionTransformer, deit.VisionTransformerDistilled):
        raise InputError(
            f"{arch} is of type {type(model).__name__}, and only timm's VisionTransformer can be "
            "sliced. Choose a built-in ViT, or one such as timm:deit_small_patch16_224."
        )
    known = {
        *(type(model), vision_transformer.Block, layers.Attention, layers.Mlp, layers.LayerScale),
        *(layers.PatchEmbed, layers.DropPath, layers.LayerNorm, layers.QuickGELU, layers.GELUTanh),
        *(layers.GELU, nn.GELU, nn.ReLU, nn.SiLU, nn.LayerNorm, nn.Linear, nn.Conv2d),
        *(nn.Sequential, nn.Dropout, nn.Identity),
    }
    others = [f"{n} ({type(m).__name__})" for n, m in model.named_modules() if type(m) not in known]
    covered = {axis.key for axes in axes_of(model).values() for axis in axes}
    others = others or sorted(model.state_dict().keys() - covered - {"head.bias", "head_dist.bias"})
    if model.dynamic_img_size:
        others.append("its dynamic image size")
    if others:
        raise InputError(f"The slicing does not cover {arch}, because of {listing(others)}.")


def narrow(model: Any, subnet: Subnet) -> None:
    """Give the model these widths in place, ready for weights that are about to be loaded."""
    shapes, table = subnet.shapes(), axes_of(model)
    for name, (n_groups, n_channels) in shapes.items():
        for key, axis, _, n_parts in table[name]:
            owner, _, attribute = key.rpartition(".")
            old = model.get_parameter(key)
            part = old.detach().narrow(axis, 0, n_parts * n_groups * n_channels).clone()
            setattr(model.get_submodule(owner), attribute, nn.Parameter(part, old.requires_grad))
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.out_features, module.in_features = module.weight.shape
        elif isinstance(module, nn.LayerNorm):
            module.normalized_shape = (subnet.embedding,)
    model.patch_embed.proj.out_channels = subnet.embedding
    model.embed_dim = model.num_features = model.head_hidden_size = subnet.embedding
    for block, widths in zip(model.blocks, subnet.blocks, strict=True):
        attention = block.attn
        attention.num_heads, attention.head_dim = widths.heads, widths.head_channels
        attention.attn_dim = widths.heads * widths.head_channels
        attention.scale = widths.head_channels**-0.5  # which the fused kernel uses in any case


def fits(model: Any, subnet: Subnet) -> bool:
    """Tell whether `narrow` can make this subnet of the model."""
    own, wanted = subnet_of(model).shapes(), subnet.shapes()
    return own.keys() == wanted.keys() and all(
        new <= old for name in own for new, old in zip(wanted[name], own[name], strict=True)
    )
