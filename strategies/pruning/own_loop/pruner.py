"""Pruning inside a training loop of the user's own."""

import logging
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from models.structure.cost import n_to_prune, parameter_norm
from strategies.pruning.masks import blank_weights, lost_class_warning
from strategies.pruning.own_loop.restarts import Restarts
from strategies.pruning.own_loop.settings import PrunerSettings
from strategies.pruning.own_loop.zeros import Averages, HeldZeros
from strategies.pruning.selection import pruned_fraction
from strategies.training.optimizers import optimized_parameters
from utilities.calls import unwrapped
from utilities.errors import InputError
from utilities.names import listing, naming_keywords, with_keywords

logger = logging.getLogger("prunelab")


class Pruner:
    """Prunes a model in place while your own loop trains it.

    `GMP` prunes a little at a time (Zhu and Gupta, 2017) and leaves the rates to you. `IMP` prunes
    at the start of each phase and restarts the rate (Zimmer, Spiegel and Pokutta, 2023), so it
    overrides a scheduler. Zeros that the model already has are kept.

    Args:
        model: The module, bare or wrapped by DistributedDataParallel or `torch.compile`.
        optimizer: Its optimizer, or a list of them.
        n_steps: How many steps the optimizer will take.
        averages: Modules that keep a running average of the model, and are to get its zeros. An
            `AveragedModel` of PyTorch gets them without being named.
        **settings: `strategy` ("GMP"), `goal_sparsity` (0.9), `pattern`, `allocation`,
            `layer_floor` and `exclude`, as on the command line, and `n_steps_dense`, the steps
            before any pruning. For GMP, `pruning_interval`, in steps. For IMP, `n_phases`,
            `retrain_schedule` ("ALLR"), `retrain_schedule_init`, `retrain_schedule_warmup`, and
            `rate_history`, the rate of each step that the model was trained with before.

    Raises:
        InputError: If a setting is wrong, or does not fit the model or the optimizer.

    Example:
        pruner = prunelab.Pruner(model, optimizer, goal_sparsity=0.9, n_steps=len(batches))
        for inputs, targets in batches:
            optimizer.zero_grad()
            loss_function(model(inputs), targets).backward()
            optimizer.step()
            pruner.step()
        pruner.finish()
    """

    @naming_keywords()
    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        *,
        n_steps: int,
        averages: Sequence[nn.Module] = (),
        **settings: Any,
    ) -> None:
        self.settings = PrunerSettings.from_keywords({"n_steps": n_steps, **settings})
        if not isinstance(model, nn.Module):
            raise InputError(f"The model should be a torch.nn.Module, not {type(model).__name__}.")
        listed = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        self._optimizers = list(map(_bare_optimizer, listed))
        self._zeros = HeldZeros(unwrapped(model), self.settings)
        self._check_optimized()
        self._averages = Averages(
            self._zeros, [averages] if isinstance(averages, nn.Module) else averages
        )
        is_imp = self.settings.strategy == "IMP"
        self._restarts = Restarts(self._optimizers, self.settings) if is_imp else None
        self.n_steps_done = 0
        self._start_sparsity: float | None = None  # None until `start`
        self._warnings: set[str] = set()
        # What has happened since the last step was counted.
        self._stepping: set[Optimizer] = set()
        self._stepped: set[Optimizer] = set()
        self._is_called_between_steps = False
        self._awaits_call = False  # the optimizer has stepped, and `step` has not followed yet
        self._is_replayed: bool | None = None  # from a CUDA graph; None until that shows
        for notice in self._zeros.notices():
            self._warn_once(notice)

        before, after = _weak_hook(self._before_step), _weak_hook(self._after_step)
        hooks = [each.register_step_pre_hook(before) for each in self._optimizers]
        hooks += [each.register_step_post_hook(after) for each in self._optimizers]
        self._unhook = weakref.finalize(self, _remove, hooks + self._zeros.hook_gradients())

    @property
    def sparsity(self) -> float:
        """The share that is pruned by now, of the weights that `masks` covers."""
        return self._zeros.sparsity

    @property
    def masks(self) -> dict[str, Tensor]:
        """A copy of the masks by parameter name: True where a weight remains."""
        return self._zeros.state_dict()

    @property
    def left_alone(self) -> dict[str, str]:
        """The weights that are not pruned although `exclude` does not name them, with reasons."""
        return dict(self._zeros.left_alone)

    def start(self) -> None:
        """Take over the model's zeros, and under IMP prune for the first phase if that is due.

        The first `optimizer.step()` calls this. By then a checkpoint is loaded, and all processes
        hold the same weights. Call it earlier to measure the pruned model before any retraining.
        """
        self._check_unfinished()
        if self._start_sparsity is not None:
            return
        if self._restarts:
            self._restarts.check_rates()
        zeros = self._zeros
        zeros.adopt()
        if self.settings.pruning_steps[0] == 0 and zeros.spare(blank_weights(zeros.model)):
            self._warn_once(zeros.notices()[0])
        self._start_sparsity = zeros.sparsity
        n_zeros = n_to_prune(zeros.sparsity, zeros.n_weights)
        if n_zeros > n_to_prune(self.settings.goal_sparsity, zeros.n_weights):
            self._warn_once(
                f"The model is {zeros.sparsity:.2%} sparse, which is past --goal_sparsity. It "
                "keeps its zeros."
            )
        self._prune_if_due()
        self._set_rates()
        zeros.zero_gradients()

    def _before_step(self, optimizer: Optimizer) -> None:
        self._awaits_call = not _is_capturing()
        self._is_replayed = self._is_replayed or _is_capturing()
        if _is_capturing():
            return
        self.start()
        self._stepping.add(optimizer)
        if self._restarts:
            self._restarts.before_step(self.n_steps_done)

    def _after_step(self, optimizer: Optimizer) -> None:
        if _is_capturing():
            return
        self._zeros.zero_weights()
        if optimizer in self._stepping:  # the hooks run twice if `step` calls its parent class's
            self._stepping.remove(optimizer)
            self._stepped.add(optimizer)
        if self._stepped.issuperset(self._optimizers):
            self._count_step()

    def step(self) -> None:
        """Call this after each `optimizer.step()`. Steps are counted at the optimizer, so further
        calls do no harm. It adds those that no hook sees, such as one that a GradScaler skipped.
        Under a CUDA graph no hook runs, so each call then counts.
        """
        is_uncounted = bool(self._stepped) or self._has_replayed_step() or self._has_ended_step()
        self._awaits_call = False
        self.start()
        self._zeros.zero_weights()  # a wrapper of the optimizer may have moved them since
        self._zeros.version_at_gradient = None
        if is_uncounted:
            self._count_step()
        self._set_rates()

    def _has_replayed_step(self) -> bool:
        """Tell whether a CUDA graph took a step. If it was captured before the pruner was made,
        only the gradients that no hook has seen show it.
        """
        if self._is_replayed is None and self._zeros.version_at_gradient is not None:
            self._is_replayed = False
        elif self._is_replayed is None and torch.cuda.is_initialized():
            self._is_replayed = any(w.grad is not None for w in self._zeros.weights.values())
        return bool(self._is_replayed) and not self._awaits_call

    def _has_ended_step(self) -> bool:
        """Tell a step that was skipped, or taken by another optimizer, from a micro-batch."""
        if self._zeros.version_at_gradient is None:
            return False
        if self._zeros.version_at_gradient != self._zeros.version:
            return True
        if not self._is_called_between_steps:
            parameters = (p for each in self._optimizers for p in optimized_parameters(each))
            gradients = [p.grad for p in parameters if p.grad is not None and not p.grad.is_sparse]
            largest = float(nn.utils.get_total_norm(gradients, math.inf))
            self._is_called_between_steps = 0 < largest < math.inf
        return not self._is_called_between_steps

    def _count_step(self) -> None:
        self.n_steps_done += 1
        self._stepped.clear()
        self._zeros.version_at_gradient = None
        self._prune_if_due()
        if self._restarts and self.n_steps_done > self.settings.n_steps:
            self._warn_once(
                f"The loop has passed --n_steps {self.settings.n_steps}. The zeros stay, and so "
                "does the last rate of the last phase."
            )

    def _prune_if_due(self) -> None:
        settings, start = self.settings, self._start_sparsity or 0.0
        if self.n_steps_done in (steps := settings.pruning_steps):
            event = steps.index(self.n_steps_done)
            sparsity, is_last = settings.sparsity_at(event, start), event == len(steps) - 1
            norm = parameter_norm(self._zeros.model) if self._restarts else 0.0
            norm_drop = self._zeros.prune(sparsity, is_last, self._optimizers)
            self._averages.zero()
            if self._restarts:
                fraction = pruned_fraction(settings.goal_sparsity, settings.n_phases, start)
                peak = self._restarts.restart(event, norm_drop / norm if norm else 0.0, fraction)
                message = "Phase %d: pruned to %.2f%%. The rate restarts at %.3g."
                logger.info(message, event + 1, 100 * self.sparsity, peak)
            if is_last and (warning := lost_class_warning(self._zeros.model)):
                self._warn_once(warning)
            if emptied := self._zeros.emptied_layers():
                self._warn_once(
                    f"Pruning has emptied {listing(emptied)}: no signal passes there. A lower "
                    "sparsity avoids that, and so does --layer_floor."
                )

    def _set_rates(self) -> None:
        if self._restarts:
            self._restarts.set_rates(self.n_steps_done)

    def finish(self) -> None:
        """Remove all hooks, and give the optimizer its initial rates back if IMP has set them.

        The model is then a plain module with zeros, which further training would fill again. If
        the goal is not reached yet, this warns and prunes no more, as no retraining would follow.

        Raises:
            InputError: If other weights have been loaded since the last step. They stay as they
                are, and the pruner stays unfinished.
        """
        if not self._unhook.alive:
            return
        if self._start_sparsity is not None:
            self._zeros.check_held()
        self._unhook()
        if self._restarts:
            self._restarts.finish()
        settings, n_done = self.settings, self.n_steps_done
        if self._start_sparsity is not None:
            self._zeros.zero_weights()
        self._averages.finish()
        early = f"finish() came after {n_done} of {settings.n_steps} steps."
        if self._start_sparsity is None or n_done < settings.pruning_steps[-1]:
            self._warn_once(
                f"{early} The model stays {self.sparsity:.2%} sparse; --goal_sparsity is "
                f"{settings.goal_sparsity:.2%}."
            )
        elif n_done < settings.n_steps:
            self._warn_once(f"{early} The model is at its goal, but its retraining was cut short.")

    def state_dict(self) -> dict[str, Any]:
        """Return tensors and plain values, to save beside the model's and the optimizer's state."""
        return {
            "settings": self._saved_settings(),
            "n_steps_done": self.n_steps_done,
            "start_sparsity": self._start_sparsity,
            "masks": self.masks,
            "restarts": self._restarts.state_dict() if self._restarts else None,
            "blank": list(self._zeros.blank),
        }

    @naming_keywords()
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue where `state_dict` was taken. This changes no weight, so the model and the
        optimizer may be loaded before or after.
        """
        self._check_unfinished()
        if missing := sorted(self.state_dict().keys() - state.keys() - {"blank"}):
            raise InputError(f"This is not the state of a Pruner: it lacks {listing(missing)}.")
        saved, own = state["settings"], self._saved_settings()
        if changed := [name for name in own if name in saved and saved[name] != own[name]]:
            changes = listing([f"--{name} {saved[name]}, not {own[name]}" for name in changed])
            raise InputError(
                f"The saved pruner had {changes}. Resume with the same settings, or load only "
                "the model: a new pruner keeps its zeros."
            )
        self._zeros.spare(state.get("blank", ()))
        self._zeros.load_state_dict(state["masks"])
        if self._restarts:
            self._restarts.load_state_dict(state["restarts"])
        self.n_steps_done, self._start_sparsity = state["n_steps_done"], state["start_sparsity"]

    def __repr__(self) -> str:
        settings = self.settings
        method = f"IMP with {settings.retrain_schedule}" if self._restarts else "GMP"
        pattern = "" if settings.pattern == "unstructured" else f" as {settings.pattern}"
        return (
            f"Pruner({method}, step {self.n_steps_done:,} of {settings.n_steps:,}, "
            f"{self.sparsity:.1%} of {self._zeros.n_weights:,} weights pruned, goal "
            f"{settings.goal_sparsity:.1%}{pattern}{'' if self._unhook.alive else ', finished'})"
        )

    def _saved_settings(self) -> dict[str, Any]:
        """A resume must have the same settings, except for the history, which is saved."""
        return self.settings.model_dump(mode="json", exclude={"rate_history"})

    def _check_optimized(self) -> None:
        optimized = {p for each in self._optimizers for p in optimized_parameters(each)}
        if optimized.isdisjoint(self._zeros.model.parameters()):
            raise InputError(
                "The optimizer holds no parameter of this model. Pass the one that trains it."
            )
        weights = self._zeros.weights.items()
        if frozen := [key for key, w in weights if w not in optimized or not w.requires_grad]:
            logger.warning(
                "The optimizer does not train %s. They are pruned all the same, unless exclude "
                "names them.",
                listing(frozen),
            )

    def _check_unfinished(self) -> None:
        if not self._unhook.alive:
            raise InputError("This pruner has finished. Make a new one: it keeps the zeros.")

    def _warn_once(self, warning: str) -> None:
        if warning not in self._warnings:
            self._warnings.add(warning)
            logger.warning("%s", with_keywords(warning))


def _is_capturing() -> bool:
    """While a CUDA graph is captured, a step is only recorded, with whatever its hooks do."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _bare_optimizer(optimizer: object) -> Optimizer:
    """Lightning and Accelerate hand out wrappers, which keep the real one as `optimizer`."""
    if isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        return _bare_optimizer(inner)
    if not isinstance(optimizer, Optimizer):
        kind = type(optimizer).__name__
        raise InputError(f"The optimizer should be a torch.optim.Optimizer, not {kind}.")
    return optimizer


def _weak_hook(method: Callable[[Optimizer], None]) -> Callable[..., None]:
    """No hook keeps the pruner alive, so one that is dropped unfinished stops acting."""
    reference = weakref.WeakMethod(method)

    def hook(optimizer: Optimizer, *_: Any) -> None:
        if alive := reference():
            alive(optimizer)

    return torch.compiler.disable(hook)  # or a compiled step would be traced anew for each count


def _remove(hooks: list[RemovableHandle]) -> None:
    for hook in hooks:
        hook.remove()
