"""What to do when an exported file is slower than the dense model, or no faster."""

from models.export.formats import ONNX_WITH_INT8_WEIGHTS, Format
from models.export.processor import has_exact_int8
from models.quantized.layers import FULL_BITS
from models.quantized.model import Quantization
from runners.api.export_timing import ExportTimings
from runners.api.lineage import MOST_ZEROS_WHEN_DENSE
from runners.api.readback import Subject

NOTABLE_CHANGE = 1.05  # a smaller one is too easily noise


def speed_advice(subject: Subject, format: Format, timings: ExportTimings) -> list[str]:
    """Sentences for the report; none if the file is faster, or the model is dense."""
    description = subject.description
    slow = [timing for timing in timings.over_dense if timing.speedup < NOTABLE_CHANGE]
    if not slow:
        return []
    is_slower = any(timing.speedup < 1 / NOTABLE_CHANGE for timing in slow)
    sizes = " and ".join(str(timing.batch_size) for timing in slow)
    opening = (
        f"At batch {sizes} the file is {'slower' if is_slower else 'no faster'} than the dense "
        "model."
    )
    best = max(timings.accelerated, key=lambda timing: timing.speedup, default=None)
    ours = []
    if best and best.speedup >= NOTABLE_CHANGE:
        ours.append(
            f"prunelab.accelerate runs it {best.speedup:.2f}x as fast at batch {best.batch_size}, "
            "from a compact file or the run."
        )
    if plan := description.quantization:
        cause = _for_integers(plan, format, has_exact_int8())
    elif description.stock_flops or description.transformer:
        cause = (
            "Narrower layers gain little where they are small, or no multiple of the vector "
            "width. Lower --target_flops, or with --pattern channel try --channel_multiple 16."
        )
    elif subject.sparsity() > MOST_ZEROS_WHEN_DENSE:
        cause = "Dense kernels multiply the zeros too. --pattern channel is faster in any runtime."
    else:
        return []
    return [f"{opening} {cause}", *ours]


def _for_integers(plan: Quantization, format: Format, exact_int8: bool) -> str:
    if format.runtime == "PyTorch":
        return (
            "PyTorch only simulates the quantizers. For integer kernels, use --format onnx, or run "
            "this file under prunelab.accelerate."
        )
    if plan.placement != "deploy":
        return "After --placement inputs the layers run in float. Quantize with --placement deploy."
    has_uint8 = format is not ONNX_WITH_INT8_WEIGHTS and any(
        bits == FULL_BITS for bits, _ in plan.bits.values()
    )
    if has_uint8 and exact_int8:
        return "Its weights are uint8. This processor is faster, and exact, with --int8_weights."
    if has_uint8:
        return (
            "This processor has no VNNI, without which 8-bit weights are slow. Quantize with "
            "--weight_bits 7, which has faster kernels here, or export the float model. For a "
            "processor with VNNI, export there with --int8_weights."
        )
    return (
        "The conversions between float and integers cost more than these layers save"
        f"{'' if exact_int8 else ' without VNNI'}. For speed, export the float model."
    )
