"""What each weight of one model multiplies on the calibration batches, one weight after another."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from models.kernels.choice import FusedPasses
from strategies.pruning.reconstruction.matrices import as_matrices, input_rows
from utilities.calls import Arguments, Inputs, copied, feed
from utilities.data.batch_roles import positions_of
from utilities.metrics.layers import evaluating, prunable, unfused_transformers
from utilities.paused_passes import PausedPasses
from utilities.seeding import derive_seed

# More rows make a layer's sums no better, and an early convolution has millions. A wide layer
# gets ROWS_PER_INPUT for each of its inputs, if that is more.
ENOUGH_ROWS, ROWS_PER_INPUT = 2**16, 32
# The rows are picked among OVERSAMPLING times as many. So that they vary, those come from at least
# LEAST_BATCHES batches with LEAST_VALUES input values in all.
OVERSAMPLING, LEAST_BATCHES, LEAST_VALUES = 2, 16, 2**24


class LayerInputs:
    def __init__(
        self,
        model: nn.Module,
        sites: Mapping[str, str],
        batches: Sequence[Inputs],
        can_pause: bool,
        repeated: Collection[str],
    ) -> None:
        """`sites` has each weight's module, in the order in which the weights will be asked for.
        The `repeated` modules run several times in a pass.
        """
        self.model, self.sites, self.weights = model, sites, prunable(model)
        self._positions = list(map(positions_of, batches))
        self._repeated, self._batches = repeated, list(map(copied, batches)) if repeated else []
        self._passes = PausedPasses(model, batches, sites.values(), restarts=not can_pause)
        self._fused = FusedPasses(model)
        self._fused.decide(batches[0])

    def batch_numbers(self, key: str) -> list[int]:
        """The batches that a weight needs. A few fill the rows of a layer with large activations,
        so the others can start at a later layer, where they take less memory.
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
        """For each of these batches; None where the weight's inputs are not seen."""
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
        """A weight that is fitted to its first call alone may fail on the later ones."""
        calls: list[Arguments] = []
        hook = site.register_forward_pre_hook(
            lambda _, *given: calls.append(Arguments(*given).mapped(torch.clone)),
            with_kwargs=True,
            prepend=True,
        )
        with hook, evaluating(self.model), unfused_transformers():
            feed(self.model, copied(self._batches[number]))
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
