import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from strategies.vit_search.search import Eliminator
from strategies.vit_search.supernet import Costs, Dimension
from tests.support.supernets import supernet, transformer

MODEL = transformer()


@pytest.mark.drill
@given(st.integers(0, 10**6), st.floats(0.14, 1), st.integers(0, 6), st.sampled_from([1, 2]))
def test_any_search_ends_within_its_budget_and_close_to_it(seed, target, n_rounds, head_step):
    net, costs = supernet(MODEL, head_step=head_step, seed=seed), Costs.of(MODEL)
    dense, generator = costs.of_shapes(net.subnet().shapes()), torch.Generator().manual_seed(seed)
    eliminator = Eliminator(net.dimensions, costs, target * dense)
    for _ in range(n_rounds):
        before = [(set(d.live), set(d.units.tolist())) for d in net.dimensions.values()]
        for dimension in net.dimensions.values():
            dimension.logits.detach().normal_(0, 4, generator=generator)
        eliminator.eliminate(0.1)
        for (live, alive), dimension in zip(before, net.dimensions.values(), strict=True):
            assert set() < set(dimension.live) <= live
            assert set() < set(dimension.units.tolist()) <= alive
    eliminator.conclude(0.1)
    assert all(dimension.is_finished for dimension in net.dimensions.values())
    assert target - 0.05 <= costs.of_shapes(net.subnet().shapes()) / dense <= target


def eliminator_of(budget, **logits):
    """The cost is the embedding's width times twice the MLP's, and each is 1, 2 or 3."""
    dimensions = {}
    for name, values in logits.items():
        dimensions[name] = Dimension([(1, 1), (1, 2), (1, 3)], torch.rand(1, 3), 0)
        dimensions[name].logits.detach().copy_(torch.tensor(values).log())
    return Eliminator(dimensions, Costs(1, 0), budget)


@pytest.mark.parametrize(("budget", "live"), [(18, [1, 2]), (3, [0, 1, 2])])
def test_a_kill_needs_a_fifth_of_uniform_and_a_way_to_the_budget(budget, live):
    eliminator = eliminator_of(budget, embedding=[0.066, 0.068, 0.866], mlp=[0.3, 0.3, 0.4])
    assert len(eliminator.eliminate(0.1)) == (budget == 18)
    assert [dimension.live for dimension in eliminator.dimensions.values()] == [live, [0, 1, 2]]


def test_the_deadline_gives_up_the_least_probability_for_what_it_saves():
    eliminator = eliminator_of(12, embedding=[0.01, 0.09, 0.9], mlp=[0.01, 0.45, 0.54])
    assert eliminator.conclude(0.1) == 0
    assert [dimension.shape for dimension in eliminator.dimensions.values()] == [(1, 3), (1, 2)]


def test_filling_brings_a_dead_unit_back_with_the_gate_that_it_died_with():
    eliminator = eliminator_of(4, embedding=[0.98, 0.01, 0.01], mlp=[0.98, 0.01, 0.01])
    eliminator.eliminate(0.1)
    assert eliminator.conclude(0.1) == 2
    mlp = eliminator.dimensions["mlp"]
    importance = mlp.scores.detach().sigmoid()[0].topk(2).values
    torch.testing.assert_close(
        mlp.gate(0.5).detach().sort(descending=True).values,
        0.1 * importance + torch.tensor([0.9, 0]),
    )
