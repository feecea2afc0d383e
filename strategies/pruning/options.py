"""The settings of pruning: which layers, which pattern, how much, and how it is retrained.

Reading them imports no torch. The rivals and `Pruner` add their own, in their folders.
"""

import inspect
import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, NamedTuple, Self

from pydantic import BeforeValidator, model_validator

from strategies.pruning.recipes import RECIPES
from strategies.pruning.retraining import DERIVED_SCHEDULES, TUNED_SCHEDULES
from strategies.registry import SCORERS
from strategies.settings import (
    DISTILLATION,
    PretrainedSettings,
    RunSettings,
    ScratchSettings,
    goal_sparsity_setting,
    target_flops_setting,
)
from utilities import distributed
from utilities.errors import InputError
from utilities.names import canonical
from utilities.settings.common import OPTIMIZERS, OptimizerSettings
from utilities.settings.fields import Names, Role, Settings, Share, one_of, setting

ALLOCATIONS = ("global", "uniform", "erk", "lamp")
BLOCK4, BLOCK_SIZE = "block4", 4  # the bytes that one integer instruction multiplies and sums
METHODS = ("alps", "sparsegpt", "wanda", "magnitude")
REFITTING_METHODS = ("alps", "sparsegpt")  # which also move the weights that stay
Method = Annotated[str, one_of(METHODS, "method")]
METHOD_MEANING = (
    "How a layer's weights are chosen: alps and sparsegpt also refit those that stay, while wanda "
    "and magnitude leave them as they are. All but magnitude read calibration samples. OneShot's "
    "default is alps."
)
SCHEDULES = DERIVED_SCHEDULES + TUNED_SCHEDULES
CONTROL_SUFFIX = ", control"  # of the stages that --reinit_control adds
CRITERIA = ("magnitude", "random", "shuffled")  # beside the functions in SCORERS


class ExclusionSettings(Settings):
    exclude: Names | None = setting(
        "Layers that are not pruned, as names or patterns such as conv1,head,*.downsample. "
        "goal_sparsity then counts the other layers' weights.",
        None,
    )
    prune_tied_embeddings: bool = setting(
        "With data of your own: also prune a weight that an embedding shares, as a language "
        "model's head does.",
        False,
        neutral=True,
    )


class AllocationSettings(ExclusionSettings):
    allocation: Annotated[str, one_of((*ALLOCATIONS, "error"), "allocation")] = setting(
        "How the layers share what is kept: by one ranking (global), in equal shares (uniform), by "
        "the sum of each weight's dimensions (erk), by one ranking of LAMP scores (lamp), or under "
        "IMP, BIMP and OneShot by the error that each adds to the model's outputs (error).",
        "global",
        neutral=True,
    )
    layer_floor: Share | None = setting(
        "Every layer keeps at least this share of its weights, or of its channels.",
        None,
        gt=0,
        lt=1,
    )


class SparsifyingSettings(ScratchSettings):
    """These settings are for a method that sparsifies during a training from scratch."""

    unsupported: ClassVar[dict[str, str]] = dict.fromkeys(
        ("trainable", "frozen"), "it finds the weights to keep by training all of them"
    )

    layers: ExclusionSettings


class AimedSettings(SparsifyingSettings):
    """These settings are for a method that trains from scratch to exactly `goal_sparsity`."""

    unsupported: ClassVar[dict[str, str]] = SparsifyingSettings.unsupported | {
        "allocation error": "that is measured on a trained model"
    }

    layers: AllocationSettings
    goal_sparsity: Share = goal_sparsity_setting()


def layers_of(settings: RunSettings) -> ExclusionSettings | None:
    """Return a pruning method's choice of layers, or None if the strategy does not prune."""
    return (
        settings if isinstance(settings, ExclusionSettings) else getattr(settings, "layers", None)
    )


def as_pattern(value: object) -> str:
    if ratio := re.fullmatch(r"\s*(\d{1,4})\s*:\s*(\d{1,4})\s*", str(value)):
        n, m = int(ratio[1]), int(ratio[2])
        if not 0 < n < m:
            raise ValueError(
                "N:M keeps N of every M weights, so N lies between 0 and M, as in 2:4."
            )
        return f"{n}:{m}"
    return canonical(value, ("unstructured", BLOCK4, "channel", "2:4"), "pattern")


class Structure(NamedTuple):
    """This is what a pattern requires of a layer's consecutive inputs: by default, nothing."""

    ratio: tuple[int, int] | None = None  # at most N weights stay of every M (Mishra et al., 2021)
    block: int = 1  # this many stay or go together

    @property
    def span(self) -> int:
        """A layer's inputs have to be a multiple of this."""
        return self.ratio[1] if self.ratio else self.block


def structure_of(pattern: str) -> Structure:
    if ":" in pattern:
        n, m = map(int, pattern.split(":"))
        return Structure(ratio=(n, m))
    return Structure(block=BLOCK_SIZE if pattern == BLOCK4 else 1)


def sparsity_of(pattern: str) -> float | None:
    """Return the sparsity that a pattern fixes, or None if it leaves that open."""
    if ratio := structure_of(pattern).ratio:
        return 1 - ratio[0] / ratio[1]
    return 0.0 if pattern == "channel" else None


def goal_defaults(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the default goal under the given pattern: a sparsity, or a share of the FLOPs."""
    pattern = values.get("pattern", "unstructured")
    has_target = values.get("target_speedup") or (
        values.get("target_flops") and pattern != "channel"
    )
    if has_target and ":" not in pattern:
        return {"goal_sparsity": 0.0} | ({} if pattern == "channel" else {"allocation": "error"})
    target = 0.5 if pattern == "channel" else None
    fit = {"method": "alps", "allocation": "error"} if values.get("remove_branches") else {}
    return {"goal_sparsity": sparsity_of(pattern), "target_flops": target} | fit


def check_fixed_shares(pattern: str, goal_sparsity: float, layers: AllocationSettings) -> None:
    """Refuse the settings that would decide what the pattern has decided."""
    if (fixed := sparsity_of(pattern)) is not None and abs(goal_sparsity - fixed) > 1e-9:
        instead = "takes --target_flops" if pattern == "channel" else f"removes {fixed:.2%}"
        raise ValueError(f"--pattern {pattern} {instead}. Leave --goal_sparsity out.")
    for name in ("allocation", "layer_floor"):
        if ":" in pattern and layers.is_set(name):
            raise ValueError(f"--pattern {pattern} fixes each layer's share. Drop --{name}.")


class PatternSettings(RunSettings):
    """IMP, BIMP and OneShot share these settings of a pruning step."""

    layers: AllocationSettings
    goal_sparsity: Share = goal_sparsity_setting()
    pattern: Annotated[str, BeforeValidator(as_pattern)] = setting(
        "What is removed: single weights (unstructured), four consecutive inputs at a time "
        "(block4), which suits 8 bits, all but N of every M inputs (such as 2:4), or whole "
        "channels (channel), which makes the model itself smaller.",
        "unstructured",
        neutral=True,
    )
    target_flops: Share | None = target_flops_setting(None)
    target_speedup: float | None = setting(
        "In place of goal_sparsity or target_flops: prune until the model runs this many times as "
        "fast on this CPU, by timing its layers. Sparse weights then need prunelab.accelerate.",
        None,
        gt=1,
    )
    speed_batch_size: int = setting(
        "The batch size at which target_speedup is to hold.", 1, neutral=True, ge=1
    )
    channel_multiple: int = setting(
        "With --pattern channel: a narrowed layer keeps a multiple of this many channels.",
        8,
        neutral=True,
        ge=1,
    )
    remove_branches: bool = setting(
        "With --pattern channel: whole residual branches and blocks may go too. Channels are then "
        "ranked by gradients for the time that they save, and the layers that read them are "
        "refitted. It suits transformers and deep ResNets, and needs no labels.",
        False,
        neutral=True,
    )
    method: Method = setting(METHOD_MEANING, "magnitude", neutral=True)
    calibration_size: int = setting(
        "The training samples that a --method (512) or PTQ (1000) reads, drawn by the seed.",
        512,
        neutral=True,
        ge=2,
    )

    @property
    def reads_calibration(self) -> bool:
        return self.method != "magnitude" or self.layers.allocation == "error"

    @model_validator(mode="after")
    def _check_pattern(self) -> Self:
        check_fixed_shares(pattern := self.pattern, self.goal_sparsity, self.layers)
        for name in ("channel_multiple", "remove_branches"):
            if pattern != "channel" and self.is_set(name):
                raise ValueError(f"--{name} has no effect without --pattern channel.")
        counts_zeros = pattern != "channel" and self.target_flops
        if counts_zeros and (self.goal_sparsity or self.layers.allocation != "error"):
            raise ValueError(
                "--target_flops chooses each layer's sparsity by its error. Leave out "
                "--goal_sparsity, --allocation and an N:M pattern, or add --pattern channel."
            )
        if pattern == "channel" and self.layers.allocation == "erk":
            raise ValueError(
                "--allocation erk is defined for weights. For channels, choose from: global, "
                "uniform, lamp, error."
            )
        is_fitted = self.method == "alps" and self.layers.allocation == "error"
        if self.remove_branches and (self.target_speedup or not is_fitted):
            raise ValueError(
                "--remove_branches has its own ranking and fit, for a --target_flops. Leave "
                "--method, --allocation and --target_speedup out."
            )
        return self

    @model_validator(mode="after")
    def _check_speed(self) -> Self:
        if self.target_speedup is None:
            if self.is_set("speed_batch_size"):
                raise ValueError("--speed_batch_size has no effect without --target_speedup.")
            return self
        if ":" in self.pattern:
            raise ValueError(f"--pattern {self.pattern} fixes the sparsity. Drop --target_speedup.")
        if self.goal_sparsity or self.target_flops:
            other = "goal_sparsity" if self.goal_sparsity else "target_flops"
            raise ValueError(f"--target_speedup and --{other} are both goals. Give one.")
        if self.pattern != "channel" and self.layers.allocation != "error":
            raise ValueError(
                "--target_speedup weighs each layer's time against its error. Drop --allocation."
            )
        if distributed.size() > 1:
            raise ValueError("--target_speedup times the model in one process. Drop torchrun.")
        return self


def as_criterion(value: object) -> str:
    return canonical(value, (*CRITERIA, *SCORERS), "criterion")  # plugins add to SCORERS


def usual_rounds(criterion: str) -> int:
    """In one round, SynFlow would empty the largest layer first. Its paper takes 100."""
    return 100 if criterion == "synflow" else 1


def check_own_peak(name: str, settings: Settings) -> None:
    for key in ("retrain_schedule_init", "retrain_schedule_warmup"):
        if name in DERIVED_SCHEDULES and settings.is_set(key):
            raise ValueError(
                f"--retrain_schedule {name} sets its own peak and warm-up. Drop --{key}, or "
                f"choose from: {', '.join(TUNED_SCHEDULES)}."
            )


def check_replay(name: str, longest: int, n_trained: int, unit: str) -> None:
    """Refuse LRW for a phase that is longer than the training. `unit` is epochs or steps."""
    if name == "LRW" and longest > n_trained:
        raise InputError(
            f"--retrain_schedule LRW replays the end of training, but a phase of {longest} {unit} "
            f"is longer than the training's {n_trained}. Retrain at most {n_trained} {unit} a "
            "phase, or use SLR."
        )


class PhaseSettings(PatternSettings):
    """IMP and BIMP share these settings of their prune-retrain cycles."""

    can_teach_itself: ClassVar[bool] = True

    recipe: Annotated[str, one_of(RECIPES, "recipe")] = setting(
        "The defaults of pruning and retraining: magnitude and ALLR (paper); fitting each layer "
        "and then distilling with Muon (fast), for little data or time; or magnitude and then "
        "distilling each block with Muon (lean), for small convolutional models with much data. "
        "The bare flag means fast.",
        "paper",
        role=Role.OPERATION,
        bare="fast",
    )
    n_phases: int = setting("The number of prune-retrain cycles.", 1, ge=1, le=1000)
    criterion: Annotated[str, BeforeValidator(as_criterion)] = setting(
        "Which weights go: the smallest (magnitude), those that matter least to the loss (taylor, "
        "fisher) or to the paths through the model (synflow), or those that a --plugin scores "
        "lowest. As controls: any (random), or any but as many in each layer as magnitude would "
        "take (shuffled).",
        "magnitude",
        neutral=True,
    )
    criterion_batches: int = setting(
        "The training batches that a criterion such as taylor or fisher scores on, and at most "
        "one epoch.",
        10,
        neutral=True,
        ge=1,
    )
    criterion_rounds: int | None = setting(
        "Take each pruning step in this many rounds, and score anew before each. Unset: 100 for "
        "synflow, and else 1.",
        None,
        ge=1,
        le=10_000,
    )
    soup: int = setting(
        "Retrain this many copies in each phase, in different data orders, and average them.",
        1,
        neutral=True,
        ge=1,
        le=100,
    )
    retrain_schedule: Annotated[str, one_of(SCHEDULES, "retraining schedule")] = setting(
        f"The rates of each retraining. {', '.join(DERIVED_SCHEDULES)} derive from the training's; "
        f"{', '.join(TUNED_SCHEDULES)} take a peak and a warm-up. Weights that come without "
        "their training's rates get linear by default.",
        "ALLR",
    )
    retrain_schedule_init: float | None = setting(
        "The peak rate of a lower-case retraining schedule. Unset: the best in a few short trials, "
        "by validation loss.",
        None,
        gt=0,
    )
    retrain_schedule_warmup: Share | None = setting(
        "The share of each phase that a lower-case retraining schedule warms up for. Unset: 0.1.",
        None,
        ge=0,
        lt=1,
    )
    retrain_optimizer: Annotated[str, one_of(OPTIMIZERS, "optimizer")] | None = setting(
        "The optimizer of the retraining alone, which needs a lower-case schedule. Unset: that of "
        "the training.",
        None,
    )
    freeze_batch_norm: bool = setting(
        "In retraining, BatchNorm normalises by the statistics that it has, and keeps them. Its "
        "scales and shifts still learn.",
        False,
        neutral=True,
    )
    retrain_dropout: bool = setting(
        "Whether dropout acts in retraining. Without it, a student comes nearer to its teacher.",
        True,
        neutral=True,
    )
    retrain_epoch_share: Share = setting(
        "Each retraining epoch takes this share of its batches, for budgets below or between whole "
        "epochs.",
        1.0,
        neutral=True,
        gt=0,
        le=1,
    )

    @property
    def retraining_optimization(self) -> OptimizerSettings:
        """AdamW's decay is on a scale of its own, which no other optimizer could bear."""
        old = self.optimization.optimizer
        name = self.retrain_optimizer or old
        decay = 0.0 if old == "adamw" != name else self.optimization.weight_decay
        return self.optimization.model_copy(update={"optimizer": name, "weight_decay": decay})

    @property
    def searches_peak(self) -> bool:
        return self.retrain_schedule in TUNED_SCHEDULES and self.retrain_schedule_init is None

    def phase_epochs(self) -> list[int]:
        """List the retraining epochs of each phase. With a soup, they are those of one copy."""
        raise NotImplementedError

    def split_epochs(self, total: int) -> list[int]:
        share, rest = divmod(total, self.n_phases)
        return [share] * (self.n_phases - 1) + [share + rest]

    def check_soup_epochs(self) -> None:
        if self.soup > 1 and not all(self.phase_epochs()):
            raise InputError(
                "A --soup needs at least one epoch for each copy in each phase. Raise the budget, "
                "or lower --soup or --n_phases."
            )

    def check_rewinding(self, n_training_epochs: int) -> None:
        check_replay(self.retrain_schedule, max(self.phase_epochs()), n_training_epochs, "epochs")

    @model_validator(mode="after")
    def _check_method(self) -> Self:
        if self.is_set("calibration_size") and not self.reads_calibration:
            raise ValueError("--method magnitude reads no samples. Leave --calibration_size out.")
        if self.reads_calibration and self.criterion != "magnitude":
            other = f"method {self.method}" if self.is_set("method") else "allocation error"
            raise ValueError(f"--{other} and --criterion both choose the weights. Give one.")
        if self.criterion == "random" and self.layers.allocation == "lamp":
            raise ValueError(
                "--allocation lamp derives from magnitudes. For random masks with its counts, "
                "use --criterion shuffled."
            )
        return self

    @model_validator(mode="after")
    def _check_recipe(self) -> Self:
        has_a_part = self.reads_calibration or self.retrain_optimizer or self.loss.distill
        if self.recipe != "paper" and not has_a_part:
            raise ValueError(
                f"--recipe {self.recipe} has no effect, since the other flags or the --config file "
                "set all of its parts. Leave --method, --distill and --retrain_schedule open."
            )
        return self

    @model_validator(mode="after")
    def _check_criterion(self) -> Self:
        name = self.criterion
        if self.is_set("criterion_batches") and (
            name in CRITERIA or "batches" not in inspect.signature(SCORERS[name]).parameters
        ):
            raise ValueError(f"--criterion {name} uses no data. Leave --criterion_batches out.")
        if self.criterion_rounds and name in CRITERIA:
            raise ValueError(f"--criterion {name} scores once. Leave --criterion_rounds out.")
        if self.criterion_rounds and self.pattern == "channel":
            raise ValueError(
                "--pattern channel scores once a phase. Leave --criterion_rounds out, and raise "
                "--n_phases."
            )
        return self

    @model_validator(mode="after")
    def _check_soup(self) -> Self:
        for name in ("ema_decay", "keep_best"):
            if self.soup > 1 and self.is_set(name):
                raise ValueError(f"--{name} would follow single copies, not the --soup. Drop it.")
        return self

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        check_own_peak(self.retrain_schedule, self)
        old, new = self.optimization.optimizer, self.retraining_optimization.optimizer
        if old != new and self.retrain_schedule in DERIVED_SCHEDULES:
            raise ValueError(
                f"--retrain_schedule {self.retrain_schedule} would give {new} the rates that "
                f"suited {old}. Choose from: {', '.join(TUNED_SCHEDULES)}."
            )
        return self


class IMPSettings(PhaseSettings, PretrainedSettings):
    n_epochs_per_phase: int | None = setting(
        "Retraining epochs in each phase, for each copy of a soup.", None, ge=0
    )
    n_epochs_to_split: int | None = setting(
        "Retraining epochs in total; the last phase takes what does not divide. Without either "
        "budget: a tenth of n_epochs, and at least one epoch a phase.",
        None,
        ge=0,
    )

    rewind_epoch: int | None = setting(
        "As a control, reset the remaining weights after each pruning step to their values after "
        "this epoch of the source's training; 0 is the initialisation.",
        None,
        ge=0,
    )

    @model_validator(mode="after")
    def _check_budget(self) -> Self:
        if self.n_epochs_per_phase is not None and self.n_epochs_to_split is not None:
            raise ValueError(
                "--n_epochs_per_phase and --n_epochs_to_split are two ways to give the retraining "
                "budget. Give one, and leave the other out or pass None."
            )
        if self.training.n_epochs is not None:
            self.check_rewinding(self.training.n_epochs)
        if self.rewind_epoch is not None and self.pattern == "channel":
            raise ValueError(
                "--rewind_epoch resets weights under a mask; --pattern channel has none."
            )
        if self.rewind_epoch is not None and self.method in REFITTING_METHODS:
            raise ValueError(f"--rewind_epoch would undo the fit of --method {self.method}.")
        self.check_soup_epochs()
        return self

    def phase_epochs(self) -> list[int]:
        if self.n_epochs_per_phase is not None:
            return [self.n_epochs_per_phase] * self.n_phases
        return self.split_epochs(
            self.n_phases if self.n_epochs_to_split is None else self.n_epochs_to_split
        )


class BIMPSettings(PhaseSettings, ScratchSettings):
    n_epochs_dense: int | None = setting(
        "The part of n_epochs that trains the dense model; the phases share the rest. "
        "Unset: two fifths.",
        None,
        ge=1,
    )

    @model_validator(mode="after")
    def _check_budget(self) -> Self:
        n_dense, n_total = self.n_epochs_dense or 0, self.training.n_epochs or 0
        if n_dense >= n_total:
            raise ValueError(
                f"--n_epochs_dense {n_dense} leaves nothing of the budget, --n_epochs {n_total}, "
                "for retraining. Lower the first or raise the second."
            )
        if max((self.training.n_epochs_warmup + 1, *(self.keep_epochs or ()))) > n_dense:
            raise ValueError(
                f"--n_epochs_warmup and --keep_epochs must lie within the {n_dense} dense epochs."
            )
        if (n_total - n_dense) % self.soup:
            raise ValueError(
                f"The {self.soup} copies of the --soup cannot share {n_total - n_dense} retraining "
                "epochs equally. Change --n_epochs or --n_epochs_dense."
            )
        self.check_soup_epochs()
        self.check_rewinding(n_dense)
        return self

    def phase_epochs(self) -> list[int]:
        return self.split_epochs(
            ((self.training.n_epochs or 0) - (self.n_epochs_dense or 0)) // self.soup
        )


class OneShotSettings(PatternSettings, PretrainedSettings):
    unsupported: ClassVar[dict[str, str]] = dict.fromkeys(
        (*DISTILLATION, "ema_decay", "keep_best", "trainable", "frozen"), "it trains nothing"
    )
    # What IMP lets the user choose of a pruning step is fixed here.
    n_phases: ClassVar[int] = 1
    criterion: ClassVar[str] = "magnitude"

    method: Method = setting(METHOD_MEANING, "alps")

    @model_validator(mode="after")
    def _check_processes(self) -> Self:
        if distributed.size() > 1:
            raise ValueError("OneShot fits a layer at a time, in one process. Drop torchrun.")
        return self


StepSettings = PhaseSettings | OneShotSettings


class TicketSettings(IMPSettings):
    """These are all of IMP's settings, with the control of the lottery ticket experiment."""

    reinit_control: bool = setting(
        "In each phase, also train the same masks from new random weights, as the control of a "
        "lottery ticket. It doubles the cost, and leaves the run's own model as it would be.",
        False,
        neutral=True,
    )

    @model_validator(mode="after")
    def _check_control(self) -> Self:
        if not self.reinit_control:
            return self
        if self.rewind_epoch is None:
            raise ValueError("--reinit_control is the control of a rewinding. Add --rewind_epoch.")
        for name in filter(self.is_set, ("soup", "keep_best")):
            raise ValueError(f"--{name} would count the --reinit_control as a candidate. Drop it.")
        if self.searches_peak or not all(self.phase_epochs()):
            raise ValueError(
                "--reinit_control needs epochs in each phase, and rates that no search decides. "
                "To repeat the training, give --retrain_schedule LRW and its --n_epochs_per_phase."
            )
        return self
