"""`accelerate`: a model, or a file of one, on the sparse kernels."""

import logging
import os
from typing import Any

import torch
from torch import nn

from models.description import ModelDescription
from models.export.files import read_metadata
from models.export.registry import is_onnx
from models.runtime import acceleration
from models.runtime.acceleration import Accelerated
from runners.api.loading import load
from runners.api.process import borrowed_process
from runners.resolve.sources import LiveSource
from runners.resolve.stored_sources import RunSource, locate
from utilities.calls import unwrapped
from utilities.errors import InputError
from utilities.names import counted
from utilities.seeding import generator_for
from utilities.store import Run

logger = logging.getLogger("prunelab")


def accelerate(
    model: nn.Module | str | os.PathLike[str],
    example_input: Any = None,
    *,
    tune: bool = True,
    verbose: bool = True,
) -> Accelerated:
    """Run a pruned model on CPU kernels that skip its zeros.

    Args:
        model: Any module, also a quantized one. It is left as it is. Or a run or an exported file
            that `load` opens by itself.
        example_input: A tensor, a tuple of arguments or a dict of keywords. The kernels are tuned
            for its size and for the present number of threads; other sizes work too. For a run or
            a file, it defaults to one sample.
        tune: False times nothing, and puts every layer that the kernels cover on them.
        verbose: False prints nothing.

    Returns:
        A module for inference, which is called like the model, from any number of threads.
        Printing it shows where each layer runs and why, and `.table` has the same as a list.

    Raises:
        InputError: The model fails on the example, or there is no C compiler.

    Example:
        fast = prunelab.accelerate(result.model, images[:1])
        print(fast)
        logits = fast(images)
    """
    if isinstance(model, str | os.PathLike):
        example_input = _example_for(os.fspath(model)) if example_input is None else example_input
        model = load(model)
    kind = type(model).__name__
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule | Accelerated):
        raise InputError(
            f"accelerate takes a PyTorch module, such as result.model, and got {kind}."
        )
    if next(model.parameters(), None) is None:
        raise InputError(
            f"{kind} has no parameters. In place of an ONNX file, export a compact one."
        )
    if example_input is None:
        raise InputError("accelerate needs an example input, as in accelerate(model, images[:1]).")
    with borrowed_process(verbose):
        fast = acceleration.accelerate(LiveSource(unwrapped(model)).copy(), example_input, tune)
        n_covered = sum(placement.runs_on != "PyTorch" for placement in fast.table)
        logger.info(
            "The sparse kernels run %d of %s. Print the model to see which, and why.",
            *(n_covered, counted(len(fast.table), "layer")),
        )
    return fast


def _example_for(reference: str) -> Any:
    """None if the run or file does not tell."""
    found = locate(reference, None)
    description: ModelDescription | None = None
    if isinstance(found, Run):
        description = RunSource(found).described()
    elif not is_onnx(found) and (metadata := read_metadata(found)):
        description = metadata.description
    if description and description.inputs:
        return description.inputs.noise().batch(1).arguments
    if description and description.input_shape:
        return torch.randn(1, *description.input_shape, generator=generator_for("example"))
    return None
