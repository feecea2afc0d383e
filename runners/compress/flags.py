"""The flags with which a candidate's runs prune, retrain and quantize this source."""

import glob
import math
import statistics
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch import nn

from models.quantized.dynamic import linear_layers
from models.structure.layers import EMBEDDINGS, effective_weights
from runners.compress.settings import (
    FOR_EVERY_STEP,
    FOR_PRUNING,
    FOR_RETRAINING,
    LATENCY,
    CompressSettings,
)
from runners.compress.trials import CHANNEL, UNSTRUCTURED, Candidate, Method
from runners.resolve.jobs import Job
from runners.resolve.sources import LiveSource
from strategies.tasks.base import Task
from strategies.tasks.own import OwnTask
from utilities.calls import Arguments
from utilities.data.splits import Samples
from utilities.modes import evaluating
from utilities.nesting import tensors_in
from utilities.store import Run

Flags = dict[str, Any]

UNCHANGED = {"strategy": "IMP", "recipe": "paper", "goal_sparsity": 0, "n_epochs_per_phase": 0}
FAST = {"strategy": "IMP", "recipe": "fast"}
# A fit of each layer to its bits would take as long as a retraining.
STATIC = {"strategy": "PTQ", "pipeline": "calibrate"}
DYNAMIC = {"strategy": "PTQ", "pipeline": "dynamic"}
BELOW_7_BITS = {"weight_observer": "mse", "bn_tuning_passes": 4}
MOST_PINNED = 0.25  # of the weights, which the first and the last layer may keep at 8 bits
CALIBRATION_FLOPS, LEAST_CALIBRATION, USUAL_CALIBRATION = 2e12, 32, 512
# A transformer's wide layers gain from more samples, so it gets this many a second of the budget.
SAMPLES_A_SECOND, MOST_CALIBRATION = 1.2, 2048
CALIBRATION_BYTES = 1e8  # of images or sounds, whose activations in a fit take several times that
RANGES_FLOPS = 1e11  # for one pass over the samples from which the quantizers take their ranges
# A pilot run times the training in two short epochs, of which the first warms up.
PILOT = FAST | {
    "method": "magnitude",
    "allocation": "global",
    "goal_sparsity": 0,
    "n_epochs_per_phase": 2,
    "retrain_schedule_init": 1e-6,
}
N_PILOT_STEPS = 3
CHEAP_FLOPS = 2e8  # Muon's products do not count below this, beside a step's overhead.
RELATIVE_RATE = 0.003  # the share of a weight's size by which a step moves it
# A transformer with few outputs has noisy gradients, and AdamW's usual rate would undo its fit.
FEW_OUTPUTS, RATE_SHARE_FOR_FEW = 16, 1 / 6
STEP_FLOPS, LEAST_BATCH, TOKENS_BATCH = 5e10, 8, 32  # A step's forward pass has at most so many.
EPOCHS_FOR_REPEATS = 0.3  # of one retraining, after which several more meet the same samples
SPLICED = 0.75  # of the texts, since a model soon learns the teacher's answers to the given ones


@dataclass(eq=False)
class FlagChooser:
    settings: CompressSettings
    given: Flags  # by the user
    job: Job  # which has measured the source
    task: Task
    source: Run
    model: nn.Module  # the source's
    is_transformer: bool
    distills: bool  # under the given flags

    def __post_init__(self) -> None:
        # Outliers in the tokens' states would spoil a range that is fixed.
        self.has_static_ranges = not self.is_transformer
        self.batch_size, self._smaller_batches = self.job.settings.data.batch_size, Flags()
        self._live = self.job.source if isinstance(self.job.source, LiveSource) else None
        self._choose_batch_size()
        self.steps_per_epoch = self.steps_beside_aside = self.n_steps(self.task.data.train)

    def _choose_batch_size(self) -> None:
        """In a short retraining, many small steps gain more than a few, and take less memory."""
        affordable = 2 ** math.floor(math.log2(STEP_FLOPS / flops_of(self.source)))
        size = max(LEAST_BATCH, min(affordable, TOKENS_BATCH if self.is_transformer else math.inf))
        is_batched = getattr(self.task.data.train, "is_batched", False)
        if size < self.batch_size and not (is_batched or "batch_size" in self.given):
            self.batch_size = int(size)
            self._smaller_batches = {"batch_size": self.batch_size}

    def n_steps(self, samples: Samples) -> int:
        if self._smaller_batches:
            return math.ceil(len(samples) / self.batch_size)
        return samples.steps_per_epoch(self.batch_size)

    def n_epochs(self, candidate: Candidate) -> float:
        steps = self.steps_beside_aside if candidate.set_aside else self.steps_per_epoch
        return candidate.n_steps / steps

    def pilot(self) -> tuple[Flags, float | None]:
        """Return the flags of a run that times the training, and the rate that usually suits it.
        Muon gains more in a step than AdamW, but on wide layers its products take most of the time.
        """
        weights = [weight.detach() for weight in effective_weights(self.model).values()]
        sides = (sorted((len(weight), weight[0].numel())) for weight in weights)
        muon_flops = sum(2 * short**2 * (long + 9 * short) for short, long in sides)
        step_flops = 4 * self.batch_size * flops_of(self.source)
        optimizer = "muon" if muon_flops <= max(step_flops, CHEAP_FLOPS) else "adamw"
        optimizer = str(self.given.get("retrain_optimizer") or optimizer)
        size = statistics.median(float(weight.float().square().mean().sqrt()) for weight in weights)
        if self.is_transformer and len(weights[-1]) < FEW_OUTPUTS:
            size *= RATE_SHARE_FOR_FEW
        rates = {"muon": RELATIVE_RATE, "adamw": float(f"{RELATIVE_RATE * size:.1g}")}
        share = min(1.0, N_PILOT_STEPS / self.steps_per_epoch)
        own = PILOT | self._retraining_flags | {"retrain_optimizer": optimizer}
        own["retrain_epoch_share"] = share
        return self._completed(own, *FOR_RETRAINING), rates.get(optimizer)

    def quantizing(self, method: Method) -> Flags:
        assert method.bits
        own: Flags = {"weight_bits": (bits := method.bits), "repair": method.is_repaired}
        if not self.has_static_ranges:
            return self._completed(DYNAMIC | own)
        affordable = int(RANGES_FLOPS / flops_of(self.source))
        size = min(max(affordable, LEAST_CALIBRATION), USUAL_CALIBRATION // 2)
        own = STATIC | own | {"calibration_size": size}
        if bits == 7:  # which are for speed, and so for every layer
            own["pin_ends"] = False
        elif bits < 7:
            sizes = [weight.numel() for weight in effective_weights(self.model).values()]
            is_pinned = sizes[0] + sizes[-1] <= MOST_PINNED * sum(sizes)
            own |= BELOW_7_BITS | ({} if is_pinned else {"pin_ends": False})
        return self._completed(own)

    def pruning(self, candidate: Candidate, start: Run, base: Run) -> Flags:
        pattern, kept, final = candidate.method.pattern, candidate.kept, base.result()["final"]
        own: Flags = {} if pattern == UNSTRUCTURED else {"pattern": pattern}
        own |= {"set_aside": candidate.set_aside} if candidate.set_aside else {}
        size = self._calibration_size(start, pattern)
        if size != USUAL_CALIBRATION and "calibration_size" not in self.given:
            own["calibration_size"] = size
        # The flags count from the dense model, or from the one that a call from Python is given.
        stock = (not self._live and start.description().get("stock_flops")) or flops_of(start)
        if pattern == CHANNEL:
            own["target_flops"] = min(1.0, round(kept * flops_of(base) / stock, 4))
            own["remove_branches"] = True
        elif self.settings.minimised == LATENCY:
            own["target_flops"] = round(kept * final["nonzero_inference_flops"] / stock, 4)
        else:
            own["goal_sparsity"] = round(1 - kept * (1 - final["modular_sparsity"]), 4)
        if not candidate.n_steps:
            return self._completed(
                {"strategy": "OneShot", **own, "allocation": "error"}, *FOR_PRUNING
            )
        own["n_epochs_per_phase"] = n_epochs = math.ceil(self.n_epochs(candidate))
        if (share := round(self.n_epochs(candidate) / n_epochs, 4)) < 1:
            own["retrain_epoch_share"] = share
        own["retrain_optimizer"] = candidate.optimizer
        if n_earlier := sum(bool(link.n_steps) for link in candidate.chain[1:]):
            own["seed"] = self.job.settings.seed + n_earlier  # Or it would see the same batches.
        if candidate.rate and "retrain_schedule_init" not in self.given:
            own["retrain_schedule_init"] = candidate.rate
        if self.distills:
            own["teacher"] = (self._live or self.source).name
            if not self.task.has_pixels and self.n_epochs(candidate) >= EPOCHS_FOR_REPEATS:
                can_splice = isinstance(self.task, OwnTask) and self.task.can_splice
                own |= (
                    {"distill_splices": SPLICED} if can_splice else {"teacher_outputs": "recorded"}
                )
        own = {**FAST, **own, **self._retraining_flags}
        return self._completed(own | {"save_every": 0}, *FOR_PRUNING, *FOR_RETRAINING)

    def _calibration_size(self, start: Run, pattern: str | None) -> int:
        most = USUAL_CALIBRATION
        if self.is_transformer:
            affordable = min(SAMPLES_A_SECOND * self.settings.time_budget, MOST_CALIBRATION)
            # A fit to zeros runs two models side by side, and so holds twice the activations.
            most = max(most, int(affordable if pattern == CHANNEL else affordable / 2))
        n_bytes = sum(tensor.nbytes for tensor in self.task.example(self.model).tensors)
        affordable = min(CALIBRATION_FLOPS / flops_of(start), CALIBRATION_BYTES / max(1, n_bytes))
        return min(max(LEAST_CALIBRATION, int(affordable)), most)

    @cached_property
    def _retraining_flags(self) -> Flags:
        """A table of embeddings would take a third of a step, and most of its rows never occur."""
        tables = (name for name, m in self.model.named_modules() if isinstance(m, EMBEDDINGS))
        flags: Flags = {"frozen": frozen} if (frozen := list(map(glob.escape, tables))) else {}
        if self.distills and not self.task.has_pixels:
            flags |= {"distill_features": 1, "retrain_dropout": False}
        return flags

    def _completed(self, own: Flags, *further: str) -> Flags:
        return with_users_flags(own, self.given, *further) | self._smaller_batches


def with_users_flags(own: Flags, given: Flags, *further: str) -> Flags:
    """Add the given flags that every run takes, and those that `further` names."""
    wanted = {*FOR_EVERY_STEP, *further} - own.keys()
    return own | {key: value for key, value in given.items() if key in wanted} | {"scoring": False}


def has_token_layers(model: nn.Module, example: Arguments) -> bool:
    """Say whether any linear layer reads several rows of a sample, as a transformer's do."""
    n_axes = [0]

    def note(_layer: nn.Module, _inputs: Any, output: Any) -> None:
        n_axes.append(tensors_in(output)[0].dim())

    with evaluating(model), ExitStack() as hooks:
        for name in linear_layers(model):
            hooks.enter_context(model.get_submodule(name).register_forward_hook(note))
        example.copy()(model)
    return max(n_axes) > 2


def flops_of(run: Run) -> int:
    return max(1, int(run.result()["final"]["baseline_inference_flops"]))
