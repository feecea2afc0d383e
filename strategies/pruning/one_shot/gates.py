"""Ranking channels by the gradients of gates, and refitting the layers that read them.

It follows Kwon et al. (arXiv 2204.09656) and K-prune (Park et al., arXiv 2308.03449). One pass
through the dense model, forwards and backwards, gives all that the ranking and the fits need of it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from models.structure.branches import Branch, channels_last
from models.structure.channel_flow import INPUTS
from models.structure.channel_groups import ChannelGroup
from strategies.pruning.one_shot.sensitivity import Ranking
from utilities.calls import Arguments, Positions, fitting_mask
from utilities.errors import InputError
from utilities.modes import evaluating, unfused_transformers
from utilities.seeding import generator_for

ENOUGH_ROWS = 2**14  # for one layer's fit
LEAST_WEIGHT = 0.1  # of a row that the outputs do not read, where a sample's rows average 1


class Targets(NamedTuple):
    """This is what one batch asks of a layer. It has a row for each chosen token or position."""

    rows: Tensor  # their indices
    weights: Tensor
    values: Tensor  # the layer's outputs, plus the stream that they are added to


class _Sums(NamedTuple):
    """These are one batch's sums over a layer's inputs. The first two have a row a sample."""

    products: Tensor  # of the inputs and their gradients
    slopes: Tensor
    inputs: Tensor
    n_rows: int


class Gates:
    """Each input channel of a layer has a gate of 1. The gradient of a random projection of the
    outputs by that gate estimates how far the outputs move without the channel.
    """

    def __init__(
        self,
        model: nn.Module,
        layers: Sequence[str],
        branches: Mapping[str, Branch],
        batches: Sequence[Arguments],
    ) -> None:
        self.model, self.branches = model, branches
        self.skips_padding = _ignores_padding(model, batches)
        self.sums: dict[str, list[_Sums]] = {name: [] for name in layers}  # one for each batch
        self.targets: dict[str, dict[int, Targets]] = defaultdict(dict)  # by layer and batch
        self._most_rows = math.ceil(ENOUGH_ROWS / len(batches))
        for number, batch in enumerate(batches):
            self._measure(number, batch.copy())

    def ranking(self, group: ChannelGroup) -> Ranking:
        """A channel's error is the sum over the samples of its gate's squared gradient."""
        by_shape: dict[int, Tensor] = {}  # the layers that agree on what a sample is share a gate
        for member in group.members:
            if member.side == INPUTS and self.sums[member.layer]:
                gradients = self._gradients(member.layer)[:, member.positions]
                total = by_shape.setdefault(
                    len(gradients), torch.zeros(len(gradients), group.width)
                )
                total.index_add_(1, member.channels, gradients)
        errors = sum(
            (t.double().square().sum(0) for t in by_shape.values()), torch.zeros(group.width)
        )
        if not errors.isfinite().all():
            raise InputError(
                f"The calibration samples give {group.name} gradients that are NaN or infinite. "
                "Look for such values in the data and the weights, or for an overflow in half "
                "precision."
            )
        order = group.balanced(errors.argsort(stable=True))
        return Ranking(order, np.append(0, errors[order].cumsum(0).numpy()))

    def _gradients(self, name: str) -> Tensor:
        """Return samples x inputs. A refitted bias makes up for a channel's mean, so only the rest
        counts. That mean is of all batches, since a batch may hold a single sample.
        """
        products, slopes, inputs, n_rows = zip(*self.sums[name], strict=True)
        if self.model.get_submodule(name).bias is None:
            return torch.cat(products)
        return torch.cat(products) - torch.cat(slopes) * (sum(inputs) / max(1, sum(n_rows)))

    def _measure(self, number: int, batch: Arguments) -> None:
        # Adding this zero gives each layer tensors of its own, whose gradients hooks can read.
        probe = torch.zeros((), requires_grad=True)
        streams: dict[str, Tensor] = {}

        def at_input(name: str, layer: nn.Module, given: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            inputs = given[0] + probe
            inputs.register_hook(partial(self._note_gates, name, batch.positions, inputs.detach()))
            return inputs, *given[1:]

        def at_output(name: str, layer: nn.Module, _given: object, output: Tensor) -> Tensor:
            values = channels_last(layer, output.detach())
            if branch := self.branches.get(name):
                values = values + stream_as_outputs(layer, branch.scale, streams.pop(name))
            output = output + probe
            output.register_hook(partial(self._note_targets, name, number, batch.positions, values))
            return output

        with ExitStack() as hooks, evaluating(self.model), unfused_transformers():
            hooks.enter_context(watching_streams(self.model, self.branches, streams.__setitem__))
            for parameter in (p for p in self.model.parameters() if p.requires_grad):
                parameter.requires_grad_(False)  # so that the pass keeps fewer activations
                hooks.callback(parameter.requires_grad_, True)
            for name in self.sums:
                layer = self.model.get_submodule(name)
                hooks.enter_context(layer.register_forward_pre_hook(partial(at_input, name)))
                hooks.enter_context(layer.register_forward_hook(partial(at_output, name)))
            # cuDNN has no gradient of a recurrent layer in evaluation mode.
            hooks.enter_context(torch.backends.cudnn.flags(enabled=False))
            with torch.enable_grad(), self.unpadded(batch):
                counted = batch.positions.in_outputs(batch(self.model))
        if outputs := [tensor for tensor in counted if tensor.requires_grad]:
            generator = generator_for("signs", number)
            signs = [_balanced_signs(tensor, generator) for tensor in outputs]
            torch.autograd.grad(outputs, probe, signs, allow_unused=True)

    def unpadded(self, batch: Arguments) -> Any:
        """Return a context in which linear layers skip the batch's padding, if that is safe."""
        return _Unpadded(batch.positions) if self.skips_padding else nullcontext()

    def _note_gates(self, name: str, positions: Positions, inputs: Tensor, slopes: Tensor) -> None:
        layer = self.model.get_submodule(name)
        inputs, slopes = (channels_last(layer, t).float() for t in (inputs, slopes))
        rows = positions.in_layer(name, inputs).flatten(0, -2)
        shape = len(inputs), -1, inputs.shape[-1]
        products, slopes = (t.reshape(shape).sum(1).cpu() for t in (inputs * slopes, slopes))
        self.sums[name].append(_Sums(products, slopes, rows.sum(0).cpu(), len(rows)))

    def _note_targets(
        self, name: str, number: int, positions: Positions, values: Tensor, slopes: Tensor
    ) -> None:
        """A row weighs as much as the outputs depend on it, beside its sample's other rows."""
        powers = channels_last(self.model.get_submodule(name), slopes).float().square().sum(-1)
        rows = torch.arange(powers.numel(), device=powers.device).view(*powers.shape, 1)
        rows = positions.in_layer(name, rows).flatten()
        by_sample = powers.reshape(len(powers), -1)
        shares = (by_sample / by_sample.sum(1, keepdim=True).clamp(min=1e-30)).flatten()[rows]
        weights = shares * len(rows) / len(powers) + LEAST_WEIGHT
        if len(rows) > self._most_rows:  # priority sampling, which keeps the sums unbiased
            draws = 1 - torch.rand(len(rows), generator=generator_for(name, number))
            priorities, chosen = (weights / draws.to(weights)).topk(self._most_rows + 1)
            rows, weights = rows[chosen[:-1]], weights[chosen[:-1]].maximum(priorities[-1])
        # The rounding to 16 bits averages out over the rows, and halves the memory.
        self.targets[name][number] = Targets(rows, weights, values.flatten(0, -2)[rows].bfloat16())


@contextmanager
def watching_streams(
    model: nn.Module, branches: Mapping[str, Branch], note: Callable[[str, Tensor], None]
) -> Iterator[None]:
    """Call `note` with each branch's last layer and the stream that it will add to."""
    with ExitStack() as hooks:
        for last, branch in branches.items():
            hook = partial(lambda last, _, given: note(last, given[0].detach()), last)
            hooks.enter_context(model.get_submodule(branch.source).register_forward_pre_hook(hook))
        yield


def stream_as_outputs(layer: nn.Module, scale: Tensor, stream: Tensor) -> Tensor:
    """Return what the layer would have to give in order to add the stream. A channel that is
    scaled to nearly nothing cannot, and is not asked to.
    """
    damped = scale.square() + 0.01 * scale.square().mean() + 1e-12
    return channels_last(layer, stream) * (1.01 * scale / damped)


def _balanced_signs(output: Tensor, generator: torch.Generator) -> Tensor:
    """Half of each row is negative, so two logits always give their difference."""
    noise = torch.rand(output.shape, generator=generator)
    return (2.0 * (noise > noise.median(-1, keepdim=True).values) - 1).to(output)


class _Unpadded(TorchFunctionMode):
    """Linear layers give zeros at the padding, which is often half of a batch of text."""

    def __init__(self, positions: Positions) -> None:
        super().__init__()
        self.masks = [positions.tokens]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        mask = fitting_mask(args[0], self.masks) if func is functional.linear and args else None
        if mask is None or mask.all():
            return func(*args, **(kwargs or {}))
        rows = func(args[0][mask], *args[1:], **(kwargs or {}))
        return rows.new_zeros(*mask.shape, *rows.shape[1:]).index_put_((mask,), rows)


def _ignores_padding(model: nn.Module, batches: Sequence[Arguments]) -> bool:
    """Tell whether the outputs that count stay the same when linear layers skip the padding."""
    padded = (b for b in batches if b.positions.tokens is not None and not b.positions.tokens.all())
    if (batch := next(padded, None)) is None or batch.positions.decoder_tokens is not None:
        return False
    with evaluating(model), unfused_transformers():
        expected = batch.positions.in_outputs(batch.copy()(model))
        with _Unpadded(batch.positions):
            found = batch.positions.in_outputs(batch.copy()(model))
    return all((f - e).norm() <= 1e-4 * e.norm() for f, e in zip(found, expected, strict=True))
