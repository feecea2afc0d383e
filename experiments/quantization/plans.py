"""The integer program's plans against size-ordered and random plans of the same size.

It prepares the candidates and sensitivities as PTQ does, and takes the flags of a PTQ run.
"""

import functools
import random
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from experiments.common import run_parser, run_program
from runners import dispatch
from runners.resolve.jobs import Job, resolve_job
from runners.resolve.known_settings import read_config
from runners.resolve.tasks import prepare_job
from strategies.base import Procedure
from strategies.quantization.allocation import Choice, total
from strategies.quantization.calibration import CalibrationSet
from strategies.quantization.ptq import PTQ
from utilities.errors import InputError
from utilities.terminal.tables import Table

HEADER = (
    *("Budget", "Images", "Program", "Program, best of its tries", "Largest first"),
    *("Smallest first", "Random, mean", "Random, best"),
)


def narrowed_in_order(
    costs: Mapping[str, Mapping[int, float]], order: Iterable[str], limit: float
) -> Choice:
    """Narrow layers until the plan fits. Then widen again whichever of them still fit, so that a
    rival wastes no more of the budget than it must.
    """
    order, choice = list(order), {name: max(row) for name, row in costs.items()}
    for name in order:
        if total(costs, choice) > limit:
            choice[name] = min(costs[name])
    for name in reversed(order):
        if total(costs, wider := choice | {name: max(costs[name])}) <= limit:
            choice = wider
    return choice


def measured_candidates(job: Job) -> PTQ:
    if job.source is None:
        raise InputError("Name the float model with --checkpoint.")
    strategy = dispatch.runner_for(job, prepare_job(job), job.source).strategy
    assert isinstance(strategy, PTQ)
    for index in range(len(strategy.steps)):
        strategy.begin_stage(index)
        procedure = strategy.stage(index)
        assert isinstance(procedure, Procedure)
        for part in procedure.parts:
            part()
    return strategy


def rows(strategy: PTQ, shares: Sequence[float], n_tries: int) -> Iterator[list[str]]:
    """Each best plan is chosen on the calibration images, and then measured on the others too."""
    candidates, settings = strategy.candidates, strategy.settings
    costs, rng = candidates.budget.costs, random.Random(settings.seed)
    by_size = sorted(costs, key=lambda name: max(costs[name].values()))
    images, reference = strategy.context.data.val, strategy.calibration.reference
    sets = {
        "calibration": strategy.calibration,
        "held out": CalibrationSet(images, settings.data.forward_size, reference),
    }

    @functools.cache
    def loss(widths: tuple[int, ...], images: str) -> float:
        candidates.assemble(dict(zip(costs, widths, strict=True)))
        return sets[images].loss(strategy.model, settings.grids.calibration_loss)

    for share in shares:
        limit, candidates.plans = share * candidates.float_cost, []
        candidates.budget = replace(candidates.budget, most_cost=limit)
        for number in range(1 + n_tries):
            candidates.try_plan(number)
        own = [candidates.plans[0]["widths"], candidates.adopt_best_plan()["widths"]]
        orders = [
            by_size[::-1],
            by_size,
            *(rng.sample(by_size, len(costs)) for _ in range(n_tries)),
        ]
        choices = [*own, *(narrowed_in_order(costs, order, limit) for order in orders)]
        plans = [tuple(choice[name] for name in costs) for choice in choices]
        best_random = min(plans[4:], key=lambda plan: loss(plan, "calibration"))
        for name in sets:
            losses = [loss(plan, name) for plan in plans]
            figures = [*losses[:4], statistics.fmean(losses[4:]), loss(best_random, name)]
            yield [f"{share:g}", name, *(f"{figure:.4f}" for figure in figures)]


def main(arguments: Sequence[str]) -> None:
    parser = run_parser("experiments/quantization/quantization_plans.sh", __doc__, with_config=True)
    parser.add_argument("--budgets", type=float, nargs="+", default=[0.14, 0.16, 0.19, 0.22])
    parser.add_argument("--n_tries", type=int, default=10, help="Perturbed plans, and random ones.")
    options, flags = parser.read(arguments)
    fixed = {"strategy": "PTQ", "pipeline": "calibrate", "size_budget": min(options.budgets)}
    strategy = measured_candidates(resolve_job(read_config(options.config) | flags | fixed))
    print(f"Each plan's loss ({strategy.settings.grids.calibration_loss}):")
    Table(HEADER, rows(strategy, options.budgets, max(1, options.n_tries))).print_markdown()


if __name__ == "__main__":
    run_program(main)
