"""Taylor, Fisher and SynFlow against values found in other ways."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional

import prunelab
from models.structure.layers import prunable_weights
from strategies.pruning.criteria import fisher, synflow, taylor
from tests.support.own_models import samples
from tests.support.weight_layers import Reader
from utilities.calls import Arguments
from utilities.seeding import seeded


def cross_entropy(model, batch):
    return functional.cross_entropy(model(batch[0]), batch[1])


def built(*layers):
    with seeded(0):
        return nn.Sequential(*(layer() for layer in layers)).eval()


def perceptron(*widths, activation=nn.ReLU):
    with seeded(0):
        pairs = [(nn.Linear(a, b), activation()) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*list(itertools.chain(*pairs))[:-1]).eval()


def flows(model, *shape):
    return synflow(model.eval(), prunable_weights(model), Arguments((torch.randn(1, *shape),)))


def test_taylor_is_the_slope_of_the_mean_loss_as_a_weight_shrinks():
    model, (features, labels) = perceptron(8, 4, 3, activation=nn.Tanh).double(), samples(10)
    features, weights = features.double(), prunable_weights(model)
    batches = [(features[:7], labels[:7]), (features[7:], labels[7:])]
    scores = taylor(model, weights, batches, cross_entropy)
    for name, weight in weights.items():
        values = weight.detach().view(-1)
        for place, value in enumerate(values.tolist()):
            losses = []
            for factor in (1 + 1e-5, 1 - 1e-5, 1):
                values[place] = value * factor
                losses.append(cross_entropy(model, (features, labels)).item())
            slope = abs(losses[0] - losses[1]) / 2e-5
            assert scores[name].view(-1)[place].item() == pytest.approx(slope, abs=1e-8)


def test_fisher_squares_each_samples_gradient_before_the_mean():
    model, (features, labels) = perceptron(8, 3), samples(10)
    batches = [(features[:7], labels[:7]), (features[7:], labels[7:])]
    # Under softmax and cross-entropy, a sample's gradient is (probabilities - one-hot) x input.
    errors = model(features).softmax(1) - functional.one_hot(labels, 3)
    expected = model[0].weight.square() * (errors.square().T @ features.square()) / 10
    scores = fisher(model, prunable_weights(model), batches, cross_entropy)
    torch.testing.assert_close(scores["0.weight"].square(), expected.detach())


@pytest.mark.parametrize("activation", [nn.ReLU, nn.Tanh, nn.ReLU6, lambda: nn.LayerNorm(2)])
def test_synflow_by_hand(activation):
    model = perceptron(2, 2, 1, activation=activation)
    model[0].weight.data = torch.tensor([[1.0, -2.0], [3.0, 4.0]])
    model[2].weight.data = torch.tensor([[-5.0, 6.0]])
    scores = flows(model, 2)
    # The four paths have the products 5, 10, 18 and 24.
    torch.testing.assert_close(57 * scores["0.weight"], torch.tensor([[5, 10], [18, 24]]).double())
    torch.testing.assert_close(57 * scores["2.weight"], torch.tensor([[15, 42]]).double())


def test_synflow_is_conserved_at_each_channel_of_a_trained_model():
    model = built(
        lambda: nn.Conv2d(2, 4, 3),
        lambda: nn.BatchNorm2d(4),
        lambda: nn.ReLU(inplace=True),
        lambda: nn.MaxPool2d(2),
        lambda: nn.Conv2d(4, 5, 3),
        nn.Flatten,
        lambda: nn.Linear(5, 3),
        lambda: nn.LogSoftmax(1),
    )
    model[1].running_mean.fill_(100)  # it would block every path
    model[1].weight.data = torch.tensor([1.0, -2.0, 3.0, 0.5])
    first, second, head = flows(model, 2, 8, 8).values()
    torch.testing.assert_close(first.sum((1, 2, 3)), second.sum((0, 2, 3)))
    torch.testing.assert_close(second.sum((1, 2, 3)), head.sum(0))
    assert head.sum().item() == pytest.approx(1)


def test_synflow_holds_a_flow_that_float32_cannot():
    model = perceptron(*[2] * 21)
    for weight in prunable_weights(model).values():
        weight.data.fill_(1e3)
    assert all(torch.allclose(s, torch.tensor(0.25).double()) for s in flows(model, 2).values())


def test_synflows_rounds_keep_the_layer_that_one_round_empties():
    def remaining(**settings):
        result = prunelab.prune(
            perceptron(8, 30, 30, 3),
            samples()[0],
            criterion="synflow",
            goal_sparsity=0.97,
            n_epochs_per_phase=0,
            **settings,
        )
        assert list(result.masks) == ["0.weight", "2.weight", "4.weight"]
        return [int(mask.sum()) for mask in result.masks.values()]

    once, in_rounds = remaining(criterion_rounds=1), remaining()
    assert sum(once) == sum(in_rounds) == 37
    assert once[1] == 0
    assert min(in_rounds) > 0


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.RNN(1, 1, batch_first=True)
        self.rnn.weight_ih_l0.data.fill_(2)
        self.rnn.weight_hh_l0.data.fill_(-3)

    def forward(self, steps):
        return self.rnn(steps)[0][:, -1]


def test_synflow_counts_a_recurrent_weight_once_for_each_use():
    # The paths from the three steps have the products 2 x 3 x 3, 2 x 3 and 2.
    scores = [score.item() for score in flows(Recurrent(), 3, 1).values()]
    assert scores == pytest.approx([1, (2 * 18 + 6) / 26])


class Gated(nn.Linear):
    def forward(self, features):
        return features * super().forward(features).sigmoid()


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (Reader, (1, 8, 8)),
        (lambda: Gated(4, 4), (4,)),
        (lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), (3, 4)),
    ],
)
def test_synflow_refuses_gates_and_attention(model, shape):
    with pytest.raises(prunelab.InputError, match=r"multiplies activations.*taylor or fisher"):
        flows(model(), *shape)
