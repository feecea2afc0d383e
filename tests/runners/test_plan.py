from types import SimpleNamespace

import pytest

from runners.dispatch import _long_run_advice
from runners.resolve.jobs import resolve_job


@pytest.mark.parametrize(
    ("given", "is_offered"),
    [
        ({}, True),
        ({"strategy": "GMP"}, True),
        ({"arch": "ResNet20"}, True),
        ({"arch": "ResNet110"}, False),
        ({"arch": "ViTCIFAR"}, False),
        ({"n_epochs": 150}, False),
        ({"strategy": "SimCLR"}, False),
        ({"preset": "quick"}, False),
        ({"dataset": "digits"}, False),
    ],
)
def test_the_medium_preset_is_offered_only_where_its_time_would_hold(given, is_offered):
    job = resolve_job({"dataset": "cifar10", "strategy": "IMP"} | given)
    advice = _long_run_advice(job)
    assert ("--preset medium" in advice) == is_offered
    assert ("--preset quick" in advice) == (given.get("preset") != "quick")


def test_only_a_stored_run_is_said_to_resume():
    job = resolve_job({"dataset": "cifar10"})
    assert _long_run_advice(job).endswith("the same command resumes it.")
    advice = _long_run_advice(
        SimpleNamespace(settings=job.settings, store=SimpleNamespace(is_stored=False))
    )
    assert advice.endswith("a run that is stopped is lost.") and "resumes" not in advice
