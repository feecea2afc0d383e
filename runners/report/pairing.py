"""Each row's difference from a chosen row, with an interval from the differences within each seed.

Equal seeds share their initial weights and their order of data, so the differences vary less than
the scores do.
"""

import logging
import statistics
from collections.abc import Sequence
from pathlib import PurePath
from typing import NamedTuple

from runners.report.replicates import Replicates, Section, best_by_validation, paired_differences
from runners.report.summary import Score
from utilities.errors import InputError
from utilities.intervals import margin_of_mean
from utilities.names import counted, listing, suggestion
from utilities.store import SHORTEST_ID
from utilities.terminal.tables import Table

logger = logging.getLogger("prunelab")

PAIRED_NOTE = (
    "A paired difference is the row's score less that of the row it is against, over the n seeds "
    "that both have. Its interval is Student's, with no correction for the number of rows."
)


class Pair(NamedTuple):
    group: Replicates
    reference: Replicates
    differences: list[float]  # one for each seed that both have

    @property
    def estimate(self) -> tuple[float | None, float | None, float | None]:
        """These are the mean and the ends of its 95% interval, which one seed cannot give."""
        if len(self.differences) < 2:
            return next(iter(self.differences), None), None, None
        mean, margin = statistics.fmean(self.differences), margin_of_mean(self.differences)
        return mean, mean - margin, mean + margin


Pairs = dict[Section, list[Pair]]


def paired_rows(sections: Sequence[Section], against: str) -> Pairs:
    """Pair the rows of each section that has the method or the run that `against` names."""
    chosen = _chosen([group for section in sections for group in section.groups], against)
    pairs: Pairs = {}
    n_unpaired = 0
    for section in sections:
        candidates = best_by_validation(group for group in section.groups if group in chosen)
        key = f"final.{section.score.key}"
        for group in (group for group in section.groups if group not in candidates):
            if reference := _counterpart(group, candidates):
                differences = paired_differences(group, reference, key)
                pairs.setdefault(section, []).append(Pair(group, reference, differences))
            else:
                n_unpaired += 1
    if n_unpaired:
        logger.warning(
            "No difference is given for %s: %s has no single row with the same model, data, goal "
            "and budget. A run's id chooses one row for all of its table.",
            counted(n_unpaired, "row"),
            against,
        )
    elif not pairs:
        logger.warning("There is no other row to compare with %s.", against)
    return pairs


def _chosen(groups: Sequence[Replicates], against: str) -> list[Replicates]:
    typed = against.strip().lower()
    if of_method := [group for group in groups if group.method.lower() == typed]:
        return of_method

    def is_meant(name: str) -> bool:
        is_id = len(typed) >= SHORTEST_ID and name.rpartition("-")[2].startswith(typed)
        return is_id or name == PurePath(typed).name

    of_run = [group for group in groups if any(is_meant(r.run.name) for r in group.records)]
    if len(of_run) > 1:
        raise InputError(f"--against {against} fits several runs. Give more of the id.")
    if not of_run:
        methods = list(dict.fromkeys(group.method for group in groups))
        raise InputError(
            f"--against {against} is no method and no run of this report."
            f"{suggestion(against, methods)} Give a run's id, or choose from: "
            f"{listing(methods, len(methods))}."
        )
    return of_run


def _counterpart(group: Replicates, candidates: list[Replicates]) -> Replicates | None:
    """Where the candidates differ in their goal or their budget, take the one with the group's."""
    for trait in ("goal_or_sparsity", "cost"):
        if len({getattr(candidate, trait) for candidate in candidates}) > 1:
            candidates = [c for c in candidates if getattr(c, trait) == getattr(group, trait)]
    return candidates[0] if len(candidates) == 1 else None


def paired_table(pairs: Sequence[Pair], score: Score) -> Table:
    def signed(value: float | None) -> str:
        if value is None:
            return ""
        return f"{score.scale * value:+.2f}" if score.is_share else f"{value:+.3g}"

    rows = []
    for pair in pairs:
        mean, low, high = map(signed, pair.estimate)
        names = map(_row_name, (pair.group, pair.reference))
        rows.append([*names, str(len(pair.differences)), mean, low and f"{low} to {high}"])
    difference = f"Difference in {score.name}" + (" (points)" if score.is_share else "")
    return Table(["Row", "Against", "n", difference, "95% interval"], rows, 2)


def _row_name(group: Replicates) -> str:
    sparsity = f"{100 * group.sparsity:.4g}%" if group.is_sparsified else ""
    epochs = "" if group.is_quantized else counted(group.n_epochs, "epoch")
    return ", ".join(filter(None, (group.marked_method, sparsity, epochs, group.differences)))


def paired_csv(pairs: Pairs) -> Table:
    """Tabulate the unscaled values, with both rows labelled as in `results.csv`."""
    labels = ("method", "settings", "goal_sparsity", "epochs")
    rows = []
    for section, own in pairs.items():
        for pair in own:
            sides = (pair.group, pair.reference)
            cells = [cell for g in sides for cell in (g.method, g.differences, g.goal, g.n_epochs)]
            score = section.score.key.replace(".", "_")
            rows.append([section.title, *cells, score, len(pair.differences), *pair.estimate])
    against = (f"against_{label}" for label in labels)
    return Table(["section", *labels, *against, "score", "n", "difference", "low", "high"], rows)
