"""The table of architectures. Each works on every data set."""

from collections.abc import Callable

from torch import nn

from models import cifar10, cifar100, hubs, imagenet, mnist, user_file
from utilities.errors import InputError
from utilities.names import canonical

# Called with the input's (channels, height, width) and the number of classes.
Factory = Callable[[tuple[int, int, int], int], nn.Module]

ARCHITECTURES: dict[str, Factory] = {
    **mnist.ARCHITECTURES,
    **cifar10.ARCHITECTURES,
    **cifar100.ARCHITECTURES,
    **imagenet.ARCHITECTURES,
}
FOR_LARGE_IMAGES = tuple(imagenet.ARCHITECTURES)
OTHER_FORMS = "timm:NAME, torchvision:NAME or FILE.py:FACTORY"


def canonical_arch(name: object) -> str:
    text = str(name).strip()
    if user_file.is_from_file(text):
        return user_file.canonical_name(text)
    if text.lower().endswith(".py"):
        raise InputError(f"Name the function or class that builds the model, as in {text}:build.")
    if hubs.is_from_hub(text):
        return hubs.canonical_name(text)
    try:
        return canonical(name, ARCHITECTURES, "architecture")
    except InputError as error:
        raise InputError(f"{error} Or write {OTHER_FORMS}.") from None
