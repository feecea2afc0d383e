"""Forward passes that stop before chosen modules, so that a model can be fitted layer by layer.

Each batch runs once, in a coroutine of its own. So all layers together cost one pass, memory holds
only what those passes still need, and the model's code does not have to be traced.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import nn

from utilities.calls import Arguments
from utilities.modes import evaluating, unfused_transformers


class PausedPasses:
    def __init__(
        self,
        model: nn.Module,
        batches: Iterable[Arguments],
        stops: Iterable[str],
        restarts: bool = False,
    ) -> None:
        """`stops` names the modules. The passes run in evaluation mode, without gradients. With
        `restarts`, a pass never goes on, but runs from its start to each stop.
        """
        self.model, self.stops, self.restarts = model, set(stops), restarts
        self._batches = list(batches)
        self._passes: dict[int, greenlet] = {}
        # For a pass that waits: the module that it waits before, with that module's arguments.
        self._waiting: dict[int, tuple[str, Arguments] | None] = {}

    def arguments_at(
        self, name: str, numbers: Sequence[int] | None = None
    ) -> list[Arguments | None]:
        """Return what this stop is about to be called with in each batch, or None if that pass has
        ended or waits elsewhere. `numbers` picks some batches, and the others stay where they are.
        """
        numbers = range(len(self._batches)) if numbers is None else numbers
        with evaluating(self.model), unfused_transformers(), ExitStack() as hooks:
            for stop in self.stops:
                module, hook = self.model.get_submodule(stop), partial(self._pause, stop)
                hooks.enter_context(
                    module.register_forward_pre_hook(hook, with_kwargs=True, prepend=True)
                )
            for number in numbers:
                self._advance(number)
        return [w[1] if w and w[0] == name else None for w in map(self._waiting.get, numbers)]

    def stop_only_at(self, names: Iterable[str]) -> None:
        """From now on, the passes go through the other modules."""
        self.stops.intersection_update(names)

    def close(self) -> None:
        for one_pass in self._passes.values():
            _end(one_pass)
        self._batches, self._passes, self._waiting = [], {}, {}

    def _advance(self, number: int) -> None:
        if number in self._waiting:
            if (waiting := self._waiting[number]) is None or waiting[0] in self.stops:
                return
            self._waiting[number] = waiting = None  # frees the earlier activations
            if self.restarts:
                _end(self._passes.pop(number))
        if number not in self._passes:
            batch = self._batches[number].copy() if self.restarts else self._batches[number]
            self._passes[number] = greenlet(partial(self._run, batch))
        with _keeping_modes():
            self._waiting[number] = self._passes[number].switch()

    def _run(self, batch: Arguments) -> None:
        batch(self.model)

    def _pause(
        self, name: str, _module: nn.Module, positional: tuple[Any, ...], keywords: dict[str, Any]
    ) -> None:
        if name in self.stops and (one_pass := getcurrent()) in self._passes.values():
            assert one_pass.parent is not None
            with _keeping_modes():
                one_pass.parent.switch((name, Arguments(positional, keywords)))


def can_pause(model: nn.Module, batches: Sequence[Arguments], stops: Sequence[str]) -> bool:
    """Tell whether the first batch reaches the last stop unchanged while the passes take turns. It
    does not if the model keeps an activation in an attribute, which the next pass overwrites.
    """

    def at_the_end(own: Sequence[Arguments], names: Sequence[str]) -> list[torch.Tensor]:
        with closing(PausedPasses(model, map(Arguments.copy, own), names)) as passes:
            for number, name in enumerate(names):
                passes.stop_only_at(names[number:])
                call = passes.arguments_at(name)[0]
        return call.tensors if call else []

    if not stops:
        return True
    return all(map(torch.equal, at_the_end(batches, stops), at_the_end(batches[:1], stops[-1:])))


def _end(one_pass: greenlet) -> None:
    with _keeping_modes():
        one_pass.throw()


@contextmanager
def _keeping_modes() -> Iterator[None]:
    """Coroutines share the thread's gradient mode and autocast, which a model's code may set."""
    has_gradients = torch.is_grad_enabled()
    casts = [
        (k, torch.is_autocast_enabled(k), torch.get_autocast_dtype(k)) for k in ("cpu", "cuda")
    ]
    try:
        yield
    finally:
        torch.set_grad_enabled(has_gradients)
        for kind, is_enabled, dtype in casts:
            torch.set_autocast_enabled(kind, is_enabled)
            torch.set_autocast_dtype(kind, dtype)
