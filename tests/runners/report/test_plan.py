import pytest

from runners.report.plan import _should_offer_medium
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
    assert _should_offer_medium(job.settings) == is_offered
