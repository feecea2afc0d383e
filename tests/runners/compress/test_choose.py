import itertools

import pytest

from experiments.compression.risk import COLUMNS, Scenario, share_of_bad_winners
from runners.compress.choose import Target, finalists, risk_of_next
from runners.compress.trials import Candidate, Comparison, Measurement, Method, Trial
from tests.support.drills import drill


def test_one_that_passes_hands_its_risk_on_and_one_that_fails_does_not():
    outcomes = [True, True, False, True]
    risks = [risk_of_next(outcomes[:n]) for n in range(5)]
    shares = [1 / 2, 1 / 2 + 1 / 6, 1 / 2 + 1 / 6 + 1 / 12, 1 / 20, 1 / 20 + 1 / 30]
    assert risks == pytest.approx([0.05 * share for share in shares])


def test_the_risks_that_are_used_up_never_exceed_five_percent():
    for outcomes in itertools.product((True, False), repeat=10):
        used = sum(risk_of_next(outcomes[:n]) for n in range(10) if not outcomes[n])
        assert used + risk_of_next(outcomes) < 0.05


def test_a_safe_candidate_is_tested_at_once_and_the_others_last_from_safe_to_bold():
    def trial(drop, n_bytes):
        comparison = Comparison(score=0, drop=drop)
        measured = Measurement(run="", description="", comparison=comparison, n_bytes=n_bytes)
        return Trial(candidate=Candidate(), seconds=1, measured=measured)

    target = Target("size", 100, max_drop=1.0)
    no_gain, outdone = trial(0, 99), trial(0.95, 60)
    found = [no_gain, trial(1.4, 20), outdone, trial(0.1, 70), trial(0.9, 30)]
    assert finalists(target, found, is_at_end=False) == [3]
    found[3] = found[3].model_copy(update={"risk": 0.025})
    assert finalists(target, found, is_at_end=False) == []
    assert finalists(target, found, is_at_end=True) == [4, 1]


def test_a_slow_timing_does_not_rule_out_the_narrower_candidate_of_a_method():
    def trial(pattern, kept, drop, speedup):
        comparison = Comparison(score=0, drop=drop)
        measured = Measurement(
            run="", description="", comparison=comparison, n_bytes=1, speedup=speedup
        )
        candidate = Candidate(method=Method(pattern=pattern), kept=kept)
        return Trial(candidate=candidate, seconds=1, measured=measured)

    target, wide = Target("latency", 100, max_drop=1.0), trial("channel", 0.36, 0.6, 4.9)
    assert finalists(target, [wide, trial("channel", 0.27, 0.9, 4.7)], is_at_end=True) == [0, 1]
    assert finalists(target, [wide, trial("block4", 0.27, 0.9, 4.7)], is_at_end=True) == [0]


@pytest.mark.parametrize(
    ("column", "n_samples", "n_candidates"),
    [
        ("All are finalists", 700, 5),
        ("Three harmless ones first", 5000, 1),
        drill("All are finalists", 2000, 30),
        drill("Resumed twice", 700, 6),
    ],
)
def test_few_searches_end_with_a_winner_just_over_the_bound(column, n_samples, n_candidates):
    scenario = Scenario(n_samples, n_candidates, **COLUMNS[column])
    assert 0 < share_of_bad_winners(scenario, n_searches=600, seed=0) <= 0.05
