"""What a Pruner prunes and when, what it leaves behind, and how it resumes."""

import copy
import io
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from prunelab import Diverged, InputError, Pruner
from tests.support import replay
from tests.support.own_loop import assert_same_weights, loss, n_zeros, network, sgd, train

TRACES = [
    case
    for case in replay.TRACES["cases"]
    if case["config"]["strategy"] in ("GMP", "IMP") and not case["config"].get("allow_recovering")
]


def pruning(model=None, **settings):
    model = network() if model is None else model
    optimizer = sgd(model)
    return model, optimizer, Pruner(model, optimizer, **{"n_steps": 20} | settings)


@pytest.mark.parametrize("case", TRACES, ids=lambda case: case["id"])
def test_a_plain_loop_gives_the_reference_traces(case):
    config, expected = case["config"], case.get("expected") or case["intended"]
    n_trained, n_steps = 7 * config["n_epochs"], len(expected["lr"])
    linear = [0.2 * (1 - step / n_trained) for step in range(n_trained)]
    if config["strategy"] == "IMP":
        model = replay.network(case["pretrained_weights"], case.get("pretrained_biases"))
        settings = {"strategy": "IMP", "n_phases": config["n_phases"], "rate_history": linear}
    else:
        model = replay.network(replay.TRACES["initial_weights"])
        settings = {"pruning_interval": 7 * config["pruning_interval"]}
    optimizer = torch.optim.SGD(model.parameters(), 0.2, 0.9, weight_decay=0.01, nesterov=True)
    goal = config["goal_sparsity"]
    pruner = Pruner(model, optimizer, n_steps=n_steps, goal_sparsity=goal, **settings)
    pruner.start()
    rates, losses = [], []
    for step in range(n_steps):
        if config["strategy"] == "GMP":
            optimizer.param_groups[0]["lr"] = linear[step]
        batch = replay.TRACES["batches"][step % 7]
        inputs, targets = replay.doubles(batch["x"]), torch.tensor(batch["y"])
        optimizer.zero_grad()
        (value := functional.cross_entropy(model(inputs), targets)).backward()
        rates.append(optimizer.param_groups[0]["lr"])
        losses.append(value.item())
        optimizer.step()
        pruner.step()
    pruner.finish()
    assert rates == pytest.approx(expected["lr"], abs=1e-6)
    assert losses == pytest.approx(expected["loss"], abs=1e-6)
    for layer, weights in zip(model[::2], expected["final_weights"], strict=True):
        torch.testing.assert_close(layer.weight.data, replay.doubles(weights), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "counts"),
    [
        # 160 * (1 - (1 - k / 3) ** 3) for k = 1, 2, 3
        ({"pruning_interval": 2}, [0, 113, 113, 154, 154, 160, 160, 160, 160, 160]),
        ({"n_steps_dense": 4}, [0, 0, 0, 0, 113, 154, 160, 160, 160, 160]),
        # 200 * (1 - 0.2 ** (j / 3)) for j = 1, 2, 3
        ({"strategy": "imp", "n_phases": 3}, [83, 132, 132, 160, 160, 160, 160, 160, 160, 160]),
        ({"strategy": "IMP", "n_steps_dense": 3}, [0, 0, 160, 160, 160, 160, 160, 160, 160, 160]),
    ],
)
def test_the_zeros_follow_the_schedule_and_stay_past_its_end(settings, counts):
    model, optimizer, pruner = pruning(n_steps=8, goal_sparsity="80%", **settings)
    for step, count in enumerate(counts):
        train(model, optimizer, pruner, [step])
        assert (n_zeros(model), pruner.sparsity) == (count, count / 200)


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"allocation": "uniform"}, {"0.weight": 16, "2.weight": 4}),
        ({"allocation": "erk"}, {"0.weight": 13, "2.weight": 7}),  # as 26 to 14
        ({"layer_floor": "10%"}, {"0.weight": 16, "2.weight": 4}),
        ({"exclude": "head"}, {"0.weight": 16}),
        ({"exclude": ["0"], "n_phases": None}, {"2.weight": 4}),
    ],
)
def test_the_layers_share_what_is_kept_as_asked(settings, kept):
    model, optimizer, pruner = pruning(**settings)
    train(model, optimizer, pruner, range(20))
    assert {key: int(mask.sum()) for key, mask in pruner.masks.items()} == kept
    assert n_zeros(model) == 9 * sum(kept.values())


@pytest.mark.parametrize("settings", [{}, {"strategy": "IMP", "n_phases": 3}])
def test_a_pattern_keeps_n_of_every_m_inputs_and_names_the_layers_that_it_spares(settings, caplog):
    model, optimizer, pruner = pruning(pattern="1:4", **settings)
    train(model, optimizer, pruner, range(3))
    assert 0 < pruner.sparsity < 0.75
    train(model, optimizer, pruner, range(3, 20))
    assert model[0].weight.view(-1, 4).count_nonzero(dim=1).tolist() == [1] * 40
    assert model[2].weight.all()
    assert "not pruned: 2.weight (the inputs are no multiple of 4)" in caplog.text


def test_a_head_that_is_tied_to_an_embedding_is_left_alone(caplog):
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9))
    model[2].weight = model[0].weight
    _, _, pruner = pruning(model, strategy="IMP", goal_sparsity=0.5)
    pruner.start()
    assert model[0].weight.all() and n_zeros(model) == 8
    assert pruner.left_alone == {"0.weight": "tied to the embedding 0"}
    assert "0.weight (tied to the embedding 0)" in caplog.text


@pytest.mark.parametrize(("goal", "count"), [(0.75, 150), (0.25, 100)])
def test_zeros_that_the_model_has_by_the_first_step_are_kept(goal, count, caplog):
    model, optimizer, pruner = pruning(goal_sparsity=goal, n_steps=3)
    model[0].weight.data[:, :10] = 0
    train(model, optimizer, pruner, range(1))
    assert n_zeros(model) == max(100, round(100 + (count - 100) * 7 / 8))
    train(model, optimizer, pruner, range(1, 3))
    assert n_zeros(model) == count and not model[0].weight[:, :10].any()
    assert ("past goal_sparsity" in caplog.text) == (goal < 0.5)


def test_a_layer_that_starts_as_zeros_is_free_to_learn():
    model = network()
    nn.init.zeros_(model[2].weight)
    train(*pruning(model, n_steps_dense=5), range(2))
    assert model[2].weight.all()


def test_frozen_and_emptied_layers_are_named_once(caplog):
    model = network()
    model[2].weight.requires_grad_(False).mul_(1e-6)
    train(*pruning(model), range(20))
    assert caplog.text.count("does not train 2.weight") == 1
    assert caplog.text.count("has emptied 2:") == 1


def test_weights_that_are_not_finite_are_not_ranked():
    model, _, pruner = pruning(strategy="IMP")
    model[0].weight.data[0, 0] = torch.nan
    with pytest.raises(Diverged):
        pruner.start()


@pytest.mark.parametrize(
    ("n_done", "count", "warning"),
    [
        (0, 0, "after 0 of 8 steps. The model stays 0.00% sparse"),
        (2, 113, "after 2 of 8 steps. The model stays 56.50% sparse"),
        (6, 160, "its retraining was cut short"),
        (8, 160, None),
    ],
)
def test_an_early_finish_prunes_no_more_and_says_so(n_done, count, warning, caplog):
    model, optimizer, pruner = pruning(n_steps=8, pruning_interval=2, goal_sparsity=0.8)
    train(model, optimizer, pruner, range(n_done))
    pruner.finish()
    pruner.finish()
    assert n_zeros(model) == count
    assert [warning in message for message in caplog.messages] == [True] * bool(warning)
    with pytest.raises(InputError, match="has finished"):
        pruner.step()


@pytest.mark.parametrize("is_dropped", [False, True])
def test_nothing_stays_of_a_pruner_that_is_finished_or_dropped(is_dropped):
    model, optimizer, pruner = pruning(strategy="IMP")
    train(model, optimizer, pruner, range(20))
    if is_dropped:
        del pruner
    else:
        pruner.finish()
    for ours, stock in zip(model.modules(), network().modules(), strict=True):
        assert vars(ours).keys() == vars(stock).keys()
    assert list(model.state_dict()) == ["0.weight", "0.bias", "2.weight", "2.bias"]
    assert not any(vars(p) or p._post_accumulate_grad_hooks for p in model.parameters())
    assert not optimizer._optimizer_step_pre_hooks and not optimizer._optimizer_step_post_hooks
    assert optimizer.param_groups[0].keys() == sgd(model).param_groups[0].keys()


def test_no_random_stream_is_touched():
    def streams():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    model = network()
    nn.utils.parametrizations.spectral_norm(model[0])
    before = streams()
    model, optimizer, pruner = pruning(model, strategy="IMP", n_phases=2, n_steps=4)
    train(model, optimizer, pruner, range(4))
    pruner.finish()
    assert streams() == before


def test_a_copy_of_the_model_is_not_pruned_with_it():
    model, optimizer, pruner = pruning()
    train(model, optimizer, pruner, range(5))
    loss(twin := copy.deepcopy(model), 0).backward()
    assert twin[2].weight.grad[~pruner.masks["2.weight"]].any()


def test_the_repr_tells_how_far_it_is():
    model, optimizer, pruner = pruning(n_steps=1000, strategy="IMP", pattern="1:2")
    train(model, optimizer, pruner, range(2))
    assert repr(pruner) == (
        "Pruner(IMP with ALLR, step 2 of 1,000, 50.0% of 200 weights pruned, goal 50.0% as 1:2)"
    )


@pytest.mark.parametrize("n_done", [0, 2, 4, 8, 9])
@pytest.mark.parametrize("is_pruner_loaded_first", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"strategy": "IMP", "n_phases": 3},
        {"strategy": "IMP", "n_phases": 2, "n_steps_dense": 4, "retrain_schedule": "SLR"},
    ],
)
def test_a_resumed_loop_equals_an_unbroken_one(settings, is_pruner_loaded_first, n_done):
    def parts(seed):
        optimizer = torch.optim.AdamW((model := network(seed)).parameters(), 0.01)
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    model, optimizer, scheduler = first = parts(0)
    pruner = Pruner(model, optimizer, n_steps=12, **settings)
    train(model, optimizer, pruner, range(n_done), scheduler)
    torch.save([part.state_dict() for part in (pruner, *first)], file := io.BytesIO())
    rates = train(model, optimizer, pruner, range(n_done, 12), scheduler)

    pruner_state, *states = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed, optimizer, scheduler = second = parts(1)
    if is_pruner_loaded_first:
        (pruner := Pruner(resumed, optimizer, n_steps=12, **settings)).load_state_dict(pruner_state)
    for part, state in zip(second, states, strict=True):
        part.load_state_dict(state)
    if not is_pruner_loaded_first:
        (pruner := Pruner(resumed, optimizer, n_steps=12, **settings)).load_state_dict(pruner_state)
    assert train(resumed, optimizer, pruner, range(n_done, 12), scheduler) == rates
    assert_same_weights(resumed, model)


def test_the_state_of_another_pruner_is_refused():
    state = pruning()[2].state_dict()
    with pytest.raises(InputError, match="had n_steps=20, not 30"):
        pruning(n_steps=30)[2].load_state_dict(state)
    with pytest.raises(InputError, match=r"another model. They differ at 2\.weight"):
        pruning(network()[:1])[2].load_state_dict(state)
    with pytest.raises(InputError, match="not the state of a Pruner"):
        pruning()[2].load_state_dict(network().state_dict())


@pytest.mark.parametrize("calls", ["on each micro-batch", "never", "twice"])
@pytest.mark.parametrize("settings", [{}, {"strategy": "IMP", "n_phases": 3}])
def test_steps_are_counted_at_the_optimizer(settings, calls):
    def trained(n_between, n_after):
        model, optimizer, pruner = pruning(n_steps=9, **settings)
        pruner.start()
        for step in range(9):
            for part in range(3):
                loss(model, 3 * step + part).backward()
                for _ in range(n_between):
                    pruner.step()
            optimizer.step()
            optimizer.zero_grad()
            for _ in range(n_after):
                pruner.step()
        pruner.finish()
        assert (pruner.n_steps_done, n_zeros(model)) == (9, 180)
        return model

    counts = {"on each micro-batch": (1, 0), "never": (0, 0), "twice": (0, 2)}
    assert_same_weights(trained(*counts[calls]), trained(0, 1))


@pytest.mark.parametrize("is_graph_older", [False, True])
@pytest.mark.parametrize("settings", [{}, {"strategy": "IMP", "n_phases": 3}])
def test_steps_that_a_cuda_graph_replays_are_counted(settings, is_graph_older, monkeypatch):
    """A replay changes gradients and weights, but runs no hook and raises no tensor's version."""
    model, twin = network(), network()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    pruner = Pruner(model, optimizer, n_steps=20, **settings)
    pruner.start()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    if not is_graph_older:
        optimizer.step()  # without gradients it changes nothing, as a capture does
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    for number in range(20):
        if number % 7 == 6:  # a last batch of another size does not fit the graph
            train(model, optimizer, pruner, [number])
            continue
        twin.load_state_dict(model.state_dict())
        gradients = torch.autograd.grad(loss(twin, number), list(twin.parameters()))
        for weight, gradient in zip(model.parameters(), gradients, strict=True):
            weight.grad = gradient
            weight.data.add_(gradient, alpha=-optimizer.param_groups[0]["lr"])
        pruner.step()
    assert (pruner.n_steps_done, n_zeros(model)) == (20, 180)
    optimizer = torch.optim.SGD((eager := network()).parameters(), 0.1)
    pruner = Pruner(eager, optimizer, n_steps=20, **settings)
    pruner.start()
    train(eager, optimizer, pruner, range(20))
    torch.testing.assert_close(model.state_dict(), eager.state_dict())


def test_the_steps_of_an_optimizer_that_the_pruner_does_not_know_count_too():
    model, _, pruner = pruning()
    train(model, sgd(model), pruner, range(20))
    assert (pruner.n_steps_done, n_zeros(model)) == (20, 180)


def test_an_earlier_checkpoint_is_not_damaged_by_the_last_masks():
    model, optimizer, pruner = pruning()
    train(model, optimizer, pruner, range(2))
    early = copy.deepcopy(model)
    train(model, optimizer, pruner, range(2, 20))
    last = copy.deepcopy(model)
    model.load_state_dict(early.state_dict())
    with pytest.raises(InputError, match="earlier checkpoint"):
        pruner.finish()
    assert_same_weights(model, early)
    model.load_state_dict(last.state_dict())
    pruner.finish()
    assert_same_weights(model, last)


def test_imp_leaves_a_layer_of_zeros_to_learn_also_after_a_resume():
    model = network()
    nn.init.zeros_(model[2].weight)
    model, optimizer, pruner = pruning(model, strategy="IMP", n_phases=2, goal_sparsity=0.5)
    train(model, optimizer, pruner, range(5))
    state = pruner.state_dict()
    model, optimizer, pruner = pruning(model, strategy="IMP", n_phases=2, goal_sparsity=0.5)
    pruner.load_state_dict(state)
    train(model, optimizer, pruner, range(5, 20))
    assert model[2].weight.all() and n_zeros(model) == 80
    assert list(pruner.left_alone) == ["2.weight"]


def test_classes_that_lose_all_their_weights_are_named(caplog):
    model = network()
    model[2].weight.data[1:3] *= 1e-4
    pruning(model, strategy="IMP", goal_sparsity=0.2)[2].start()
    assert "no weight for the classes 1, 2, so" in caplog.text.replace(" and ", ", ")
    assert "--" not in caplog.text
