"""`prune`, `quantize` and `run`. Each resolves a job and runs it, as the command line does."""

from typing import Any

from torch import nn

from runners.api.call_jobs import finished, given_in, job_for
from runners.api.process import borrowed_process
from runners.api.result import Result
from runners.report.summary import close_call
from runners.resolve.known_settings import strategy_named
from runners.resolve.own_data import OwnData
from strategies.tasks.base import Loss, Metric
from utilities.errors import InputError


def prune(
    model: nn.Module,
    data: Any,
    *,
    validation: Any = None,
    test: Any = None,
    loss: Loss | None = None,
    metric: Metric | None = None,
    strategy: str | type = "IMP",
    **settings: Any,
) -> Result:
    """Prune a copy of a model, and train it on your data.

    Args:
        model: Any module. It is left as it is.
        data: The training data: a DataLoader, a Dataset, tensors, or batches that can be iterated
            again. A batch is a tensor, a tuple `(inputs, targets)`, or a dict of keywords.
        validation: Data of the same kind, to measure on and to choose a rate by.
        test: Data of the same kind, which is only measured.
        loss: A function `(model, batch) -> Tensor` that gives the batch's mean loss. By default
            it is the `.loss` of the model's output if there is one, and else cross-entropy.
        metric: A function `model -> float`, higher being better. It is reported as `metric`.
        strategy: IMP prunes the trained model and retrains it, by default with `recipe="fast"`.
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
    return _on_live_model(model, own, settings | {"strategy": strategy})


def quantize(
    model: nn.Module,
    data: Any,
    *,
    validation: Any = None,
    test: Any = None,
    loss: Loss | None = None,
    metric: Metric | None = None,
    **settings: Any,
) -> Result:
    """Quantize a copy of a trained model. Its zeros stay zero.

    Args:
        model: A module that takes one float32 tensor, and that torch.fx can trace. It
            is left as it is.
        data: The inputs to calibrate on, in any form that `prune` takes. They need no labels.
        validation: Data to measure on, as for `prune`; so are `test`, `loss` and `metric`.
        **settings: Any flag of `--strategy PTQ`, such as `weight_bits=4`, and those of `prune`.

    Returns:
        The quantized model, which is a traced graph and not of your class, with its metrics.

    Example:
        result = prunelab.quantize(model, images, weight_bits=4)
        result.export("small.onnx")
    """
    if strategy_named({"strategy": settings.pop("strategy", "PTQ")}) != "PTQ":
        raise InputError("prunelab.quantize runs PTQ. Leave strategy out, or call prunelab.prune.")
    own = OwnData(data, validation, test, loss, metric)
    return _on_live_model(model, own, settings | {"strategy": "PTQ"})


def run(**settings: Any) -> Result:
    """Do what `python main.py` does with these flags.

    Args:
        **settings: The flags by their names, `config` and `force` among them. Without `out_dir`,
            no run is written or looked for. `verbose=False` prints nothing.

    Example:
        result = prunelab.run(dataset="cifar10", strategy="IMP", preset="quick")
        result.metrics["final"]["test"]["accuracy"]
    """
    with borrowed_process(settings.pop("verbose", True)):
        force, given = settings.pop("force", False), given_in(settings)
        return _shown(finished(job_for(given), force))


def _on_live_model(model: nn.Module, own: OwnData, settings: dict[str, Any]) -> Result:
    with borrowed_process(settings.pop("verbose", True)):
        force, given = settings.pop("force", False), given_in(settings)
        return _shown(finished(job_for(given, (model, own)), force))


def _shown(result: Result) -> Result:
    close_call(result.metrics)
    return result
