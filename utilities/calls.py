"""The one form of a model's inputs, and calling a model through the modules that wrap it."""

import copy
import inspect
import re
from collections import UserDict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.parallel import DataParallel, DistributedDataParallel

from utilities.nesting import mapped, tensors_in

# These layers and outputs of an encoder-decoder model run over the encoder's positions. In the
# decoder, that holds for the keys and values of cross-attention.
_OF_THE_ENCODER = re.compile(
    r"^(?!.*decoder).*encoder"
    r"|(encoder_attn|EncDecAttention|cross_?att\w+)(\.self)?\.([kv](_proj)?|key|value|c_attn)$"
)
_MEANS_A_DICT = re.compile(r"^(batch|features|sample)$|\b(dict|Dict|Mapping|BatchEncoding)\b")
_RESULTS = ("sentence_embedding", "scores")  # of a SentenceTransformer and of a CrossEncoder


@dataclass(frozen=True, eq=False)
class Positions:
    """Masks that are True at the positions of a batch that count. None stands for all of them."""

    tokens: Tensor | None = None  # samples x length; False at the padding
    decoder_tokens: Tensor | None = None  # the same for the decoder of an encoder-decoder model
    scored: Tensor | None = None  # False at the outputs that no label asks for

    def in_layer(self, name: str, values: Tensor) -> Tensor:
        """Keep the rows of a layer's inputs or outputs that are no padding."""
        return marked_rows(values, self._masks_for(name))

    def in_output(self, values: Tensor, name: str = "") -> Tensor:
        """Keep the rows of a model's output that count. Its features are on the last axis."""
        if name in ("start_logits", "end_logits"):  # one value for each token
            return self.in_output(values[..., None])
        masks = self._masks_for(name)
        return marked_rows(values, masks if _OF_THE_ENCODER.search(name) else [self.scored, *masks])

    def in_outputs(self, output: Any) -> list[Tensor]:
        """Keep what counts of each float tensor that a model returns, apart from any loss."""
        if not isinstance(output, Mapping | Tensor | tuple | list):
            output = getattr(output, "__dict__", {})
        parts = output.items() if isinstance(output, Mapping) else [("", output)]
        return [
            self.in_output(tensor, str(name))
            for name, part in parts
            for tensor in tensors_in(part)
            if tensor.dim() and tensor.is_floating_point()
        ]

    def _masks_for(self, name: str) -> list[Tensor | None]:
        """The order matters only if the encoder's and the decoder's texts are equally long."""
        masks = [self.tokens, self.decoder_tokens]
        return masks if _OF_THE_ENCODER.search(name) else masks[::-1]


def fitting_mask(values: Tensor, masks: Iterable[Tensor | None]) -> Tensor | None:
    """Return the first mask that fits `values`, whose tokens lie by sample, by time or in a row."""
    for mask in (mask for mask in masks if mask is not None):
        for layout in (mask, mask.T, mask.flatten()) if mask.dim() == 2 else (mask,):
            if values.dim() > layout.dim() and values.shape[: layout.dim()] == layout.shape:
                return layout.to(values.device)
    return None


def marked_rows(values: Tensor, masks: Iterable[Tensor | None]) -> Tensor:
    mask = fitting_mask(values, masks)
    return values if mask is None or mask.all() else values[mask]


@dataclass(frozen=True)
class Arguments:
    """What a model is called with. `arguments(model)` is a forward pass."""

    positional: tuple[Any, ...] = ()
    keywords: Mapping[str, Any] = field(default_factory=dict)
    # For a model without a `forward` of its own: the function that takes it and these arguments.
    through: Callable[..., Any] | None = None
    positions: Positions = field(default=Positions(), compare=False)

    def __call__(self, model: nn.Module) -> Any:
        if self.through:
            return self.through(model, *self.positional, **self.keywords)
        if self.keywords and not self.positional and takes_one_dict(model, self.keywords):
            return _called_with_dict(model, self.keywords)
        # A model may add to a dict that it gets, and the next call must not see that.
        positional = (
            copy.copy(p) if isinstance(p, dict | UserDict) else p for p in self.positional
        )
        return model(*positional, **self.keywords)

    def by_name(self, model: nn.Module) -> Self:
        """Turn a SentenceTransformer's one dict into keywords, which any other text model gets."""
        if self.through or not is_sentence_transformer(model):
            return self
        features = self.positional[0] if self.positional else self.keywords
        if not isinstance(features, Mapping) or (self.positional and self.keywords):
            return self
        keywords = dict(features)
        # Text is the default, except for a router, which also names a task.
        if keywords.get("modality") == "text" and "task" not in keywords:
            del keywords["modality"]
        if all(getattr(module, "include_prompt", True) for module in model.modules()):
            keywords.pop("prompt_length", None)  # Only a pooling that skips the prompt reads it.
        return replace(self, positional=(), keywords=keywords)

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_in((self.positional, self.keywords))

    def mapped(self, function: Callable[[Tensor], Tensor]) -> Self:
        positional, keywords = mapped(function, (self.positional, self.keywords))
        return replace(self, positional=positional, keywords=keywords)

    def copy(self) -> Self:
        """Copy the tensors and their containers, since a model may change either in place."""
        return self.mapped(torch.clone)


def is_sentence_transformer(model: object) -> bool:
    """Recognise that library's models, such as a CrossEncoder, without importing it."""
    homes = (kind.__module__.partition(".")[0] for kind in type(model).__mro__)
    return isinstance(model, nn.Sequential) and "sentence_transformers" in homes


def takes_tokens(model: nn.Module) -> bool:
    parameters = inspect.signature(model.forward).parameters
    return "input_ids" in parameters or is_sentence_transformer(model)


def takes_one_dict(model: object, keys: Collection[str] = ()) -> bool:
    """Tell whether `forward` wants these entries in one dict, and not as keywords."""
    forward = getattr(type(model), "forward", None)
    name = forward and _dict_parameter(forward)
    return bool(name) and name not in keys


@lru_cache(maxsize=256)
def _dict_parameter(forward: Callable[..., Any]) -> str | None:
    """Name the only required parameter, if its name or its annotation suggests a dict."""
    _, *parameters = inspect.signature(forward).parameters.values()
    required = [p for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
    hints = (required[0].name, str(required[0].annotation)) if len(required) == 1 else ()
    return required[0].name if any(map(_MEANS_A_DICT.search, hints)) else None


def _called_with_dict(model: nn.Module, given: Mapping[str, Any]) -> Any:
    """Such a model often returns the dict that it got. Its outputs are then the new entries."""
    output = model(features := dict(given))
    if output is not features:
        return output
    if is_sentence_transformer(model) and (key := next(filter(output.__contains__, _RESULTS), "")):
        return {key: output[key][..., : getattr(model, "truncate_dim", None)]}  # as `encode` does
    return {key: value for key, value in output.items() if value is not given.get(key)}


def as_arguments(example: Any) -> Arguments:
    """Turn a tensor, a tuple of arguments or a mapping of keywords into `Arguments` on the CPU."""
    if isinstance(example, Mapping):
        example = Arguments((), dict(example))
    elif not isinstance(example, Arguments):
        example = Arguments(example if isinstance(example, tuple) else (example,))
    return example.mapped(lambda tensor: tensor.detach().cpu())


# What a `Relay` takes: a tensor for the model, or a function of the model, such as `Arguments`.
Inputs = Tensor | Callable[[nn.Module], Any]


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the model inside any wrappers of `torch.compile` and of data parallelism."""
    if isinstance(model, DistributedDataParallel | DataParallel):
        return unwrapped(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else unwrapped(inner)


class Relay(nn.Module):
    """A module around a model, which hands its `Inputs` on. So a user's loss gets the user's own
    model, even while masks or gates stand in for its weights.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Inputs) -> Any:
        return feed(self.model, inputs)


def feed(module: Any, inputs: Inputs) -> Any:
    """Run a module that may be a `Relay`."""
    takes_inputs = isinstance(inputs, Tensor) or isinstance(module, Relay)
    return module(inputs) if takes_inputs else inputs(module)  # type: ignore[operator]
