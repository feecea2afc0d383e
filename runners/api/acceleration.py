"""`accelerate`: a model, or a file of one, on the sparse kernels."""

import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from models.runtime import acceleration
from models.runtime.accelerated import Accelerated
from models.runtime.program import CALIBRATION_BATCH_SIZE, N_CALIBRATION_SAMPLES
from runners.api.loading import load
from runners.api.process import borrowed_process
from runners.deploy.subjects import noise_inputs
from runners.resolve.sources import LiveSource
from runners.resolve.stored_sources import source_at
from runners.resolve.texts import text_rows, tokenized
from utilities.calls import Arguments, as_arguments, takes_tokens, unwrapped
from utilities.data.text_split import TextSplit
from utilities.errors import InputError
from utilities.names import counted
from utilities.nesting import n_samples_in, sliced

logger = logging.getLogger("prunelab")

MOST_EXAMPLE_TEXTS = 32  # the size of the batches of `encode`


def accelerate(
    model: nn.Module | str | os.PathLike[str],
    example_input: Any = None,
    *,
    calibration: Any = None,
    tokenizer: Any = None,
    tune: bool = True,
    verbose: bool = True,
) -> Accelerated:
    """Run a pruned model on CPU kernels that skip its zeros.

    Args:
        model: Any module, also a quantized one. It is left as it is. Or a run or an exported file
            that `load` opens by itself.
        example_input: A tensor, a tuple of arguments or a dict of keywords. The fastest way to run
            the model is chosen for its size; other sizes work too. For a run or a file, it defaults
            to one sample. Strings stand for a batch of up to 32 texts of their mean length.
        calibration: Batches like those that the model will get, such as a `DataLoader`. With them
            the kernels compute in 16 bits, which is twice as fast. Labels are passed over, and the
            first 256 samples are used. Of a list of strings, they are drawn at random.
        tokenizer: The Hugging Face tokenizer for strings. A SentenceTransformer has one.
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
        model = unwrapped(model)
        if texts := _texts("example", example_input, model, tokenizer):
            batch = replace(texts, batch_size=MOST_EXAMPLE_TEXTS).first_batch.content
            example_input = {key: value for key, value in batch.items() if key != "labels"}
        if texts := _texts("calibration", calibration, model, tokenizer):
            texts = replace(texts, batch_size=CALIBRATION_BATCH_SIZE)
            calibration = [batch.content for batch in texts.sampled(N_CALIBRATION_SAMPLES, 0)]
        example = as_arguments(example_input).by_name(model)
        batches = [] if calibration is None else _calibration_batches(calibration, example)
        fast = acceleration.accelerate(LiveSource(model).copy(), example, tune, batches)
        n_covered = sum(placement.is_on_kernels for placement in fast.table)
        logger.info(
            "The sparse kernels run %d of %s. Print the model to see which, and why.",
            *(n_covered, counted(len(fast.table), "layer")),
        )
    return fast


def _texts(name: str, data: Any, model: nn.Module, tokenizer: Any) -> TextSplit | None:
    """Return None unless the data is texts to tokenize. Some models take strings themselves."""
    if tokenizer is None and not takes_tokens(model):
        return None
    rows = text_rows([data] if isinstance(data, str) and name == "example" else data)
    return tokenized(name, rows, model, tokenizer) if rows else None


def _example_for(reference: str) -> Any:
    """Return None if the run or file does not tell what its model takes."""
    description = source_at(reference, None).described()
    inputs = description and noise_inputs(description)
    return inputs and inputs.batch(1).arguments


def _calibration_batches(data: Any, example: Arguments) -> list[Arguments]:
    """Take from each batch the parts that the example has, in pieces that fit the memory."""
    if not isinstance(data, Iterable) or isinstance(data, str):
        raise InputError(f"calibration takes batches of inputs, and got {type(data).__name__}.")
    pieces, n_samples = [], 0
    for batch in [data] if isinstance(data, Tensor | Mapping) else data:
        call = _like(example, batch)
        size = min(n_samples_in(call.tensors), N_CALIBRATION_SAMPLES - n_samples)
        for start in range(0, size, CALIBRATION_BATCH_SIZE):
            part = slice(start, min(start + CALIBRATION_BATCH_SIZE, size))
            tensors = iter(sliced(tuple(call.tensors), part))
            pieces.append(call.mapped(lambda _, tensors=tensors: next(tensors).clone()))  # type: ignore[misc]
        if (n_samples := n_samples + size) == N_CALIBRATION_SAMPLES:
            break
    if not pieces:
        raise InputError("calibration has no samples. Leave it out to stay in float.")
    return pieces


def _like(example: Arguments, batch: Any) -> Arguments:
    if (
        isinstance(batch, tuple | list)
        and batch
        and isinstance(batch[0], Mapping)
        and example.keywords
    ):
        batch = batch[0]
    given = as_arguments(tuple(batch) if isinstance(batch, list) else batch)
    keywords = {key: given.keywords[key] for key in example.keywords if key in given.keywords}
    constants = {k: v for k, v in example.keywords.items() if not isinstance(v, Tensor)}
    call = Arguments(given.positional[: len(example.positional)], {**example.keywords, **keywords})
    lacks_keyword = any(key not in keywords and key not in constants for key in example.keywords)
    kinds = [[f"{t.dtype} with {t.dim()} axes" for t in one.tensors] for one in (example, call)]
    if lacks_keyword or kinds[0] != kinds[1]:
        found = ", ".join([*given.keywords, *kinds[1]]) or type(batch).__name__
        raise InputError(
            f"A batch of calibration has {found}. Like the example, it needs "
            f"{', '.join([*example.keywords, *kinds[0]])}."
        )
    if not all(tensor.isfinite().all() for tensor in call.tensors):
        raise InputError("A batch of calibration holds NaN or infinity.")
    return call
