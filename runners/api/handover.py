"""The last step of a call: checking the very model that the user gets against its report."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from strategies.pruning.masks import unmasked_norm
from strategies.tasks.base import Task
from utilities.calls import Inputs, copied, feed
from utilities.data.containers import tensors_in
from utilities.errors import InputError, RunError
from utilities.metrics.evaluation import Evaluator
from utilities.metrics.layers import LayerWeight, evaluating, layer_name, prunable
from utilities.metrics.reparametrizations import plain_view
from utilities.metrics.snapshots import flattened
from utilities.names import listing

N_BATCHES, BATCH_SIZE = 3, 5
# A stored run may have been scored on other hardware, or in half precision.
TOLERANCE = 0.02


def confirm_zeros(model: nn.Module, masks: Mapping[str, Tensor], final: Mapping[str, Any]) -> None:
    """`final` is that part of the model's metrics."""
    found = sum(int(tensor.count_nonzero()) for tensor in plain_view(model).parameters())
    if found != (reported := final.get("n_nonzero_params", found)):
        raise RunError(
            f"The finished model has {found:,} non-zero parameters, and its report says "
            f"{reported:,}. Does loading a state_dict change this model's weights?"
        )
    if unmasked_norm(model, masks):
        raise RunError("The finished model has weights where its masks say that it has none.")


def confirm_own_weights(model: nn.Module, original: nn.Module, task: Task) -> None:
    """Run a copy of the user's model on a few batches, and watch which tensors it reads."""
    foreign = {id(tensor): name for name, tensor in original.named_parameters()}
    weights, ran = prunable(model).values(), set[nn.Module]()
    batches = task.data.train.evaluation_batches(BATCH_SIZE)
    with evaluating(model), ExitStack() as hooks:
        for layer in {weight.layer for weight in weights}:
            hooks.enter_context(layer.register_forward_hook(lambda module, *_: ran.add(module)))
        for batch in islice(batches, N_BATCHES):
            inputs = task.arguments(model, batch)
            ran.clear()
            with _Reading() as reading:
                feed(model, copied(inputs))
            if shared := [name for key, name in foreign.items() if key in reading.ids]:
                raise InputError(
                    f"A copy of this model still computes with the original's {listing(shared)}, "
                    "so changing the copy would have no effect. Let forward and the hooks reach "
                    "the layers through self, and not through a global variable or another object."
                )
            unread = [w for w in weights if w.layer in ran and id(w.form.stored) not in reading.ids]
            if names := [layer_name(w.name) for w in unread if _is_idle(w, model, inputs)]:
                raise InputError(
                    f"The model runs {listing(names)} without reading the weight, so changing "
                    "that would have no effect. Remove the copy of it that the layer keeps."
                )


def confirm_scores(model: nn.Module, final: Mapping[str, Any], evaluator: Evaluator) -> None:
    """Measure the model again on one whole split, since it was rebuilt from the stored weights."""
    reported = {k: v for k, v in flattened(final).items() if k.endswith(("loss", "metric"))}
    if not reported:
        return
    split = "val" if "val" in final or "metric" in final else "test"
    found = evaluator.scores(model, split)
    for key in reported.keys() & found.keys():
        if reported[key] is None or math.isclose(
            found[key], reported[key], rel_tol=TOLERANCE, abs_tol=1e-4
        ):
            continue
        # A score that changes from one pass to the next is no evidence.
        if evaluator.scores(model, split)[key] == found[key]:
            raise RunError(
                f"The finished model's {key} is {found[key]:.4g}, and {reported[key]:.4g} was "
                "measured before it was saved. Does it learn something that its state_dict lacks, "
                "such as a buffer that is not persistent?"
            )


def _is_idle(weight: LayerWeight, model: nn.Module, inputs: Inputs) -> bool:
    """A compiled extension reads a weight unseen, so only changing the weight can tell."""
    stored = weight.form.stored
    values, before = stored.clone(), tensors_in(feed(model, copied(inputs)))
    try:
        stored.add_(1)
        return all(map(torch.equal, before, tensors_in(feed(model, copied(inputs)))))
    finally:
        stored.copy_(values)


class _Reading(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if tensors_in(result):  # asking for a shape or a device reads no value
            self.ids.update(
                id(t) for t in tensors_in((args, kwargs)) if isinstance(t, nn.Parameter)
            )
        return result
