"""Grid files: prunelab's own, and the `parameters` of a W&B sweep."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runners.resolve.known_settings import refuse_unknown
from utilities.errors import InputError
from utilities.names import canonical
from utilities.settings.reading import normalise, read_yaml

MAX_RUNS = 100_000
SECTIONS = ("settings", "grid", "cases", "seeds")


@dataclass(frozen=True)
class Point:
    """A point is one combination of a grid's values, still as text, with all its seeds."""

    values: dict[str, Any]
    seeds: list[Any]
    aim: bool = False


def read_grid(path: Path) -> list[Point]:
    document = normalise(read_yaml(path), str(path))
    if "parameters" in document:
        document = _from_wandb(document, path)
    for section in document:
        canonical(section, SECTIONS, f"section of {path}")
    fixed = _settings(document.get("settings"), f"`settings` of {path}")
    shared = _axes(document.get("grid"), f"`grid` of {path}", fixed)
    seeds = _list(document["seeds"], f"`seeds` of {path}") if "seeds" in document else None

    points: list[Point] = []
    n_runs = 0
    for number, case in enumerate(_list(document.get("cases", [{}]), f"`cases` of {path}"), 1):
        place = f"case {number} of {path}"
        case = _mapping(case, place)
        aim = canonical(case.pop("aim", False), ("True", "False"), f"`aim` in {place}") == "True"
        own_grid, linked = case.pop("grid", None), _settings(case, place)
        axes = {key: [value] for key, value in fixed.items()} | shared
        axes |= {key: [value] for key, value in linked.items()} | _axes(own_grid, place, linked)
        if seeds and "seed" in axes:
            raise InputError(f"{path} gives both `seeds` and a `seed`. Keep one.")
        case_seeds = seeds or axes.pop("seed", [None])
        n_runs += math.prod(map(len, axes.values())) * len(case_seeds)
        if n_runs > MAX_RUNS:
            raise InputError(f"{path} expands to over {MAX_RUNS:,} runs, the limit. Split it.")
        for combination in itertools.product(*axes.values()):
            values = normalise(dict(zip(axes, combination, strict=True)), "the grid")
            points.append(Point(values, case_seeds, aim))
    return points


def _mapping(value: object, place: str) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise InputError(f"Expected lines of the form `key: value` in {place}.")
    return normalise(value or {}, place)


def _list(value: object, place: str) -> list[Any]:
    if not isinstance(value, list) or not value:
        raise InputError(f"Expected a list that is not empty, such as [1, 2], for {place}.")
    return value


def _settings(value: object, place: str) -> dict[str, Any]:
    settings = _mapping(value, place)
    refuse_unknown(settings, place)
    settings.pop("plugin", None)  # loaded for the whole grid, before it is read
    return settings


def _axes(value: object, place: str, fixed: Mapping[str, Any]) -> dict[str, list[Any]]:
    axes = {key: _list(v, f"{key} in {place}") for key, v in _settings(value, place).items()}
    if twice := axes.keys() & fixed.keys():
        raise InputError(f"{min(twice)} is both fixed and varied in {place}. Keep one.")
    return axes


def _from_wandb(document: Mapping[str, Any], path: Path) -> dict[str, Any]:
    """Turn a W&B sweep's `parameters` into a grid. Its other keys concern only the agent."""
    if str(document.get("method", "grid")).lower() != "grid":
        raise InputError(f"{path} has `method: {document['method']}`; only a grid can run here.")
    axes = {}
    for key, value in _mapping(document["parameters"], f"`parameters` of {path}").items():
        match _mapping(value, f"{key} in {path}"):
            case {"value": only}:
                axes[key] = [only]
            case {"values": values}:
                axes[key] = values
            case {"min": str(low), "max": str(high), **rest} if (
                low + high
            ).isdecimal() and "q" not in rest:
                axes[key] = list(range(int(low), min(int(high), int(low) + MAX_RUNS) + 1))
            case _:
                raise InputError(
                    f"{key} in {path} needs `value`, `values`, or whole `min` and `max`."
                )
    return {"grid": axes}
