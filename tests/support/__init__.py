import json
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


def reference(name):
    return json.loads((ROOT / "tests" / "reference" / f"{name}.json").read_text())


def intended(case, otherwise):
    """What prunelab must match: where the authors' code has a defect, the corrected values."""
    return case["intended"] if "intended" in case else case[otherwise]
