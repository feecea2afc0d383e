"""Command-line flags, generated from the settings."""

import argparse
import re
import typing
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from pydantic.fields import FieldInfo

from utilities.errors import InputError
from utilities.names import suggestion
from utilities.settings.fields import traits

ALIASES = {"run_id": "seed"}


class Parser(argparse.ArgumentParser):
    """Takes `-` for `_` in a flag's name, and raises InputError in place of exiting."""

    def __init__(
        self, prog: str, description: str | None, epilog: str | None = None, add_help: bool = True
    ) -> None:
        super().__init__(
            prog,
            description=description,
            epilog=epilog,
            add_help=add_help,
            allow_abbrev=False,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        # argparse's own pattern takes the value in `--key -1e2` for a flag.
        self._negative_number_matcher = re.compile(r"-\.?\d")
        self._setting_names: list[str] = []

    def add_switch(self, name: str, meaning: str) -> None:
        """Add a flag that is on when bare, and also takes True or False as a sweep writes them."""
        self.add_argument(
            f"--{name}",
            nargs="?",
            const=True,
            default=False,
            type=_switch,
            metavar="BOOL",
            help=meaning,
        )

    def add_any_setting(self, fields: Mapping[str, FieldInfo], program: str) -> None:
        """Accept every setting of a run, and point to their help instead of listing them."""
        self.epilog = f"Any setting of a run is a flag too: see `{program} --strategy NAME --help`."
        self.add_settings(argparse.SUPPRESS, fields)

    def add_settings(self, title: str, fields: Mapping[str, FieldInfo]) -> None:
        group = self.add_argument_group(title)
        for name, field in fields.items():
            aliases = [alias for alias, target in ALIASES.items() if target == name]
            is_switch = field.annotation is bool or bool in typing.get_args(field.annotation)
            alone = "True" if is_switch else (traits(field) or {}).get("bare")
            bare: dict[str, Any] = {"nargs": "?", "const": alone} if alone else {}
            for spelling in (name, *aliases):
                meaning = _help(field) if spelling == name else f"Another name for --{name}."
                group.add_argument(
                    f"--{spelling}",
                    default=argparse.SUPPRESS,
                    metavar="BOOL" if is_switch else "VALUE",
                    help=argparse.SUPPRESS if title == argparse.SUPPRESS else meaning,
                    **bare,
                )
                self._setting_names.append(spelling)

    def read(self, arguments: Sequence[str]) -> tuple[argparse.Namespace, dict[str, Any]]:
        """Return the command's own options, and the settings that were given, still as text."""
        options, unknown = self.parse_known_args([_with_underscores(a) for a in arguments])
        if unknown:
            self._refuse(unknown[0])
        given = {k: v for k, v in vars(options).items() if k in self._setting_names}
        return options, normalise(given, "the command line")

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message[0].upper()}{message[1:]}. See `{self.prog} --help`.")

    def _refuse(self, argument: str) -> NoReturn:
        if not argument.startswith("-"):
            self.error(f"unexpected argument {argument!r}; quote a value that holds spaces")
        flag = argument.partition("=")[0]
        names = [known.lstrip("-") for known in self._option_string_actions]
        raise InputError(
            f"Unknown flag {flag}.{suggestion(flag.lstrip('-'), names, '--')} "
            f"See `{self.prog} --help`."
        )


def normalise(values: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """Give each key its one spelling, and turn the text `None` into None."""
    result: dict[str, Any] = {}
    spellings: dict[str, str] = {}
    for spelling, value in values.items():
        key = spelling.strip().lower().replace("-", "_")
        key = ALIASES.get(key, key)
        if isinstance(value, str) and value.strip().lower() == "none":
            value = None
        if result.get(key) is None:
            result[key], spellings[key] = value, spelling
        elif value is not None and value != result[key]:
            raise InputError(
                f"{spellings[key]} and {spelling} are one setting, and {origin} gives them "
                "different values. Keep one."
            )
    return result


def _with_underscores(argument: str) -> str:
    name, equals, value = argument[2:].partition("=")
    return f"--{name.replace('-', '_')}{equals}{value}" if argument.startswith("--") else argument


def _switch(text: str) -> bool:
    if text.lower() not in ("true", "false", "none"):
        raise argparse.ArgumentTypeError(f"expected True or False, not {text!r}")
    return text.lower() == "true"


def _help(field: FieldInfo) -> str:
    has_default = not field.is_required() and field.default not in (None, ())
    default = f" Default: {field.default}." if has_default else ""
    return f"{field.description}{default}".replace("%", "%%")
