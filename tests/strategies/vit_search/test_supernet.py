import itertools
import math

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from experiments.search.masked import masked_model
from models.registry import ARCHITECTURES
from models.structure.vit_widths import Subnet, narrow, subnet_of
from strategies.vit_search.ofb import sliced_by_norm, uniform_subnet
from strategies.vit_search.settings import FAMILIES, TERMS
from strategies.vit_search.supernet import (
    Costs,
    Dimension,
    candidates,
    hidden_patches,
    n_units,
    reconstruction_loss,
    standardised,
)
from tests.support.supernets import IMAGES, VARIANTS, restricted, supernet, transformer


def close(first, second):
    torch.testing.assert_close(first, second, atol=1e-5, rtol=1e-5)


def counted(model, images):
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        model(images[:1])
    return counter.get_total_flops() // 2


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("variant", VARIANTS)
def test_masked_extracted_and_reloaded_agree_at_every_stage(variant, fused):
    model = transformer(**VARIANTS[variant])
    for block in model.blocks:
        block.attn.fused_attn = fused
    net = supernet(model)
    for n_live in (100, 3, 1):
        expected = masked_model(restricted(net, n_live, seed=1))(IMAGES)
        close(net(IMAGES)[0], expected)
        close(net.extracted()(IMAGES), expected)
    subnet = net.subnet()
    assert subnet.embedding < 32 and min(block.head_channels for block in subnet.blocks) < 8
    reloaded = transformer(**VARIANTS[variant])
    narrow(reloaded, subnet)
    reloaded.load_state_dict(net.extracted().state_dict())
    close(reloaded(IMAGES), expected)
    assert Costs.of(model).of_shapes(subnet.shapes()) == counted(reloaded, IMAGES)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_alone(family):
    net = supernet(searched=[family])
    close(net(IMAGES)[0], masked_model(net)(IMAGES))
    shapes = {"heads": (4, 1), "head_channels": (1, 8)}
    assert net.dimensions["blocks.0.attn"].scores.shape == shapes.get(family, (1, 1))
    close(restricted(net, 1).extracted()(IMAGES), masked_model(net)(IMAGES))
    old, new = (
        {"embedding": s.embedding, **s.blocks[0].model_dump()}
        for s in (subnet_of(net.model), net.subnet())
    )
    assert [key for key in old if old[key] != new[key]] == [family]


def test_open_gates_give_the_source_and_an_empty_block_is_the_identity():
    net = supernet()
    for dimension in net.dimensions.values():
        dimension.restrict([len(dimension.shapes) - 1], blend=0)
    close(net(IMAGES)[0], net.model(IMAGES))

    net = supernet()
    for layer in (net.model.blocks[1].attn.proj, net.model.blocks[1].mlp.fc2):
        for parameter in layer.parameters():
            parameter.detach().zero_()
    for n_live in (100, 3, 1):
        shorter = restricted(net, n_live).extracted()
        del shorter.blocks[1]
        close(net(IMAGES)[0], shorter(IMAGES))


def test_dead_units_get_no_gradient_and_change_no_output():
    net = restricted(supernet(), 2).train()
    net.n_hidden = 3
    logits, error = net(IMAGES)
    (logits.square().sum() + error).backward()
    expected = net.eval()(IMAGES)[0]
    for name, dimension in net.dimensions.items():
        is_dead = torch.ones(n_units(dimension.full), dtype=torch.bool)
        is_dead[dimension.units] = False
        assert not dimension.scores.grad.flatten()[is_dead].any()
        assert dimension.scores.grad.flatten()[~is_dead].all() and dimension.logits.grad.any()
        for key, axis, _, n_parts in net.axes[name]:
            parameter = net.model.get_parameter(key)
            assert not parameter.grad.movedim(axis, 0)[is_dead.repeat(n_parts)].any()
            parameter.detach().movedim(axis, 0)[is_dead.repeat(n_parts)] = math.nan
    assert net.model.pos_embed.isnan().any() and net.model.blocks[0].attn.qkv.bias.isnan().any()
    assert torch.equal(net(IMAGES)[0], expected)


@pytest.mark.parametrize(
    ("arch", "shape", "n_classes", "flops", "n_parameters", "least"),
    [
        ("DeiTSmall", (3, 224, 224), 1000, 4_598_882_304, 22_050_664, 0.466 / 4.599),
        ("ViTFashion", (1, 28, 28), 10, 3_541_120, 205_066, 0.11),
        ("ViTCIFAR", (3, 32, 32), 10, 32_294_592, 459_562, 0.10),
    ],
)
def test_the_known_costs(arch, shape, n_classes, flops, n_parameters, least):
    with torch.device("meta"):
        model = ARCHITECTURES[arch](shape, n_classes)
    costs, grids = Costs.of(model), candidates(subnet_of(model), FAMILIES, 2)
    assert costs.of_shapes(subnet_of(model).shapes()) == flops
    assert sum(parameter.numel() for parameter in model.parameters()) == n_parameters
    smallest = costs.of_shapes({name: grid[0] for name, grid in grids.items()})
    assert smallest / flops == pytest.approx(least, abs=0.005)
    if arch == "DeiTSmall":
        assert [len(grid) for grid in grids.values()][:3] == [17, 21, 7]


def test_grids_always_hold_the_full_size():
    block = {"heads": 3, "head_channels": 3, "mlp": 7}
    grids = candidates(Subnet(embedding=100, blocks=[block]), FAMILIES, 2)
    assert grids["embedding"][-2:] == [(1, 98), (1, 100)]
    assert grids["blocks.0.attn"] == list(itertools.product((2, 3), (1, 2, 3)))


def test_soft_flops_are_the_mean_over_all_subnets():
    net = restricted(supernet(), 3)
    costs, dimensions, mean = Costs.of(net.model), net.dimensions, 0.0
    options = [
        [
            (d.shapes[k], p)
            for k, p in zip(d.live, d.log_probabilities().exp().tolist(), strict=True)
        ]
        for d in dimensions.values()
    ]
    for choice in itertools.product(*options):
        shapes, chances = zip(*choice, strict=True)
        mean += math.prod(chances) * costs.of_shapes(dict(zip(dimensions, shapes, strict=True)))
    expected = costs.of_widths({name: d.expected_width() for name, d in dimensions.items()})
    assert expected.item() == pytest.approx(mean, rel=1e-5)
    expected.backward()
    reached = {key for key, parameter in net.named_parameters() if parameter.grad is not None}
    assert reached == {f"searched.{n}.logits" for n in range(5)}


@pytest.mark.parametrize("n_live", [100, 4])
def test_survival_and_the_gate_against_their_formulas(n_live):
    dimension = restricted(supernet(), n_live, seed=3).dimensions["blocks.1.attn"]
    chances = dimension.logits.detach()[dimension.live].softmax(0)
    scores = dimension.scores.detach().flatten()[dimension.units].view(dimension.shape)
    sums, expected = scores.sigmoid().sum(1), torch.zeros(dimension.shape)
    for i, j in itertools.product(*map(range, dimension.shape)):
        ranks = (sums > sums[i]).sum(), (scores[i] > scores[i, j]).sum()
        for chance, (h, c) in zip(
            chances, (dimension.shapes[k] for k in dimension.live), strict=True
        ):
            expected[i, j] += chance * (ranks[0] < h) * (ranks[1] < c)
    close(dimension.survival(), expected)
    close(dimension.gate(0.3), (0.3 * scores.sigmoid() + 0.7 * expected).flatten())
    close(expected.sum(), dimension.expected_width())
    assert expected.max() == pytest.approx(1) and expected.min() >= 0


def test_finishing_keeps_the_output_and_the_best_units():
    net = supernet()
    for dimension in net.dimensions.values():
        dimension.logits.detach()[2] = 100
        dimension.restrict([1, 2], net.blend)
    expected, alive = net(IMAGES)[0], net.dimensions["embedding"].units
    assert set(alive.tolist()) == set(
        net.dimensions["embedding"].scores[0].topk(18).indices.tolist()
    )
    for dimension in net.dimensions.values():
        dimension.restrict([2], net.blend)
    close(net(IMAGES)[0], expected)


def test_a_dead_unit_stays_dead_whatever_its_score():
    dimension = Dimension([(1, 2), (1, 3), (1, 4)], torch.tensor([[1.0, 4, 3, 2]]), 0)
    dimension.restrict([0, 1], 0.1)
    assert dimension.units.tolist() == [1, 2, 3]
    dimension.scores.detach()[0, 0] = 99
    dimension.restrict([0], 0.1)
    assert dimension.units.tolist() == [1, 2]


@pytest.mark.parametrize("logits", [[0.0, 0, 0], [200.0, 0, -200], [1.0, 0, -1]])
def test_the_one_hot_loss(logits):
    dimension = Dimension([(1, 2), (1, 3), (1, 4)], torch.rand(1, 4), 0.01)
    dimension.logits.detach().copy_(torch.tensor(logits))
    (loss := dimension.penalty(TERMS)).backward()
    assert dimension.logits.grad.isfinite().all()
    p = torch.tensor(logits).double().softmax(0).tolist()
    omega = min(max(sum((x - 1 / 3) ** 2 for x in p) * 1.5, 0.05), 0.95)
    entropy = -sum(x * math.log(x) for x in p)
    scores = 0.01 * dimension.scores.sigmoid().sum().item()
    assert loss.item() == pytest.approx(
        entropy + math.tan(math.pi / 2 - math.pi * omega) / 3 + scores, rel=1e-4
    )
    assert dimension.penalty(["scores"]).item() == pytest.approx(scores)


def test_targets_are_standardised_within_the_window_that_lies_in_the_image():
    found = standardised(IMAGES, 5, 0.01)
    for y, x in ((0, 0), (3, 4), (7, 6)):
        window = IMAGES[:, :, max(0, y - 2) : y + 3, max(0, x - 2) : x + 3].flatten(2)
        close(
            found[:, :, y, x], (IMAGES[:, :, y, x] - window.mean(2)) / (window.var(2) + 0.01).sqrt()
        )


def test_only_hidden_patches_count():
    hidden = torch.zeros(3, 16, dtype=torch.bool)
    hidden[:, 6] = True
    predictions = torch.randn(3, 16, 8)
    expected = (predictions[:, 6] - IMAGES[:, :, 2:4, 4:6].flatten(1)).abs().mean()
    close(reconstruction_loss(predictions, IMAGES, hidden, 2), expected)
    drawn = hidden_patches(50, 16, 5, "cpu")
    assert drawn.sum(1).tolist() == [5] * 50 and drawn.any(0).all()


def test_hidden_patches_are_unseen_and_predicted_by_their_position():
    net, seen = supernet(), []
    net.n_hidden = 16
    assert net(IMAGES)[1] is None
    net._shell().register_forward_hook(lambda _module, _inputs, output: seen.append(output[1]))
    logits, _ = net.train()(IMAGES)
    close(logits[0], logits[1])
    assert not torch.allclose(seen[0][0, 0], seen[0][0, 1], atol=1e-2)


@pytest.mark.parametrize("share", [0.25, 0.5, 1.0])
def test_the_uniform_control_fills_its_budget_with_the_largest_units(share):
    model = transformer()
    model.blocks[0].mlp.fc1.weight.detach()[-1] = 9
    budget = share * counted(model, IMAGES)
    narrowed = sliced_by_norm(model, uniform_subnet(model, budget))
    assert 0.99 * budget < counted(narrowed, IMAGES) <= budget
    assert (narrowed.blocks[0].mlp.fc1.weight[-1] == 9).all()
    assert torch.equal(narrowed(IMAGES), model(IMAGES)) == (share == 1)
