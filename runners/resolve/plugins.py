"""Adding criteria, strategies and data sets from outside, and loading the plugins that do so.

Plugins load before the settings are read, since they may add some. The `register_` functions run
while a user's file is imported, when an import statement might find the user's own `models` or
`utilities`. So they and their helpers import through `resolve`.
"""

import argparse
import functools
import inspect
import logging
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, overload

from models.loading.user_code import (
    hash_of_file,
    hash_of_object,
    hash_of_package,
    home_of,
    imported,
    wanted_arguments,
)
from strategies.pruning.options import CRITERIA
from strategies.registry import PLUGIN_CODE, SCORERS, STRATEGIES
from utilities.data.catalog import DATASET_FACTORIES, DATASETS, OWN
from utilities.errors import InputError
from utilities.files import expanded_path
from utilities.names import suggestion
from utilities.own_modules import resolve
from utilities.settings.reading import normalise, read_yaml
from utilities.store import CONFIG, Run

logger = logging.getLogger("prunelab")

F = TypeVar("F", bound=Callable[..., Any])

ENTRY_POINT_GROUP = "prunelab.plugins"
# For each setting that a plugin can add a value to: its table, and the names that are not in it.
TABLES: dict[str, tuple[MutableMapping[str, Any], tuple[str, ...]]] = {
    "strategy": (STRATEGIES, ()),
    "criterion": (SCORERS, CRITERIA),
    "dataset": (DATASET_FACTORIES, (*DATASETS, OWN)),
}
# The settings whose value a plugin may have added, each with the table that the value is in.
NAMING = {"strategy": "strategy", "use_pretrained": "strategy"} | {k: k for k in TABLES}
CRITERION_ARGUMENTS = ("model", "weights", "batches", "loss", "example")
# The commands' own flags, which a strategy's setting cannot be called.
COMMAND_FLAGS = (
    *("help", "config", "force", "json", "verbose", "run_id", "tolerance", "max_trials", "aim"),
    *("grid", "jobs", "executor", "slurm", "report", "select", "retrain_stale", "dry_run"),
)


@dataclass(frozen=True)
class Plugin:
    name: str  # a file's absolute path, or the name of an entry point
    code: str  # a hash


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


# Registering


def _registered(setting: str, value: Any, name: str | None) -> Any:
    if value is None or isinstance(value, str):  # a decorator with a name
        return functools.partial(_registered, setting, name=value or name)
    name = name or str(getattr(value, "__name__", ""))
    _check_addition(setting, name, value)
    addition = Addition(setting, name, value, _loading[-1] if _loading else _installed_with(value))
    if taken := _known_as(setting, name):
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
    """Tell whether the same thing is registered again, as when a notebook's cell reruns, or a file
    is both imported and named as a plugin.
    """
    if earlier.plugin is not None and earlier.plugin == later.plugin:
        return earlier.value is later.value
    qualified = {getattr(addition.value, "__qualname__", None) for addition in (earlier, later)}
    return len(qualified) == 1 and home_of(earlier.value) == home_of(later.value)


def _known_as(setting: str, name: object) -> str | None:
    """Return the setting's choice that has this name in any letter case, if there is one."""
    table, others = TABLES[setting]
    return {choice.lower(): choice for choice in (*others, *table)}.get(str(name).strip().lower())


def _enter(addition: Addition) -> None:
    key, value = (addition.setting, addition.name), addition.value
    additions[key] = addition
    PLUGIN_CODE[key] = addition.plugin.code if addition.plugin else hash_of_object(value)
    TABLES[addition.setting][0][addition.name] = value


def _remove(key: tuple[str, str]) -> None:
    del additions[key], PLUGIN_CODE[key], TABLES[key[0]][0][key[1]]


def _check_addition(setting: str, name: str, value: Any) -> None:
    """Refuse a name or a value that cannot become a choice for this setting."""
    if not re.fullmatch(r"[A-Za-z][\w-]*", str(name), re.ASCII) or name.lower() == "none":
        raise InputError(
            f"{name!r} cannot name a {setting}. Pass a name of letters, digits, _ and -, as in "
            f'register_{setting}(..., name="mine").'
        )
    if not callable(value):
        raise InputError(f"The {setting} {name} is of type {type(value).__name__}, not a function.")
    if setting != "strategy":
        offered = CRITERION_ARGUMENTS if setting == "criterion" else ("data_dir", "batch_size")
        wanted_arguments(value, dict.fromkeys(offered), f"The {setting} {name}")
        return
    if not (inspect.isclass(value) and issubclass(value, resolve("strategies.base:Strategy"))):
        raise InputError(f"{name} has to be a subclass of prunelab.strategies.base.Strategy.")
    if inspect.isabstract(value) or not hasattr(value, "settings_class"):
        raise InputError(f"The strategy {name} needs a settings_class and a method `stage`.")
    strategy: Any = value
    for key, field in strategy.settings_class.model_fields.items():
        if "role" not in (field.json_schema_extra or ()):
            raise InputError(
                f'Declare {name}\'s {key} as prunelab.setting("Its meaning.", DEFAULT).'
            )
        if key in COMMAND_FLAGS or key != key.lower():
            raise InputError(
                f"{name} cannot have the setting {key}. Choose a name in lower case that is no "
                "flag of a command."
            )


def _name_for(setting: str, value: Callable[..., Any]) -> str:
    """Name a function or class that was passed as a setting, and register it if need be."""
    for addition in additions.values():
        if addition.setting == setting and addition.value is value:
            return addition.name
    own = getattr(getattr(value, "func", value), "__name__", type(value).__name__)
    name = re.sub(r"\W", "", own, flags=re.ASCII).lstrip("_0123456789") or "unnamed"
    while _known_as(setting, name):
        name = f"own_{name}"
    _registered(setting, value, name)
    return name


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
        loaded[:] = [p for p in loaded if p in loaded_before or not _is_file(p.name)]
        for key, addition in list(additions.items()):
            if addition.plugin is None or _is_file(addition.plugin.name):
                _remove(key)
        for addition in before.values():
            _enter(addition)


# Loading


def load(name: str) -> None:
    """Import a plugin's file, or the installed plugin of this name. A second call does nothing."""
    if not _is_file(name):
        entries = {entry.name: entry for entry in _entry_points()}
        if name not in entries:
            raise InputError(
                f"--plugin {name} is neither a FILE.py nor an installed plugin."
                f"{suggestion(name, entries)}"
            )
        _load_entry_point(entries[name])
        return
    path = expanded_path(name).resolve()
    if not path.is_file():
        raise InputError(f"{path} is not there. Pass --plugin with the file's present place.")
    if all(plugin.name != str(path) for plugin in loaded):
        with _loading_of(Plugin(str(path), hash_of_file(path))), imported(path, name):
            pass


def _is_file(plugin: str) -> bool:
    return plugin.lower().endswith(".py")


def _load_installed() -> None:
    """Load all installed plugins. One that fails only warns, since another may be wanted."""
    for entry in _entry_points():
        try:
            _load_entry_point(entry)
        except _ImportFailed as error:
            logger.warning("%s", error)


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


def _load_entry_point(entry: Any) -> None:
    """An entry point names a module, or a function that registers."""
    if any(plugin.name == entry.name for plugin in loaded):
        return
    try:
        with _loading_of(_plugin_of(entry)), redirect_stdout(sys.stderr):
            target = entry.load()
            is_registered = any(addition.value is target for addition in additions.values())
            if inspect.isfunction(target) and not is_registered:
                target()
    except InputError:
        raise
    except Exception as error:
        raise _ImportFailed(
            f"The installed plugin {entry.name} failed: {type(error).__name__}: {error}. Repair "
            "or uninstall it."
        ) from error


def _plugin_of(entry: Any) -> Plugin:
    return Plugin(entry.name, hash_of_package(entry.module))


def _installed_with(value: object) -> Plugin | None:
    """Find the installed plugin that a value comes from. A program may import one itself, and its
    runs must get the same names.
    """
    package = str(getattr(value, "__module__", "")).partition(".")[0]
    entries = () if package == "__main__" else _entry_points()
    return next((_plugin_of(e) for e in entries if e.module.partition(".")[0] == package), None)


# Finding out which plugins a command, a call or a stored run needs


@contextmanager
def for_command_line(arguments: Sequence[str], takes_grid: bool = False) -> Iterator[None]:
    """Load, for the block, the plugins that the flags and their files ask for."""
    flags, positional = _skimmed(arguments)
    with temporary():
        if takes_grid and positional and expanded_path(positional[0]).is_file():
            grid = read_yaml(expanded_path(positional[0]))
            files = flags.get("plugin") or list(_all_under("plugin", grid))
            names = {key: flags.get(key) or list(_all_under(key, grid)) for key in NAMING}
            _load_for(names | {"plugin": files})
        else:
            _load_for(flags | {"config": flags.get("config", [None])[-1]})
        yield


def for_call(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Load what a call asks for, and return its keywords with names for functions and classes."""
    _load_for(keywords)
    passed = {key: value for key, value in keywords.items() if key in NAMING and callable(value)}
    names = {key: _name_for(NAMING[key], value) for key, value in passed.items()}
    return {key: value for key, value in keywords.items() if key != "plugin"} | names


def _load_for(given: Mapping[str, Any]) -> None:
    """Load what these typed settings and any `config` file ask for. A value may be a list."""
    values, run = dict(given), None
    if configs := _texts(given.get("config")):
        file = expanded_path(configs[-1])
        from_file = normalise(read_yaml(file), configs[-1])
        if file.name == CONFIG and Run(file.parent).started:
            run = Run(file.parent)
            from_file.pop("plugin", None)  # the run named it, and not the user
        values = from_file | values
    for text in _texts(values.get("plugin")):
        for name in _listed(text):
            load(name)
    if run:
        load_for_run(run, values)
    elif _unknown(values):
        _load_installed()


def load_for_run(run: Run, values: Mapping[str, Any]) -> None:
    """Load what adds these values of a run's settings, but no file that the user has not named."""
    if not _unknown(values):
        return
    from runners.resolve.trust import is_named_plugin  # it imports NumPy

    recorded = _texts(run.config().get("plugin"))
    for file in filter(_is_file, recorded):
        if _unknown(values) and is_named_plugin(file):
            load(file)
    if _unknown(values):
        _load_installed()
    for key, name in _unknown(values):
        absent = [p for p in recorded if all(p != plugin.name for plugin in loaded)]
        raise InputError(f"{run.name} has --{key} {name}, {_how_to_get(absent)}")


def used_by(values: Mapping[str, Any]) -> list[str]:
    """List the plugins that these resolved settings take something from."""
    found = (additions.get((table, values.get(key, ""))) for key, table in NAMING.items())
    return sorted({addition.plugin.name for addition in found if addition and addition.plugin})


def _how_to_get(absent: Sequence[str]) -> str:
    if not absent:
        return "which no plugin adds now. Pass --plugin with a file that registers it."
    if not _is_file(absent[0]):
        return f"from the plugin {absent[0]}, which is not installed. Install it."
    if not Path(absent[0]).is_file():
        return f"from {absent[0]}, which is not there. Pass --plugin with the file's present place."
    flags = " ".join(f"--plugin {file}" for file in absent)
    return f"from a file that you have not named before. If you trust its code, pass {flags}."


def _unknown(values: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [
        (key, name)
        for key, table in NAMING.items()
        for name in _texts(values.get(key))
        if not _known_as(table, name) and ".py" not in name.lower()
    ]


def _texts(value: object) -> list[str]:
    """List the strings and paths in a value, however it is nested, without the text `None`."""
    if isinstance(value, Mapping):  # a parameter of a W&B sweep
        return _texts([value.get("value"), value.get("values")])
    if isinstance(value, list | tuple):
        return [text for part in value for text in _texts(part)]
    text = str(value) if isinstance(value, str | os.PathLike) else "None"
    return [] if text.strip().lower() == "none" else [text]


def _listed(text: str) -> list[str]:
    """Split `a.py,b.py` or `[a.py, b.py]` into plugins, unless a file has that very name."""
    if expanded_path(text).is_file():
        return [text]
    return [part.strip(" '\"") for part in text.strip(" []").split(",") if part.strip(" '\"")]


def _all_under(key: str, document: object) -> Iterator[object]:
    """Yield the values of a key, wherever in a grid it stands."""
    parts: Iterable[object] = document if isinstance(document, list) else ()
    if isinstance(document, dict):
        yield from (value for name, value in document.items() if _as_key(name) == key)
        parts = document.values()
    for part in parts:
        yield from _all_under(key, part)


def _skimmed(arguments: Sequence[str]) -> tuple[dict[str, list[Any]], list[str]]:
    """Return all values of each flag, known or not, and the arguments that belong to no flag."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    flags = {argument.partition("=")[0] for argument in arguments if argument.startswith("--")}
    for flag in (flag for flag in flags if flag.strip("-")):
        parser.add_argument(
            flag, dest=_as_key(flag[2:]), nargs="?", action="append", default=argparse.SUPPRESS
        )
    found, rest = parser.parse_known_args(arguments)
    return vars(found), [argument for argument in rest if not argument.startswith("-")]


def _as_key(name: str) -> str:
    return name.strip().lower().replace("-", "_")
