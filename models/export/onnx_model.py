"""Running an ONNX graph in ONNX Runtime, as a module that is called like the exported model."""

import ctypes
import json
import logging
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx
import onnxruntime
import torch
from google.protobuf.message import DecodeError
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from torch import Tensor, nn

from models.export.files import refuse_if_damaged
from models.kernels.build import sparse_library
from utilities.data.batch import is_label
from utilities.errors import InputError, RunError
from utilities.files import sha256
from utilities.names import listing
from utilities.nesting import TENSOR, filled, leaves, named_tensors, tensors_in
from utilities.seeding import CPU
from utilities.snapshots import Snapshot

logger = logging.getLogger("prunelab")

# The keys of the metadata that says how to call the graph. An image classifier needs none.
LAYOUT_KEY = "prunelab_outputs"  # the tuples and dicts around its outputs
CONSTANTS_KEY = "prunelab_arguments"  # for each parameter, the plain values that it was traced with
REQUIRED_KEY = "prunelab_required_arguments"  # the parameters that were not at their defaults
COUNTS_KEY = "prunelab_weights"  # in a sparse graph, the counts of the weights that were packed
WITHOUT_EFFECT = ("return_dict", "use_cache")  # on the tensors that a Hugging Face model returns
# This starts the name of a node that fails on inputs of a wrong size. A runtime's error quotes it.
REFUSAL = "The graph holds only if "
WITH_NORM = "_with_norm"  # This ends the name of a layer's node that a BatchNorm is folded into.
SPARSE_DOMAIN, SPARSE_OPERATOR = "prunelab", "SparseLayers"
WEIGHTED_OPERATORS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
RECURRENT_OPERATORS = ("LSTM", "GRU", "RNN")
SATURATED = (
    "An input lies beyond the calibration of the 16-bit layers, or far below it. Such inputs are "
    "computed again in float, which is slower; n_saturated counts them."
)
QUANTIZING_OPERATORS = ("QuantizeLinear", "DynamicQuantizeLinear", "DequantizeLinear")

# A program that imported ONNX Runtime before prunelab has started it without the variable.
if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":
    onnxruntime.disable_telemetry_events()


def has_sparse_layers(content: bytes) -> bool:
    return SPARSE_OPERATOR.encode() in content


def open_session(content: bytes, path: Path | None = None) -> onnxruntime.InferenceSession:
    """Open a session on the CPU, with as many threads as PyTorch has."""
    options = onnxruntime.SessionOptions()
    if has_sparse_layers(content):
        # The library beside a file may be a stranger's code, so this is always our own build.
        options.register_custom_ops_library(str(sparse_library()))
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    # Without this, its idle threads would take the cores from whatever runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        return onnxruntime.InferenceSession(path or content, options, ["CPUExecutionProvider"])
    except Exception as error:  # its errors share no other base
        raise RunError(f"ONNX Runtime cannot run this model: {error}") from error


class OnnxModel(nn.Module):
    """It takes the arguments that the exported model took, and returns its tuples and dicts."""

    def __init__(self, content: bytes, path: Path | None = None) -> None:
        """Give the graph's `path` if its weights may lie in a file beside it."""
        super().__init__()
        self.content, self.path, self.digest = content, path, sha256(content)
        self.session = open_session(content, path)
        self.n_saturated = 0  # the calls in which float took over from 16 bits
        library = has_sparse_layers(content) and ctypes.PyDLL(str(sparse_library()))
        self._count_saturated = library.prunelab_n_saturated if library else int
        self.input_names = [value.name for value in self.session.get_inputs()]
        self.input = self.session.get_inputs()[0]
        metadata = self.session.get_modelmeta().custom_metadata_map
        # Without a layout, the model is a classifier, whose logits come first.
        self.layout = json.loads(metadata.get(LAYOUT_KEY, "null"))
        self.constants = json.loads(metadata.get(CONSTANTS_KEY, "{}"))
        self.required = json.loads(metadata.get(REQUIRED_KEY, "[]"))

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            model = cls(path.read_bytes(), path)
        except (RunError, OSError, ValueError, IndexError) as error:
            cause = error.__cause__ or error
            raise InputError(f"ONNX Runtime cannot load {path}: {cause}") from None
        refuse_if_damaged(path)
        return model

    def extra_repr(self) -> str:
        return f"{self.path}, {self.digest}"

    def forward(self, *positional: Any, **keywords: Any) -> Any:
        n_earlier = self.n_saturated
        results = [self.run(feed) for feed in self.feeds(*positional, **keywords)]
        if self.n_saturated and not n_earlier:
            logger.warning(SATURATED)
        return self.joined(results, tensors_in((positional, keywords))[0].device)

    def feeds(self, *positional: Any, **keywords: Any) -> list[dict[str, np.ndarray]]:
        """Name a call's arrays. A graph that takes one sample at a time gets a feed for each."""
        self._refuse_other_constants(dict(zip(self.constants, positional, strict=False)) | keywords)
        tensors = self._by_input(positional, keywords)
        feed = {name: widened(t.detach().cpu()).contiguous().numpy() for name, t in tensors.items()}
        if self.layout is None and self.input.shape[:1] == [1]:
            rows = range(len(feed[self.input.name]))
            return [{name: array[n : n + 1] for name, array in feed.items()} for n in rows]
        return [feed]

    def joined(self, results: Sequence[Sequence[np.ndarray]], device: torch.device = CPU) -> Any:
        """Make the model's output of the graph's outputs for each of the `feeds`."""
        outputs = (
            torch.from_numpy(np.concatenate(parts) if len(parts) > 1 else parts[0]).to(device)
            for parts in zip(*results, strict=True)
        )
        return filled(self.layout or TENSOR, outputs)

    def whole_graph(self) -> onnx.ModelProto:
        """Load the graph with any weights that lie in a file beside it."""
        if self.path:
            return onnx.load(self.path, "protobuf")
        return onnx.load_from_string(self.content)

    def takes(self, *positional: Any, **keywords: Any) -> bool:
        """Say whether these tensors have the sizes that the graph fixes."""
        return self._fits(self._by_input(positional, keywords))

    def conditions(self) -> list[str]:
        """Return what the graph demands of its free axes."""
        names = (node.name for node in onnx.load_from_string(self.content).graph.node)
        return [name.removeprefix(REFUSAL)[:-1] for name in names if name.startswith(REFUSAL)]

    def is_quantized(self) -> bool:
        nodes = onnx.load_from_string(self.content).graph.node
        return any(node.op_type in QUANTIZING_OPERATORS for node in nodes)

    def check_fit(self, input_shape: Sequence[int], n_classes: int) -> None:
        """Raise InputError unless the graph classifies such images into that many classes."""
        try:
            shapes = [self(torch.zeros(size, *input_shape)).shape for size in (2, 3)]
        except Exception:
            raise InputError(
                f"{self.path} takes {self.input.type} {self.input.shape}, and would get float "
                f"{['any', *input_shape]}. Check --dataset, --image_size and --channels."
            ) from None
        if shapes[0] != (2, n_classes):
            raise InputError(
                f"{self.path} gives {list(shapes[0][1:])} values an image, and this data set has "
                f"{n_classes} classes. Check --dataset and --data_dir."
            )

    def weight_counts(self) -> Snapshot:
        noted = self.session.get_modelmeta().custom_metadata_map.get(COUNTS_KEY)
        return json.loads(noted) if noted else weight_counts(self.whole_graph().graph)

    def run(self, feed: dict[str, np.ndarray]) -> list[np.ndarray]:
        try:
            n_earlier, outputs = self._count_saturated(), self.session.run(None, feed)
            self.n_saturated += self._count_saturated() != n_earlier
            return list(outputs)
        except Exception as error:  # its errors share no other base
            demand = re.search(f"(?<='){REFUSAL}[^']*", str(error))
            if not demand and self._fits(feed):
                if isinstance(error, InvalidArgument):  # such as a wrong type, or an unknown token
                    raise InputError(f"This input does not fit the graph: {error}") from None
                raise
            shapes = listing([f"{value.name} {value.shape}" for value in self.session.get_inputs()])
            sizes = listing([f"{name} is {list(array.shape)}" for name, array in feed.items()])
            raise InputError(
                f"{demand[0] if demand else f'The graph takes {shapes}.'} Here {sizes}. If the "
                "model takes that, export it with data of this size."
            ) from None

    def _refuse_other_constants(self, arguments: dict[str, Any]) -> None:
        if omitted := [n for n in self.required if n not in (*arguments, *WITHOUT_EFFECT)]:
            raise InputError(
                f"This graph was traced with a value for {listing(omitted)}, and does not hold for "
                "the default. Pass that value, or export the model with data that leaves it out."
            )
        for name, value in arguments.items():
            given = constants_in(value)
            is_exempt = name in WITHOUT_EFFECT or (tensors_in(value) and not given)
            if not is_exempt and given != self.constants.get(name, given):
                raise InputError(
                    f"This graph was traced with another {name}, and holds only for that. Export "
                    "the model with data that passes this one."
                )

    def _fits(self, arrays: dict[str, Any]) -> bool:
        return all(
            wanted == size or not isinstance(wanted, int)
            for value in self.session.get_inputs()
            for wanted, size in zip(value.shape, arrays[value.name].shape, strict=False)
        )

    def _by_input(self, positional: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Tensor]:
        """An input's name starts with its argument's. A batch's labels are passed over."""
        names = self.input_names
        given = [value for value in positional if named_tensors(value)]
        parameters = list(dict.fromkeys(name.partition(".")[0] for name in names))
        if len(names) == 1 and len(given) == 1 and isinstance(given[0], Tensor):
            parameters = names  # in a file from elsewhere, it may be `input.1`
        tensors = named_tensors(dict(zip(parameters, given, strict=False)) | keywords)
        tensors = {key: t for key, t in tensors.items() if key in names or not is_label(key)}
        if len(given) > len(parameters) or tensors.keys() != set(names):
            found = listing(list(tensors)) if len(given) <= len(parameters) else "more"
            raise InputError(f"This ONNX model takes {listing(names)}, and got {found or 'none'}.")
        return tensors


def read_onnx(content: bytes, *_for_weights: Any) -> OnnxModel:
    return OnnxModel(content)


def read_graph(path: Path) -> onnx.ModelProto:
    try:
        return onnx.load(path, "protobuf", load_external_data=False)
    except (DecodeError, OSError) as error:
        raise InputError(f"{path} is not a readable ONNX file ({error}).") from None


def widened(tensor: Tensor) -> Tensor:
    """ONNX Runtime has no CPU kernels for bfloat16, whose every value is a float32 too."""
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


def constants_in(argument: Any) -> list[Any]:
    """Return the numbers and texts in an argument. A text may be private, so it is hashed."""
    plain = (leaf for leaf in leaves(argument) if isinstance(leaf, int | float | str))
    return [sha256(leaf.encode()) if isinstance(leaf, str) else leaf for leaf in plain]


def computed_from_inputs(graph: onnx.GraphProto, more: Sequence[str] = ()) -> set[str]:
    """Name the graph's inputs, these `more` values, and every value that depends on any of them."""
    found = {value.name for value in graph.input} - {tensor.name for tensor in graph.initializer}
    found.update(more)
    for node in graph.node:
        if found.intersection(node.input):
            found.update(filter(None, node.output))
    return found


def weight_counts(graph: onnx.GraphProto) -> Snapshot:
    """Count in the stored tensors, into which an exporter has usually folded BatchNorm."""
    arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    quantizing = [node for node in graph.node if node.op_type in QUANTIZING_OPERATORS]
    for node in quantizing:
        if node.op_type == "DequantizeLinear" and all(name in arrays for name in node.input):
            arrays[node.output[0]] = _codes_less_zero_point(node, arrays)
    for scale_or_zero_point in (name for node in quantizing for name in node.input[1:]):
        arrays.pop(scale_or_zero_point, None)
    for node in graph.node:  # A dynamically quantized graph's codes.
        if node.op_type == "MatMulInteger" and set(node.input[1::2]) <= arrays.keys():
            codes, *zero_point = (arrays[name].astype(np.float32) for name in node.input[1::2])
            arrays[node.input[1]] = codes - sum(zero_point)
    used = _weight_names(graph)
    weights = [array for name, array in arrays.items() if name in used and array.ndim > 1]
    floats = (array for array in arrays.values() if array.dtype.kind == "f")
    counts: Snapshot = {"n_nonzero_params": int(sum(map(np.count_nonzero, floats)))}
    if n_weights := sum(weight.size for weight in weights):
        n_zero = n_weights - int(sum(map(np.count_nonzero, weights)))
        counts |= {"n_prunable_weights": n_weights, "n_zero_weights": n_zero}
        counts["modular_sparsity"] = n_zero / n_weights
    return counts


def _weight_names(graph: onnx.GraphProto) -> set[str]:
    """Name the constants that layers take, and those that they are sliced or transposed from."""
    names = set()
    for node in graph.node:
        if node.op_type in (*WEIGHTED_OPERATORS, "MatMulInteger"):
            names.update(node.input[:2])
        elif node.op_type in RECURRENT_OPERATORS:
            names.update(node.input[1:3])
    names -= computed_from_inputs(graph)
    for node in reversed(graph.node):
        if node.op_type != "DequantizeLinear" and names.intersection(node.output):
            names.update(node.input)
    return names


def _codes_less_zero_point(node: onnx.NodeProto, arrays: dict[str, np.ndarray]) -> np.ndarray:
    """The result is 0 exactly where the dequantized value is."""
    codes, _, *zero_point = (arrays[name].astype(np.float32) for name in node.input)
    if not zero_point or zero_point[0].ndim != 1:  # one for the tensor, or for blocks of it
        return codes - (zero_point[0] if zero_point and zero_point[0].ndim == 0 else 0)
    axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 1)
    return np.moveaxis(codes, axis if codes.ndim > 1 else 0, -1) - zero_point[0]
