"""The architectures for CIFAR-10."""

from collections.abc import Callable
from functools import partial

from torch import nn

from models.resnet import ResNet, projection_shortcut
from models.vit import vit

ARCHITECTURES: dict[str, Callable[..., nn.Module]] = {
    **{f"ResNet{6 * depth + 2}": partial(ResNet, depth=depth) for depth in (3, 5, 7, 9, 18)},
    "ResNet18": partial(ResNet, depth=2, widths=(64, 128, 256, 512), shortcut=projection_shortcut),
    "ViTCIFAR": partial(vit, patches_per_side=8, width=96, n_heads=6, depth=4),
}
