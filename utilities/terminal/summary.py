"""The closing table of a run or an evaluation."""

from typing import Any

from utilities import distributed
from utilities.files import to_json
from utilities.metrics.snapshots import Snapshot, flattened
from utilities.terminal.output import percent, print_table

HEADER = ("Model", "Val. acc.", "Test acc.", "Sparsity", "Non-zeros", "Speed-up (theory)")


@distributed.only_on_main
def print_result(result: dict[str, Any], as_json: bool) -> None:
    """With `as_json`, standard output carries the JSON object alone."""
    rows = []
    if "trained" in result:
        rows.append(_row("trained", result["trained"]))
    phases = result.get("phases", [])
    for phase in phases:
        label = f"phase {phase['phase']}, " if len(phases) > 1 else ""
        rows.append(_row(f"{label}pruned", phase["pruned"]))
        for number, copy in enumerate(phase.get("copies", ()), 1):
            rows.append(_row(f"{label}copy {number}", copy))
        if "finetune" in phase and phase is not phases[-1]:
            rows.append(_row(f"{label}retrained", phase["finetune"]))
    rows.append(_row("final", result["final"]))
    if "ema" in result:
        rows.append(_row("moving average", result["ema"]))
    if best := result.get("best"):
        rows.append(_row(f"best ({best['stage']}, epoch {best['epoch']})", best))
    print_table(HEADER, rows, stderr=as_json)
    if as_json:
        print(to_json(result))
    elif "run_dir" in result:
        print(f"Saved in {result['run_dir']}")


def epoch_summary(snapshot: Snapshot) -> str:
    parts = [f"loss {snapshot['train.loss']:.4f}"]
    parts += [
        f"{split} {percent(snapshot[f'{split}.accuracy'])}"
        for split in ("train", "val", "ema.val", "test")
        if f"{split}.accuracy" in snapshot
    ]
    if snapshot["modular_sparsity"]:
        parts.append(f"sparsity {percent(snapshot['modular_sparsity'])}")
    if "flops_share" in snapshot:
        parts.append(f"FLOPs {percent(snapshot['flops_share'])}")
    return ", ".join(parts)


def _row(label: str, summary: dict[str, Any]) -> list[str]:
    snapshot = flattened(summary)
    speedup = snapshot.get("theoretical_speedup")
    return [
        label,
        percent(snapshot.get("val.accuracy")),
        percent(snapshot.get("test.accuracy")),
        percent(snapshot.get("modular_sparsity")),
        f"{snapshot['n_nonzero_params']:,}",
        f"{speedup:.2f}x" if speedup else "",
    ]
