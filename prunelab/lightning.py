"""`Pruner` as a callback of a Lightning `Trainer`. It needs the extra `prunelab[lightning]`."""

import importlib
import importlib.util
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from strategies.pruning.masks import unmasked_norm
from strategies.pruning.own_loop.pruner import Pruner
from strategies.pruning.own_loop.settings import PrunerSettings
from strategies.training.optimizers import optimized_parameters
from utilities.calls import unwrapped
from utilities.errors import InputError, RunError
from utilities.names import naming_keywords, suggestion

# Lightning is published under two names, and each one's Trainer takes only its own callbacks.
PACKAGES = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
else:
    _installed = [name for top, name in PACKAGES.items() if importlib.util.find_spec(top)]
    if not _installed:
        raise ModuleNotFoundError(
            "prunelab.lightning needs Lightning, which is not installed: pip install lightning",
            name="lightning",
        )

    class Callback(*(importlib.import_module(name).Callback for name in _installed)):
        pass


class _TrainersPruner(Pruner):
    """The trainer counts the steps, also under manual optimisation and loss scaling."""

    def _after_step(self, optimizer: Optimizer) -> None:
        self._zeros.zero_weights()

    def step(self) -> None:
        self._count_step()
        self._set_rates()


class PruningCallback(Callback):
    """Prunes a LightningModule while it is fitted, and logs its `sparsity`.

    The state goes into the trainer's checkpoints, so `fit(..., ckpt_path=...)` resumes it. Averaged
    weights get the same zeros, and early stopping and the best checkpoint wait for the goal.

    Args:
        module: The name of the submodule to prune, such as "student". By default, all of it.
        **settings: The keywords of `Pruner`. `n_steps` defaults to the steps that the trainer has
            left to take.

    Attributes:
        pruner: The `Pruner` of the latest fit, with its `masks` and `sparsity`.

    Example:
        trainer = lightning.Trainer(max_epochs=10, callbacks=[PruningCallback(goal_sparsity=0.9)])
        trainer.fit(model, train_loader)
    """

    @naming_keywords()
    def __init__(self, module: str = "", **settings: Any) -> None:
        PrunerSettings.check_keywords(settings)
        PrunerSettings.parsed(settings)
        self.module, self.settings = module, settings
        self.pruner: _TrainersPruner | None = None
        self._resumed: Mapping[str, Any] | None = None
        self._n_counted = 0

    @property
    def state_key(self) -> str:
        return self._generate_state_key(module=self.module)

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        model = self._chosen_module(pl_module)
        parameters = set(model.parameters())
        optimizers = [o for o in trainer.optimizers if parameters & set(optimized_parameters(o))]
        self._n_counted = _n_steps_taken(trainer)
        resumed, self._resumed = self._resumed, None
        n_steps = self.settings.get("n_steps")
        if n_steps is None:
            # A plan that has begun stays as it is, even if the trainer now has more epochs.
            n_steps = resumed["settings"]["n_steps"] if resumed else _n_steps_left(trainer)
        settings: dict[str, Any] = self.settings | {"n_steps": n_steps}
        self.pruner = _TrainersPruner(model, optimizers, **settings)
        if resumed:
            self.pruner.load_state_dict(resumed)
        self.pruner.start()
        for callback in _callbacks(trainer):
            if (average := getattr(callback, "_average_model", None)) is not None:
                self.pruner._averages.add(average, pl_module)

    def on_train_batch_end(
        self, trainer: "Trainer", pl_module: "LightningModule", *_: Any, **__: Any
    ) -> None:
        assert self.pruner
        n_taken, sparsity = _n_steps_taken(trainer), self.pruner.sparsity
        for _step in range(self._n_counted, n_taken):  # none while gradients accumulate
            self.pruner.step()
        self._n_counted = n_taken
        has_pruned = self.pruner.sparsity != sparsity
        is_early = self.pruner.n_steps_done < self.pruner.settings.pruning_steps[-1]
        for callback in _callbacks(trainer):
            if has_pruned and getattr(callback, "best_k_models", None):  # ModelCheckpoint
                # A denser model scores better, and would otherwise be kept as the best.
                callback.kth_value = callback.best_model_score = worst = _worst_score(callback)
                callback.best_k_models = dict.fromkeys(callback.best_k_models, worst)
            if (has_pruned or is_early) and hasattr(callback, "wait_count"):  # EarlyStopping
                callback.wait_count, callback.best_score = 0, _worst_score(callback)
        name = f"sparsity/{self.module}" if self.module else "sparsity"
        pl_module.log(name, self.pruner.sparsity, batch_size=1)

    def on_train_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self.pruner:
            self.pruner.finish()

    def on_fit_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        """By now, every other callback has put its weights into the model."""
        if self.pruner and unmasked_norm(
            unwrapped(self._chosen_module(pl_module)), self.pruner.masks
        ):
            raise RunError(
                f"The fit pruned {self.pruner.sparsity:.2%} of the weights, and something has "
                "since replaced them by weights without those zeros. Does a callback restore an "
                "earlier checkpoint, or keep an average of its own kind?"
            )

    def on_exception(
        self, trainer: "Trainer", pl_module: "LightningModule", exception: BaseException
    ) -> None:
        with suppress(InputError):  # which would hide the exception
            self.on_train_end(trainer, pl_module)

    def state_dict(self) -> dict[str, Any]:
        if self._resumed:
            return dict(self._resumed)
        return self.pruner.state_dict() if self.pruner else {}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Lightning calls this before the optimizers exist, so the state waits for the pruner."""
        self._resumed = state_dict

    def _chosen_module(self, pl_module: nn.Module) -> nn.Module:
        modules = dict(pl_module.named_modules(remove_duplicate=False))
        if self.module not in modules:
            raise InputError(
                f"{type(pl_module).__name__} has no submodule {self.module!r}."
                f"{suggestion(self.module, modules)}"
            )
        return modules[self.module]


def _callbacks(trainer: Any) -> list[Any]:
    """List the callbacks. Each package has its own classes, so tell them apart by attributes."""
    return list(trainer.callbacks)


def _worst_score(callback: Any) -> Tensor:
    return torch.tensor(math.inf if callback.mode == "min" else -math.inf)


def _n_steps_taken(trainer: "Trainer") -> int:
    """Count the steps as the trainer's estimate does. Under manual optimisation a batch may take
    any number of optimizer steps, so unless `max_steps` limits those, the batches are counted.
    """
    if trainer.lightning_module.automatic_optimization or trainer.max_steps != -1:
        return trainer.global_step
    return trainer.fit_loop.total_batch_idx + 1


def _n_steps_left(trainer: "Trainer") -> int:
    n_steps = trainer.estimated_stepping_batches
    if not 0 < n_steps < float("inf"):
        raise InputError(
            "The trainer cannot tell how many steps it will take. Give it max_steps, or give "
            "PruningCallback n_steps."
        )
    for callback in _callbacks(trainer):
        # StochasticWeightAveraging adds an epoch in which only BatchNorm's statistics are updated.
        if getattr(callback, "_model_contains_batch_norm", False) and n_steps != trainer.max_steps:
            n_steps = n_steps // (callback._max_epochs + 1) * callback._max_epochs
    return int(n_steps) - _n_steps_taken(trainer)
