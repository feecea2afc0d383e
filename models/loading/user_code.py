"""The user's own Python code: naming a `FILE.py:FACTORY`, importing and calling it, and hashing it.

A user's file may have a `models` or `utilities` of its own. This module imports no torch.
"""

from __future__ import annotations

import ast
import functools
import importlib
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from pathlib import Path
from types import CellType, CodeType, ModuleType
from typing import TYPE_CHECKING, Any

from utilities.errors import InputError
from utilities.files import expanded_path, hash_value, sha256
from utilities.names import suggestion
from utilities.own_modules import PREFIX, ROOT, TOP_NAMES, for_other_code, resolve, take_out

if TYPE_CHECKING:
    from torch import nn

OUR_NAMES = (*TOP_NAMES, "experiments", "tests")  # what a clone puts on the search path
MODULE_NAME = "prunelab_user_model"
HASH_LENGTH = 12

# What a data factory last returned. A command asks for it while it resolves the settings, and again
# for each run. A job cannot carry it, since a sweep sends its jobs to other processes.
FACTORY_DATA: dict[Hashable, Any] = {}
# The top-level names of the last load. They stay importable, since a compiler may look for them.
_loaded: set[str] = set()
_loaded_from: list[object] = []  # the folders and the files' hashes, at the end of that load


# Factories


def is_from_file(arch: str) -> bool:
    return arch.rpartition(":")[0].lower().endswith(".py")


def canonical_file_name(arch: str, flag: str = "arch") -> str:
    path, factory = _path_and_factory(arch)
    if not path.is_file():
        raise InputError(f"{path} is not there. Pass --{flag} with the file's present place.")
    if not factory.isidentifier():
        raise InputError(f"Name the function or class that builds the model, as in {path}:build.")
    return f"{path.resolve()}:{factory}"


def portable_name(arch: str) -> str:
    """Return an architecture's or a data set's name without the directory of any file."""
    return Path(arch).name if is_from_file(arch) else arch


def identifying_name(arch: str) -> str:
    """Return a name that changes with the content of any file, and not with its place."""
    if not is_from_file(arch):
        return arch
    return f"{portable_name(arch)}@{sha256(_path_and_factory(arch)[0].read_bytes())[:8]}"


def build_from_file(arch: str, input_shape: Sequence[int], n_classes: int, seed: int) -> nn.Module:
    """Build the model. The shape is empty and `n_classes` is 0 if the data does not tell them."""
    from torch import nn

    offered: dict[str, object] = {"input_shape": input_shape} if input_shape else {}
    if n_classes:
        offered |= dict.fromkeys(("num_classes", "n_classes"), n_classes)
    if len(input_shape) == 3:
        offered |= dict.fromkeys(("in_channels", "in_chans"), input_shape[0])
        offered |= dict.fromkeys(("image_size", "img_size"), input_shape[1])
    if not isinstance(model := call_factory(arch, offered, seed), nn.Module):
        raise InputError(f"{arch} returned a {type(model).__name__}, not a torch.nn.Module.")
    return model


def call_factory(name: str, offered: dict[str, object], seed: int) -> object:
    """Call `FILE.py:FACTORY` with those of the offered arguments that it names."""
    from torch import nn

    from utilities.seeding import all_forked, reseed_all

    path, attribute = _path_and_factory(name)
    # A run is found again by what the factory makes, whichever generator that comes from.
    with all_forked(), imported(path, name) as module:
        if not callable(factory := getattr(module, attribute, None)):
            known = [key for key, value in vars(module).items() if callable(value)]
            hint = suggestion(attribute, known)
            raise InputError(f"{module.__file__} has no function or class {attribute}.{hint}")
        if isinstance(factory, nn.Module):
            raise InputError(f"{name} is a model. Name a function or class that builds one.")
        reseed_all(seed)
        return factory(**wanted_arguments(factory, offered, name))


def _path_and_factory(arch: str) -> tuple[Path, str]:
    path, _, factory = arch.rpartition(":")
    return expanded_path(path), factory.strip()


def wanted_arguments(
    factory: Callable[..., object], offered: dict[str, object], arch: str
) -> dict[str, object]:
    signature = inspect.signature(factory)
    for name, parameter in signature.parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if parameter.default is parameter.empty and not is_variadic and name not in offered:
            raise InputError(
                f"{arch} needs the argument {name}. Give it a default; prunelab can pass only "
                f"{', '.join(offered) or 'none'}."
            )
    return {name: value for name, value in offered.items() if name in signature.parameters}


@contextmanager
def forgetting_data() -> Iterator[None]:
    """The next command in this process reads the data anew, since it may have changed."""
    try:
        yield
    finally:
        FACTORY_DATA.clear()


# Importing


@contextmanager
def imported(path: Path, label: str) -> Iterator[ModuleType]:
    """Import a user's file, and let the block call into it.

    Inside the block, the file's neighbours and the working directory can be imported, what is
    printed goes to standard error, and an exception becomes an InputError with the file's line.
    An import statement there may find the user's `models`, so import prunelab's parts before.
    Messages call the file by its `label`, such as `net.py:build`.
    """
    if not path.is_file():
        raise InputError(f"{path} is not there. Name the file at its present place.")
    path = path.resolve()
    with _users_imports(path), running_users_code(label, path):
        yield _import(path)


def home_of(value: object) -> Path:
    """Return the file that defines a function or class, or in a notebook the module's name."""
    module = getattr(value, "__module__", None) or "unknown"
    return Path(getattr(sys.modules.get(module), "__file__", None) or module).resolve()


def _package_root(path: Path) -> Path:
    return next(folder for folder in path.parents if not (folder / "__init__.py").is_file())


def _import(path: Path) -> ModuleType:
    root = _package_root(path)
    if root != path.parent:  # by its full name, so that relative imports work
        return importlib.import_module(".".join(path.relative_to(root).with_suffix("").parts))
    # Each file has a name of its own, the same in every process, so that its classes pickle.
    name = f"{MODULE_NAME}_{sha256(bytes(path))[:8]}"
    specification = importlib.util.spec_from_file_location(name, path)
    if not (specification and specification.loader):
        raise InputError(f"{path} is not a Python file. Its name has to end in .py.")
    module = sys.modules[name] = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


@contextmanager
def _users_imports(path: Path) -> Iterator[None]:
    """Inside the block, `import models` finds the user's if one is near the file, or else ours."""
    places = [_package_root(path), path.parent, Path.cwd().resolve()]
    places = [place for place in dict.fromkeys(places) if place != ROOT]
    if _loaded_from != _sources(places):  # or else the caller's objects keep their classes
        take_out(_loaded)
        _loaded.clear()
    names = _in_an_installation(places) if PREFIX else _in_a_clone(places)
    before, saved = set(sys.modules), sys.dont_write_bytecode
    importlib.invalidate_caches()
    try:
        sys.dont_write_bytecode = True
        with names:
            yield
    finally:
        sys.dont_write_bytecode = saved
        new = [name for name in sys.modules.keys() - before if not name.startswith(MODULE_NAME)]
        _loaded.update(name for name in new if _lies_in(sys.modules[name], places))
        _loaded_from[:] = _sources(places)


def _sources(places: list[Path]) -> list[object]:
    modules = [m for name, m in list(sys.modules.items()) if name.partition(".")[0] in _loaded]
    files = sorted(Path(getattr(module, "__file__", None) or "") for module in modules)
    return [places, *(file.is_file() and sha256(file.read_bytes()) for file in files)]


def _in_a_clone(places: list[Path]) -> AbstractContextManager[None]:
    """prunelab's packages hold the plain names, and give up those that the user has too."""
    theirs = [name for name in OUR_NAMES if _is_in(name, places)]
    if not theirs:
        return for_other_code([*map(str, places), *sys.path], vacated=[], lent=[])
    # A folder without __init__.py would lose to a package of ours anywhere on the path. So the
    # clone leaves the path, and the package `prunelab` has to be imported before it does.
    importlib.import_module("prunelab")
    path = [*map(str, places), *(entry for entry in sys.path if Path(entry).resolve() != ROOT)]
    return for_other_code(path, vacated=theirs, lent=[n for n in TOP_NAMES if n not in theirs])


def _in_an_installation(places: list[Path]) -> AbstractContextManager[None]:
    """The plain names that nobody else has lead to prunelab's packages, as they do in a clone."""
    taken = [name for name in TOP_NAMES if name in sys.modules or importlib.util.find_spec(name)]
    free = [name for name in TOP_NAMES if name not in taken and not _is_in(name, places)]
    return for_other_code([*map(str, places), *sys.path], vacated=[], lent=free)


def _is_in(name: str, places: list[Path]) -> bool:
    return any((place / name).is_dir() or (place / f"{name}.py").is_file() for place in places)


def _lies_in(module: ModuleType, places: list[Path]) -> bool:
    """Tell whether it lies directly in a place, unlike a library in an environment below one."""
    specification = getattr(module, "__spec__", None)
    if specification is None or "." in specification.name:
        return False
    locations = specification.submodule_search_locations or [specification.origin or ""]
    return any(Path(location).parent in places for location in locations)


@contextmanager
def running_users_code(label: str, path: Path) -> Iterator[None]:
    """Print to standard error, and turn an exception into an InputError with its line in `path`."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [frame.lineno for frame in frames if Path(frame.filename) == path]
        where = f" at line {lines[-1]}" if lines else ""
        is_script = isinstance(error, SystemExit)
        hint = ' Keep its script under `if __name__ == "__main__":`.' if is_script else ""
        raise InputError(f"{label} failed{where}: {type(error).__name__}: {error}.{hint}") from None


# Hashing, for the identity of a run. No hash depends on where the code lies.


def hash_of_file(path: Path) -> str:
    """Hash a file, and the user's modules that it imports, directly or not."""
    root = _package_root(path)
    files = [path]
    for file in files:  # grows on the way
        for found in _imported_files(file, {root, path.parent, Path.cwd().resolve()}):
            files += [] if found in files else [found]
    return _hash_of_contents(files)


def hash_of_package(module: str) -> str:
    """Hash all the source in the installed package that holds a module."""
    if (specification := importlib.util.find_spec(module.partition(".")[0])) is None:
        raise ModuleNotFoundError(f"No module named {module!r}")
    if folders := specification.submodule_search_locations:
        return _hash_of_contents([file for f in folders for file in Path(f).rglob("*.py")])
    return _hash_of_contents([Path(str(specification.origin))])


def hash_of_object(value: object) -> str:
    """Hash a function or class from a script or notebook, whose other lines must not count. That
    covers the code, and the values and functions that the code takes from around it.
    """
    home = getattr(value.func if isinstance(value, functools.partial) else value, "__module__", "")
    return hash_value(_described(value, home, ()))[:HASH_LENGTH]


def _hash_of_contents(files: list[Path]) -> str:
    return hash_value(sorted(sha256(file.read_bytes()) for file in files))[:HASH_LENGTH]


def _imported_files(file: Path, folders: set[Path]) -> Iterator[Path]:
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (SyntaxError, ValueError):  # importing the file says so, with the line
        return
    for node in nodes:
        names, places = [], folders
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
            places = set(file.parents[node.level - 1 : node.level]) if node.level else folders
        for parts in (name.split(".") for name in names):
            is_ours = parts[0] in ("prunelab", *TOP_NAMES)
            for place in places - {ROOT} if is_ours else places:
                for stem in (place.joinpath(*parts[: n + 1]) for n in range(len(parts))):
                    yield from filter(Path.is_file, (stem.with_suffix(".py"), stem / "__init__.py"))


def _described(value: Any, home: str, enclosing: tuple[int, ...]) -> object:
    """Describe a value as JSON. The name is enough for what other modules than `home` define."""
    if id(value) in enclosing:
        return "itself"
    if (parts := _parts(value, home)) is not None:
        return [_described(part, home, (*enclosing, id(value))) for part in parts]
    if inspect.ismodule(value):
        return value.__name__
    if hasattr(value, "__array__") and not inspect.isclass(value):
        return resolve("utilities.data.batch:digest_of")(value).hex()
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    return re.sub(r" at 0x\w+", "", repr(value))


def _parts(value: Any, home: str) -> list[Any] | None:
    """Return what a value is made of, or None for one that is not taken apart."""
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, value.co_consts]
    if isinstance(value, Mapping | list | tuple):
        return list(value.items() if isinstance(value, Mapping) else value)
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if isinstance(value, classmethod | staticmethod | property):
        return [value.fget if isinstance(value, property) else value.__func__]
    if callable(value) and not inspect.isfunction(value) and hasattr(value, "__wrapped__"):
        return [value.__wrapped__]
    if not inspect.isclass(value) and hasattr(type(value), "state_dict"):
        return [type(value), value.state_dict()]
    if getattr(value, "__module__", None) != home:
        return None
    if inspect.isclass(value):
        own = {k: v for k, v in vars(value).items() if callable(v) or not k.startswith("_")}
        return [value.__bases__, own]
    if not inspect.isfunction(value):
        return [type(value), getattr(value, "__dict__", None)]
    used = {k: value.__globals__[k] for k in _names_in(value.__code__) if k in value.__globals__}
    cells = [cell.cell_contents for cell in value.__closure__ or () if cell != CellType()]
    return [value.__code__, value.__defaults__, value.__kwdefaults__, cells, used]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
