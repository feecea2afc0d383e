"""`--target_speedup`, on a machine whose clock the tests control."""

import pytest
import torch
from torch import nn

import prunelab
from strategies.pruning import speed
from tests.support.cli import interrupted
from utilities import latency

SOURCE = "--dataset digits --arch SimpleCNN --n_epochs 1 --limit_train 96 --limit_test 40"


def layers_of(model):
    return {n: m for n, m in model.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)}


class Machine:
    """A layer takes a second for each nonzero weight, times its factor, and a call 500 more."""

    def __init__(self, monkeypatch, **factors):
        self.factors = factors
        monkeypatch.setattr(speed, "layer_seconds", self.layer_seconds)
        monkeypatch.setattr(
            speed.SpeedTarget, "_speedup", lambda target, model: self.speedup(target.source, model)
        )

    def layer_seconds(self, model, *_):
        layers = layers_of(model).items()
        return {
            f"{n}.weight": self.factors.get(n, 1) * int(m.weight.count_nonzero()) for n, m in layers
        }

    def speedup(self, source, model):
        old, new = (500 + sum(self.layer_seconds(m).values()) for m in (source, model))
        return old / new


def chain():
    layers = {"a": nn.Linear(16, 96), "b": nn.Linear(96, 96), "c": nn.Linear(96, 96)}
    model = nn.Sequential()
    for name, layer in (layers | {"d": nn.Linear(96, 4)}).items():
        model.add_module(name, layer)
    return model


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"pattern": "block4"},
        {"pattern": "channel", "channel_multiple": 1},
        {"pattern": "channel", "channel_multiple": 1, "allocation": "error"},
    ],
    ids=str,
)
def test_the_model_lands_on_the_target(monkeypatch, settings):
    machine, model = Machine(monkeypatch, b=5), chain()
    samples = torch.randn(64, 16)
    result = prunelab.prune(model, samples, strategy="OneShot", target_speedup=3, **settings)
    assert machine.speedup(model, result.model) == pytest.approx(3, rel=0.04)


def test_a_layer_loses_weights_by_the_time_that_they_take(monkeypatch):
    Machine(monkeypatch, a=0, b=20)
    result = prunelab.prune(chain(), torch.randn(64, 16), strategy="OneShot", target_speedup=3)
    zeros = {n: float((m.weight == 0).float().mean()) for n, m in layers_of(result.model).items()}
    assert zeros["a"] == 0 and zeros["b"] > zeros["c"] + 0.2


def test_a_target_out_of_reach_names_the_most(monkeypatch):
    Machine(monkeypatch)
    # 2.5% of 20,352 weights take 509 seconds, and 20,852 / 1,009 is 20.7.
    with pytest.raises(prunelab.InputError, match=r"out of reach.* 20\.\d\d\. "):
        prunelab.prune(chain(), torch.randn(64, 16), strategy="OneShot", target_speedup=30)


@pytest.mark.parametrize("pattern", ["unstructured", "channel"])
def test_verify_and_a_resume_read_the_timings_back(cli, monkeypatch, pattern):
    Machine(monkeypatch)
    command = f"{SOURCE} --strategy IMP --pattern {pattern} --target_speedup 2 --n_phases 2"
    result = cli.json(command)
    while interrupted(cli, f"{command} --out_dir broken", step=2):
        pass
    resumed = cli.json(f"{command} --out_dir broken")
    assert all(resumed[key] == result[key] for key in ("weights_sha256", "timings"))
    monkeypatch.setattr(Machine, "speedup", lambda *_: pytest.fail("it was timed again"))
    assert cli.json(f"verify {result['run_dir']}")["identical"]


@pytest.mark.drill
@pytest.mark.parametrize("pattern", ["unstructured", "channel"])
def test_the_real_runtimes_are_timed(monkeypatch, pattern):
    monkeypatch.setattr(latency, "SECONDS", 0)
    with pytest.raises(prunelab.InputError, match=r"the most that this pattern gives is \d"):
        prunelab.prune(chain(), torch.randn(8, 16), pattern=pattern, target_speedup=1e6)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--target_speedup 2 --goal_sparsity 0.5", "both goals"),
        ("--target_speedup 2 --pattern channel --target_flops 0.5", "both goals"),
        ("--target_speedup 2 --pattern 2:4", "fixes the sparsity"),
        ("--target_speedup 2 --allocation uniform", "Drop --allocation"),
        ("--target_speedup 1", "greater than 1"),
        ("--speed_batch_size 4", "without --target_speedup"),
    ],
)
def test_refusals(cli, flags, cause):
    assert cause in cli.refusal(f"{SOURCE} --strategy IMP {flags}")
