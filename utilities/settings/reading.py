"""Reading settings from flags, which are generated from their declarations, and from YAML files.

In both, every value stays text until its setting gives it a type. So in a file `1e-4` is a number,
`"0.9"` is too, and a run called `123e45` is not.
"""

import argparse
import itertools
import re
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import yaml
from pydantic.fields import FieldInfo

from utilities.errors import InputError
from utilities.names import suggestion
from utilities.settings.fields import traits

ALIASES = {"run_id": "seed"}
MAX_BYTES = 1_000_000  # of a YAML file
MAX_VALUES = 100_000  # in it, after its aliases are expanded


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


def read_yaml(path: Path) -> dict[str, Any]:
    """Return the mapping in a file. The line `seed: 3` gives `{"seed": "3"}`."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES:,} bytes, the limit for a YAML file.")
        root = yaml.compose(content, Loader=yaml.SafeLoader)
        if not isinstance(root, yaml.MappingNode):
            raise InputError(f"{path} should hold lines of the form `key: value`.")
        return _converted(root, path, itertools.count())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.YAMLError as error:
        if isinstance(error, yaml.reader.ReaderError):
            raise InputError(_unreadable(path, content, error)) from None
        # Text copied from a web page has them, and the parser then blames another line.
        hint = "\nIt has non-breaking spaces." if "\xa0".encode() in content else ""
        reason = str(error).replace('in "<byte string>",', "at")
        raise InputError(f"{path} is not valid YAML: {reason}{hint}") from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply, or an alias contains itself.") from None


def _unreadable(path: Path, content: bytes, error: yaml.reader.ReaderError) -> str:
    # PyYAML names the encoding that failed, or "unicode" for a character that YAML forbids.
    # UTF-16 without its mark decodes as UTF-8, with a NUL beside its first letter.
    if error.encoding != "unicode" or b"\0" in content[:2]:
        return f"{path} is not UTF-8 text, at position {error.position}. Save it as UTF-8."
    line = content.partition(chr(error.character).encode())[0].count(b"\n") + 1
    return (
        f"{path}, line {line}: YAML forbids the control character U+{error.character:04X}, which "
        "an editor may not show. Delete it, or type the line again."
    )


def _converted(node: yaml.Node, path: Path, n_values: Iterator[int]) -> Any:
    if next(n_values) > MAX_VALUES:
        raise InputError(f"{path} expands to over {MAX_VALUES:,} values, the limit.")
    if isinstance(node, yaml.SequenceNode):
        return [_converted(item, path, n_values) for item in node.value]
    if not isinstance(node, yaml.MappingNode):
        return None if node.tag.endswith(":null") else node.value
    merged: dict[str, Any] = {}
    own: dict[str, Any] = {}
    for key_node, value_node in node.value:
        place = f"{path}, line {key_node.start_mark.line + 1}"
        if not isinstance(key_node, yaml.ScalarNode):
            raise InputError(f"{place}: a key should be a plain name.")
        key, value = key_node.value, _converted(value_node, path, n_values)
        if key in own:
            raise InputError(f"{place}: {key} is given twice. Remove one of them.")
        if key != "<<":
            own[key] = value
        elif isinstance(value, dict):
            merged |= value
        else:
            raise InputError(f"{place}: `<<` takes the alias of one mapping.")
    return merged | own


def to_yaml(values: dict[str, Any]) -> str:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
