"""The settings that `equal_time.py` compares, by group and name."""

from typing import Any

Settings = dict[str, Any]


def restart(batch_size: int, rate: float) -> Settings:
    """Prune by magnitude, then use SGD under the schedule of ALLR and LLR from a chosen peak."""
    return {"batch_size": batch_size, "retrain_schedule": "linear", "retrain_schedule_init": rate}


def distilled(batch_size: int, rate: float, block_weight: float) -> Settings:
    """Spell out every setting, so that the search does not depend on its own winner."""
    return restart(batch_size, rate) | {
        "method": "alps",
        "allocation": "error",
        "retrain_optimizer": "muon",
        "retrain_schedule_warmup": 0.05,
        "distill": True,
        "distill_weight": 0.9,
        "distill_temperature": 4.0,
        "distill_blocks": block_weight,
    }


RESTARTS = [(128, 0.03), (128, 0.05), (128, 0.1), (128, 0.3), (32, 0.01), (32, 0.03), (32, 0.1)]
DISTILLED = [(128, 0.01, 0), (128, 0.02, 0), (128, 0.02, 10), (128, 0.05, 10)]
DISTILLED += [(32, 0.01, 0), (32, 0.01, 10), (32, 0.025, 10)]
SEARCH = {
    **{"SGD, batch {}, rate {}".format(*values): restart(*values) for values in RESTARTS},
    **{"Muon, batch {}, rate {}, blocks {}".format(*v): distilled(*v) for v in DISTILLED},
}
FAST: Settings = {"recipe": "fast"}
# ALLR and LLR differ only in their peak. The search's best, 0.1 at batch 128, is LLR's own.
COMPARISON: dict[str, Settings] = {
    "ALLR": {"retrain_schedule": "ALLR"},
    "LLR": {"retrain_schedule": "LLR"},
    "LLR, batch 64": {"retrain_schedule": "LLR", "batch_size": 64},
    "recipe fast": FAST,
    "recipe lean": {"recipe": "lean"},
}
ABLATION: dict[str, Settings] = {
    "recipe fast": FAST,
    "without the fit": FAST | {"method": "magnitude"},
    "without error allocation": FAST | {"allocation": "global"},
    "without Muon": FAST | {"retrain_optimizer": "sgd", "retrain_schedule_init": 0.05},
    "without a teacher": FAST | {"distill": False},
    "with block outputs": FAST | {"distill_blocks": 10},
}
GROUPS: dict[str, dict[str, Settings]] = {
    "search": SEARCH,
    "comparison": COMPARISON,
    "ablation": ABLATION,
}
