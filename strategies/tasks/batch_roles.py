"""Which entries of a user's batch are inputs, which are labels, and which positions count.

The student, the teacher, calibration and export all ask here. The names follow the conventions of
Hugging Face and of PyTorch's transformer layers. Padding under other names is found by trial.
"""

import inspect
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from models.structure.layers import weight_axes
from utilities.calls import (
    Arguments,
    Positions,
    fitting_mask,
    is_sentence_transformer,
    marked_rows,
    takes_one_dict,
    takes_tokens,
)
from utilities.data.batch import TARGET_KEYS, is_label
from utilities.errors import InputError
from utilities.modes import eagerly, evaluating, unfused_transformers
from utilities.nesting import mapped, tensors_in
from utilities.seeding import seeded

IGNORED_LABEL = -100
OWN_LOSS = (
    "Give a loss of your own, such as loss=lambda model, batch: F.{}(model(batch[0]), batch[1])."
)
_MASKS = ("attention_mask", "src_key_padding_mask", "key_padding_mask")
_DECODER_MASKS = ("decoder_attention_mask", "tgt_key_padding_mask")
# How an argument marks padding: the value that lets a position count, and the one that hides it.
Reading = tuple[float, float]


class BatchRoles:
    """This finds out which tensors of a batch are its labels and its padding, by calling the model,
    and remembers the answer. A `call` still has the labels, if the model takes them.
    """

    def __init__(self) -> None:
        self._label_keys: dict[Any, frozenset[str]] = {}
        self._readings: dict[Any, Reading | None] = {}  # None for an argument that marks no padding

    def inputs(self, model: nn.Module, call: Arguments, targets: Any) -> Arguments:
        """Return the call without its labels, and with the positions that count."""
        call = call.by_name(model)
        if (form := (type(model), len(call.positional), *call.keywords)) not in self._label_keys:
            self._label_keys[form] = _label_keys(model, call)
        inputs = _without(model, call, self._label_keys[form])
        return replace(inputs, positions=self.positions(model, call, targets))

    def positions(self, model: nn.Module, call: Arguments, targets: Any) -> Positions:
        given = _by_name(model, call := call.by_name(model))
        tokens, decoder = self._padding(model, call)
        labels = given.get("labels", targets)
        if not isinstance(labels, Tensor) or labels.is_floating_point() or not labels.dim():
            return Positions(tokens, decoder)
        scored, generator = labels.long() != IGNORED_LABEL, _text_generator(model)
        if labels.dim() != 2:
            return Positions(tokens, decoder, None if scored.all() else scored)
        # What follows the last label of a text has no effect on any earlier position.
        needed = scored.flip(1).cumsum(1).flip(1) > 0
        if generator and generator.config.is_encoder_decoder:
            if tokens is None and isinstance(given.get("input_ids"), Tensor):
                tokens = torch.ones_like(given["input_ids"], dtype=torch.bool)
            decoder = _both(needed, decoder)
            return Positions(tokens, decoder, _both(scored, decoder))
        if generator or tokens is None:
            tokens = needed if tokens is None else _both(tokens, needed)
        if generator and "labels" in given:  # it scores each position by the next one's label
            scored = functional.pad(scored[:, 1:], (0, 1))
        return Positions(tokens, decoder, _both(scored, tokens if decoder is None else decoder))

    def without_labels_of_padding(self, model: nn.Module, content: Any) -> Any:
        """Ignore each label that is padding, or that a language model predicts from padding."""
        labels = content.get("labels") if isinstance(content, Mapping) else None
        if not isinstance(labels, Tensor) or labels.dim() != 2 or labels.dtype != torch.int64:
            return content
        generator = _text_generator(model)
        has_decoder = bool(generator and generator.config.is_encoder_decoder)
        tokens, decoder = self._padding(model, usual_call(model, content))
        if has_decoder or (decoder is not None and decoder.shape == labels.shape):
            tokens = decoder
        if tokens is None or tokens.shape != labels.shape:
            return content
        if generator and not has_decoder and _takes(model, "labels"):
            tokens = tokens & functional.pad(tokens[:, :-1], (1, 0), value=True)
        return {**content, "labels": labels.masked_fill(~tokens, IGNORED_LABEL)}

    def _padding(self, model: nn.Module, call: Arguments) -> list[Tensor | None]:
        """Return the padding masks of the encoder's tokens and of the decoder's. A Hugging Face
        model's are known by name. For any other, an argument's effect decides.
        """
        given, masks = _by_name(model, call), []
        is_known = hasattr(type(model), "can_generate") or is_sentence_transformer(model)
        is_conventional = is_known and "attention_mask" in given
        found = {} if is_conventional else self._masks_by_trial(model, call)
        for keys in (_MASKS, _DECODER_MASKS):
            tried = (found.pop(id(given[key])) for key in keys if id(given.get(key)) in found)
            masks.append(next(tried, _mask_by_name(given, *keys)))
        others = iter(found.values())
        return [next(others, None) if mask is None else mask for mask in masks]

    def _masks_by_trial(self, model: nn.Module, call: Arguments) -> dict[int, Tensor]:
        """Return a mask, False at the padding, for the id of each argument that is a mask or
        lengths. An argument is tried once, on the first batch in which it has different values.
        """
        found, tensors = {}, call.tensors
        for number, marker in enumerate(tensors if len(tensors) > 1 else ()):
            key = (type(model), len(tensors), *call.keywords, number, marker.dtype, marker.dim())
            if key not in self._readings and (readings := _possible_readings(marker, tensors)):
                with evaluating(model), unfused_transformers(), eagerly():
                    passed = [r for r in readings if _marks_padding(model, call, marker, r)]
                self._readings[key] = passed[0] if len(passed) == 1 else None
            reading = self._readings.get(key)
            if reading and (mask := _mask(marker, reading[1], tensors)) is not None:
                found[id(marker)] = mask
        return found


def usual_call(model: nn.Module, content: Any) -> Arguments:
    """Under the default loss, a model gets the inputs, and the labels too if it takes them."""
    has_targets = isinstance(content, list | tuple) and len(content) == 2
    if not tensors_in(content[0] if has_targets else content) and takes_tokens(model):
        raise InputError(
            f"{type(model).__name__} takes tensors, and a batch holds none. Pass texts as a plain "
            "list or column of strings, with tokenizer= unless it is a SentenceTransformer."
        )
    if isinstance(content, list | tuple):
        if len(content) > 2:
            raise InputError(
                f"A batch has {len(content)} parts, so it is unclear which are inputs. "
                + OWN_LOSS.format("cross_entropy")
            )
        content = content[0]
    if not isinstance(content, Mapping):
        return Arguments(tuple(content) if isinstance(content, list | tuple) else (content,))
    if takes_one_dict(model, content):
        return Arguments((), dict(content)).by_name(model)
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


def _label_keys(model: nn.Module, call: Arguments) -> frozenset[str]:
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
                return _without(model, call, keys).copy()(model)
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


def _without(model: nn.Module, call: Arguments, labels: Collection[str]) -> Arguments:
    """Drop the labels. An encoder-decoder model gets the decoder's inputs made of them."""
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


def _mask_by_name(given: Mapping[str, Any], *keys: str) -> Tensor | None:
    key = next((key for key in keys if isinstance(given.get(key), Tensor)), None)
    if key is None:
        return None
    mask = given[key]
    if mask.shape == getattr(given.get("input_ids"), "shape", None):
        mask = mask.reshape(-1, mask.shape[-1])  # a multiple-choice batch has several texts a row
    # PyTorch's masks mark the padding, and so does one that is added to the attention's scores.
    marks_padding = "padding" in key or not (mask > 0).any()
    return (mask == 0 if marks_padding else mask != 0) if mask.dim() == 2 else None


def _both(mask: Tensor, other: Tensor | None) -> Tensor:
    return mask & other if other is not None and other.shape == mask.shape else mask


def _possible_readings(marker: Tensor, tensors: list[Tensor]) -> list[Reading]:
    """Only values of the batch are tried, since others could be indices out of range."""
    if not marker.numel() or marker.is_complex() or _mask(marker, 0, tensors) is None:
        return []
    low, high = marker.min().item(), marker.max().item()
    if marker.dim() == 1:
        return [(high, 0)] if 0 <= low < high else []
    is_binary = low != high and 0 in (low, high) and ((marker == low) | (marker == high)).all()
    return [(high, low), (low, high)] if is_binary else []


def _mask(marker: Tensor, hiding: float, tensors: list[Tensor]) -> Tensor | None:
    if marker.dim() > 1:  # it may have axes of size 1, for an attention's heads and queries
        is_flat = marker.numel() == len(marker) * max(marker.shape[1:])
        return marker.flatten(1) != hiding if is_flat else None
    if not marker.dim() or marker.is_floating_point():
        return None
    sizes = [t.shape[:2] for t in tensors if t.dim() > 1]
    lengths = [b if a == len(marker) else a for a, b in sizes if len(marker) in (a, b)]
    length = next((n for n in lengths if n >= marker.max()), None)
    return None if length is None else torch.arange(length, device=marker.device) < marker[:, None]


def _marks_padding(model: nn.Module, call: Arguments, marker: Tensor, reading: Reading) -> bool:
    """Say whether no other position's output depends on the positions that `marker` marks.

    Segments, prefixes and the masked tokens of an autoencoder fail this: other positions read them.
    """
    counts = _mask(marker, reading[1], call.tensors)
    assert counts is not None
    unmasked = call.mapped(lambda t: torch.full_like(t, reading[0]) if t is marker else t)

    def run(arguments: Arguments, spoilt: Tensor | None) -> list[Tensor]:
        with ExitStack() as hooks, seeded(0):
            for layer in filter(weight_axes, model.modules() if spoilt is not None else ()):
                hook = partial(_spoil, spoilt)
                hooks.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
            return Positions().in_outputs(arguments.copy()(model))

    def reaches(arguments: Arguments, spoilt: Tensor, watched: Tensor | None) -> bool:
        pairs = zip(run(arguments, None), run(arguments, spoilt), strict=True)
        rows = ((marked_rows(a, [watched]), marked_rows(b, [watched])) for a, b in pairs)
        return not all(torch.allclose(a, b, 1e-4, 1e-5, equal_nan=True) for a, b in rows)

    padding = ~counts
    first = padding & (padding.cumsum(1) == 1)
    try:
        if reaches(call, padding, counts):
            return False
        if not reaches(call, padding, None):
            return reaches(unmasked, padding, None)
        return not reaches(call, first, ~first) and reaches(unmasked, first, ~first)
    except Exception:  # a model's checks of its arguments can raise anything
        return False


def _spoil(where: Tensor | None, _layer: nn.Module, *inputs: Any) -> Any:
    def changed(values: Tensor) -> Tensor:
        if not values.is_floating_point() or (layout := fitting_mask(values, [where])) is None:
            return values
        return values.index_put((layout,), 1 - values[layout].flip(-1))

    return mapped(changed, inputs)
