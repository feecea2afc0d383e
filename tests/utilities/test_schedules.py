import pytest

from strategies.pruning.retraining import Retraining
from tests.support import intended, reference
from utilities.errors import InputError
from utilities.schedules import RateHistory, canonical_schedule, training_schedule

CASES = reference("schedules")
TRAINING = {case["id"]: case for case in CASES["training"]}


def close_to(values):
    return pytest.approx(values, abs=CASES["abs_tolerance"], rel=0)


@pytest.mark.parametrize("case", CASES["training"], ids=lambda case: case["id"])
def test_training_schedule(case):
    keys = ("learning_rate", "n_epochs", "steps_per_epoch", "n_epochs_warmup")
    schedule = training_schedule(*(case[key] for key in keys))
    n_steps = case["n_epochs"] * case["steps_per_epoch"]
    assert [schedule(step) for step in range(n_steps)] == close_to(intended(case, "lr"))


@pytest.mark.parametrize("case", CASES["retraining"], ids=lambda case: case["id"])
def test_retraining_schedule(case):
    training = TRAINING[case["training"]]
    retraining = Retraining(
        case["retrain_schedule"],
        case["retrain_epochs"],
        training["steps_per_epoch"],
        RateHistory(tuple(training["lr"]), training["n_epochs"], training["n_epochs_warmup"]),
        case.get("retrain_schedule_init"),
        case.get("retrain_schedule_warmup"),
        case.get("relative_norm_drop", 0),
        case.get("pruned_fraction", 0),
    )
    schedule = retraining.schedule()
    assert [schedule(step) for step in range(retraining.n_steps)] == close_to(intended(case, "lr"))
    assert schedule(retraining.n_steps) >= 0
    if "peak" in case:
        assert retraining.peak == close_to(case["peak"])


def test_rewinding_replays_the_same_epochs_under_another_batch_size():
    history = RateHistory((4, 4, 3, 3, 2, 2, 1, 1), n_epochs=4)
    schedule = Retraining("LRW", 2, steps_per_epoch=3, history=history).schedule()
    assert [schedule(step) for step in range(6)] == [2, 2, 2, 1, 1, 1]


def test_the_warm_up_may_start_and_the_cosine_may_end_above_zero():
    schedule = training_schedule("(Cosine, 1, 0.2)", 4, 1, n_epochs_warmup=2, warmup_start=0.5)
    assert [schedule(step) for step in range(5)] == pytest.approx([0.5, 0.75, 1, 0.6, 0.2])


def test_a_milestone_may_lie_within_an_epoch():
    schedule = training_schedule("(MultiStepLR, 1, [1.35], 0.5)", 2, steps_per_epoch=20)
    assert (schedule(26), schedule(27)) == (1, 0.5)


@pytest.mark.parametrize(
    "text", ["multisteplr,1e-1,[180|90],.1", " ( MULTISTEPLR , 0.10, [90.0, 180], 0.1 ) "]
)
def test_spellings_of_a_schedule_are_one(text):
    assert canonical_schedule(text) == "(MultiStepLR, 0.1, [90|180], 0.1)"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("0.1", r"\(Constant, 0.1\)"),
        ("(Linar, 0.1)", "Did you mean Linear"),
        ("(StepLR, 0.1, 5)", "RATE, EPOCHS, FACTOR"),
        ("(StepLR, 0.1, 0, 0.1)", "above 0"),
        ("(Linear, nan)", "finite"),
        ("(Linear, fast)", "not a number"),
        ("(ExponentialLR, 0.1, 2)", "at most 1"),
    ],
)
def test_a_bad_schedule_is_explained(text, message):
    with pytest.raises(InputError, match=message):
        canonical_schedule(text)


def test_short_epochs_count_as_their_share():
    history = RateHistory(tuple(1 / n for n in range(1, 41)), 10, 0)
    short = {"n_epochs": 4, "steps_per_epoch": 2, "history": history, "epoch_share": 0.5}
    assert Retraining("ALLR", **short).peak == pytest.approx(0.2)
    assert list(map(Retraining("LRW", **short).schedule(), range(8))) == list(history.rates[-8:])
