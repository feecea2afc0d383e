"""Adding criteria, strategies and data sets from outside, and loading the plugins that do so.

The `register_` functions run while a user's file is imported. An import statement might then find
the user's own `models` or `utilities`, so they have none.
"""

import functools
import inspect
import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, overload

from models.loading.user_code import explaining_errors, imported
from runners.resolve.plugin_checks import check_addition
from runners.resolve.plugin_code import hash_of_file, hash_of_object, hash_of_package
from strategies.pruning.options import CRITERIA
from strategies.registry import PLUGIN_CODE, SCORERS, STRATEGIES
from utilities.data.catalog import DATASET_FACTORIES, DATASETS, OWN
from utilities.errors import InputError
from utilities.files import expanded_path
from utilities.names import suggestion
from utilities.own_modules import resolve

logger = logging.getLogger("prunelab")

F = TypeVar("F", bound=Callable[..., Any])

ENTRY_POINT_GROUP = "prunelab.plugins"
# For each setting that a plugin can add a value to: its table, and the names that are not in it.
TABLES: dict[str, tuple[MutableMapping[str, Any], tuple[str, ...]]] = {
    "strategy": (STRATEGIES, ()),
    "criterion": (SCORERS, CRITERIA),
    "dataset": (DATASET_FACTORIES, (*DATASETS, OWN)),
}


@dataclass(frozen=True)
class Plugin:
    name: str  # a file's absolute path, or the name of an entry point
    code: str  # a hash

    @property
    def is_file(self) -> bool:
        return is_file_name(self.name)


@dataclass(frozen=True)
class Addition:
    setting: str
    name: str
    value: Any
    plugin: Plugin | None  # None for what the calling program registered


additions: dict[tuple[str, str], Addition] = {}  # by setting and name
loaded: list[Plugin] = []
_loading: list[Plugin] = []


@overload
def register_criterion(function: F, name: str | None = None) -> F: ...
@overload
def register_criterion(
    function: str | None = None, name: str | None = None
) -> Callable[[F], F]: ...
def register_criterion(function: Any = None, name: str | None = None) -> Any:
    """Add a value for `--criterion`, which decides what IMP and BIMP remove.

    Args:
        function: It returns a score for each weight, by parameter name. Higher scores stay. It
            gets those of these arguments that it names: `model`, a copy that it may change;
            `weights`, that copy's parameters which need scores; `batches`, a list of training
            batches; `loss`, a function of a model and a batch; `example`, one sample's inputs.
        name: The criterion's name. By default it is the function's.

    Example:
        @prunelab.register_criterion
        def gradient(model, weights, batches, loss):
            for batch in batches:
                loss(model, batch).backward()
            return {name: weight.grad.abs() for name, weight in weights.items()}
    """
    return _registered("criterion", function, name)


@overload
def register_strategy(strategy: F, name: str | None = None) -> F: ...
@overload
def register_strategy(strategy: str | None = None, name: str | None = None) -> Callable[[F], F]: ...
def register_strategy(strategy: Any = None, name: str | None = None) -> Any:
    """Add a value for `--strategy`. The fields of its `settings_class` become flags.

    Args:
        strategy: A subclass of `prunelab.strategies.base.Strategy`.
        name: The strategy's name. By default it is the class's.

    Example:
        @prunelab.register_strategy
        class Clipped(Dense):
            def after_step(self, step):
                for parameter in self.model.parameters():
                    parameter.detach().clamp_(-1, 1)
    """
    return _registered("strategy", strategy, name)


@overload
def register_dataset(factory: F, name: str | None = None) -> F: ...
@overload
def register_dataset(factory: str | None = None, name: str | None = None) -> Callable[[F], F]: ...
def register_dataset(factory: Any = None, name: str | None = None) -> Any:
    """Add a value for `--dataset`.

    Args:
        factory: It returns a dict with `train`, and any of `validation`, `test`, `loss`, `metric`
            and `num_classes`. It gets `data_dir` and `batch_size` if it names them.
        name: The data set's name. By default it is the factory's.

    Example:
        @prunelab.register_dataset
        def readings(data_dir):
            return {"train": TensorDataset(*torch.load(f"{data_dir}/readings.pt"))}
    """
    return _registered("dataset", factory, name)


def is_known(setting: str, name: object) -> bool:
    return str(name).strip().lower() in map(str.lower, _names(setting))


def is_file_name(plugin: str) -> bool:
    return plugin.lower().endswith(".py")


def load(name: str) -> None:
    """Import a plugin's file, or the installed plugin of this name. A second call does nothing."""
    if not is_file_name(name):
        _load_entry_point(_entry_point_named(name))
        return
    path = expanded_path(name).resolve()
    if not path.is_file():
        raise InputError(f"{path} is not there. Pass --plugin with the file's present place.")
    if all(plugin.name != str(path) for plugin in loaded):
        with _loading_of(Plugin(str(path), hash_of_file(path))), imported(path, name):
            pass


def load_installed() -> None:
    """A plugin that cannot be imported costs a warning, since another may have what is wanted."""
    for entry in _entry_points():
        try:
            _load_entry_point(entry)
        except _ImportFailed as error:
            logger.warning("%s", error)


@contextmanager
def temporary() -> Iterator[None]:
    """What the block registers ends with it. Python imports an installed plugin only once, so
    what that adds stays.
    """
    before, loaded_before = dict(additions), list(loaded)
    for addition in before.values():
        _enter(addition)  # hashes it anew, since a variable that it reads may have changed
    try:
        yield
    finally:
        loaded[:] = [plugin for plugin in loaded if plugin in loaded_before or not plugin.is_file]
        for key, addition in list(additions.items()):
            if addition.plugin is None or addition.plugin.is_file:
                _remove(key)
        for addition in before.values():
            _enter(addition)


def name_for(setting: str, value: Callable[..., Any]) -> str:
    """The name of a function or class that was passed as a setting; it is registered if need be."""
    for addition in additions.values():
        if addition.setting == setting and addition.value is value:
            return addition.name
    own = getattr(getattr(value, "func", value), "__name__", type(value).__name__)
    name = re.sub(r"\W", "", own, flags=re.ASCII).lstrip("_0123456789") or "unnamed"
    while is_known(setting, name):
        name = f"own_{name}"
    _registered(setting, value, name)
    return name


def _registered(setting: str, value: Any, name: str | None) -> Any:
    if value is None or isinstance(value, str):  # a decorator with a name
        return functools.partial(_registered, setting, name=value or name)
    name = name or str(getattr(value, "__name__", ""))
    check_addition(setting, name, value)
    addition = Addition(setting, name, value, _loading[-1] if _loading else _installed_with(value))
    for taken in (taken for taken in _names(setting) if taken.lower() == name.lower()):
        earlier = additions.get((setting, taken))
        if earlier is None or not _is_redefinition(earlier, addition):
            owner = (earlier.plugin.name if earlier.plugin else "this program") if earlier else None
            raise InputError(
                f"{owner or 'prunelab'} has a {setting} called {taken} already. Give yours "
                "another name."
            )
        _remove((setting, taken))
    _enter(addition)
    return value


def _is_redefinition(earlier: Addition, later: Addition) -> bool:
    """As when a notebook's cell runs again, or a file is both imported and named as a plugin."""
    if earlier.plugin is not None and earlier.plugin == later.plugin:
        return earlier.value is later.value
    qualified = {getattr(addition.value, "__qualname__", None) for addition in (earlier, later)}
    return len(qualified) == 1 and _home(earlier.value) == _home(later.value)


def _home(value: object) -> Path:
    """The file that defines a function or class; in a notebook, the module's name."""
    module = getattr(value, "__module__", None) or "unknown"
    return Path(getattr(sys.modules.get(module), "__file__", None) or module).resolve()


def _names(setting: str) -> list[str]:
    table, others = TABLES[setting]
    return [*others, *table]


def _enter(addition: Addition) -> None:
    key, value = (addition.setting, addition.name), addition.value
    additions[key] = addition
    PLUGIN_CODE[key] = addition.plugin.code if addition.plugin else hash_of_object(value)
    is_factory = addition.setting == "dataset"
    TABLES[addition.setting][0][addition.name] = _guarded(addition) if is_factory else value


def _remove(key: tuple[str, str]) -> None:
    del additions[key], PLUGIN_CODE[key], TABLES[key[0]][0][key[1]]


def _guarded(dataset: Addition) -> Callable[..., object]:
    """The factory, with its errors and its printing treated as those of a `FILE.py:FACTORY`."""
    label, file = f"--dataset {dataset.name}", _home(dataset.value)

    @functools.wraps(dataset.value)
    def factory(**arguments: object) -> object:
        with explaining_errors(label, file), redirect_stdout(sys.stderr):
            return dataset.value(**arguments)

    return factory


@contextmanager
def _loading_of(plugin: Plugin) -> Iterator[None]:
    _loading.append(plugin)
    try:
        yield
    finally:
        _loading.pop()
    loaded.append(plugin)


class _ImportFailed(InputError):
    """An installed plugin raised an error of its own."""


def _entry_points() -> Iterable[Any]:
    return resolve("importlib.metadata:entry_points")(group=ENTRY_POINT_GROUP)


def _entry_point_named(name: str) -> Any:
    entries = {entry.name: entry for entry in _entry_points()}
    if name not in entries:
        raise InputError(
            f"--plugin {name} is neither a FILE.py nor an installed plugin."
            f"{suggestion(name, entries)}"
        )
    return entries[name]


def _load_entry_point(entry: Any) -> None:
    """It names a module, or a function that registers."""
    if any(plugin.name == entry.name for plugin in loaded):
        return
    try:
        with _loading_of(_plugin_of(entry)), redirect_stdout(sys.stderr):
            if inspect.isfunction(target := entry.load()) and not _is_registered(target):
                target()
    except InputError:
        raise
    except Exception as error:
        raise _ImportFailed(
            f"The installed plugin {entry.name} failed: {type(error).__name__}: {error}. Repair "
            "or uninstall it."
        ) from error


def _is_registered(value: object) -> bool:
    return any(addition.value is value for addition in additions.values())


def _plugin_of(entry: Any) -> Plugin:
    return Plugin(entry.name, hash_of_package(entry.module))


def _installed_with(value: object) -> Plugin | None:
    """A program may import an installed plugin itself, and its runs must get the same names."""
    package = str(getattr(value, "__module__", "")).partition(".")[0]
    entries = () if package == "__main__" else _entry_points()
    return next((_plugin_of(e) for e in entries if e.module.partition(".")[0] == package), None)
