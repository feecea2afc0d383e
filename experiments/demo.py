"""Prune a small network on `digits`, and retrain it for two epochs with FT and with ALLR."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from runners.dispatch import run_job
from runners.jobs import resolve_job
from utilities.terminal.output import percent, print_table

SETTINGS = {"dataset": "digits", "strategy": "IMP", "goal_sparsity": 0.98, "out_dir": "runs/demo"}

rows = []
for seed in range(3):
    jobs = (resolve_job(SETTINGS | {"seed": seed, "retrain_schedule": s}) for s in ("FT", "ALLR"))
    ft, allr = map(run_job, jobs)
    models = (ft["trained"], ft["pruned"], ft["final"], allr["final"])
    rows.append([str(seed), *(percent(model["test"]["accuracy"]) for model in models)])
print(__doc__, "Test accuracy at 98% sparsity:\n", sep="\n")
print_table(("Seed", "Dense", "Pruned", "FT", "ALLR"), rows, stderr=False)
