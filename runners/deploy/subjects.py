"""The model that is exported or timed, and the earlier models that it is compared with."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from models.description import ModelDescription, build_model
from models.export.files import METADATA_KEY, FileMetadata, with_checksum
from models.export.registry import SPARSE_ONNX, Format
from models.loading.user_code import is_from_file, portable_name
from models.registry import LIVE
from models.runtime.program import CALIBRATION_BATCH_SIZE, N_CALIBRATION_SAMPLES
from models.structure.cost import weight_metrics
from models.structure.inputs import ModelInputs
from runners.resolve.sources import Source
from runners.resolve.stored_sources import OnnxSource, RunSource
from runners.resolve.trust import refuse_unnamed_file
from strategies.tasks.base import Task
from utilities.calls import Arguments, as_arguments
from utilities.errors import InputError
from utilities.seeding import CPU, generator_for
from utilities.store import Run

MOST_ZEROS_WHEN_DENSE = 0.01  # as a share of the weights


@dataclass(frozen=True)
class Subject:
    """A model on the CPU, with all that it takes to write it to a file and to run it."""

    name: str
    description: ModelDescription
    model: nn.Module
    inputs: ModelInputs | None  # None if its run has no record of them
    stock: nn.Module | None = None  # the model that was passed in; nothing else builds its class
    int8_weights: bool = False  # in ONNX, for a quantized model's weights of 8 bits
    calibration: Sequence[Arguments] = ()  # with which a sparse graph computes in 16 bits

    def written(self, format: Format, config: dict[str, Any]) -> bytes:
        record = FileMetadata.of(self.name, self.description, config).model_dump_json()
        options = {
            "inputs": self.inputs,
            "int8_weights": self.int8_weights,
            "calibration": self.calibration,
        }
        return with_checksum(format.write(self.model, {METADATA_KEY: record}, **options))

    def calibrated_for(self, format: Format, task: Task) -> "Subject":
        """Take inputs from the training data, if the format has use for them."""
        if format is not SPARSE_ONNX or not task.data.train:
            return self
        samples = task.data.train.balanced_subset(N_CALIBRATION_SAMPLES)
        batches = task.batch_arguments(self.model, samples, CALIBRATION_BATCH_SIZE)
        return replace(self, calibration=[as_arguments(batch).copy() for batch in batches])

    def batches(self, sizes: tuple[int, ...]) -> dict[int, Arguments]:
        """Make a batch of each size. Inputs without a batch axis, such as a list, give only one."""
        if self.inputs is None:
            return {}
        sizes = sizes if self.inputs.has_batch else (1,)
        return {size: self.inputs.batch(size).arguments for size in sizes}

    def nonzero_flops(self) -> int:
        batch = self.batches((1,)).get(1)
        return weight_metrics(self.model, batch)["nonzero_inference_flops"] if batch else 0

    @torch.no_grad()
    def refuse_unfit_inputs(self) -> None:
        try:
            for batch in self.batches((1,)).values():
                batch(self.model)
        except Exception as error:  # the model's own code can raise anything
            raise InputError(
                f"The model fails on inputs like those of its run ({type(error).__name__}: "
                f"{error}). Has its class or its dtype changed since?"
            ) from error


def noise_inputs(description: ModelDescription) -> ModelInputs | None:
    """Make inputs like the model's without its data. Return None if there is no record of them."""
    if description.has_own_data:
        return description.inputs.noise() if description.inputs else None
    return ModelInputs.noise(description.input_shape)


def with_named_code(
    origin: Source, stored: ModelDescription, arch: str | None = None
) -> ModelDescription:
    """Refuse to build a model by code that the user has not named.

    `arch` finds a moved file, or names the class of a model that was passed in from Python.
    """
    if arch is not None:
        return described_as(stored, arch, origin.name)
    if isinstance(origin, RunSource):
        refuse_unnamed_file(stored.arch, origin.run)
    elif is_from_file(stored.arch) and not isinstance(origin, OnnxSource):
        raise InputError(
            f"{origin.name} was built by {stored.arch}. Name that file's place with --arch."
        )
    return stored


def described_as(description: ModelDescription, arch: str, name: str) -> ModelDescription:
    """Put in the architecture that the user named, unless it is another one."""
    old = description.arch
    if not old.startswith(LIVE) and portable_name(arch) != portable_name(old):
        raise InputError(f"{name} is a {old}, not a {arch}. Leave --arch out.")
    return description.model_copy(update={"arch": arch})


def subject_of(run: Run, arch: str | None) -> Subject:
    source = RunSource(run)
    description = with_named_code(source, source.described(), arch)
    model = source.load(description, CPU).eval()
    return Subject(run.name, description, model, noise_inputs(description))


def chain_of(run: Run) -> list[Run]:
    """List the run, its source, and so on, as far as the store has them with the same head."""
    chain = []
    for link in run.chain():
        chain.append(link)
        if "probe" in link.result():
            break
    return chain


def first_dense(chain: list[Run]) -> Run | None:
    """Return the chain's earliest run, unless that is the only one or was compressed already."""
    first = chain[-1]
    sparsity = first.result()["final"]["modular_sparsity"]
    return first if len(chain) > 1 and is_dense(RunSource(first).described(), sparsity) else None


def is_dense(description: ModelDescription, sparsity: float) -> bool:
    is_narrowed = description.stock_flops or description.transformer
    return sparsity <= MOST_ZEROS_WHEN_DENSE and not (is_narrowed or description.quantization)


def ancestor(run: Run | None, subject: Subject) -> Subject:
    """Load an earlier run's model, for the subject's inputs.

    Without a run, build the dense architecture: size and time do not depend on the values.
    """
    if run is not None:
        return replace(subject_of(run, subject.description.arch), inputs=subject.inputs)
    stock = subject.description.stock()
    model, generator = build_model(stock).eval(), generator_for("source")
    # An exporter drops tensors that are 0 or equal, as many are at initialisation.
    for parameter in model.parameters():
        parameter.detach().add_(torch.rand(parameter.shape, generator=generator), alpha=1e-3)
    return Subject(f"a dense {portable_name(stock.arch)}", stock, model, subject.inputs)
