"""A classifier is a backbone and a head: the linear layer that turns its features into logits."""

import torch
from torch import nn

from models.structure.layers import last_layer_name
from utilities.copying import copy_of
from utilities.errors import InputError
from utilities.modes import evaluating
from utilities.seeding import generator_for


def backbone_of(model: nn.Module) -> nn.Module:
    """Copy the model without its head. They share tensors, so training one trains the other."""
    backbone = copy_of(model, shared=(*model.parameters(), *model.buffers()))
    remove_head(backbone)
    return backbone


def remove_head(model: nn.Module) -> None:
    model.set_submodule(last_layer_name(model), nn.Identity())


def head_of(model: nn.Module, input_shape: tuple[int, int, int], arch: str) -> nn.Linear:
    """Return the last layer, which must be linear and turn one vector an image into the logits."""
    name = last_layer_name(model)
    head, backbone = model.get_submodule(name), backbone_of(model)
    if isinstance(head, nn.Linear):
        images = torch.randn(2, *input_shape, generator=generator_for("head"))
        images = images.to(next(head.parameters()))
        with evaluating(model), evaluating(backbone):
            try:
                features = backbone(images)
                if features.dim() == 2 and torch.allclose(head(features), model(images), atol=1e-4):
                    return head
            except RuntimeError:  # what follows the head does not take the features
                pass
    raise InputError(
        f"{arch} has no one vector of features: its logits are not simply the output of a last "
        f"linear layer (its last layer is {name}, a {type(head).__name__})."
    )
