"""From what the user gave to one checked job. Nothing is trained or written here."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from models.registry import LIVE
from runners.earlier_runs import FORMER_DEFAULTS
from runners.resolve import plugins
from runners.resolve.known_settings import refuse_unused, strategy_named
from runners.resolve.own_data import OwnData
from runners.resolve.precedence import fits_hub_head, resolve_settings, stated_values
from runners.resolve.sources import Hub, Source
from runners.resolve.stored_sources import named_source, source_at
from strategies.base import PlannedStage, Strategy
from strategies.registry import STRATEGIES, settings_class
from strategies.settings import RETRAINING_ONLY, PretrainedSettings, RunSettings, ScratchSettings
from strategies.tasks.base import Task
from utilities.data.catalog import info_of
from utilities.errors import InputError
from utilities.names import canonical
from utilities.settings.common import ScheduleSettings
from utilities.settings.fields import Role, traits
from utilities.store import Store

if TYPE_CHECKING:
    from runners.resolve.teachers import NamedTeacher


@dataclass(frozen=True)
class Job:
    """A job holds checked settings, and either the model to start from or the job that makes it."""

    settings: RunSettings
    source: Source | None = None
    source_job: "Job | None" = None  # it is run unless the store has its model
    own_data: OwnData | None = None  # what was passed to a function
    own_store: Store | None = None  # in place of the one in `out_dir`
    teacher: "NamedTeacher | None" = None  # in place of loading the one that the settings name
    timings: Mapping[str, Any] = field(default_factory=dict)  # recorded ones, to use again
    former_settings: RunSettings | None = None  # what the command meant in an earlier release
    # These come from `Strategy.fallback`. They are no part of the run that the job names.
    fallback: Mapping[str, Any] = field(default_factory=dict, compare=False)
    repeats_first_release: bool = False  # whether it verifies a run of release 0.1

    @property
    def strategy(self) -> type[Strategy[Any]]:
        return STRATEGIES[self.settings.strategy]

    @property
    def store(self) -> Store:
        return self.own_store or Store(self.settings.machine.out_dir)

    @property
    def trained_source(self) -> Source | None:
        """A strategy that trains from scratch takes a live model only as its initialisation."""
        return self.source if isinstance(self.settings, PretrainedSettings) else None

    def updated(self, values: Mapping[str, Any]) -> "Job":
        """Change these values, without validating them, in the job and in its source's job."""
        return replace(
            self,
            settings=self.settings.model_copy(update=values),
            source_job=self.source_job and self.source_job.updated(values),
            former_settings=self.former_settings and self.former_settings.model_copy(update=values),
        )

    def kept_in(self, store: Store) -> "Job":
        source_job = self.source_job and self.source_job.kept_in(store)
        return replace(self, source_job=source_job, own_store=store)

    def config(self) -> dict[str, Any]:
        """Return the settings as `--config` reads them, with those that only the source has."""
        own = self.settings.model_dump(mode="json")
        source = self.source_job.config() if self.source_job else {}
        own.pop("recipe", None)  # its settings are there, and a later version's may be others
        own["plugin"] = plugins.used_by(own) or None  # of those that are loaded
        leading = {key: own[key] for key in ("strategy", "dataset", "arch", "seed")}
        return leading | own | {key: value for key, value in source.items() if key not in own}


def resolve_job(
    given: Mapping[str, Any], live: Source | None = None, own_data: OwnData | None = None
) -> Job:
    """Check what was given, and fill in the rest. `live` and `own_data` are the model and the data
    that were passed to a function.
    """
    name = strategy_named(given)
    strategy, out_dir = STRATEGIES[name], given.get("out_dir")
    cls = strategy.settings_class
    given = {k: v for k, v in given.items() if v is not None or k not in strategy.inherited_if_none}
    given["strategy"] = name
    if (teacher := given.get("teacher")) is not None and not str(teacher).startswith(LIVE):
        given["teacher"] = source_at(str(teacher), out_dir).reference(out_dir)
    trained, fallback = None, strategy.fallback(stated_values(cls, given))
    if issubclass(cls, PretrainedSettings):
        trained = live or _existing_source(strategy, given)
        if not (trained or strategy.starts_untrained(stated_values(cls, given))):
            return replace(_with_source_job(strategy, given), fallback=fallback)
    refuse_unused(given, name)
    if trained:
        given |= {"checkpoint": trained.reference(out_dir), "use_pretrained": None}
    settings = resolve_settings(cls, given, trained, own_data)
    job = Job(settings, trained or live, own_data=own_data, fallback=fallback)
    if name in FORMER_DEFAULTS and not job.source:
        former = resolve_settings(cls, FORMER_DEFAULTS[name] | given)
        return job if former == job.settings else replace(job, former_settings=former)
    return job


def _existing_source(strategy: type[Strategy[Any]], given: Mapping[str, Any]) -> Source | None:
    """Return the source that --checkpoint or --pretrained names."""
    wanted = given.get("use_pretrained")
    if (source := named_source(given)) is None:
        values = stated_values(strategy.settings_class, given)
        is_hub = values.get("arch") and values.get("pretrained")
        if not is_hub or wanted or strategy.starts_untrained(values):
            return None
        # A hub's model with another head is fine-tuned first, by a job of its own.
        return Hub(values["arch"]) if strategy.takes_any_backbone or fits_hub_head(values) else None
    # `use_pretrained` only guides a search, so beside --checkpoint it may not claim otherwise.
    name = wanted and canonical(wanted, STRATEGIES, "--use_pretrained strategy")
    if name and source.made_by() not in (None, name):
        raise InputError(
            f"--use_pretrained {name} contradicts --checkpoint, a run of {source.made_by()}. Give "
            "one of them."
        )
    if not strategy.takes_any_backbone:
        source.require_float_classifier(given["strategy"])
    return source


def _with_source_job(strategy: type[Strategy[Any]], given: Mapping[str, Any]) -> Job:
    makers = [name for name in STRATEGIES if issubclass(settings_class(name), ScratchSettings)]
    maker = given.get("use_pretrained") or "Dense"
    if maker != "Dense" and not strategy.takes_any_backbone:  # asking them imports them all
        makers = [name for name in makers if not STRATEGIES[name].makes_backbone]
    maker = canonical(maker, makers, "--use_pretrained strategy")
    refuse_unused(given, given["strategy"], maker)
    source_job = resolve_job(_given_to_source(strategy, maker, given))
    handed_on = source_job.settings.model_dump(
        include={*strategy.inherited, *ScheduleSettings.model_fields}
    )
    stated = {key: value for key, value in given.items() if value is not None}
    values = handed_on | stated | {"use_pretrained": maker}
    return Job(resolve_settings(strategy.settings_class, values), source_job=source_job)


def _given_to_source(
    user: type[Strategy[Any]], maker: str, given: Mapping[str, Any]
) -> dict[str, Any]:
    """Return what was given, apart from what concerns only the run that uses the source."""
    shared, own = RunSettings.model_fields, settings_class(maker).model_fields
    withheld = {*RETRAINING_ONLY, *(user.settings_class.model_fields.keys() - shared.keys())}
    # So one dense source serves every sparsity, whatever is measured of the runs that use it.
    withheld |= {key for key in shared if traits(own[key])["role"] is Role.METRICS}
    withheld -= {"exclude"}  # a source that pruned those layers could not give them back
    values = {key: value for key, value in given.items() if key in own and key not in withheld}
    stated = stated_values(user.settings_class, given)
    if "arch" not in stated and "dataset" in stated:
        dataset = info_of(stated["dataset"]).name
        values["arch"] = user.default_arch(dataset, stated.get("preset", "full"))
    return {**values, **user.source_needs(stated), "strategy": maker}


def stages_of(settings: RunSettings) -> list[PlannedStage]:
    return STRATEGIES[settings.strategy].plan(settings)


def total_epochs(settings: RunSettings) -> int:
    return sum(stage.n_epochs for stage in stages_of(settings))


def total_steps(settings: RunSettings, task: Task) -> int:
    def steps_per_epoch(stage: PlannedStage) -> int:
        size, share = stage.batch_size, STRATEGIES[settings.strategy].epoch_share(settings, stage)
        whole = math.ceil(len(task.data.train) / size) if size else task.steps_per_epoch
        return max(1, round(share * whole))

    return sum(s.n_steps or s.n_epochs * steps_per_epoch(s) for s in stages_of(settings))
