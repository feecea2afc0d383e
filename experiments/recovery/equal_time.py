"""Ways to prune and retrain, each given the seconds that some epochs of ALLR take.

The pruning step, a search for the rate and the training steps count, with their calibration and
their teacher; evaluation does not. Short pilot runs measure what each costs. All runs are stored,
so the same command goes on where it stopped, and each call adds its rows to the report. Use an
idle machine.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import prunelab
from experiments.common import run_parser, run_program
from experiments.recovery.candidates import GROUPS, Settings
from experiments.recovery.equal_time_report import Row, read_rows, write_report
from runners.dispatch import run_job
from runners.resolve.jobs import resolve_job
from runners.resolve.known_settings import read_config
from runners.resolve.tasks import prepare_job
from strategies.pruning.one_shot.strategy import N_SMALL_BATCHES, SMALL_BATCH_SIZE
from strategies.pruning.rate_search import MOST_SCORED_SAMPLES, steps_per_trial
from utilities.errors import InputError
from utilities.names import canonical
from utilities.seeding import derive_seed
from utilities.terminal.output import show_notices

# A run measures its model three times, so it gets few images, and only its result gets them all.
FEW_IMAGES, ALL_IMAGES = {"limit_test": 100}, {"limit_test": 10**9}
N_SCORED_IMAGES = min(MOST_SCORED_SAMPLES, FEW_IMAGES["limit_test"])  # after a trial of a rate
PILOT, N_PILOT_ROUNDS = {"limit_train": 1024, "goal_sparsity": 0.9}, 5
# The settings on which the cost of the pruning depends, and that of a step.
OF_PRUNING = ("method", "allocation", "calibration_size")
OF_A_STEP = ("batch_size", "retrain_optimizer", "distill", "trainable", "freeze_batch_norm")
USUAL_TRIALS = 4  # of a search for the rate, which takes three to five

Result = dict[str, Any]


class Cost(NamedTuple):
    """The unit is the time that ALLR takes to train on one sample."""

    pruning: float
    sample: float


def result_of(settings: Settings) -> Result:
    return run_job(resolve_job(settings | FEW_IMAGES))


def seconds_per_sample(result: Result) -> float:
    """Take the time of the last epoch, which no longer pays for warming up."""
    meters, costs = result["phases"][0]["finetune"]["train"], result["training"]
    n_steps = costs["n_steps"] / costs["n_epochs"]
    return float((meters["step_time"] + meters["data_time"]) * n_steps / meters["n_samples"])


def pilots(source: Settings, candidate: Settings) -> tuple[Settings, Settings]:
    """Describe the short runs that time the candidate's pruning step and its training steps."""
    config = resolve_job(source | candidate).config()
    pruning, step = ({key: config[key] for key in keys} for keys in (OF_PRUNING, OF_A_STEP))
    if config["distill_blocks"]:
        step |= {key: config[key] for key in ("distill_blocks", "distill_last_blocks")}
    step |= {"retrain_schedule": "linear", "retrain_schedule_init": 0.001, "n_epochs_per_phase": 2}
    return pruning | {"n_epochs_per_phase": 0}, step


def pilot_costs(source: Settings, candidates: dict[str, Settings]) -> dict[str, Cost]:
    """A machine's speed drifts, so the pilots take turns with ALLR, and the median counts."""
    runs = {name: pilots(source, candidate) for name, candidate in candidates.items()}
    rounds = defaultdict(list)
    for number in range(N_PILOT_ROUNDS):
        # Other candidates give another seed, so that no round takes a stored run from another time.
        base = source | PILOT | {"seed": derive_seed(*runs, number) % 2**31}
        allr = seconds_per_sample(result_of(base | pilots(source, {})[1]))
        for name, (pruning, step) in runs.items():
            seconds = result_of(base | pruning)["phases"][0]["pruning_time"]
            rounds[name].append((seconds / allr, seconds_per_sample(result_of(base | step)) / allr))
    return {name: Cost(*map(median, zip(*own, strict=True))) for name, own in rounds.items()}


def search_cost(cost: Cost, n_steps: int, batch_size: int) -> float:
    """Estimate the search for a rate. Scoring a sample costs a third of training on it."""
    trained = steps_per_trial(n_steps) * batch_size
    return USUAL_TRIALS * (trained * cost.sample + N_SCORED_IMAGES / 3)


def length(
    allr_epochs: float, cost: Cost, n_samples: int, search_batch: int | None = None
) -> Settings:
    """Choose the retraining that fills the budget. `search_batch` is a rate search's batch size."""
    left = allr_epochs * n_samples - cost.pruning
    if search_batch:
        fitting = (
            n_steps
            for n_steps in range(int(left / cost.sample / search_batch), 0, -1)
            if n_steps * search_batch * cost.sample + search_cost(cost, n_steps, search_batch)
            <= left
        )
        left = next(fitting, 0) * search_batch * cost.sample
    epochs = round(left / n_samples / cost.sample, 2)
    if epochs <= 0:
        return {"n_epochs_per_phase": 0}
    whole = math.ceil(epochs)
    return {"n_epochs_per_phase": whole, "retrain_epoch_share": round(epochs / whole, 3)}


def spent(result: Result) -> tuple[float, float]:
    """Return the seconds, and the multiply-adds of all passes, which leave out the solves."""
    config, costs, (phase,) = result["config"], result["training"], result["phases"]
    seconds, n_passes = phase["pruning_time"], 0
    if costs["n_steps"]:
        n_samples = phase["finetune"]["train"]["n_samples"] * costs["n_epochs"]
        seconds += n_samples * seconds_per_sample(result)
    if search := phase.get("rate_search"):
        seconds += search["search_time"]
        n_passes += len(search["trials"]) * N_SCORED_IMAGES
    if config["method"] != "magnitude" or config["allocation"] == "error":
        n_passes += 2 * config["calibration_size"]
    if config["allocation"] == "error":
        n_passes += config["calibration_size"] + 3 * N_SMALL_BATCHES * SMALL_BATCH_SIZE
    # The run counts three passes for each sample, trials included. A teacher adds a fourth.
    training = costs["baseline_flops"] * (3 + config["distill"]) / 3
    return seconds, training + n_passes * result["final"]["baseline_inference_flops"]


def main(arguments: Sequence[str]) -> None:
    parser = run_parser("experiments/recovery/equal_time.sh", __doc__, with_config=True)
    parser.add_argument("--groups", nargs="+", choices=GROUPS, default=["comparison", "ablation"])
    parser.add_argument("--only", nargs="+", metavar="NAME", help="These of their candidates.")
    parser.add_argument("--budgets", type=float, nargs="+", default=[1, 3], help="In ALLR epochs.")
    parser.add_argument("--sparsities", type=float, nargs="+", default=[0.9, 0.95])
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--split", choices=("val", "test"), default="test", help="To score on.")
    parser.add_argument("--report", type=Path, default=Path("reports/equal_time"), metavar="DIR")
    options, flags = parser.read(arguments)
    source = read_config(options.config) | flags | {"strategy": "IMP"}
    if not source.get("checkpoint"):
        raise InputError("Name the trained model with --checkpoint.")
    candidates = {name: c for group in options.groups for name, c in GROUPS[group].items()}
    names = [canonical(name, candidates, "candidate") for name in options.only or candidates]

    show_notices()
    job = resolve_job(source | ALL_IMAGES)
    task = prepare_job(job)
    costs = pilot_costs(source, {name: candidates[name] for name in names})
    cases = itertools.product(options.seeds, options.budgets, options.sparsities, names)
    for seed, budget, sparsity, name in cases:
        settings = source | candidates[name] | {"seed": seed, "goal_sparsity": sparsity}
        planned = resolve_job(settings)
        searches = getattr(planned.settings, "searches_peak", False)
        search_batch = planned.config()["batch_size"] if searches else None
        settings |= length(budget, costs[name], len(task.data.train), search_batch)
        result = result_of(settings)
        run = Path(result["run_dir"]).name
        case = (job.settings.arch, options.split, sparsity, budget, name, seed)
        if not any(row.case == case and row.run == run for row in read_rows(options.report)):
            model = prunelab.load(result["run_dir"]).to(task.device)
            scores = task.evaluator(job.settings).scores(model, options.split)
            row = Row(*case, scores[f"{options.split}.accuracy"], *spent(result), run)
            others = [other for other in read_rows(options.report) if other.case != case]
            write_report(options.report, [*others, row])
            print(f"{name}, seed {seed}: {row.accuracy:.2%} in {row.seconds:.0f} s", flush=True)


if __name__ == "__main__":
    run_program(main)
