"""Reading an ONNX graph's nodes and shapes, and putting new nodes in the place of old ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnxscript import ir


class Nodes:
    """It adds nodes to a graph, before the one that they will replace. The graph names them."""

    def __init__(self, place: ir.Node) -> None:
        self.place = place
        self.graph: Any = place.graph

    def add(self, operator: str, *inputs: Any, domain: str = "", **attributes: Any) -> Any:
        """Return the new node's output, or all of them if `n_outputs` is given."""
        n_outputs = attributes.pop("n_outputs", None)
        node = ir.node(operator, inputs, attributes, domain=domain, num_outputs=n_outputs or 1)
        self.graph.insert_before(self.place, node)
        return node.outputs if n_outputs else node.outputs[0]

    def integers(self, *numbers: int) -> ir.Value:
        return self.stored(np.array(numbers, np.int64))

    def stored(self, array: np.ndarray, name: str = "constant") -> ir.Value:
        name, tensor = f"{name}_{len(self.graph.initializers)}", ir.tensor(array)
        while name in self.graph.initializers:
            name += "_"
        value = ir.val(name, tensor.dtype, array.shape, const_value=tensor)
        self.graph.register_initializer(value)
        return value


def replace(old: Any, new: Any) -> None:
    """Let all readers take the new value. It inherits the type, and an output's name."""
    new.type, new.shape = old.type or new.type, old.shape or new.shape
    if old.is_graph_output():
        new.name, old.name = old.name, f"{old.name}_replaced"
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def made_by(value: Any, *operators: str) -> Any:
    """Return the node that computes a value, if it is one of these standard operators."""
    node = value and value.producer()
    return node if node and node.op_type in operators and not node.domain else None


def only_reader(value: Any, operator: str) -> Any:
    readers = [use.node for use in value.uses()]
    is_only = len(readers) == 1 and not value.is_graph_output()
    return readers[0] if is_only and readers[0].op_type == operator else None


def stored_array(value: Any) -> Any:
    """Return the array of an initializer or of a Constant, and None for any other value."""
    tensor = value and ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def sizes_of(value: Any) -> list[Any]:
    """Return a shape's numbers and symbols. A size that is not known equals no other."""
    shape: Sequence[Any] = value.shape or ()
    return [size if isinstance(size, int) else size.value or object() for size in shape]
