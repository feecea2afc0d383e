import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats

from utilities.intervals import margin_of_mean, paired_limit, share_interval, skewed_margin


def test_wilsons_interval_is_that_of_newcombes_first_example():
    """Statistics in Medicine 17, 857, table I."""
    assert share_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=5e-5)


def test_students_margin_by_hand():
    assert margin_of_mean([1, 2, 3]) == pytest.approx(4.303 / 3**0.5, abs=1e-3)


@given(st.integers(0, 40), st.integers(1, 40), st.integers(1, 3000), st.floats(0.001, 0.2))
def test_at_the_paired_limit_the_score_test_just_rejects(n_lost, n_gained, n_same, risk):
    """The share that gains is fitted numerically here, and by a formula there."""
    n = n_lost + n_gained + n_same
    drop = paired_limit(n_lost, n_gained, n, risk)

    def misfit(gained):
        shares = [gained + drop, gained, 1 - 2 * gained - drop]
        return -np.dot([n_lost, n_gained, n_same], np.log(shares))

    bounds = max(0, -drop) + 1e-12, (1 - drop) / 2 - 1e-12
    gained = optimize.minimize_scalar(misfit, bounds=bounds, options={"xatol": 1e-12}).x
    z = (n * drop - n_lost + n_gained - 0.5) / np.sqrt(n * (2 * gained + drop - drop**2))
    assert z == pytest.approx(stats.norm.isf(risk), rel=1e-3)


@pytest.mark.parametrize(("n_lost", "n"), [(0, 100), (7, 100), (100, 100), (0, 1)])
def test_where_nothing_can_be_gained_the_limit_is_wilsons_with_continuity_correction(n_lost, n):
    expected = stats.binomtest(n_lost, n).proportion_ci(method="wilsoncc").high
    assert paired_limit(n_lost, 0, n, 0.025) == pytest.approx(expected)


@pytest.mark.parametrize("risk", [0.05, 0.025, 0.002])
@pytest.mark.parametrize("gained", [0, 0.001, 0.01])
@pytest.mark.parametrize("n", [400, 610, 700, 2000, 5000])
def test_the_exact_chance_to_pass_at_the_bound_is_within_the_risk(n, gained, risk):
    chance, n_lost = 0, 0
    for n_gained in range(int(stats.binom.isf(1e-9, n, gained)) + 1):
        while paired_limit(n_lost, n_gained, n, risk) <= 0.01:
            n_lost += 1
        passing = stats.binom.cdf(n_lost - 1, n - n_gained, (gained + 0.01) / (1 - gained))
        chance += stats.binom.pmf(n_gained, n, gained) * passing
    assert chance <= risk and (chance > risk / 3 or n * risk < 50)


def test_the_limit_of_a_skewed_mean_keeps_the_risk_that_students_exceeds():
    values = np.random.default_rng(0).lognormal(0, 1.5, (4000, 200))
    means, errors, true_mean = values.mean(1), stats.sem(values, 1), np.exp(1.5**2 / 2)
    steps = 2 * (values.max(1) - means) / 200
    margins = [skewed_margin(e, 200, step, 0.05) for e, step in zip(errors, steps, strict=True)]
    assert np.mean(means + stats.t.isf(0.05, 199) * errors < true_mean) > 0.1
    assert np.mean(means + margins < true_mean) <= 0.05
