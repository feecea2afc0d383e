"""How a setting is declared: once, with its type, default, meaning and role."""

import ast
import functools
from collections.abc import Collection, Iterable, Mapping
from decimal import Decimal
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self, cast

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    ValidationError,
    create_model,
    model_validator,
)
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from utilities.errors import InputError
from utilities.files import expanded_path
from utilities.names import canonical

LONGEST_ECHO = 120  # characters of a refused value that its message repeats


class Role(StrEnum):
    WEIGHTS = "weights"  # determines the trained model
    METRICS = "metrics"  # changes only what is measured or kept
    OPERATION = "operation"  # paths, tracking, hardware: no part of a run's identity


def setting(
    meaning: str,
    default: Any = ...,
    *,
    role: Role = Role.WEIGHTS,
    neutral: bool = False,
    if_none: Any = ...,
    needs: str | None = None,
    bare: str | None = None,
    **bounds: Any,
) -> Any:
    """Declare a setting. One without a default takes its value from a preset.

    `neutral` marks the default as "this feature is off". The identity omits such a value, as it
    omits None, so a new setting renames no stored run. A neutral default must never change.

    An explicit None normally means "not given"; with `if_none` it means that value.

    `needs` names the setting that turns the feature on; this one is refused without it.

    `bare` is the value of the flag when none follows it.
    """
    traits: dict[str, Any] = {"role": role, "neutral": neutral, "needs": needs, "bare": bare}
    if if_none is not ...:
        traits["if_none"] = if_none
    return Field(default, description=meaning, json_schema_extra=traits, **bounds)


def traits(field: FieldInfo) -> dict[str, Any]:
    return cast(dict[str, Any], field.json_schema_extra)


def one_of(choices: Iterable[str], kind: str) -> BeforeValidator:
    """Accept a name in any letter case, and keep the table's spelling."""
    return BeforeValidator(lambda name: canonical(name, choices, kind))


def some_of(choices: Iterable[str], kind: str) -> AfterValidator:
    """Accept `Names` that are each one of the choices."""
    return AfterValidator(lambda names: tuple(sorted({canonical(n, choices, kind) for n in names})))


def _as_list(value: object) -> object:
    if isinstance(value, str):
        try:
            value = ast.literal_eval(value.strip())
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            raise ValueError("Write a list in brackets, such as [1, 2].") from None
    return value if isinstance(value, list | tuple) else [value]


Numbers = Annotated[tuple[float, ...], BeforeValidator(_as_list)]
WholeNumbers = Annotated[tuple[int, ...], BeforeValidator(_as_list)]


def _as_share(value: object) -> object:
    """`90%` is 0.9. A bare 90 is refused, since a bare 1 could then mean either."""
    text = str(value).strip()
    try:
        number = Decimal(text.removesuffix("%"))  # in floats, 99.9 / 100 is not 0.999
        if text.endswith("%"):
            return float(number / 100)
        if 1 < number <= 100:
            raise ValueError(f"This is a share: write {number / 100} or {number}%.")
    except ArithmeticError:
        pass  # pydantic says what is wrong with it
    return value


def _as_path(value: object) -> object:
    if isinstance(value, str | Path):
        expanded_path(value)
        return str(value)
    return value


Share = Annotated[float, BeforeValidator(_as_share)]
PathText = Annotated[str, BeforeValidator(_as_path)]  # kept as typed, once it is known to expand


def _as_names(value: object) -> object:
    """`[a, b]`, `a,b` and `['a', 'b']` are one list, in whatever order."""
    if isinstance(value, str):
        text = value.strip()
        value = (text[1:-1] if text.startswith("[") and text.endswith("]") else text).split(",")
    if not isinstance(value, list | tuple):
        return value
    if not (names := sorted({str(name).strip(" '\"") for name in value} - {""})):
        raise ValueError("Name at least one, or pass None.")
    return names


def split_pairs(text: str, example: str) -> list[list[str]]:
    """Split `a=b,c=d`, or a mapping as YAML and Python write it."""
    items = text.strip().removeprefix("{").removesuffix("}").split(",")
    pairs = [item.split("=" if "=" in item else ":") for item in items]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"Write pairs, such as {example}.")
    return [[part.strip().strip(" '\"") for part in pair] for pair in pairs]


def _as_factors(value: object) -> object:
    if not isinstance(value, str):
        return value
    pairs = split_pairs(value, "backbone=0.1,head=2")
    if len(factors := dict(pairs)) < len(pairs):
        raise ValueError("A name is given twice.")
    return factors


Names = Annotated[tuple[str, ...], BeforeValidator(_as_names)]
Factors = Annotated[dict[str, NonNegativeFloat], BeforeValidator(_as_factors)]


class Settings(BaseModel):
    """Settings, and groups of them. A field whose type is a `Settings` class is a group: code
    reaches into it, as in `settings.data.batch_size`, while flags, files and hashes stay flat.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)
    title: ClassVar[str] = "run"  # of a group, in the help
    model_fields: ClassVar[dict[str, FieldInfo]]  # flat
    groups: ClassVar[dict[str, type["Settings"]]] = {}

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        cls.model_fields, cls.groups = {}, {}
        for name, field in cls.__pydantic_fields__.items():
            if isinstance(kind := field.annotation, type) and issubclass(kind, Settings):
                cls.groups[name] = kind
            cls.model_fields |= (
                cls.groups[name].model_fields if name in cls.groups else {name: field}
            )

    @classmethod
    def _grouped(cls, values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the values that belong to no group, and those of each group."""
        parts = {
            group: {name: values[name] for name in kind.model_fields if name in values}
            for group, kind in cls.groups.items()
        }
        grouped = {name for part in parts.values() for name in part} - {*cls.__pydantic_fields__}
        return {name: value for name, value in values.items() if name not in grouped}, parts

    @model_validator(mode="before")
    @classmethod
    def _from_flat(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        # A subclass may declare a group's setting again, for another default. Both then hold it.
        grouped = {name for kind in cls.groups.values() for name in kind.model_fields}
        again = {
            n: f.default
            for n, f in cls.__pydantic_fields__.items()
            if n in grouped and not f.is_required()
        }
        own, parts = cls._grouped(again | dict(values))
        return parts | own

    def model_dump(self, *, include: Any = None, exclude: Any = None, **how: Any) -> dict[str, Any]:
        values = super().model_dump(**how)
        for group in self.groups:
            values |= values.pop(group, {})
        wanted = set(values if include is None else include) - set(exclude or ())
        return {name: value for name, value in values.items() if name in wanted}

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        own, parts = self._grouped(update or {})
        groups = {g: getattr(self, g).model_copy(update=part) for g, part in parts.items() if part}
        return super().model_copy(update=groups | own, deep=deep)

    if not TYPE_CHECKING:  # so that a checker still knows each setting's type, and any misspelling

        def __getattr__(self, name: str) -> Any:
            """Find a group's settings and properties by their flat names too."""
            for group, kind in self.groups.items():
                if name in kind.model_fields or (name[0] != "_" and name in vars(kind)):
                    return getattr(getattr(self, group), name)
            return super().__getattr__(name)

    @classmethod
    def create(cls, values: Mapping[str, Any]) -> Self:
        """Validate `values`; the error speaks of flags, not of pydantic."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problems = (_explain(problem, cls.groups) for problem in error.errors())
            raise InputError("\n".join(problems)) from None

    @classmethod
    def parsed(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Return this class's settings among the values, each validated alone. None stays None."""
        parsed = {name: values[name] for name in cls.model_fields if name in values}
        problems = []
        for name in [name for name, value in parsed.items() if value is not None]:
            owner = next((kind for kind in cls.groups.values() if name in kind.model_fields), cls)
            try:
                parsed[name] = getattr(_only(owner, name).create({name: values[name]}), name)
            except InputError as error:
                problems.append(str(error))
        if problems:
            raise InputError("\n".join(problems))
        return parsed

    def is_set(self, name: str) -> bool:
        """Tell whether a setting differs from its declared default."""
        return bool(getattr(self, name) != type(self).model_fields[name].default)

    def without(self, names: Iterable[str]) -> Self:
        """Return a copy with these settings at their declared defaults."""
        return self.model_copy(
            update={name: type(self).model_fields[name].default for name in names}
        )

    @model_validator(mode="after")
    def _check_needs(self) -> Self:
        fields = type(self).model_fields
        for name, field in fields.items():
            needed = traits(field)["needs"]
            if needed in fields and self.is_set(name) and not self.is_set(needed):
                raise ValueError(f"--{name} has no effect without --{needed}.")
        return self

    def identifying(self, *roles: Role) -> dict[str, Any]:
        """Return the values that a hash over settings of these roles covers."""
        values = self.model_dump(mode="json")
        return {
            name: values[name]
            for name, field in type(self).model_fields.items()
            if traits(field)["role"] in roles
            and values[name] is not None
            and (self.is_set(name) or not traits(field)["neutral"])
        }


@functools.cache
def _only(cls: type[Settings], name: str) -> type[Settings]:
    field = cls.model_fields[name]
    fields: Any = {name: (field.annotation, field)}
    return create_model("Only", __base__=Settings, **fields)


def _explain(problem: ErrorDetails, groups: Collection[str]) -> str:
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "It should")
    message = message.partition(", unable to")[0]
    message += "" if message.endswith((".", "?")) else "."
    if not (place := [part for part in problem["loc"] if part not in groups]):
        return message
    flag = f"--{place[0]}"
    if problem["type"] == "missing":
        return f"{flag} is required."
    given = str(problem["input"])
    shown = given if len(given) <= LONGEST_ECHO else f"{given[:LONGEST_ECHO]}..."
    return f"{flag} {shown}: {message}"
