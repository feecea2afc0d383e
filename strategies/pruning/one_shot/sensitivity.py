"""How much error pruning each layer would add to the outputs, which decides what each keeps."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from models.kernels.choice import FusedPasses
from models.structure.channel_flow import INPUTS
from models.structure.channel_groups import ChannelGroup, Member
from models.structure.layers import LayerWeight, layer_name, prunable
from models.structure.reparametrizations import plain_copy
from strategies.pruning.masks import Masks
from strategies.pruning.one_shot.layerwise import Layerwise
from strategies.pruning.one_shot.matrices import as_matrices
from strategies.pruning.one_shot.solvers import Budget, Problem, refit
from strategies.pruning.options import REFITTING_METHODS
from strategies.pruning.selection import apportion
from utilities.calls import Arguments
from utilities.seeding import generator_for

MOST_GRADIENTS = 8  # of each weight. Further batches add to those, as their signs are independent.
ENOUGH_FILTERS = 128  # of a convolution, which stand for all
# A layer's error is measured at these shares of the weights that it still has.
MEASURED_SHARES = (0.7, 0.45, 0.25, 0.13, 0.06, 0.025)
REFIT_STEPS = 10  # enough to compare layers; the fit that counts comes later
# A layer chooses among SHARES. Its error there is interpolated between the measured ones.
ODDS = np.geomspace(0.002, 1000, 400)
SHARES = ODDS / (1 + ODDS)
N_ROUNDS = 16  # in which a group's channels are ranked


class OutputError:
    """This estimates how far a weight's change moves the outputs, without running the model again.

    Each batch's outputs are summed with random signs. A change moves that sum by its product
    with the sum's gradient, and the square of that is on average the outputs' squared change.
    A weight's rows count as independent, which makes a few batches enough.
    """

    def __init__(self, model: nn.Module, batches: Iterable[Arguments]) -> None:
        plain = plain_copy(model).eval().requires_grad_(False)
        by_name, table = prunable(plain), prunable(model)
        weights = {key: by_name[weight.name] for key, weight in table.items()}
        tensors = [weight.form.stored.requires_grad_() for weight in weights.values()]
        self._gradients: dict[str, list[Tensor]] = {key: [] for key in weights}
        self._strides = {key: _filter_stride(weight) for key, weight in weights.items()}
        fused = FusedPasses(plain)
        for number, batch in enumerate(batches):
            # cuDNN has no gradient of a recurrent layer in evaluation mode.
            with torch.enable_grad(), torch.backends.cudnn.flags(enabled=False):
                counted = batch.positions.in_outputs(fused(batch))
            outputs = [tensor for tensor in counted if tensor.requires_grad]
            generator = generator_for("signs", number)
            signs = [torch.randn(t.shape, generator=generator).sign_().to(t) for t in outputs]
            if not outputs:
                continue
            found = torch.autograd.grad(outputs, tensors, signs, materialize_grads=True)
            for (key, weight), gradient in zip(weights.items(), found, strict=True):
                kept, matrices = self._gradients[key], self.rows(key, as_matrices(weight, gradient))
                if len(kept) < MOST_GRADIENTS:  # Two digits suffice, and halve the memory.
                    kept.append(matrices.to(torch.bfloat16, copy=True))
                else:
                    kept[number % MOST_GRADIENTS] += matrices

    def reaches(self, key: str) -> bool:
        """A weight that acts only in training, or feeds a layer of zeros, shows no error."""
        return any(gradient.any() for gradient in self._gradients[key])

    def rows(self, key: str, matrices: Tensor) -> Tensor:
        """Return the rows on which the weight's error is measured."""
        stride = self._strides[key]
        return matrices[..., ::stride, :].contiguous() if stride > 1 else matrices

    def of(self, key: str, change: Tensor, group: int | slice = slice(None)) -> float:
        """Estimate a change's squared error from its `rows`, in all groups or in one."""
        moves = ((gradient[group] * change).sum(-1) for gradient in self._gradients[key])
        return self._strides[key] * sum(float(move.square().sum()) for move in moves)


def _filter_stride(weight: LayerWeight) -> int:
    """Wide convolutions take most of the time and the memory. A linear layer or a patch embedding
    keeps all its rows, since in a transformer a few of them can cause most of the error.
    """
    if not isinstance(layer := weight.layer, nn.Conv2d) or layer.kernel_size <= layer.stride:
        return 1
    return max(1, layer.out_channels // layer.groups // ENOUGH_FILTERS)


def least_price(is_over_budget: Callable[[float], bool]) -> float:
    """Find the lowest price, of a weight or a second, at which the layers' choices fit a budget."""
    low, high = -100.0, 100.0  # its logarithm
    for _ in range(60):
        middle = (low + high) / 2
        low, high = (middle, high) if is_over_budget(np.exp(middle)) else (low, middle)
    return float(np.exp(high))


class Ranking(NamedTuple):
    order: Tensor  # the channels, the first to go first
    errors: np.ndarray  # once none, one, two and so on of them are gone


class ChannelReader:
    """This tracks what a matrix that reads a group would become without some of its channels."""

    def __init__(
        self, key: str, problem: Problem, group: int, channels: Tensor, refits: bool
    ) -> None:
        """`channels` has the channel of each column, or -1 where a column is another group's."""
        self.key, self.group, self.channels = key, group, channels.to(problem.dense.device)
        self.dense, self.energy = problem.dense[group], problem.energy or 1.0
        self.weights = self.dense.clone()
        self.inverse: Tensor | None = None
        self.powers = problem.products[group].diagonal()
        if refits:
            factor = torch.linalg.cholesky(problem.damped()[0][group].double())
            self.inverse = torch.cholesky_inverse(factor).to(self.dense.dtype)

    def errors(self, width: int) -> Tensor:
        """Return the relative error that removing each channel would add."""
        errors = self.weights.new_zeros(width)
        counts = torch.bincount(self.channels[self.channels >= 0], minlength=width)
        for count in counts[counts > 0].unique().tolist():
            channels = (counts == count).nonzero()[:, 0]
            columns = torch.isin(self.channels, channels).nonzero()[:, 0]
            columns = columns[self.channels[columns].argsort(stable=True)].view(-1, count)
            parts = self.weights.T[columns]  # channels, their columns, outputs
            if self.inverse is None:
                weighted = self.powers[columns][..., None] * parts
            else:
                blocks = self.inverse[columns[:, :, None], columns[:, None, :]]
                weighted = torch.linalg.solve(blocks, parts)
            errors[channels] = (parts * weighted).sum((1, 2))
        return errors.cpu() / self.energy

    def output_error(self, error: OutputError) -> float:
        return error.of(self.key, error.rows(self.key, self.weights - self.dense), self.group)

    def remove(self, channels: Tensor) -> None:
        """Remove channels. If the method refits, the other columns make up for them."""
        columns = torch.isin(self.channels, channels.to(self.channels.device)).nonzero()[:, 0]
        if self.inverse is not None:
            shares = torch.linalg.solve(self.inverse[columns][:, columns], self.inverse[columns])
            self.weights -= self.weights[:, columns] @ shares
            self.inverse -= self.inverse[:, columns] @ shares
        self.weights[:, columns] = 0
        self.channels = self.channels.index_fill(0, columns, -1)


def rank_channels(
    readers: Sequence[ChannelReader], magnitudes: Tensor, method: str, error: OutputError | None
) -> Ranking:
    """Rank a group's channels by the error that their loss adds to the layers that read them.

    The greedy removal follows OSSCAR (Meng et al., arXiv 2403.12983). Only `alps` scores anew after
    each round.
    """
    width, order, scores = len(magnitudes), torch.zeros(0, dtype=torch.int64), magnitudes
    counts, errors = [0], [0.0]
    while len(order) < width:
        if readers and (method == "alps" or (method != "magnitude" and not len(order))):
            scores = torch.stack([reader.errors(width) for reader in readers]).sum(0)
        size = min(math.ceil(width / N_ROUNDS), width - len(order))
        going = scores.index_fill(0, order, math.inf).argsort(stable=True)[:size]
        order = torch.cat([order, going])
        for reader in readers:
            reader.remove(going)
        counts.append(len(order))
        errors.append(sum(reader.output_error(error) for reader in readers) if error else 0.0)
    return Ranking(order, np.interp(np.arange(width + 1), counts, np.maximum.accumulate(errors)))


class Sensitivity:
    """This measures on calibration inputs what each layer can lose, before any is pruned."""

    def __init__(
        self,
        layerwise: Layerwise,
        method: str,
        fitted: Collection[str],
        small_batches: Callable[[], Sequence[Arguments]],
    ) -> None:
        """`layerwise` has the weights to look at, and the method will get those in `fitted`."""
        self.layerwise, self.method, self._small_batches = layerwise, method, small_batches
        self.refitted = fitted if method in REFITTING_METHODS else ()

    @cached_property
    def error(self) -> OutputError:
        return OutputError(self.layerwise.dense, self._small_batches())

    def error_curves(self, masks: Masks) -> np.ndarray:
        """Return a row for each mask, with the error if its layer keeps each of `SHARES`."""
        kept, curves = masks.state_dict(), {}
        for key, problem in self.layerwise.dense_problems():
            allowed = as_matrices(self.layerwise.dense_weights[key], kept[key])
            curves[key] = self._error_curve(key, problem, allowed, masks.structure.block)
        return np.stack([curves[key] for key in masks.keys])

    def _error_curve(self, key: str, problem: Problem, allowed: Tensor, block: int) -> np.ndarray:
        """Prune further and further, by magnitude on inputs of equal norm."""
        hessian, target, scale = problem.normalised()
        dense, target, allowed = (self.error.rows(key, t) for t in (problem.dense, target, allowed))
        weights, n_allowed = dense * scale, int(allowed.sum())
        errors = []
        for share in MEASURED_SHARES:
            allowed = Budget(allowed, round(share * n_allowed), block=block).best(weights.abs())
            weights = refit(hessian, target, allowed, weights, REFIT_STEPS if self.refitted else 0)
            errors.append(self.error.of(key, weights / scale - dense))
        ends = [errors[0] * 1e-6, *errors, self.error.of(key, dense)]
        logs = np.log(np.maximum.accumulate(ends) + 1e-30)
        odds = [ODDS[-1], *(share / (1 - share) for share in MEASURED_SHARES), ODDS[0]]
        return np.exp(np.interp(-np.log(ODDS), -np.log(odds), logs))

    def least_error_counts(self, masks: Masks, by_magnitude: Sequence[int]) -> list[int]:
        """Redistribute the counts of magnitude pruning among the layers, in whole blocks. The error
        is least when one more weight is worth the same in every layer.
        """
        errors, most, n_kept = self.error_curves(masks), masks.counts(), sum(by_magnitude)
        counts, least = np.outer(most, SHARES), list(map(min, masks.least, most))
        for number, key in enumerate(masks.keys):
            if not self.error.reaches(key):
                least[number] = most[number] = by_magnitude[number]

        def chosen(price: float) -> np.ndarray:
            return counts[range(len(counts)), (errors + price * counts).argmin(1)]

        price = least_price(lambda price: np.clip(chosen(price), least, most).sum() > n_kept)
        claims, block = tuple(max(1, round(n)) for n in chosen(price)), masks.structure.block
        fewest, all_blocks = (tuple(-(-count // block) for count in side) for side in (least, most))
        blocks = apportion(max(n_kept // block, sum(fewest)), claims, fewest, all_blocks)
        return [min(count * block, left) for count, left in zip(blocks, most, strict=True)]

    def counts_within(self, masks: Masks, costs: Sequence[float], budget: float) -> list[int]:
        """Choose the counts with the least error. `costs` has that of a weight in each layer."""
        most, block = np.array(masks.counts()), masks.structure.block
        errors = np.pad(self.error_curves(masks), ((0, 0), (0, 1)))  # A whole layer has none.
        counts = np.maximum(np.outer(most, np.append(SHARES, 1)), np.c_[masks.least])
        counts = np.minimum(np.ceil(counts / block) * block, np.c_[most])
        is_unmeasured = [not self.error.reaches(key) for key in masks.keys]
        counts = np.where(np.c_[is_unmeasured], np.c_[most], counts)

        def chosen(price: float) -> np.ndarray:
            return counts[range(len(most)), (errors + price * np.c_[costs] * counts).argmin(1)]

        return list(map(int, chosen(least_price(lambda price: chosen(price) @ costs > budget))))

    def rankings(
        self, groups: Sequence[ChannelGroup], magnitudes: Sequence[Tensor], with_errors: bool
    ) -> list[Ranking]:
        problems = dict(self.layerwise.dense_problems())
        keys = {layer_name(self.layerwise.dense_weights[key].name): key for key in problems}
        error, rankings = self.error if with_errors else None, []
        for group, scores in zip(groups, magnitudes, strict=True):
            readers = []
            for member in group.members:
                if member.side == INPUTS and (key := keys.get(member.layer)):
                    readers += self._readers(key, problems[key], member)
            rankings.append(rank_channels(readers, scores, self.method, error))
        return rankings

    def _readers(self, key: str, problem: Problem, member: Member) -> list[ChannelReader]:
        """Make one for each group of the layer. Its columns repeat for each place of the kernel."""
        n_groups, _, n_columns = problem.dense.shape
        n_inputs = self.layerwise.dense_weights[key].n_inputs
        channels = torch.full((n_groups * n_inputs,), -1)
        channels[member.positions] = member.channels
        n_places, refits = n_columns // n_inputs, key in self.refitted
        return [
            ChannelReader(key, problem, number, part.repeat(n_places), refits)
            for number, part in enumerate(channels.view(n_groups, n_inputs))
        ]
