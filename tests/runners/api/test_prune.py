"""`prunelab.prune` on live models, against figures that plain PyTorch gives."""

import itertools
import json
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import prunelab
from runners.loop.trainer import Trainer
from tests.support.each_strategy import PRUNING, TRAINING
from tests.support.own_models import Net, loader, net, samples, zero_share
from utilities.seeding import seeded

RATE = {"retrain_schedule": "linear", "retrain_schedule_init": 0.05, "goal_sparsity": 0.5}


def mean_squares(model, batch):
    return functional.mse_loss(model(batch[0]), batch[1])


@pytest.mark.parametrize("strategy", [name for name in PRUNING if name in TRAINING])
def test_every_pruning_strategy_gives_the_users_class_and_true_figures(strategy):
    budget = {"n_epochs_per_phase": 3} if strategy == "IMP" else {"n_epochs": 4}
    if strategy in ("GSM", "LC"):  # their decay has to act over many steps
        budget = {"n_epochs": 30}
    if strategy in ("IMP", "BIMP"):  # the fast recipe would learn from an untrained teacher
        budget["recipe"] = "paper"
    is_aimed = strategy not in ("CS", "DST")
    goal = {"goal_sparsity": "50%"} if is_aimed else {}
    result = prunelab.prune(
        net(), loader(shuffle=True), validation=loader(40, 1), strategy=strategy, **budget, **goal
    )
    final, (features, labels) = result.metrics["final"], samples(40, 1)
    assert type(result.model) is Net
    assert zero_share(result.model) == pytest.approx(final["modular_sparsity"])
    assert not is_aimed or final["modular_sparsity"] == pytest.approx(0.5, abs=0.01)
    logits = result.model.eval()(features)
    assert final["val"]["n_correct"] == int((logits.argmax(1) == labels).sum()) > 24
    assert final["val"]["loss"] == pytest.approx(functional.cross_entropy(logits, labels).item())
    assert result.masks.keys() == {"head.weight", "body.0.weight"}
    assert all(result.model.get_parameter(k).ne(0).equal(m) for k, m in result.masks.items())
    assert json.loads(json.dumps(result.metrics)) == result.metrics
    assert not list(Path().iterdir())


class Stream(IterableDataset):
    def __iter__(self):
        return zip(*samples(), strict=True)


class Again:
    def __iter__(self):
        return iter(loader())


@pytest.mark.parametrize(
    "data",
    [
        list(loader()),
        Again(),
        Stream(),
        DataLoader(Stream(), 16),
        [{"features": x, "labels": y} for x, y in loader()],
        [({"features": x}, y) for x, y in loader()],
    ],
    ids=["list", "iterable", "stream", "loader of a stream", "dicts", "dict of inputs"],
)
def test_the_same_batches_in_any_form_give_the_same_model(data):
    results = (prunelab.prune(net(), d, batch_size=16, **RATE) for d in (data, loader()))
    assert len({result.metrics["weights_sha256"] for result in results}) == 1


@pytest.mark.parametrize("data", [samples(33), TensorDataset(*samples(33))], ids=type)
def test_samples_are_batched_without_a_last_batch_of_one(data):
    result = prunelab.prune(net(), data, validation=data, batch_size=16, **RATE)
    assert result.metrics["training"]["n_steps"] == 2
    assert result.metrics["final"]["val"]["n_samples"] == 33


def test_unlabelled_inputs_can_be_pruned_without_training_or_with_distillation():
    features = samples()[0]
    goal = {"goal_sparsity": 0.5, "recipe": "paper"}
    untrained = prunelab.prune(net(), features, n_epochs_per_phase=0, **goal)
    taught = prunelab.prune(net(), features, distill=True, n_epochs_per_phase=20, **goal)
    wanted = net().eval()(features).softmax(1)
    errors = [(r.model.eval()(features).softmax(1) - wanted).norm() for r in (untrained, taught)]
    assert zero_share(untrained.model) == zero_share(taught.model) == 0.5
    assert errors[1] < errors[0]
    with pytest.raises(prunelab.InputError, match="no targets"):
        prunelab.prune(net(), features, recipe="paper")


@pytest.mark.parametrize("options", [{"n_epochs_per_phase": 6}, {"strategy": "GMP"}])
def test_a_regression_has_its_own_loss_and_metric_and_no_accuracy(options):
    features = samples()[0]
    targets, classes = features[:, :1] * 2, set()

    def loss(model, batch):
        classes.add(type(model))
        return mean_squares(model, batch)

    def metric(model):
        return -mean_squares(model, (features, targets))

    result = prunelab.prune(
        net(1), (features, targets), loss=loss, metric=metric, keep_best=True, batch_size=16,
        goal_sparsity=0.5, **options,
    )  # fmt: skip
    assert classes == {Net}
    assert result.metrics["final"]["metric"] == pytest.approx(metric(result.model.eval()).item())
    assert result.metrics["best"]["metric"] >= result.metrics["final"]["metric"] > -0.5
    assert "accuracy" not in json.dumps(result.metrics)


class Detector(nn.Module):
    """Like torchvision's: lists in, and losses only in training mode."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Conv2d(1, 4, 3)

    def forward(self, images, targets=None):
        boxes = torch.stack([self.layer(image).mean((1, 2)) for image in images])
        if not self.training:
            return list(boxes)
        return {"boxes": functional.l1_loss(boxes, torch.stack([t["box"] for t in targets]))}


def test_a_detector_with_lists_of_images_of_any_size():
    with seeded(0):
        model, images = Detector(), [torch.rand(1, 5 + n, 5) for n in range(3)]
    batch = images, [{"box": torch.ones(4)}] * 3

    def loss(model, batch):
        return sum(model(*batch).values())

    result = prunelab.prune(model, [batch] * 2, validation=[batch], loss=loss, **RATE)
    final = result.metrics["final"]
    assert final["baseline_inference_flops"] == 4 * 9 * 3 * 3
    assert final["val"]["loss"] == pytest.approx(loss(result.model.train(), batch).item())
    assert (final["val"]["n_samples"], final["modular_sparsity"]) == (3, 0.5)


def test_a_detector_needs_no_targets_for_one_shot():
    images = torch.rand(40, 1, 5, 5)
    result = prunelab.prune(
        Detector(), images, strategy="OneShot", goal_sparsity=0.5, out_dir="runs"
    )
    assert int((result.model.layer.weight == 0).sum()) == 18


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.mix = nn.Embedding(12, 8), nn.Linear(8, 8)
        self.head = nn.Linear(8, 12, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens, labels=None):
        logits = self.head(self.mix(self.embedding(tokens)))
        loss = None if labels is None else 2 * functional.cross_entropy(logits.mT, labels)
        return SimpleNamespace(loss=loss, logits=logits)


def test_the_models_own_loss_counts_and_a_tied_embedding_stays_whole_unless_asked():
    tokens = torch.arange(20).view(4, 5) % 12
    data = [{"tokens": tokens, "labels": tokens}]
    result = prunelab.prune(LanguageModel(), data, validation=data, **RATE)
    model = result.model
    assert result.metrics["final"]["val"]["loss"] == pytest.approx(model(**data[0]).loss.item())
    assert model.head.weight is model.embedding.weight and model.head.weight.all()
    assert int((model.mix.weight == 0).sum()) == 32
    assert "tied to the embedding" in result.metrics["left_alone"][0]["reason"]
    asked = prunelab.prune(LanguageModel(), data, prune_tied_embeddings=True, **RATE)
    assert zero_share(asked.model) == 0.5


def test_channels_leave_a_narrower_model_of_the_users_class():
    result = prunelab.prune(net(), loader(), pattern="channel", target_flops=0.5)
    assert (result.model.body[0].out_features, result.model.head.in_features) == (16, 16)
    assert result.model.eval()(samples()[0]).shape == (96, 3)


def test_a_described_training_gives_allr_and_double_precision_stays():
    data = samples()[0].double(), samples()[1]
    history = {"n_epochs": 10, "learning_rate": "(Linear, 0.1)"}
    result = prunelab.prune(net().double(), data, n_epochs_per_phase=10, **history)
    assert result.metrics["config"]["retrain_schedule"] == "ALLR"
    assert result.metrics["phases"][0]["peak_learning_rate"] == 0.1
    assert result.model.head.weight.dtype == torch.float64


def test_with_an_out_dir_the_call_resumes_and_is_found_again():
    def call(**options):
        data = loader(shuffle=True, generator=torch.Generator())
        return prunelab.prune(net(), data, n_epochs_per_phase=2, **RATE, **options)

    steps, step = itertools.count(1), Trainer._step

    def failing(*arguments):
        if next(steps) == 9:
            raise KeyboardInterrupt
        step(*arguments)

    stored = {"out_dir": Path("runs"), "checkpoint_minutes": 0}
    with mock.patch.object(Trainer, "_step", failing):
        with pytest.raises(KeyboardInterrupt):
            call(**stored)
        resumed, found = call(**stored), call(**stored)
    assert next(steps) == 14  # 8 steps, the one that failed, and the 4 that were left
    assert [resumed.metrics["reused"], found.metrics["reused"]] == [False, True]
    torch.testing.assert_close(found.model.state_dict(), call().model.state_dict(), rtol=0, atol=0)


def test_other_data_weights_or_losses_are_other_runs():
    def scaled(factor):
        return lambda model, batch: factor * functional.cross_entropy(model(batch[0]), batch[1])

    torch.manual_seed(1)
    calls = [
        (net(), loader(), scaled(1)),
        (net(), loader(), scaled(2)),
        (net(), loader(seed=1), scaled(1)),
        (Net(), loader(), scaled(1)),
    ]
    results = [prunelab.prune(m, d, loss=loss, out_dir="runs", **RATE) for m, d, loss in calls]
    assert len({result.metrics["run_dir"] for result in results}) == 4


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (iter([]), {}, "can be read only once"),
        ([], {}, "training data is empty"),
        ("data.csv", {}, "is of type str"),
        ((samples()[0], samples()[1][:, None]), {}, r"targets.flatten\(\).long"),
        (loader(), {"loss": nn.CrossEntropyLoss()}, "take outputs and targets"),
        (loader(), {"loss": functional.cross_entropy}, "take outputs and targets"),
        (loader(), {"loss": lambda model, x, y: 0}, r"this one takes \(model, x, y\)"),
        (loader(), {"metric": lambda outputs, targets: 0}, r"a function of \(model\)"),
        (loader(), {"loss": lambda _, batch: net()(batch[0]).sum()}, "loss runs another model"),
        (loader(), {"metric": lambda _: net()(samples()[0]).sum()}, "metric runs another model"),
        (loader(), {"lr": 0.1}, "Here that is learning_rate"),
        (loader(), {"optimizer": torch.optim.SGD(net().parameters())}, "takes a name"),
        ((samples()[0], samples()[0]), {}, "two tensors of one shape"),
        ((samples()[0], samples(5)[1]), {}, "differ in their number"),
        ((samples()[0], samples()[0][:, :3]), {}, "default loss is cross-entropy"),
        ([(*samples(), 1)], {}, "has 3 parts"),
        ((samples()[0][:, :5], samples()[1]), {}, "fails on the first batch"),
        (loader(), {"loss": lambda model, batch: model(batch[0])}, "tensor of one value"),
        (loader(), {"loss": lambda model, batch: torch.ones(())}, "does not depend"),
        (loader(), {"loss": "mse"}, "must be a function"),
        (loader(), {"metric": lambda model: {}}, "must return one number"),
        (loader(), {"goal_sparsity": 90}, "write 0.9 or 90%"),
        (loader(), {"goal_sparsty": 0.9}, "Did you mean goal_sparsity"),
        (loader(), {"weight_bits": 4}, "belongs to PTQ"),
        (loader(), {"batch_size": 8}, "comes in batches of 16"),
        (loader(), {"mixup": 0.2}, "With data of your own"),
        (loader(), {"arch": "Simple"}, "Leave arch out"),
        (loader(), {"strategy": "SimCLR"}, "needs a built-in data set"),
        (loader(), {"retrain_schedule": "ALLR"}, "Describe its training"),
        (loader(), {"tensorboard": True}, "Give an out_dir"),
    ],
)
def test_bad_input_names_its_cause(data, options, message):
    with pytest.raises(prunelab.InputError, match=message):
        prunelab.prune(net(), data, **options)


def test_a_loss_that_ignores_the_labels_has_no_accuracy():
    losses = {
        False: lambda model, batch: mean_squares(model, (batch[0], batch[0])),
        True: lambda model, batch: functional.cross_entropy(model(batch[0]), batch[1]),
    }
    for has_accuracy, loss in losses.items():
        result = prunelab.prune(net(8), loader(), validation=loader(), loss=loss, **RATE)
        assert ("accuracy" in json.dumps(result.metrics)) is has_accuracy


def test_a_frozen_layer_and_a_term_that_starts_at_zero_make_other_runs():
    start = net().head.weight.detach()

    def near_start(strength):
        return lambda model, batch: (
            functional.cross_entropy(model(batch[0]), batch[1])
            + strength * (model.head.weight - start).square().sum()
        )

    frozen = net()
    frozen.body.requires_grad_(False)
    calls = [(net(), 0.1), (net(), 1), (frozen, 1), (net(), 1)]
    results = [
        prunelab.prune(model, loader(), loss=near_start(strength), out_dir="runs", **RATE)
        for model, strength in calls
    ]
    assert [result.metrics["reused"] for result in results] == [False, False, False, True]
