"""Exporting a run: write, read back, compare, and measure beside the model that it came from."""

import logging
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from models.export.formats import FORMATS, ONNX_WITH_INT8_WEIGHTS, Format
from models.export.onnx_writing import onnx_bytes, refuse_if_too_large
from models.export.suffixes import SUFFIXES
from models.loading.user_code import portable_name
from models.quantized.model import QuantizedModel, float_notices, float_parts
from models.registry import LIVE
from models.structure.inputs import ModelInputs
from runners.api.export_advice import speed_advice
from runners.api.export_timing import DENSE, SOURCE, ExportTimings, time_export
from runners.api.file_accuracy import file_accuracy
from runners.api.lineage import ancestor, chain_of, first_dense, subject_of
from runners.api.readback import Subject, refuse_unfit_inputs, written_and_checked
from runners.resolve.sources import LiveSource, refuse_backbone
from runners.resolve.stored_sources import RunSource
from utilities.devices import device_name
from utilities.errors import InputError, RunError
from utilities.files import expanded_path, write_bytes
from utilities.modes import eagerly
from utilities.seeding import CPU
from utilities.store.exports import note_export
from utilities.store.run import Run

logger = logging.getLogger("prunelab")


def checked_output(place: str, run: Run, format_name: str, overwrite: bool) -> Path:
    """The file to write. In a folder, it gets the run's name."""
    path, suffix = expanded_path(place), SUFFIXES[format_name]
    if place.endswith("/") or path.is_dir():
        path /= "-".join(filter(None, (run.name, run.variant))) + suffix
    ending, own_ending = path.suffix.lower(), Path(f"name{suffix}").suffix
    if ending != own_ending and (format_name == "onnx" or ending in (".onnx", ".safetensors")):
        raise InputError(f"{path} would be taken for another format. Try {path.stem}{suffix}.")
    refuse_a_runs_file(path)
    if path.exists() and not overwrite:
        raise InputError(
            f"{path} exists. Choose another --output, or replace it with --force (from Python, "
            "overwrite=True)."
        )
    return path


def refuse_a_runs_file(path: Path) -> None:
    if Run(path.parent).owns(path.name):
        raise InputError(f"{path} belongs to a run. Choose another --output.")


def export_run(
    run: Run,
    format_name: str,
    output: Path,
    arch: str | None = None,
    timed: bool = True,
    int8_weights: bool = False,
    scored: bool = False,
) -> dict[str, Any]:
    """Nothing is written unless the file gives the run's logits. `arch` finds a moved file, or
    names the class of a model that was passed in from Python. If it is `scored`, the report has the
    file's accuracy.
    """
    report = _export(subject_of(run, arch), run, format_name, output, timed, int8_weights)
    note_export(run, report)
    return report | {"accuracy": file_accuracy(run, output, arch) if scored else None}


def export_model(
    model: nn.Module,
    run: Run,
    format_name: str,
    output: Path,
    inputs: ModelInputs | None = None,
    stock: nn.Module | None = None,
    timed: bool = False,
    int8_weights: bool = False,
) -> dict[str, Any]:
    """Like `export_run`, for a copy of the run's model that is in memory."""
    if format_name == "onnx":
        refuse_if_too_large(model)  # before it is copied
    subject = live_subject(model, run, inputs, stock)
    return _export(subject, run, format_name, output, timed, int8_weights)


def live_subject(
    model: nn.Module, run: Run, inputs: ModelInputs | None, stock: nn.Module | None
) -> Subject:
    model = LiveSource(model).copy().cpu().eval()
    return Subject(run.name, RunSource(run).described(), model, inputs, stock)


@eagerly()
def _export(
    subject: Subject, run: Run, format_name: str, output: Path, timed: bool, int8_weights: bool
) -> dict[str, Any]:
    refuse_backbone(run.name, subject.description, "export")
    format, config = _format(format_name, subject, int8_weights), run.config()
    refuse_unfit_inputs(subject, format)
    subject, content, reloaded, difference = written_and_checked(subject, format, config)
    details = _details(subject, format, reloaded)

    source, dense = _source(run, subject), _earlier_dense(run, subject)
    rivals = {SOURCE: source} | ({DENSE: dense} if dense else {})
    try:
        contents = {key: rival.written(format, config) for key, rival in rivals.items()}
        sizes = {key: len(written) for key, written in contents.items()}
    except (InputError, RunError) as error:  # a quantized model may fit where its source does not
        logger.info("The source has no such file, so its size is that of its tensors. %s", error)
        contents, sizes = {}, {key: onnx_bytes(rival.model) for key, rival in rivals.items()}
    flops = subject.nonzero_flops() if subject.can_run else 0
    # This comes after all that can refuse, so that a failed export leaves an earlier file alone.
    output.parent.mkdir(parents=True, exist_ok=True)
    write_bytes(output, content)
    timings = ExportTimings()
    if timed and subject.can_run and contents:
        logger.info("Timing it in %s.", format.runtime)
        files = {
            key: format.read(contents[key], r.description, r.stock) for key, r in rivals.items()
        }
        timings = time_export(subject, format, reloaded, files)
    return {
        "run": run.name,
        "format": format_name,
        "output": str(output),
        "bytes": len(content),
        "max_logit_difference": difference,
        "source": {"name": source.name, "bytes": sizes[SOURCE]},
        "dense": dense
        and {
            "name": dense.name,
            "bytes": sizes[DENSE],
            "latency": list(map(asdict, timings.over_dense)),
        },
        "theoretical_speedup": source.nonzero_flops() / flops if flops else None,
        "latency": list(map(asdict, timings.over_source)),
        "accelerated": list(map(asdict, timings.accelerated)),
        "advice": speed_advice(subject, format, timings),
        "runtime": format.runtime,
        "hardware": {"name": device_name(CPU), "threads": torch.get_num_threads()},
        **details,
    }


def _format(name: str, subject: Subject, int8_weights: bool) -> Format:
    plan = subject.description.quantization
    if plan and name == "state_dict":
        raise InputError(
            f"{subject.name} is quantized, and a state_dict would not say how. Choose from: "
            f"{', '.join(other for other in FORMATS if other != name)}."
        )
    if int8_weights and not (name == "onnx" and plan and plan.placement == "deploy"):
        raise InputError("--int8_weights is for the onnx of a PTQ run with --placement deploy.")
    return ONNX_WITH_INT8_WEIGHTS if int8_weights else FORMATS[name]


def _source(run: Run, subject: Subject) -> Subject:
    """The model that the run started from, or else the dense architecture."""
    if subject.stock is None:
        parent = next(iter(chain_of(run)[1:]), None)
        return ancestor(parent, subject.description, subject.inputs)
    model, description = LiveSource(subject.stock).copy().eval(), subject.description.stock()
    name = portable_name(description.arch).removeprefix(LIVE)
    return Subject(f"the {name} that was passed in", description, model, subject.inputs, model)


def _earlier_dense(run: Run, subject: Subject) -> Subject | None:
    """The dense model of the run's chain, if its source was compressed already."""
    chain = chain_of(run)
    if subject.stock is not None or len(chain) < 2 or first_dense(chain[:2]):
        return None
    return ancestor(first_dense(chain), subject.description, subject.inputs)


def _details(subject: Subject, format: Format, reloaded: Any) -> dict[str, Any]:
    """Say what a user of the file should know. Returns what the report holds of it."""
    description, is_torch = subject.description, format.runtime == "PyTorch"
    details: dict[str, Any] = {}
    if description.quantization and is_torch:
        logger.info("It holds quantizers, which PyTorch only simulates; onnx has integer kernels.")
    elif description.widths and description.stock_flops and is_torch:
        logger.info("Channels were removed, so the stock class needs narrowing; onnx does not.")
    if not subject.can_run:
        logger.info("The run has no record of its inputs, so only the weights were compared.")
    if subject.inputs and not is_torch:
        session = reloaded.session
        for key, values in {
            "inputs": session.get_inputs(),
            "outputs": session.get_outputs(),
        }.items():
            details[key] = {value.name: value.shape for value in values}
        shapes = (
            f"{name} ({', '.join(map(str, shape))})" for name, shape in details["inputs"].items()
        )
        logger.info("The graph takes %s.", ", ".join(shapes))
    if not is_torch:
        details["conditions"] = reloaded.conditions()
    if conditions := details.get("conditions"):
        logger.info("It refuses an input unless %s.", " and ".join(conditions))
    if isinstance(subject.model, QuantizedModel):
        parts = float_parts(subject.model)
        details["left_in_float"] = {part.name: part.reason for part in parts}
        for notice in float_notices(parts):
            logger.info("%s", notice)
    return details
