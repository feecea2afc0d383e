"""YAML files of settings.

Every scalar stays text until its setting gives it a type, exactly as on the command line. So
`1e-4` is a number, `"0.9"` is too, and a run called `123e45` is not.
"""

from pathlib import Path
from typing import Any

import yaml

from utilities.errors import InputError

MAX_BYTES = 1_000_000
MAX_VALUES = 100_000  # after aliases are expanded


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
        return _Converter(path).mapping(root)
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


def to_yaml(values: dict[str, Any]) -> str:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


class _Converter:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.n_values = 0

    def value(self, node: yaml.Node) -> Any:
        self.n_values += 1
        if self.n_values > MAX_VALUES:
            raise InputError(f"{self.path} expands to over {MAX_VALUES:,} values, the limit.")
        if isinstance(node, yaml.MappingNode):
            return self.mapping(node)
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item) for item in node.value]
        return None if node.tag.endswith(":null") else node.value

    def mapping(self, node: yaml.MappingNode) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key_node, value_node in node.value:
            place = f"{self.path}, line {key_node.start_mark.line + 1}"
            if not isinstance(key_node, yaml.ScalarNode):
                raise InputError(f"{place}: a key should be a plain name.")
            key, value = key_node.value, self.value(value_node)
            if key in own:
                raise InputError(f"{place}: {key} is given twice. Remove one of them.")
            if key != "<<":
                own[key] = value
            elif isinstance(value, dict):
                merged |= value
            else:
                raise InputError(f"{place}: `<<` takes the alias of one mapping.")
        return merged | own
