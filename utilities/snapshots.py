"""A snapshot is a flat mapping from dotted keys, such as `val.loss`, to measurements."""

import logging
import math
from collections.abc import Mapping
from typing import Any

logger = logging.getLogger("prunelab")

Snapshot = dict[str, Any]

# Validation accuracy is suspect if its lead over test accuracy is this many standard errors,
LEAST_STANDARD_ERRORS = 3.0
# and its error rate is at most this share of the test set's: honest splits differ a little too.
MOST_ERROR_RATIO = 0.75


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
    """Undo `nested` for one snapshot of a result."""
    result: Snapshot = {}
    for key, value in summary.items():
        is_group = isinstance(value, dict) and not key.startswith("layer_")
        result |= prefixed(key, flattened(value)) if is_group else {key: value}
    return result


def lookup(line: Mapping[str, Any], key: str) -> Any:
    """Read a value from a line of `metrics.jsonl`, whatever prefix its stage gives the keys."""
    return next(
        (line[name] for p in ("", "pruned.", "finetune.") if (name := p + key) in line), None
    )


def is_timing(key: str) -> bool:
    """Timings are the only measurements that do not repeat."""
    return key.endswith(("ips_throughput", "_time"))


def has_seen_validation(scores: Mapping[str, Any]) -> bool:
    """Tell by a z-test on a nested snapshot whether a model trained on the validation split."""
    splits = [scores.get(name, {}) for name in ("val", "test")]
    if not all(split.get("n_samples") and "accuracy" in split for split in splits):
        return False
    (n_val, val_error), (n_test, test_error) = ((s["n_samples"], 1 - s["accuracy"]) for s in splits)
    pooled = (n_val * val_error + n_test * test_error) / (n_val + n_test)
    standard_error = math.sqrt(pooled * (1 - pooled) * (1 / n_val + 1 / n_test))
    is_beyond_noise = test_error - val_error > LEAST_STANDARD_ERRORS * standard_error
    return bool(is_beyond_noise and val_error <= MOST_ERROR_RATIO * test_error)


def warn_if_validation_was_seen(scores: Mapping[str, Any]) -> None:
    """Check the scores of a model that was trained elsewhere."""
    if has_seen_validation(scores):
        logger.warning(
            "The source scores %.2f%% on the validation split and %.2f%% on the test set, so it "
            "has probably seen the validation images in training. Validation accuracy cannot guide "
            "choices for it, or for models made from it.",
            100 * scores["val"]["accuracy"],
            100 * scores["test"]["accuracy"],
        )
