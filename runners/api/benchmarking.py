"""Timing a model in every runtime, beside the dense model that it came from."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from models.export.formats import FORMATS
from models.export.processor import has_exact_int8
from models.export.runtime_names import ONNXRUNTIME_INT8, PRUNELAB
from models.export.runtimes import Deployment
from models.runtime.acceleration import QUANTIZED_TOLERANCE
from models.structure.inputs import ModelInputs
from runners.api.benchmarked import model_and_source
from runners.api.readback import Subject, refuse_unfit_inputs
from utilities.calls import Arguments
from utilities.devices import device_name
from utilities.errors import InputError, RunError, memory_advice
from utilities.metrics.latency import Timings, take_turns
from utilities.nesting import compared, named_tensors
from utilities.seeding import CPU, generator_for

logger = logging.getLogger("prunelab")

MODEL, SOURCE = "model", "source"
FLOAT_TOLERANCE = FORMATS["onnx"].tolerance  # of the largest output


class Place(NamedTuple):
    side: str  # MODEL or SOURCE
    runtime: str


@dataclass(frozen=True)
class Contender:
    module: nn.Module
    difference: float  # of its outputs from the model's own, as a share of the largest
    agrees: bool


def benchmark(
    given: dict[str, Any], batch_sizes: Sequence[int], runtimes: Sequence[str]
) -> dict[str, Any]:
    """The report that `benchmark --json` prints. It uses as many threads as PyTorch has.

    Args:
        given: The flags that name the model, as `evaluate` takes them.
        batch_sizes: Each gets a race of its own.
        runtimes: One that is missing, or cannot take the model, is listed under `left_out`.

    Example:
        benchmark({"checkpoint": "small.compact.safetensors"}, [1], ["onnxruntime", "prunelab"])
    """
    model, source = model_and_source(given)
    refuse_unfit_inputs(model, FORMATS["compact"])
    inputs = _inputs(model, max(batch_sizes))
    if not inputs.has_batch:
        logger.info("These inputs have no batch axis, so they are timed as they are.")
        batch_sizes = (1,)
    sides = {MODEL: model} | ({SOURCE: source} if source else {})
    race = Race({side: Deployment(s.model, inputs) for side, s in sides.items()}, runtimes)
    batches = [race.at(size) for size in batch_sizes]
    return {
        "model": model.name,
        "source": source and source.name,
        "is_quantized": race.sides[MODEL].is_quantized,
        "hardware": {
            "name": device_name(CPU),
            "threads": torch.get_num_threads(),
            "exact_int8": has_exact_int8(),
        },
        "batches": batches,
        "left_out": race.reasons(),
    }


def _inputs(subject: Subject, n_samples: int) -> ModelInputs:
    """For images, noise with the spread of normalised ones."""
    if subject.inputs:
        return subject.inputs
    shape = (n_samples, *subject.description.input_shape)
    return ModelInputs(Arguments((torch.randn(shape, generator=generator_for("export")),)), (0,))


class Race:
    """A model, and its dense source if it has one, in each runtime that takes them."""

    def __init__(self, sides: dict[str, Deployment], runtimes: Sequence[str]) -> None:
        self.sides, self.runtimes = sides, runtimes
        self.left_out: dict[Place, str] = {}

    def at(self, batch_size: int) -> dict[str, Any]:
        arguments = self.sides[MODEL].inputs.batch(batch_size).arguments
        field = self._contenders(MODEL, batch_size, arguments)
        if not field:
            raise InputError(" ".join(f"{name}: {why}" for name, why in self.reasons().items()))
        if SOURCE in self.sides:
            field |= self._contenders(SOURCE, batch_size, arguments)
        logger.info("Batch %d: timing.", batch_size)
        timings = take_turns({place: c.module for place, c in field.items()}, arguments)
        baseline = _baseline(field, timings)
        report: dict[str, Any] = {"batch_size": batch_size, "baseline": baseline._asdict()}
        report |= {MODEL: {}, SOURCE: {}}
        for place, contender in field.items():
            report[place.side][place.runtime] = _entry(place, contender, timings, baseline)
        ours: Any = field.get(Place(MODEL, PRUNELAB))
        return report | {"layers": list(map(asdict, ours.module.table)) if ours else []}

    def reasons(self) -> dict[str, str]:
        """By runtime. The model's reason stands for the source's too."""
        reasons: dict[str, str] = {}
        for (side, runtime), reason in self.left_out.items():
            reasons.setdefault(runtime, reason if side == MODEL else f"For the source: {reason}")
        return reasons

    def _contenders(self, side: str, size: int, arguments: Arguments) -> dict[Place, Contender]:
        deployment, contenders = self.sides[side], {}
        with torch.no_grad():
            expected = arguments.mapped(torch.clone)(deployment.model)  # which may work in place
        logger.info("Batch %d: preparing the %s.", size, side)
        for place in (Place(side, runtime) for runtime in self.runtimes):
            if place in self.left_out:
                continue
            try:
                module = deployment.running_in(place.runtime, size)
                found = _outputs(module, arguments)
            except (InputError, RunError) as error:
                self.left_out[place] = str(error)
                continue
            is_rounded = deployment.is_quantized or place.runtime == ONNXRUNTIME_INT8
            tolerance = QUANTIZED_TOLERANCE if is_rounded else FLOAT_TOLERANCE
            difference, agrees = compared(found, expected, tolerance)
            contenders[place] = Contender(module, difference / (_largest(expected) or 1), agrees)
            if not agrees:
                logger.warning(
                    "In %s, the %s's outputs are off by %.2g of the largest, so that time is not "
                    "that of the same model.",
                    *(place.runtime, side, contenders[place].difference),
                )
        return contenders


@torch.no_grad()
def _outputs(module: nn.Module, arguments: Arguments) -> Any:
    try:
        return arguments.mapped(torch.clone)(module)
    except Exception as error:  # the runtimes' errors share no other base
        if memory_advice(error):
            raise
        raise RunError(f"The model fails there: {error}") from None


def _largest(outputs: Any) -> float:
    tensors = (t.double().nan_to_num(0, 0, 0) for t in named_tensors(outputs).values() if t.numel())
    return max((float(tensor.abs().max()) for tensor in tensors), default=0.0)


def _baseline(field: dict[Place, Contender], timings: Timings[Place]) -> Place:
    """The dense source's fastest float runtime whose outputs are right, or the next best thing."""

    def shortcomings(place: Place) -> tuple[bool, ...]:
        return place.side != SOURCE, not field[place].agrees, place.runtime == ONNXRUNTIME_INT8

    return min(field, key=lambda place: (shortcomings(place), timings.ms(place)))


def _entry(
    place: Place, contender: Contender, timings: Timings[Place], baseline: Place
) -> dict[str, Any]:
    speedup, int8 = timings.speedup(place, baseline), Place(SOURCE, ONNXRUNTIME_INT8)
    over_int8 = timings.speedup(place, int8).median if int8 in timings.rounds else None
    return {
        "ms": timings.ms(place),
        "speedup": speedup.median,
        "quartiles": speedup.quartiles,
        "speedup_over_int8": over_int8,
        "difference": contender.difference,
        "agrees": contender.agrees,
    }
