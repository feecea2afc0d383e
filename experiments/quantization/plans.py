"""The integer program's plans against size-ordered and random plans of the same size.

It prepares the candidates and sensitivities as PTQ does, and takes the flags of a PTQ run.
"""

import random
import statistics
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from experiments.printing import print_markdown, run_parser, run_program
from runners import pretrained
from runners.dispatch import prepare_job
from runners.jobs import Job, read_config, resolve_job
from strategies.base import Procedure
from strategies.quantization.allocation import Choice, Table, total
from strategies.quantization.ptq import PTQ
from utilities.errors import InputError

HEADER = (
    *("Budget", "Program, predicted", "Program", "Largest first", "Smallest first"),
    *("Random, mean", "Random, best", "Validation loss: program", "Largest first", "Random, mean"),
)


def narrowed_in_order(costs: Table, order: Iterable[str], limit: float) -> Choice:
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
    if job.source is None or isinstance(job.source, Job):
        raise InputError("Name the float model with --checkpoint.")
    strategy = pretrained.execution(job, prepare_job(job), job.source).strategy
    assert isinstance(strategy, PTQ)
    for index in range(len(strategy.steps)):
        strategy.begin_stage(index)
        procedure = strategy.stage(index)
        assert isinstance(procedure, Procedure)
        for part in procedure.parts:
            part()
    return strategy


def rows(strategy: PTQ, shares: Sequence[float], n_random: int) -> Iterator[list[str]]:
    candidates, rng = strategy.candidates, random.Random(strategy.settings.seed)
    costs = candidates.budget.costs
    by_size = sorted(costs, key=lambda name: max(costs[name].values()))

    def validation_loss(choice: Choice) -> float:
        candidates.assemble(choice)
        return float(strategy.context.evaluator.scores(strategy.model, "val")["val.loss"])

    for share in shares:
        limit = share * candidates.float_cost
        program = replace(candidates.budget, most_cost=limit).plan(candidates.sensitivities)
        orders = [
            by_size[::-1],
            by_size,
            *(rng.sample(by_size, len(by_size)) for _ in range(n_random)),
        ]
        plans = [program, *(narrowed_in_order(costs, order, limit) for order in orders)]
        added = list(map(candidates.added_loss, plans))
        held_out = [validation_loss(plan) for plan in (*plans[:2], *plans[3:])]
        figures = (
            *(total(candidates.sensitivities, program), *added[:3]),
            *(statistics.fmean(added[3:]), min(added[3:])),
            *(*held_out[:2], statistics.fmean(held_out[2:])),
        )
        yield [f"{share:g}", *(f"{figure:.4f}" for figure in figures)]


def main(arguments: Sequence[str]) -> None:
    parser = run_parser("experiments/quantization_plans.sh", __doc__)
    parser.add_argument("--config", metavar="FILE", help="A YAML file of settings.")
    parser.add_argument("--budgets", type=float, nargs="+", default=[0.14, 0.16, 0.19, 0.22])
    parser.add_argument("--n_random", type=int, default=10, help="Random plans for each budget.")
    options, flags = parser.read(arguments)
    fixed = {"strategy": "PTQ", "pipeline": "calibrate", "size_budget": min(options.budgets)}
    strategy = measured_candidates(resolve_job(read_config(options.config) | flags | fixed))
    print(f"What each plan adds to the calibration loss ({strategy.settings.calibration_loss}):")
    print_markdown(HEADER, rows(strategy, options.budgets, max(1, options.n_random)))


if __name__ == "__main__":
    run_program(main)
