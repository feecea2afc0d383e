"""Refitting a narrowed model's layers in turn, so that its streams stay the dense model's."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from models.structure.layers import LayerWeight, layer_weights
from models.structure.reparametrizations import form_of
from models.structure.widths import Emptied
from strategies.pruning.one_shot.gates import Gates, stream_as_outputs, watching_streams
from strategies.pruning.one_shot.matrices import as_matrices, from_matrices, patches
from strategies.pruning.one_shot.solvers import Problem, refit
from utilities.calls import Arguments
from utilities.paused_passes import PausedPasses, can_pause


class Refitting:
    """Each layer gets the weighted least squares fit to its `Targets`, with its bias, on the inputs
    that the model gives it once all earlier layers are fitted.
    """

    def __init__(
        self,
        model: nn.Module,
        gates: Gates,
        layers: Sequence[str],
        batches: Sequence[Arguments],
        kept_outputs: Mapping[str, Tensor],
        examples: Sequence[Arguments],
    ) -> None:
        """`layers` are in the order of their calls. `kept_outputs` marks the dense model's outputs
        that a narrowed layer still has.
        """
        self.model, self.gates, self.batches = model, gates, batches
        self.layers, self.kept_outputs = list(layers), kept_outputs
        restarts = not can_pause(model, examples, layers)
        self.passes = PausedPasses(model, [b.copy() for b in batches], layers, restarts)
        self.streams: list[dict[str, Tensor]] = [{} for _ in batches]  # by last layer

    @torch.no_grad()
    def fit(self, name: str, support: Tensor | None) -> float | None:
        """Fit the next layer, and keep the zeros outside its `support`. Return the squared error
        that is left, as a share of the targets' variance.
        """
        layer: Any = self.model.get_submodule(name)
        waiting = self.layers[self.layers.index(name) :]
        self.passes.stop_only_at(waiting)
        if isinstance(layer, Emptied) and layer.bias is None:
            return None
        weight = None if isinstance(layer, Emptied) else next(iter(layer_weights(layer).values()))
        dense = (
            as_matrices(weight, weight.form.value())
            if weight
            else layer.bias.new_zeros(1, len(layer.bias), 0)
        )
        sums = _WeightedSums(dense)
        for number, targets in self.gates.targets.pop(name, {}).items():
            if (inputs := self._inputs(name, number, waiting)) is None:
                continue
            kept = self.kept_outputs.get(name, slice(None))
            wanted = targets.values[:, kept].to(sums.dense)
            if branch := self.gates.branches.get(name):
                stream = stream_as_outputs(
                    layer, branch.scale[kept], self.streams[number].pop(name)
                )
                wanted = wanted - stream.flatten(0, -2)[targets.rows]
            rows = _rows(layer, inputs, targets.rows)[..., : dense.shape[2]]
            sums.add_weighted(
                rows, wanted.unflatten(1, (len(rows), -1)).movedim(1, 0), targets.weights
            )
        if not sums.n_rows:
            return None
        return _solve(layer, weight, sums, support)

    def _inputs(self, name: str, number: int, waiting: Sequence[str]) -> Tensor | None:
        branches = {last: b for last, b in self.gates.branches.items() if last in waiting}
        watching = watching_streams(self.model, branches, self.streams[number].__setitem__)
        with watching, self.gates.unpadded(self.batches[number]):
            (call,) = self.passes.arguments_at(name, [number])
        return call.tensors[0] if call else None


def _rows(layer: nn.Module, inputs: Tensor, chosen: Tensor) -> Tensor:
    """Return what the weight multiplies at the chosen positions, as (groups, rows, inputs)."""
    if isinstance(layer, _ConvNd):
        return patches(layer, inputs, lambda _: chosen)
    return inputs.flatten(0, -2)[None, chosen]


class _WeightedSums(Problem):
    def __init__(self, dense: Tensor) -> None:
        super().__init__(dense)
        self.total_weight = self.squared_weights = 0.0
        self.inputs = self.dense.new_zeros(len(dense), 1, dense.shape[2])
        self.outputs = self.dense.new_zeros(len(dense), dense.shape[1], 1)

    def add_weighted(self, rows: Tensor, wanted: Tensor, weights: Tensor) -> None:
        roots = weights.sqrt().to(wanted)[:, None]
        rows, wanted = rows * roots, wanted * roots
        self.add_inputs(rows)
        self.correlations.baddbmm_(wanted.mT, rows)
        self.energy += float(wanted.square().sum())
        self.inputs += roots.T @ rows
        self.outputs += wanted.mT @ roots
        self.total_weight += float(weights.sum())
        self.squared_weights += float(weights.square().sum())
        # This is Kish's sample size. In a last layer, one token of each sample has most weight.
        self.n_rows = self.total_weight**2 / (self.squared_weights or 1)

    def centre(self) -> None:
        """Take out the means, which a bias can supply."""
        self.products -= self.inputs.mT * (self.inputs / self.total_weight)
        self.correlations -= self.outputs * (self.inputs / self.total_weight)
        self.energy -= float(self.outputs.square().sum()) / self.total_weight


def _solve(
    layer: Any, weight: LayerWeight | None, sums: _WeightedSums, support: Tensor | None
) -> float | None:
    if layer.bias is not None:
        sums.centre()
    matrices = sums.dense
    if weight:
        hessian, target, scale = sums.normalised()
        if support is None or support.all():
            matrices = torch.cholesky_solve(target.mT, torch.linalg.cholesky(hessian)).mT / scale
        else:
            matrices = (
                refit(hessian, target, as_matrices(weight, support), matrices * scale) / scale
            )
        # Adding turns -0.0 into 0.0, so that equal models have equal hashes.
        weight.form.assign(from_matrices(weight, matrices).to(weight.form.stored.dtype) + 0.0)
    if layer.bias is not None:
        bias = (sums.outputs - matrices @ sums.inputs.mT).flatten() / sums.total_weight
        form_of(layer, "bias").assign(bias.to(layer.bias.dtype))
    return sums.relative_error(matrices)
