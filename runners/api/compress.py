"""`compress`: from a trained model to the best file within a stated loss."""

import sys
import time
from dataclasses import dataclass
from typing import Any

from torch import nn

from runners.api.calls import plain_keywords
from runners.api.process import borrowed_process
from runners.api.result import Result, confirm_zeros
from runners.compress import display
from runners.compress.make import Maker
from runners.compress.score import Scoring, check_scoring
from runners.compress.search import Search
from runners.compress.settings import ACCURACY, METRIC, CompressSettings, divided
from runners.compress.trials import POINTS
from runners.deploy.exporting import refuse_a_runs_file
from runners.resolve.known_settings import read_config
from runners.resolve.own_data import OwnData, naming_users_line
from runners.resolve.sources import LiveSource
from strategies.tasks.base import Loss, Metric
from utilities.seeding import CPU
from utilities.terminal.output import are_notices_shown, is_in_notebook


@dataclass(frozen=True, eq=False, repr=False)
class Compressed(Result):
    """The winner of a search. `metrics["compression"]` has the report and all candidates."""

    def __repr__(self) -> str:
        return display.as_text(self.metrics["compression"])

    def _repr_html_(self) -> str:
        return display.as_html(self.metrics["compression"])


def compress(
    model: nn.Module,
    data: Any,
    *,
    validation: Any = None,
    test: Any = None,
    loss: Loss | None = None,
    metric: Metric | None = None,
    **settings: Any,
) -> Result:
    """Search for the fastest or the smallest copy of a model that loses at most a stated amount.

    Args:
        model: Any module. It is left as it is.
        data: The training data, in any form that `prune` takes. It needs no labels.
        validation: The data that tests the finalists against the bound, and that the model has not
            been trained on. Without labels, what is bounded is the share of answers that change,
            or for an embedding model 100 * (1 - the mean cosine to the source's vectors).
        test: Data of the same kind, on which only the winner is scored, once.
        loss: A function `(model, batch) -> Tensor` to retrain with, as for `prune`.
        metric: A function `model -> float`, higher being better, in place of the accuracy.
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
    began = time.monotonic()
    with borrowed_process(settings.pop("verbose", True)):
        force, given = settings.pop("force", False), plain_keywords(settings)
        own, flags = divided(read_config(given.pop("config", None)) | given)
        live = model, OwnData(data, validation, test, loss, metric)
        result = compressed(own, flags, live, began, force)
        if are_notices_shown() and not is_in_notebook():
            print(result, file=sys.stderr, flush=True)
        return result


def compressed(
    settings: CompressSettings,
    flags: dict[str, Any],
    live: tuple[nn.Module, OwnData] | None,
    began: float,
    force: bool,
) -> Result:
    """Search for the command or the function. `began` is its start on the monotonic clock."""
    if file := settings.file:
        refuse_a_runs_file(file)
    maker = Maker(settings, flags, live)
    home = maker.job.source.device if isinstance(maker.job.source, LiveSource) else CPU
    check_scoring(settings, maker.task)
    maker.make_source()
    scoring = Scoring(maker, began)
    with naming_users_line(maker.job.settings.data.dataset):
        winner, report = Search(maker, scoring, began, force).run()
    won = winner.result
    metrics = _with_scores(won.metrics, report) | {"compression": report}
    model = won.model.to(home).eval()  # the user's metric may have changed its mode
    confirm_zeros(model, won.masks, won.metrics["final"])
    return Compressed(model, won.masks, metrics, won.run, won._inputs, won._stock)


def _with_scores(metrics: dict[str, Any], report: dict[str, Any]) -> dict[str, Any]:
    """Add the scores under the keys of any other result, since a candidate's run has none."""
    chosen, final = report["validation"], dict(metrics["final"])
    if chosen["measure"] == METRIC:
        final["metric"] = chosen["winner"]
    elif chosen["measure"] == ACCURACY:
        final["val"] = {"accuracy": chosen["winner"] / POINTS}
    if (report["scored_on"], report["measure"]) == ("test", ACCURACY):
        final["test"] = {"accuracy": report["after"]["score"] / POINTS}
    return metrics | {"final": final}
