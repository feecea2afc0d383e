"""A program is a run of layers that the sparse kernels compute in one call, for inputs of any size.

`Program.packed` gives the bytes that `kernels/sparse/loading.c` reads.
"""

import math
import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

FORMAT = 1
Arithmetic = IntEnum("Arithmetic", "FLOAT INT16 INT8", start=0)
Curve = IntEnum("Curve", "CLAMP LEAKY HARD_SWISH SILU GELU GELU_TANH", start=0)

LARGEST_LEVEL = 2**15 - 1
# A channel's 16 bits reach this many times as far as its calibration. The kernels take a value
# beyond three quarters of that for saturated.
HEADROOM = 4
N_PARTIAL_SUMS = 24  # of a layer, at which the calibration looks too
N_CALIBRATION_SAMPLES, CALIBRATION_BATCH_SIZE = 256, 16


class Axis(NamedTuple):
    window: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0  # These two are the padding.
    after: int = 0

    def result_size(self, size: int) -> int:
        span = (self.window - 1) * self.dilation + 1
        return (size + self.before + self.after - span) // self.stride + 1


class Activation(NamedTuple):
    curve: Curve = Curve.CLAMP
    low: float = -math.inf  # For LEAKY, it is the slope.
    high: float = math.inf

    def __call__(self, values: Tensor) -> Tensor:
        match self.curve:
            case Curve.CLAMP:
                return values.clamp(self.low, self.high)
            case Curve.LEAKY:
                return functional.leaky_relu(values, self.low)
            case Curve.HARD_SWISH:
                return functional.hardswish(values)
            case Curve.SILU:
                return functional.silu(values)
        return functional.gelu(values, approximate="none" if self.curve is Curve.GELU else "tanh")


class Grid(NamedTuple):
    """An 8-bit value is `step` times a level between the limits. Its code adds `zero_point`."""

    step: float = 1
    zero_point: int = 0
    lowest: int = 0
    highest: int = 0


@dataclass(frozen=True, eq=False)
class Step:
    """A convolution with a sum and an activation, or without `weight` a max pooling.

    A linear layer is a convolution of images of one pixel. Scaling, adding and picking channels
    are convolutions too.
    """

    source: str
    result: str
    n_channels: int  # of the result
    axes: tuple[Axis, Axis] = (Axis(), Axis())
    rounds_up: bool = False  # A pooling may keep a last window that is not full.
    weight: np.ndarray | None = None  # outputs, inputs of a group, rows, columns
    bias: np.ndarray | float = 0
    groups: int = 1
    residual: str | None = None  # It is added before the activation.
    activation: Activation = Activation()  # noqa: RUF009
    # In eight bits `weight` holds levels of this size for each output, the result lies on `grid`,
    # and a sum is rounded to `own_grid` before it gets the residual.
    weight_steps: np.ndarray | float = 1
    grid: Grid | None = None
    own_grid: Grid | None = None

    @property
    def reads(self) -> list[str]:
        return [self.source, *filter(None, [self.residual])]


@dataclass(eq=False)
class Program:
    steps: Sequence[Step]
    inputs: dict[str, int]  # with their numbers of channels
    outputs: Sequence[str]
    n_axes: int  # Images have 2 after their channels and signals 1. At 0, the features come last.
    input_grids: dict[str, Grid] = field(default_factory=dict)
    # For each value and channel, how far its 16 bits have to reach. `calibrate` fills it.
    ranges: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def arithmetic(self) -> Arithmetic:
        if self.input_grids:
            return Arithmetic.INT8
        is_finite = self.ranges and all(np.isfinite(r).all() for r in self.ranges.values())
        return Arithmetic.INT16 if is_finite else Arithmetic.FLOAT

    @torch.no_grad()
    def calibrate(self, tensors: Sequence[Tensor]) -> None:
        """Widen the ranges, so that they hold all that the program computes from these inputs."""
        if self.input_grids or not tensors[0].numel():
            return

        def widen(name: str, values: Tensor) -> None:
            largest = HEADROOM * values.abs().amax((0, 2, 3)).numpy()
            self.ranges[name] = np.maximum(largest, self.ranges.get(name, 0))

        is_first = not self.ranges
        values = dict(zip(self.inputs, map(self._as_images, tensors), strict=True))
        for name, value in values.items():
            widen(name, value)
        for number, step in enumerate(self.steps):
            source = values[step.source]
            if step.weight is None:
                values[step.result] = _pooled(step, source)
            else:
                bias = torch.tensor(_for_each(step.bias, step.n_channels)).view(1, -1, 1, 1)
                total = _convolved(step, source)
                result = total + bias + (values[step.residual] if step.residual else 0)
                values[step.result] = step.activation(result)
                for part in (total, bias, result, values[step.result]):
                    widen(step.result, part)
                for part in _partial_sums(step, source) if is_first else ():
                    widen(step.result, part / 2)
            needed = {name for later in self.steps[number + 1 :] for name in later.reads}
            values = {name: value for name, value in values.items() if name in needed}

    def _as_images(self, tensor: Tensor) -> Tensor:
        if self.n_axes == 0:  # One row of pixels is the fastest form for PyTorch.
            return tensor.reshape(1, 1, -1, tensor.shape[-1]).permute(0, 3, 1, 2)
        return tensor if self.n_axes == 2 else tensor[:, :, None]

    def packed(self) -> bytes:
        content = b"".join(self._parts())
        return struct.pack("<I", zlib.adler32(content)) + content

    def _parts(self) -> Iterator[bytes]:
        channels = self.inputs | {step.result: step.n_channels for step in self.steps}
        numbers = {name: number for number, name in enumerate(channels)}
        grids = self.input_grids | {step.result: step.grid or Grid() for step in self.steps}
        sizes = {name: _for_each(grids.get(name, Grid()).step, n) for name, n in channels.items()}
        if (arithmetic := self.arithmetic) is Arithmetic.INT16:
            sizes = self._level_sizes()
        counts = len(self.inputs), len(self.outputs), len(self.steps)
        yield _integers(FORMAT, arithmetic, self.n_axes, *counts, *map(numbers.get, self.outputs))
        for name, n_channels in channels.items():
            yield _integers(n_channels, *grids.get(name, Grid())[1:]) + sizes[name].tobytes()
        for step in self.steps:
            own, (curve, low, high) = step.own_grid or Grid(), step.activation
            reads = numbers[step.source], numbers.get(step.residual or "", -1)
            yield _integers(step.weight is None, *reads, *step.axes[0], *step.axes[1])
            yield struct.pack("<2i5f", step.rounds_up, curve, low, high, own[0], *own[2:])
            if step.weight is not None:
                yield from _matrix(step, arithmetic, sizes[step.source][0])

    def _level_sizes(self) -> dict[str, np.ndarray]:
        """Give each channel a 16-bit level of its own size, which folds into the weights."""

        def by_range(name: str) -> np.ndarray:
            # A channel that was quiet in the calibration may not stay so.
            ranges = self.ranges[name]
            floor = max(float(np.median(ranges[ranges > 0])) if ranges.any() else 0, 1e-20)
            return np.maximum(ranges, floor).astype(np.float32) / LARGEST_LEVEL

        sizes = {name: by_range(name) for name in self.inputs}
        for step in self.steps:
            if step.weight is None:
                sizes[step.result] = sizes[step.source]
                continue
            # A product with a weight, or with the residual's factor, can only shrink a level.
            least = abs(_per_source_level(step, sizes[step.source])).max((1, 2, 3))
            least = np.maximum(least, sizes[step.residual] if step.residual else 0)
            sizes[step.result] = np.maximum(by_range(step.result), least)
        return sizes


def _convolved(step: Step, images: Tensor) -> Tensor:
    _, stride, dilation, before, after = zip(*step.axes, strict=True)
    padded = functional.pad(images, (before[1], after[1], before[0], after[0]))
    return functional.conv2d(
        padded, torch.tensor(step.weight), None, stride, 0, dilation, step.groups
    )


def _partial_sums(step: Step, images: Tensor) -> Iterator[Tensor]:
    """Yield the sums over the first few channels, and then over more. Where large terms cancel,
    these exceed the total. That lies in the weights, so one batch and half the headroom suffice.
    """
    assert step.weight is not None
    size, total = math.ceil(step.weight.shape[1] / N_PARTIAL_SUMS), torch.zeros(())
    for first in range(0, images.shape[1] - size, size) if step.groups == 1 else ():
        part = replace(step, weight=step.weight[:, first : first + size])
        yield (total := total + _convolved(part, images[:, first : first + size]))


def _pooled(step: Step, images: Tensor) -> Tensor:
    window, stride, dilation, padding, _ = zip(*step.axes, strict=True)
    return functional.max_pool2d(images, window, stride, padding, dilation, step.rounds_up)


def _integers(*values: object) -> bytes:
    return np.array(values, np.int32).tobytes()


def _for_each(values: np.ndarray | float, n_channels: int) -> np.ndarray:
    return np.broadcast_to(values, n_channels).astype(np.float32)


def _per_source_level(step: Step, source_sizes: np.ndarray) -> np.ndarray:
    assert step.weight is not None
    by_output = np.repeat(source_sizes.reshape(step.groups, -1), step.n_channels // step.groups, 0)
    return step.weight * by_output[:, :, None, None]


def _matrix(step: Step, arithmetic: Arithmetic, source_level: float) -> Iterator[bytes]:
    """Yield a layer's part of the file: a bit for each of its weights, and those that are set."""
    assert step.weight is not None
    n_outputs, n_inputs = step.weight.shape[:2]
    first_planes = np.arange(n_outputs) // (n_outputs // step.groups) * n_inputs
    weight = step.weight
    scales: np.ndarray | float = 1.0
    if arithmetic is Arithmetic.INT16:  # Each row fills the range of float16.
        by_row = np.maximum(abs(weight).max((1, 2, 3)), 1e-30) / LARGEST_LEVEL
        weight, scales = (weight / by_row[:, None, None, None]).astype(np.float16), by_row
    elif arithmetic is Arithmetic.INT8:
        first_planes, places = np.divmod(first_planes, 4)
        weight, scales = _in_words(weight, places), step.weight_steps * source_level
    rows = weight.reshape(n_outputs, -1)
    is_set = rows != 0
    bits = np.packbits(np.pad(is_set, ((0, 0), (0, -rows.shape[1] % 64))), 1, "little")
    yield _integers(bits.shape[1] // 8)
    yield _for_each(step.bias, n_outputs).tobytes() + _for_each(scales, n_outputs).tobytes()
    yield _integers(*first_planes * weight[0, 0].size) + bits.tobytes()
    yield rows[is_set].tobytes()


def _in_words(weight: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Put four input channels in a word. A group's first channel may lie at any place in one."""
    n_outputs, n_inputs, *window = weight.shape
    spread = np.zeros((n_outputs, math.ceil((n_inputs + places.max()) / 4) * 4, *window), np.int8)
    for place in np.unique(places):
        spread[places == place, place : place + n_inputs] = weight[places == place]
    by_word = np.moveaxis(spread.reshape(n_outputs, -1, 4, *window), 2, -1)
    return np.ascontiguousarray(by_word).view(np.int32)[..., 0]
