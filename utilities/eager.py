"""Running the parts of a user's model that are under `torch.compile` as plain Python."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch


@contextmanager
def eagerly() -> Iterator[None]:
    """Compiled code ignores hooks that are added later, and no tracer can enter it."""
    is_in_use = "torch._dynamo" in sys.modules  # importing the compiler takes seconds
    with torch.compiler.set_stance("force_eager") if is_in_use else nullcontext():
        yield
