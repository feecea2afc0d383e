"""What a criterion is given, and what becomes of its scores."""

import math
import random

import pytest
import torch
from torch import nn

import prunelab
from models.structure.layers import effective_weights
from tests.support import ROOT
from tests.support.cli import interrupted
from tests.support.own_models import loader, net, samples
from tests.support.weight_layers import Medley, normed_convolutions
from utilities.seeding import seeded

BUILT_IN = ("taylor", "fisher", "synflow")
SMALL = "--dataset digits --limit_train 48 --limit_test 16 --batch_size 16"


def pruned(criterion, model=None, data=None, **settings):
    settings = {"n_epochs_per_phase": 0, "verbose": False} | settings
    data = loader(32) if data is None else data
    return prunelab.prune(model or net(), data, criterion=criterion, **settings)


def images():
    with seeded(0):
        return torch.rand(6, 1, 8, 8), torch.arange(6)


def size(weights):
    return {name: weight.abs() for name, weight in weights.items()}


def meddling(model, weights, batches):
    scores = size(weights)
    for features, _ in batches:
        model.train()(features.mul_(torch.rand(1) + random.random()))
    for parameter in model.parameters():
        parameter.data.zero_()
    return scores


@pytest.mark.parametrize(
    "settings",
    [{"allocation": a} for a in ("global", "uniform", "erk", "lamp")] + [{"pattern": "2:4"}],
)
def test_magnitude_as_a_function_gives_magnitudes_bits_whatever_else_it_does(settings):
    settings |= {"n_phases": 2, "n_epochs_per_phase": 1, "retrain_schedule_init": 0.05}
    ours, theirs = (
        pruned(criterion, data=list(loader(32)), retrain_schedule="linear", **settings)
        for criterion in ("magnitude", meddling)
    )
    assert ours.metrics["weights_sha256"] == theirs.metrics["weights_sha256"]


@pytest.mark.parametrize("lowest", [-5.0, -1e30])
def test_the_highest_of_negative_scores_stay_and_what_is_gone_stays_gone(lowest):
    def smallest(weights):
        scores = {name: -(weight * weight / weight).abs() for name, weight in weights.items()}
        scores["head.weight"][0, 0] = lowest
        return scores  # NaN where a weight is gone

    before = net()
    before.head.weight.data[0, 0] = 9
    result = pruned(smallest, before, goal_sparsity=0.75, n_phases=2)
    kept = torch.cat([before.get_parameter(key)[mask] for key, mask in result.masks.items()])
    everything = torch.cat([before.get_parameter(key).flatten() for key in result.masks])
    assert kept.abs().sort().values.equal(everything.abs().sort().values[:88])


@pytest.mark.parametrize("allocation", ["global", "lamp"])
def test_the_channels_of_lowest_score_go(allocation):
    def later(weights):
        rank = torch.arange(32.0) - 50
        return {"body.0.weight": rank[:, None].expand(32, 8), "head.weight": rank.expand(3, 32)}

    result = pruned(later, pattern="channel", target_flops=0.55, allocation=allocation)
    assert result.model.head.weight.equal(net().head.weight[:, 16:])


@pytest.mark.parametrize("criterion", BUILT_IN)
def test_each_criterion_meets_each_pattern_on_normed_weights(criterion):
    with seeded(0):
        model = normed_convolutions()
    single = pruned(criterion, model, images(), goal_sparsity=0.5, criterion_rounds=2)
    assert single.metrics["final"]["modular_sparsity"] == 0.5
    runs = pruned(criterion, model, images(), pattern="2:4", criterion_rounds=2)
    for weight in list(effective_weights(runs.model).values())[1:]:
        assert (weight.reshape(-1, 4) != 0).sum(1).eq(2).all()
    narrow = pruned(criterion, model, images(), pattern="channel", target_flops=0.7)
    assert sum(map(torch.numel, narrow.masks.values())) < sum(
        map(torch.numel, single.masks.values())
    )


@pytest.mark.parametrize("criterion", ["taylor", "fisher"])
def test_recurrent_frozen_and_excluded_weights(criterion):
    with seeded(0):
        model = Medley()
    model.gru.requires_grad_(False)
    result = pruned(criterion, model, images(), goal_sparsity=0.5, exclude="head")
    assert sum(int((~mask).sum()) for mask in result.masks.values()) == 600
    assert 0 < result.masks["gru.weight_hh_l0"].sum() < 192
    assert result.masks["head.weight"].all()


def test_a_tied_weight_is_scored_by_both_of_its_uses():
    with seeded(0):
        model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    model[2].weight = weight = model[0].weight
    features, labels = samples(32)
    nn.functional.cross_entropy(model(features), labels).backward()
    scores = (weight * weight.grad).abs()
    result = pruned("taylor", model, goal_sparsity=0.5)
    assert result.masks["0.weight"].equal(scores > scores.median())


def test_batches_are_the_users_own_in_chunks_and_the_loss_is_too():
    seen = []

    def looking(model, weights, batches, loss):
        seen[:] = [(len(b["x"]), loss(model, b).item(), model.training) for b in batches]
        return size(weights)

    data = [{"x": features} for features, _ in loader()]
    own = {"loss": lambda model, batch: 0 * model(batch["x"]).sum() + 7}
    pruned(looking, data=data, criterion_batches=2, chunk_size=10, **own)
    assert seen == [(10, 7, False), (6, 7, False)] * 2


@pytest.mark.parametrize(
    ("criterion", "message"),
    [
        (lambda weights: list(weights.values()), "returned a list.*dict"),
        (lambda weights: {"head.weight": weights["head.weight"]}, "no scores for body.0.weight"),
        (lambda weights: {"head.wieght": 0}, "no parameter's name. Did you mean head.weight"),
        (lambda weights: {k: w.T for k, w in weights.items()}, r"\[32, 3\] for head.*\[3, 32\]"),
        (lambda weights: dict.fromkeys(weights, 1.0), "a float for head.weight"),
        (lambda weights: {k: w.log() for k, w in weights.items()}, "NaN or infinity for head"),
        (lambda weights: weights["tail"], r"line \d+ of .*test_scoring.py: KeyError: 'tail'"),
        (lambda model, loader: {}, "needs the argument loader.*model, weights, batches"),
    ],
)
def test_a_wrong_criterion_is_told_what_is_wrong(criterion, message):
    with pytest.raises(prunelab.InputError, match=message):
        pruned(criterion)


def test_scores_for_other_parameters_are_passed_over():
    result = pruned(lambda model: size(dict(model.named_parameters())))
    assert result.metrics["weights_sha256"] == pruned("magnitude").metrics["weights_sha256"]


def test_gradients_need_targets():
    with pytest.raises(prunelab.InputError, match="taylor needs a loss"):
        pruned("taylor", data=samples()[0])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--criterion_batches 2", "magnitude uses no data"),
        ("--criterion synflow --criterion_batches 2", "synflow uses no data"),
        ("--criterion random --criterion_rounds 2", "scores once"),
        ("--criterion taylor --criterion_rounds 2 --pattern channel", "scores once a phase"),
        ("--criterion synflow --arch tests/support/weight_layers.py:Reader", "(in lstm)"),
    ],
)
def test_what_cannot_work_is_refused_before_the_source_trains(cli, flags, message):
    flags = flags.replace("tests/", f"{ROOT}/tests/")
    assert message in cli.refusal(f"{SMALL} --strategy IMP {flags}")


def test_allr_restarts_at_the_highest_rate_when_large_weights_go():
    def smallest(weights):
        return {name: -weight.abs() for name, weight in weights.items()}

    model = nn.Linear(8, 3, bias=False)
    history = {"n_epochs": 50, "learning_rate": "(Constant, 0.1)", "n_epochs_per_phase": 1}
    (phase,) = pruned(smallest, model, goal_sparsity=0.25, **history).metrics["phases"]
    assert phase["pruned"]["relative_norm_drop"] > math.sqrt(0.25)
    assert phase["peak_learning_rate"] == pytest.approx(0.1)


@pytest.mark.parametrize("flags", ["taylor", "synflow --criterion_rounds 2"])
def test_a_run_resumes_to_the_same_bits(cli, flags):
    command = f"{SMALL} --strategy BIMP --n_epochs 3 --n_phases 2 --criterion {flags}"
    whole = cli.json(f"{command} --out_dir whole")
    assert interrupted(cli, command, 5)
    assert cli.json(command)["weights_sha256"] == whole["weights_sha256"]
