"""Write a run's model for use elsewhere.

The file is read back and compared with the run, then sized and timed on the CPU beside its source.
"""

from collections.abc import Sequence
from typing import Any

from models.export.registry import FORMATS, chosen_format
from runners.commands.parsing import program
from strategies.settings import ModelSettings
from utilities.errors import InputError
from utilities.files import expanded_path, to_json
from utilities.names import counted, printable
from utilities.settings.reading import Parser
from utilities.store.run import Run
from utilities.terminal.output import change_by
from utilities.terminal.tables import Table


def main(arguments: Sequence[str]) -> None:
    parser = Parser(program("export"), __doc__)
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
    run = _run(options.run, flags.get("out_dir"))

    # Only here, so that the help and a refusal of the flags do not wait for torch.
    import torch

    from runners.deploy.exporting import checked_output, export_run
    from utilities.devices import DEFAULT_THREADS

    output = checked_output(options.output or ".", run, name, options.force)
    torch.set_num_threads(threads or DEFAULT_THREADS)
    timed, scored = not options.no_latency, not options.no_accuracy
    report = export_run(run, name, output, arch, timed, options.int8_weights, scored)
    if options.json:
        print(to_json(report))
    else:
        _print_report(report)


def _run(reference: str, out_dir: str | None) -> Run:
    from runners.resolve.stored_sources import locate

    run = locate(reference, out_dir)
    if not isinstance(run, Run):
        raise InputError(
            f"{run} is a weights file, and export takes a run. To make one of it, use --strategy "
            "IMP --checkpoint FILE --goal_sparsity 0 --n_epochs_per_phase 0."
        )
    return run


def _print_report(report: dict[str, Any]) -> None:
    rows = _rows(report["source"]["bytes"], report["bytes"], report["latency"])
    ours = [_timing_row("prunelab.accelerate", timing) for timing in report["accelerated"]]
    dense = report["dense"]
    Table(("", "Source", "Export", "Change"), rows if dense else rows + ours).print()
    print(f"Source: {report['source']['name']}")
    if dense:
        rows = _rows(dense["bytes"], report["bytes"], dense["latency"])
        print()
        Table(("", "Dense", "Export", "Change"), rows + ours).print()
        print(f"Dense: {dense['name']}")
    if report["latency"]:
        hardware = report["hardware"]
        threads = counted(hardware["threads"], "thread")
        print(f"Timed in {report['runtime']} on {hardware['name']}, {threads}.")
    if speedup := report["theoretical_speedup"]:
        print(f"Theoretical speed-up over the source, if every zero were skipped: {speedup:.2f}x")
    if (difference := report["max_logit_difference"]) is not None:
        print(f"Read back, the logits differ by at most {difference:.2g}.")
    if accuracy := report["accuracy"]:
        print(f"Test accuracy: {accuracy['file']:.2%}, and the run's {accuracy['run']:.2%}.")
    for sentence in report["advice"]:
        print(sentence)
    print(f"Saved in {printable(report['output'])}")


def _rows(old: int, new: int, timings: list[dict[str, Any]]) -> list[list[str]]:
    size = ["Bytes", f"{old:,}", f"{new:,}", change_by(old / new, "smaller", "larger")]
    return [size, *(_timing_row("measured", timing) for timing in timings)]


def _timing_row(kind: str, timing: dict[str, Any]) -> list[str]:
    (low, high), change = timing["quartiles"], change_by(timing["speedup"], "faster", "slower")
    return [
        f"Batch {timing['batch_size']}, {kind} (ms)",
        *(f"{timing[key]:.4g}" for key in ("source_ms", "export_ms")),
        f"{change}, within noise" if low <= 1 <= high else change,
    ]
