"""Checks of what a plugin registers. No function here imports by a statement, which could find a
package of the user's with the same name while a plugin loads.
"""

import inspect
import re
from typing import Any

from models.loading.user_file import wanted_arguments
from utilities.errors import InputError
from utilities.own_modules import resolve

CRITERION_ARGUMENTS = ("model", "weights", "batches", "loss", "example")
# The commands' own flags, which a strategy's setting cannot be called.
COMMAND_FLAGS = (
    *("help", "config", "force", "json", "verbose", "run_id", "tolerance", "max_trials", "aim"),
    *("grid", "jobs", "executor", "slurm", "report", "select", "retrain_stale", "dry_run"),
)


def check_addition(setting: str, name: str, value: Any) -> None:
    """`setting` is the one that `name` is to become a value of."""
    if not re.fullmatch(r"[A-Za-z][\w-]*", str(name), re.ASCII) or name.lower() == "none":
        raise InputError(
            f"{name!r} cannot name a {setting}. Pass a name of letters, digits, _ and -, as in "
            f'register_{setting}(..., name="mine").'
        )
    if not callable(value):
        raise InputError(f"The {setting} {name} is of type {type(value).__name__}, not a function.")
    if setting != "strategy":
        offered = CRITERION_ARGUMENTS if setting == "criterion" else ("data_dir", "batch_size")
        wanted_arguments(value, dict.fromkeys(offered), f"The {setting} {name}")
        return
    if not (inspect.isclass(value) and issubclass(value, resolve("strategies.base:Strategy"))):
        raise InputError(f"{name} has to be a subclass of prunelab.strategies.base.Strategy.")
    if inspect.isabstract(value) or not hasattr(value, "settings_class"):
        raise InputError(f"The strategy {name} needs a settings_class and a method `stage`.")
    strategy: Any = value
    for key, field in strategy.settings_class.model_fields.items():
        if "role" not in (field.json_schema_extra or ()):
            raise InputError(
                f'Declare {name}\'s {key} as prunelab.setting("Its meaning.", DEFAULT).'
            )
        if key in COMMAND_FLAGS or key != key.lower():
            raise InputError(
                f"{name} cannot have the setting {key}. Choose a name in lower case that is no "
                "flag of a command."
            )
