"""The architectures for CIFAR-10."""

from collections.abc import Callable
from functools import partial
from typing import Any

from models.families.vit import vit
from utilities.own_modules import deferred

ARCHITECTURES: dict[str, Callable[..., Any]] = {
    **{
        f"ResNet{6 * depth + 2}": deferred("models.families.resnet:ResNet", depth=depth)
        for depth in (3, 5, 7, 9, 18)
    },
    "ResNet18": deferred("models.families.resnet:resnet18"),
    "ViTCIFAR": partial(vit, patches_per_side=8, width=96, n_heads=6, depth=4),
}
