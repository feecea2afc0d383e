"""Running averages of a model's weights, which would remember the weights that were pruned."""

import functools
from collections.abc import Iterable
from weakref import WeakKeyDictionary, WeakSet

from torch import nn
from torch.optim.swa_utils import AveragedModel

from strategies.pruning.held_zeros import HeldZeros
from utilities.errors import InputError
from utilities.metrics.layers import prunable


class Averages:
    """Gives averages the zeros of a model. A weight that is 0 in both then stays so."""

    def __init__(self, zeros: HeldZeros, given: Iterable[nn.Module]) -> None:
        self.zeros = zeros
        # Each average has its parameters' places by the key of the weight that they follow.
        self.places = WeakKeyDictionary[nn.Module, dict[str, int]]()
        shapes = [parameter.shape for parameter in zeros.model.parameters()]
        for average in given:
            is_module = isinstance(average, nn.Module)
            if not is_module or [parameter.shape for parameter in average.parameters()] != shapes:
                raise InputError("Each of averages must be a module with the model's parameters.")
            self.places[average] = self._places_in(zeros.model)
        AveragedModel.update_parameters = _reporting_update  # type: ignore[method-assign]
        _watching.add(self)

    def add(self, average: nn.Module, source: nn.Module) -> None:
        """`source` is what it averages: the model, a part of it, or a module around it."""
        if average not in self.places and (places := self._places_in(source)):
            self.places[average] = places
            self.zero()

    def zero(self) -> None:
        kept = self.zeros.state_dict() if self.places else {}
        for average, places in self.places.items():
            forms = {id(w.form.stored): w.form for w in prunable(average).values()}
            parameters = list(average.parameters())
            for key in places.keys() & kept.keys():
                twin = parameters[places[key]]
                forms[id(twin)].zero(~kept[key].to(twin.device))

    def finish(self) -> None:
        self.zero()
        _watching.discard(self)
        if not _watching:
            AveragedModel.update_parameters = _UPDATE  # type: ignore[method-assign]

    def _places_in(self, source: nn.Module) -> dict[str, int]:
        keys = {id(weight): key for key, weight in self.zeros.weights.items()}
        return {keys[id(p)]: n for n, p in enumerate(source.parameters()) if id(p) in keys}


_watching = WeakSet[Averages]()
_UPDATE = AveragedModel.update_parameters


@functools.wraps(_UPDATE)
def _reporting_update(self: AveragedModel, model: nn.Module) -> None:
    """An AveragedModel has no hook, and only its update shows which model it follows."""
    _UPDATE(self, model)
    for averages in list(_watching):
        averages.add(self, model)
