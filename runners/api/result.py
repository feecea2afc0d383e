"""What a call from Python returns, and the checks that its model is the one that it reports on."""

import math
import os
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from models.export.files import refuse_if_too_large_for_onnx
from models.export.registry import FORMATS, Format, chosen_format
from models.structure.inputs import ModelInputs
from models.structure.layers import EMBEDDINGS, LayerWeight, layer_name, layer_weights, prunable
from models.structure.reparametrizations import plain_view
from runners.api.process import borrowed_process
from runners.deploy.exporting import checked_output, export
from runners.deploy.subjects import Subject
from runners.report.summary import as_html, as_text
from runners.resolve.sources import LiveSource
from runners.resolve.stored_sources import RunSource
from strategies.pruning.masks import unmasked_norm
from strategies.tasks.base import Task
from strategies.tasks.evaluation import Evaluator
from utilities.calls import Arguments
from utilities.errors import InputError, RunError
from utilities.modes import evaluating
from utilities.names import listing
from utilities.nesting import tensors_in
from utilities.seeding import CPU
from utilities.snapshots import flattened
from utilities.store import Run

N_BATCHES, BATCH_SIZE = 3, 5  # on which a model is watched
# A stored run may have been scored on other hardware, or in half precision.
TOLERANCE = 0.02
# Two vectors with this many different values do not reach this cosine by chance.
N_TELLING_VALUES, PARALLEL = 6, 0.9999


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """A finished run.

    Attributes:
        model: The finished model. For a model that was passed in, it is a copy, of the same class.
        masks: For each pruned parameter, by its name, a tensor that is True where it is kept.
        metrics: The dict that `--json` prints.
        run: The record behind it, on disk if the call had an `out_dir`.

    Example:
        result = prunelab.prune(model, train_loader, validation=val_loader)
        print(result.metrics["final"]["val"]["accuracy"])
        result.export("small.onnx")
    """

    model: nn.Module
    masks: dict[str, Tensor]
    metrics: dict[str, Any]
    run: Run
    # For exports: a few samples' inputs, and a copy of the model that was passed in.
    _inputs: ModelInputs
    _stock: nn.Module | None
    _task: Task  # Its training data calibrates a sparse graph.

    @classmethod
    def of(cls, run: Run, metrics: dict[str, Any], task: Task, live: LiveSource | None) -> Self:
        """Load a run's model, so that it is the same whether it was trained now or found. It is in
        evaluation mode, on the device of the `live` source, or else on the CPU.
        """
        record, device = RunSource(run), live.device if live else CPU
        model = record.load(record.described(), task.device, live.copy() if live else None).eval()
        inputs = task.inputs(model)
        # The masks come from their file in an order that changes from one reading to the next.
        stored, places = run.masks(), {key: n for n, key in enumerate(model.state_dict())}
        keys = sorted(stored, key=lambda key: (places.get(key, len(places)), key))
        masks = {key: stored[key].to(device) for key in keys}
        confirm_zeros(model.to(device), masks, metrics["final"])
        return cls(model, masks, metrics, run, inputs, live.original if live else None, task)

    def with_own_stock(self) -> Self:
        """Copy the model that was passed in, which its owner may change once the call returns."""
        return (
            self
            if self._stock is None
            else replace(self, _stock=LiveSource(self._stock).copy().cpu())
        )

    def export(
        self,
        path: str | os.PathLike[str],
        format: str | None = None,
        *,
        overwrite: bool = True,
        timed: bool = False,
        int8_weights: bool = False,
        verbose: bool = True,
    ) -> dict[str, Any]:
        """Write `model`, as it is now, to a file. Unless that file gives the model's outputs when
        it is read back, nothing is written.

        Args:
            path: The file, or a folder for a file with the run's name.
            format: state_dict, safetensors, compact, onnx or sparse_onnx. By default the path's
                ending decides: `.pt`, `.safetensors`, `.compact.safetensors`, `.onnx` or
                `.sparse.onnx`.
            overwrite: Whether an existing file is replaced. A run's own files never are.
            timed: Also measure the latency on the CPU, beside the source's.
            int8_weights: Store a quantized model's 8-bit weights in ONNX as int8, which is faster
                with VNNI or on ARM, and wrong on other x86 processors.
            verbose: False prints nothing.

        Returns:
            The report that `export --json` prints.

        Raises:
            InputError: The path or the format does not suit this model.
            RunError: The format cannot express the model, or the file gives other outputs.

        Example:
            report = result.export("small.onnx")
            print(report["bytes"], report["source"]["bytes"])
        """
        name = chosen_format(format, os.fspath(path))
        output = checked_output(os.fspath(path), self.run, name, overwrite)
        with borrowed_process(verbose):
            if FORMATS[name].is_graph:
                refuse_if_too_large_for_onnx(self.model)  # before it is copied
            subject = self.subject(FORMATS[name], LiveSource(self.model).copy().cpu().eval())
            return export(subject, self.run, name, output, timed, int8_weights)

    def subject(self, format: Format, model: nn.Module) -> Subject:
        """Prepare the export of `model`, which is this result's on the CPU, or a copy of that."""
        described = RunSource(self.run).described()
        subject = Subject(self.run.name, described, model, self._inputs, self._stock)
        return subject.calibrated_for(format, self._task)

    def __repr__(self) -> str:
        return as_text(self.metrics)

    def _repr_html_(self) -> str:
        return as_html(self.metrics)


def confirm_zeros(model: nn.Module, masks: Mapping[str, Tensor], final: Mapping[str, Any]) -> None:
    """Compare the model's zeros with its masks, and with the `final` part of its metrics."""
    found = sum(int(tensor.count_nonzero()) for tensor in plain_view(model).parameters())
    if found != (reported := final.get("n_nonzero_params", found)):
        raise RunError(
            f"The finished model has {found:,} non-zero parameters, and its report says "
            f"{reported:,}. Does loading a state_dict change this model's weights?"
        )
    if unmasked_norm(model, masks):
        raise RunError("The finished model has weights where its masks say that it has none.")


def confirm_own_weights(
    model: nn.Module, original: nn.Module, task: Task, pruned: Collection[str]
) -> None:
    """Run a copy of the user's model on a few batches, and watch which tensors it reads.

    `pruned` has the keys of the weights that the call prunes.
    """
    foreign = {id(tensor): name for name, tensor in original.named_parameters()}
    weights, ran = prunable(model).values(), set[nn.Module]()
    batches = task.data.train.evaluation_batches(BATCH_SIZE)
    with evaluating(model), ExitStack() as hooks:
        for layer in {weight.layer for weight in weights}:
            hooks.enter_context(layer.register_forward_hook(lambda module, *_: ran.add(module)))
        for batch in islice(batches, N_BATCHES):
            inputs = task.arguments(model, batch)
            ran.clear()
            with _Reading() as reading:
                inputs.copy()(model)
            if shared := [name for key, name in foreign.items() if key in reading.ids]:
                raise InputError(
                    f"A copy of this model still computes with the original's {listing(shared)}, "
                    "so changing the copy would have no effect. Let forward and the hooks reach "
                    "the layers through self, and not through a global variable or another object."
                )
            unread = [w for w in weights if w.layer in ran and id(w.form.stored) not in reading.ids]
            if names := [layer_name(w.name) for w in unread if _is_idle(w, model, inputs)]:
                raise InputError(
                    f"The model runs {listing(names)} without reading the weight, so changing "
                    "that would have no effect. Remove the copy of it that the layer keeps."
                )
            unread = [
                w for w in weights if w.key in pruned and id(w.form.stored) not in reading.ids
            ]
            _refuse_stale_copies(model, inputs, unread, reading.matrices)


def confirm_scores(model: nn.Module, final: Mapping[str, Any], evaluator: Evaluator) -> None:
    """Measure the model again on one whole split, since it was rebuilt from the stored weights."""
    reported = {k: v for k, v in flattened(final).items() if k.endswith(("loss", "metric"))}
    if not reported:
        return
    split = "val" if "val" in final or "metric" in final else "test"
    found = evaluator.scores(model, split)
    for key in reported.keys() & found.keys():
        if reported[key] is None or math.isclose(
            found[key], reported[key], rel_tol=TOLERANCE, abs_tol=1e-4
        ):
            continue
        # A score that changes from one pass to the next is no evidence.
        if evaluator.scores(model, split)[key] == found[key]:
            raise RunError(
                f"The finished model's {key} is {found[key]:.4g}, and {reported[key]:.4g} was "
                "measured before it was saved. Does it learn something that its state_dict lacks, "
                "such as a buffer that is not persistent?"
            )


def _refuse_stale_copies(
    model: nn.Module, inputs: Arguments, unread: list[LayerWeight], read: Mapping[int, Tensor]
) -> None:
    """Refuse a model that reads a copy in place of a weight. Another layer that began with the same
    values, as a cloned head or expert does, is no such copy.
    """
    of_layers = {id(p) for w in layer_weights(model).values() for p in w.form.parameters()}
    of_layers |= {id(m.weight) for m in model.modules() if isinstance(m, EMBEDDINGS)}
    for key in (key for key in read if key not in of_layers):
        stale = [w for w in unread if _holds_copy(read[key], w) and _is_idle(w, model, inputs)]
        if stale:
            held = (*model.named_buffers(), *model.named_parameters())
            name = next((name for name, t in held if t is read[key]), "a tensor that it keeps")
            raise InputError(
                f"The model computes with {name}, a copy of {listing([w.name for w in stale])}, so "
                "pruning would have no effect there. Let forward build it from the weights, or "
                "name them in --exclude."
            )


def _holds_copy(tensor: Tensor, weight: LayerWeight) -> bool:
    """Look for one row or column of the weight, even fused, transposed, rescaled or rounded."""
    matrix = weight.form.value().movedim(weight.output_axis, 0).flatten(1).float()
    for vectors in (matrix, matrix.T):
        vector = vectors[vectors.norm(dim=1).argmax()].to(tensor.device)
        if tensor.numel() % len(vector) or len(vector.unique()) < N_TELLING_VALUES:
            continue
        for rows in (tensor.reshape(-1, len(vector)), tensor.reshape(len(vector), -1).T):
            if (functional.cosine_similarity(rows.float(), vector[None]).abs() > PARALLEL).any():
                return True
    return False


def _is_idle(weight: LayerWeight, model: nn.Module, inputs: Arguments) -> bool:
    """Test whether changing a weight changes no output. A compiled extension reads it unseen."""
    stored = weight.form.stored
    values, before = stored.clone(), tensors_in(inputs.copy()(model))
    try:
        stored.add_(1)
        model.eval()  # some models renew their copies here
        return all(map(torch.equal, before, tensors_in(inputs.copy()(model))))
    finally:
        stored.copy_(values)
        model.eval()


class _Reading(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()
        self.matrices: dict[int, Tensor] = {}  # those that are older than the pass, by id
        self._made: set[int] = set()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if made := tensors_in(result):  # asking for a shape or a device reads no value
            for tensor in tensors_in((args, kwargs)):
                if isinstance(tensor, nn.Parameter):
                    self.ids.add(id(tensor))
                is_matrix = tensor.dim() > 1 and tensor.is_floating_point()
                is_dense = tensor.layout == torch.strided and not tensor.is_nested
                if is_matrix and is_dense and id(tensor) not in self._made:
                    self.matrices[id(tensor)] = tensor
            self._made.update(map(id, made))
        return result
