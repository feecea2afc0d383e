"""Pruning a model's weights in the order in which they run, each fitted to the dense model."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing

import torch
from torch import Tensor, nn

from models.structure.modes import execution_order
from strategies.pruning.reconstruction.layer_inputs import LayerInputs
from strategies.pruning.reconstruction.matrices import as_matrices, from_matrices, site_of
from strategies.pruning.reconstruction.solvers import Budget, Problem, Solver, magnitude
from utilities.calls import Arguments, Inputs, copied
from utilities.data.containers import tensors_in
from utilities.errors import InputError
from utilities.metrics.layers import evaluating, holds_experts, layer_name, prunable
from utilities.metrics.reparametrizations import copy_of
from utilities.paused_passes import can_pause


class Layerwise:
    def __init__(
        self,
        model: nn.Module,
        keys: Iterable[str],
        examples: Sequence[Inputs],
        batches: Callable[[], Sequence[Inputs]],
    ) -> None:
        """`model` is still dense, and `keys` are the weights to prune. Two small `examples` show
        how it runs. Each call of `batches` gives the calibration inputs anew, since a model may
        write to them.
        """
        self.model, self.dense, self.batches = model, copy_of(model), batches
        self.weights, self.dense_weights = prunable(model), prunable(self.dense)
        sites = {key: site_of(model, self.weights[key]) for key in keys}
        n_calls: Counter[nn.Module] = Counter()
        with evaluating(model), ExitStack() as hooks:
            for site in map(model.get_submodule, set(sites.values())):
                hooks.enter_context(
                    site.register_forward_pre_hook(lambda m, _: n_calls.update([m]))
                )
            order = execution_order(model, used := copied(examples[0]), lambda module: True)
        self.repeated = {s for s in sites.values() if n_calls[model.get_submodule(s)] > 1}
        self._keeps_inputs = all(map(torch.equal, _tensors(examples[0]), _tensors(used)))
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
        """Prune the next weight; all before it in `keys` must be done. Returns its mask and the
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
        """Each weight's problem while nothing else is pruned, from one pass for all of them."""
        with closing(
            LayerInputs(self.dense, self.sites, self.batches(), self.can_pause, self.repeated)
        ) as inputs:
            for key in self.keys:
                problem = self._empty_problem(key)
                for rows in inputs.rows(key, inputs.batch_numbers(key)):
                    if rows is not None:
                        problem.add_inputs(rows)
                problem.aim_at_own_outputs()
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
            same = [copied(batch, shares_tensors=self._keeps_inputs) for batch in own]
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


def _tensors(inputs: Inputs) -> list[Tensor]:
    return inputs.tensors if isinstance(inputs, Arguments) else tensors_in(inputs)
