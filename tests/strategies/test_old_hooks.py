"""Strategies and programs in the manner of release 0.1, whose settings classes had the hooks."""

from pathlib import Path
from typing import ClassVar

import pytest

from runners.dispatch import run_job
from runners.resolve.jobs import Job, resolve_job
from runners.resolve.tasks import prepare
from strategies.base import Context
from strategies.planning import PlannedStage
from strategies.pruning.reweighted import ReweightedTraining
from strategies.pruning.rivals.masked import DPF
from strategies.pruning.rivals.settings import GradualSettings
from strategies.registry import STRATEGIES
from utilities.settings.fields import setting
from utilities.store.run import Run


class OldSettings(GradualSettings):
    knob: ClassVar[str] = "strength"
    strength: float | None = setting("A test's setting.", None)

    @classmethod
    def defaults(cls, preset, n_epochs, values):
        own = {"strength": cls.typed(values, "momentum", None) * n_epochs}
        return super().defaults(preset, n_epochs, values) | own

    def plan(self):
        return [super().plan()[0]._replace(note=f"at a strength of {self.strength}")]


class WithOwnHooks(ReweightedTraining):
    settings_class = OldSettings


class WithBuiltInSettings(ReweightedTraining):
    settings_class = GradualSettings


def settings_of(monkeypatch, strategy):
    monkeypatch.setitem(STRATEGIES.entries, "Old", strategy)
    given = {"dataset": "digits", "strategy": "Old", "n_epochs": 60, "momentum": "0.5"}
    return resolve_job(given).settings


def test_a_strategy_gets_the_hooks_of_its_own_settings_class(monkeypatch):
    settings = settings_of(monkeypatch, WithOwnHooks)
    assert (settings.strength, settings.pruning_interval, WithOwnHooks.knob) == (30, 3, "strength")
    assert WithOwnHooks.plan(settings) == [PlannedStage("training", 60, "at a strength of 30.0")]


def test_a_strategy_gets_the_hooks_that_built_in_settings_had(monkeypatch):
    assert settings_of(monkeypatch, WithBuiltInSettings).pruning_interval == 3


def test_settings_still_answer_for_their_strategy():
    settings = resolve_job({"dataset": "digits", "strategy": "BIMP", "n_epochs": 5}).settings
    assert [stage.n_epochs for stage in settings.plan()] == [2, 1, 1, 1]
    assert resolve_job({"dataset": "digits", "strategy": "CS"}).settings.knob == "penalty"


def test_grouped_settings_are_flat_from_outside():
    settings = resolve_job({"dataset": "digits", "strategy": "DPF", "exclude": "fc"}).settings
    changed = settings.model_copy(update={"batch_size": 7, "seed": 3})
    assert (changed.batch_size, changed.data.batch_size, changed.forward_size) == (7, 7, 7)
    assert changed.model_dump(include={"exclude", "seed"}) == {"exclude": ("fc",), "seed": 3}
    assert DPF.settings_class(**settings.model_dump()) == settings != changed
    with pytest.raises(AttributeError, match="batch_sise"):
        _ = settings.batch_sise


def test_a_context_still_takes_data():
    settings = resolve_job({"dataset": "digits"}).settings
    task = prepare(settings)
    context = Context(model=None, data=task.data, evaluator=task.evaluator(settings))
    assert context.data is context.task.data is task.data


def test_a_subclass_may_give_a_grouped_setting_another_default():
    class Smoothed(GradualSettings):
        label_smoothing: float = setting("A test's default.", 0.2)

    given = resolve_job({"dataset": "digits", "strategy": "DPF"}).settings.model_dump()
    del given["label_smoothing"]
    default, changed = Smoothed(**given), Smoothed(**given, label_smoothing=0.3)
    copied = default.model_copy(update={"label_smoothing": 0.4})
    for settings, value in ((default, 0.2), (changed, 0.3), (copied, 0.4)):
        assert settings.label_smoothing == settings.loss.label_smoothing == value
        assert settings.model_dump()["label_smoothing"] == value


def test_a_job_still_takes_a_run_as_its_source(cli):
    dense = cli.json("--dataset digits --n_epochs 1 --limit_train 32 --limit_test 10")
    job = resolve_job({"strategy": "IMP", "checkpoint": dense["run_dir"]})
    assert job.source.result()["weights_sha256"] == dense["weights_sha256"]
    result = run_job(Job(job.settings, Run(Path(dense["run_dir"]))))
    assert result["final"]["modular_sparsity"] == pytest.approx(0.9, abs=1e-4)
