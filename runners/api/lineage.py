"""A run's model, and the models that it came from, to compare it with."""

from dataclasses import replace

import torch

from models.description import ModelDescription, build_model
from models.loading.user_code import portable_name
from models.structure.inputs import ModelInputs
from runners.api.loading import described_as
from runners.api.readback import Subject
from runners.resolve.stored_sources import RunSource
from runners.resolve.trust import refuse_unnamed_file
from utilities.seeding import CPU, generator_for
from utilities.store.run import Run

MOST_ZEROS_WHEN_DENSE = 0.01  # as a share of the weights


def subject_of(run: Run, arch: str | None) -> Subject:
    """`arch` finds a moved file, or names the class of a model that was passed in from Python."""
    description = RunSource(run).described()
    if arch is None:
        refuse_unnamed_file(description.arch, run)
    else:
        description = described_as(description, arch, run.name)
    inputs = description.inputs.noise() if description.inputs else None
    return Subject(run.name, description, RunSource(run).load(description, CPU).eval(), inputs)


def chain_of(run: Run) -> list[Run]:
    """The run, its source, and so on, as far as the store has them with the same head."""
    chain = [run]
    while (source := chain[-1].source_run()) and "probe" not in chain[-1].result():
        if any(source.name == link.name for link in chain):  # only in an edited record
            break
        chain.append(source)
    return chain


def first_dense(chain: list[Run]) -> Run | None:
    """The chain's first run, unless that is the only one or was already compressed."""
    first = chain[-1]
    sparsity = first.result()["final"]["modular_sparsity"]
    return first if len(chain) > 1 and is_dense(RunSource(first).described(), sparsity) else None


def is_dense(description: ModelDescription, sparsity: float) -> bool:
    is_narrowed = description.stock_flops or description.transformer
    return sparsity <= MOST_ZEROS_WHEN_DENSE and not (is_narrowed or description.quantization)


def ancestor(run: Run | None, description: ModelDescription, inputs: ModelInputs | None) -> Subject:
    """An earlier run's model, for the inputs of the described one. Without a run it is the dense
    architecture: size and time do not depend on the values.
    """
    if run is not None:
        return replace(subject_of(run, description.arch), inputs=inputs)
    stock = description.stock()
    model, generator = build_model(stock).eval(), generator_for("source")
    # Except that an exporter drops tensors which are 0 or equal, as many are at initialisation.
    for parameter in model.parameters():
        parameter.detach().add_(torch.rand(parameter.shape, generator=generator), alpha=1e-3)
    return Subject(f"a dense {portable_name(stock.arch)}", stock, model, inputs)
