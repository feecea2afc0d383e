"""What `compress` is asked for, and the flags that it hands on to its runs."""

import re
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, model_validator

from models.export.registry import FORMATS, ONNXRUNTIME, PRUNELAB, SPARSE_ONNX
from runners.resolve.known_settings import strategies_using
from strategies.settings import EvaluateSettings
from utilities.errors import InputError
from utilities.files import expanded_path
from utilities.names import suggestion
from utilities.settings.common import ScheduleSettings
from utilities.settings.fields import Names, PathText, Settings, Share, one_of, setting, some_of

LATENCY, SIZE = "latency", "size"
CHANNELS, SPARSITY, BITS = METHODS = "channels", "sparsity", "bits"
ACCURACY, AGREEMENT, COSINE, METRIC = "accuracy", "agreement", "cosine", "metric"
USUAL_DROP = 1.0  # in points
FORMAT_IN = {ONNXRUNTIME: "onnx", PRUNELAB: "compact"}
RUNTIME_BY_ENDING = {".onnx": ONNXRUNTIME, ".safetensors": PRUNELAB}

# The flags of a run that `compress` takes too, by the steps that get them.
FOR_EVERY_STEP = (
    *(k for k in EvaluateSettings.model_fields if k not in ("goal_sparsity", "test_duplicates")),
    *("seed", *ScheduleSettings.model_fields),
)
FOR_PRUNING = ("exclude", "prune_tied_embeddings", "calibration_size")
FOR_RETRAINING = (
    *("retrain_optimizer", "retrain_schedule_init", "weight_decay"),
    *("distill", "freeze_batch_norm", "precision"),
)
HANDED_ON = (*FOR_EVERY_STEP, *FOR_PRUNING, *FOR_RETRAINING)

SECONDS_IN = {"h": 3600, "m": 60, "s": 1}
BYTES_IN = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "kib": 2**10, "mib": 2**20, "gib": 2**30}
NUMBER = r"(\d+\.?\d*|\.\d+)"


def _as_seconds(value: object) -> object:
    if isinstance(value, timedelta):
        return value.total_seconds()
    if not isinstance(value, str) or re.fullmatch(NUMBER, text := "".join(value.lower().split())):
        return value
    part = rf"{NUMBER}(h(?:ours?|rs?)?|m(?:inutes?|ins?)?|s(?:econds?|ecs?)?)"
    if not re.fullmatch(f"(?:{part})+", text):
        raise ValueError("Write a time such as 90s, 30m or 1h30m.")
    return sum(float(number) * SECONDS_IN[unit[0]] for number, unit in re.findall(part, text))


def _as_bytes(value: object) -> object:
    if not isinstance(value, str):
        return value
    found = re.fullmatch(rf"{NUMBER}([a-z]*)", "".join(value.lower().split()))
    if not found or (found[2] or "b") not in BYTES_IN or not (found[2] or found[1].isdigit()):
        raise ValueError("Write a size such as 300kB or 1.5MB.")
    return round(float(found[1]) * BYTES_IN[found[2] or "b"])


def _as_drop(value: object) -> object:
    """Read `1%` as one point."""
    return value.strip().removesuffix("%") if isinstance(value, str) else value


class CompressSettings(Settings):
    max_drop: Annotated[float, BeforeValidator(_as_drop)] | None = setting(
        "The most that may be lost on new data: in points of accuracy, without labels in percent "
        "of the answers that change, for embeddings in hundredths of the cosine, or in the units "
        "of your own metric. Unset: 1 point.",
        None,
        gt=0,
    )
    goal: Annotated[str, one_of((LATENCY, SIZE), "goal")] | None = setting(
        "What to make as small as the bound allows: latency or size. Unset: latency.", None
    )
    target_speedup: float | None = setting(
        "In place of max_drop: be this many times as fast as the source, at the least loss.",
        None,
        gt=1,
    )
    target_size: Annotated[int, BeforeValidator(_as_bytes)] | None = setting(
        "In place of max_drop: fit into this size, such as 300kB, at the least loss.", None, gt=0
    )
    time_budget: Annotated[float, BeforeValidator(_as_seconds)] = setting(
        "The time for everything, such as 90s, 30m or 1h30m. A bare number is seconds.", 1800, gt=0
    )
    output: PathText | None = setting(
        "The file to write: NAME.onnx, NAME.sparse.onnx for the sparse kernels in ONNX Runtime, or "
        "NAME.compact.safetensors for prunelab.accelerate.",
        None,
    )
    runtime: Annotated[str, one_of(FORMAT_IN, "runtime")] | None = setting(
        "Where the file will run: onnxruntime, or prunelab for the sparse kernels. Unset: what the "
        "output's ending implies, or else onnxruntime for latency and prunelab for size.",
        None,
    )
    speed_batch_size: int = setting("The batch size at which latency counts.", 1, ge=1)
    holdout: Share | None = setting(
        "Choose on this share of the test set, which the final figure then leaves out. Unset: 0.5 "
        "if the model may have been trained on the validation data.",
        None,
        gt=0,
        lt=1,
    )
    measure: Annotated[str, one_of((AGREEMENT, COSINE), "measure")] | None = setting(
        "Compare with the source's outputs, and ignore any labels: agreement for class scores, or "
        "cosine for embeddings. Unset: the accuracy, or without labels what suits the outputs.",
        None,
    )
    methods: Annotated[Names, some_of(METHODS, "method")] = setting(
        f"What may be tried: any of {', '.join(METHODS)}.", tuple(sorted(METHODS))
    )

    @model_validator(mode="after")
    def _check_target(self) -> Self:
        targets = list(filter(self.is_set, ("max_drop", "target_speedup", "target_size")))
        if len(targets) > 1:
            raise ValueError(f"--{targets[0]} and --{targets[1]} each say what to reach. Give one.")
        if self.goal not in (None, self.minimised):
            raise ValueError(f"--{targets[0]} is for --goal {self.minimised}. Leave --goal out.")
        return self

    @model_validator(mode="after")
    def _check_runtime(self) -> Self:
        if (named := self._named_file) and named.suffix.lower() not in RUNTIME_BY_ENDING:
            raise ValueError(
                f"--output {self.output} has to end in .onnx, in .sparse.onnx, or in "
                ".compact.safetensors for prunelab.accelerate."
            )
        if self.runtime not in (None, self.running_in):
            raise ValueError(
                f"--output {self.output} runs in {self.running_in}. For --runtime {self.runtime}, "
                f"let it end in {FORMATS[FORMAT_IN[self.runtime]].suffix}."
            )
        if self.running_in == ONNXRUNTIME and self.methods == (SPARSITY,):
            raise ValueError(
                "Zeros make an ONNX file neither smaller nor faster. Add to --methods, or let "
                "--output end in .sparse.onnx or .compact.safetensors."
            )
        return self

    @property
    def has_target(self) -> bool:
        return bool(self.target_speedup or self.target_size)

    @property
    def bound(self) -> float | None:
        return None if self.has_target else self.max_drop or USUAL_DROP

    @property
    def minimised(self) -> str:
        return SIZE if self.target_size else LATENCY if self.has_target else self.goal or LATENCY

    @property
    def running_in(self) -> str:
        if named := self._named_file:
            return PRUNELAB if self._is_sparse_graph else RUNTIME_BY_ENDING[named.suffix.lower()]
        return self.runtime or (PRUNELAB if self.minimised == SIZE else ONNXRUNTIME)

    @property
    def format(self) -> str:
        return "sparse_onnx" if self._is_sparse_graph else FORMAT_IN[self.running_in]

    @property
    def _is_sparse_graph(self) -> bool:
        return str(self._named_file).lower().endswith(SPARSE_ONNX.suffix)

    @property
    def usual_name(self) -> str:
        return f"compressed{FORMATS[self.format].suffix}"

    @property
    def file(self) -> Path | None:
        """Return the file to write. If `output` is a folder, the file has the usual name."""
        if self.output is None:
            return None
        return self._named_file or expanded_path(self.output) / self.usual_name

    @property
    def _named_file(self) -> Path | None:
        path = expanded_path(self.output or ".")
        return None if path.is_dir() or str(self.output).endswith("/") else path


def divided(given: Mapping[str, Any]) -> tuple[CompressSettings, dict[str, Any]]:
    """Separate the search's own settings from the flags for its runs."""
    stated = {key: value for key, value in given.items() if value is not None}
    own = {key: value for key, value in stated.items() if key in CompressSettings.model_fields}
    for key in (key for key in stated if key not in own and key not in HANDED_ON):
        if strategies_using(key):
            raise InputError(f"compress does not take --{key}, as it plans its runs itself.")
        known = (*CompressSettings.model_fields, *HANDED_ON)
        raise InputError(f"Unknown setting {key!r}.{suggestion(key, known)}")
    return CompressSettings.create(own), {k: v for k, v in stated.items() if k not in own}
