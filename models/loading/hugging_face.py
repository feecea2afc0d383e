"""Reading the folder that `save_pretrained` wrote of a model, which may have been narrowed.

Its config has the stock widths, and its keys may be those of an older layout. So the library reads
it twice: first to tell which shapes differ, and then into a model that is built with those.
"""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import nn

from models.loading.weights import widths_shown
from models.structure.widths import resize
from utilities.calls import is_sentence_transformer
from utilities.errors import InputError
from utilities.names import listing

CONFIG, MODULES = "config.json", "modules.json"
EMBEDDER_CONFIG = "config_sentence_transformers.json"
WEIGHTS = ("model.safetensors", "model.safetensors.index.json")
EMBEDDERS = ("SentenceTransformer", "CrossEncoder", "SparseEncoder")
OFFLINE = {"local_files_only": True, "trust_remote_code": False}


def is_pretrained_folder(path: Path) -> bool:
    return (path / CONFIG).is_file() and any((path / name).is_file() for name in WEIGHTS)


def read_folder(folder: Path, like: nn.Module | None = None) -> nn.Module:
    """Return the folder's model, of the class that it names, or else of the class of `like`."""
    try:
        with _quiet():
            is_embedder = (
                is_sentence_transformer(like) if like is not None else (folder / MODULES).is_file()
            )
            return _embedder(folder) if is_embedder else _model(folder, _class_of(folder, like))
    except InputError:
        raise
    except Exception as error:  # the libraries raise nearly anything for a damaged folder
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"{folder} cannot be loaded ({type(error).__name__}: {cause}).") from error


def _class_of(folder: Path, like: nn.Module | None) -> Any:
    transformers = import_module("transformers")
    if like is not None:
        if not isinstance(like, transformers.PreTrainedModel):
            raise InputError(
                f"{folder} holds a Hugging Face model, and {type(like).__name__} is none. Leave "
                "model out."
            )
        return type(like)
    (name, *_) = json.loads((folder / CONFIG).read_bytes()).get("architectures") or ["model"]
    kind = getattr(transformers, name, None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise InputError(
            f"{folder} holds a {name} that is no class of transformers, and a folder never chooses "
            "code to run. Pass an instance as model=."
        )
    return kind


def _model(folder: Path, kind: Any, **options: Any) -> nn.Module:
    options |= OFFLINE | {"output_loading_info": True, "ignore_mismatched_sizes": True}
    model, report = kind.from_pretrained(folder, **options)
    # All that is left of a removed block is an empty weight, which the stock class does not expect.
    shapes = dict.fromkeys(report["unexpected_keys"], (0, 0))
    shapes |= {key: stored for key, stored, _ in report["mismatched_keys"]}
    outlines = {key: torch.empty(shape, device="meta") for key, shape in shapes.items()}
    if widths := widths_shown(model, outlines):

        def build(self: nn.Module, *arguments: Any, **keywords: Any) -> None:
            kind.__init__(self, *arguments, **keywords)
            resize(self, widths)

        # The library chooses its renamings by the class's name and module.
        narrow: Any = type(
            kind.__name__, (kind,), {"__init__": build, "__module__": kind.__module__}
        )
        del model
        model, report = narrow.from_pretrained(folder, **options)
        model.__class__ = kind
    if misfits := {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}:
        raise InputError(
            f"The weights in {folder} do not fit its {kind.__name__}. These are missing or have a "
            f"wrong shape: {listing(sorted(misfits))}."
        )
    return model


def _embedder(folder: Path) -> nn.Module:
    """Its transformers come with random weights where they are narrower, and are read again."""
    library, transformers = map(import_module, ("sentence_transformers", "transformers"))
    name = json.loads((folder / EMBEDDER_CONFIG).read_bytes()).get("model_type", EMBEDDERS[0])
    if name not in EMBEDDERS:
        raise InputError(f"{folder} holds a {name}, and not one of {listing(EMBEDDERS)}.")
    lenient = {"ignore_mismatched_sizes": True}
    model = getattr(library, name)(str(folder), device="cpu", model_kwargs=lenient, **OFFLINE)
    for part, entry in zip(model, json.loads((folder / MODULES).read_bytes()), strict=True):
        inner = next(
            (m for m in part.modules() if isinstance(m, transformers.PreTrainedModel)), None
        )
        if inner is None:
            continue
        if getattr(part, "model", None) is not inner:
            raise InputError(
                f"{folder} has a transformer inside a {type(part).__name__}. Save this model with "
                "result.export, and load that file."
            )
        part.model = _model(folder / entry["path"], type(inner), config=part.model.config)
    return model


@contextmanager
def _quiet() -> Iterator[None]:
    """The first reading would warn that it initialises the narrowed layers anew."""
    logging = import_module("transformers").logging
    with ExitStack() as restoring:
        restoring.callback(logging.set_verbosity, logging.get_verbosity())
        if logging.is_progress_bar_enabled():
            restoring.callback(logging.enable_progress_bar)
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        yield
