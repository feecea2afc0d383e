"""What it takes to rebuild a saved model and feed it, with no pickled code."""

import torch
from pydantic import BaseModel, ConfigDict
from torch import nn

from models.registry import ARCHITECTURES, canonical_arch
from utilities.seeding import CPU, derive_seed, seeded


class ModelDescription(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    arch: str
    input_shape: tuple[int, int, int]  # channels, height, width
    class_names: tuple[str, ...]
    mean: tuple[float, ...]
    std: tuple[float, ...]


def build_model(
    description: ModelDescription, seed: int = 0, device: torch.device = CPU
) -> nn.Module:
    """A freshly initialised model. Its weights depend on the seed and not on the device."""
    factory = ARCHITECTURES[canonical_arch(description.arch)]
    with seeded(derive_seed(seed, "initialisation")):
        model = factory(description.input_shape, len(description.class_names))
    return model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
