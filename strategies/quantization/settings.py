"""The settings of PTQ, and the stages that they make."""

from typing import Annotated, Any, ClassVar, NamedTuple, Self

from pydantic import AfterValidator, model_validator

from strategies.settings import DISTILLATION, PretrainedSettings
from utilities import distributed
from utilities.settings.fields import Names, Settings, WholeNumbers, one_of, setting, some_of

OBSERVERS = ("mean_minmax", "minmax", "std", "mse")
LOSSES = ("kl", "cross_entropy", "error", "mse", "auto")
TUNABLE = ("biases", "thresholds", "weights")
DYNAMIC = "dynamic"
PIPELINES: dict[str, dict[str, Any]] = {
    "calibrate": {},
    "light": {"bn_tuning_passes": 10},
    "advanced": {"adaquant": "parallel", "bn_tuning_passes": 10, "tuning_steps": 800},
    "fixed": {"adaquant": "sequential", "bn_tuning_passes": 10, "tuning_steps": 800},
    DYNAMIC: {"weight_bits": 7},
}
Observer = Annotated[str, one_of(OBSERVERS, "observer")]


def _as_widths(widths: tuple[int, ...]) -> tuple[int, ...]:
    if len(set(widths)) < 2 or not all(2 <= width <= 8 for width in widths):
        raise ValueError("Give at least two different widths, each from 2 to 8.")
    return tuple(sorted(set(widths), reverse=True))


class GridSettings(Settings):
    weight_bits: int | None = setting(
        "The weights' width. Unset: 8, 7 in the dynamic pipeline, or what a budget allocates.",
        None,
        ge=2,
        le=8,
    )
    activation_bits: int | None = setting(
        "The width of the layers' inputs. Unset: 8, or under a budget each layer's weights'.",
        None,
        ge=2,
        le=8,
    )
    placement: Annotated[str, one_of(("deploy", "inputs"), "placement")] = setting(
        "Quantize what integer kernels need (deploy), or as the paper does, only the layers' "
        "inputs (inputs).",
        "deploy",
    )
    per_channel: bool = setting("A grid for each output channel, or one for a layer.", True)
    pin_ends: bool = setting("Keep the first and the last layer at 8 bits.", True)
    repair: bool = setting(
        "Measure what each quantizer costs at 8 bits, and mend or leave out those that would ruin "
        "the model. Calibration samples that are not finite, or far too large, are left out too.",
        True,
        neutral=True,
    )
    calibration_size: int = setting(
        "The training samples that PTQ (1000) or OneShot (512) reads, drawn by the seed.",
        1000,
        ge=2,
    )
    activation_observer: Observer | None = setting(
        f"How an activation's first range is found: {', '.join(OBSERVERS)}. Unset: mean_minmax "
        "where one layer reads the tensor, and mse elsewhere and with data of your own.",
        None,
    )
    weight_observer: Observer = setting("The same for the weights.", "minmax")
    calibration_loss: Annotated[str, one_of(LOSSES, "loss")] = setting(
        "What judges stages, widths and the Powell search: kl (from the float model), "
        "cross_entropy, the top-1 error, or mse (the outputs' squared error, as a share of their "
        "variance). With data of your own the default is auto: kl for logits with classes, "
        "and else mse.",
        "kl",
    )


class BudgetSettings(Settings):
    size_budget: float | None = setting(
        "Allocate widths within this share of the float32 cost: 0.25 is all 8 bits, 0.125 all 4.",
        None,
        gt=0,
        le=1,
    )
    loss_budget: float | None = setting(
        "Allocate the cheapest widths that add at most this to the calibration loss.", None, ge=0
    )
    budget_cost: Annotated[str, one_of(("size", "bit_operations"), "cost")] = setting(
        "What a layer costs: its weights' bits (size), or its multiply-adds times both widths "
        "(bit_operations).",
        "size",
    )
    candidate_bits: Annotated[WholeNumbers, AfterValidator(_as_widths)] = setting(
        "The widths that a budget chooses from.", (8, 4)
    )
    plan_tries: int = setting(
        "Also measure this many plans for perturbed sensitivities, and keep the best.",
        0,
        ge=0,
        le=1000,
    )
    plan_noise: float = setting(
        "The deviation of the factors that perturb them.", 0.3, needs="plan_tries", gt=0
    )

    @property
    def has_budget(self) -> bool:
        return self.size_budget is not None or self.loss_budget is not None

    @model_validator(mode="after")
    def _check_budget(self) -> Self:
        if self.size_budget is not None and self.loss_budget is not None:
            raise ValueError("--size_budget and --loss_budget are two ways to allocate. Give one.")
        for name in ("budget_cost", "candidate_bits", "plan_tries"):
            if self.is_set(name) and not self.has_budget:
                raise ValueError(f"--{name} has no effect without --size_budget or --loss_budget.")
        return self


class AdaQuantSettings(Settings):
    adaquant: Annotated[str, one_of(("skip", "parallel", "sequential"), "variant")] = setting(
        "Fit each layer on its inputs in the float model (parallel) or in the quantized one "
        "(sequential), or skip that.",
        "skip",
    )
    ranges_only: bool = setting(
        "AdaQuant leaves weights and biases alone, and searches the grids by Nelder-Mead.",
        False,
        needs="adaquant",
    )
    adaquant_steps: int = setting(
        "Steps for each layer; with ranges_only, the most evaluations.",
        1000,
        needs="adaquant",
        ge=1,
    )
    adaquant_batch_size: int = setting("Samples in each step.", 50, needs="adaquant", ge=1)
    adaquant_weight_rate: float = setting(
        "Adam's rate for the weights, which move by at most this times the steps.",
        1e-5,
        needs="adaquant",
        ge=0,
    )
    adaquant_grid_rates: Annotated[str, one_of(("absolute", "relative"), "choice")] = setting(
        "The rates of ranges and offsets: the authors' 0.001 for weights and 0.1 for inputs "
        "(absolute), or 0.01 of the starting range (relative).",
        "absolute",
        needs="adaquant",
    )


class TuningSettings(Settings):
    bn_tuning_passes: int = setting(
        "Passes over the calibration set that estimate the folded BatchNorms again.", 0, ge=0
    )
    bn_tuning_target: Annotated[str, one_of(("measured", "stored"), "target")] = setting(
        "The statistics that it restores: those of the float model on the calibration set "
        "(measured), or as in the paper each BatchNorm's shift and scale (stored).",
        "measured",
        needs="bn_tuning_passes",
    )
    bias_correction: Annotated[str, one_of(("skip", "ordered", "joint"), "variant")] = setting(
        "Take each channel's mean error out of its bias: wholly, layer by layer (ordered), or a "
        "tenth of it in all layers at once (joint); or skip that.",
        "skip",
    )
    tuning_steps: int = setting("Steps of distillation from the float model.", 0, ge=0)
    tune: Annotated[Names, some_of(TUNABLE, "role")] = setting(
        f"What those steps train: any of {', '.join(TUNABLE)}. --frozen leaves layers out.",
        ("biases",),
        needs="tuning_steps",
    )
    tuning_batch_size: int = setting("Samples in each of them.", 50, needs="tuning_steps", ge=1)
    tuning_rate: float | None = setting(
        "SGD's first rate. Unset: 0.1 over the number of classes, or 1e-4 with weights. On the mse "
        "it is Adam's, as a share of each tensor's size: 1e-3, or 1e-4 with weights.",
        None,
        needs="tuning_steps",
        gt=0,
    )
    constrained_rounding: bool = setting(
        "Tuned weights stay within one code of where they began.", False, needs="tuning_steps"
    )
    powell_evaluations: int = setting(
        "The most passes over the calibration set for a Powell search of the activations' grids.",
        0,
        ge=0,
    )
    powell_weights: bool = setting(
        "That search takes the weights' grids too.", False, needs="powell_evaluations"
    )

    @model_validator(mode="after")
    def _check_rounding(self) -> Self:
        if self.constrained_rounding and "weights" not in self.tune:
            raise ValueError("--constrained_rounding has no effect unless --tune has weights.")
        return self


# These settings apply only to a traced model.
TRACED_ONLY = (
    *("placement", "per_channel", "pin_ends", "activation_observer", "weight_observer"),
    *("calibration_loss", "recalibrate_batches"),
    *(*BudgetSettings.model_fields, *AdaQuantSettings.model_fields, *TuningSettings.model_fields),
)


class Step(NamedTuple):
    kind: str
    note: str
    width: int | None = None  # of the candidate that it prepares

    @property
    def name(self) -> str:
        return f"{self.kind}, {self.width} bits" if self.width else self.kind


class PTQSettings(PretrainedSettings):
    unsupported: ClassVar[dict[str, str]] = {
        **dict.fromkeys(DISTILLATION, "it learns from the float model alone"),
        **dict.fromkeys(("ema_decay", "keep_best"), "its stages keep their best state themselves"),
        "trainable": "--tune says what it trains",
        "mixup_sites": "tracing dissolves the model's blocks",
        "compile": "it interprets a traced graph",
    }

    grids: GridSettings
    budget: BudgetSettings
    fitting: AdaQuantSettings
    tuning: TuningSettings
    pipeline: Annotated[str, one_of(PIPELINES, "pipeline")] = setting(
        "The stages after calibration, as defaults for their settings: none (calibrate), BatchNorm "
        "tuning (light), or AdaQuant, BatchNorm tuning and bias tuning, with the parallel "
        "(advanced) or the sequential variant (fixed). Or no tracing and no calibration, with "
        "inputs scaled at each call (dynamic), which is the default for a model that cannot be "
        "traced.",
        "fixed",
    )

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
        if distributed.size() > 1:
            raise ValueError(
                "PTQ fits one layer at a time, in one process. Start it without torchrun."
            )
        if self.pipeline == DYNAMIC:
            self._refuse_traced_settings()
        if self.budget.has_budget and self.grids.weight_bits is not None:
            raise ValueError(
                "A budget chooses the widths from --candidate_bits. Drop --weight_bits."
            )
        if self.optimization.frozen and not self.tuning.tuning_steps:
            raise ValueError("--frozen has no effect without --tuning_steps.")
        return self

    def _refuse_traced_settings(self) -> None:
        names = [name for name in TRACED_ONLY if self.is_set(name)]
        if self.grids.activation_bits != 8:
            names.append("activation_bits")
        if names:
            raise ValueError(
                "--pipeline dynamic rounds weights by channel and inputs to 8 bits, and fits "
                f"nothing. Leave out --{', --'.join(names)}, or choose another --pipeline."
            )

    @property
    def widths(self) -> tuple[int, ...]:
        """The candidate widths of the weights, with the widest first."""
        bits = self.grids.weight_bits
        return self.budget.candidate_bits if bits is None else (bits,)

    def steps(self) -> list[Step]:
        if self.pipeline == DYNAMIC:
            return [Step("rounding", f"to {self.widths[0]} bits, with inputs scaled at each call")]
        tuning, effort = self.tuning, f"{self.fitting.adaquant_steps:,} steps a layer"
        effort = "ranges only" if self.fitting.ranges_only else effort
        fitting = Step("AdaQuant", f"{self.fitting.adaquant}, {effort}")
        first = [Step("calibration", f"on up to {self.grids.calibration_size:,} training samples")]
        if self.fitting.adaquant == "parallel":
            first.append(fitting)
        if self.budget.has_budget:
            first = [step._replace(width=width) for width in self.widths for step in first]
            first.append(Step("allocation", "by each layer's sensitivity"))
        later = [fitting] if self.fitting.adaquant == "sequential" else []
        if tuning.bn_tuning_passes:
            later.append(Step("BatchNorm tuning", f"{tuning.bn_tuning_passes} passes"))
        if tuning.bias_correction != "skip":
            later.append(Step("bias correction", tuning.bias_correction))
        if tuning.tuning_steps:
            note = f"{tuning.tuning_steps:,} steps on {', '.join(tuning.tune)}"
            later.append(Step("tuning", note))
        if tuning.powell_evaluations:
            later.append(Step("Powell search", f"{tuning.powell_evaluations:,} passes"))
        return first + later
