"""Making sure that a model from elsewhere takes this data, before anything trains."""

from typing import Any

import torch
from torch import Tensor, nn

from models.structure.layers import LAST_LAYER_ATTRIBUTE, is_transposed_linear, prunable_weights
from models.structure.reparametrizations import form_of, plain_view
from models.structure.widths import has_fixed_shape, layer_widths, mixes_channels, resize
from utilities.calls import Arguments
from utilities.copying import copy_of
from utilities.errors import InputError
from utilities.modes import evaluating, execution_order, return_first_output, training_only_layers
from utilities.names import counted, listing
from utilities.seeding import forked

# On a fitted model: what the user should hear about the changes.
NOTICES_ATTRIBUTE = "prunelab_notices"
# Of a new head's weights, as Hugging Face's Conv1D draws them.
CONV1D_DEVIATION = 0.02


def fitted(
    model: nn.Module, arch: str, input_shape: tuple[int, int, int], n_classes: int
) -> nn.Module:
    """Give the model a head for `n_classes`, and the fastest memory layout that it can run in."""
    if isinstance(model, nn.DataParallel):
        model = model.module
    model = model.cpu().float()
    images = torch.randn(2, *input_shape)
    with evaluating(model):
        n_outputs = _logits(model, images, arch).shape[1]
        _logits(model, images[:1], arch)  # as an epoch's last batch may be
        order = execution_order(model, Arguments((images,)), _may_be_head)
    with forked():  # a new head's weights must not depend on the dropout of these trials
        trial = _training_copy(model, arch)
        has_several = not isinstance(_output(trial, images, arch), Tensor)
        notices = [_keep_first_output(model, images, arch, order)] if has_several else []
        is_replaced = n_outputs != n_classes
        side_layers = training_only_layers(trial, Arguments((images,))) if is_replaced else []
    if is_replaced:
        notices.append(_replace_heads(model, images, arch, order, side_layers, n_classes))
    setattr(model, NOTICES_ATTRIBUTE, tuple(notices))
    if order:
        setattr(model, LAST_LAYER_ATTRIBUTE, order[-1])
    if not prunable_weights(model):
        raise InputError(f"{arch} has no convolution, linear or recurrent weight to prune.")
    if notices:  # the model has changed since
        trial = _training_copy(model, arch)
    _logits(trial, images, arch)
    if _runs_channels_last(trial, images):
        return model.to(memory_format=torch.channels_last)
    model.register_forward_pre_hook(_contiguous_input)
    return model


def fitting_notices(model: nn.Module) -> tuple[str, ...]:
    return getattr(model, NOTICES_ATTRIBUTE, ())


def _training_copy(model: nn.Module, arch: str) -> nn.Module:
    try:
        return copy_of(model).train()
    except (RuntimeError, TypeError) as error:
        raise InputError(
            f"{arch} cannot be copied ({str(error).partition('.')[0]}). Keep no open files or "
            "activations in it."
        ) from None


def _output(model: nn.Module, images: Tensor, arch: str) -> object:
    try:
        with torch.no_grad():
            return model(images)
    except Exception as error:  # the model's own code can raise anything
        channels, height, width = images.shape[1:]
        remedy = (
            "Import at the top of the file."
            if isinstance(error, ImportError)
            else "Set --image_size and --channels to what it takes."
        )
        raise InputError(
            f"{arch} fails {_mode(model)} on images of {channels} x {height} x {width} "
            f"({type(error).__name__}: {error}). {remedy}"
        ) from None


def _logits(model: nn.Module, images: Tensor, arch: str) -> Tensor:
    output = _output(model, images, arch)
    if not isinstance(output, Tensor) or output.dim() != 2 or len(output) != len(images):
        found = list(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise InputError(
            f"{arch} must return one tensor of logits, with a row for each image. For "
            f"{counted(len(images), 'image')} {_mode(model)} it returns {found}."
        )
    return output


def _mode(model: nn.Module) -> str:
    return "in training mode" if model.training else "in evaluation mode"


def _may_be_head(layer: nn.Module) -> bool:
    return mixes_channels(layer) or is_transposed_linear(layer) or isinstance(layer, nn.Bilinear)


def _keep_first_output(model: nn.Module, images: Tensor, arch: str, order: list[str]) -> str:
    """Make the model return only the first of its outputs in training, and return the notice."""
    return_first_output(model)
    trial = _training_copy(model, arch)
    _logits(trial, images, arch)
    if order and not _feeds_output(trial, order[-1], images):
        raise InputError(
            f"{arch} returns several outputs in training mode, and the first does not come from "
            f"{order[-1]}, which gives its logits in evaluation mode. Return those logits first."
        )
    return f"{arch} returns several outputs in training. Only the first enters the loss."


def _feeds_output(trial: nn.Module, name: str, images: Tensor) -> bool:
    weight = form_of(trial.get_submodule(name)).stored.requires_grad_(True)
    with torch.enable_grad():
        logits = trial(images)
        if logits.requires_grad:
            logits.sum().backward()
    return weight.grad is not None


def _replace_heads(
    model: nn.Module,
    images: Tensor,
    arch: str,
    order: list[str],
    side_layers: list[str],
    n_classes: int,
) -> str:
    """Renew the last layer and those like it that run only in training, and return the notice."""
    with evaluating(model):
        n_outputs = _logits(model, images, arch).shape[1]
        widths = layer_widths(model)
        sides = [
            name
            for name in side_layers
            if mixes_channels(model.get_submodule(name)) and widths[name][1] == n_outputs
        ]
        heads = [*order[-1:], *sides]
        try:
            is_fitted = (
                bool(order)
                and order.count(order[-1]) == 1
                and all(_renew_head(model, name, n_classes) for name in heads)
                and model(images).shape[1] == n_classes
            )
        except RuntimeError:
            is_fitted = False
    finding = f"{arch} has {counted(n_outputs, 'output')} for {n_classes} classes"
    if not is_fitted:
        raise InputError(
            f"{finding}, and no last layer that could be replaced. Let it take num_classes."
        )
    notice = f"{finding}, so its head ({listing(heads)}) is replaced by a new one."
    return notice + (" It trains as a classifier, not for regression." if n_outputs == 1 else "")


def _renew_head(model: nn.Module, name: str, n_classes: int) -> bool:
    """Return False if that layer cannot have another number of outputs."""
    layer: Any = model.get_submodule(name)
    if has_fixed_shape(layer):
        return False
    if mixes_channels(layer):
        resize(model, {name: (layer_widths(model)[name][0], n_classes)})
        fresh: Any = plain_view(layer)
        fresh.reset_parameters()
        for attribute, value in fresh.named_parameters(recurse=False):
            form_of(layer, attribute).assign(value)
    elif is_transposed_linear(layer) and plain_view(layer) is layer:
        conv1d: Any = layer
        conv1d.nf, conv1d.bias = n_classes, nn.Parameter(torch.zeros(n_classes))
        conv1d.weight = nn.Parameter(CONV1D_DEVIATION * torch.randn(len(conv1d.weight), n_classes))
    else:
        return False
    return True


def _runs_channels_last(trial: nn.Module, images: Tensor) -> bool:
    """A model that calls `view` on its activations fails in that layout."""
    try:
        trial.to(memory_format=torch.channels_last)
        trial(images.contiguous(memory_format=torch.channels_last)).sum().backward()
    except RuntimeError:
        return False
    return True


def takes_contiguous_images(model: nn.Module) -> bool:
    """Tell whether a hook of `fitted` converts the images, which tracing would not see."""
    return _contiguous_input in model._forward_pre_hooks.values()


def _contiguous_input(_model: nn.Module, inputs: tuple[Tensor, ...]) -> Tensor:
    # A clone, since `contiguous` leaves the misleading strides of a one-channel image.
    return inputs[0].clone(memory_format=torch.contiguous_format)
