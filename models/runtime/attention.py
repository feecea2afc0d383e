"""PyTorch's attention with its projections as linear layers, which the kernels can then take."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional


def expose_projections(model: nn.Module) -> None:
    """Work in place. PyTorch's encoder layer skips its modules unless one of them has a hook."""
    for module in list(model.modules()):
        if type(module) is nn.MultiheadAttention and module._qkv_same_embed_dim:
            if module.bias_k is None and not module.add_zero_attn:
                module.in_proj = nn.Linear(module.embed_dim, 3 * module.embed_dim, device="meta")
                module.in_proj.weight, module.in_proj.bias = (
                    module.in_proj_weight,
                    module.in_proj_bias,
                )
                module.__class__ = SelfAttention
                module.register_forward_hook(_observe)
        elif isinstance(module, nn.TransformerEncoder):
            if module.use_nested_tensor and torch.backends.mha.get_fastpath_enabled():
                module.register_forward_hook(_without_padded_outputs, with_kwargs=True)
            module.use_nested_tensor = False


def _without_padded_outputs(
    encoder: nn.Module, positional: tuple[Any, ...], keywords: dict[str, Any], output: Tensor
) -> Tensor:
    """In inference, PyTorch's encoder skips the padding at the sequences' ends, and gives its last
    norm zeros there. A mean over all positions depends on that.
    """
    given = dict(zip(("src", "mask", "src_key_padding_mask"), positional, strict=False)) | keywords
    padding = given.get("src_key_padding_mask")
    if padding is None or given.get("mask") is not None or output.dim() != 3:
        return output
    is_padded = padding.bool()
    is_padded = is_padded & ~(is_padded[:, :-1] & ~is_padded[:, 1:]).any()  # A gap rules it out.
    zeros, norm = output.new_zeros(1, 1, output.shape[2]), cast(nn.Module | None, encoder.norm)
    return torch.where(is_padded[..., None], zeros if norm is None else norm(zeros), output)


def _observe(*_call: object) -> None:
    """Do nothing: see `expose_projections`."""


class SelfAttention(nn.MultiheadAttention):
    """Any call but self-attention on a batch, without its weights, goes PyTorch's way."""

    in_proj: nn.Linear

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        *rest: Any,
        **options: Any,
    ) -> tuple[Tensor, Tensor | None]:
        if need_weights or query.dim() != 3 or not (query is key is value):
            return super().forward(
                query, key, value, key_padding_mask, need_weights, attn_mask, *rest, **options
            )
        for name in ("weight", "bias"):  # A user may have replaced them.
            if getattr(self.in_proj, name) is not (own := getattr(self, f"in_proj_{name}")):
                setattr(self.in_proj, name, own)
        projected = self.in_proj(query if self.batch_first else query.transpose(0, 1))
        query, key, value = projected.unflatten(-1, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
        mask = None
        if attn_mask is not None:
            mask = _additive(attn_mask)
            mask = mask.unflatten(0, (-1, self.num_heads)) if mask.dim() == 3 else mask
        if key_padding_mask is not None:
            mask = _additive(key_padding_mask)[:, None, None] + (0 if mask is None else mask)
        attended = functional.scaled_dot_product_attention(query, key, value, attn_mask=mask)
        output = self.out_proj(attended.transpose(1, 2).flatten(2))
        return output if self.batch_first else output.transpose(0, 1).contiguous(), None


def _additive(mask: Tensor) -> Tensor:
    """In a boolean mask of this class, True forbids."""
    return mask if mask.is_floating_point() else mask.float().masked_fill(mask, -float("inf"))
