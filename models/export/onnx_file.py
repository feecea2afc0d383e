"""Writing ONNX, and running it in ONNX Runtime."""

import json
import logging
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx
import onnxruntime
import torch
from google.protobuf.message import DecodeError, EncodeError, Message
from onnxscript import ir
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from models.export.checksums import refuse_if_damaged
from models.export.conditions import REFUSAL, add_conditions, recorded_answers
from models.export.graphs import weight_names
from models.structure.capture import symbolic_len
from models.structure.reparametrizations import plain_copy
from utilities.data.batch import is_label
from utilities.errors import InputError, RunError
from utilities.files import sha256
from utilities.names import listing
from utilities.nesting import TENSOR, filled, leaves, named_tensors, tensors_in
from utilities.seeding import CPU
from utilities.snapshots import Snapshot

# In the metadata of a model for the user's own data: the tuples and dicts around its outputs.
LAYOUT_KEY = "prunelab_outputs"
# And for each parameter of its `forward`, the values other than tensors that it was traced with.
CONSTANTS_KEY = "prunelab_arguments"
# And the parameters that were not at their defaults, so that a call must pass them.
REQUIRED_KEY = "prunelab_required_arguments"
WITHOUT_EFFECT = ("return_dict", "use_cache")  # on the tensors that a Hugging Face model returns

# A program that imported ONNX Runtime before prunelab has started it without the variable.
if os.environ.get("ORT_DISABLE_TELEMETRY") == "1":
    onnxruntime.disable_telemetry_events()


def to_onnx(model: nn.Module, input_shape: Sequence[int], metadata: dict[str, str]) -> bytes:
    """One file, with the input `images` and the output `logits`, for any batch size."""
    return serialised(exported(plain_copy(model), input_shape, ["logits"]), metadata)


def exported(model: nn.Module, input_shape: Sequence[int], outputs: list[str]) -> onnx.ModelProto:
    images = {"images": torch.zeros(2, *input_shape)}
    graph = traced_graph(model, images, outputs, ({0: torch.export.Dim("batch")},))
    refuse_fixed_batch(graph.graph.input[0], 0)
    return graph


def traced_graph(
    model: nn.Module, inputs: dict[str, Tensor], outputs: list[str], dynamic_shapes: Any
) -> onnx.ModelProto:
    """`inputs` are the model's positional arguments, by their names in the graph."""
    try:
        # Fused attention gives other strides than its translation, and a later `view` then fails.
        attention = sdpa_kernel(SDPBackend.MATH)
        with _quiet_exporter(), symbolic_len(model), attention, recorded_answers() as answers:
            program = torch.onnx.export(
                model.eval(),
                tuple(inputs.values()),
                input_names=list(inputs),
                output_names=outputs,
                dynamic_shapes=dynamic_shapes,
                verbose=False,
            )
    except (torch.onnx.OnnxExporterError, ir.passes.PassError) as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise RunError(
            f"PyTorch cannot express this model in ONNX ({cause}). Choose another --format."
        ) from None
    assert program is not None
    add_conditions(program, answers)
    return program.model_proto


def refuse_fixed_batch(value: onnx.ValueInfoProto, axis: int) -> None:
    if value.type.tensor_type.shape.dim[axis].HasField("dim_value"):
        raise RunError(
            "This model fixes the batch size when it is traced. Keep it as x.shape[0]: do not loop "
            "or branch on it, or pass it to int()."
        )


@contextmanager
def _quiet_exporter() -> Iterator[None]:
    with ExitStack() as restoring, warnings.catch_warnings(action="ignore"):
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir")):
            restoring.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


def serialised(graph: onnx.ModelProto, metadata: dict[str, str]) -> bytes:
    _drop_notes(graph)
    onnx.helper.set_model_props(graph, metadata)
    # Older runtimes refuse a version that they do not know, whatever the graph holds.
    graph.ir_version = onnx.helper.find_min_ir_version_for(graph.opset_import, ignore_unknown=True)
    try:
        return bytes(graph.SerializeToString())
    except (EncodeError, ValueError):
        raise RunError("The graph exceeds ONNX's 2 GiB. Choose another --format.") from None


def _drop_notes(part: Message) -> None:
    """The exporter's notes hold stack traces with this machine's paths, in subgraphs too."""
    for field, value in part.ListFields():
        if field.name == "metadata_props":
            part.ClearField(field.name)
        elif field.message_type:
            for inner in [value] if isinstance(value, Message) else value:
                _drop_notes(inner)


def widened(tensor: Tensor) -> Tensor:
    """ONNX Runtime has no CPU kernels for bfloat16, whose every value is a float32 too."""
    return tensor.float() if tensor.dtype == torch.bfloat16 else tensor


def constants_in(argument: Any) -> list[Any]:
    """Return the numbers and texts in an argument. A text may be private, so it is hashed."""
    plain = (leaf for leaf in leaves(argument) if isinstance(leaf, int | float | str))
    return [sha256(leaf.encode()) if isinstance(leaf, str) else leaf for leaf in plain]


def read_graph(path: Path) -> onnx.ModelProto:
    try:
        return onnx.load(path, "protobuf", load_external_data=False)
    except (DecodeError, OSError) as error:
        raise InputError(f"{path} is not a readable ONNX file ({error}).") from None


class OnnxModel(nn.Module):
    """ONNX Runtime on the CPU, with as many threads as PyTorch has."""

    def __init__(self, content: bytes, path: Path | None = None) -> None:
        """With `path`, weights in a file beside it are found."""
        super().__init__()
        self.content, self.path, self.digest = content, path, sha256(content)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        # Or its idle threads would take the cores from whatever runs next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self.session = onnxruntime.InferenceSession(
            path or content, options, ["CPUExecutionProvider"]
        )
        self.input = self.session.get_inputs()[0]
        metadata = self.session.get_modelmeta().custom_metadata_map
        # Without one, the model is a classifier, whose logits come first.
        self.layout = json.loads(metadata.get(LAYOUT_KEY, "null"))
        self.constants = json.loads(metadata.get(CONSTANTS_KEY, "{}"))
        self.required = json.loads(metadata.get(REQUIRED_KEY, "[]"))

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            model = cls(path.read_bytes(), path)
        except Exception as error:  # its errors share no other base
            raise InputError(f"ONNX Runtime cannot load {path}: {error}") from None
        refuse_if_damaged(path)
        return model

    def extra_repr(self) -> str:
        return f"{self.path}, {self.digest}"

    def forward(self, *positional: Any, **keywords: Any) -> Any:
        """It takes the tensors that the exported model took, and returns its tuples and dicts."""
        results = [self._run(feed) for feed in self.feeds(*positional, **keywords)]
        return self.joined(results, tensors_in((positional, keywords))[0].device)

    def feeds(self, *positional: Any, **keywords: Any) -> list[dict[str, np.ndarray]]:
        """A call's arrays by their names; a set for each sample if the graph takes only one."""
        self._refuse_other_constants(dict(zip(self.constants, positional, strict=False)) | keywords)
        tensors = self._by_input(positional, keywords)
        feed = {name: widened(t.detach().cpu()).contiguous().numpy() for name, t in tensors.items()}
        if self.layout is None and self.input.shape[:1] == [1]:
            rows = range(len(feed[self.input.name]))
            return [{name: array[n : n + 1] for name, array in feed.items()} for n in rows]
        return [feed]

    def joined(self, results: Sequence[Sequence[np.ndarray]], device: torch.device = CPU) -> Any:
        """What the model returns, from the graph's outputs for each of the `feeds`."""
        outputs = (
            torch.from_numpy(np.concatenate(parts) if len(parts) > 1 else parts[0]).to(device)
            for parts in zip(*results, strict=True)
        )
        return filled(self.layout or TENSOR, outputs)

    def whole_graph(self) -> onnx.ModelProto:
        """With the weights that lie in a file beside it."""
        return (
            onnx.load(self.path, "protobuf") if self.path else onnx.load_from_string(self.content)
        )

    def takes(self, *positional: Any, **keywords: Any) -> bool:
        """Whether these tensors have the sizes that the graph fixes."""
        tensors = self._by_input(positional, keywords)
        return self._fits({name: tensor.shape for name, tensor in tensors.items()})

    def conditions(self) -> list[str]:
        """Return what the graph demands of its free axes."""
        names = (node.name for node in onnx.load_from_string(self.content).graph.node)
        return [name.removeprefix(REFUSAL)[:-1] for name in names if name.startswith(REFUSAL)]

    def _run(self, feed: dict[str, np.ndarray]) -> list[np.ndarray]:
        try:
            return list(self.session.run(None, feed))
        except Exception as error:  # its errors share no other base
            demand = re.search(f"(?<='){REFUSAL}[^']*", str(error))
            if not demand and self._fits({name: array.shape for name, array in feed.items()}):
                raise
            shapes = listing([f"{value.name} {value.shape}" for value in self.session.get_inputs()])
            sizes = listing([f"{name} is {list(array.shape)}" for name, array in feed.items()])
            raise InputError(
                f"{demand[0] if demand else f'The graph takes {shapes}.'} Here {sizes}. Export the "
                "model with data of this size."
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

    def _fits(self, shapes: dict[str, tuple[int, ...]]) -> bool:
        return all(
            wanted == size or not isinstance(wanted, int)
            for value in self.session.get_inputs()
            for wanted, size in zip(value.shape, shapes[value.name], strict=False)
        )

    def _by_input(self, positional: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Tensor]:
        """An input's name starts with its argument's. A batch's labels are passed over."""
        names = [value.name for value in self.session.get_inputs()]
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

    def check_fit(self, input_shape: Sequence[int], n_classes: int) -> None:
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
        """Of the stored tensors, into which an exporter has usually folded BatchNorm."""
        graph = self.whole_graph().graph
        arrays = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
        for node in graph.node:
            if node.op_type == "DequantizeLinear" and all(name in arrays for name in node.input):
                arrays[node.output[0]] = _levels(node, arrays)
        for name in _grids(graph):
            arrays.pop(name, None)
        used = weight_names(graph)
        weights = [array for name, array in arrays.items() if name in used and array.ndim > 1]
        floats = (array for array in arrays.values() if array.dtype.kind == "f")
        counts: Snapshot = {"n_nonzero_params": int(sum(map(np.count_nonzero, floats)))}
        if n_weights := sum(weight.size for weight in weights):
            n_zero = n_weights - int(sum(map(np.count_nonzero, weights)))
            counts |= {"n_prunable_weights": n_weights, "n_zero_weights": n_zero}
            counts["modular_sparsity"] = n_zero / n_weights
        return counts


def _levels(node: onnx.NodeProto, arrays: dict[str, np.ndarray]) -> np.ndarray:
    """Codes less their zero point: 0 exactly where the dequantized value is."""
    codes, _, *zero_point = (arrays[name].astype(np.float32) for name in node.input)
    if not zero_point or zero_point[0].ndim != 1:  # one for the tensor, or for blocks of it
        return codes - (zero_point[0] if zero_point and zero_point[0].ndim == 0 else 0)
    axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), 1)
    return np.moveaxis(codes, axis if codes.ndim > 1 else 0, -1) - zero_point[0]


def _grids(graph: onnx.GraphProto) -> set[str]:
    """The names of scales and zero points."""
    nodes = (node for node in graph.node if node.op_type.endswith("uantizeLinear"))
    return {name for node in nodes for name in node.input[1:]}
