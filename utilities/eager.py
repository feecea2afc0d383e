"""Running the parts of a user's model that are under `torch.compile` as plain Python."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch


@contextmanager
def eagerly() -> Iterator[None]:
    """Compiled code ignores hooks that are added later, and no tracer can enter it."""
    with ExitStack() as restoring:
        if "torch._dynamo" in sys.modules:  # importing the compiler takes seconds
            restoring.enter_context(torch.compiler.set_stance("force_eager"))
            restoring.enter_context(torch._dynamo.config.patch(error_on_nested_fx_trace=False))
        yield
