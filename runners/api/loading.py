"""`load`: a model from a run, an exported file, a Hugging Face folder or bare weights."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from models.export import compact
from models.export.files import read_metadata
from models.export.registry import is_onnx
from models.loading.hugging_face import is_pretrained_folder, read_folder
from models.loading.user_code import is_from_file
from models.loading.weights import load_into, load_model, read_weights
from models.quantized.model import is_quantized
from models.registry import canonical_arch
from models.structure.widths import Widths, layer_widths, makes_channels
from runners.api.process import borrowed_process
from runners.deploy.subjects import described_as
from runners.resolve.sources import LiveSource
from runners.resolve.stored_sources import RunSource, locate
from runners.resolve.trust import refuse_unnamed_file
from utilities.calls import unwrapped
from utilities.errors import InputError
from utilities.files import expanded_path
from utilities.seeding import CPU
from utilities.store import Run
from utilities.tensors import Weights


def load(
    path: str | os.PathLike[str] | Mapping[str, Tensor],
    model: nn.Module | None = None,
    *,
    arch: str | None = None,
    device: str | torch.device | None = None,
    out_dir: str | os.PathLike[str] | None = None,
) -> nn.Module:
    """Load a run or an exported file, in evaluation mode. No file can run code.

    Args:
        path: A run's directory or id, a file that `export` wrote, a folder that `save_pretrained`
            wrote, any other weights file, or a `state_dict`. An ONNX file gives a module that runs
            it in ONNX Runtime.
        model: An instance of the class that the weights came from, such as `MyNet()`. It is left
            as it is, and a copy is narrowed or quantized to fit. A built-in architecture, a
            hub's, or a folder of `save_pretrained` needs none.
        arch: In place of `model`, the `FILE.py:FACTORY` that builds it. Naming it lets it run.
        device: By default that of `model`, or else the CPU.
        out_dir: The store in which an id is looked for; by default `runs`.

    Raises:
        InputError: The path leads nowhere, or the weights do not fit. The message says why.

    Example:
        small = prunelab.load("small.safetensors", model=MyNet())
        small(images)
    """
    if model is not None and arch is not None:
        raise InputError("model and arch both say what the weights belong to. Give one of them.")
    if not isinstance(path, str | os.PathLike | Mapping):
        raise InputError(f"load takes a path or a state_dict, not a {type(path).__name__}.")
    with borrowed_process(verbose=False):
        stock = None if model is None else _copy_to_fill(model)
        home = next(stock.parameters()).device if stock is not None else CPU
        home = home if device is None else torch.device(device)
        if isinstance(path, Mapping):
            return _from_bare_weights(dict(path), "the state_dict", stock).to(home).eval()
        if is_pretrained_folder(folder := expanded_path(os.fspath(path))):
            if arch is not None:
                raise InputError(f"{folder} names its class. Leave arch out, or pass a model=.")
            return read_folder(folder, stock).to(home).eval()
        found = locate(os.fspath(path), None if out_dir is None else os.fspath(out_dir))
        if isinstance(found, Run):
            return _from_run(found, stock, arch).to(home).eval()
        if not is_onnx(found):
            return _from_file(found, stock, arch).to(home).eval()
        if model is not None or arch is not None:
            raise InputError(f"{found} is a whole graph, and fits no class. Load it by itself.")
        from models.export.onnx_model import OnnxModel

        return OnnxModel.read(found).eval()


def _copy_to_fill(model: object) -> nn.Module:
    if isinstance(model, type):
        raise InputError(f"model takes an instance, as in model={model.__name__}().")
    if not isinstance(model, nn.Module) or next(model.parameters(), None) is None:
        raise InputError(
            f"The model is of type {type(model).__name__}, not a module with parameters."
        )
    if is_quantized(model):
        raise InputError("This model is quantized. Pass an instance of the float class.")
    if any(map(is_lazy, model.parameters())):
        raise InputError("The model has lazy layers without a size. Run it on a batch first.")
    return LiveSource(unwrapped(model)).copy()


def _from_run(run: Run, stock: nn.Module | None, arch: str | None) -> nn.Module:
    source = RunSource(run)
    description = source.described()
    if stock is not None:
        return load_into(stock, run.weights(), run.name, description)
    if arch is not None:
        return source.load(described_as(description, canonical_arch(arch), run.name), CPU)
    try:
        refuse_unnamed_file(description.arch, run)
    except InputError:
        raise InputError(
            f"{run.name} would run the code in {description.arch}, which you have not named "
            f"before. If you trust it, pass arch={description.arch!r}. Or pass a model=."
        ) from None
    return source.load(description, CPU)


def _from_file(path: Path, stock: nn.Module | None, arch: str | None) -> nn.Module:
    if (metadata := read_metadata(path)) is None:
        return _from_bare_weights(read_weights(path), str(path), stock)
    # Its keys are the model's own, even those that in another file would mark a wrapper.
    weights = compact.unpacked(safetensors.torch.load_file(path), path)
    description = metadata.description
    if stock is not None:
        return load_into(stock, weights, str(path), description)
    if arch is not None:
        description = described_as(description, canonical_arch(arch), str(path))
    elif is_from_file(description.arch):
        raise InputError(
            f"{path} was built by {description.arch}, and a weights file never chooses code to "
            "run. Pass a model=, or name that file's place with arch=."
        )
    return load_model(description, weights, str(path), CPU)


def _from_bare_weights(weights: Weights, origin: str, stock: nn.Module | None) -> nn.Module:
    if stock is None:
        raise InputError(
            f"Nothing in {origin} says which model it belongs to. Pass one, as in model=MyNet()."
        )
    if others := [key for key, value in weights.items() if not isinstance(value, Tensor)]:
        raise InputError(f"In {origin}, {others[0]} is no tensor. Pass model.state_dict() alone.")
    before = _widths_of_makers(stock)
    model = load_into(stock, weights, origin)
    after = _widths_of_makers(model)
    before = {name: before[name] for name in after}  # without the removed branches
    for name in _narrowed_but_unread(before, after):
        # This is no log record, since `load` keeps the logger quiet.
        warnings.warn(
            f"In {origin}, {name or 'the model'} has {after[name][1]} outputs instead of "
            f"{before[name][1]}, and no layer seems to read fewer inputs to match. So the loaded "
            f"model probably has fewer outputs than your {type(stock).__name__}. Check that the "
            "weights were trained for the same classes.",
            stacklevel=1,
        )
    return model


def _widths_of_makers(model: nn.Module) -> Widths:
    widths = layer_widths(model)
    return {name: widths[name] for name in widths if makes_channels(model.get_submodule(name))}


def _narrowed_but_unread(before: Widths, after: Widths) -> list[str]:
    """Name the layers that lost outputs which no other layer lost as inputs.

    Without an input to trace, the widths must tell. A reader loses the same share as its source,
    even through a flattening. One that matches no layer may read a concatenation of any.
    """
    inputs, outputs = (
        {n: (old[side], after[n][side]) for n, old in before.items() if after[n][side] < old[side]}
        for side in (0, 1)
    )
    read: set[str] = set()
    for reader, (old, new) in inputs.items():
        others = {name: sizes for name, sizes in outputs.items() if name != reader}
        alike = [name for name, (was, now) in others.items() if was * new == now * old]
        read.update(alike or (n for n, (was, now) in others.items() if was - now <= old - new))
    return [name for name in outputs if name not in read]
