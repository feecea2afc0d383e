import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import pack_padded_sequence

from models.structure.cost import measure_cost, weight_metrics
from models.structure.inputs import example_image
from models.structure.layers import (
    prunable,
    prunable_weights,
    select_parameters,
    tied_to_embeddings,
    unprunable_tensors,
)
from models.structure.reparametrizations import plain_copy
from tests.support.weight_layers import NORMS, Conv1D, Medley, hooked_weight_norm, used_weights
from utilities.copying import copy_of

ALL_NORMS = NORMS | {
    "weight_norm_by_input": lambda layer: parametrizations.weight_norm(layer, dim=1),
    "weight_norm_whole": lambda layer: hooked_weight_norm(layer, dim=None),
}


class Twice(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x, x[..., :3])


class Packed(nn.GRU):
    def forward(self, x):
        return super().forward(pack_padded_sequence(x, [2], batch_first=True))


@pytest.mark.parametrize(
    ("layer", "shape", "expected"),
    [
        (nn.RNN(4, 3), (5, 4), {"weight_ih_l0": 5 * 12, "weight_hh_l0": 5 * 9}),
        (nn.LSTM(4, 3), (5, 4), {"weight_ih_l0": 5 * 48, "weight_hh_l0": 5 * 36}),
        (
            nn.GRU(4, 3, num_layers=2, bidirectional=True, batch_first=True),
            (5, 4),
            {
                f"weight_{name}{way}": 5 * 9 * n_inputs
                for name, n_inputs in {"ih_l0": 4, "hh_l0": 3, "ih_l1": 6, "hh_l1": 3}.items()
                for way in ("", "_reverse")
            },
        ),
        (
            nn.LSTM(4, 3, proj_size=2),
            (5, 4),
            {"weight_ih_l0": 5 * 48, "weight_hh_l0": 5 * 24, "weight_hr_l0": 5 * 6},
        ),
        (Packed(4, 3), (5, 4), {"weight_ih_l0": 2 * 36, "weight_hh_l0": 2 * 27}),
        (
            hooked_weight_norm(nn.GRU(4, 3), name="weight_hh_l0"),
            (5, 4),
            {"weight_ih_l0": 5 * 36, "weight_hh_l0_v": 5 * 27},
        ),
        (nn.LSTMCell(4, 3), (4,), {"weight_ih": 48, "weight_hh": 36}),
        (nn.GRUCell(4, 3), (4,), {"weight_ih": 36, "weight_hh": 27}),
        (nn.RNNCell(4, 3, nonlinearity="relu"), (4,), {"weight_ih": 12, "weight_hh": 9}),
        (Twice(nn.Bilinear(4, 3, 2)), (5, 4), {"layer.weight": 5 * 24}),
        (Conv1D(3, 4), (5, 4), {"weight": 5 * 12}),
        (nn.utils.spectral_norm(nn.Linear(4, 3)), (5, 4), {"weight_orig": 5 * 12}),
        (
            parametrizations.weight_norm(nn.Conv1d(5, 2, 3)),
            (5, 4),
            {"parametrizations.weight.original1": 2 * 30},
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_each_kind_of_layer_is_prunable_and_costs_what_a_count_by_hand_gives(
    layer, shape, expected
):
    assert prunable_weights(layer).keys() == expected.keys()
    cost = measure_cost(layer, example_image(layer, shape))
    assert (cost.by_weight, cost.attention, cost.unprunable) == (expected, 0, 0)


def test_a_weight_that_cannot_be_pruned_limits_the_speed_up():
    model = nn.Sequential(parametrizations.orthogonal(nn.Linear(4, 4)), nn.Linear(4, 2))
    model[1].weight.detach()[0] = 0
    metrics = weight_metrics(model, example_image(model, (4,)))
    assert (metrics["modular_sparsity"], metrics["theoretical_speedup"]) == (0.5, 24 / 20)
    assert "attention_flops" not in metrics


@pytest.mark.drill
def test_counting_imports_no_compiler():
    code = (
        "import sys, torch; from models.structure.cost import measure_cost;"
        "from utilities.calls import Arguments;"
        "cost = measure_cost(torch.nn.Linear(2, 3), Arguments((torch.ones(1, 2),)));"
        "print(cost.flops, 'torch._dynamo' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "6 False\n"


def test_large_tensors_outside_the_masks_come_with_their_reasons():
    model = Medley()
    model.mixing, model.tiny = nn.Parameter(torch.ones(6, 6)), nn.Parameter(torch.ones(2, 2))
    prune.identity(model.head, "weight")
    found = {tensor.name: tensor for tensor in unprunable_tensors(model)}
    words = {
        "mixing": "bare parameter of Medley",
        "places.weight": "embedding",
        "turn.weight": "Orthogonal",
        "head.weight": "torch.nn.utils.prune",
    }
    assert [(name, t.n_values) for name, t in found.items()] == list(
        zip(words, (36, 64, 64, 80), strict=True)
    )
    assert all(word in found[name].reason for name, word in words.items())


def test_roles_and_names_reach_every_kind_of_layer():
    model = Medley()
    names = {parameter: name for name, parameter in model.named_parameters()}

    def chosen(selector):
        return {names[parameter] for parameter in select_parameters(model, [selector], "frozen")}

    assert chosen("biases") == {name for name in names.values() if "bias" in name}
    assert chosen("weights") == set(names.values()) - chosen("biases") - {"places.weight"}
    assert chosen("normed.1.weight") == {"normed.1.weight_g", "normed.1.weight_v"}


@pytest.fixture(params=ALL_NORMS)
def normed(request):
    """After some training passes, and with lengths that are not the directions' norms."""
    torch.manual_seed(0)
    model = nn.Sequential(ALL_NORMS[request.param](nn.Conv2d(4, 6, 2)))
    for parameter in model.parameters():
        parameter.detach().normal_()
    for _ in range(3):
        model(torch.ones(1, 4, 2, 2))
    return model


def used(model):
    return used_weights(model, torch.ones(1, 4, 2, 2), ["0"])["0"]


def test_a_plain_copy_computes_the_same_and_leaves_its_original_whole(normed):
    plain, twin, images = plain_copy(normed), copy_of(normed), torch.randn(3, 4, 2, 2)
    stock = nn.Sequential(nn.Conv2d(4, 6, 2))
    stock.load_state_dict(plain.state_dict())
    plain.load_state_dict(dict(stock.state_dict()))
    assert type(plain[0]) is nn.Conv2d
    for model in (plain, stock, twin):
        torch.testing.assert_close(model.eval()(images), normed.eval()(images))


def test_zeroing_leaves_the_survivors_and_empties_whole_rows_without_nan(normed):
    before, gone = used(normed), torch.rand(6, 4, 2, 2) < 0.5
    gone[1], gone[:, 2] = True, True
    (weight,) = prunable(normed).values()
    weight.form.zero(gone)
    assert torch.equal(used(normed) == 0, gone)
    torch.testing.assert_close(used(normed), before * ~gone)
    assert weight_metrics(normed, example_image(normed, (4, 2, 2)))["layer_sparsity"] == {
        "0": pytest.approx(int(gone.sum()) / 96)
    }


def test_an_assigned_value_is_what_the_layer_uses(normed):
    value = torch.randn(6, 4, 2, 2).relu()
    value[0] = 0
    (weight,) = prunable(normed).values()
    weight.form.assign(value)
    torch.testing.assert_close(used(normed), value)
    weight.form.assign(0 * value)
    assert int(used(normed).count_nonzero()) == weight.form.least_nonzero
    assert normed.train()(torch.ones(1, 4, 2, 2)).isfinite().all()


@pytest.mark.parametrize("order", [("words", "mix", "head"), ("head", "mix", "words")])
def test_a_head_that_shares_an_embeddings_table_is_named_by_its_first_key(order):
    layers = {"words": nn.Embedding(7, 4), "mix": nn.Linear(4, 4), "head": nn.Linear(4, 7)}
    model = nn.ModuleDict([(name, layers[name]) for name in order])
    assert tied_to_embeddings(model) == {}
    model["head"].weight = model["words"].weight
    assert tied_to_embeddings(model) == {f"{order[0]}.weight": "tied to the embedding words"}
