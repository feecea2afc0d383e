"""What a run measures after its epochs and at its end, and the journal that keeps it."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from models.structure.layers import effective_weights, prunable
from models.structure.reparametrizations import estimate_spectral_norms
from strategies.base import Stage, Strategy
from utilities import distributed
from utilities.copying import copy_of
from utilities.names import listing
from utilities.own_modules import PREFIX
from utilities.snapshots import Snapshot, lookup, nested, prefixed
from utilities.tensors import weights_sha256

logger = logging.getLogger("prunelab")

PEAKS = [f"{split}.{key}" for split in ("train", "val") for key in ("accuracy", "top5_accuracy")]


class Recorder(Protocol):
    """Where the trainer puts what it measures. A `Run` keeps it on disk."""

    def write_snapshots(self, snapshots: Sequence[Snapshot]) -> None:
        """Keep all the snapshots so far, in place of any earlier ones."""

    def write_epoch_weights(self, epoch: int, weights: Mapping[str, Tensor]) -> None: ...

    def write_variant(self, variant: str, weights: Mapping[str, Tensor]) -> str:
        """Keep the best or the averaged weights, and return their hash."""

    def save_checkpoint(self, state: dict[str, Any]) -> None: ...

    def load_checkpoint(self) -> dict[str, Any] | None: ...

    def after_failure(self) -> str:
        """Say what is left of a run that fails, as the start of a message."""


class Listener(Protocol):
    """A tracker, which is told of each snapshot."""

    def open(self, earlier: Sequence[Snapshot]) -> None: ...

    def log(self, snapshot: Snapshot) -> None: ...


class Journal:
    """A run's snapshots, rates and cost so far. Each checkpoint holds them, so a resume neither
    loses nor repeats a line.
    """

    def __init__(self, run: Recorder, tracker: Listener, has_floor: bool = False) -> None:
        """`has_floor` tells whether the strategy takes --layer_floor."""
        self.run, self.tracker, self.has_floor = run, tracker, has_floor
        self.snapshots: list[Snapshot] = []
        self.rates: dict[str, list[float]] = {}  # of each finished stage
        counts = "n_epochs", "n_steps", "n_steps_on_kernels", "baseline_flops", "nonzero_flops"
        self.cost = dict.fromkeys(counts, 0)
        self._empty_layers: set[str] = set()

    def record(self, snapshot: Snapshot) -> None:
        self.snapshots.append(snapshot)
        self.run.write_snapshots(self.snapshots)
        self.tracker.log(snapshot)
        self.warn_of_empty_layers(snapshot)

    def add_cost(self, stage: Stage, is_on_kernels: bool) -> None:
        """Count an epoch at the sparsity that it began with, which the last snapshot has."""
        self.cost["n_epochs"] += 1
        self.cost["n_steps"] += stage.batches.steps_per_epoch
        self.cost["n_steps_on_kernels"] += is_on_kernels * stage.batches.steps_per_epoch
        self._add_flops(stage, stage.batches.images_per_epoch, self.snapshots[-1])

    def add_trial_cost(self, trial: Stage, opening: Snapshot) -> None:
        """Count a trial's FLOPs, but no epoch or step, since its training is undone."""
        self._add_flops(trial, trial.n_epochs * trial.batches.images_per_epoch, opening)

    def _add_flops(self, stage: Stage, n_images: int, snapshot: Snapshot) -> None:
        dense = lookup(snapshot, "baseline_inference_flops")
        sparse = lookup(snapshot, "nonzero_inference_flops")
        per_sample = stage.n_dense_passes * dense + (stage.n_passes - stage.n_dense_passes) * sparse
        self.cost["baseline_flops"] += n_images * stage.n_passes * dense
        self.cost["nonzero_flops"] += n_images * per_sample

    def save(self, training_state: dict[str, Any]) -> None:
        kept = {"snapshots": self.snapshots, "rates": self.rates, "cost": self.cost}
        self.run.save_checkpoint({"training": training_state, **kept})

    def restore(self) -> dict[str, Any] | None:
        """Open the journal, and return the training state of the last checkpoint, if any."""
        if state := distributed.on_main(self.run.load_checkpoint):
            self.snapshots, self.rates = state["snapshots"], state["rates"]
            self.cost |= state["cost"]
            self.run.write_snapshots(self.snapshots)
        self.tracker.open(self.snapshots)
        return state and state["training"]

    def warn_of_empty_layers(self, snapshot: Snapshot) -> None:
        layers = lookup(snapshot, "layer_sparsity") or {}
        empty = [name for name, s in layers.items() if s == 1 and name not in self._empty_layers]
        if empty:
            self._empty_layers.update(empty)
            logger.warning(
                "Pruning has emptied %s: no signal passes there. A lower sparsity avoids that%s.",
                listing(empty, most=len(empty)),
                ", and so does a --layer_floor such as 0.01" if self.has_floor else "",
            )


class WeightAverage:
    """An exponential moving average of a module's parameters and buffers."""

    def __init__(self, module: nn.Module, decay: float) -> None:
        tensors = (*module.parameters(), *module.buffers())
        # An attention mask of -inf is constant, and its average would be NaN.
        self._live = [t.detach() for t in tensors if t.is_floating_point() and t.isfinite().all()]
        self._module, self._decay = module, decay
        self.averages = [tensor.clone() for tensor in self._live]

    def update(self) -> None:
        torch._foreach_lerp_(self.averages, self._live, 1 - self._decay)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Inside the block, the module holds the averages."""
        saved = [tensor.clone() for tensor in self._live]
        try:
            torch._foreach_copy_(self._live, self.averages)
            estimate_spectral_norms(self._module)
            yield
        finally:
            torch._foreach_copy_(self._live, saved)

    def load(self, averages: list[Tensor]) -> None:
        for own, loaded in zip(self.averages, averages, strict=True):
            own.copy_(loaded)


class Monitor:
    """Measures the epochs, the averaged and the best weights. It affects no training or model."""

    def __init__(self, strategy: Strategy[Any], run: Recorder) -> None:
        self.strategy, self.run = strategy, run
        self.settings, self.evaluator = strategy.settings, strategy.evaluator
        self.average: WeightAverage | None = None
        self.best: dict[str, Any] | None = None
        self._last_test: dict[str, Snapshot] = {}  # by the hash of the weights that took it

    def begin_stage(self, stage: Stage) -> None:
        """The average starts again, since the stage may begin with another model."""
        if self.settings.ema_decay is not None and not stage.changes_shape:
            self.average = WeightAverage(stage.module, self.settings.ema_decay)

    def after_step(self) -> None:
        if self.average:
            self.average.update()

    def after_epoch(self, stage: Stage, n_done: int) -> Snapshot:
        is_last = n_done == stage.n_epochs
        splits = ["val"] if is_last or n_done % self.settings.test_interval == 0 else []
        splits += ["test"] if is_last and stage.ends_with_test and self.evaluator.data.test else []
        model = self.strategy.current_model()
        scores = self.evaluator.scores(model, *splits)
        # A plugin's `finish` may change a model in ways that its weights do not show.
        is_built_in = type(self.strategy).__module__.startswith(f"{PREFIX}strategies.")
        if "test" in splits and model is self.strategy.model and is_built_in:
            self._last_test = {weights_sha256(model.state_dict()): scores}
        snapshot = scores | self.evaluator.snapshot(model)
        if n_done in stage.kept_epochs:
            self.run.write_epoch_weights(n_done, model.state_dict())
        if splits and self.settings.keep_best and not stage.changes_shape:
            self._keep_if_best(model, snapshot, {"stage": stage.name, "epoch": n_done})
        if splits and (averaged := self._averaged_model()):
            scores = self.evaluator.scores(_pruned_like(averaged, model), *splits)
            snapshot |= prefixed("ema", scores)
        return snapshot

    def finish(self, lines: Sequence[Snapshot]) -> dict[str, Any]:
        """Finish the strategy, and return the result's `final`, and any `ema` and `best`."""
        averaged = self._averaged_model()
        self.strategy.finish()
        model = self.strategy.model
        known = self._last_test and self._last_test.get(weights_sha256(model.state_dict()))
        scores = known or self.evaluator.scores(model, "val", "test")
        summary = {"final": nested(scores | self.evaluator.snapshot(model))}
        if averaged:
            summary["ema"] = self._save("ema", _pruned_like(averaged, model))
        if self.best:
            best = copy_of(model)
            best.load_state_dict(self.best["weights"])
            summary["best"] = self.best["place"] | self._save("best", best)
            peaks = {key: {lookup(line, key) for line in lines} - {None} for key in PEAKS}
            summary["best"]["peaks"] = nested({key: max(v) for key, v in peaks.items() if v})
        return summary

    def state_dict(self) -> dict[str, Any]:
        return {"averages": self.average and self.average.averages, "best": self.best}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best = state["best"]
        if self.average:
            self.average.load(state["averages"])

    def _keep_if_best(self, model: nn.Module, snapshot: Snapshot, place: dict[str, Any]) -> None:
        # A narrower or sparser epoch always wins, or the best would be from before the pruning.
        sparsity = round(snapshot["modular_sparsity"], 4)
        merit = [-snapshot["n_prunable_weights"], sparsity, self.evaluator.merit(snapshot)]
        if self.best is None or merit > self.best["merit"]:
            weights = {key: t.to("cpu", copy=True) for key, t in model.state_dict().items()}
            self.best = {"merit": merit, "place": place, "weights": weights}
            self.run.write_variant("best", weights)

    def _averaged_model(self) -> nn.Module | None:
        if self.average is None:
            return None
        with self.average.swapped_in():
            return copy_of(self.strategy.current_model())

    def _save(self, variant: str, model: nn.Module) -> dict[str, Any]:
        digest = self.run.write_variant(variant, model.state_dict())
        return {"weights_sha256": digest, **nested(self.evaluator.snapshot(model, "val", "test"))}


def _pruned_like(averaged: nn.Module, live: nn.Module) -> nn.Module:
    """Give the average the live model's zeros, since it remembers weights pruned since."""
    pairs = zip(prunable(averaged).values(), effective_weights(live).values(), strict=True)
    for weight, live_weight in pairs:
        weight.form.zero(live_weight == 0)
    return averaged
