"""Architectures and weights from timm (`timm:NAME`) and torchvision (`torchvision:NAME`)."""

from __future__ import annotations

import contextlib
import sys
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any

from utilities.errors import InputError
from utilities.names import suggestion

if TYPE_CHECKING:
    from torch import nn

Shape = tuple[int, int, int]  # channels, height and width

HUBS = {"timm": "timm", "torchvision": "torchvision.models"}  # each with its slow module
# These train with extra heads, and their weights expect pixels in [-1, 1].
INCEPTIONS = ("googlenet", "inception_v3")


@dataclass(frozen=True)
class Card:
    """A card holds what a hub says about a model's published weights."""

    n_classes: int
    image_size: int
    is_size_fixed: bool
    crop_share: float
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]


def is_from_hub(arch: str) -> bool:
    return arch.partition(":")[0].lower() in HUBS


def canonical_name(arch: str) -> str:
    """Check `HUB:MODEL` or `HUB:MODEL.WEIGHTS`. Only listed names pass, so none is an address."""
    hub, _, name = arch.lower().partition(":")
    model, _, weights = name.strip().partition(".")
    library = _library(hub)
    models = library.list_models() if hub == "timm" else library.list_models(library)
    if model not in models:
        raise InputError(f"{hub} has no model {model!r}.{suggestion(model, models, f'{hub}:')}")
    if weights and weights not in (known := _weights(hub, model)):
        choices = f"Choose from: {', '.join(known)}." if known else f"Write {hub}:{model}."
        raise InputError(f"{hub}:{model} has no weights {weights!r}. {choices}")
    return f"{hub}:{name.strip()}"


def _library(hub: str) -> Any:
    return import_module(HUBS[hub])


def _weights(hub: str, model: str) -> list[str]:
    if hub == "timm":
        names = _library(hub).list_models(f"{model}.*", include_tags=True)
        return [name.partition(".")[2] for name in names]
    return [name.lower() for name in _library(hub).get_model_weights(model).__members__]


def card(arch: str) -> Card:
    hub, _, name = arch.partition(":")
    if hub == "timm":
        facts = _timm_facts(name)
        return Card(
            facts.num_classes,
            facts.input_size[-1],
            facts.fixed_input_size,
            min(1.0, facts.crop_pct),
            facts.interpolation,
            tuple(facts.mean),
            tuple(facts.std),
        )
    model, weights = _torchvision_weights(name)
    steps, halves = weights.transforms(), (0.5, 0.5, 0.5)
    return Card(
        len(weights.meta["categories"]),
        steps.crop_size[0],
        model.startswith(("vit_", "maxvit_")),
        steps.crop_size[0] / steps.resize_size[0],
        steps.interpolation.value,
        halves if model in INCEPTIONS else tuple(steps.mean),
        halves if model in INCEPTIONS else tuple(steps.std),
    )


def build(arch: str, input_shape: Shape, n_classes: int, pretrained: bool) -> nn.Module:
    """Build a hub's model. A pretrained one gets a new head for another number of classes."""
    hub, _, name = arch.partition(":")
    if pretrained and hub == "timm" and not _timm_facts(name).has_weights:
        raise InputError(f"{hub} publishes no weights for {name}. Leave --pretrained out.")
    try:
        # Standard output is for results, and torchvision announces downloads there.
        with contextlib.redirect_stdout(sys.stderr):
            builder = _from_timm if hub == "timm" else _from_torchvision
            return builder(name, input_shape, n_classes, pretrained)
    except InputError:
        raise
    except Exception as error:  # the hubs' clients have many kinds of error
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
        remedy = (
            "Without a connection to the hub, pass its file as --checkpoint instead."
            if pretrained
            else "Check --image_size and --channels."
        )
        raise InputError(f"Cannot load {arch} ({reason}). {remedy}") from None


def imagenet_classes() -> tuple[str, ...]:
    """Return the WordNet ids, in the order of the hubs' 1,000 outputs."""
    from timm.data import ImageNetInfo

    return tuple(ImageNetInfo().label_names())


def _timm_facts(name: str) -> Any:
    models = _library("timm").models
    return models.get_pretrained_cfg(name) or models.PretrainedCfg()


def _from_timm(name: str, input_shape: Shape, n_classes: int, pretrained: bool) -> Any:
    channels, size, _ = input_shape
    options = {"in_chans": channels} | (
        {"img_size": size} if _timm_facts(name).fixed_input_size else {}
    )
    return _library("timm").create_model(name, pretrained, num_classes=n_classes, **options)


def _from_torchvision(name: str, input_shape: Shape, n_classes: int, pretrained: bool) -> Any:
    models = _library("torchvision")
    name, weights = _torchvision_weights(name)
    channels, size, _ = input_shape
    if channels != 3:
        raise InputError(f"torchvision:{name} takes colour images. Leave --channels out.")
    options: dict[str, Any] = {"image_size": size} if name.startswith("vit_") else {}
    if name in INCEPTIONS:
        options |= {"aux_logits": False, "init_weights": True}
    model: nn.Module = models.get_model(name, num_classes=n_classes, **options)
    if pretrained:
        own, published = model.state_dict(), models.get_model(name, weights=weights).state_dict()
        if name.startswith("vit_") and size != weights.transforms().crop_size[0]:
            patch = model.get_parameter("conv_proj.weight").shape[-1]
            published = models.vision_transformer.interpolate_embeddings(size, patch, published)
        fitting = {k: t for k, t in published.items() if k in own and t.shape == own[k].shape}
        model.load_state_dict(own | fitting)
    return model


def _torchvision_weights(name: str) -> tuple[str, Any]:
    model, _, weights = name.partition(".")
    return model, _library("torchvision").get_model_weights(model)[weights.upper() or "DEFAULT"]
