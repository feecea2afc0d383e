"""Data that is given as strings: recognising it, checking it, and tokenizing it once."""

import inspect
import logging
import math
import reprlib
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, IterableDataset

from runners.resolve.own_data import OwnData
from utilities.calls import Arguments, is_sentence_transformer
from utilities.data.splits import set_aside
from utilities.data.text_split import Text, TextSplit
from utilities.errors import InputError

logger = logging.getLogger("prunelab")

N_INSPECTED = 16  # samples, since a table's first cells may be empty
N_AT_ONCE = 256  # texts for one call of the tokenizer
VALIDATION_SHARE, MOST_VALIDATION_TEXTS = 0.2, 2000
NO_LIMIT = 10**9  # A tokenizer that knows no limit names a huge one.
FORMS = "a list of strings, of pairs of strings, or of (string, label) pairs"


def with_tokenized_texts(own: OwnData, model: nn.Module, tokenizer: Any) -> OwnData:
    """Put a `TextSplit` in the place of each split that holds strings."""
    splits: dict[str, Any] = {}
    has_own = is_sentence_transformer(model)
    for field, name in {"train": "training", "validation": "validation", "test": "test"}.items():
        rows = text_rows(getattr(own, field), has_own or tokenizer is not None)
        # Without a tokenizer, a loss of the user's own gets its strings as they are.
        is_for_model = rows and has_own and isinstance(rows[0], str)
        if rows and (tokenizer is not None or is_for_model or not own.loss):
            splits[field] = tokenized(name, rows, model, tokenizer)
    is_empty = isinstance(own.train, Sequence) and not own.train  # A run refuses that itself.
    if tokenizer is not None and not (splits or is_empty):
        raise InputError(f"tokenizer= is for data that is {FORMS}. Pass that, or leave it out.")
    return replace(own, **splits) if splits else own


def with_validation_texts(own: OwnData) -> OwnData:
    """Split validation data off the training texts, unless there is something else to judge by."""
    if not isinstance(own.train, TextSplit) or own.validation is not None or own.metric:
        return own
    count = min(MOST_VALIDATION_TEXTS, int(VALIDATION_SHARE * len(own.train)))
    if count < 2:
        raise InputError(f"{len(own.train)} texts are too few to train and to validate on.")
    validation, train = set_aside(own.train, count, "validation")
    logger.info(
        "%s of the texts serve as validation data. If the model was trained on them, pass others "
        "as validation=.",
        f"{len(validation):,}",
    )
    return replace(own, train=train, validation=validation)


def text_rows(data: Any, reads_datasets: bool = False) -> list[Any] | None:
    """List the samples if they are texts. A `Dataset` may be slow to read, so that is optional."""
    if isinstance(data, Tensor | Mapping | str | IterableDataset):
        return None
    if hasattr(data, "__array__"):  # such as a column or a table of pandas
        array = np.asarray(data)
        data = array.tolist() if array.ndim and array.dtype.kind in "OUT" else []
    elif isinstance(data, Dataset):
        whole: Any = data
        is_text = reads_datasets and len(whole) and _is_text(whole[0])
        data = [whole[number] for number in range(len(whole))] if is_text else []
    elif isinstance(data, Set):  # whose order would change from one process to the next
        data = sorted(data, key=str)
    elif not (isinstance(data, Iterable) and hasattr(data, "__getitem__")):
        return None
    return list(data) if any(map(_is_text, islice(data, N_INSPECTED))) else None


def _is_text(row: Any) -> bool:
    return isinstance(row[0] if isinstance(row, list | tuple) and row else row, str)


def tokenized(name: str, rows: list[Any], model: Any, tokenizer: Any) -> TextSplit:
    """`name` says in a message which data this is."""
    inputs, labels = _inputs_and_labels(name, rows)
    if has_own := is_sentence_transformer(model):
        _refuse_unfit_for_its_tokenizer(model, tokenizer, inputs[0], labels[0])
    elif tokenizer is None:
        raise InputError(
            f"The {name} data holds strings, and {type(model).__name__} takes tensors. Pass its "
            "tokenizer too, as in tokenizer=AutoTokenizer.from_pretrained(name)."
        )
    elif not (callable(tokenizer) and hasattr(tokenizer, "pad_token_id")):
        raise InputError(
            "tokenizer= takes a tokenizer of Hugging Face's transformers, such as "
            f"AutoTokenizer.from_pretrained(name), and got a {type(tokenizer).__name__}."
        )
    tokens: list[dict[str, Tensor]] = []
    constants: dict[str, Any] = {}
    for start in range(0, len(inputs), N_AT_ONCE):
        chunk = inputs[start : start + N_AT_ONCE]
        if has_own:
            found, constants = _as_in_encode(model, chunk)
            tokens += found
        else:
            tokens += _by_tokenizer(tokenizer, model, chunk)
    texts = list(map(Text, tokens, labels))
    _refuse_unfit_texts(name, texts, getattr(model, "config", None))
    tokenizer = model.tokenizer if has_own else tokenizer
    return TextSplit(
        name,
        texts,
        padding_id=tokenizer.pad_token_id or 0,  # GPT-2 has none, and the mask hides any
        padding_side=tokenizer.padding_side,
        constants=constants,
    )


def _inputs_and_labels(name: str, rows: list[Any]) -> tuple[list[Any], list[Tensor | None]]:
    """Return each sample's string or pair of strings, and its label or None."""
    samples = [tuple(row) if isinstance(row, list | tuple) else (row,) for row in rows]
    forms = ["".join("s" if isinstance(part, str) else "l" for part in s) for s in samples]
    usual = next(form for form in forms if form.startswith("s"))
    for number, form in enumerate(forms):
        if form != usual or form not in ("s", "ss", "sl", "ssl"):
            raise InputError(
                f"Sample {number} of the {name} data is {reprlib.repr(rows[number])}. Pass "
                f"{FORMS}, all of one kind. For two lists, that is list(zip(texts, labels))."
            )
    inputs = [sample[:2] if "ss" in usual else sample[0] for sample in samples]
    seconds = {sample[1] for sample in samples} if usual == "ss" else set()
    if 0 < len(seconds) <= len(samples) / 2 and all(len(s.split()) == 1 for s in seconds):
        raise InputError(
            f"The {name} data's second strings, such as {min(seconds)!r}, seem to be labels. Pass "
            "each class as its number."
        )
    if not usual.endswith("l"):
        return inputs, [None] * len(inputs)
    try:
        labels = torch.as_tensor(np.array([sample[-1] for sample in samples]))
    except (TypeError, ValueError):
        labels = torch.tensor(torch.nan)
    if not labels.isfinite().all():
        raise InputError(f"Each label of the {name} data has to be a number, or as many numbers.")
    return inputs, list(labels.float() if labels.is_floating_point() else labels.long())


def _refuse_unfit_for_its_tokenizer(model: Any, tokenizer: Any, first: Any, label: Any) -> None:
    kind = type(model).__name__
    if tokenizer is not None:
        raise InputError(f"A {kind} has a tokenizer of its own. Leave tokenizer= out.")
    if not hasattr(model, "preprocess"):
        raise InputError(f"This {kind} has no preprocess method. Upgrade sentence-transformers.")
    if hasattr(model, "encode") and (label is not None or not isinstance(first, str)):
        raise InputError(
            f"A {kind} embeds one text at a time, and needs no labels. Pass a flat list of "
            "strings. To judge it on pairs, give a metric that calls model.encode."
        )


def _refuse_unfit_texts(name: str, texts: list[Text], config: Any) -> None:
    """Without this, one bad sample would end the run when its batch comes up."""
    n_words, n_classes = (getattr(config, key, math.inf) for key in ("vocab_size", "num_labels"))
    for number, text in enumerate(texts):
        place, label = f"Text {number} of the {name} data", text.label
        if not len(text):
            raise InputError(f"{place} has no tokens. Leave empty texts out.")
        if text.tokens["input_ids"].max() >= n_words:
            raise InputError(f"{place} has a token that the model lacks. Pass its own tokenizer.")
        if label is None or label.dim() or n_classes in (1, math.inf):
            continue
        if label.is_floating_point() or not 0 <= label < n_classes:
            raise InputError(
                f"{place} has the label {label.item()}, and the model's classes are the integers "
                f"from 0 to {n_classes - 1}."
            )


def _as_in_encode(model: Any, inputs: list[Any]) -> tuple[list[dict[str, Tensor]], dict[str, Any]]:
    """Return each text's tokens after the default prompt, and the entries that are no tensors."""
    features = model.preprocess(inputs, prompt=model.prompts.get(model.default_prompt_name))
    features = Arguments((features,)).by_name(model).keywords
    tensors = {key: value for key, value in features.items() if isinstance(value, Tensor)}
    mask = tensors.get("attention_mask")
    if mask is None or any(tensor.shape != mask.shape for tensor in tensors.values()):
        raise InputError(
            f"This {type(model).__name__} turns texts into {', '.join(tensors)}, and not into "
            "padded tokens with an attention_mask. Only a transformer takes strings here."
        )
    tokens = [{key: t[n, row.bool()] for key, t in tensors.items()} for n, row in enumerate(mask)]
    return tokens, {key: value for key, value in features.items() if key not in tensors}


def _by_tokenizer(tokenizer: Any, model: nn.Module, inputs: list[Any]) -> list[dict[str, Tensor]]:
    """Return each text's tokens, cut to the length that both the tokenizer and the model take."""
    n_positions = getattr(getattr(model, "config", None), "max_position_embeddings", 0)
    limit = min(tokenizer.model_max_length, n_positions if n_positions > 0 else NO_LIMIT)
    found = tokenizer(inputs, truncation=True, max_length=limit, return_attention_mask=True)
    taken = inspect.signature(model.forward).parameters
    keys = [key for key in found if key in taken or "input_ids" not in taken]
    return [
        {key: torch.tensor(found[key][number], dtype=torch.long) for key in keys}
        for number in range(len(inputs))
    ]
