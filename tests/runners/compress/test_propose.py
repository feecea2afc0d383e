"""The proposer, in a world where each candidate's loss, cost and time follow a formula."""

import pytest

from runners.compress.choose import Target
from runners.compress.propose import Proposer
from runners.compress.settings import METHODS
from runners.compress.trials import Candidate, Comparison, Measurement, Method, TrainingSpeed, Trial

SOURCE_BYTES, STEP_SECONDS, OVERHEAD = 10**6, 0.5, 30
MENDABLE = 30  # a drop of int8 that repairs undo


def true_drop(candidate, int8_drop=0.02):
    pruning = (
        0.15 * (1 / candidate.kept - 1) ** 1.7 * (4 if candidate.method.pattern == "channel" else 1)
    )
    rounding = {None: 0, 8: int8_drop, 7: int8_drop, 6: 0.1, 5: 0.9, 4: 3}[candidate.method.bits]
    rounding = 0.02 if candidate.method.is_repaired and int8_drop == MENDABLE else rounding
    return min(80, pruning / (1 + all_steps(candidate) / 200) + rounding)


def all_steps(candidate):
    """Half of what earlier retrainings have gained survives further pruning."""
    return candidate.n_steps + all_steps(candidate.start) / 2 if candidate else 0


def searched(
    target,
    format,
    int8_cost=0.5,
    budget=1800,
    fails=lambda candidate: False,
    int8_drop=0.02,
    n_samples=20_000,
):
    trials, left = [], budget
    speed = TrainingSpeed(optimizer="muon", step_seconds=STEP_SECONDS)
    proposer = Proposer(target, format, METHODS, budget, 300, lambda: speed, trials)
    while candidate := proposer.next(lambda: left):  # noqa: B023
        searching = (
            max(0.3 * candidate.n_steps, 60) if candidate.n_steps and not candidate.rate else 0
        )
        left -= (seconds := OVERHEAD + (candidate.n_steps + searching) * STEP_SECONDS)
        bits, n_lost = (
            candidate.method.bits,
            round(true_drop(candidate, int8_drop) / 100 * n_samples),
        )
        share = (candidate.kept + 0.1) / 1.1
        measured = Measurement(
            run="",
            description="",
            comparison=Comparison(
                score=0, drop=true_drop(candidate, int8_drop), counts=(n_samples, n_lost + 20, 20)
            ),
            n_bytes=round(SOURCE_BYTES * share * (bits or 32) / 32),
            speedup=1 / (share * (int8_cost if bits else 1)),
            rate=0.01 if candidate.n_steps else None,
            step_seconds=STEP_SECONDS if candidate.n_steps else None,
            steps=[("", {})],
        )
        outcome = {"failure": "No."} if fails(candidate) else {"measured": measured}
        trials.append(Trial(candidate=candidate, seconds=seconds, **outcome))
        assert len(trials) < 30
    assert left >= 0
    return trials


def test_it_ends_near_the_bound_with_a_retrained_candidate():
    target = Target("latency", SOURCE_BYTES, max_drop=1.0)
    trials = searched(target, "compact")
    best = target.best(trials).candidate
    assert best.method == Method(pattern="block4", bits=8) and best.n_steps
    assert 0.5 < true_drop(best) < 1
    assert sum(trial.seconds for trial in trials if trial.candidate.n_steps) > 900


@pytest.mark.parametrize(("int8_cost", "bits"), [(0.5, 7), (1.3, None)])
def test_bits_are_used_only_where_they_were_faster(int8_cost, bits):
    trials = searched(Target("latency", SOURCE_BYTES, max_drop=1.0), "onnx", int8_cost)
    assert {trial.candidate.method for trial in trials[1:]} == {
        Method(pattern="channel", bits=bits)
    }


def test_a_compact_file_gets_the_fewest_bits_that_leave_room_for_pruning():
    target = Target("size", SOURCE_BYTES, max_drop=1.0)
    trials = searched(target, "compact")
    assert [t.candidate.method.bits for t in trials if not t.candidate.method.pattern] == [8, 6, 5]
    assert target.best(trials).candidate.method == Method(pattern="unstructured", bits=6)


def test_a_target_is_reached_narrowly_and_with_the_longest_retraining():
    target = Target("latency", SOURCE_BYTES, max_cost=1 / 3)
    trials = searched(target, "onnx", int8_cost=1.3)
    best = target.best(trials)
    assert 3 <= best.measured.speedup < 3.3
    assert all_steps(best.candidate) == max(all_steps(trial.candidate) for trial in trials) > 1000


def test_what_fails_is_left_and_the_rest_goes_on():
    target = Target("latency", SOURCE_BYTES, max_drop=5.0)
    trials = searched(target, "onnx", fails=lambda a: a.method.bits or a.kept < 0.4)
    assert [trial.candidate.method.bits for trial in trials].count(7) == 1
    assert 0.4 <= target.best(trials).candidate.kept < 0.6
    assert len(searched(target, "onnx", fails=lambda candidate: True)) == 3


@pytest.mark.parametrize("int8_drop", [0.0, 0.2, 0.4, 0.5, 0.6, 0.9])
@pytest.mark.parametrize("format", ["compact", "onnx"])
def test_near_the_margin_no_winner_is_lost_again_and_pruning_goes_on(int8_drop, format):
    target = Target("latency", SOURCE_BYTES, max_drop=1.0)
    trials = searched(target, format, int8_drop=int8_drop, n_samples=5000)
    winners = filter(None, (target.best(trials[:n]) for n in range(len(trials) + 1)))
    speedups = [winner.measured.speedup for winner in winners]
    assert speedups == sorted(speedups) and any(trial.candidate.n_steps for trial in trials)


def test_floats_stand_in_for_bits_that_ruin_the_model_or_fail_after_pruning():
    target = Target("latency", SOURCE_BYTES, max_cost=0.4)
    assert target.best(searched(target, "onnx", int8_drop=40)).candidate.method.bits is None
    target = Target("latency", SOURCE_BYTES, max_drop=1.0)
    trials = searched(target, "onnx", 0.85, fails=lambda a: a.method.bits and a.method.pattern)
    assert target.best(trials).candidate.method == Method(pattern="channel")


def test_a_wide_margin_alone_spends_no_time_on_floats():
    margin = Comparison(score=0, drop=0, counts=(500, 0, 0)).limit(0.035)
    target = Target("latency", SOURCE_BYTES, max_drop=4, least_limit=margin)
    trials = searched(target, "onnx", int8_drop=0.4, n_samples=500)
    assert trials[0].measured.comparison.limit(0.035) > 0.6 * 4
    assert len(trials) > 2 and all(trial.candidate.method.bits for trial in trials)


def test_floats_are_tried_where_bits_leave_little_room_within_the_bound():
    target = Target("latency", SOURCE_BYTES, max_drop=1.4)
    trials = searched(target, "onnx", int8_drop=0.55, n_samples=2000)
    assert target.is_met(trials[0].measured)
    assert Method(pattern="channel") in [trial.candidate.method for trial in trials]


def test_a_target_that_the_source_meets_needs_no_search():
    assert searched(Target("size", SOURCE_BYTES, max_cost=1.5), "compact") == []


def test_milder_pruning_is_tried_where_pruning_adds_little_speed_to_the_bits():
    """Figures of a ResNet-56 in ONNX Runtime, where 42% fewer FLOPs save a sixth of the time."""
    method, trials = Method(pattern="channel", bits=7), []
    for candidate, seconds, n_lost, n_gained, speedup in [
        (Candidate(method=Method(bits=7)), 30, 13, 10, 1.54),
        (Candidate(method=method, kept=0.6), 44, 150, 70, 1.77),
        (Candidate(method=method, kept=0.58, n_steps=419, rate=0.003), 430, 125, 71, 1.85),
    ]:
        counts = (5000, n_lost, n_gained)
        comparison = Comparison(score=0, drop=(n_lost - n_gained) / 50, counts=counts)
        measured = Measurement(
            run="", description="", comparison=comparison, n_bytes=1, speedup=speedup, rate=0.003
        )
        trials.append(Trial(candidate=candidate, seconds=seconds, measured=measured))
    target, speed = (
        Target("latency", SOURCE_BYTES, max_drop=1.0),
        TrainingSpeed(optimizer="muon", step_seconds=1),
    )
    proposer = Proposer(target, "onnx", METHODS, 1800, 352, lambda: speed, trials)
    following = proposer.next(lambda: 1230)
    assert following.method == method and following.n_steps and 0.65 < following.kept < 0.9


def test_a_retraining_that_went_too_far_does_not_send_the_next_back_to_a_harmless_one_shot():
    """Figures of a ResNet-56. The drop is 0.06 points at 35% and 1.2 at 17%."""
    method, trials = Method(pattern="unstructured"), []
    for candidate, n_lost, speedup in [
        (Candidate(method=method, kept=0.35), 3, 3.2),
        (Candidate(method=method, kept=0.166, n_steps=241), 60, 4.3),
    ]:
        comparison = Comparison(score=0, drop=n_lost / 50, counts=(5000, n_lost, 0))
        measured = Measurement(
            run="", description="", comparison=comparison, n_bytes=1, speedup=speedup
        )
        trials.append(Trial(candidate=candidate, seconds=30, measured=measured))
    target = Target("latency", SOURCE_BYTES, max_drop=1.0)
    speed = TrainingSpeed(optimizer="muon", step_seconds=0.1)
    proposer = Proposer(target, "sparse_onnx", ["sparsity"], 1800, 352, lambda: speed, trials)
    assert 0.2 < proposer.next(lambda: 1200).kept < 0.27


def test_the_retrained_candidates_range_from_safe_to_beyond_the_forecast_bound():
    target = Target("size", SOURCE_BYTES, max_drop=1.0)
    drops = [true_drop(f.candidate) for f in searched(target, "compact") if f.candidate.n_steps]
    assert min(drops) < 0.75 and max(drops) > 1


def test_each_retraining_goes_on_from_the_one_before_and_the_budget_is_used():
    trials = searched(Target("latency", SOURCE_BYTES, max_drop=1.0), "onnx")
    retrained = [trial.candidate for trial in trials if trial.candidate.n_steps]
    assert len(retrained) > 2 and [c.start for c in retrained[1:]] == retrained[:-1]
    assert trials[0].candidate == Candidate(method=Method(bits=7))
    assert sum(trial.seconds for trial in trials) > 0.9 * 1800


@pytest.mark.parametrize(("int8_drop", "n_repaired"), [(0.02, 0), (40, 1)])
def test_repairs_are_left_out_where_they_are_not_needed_or_do_not_help(int8_drop, n_repaired):
    trials = searched(Target("latency", SOURCE_BYTES, max_drop=1.0), "onnx", int8_drop=int8_drop)
    assert sum(trial.candidate.method.is_repaired for trial in trials) == n_repaired


def test_repairs_that_save_int8_go_into_the_later_candidates():
    target = Target("latency", SOURCE_BYTES, max_drop=1.0)
    best = target.best(searched(target, "onnx", int8_drop=MENDABLE))
    assert best.candidate.method == Method(pattern="channel", bits=7, is_repaired=True)
