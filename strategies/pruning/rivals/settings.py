"""The settings of the rivals. Reading them imports no torch."""

import inspect
from typing import Annotated, ClassVar, Self

from pydantic import BeforeValidator, model_validator

from strategies.pruning.options import AimedSettings, SparsifyingSettings
from strategies.registry import SCORERS
from utilities.names import canonical
from utilities.settings.fields import Share, setting

NO_BEST_EPOCH = {"keep_best": "only its last epoch gives a model at the final sparsity"}
NO_MUON = {"optimizer muon": "it prunes by weight decay, which Muon's steps of fixed size outweigh"}


class GradualSettings(AimedSettings):
    pruning_interval: int | None = setting(
        "Epochs between pruning events. Unset: a twentieth of n_epochs, at least one.", None, ge=1
    )

    @property
    def n_events(self) -> int:
        """Count the pruning events. None comes after the last interval."""
        return (self.training.n_epochs or 0) // (self.pruning_interval or 1) - 1

    @model_validator(mode="after")
    def _check_interval(self) -> Self:
        if self.n_events < 1:
            raise ValueError(
                f"--n_epochs {self.training.n_epochs} must hold two intervals of "
                f"--pruning_interval {self.pruning_interval}: one before the first pruning, one "
                "after the last."
            )
        return self


class GMPSettings(GradualSettings):
    allow_recovering: bool = setting(
        "Rank pruned weights too at each event, so that one can return with its stored value.",
        False,
    )


class DecayingSettings(AimedSettings):
    unsupported: ClassVar[dict[str, str]] = AimedSettings.unsupported | NO_BEST_EPOCH | NO_MUON


class LCSettings(DecayingSettings):
    unsupported: ClassVar[dict[str, str]] = DecayingSettings.unsupported | dict.fromkeys(
        ("optimizer adamw", "optimizer lars"),
        "its decay is a term of the gradient for single weights, which that optimizer's is not",
    )


class STRSettings(SparsifyingSettings):
    unsupported: ClassVar[dict[str, str]] = {
        **SparsifyingSettings.unsupported,
        **NO_BEST_EPOCH,
        **NO_MUON,
        "optimizer lars": "LARS does not decay scalars, and decay is what raises the thresholds",
    }

    # Low enough that the thresholds stay near 0 until the network has learnt to resist them.
    s_initial: float = setting(
        "The start of STR's threshold logits (default -20) or of CS's gate logits (0).", -20.0
    )

    steer_to: Share | None = setting(
        "Raise all thresholds together until the sparsity is this, which the paper leaves to "
        "weight_decay. Unset: goal_sparsity or 0.9, unless weight_decay or s_initial is given.",
        None,
        if_none=None,
        ge=0,
        lt=1,
    )


class PenaltySettings(SparsifyingSettings):
    unsupported: ClassVar[dict[str, str]] = SparsifyingSettings.unsupported | NO_BEST_EPOCH

    penalty: float | None = setting(
        "The factor of the sparsity penalty. Under sgd, the default follows the schedule.",
        None,
        ge=0,
    )

    @model_validator(mode="after")
    def _check_penalty(self) -> Self:
        if self.penalty is None:
            raise ValueError(f"{self.strategy} has a default --penalty only under sgd. Give one.")
        return self


class CSSettings(PenaltySettings):
    s_initial: float = setting("The start of CS's gate logits.", 0.0, ge=-20)
    # The paper's 200 leaves many gates half open after a short training, and closing them at the
    # end then costs most of the accuracy.
    beta_final: float = setting("The gates' last inverse temperature.", 3000.0, ge=1)


class RewiringSettings(AimedSettings):
    unsupported: ClassVar[dict[str, str]] = AimedSettings.unsupported | {
        "allocation lamp": "that derives from magnitudes, and the first masks are random"
    }

    rewiring_interval: int = setting("Steps between two moves of the weights.", 100, ge=1)
    rewiring_share: Share = setting(
        "The share of its weights that a layer drops and grows anew. It falls to 0 on a cosine.",
        0.3,
        gt=0,
        lt=1,
    )
    rewiring_end: Share = setting(
        "The share of the training after which the masks stay as they are.", 0.75, gt=0, le=1
    )


def as_initial_criterion(value: object) -> str:
    return canonical(value, ("snip", "grasp", *SCORERS, "magnitude", "random"), "criterion")


class AtInitSettings(AimedSettings):
    pattern: ClassVar[str] = "unstructured"

    criterion: Annotated[str, BeforeValidator(as_initial_criterion)] = setting(
        "What scores the untrained weights: snip, grasp, synflow, random, magnitude, or any other "
        "function that IMP takes.",
        "snip",
    )
    criterion_batches: int = setting(
        "The training batches that snip or grasp scores on, and at most one epoch.",
        10,
        neutral=True,
        ge=1,
    )
    criterion_rounds: int | None = setting(
        "Prune in this many rounds, scoring anew before each. Unset: 100 for synflow, and else 1.",
        None,
        ge=1,
        le=10_000,
    )

    @model_validator(mode="after")
    def _check_criterion(self) -> Self:
        name = self.criterion
        reads_data = name in ("snip", "grasp")
        if name in SCORERS:
            reads_data = "batches" in inspect.signature(SCORERS[name]).parameters
        if self.is_set("criterion_batches") and not reads_data:
            raise ValueError(f"--criterion {name} uses no data. Leave --criterion_batches out.")
        if self.criterion_rounds and name in ("magnitude", "random"):
            raise ValueError(f"--criterion {name} scores once. Leave --criterion_rounds out.")
        if name == "random" and self.layers.allocation == "lamp":
            raise ValueError("--allocation lamp needs scores. For random masks, try erk.")
        return self
