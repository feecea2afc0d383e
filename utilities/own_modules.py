"""Importing prunelab's own modules by name.

The source calls a module `models.registry`. That is its name in a clone. The wheel's build
rewrites the import statements to `prunelab.models.registry`, and leaves strings as they are, so
a module that is named in a string is imported through `import_own` or `resolve`.
"""

import sys
from collections import UserDict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

ROOT = Path(__file__).resolve().parents[1]  # holds main.py and the source folders
SOURCE_FOLDERS = ("runners", "strategies", "models", "utilities")
TOP_NAMES = ("main", *SOURCE_FOLDERS)
PREFIX = __name__.removesuffix("utilities.own_modules")  # "prunelab." when installed

T = TypeVar("T")

_swaps: list[Callable[[], None]] = []  # one for each open `for_other_code`, the innermost last


def import_own(name: str) -> ModuleType:
    """Import a module by the name that the source uses for it, as `import_own("models.mnist")`."""
    if not _swaps:
        return import_module(PREFIX + name if name.partition(".")[0] in TOP_NAMES else name)
    swap = _swaps.pop()
    swap()
    try:
        return import_own(name)
    finally:
        swap()
        _swaps.append(swap)


def resolve(place: str) -> Any:
    """Import the object at `module:name`, as `resolve("strategies.dense:Dense")`."""
    module, _, name = place.partition(":")
    return attrgetter(name)(import_own(module))


def deferred(place: str, **fixed: Any) -> Callable[..., Any]:
    """Do what `functools.partial` does, for a function or class that is not imported yet."""
    return lambda *arguments, **options: resolve(place)(*arguments, **(fixed | options))


class DeferredTable(UserDict[str, T]):
    """A dict whose keys are known at once. A `module:name` value is imported when it is read."""

    def __init__(self, entries: Mapping[str, Any]) -> None:
        self.data: dict[str, Any] = dict(entries)

    def __getitem__(self, key: str) -> T:
        entry = self.data[key]
        return resolve(entry) if isinstance(entry, str) else entry


def take_out(top_names: Collection[str]) -> dict[str, ModuleType]:
    """Remove these packages, with their submodules, from `sys.modules`, and return them."""
    names = [name for name in list(sys.modules) if name.partition(".")[0] in top_names]
    return {name: sys.modules.pop(name) for name in names}


@dataclass(eq=False)
class Aliases(MetaPathFinder, Loader):
    """An import hook that offers the modules below `top_names` as `prefix` + their name too."""

    prefix: str
    top_names: Collection[str]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        top_name = name.removeprefix(self.prefix).partition(".")[0]
        is_alias = name.startswith(self.prefix) and top_name in self.top_names
        return ModuleSpec(name, self) if is_alias else None

    def exec_module(self, module: ModuleType) -> None:
        own_name = module.__name__.removeprefix(self.prefix)
        try:
            # An import returns whatever `sys.modules` holds afterwards: here, the one real module.
            sys.modules[module.__name__] = import_own(own_name)
        except ModuleNotFoundError as error:
            if error.name == PREFIX + own_name:  # `from package import name` checks this attribute
                error.name = module.__name__
            raise


@contextmanager
def for_other_code(path: list[str], vacated: Sequence[str], lent: Sequence[str]) -> Iterator[None]:
    """Arrange the imports for code that is not prunelab's. `import_own` still works in the block.

    Args:
        path: The search path.
        vacated: Top-level names that prunelab gives up, so that the other code finds its own.
        lent: Plain top-level names under which the other code finds prunelab's modules.
    """
    modules: dict[str, ModuleType] = {}
    aliases = Aliases("", lent)

    def swap() -> None:
        """Exchange the modules and the search path in force for those that were put aside."""
        nonlocal modules, path
        in_force = take_out([*vacated, *lent]), sys.path[:]
        sys.modules.update(modules)
        sys.path[:] = path
        modules, path = in_force
        if aliases in sys.meta_path:
            sys.meta_path.remove(aliases)
        else:
            sys.meta_path.insert(0, aliases)

    swap()
    _swaps.append(swap)
    try:
        yield
    finally:
        _swaps.pop()()
