"""What each weight of one model multiplies on the calibration batches, one weight after another."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd

from strategies.pruning.reconstruction.matrices import as_matrices, input_rows
from utilities.calls import Arguments, Inputs
from utilities.data.batch_roles import positions_of
from utilities.metrics.layers import evaluating, prunable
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
        self, model: nn.Module, sites: Mapping[str, str], batches: Sequence[Inputs], can_pause: bool
    ) -> None:
        """`sites` has each weight's module, in the order in which the weights will be asked for."""
        self.model, self.sites, self.weights = model, sites, prunable(model)
        self._positions = list(map(positions_of, batches))
        self._passes = PausedPasses(model, batches, sites.values(), restarts=not can_pause)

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
        for number, call in zip(numbers, self._calls(key, numbers), strict=True):
            counted = partial(self._positions[number].in_layer, self.sites[key])
            with evaluating(site):
                seed = derive_seed(key, number)
                rows = None if call is None else input_rows(weight, site, call, most, seed, counted)
            yield rows

    def close(self) -> None:
        self._passes.close()

    def _calls(self, key: str, numbers: Sequence[int]) -> list[Arguments | None]:
        keys = list(self.sites)
        self._passes.stop_only_at(self.sites[later] for later in keys[keys.index(key) :])
        return self._passes.arguments_at(self.sites[key], numbers)

    def _most_rows(self, key: str) -> int:
        weight = self.weights[key]
        return max(ENOUGH_ROWS, ROWS_PER_INPUT * as_matrices(weight, weight.form.stored).shape[2])

    def _values_per_row(self, key: str) -> int:
        weight = self.weights[key]
        if not isinstance(layer := weight.layer, _ConvNd):
            return weight.n_inputs
        return layer.in_channels * (1 if layer.transposed else math.prod(layer.stride))
