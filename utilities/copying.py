"""A deep copy of a model in which no function still refers to the original.

`copy.deepcopy` shares functions. So a copy of a model whose `forward` was wrapped on the instance,
or whose hook closes over a layer, would go on computing with the original's weights.
"""

import copy
import weakref
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

from torch import Tensor, nn

SHARING = (FunctionType, MethodType, partial, weakref.ref, tuple)  # these may be or hold a function


def copy_of(model: nn.Module, shared: tuple[Tensor, ...] = ()) -> nn.Module:
    """Copy all of a model but the `shared` tensors."""
    memo: dict[int, Any] = {id(tensor): tensor for tensor in shared}
    # `copy.deepcopy` refuses the computed weights that a pass leaves in a layer's attributes.
    for layer in model.modules():
        for held in vars(layer).values():
            for tensor in held if isinstance(held, list) else [held]:
                if isinstance(tensor, Tensor) and not tensor.is_leaf:
                    memo[id(tensor)] = tensor.detach().clone()
    twin = copy.deepcopy(model, memo)
    copies = [made for key, made in memo.items() if key != id(memo)]
    redirect = _Redirection(memo)
    for made in copies:
        entries = made if isinstance(made, dict | list) else getattr(made, "__dict__", None)
        if isinstance(entries, dict | list) and not isinstance(made, Tensor):
            pairs = entries.items() if isinstance(entries, dict) else enumerate(entries)
            for key, value in list(pairs):
                if isinstance(value, SHARING) and (new := redirect(value)) is not value:
                    entries[key] = new
    return twin


class _Redirection:
    """Rebuilds a value that refers to any of the originals, so that it refers to their copies."""

    def __init__(self, memo: dict[int, Any]) -> None:
        self.memo = memo
        self.seen: dict[int, tuple[Any, Any]] = {}  # keeping a value alive keeps its id unique

    def __call__(self, value: Any) -> Any:
        if isinstance(value, nn.Module | Tensor):
            return self.memo.get(id(value), value)
        if id(value) not in self.seen:
            self.seen[id(value)] = value, value  # a function may refer to itself
            self.seen[id(value)] = value, self._rebuilt(value)
        return self.seen[id(value)][1]

    def _rebuilt(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            return self._function(value)
        if isinstance(value, MethodType) and (new := self._changed(value.__func__, value.__self__)):
            return MethodType(*new)
        if type(value) is partial and (
            new := self._changed(value.func, value.args, value.keywords)
        ):
            rebuilt = partial(new[0], *new[1], **new[2])
            vars(rebuilt).update(self(vars(value)))
            return rebuilt
        if isinstance(value, weakref.ref) and isinstance(value(), nn.Module | Tensor):
            return weakref.ref(self(value()))
        if type(value) in (list, tuple) and (new := self._changed(*value)):
            return type(value)(new)
        if type(value) is dict and (new := self._changed(*value.values())):
            return dict(zip(value, new, strict=True))
        return value

    def _changed(self, *parts: Any) -> list[Any] | None:
        new = list(map(self, parts))
        return new if any(a is not b for a, b in zip(new, parts, strict=True)) else None

    def _function(self, function: FunctionType) -> Any:
        if inner := getattr(function, "_torchdynamo_orig_callable", None):
            # What `torch.compile` has made of it belongs to the original.
            return function if self(inner) is inner else self(inner)
        code, scope, cells = function.__code__, function.__globals__, function.__closure__ or ()
        named = {name: scope[name] for name in _names_in(code) if name in scope}
        named = {name: value for name, value in named.items() if not _is_imported(value, scope)}
        held = {
            number: cell.cell_contents for number, cell in enumerate(cells) if cell != CellType()
        }
        new = self._changed(named, held, function.__defaults__, function.__kwdefaults__)
        if new is None:
            return function
        closure = tuple(
            cell if new[1].get(number) is held.get(number) else CellType(new[1][number])
            for number, cell in enumerate(cells)
        )
        scope = scope if new[0] is named else scope | new[0]
        rebuilt = FunctionType(code, scope, function.__name__, new[2], closure)
        rebuilt.__kwdefaults__ = new[3]
        vars(rebuilt).update(self(vars(function)))
        return rebuilt


def _is_imported(value: Any, scope: dict[str, Any]) -> bool:
    """Following the plain functions of other modules would lead through whole libraries."""
    is_plain = isinstance(value, FunctionType) and not value.__closure__
    return is_plain and value.__globals__ is not scope


def _names_in(code: CodeType) -> set[str]:
    inner = (_names_in(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return set(code.co_names).union(*inner)
