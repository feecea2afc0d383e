"""Settings come in groups, and are flat from outside."""

import pytest

from runners.resolve.jobs import resolve_job
from strategies.pruning.rivals.masked import DPF
from strategies.pruning.rivals.settings import GradualSettings
from utilities.settings.fields import setting


def test_grouped_settings_are_flat_from_outside():
    settings = resolve_job({"dataset": "digits", "strategy": "DPF", "exclude": "fc"}).settings
    changed = settings.model_copy(update={"batch_size": 7, "seed": 3})
    assert (changed.batch_size, changed.data.batch_size, changed.forward_size) == (7, 7, 7)
    assert changed.model_dump(include={"exclude", "seed"}) == {"exclude": ("fc",), "seed": 3}
    assert DPF.settings_class(**settings.model_dump()) == settings != changed
    with pytest.raises(AttributeError, match="batch_sise"):
        _ = settings.batch_sise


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
