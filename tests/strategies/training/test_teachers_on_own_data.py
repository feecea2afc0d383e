"""A module as the teacher, its recorded outputs, and what else helps a student to follow it."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import prunelab
from strategies.tasks.own_loss import OwnLoss
from strategies.training.teachers import LiveTeacher
from utilities.calls import Arguments
from utilities.data.batch import OwnBatch
from utilities.settings.common import LossSettings

RETRAINING = {"goal_sparsity": 0.5, "n_epochs_per_phase": 3, "retrain_schedule_init": 0.01}
RETRAINING |= {"method": "magnitude", "allocation": "global", "batch_size": 10, "verbose": False}


class Counting(nn.Sequential):
    n_samples = 0

    def forward(self, inputs):
        Counting.n_samples += len(inputs)
        return super().forward(inputs)


class Pooling(nn.Module):
    def __init__(self, gives_tokens=False):
        super().__init__()
        self.table, self.head, self.gives_tokens = nn.Embedding(9, 4), nn.Linear(4, 3), gives_tokens

    def forward(self, input_ids, attention_mask):
        tokens = self.table(input_ids) * attention_mask[..., None]
        return {"logits": self.head(tokens if self.gives_tokens else tokens.sum(1))}


def texts(*rows):
    tokens = torch.tensor(rows)
    return Arguments((), {"input_ids": tokens, "attention_mask": (tokens != 8).long()})


def network(kind=nn.Sequential):
    return kind(nn.Linear(6, 16), nn.ReLU(), nn.Dropout(0.5), nn.Linear(16, 3))


def test_a_recorded_teacher_runs_once_and_teaches_what_a_live_one_does():
    model, teacher, inputs, found = network(), network(Counting), torch.randn(200, 6), {}
    for outputs in ("live", "recorded"):
        Counting.n_samples = 0
        settings = RETRAINING | {"teacher_outputs": outputs, "distill_features": 1}
        result = prunelab.prune(model, inputs, teacher=teacher, **settings)
        found[outputs] = Counting.n_samples, result.model[0].weight
    assert found["live"][0] >= 600 and 200 <= found["recorded"][0] < 250
    assert torch.allclose(found["live"][1], found["recorded"][1], atol=1e-3)


def test_a_module_teaches_its_own_outputs_and_names_the_run():
    model, inputs, names = network().eval(), torch.randn(200, 6), set()
    for teacher in (network().eval(), network().eval()):
        settings = RETRAINING | {"retrain_dropout": False, "out_dir": "runs"}
        result = prunelab.prune(model, inputs, teacher=teacher, **settings)
        before, after = (
            functional.mse_loss(m(inputs), teacher(inputs)) for m in (model, result.model)
        )
        assert after < before / 2
        names.add(result.run.name)
    assert len(names) == 2


def test_a_text_is_recognised_under_any_padding_and_a_new_one_is_not():
    teacher = LiveTeacher(Pooling())
    teacher.record([texts([1, 2, 3], [4, 8, 8]), texts([2, 1])], with_features=True)
    call = texts([2, 1, 8, 8], [4, 8, 8, 8])
    recorded, live = teacher.recorded(call), teacher.answer(call, with_features=True)
    assert torch.allclose(recorded.output["logits"], live.output["logits"], atol=1e-6)
    assert torch.allclose(recorded.features["head"], live.features["head"], atol=1e-6)
    assert teacher.recorded(texts([1, 2], [4, 8])) is None


def test_outputs_for_each_token_are_not_recorded():
    teacher = LiveTeacher(Pooling(gives_tokens=True))
    teacher.record([call := texts([1, 2, 3])], with_features=False)
    assert teacher.recorded(call) is None


def test_the_features_add_their_mean_relative_error():
    student, teacher, inputs = network().eval(), network().eval(), torch.randn(5, 6)
    losses = [
        OwnLoss(
            None,
            LossSettings.create({"distill": True, "distill_features": weight}),
            LiveTeacher(teacher),
        )(student, OwnBatch(inputs)).loss.item()
        for weight in (0, 3)
    ]
    own, wanted = student[:2](inputs), teacher[:2](inputs)
    error = ((own - wanted).square().sum() / wanted.square().sum()).item()
    assert losses[1] - losses[0] == pytest.approx(3 * (0 + error) / 2, rel=1e-4)


def test_retraining_without_dropout_equals_that_of_a_model_that_has_none():
    model, inputs = network(), torch.randn(50, 6)
    without = nn.Sequential(model[0], model[1], nn.Identity(), model[3])
    wanted = prunelab.prune(without, inputs, **RETRAINING).model[0].weight
    for has_dropout in (False, True):
        result = prunelab.prune(model, inputs, retrain_dropout=has_dropout, **RETRAINING)
        assert torch.equal(result.model[0].weight, wanted) != has_dropout


def test_zeros_within_a_budget_of_multiply_adds_come_from_the_costly_layer():
    # The two layers have equally many weights, and the first is used 64 times as often.
    model = nn.Sequential(
        nn.Conv2d(16, 16, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 16)
    )
    images = torch.randn(64, 16, 8, 8)
    pruned = prunelab.prune(
        model, images, strategy="OneShot", target_flops=0.3, verbose=False
    ).model
    first, last = (int(pruned[n].weight.count_nonzero()) for n in (0, 4))
    assert 0.28 < (64 * first + last) / (65 * 256) <= 0.3 and last > 1.5 * first
    with pytest.raises(prunelab.InputError, match=r"layers that are not pruned take 0\.985"):
        prunelab.prune(model, images, strategy="OneShot", target_flops=0.3, exclude="0")
    with pytest.raises(prunelab.InputError, match="Leave out goal_sparsity"):
        prunelab.prune(model, images, strategy="OneShot", target_flops=0.3, goal_sparsity=0.5)
