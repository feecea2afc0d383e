"""`prune`, `quantize`, `compress` and `run`, which resolve and run jobs as the commands do."""

import os
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from models.quantized.model import is_quantized
from models.structure.layers import prunable
from runners.api.process import borrowed_process
from runners.api.result import Result, confirm_own_weights, confirm_scores
from runners.dispatch import run_job
from runners.earlier_runs import has_former_loss
from runners.resolve import plugins
from runners.resolve.jobs import Job, resolve_job
from runners.resolve.known_settings import read_config, refuse_unknown, strategy_named
from runners.resolve.own_data import OwnData
from runners.resolve.sources import LiveSource
from runners.resolve.tasks import prepare_job
from runners.resolve.teachers import live_teacher
from runners.resolve.texts import with_tokenized_texts, with_validation_texts
from strategies.pruning.masks import included_weights
from strategies.pruning.options import IMPSettings, layers_of
from strategies.pruning.recipes import recipe_for_call, suits_lean
from strategies.settings import RunSettings
from strategies.tasks.base import Loss, Metric
from utilities.calls import unwrapped
from utilities.data.catalog import OWN
from utilities.devices import select_device
from utilities.errors import InputError
from utilities.modes import eagerly
from utilities.settings.reading import normalise
from utilities.store import MemoryStore
from utilities.terminal.output import are_notices_shown, is_in_notebook

Live = tuple[nn.Module, OwnData]  # the model and the data that were passed to a function

# The arguments `model` and `data` take the place of these.
NAMING_MODEL_OR_DATA = ("arch", "checkpoint", "use_pretrained", "pretrained", "dataset", "data_dir")


def prune(
    model: nn.Module,
    data: Any,
    *,
    validation: Any = None,
    test: Any = None,
    loss: Loss | None = None,
    metric: Metric | None = None,
    tokenizer: Any = None,
    strategy: str | type = "IMP",
    **settings: Any,
) -> Result:
    """Prune a copy of a model, and train it on your data.

    Args:
        model: Any module. It is left as it is.
        data: The training data: a DataLoader, a Dataset, tensors, or batches that can be iterated
            again. A batch is a tensor, a tuple `(inputs, targets)`, or a dict of keywords.
            A text model also takes a list of strings, of pairs of strings, or of (string, label).
        validation: Data of the same kind, to measure on and to choose a rate by.
        test: Data of the same kind, which is only measured.
        loss: A function `(model, batch) -> Tensor` that gives the batch's mean loss. By default
            it is the `.loss` of the model's output if there is one, and else cross-entropy.
        metric: A function `model -> float`, higher being better. It is reported as `metric`.
        tokenizer: The Hugging Face tokenizer for data of strings. A SentenceTransformer has one.
        strategy: IMP prunes the trained model and retrains it, by default with `recipe="fast"`,
            or with `"lean"` for a small convolutional model with much data.
            OneShot only prunes. The others, such as GMP, start from its weights and train for
            `n_epochs`.
        **settings: Any flag of that strategy by its name, such as `goal_sparsity=0.9`,
            `n_epochs_per_phase=2` or `pattern="channel"`. `criterion` may be a function, as
            `register_criterion` describes it. With `out_dir`, the call is a stored run
            that resumes; without it, nothing is written. `verbose=False` prints nothing.

    Returns:
        The pruned model with its masks and metrics.

    Raises:
        InputError: The settings, the model or the data do not fit. The message says why.

    Example:
        result = prunelab.prune(model, train_loader, validation=val_loader, goal_sparsity=0.9)
        result.model(images)
    """
    if str(getattr(strategy, "__name__", strategy)).strip().upper() == "PTQ":
        raise InputError("PTQ prunes nothing. Call prunelab.quantize.")
    own = OwnData(data, validation, test, loss, metric)
    return _call(settings | {"strategy": strategy}, (model, own), tokenizer)


def quantize(
    model: nn.Module,
    data: Any,
    *,
    validation: Any = None,
    test: Any = None,
    loss: Loss | None = None,
    metric: Metric | None = None,
    tokenizer: Any = None,
    **settings: Any,
) -> Result:
    """Quantize a copy of a trained model. Its zeros stay zero.

    Args:
        model: Any module with float32 weights. It is left as it is.
        data: The inputs to calibrate on, in any form that `prune` takes. They need no labels.
        validation: Data to measure on, as for `prune`; so are `test`, `loss`, `metric` and
            `tokenizer`.
        **settings: Any flag of `--strategy PTQ`, such as `weight_bits=4`, and those of `prune`.
            `pipeline="dynamic"` traces nothing, and suits transformers. It is the default for a
            model that takes tokens or several inputs, or that torch.fx cannot trace.

    Returns:
        The quantized model with its metrics. The dynamic pipeline keeps your class, and the others
        give a traced graph.

    Example:
        result = prunelab.quantize(model, images, weight_bits=4)
        result.export("small.onnx")
    """
    if strategy_named({"strategy": settings.pop("strategy", "PTQ")}) != "PTQ":
        raise InputError("prunelab.quantize runs PTQ. Leave strategy out, or call prunelab.prune.")
    own = OwnData(data, validation, test, loss, metric)
    return _call(settings | {"strategy": "PTQ"}, (model, own), tokenizer)


def compress(
    model: nn.Module,
    data: Any,
    *,
    validation: Any = None,
    test: Any = None,
    loss: Loss | None = None,
    metric: Metric | None = None,
    tokenizer: Any = None,
    **settings: Any,
) -> Result:
    """Search for the fastest or the smallest copy of a model that loses at most a stated amount.

    Args:
        model: Any module. It is left as it is.
        data: The training data, in any form that `prune` takes. It needs no labels.
        validation: The data that tests the finalists against the bound, and that the model has not
            been trained on. Without labels, what is bounded is the share of answers that change,
            or for an embedding model 100 * (1 - the mean cosine to the source's vectors).
            If it is missing, it is split off a list of strings.
        test: Data of the same kind, on which only the winner is scored, once.
        loss: A function `(model, batch) -> Tensor` to retrain with, as for `prune`.
        metric: A function `model -> float`, higher being better, in place of the accuracy.
        tokenizer: The Hugging Face tokenizer for data of strings. A SentenceTransformer has one.
        **settings: The flags of the command `compress`, such as `max_drop=1.0`, `goal="latency"`,
            `time_budget="30m"` or `target_speedup=3`. With `output="small.onnx"`, that file always
            holds the best candidate that has passed. With `out_dir`, the call resumes. `force=True`
            replaces an output that something else has written. `verbose=False`
            prints nothing.

    Returns:
        The winner, or a copy of the model if nothing was better. `metrics["compression"]` has the
        figures before and after, and every candidate.

    Raises:
        InputError: The settings, the model or the data do not fit. The message says why.

    Example:
        result = prunelab.compress(
            model, train_loader, validation=val_loader, max_drop=1.0, output="small.onnx"
        )
        print(result.metrics["compression"]["speedup"])
    """
    own = OwnData(data, validation, test, loss, metric)
    return _call(settings, (model, own), tokenizer, _search)


def run(**settings: Any) -> Result:
    """Do what `python main.py` does with these flags.

    Args:
        **settings: The flags by their names, `config` and `force` among them. Without `out_dir`,
            no run is written or looked for. `verbose=False` prints nothing.

    Example:
        result = prunelab.run(dataset="cifar10", strategy="IMP", preset="quick")
        result.metrics["final"]["test"]["accuracy"]
    """
    return _call(settings)


def _train(given: dict[str, Any], live: Live | None, force: bool) -> Result:
    refuse_unknown(given, "the call")
    return finished(job_for(given, live), force)


def _search(given: dict[str, Any], live: Live | None, force: bool) -> Result:
    from runners.compress.search import compressed  # which makes its runs through this module
    from runners.compress.settings import divided

    settings, flags = divided(given)
    if live and settings.holdout is None:
        live = live[0], with_validation_texts(live[1])
    return compressed(settings, flags, live, time.monotonic(), force)


def _call(
    keywords: dict[str, Any],
    live: Live | None = None,
    tokenizer: Any = None,
    work: Callable[..., Result] = _train,
) -> Result:
    with borrowed_process(keywords.pop("verbose", True)):
        force, given = keywords.pop("force", False), _as_flags(keywords)
        if live:
            live = live[0], with_tokenized_texts(live[1], _checked(live[0]), tokenizer)
        result = work(read_config(given.pop("config", None)) | given, live, force).with_own_stock()
        if are_notices_shown() and not is_in_notebook():  # which shows the returned value itself
            print(result, file=sys.stderr, flush=True)
        return result


def _as_flags(settings: dict[str, Any]) -> dict[str, Any]:
    """Load the plugins that a call needs, and return its keywords as the flags would give them."""
    if isinstance(settings.get("optimizer"), torch.optim.Optimizer):
        raise InputError(
            'optimizer takes a name, such as "adamw", since prunelab trains a copy of the model. '
            "To keep your own optimizer and loop, use prunelab.Pruner."
        )
    plain = {
        key: os.fspath(value) if isinstance(value, os.PathLike) else value
        for key, value in plugins.for_call(settings).items()
    }
    plain |= {"device": str(plain["device"])} if plain.get("device") else {}
    return normalise(plain, "the call")


def job_for(given: dict[str, Any], live: Live | None = None) -> Job:
    """Resolve a call's job, whose run is kept in memory unless it has an `out_dir`."""
    job = _live_job(dict(given), *live) if live else resolve_job(given)
    if job.settings.machine.threads is None:  # the caller may have chosen a count for the process
        job = job.updated({"threads": torch.get_num_threads()})
    if given.get("out_dir") is not None:
        return job
    if job.settings.tracking.tensorboard or job.settings.tracking.wandb_mode != "disabled":
        raise InputError("A tracker mirrors a stored run. Give an out_dir.")
    return job.kept_in(MemoryStore())


def finished(job: Job, force: bool = False) -> Result:
    """Run the job, and check the model that it gives against the run's record."""
    with nullcontext() if job.settings.update.compile else eagerly():
        task, live = prepare_job(job), job.source if isinstance(job.source, LiveSource) else None
        if live:  # before the run too, so that a refusal costs no training
            task.check(copy := live.model(task), job.settings, trains=False)
            layers = layers_of(job.settings)
            pruned = included_weights(copy, layers.exclude) if layers and prunable(copy) else {}
            confirm_own_weights(copy, live.original, task, pruned)
            del copy
        metrics = run_job(job, force, task=task)
        result = Result.of(job.store.run_of(metrics), metrics, task, live)
        if live:
            model = result.model.to(task.device)
            confirm_own_weights(model, live.original, task, pruned)
            if not has_former_loss(result.run):
                confirm_scores(model, metrics["final"], task.evaluator(job.settings))
            model.to(live.device)
        return result


def _live_job(given: dict[str, Any], model: nn.Module, own: OwnData) -> Job:
    for key in (key for key in NAMING_MODEL_OR_DATA if given.get(key) is not None):
        raise InputError(f"The model and the data are arguments here. Leave {key} out.")
    recipe = {"recipe": recipe_for_call(given)} if strategy_named(given) in ("IMP", "BIMP") else {}
    source = LiveSource(_checked(model))
    device = given.get("device") or (str(source.device) if source.device.type == "cuda" else "cpu")
    if isinstance(teacher := given.get("teacher"), nn.Module):
        given["teacher"] = LiveSource(teacher := _checked(teacher)).name
    given |= {"arch": source.name, "dataset": OWN, "device": device}
    job = resolve_job(given | recipe, source, own)
    if _suits_lean(given, job.settings, source.original, own):
        lean = resolve_job(given | {"recipe": "lean"}, source, own)
        job = replace(lean, former_settings=job.settings)
    if isinstance(teacher, nn.Module):
        return replace(job, teacher=live_teacher(teacher, select_device(device)))
    return job


def _suits_lean(
    given: dict[str, Any], settings: RunSettings, model: nn.Module, own: OwnData
) -> bool:
    if not (isinstance(settings, IMPSettings) and settings.recipe == "fast" and not own.loss):
        return False
    n_epochs = sum(settings.phase_epochs()) * settings.retrain_epoch_share
    n_samples = len(own.training_split)
    return any(isinstance(layer, nn.BatchNorm2d) for layer in model.modules()) and suits_lean(
        given,
        settings.goal_sparsity,
        sum(parameter.numel() for parameter in model.parameters()),
        n_samples * min(n_epochs, 1),
        n_samples * n_epochs / settings.data.batch_size,
    )


def _checked(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise InputError(f"The model is of type {type(model).__name__}, not a torch.nn.Module.")
    model = unwrapped(model)
    if isinstance(model, torch.jit.ScriptModule):
        raise InputError("This model is TorchScript. Pass the module that it was made from.")
    if is_quantized(model):
        raise InputError("This model is quantized. Pass the float model that it was made from.")
    if next(model.parameters(), None) is None:
        raise InputError(f"{type(model).__name__} has no parameters.")
    return model
