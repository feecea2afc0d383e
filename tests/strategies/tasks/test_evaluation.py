import copy

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional

from models.description import build_model
from runners.resolve.jobs import resolve_job
from runners.resolve.tasks import prepare
from strategies.tasks.evaluation import Stopwatch, Tally
from utilities.seeding import CPU, generator_for
from utilities.snapshots import flattened, nested


def test_loss_and_accuracy_are_means_over_samples_not_classes_or_batches():
    logits = torch.randn(100, 4, generator=generator_for(0))
    targets = torch.tensor([0] * 90 + [1] * 10)
    tally = Tally()
    sizes = [1] * 40 + [60]
    for part, labels in zip(logits.split(sizes), targets.split(sizes), strict=True):
        tally.add(functional.cross_entropy(part, labels), part, labels, Stopwatch(CPU))
    result = tally.result()
    assert result["accuracy"] == int((logits.argmax(1) == targets).sum()) / 100
    assert result["loss"] == pytest.approx(float(functional.cross_entropy(logits, targets)))


@pytest.mark.parametrize("arch", ["SimpleCNN", "ResNet20"])
def test_measuring_changes_neither_the_model_nor_the_random_stream(arch):
    settings = resolve_job({"dataset": "digits", "arch": arch, "limit_train": 64}).settings
    task = prepare(settings)
    model = build_model(task.description)
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    snapshot = task.evaluator(settings).snapshot(model, "train", "val")
    assert (snapshot["train.n_samples"], snapshot["val.n_samples"]) == (64, 144)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert all(module.training and not module._forward_hooks for module in model.modules())


def test_nesting_leaves_layer_names_whole():
    snapshot = {"val.loss": 1.0, "layer_sparsity": {"layer1.0.conv1": 0.5}}
    assert nested(snapshot) == {"val": {"loss": 1.0}, "layer_sparsity": {"layer1.0.conv1": 0.5}}
    assert flattened(nested(snapshot)) == snapshot


def test_class_accuracy_is_each_classs_recall():
    targets, predictions = torch.tensor([0, 0, 0, 0, 2, 2]), torch.tensor([0, 0, 0, 2, 2, 1])
    tally = Tally()
    for _ in range(40):
        tally.add(torch.ones(()), functional.one_hot(predictions).float(), targets, Stopwatch(CPU))
    assert tally.class_accuracy() == {
        "class_accuracy": [0.75, None, 0.5],
        "worst_class_accuracy": 0.5,
    }


@pytest.mark.parametrize("n_classes", [3, 20])
def test_top5_is_capped_at_the_class_count(n_classes):
    logits = torch.randn(200, n_classes, generator=generator_for(0))
    targets = torch.arange(200) % n_classes
    tally = Tally()
    tally.add(torch.ones(()), logits, targets, Stopwatch(CPU))
    n_better = (logits > logits.gather(1, targets[:, None])).sum(1)
    assert tally.result()["top5_accuracy"] == int((n_better < 5).sum()) / 200


def test_models_that_differ_outside_their_state_dict_each_get_their_own_pass():
    settings = resolve_job({"dataset": "digits"}).settings
    task = prepare(settings)
    (batch,) = task.data.val.evaluation_batches(1000)
    losses = []
    for factor in (1.0, 30.0):
        model = build_model(task.description).eval()
        model.register_forward_hook(lambda *call, factor=factor: call[2] * factor)
        losses.append(task.evaluator(settings).scores(model, "val")["val.loss"])
        expected = functional.cross_entropy(model(batch.images), batch.targets).item()
        assert losses[-1] == pytest.approx(expected, rel=1e-5)
    assert losses[1] > 1.2 * losses[0]


def test_a_tally_keeps_no_logits():
    tally, storages = Tally(), []
    for _ in range(5):
        logits = torch.zeros(4, 10_000)
        storages.append(StorageWeakRef(logits.untyped_storage()))
        tally.add(torch.ones(()), logits, torch.zeros(4, dtype=torch.int64), Stopwatch(CPU))
    del logits
    assert all(storage.expired() for storage in storages)
    assert tally.result()["n_correct"] == 20
