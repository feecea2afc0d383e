"""OneShot, and the pruning step by a `--method` that it shares with IMP and BIMP."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property, partial
from typing import Any

from torch import Tensor, nn

from models.structure.channel_flow import INPUTS
from models.structure.layers import layer_name
from models.structure.reparametrizations import computed_forms
from strategies.base import Context, PlannedStage, Procedure, Values, WithOwnOptimizers
from strategies.pruning.channels import Channels
from strategies.pruning.one_shot.gates import Gates
from strategies.pruning.one_shot.layerwise import Layerwise
from strategies.pruning.one_shot.refitting import Refitting
from strategies.pruning.one_shot.sensitivity import Sensitivity
from strategies.pruning.one_shot.solvers import SOLVERS
from strategies.pruning.options import (
    REFITTING_METHODS,
    OneShotSettings,
    goal_defaults,
    structure_of,
)
from strategies.pruning.patterns import Pattern, Removed, goals_in_words, make_pattern
from strategies.training import recalibration
from utilities import distributed, heap
from utilities.calls import Arguments
from utilities.copying import copy_of
from utilities.modes import evaluating, execution_order
from utilities.names import counted, listing
from utilities.nesting import mapped
from utilities.settings.presets import Preset
from utilities.snapshots import Snapshot, nested

logger = logging.getLogger("prunelab")

BATCH_SIZE = 32  # at most. Larger batches would only raise the peak memory.
# Backward passes over these measure how each weight moves the outputs.
N_SMALL_BATCHES, SMALL_BATCH_SIZE = 8, 16
VALUES_PER_BATCH = 2**23  # that the layers with gates read in one batch
SECONDS_BETWEEN_NOTICES = 10
FEW_SAMPLES = 32  # below which a refit can do worse than magnitude pruning
N_COMPARED_SAMPLES = 64


class OneShot(WithOwnOptimizers[OneShotSettings]):
    """OneShot makes a model sparse from calibration inputs, with no labels and no training."""

    settings_class = OneShotSettings
    saved = ("step",)

    @classmethod
    def defaults(cls, preset: Preset, n_epochs: int, values: Values) -> dict[str, Any]:
        return goal_defaults(values)

    @classmethod
    def plan(cls, settings: OneShotSettings) -> list[PlannedStage]:
        goal, size = goals_in_words(settings)[0], settings.calibration_size
        note = f"{settings.method} at {goal}, on up to {size:,} samples"
        return [PlannedStage("pruning", 0, note, 0)]

    def __init__(self, settings: OneShotSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.step = fitted_step(make_pattern(settings, context), context, 0)

    def begin_stage(self, index: int) -> Snapshot:
        trained = self.context.source.summary or self.evaluator.snapshot(self.model, "val", "test")
        self.summary = {"trained": nested(trained), "one_shot": {"pruning_time": 0.0}}
        self._timed(partial(self.step.begin, 0))
        return {}

    def stage(self, index: int) -> Procedure:
        parts = [partial(self._timed, partial(self.step.fit, key)) for key in self.step.keys]
        return Procedure("pruning", self.model, parts)

    def end_stage(self, index: int, snapshot: Snapshot) -> None:
        if self.evaluator.is_scoring:
            self.summary["one_shot"] |= self._output_error()
        self.step.end()
        self.summary["one_shot"]["layer_error"] = self.step.errors

    def _output_error(self) -> dict[str, Any]:
        """Measure how far the outputs have moved, which takes no labels to tell."""
        task, dense = self.context.task, self.step.dense
        split = "val" if task.data.val else "train"
        samples = getattr(task.data, split).balanced_subset(N_COMPARED_SAMPLES)
        change = total = squares = 0.0
        n_values = 0
        with evaluating(self.model), evaluating(dense):
            for inputs in task.batch_arguments(self.model, samples, SMALL_BATCH_SIZE):
                outputs = (inputs.copy()(model) for model in (self.model, dense))
                for own, wanted in zip(*map(inputs.positions.in_outputs, outputs), strict=False):
                    if own.shape == wanted.shape:
                        change += float((own.float() - wanted.float()).square().sum())
                        values = wanted.cpu().double()  # so that a large offset cancels
                        total += float(values.sum())
                        squares += float(values.square().sum())
                        n_values += values.numel()
                        break  # a model's later outputs are seldom its answer
        if (spread := squares - total**2 / max(1, n_values)) <= 0:
            return {}
        return {"output_error": change / spread, "output_error_split": split}

    def finish(self) -> None:
        recalibration.recalibrate_if_asked(self.settings, self.context)

    def final_masks(self) -> dict[str, Tensor]:
        return self.step.pattern.masks.state_dict()

    def _timed(self, work: Callable[[], Any]) -> Any:
        started = time.perf_counter()
        result = work()
        self.summary["one_shot"]["pruning_time"] += time.perf_counter() - started
        return result


def fitted_step(pattern: Pattern, context: Context, phase: int) -> "FittedStep":
    if not (isinstance(pattern, Channels) and pattern.settings.remove_branches):
        return FittedStep(pattern, context)
    if phase:
        pattern.trace()
    return BranchStep(pattern, context)


class FittedStep:
    """Call `begin`, then `fit` for each of `keys`, then `end`. The model as it is when this object
    is made is the one that the layers are fitted to.
    """

    def __init__(self, pattern: Pattern, context: Context) -> None:
        self.pattern, self.context, self.settings = pattern, context, pattern.settings
        self.dense, self.keys = self._prepare()
        self.counts: dict[str, int] = {}  # of the weights that each layer is to keep
        self.errors: dict[str, float | None] = {}  # by layer

    def _prepare(self) -> tuple[nn.Module, list[str]]:
        """Return a copy of the model as it is, and what there is to fit, in its order."""
        self.layerwise = self._layerwise(self.pattern.keys)
        return self.layerwise.dense, self.layerwise.keys

    def run(self, phase: int) -> Removed:
        """Take the whole step. Of several processes one computes it, so that all agree."""

        def result() -> tuple[Removed, Any]:
            last_notice = time.monotonic()
            self.begin(phase)
            for number, key in enumerate(self.keys, 1):
                if time.monotonic() - last_notice > SECONDS_BETWEEN_NOTICES:
                    logger.info("Fitting layer %d of %d.", number, len(self.keys))
                    last_notice = time.monotonic()
                self.fit(key)
            removed = self.end()
            if distributed.size() == 1:
                return removed, None
            state = self.pattern.state_dict(), dict(self.context.model.state_dict())
            return removed, mapped(lambda tensor: tensor.cpu(), state)

        removed, state = distributed.on_main(result)
        if not distributed.is_main():
            self.pattern.load_state_dict(state[0])
            self.context.model.load_state_dict(state[1])
        return removed

    def begin(self, phase: int) -> None:
        if phase == 0 and self.settings.method in REFITTING_METHODS:
            self._warn_of_few_samples()
        n_samples = min(self.settings.calibration_size, N_SMALL_BATCHES * SMALL_BATCH_SIZE)
        small_batches = partial(self._inputs, n_samples, SMALL_BATCH_SIZE)
        keys = self.pattern.measured_keys
        measured = self.layerwise if set(keys) == set(self.keys) else self._layerwise(keys)
        sensitivity = Sensitivity(measured, self.settings.method, self.keys, small_batches)
        self.counts = self.pattern.allocate(phase, sensitivity)

    def _warn_of_few_samples(self) -> None:
        n_samples = min(self.settings.calibration_size, len(self.context.task.data.train))
        if n_samples < FEW_SAMPLES:
            logger.warning(
                "Calibrating on only %s. Unless each has many tokens, the fit learns them by heart "
                "and can do worse than --method magnitude. A few hundred are usual.",
                counted(n_samples, "sample"),
            )

    def fit(self, key: str) -> Snapshot:
        masks, solver = self.pattern.masks, SOLVERS[self.settings.method]
        allowed = masks.tensors[masks.keys.index(key)]
        count, structure = self.counts[key], structure_of(self.settings.pattern)
        mask, error = self.layerwise.prune(key, solver, allowed.bool(), count, *structure)
        allowed.copy_(mask)
        name = layer_name(masks.table[key].name)
        self.errors[name] = error
        return {"layer": name, "sparsity": 1 - int(mask.sum()) / mask.numel(), "error": error}

    def end(self) -> Removed:
        if unseen := [name for name, error in self.errors.items() if error is None]:
            logger.info(
                "Pruned by magnitude, as no calibration input reached them: %s.", listing(unseen)
            )
        return self.pattern.finish(self.dense)

    def state_dict(self) -> dict[str, Any]:
        return {"pattern": self.pattern.state_dict(), "counts": self.counts, "errors": self.errors}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.pattern.load_state_dict(state["pattern"])
        self.counts, self.errors = state["counts"], state["errors"]

    def _layerwise(self, keys: Sequence[str]) -> Layerwise:
        batches = partial(self._inputs, self.settings.calibration_size, BATCH_SIZE)
        layerwise = Layerwise(self.context.model, keys, self._inputs(4, 2)[:2], batches)
        if not layerwise.can_pause:
            logger.info(
                "The model keeps state during a pass, or is random, so each layer costs a pass."
            )
        return layerwise

    def _inputs(self, n_samples: int, batch_size: int) -> Sequence[Arguments]:
        task, model = self.context.task, self.context.model
        samples = task.data.train.balanced_subset(n_samples, self.settings.seed)
        size = min(batch_size, self.settings.data.forward_size)
        return list(task.batch_arguments(model, samples, size))


class BranchStep(FittedStep):
    """Under `--remove_branches`, the model is narrowed first, by its `Gates`. Then only the layers
    that read a group or end a branch are fitted, and `keys` has their names.
    """

    pattern: Channels

    def _prepare(self) -> tuple[nn.Module, list[str]]:
        pattern, model = self.pattern, self.context.model
        members = (member for group in pattern.groups for member in group.members)
        self.readers = {m.layer for m in members if m.side == INPUTS} | set(pattern.branches)
        # Narrowing gives a plain layer new parameters, so the copy shares those that no fit writes.
        changing = (m for n, m in model.named_modules() if n in self.readers or computed_forms(m))
        written = {parameter for module in changing for parameter in module.parameters()}
        dense = copy_of(model, shared=tuple(set(model.parameters()) - written))
        self.examples = self._inputs(4, 2)[:2]
        layers = set(map(dense.get_submodule, self.readers))
        with evaluating(dense):
            order = execution_order(dense, self.examples[0].copy(), layers.__contains__)
        once = [name for name in order if order.count(name) == 1]
        self.unfitted = sorted(self.readers.difference(once))
        self.removed = Removed(0.0, 0.0)
        return dense, [name for name in once if name not in pattern.excluded]

    @cached_property
    def batches(self) -> Sequence[Arguments]:
        """A backward pass keeps a batch's activations, so large samples come in small batches."""
        sizes: list[int] = []
        with ExitStack() as hooks, evaluating(self.dense):
            for layer in map(self.dense.get_submodule, self.readers):
                hook = layer.register_forward_pre_hook(lambda _, x: sizes.append(x[0].numel()))
                hooks.enter_context(hook)
            self.context.task.example(self.dense)(self.dense)
        size = min(BATCH_SIZE, max(1, VALUES_PER_BATCH // max(1, sum(sizes))))
        return self._inputs(self.settings.calibration_size, size)

    @cached_property
    def gates(self) -> Gates:
        return Gates(self.dense, sorted(self.readers), self.pattern.branches, self.batches)

    @cached_property
    def refitting(self) -> Refitting:
        model, kept = self.context.model, self.pattern.kept_outputs(self.dense)
        modules = dict(model.named_modules())  # a removed block has taken its layers along
        names = [n for n in self.keys if n in modules and n not in self.errors]
        return Refitting(model, self.gates, names, self.batches, kept, self.examples)

    def begin(self, phase: int) -> None:
        if phase == 0:
            self._warn_of_few_samples()
        rankings = [self.gates.ranking(group) for group in self.pattern.groups]
        self.gates.sums.clear()
        heap.trim()
        self.removed = self.pattern.narrow(phase, rankings)

    def fit(self, key: str) -> Snapshot:
        if key in self.refitting.layers:
            masks = self.pattern.masks
            by_name = {
                layer_name(masks.table[k].name): m
                for k, m in zip(masks.keys, masks.tensors, strict=True)
            }
            support = by_name[key].bool() if key in by_name else None
            self.errors[key] = self.refitting.fit(key, support)
        return {"layer": key, "error": self.errors.get(key)}

    def end(self) -> Removed:
        if "refitting" in vars(self):
            vars(self).pop("refitting").passes.close()
        vars(self).pop("gates", None)
        heap.trim()
        if self.unfitted:
            logger.info(
                "Not refitted, as a pass calls them never or several times: %s.",
                listing(self.unfitted),
            )
        return self.removed
