"""The module that `accelerate` returns, and the sparse graph that it calls where that holds."""

import copy
import inspect
import logging
import operator
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from models.export.files import BLANK_CHECKSUM, with_checksum, write_exported
from models.export.onnx_model import SATURATED, OnnxModel
from models.export.registry import SPARSE_ONNX
from models.runtime.layerwise import LayerCall, is_traced
from models.runtime.rewriting import REPORTS, SparseGraph
from models.runtime.watching import Watch, guard
from models.structure.inputs import ModelInputs
from utilities.calls import Arguments, takes_one_dict
from utilities.errors import InputError, RunError
from utilities.files import expanded_path
from utilities.nesting import compared, mapped
from utilities.seeding import generator_for

logger = logging.getLogger("prunelab")


class GraphCall(nn.Module):
    """It is called like the model, and returns NotImplemented where the graph does not hold.

    Args:
        model: The model that the graph was exported from.
        inputs: The inputs that it was exported with.
        graph: Its graph.
        tolerance: How far the outputs may be off the model's, as a share of the largest.
    """

    model: nn.Module

    def __init__(
        self, model: nn.Module, inputs: ModelInputs, graph: SparseGraph, tolerance: float
    ) -> None:
        super().__init__()
        vars(self)["model"] = model  # It is no submodule, so nothing changes it by way of this one.
        self.inputs = inputs
        self.use(graph, tolerance)
        self.signature = inspect.signature(model.forward)
        self.form = self._form_of(inputs.arguments)
        self.template = mapped(lambda tensor: tensor.new_empty(0), self._expected(inputs.arguments))
        self.holds: dict[tuple[bool, ...], bool] = {}  # by which of the inputs' sizes are 1
        self.fault = ""  # It names sizes at which the graph is not the model.

    def use(self, graph: SparseGraph, tolerance: float) -> None:
        self.content, self.layers = graph.content(with_reports=True), graph.layers()
        self.tolerance, self.flags = tolerance, graph.flags
        self.n_saturated, self.least_seconds = 0, np.full(graph.n_reported, np.inf)
        self.sessions: dict[int, OnnxModel] = {}  # by their number of threads

    def check(self, like: "GraphCall | None") -> None:
        """Compare with the model at several sizes, unless a graph `like` this one has been.

        Raises:
            RunError: The graph is wrong for sizes that `forward` could not tell from right ones.
        """
        try:
            is_right = self._agrees_on(self.inputs.arguments)
        except Exception as error:  # ONNX Runtime's errors share no base.
            raise RunError(f"ONNX Runtime fails on its graph ({error})") from None
        if not is_right:
            raise RunError("its graph gives other outputs")
        if like:
            self.holds, self.fault = dict(like.holds), like.fault
            return
        usual = _ones(self.inputs.batch(2).arguments)
        for case, call, may_fail in self.inputs.variations(self.runtime.takes):
            try:
                is_right = self._agrees_on(call)
            except Exception:  # The graph refuses this size, or the model does.
                if may_fail:
                    continue
                is_right = False
            if not is_right and _ones(call) == usual:
                raise RunError(f"its graph is not the model {case}")
            self.holds[_ones(call)] = is_right
            self.fault = self.fault if is_right else case

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"sessions": {}}

    @property
    def runtime(self) -> OnnxModel:
        if (n_threads := torch.get_num_threads()) not in self.sessions:
            self.sessions[n_threads] = OnnxModel(self.content)
        return self.sessions[n_threads]

    def forward(self, *positional: Any, **keywords: Any) -> Any:
        call = Arguments(positional, keywords)
        ones = _ones(call)
        try:
            if self._form_of(call) != self.form:
                return NotImplemented
            # The exporter assumes that no free size is 1, so the first such call is checked.
            if ones not in self.holds:
                self.holds[ones] = self._agrees_on(call)
            return self.run(call) if self.holds[ones] else NotImplemented
        except Exception:  # ONNX Runtime's errors share no base. PyTorch answers or explains.
            return NotImplemented

    def run(self, call: Arguments) -> Any:
        arrays = self.runtime.session.run(None, self.feed(call))
        if self.flags:
            reports = arrays.pop()
            self.n_saturated += bool(reports[self.flags].any())
            self.least_seconds = np.minimum(self.least_seconds, reports)
        tensors = map(torch.from_numpy, arrays)
        return mapped(lambda _: next(tensors), self.template)

    def feed(self, call: Arguments) -> dict[str, np.ndarray]:
        return self.runtime.feeds(*call.positional, **call.keywords)[0]

    def file(self, path: Path) -> bytes:
        """Return the graph without its reports."""
        if self.fault:
            raise InputError(f"The graph is not the model {self.fault}, so {path} was not written.")
        proto = onnx.load_from_string(self.content)
        if proto.graph.output[-1].name == REPORTS:
            del proto.graph.output[-1], proto.graph.node[-1]
        proto.metadata_props.add(key="prunelab_checksum", value=BLANK_CHECKSUM)
        return with_checksum(proto.SerializeToString())

    def _form_of(self, call: Arguments) -> Any:
        """Describe all of a call but its tensors' sizes and values."""
        if not call.positional and takes_one_dict(self.model, call.keywords):
            call = Arguments((dict(call.keywords),))
        try:
            bound = self.signature.bind(*call.positional, **call.keywords)
        except TypeError:
            return None
        bound.apply_defaults()
        return mapped(
            lambda t: (t.dtype, t.dim(), t.is_cpu, t.is_nested, t.layout), dict(bound.arguments)
        )

    def _expected(self, call: Arguments) -> Any:
        with torch.inference_mode(False), torch.enable_grad():  # So no layer goes to the kernels.
            return call.mapped(lambda tensor: tensor.detach().clone())(self.model)

    def _agrees_on(self, call: Arguments) -> bool:
        """Compare on noise in place of a constant tensor too, since zeros hide most differences."""
        n_saturated, noise = self.n_saturated, generator_for("check")

        def varied(tensor: Tensor) -> Tensor:
            is_constant = tensor.is_floating_point() and tensor.unique().numel() == 1
            return torch.rand(tensor.shape, generator=noise).to(tensor) if is_constant else tensor

        pairs, noisy = [(self.run(call), self._expected(call))], call.mapped(varied)
        if any(map(operator.is_not, noisy.tensors, call.tensors)):
            with suppress(Exception):  # The model's own code may refuse noise in any way.
                pairs.append((self.run(noisy), self._expected(noisy)))
        self.n_saturated = n_saturated
        found, expected = (mapped(lambda tensor: tensor.dtype, value) for value in pairs[0])
        return found == expected and all(compared(*pair, self.tolerance)[1] for pair in pairs)


def _ones(call: Arguments) -> tuple[bool, ...]:
    return tuple(size == 1 for tensor in call.tensors for size in tensor.shape)


@dataclass(frozen=True)
class Placement:
    layer: str
    sparsity: float
    runs_on: str  # float kernel, int16 kernel, int8 kernel, ONNX Runtime or PyTorch
    reason: str
    milliseconds: float = 0.0  # on the kernels, for the example; 0 if they do not cover it

    @property
    def is_on_kernels(self) -> bool:
        return self.runs_on.endswith("kernel")


class Accelerated(nn.Module):
    """It is called like the model, for inference on the CPU.

    Attributes:
        table: Where each layer runs, and why.
    """

    _model: Any
    _graph: Any
    _watch: Watch | None

    def __init__(
        self, model: nn.Module, table: list[Placement], graph: GraphCall | str, uses_graph: bool
    ) -> None:
        """In place of a `graph`, give the reason why there is none."""
        super().__init__()
        self.eval()
        guard(model)
        vars(self).update(_model=model, _graph=graph, _watch=None)  # These are no submodules.
        self.table, self._uses_graph, self._has_warned = table, uses_graph, False
        self._layers = layer_calls(model)

    @property
    def model(self) -> nn.Module:
        """The PyTorch model. If it is changed, the outputs follow, but PyTorch computes them."""
        if self._uses_graph and self._watch is None:
            vars(self)["_watch"] = Watch(self._model)
        return self._model

    @property
    def n_saturated(self) -> int:
        """How often an input was unlike the calibration, so that float took over from 16 bits."""
        return sum(
            getattr(call, "n_saturated", 0) for call in (self._graph, *self._layers.values())
        )

    def forward(self, *positional: Any, **keywords: Any) -> Any:
        if torch.jit.is_tracing() or torch.compiler.is_exporting():
            raise InputError("The kernels cannot be traced. Write a file with fast.export instead.")
        if self._uses_graph and self._watch and self._watch.has_changed():
            logger.warning("fast.model has changed, so it runs in PyTorch. Accelerate it again.")
            self._uses_graph = False
            vars(self)["_graph"] = "fast.model has changed"
        call = Arguments(positional, keywords).by_name(self._model)
        output = call(self._graph) if self._uses_graph and not is_traced() else NotImplemented
        counter = self if output is NotImplemented else self._graph  # The sum takes long.
        if output is NotImplemented:
            output = self._in_pytorch(call)
        if not self._has_warned and counter.n_saturated:
            self._has_warned = True
            logger.warning(SATURATED)
        return output

    @torch.no_grad()
    def _in_pytorch(self, call: Arguments) -> Any:
        try:
            return call(self._model)
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            shapes = ", ".join(f"{t.dtype} {list(t.shape)}" for t in call.tensors)
            raise InputError(
                f"This input ({shapes or 'no tensor'}) does not fit the model: {error}"
            ) from error

    @torch.no_grad()
    def generate(self, *positional: Any, **keywords: Any) -> Any:
        """Call a Hugging Face model's `generate`, with its layers on the kernels."""
        return self._model.generate(*positional, **keywords)

    def encode(self, *positional: Any, **keywords: Any) -> Any:
        """Call a SentenceTransformer's `encode`, with this module as its `forward`."""
        if self._uses_graph and keywords.keys().isdisjoint({"output_value", "task", "pool"}):
            front = copy.copy(self._model)
            front.forward = self.forward
            return front.encode(*positional, **keywords)
        return self._model.encode(*positional, **keywords)

    def export(self, path: str | os.PathLike[str]) -> None:
        """Write a file for ONNX Runtime, and `libprunelab.so` beside it.

        Args:
            path: The file. Its name ends in `.sparse.onnx`.

        Raises:
            InputError: The model has no ONNX graph, or the graph is wrong for other sizes.

        Example:
            prunelab.accelerate(model, images[:1], calibration=loader).export("small.sparse.onnx")
        """
        output, suffix = expanded_path(os.fspath(path)), SPARSE_ONNX.suffix
        if not output.name.lower().endswith(suffix):
            raise InputError(f"{output} would be taken for another format. Let it end in {suffix}.")
        if self._watch and self._watch.has_changed():
            raise InputError("fast.model has changed. Accelerate it again, and export that.")
        if isinstance(self._graph, str):
            raise InputError(f"This model has no ONNX graph: {self._graph}.")
        write_exported(output, self._graph.file(output))

    def train(self, mode: bool = True) -> "Accelerated":
        if mode:
            raise InputError("An accelerated model is for inference. Train the model it came from.")
        return super().train(False)

    def _load_from_state_dict(self, *_arguments: Any) -> None:
        raise InputError("An accelerated model takes no new weights. Accelerate the model again.")

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(value, nn.Module):
            raise InputError(
                f"An accelerated model takes no new {name}. Accelerate the model again."
            )
        super().__setattr__(name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        if self._watch and self._watch.has_changed():
            return Accelerated, (self._model, self.table, "fast.model has changed", False)
        return Accelerated, (self._model, self.table, self._graph, self._uses_graph)

    def __repr__(self) -> str:
        rows = [("Layer", "Zeros", "Runs on", "")]
        rows += [(p.layer, f"{p.sparsity:.1%}", p.runs_on, p.reason) for p in self.table]
        name, kernel = (max(len(row[column]) for row in rows) for column in (0, 2))
        return "\n".join(f"{a:{name}}  {b:>6}  {c:{kernel}}  {d}".rstrip() for a, b, c, d in rows)


def layer_calls(model: nn.Module) -> dict[nn.Module, LayerCall]:
    return {m: m.forward for m in model.modules() if isinstance(m.forward, LayerCall)}
