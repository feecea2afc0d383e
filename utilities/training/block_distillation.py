"""Matching the output of each of a model's blocks to that of the same block in its teacher."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from utilities.calls import Inputs
from utilities.data.batch_roles import positions_of
from utilities.data.containers import tensors_in
from utilities.metrics.layers import unfused_transformers, weight_axes
from utilities.training.objectives import Forward, Objective, Outcome, relative_error
from utilities.training.teachers import LiveTeacher, Teacher

LISTS = (nn.Sequential, nn.ModuleList)


def with_blocks(
    objective: Objective,
    model: nn.Module,
    teacher: Teacher | None,
    weight: float,
    arguments: Callable[[nn.Module, Any], Inputs],
) -> Objective:
    """The objective, plus `weight` times the blocks' mean relative squared error. The objective
    must run both models. A block that has lost channels is left out, and so is the padding
    of the `arguments` that a model gets of a batch.
    """
    if not (weight and isinstance(teacher, LiveTeacher)):
        return objective
    names, taught_by = block_names(model), teacher.model

    def outcome_of(module: Forward, batch: Any) -> Outcome:
        with (
            unfused_transformers(),
            _outputs_of(model, names) as own,
            _outputs_of(taught_by, names) as taught,
        ):
            outcome = objective(module, batch)
        counted = positions_of(arguments(taught_by, batch)).in_layer
        errors = [
            relative_error(counted(name, output), counted(name, wanted))
            for name in names
            for output, wanted in zip(own[name], taught[name], strict=False)
            if output.shape == wanted.shape
        ]
        if not errors:
            return outcome
        return outcome._replace(loss=outcome.loss + weight * torch.stack(errors).mean())

    return outcome_of


def block_names(model: nn.Module) -> list[str]:
    """The outermost members of lists that hold layers, such as `layer1.0` or `transformer.h.3`. A
    model without any has its layers for blocks.
    """
    layers = [name for name, layer in model.named_modules() if weight_axes(layer)]
    return list(_blocks_in(model, "")) or layers


def _blocks_in(module: nn.Module, prefix: str) -> Iterator[str]:
    for name, child in module.named_children():
        holds_layers = not weight_axes(child) and any(map(weight_axes, child.modules()))
        if isinstance(module, LISTS) and holds_layers and type(child) not in LISTS:
            yield prefix + name
        else:
            yield from _blocks_in(child, f"{prefix}{name}.")


@contextmanager
def _outputs_of(model: nn.Module, names: list[str]) -> Iterator[dict[str, list[Tensor]]]:
    """Each block's first float output, for each of its calls. A later operation in place changes
    the student's and the teacher's alike, so they need not be copied.
    """
    outputs: dict[str, list[Tensor]] = defaultdict(list)

    def keep(name: str, _block: nn.Module, _inputs: Any, output: Any) -> None:
        outputs[name] += [t for t in tensors_in(output) if t.is_floating_point()][:1]

    with ExitStack() as hooks:
        for name in names:
            hooks.enter_context(
                model.get_submodule(name).register_forward_hook(partial(keep, name))
            )
        yield outputs
