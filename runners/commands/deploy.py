"""The commands that take a finished model: `evaluate`, `export` and `benchmark`.

Each imports what needs torch only once its flags have passed, so that help and refusals are quick.
"""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from pydantic import field_validator

from models.export.registry import (
    FORMATS,
    ONNXRUNTIME_INT8,
    PRUNELAB,
    PYTORCH,
    RUNTIMES,
    chosen_format,
)
from runners.commands.parsing import parser_for, with_plugins
from strategies.settings import EvaluateSettings, ModelSettings
from utilities import distributed
from utilities.errors import InputError
from utilities.files import expanded_path, to_json
from utilities.names import canonical, counted, printable
from utilities.settings.fields import Names, Settings, WholeNumbers, setting, some_of
from utilities.store import Run
from utilities.terminal.output import change_by, percent
from utilities.terminal.tables import Table

# Of the flags of `evaluate`, those that find a model and the shape of its inputs.
FINDING_THE_MODEL = (
    *("checkpoint", "use_ema", "out_dir", "arch", "pretrained"),
    *("dataset", "data_dir", "image_size", "channels", "plugin"),
)
DEFAULT_BATCH_SIZES = (1, 16)


@with_plugins
def evaluate_command(arguments: Sequence[str]) -> None:
    """Measure a run, a weights file, an ONNX file or a hub's model. Nothing is written."""
    parser = parser_for(evaluate_command)
    parser.add_switch("json", "Print the result as one JSON object.")
    parser.add_argument("--runtime", help=f"Score on the CPU in one of: {', '.join(RUNTIMES)}.")
    parser.add_settings("settings; a run brings its own", EvaluateSettings.model_fields)
    options, flags = parser.read(arguments)
    device = EvaluateSettings.parsed(flags).get("device")
    is_named = options.runtime not in (None, "None")
    runtime = canonical(options.runtime, RUNTIMES, "runtime") if is_named else None
    if runtime and device not in (None, "auto", "cpu"):
        raise InputError(f"--runtime {runtime} runs on the CPU. Leave --device out.")

    from runners.deploy.evaluation import evaluate
    from runners.report.summary import print_result

    with distributed.joined():
        print_result(evaluate(flags, runtime), options.json)


def export_command(arguments: Sequence[str]) -> None:
    """Write a run's model for use elsewhere.

    It is read back and compared with the run, then sized and timed on the CPU beside its source.
    """
    parser = parser_for(export_command)
    parser.add_argument("run", help="A run's id or directory, or its ema or best file.")
    parser.add_argument("--format", help=f"{', '.join(FORMATS)}. Unset: by the output's ending.")
    parser.add_argument("--output", metavar="PATH", help="Unset: the run's name, here.")
    parser.add_switch("force", "Replace the output if it exists.")
    parser.add_switch("no_latency", "Skip the timing, which takes a large model minutes.")
    parser.add_switch("no_accuracy", "Skip scoring the file on the run's test data.")
    parser.add_switch(
        "int8_weights",
        "Store 8-bit weights in ONNX as int8: faster with VNNI or on ARM, wrong on other x86.",
    )
    parser.add_switch("json", "Print the report as one JSON object.")
    fields = ModelSettings.model_fields
    parser.add_settings("settings", {key: fields[key] for key in ("out_dir", "threads", "arch")})
    options, flags = parser.read(arguments)
    name = chosen_format(options.format, options.output)
    expanded_path(options.output or ".")  # refuses a bad path before torch loads
    threads, arch = map(ModelSettings.parsed(flags).get, ("threads", "arch"))

    from runners.deploy.exporting import checked_output, export_run
    from runners.resolve.stored_sources import locate
    from utilities.devices import set_threads

    if not isinstance(run := locate(options.run, flags.get("out_dir")), Run):
        raise InputError(
            f"{run} is a weights file, and export takes a run. To make one of it, use --strategy "
            "IMP --checkpoint FILE --goal_sparsity 0 --n_epochs_per_phase 0."
        )

    output = checked_output(options.output or ".", run, name, options.force)
    set_threads(threads)
    timed, scored = not options.no_latency, not options.no_accuracy
    report = export_run(run, name, output, arch, timed, options.int8_weights, scored)
    if options.json:
        print(to_json(report))
    else:
        _print_export(report)


def _print_export(report: dict[str, Any]) -> None:
    rows = _export_rows(report["source"]["bytes"], report["bytes"], report["latency"])
    ours = [_timing_row("prunelab.accelerate", timing) for timing in report["accelerated"]]
    dense = report["dense"]
    Table(("", "Source", "Export", "Change"), rows if dense else rows + ours).print()
    print(f"Source: {report['source']['name']}")
    if dense:
        rows = _export_rows(dense["bytes"], report["bytes"], dense["latency"])
        print()
        Table(("", "Dense", "Export", "Change"), rows + ours).print()
        print(f"Dense: {dense['name']}")
    if report["latency"]:
        print(f"Timed in {report['runtime']} on {_processor(report['hardware'])}.")
    if speedup := report["theoretical_speedup"]:
        print(f"Theoretical speed-up over the source, if every zero were skipped: {speedup:.2f}x")
    if (difference := report["max_logit_difference"]) is not None:
        print(f"Read back, the logits differ by at most {difference:.2g}.")
    if accuracy := report["accuracy"]:
        print(f"Test accuracy: {accuracy['file']:.2%}, and the run's {accuracy['run']:.2%}.")
    for sentence in report["advice"]:
        print(sentence)
    print(f"Saved in {printable(report['output'])}")


def _export_rows(old: int, new: int, timings: list[dict[str, Any]]) -> list[list[str]]:
    size = ["Bytes", f"{old:,}", f"{new:,}", change_by(old / new, "smaller", "larger")]
    return [size, *(_timing_row("measured", timing) for timing in timings)]


def _timing_row(kind: str, timing: dict[str, Any]) -> list[str]:
    (low, high), change = timing["quartiles"], change_by(timing["speedup"], "faster", "slower")
    return [
        f"Batch {timing['batch_size']}, {kind} (ms)",
        *(f"{timing[key]:.4g}" for key in ("source_ms", "export_ms")),
        f"{change}, within noise" if low <= 1 <= high else change,
    ]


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
def benchmark_command(arguments: Sequence[str]) -> None:
    """Time a model on the CPU in each runtime, beside the dense model that it came from.

    The runtimes take turns, and each one's outputs are checked. Nothing is written to the store.
    """
    parser = parser_for(benchmark_command)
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

    from runners.deploy.benchmarking import benchmark
    from utilities.devices import set_threads

    set_threads(timing.threads)
    report = benchmark(given, timing.batch_size, runtimes)
    if options.json:
        print(to_json(report))
    else:
        _print_benchmark(report, options.layers)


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


def _print_benchmark(report: dict[str, Any], with_layers: bool) -> None:
    for batch in report["batches"]:
        side, runtime = batch["baseline"]["side"], batch["baseline"]["runtime"]
        rival = "the dense source" if side == "source" else "the model"
        print(f"Batch {batch['batch_size']}, against {rival} in {runtime}:")
        _runtime_table(batch).print()
        print()
        if with_layers and batch["layers"]:
            rows = (
                [layer["layer"], layer["runs_on"], layer["reason"], percent(layer["sparsity"])]
                for layer in batch["layers"]
            )
            Table(("Layer", "Runs on", "Why", "Zeros"), rows, n_text_columns=3).print()
            print()
    for line in _benchmark_notes(report):
        print(printable(line))


def _runtime_table(batch: dict[str, Any]) -> Table:
    """Make the table of one batch size, without the columns that would be empty."""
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


def _benchmark_notes(report: dict[str, Any]) -> Iterator[str]:
    hardware, batch = report["hardware"], report["batches"][0]
    yield f"Model: {report['model']}"
    if report["source"]:
        yield f"Dense source: {report['source']}"
    yield f"Timed on {_processor(hardware)}."
    if report["is_quantized"] and PYTORCH in batch["model"]:
        yield "PyTorch only simulates this model's quantizers, in float."
    if ONNXRUNTIME_INT8 in batch["model"] | batch["source"] and not hardware["exact_int8"]:
        yield "This processor has no VNNI, so 8-bit weights are uint8: exact, but slow."
    yield from (f"Left out of {name}: {why}" for name, why in report["left_out"].items())


def _processor(hardware: dict[str, Any]) -> str:
    return f"{hardware['name']}, {counted(hardware['threads'], 'thread')}"
