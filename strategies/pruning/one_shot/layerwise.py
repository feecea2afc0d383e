"""Pruning a model's weights in the order in which they run, each fitted to the dense model."""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from models.kernels.choice import FusedPasses
from models.structure.layers import holds_experts, layer_name, prunable
from strategies.pruning.one_shot.matrices import as_matrices, from_matrices, input_rows, site_of
from strategies.pruning.one_shot.solvers import Budget, Problem, Solver, magnitude
from utilities.calls import Arguments
from utilities.copying import copy_of
from utilities.errors import InputError
from utilities.modes import evaluating, execution_order, unfused_transformers
from utilities.paused_passes import PausedPasses, can_pause
from utilities.seeding import derive_seed

# More rows make a layer's sums no better, and an early convolution has millions. A wide layer
# gets ROWS_PER_INPUT for each of its inputs, if that is more.
ENOUGH_ROWS, ROWS_PER_INPUT = 2**16, 32
# The rows are picked among OVERSAMPLING times as many. So that they vary, those come from at least
# LEAST_BATCHES batches with LEAST_VALUES input values in all.
OVERSAMPLING, LEAST_BATCHES, LEAST_VALUES = 2, 16, 2**24


class Layerwise:
    def __init__(
        self,
        model: nn.Module,
        keys: Iterable[str],
        examples: Sequence[Arguments],
        batches: Callable[[], Sequence[Arguments]],
    ) -> None:
        """`model` is still dense, and `keys` are the weights to prune. Two small `examples` show
        how it runs. Each call of `batches` gives the calibration inputs anew, since a model may
        write to them.
        """
        self.model, self.dense, self.batches = model, copy_of(model), batches
        self.weights, self.dense_weights = prunable(model), prunable(self.dense)
        sites = {key: site_of(model, self.weights[key]) for key in keys}
        with evaluating(model):
            order = execution_order(model, used := examples[0].copy(), lambda module: True)
        self.repeated = {site for site in sites.values() if order.count(site) > 1}
        self._keeps_inputs = all(map(torch.equal, examples[0].tensors, used.tensors))
        # The weights in the order of fitting. Those that the example did not reach come last.
        self.keys = sorted(sites, key=lambda key: [*order, sites[key]].index(sites[key]))
        self.sites = {key: sites[key] for key in self.keys}
        reached = [site for site in dict.fromkeys(self.sites.values()) if site in order]
        self.can_pause = can_pause(self.dense, examples, reached)
        self._inputs: tuple[LayerInputs, ...] = ()  # of the pruned and of the dense model

    @torch.no_grad()
    def prune(
        self,
        key: str,
        solver: Solver,
        allowed: Tensor,
        n_kept: int,
        ratio: tuple[int, int] | None,
        block: int = 1,
    ) -> tuple[Tensor, float | None]:
        """Prune the next weight; all before it in `keys` must be done. Return its mask and the
        relative error of its outputs. A weight whose inputs are never seen is pruned by magnitude,
        and has no error.
        """
        weight = self.weights[key]
        try:
            problem = self._problem(key)
        except BaseException:
            self.close()
            raise
        budget = Budget(as_matrices(weight, allowed), n_kept, ratio, block)
        matrices, support = (solver if problem.energy else magnitude)(problem, budget)
        # Adding turns -0.0 into 0.0, so that equal models have equal hashes.
        weight.form.assign(from_matrices(weight, matrices).to(weight.form.stored.dtype) + 0.0)
        if key == self.keys[-1]:
            self.close()
        return from_matrices(weight, support), problem.relative_error(matrices)

    def dense_problems(self) -> Iterator[tuple[str, Problem]]:
        """Yield each weight's problem while nothing else is pruned, from one pass for all."""
        with closing(
            LayerInputs(self.dense, self.sites, self.batches(), self.can_pause, self.repeated)
        ) as inputs:
            for key in self.keys:
                problem = self._empty_problem(key)
                for rows in inputs.rows(key, inputs.batch_numbers(key)):
                    if rows is not None:
                        problem.add_inputs(rows)
                problem.use_own_outputs()
                yield key, self._checked(key, problem)

    def close(self) -> None:
        for inputs in self._inputs:
            inputs.close()
        self._inputs = ()

    def _empty_problem(self, key: str) -> Problem:
        weight = self.dense_weights[key]
        return Problem(as_matrices(weight, weight.form.value().detach()))

    def _problem(self, key: str) -> Problem:
        if not self._inputs:  # at the start, or after a resume
            own = self.batches()
            # Large images are a good part of the memory, so both models read the same if they can.
            same = [b.mapped(torch.detach) if self._keeps_inputs else b.copy() for b in own]
            self._inputs = tuple(
                LayerInputs(model, self.sites, batches, self.can_pause, self.repeated)
                for model, batches in ((self.model, own), (self.dense, same))
            )
        pruned, dense = self._inputs
        problem, numbers = self._empty_problem(key), dense.batch_numbers(key)
        both = pruned.rows(key, numbers), dense.rows(key, numbers)
        is_routed = holds_experts(self.weights[key].layer)
        for rows, dense_rows in zip(*both, strict=True):
            if rows is not None:
                # A model that routes its samples may send other ones here once it is pruned.
                if dense_rows is None or dense_rows.shape != rows.shape or is_routed:
                    dense_rows = rows
                problem.add(rows, dense_rows)
        return self._checked(key, problem)

    def _checked(self, key: str, problem: Problem) -> Problem:
        if not (math.isfinite(problem.energy) and problem.products.isfinite().all()):
            raise InputError(
                f"The calibration samples give {layer_name(self.weights[key].name)} values that "
                "are NaN or infinite. Look for such values in the data and the weights, or for an "
                "overflow in half precision."
            )
        return problem


class LayerInputs:
    """This collects what each weight of a model multiplies, one weight after another."""

    def __init__(
        self,
        model: nn.Module,
        sites: Mapping[str, str],
        batches: Sequence[Arguments],
        can_pause: bool,
        repeated: Collection[str],
    ) -> None:
        """`sites` has each weight's module, in the order in which the weights will be asked for.
        The `repeated` modules run several times in a pass.
        """
        self.model, self.sites, self.weights = model, sites, prunable(model)
        self._positions = [batch.positions for batch in batches]
        self._repeated, self._batches = repeated, [b.copy() for b in batches] if repeated else []
        self._passes = PausedPasses(model, batches, sites.values(), restarts=not can_pause)
        self._fused = FusedPasses(model)
        self._fused.decide(batches[0])

    def batch_numbers(self, key: str) -> list[int]:
        """Choose the batches that a weight needs. A few fill the rows of a layer with large
        activations, so the others can start at a later layer, where they take less memory.
        """
        # By reversed bits, the first of these are spread evenly over data that may be sorted.
        numbers = sorted(range(len(self._positions)), key=lambda n: f"{n:032b}"[::-1])
        (call,) = self._calls(key, numbers[:1])
        if not (call and call.tensors):
            return sorted(numbers)
        wanted = max(LEAST_VALUES, OVERSAMPLING * self._most_rows(key) * self._values_per_row(key))
        n_batches = math.ceil(wanted / max(1, call.tensors[0].numel()))
        return sorted(numbers[: max(LEAST_BATCHES, n_batches)])

    def rows(self, key: str, numbers: Sequence[int]) -> Iterator[Tensor | None]:
        """Yield the weight's input rows in each of these batches; None where they are not seen."""
        weight, site = self.weights[key], self.model.get_submodule(self.sites[key])
        most = math.ceil(self._most_rows(key) / len(numbers))
        for number, first in zip(numbers, self._calls(key, numbers), strict=True):
            calls = [first] if first else []
            if self.sites[key] in self._repeated:
                calls = self._all_calls(site, number)
            counted = partial(self._positions[number].in_layer, self.sites[key])
            seed, share = derive_seed(key, number), math.ceil(most / max(1, len(calls)))
            with evaluating(site):
                found = [input_rows(weight, site, call, share, seed, counted) for call in calls]
            seen = [rows for rows in found if rows is not None]
            yield torch.cat(seen, 1) if len(seen) > 1 else next(iter(seen), None)

    def _all_calls(self, site: nn.Module, number: int) -> list[Arguments]:
        """Record every call in a pass, since a fit to the first alone may fail on later ones."""
        calls: list[Arguments] = []
        hook = site.register_forward_pre_hook(
            lambda _, *given: calls.append(Arguments(*given).copy()),
            with_kwargs=True,
            prepend=True,
        )
        with hook, evaluating(self.model), unfused_transformers():
            self._batches[number].copy()(self.model)
        return calls

    def close(self) -> None:
        self._passes.close()

    def _calls(self, key: str, numbers: Sequence[int]) -> list[Arguments | None]:
        keys = list(self.sites)
        self._passes.stop_only_at(self.sites[later] for later in keys[keys.index(key) :])
        with self._fused.fusing():
            return self._passes.arguments_at(self.sites[key], numbers)

    def _most_rows(self, key: str) -> int:
        weight = self.weights[key]
        return max(ENOUGH_ROWS, ROWS_PER_INPUT * as_matrices(weight, weight.form.stored).shape[2])

    def _values_per_row(self, key: str) -> int:
        weight = self.weights[key]
        if not isinstance(layer := weight.layer, _ConvNd):
            return weight.n_inputs
        return layer.in_channels * (1 if layer.transposed else math.prod(layer.stride))
