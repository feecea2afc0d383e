import pytest

from runners.compress import wording
from runners.compress.aims import Aim
from runners.compress.candidates import Candidate, Comparison, Finding, Measured

AIM = Aim("size", 1000, max_drop=1.0, n_planned=1)


def finding(**comparison):
    measured = Measured(
        run="", description="", comparison=Comparison(score=90, **comparison), n_bytes=500
    )
    return Finding(candidate=Candidate(kept=0.5), seconds=1, measured=measured)


@pytest.mark.parametrize(
    ("limit", "words"),
    [
        (0.9996, "at most 1 on new data. It is the best"),
        (1.0004, "at most 1.01 on new data. That exceeds the bound"),
        (0.33, "at most 0.33 on new data"),
    ],
)
def test_a_printed_limit_is_on_the_same_side_of_the_bound_as_the_real_one(limit, words):
    found = finding(drop=limit, parts=(limit, limit))
    assert words in wording.verdict(found, AIM, [found])


def test_a_better_score_is_called_a_gain():
    found = finding(drop=-0.55, counts=(2000, 20, 31))
    assert "It gains 0.55 points in validation" in wording.verdict(found, AIM, [found])


def test_an_early_end_advises_more_time_only_if_time_was_short():
    barely = [finding(drop=0.25, counts=(2000, 32, 27))]
    assert AIM.best(barely)
    assert "margin" in wording.early_end(AIM, barely, 26, 90)
    assert "26 s left. A larger --time_budget" in wording.early_end(AIM, [], 26, 90)
    assert "--time_budget" not in wording.early_end(AIM, [], 1500, 1800)
