"""What it takes to rebuild a saved model and feed it, with no pickled code."""

from typing import Any

import torch
from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt
from torch import nn

from models.loading import hubs, user_code
from models.loading.fitting import fitted
from models.quantized.dynamic import DynamicQuantization, prepared
from models.quantized.model import Quantization, QuantizedModel
from models.registry import ARCHITECTURES, LIVE, canonical_arch
from models.structure import vit_widths
from models.structure.backbone import remove_head
from models.structure.inputs import InputRecord
from models.structure.layers import last_layer_name
from models.structure.vit_widths import Subnet
from models.structure.widths import can_become, resize, stored_widths
from utilities.errors import InputError
from utilities.names import listing
from utilities.seeding import CPU, derive_seed, seeded

# What runs have made of the stock architecture.
CHANGES = ("widths", "stock_flops", "transformer", "stock_attention", "quantization", "is_backbone")


class ModelDescription(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    arch: str
    input_shape: tuple[int, ...]  # of one sample: for an image its channels, height and width
    class_names: tuple[str, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    # An image of another size is resized until the input is this share of its shorter side.
    crop_share: float = 1.0
    interpolation: str = "bilinear"
    # The values of black and white in images of more than 8 bits, if it was trained on such.
    pixel_range: tuple[float, float] | None = Field(
        default=None, exclude_if=lambda value: value is None
    )
    # If channels were removed: the inputs and outputs of those layers, and the cost before. A model
    # that was passed in may have been narrowed earlier, so all of its layers are listed. A
    # width of 0 marks a removed branch or block.
    widths: dict[str, tuple[NonNegativeInt, NonNegativeInt]] = {}
    stock_flops: int | None = None
    # If a transformer was searched: its widths, and what its attention cost before.
    transformer: Subnet | None = None
    stock_attention: int = 0
    quantization: Quantization | DynamicQuantization | None = None
    is_backbone: bool = False  # it has no head, and gives features
    # Then the model is used as it comes, and an unclear shape or list of classes is empty.
    has_own_data: bool = Field(default=False, exclude_if=lambda value: not value)
    inputs: InputRecord | None = Field(default=None, exclude_if=lambda value: value is None)

    def stock(self) -> "ModelDescription":
        return ModelDescription(**self.model_dump(exclude=set(CHANGES)))


def build_model(
    description: ModelDescription,
    seed: int = 0,
    device: torch.device = CPU,
    pretrained: bool = False,
) -> nn.Module:
    """Build a freshly initialised model, or with `pretrained` the hub's. Its weights depend on the
    seed and not on the device.
    """
    arch, seed = canonical_arch(description.arch), derive_seed(seed, "initialisation")
    with seeded(seed):
        model = _stock_model(arch, description, seed, pretrained)
    return changed_to_fit(model, description).to(device)


def _stock_model(
    arch: str, description: ModelDescription, seed: int, pretrained: bool
) -> nn.Module:
    shape: Any = description.input_shape
    n_classes = len(description.class_names)
    if arch.startswith(LIVE):
        raise InputError(
            f"This is a {arch.removeprefix(LIVE)} that was passed in from Python, and no code is "
            "stored with it. Pass prunelab.load a model=, or a command --arch FILE.py:FACTORY."
        )
    if user_code.is_from_file(arch):
        model = user_code.build_from_file(arch, shape, n_classes, seed)
        return model if description.has_own_data else fitted(model, arch, shape, n_classes)
    if len(shape) != 3 or not n_classes:
        raise InputError(
            f"{arch} classifies images, and these batches are not (images, labels). Pass --arch "
            "FILE.py:FACTORY."
        )
    if arch in ARCHITECTURES:
        return ARCHITECTURES[arch](shape, n_classes).to(memory_format=torch.channels_last)
    return fitted(hubs.build(arch, shape, n_classes, pretrained), arch, shape, n_classes)


def changed_to_fit(model: nn.Module, description: ModelDescription) -> nn.Module:
    """Apply the description's changes to a stock model, possibly in place."""
    _narrow(model, description)
    if isinstance(plan := description.quantization, DynamicQuantization):
        model = prepared(model, plan)
    elif plan:
        model = QuantizedModel(model, plan.input_shape or description.input_shape, plan)
    if description.is_backbone:
        remove_head(model)
    return model


def _narrow(model: nn.Module, description: ModelDescription) -> None:
    if subnet := description.transformer:
        vit_widths.check_covered(model, description.arch)
        if not vit_widths.fits(model, subnet):
            raise InputError(
                f"These weights come from a transformer that is no part of {description.arch}. "
                "Check --arch."
            )
        vit_widths.narrow(model, subnet)
    # An earlier run may have narrowed the layers of a block that is gone now.
    gone = tuple(f"{name}." for name, widths in description.widths.items() if not any(widths))
    stock = stored_widths(model)
    wanted = {name: w for name, w in description.widths.items() if not name.startswith(gone)}
    modules = dict(list(model.named_modules())[1:]) | ({"": model} if "" in stock else {})
    if not description.has_own_data and wanted and (head := last_layer_name(model)) in wanted:
        # A probe may have other classes.
        wanted[head] = wanted[head][0], stock[head][1]
    if misfits := [
        name
        for name, widths in wanted.items()
        if name not in modules or not can_become(modules[name], widths)
    ]:
        if description.has_own_data:
            raise InputError(
                f"{description.arch} lacks layers of these weights, or has narrower ones: "
                f"{listing(misfits)}. Check that it is the model that they came from."
            )
        raise InputError(
            f"These weights come from a model with narrowed layers that {description.arch} lacks: "
            f"{listing(misfits)}. Check --arch."
        )
    resize(model, {name: widths for name, widths in wanted.items() if widths != stock.get(name)})
