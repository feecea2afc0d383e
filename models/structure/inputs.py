"""A model's inputs at any batch size: which other sizes may vary, and a record of them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, get_args

import torch
from pydantic import BaseModel, ConfigDict, JsonValue, NonNegativeInt, model_validator
from torch import Tensor, nn

from utilities.calls import Arguments
from utilities.modes import evaluating
from utilities.nesting import filled, layout_of, leaves, n_samples_in, named_tensors
from utilities.seeding import generator_for

N_SAMPLES = 5
DataType = Literal[
    "float16", "bfloat16", "float32", "float64", "uint8", "int8", "int16", "int32", "int64", "bool"
]
# An axis and its size. Tensors that agree in both, as tokens and their mask do, vary together.
Extent = tuple[int, int]


def example_image(model: nn.Module, shape: Sequence[int], n_samples: int = 1) -> Arguments:
    """Return an image of ones and any further ones of noise, of the model's type and device."""
    images = torch.randn(n_samples, *shape, generator=generator_for("example"))
    images[0] = 1
    return Arguments((images.to(next(model.parameters(), images)),))


@dataclass(frozen=True)
class ModelInputs:
    """Arguments for a few samples, from which those for any batch size are made."""

    arguments: Arguments
    batch_axes: tuple[int | None, ...]  # for each tensor; None if it has none
    # Besides the batch: each extent that may vary, with other sizes that the model took.
    free: tuple[tuple[Extent, tuple[int, ...]], ...] = ()
    is_fixed: bool = False  # then the task has inputs of this size alone, as images do

    @classmethod
    def noise(cls, shape: Sequence[int]) -> Self:
        """Make images of noise, with the spread of normalised ones."""
        images = torch.randn(N_SAMPLES, *shape, generator=generator_for("export"))
        return cls(Arguments((images,)), (0,), is_fixed=True)

    @classmethod
    def batched(cls, arguments: Arguments) -> Self:
        """Take a first axis for the batch's, wherever it is as long as the first tensor's."""
        size = n_samples_in(tensors := arguments.tensors)
        return cls(arguments, tuple(0 if t.shape[:1] == (size,) else None for t in tensors))

    @classmethod
    def of(cls, model: nn.Module, example: Callable[[nn.Module, int], Arguments]) -> Self:
        """`example` gives the arguments for up to that many samples. The batch's axis is the one
        that grows with them.
        """
        one, many = example(model, 1), example(model, N_SAMPLES)
        few, more = one.tensors, many.tensors
        is_alike = len(_leaves(one)) == len(_leaves(many))  # a detector's lists grow instead
        if is_alike and [t.shape for t in few] != [t.shape for t in more]:
            return cls(many, tuple(map(_grown_axis, few, more)))._on_cpu()
        # Without a second sample, only a trial tells whether the first axis is the batch's.
        guess = cls(one, tuple(0 if t.shape[:1] == (1,) else None for t in few))
        is_right = is_alike and _output(model, guess.batch(2).arguments) is not None
        return (guess if is_right else cls(one, (None,) * len(few)))._on_cpu()

    @property
    def tensors(self) -> list[Tensor]:
        return self.arguments.tensors

    @property
    def has_batch(self) -> bool:
        return any(axis is not None for axis in self.batch_axes)

    def holds_only(self, *kinds: type) -> bool:
        """Whether `forward` takes these arguments, and each is a tensor, None or of these kinds."""
        given = (leaf for leaf in _leaves(self.arguments) if leaf is not None)
        return not self.arguments.through and all(isinstance(g, (Tensor, *kinds)) for g in given)

    def with_tensors(self, tensors: list[Tensor]) -> Self:
        remaining = iter(tensors)
        return replace(self, arguments=self.arguments.mapped(lambda _: next(remaining)))

    def batch(self, size: int) -> Self:
        """Return that many samples, which repeat if there are too few."""
        pairs = zip(self.tensors, self.batch_axes, strict=True)
        return self.with_tensors([t if a is None else _resized(t, a, size) for t, a in pairs])

    def extents(self) -> list[list[Extent]]:
        """List each tensor's extents but the batch's. A tracer takes a size of 1 for a constant."""
        return [
            [(axis, size) for axis, size in enumerate(tensor.shape) if axis != batch and size > 1]
            for tensor, batch in zip(self.tensors, self.batch_axes, strict=True)
        ]

    def stretched(self, extent: Extent, size: int) -> Self:
        pairs = zip(self.tensors, self.extents(), strict=True)
        return self.with_tensors(
            [_resized(t, extent[0], size) if extent in e else t for t, e in pairs]
        )

    def variations(
        self, takes: Callable[..., bool] | None
    ) -> Iterator[tuple[str, Arguments, bool]]:
        """Yield inputs of other sizes to check a file on, each with its description. The flag says
        that the model or the file may refuse it. `takes` tells which sizes the file leaves free.
        """
        for size in (1, N_SAMPLES) if self.has_batch else (1,):
            yield f"at batch size {size}", self.batch(size).arguments, False
        for extent, size in ((extent, n) for extent, sizes in self.free for n in (*sizes, 1)):
            arguments = self.batch(3).stretched(extent, size).arguments
            if takes and takes(*arguments.positional, **arguments.keywords):
                yield f"at a size of {size} on axis {extent[0]}", arguments, size == 1

    def with_free_axes(self, model: nn.Module) -> Self:
        """Find the lengths, heights and widths that the model takes in other sizes too."""
        if self.is_fixed:
            return self
        pair = self.batch(2)

        def starts_with_batch(inputs: "ModelInputs") -> list[bool] | None:
            """Ask this of each output, since `view(-1, 320)` makes more rows of larger images."""
            outputs = _output(model, inputs.arguments)
            return None if outputs is None else [t.shape[:1] == (2,) for t in outputs]

        usual = starts_with_batch(pair)
        free: list[tuple[Extent, tuple[int, ...]]] = []
        for extent in dict.fromkeys(extent for own in self.extents() for extent in own):
            size = extent[1]
            sizes: list[int] = []
            # A far size, and a near one, which shows a graph that holds only for even sizes.
            for choices in ((2 * size, size // 2), (size + 1, size - 1)):
                taken = (
                    n for n in choices if starts_with_batch(pair.stretched(extent, n)) == usual
                )
                sizes.append(next(taken, 0))
            # A near size alone may only be one that a pooling rounds to the usual one.
            if sizes[0] and (others := tuple(size for size in sizes if size > 1)):
                free.append((extent, others))
        return replace(self, free=tuple(free))

    def _on_cpu(self) -> Self:
        return self.with_tensors([t.detach().to("cpu", copy=True) for t in self.tensors])


class TensorRecord(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    shape: tuple[NonNegativeInt, ...]  # with one sample
    dtype: DataType
    batch_axis: NonNegativeInt | None
    bounds: tuple[float, float]  # of the values in the first samples

    @classmethod
    def of(cls, tensor: Tensor, batch_axis: int | None) -> Self:
        values = torch.nan_to_num(tensor.double(), 0, 0, 0) if tensor.numel() else torch.zeros(1)
        shape = [1 if axis == batch_axis else size for axis, size in enumerate(tensor.shape)]
        bounds = float(values.min()), float(values.max())
        facts = {"shape": shape, "dtype": _type_name(tensor), "bounds": bounds}
        return cls.model_validate(facts | {"batch_axis": batch_axis})

    def noise(self, generator: torch.Generator) -> Tensor:
        """Draw values within the bounds, so that a token is one that the embedding has."""
        shape = [N_SAMPLES if a == self.batch_axis else n for a, n in enumerate(self.shape)]
        shares, dtype = torch.rand(shape, generator=generator).double(), getattr(torch, self.dtype)
        low, high = self.bounds
        if dtype.is_floating_point:
            return (low + shares * (high - low)).to(dtype)
        return (low + shares * (high - low + 1)).floor().to(dtype)


class InputRecord(BaseModel):
    """What a stored run keeps of its inputs, so that it can be exported without its data."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    positional: list[JsonValue]  # layouts
    keywords: dict[str, JsonValue]
    tensors: tuple[TensorRecord, ...]

    @model_validator(mode="after")
    def _check_places(self) -> Self:
        places = leaves([self.positional, self.keywords])
        if sum(isinstance(leaf, str) for leaf in places) != len(self.tensors):
            raise ValueError("The tensors do not match their places.")
        return self

    @classmethod
    def of(cls, inputs: ModelInputs) -> Self | None:
        """Return None for images, whose shape is known, and for inputs that hold more than tensors
        and numbers, since a text may be a file's path.
        """
        are_known = all(_type_name(tensor) in get_args(DataType) for tensor in inputs.tensors)
        if inputs.is_fixed or not (are_known and inputs.holds_only(int, float)):
            return None
        return cls(
            positional=[layout_of(value) for value in inputs.arguments.positional],
            keywords={key: layout_of(value) for key, value in inputs.arguments.keywords.items()},
            tensors=tuple(map(TensorRecord.of, inputs.tensors, inputs.batch_axes)),
        )

    def noise(self) -> ModelInputs:
        generator = generator_for("inputs")
        tensors = (record.noise(generator) for record in self.tensors)
        arguments = Arguments(*filled([self.positional, self.keywords], tensors))
        return ModelInputs(arguments, tuple(record.batch_axis for record in self.tensors))


def _leaves(arguments: Arguments) -> list[Any]:
    return leaves((arguments.positional, arguments.keywords))


def _type_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _grown_axis(one: Tensor, many: Tensor) -> int | None:
    sizes = enumerate(zip(one.shape, many.shape, strict=False))
    return next((axis for axis, (old, new) in sizes if old == 1 < new), None)


def _resized(tensor: Tensor, axis: int, size: int) -> Tensor:
    return tensor.index_select(axis, torch.arange(size, device=tensor.device) % tensor.shape[axis])


def _output(model: nn.Module, arguments: Arguments) -> list[Tensor] | None:
    """Return None if the model does not take these arguments."""
    try:
        with evaluating(model):
            return list(named_tensors(arguments(model)).values())
    except Exception:  # a model's own checks of its shapes can raise anything
        return None
