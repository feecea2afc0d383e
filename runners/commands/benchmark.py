"""Time a model on the CPU in each runtime, beside the dense model that it came from.

The runtimes take turns, and each one's outputs are checked. Nothing is written to the store.
"""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import field_validator

from models.export.registry import ONNXRUNTIME_INT8, PRUNELAB, PYTORCH, RUNTIMES
from runners.commands.parsing import program, with_plugins
from strategies.settings import EvaluateSettings
from utilities.errors import InputError
from utilities.files import to_json
from utilities.names import counted, printable
from utilities.settings.fields import Names, Settings, WholeNumbers, setting, some_of
from utilities.settings.reading import Parser
from utilities.terminal.output import percent
from utilities.terminal.tables import Table

# Of the flags of `evaluate`, those that find a model and the shape of its inputs.
FINDING_THE_MODEL = (
    *("checkpoint", "use_ema", "out_dir", "arch", "pretrained"),
    *("dataset", "data_dir", "image_size", "channels", "plugin"),
)
DEFAULT_BATCH_SIZES = (1, 16)


class TimingSettings(Settings):
    batch_size: WholeNumbers = setting(
        "A size or a list, such as 1,64. Each is timed apart.", DEFAULT_BATCH_SIZES
    )
    runtime: Annotated[Names, some_of(RUNTIMES, "runtime")] | None = setting(
        f"One or a list of: {', '.join(RUNTIMES)}. Unset: all.", None
    )
    threads: int | None = setting(
        "CPU threads, the same in every runtime. Unset: as PyTorch chooses.", None, ge=1, le=1024
    )

    @field_validator("batch_size")
    @classmethod
    def _check_sizes(cls, sizes: tuple[int, ...]) -> tuple[int, ...]:
        if not sizes or min(sizes) < 1:
            raise ValueError("Give one or more sizes of at least 1.")
        return tuple(dict.fromkeys(sizes))


@with_plugins
def main(arguments: Sequence[str]) -> None:
    parser = Parser(program("benchmark"), __doc__)
    parser.add_argument(
        "model", nargs="?", help="A run's id or directory, an exported file, or a weights file."
    )
    parser.add_switch("layers", "List where prunelab.accelerate put each layer, and why.")
    parser.add_switch("json", "Print the report as one JSON object.")
    parser.add_settings("timing", TimingSettings.model_fields)
    fields = {key: EvaluateSettings.model_fields[key] for key in FINDING_THE_MODEL}
    parser.add_settings("the model; a run or an exported file brings its own settings", fields)
    options, flags = parser.read(arguments)
    timing = TimingSettings.create(
        {k: v for k, v in flags.items() if k in TimingSettings.model_fields and v is not None}
    )
    runtimes = [name for name in RUNTIMES if name in (timing.runtime or RUNTIMES)]
    if options.layers and PRUNELAB not in runtimes:
        raise InputError(f"--layers describes the runtime {PRUNELAB}. Add it to --runtime.")
    given = _naming_the_model(options.model, flags)

    # Only here, so that the help and a refusal of the flags do not wait for torch.
    import torch

    from runners.deploy.benchmarking import benchmark
    from utilities.devices import DEFAULT_THREADS

    torch.set_num_threads(timing.threads or DEFAULT_THREADS)
    report = benchmark(given, timing.batch_size, runtimes)
    if options.json:
        print(to_json(report))
    else:
        _print_report(report, options.layers)


def _naming_the_model(model: str | None, flags: dict[str, Any]) -> dict[str, Any]:
    given = {key: value for key, value in flags.items() if key in FINDING_THE_MODEL}
    if model is not None and given.get("checkpoint") is not None:
        raise InputError(f"{model} and --checkpoint both name a model. Give one of them.")
    given |= {} if model is None else {"checkpoint": model}
    parsed = EvaluateSettings.parsed(given)
    if not (parsed.get("checkpoint") or parsed.get("pretrained")):
        raise InputError(
            "Name a run, an exported file or a weights file. For a hub's weights, give --arch and "
            "--pretrained."
        )
    return given


def _print_report(report: dict[str, Any], with_layers: bool) -> None:
    for batch in report["batches"]:
        side, runtime = batch["baseline"]["side"], batch["baseline"]["runtime"]
        rival = "the dense source" if side == "source" else "the model"
        print(f"Batch {batch['batch_size']}, against {rival} in {runtime}:")
        _table(batch).print()
        print()
        if with_layers and batch["layers"]:
            rows = (
                [layer["layer"], layer["runs_on"], layer["reason"], percent(layer["sparsity"])]
                for layer in batch["layers"]
            )
            Table(("Layer", "Runs on", "Why", "Zeros"), rows, n_text_columns=3).print()
            print()
    for line in _notes(report):
        print(printable(line))


def _table(batch: dict[str, Any]) -> Table:
    """A column that would be empty is left out."""
    rows = []
    for runtime in (name for name in RUNTIMES if name in batch["model"] | batch["source"]):
        row = {"Runtime": runtime}
        if dense := batch["source"].get(runtime):
            row["Dense (ms)"] = _milliseconds(dense)
        if own := batch["model"].get(runtime):
            row["Model (ms)"] = _milliseconds(own)
            row["Speed-up"] = f"{own['speedup']:.2f}x"
            row["Quartiles"] = "{:.2f}-{:.2f}".format(*own["quartiles"])
            if own["speedup_over_int8"]:
                row["Over int8"] = f"{own['speedup_over_int8']:.2f}x"
            row["Off by"] = f"{own['difference']:.0e}" if own["difference"] else "0"
        rows.append(row)
    titles = ("Runtime", "Dense (ms)", "Model (ms)", "Speed-up", "Quartiles", "Over int8", "Off by")
    header = [title for title in titles if any(title in row for row in rows)]
    return Table(header, [[row.get(title, "") for title in header] for row in rows])


def _milliseconds(entry: dict[str, Any]) -> str:
    text = f"{entry['ms']:.4g}" if entry["ms"] < 1000 else f"{entry['ms']:.0f}"
    return text if entry["agrees"] else f"{text}, wrong"


def _notes(report: dict[str, Any]) -> list[str]:
    hardware, batch = report["hardware"], report["batches"][0]
    notes = [f"Model: {report['model']}"]
    if report["source"]:
        notes.append(f"Dense source: {report['source']}")
    notes.append(f"Timed on {hardware['name']}, {counted(hardware['threads'], 'thread')}.")
    if report["is_quantized"] and PYTORCH in batch["model"]:
        notes.append("PyTorch only simulates this model's quantizers, in float.")
    if ONNXRUNTIME_INT8 in batch["model"] | batch["source"] and not hardware["exact_int8"]:
        notes.append("This processor has no VNNI, so 8-bit weights are uint8: exact, but slow.")
    return notes + [f"Left out of {name}: {why}" for name, why in report["left_out"].items()]
