"""One run in words: the names of its data and scores, its progress lines and its closing table.

Images have a validation and a test accuracy. The user's own data may lack either split, have only
a loss, or come with a metric.
"""

import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from models.loading.user_code import portable_name
from utilities import distributed
from utilities.data.catalog import FOLDER, OWN, is_own
from utilities.files import to_json
from utilities.names import listing, printable, with_keywords
from utilities.snapshots import Snapshot, flattened
from utilities.terminal.output import duration, percent
from utilities.terminal.tables import Table, html_text

SPLIT_NAMES = {"val": "validation", "train": "training"}
SPLIT_HEADINGS = {"val": "Val.", "test": "Test", "train": "Train"}
# From this gap on, the prunable weights' sparsity alone would mislead about the model's size.
NOTABLE_SPARSITY_GAP = 0.1
# Settings are typed in lower case, and figures spell them as the papers do.
PROPER_NOTES = {
    name.lower(): name
    for name in "ALPS ERK Fisher GraSP LAMP SNIP SparseGPT SynFlow Taylor Wanda".split()  # noqa: SIM905
}
PROPER_DATA = {
    "mnist": "MNIST",
    "fashion_mnist": "Fashion-MNIST",
    "cifar10": "CIFAR-10",
    "cifar100": "CIFAR-100",
    "imagenet": "ImageNet",
}


class Score(NamedTuple):
    """A measurement that stands for a model's quality."""

    kind: str  # accuracy, loss or metric
    split: str = ""  # the user's metric brings its own data

    @property
    def key(self) -> str:
        """The score has this key in a snapshot."""
        return f"{self.split}.{self.kind}".lstrip(".")

    @property
    def name(self) -> str:
        return f"{SPLIT_NAMES.get(self.split, self.split)} {self.kind}".strip()

    @property
    def heading(self) -> str:
        return f"{SPLIT_HEADINGS[self.split]} {self.kind}" if self.split else "Metric"

    @property
    def is_share(self) -> bool:
        return self.kind == "accuracy"

    @property
    def scale(self) -> float:
        return 100.0 if self.is_share else 1.0

    @property
    def axis_label(self) -> str:
        return self.name.capitalize() + (" (%)" if self.is_share else "")

    def merit(self, value: float) -> float:
        """Turn a value so that higher is better."""
        return -value if self.kind == "loss" else value

    def text(self, snapshot: Mapping[str, Any]) -> str:
        """Return "" if it was not measured. A value that was not finite is stored as None."""
        if self.key not in snapshot:
            return ""
        if (value := snapshot[self.key]) is None:
            return "not finite"
        return percent(value) if self.is_share else f"{value:#.4g}".rstrip(".")

    def phrase(self, snapshot: Mapping[str, Any]) -> str:
        """Return words such as `val 91.20%`, `test loss 0.03100` or `metric 0.8700`."""
        label = self.split if self.is_share else f"{self.split} {self.kind}".strip()
        return f"{label} {self.text(snapshot)}"


METRIC = Score("metric")
VAL_ACCURACY, TEST_ACCURACY = Score("accuracy", "val"), Score("accuracy", "test")


def measured(snapshot: Mapping[str, Any], splits: Iterable[str] = ("val", "test")) -> list[Score]:
    """Return each split's accuracy, or else its loss, and then any metric."""
    choices = [*([Score("accuracy", s), Score("loss", s)] for s in splits), [METRIC]]
    found = (next((score for score in pair if score.key in snapshot), None) for pair in choices)
    return [score for score in found if score]


def scores_of(result: Mapping[str, Any]) -> list[Score]:
    """Return the scores to show. The training data's is shown only if there is no other."""
    if not is_own(result["config"]["dataset"]):
        return [VAL_ACCURACY, TEST_ACCURACY]
    final = flattened(result["final"])
    return measured(final) or measured(final, ["train"])


def main_score(scores: Sequence[Score]) -> Score | None:
    """Pick the one score to show: the user's metric, else the test's, else what there is."""
    return scores[-1] if scores else None


def selection_score(scores: Sequence[Score]) -> Score | None:
    """Pick the score by which to choose among runs, which is never the test's."""
    return main_score([score for score in scores if score.split in ("val", "")])


def is_diluted(modular_sparsity: float, global_sparsity: float) -> bool:
    """Tell whether much of the model cannot be pruned, as where most parameters are embeddings."""
    return modular_sparsity - global_sparsity >= NOTABLE_SPARSITY_GAP


def listed_figures(result: Mapping[str, Any]) -> dict[str, Any]:
    """Return the figures that `runs` and `sweep` list. `accuracy` is the test's, or None."""
    final = flattened(result["final"])
    figures = {"accuracy": final.get(TEST_ACCURACY.key), "sparsity": final["modular_sparsity"]}
    if is_own(result["config"]["dataset"]):
        figures["scores"] = {score.key: final[score.key] for score in scores_of(result)}
    return figures


def main_score_text(figures: Mapping[str, Any]) -> str:
    """Name and give the main score of what `listed_figures` gave."""
    values = figures.get("scores", {TEST_ACCURACY.key: figures["accuracy"]})
    score = main_score(measured(values, ("train", "val", "test")))
    return score.phrase(values) if score else "no score"


def data_name(dataset: str) -> str:
    """A factory goes by its file's name, without the directory."""
    return "your data" if dataset == OWN else portable_name(dataset)


def proper_method(method: str) -> str:
    """Turn `IMP (LLR, lamp)` into `IMP (LLR, LAMP)`."""
    return re.sub(r"(?<=[( ])\w+(?=[,)])", lambda note: PROPER_NOTES.get(note[0], note[0]), method)


def proper_subject(title: str) -> str:
    """Turn `ResNet20 on cifar10` into `ResNet-20 on CIFAR-10`."""
    title = re.sub(r"^(ResNet|DeiT)(?=\w+ on )", r"\1-", title)
    return re.sub(r"(?<= on )\w+(?=,|$)", lambda data: PROPER_DATA.get(data[0], data[0]), title)


def folder_of(provenance: Mapping[str, Any]) -> PurePath | None:
    """Return where a run's images lay, if they were a folder of the user's own."""
    directory = provenance["data"]["directory"]
    is_folder = provenance["recipe"]["settings"]["dataset"] == FOLDER
    return PurePath(os.path.normpath(directory)) if is_folder and directory else None


def folder_names(folders: Iterable[PurePath | None]) -> dict[PurePath, str]:
    """Name each folder, with as many of its parents as tell it from the others."""
    paths = set(filter(None, folders))

    def name(path: PurePath) -> str:
        others = paths - {path}
        n_parts = 1
        while any(other.parts[-n_parts:] == path.parts[-n_parts:] for other in others):
            n_parts += 1
        return str(PurePath(*path.parts[-n_parts:]))

    return {path: name(path) for path in paths}


def speed_goals(settings: Mapping[str, Any]) -> list[str]:
    forms = {"target_flops": "{:.0%} FLOPs", "target_speedup": "{:g}x speed"}
    return [form.format(settings[key]) for key, form in forms.items() if settings.get(key)]


def quantization_notes(settings: dict[str, Any]) -> list[str]:
    widths = (
        f"{k[0].upper()}{settings[k]}"
        for k in ("weight_bits", "activation_bits")
        if settings.get(k) is not None
    )
    budgets = (
        f"{k.replace('_', ' ')} {settings[k]}"
        for k in ("size_budget", "loss_budget")
        if settings.get(k) is not None
    )
    placement = "" if settings["placement"] == "deploy" else settings["placement"]
    return list(filter(None, [settings["pipeline"], *budgets, "".join(widths), placement]))


def epoch_summary(snapshot: Snapshot) -> str:
    parts = [f"loss {snapshot['train.loss']:.4f}"]
    scores = measured(snapshot, ("train", "val", "ema.val", "test"))
    parts += [score.phrase(snapshot) for score in scores if score.key != "train.loss"]
    if snapshot["modular_sparsity"]:
        parts.append(f"sparsity {percent(snapshot['modular_sparsity'])}")
    if "collapse_indicator" in snapshot:
        parts.append(f"spread {snapshot['collapse_indicator']:.2f}")
    if "flops_share" in snapshot:
        parts.append(f"FLOPs {percent(snapshot['flops_share'])}")
    return ", ".join(parts)


def step_summary(meters: Snapshot) -> str:
    norm = f", gradient norm {meters['grad_norm']:.3g}" if "grad_norm" in meters else ""
    step, data = (1000 * meters[key] for key in ("step_time", "data_time"))
    return f"loss {meters['loss']:.4f}{norm}, step {step:.1f} ms, data {data:.1f} ms"


def part_summary(snapshot: Snapshot, seconds_left: float) -> str:
    """Describe a finished part of a procedure, or return "" if it measured nothing."""
    if "knn.val.accuracy" in snapshot:
        return ", ".join(
            f"kNN {s} {percent(snapshot[f'knn.{s}.accuracy'])}" for s in ("val", "test")
        )
    if "undone" in snapshot:
        words = [score.phrase(snapshot) for score in measured(snapshot)]
        words.append(f"calibration loss {snapshot['calibration_loss']:.4g}")
        if snapshot["undone"]:
            words.append("which is higher, so the stage is undone")
        return ", ".join(words)
    words = [
        value if isinstance(value, str) else f"{key.replace('_', ' ')} {value:.4g}"
        for key, value in snapshot.items()
        if isinstance(value, str | int | float) and "kurtosis" not in key
    ]
    return ", ".join([*words, f"stage ETA {duration(seconds_left)}"]) if words else ""


@distributed.only_on_main
def print_result(result: dict[str, Any], as_json: bool) -> None:
    """End a command. With `as_json`, standard output carries the JSON object alone."""
    _closing_table(result).print(stderr=as_json)
    for line in _notes(result):
        print(printable(line), file=sys.stderr if as_json else sys.stdout)
    for line in [to_json(result)] if as_json else _saved_in(result):
        print(line)


def as_text(result: dict[str, Any]) -> str:
    return "\n".join([_closing_table(result).text(), *map(printable, _notes_of_call(result))])


def as_html(result: dict[str, Any]) -> str:
    notes = "<br>\n".join(map(html_text, _notes_of_call(result)))
    return f"<div>\n{_closing_table(result).html()}\n<p>{notes}</p>\n</div>"


def _closing_table(result: dict[str, Any]) -> Table:
    """The table has a column for each score that the result's data gave."""
    scores = scores_of(result)
    headings = [score.heading.replace("accuracy", "acc.") for score in scores]

    def row(label: str, measurements: dict[str, Any]) -> list[str]:
        values = flattened(measurements)
        cells = [label, *(s.text(values) for s in scores), percent(values.get("modular_sparsity"))]
        if "quantization" in result:
            loss = f"{values['calibration_loss']:.4g}" if "calibration_loss" in values else ""
            return [*cells, loss, f"{values['stored_bytes']:,}"]
        n_nonzero = f"{values['n_nonzero_params']:,}" if "n_nonzero_params" in values else ""
        speedup = values.get("theoretical_speedup")
        return [*cells, n_nonzero, f"{speedup:.2f}x" if speedup else ""]

    if "quantization" in result:
        header = ["Stage", *headings, "Zeros", "Calibration loss", "Stored bytes"]
        return Table(header, [row(*stage) for stage in _quantization_stages(result)])
    header = ["Model", *headings, "Sparsity", "Non-zeros", "Speed-up (theory)"]
    return Table(header, [row(*model) for model in _measured_models(result)])


def _quantization_stages(result: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    yield "float", result["trained"] | {"stored_bytes": result["quantization"]["float_bytes"]}
    for stage in result["stages"]:
        yield stage["name"] + (" (undone)" if stage.get("undone") else ""), stage
    yield "final", result["final"] | result["quantization"]


def _measured_models(result: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    if "trained" in result:
        yield "own head" if "probe" in result else "trained", result["trained"]
    for key, label in (("knn", "kNN"), ("float_head", "probe, in float")):
        if key in result.get("probe", {}):
            yield label, result["probe"][key]
    phases = result.get("phases", [])
    for phase in phases:
        label = f"phase {phase['phase']}, " if len(phases) > 1 else ""
        yield f"{label}pruned", phase["pruned"]
        for number, copy in enumerate(phase.get("copies", ()), 1):
            yield f"{label}copy {number}", copy
        if "finetune" in phase and phase is not phases[-1]:
            yield f"{label}retrained", phase["finetune"]
    yield "final", result["final"]
    if "ema" in result:
        yield "moving average", result["ema"]
    if best := result.get("best"):
        yield f"best ({best['stage']}, epoch {best['epoch']})", best


def _notes(result: dict[str, Any]) -> Iterator[str]:
    final, one_shot = result["final"], result.get("one_shot", {})
    # The table's sparsity counts the prunable weights alone. An ONNX file's others are unknown.
    if "global_sparsity" in final:
        share = percent(final["global_sparsity"])
        yield f"{share} of all {final['n_total_params']:,} parameters are zero."
    yield from left_alone_lines(result)
    if "output_error" in one_shot:
        is_new = one_shot["output_error_split"] == "val"
        on = "validation samples" if is_new else "training samples"
        error = percent(one_shot["output_error"])
        yield f"The outputs' squared error is {error} of their variance on {on}."
        if not is_new:
            yield "Those chose the weights, so only validation data shows what is lost."


def _notes_of_call(result: dict[str, Any]) -> list[str]:
    return [*map(with_keywords, _notes(result)), *_saved_in(result)]


def _saved_in(result: dict[str, Any]) -> list[str]:
    return [f"Saved in {printable(result['run_dir'])}"] if result.get("run_dir") else []


def left_alone_lines(result: dict[str, Any], title: str = "Left alone") -> list[str]:
    by_reason: dict[str, list[dict[str, Any]]] = {}
    for tensor in result.get("left_alone", ()):
        by_reason.setdefault(tensor["reason"], []).append(tensor)
    lines = []
    for reason, tensors in by_reason.items():
        names = listing([tensor["name"] for tensor in tensors], most=len(tensors))
        share = percent(sum(t["n_values"] for t in tensors) / result["final"]["n_total_params"])
        lines.append(f"{title}, {share} of the parameters: {names} ({reason}).")
        if reason.startswith("tied to the embedding"):
            lines.append(
                "The goal is for the other weights. --prune_tied_embeddings includes these."
            )
    return lines
