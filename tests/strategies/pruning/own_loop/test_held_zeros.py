"""A Pruner's zeros are exact, however the loop around it trains."""

import subprocess
import sys
from functools import partial

import pytest
import torch
from torch import nn, optim

from models.structure.layers import effective_weights
from prunelab import Pruner
from tests.support.fake_gpu import fake_gpu
from tests.support.own_loop import loss, n_zeros, network, sgd, train
from tests.support.weight_layers import NORMS, Medley

both_strategies = pytest.mark.parametrize("settings", [{}, {"strategy": "IMP", "n_phases": 2}])


def assert_holds(model, pruner):
    weights = effective_weights(model)
    for key, mask in pruner.masks.items():
        assert torch.equal(weights[key] != 0, mask) and weights[key].isfinite().all(), key


def train_and_check(model, optimizer, pruner, steps=range(8), **options):
    for step in steps:
        train(model, optimizer, pruner, [step], **options)
        assert_holds(model, pruner)


@both_strategies
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "optimizer_class",
    [
        partial(optim.SGD, momentum=0.9, nesterov=True),
        partial(optim.Adam, amsgrad=True, eps=1e-3),
        partial(optim.AdamW, fused=True, eps=1e-3),
    ],
    ids=["SGD", "Adam", "AdamW"],
)
def test_under_momentum_and_decay_in_each_precision(optimizer_class, dtype, settings):
    model = network().to(dtype)
    optimizer = optimizer_class(model.parameters(), lr=0.01, weight_decay=0.1)
    train_and_check(model, optimizer, Pruner(model, optimizer, n_steps=6, **settings))
    assert n_zeros(model) == 180


def test_under_an_optimizer_that_mixes_entries_beside_a_second_one():
    model = network()
    muon = optim.Muon([model[0].weight, model[2].weight], 0.02)
    adam = optim.Adam([model[0].bias, model[2].bias], 0.001)
    settings = {"strategy": "IMP", "retrain_schedule": "LLR", "goal_sparsity": 0.5}
    pruner = Pruner(model, [adam, muon], n_steps=4, **settings)
    train_and_check(model, muon, pruner, range(2))
    assert [each.param_groups[0]["lr"] for each in (muon, adam)] == pytest.approx([0.01, 0.0005])


@both_strategies
@pytest.mark.parametrize("is_fused", [False, True])
def test_when_loss_scaling_skips_steps(is_fused, settings):
    optimizer = optim.AdamW((model := network()).parameters(), 0.01, fused=is_fused)
    pruner, scaler = Pruner(model, optimizer, n_steps=8, **settings), torch.GradScaler("cpu", 1024)
    for step in range(8):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            value = loss(model, step) * (torch.inf if step in (0, 3, 4) else 1)
        scaler.scale(value).backward()
        scaler.step(optimizer)
        scaler.update()
        pruner.step()
        assert_holds(model, pruner)
    assert (scaler.get_scale(), n_zeros(model)) == (128, 180)


def test_clipping_sees_only_the_accumulated_gradients_of_the_weights_that_remain():
    pruner = Pruner(model := network(), sgd(model), strategy="IMP", n_steps=5, goal_sparsity=0.5)
    pruner.start()
    (twin := network()).load_state_dict(model.state_dict())
    for step in range(3):
        loss(model, step).backward()
        loss(twin, step).backward()
    kept = [p.grad * pruner.masks.get(key, 1) for key, p in twin.named_parameters()]
    expected = torch.cat([gradient.flatten() for gradient in kept]).norm()
    torch.testing.assert_close(nn.utils.clip_grad_norm_(model.parameters(), 1.0), expected)


@both_strategies
def test_in_recurrent_and_normalised_layers(settings):
    torch.manual_seed(0)
    optimizer = optim.AdamW((model := Medley()).parameters(), 0.01)
    keys = list(model.state_dict())
    pruner = Pruner(model, optimizer, n_steps=4, goal_sparsity=0.75, **settings)
    train_and_check(model, optimizer, pruner, range(4), shape=(1, 8, 8))
    pruner.finish()
    assert sum(int((weight == 0).sum()) for weight in effective_weights(model).values()) == 960
    assert list(model.state_dict()) == keys
    assert set(pruner.left_alone) == {"places.weight", "turn.weight"}


@pytest.mark.parametrize("norm", ["weight_norm", "weight_norm_hook"])
def test_in_a_weight_normed_layer_with_empty_rows(norm):
    NORMS[norm]((model := network())[0])
    optimizer = sgd(model)
    pruner = Pruner(model, optimizer, n_steps=4, goal_sparsity=0.95, allocation="uniform")
    train_and_check(model, optimizer, pruner, range(12))  # 8 weights remain for 10 rows
    assert pruner.sparsity == 0.95


@both_strategies
def test_when_the_model_moves_after_the_pruner_is_made(settings):
    optimizer = optim.SGD((model := network()).parameters(), 0.1, foreach=False)
    pruner = Pruner(model, optimizer, n_steps=6, **settings)
    train_and_check(model, optimizer, pruner, range(1))
    with fake_gpu():
        model.to("cuda", torch.float64)
        # First, because the fake GPU does not answer a gradient hook's question about the device.
        assert pruner.masks["0.weight"].is_cuda
        train_and_check(model, optimizer, pruner, range(1, 6))
        assert n_zeros(model) == 180
        assert not model[0].weight.grad[~pruner.masks["0.weight"]].any()


@pytest.mark.drill
def test_a_compiled_model_is_pruned_like_a_bare_one():
    models = network(), network()
    for model in (models[0], torch.compile(models[1], backend="aot_eager", fullgraph=True)):
        optimizer = sgd(model)
        pruner = Pruner(model, optimizer, n_steps=6, exclude="2")
        train(model, optimizer, pruner, range(6))
        assert list(pruner.masks) == ["0.weight"]
    torch.testing.assert_close(models[0].state_dict(), models[1].state_dict())


ON_EACH_RANK = """
import sys, pytest, torch
from torch import distributed
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from prunelab import InputError, Pruner
from tests.support.own_loop import network, sgd, train

rank, results = int(sys.argv[1]), []
distributed.init_process_group("gloo", store=distributed.FileStore("store", 2), rank=rank,
                               world_size=2)
for settings in ({}, {"strategy": "IMP", "n_phases": 2}):
    for is_made_first in (False, True):
        model = network(seed=rank)  # wrapping gives both the weights of rank 0
        optimizer = sgd(model)
        if is_made_first:
            pruner = Pruner(model, optimizer, n_steps=6, **settings)
        wrapped = DistributedDataParallel(model, gradient_as_bucket_view=is_made_first)
        if not is_made_first:
            pruner = Pruner(wrapped, optimizer, n_steps=6, **settings)
        rates = train(wrapped, optimizer, pruner, range(100 * rank, 100 * rank + 8))
        pruner.finish()
        results.append((model.state_dict(), pruner.masks, rates))
with pytest.raises(InputError, match="sharded"):
    Pruner(sharded := fully_shard(network()), sgd(sharded), n_steps=6)
torch.save(results, f"{rank}.pt")
distributed.destroy_process_group()
"""


@pytest.mark.drill
def test_two_processes_end_with_the_same_masks_rates_and_weights(monkeypatch):
    if sys.platform == "linux":
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    ranks = [subprocess.Popen([sys.executable, "-c", ON_EACH_RANK, rank]) for rank in "01"]
    try:
        assert [process.wait(300) for process in ranks] == [0, 0]
    finally:
        for process in ranks:
            process.kill()
    first, second = torch.load("0.pt"), torch.load("1.pt")
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    for weights, masks, _ in first:
        assert sum(int(mask.sum()) for mask in masks.values()) == 20
        assert all(torch.equal(weights[key] != 0, mask) for key, mask in masks.items())
