"""How a setting is declared: once, with its type, default, meaning and role."""

import ast
import functools
from collections.abc import Iterable, Mapping
from enum import StrEnum
from typing import Annotated, Any, Self, cast

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic_core import ErrorDetails

from utilities.errors import InputError
from utilities.names import canonical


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
    **bounds: Any,
) -> Any:
    """Declare a setting. One without a default takes its value from a preset.

    `neutral` marks the default as "this feature is off". The identity omits such a value, as it
    omits None, so a new setting renames no stored run. A neutral default must never change.

    An explicit None normally means "not given"; with `if_none` it means that value.
    """
    traits: dict[str, Any] = {"role": role, "neutral": neutral}
    if if_none is not ...:
        traits["if_none"] = if_none
    return Field(default, description=meaning, json_schema_extra=traits, **bounds)


def traits(field: FieldInfo) -> dict[str, Any]:
    return cast(dict[str, Any], field.json_schema_extra)


def one_of(choices: Iterable[str], kind: str) -> BeforeValidator:
    """Accept a name in any letter case, and keep the table's spelling."""

    return BeforeValidator(lambda name: canonical(name, choices, kind))


def _as_list(value: object) -> object:
    if isinstance(value, str):
        try:
            value = ast.literal_eval(value.strip())
        except (ValueError, SyntaxError, TypeError):
            raise ValueError("Write a list in brackets, such as [1, 2].") from None
    return value if isinstance(value, list | tuple) else [value]


Numbers = Annotated[tuple[float, ...], BeforeValidator(_as_list)]
Epochs = Annotated[tuple[int, ...], BeforeValidator(_as_list)]


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def create(cls, values: Mapping[str, Any]) -> Self:
        """Validate `values`; the error speaks of flags, not of pydantic."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InputError("\n".join(map(_explain, error.errors()))) from None

    @classmethod
    def typed(cls, values: Mapping[str, Any], name: str, fallback: Any) -> Any:
        """One validated value, for a default that depends on it."""
        if values.get(name) is None:
            return fallback
        return getattr(_only(cls, name).create({name: values[name]}), name)

    def identifying(self, *roles: Role) -> dict[str, Any]:
        """The values that a hash over settings of these roles covers."""
        values = self.model_dump(mode="json")
        return {
            name: values[name]
            for name, field in type(self).model_fields.items()
            if traits(field)["role"] in roles
            and values[name] is not None
            and not (traits(field)["neutral"] and getattr(self, name) == field.default)
        }


@functools.cache
def _only(cls: type[Settings], name: str) -> type[Settings]:
    field = cls.model_fields[name]
    fields: Any = {name: (field.annotation, field)}
    return create_model("Only", __base__=Settings, **fields)


def _explain(problem: ErrorDetails) -> str:
    message = problem["msg"].removeprefix("Value error, ").replace("Input should", "It should")
    message = message.partition(", unable to")[0]
    message += "" if message.endswith((".", "?")) else "."
    if not problem["loc"]:
        return message
    flag = f"--{problem['loc'][0]}"
    if problem["type"] == "missing":
        return f"{flag} is required."
    return f"{flag} {problem['input']}: {message}"
