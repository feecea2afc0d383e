"""Models and data in the forms that users' own programs leave them in."""

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import prunelab
from tests.support.own_models import UNTRAINED, loader, net, samples, zero_share

RATE = {"retrain_schedule": "linear", "retrain_schedule_init": 0.05, "goal_sparsity": 0.5}
FORMS = {
    "arrays": lambda x, y: (x.double().numpy(), y.numpy()),
    "a list of two": lambda x, y: [x, y],
    "pairs": lambda x, y: list(zip(x, y, strict=True)),
}


@pytest.mark.parametrize("form", FORMS)
def test_other_forms_of_the_same_samples_score_the_same(form):
    def scores(data):
        final = prunelab.prune(net(), data, validation=data, **UNTRAINED).metrics["final"]["val"]
        return final["n_samples"], final["n_correct"], final["loss"]

    assert scores(FORMS[form](*samples())) == scores(samples())


def test_ignored_labels_count_for_nothing():
    features, labels = samples()
    labels[:40] = -100  # two whole batches, and half of the third
    batches = list(zip(features.split(16), labels.split(16), strict=True))
    result = prunelab.prune(net(), batches, validation=batches, **RATE)
    final, logits = result.metrics["final"]["val"], result.model.eval()(features)
    assert final["accuracy"] == pytest.approx((logits.argmax(1) == labels).sum().item() / 56)
    assert final["loss"] == pytest.approx(nn.functional.cross_entropy(logits, labels).item())


def test_pytorchs_own_masks_become_zeros_that_stay():
    model = net()
    prune.random_unstructured(model.head, "weight", 0.25)
    result = prunelab.prune(model, loader(), **RATE)
    assert zero_share(result.model) == 0.5
    assert not result.model.head.weight[model.head.weight_mask == 0].any()
    assert result.model.state_dict().keys() == net().state_dict().keys()


def test_a_bfloat16_model_is_pruned_as_it_is():
    data = (samples()[0].bfloat16(), samples()[1])
    pruned = prunelab.prune(net().bfloat16(), data, **RATE).model
    assert (zero_share(pruned), pruned.head.weight.dtype) == (0.5, torch.bfloat16)


def test_one_output_is_pointed_to_the_binary_loss():
    with pytest.raises(prunelab.InputError, match="binary_cross_entropy_with_logits"):
        prunelab.prune(net(1), (samples()[0], samples()[1].clamp(max=1).float()))


def test_a_frozen_model_is_named_as_the_cause():
    with pytest.raises(prunelab.InputError, match="parameters of the model are frozen"):
        prunelab.prune(net().requires_grad_(False), loader(), strategy="GMP")
    pruned = prunelab.prune(net().requires_grad_(False), loader(), strategy="OneShot").model
    assert zero_share(pruned) == pytest.approx(0.9, abs=0.01)


def test_settings_that_do_less_than_they_seem_to_get_a_notice(capsys):
    prunelab.prune(net(), loader(), n_epochs=5, **UNTRAINED)
    assert "give n_epochs_per_phase" in capsys.readouterr().err
    prunelab.run(dataset="digits", n_epochs=1, goal_sparsity=0.5)
    assert "Dense, the default strategy, prunes nothing" in capsys.readouterr().err
