import importlib
import runpy
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

from prunelab import InputError, Pruner, RunError
from tests.support import ROOT
from tests.support.own_loop import assert_same_weights, batch, n_zeros, network, sgd, train

# Importing Lightning takes seconds, so it happens inside the tests.
pytestmark = [pytest.mark.drill, pytest.mark.filterwarnings("ignore::UserWarning")]

BATCHES = [batch(number) for number in range(6)]


def callback(**settings):
    return importlib.import_module("prunelab.lightning").PruningCallback(**settings)


def classifier(package="lightning.pytorch", seed=0, has_scheduler=False, has_norm=False):
    class Classifier(importlib.import_module(package).LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.seen = network(seed), []
            if has_norm:
                self.net.insert(1, nn.BatchNorm1d(10))

        def training_step(self, batch, number):
            self.seen.append(n_zeros(self.net))
            self.log("rising", float(self.global_step))
            return functional.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            optimizer = sgd(self)
            if not has_scheduler:
                return optimizer
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    return Classifier()


def fit(model, *callbacks, package="lightning.pytorch", ckpt_path=None, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options = {"max_epochs": 2, "enable_checkpointing": len(callbacks) > 1} | quiet | options
    trainer = importlib.import_module(package).Trainer(callbacks=list(callbacks), **options)
    loader = torch.utils.data.DataLoader(BATCHES, batch_size=None)
    trainer.fit(model, loader, ckpt_path=ckpt_path, weights_only=True)
    return trainer


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
@pytest.mark.parametrize("settings", [{}, {"strategy": "IMP", "n_phases": 2}])
def test_a_fit_equals_the_plain_loop_and_logs_the_sparsity(package, settings):
    model = classifier(package, has_scheduler=True)
    trainer = fit(model, callback(**settings), package=package)
    optimizer = sgd(plain := network())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    (pruner := Pruner(plain, optimizer, n_steps=12, **settings)).start()
    train(plain, optimizer, pruner, [*range(6)] * 2, scheduler)
    assert_same_weights(model.net, plain)
    assert trainer.callback_metrics["sparsity"].item() == pytest.approx(0.9)
    assert not trainer.optimizers[0]._optimizer_step_pre_hooks


def test_accumulated_batches_count_as_one_step():
    fit(model := classifier(), callback(goal_sparsity=0.8), accumulate_grad_batches=4)
    assert model.seen == [0] * 4 + [113] * 2 + [154] * 4 + [160] * 2


@pytest.mark.parametrize("settings", [{}, {"strategy": "IMP", "n_phases": 2, "n_steps_dense": 4}])
def test_a_resumed_fit_equals_an_unbroken_one(settings):
    from lightning.pytorch.callbacks import ModelCheckpoint

    saving = ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
    fit(model := classifier(has_scheduler=True), callback(**settings), saving, max_epochs=3)
    resumed = classifier(seed=1, has_scheduler=True)
    fit(resumed, callback(**settings), max_epochs=3, ckpt_path="saved/epoch=0.ckpt")
    assert resumed.seen == model.seen[6:]
    assert_same_weights(resumed, model)

    longer = classifier(seed=1, has_scheduler=True)
    fit(longer, callback(**settings), max_epochs=4, ckpt_path="saved/epoch=0.ckpt")
    assert longer.seen == model.seen[6:] + [180] * 6


def test_a_dense_checkpoint_is_pruned_in_the_steps_that_are_left():
    fit(classifier(), max_epochs=1).save_checkpoint("dense.ckpt")
    fit(model := classifier(), pruning := callback(), ckpt_path="dense.ckpt")
    assert (pruning.pruner.settings.n_steps, pruning.pruner.n_steps_done) == (6, 6)
    assert n_zeros(model) == 180


@pytest.mark.parametrize(("limit", "n_steps"), [({}, 12), ({"max_steps": 10}, 10)])
def test_one_of_two_manually_optimised_networks_is_pruned(limit, n_steps):
    from lightning.pytorch import LightningModule

    class Pair(LightningModule):
        def __init__(self):
            super().__init__()
            self.nets, self.automatic_optimization = nn.ModuleList(map(network, (0, 1))), False

        def training_step(self, batch, number):
            for net, optimizer in zip(self.nets, self.optimizers(), strict=True):
                optimizer.zero_grad()
                self.manual_backward(functional.cross_entropy(net(batch[0]), batch[1]))
                optimizer.step()

        def configure_optimizers(self):
            return [sgd(net) for net in self.nets]

    pruning = callback(module="nets.1", strategy="IMP", n_phases=2)
    trainer = fit(model := Pair(), pruning, **limit)
    assert list(map(n_zeros, model.nets)) == [0, 180]
    assert (pruning.pruner.settings.n_steps, pruning.pruner.n_steps_done) == (n_steps, n_steps)
    assert "sparsity/nets.1" in trainer.callback_metrics


def test_mistakes_are_refused_before_any_training():
    with pytest.raises(InputError, match=r"write 0\.9 or 90%"):
        callback(goal_sparsity=90)
    with pytest.raises(InputError, match="Did you mean goal_sparsity"):
        callback(sparsity=0.9)
    with pytest.raises(InputError, match="Did you mean net"):
        fit(classifier(), callback(module="nett"))
    with pytest.raises(InputError, match="cannot tell how many steps"):
        fit(classifier(), callback(), max_epochs=-1)


def test_without_lightning_the_import_names_the_remedy(monkeypatch):
    for package in ("lightning", "pytorch_lightning"):
        monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ModuleNotFoundError, match="pip install lightning"):
        runpy.run_path(ROOT / "prunelab/lightning.py")


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("kind", "has_norm"), [("EMA", False), ("SWA", False), ("SWA", True)])
def test_averaged_weights_and_their_checkpoint_have_the_logged_zeros(kind, has_norm, order):
    from lightning.pytorch import callbacks

    averaging = callbacks.EMAWeightAveraging(decay=0.99)
    if kind == "SWA":
        averaging = callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=2)
    model = classifier(has_norm=has_norm)
    trainer = fit(model, *[callback(), averaging][::order], max_epochs=4)
    assert trainer.callback_metrics["sparsity"].item() == pytest.approx(0.9)
    assert n_zeros(model) == 180
    model.load_state_dict(torch.load(trainer.checkpoint_callback.best_model_path)["state_dict"])
    assert n_zeros(model) == 180


def test_early_stopping_and_the_best_checkpoint_wait_for_the_goal():
    from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

    stopping, saving = EarlyStopping("rising", patience=1), ModelCheckpoint(monitor="rising")
    trainer = fit(model := classifier(), callback(n_steps=24), stopping, saving, max_epochs=9)
    assert (trainer.current_epoch, n_zeros(model)) == (5, 180)
    model.load_state_dict(torch.load(saving.best_model_path)["state_dict"])
    assert n_zeros(model) == 180


def test_a_fit_that_ends_with_other_weights_says_so():
    from lightning.pytorch.callbacks import LambdaCallback

    restoring = LambdaCallback(on_train_end=lambda _, model: model.net[0].reset_parameters())
    with pytest.raises(RunError, match="without those zeros"):
        fit(classifier(), callback(), restoring)
