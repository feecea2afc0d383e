"""A snapshot is a flat mapping from dotted keys, such as `val.loss`, to measurements."""

from collections.abc import Mapping
from typing import Any

Snapshot = dict[str, Any]


def prefixed(prefix: str, snapshot: Mapping[str, Any]) -> Snapshot:
    return {f"{prefix}.{key}" if prefix else key: value for key, value in snapshot.items()}


def nested(snapshot: Mapping[str, Any]) -> dict[str, Any]:
    """Split the keys at their dots. A value that is a mapping, as of layer names, stays whole."""
    result: dict[str, Any] = {}
    for key, value in snapshot.items():
        *groups, name = key.split(".")
        place = result
        for group in groups:
            place = place.setdefault(group, {})
        place[name] = value
    return result


def flattened(summary: Mapping[str, Any]) -> Snapshot:
    """The inverse of `nested` for one snapshot of a result."""
    result: Snapshot = {}
    for key, value in summary.items():
        is_group = isinstance(value, dict) and not key.startswith("layer_")
        result |= prefixed(key, flattened(value)) if is_group else {key: value}
    return result


def lookup(line: Mapping[str, Any], key: str) -> Any:
    """A value of a line of `metrics.jsonl`, whatever prefix its stage gives the keys."""
    return next(
        (line[name] for p in ("", "pruned.", "finetune.") if (name := p + key) in line), None
    )


def is_timing(key: str) -> bool:
    """Timings are the only measurements that do not repeat."""
    return key.endswith(("ips_throughput", "_time"))
