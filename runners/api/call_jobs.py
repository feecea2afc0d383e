"""From the keywords of a call to a job, and from that job to a `Result`."""

import os
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from models.quantized.model import QuantizedModel
from models.structure.layers import prunable
from runners.api.dispatch import prepare_job, run_job
from runners.api.handover import confirm_own_weights, confirm_scores, confirm_zeros
from runners.api.result import Result
from runners.earlier_runs import has_former_loss
from runners.resolve.jobs import Job, resolve_job
from runners.resolve.known_settings import read_config, refuse_unknown, strategy_named
from runners.resolve.own_data import OwnData
from runners.resolve.plugin_requests import for_call
from runners.resolve.sources import LiveSource
from runners.resolve.stored_sources import RunSource
from strategies.pruning.masks import included_weights
from strategies.pruning.options import layers_of
from strategies.pruning.own_loop.zeros import unwrapped
from strategies.pruning.recipes import recipe_for_call
from utilities.data.catalog import OWN
from utilities.errors import InputError
from utilities.modes import eagerly
from utilities.seeding import CPU
from utilities.settings.flags import normalise
from utilities.store.memory import MemoryStore

# The arguments `model` and `data` take the place of these.
NAMING_MODEL_OR_DATA = ("arch", "checkpoint", "use_pretrained", "pretrained", "dataset", "data_dir")


def given_in(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings of a run, over those of a `config` file."""
    given = plain_keywords(settings)
    from_file = read_config(given.pop("config", None))
    refuse_unknown(given, "the call")
    return from_file | given


def plain_keywords(settings: dict[str, Any]) -> dict[str, Any]:
    """The keywords as the flags would be."""
    if isinstance(settings.get("optimizer"), torch.optim.Optimizer):
        raise InputError(
            'optimizer takes a name, such as "adamw", since prunelab trains a copy of the model. '
            "To keep your own optimizer and loop, use prunelab.Pruner."
        )
    plain = {
        key: os.fspath(value) if isinstance(value, os.PathLike) else value
        for key, value in for_call(settings).items()
    }
    plain |= {"device": str(plain["device"])} if plain.get("device") else {}
    return normalise(plain, "the call")


def job_for(given: dict[str, Any], live: tuple[nn.Module, OwnData] | None = None) -> Job:
    """`live` has the model and data that were passed. Without an `out_dir`, nothing is stored."""
    job = _live_job(dict(given), *live) if live else resolve_job(given)
    if job.settings.machine.threads is None:  # the caller may have chosen a count for the process
        job = job.updated({"threads": torch.get_num_threads()})
    if given.get("out_dir") is not None:
        return job
    if job.settings.tracking.tensorboard or job.settings.tracking.wandb_mode != "disabled":
        raise InputError("A tracker mirrors a stored run. Give an out_dir.")
    return job.kept_in(MemoryStore())


def finished(job: Job, force: bool = False) -> Result:
    """The model comes back in evaluation mode, on its source's device if that was passed in, and
    else on the CPU.
    """
    with nullcontext() if job.settings.update.compile else eagerly():
        return _checked_result(job, force)


def _checked_result(job: Job, force: bool) -> Result:
    live = job.source if isinstance(job.source, LiveSource) else None
    task = prepare_job(job)
    if live:  # before the run too, so that a refusal costs no training
        task.check(copy := live.model(task), job.settings, trains=False)
        layers = layers_of(job.settings)
        pruned = included_weights(copy, layers.exclude) if layers and prunable(copy) else {}
        confirm_own_weights(copy, live.original, task, pruned)
        del copy
    metrics = run_job(job, force, task=task)
    record = RunSource(job.store.holding(metrics))
    # Loaded from the record, the model is the same whether it was trained now or found.
    model = record.load(record.described(), task.device, live.copy() if live else None)
    model.eval()
    if live:
        confirm_own_weights(model, live.original, task, pruned)
    if live and not has_former_loss(record.run):
        confirm_scores(model, metrics["final"], task.evaluator(job.settings))
    inputs, stock = task.model_inputs(model), live.copy().cpu() if live else None
    model = model.to(device := live.device if live else CPU)
    # The masks come from their file in an order that changes from one reading to the next.
    stored, places = record.run.masks(), {key: n for n, key in enumerate(model.state_dict())}
    keys = sorted(stored, key=lambda key: (places.get(key, len(places)), key))
    masks = {key: stored[key].to(device) for key in keys}
    confirm_zeros(model, masks, metrics["final"])
    return Result(model, masks, metrics, record.run, inputs, stock)


def _live_job(given: dict[str, Any], model: nn.Module, own: OwnData) -> Job:
    for key in (key for key in NAMING_MODEL_OR_DATA if given.get(key) is not None):
        raise InputError(f"The model and the data are arguments here. Leave {key} out.")
    if strategy_named(given) in ("IMP", "BIMP"):
        given["recipe"] = recipe_for_call(given)
    source = LiveSource(_checked(model))
    device = given.get("device") or (str(source.device) if source.device.type == "cuda" else "cpu")
    return resolve_job(given | {"arch": source.name, "dataset": OWN, "device": device}, source, own)


def _checked(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise InputError(f"The model is of type {type(model).__name__}, not a torch.nn.Module.")
    model = unwrapped(model)
    if isinstance(model, torch.jit.ScriptModule):
        raise InputError("This model is TorchScript. Pass the module that it was made from.")
    if isinstance(model, QuantizedModel):
        raise InputError("This model is quantized. Pass the float model that it was made from.")
    if next(model.parameters(), None) is None:
        raise InputError(f"{type(model).__name__} has no parameters.")
    return model
