"""Which entries of a user's batch are inputs, which are labels, and which positions count.

The student, the teacher, calibration and export all ask here. The names follow the conventions of
Hugging Face and of PyTorch's transformer layers. Padding under other names is found by trial.
"""

import inspect
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from utilities.calls import Arguments, Inputs
from utilities.data.containers import tensors_in
from utilities.data.padding import Markers, probed_masks, rows
from utilities.errors import InputError
from utilities.metrics.layers import evaluating
from utilities.seeding import seeded

IGNORED_LABEL = -100
TARGET_KEYS = ("labels", "label", "targets", "target")
OWN_LOSS = (
    "Give a loss of your own, such as loss=lambda model, batch: F.{}(model(batch[0]), batch[1])."
)
_MASKS = ("attention_mask", "src_key_padding_mask", "key_padding_mask")
_DECODER_MASKS = ("decoder_attention_mask", "tgt_key_padding_mask")
_LABEL = re.compile(r"(?!input_)(\w+_)?labels?(_\w+)?|targets?|(start|end)_positions")
# These layers and outputs of an encoder-decoder model run over the encoder's positions. In the
# decoder, that holds for the keys and values of cross-attention.
_OF_THE_ENCODER = re.compile(
    r"^(?!.*decoder).*encoder"
    r"|(encoder_attn|EncDecAttention|cross_?att\w+)(\.self)?\.([kv](_proj)?|key|value|c_attn)$"
)


def is_label(key: str) -> bool:
    """Whether an entry has a label's name. `label_keys` tells if a model takes it for one."""
    return bool(_LABEL.fullmatch(key))


def targets_of(content: Any) -> Any:
    """Return None if the batch has no targets that can be told from its inputs."""
    if isinstance(content, Mapping):
        return next((content[key] for key in TARGET_KEYS if key in content), None)
    return content[1] if isinstance(content, list | tuple) and len(content) > 1 else None


def usual_call(model: nn.Module, content: Any) -> Arguments:
    """Under the default loss, a model gets the inputs, and the labels too if it takes them."""
    if isinstance(content, list | tuple):
        if len(content) > 2:
            raise InputError(
                f"A batch has {len(content)} parts, so it is unclear which are inputs. "
                + OWN_LOSS.format("cross_entropy")
            )
        content = content[0]
    if not isinstance(content, Mapping):
        return Arguments(tuple(content) if isinstance(content, list | tuple) else (content,))
    taken = {k: v for k, v in content.items() if k not in TARGET_KEYS or _takes(model, k)}
    return Arguments((), taken)


def named_entry(output: Any, name: str) -> Tensor | None:
    value = output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)
    return value if isinstance(value, Tensor) else None


def loss_in(output: Any, call: Arguments) -> Tensor | None:
    """A model names its own loss, or puts it first in a tuple once it is given `labels`."""
    if type(output) is tuple and "labels" in call.keywords:
        return output[0] if isinstance(output[0], Tensor) and not output[0].dim() else None
    return named_entry(output, "loss")


def label_keys(model: nn.Module, call: Arguments) -> frozenset[str]:
    """Find the arguments that only the model's loss needs. This may run the model a few times.

    A name alone cannot tell: `class_labels` are a segmenter's labels, and a diffusion model's
    input. An argument without a default is always an input.
    """
    parameters = inspect.signature(model.forward).parameters
    required = {name for name, p in parameters.items() if p.default is p.empty}
    optional = [key for key in _by_name(model, call) if key not in required]

    def output_without(keys: Collection[str]) -> Any:
        try:
            with evaluating(model), seeded(0):
                return _without(model, call, keys).mapped(torch.clone)(model)
        except Exception:  # a model's checks of its arguments can raise anything
            return None

    if call.through or len(call.tensors) < 2:
        return frozenset()
    if not optional or loss_in(output_without(()), call) is None:
        return frozenset(key for key in optional if key in TARGET_KEYS)
    labels = frozenset(filter(is_label, optional))
    if named_entry(usual := output_without(labels), "loss") is None:
        return labels
    wanted = Positions().in_outputs(usual)
    for key in (key for key in optional if key not in labels):
        found = Positions().in_outputs(output := output_without(labels | {key}))
        is_same = len(found) == len(wanted) and all(map(torch.equal, found, wanted))
        if found and is_same and named_entry(output, "loss") is None:
            labels |= {key}
    return labels


@dataclass(frozen=True, eq=False)
class Positions:
    """Each mask is True where a position counts, and None stands for all of them."""

    tokens: Tensor | None = None  # samples x length; False at the padding
    decoder_tokens: Tensor | None = None  # the same for the decoder of an encoder-decoder model
    scored: Tensor | None = None  # False at the outputs that no label asks for

    @classmethod
    def of(cls, model: nn.Module, call: Arguments, targets: Any, known: Markers) -> Self:
        """`call` still has the labels, if the model takes them."""
        given = _by_name(model, call)
        tokens, decoder = _padding(model, call, known)
        labels = given.get("labels", targets)
        if not isinstance(labels, Tensor) or labels.is_floating_point() or not labels.dim():
            return cls(tokens, decoder)
        scored, generator = labels.long() != IGNORED_LABEL, _text_generator(model)
        if labels.dim() != 2:
            return cls(tokens, decoder, None if scored.all() else scored)
        # What follows the last label of a text has no effect on any earlier position.
        needed = scored.flip(1).cumsum(1).flip(1) > 0
        if generator and generator.config.is_encoder_decoder:
            tokens = _all_tokens(given) if tokens is None else tokens
            return cls(tokens, decoder := _both(needed, decoder), _both(scored, decoder))
        if generator or tokens is None:
            tokens = needed if tokens is None else _both(tokens, needed)
        if generator and "labels" in given:  # it scores each position by the next one's label
            scored = functional.pad(scored[:, 1:], (0, 1))
        return cls(tokens, decoder, _both(scored, tokens if decoder is None else decoder))

    def in_layer(self, name: str, values: Tensor) -> Tensor:
        """Keep the rows of a layer's inputs or outputs that are no padding."""
        return rows(values, self._masks_for(name))

    def in_output(self, values: Tensor, name: str = "") -> Tensor:
        """Keep the rows of a model's output that count. Its features are on the last axis."""
        if name in ("start_logits", "end_logits"):  # one value for each token
            return self.in_output(values[..., None])
        masks = self._masks_for(name)
        return rows(values, masks if _OF_THE_ENCODER.search(name) else [self.scored, *masks])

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


@dataclass(frozen=True)
class BatchInputs(Arguments):
    """The arguments that a model is used with, and the positions of them that count."""

    positions: Positions = field(default=Positions(), compare=False)

    @classmethod
    def of(
        cls,
        model: nn.Module,
        call: Arguments,
        targets: Any,
        labels: Collection[str],
        known: Markers,
    ) -> Self:
        """`labels` are the `label_keys` of the call."""
        inputs = _without(model, call, labels)
        positions = Positions.of(model, call, targets, known)
        return cls(inputs.positional, inputs.keywords, inputs.through, positions)


def positions_of(inputs: Inputs) -> Positions:
    return inputs.positions if isinstance(inputs, BatchInputs) else Positions()


def without_labels_of_padding(model: nn.Module, content: Any, known: Markers) -> Any:
    """Ignore each label that is padding, or that a language model would predict from padding."""
    if not isinstance(content, Mapping) or not isinstance(labels := content.get("labels"), Tensor):
        return content
    generator = _text_generator(model)
    has_decoder = bool(generator and generator.config.is_encoder_decoder)
    if labels.dim() != 2 or labels.dtype != torch.int64:
        return content
    tokens, decoder = _padding(model, usual_call(model, content), known)
    if has_decoder or (decoder is not None and decoder.shape == labels.shape):
        tokens = decoder
    if tokens is None or tokens.shape != labels.shape:
        return content
    if generator and not has_decoder and _takes(model, "labels"):
        tokens = tokens & functional.pad(tokens[:, :-1], (1, 0), value=True)
    return {**content, "labels": labels.masked_fill(~tokens, IGNORED_LABEL)}


def _without(model: nn.Module, call: Arguments, labels: Collection[str]) -> Arguments:
    """An encoder-decoder model makes its decoder's inputs of the labels, so it gets those."""
    names = list(_by_name(model, replace(call, keywords={})))
    first = next((number for number, name in enumerate(names) if name in labels), None)
    later = {} if first is None else dict(zip(names[first:], call.positional[first:], strict=False))
    given = later | dict(call.keywords)
    kept = {key: value for key, value in given.items() if key not in labels}
    generator = _text_generator(model) if "labels" in given and "labels" in labels else None
    has_own = any(
        kept.get(key) is not None for key in ("decoder_input_ids", "decoder_inputs_embeds")
    )
    if generator and generator.config.is_encoder_decoder and not has_own:
        if not _takes(model, "decoder_input_ids"):
            return call
        kept["decoder_input_ids"] = _decoder_inputs(generator, given["labels"])
    return Arguments(call.positional[:first], kept, call.through)


def _decoder_inputs(generator: Any, labels: Tensor) -> Tensor:
    if hasattr(generator, "prepare_decoder_input_ids_from_labels"):
        return generator.prepare_decoder_input_ids_from_labels(labels=labels)
    shifted = functional.pad(labels[:, :-1], (1, 0), value=generator.config.decoder_start_token_id)
    return shifted.masked_fill(shifted == IGNORED_LABEL, generator.config.pad_token_id)


def _text_generator(model: nn.Module) -> Any:
    """Return the Hugging Face model that writes text, which may lie inside a wrapper, or None."""
    found: Any = next((m for m in model.modules() if hasattr(type(m), "can_generate")), None)
    return found if found is not None and found.can_generate() else None


def _takes(model: nn.Module, key: str) -> bool:
    """A wrapper with `**keywords` takes whatever a module inside it does."""
    parameters = inspect.signature(model.forward).parameters
    is_open = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    inner = (m for m in model.modules() if not isinstance(m, torch.jit.ScriptModule))
    return key in parameters or (is_open and any(key in _names(type(m).forward) for m in inner))


@cache
def _names(function: Any) -> frozenset[str]:
    return frozenset(inspect.signature(function).parameters)


def _by_name(model: nn.Module, call: Arguments) -> dict[str, Any]:
    if call.through:  # its one argument is the whole batch
        return dict(call.positional[0]) if isinstance(call.positional[0], Mapping) else {}
    parameters = inspect.signature(model.forward).parameters.values()
    names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    return dict(zip(names, call.positional, strict=False)) | dict(call.keywords)


def _padding(model: nn.Module, call: Arguments, known: Markers) -> list[Tensor | None]:
    """Return the masks of the tokens and of the decoder's. A trial overrules a name, except in a
    Hugging Face model, which keeps to its names.
    """
    given, masks = _by_name(model, call), []
    is_conventional = hasattr(type(model), "can_generate") and "attention_mask" in given
    found = {} if is_conventional else probed_masks(model, call, Positions().in_outputs, known)
    for keys in (_MASKS, _DECODER_MASKS):
        probed = (found.pop(id(given[key])) for key in keys if id(given.get(key)) in found)
        masks.append(next(probed, _real_tokens(given, *keys)))
    others = iter(found.values())
    return [next(others, None) if mask is None else mask for mask in masks]


def _real_tokens(given: Mapping[str, Any], *keys: str) -> Tensor | None:
    key = next((key for key in keys if isinstance(given.get(key), Tensor)), None)
    if key is None:
        return None
    mask = given[key]
    if mask.shape == getattr(given.get("input_ids"), "shape", None):
        mask = mask.reshape(-1, mask.shape[-1])  # a multiple-choice batch has several texts a row
    # PyTorch's masks mark the padding, and so does one that is added to the attention's scores.
    marks_padding = "padding" in key or not (mask > 0).any()
    return (mask == 0 if marks_padding else mask != 0) if mask.dim() == 2 else None


def _all_tokens(given: Mapping[str, Any]) -> Tensor | None:
    tokens = given.get("input_ids")
    return torch.ones_like(tokens, dtype=torch.bool) if isinstance(tokens, Tensor) else None


def _both(mask: Tensor, other: Tensor | None) -> Tensor:
    return mask & other if other is not None and other.shape == mask.shape else mask
