"""`--scoring False`."""

import pytest

from strategies.registry import STRATEGIES
from strategies.tasks.evaluation import Evaluator
from tests.support.drills import drills_except
from tests.support.each_strategy import PRETRAINING, short

DATA = "--dataset digits --limit_train 64 --limit_test 20 --n_epochs 3"
SCORED_ALWAYS = [*PRETRAINING, "LinearProbe"]


@pytest.mark.parametrize(
    "name", drills_except(["IMP", "PTQ"], [n for n in STRATEGIES if n not in SCORED_ALWAYS])
)
@pytest.mark.usefixtures("no_figures")
def test_it_scores_no_split_and_gives_the_same_weights(cli, monkeypatch, name):
    scored = cli.json(f"{DATA} {short(name)}")  # and with it any source
    monkeypatch.setattr(Evaluator, "_pass", lambda *_: pytest.fail("A split was scored."))
    unscored = cli.json(f"{DATA} {short(name)} --scoring False")
    assert "test" not in unscored["final"] | unscored.get("trained", {})
    assert unscored["weights_sha256"] == scored["weights_sha256"]
    assert cli("runs").code == cli("report --output out").code == 0


@pytest.mark.parametrize("name", SCORED_ALWAYS)
def test_what_exists_to_be_scored_refuses_it(cli, name):
    assert "--scoring" in cli.refusal(f"{DATA} {short(name)} --scoring False")
