"""IMP prunes and retrains a trained model, and BIMP trains the model first. See `phases.py`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from models.description import build_model
from strategies.base import Context, PlannedStage, Stage, Strategy, Values
from strategies.dense import Dense
from strategies.pruning.options import CONTROL_SUFFIX, BIMPSettings, TicketSettings
from strategies.pruning.phases import InPhases
from strategies.pruning.retraining import SCHEDULES_WITHOUT_HISTORY, TUNED_SCHEDULES
from strategies.settings import LOSS_CHANGING, RETRAINING_ONLY, SOURCE_OPTIMIZER
from utilities.errors import InputError
from utilities.schedules import RateHistory
from utilities.seeding import derive_seed
from utilities.settings.presets import Preset
from utilities.snapshots import Snapshot, nested
from utilities.tensors import Weights


class IMP(InPhases[TicketSettings]):
    """Iterative magnitude pruning (Han, Pool, Tran and Dally, NeurIPS 2015) removes the smallest
    weights of a trained model and retrains the rest, once in each phase.

    With `reinit_control` (Frankle and Carbin, ICLR 2019), a phase has two stages. The control comes
    first, so that the next pruning step finds the model that was rewound and trained.
    """

    settings_class = TicketSettings
    inherited = (*Strategy.inherited, *SOURCE_OPTIMIZER)
    inherited_if_none = ("momentum", "n_epochs_warmup")

    @classmethod
    def defaults(cls, preset: Preset, n_epochs: int, values: Values) -> dict[str, Any]:
        defaults = super().defaults(preset, n_epochs, values)
        # For a file without --n_epochs, the default has to wait for the history beside it.
        if "n_epochs_per_phase" in values or "n_epochs" not in values:
            return defaults
        return defaults | {"n_epochs_to_split": max(values.get("n_phases", 1), n_epochs // 10)}

    @classmethod
    def source_needs(cls, values: Values) -> dict[str, Any]:
        return {"keep_epochs": [epoch]} if (epoch := values.get("rewind_epoch")) else {}

    @classmethod
    def check_source(cls, values: Values, source_config: Values) -> None:
        old, new = source_config.get("optimizer", "sgd"), values.get("optimizer", "sgd")
        schedule = values.get("retrain_schedule", "ALLR")
        if old != new and schedule not in TUNED_SCHEDULES:
            raise InputError(
                f"--retrain_schedule {schedule} would give {new} the rates that suited the "
                f"source's {old}. Keep the optimizer, give --retrain_optimizer {new} in its place, "
                f"or choose from: {', '.join(TUNED_SCHEDULES)}."
            )

    @classmethod
    def source_epoch(cls, settings: TicketSettings) -> int | None:
        return settings.rewind_epoch

    @classmethod
    def for_history(cls, settings: TicketSettings, history: RateHistory | None) -> TicketSettings:
        if settings.n_epochs_per_phase is None and settings.n_epochs_to_split is None:
            budget = max(settings.n_phases, history.n_epochs // 10 if history else 0)
            settings = settings.model_copy(update={"n_epochs_to_split": budget})
        if history is not None:
            settings.check_rewinding(history.n_epochs)
        if history or settings.retrain_schedule in SCHEDULES_WITHOUT_HISTORY:
            return settings
        if not any(settings.phase_epochs()):
            return settings
        if "retrain_schedule" not in settings.model_fields_set:
            return settings.model_copy(update={"retrain_schedule": "linear"})
        raise InputError(
            f"--retrain_schedule {settings.retrain_schedule} derives from the rates that the model "
            f"was trained with, and {settings.source.checkpoint or settings.arch} comes without "
            'them. Describe its training, as in --n_epochs 200 --learning_rate "(MultiStepLR, 0.1, '
            f'[100|150], 0.1)", or choose from: {", ".join(SCHEDULES_WITHOUT_HISTORY)}, whose peak '
            "rate a short search finds."
        )

    @classmethod
    def plan(cls, settings: TicketSettings) -> list[PlannedStage]:
        suffixes = (CONTROL_SUFFIX, "") if settings.reinit_control else ("",)
        return [s._replace(name=s.name + end) for s in super().plan(settings) for end in suffixes]

    def __init__(self, settings: TicketSettings, context: Context) -> None:
        super().__init__(settings, context)
        if settings.reinit_control:
            one, other = self._new_weights(0), self._new_weights(1)
            if all(tensor.equal(other[key]) for key, tensor in one.items()):
                raise InputError(
                    f"--reinit_control needs new random weights, but {settings.arch} builds the "
                    "same ones with every seed. Its factory must not load weights or set a seed."
                )

    def _new_weights(self, phase: int) -> Weights:
        seed = derive_seed(self.settings.seed, "control", phase)
        return build_model(self.context.task.description, seed).state_dict()

    def notices(self) -> list[str]:
        if self.history or self.settings.training.n_epochs is None:
            return []
        return [
            "--n_epochs describes how the source was trained. To set the length of the retraining, "
            "give --n_epochs_per_phase."
        ]

    def begin_stage(self, index: int) -> Snapshot:
        if index == 0:
            known, evaluator = self.context.source.summary, self.context.evaluator
            trained = known or evaluator.snapshot(self.model, "train", "val", "test")
            self.summary["trained"] = nested(trained)
        if not self.settings.reinit_control:
            return super().begin_stage(index)
        phase, is_ticket = divmod(index, 2)
        if is_ticket:
            self.restart_from(self.context.source.early_weights or {})
            return {}
        snapshot = super().begin_stage(phase)
        self.restart_from(self._new_weights(phase))
        return snapshot

    def stage(self, index: int) -> Stage:
        if not self.settings.reinit_control:
            return super().stage(index)
        return replace(super().stage(index // 2), name=self.plan(self.settings)[index].name)

    def end_stage(self, index: int, snapshot: Snapshot) -> None:
        if not self.settings.reinit_control:
            super().end_stage(index, snapshot)
        elif index % 2:
            super().end_stage(index // 2, snapshot)
        else:
            self.records[index // 2]["control"] = nested(snapshot)


class BIMP(InPhases[BIMPSettings], Dense[BIMPSettings]):
    """Budgeted IMP (Zimmer, Spiegel and Pokutta, ICLR 2023) trains, prunes and retrains within one
    budget. Stage 0 is Dense's, and the phases follow.
    """

    settings_class = BIMPSettings

    @classmethod
    def defaults(cls, preset: Preset, n_epochs: int, values: Values) -> dict[str, Any]:
        n_dense, soup = max(1, 2 * n_epochs // 5), values.get("soup", 1)
        n_dense = values.get("n_epochs_dense", n_dense + (n_epochs - n_dense) % soup)
        n_phases = min(3, max(1, (n_epochs - n_dense) // soup))
        return super().defaults(preset, n_epochs, {"n_phases": n_phases, **values}) | {
            "n_epochs_dense": n_dense,
            "n_phases": n_phases,
            "learning_rate": f"(Linear, {preset.rate})",
            "n_epochs_warmup": preset.schedule(n_dense)["n_epochs_warmup"],
        }

    @classmethod
    def first_stage(cls, settings: BIMPSettings) -> BIMPSettings:
        return settings.without(RETRAINING_ONLY)

    @classmethod
    def plan(cls, settings: BIMPSettings) -> list[PlannedStage]:
        dense = Dense.plan(settings)[0]._replace(n_epochs=settings.n_epochs_dense or 0)
        return [dense, *super().plan(settings)]

    def begin_stage(self, index: int) -> Snapshot:
        return super().begin_stage(index - 1) if index else Dense.begin_stage(self, index)

    def trials(self, index: int) -> Iterator[Stage]:
        return super().trials(index - 1) if index else iter(())

    def stage(self, index: int) -> Stage:
        return super().stage(index - 1) if index else Dense.stage(self, index)

    def end_stage(self, index: int, snapshot: Snapshot) -> None:
        if index:
            super().end_stage(index - 1, snapshot)
            return
        if self.context.teacher or any(map(self.first_stage(self.settings).is_set, LOSS_CHANGING)):
            # The loss after pruning is the plain one, so it needs a plain one to compare with.
            snapshot = snapshot | self.context.evaluator.scores(self.model, "train")
        Dense.end_stage(self, index, snapshot)
