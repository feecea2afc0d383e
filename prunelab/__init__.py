"""Make a trained PyTorch model smaller, and measure what that cost.

Example:
    import prunelab

    result = prunelab.prune(model, train_loader, validation=val_loader, goal_sparsity=0.9)
    print(result.metrics["final"])
    result.export("small.safetensors")

The import is immediate: torch and the rest load when a name is first used.
"""

import random
import sys
from typing import TYPE_CHECKING

from utilities import own_modules

if TYPE_CHECKING:
    from main import main as launch
    from runners.api.acceleration import accelerate
    from runners.api.calls import compress, prune, quantize, run
    from runners.api.loading import load
    from runners.api.result import Result
    from runners.resolve.plugins import register_criterion, register_dataset, register_strategy
    from strategies.pruning.own_loop.pruner import Pruner
    from utilities.errors import Diverged, InputError, RunError
    from utilities.settings.fields import setting

__version__ = "0.1.0"
__all__ = [
    "Diverged",
    "InputError",
    "Pruner",
    "Result",
    "RunError",
    "accelerate",
    "compress",
    "launch",
    "load",
    "prune",
    "quantize",
    "register_criterion",
    "register_dataset",
    "register_strategy",
    "run",
    "setting",
]

_PLACES = {
    "Diverged": "utilities.errors:Diverged",
    "InputError": "utilities.errors:InputError",
    "Pruner": "strategies.pruning.own_loop.pruner:Pruner",
    "Result": "runners.api.result:Result",
    "RunError": "utilities.errors:RunError",
    "accelerate": "runners.api.acceleration:accelerate",
    "compress": "runners.api.calls:compress",
    "launch": "main:main",
    "load": "runners.api.loading:load",
    "prune": "runners.api.calls:prune",
    "quantize": "runners.api.calls:quantize",
    "register_criterion": "runners.resolve.plugins:register_criterion",
    "register_dataset": "runners.resolve.plugins:register_dataset",
    "register_strategy": "runners.resolve.plugins:register_strategy",
    "run": "runners.api.calls:run",
    "setting": "utilities.settings.fields:setting",
}

if not TYPE_CHECKING:  # a type checker that saw `__getattr__` would accept any misspelt name

    def __getattr__(name: str) -> object:
        if name not in _PLACES:
            raise AttributeError(f"module 'prunelab' has no attribute {name!r}")
        state = random.getstate()  # some libraries draw from it while they are imported
        try:
            return own_modules.resolve(_PLACES[name])
        finally:
            random.setstate(state)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


# In a clone, `prunelab.models` is another name for `models`, so a program runs with both forms.
if not own_modules.PREFIX:
    sys.meta_path.insert(0, own_modules.Aliases("prunelab.", own_modules.TOP_NAMES))
