"""The table of architectures. Each works on every data set."""

from collections.abc import Callable

from torch import nn

from models import cifar10, cifar100, imagenet, mnist
from utilities.names import canonical

# Called with the input's (channels, height, width) and the number of classes.
Factory = Callable[[tuple[int, int, int], int], nn.Module]

ARCHITECTURES: dict[str, Factory] = {
    **mnist.ARCHITECTURES,
    **cifar10.ARCHITECTURES,
    **cifar100.ARCHITECTURES,
    **imagenet.ARCHITECTURES,
}


def canonical_arch(name: object) -> str:
    return canonical(name, ARCHITECTURES, "architecture")
