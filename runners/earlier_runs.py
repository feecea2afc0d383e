"""What the runs need that earlier versions of prunelab have stored.

Every such run still opens, resumes, and is found by the command that made it. Nothing here concerns
a new run, apart from the version of the layer table that it records.

The stored run ...                            Today's code ...                See
is named by its settings as they were typed   looks under that name too       SPELLINGS
had a default that has changed since          looks under that name too       Job.former_settings
took cross-entropy for the model's own loss   finds it if it has finished     former_loss
knew fewer kinds of layer                     resumes it without the others   as_it_began
was quantized without the repairs             warns                           warn_of_what_it_lacks
did not record `--class_folders`              infers it from the classes      had_class_folders
did not record its images                     refuses to split them anew      refuse_redrawn_splits

Three things have to stay with the code that reads them. `Run.provenance` fills in `kernels`.
`Quantization.version` says how a stored quantized model is traced. `Context.is_of_first_release`
keeps channel pruning to the layers that release 0.1 could narrow.
"""

from __future__ import annotations

import contextlib
import glob
import inspect
import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from models.description import ModelDescription
from models.structure.layers import (
    PRUNABLE_LAYERS,
    LayerWeight,
    holds_experts,
    layer_weights,
    prunable,
    select_parameters,
)
from runners.identity import other_budget, usual_spelling
from strategies.base import Context
from strategies.pruning.options import layers_of
from strategies.settings import RunSettings
from strategies.tasks.base import Task
from strategies.tasks.batch_roles import named_entry, usual_call
from strategies.tasks.own import OwnTask
from strategies.tasks.own_loss import cross_entropy, logits_of
from utilities import distributed
from utilities.data.batch import TARGET_KEYS, targets_of
from utilities.data.catalog import FOLDER
from utilities.data.loading import Data
from utilities.errors import InputError
from utilities.names import listing
from utilities.settings.common import LAYOUT_SETTINGS
from utilities.store import Run

if TYPE_CHECKING:
    from runners.base import Runner
    from runners.resolve.jobs import Job

logger = logging.getLogger("prunelab")

# A new run is named in the first spelling. Release 0.1 took the settings as they were typed.
SPELLINGS = (usual_spelling, other_budget, dict)
# By strategy: the values that restore what a command meant in release 0.1.
FORMER_DEFAULTS: dict[str, dict[str, Any]] = {"STR": {"steer_to": None}}
# The provenance says which version of the layer table a run began with. Version 1, of release 0.1,
# has only RELEASED_LAYERS. Version 2 has all but the stacks of experts.
LAYER_TABLE, LAYER_TABLE_VERSION = "layer_table", 3
RELEASED_LAYERS = (*PRUNABLE_LAYERS, nn.MultiheadAttention)


def under_any_former_name(build: Callable[[Job, Task], Runner], job: Job, task: Task) -> Runner:
    """Build the job's runner. If its run is new, prefer one that the same command made earlier."""
    runner = _under_either_defaults(build, job, task)
    if runner.run.started or not isinstance(task, OwnTask) or task.loss:
        return runner
    # The default loss's value is part of a run's name. An unfinished run is passed over, since it
    # cannot go on under another loss.
    if not any(map(has_former_loss, runner.store.runs(runner.identity.prefix))):
        return runner
    earlier = _under_either_defaults(build, job, replace(task, former_loss=former_loss))
    if not has_former_loss(earlier.run):
        return runner
    logger.warning(
        "The code that made %s took the plain cross-entropy of the outputs for the model's own "
        "loss, in any training and in its figures. --force makes another run beside it.",
        earlier.run.name,
    )
    return earlier


def _under_either_defaults(build: Callable[[Job, Task], Runner], job: Job, task: Task) -> Runner:
    runner = build(job, task)
    if job.former_settings is None or runner.run.started or not job.store.is_stored:
        return runner
    earlier = build(replace(job, settings=job.former_settings), task)
    # A later run of those settings was asked for by name, and so is not this command's.
    if not earlier.run.started or _layer_table_of(earlier.run) >= 3:
        return runner
    logger.warning(
        "This command made %s before a default of %s changed. With today's defaults, --force "
        "trains another run beside it.",
        earlier.run.name,
        job.settings.strategy,
    )
    return earlier


def has_former_loss(run: Run) -> bool:
    """Tell whether a run finished under the former default loss, which version 3 of the layer table
    ended.
    """
    with contextlib.suppress(InputError):  # a damaged run is left to the command that needs it
        return run.finished and _layer_table_of(run) < 3
    return False


def former_loss(model: nn.Module, content: Any) -> Tensor:
    """Compute the default loss as it was: only a `forward` that named the labels got them, and a
    loss in a tuple went unseen.
    """
    call, named = usual_call(model, content), inspect.signature(model.forward).parameters
    taken = {k: v for k, v in call.keywords.items() if k in named or k not in TARGET_KEYS}
    loss = named_entry(output := replace(call, keywords=taken)(model), "loss")
    return cross_entropy(logits_of(output), targets_of(content)) if loss is None else loss


def knows_all_layers(run: Run) -> bool:
    """Tell whether the run could narrow the layers that a new one can."""
    return _layer_table_of(run) > 1


def as_it_began(
    run: Run, settings: RunSettings, context: Context
) -> tuple[RunSettings, Context] | None:
    """Return the settings and the context with which an unfinished run goes on, or None if today's
    suit it. Its checkpoint has gates and parameter groups only for the layers that it knew.
    """
    version = distributed.on_main(lambda: _layer_table_of(run))
    if version >= LAYER_TABLE_VERSION:
        return None
    context, began_with = replace(context, is_of_first_release=version == 1), settings
    if unknown := _unknown_weights(context.model, version):
        began_with = _sparing(unknown, settings, context)
    is_changed = began_with != settings or getattr(settings, "pattern", "") == "channel"
    return (began_with, context) if is_changed else None


def warn_of_what_it_lacks(run: Run, settings: RunSettings, model: nn.Module) -> None:
    """Say what a finished run has not done that a new one would."""
    version = _layer_table_of(run)
    if version < LAYER_TABLE_VERSION and layers_of(settings):
        weights = _unknown_weights(model, version)
        if unknown := [weight.name for weight in weights if not weight.form.obstacle]:
            logger.warning(
                "The code that made it could not prune %s, and its sparsity leaves them out. "
                "--force trains it anew, with them.",
                listing(unknown),
            )
    # The repairs came with version 3 of `Quantization`.
    plan = run.description()["quantization"] if getattr(settings, "repair", 0) else None
    if plan and plan["placement"] != "dynamic" and plan.get("version", 1) < 3:
        from strategies.quantization.repair import PREDATES_REPAIRS

        logger.warning(PREDATES_REPAIRS)


def had_class_folders(directory: str, model: ModelDescription, given: Mapping[str, Any]) -> bool:
    """Infer `--class_folders` for a run on a folder whose record lacks that flag."""
    has_other_layout = any(given.get(key) for key in LAYOUT_SETTINGS if key != "class_map")
    return not has_other_layout and all(
        Path(directory, name).is_dir() for name in model.class_names
    )


def refuse_redrawn_splits(runs: Iterable[Run], data: Data) -> None:
    """Refuse to split a changed folder anew for a model from runs that did not record its images.

    Another folder than a run's own is other data on purpose.
    """
    for run in runs:
        place = run.data_dir() if run.config()["dataset"] == FOLDER else None
        is_its_folder = place and data.directory and data.directory.samefile(place)
        if is_its_folder and run.provenance()["data"]["fingerprint"] != data.fingerprint:
            raise InputError(
                f"The data in {place} is not what {run.name} was trained on, and that run has no "
                "record of its images, so the splits that are made now may hold its training "
                "images. Train the source again on this folder, restore the folder, or split it "
                "yourself, with only new images in val/ and test/."
            )


def _layer_table_of(run: Run) -> int:
    return int(run.provenance().get(LAYER_TABLE, 1))


def _unknown_weights(model: nn.Module, version: int) -> list[LayerWeight]:
    weights = [w for w in layer_weights(model).values() if version == 1 or holds_experts(w.layer)]
    return [w for w in weights if not (w.is_plain and isinstance(w.layer, RELEASED_LAYERS))]


def _sparing(unknown: list[LayerWeight], settings: RunSettings, context: Context) -> RunSettings:
    """Take these weights out of the settings' selectors, and note them as spared in the context."""
    model, parameters = context.model, {p for w in unknown for p in w.form.parameters()}
    for weight in unknown:
        if not isinstance(weight.layer, RELEASED_LAYERS):
            parameters.update(weight.layer.parameters(recurse=False))

    def spelt_out(selector: str) -> list[str]:
        if selector.lower() not in ("weights", "biases"):
            return [selector]
        chosen = select_parameters(model, [selector], selector) - parameters
        return [glob.escape(name) for name, p in model.named_parameters() if p in chosen]

    update: dict[str, Any] = {
        name: tuple(part for selector in selectors for part in spelt_out(selector))
        for name in ("no_decay", "trainable", "frozen")
        if (selectors := getattr(settings, name))
    }
    if factors := settings.optimization.rate_multipliers:
        update["rate_multipliers"] = {n: f for s, f in factors.items() for n in spelt_out(s)}
    layers = layers_of(settings)
    if layers and (spared := [w for w in unknown if w.key in prunable(model)]):
        update["exclude"] = (*(layers.exclude or ()), *(glob.escape(w.key) for w in spared))
        context.spared.update({w.key: "unknown to the code that began this run" for w in spared})
        logger.warning(
            "The code that began it could not prune %s, so it goes on without. --force trains it "
            "anew, with them.",
            listing([w.name for w in spared]),
        )
    return settings.model_copy(update=update)
