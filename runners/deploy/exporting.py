"""Exporting a model: write it, read it back, and measure it beside the model that it came from."""

import logging
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from models.export.files import onnx_bytes, refuse_if_too_large_for_onnx, write_exported
from models.export.registry import FORMATS, SPARSE_ONNX, Format
from models.loading.user_code import portable_name
from models.quantized.dynamic import DynamicQuantization, plan_of, with_float_inputs
from models.quantized.layers import FULL_BITS
from models.quantized.model import Quantization, QuantizedModel, float_notices, float_parts
from models.registry import LIVE
from models.runtime.acceleration import QUANTIZED_TOLERANCE, accelerate
from models.runtime.rewriting import INT16_TOLERANCE
from models.structure.cost import share_of_zeros
from models.structure.inputs import ModelInputs
from runners.deploy.evaluation import file_accuracy, task_of_run
from runners.deploy.subjects import (
    MOST_ZEROS_WHEN_DENSE,
    Subject,
    ancestor,
    chain_of,
    first_dense,
    subject_of,
)
from runners.resolve.sources import LiveSource, refuse_backbone
from utilities.calls import Arguments
from utilities.devices import has_exact_int8, timing_hardware
from utilities.errors import InputError, RunError
from utilities.files import expanded_path
from utilities.latency import Latency, take_turns
from utilities.modes import eagerly
from utilities.nesting import compared, named_tensors
from utilities.store import Run

logger = logging.getLogger("prunelab")

TIMED_BATCH_SIZES = 1, 64
# ONNX Runtime rounds in its own way, so outputs may be off by this share of the largest.
GRAPH_TOLERANCE = 1e-3
HALF_TOLERANCE = 0.02  # float16 itself rounds each layer's values by up to 0.05%
DYNAMIC_TOLERANCE, NOISE_FACTOR = 0.05, 4  # `_difference_of_dynamic` has the reason.
LEAST_SPARSITY = 0.45  # below which the sparse kernels have too few zeros to skip
NOTABLE_SPEEDUP = 1.05  # a smaller one is too easily noise
FILE, SOURCE, DENSE, ACCELERATED = "file", "source", "dense", "accelerated"


class CheckedFile(NamedTuple):
    subject: Subject  # with the free axes that the file has
    content: bytes
    module: nn.Module  # the file, read back
    difference: float | None  # the largest of an output; None if only the weights were compared


def checked_output(place: str, run: Run, format_name: str, overwrite: bool) -> Path:
    """Return the file to write. In a folder, it gets the run's name."""
    path, format = expanded_path(place), FORMATS[format_name]
    if place.endswith("/") or path.is_dir():
        path /= "-".join(filter(None, (run.name, run.variant))) + format.suffix
    ending, own_ending = path.suffix.lower(), Path(f"name{format.suffix}").suffix
    # An ordinary graph runs wherever a sparse one does, but not the reverse.
    hides_kernels = format is SPARSE_ONNX and not path.name.lower().endswith(format.suffix)
    is_other = ending != own_ending or hides_kernels
    if is_other and (format.is_graph or ending in (".onnx", ".safetensors")):
        name = path.stem.removesuffix(".sparse") + format.suffix
        raise InputError(f"{path} would be taken for another format. Try {name}.")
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
    """Export a stored run. If it is `scored`, the report has the file's test accuracy."""
    subject = subject_of(run, arch)
    if FORMATS[format_name] is SPARSE_ONNX:
        try:
            subject = subject.calibrated_for(SPARSE_ONNX, task_of_run(run, arch)[1])
        except InputError as error:
            logger.warning("Without data the file computes in float, at half the speed. %s", error)
    report = export(subject, run, format_name, output, timed, int8_weights)
    run.note_export(report)
    return report | {"accuracy": file_accuracy(run, output, arch) if scored else None}


@eagerly()
def export(
    subject: Subject, run: Run, format_name: str, output: Path, timed: bool, int8_weights: bool
) -> dict[str, Any]:
    """Write the file if it gives the model's outputs, and return what `export --json` prints."""
    refuse_backbone(run.name, subject.description, "export")
    format, config, plan = FORMATS[format_name], run.config(), subject.description.quantization
    if plan and format_name == "state_dict":
        raise InputError(
            f"{subject.name} is quantized, and a state_dict would not say how. Choose from: "
            f"{', '.join(other for other in FORMATS if other != format_name)}."
        )
    if int8_weights and not (format_name == "onnx" and plan and plan.placement != "inputs"):
        raise InputError(
            "--int8_weights is for the onnx of a PTQ run with --placement deploy, or with "
            "--pipeline dynamic."
        )
    file = written_and_checked(replace(subject, int8_weights=int8_weights), format, config)
    subject, details = file.subject, _details(file, format)

    baselines, usual = _baselines(run, subject), FORMATS["onnx"] if format.is_graph else format
    try:
        contents = {key: baseline.written(usual, config) for key, baseline in baselines.items()}
        sizes = {key: len(content) for key, content in contents.items()}
    except (InputError, RunError) as error:  # a quantized model may fit where its source does not
        logger.info("The source has no such file, so its size is that of its tensors. %s", error)
        contents, sizes = (
            {},
            {key: onnx_bytes(baseline.model) for key, baseline in baselines.items()},
        )
    flops = subject.nonzero_flops()
    # This comes after all that can refuse, so that a failed export leaves an earlier file alone.
    write_exported(output, file.content)
    timings: dict[str, list[Latency]] = {SOURCE: [], DENSE: [], ACCELERATED: []}
    if timed and subject.inputs and contents:
        logger.info("Timing it in %s.", format.runtime)
        files = {k: format.read(contents[k], b.description, b.stock) for k, b in baselines.items()}
        for key, latency in _latencies(subject, format, {FILE: file.module} | files):
            timings[key].append(latency)
    latencies = {key: list(map(asdict, own)) for key, own in timings.items()}
    summaries = {
        key: {"name": baseline.name, "bytes": sizes[key]} for key, baseline in baselines.items()
    }
    return {
        "run": run.name,
        "format": format_name,
        "output": str(output),
        "bytes": len(file.content),
        "max_logit_difference": file.difference,
        "source": summaries[SOURCE],
        "dense": summaries[DENSE] | {"latency": latencies[DENSE]} if DENSE in baselines else None,
        "theoretical_speedup": baselines[SOURCE].nonzero_flops() / flops if flops else None,
        "latency": latencies[SOURCE],
        "accelerated": latencies[ACCELERATED],
        "advice": _speed_advice(subject, format, timings),
        "runtime": format.runtime,
        "hardware": timing_hardware(),
        **details,
    }


@eagerly()
def written_and_checked(subject: Subject, format: Format, config: dict[str, Any]) -> CheckedFile:
    """Write the model to bytes, and make sure that those give its outputs when they are read."""

    def attempt(subject: Subject) -> CheckedFile:
        content = subject.written(format, config)
        module = format.read(content, subject.description, subject.stock)
        return CheckedFile(subject, content, module, _difference(subject, format, content, module))

    if format.is_graph:
        refuse_if_too_large_for_onnx(subject.model)
    subject.refuse_unfit_inputs()
    if not format.is_graph:
        return attempt(subject)
    if subject.inputs is None:
        raise InputError(
            f"{subject.name} has no record of its inputs, which hold more than tensors and "
            "numbers. Export the result of the call from Python, or choose another --format."
        )
    if not (inputs := subject.inputs.with_free_axes(subject.model)).free:
        return attempt(subject)
    try:
        return attempt(replace(subject, inputs=inputs))
    except RunError:
        fixed = attempt(subject)
        logger.info(
            "The model takes inputs of other sizes too, but its graph does not hold for them."
        )
        return fixed


@torch.no_grad()
def _difference(subject: Subject, format: Format, content: bytes, file: nn.Module) -> float | None:
    """Return the largest difference of an output, or raise RunError if it is too large."""
    model, inputs, differences = subject.model, subject.inputs, []
    if inputs is None:
        if not compared(file.state_dict(), model.state_dict(), 0)[1]:
            raise RunError("Read back, the export's weights differ, so nothing was written.")
        return None
    types, tolerance = {parameter.dtype for parameter in model.parameters()}, 0.0
    if format.is_graph:
        from models.export.onnx_export import without_bfloat16  # slow to import
        from models.export.qdq import check_steps

        tolerance = HALF_TOLERANCE if torch.float16 in types else GRAPH_TOLERANCE
        if torch.bfloat16 in types:  # the graph computes in float32, and its reference must too
            model, inputs = without_bfloat16(model, inputs)
        if format is SPARSE_ONNX:  # whose kernels round inputs to 16 bits, if at all
            model = with_float_inputs(model)
        elif plan_of(model):
            return _difference_of_dynamic(model, file, inputs)
    is_simulated = isinstance(model, QuantizedModel) and format.is_graph
    if format is SPARSE_ONNX and (is_simulated or subject.calibration):
        tolerance, is_simulated = QUANTIZED_TOLERANCE if is_simulated else INT16_TOLERANCE, False
    for case, arguments, expected, found in _outputs_of_both(model, file, inputs):
        difference, is_close = compared(found, expected, tolerance)
        differences.append(difference)
        if is_simulated and isinstance(model, QuantizedModel) and difference < torch.inf:
            check_steps(model, content, arguments.tensors[0], tolerance, subject.int8_weights)
        elif not is_close:
            raise RunError(
                f"Read back, the export's logits differ from the run's by {difference:.3g} {case}, "
                "so nothing was written. Does the model draw random numbers in evaluation, or keep "
                "tensors outside its state_dict?"
            )
    return max(differences)


def _outputs_of_both(
    model: nn.Module, file: nn.Module, inputs: ModelInputs
) -> Iterator[tuple[str, Arguments, Any, Any]]:
    """Yield each case that the file is checked on, with the model's outputs and the file's."""
    for case, arguments, may_fail in inputs.variations(getattr(file, "takes", None)):
        try:  # the model may work in place
            expected, found = (arguments.copy()(m) for m in (model, file))
        except Exception as error:  # ONNX Runtime's errors share no other base
            if may_fail:
                continue
            raise RunError(
                f"Read back, the export fails {case}, so nothing was written: {error}"
            ) from None
        yield case, arguments, expected, found


def _difference_of_dynamic(model: nn.Module, file: nn.Module, inputs: ModelInputs) -> float:
    """A code that is rounded the other way changes the later ones, and a graph that computes fewer
    rows finds other ranges. So the file may be off by a few times what rounding the inputs does to
    the model. One case has too few values to tell that, so all are pooled.
    """
    twin, cases = with_float_inputs(model), []
    for case, arguments, expected, found in _outputs_of_both(model, file, inputs):
        if compared(found, expected, 0)[0] == torch.inf:
            raise RunError(f"Read back, the export has other outputs {case}. Nothing was written.")
        outputs = map(named_tensors, (found, expected, arguments.copy()(twin)))
        cases.append(zip(*(output.values() for output in outputs), strict=True))
    largest = 0.0
    for tensors in zip(*cases, strict=True):
        sides = zip(*tensors, strict=True)
        found, expected, unrounded = (torch.cat([t.flatten() for t in side]) for side in sides)
        difference, is_close = compared(found, expected, DYNAMIC_TOLERANCE)
        if not is_close and difference > NOISE_FACTOR * compared(unrounded, expected, 0)[0]:
            raise RunError(
                f"Read back, the export's outputs differ from the run's by {difference:.3g}, which "
                "rounding does not explain, so nothing was written."
            )
        largest = max(largest, difference)
    return largest


def _details(file: CheckedFile, format: Format) -> dict[str, Any]:
    """Tell what a user of the file should know, and return what the report holds of it."""
    subject, description = file.subject, file.subject.description
    details: dict[str, Any] = {}
    if format.is_graph:
        graph: Any = file.module
        details["inputs"] = {value.name: value.shape for value in graph.session.get_inputs()}
        details["outputs"] = {value.name: value.shape for value in graph.session.get_outputs()}
        details["conditions"] = graph.conditions()
        shapes = (f"{k} ({', '.join(map(str, shape))})" for k, shape in details["inputs"].items())
        logger.info("The graph takes %s.", ", ".join(shapes))
        if details["conditions"]:
            logger.info("It refuses an input unless %s.", " and ".join(details["conditions"]))
    elif description.quantization:
        logger.info("It holds quantizers, which PyTorch only simulates; onnx has integer kernels.")
    elif description.widths and description.stock_flops:
        logger.info("Channels were removed, so the stock class needs narrowing; onnx does not.")
    if subject.inputs is None:
        logger.info("The run has no record of its inputs, so only the weights were compared.")
    if isinstance(subject.model, QuantizedModel):
        parts = float_parts(subject.model)
        details["left_in_float"] = {part.name: part.reason for part in parts}
        for notice in float_notices(parts):
            logger.info("%s", notice)
    return details


def _baselines(run: Run, subject: Subject) -> dict[str, Subject]:
    """Load the run's source, and the dense model of its chain if the source was compressed too."""
    if subject.stock is not None:
        model, description = LiveSource(subject.stock).copy().eval(), subject.description.stock()
        name = f"the {portable_name(description.arch).removeprefix(LIVE)} that was passed in"
        return {SOURCE: Subject(name, description, model, subject.inputs, model)}
    chain = chain_of(run)
    baselines = {SOURCE: ancestor(chain[1] if len(chain) > 1 else None, subject)}
    if len(chain) > 1 and not first_dense(chain[:2]):
        baselines[DENSE] = ancestor(first_dense(chain), subject)
    return baselines


def _latencies(
    subject: Subject, format: Format, files: dict[str, nn.Module]
) -> Iterator[tuple[str, Latency]]:
    """At each batch size, time the `FILE` against the `SOURCE` and against the `DENSE` model, and
    the `ACCELERATED` model against the dense one. Where there is no other, the source is dense.
    """
    dense = DENSE if DENSE in files else SOURCE
    tries_kernels = format is not SPARSE_ONNX and share_of_zeros(subject.model) >= LEAST_SPARSITY
    for size, arguments in subject.batches(TIMED_BATCH_SIZES).items():
        models = dict(files)
        try:
            if tries_kernels:
                models[ACCELERATED] = accelerate(subject.model, arguments)
        except Exception as error:  # the file is written by now, so this must not fail the export
            logger.info("prunelab.accelerate was not timed. %s", error)
            tries_kernels = False
        try:
            timings = take_turns(models, arguments)
        except InputError as error:  # a graph's conditions may exclude this batch size
            logger.info("Batch %d was not timed. %s", size, error)
            continue
        yield SOURCE, timings.latency(SOURCE, FILE, size)
        yield DENSE, timings.latency(dense, FILE, size)
        if tries_kernels:
            yield ACCELERATED, timings.latency(dense, ACCELERATED, size)


def _speed_advice(subject: Subject, format: Format, timings: dict[str, list[Latency]]) -> list[str]:
    """Say what would help if the file of a compressed model is no faster than the dense model."""
    description = subject.description
    if not (slow := [timing for timing in timings[DENSE] if timing.speedup < NOTABLE_SPEEDUP]):
        return []
    if format is SPARSE_ONNX:
        cause = "The sparse kernels gain from about 60% zeros on, and little on small layers."
    elif plan := description.quantization:
        cause = _advice_on_integers(plan, format, subject.int8_weights)
    elif description.stock_flops or description.transformer:
        cause = (
            "Narrower layers gain little where they are small, or no multiple of the vector "
            "width. Lower --target_flops, or with --pattern channel try --channel_multiple 16."
        )
    elif share_of_zeros(subject.model) > MOST_ZEROS_WHEN_DENSE:
        cause = "Dense kernels multiply the zeros too. --pattern channel is faster in any runtime."
    else:
        return []
    verdict = "slower" if any(t.speedup < 1 / NOTABLE_SPEEDUP for t in slow) else "no faster"
    sizes = " and ".join(str(timing.batch_size) for timing in slow)
    advice = [f"At batch {sizes} the file is {verdict} than the dense model. {cause}"]
    best = max(timings[ACCELERATED], key=lambda timing: timing.speedup, default=None)
    if best and best.speedup >= NOTABLE_SPEEDUP:
        advice.append(
            f"prunelab.accelerate runs it {best.speedup:.2f}x as fast at batch {best.batch_size}, "
            "from a compact file or the run. A .sparse.onnx file has those kernels too."
        )
    return advice


def _advice_on_integers(
    plan: Quantization | DynamicQuantization, format: Format, int8_weights: bool
) -> str:
    if not format.is_graph:
        return (
            "PyTorch only simulates the quantizers. For integer kernels, use --format onnx, or run "
            "this file under prunelab.accelerate."
        )
    if isinstance(plan, DynamicQuantization):
        return (
            "After --pipeline dynamic only linear layers run in integers, and small ones gain "
            "little. Convolutions need another --pipeline."
        )
    if plan.placement != "deploy":
        return "After --placement inputs the layers run in float. Quantize with --placement deploy."
    has_uint8 = not int8_weights and any(bits == FULL_BITS for bits, _ in plan.bits.values())
    if has_uint8 and has_exact_int8():
        return "Its weights are uint8. This processor is faster, and exact, with --int8_weights."
    if has_uint8:
        return (
            "This processor has no VNNI, without which 8-bit weights are slow. Quantize with "
            "--weight_bits 7, which has faster kernels here, or export the float model. For a "
            "processor with VNNI, export there with --int8_weights."
        )
    return (
        "The conversions between float and integers cost more than these layers save"
        f"{'' if has_exact_int8() else ' without VNNI'}. For speed, export the float model."
    )
