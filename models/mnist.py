"""The architectures for MNIST, Fashion-MNIST and digits."""

from collections.abc import Callable
from functools import partial
from typing import Any

from models.families.vit import vit
from utilities.own_modules import deferred

ARCHITECTURES: dict[str, Callable[..., Any]] = {
    "Simple": deferred("models.families.simple:Simple"),
    "SimpleCNN": deferred("models.families.simple:SimpleCNN"),
    "ViTDigits": partial(vit, patches_per_side=2, width=32, n_heads=4, depth=2),
    "ViTFashion": partial(vit, patches_per_side=4, width=64, n_heads=4, depth=4),
}
