"""Making sure that a model from elsewhere takes this data, before anything trains."""

import copy
from contextlib import ExitStack

import torch
from torch import Tensor, nn

from models.widths import layer_widths, mixes_channels, resize
from utilities.errors import InputError
from utilities.metrics.layers import evaluating, prunable_weights
from utilities.names import counted
from utilities.training.parameters import LAST_LAYER_ATTRIBUTE


def fitted(
    model: nn.Module, arch: str, input_shape: tuple[int, int, int], n_classes: int
) -> nn.Module:
    """The model with a head for `n_classes`, in the fastest memory layout that it can run in."""
    if isinstance(model, nn.DataParallel):
        model = model.module
    model = model.cpu().float()
    images = torch.randn(2, *input_shape)
    with evaluating(model):
        n_outputs = _logits(model, images, arch).shape[1]
        _logits(model, images[:1], arch)  # as an epoch's last batch may be
        order = _execution_order(model, images)
        if n_outputs != n_classes and not _replace_head(model, order, images, n_classes):
            raise InputError(
                f"{arch} has {n_outputs} outputs for {n_classes} classes, and no last layer that "
                "could be replaced. Let it take num_classes."
            )
    if order:
        setattr(model, LAST_LAYER_ATTRIBUTE, order[-1])
    if not prunable_weights(model):
        raise InputError(f"{arch} has no plain convolution or linear weight to prune.")
    try:
        trial = copy.deepcopy(model).train()
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"{arch} cannot be copied ({str(error).partition('.')[0]}). Build it without "
            "torch.nn.utils.prune or weight_norm, and keep no open files or activations in it."
        ) from None
    _logits(trial, images, arch)
    if _runs_channels_last(trial, images):
        return _channels_last(model)
    model.register_forward_pre_hook(_contiguous_input)
    return model


def _logits(model: nn.Module, images: Tensor, arch: str) -> Tensor:
    mode = "in training mode" if model.training else "in evaluation mode"
    try:
        with torch.no_grad():
            output = model(images)
    except Exception as error:  # the model's own code can raise anything
        channels, height, width = images.shape[1:]
        remedy = (
            "Import at the top of the file."
            if isinstance(error, ImportError)
            else "Set --image_size and --channels to what it takes."
        )
        raise InputError(
            f"{arch} fails {mode} on images of {channels} x {height} x {width} "
            f"({type(error).__name__}: {error}). {remedy}"
        ) from None
    if not isinstance(output, Tensor) or output.dim() != 2 or len(output) != len(images):
        found = list(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise InputError(
            f"{arch} must return one tensor of logits, with a row for each image. For "
            f"{counted(len(images), 'image')} {mode} it returns {found}."
        )
    return output


def _execution_order(model: nn.Module, images: Tensor) -> list[str]:
    names = {layer: name for name, layer in model.named_modules() if mixes_channels(layer)}
    order: list[str] = []
    with ExitStack() as hooks:
        for layer in names:
            hooks.enter_context(layer.register_forward_hook(lambda m, *_: order.append(names[m])))
        model(images)
    return order


def _replace_head(model: nn.Module, order: list[str], images: Tensor, n_classes: int) -> bool:
    """Whether a new last layer gives the right number of logits."""
    if not order or order.count(order[-1]) > 1:
        return False
    resize(model, {order[-1]: (layer_widths(model)[order[-1]][0], n_classes)})
    model.get_submodule(order[-1]).reset_parameters()  # type: ignore[operator]
    try:
        return bool(model(images).shape[1] == n_classes)
    except RuntimeError:
        return False


def _runs_channels_last(trial: nn.Module, images: Tensor) -> bool:
    """A model that calls `view` on its activations does not."""
    try:
        logits = _channels_last(trial)(images.contiguous(memory_format=torch.channels_last))
        logits.sum().backward()
    except RuntimeError:
        return False
    return True


def _channels_last(model: nn.Module) -> nn.Module:
    return model.to(memory_format=torch.channels_last)


def takes_contiguous_images(model: nn.Module) -> bool:
    """Whether a hook of `fitted` converts them, which tracing would not see."""
    return _contiguous_input in model._forward_pre_hooks.values()


def _contiguous_input(_model: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    # A clone, since `contiguous` leaves the misleading strides of a one-channel image.
    return inputs[0].clone(memory_format=torch.contiguous_format)
