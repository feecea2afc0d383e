"""Following each layer's channels through the operations of one forward pass.

Every channel of every layer gets a number, and every tensor a twin that holds the number of each of
its values. An operation that only moves values is run on the twin too, so reshapes, splits and
joins need no rules of their own. Channels that meet in a sum or a product are tied, and can only go
together. This is the idea of DepGraph (Fang et al., CVPR 2023), for single channels.

The pass is watched as it runs, and no graph is captured. So the model may take several inputs,
branch on values or assign to a tensor, none of which `capture` can trace.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.conv import _ConvNd
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from models.structure.cost import unfused_attention
from models.structure.operators import MOVES, PRODUCTS, SPATIAL
from models.structure.widths import channels_together, is_channelwise, layer_widths
from utilities.nesting import mapped, tensors_in

INPUTS, OUTPUTS = 0, 1  # as in `Widths`
NO_CHANNEL = 0  # the number of a value that no layer has made


class ChannelFlow(TorchDispatchMode):
    """A twin has size 1 along each axis on which its numbers do not change."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self._parents = model, [NO_CHANNEL]
        self.numbers: dict[tuple[str, int], Tensor] = {}  # by layer and side
        self.causes: dict[int, str] = {}  # why a channel cannot go
        # The parts that a channel is in: of a split, of a padding, or of a grouped convolution.
        self.parts: dict[int, set[int]] = defaultdict(set)
        self.padding: set[int] = set()  # the channels of zeros that a padding adds
        self.padded: set[int] = set()  # those that lie between them
        self.called: set[str] = set()
        self._twins, self._depth, self._part_numbers = WeakIdKeyDictionary(), 0, itertools.count()
        for name, widths in layer_widths(model).items():
            layer = model.get_submodule(name)
            for side in (OUTPUTS,) if is_channelwise(layer) else (INPUTS, OUTPUTS):
                self.numbers[name, side] = numbers = self._fresh(widths[side])
                if not is_channelwise(layer) and (n_groups := getattr(layer, "groups", 1)) > 1:
                    self._note_parts(numbers.chunk(n_groups))
                if (size := channels_together(layer)) > 1:
                    self._tie(numbers.view(-1, size), numbers[::size, None])

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Hiding this class from the compiler would import it, which takes seconds."""
        return False

    @contextmanager
    def following(self) -> Iterator[None]:
        with ExitStack() as hooks, unfused_attention(), self:
            for name in layer_widths(self.model):
                layer = self.model.get_submodule(name)
                hooks.enter_context(layer.register_forward_pre_hook(self._enter))
                leave = partial(self._leave, name)
                hooks.enter_context(layer.register_forward_hook(leave, with_kwargs=True))
            yield

    def root(self, number: int) -> int:
        """Return a number that is the same for all channels that are tied."""
        while (parent := self._parents[number]) != number:
            self._parents[number] = number = self._parents[parent]
        return number

    def hold(self, numbers: Tensor | None, cause: str) -> None:
        """Note that these channels cannot be removed."""
        for number in [] if numbers is None else numbers.unique().tolist():
            self.causes.setdefault(number, cause)

    def twin(self, tensor: Tensor) -> Tensor | None:
        return self._twins.get(tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs := kwargs or {}))
        tensors = tensors_in((args, kwargs))
        name = func.overloadpacket.__name__.removesuffix("_")
        if self._depth or name.startswith("new_") or all(self.twin(t) is None for t in tensors):
            return output
        results = tensors_in(output)
        twins: Sequence[Tensor | None]
        if name in MOVES and func._schema.is_mutable:  # the tensor has its new shape already
            twin, plain = self._twins.pop(args[0], None), getattr(torch.ops.aten, name)
            twins = [None if twin is None else plain(twin, *args[1:], **kwargs)]
        elif name in MOVES:
            twins = self._moved(func, args, kwargs)
        else:
            names = (argument.name for argument in func._schema.arguments)
            options = dict(zip(names, args, strict=False)) | kwargs
            twin = self._computed(name, tensors, options, results[0]) if results else None
            twins = [twin] * len(results)
        for result, twin in zip(results, twins, strict=True):
            if twin is not None and twin.dim() == result.dim():
                self._twins[result] = _compressed(twin)
        return output

    def _moved(self, func: Any, args: Any, kwargs: Any) -> Sequence[Tensor | None]:
        def whole(tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point():  # it says which values to take
                self.hold(self.twin(tensor), "they are used as indices")
                return tensor
            return self._twins.get(tensor, torch.tensor(NO_CHANNEL)).expand_as(tensor).contiguous()

        given, options = mapped(whole, (args, kwargs))
        twins = [_compressed(twin.long()) for twin in tensors_in(func(*given, **options))]
        if isinstance(args[0], Tensor) and (before := self.twin(args[0])) is not None:
            n_channels = len(before.unique())
            self._note_parts([twin for twin in twins if len(twin.unique()) < n_channels])
        return twins if tensors_in(args)[0].is_floating_point() else [None] * len(twins)

    def _computed(
        self, name: str, tensors: list[Tensor], options: Mapping[str, Any], result: Tensor
    ) -> Tensor | None:
        cause, first = f"they pass through {name.removeprefix('native').strip('_')}", tensors[0]
        twin, operands = self.twin(first), [(tensor, self.twin(tensor)) for tensor in tensors]
        if name in PRODUCTS:
            left, right = tensors[-2:]
            sums = self._merged(self.twin(left), [-1], cause)
            others = self._merged(self.twin(right), [-2], cause)
            factors = [(left[..., :1], sums), (right[..., :1, :], others)]
            return self._elementwise([*factors, *operands[:-2]], result)
        if twin is not None and name == "constant_pad_nd":
            return self._padded(twin, first, options["pad"])
        if twin is not None and name == "glu":
            halves = twin.expand_as(first).chunk(2, options.get("dim", -1))
            return self._elementwise([(result, _compressed(half)) for half in halves], result)
        if "unpool" in name:  # each channel needs the places that its own pooling chose
            return self._elementwise(operands, result)
        if twin is not None and (axes := _axes_combined(name, first, options)) is not None:
            twin = self._merged(twin, axes, cause)
            if twin is not None and result.dim() < first.dim():
                twin = twin.squeeze(axes)
            for other in tensors[1:]:
                self.hold(self.twin(other), cause)
            return twin
        if "norm" not in name and _is_broadcast(tensors, result):
            return self._elementwise(operands, result)
        for tensor in tensors:
            self.hold(self.twin(tensor), cause)
        return None

    def _elementwise(
        self, operands: list[tuple[Tensor, Tensor | None]], result: Tensor
    ) -> Tensor | None:
        """Tie the channels that meet in an operation that works value by value."""
        twins = [twin for _, twin in operands if twin is not None]
        if not twins:
            return None
        first, *others = torch.broadcast_tensors(*twins, torch.empty([1] * result.dim()))[:-1]
        for other in others:
            self._tie(first, other)
        fixed = {
            axis
            for tensor, twin in operands
            for axis in range(-tensor.dim(), 0)
            if twin is None and tensor.shape[axis] > 1 and tensor.stride(axis)
        }
        return self._merged(first, sorted(fixed), "they meet a tensor of a fixed width")

    def _merged(self, twin: Tensor | None, axes: list[int], cause: str) -> Tensor | None:
        """Tie the channels along these axes, as those of an attention head are. If that is all of
        them, they stay.
        """
        if twin is None or not (axes := [axis for axis in axes if twin.shape[axis] > 1]):
            return twin
        self._tie(twin, merged := twin.amax(axes, keepdim=True))
        if len(merged.unique()) > 1:
            return merged
        self.hold(twin, cause)
        return None

    def _padded(self, twin: Tensor, tensor: Tensor, sizes: Sequence[int]) -> Tensor | None:
        """Channels of zeros, as a CIFAR ResNet's shortcut adds them, get numbers of their own."""
        sides = zip(sizes[::2], sizes[1::2], strict=True)
        for axis, (before, after) in zip(range(tensor.dim())[::-1], sides, strict=False):
            if twin.shape[axis] == 1 or not (before or after):
                continue
            if min(before, after) < 0 or twin.numel() > twin.shape[axis]:
                self.hold(twin, "they are cropped or padded")
                return None
            ends = [self._fresh(before), self._fresh(after)]
            self._note_parts(ends)
            self.padded.update(twin.flatten().tolist())
            self.padding.update(torch.cat(ends).tolist())
            twin = _along(torch.cat([ends[0], twin.flatten(), ends[1]]), axis, twin.dim())
        return twin

    def _enter(self, *_call: object) -> None:
        self._depth += 1

    def _leave(self, name: str, layer: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        source, *others = tensors_in((args, kwargs))
        outputs = self.numbers[name, OUTPUTS]
        inputs, twin = self.numbers.get((name, INPUTS), outputs), self.twin(source)
        if self._depth == 1 and isinstance(output, Tensor):
            self.called.add(name)
            axis = _channel_axis(layer, source)
            is_unfit = others or source.shape[axis] != len(inputs)  # as an InstanceNorm may be
            if twin is None or is_unfit or twin.numel() > twin.shape[axis]:
                self.hold(twin, f"{name} works along another axis")
                self.hold(inputs, f"{name} reads a tensor of a fixed width")
            else:
                self._tie(inputs, twin.flatten())
            if output.shape[axis] == len(outputs) > 1:
                self._twins[output] = _along(outputs, axis, output.dim())
        self._depth -= 1

    def _fresh(self, count: int) -> Tensor:
        first = len(self._parents)
        self._parents += range(first, first + count)
        return torch.arange(first, first + count)

    def _tie(self, some: Tensor, others: Tensor) -> None:
        pairs = torch.stack(torch.broadcast_tensors(some, others)).flatten(1).unique(dim=1)
        for one, other in pairs.T.tolist():
            self._parents[self.root(one)] = self.root(other)

    def _note_parts(self, parts: Sequence[Tensor]) -> None:
        for part, part_number in zip(parts, self._part_numbers, strict=False):
            for number in part.unique().tolist():
                self.parts[number].add(part_number)


def _axes_combined(name: str, tensor: Tensor, options: Mapping[str, Any]) -> list[int] | None:
    """Return the axes along which a reduction, a softmax or the like combines values."""
    if any(part in name for part in SPATIAL):
        return list(range(2, tensor.dim()))
    if "normalized_shape" in options:
        return list(range(-len(options["normalized_shape"]), 0))
    axes = options.get("dim")
    return [axes] if isinstance(axes, int) else list(axes or ()) or None


def _is_broadcast(tensors: list[Tensor], result: Tensor) -> bool:
    sizes = (zip(t.shape[::-1], result.shape[::-1], strict=False) for t in tensors)
    fits = all(size in (1, whole) for pairs in sizes for size, whole in pairs)
    return fits and all(tensor.dim() <= result.dim() for tensor in tensors)


def _channel_axis(layer: nn.Module, source: Tensor) -> int:
    if isinstance(layer, _ConvNd):
        return -1 - len(layer.kernel_size)
    return 1 - source.dim() if is_channelwise(layer) else -1


def _along(numbers: Tensor, axis: int, n_axes: int) -> Tensor:
    return numbers.view(-1, *[1] * (n_axes - 1)).movedim(0, axis)


def _compressed(twin: Tensor) -> Tensor:
    for axis in range(twin.dim()):
        if twin.shape[axis] > 1 and (twin == (first := twin.narrow(axis, 0, 1))).all():
            twin = first
    return twin.clone()
