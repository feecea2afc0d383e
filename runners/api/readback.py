"""Writing a model in a format, and making sure that those bytes give its outputs."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from models.description import ModelDescription
from models.export.checksums import sealed
from models.export.formats import ONNX_WITH_INT8_WEIGHTS, Format
from models.export.metadata import FileMetadata
from models.export.onnx_writing import refuse_if_too_large
from models.quantized.model import QuantizedModel
from models.structure.cost import share_of_zeros, weight_metrics
from models.structure.inputs import ModelInputs
from utilities.calls import Arguments
from utilities.errors import InputError, RunError
from utilities.modes import eagerly
from utilities.nesting import compared, tensors_in
from utilities.seeding import generator_for

logger = logging.getLogger("prunelab")

CHECKED_BATCH_SIZES = (1, 5)
HALF_TOLERANCE = 0.02  # float16 itself rounds each layer's values by up to 0.05%


@dataclass(frozen=True)
class Subject:
    name: str
    description: ModelDescription
    model: nn.Module
    inputs: ModelInputs | None = None  # for the user's own data, if they are known
    stock: nn.Module | None = None  # the model that was passed in; nothing else builds its class

    @property
    def can_run(self) -> bool:
        return self.inputs is not None or not self.description.has_own_data

    def written(self, format: Format, config: dict[str, Any]) -> bytes:
        metadata = FileMetadata.of(self.name, self.description, config)
        return sealed(format.write(self.model, metadata, self.inputs))

    def sparsity(self) -> float:
        return share_of_zeros(self.model)

    def nonzero_flops(self) -> int:
        example = self.inputs.batch(1).arguments if self.inputs else self.description.input_shape
        return weight_metrics(self.model, example)["nonzero_inference_flops"]

    def batches(self, sizes: tuple[int, ...], format: Format) -> dict[int, Arguments]:
        """By their size. Inputs without a batch axis, such as a list of images, have only one."""
        if self.inputs is None:
            return {size: Arguments((_images(size, self.description, format),)) for size in sizes}
        sizes = sizes if self.inputs.has_batch else (1,)
        return {size: self.inputs.batch(size).arguments for size in sizes}


@torch.no_grad()
def refuse_unfit_inputs(subject: Subject, format: Format) -> None:
    inputs, is_graph = subject.inputs, format.runtime != "PyTorch"
    if is_graph:
        refuse_if_too_large(subject.model)
    if is_graph and not subject.can_run:
        raise InputError(
            f"{subject.name} has no record of its inputs, which hold more than tensors and "
            "numbers. Export the result of the call from Python, or choose another --format."
        )
    if is_graph and inputs and not inputs.holds_only(int, float, str):
        raise InputError(
            "ONNX needs a model whose forward the loss calls, with tensors in tuples, lists or "
            "dicts. Choose another --format."
        )
    try:
        if subject.can_run:
            subject.batches((1,), format)[1](subject.model)
    except Exception as error:  # the model's own code can raise anything
        raise InputError(
            f"The model fails on inputs like those of its run ({type(error).__name__}: {error}). "
            "Has its class or its dtype changed since?"
        ) from error


@eagerly()
def written_and_checked(
    subject: Subject, format: Format, config: dict[str, Any]
) -> tuple[Subject, bytes, nn.Module, float | None]:
    """The subject with the free axes that it got, the file, its model, and how far that is off."""

    def attempt(subject: Subject) -> tuple[Subject, bytes, nn.Module, float | None]:
        content = subject.written(format, config)
        reloaded = format.read(content, subject.description, subject.stock)
        difference = _check(_as_in(format, subject), content, reloaded, format)
        return subject, content, reloaded, difference

    if format.runtime == "PyTorch" or subject.inputs is None:
        return attempt(subject)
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


def _as_in(format: Format, subject: Subject) -> Subject:
    """A graph computes in float32 what the model does in bfloat16, and its reference must too."""
    has_bfloat16 = any(p.dtype == torch.bfloat16 for p in subject.model.parameters())
    if not (has_bfloat16 and format.tolerance and subject.inputs):
        return subject
    from models.export.own_onnx import without_bfloat16

    model, inputs = without_bfloat16(subject.model, subject.inputs)
    return replace(subject, model=model, inputs=inputs)


@torch.no_grad()
def _check(subject: Subject, content: bytes, reloaded: nn.Module, format: Format) -> float | None:
    """The largest difference of an output; None if only the weights could be compared."""
    if not subject.can_run:
        if not compared(reloaded.state_dict(), subject.model.state_dict(), 0)[1]:
            raise RunError("Read back, the export's weights differ, so nothing was written.")
        return None
    differences, tolerance = [], format.tolerance
    if tolerance and any(p.dtype == torch.float16 for p in subject.model.parameters()):
        tolerance = HALF_TOLERANCE
    for case, arguments, may_fail in _cases(subject, reloaded, format):
        try:  # the model may work in place
            expected, found = (arguments.mapped(torch.clone)(m) for m in (subject.model, reloaded))
        except Exception as error:  # ONNX Runtime's errors share no other base
            if may_fail:
                continue
            raise RunError(
                f"Read back, the export fails {case}, so nothing was written: {error}"
            ) from None
        difference, is_close = compared(found, expected, tolerance)
        differences.append(difference)
        if (
            isinstance(subject.model, QuantizedModel)
            and format.tolerance
            and difference < torch.inf
        ):
            from models.export.qdq import check_steps

            (images,) = tensors_in((arguments.positional, arguments.keywords))
            int8_weights = format is ONNX_WITH_INT8_WEIGHTS
            check_steps(subject.model, content, images, format.tolerance, int8_weights)
        elif not is_close:
            raise RunError(
                f"Read back, the export's logits differ from the run's by {difference:.3g} {case}, "
                "so nothing was written. Does the model draw random numbers in evaluation, or keep "
                "tensors outside its state_dict?"
            )
    return max(differences)


def _cases(
    subject: Subject, reloaded: Any, format: Format
) -> Iterator[tuple[str, Arguments, bool]]:
    """Each batch size, and other sizes of each axis that the graph leaves free. The flag says that
    the model or the file may refuse the case.
    """
    for size, arguments in subject.batches(CHECKED_BATCH_SIZES, format).items():
        yield f"at batch size {size}", arguments, False
    if inputs := subject.inputs:
        for extent, size in ((extent, n) for extent, sizes in inputs.free for n in (*sizes, 1)):
            arguments = inputs.batch(3).stretched(extent, size).arguments
            if reloaded.takes(*arguments.positional, **arguments.keywords):
                yield f"at a size of {size} on axis {extent[0]}", arguments, size == 1


def _images(size: int, description: ModelDescription, format: Format) -> Tensor:
    """Noise with the spread of normalised images, in the layout that the runtime works in."""
    images = torch.randn(size, *description.input_shape, generator=generator_for("export", size))
    is_torch = format.runtime == "PyTorch"
    return images.contiguous(memory_format=torch.channels_last) if is_torch else images
