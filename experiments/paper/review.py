"""Run one of the paper's claims, and compare each figure with the committed one.

Other flags go to `main.py sweep`, such as --jobs 2 or --data_dir DIR. The exit code is 1 if a
figure lies outside its tolerance or has no committed one, or if a run fails or is of other code.
"""

import contextlib
import io
import json
import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import main as command_line
from experiments.common import run_program
from experiments.paper.committed import CommittedRun, Key, committed_runs, compare, key_of
from experiments.paper.verdicts import ACCURACY, conclusion, differences
from runners.commands.report import report_directory
from runners.report.document import with_sources
from runners.report.replicates import Replicates, gathered, make_sections, read_groups
from runners.sweeps.assignments import is_stale
from utilities.errors import InputError
from utilities.files import write_text
from utilities.names import counted, listing
from utilities.settings.reading import Parser
from utilities.store import Run
from utilities.terminal.tables import Table

HERE = Path(__file__).parent
SIZES = (
    *("digits", "fashion_mnist", "resnet20", "resnet20_short", "resnet20_tuned", "resnet56"),
    *("resnet56_full", "resnet56_own", "cifar10", "cifar100", "imagenet"),
)
VERDICTS = "verdicts.md"


class Claim(NamedTuple):
    grids: str  # the start of their names
    methods: tuple[str, ...]  # the paper's
    must_lead: bool
    text: str


CLAIMS = {
    "1": Claim(
        "schedules",
        ("LLR", "ALLR"),
        True,
        "At the same retraining budget, a linear restart of the rate (LLR) and its adaptive form "
        "(ALLR) recover more accuracy than fine-tuning (FT), rewinding (LRW) and the stepped and "
        "cosine restarts (SLR, CLR).",
    ),
    "2": Claim(
        "methods",
        ("BIMP",),
        False,
        "At the same total epochs, budgeted iterative magnitude pruning (BIMP) is as good as the "
        "methods that sparsify during training.",
    ),
}


def print_comparisons(groups: Sequence[Replicates], known: Mapping[Key, CommittedRun]) -> list[str]:
    """Return what keeps the check from passing."""
    comparisons = [compare(group, known) for group in groups]
    rows = []
    for group, found in zip(groups, comparisons, strict=True):
        row = [group.method, f"{group.sparsity:.1%}", str(group.n_epochs)]
        if found is None:
            rows.append([*row, f"{100 * group.mean(ACCURACY):.2f}", "", "", "none committed"])
        else:
            figures = (f"{figure:.2f}" for figure in found)
            rows.append([*row, *figures, "agrees" if found.agrees else "DIFFERS"])
    print("\nTest accuracy in percent, as the mean over the seeds:")
    Table(
        ("Method", "Sparsity", "Epochs", "Now", "Committed", "Tolerance", "Verdict"), rows
    ).print_markdown()
    if not (compared := [found for found in comparisons if found]):
        return ["No figure is committed for these settings and data, so none was checked."]
    counts = {
        "Outside the tolerance": sum(not found.agrees for found in compared),
        "Not checked, since none is committed for their settings": len(groups) - len(compared),
    }
    return [f"{fault}: {n} of {len(groups)} figures." for fault, n in counts.items() if n]


def verdict_lines(groups: Sequence[Replicates], claim: str) -> Iterator[str]:
    _, methods, must_lead, _ = CLAIMS[claim]
    for method in methods:
        if not (found := list(differences(groups, method))):
            continue
        yield ""
        yield Table(
            ("Rival", "Sparsity", "Epochs", "Seeds", f"Lead of {method}", "95% interval", "It is"),
            (
                [
                    *(d.rival, f"{d.sparsity:.0%}", d.budget, str(len(d.points))),
                    f"{statistics.fmean(d.points):+.2f}",
                    "{:+.2f} to {:+.2f}".format(*d.interval) if d.interval else "",
                    d.verdict,
                ]
                for d in found
            ),
        ).markdown()
        yield ""
        # The paper's two restarts are shown side by side, but the claim is about the others.
        against = gathered((d for d in found if d.rival not in methods), lambda d: d.rival)
        for rival, own in against.items():
            yield f"- For {method} against {rival}, claim {claim} {conclusion(own, must_lead)}."
    for group in (group for group in groups if group.misses_goal):
        yield (
            f"- {group.method} has no verdict at {group.goal:.0%}: it reached {group.sparsity:.1%}."
        )


def swept(grid: Path, flags: Sequence[str]) -> tuple[list[Run], list[str]]:
    """Sweep the grid. Return its runs, and the labels of those that failed."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        code = command_line.main(["sweep", str(grid), "--json", *flags])
    if not output.getvalue():
        sys.exit(code)
    outcome = json.loads(output.getvalue())
    runs = [Run(Path(run["run_dir"])) for run in outcome["runs"]]
    return runs, [failure["label"] for failure in outcome["failed"]]


def grid_of(claim: str, size: str) -> Path:
    grids = {name: HERE / f"{CLAIMS[claim].grids}_{name}.yaml" for name in SIZES}
    if not grids[size].exists():
        sizes = [name for name, grid in grids.items() if grid.exists()]
        raise InputError(f"Claim {claim} has no size {size}. Choose from: {', '.join(sizes)}.")
    return grids[size]


def main(arguments: Sequence[str]) -> None:
    parser = Parser("experiments/paper/review.sh", __doc__)
    parser.add_argument(
        "claim", choices=list(CLAIMS), help=" ".join(f"{n}: {c.text}" for n, c in CLAIMS.items())
    )
    parser.add_argument(
        "--size",
        choices=SIZES,
        default="fashion_mnist",
        help="Unset: fashion_mnist. The last three need GPUs.",
    )
    parser.add_argument("--report", metavar="DIR", help="Unset: reports/ and the grid's name.")
    parser.add_switch("dry_run", "Only list the runs and estimate their hours.")
    options, flags = parser.parse_known_args(arguments)
    if flags and not flags[0].startswith("-"):
        parser.error(f"unexpected argument {flags[0]!r}; a size goes after --size")
    grid = grid_of(options.claim, options.size)
    if options.dry_run:
        sys.exit(command_line.main(["sweep", str(grid), "--dry_run", *flags]))
    report = report_directory(options.report or f"reports/{grid.stem}")
    runs, failed = swept(grid, ["--report", str(report), *flags])
    groups = read_groups(with_sources(runs))
    sections = make_sections(groups, True, ())
    known = committed_runs(grid.stem)
    faults = print_comparisons([group for section in sections for group in section.groups], known)
    if failed:
        faults.append(f"{counted(len(failed), 'run')} failed: {listing(failed)}.")

    lines = [
        f"Claim {options.claim}: {CLAIMS[options.claim].text}",
        "The leads are in points of test accuracy, over the rivals that this grid has.",
        *(line for section in sections for line in verdict_lines(section.groups, options.claim)),
    ]
    verdicts = "\n".join(lines) + "\n"
    print(f"\n{verdicts}")
    if runs:
        write_text(report / VERDICTS, verdicts)

    if n_left := len(known.keys() - {key_of(r) for group in groups for r in group.records}):
        print(f"Not run now: {n_left} of the {len(known)} committed runs.")
    if n_stale := sum(map(is_stale, runs)):
        faults.append(
            f"Other code made {counted(n_stale, 'run')}. To check this code, add --retrain_stale."
        )
    print("\n".join(faults) or "Every figure agrees with the committed one.")
    sys.exit(1 if faults else 0)


if __name__ == "__main__":
    run_program(main)
