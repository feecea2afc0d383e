"""Training data that comes sorted by class."""

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

import prunelab
from tests.support.own_models import loader, net, samples
from utilities.data.own_split import OwnSplit

FEATURES, LABELS = samples(480)
SORTED = Subset(TensorDataset(FEATURES, LABELS), LABELS.argsort().tolist())


class Stream(IterableDataset):
    def __iter__(self):
        return (SORTED[number] for number in range(len(SORTED)))


FORMS = {
    "loader": DataLoader(SORTED, 16),
    "sampler": DataLoader(SORTED.dataset, 16, sampler=SORTED.indices),
    "list": list(DataLoader(SORTED, 16)),
    "dicts": [{"features": x, "labels": y} for x, y in DataLoader(SORTED, 16)],
}


@pytest.mark.parametrize("form", FORMS)
def test_sorted_data_trains_as_well_as_shuffled_data(form):
    options = {"strategy": "GMP", "goal_sparsity": 0.5, "n_epochs": 3}
    result = prunelab.prune(net(), FORMS[form], validation=loader(200, 1), **options)
    assert result.metrics["final"]["val"]["accuracy"] > 0.88


@pytest.mark.parametrize("form", FORMS)
def test_each_epoch_has_every_sample_once_in_an_order_of_its_own(form):
    def labels(seed):
        batches = OwnSplit.of("training", FORMS[form]).training_batches(16, seed)
        return torch.cat([batch.labels for batch in batches])

    assert labels(0).equal(labels(0)) and not labels(0).equal(labels(1))
    assert labels(0).sort().values.equal(LABELS.sort().values)


@pytest.mark.parametrize("data", [Stream(), DataLoader(Stream(), 16)], ids=["bare", "in a loader"])
def test_a_sorted_stream_is_refused_only_for_training(data):
    with pytest.raises(prunelab.InputError, match="sorted by class"):
        prunelab.prune(net(), data, strategy="GMP")
    prunelab.prune(net(), data, strategy="OneShot")


def test_data_with_a_rare_class_keeps_its_order():
    rare = (torch.arange(480) % 40 == 39).long()
    batches = OwnSplit.of("training", DataLoader(TensorDataset(FEATURES, rare), 16))
    assert torch.cat([b.content[0] for b in batches.training_batches(16, 0)]).equal(FEATURES)


def test_a_regression_that_is_sorted_by_its_target_is_shuffled():
    targets = torch.linspace(0, 1, 480)[:, None]
    split = OwnSplit.of("training", DataLoader(TensorDataset(FEATURES, targets), 16))
    assert next(split.training_batches(16, 0)).targets.std() > 0.1
