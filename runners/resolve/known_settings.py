"""The settings of all strategies, and the mistakes in them that show without importing torch."""

from collections.abc import Mapping
from typing import Any

from pydantic.fields import FieldInfo

from strategies.registry import STRATEGIES, settings_class
from strategies.settings import PretrainedSettings, RunSettings
from utilities.data.catalog import DATASETS
from utilities.errors import InputError
from utilities.files import expanded_path
from utilities.names import canonical, suggestion
from utilities.settings.reading import normalise, read_yaml
from utilities.store import CONFIG, Run

NO_DATASET = f"--dataset is required. Choose from: {', '.join(DATASETS)}."

# What other tools call our settings, where the spelling would lead to no suggestion.
ELSEWHERE_CALLED = {
    "lr": "learning_rate, or for a retraining retrain_schedule_init",
    "epochs": "n_epochs, or for a retraining n_epochs_per_phase",
    "amount": "goal_sparsity",
    "val_loader": "validation",
    "test_loader": "test",
    "loss_fn": "loss",
}


def settings_by_group() -> dict[str, dict[str, FieldInfo]]:
    """List every setting once, under its subject or under the strategies that take it."""
    groups: dict[str, dict[str, FieldInfo]] = {}
    for name, field in all_settings().items():
        users = strategies_using(name)
        shared = group_title(name)
        title = shared if len(users) == len(STRATEGIES) else f"only for {', '.join(users)}"
        groups.setdefault(title, {})[name] = field
    return groups


def group_title(name: str) -> str:
    groups = RunSettings.groups.values()
    return next((group.title for group in groups if name in group.model_fields), RunSettings.title)


def all_settings() -> dict[str, FieldInfo]:
    meaning = f"The method: {', '.join(STRATEGIES)}."
    fields = {"strategy": FieldInfo(default="Dense", description=meaning)}
    for strategy in STRATEGIES:
        for name, field in settings_class(strategy).model_fields.items():
            fields.setdefault(name, field)
    return fields


def read_config(path: str | None) -> dict[str, Any]:
    if path is None or path == "None":
        return {}
    file = expanded_path(path)
    values = normalise(read_yaml(file), path)
    if file.name == CONFIG and (run := Run(file.parent)).started:  # whose store may have moved
        values |= {"out_dir": str(run.store_path), "data_dir": run.data_dir()}
    refuse_unknown(values, path)
    return values


def refuse_unknown(values: Mapping[str, Any], origin: str) -> None:
    for key in values:
        if key != "strategy" and not strategies_using(key):
            usual = ELSEWHERE_CALLED.get(key)
            hint = f" Here that is {usual}." if usual else suggestion(key, all_settings())
            raise InputError(f"Unknown setting {key!r} in {origin}.{hint}")


def strategies_using(key: str) -> list[str]:
    return [name for name in STRATEGIES if key in settings_class(name).model_fields]


def refuse_unused(given: Mapping[str, Any], *strategies: str) -> None:
    refuse_unknown(given, "the settings")
    for key, value in given.items():
        if value is not None and not set(strategies) & set(strategies_using(key)):
            raise InputError(
                f"--strategy {strategies[0]} does not use --{key}; it belongs to "
                f"{', '.join(strategies_using(key))}. Leave it out, or choose such a --strategy."
            )


def strategy_named(given: Mapping[str, Any]) -> str:
    return canonical(given.get("strategy") or "Dense", STRATEGIES, "strategy")


def refuse_plain_mistakes(given: Mapping[str, Any]) -> None:
    """Refuse what `resolve_job` would refuse, whatever the source and the data are."""
    name = strategy_named(given)
    cls, users = settings_class(name), [name]
    if issubclass(cls, PretrainedSettings) and given.get("checkpoint") is None:
        wanted = given.get("use_pretrained") or "Dense"
        users.append(canonical(wanted, STRATEGIES, "--use_pretrained strategy"))
    refuse_unused(given, *users)
    if given.get("dataset") is None and given.get("checkpoint") is None:
        raise InputError(NO_DATASET)
    cls.parsed(given)
