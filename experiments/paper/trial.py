"""Try claim 2: tune each method equally, run the winners with new seeds, and give the verdict.

Other flags go to `main.py sweep`, such as --jobs 2 or --data_dir DIR. The same command again does
only what is missing. The exit code is 1 if a run fails.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

import main as command_line
from experiments.common import run_program
from experiments.paper.review import CLAIMS, VERDICTS, swept, verdict_lines
from experiments.paper.verdicts import Difference, conclusion, contestant, differences
from runners.commands.report import report_directory
from runners.report.document import Choices, write_report
from runners.report.replicates import Replicates, best_by_validation, gathered, read_groups
from runners.sweeps.grids import Point, read_grid
from utilities.errors import InputError
from utilities.files import write_text
from utilities.names import counted, listing
from utilities.settings.reading import Parser
from utilities.terminal.output import show_notices

CLAIM, METHOD = "2", "BIMP"
SEEDS = [0, 1, 2]
# These are not tuned, so they are shown but not judged.
BESIDE = [
    {"strategy": "RigL", "learning_rate": "(Linear, 0.1)"},
    {"strategy": "Dense", "learning_rate": "(Linear, 0.1)", "goal_sparsity": "None"},
]

Candidates = Mapping[str, Sequence[Point]]  # by strategy


def read_candidates(grid: Path) -> Candidates:
    candidates = gathered(read_grid(grid), lambda point: str(point.values.get("strategy")))
    counts = {name: sum(len(point.seeds) for point in own) for name, own in candidates.items()}
    if METHOD not in counts or len(counts) < 2 or len(set(counts.values())) > 1:
        found = ", ".join(f"{count} for {name}" for name, count in counts.items())
        raise InputError(f"{METHOD} and its rivals need equally many runs. {grid} has {found}.")
    return candidates


def final_grid(candidates: Candidates, winners: Sequence[Replicates]) -> dict[str, Any]:
    """Take each winner's values from its run, since aiming may have changed one of the grid's."""
    first, *others = (point.values for own in candidates.values() for point in own)
    shared = {k: v for k, v in first.items() if all(other.get(k) == v for other in others)}
    cases = []
    for winner in winners:
        config, points = winner.first_result["config"], candidates[contestant(winner)]
        keys = [key for point in points for key in point.values if key not in shared]
        cases.append({key: config[key] for key in keys})
    return {"settings": shared, "cases": cases + BESIDE, "seeds": SEEDS}


def verdict(groups: Sequence[Replicates], candidates: Candidates) -> Iterator[str]:
    tuned = [group for group in groups if contestant(group) in candidates]
    yield f"Claim {CLAIM}: {CLAIMS[CLAIM].text}"
    yield "The leads are in points of test accuracy."
    yield from verdict_lines(tuned, CLAIM)
    found = {difference.rival: difference for difference in differences(tuned, METHOD)}
    # A rival without a result leaves its comparison open, so the claim cannot hold by default.
    rivals = [name for name in candidates if name != METHOD]
    all_found = [found.get(name, Difference(name, 0, "", [])) for name in rivals]
    yield f"\nAgainst {listing(rivals)}, claim {CLAIM} {conclusion(all_found, must_lead=False)}."


def main(arguments: Sequence[str]) -> None:
    parser = Parser("experiments/paper/methods_trial.sh", __doc__)
    parser.add_argument("grid", type=Path, help="The tuning. The script names its own.")
    parser.add_argument("--report", metavar="DIR", help="Unset: reports/ and the grid's name.")
    parser.add_switch("dry_run", "Only list the tuning's runs and estimate their hours.")
    options, flags = parser.parse_known_args(arguments)
    candidates = read_candidates(options.grid)
    if options.dry_run:
        n_final = (len(candidates) + len(BESIDE)) * len(SEEDS)
        print(f"After the tuning below come {n_final} runs of the same length.", file=sys.stderr)
        sys.exit(command_line.main(["sweep", str(options.grid), "--dry_run", *flags]))
    report = report_directory(options.report or f"reports/{options.grid.stem}")

    runs, failed = swept(options.grid, ["--report", str(report / "tuning"), *flags])
    winners = [group for group in best_by_validation(read_groups(runs)) if not group.misses_goal]
    if METHOD not in map(contestant, winners):
        raise InputError(f"No tuning run of {METHOD} has finished, so there is nothing to judge.")
    chosen = report / "chosen.yaml"
    write_text(chosen, yaml.safe_dump(final_grid(candidates, winners), sort_keys=False))

    runs, failed_finally = swept(chosen, flags)
    lines = list(verdict(groups := read_groups(runs), candidates))
    for stage, labels in (("tuning", failed), ("final", failed_finally)):
        if labels:
            count = counted(len(labels), f"{stage} run")
            lines.append(f"\n{count} failed or missed the sparsity: {'; '.join(labels)}.")
    show_notices()
    against = next((group.method for group in groups if contestant(group) == METHOD), None)
    write_report(runs, report, False, Choices(against=against))
    write_text(report / VERDICTS, text := "\n".join(lines) + "\n")
    print(f"\n{text}")
    sys.exit(1 if failed or failed_finally else 0)


if __name__ == "__main__":
    run_program(main)
