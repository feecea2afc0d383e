"""The table of architectures. Each works on every data set.

The flags are checked against it, so none of these modules imports torch until a model is built.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from models import cifar10, cifar100, imagenet, mnist
from models.loading import hubs, user_code
from utilities.errors import InputError
from utilities.names import canonical

if TYPE_CHECKING:
    from torch import nn

# Called with the input's (channels, height, width) and the number of classes.
Factory = Callable[[tuple[int, int, int], int], "nn.Module"]

ARCHITECTURES: dict[str, Factory] = {
    **mnist.ARCHITECTURES,
    **cifar10.ARCHITECTURES,
    **cifar100.ARCHITECTURES,
    **imagenet.ARCHITECTURES,
}
FOR_LARGE_IMAGES = tuple(imagenet.ARCHITECTURES)
LIVE = "python:"  # before the class of a model that was passed to a function, in place of a name
OTHER_FORMS = "timm:NAME, torchvision:NAME or FILE.py:FACTORY"


def canonical_arch(name: object) -> str:
    text = str(name).strip()
    if text.startswith(LIVE):
        return text
    if user_code.is_from_file(text):
        return user_code.canonical_file_name(text)
    if text.lower().endswith(".py"):
        raise InputError(f"Name the function or class that builds the model, as in {text}:build.")
    if hubs.is_from_hub(text):
        return hubs.canonical_name(text)
    try:
        return canonical(name, ARCHITECTURES, "architecture")
    except InputError as error:
        raise InputError(f"{error} Or write {OTHER_FORMS}.") from None
