import pytest

from runners.compress import display
from runners.compress.choose import Target
from runners.compress.trials import Candidate, Comparison, Measurement, Trial, Uncertainty

TARGET = Target("size", 1000, max_drop=1.0)


def trial(**comparison):
    measured = Measurement(
        run="", description="", comparison=Comparison(score=90, **comparison), n_bytes=500
    )
    return Trial(candidate=Candidate(kept=0.5), seconds=1, measured=measured)


@pytest.mark.parametrize(
    ("limit", "words"),
    [
        (0.9996, "passes: it loses at most 1 on new data"),
        (1.0004, "fails: it loses at most 1.01 on new data"),
        (0.33, "at most 0.33 on new data"),
    ],
)
def test_a_printed_limit_is_on_the_same_side_of_the_bound_as_the_real_one(limit, words):
    found = trial(drop=limit, spread=Uncertainty(n_samples=2, n_values=2))
    test = {"risk": 0.05, "has_passed": TARGET.is_met(found.measured)}
    assert words in display.finalists_outcome(1, found.model_copy(update=test))


def test_a_better_score_is_called_a_gain():
    found = trial(drop=-0.55, counts=(2000, 20, 31))
    assert "It gains 0.55 points in validation" in display.verdict(TARGET, [found])


def test_an_early_end_advises_more_time_only_if_time_was_short():
    assert "26 s left. A larger --time_budget" in display.early_end(TARGET, 26, 90)
    assert "--time_budget" not in display.early_end(TARGET, 1500, 1800)
