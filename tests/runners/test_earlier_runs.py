"""Calls whose runs were stored before wrapped losses and stacks of experts were known."""

from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional

import prunelab
from models.structure import layers
from runners import base
from runners.loop.trainer import Trainer
from strategies.tasks import batch_roles, own_loss

TOKENS = (torch.arange(96).view(16, 6) * 5) % 7
TEXTS = [{"tokens": part, "labels": part} for part in TOKENS.split(4)]
BRIEF = {"goal_sparsity": 0.5, "recipe": "paper", "retrain_schedule": "constant"}
BRIEF |= {"retrain_schedule_init": 0.01, "validation": TEXTS}
ONE_SHOT = {"goal_sparsity": 0.5, "strategy": "OneShot", "validation": TEXTS}


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.stack = nn.Parameter(torch.empty(2, 8, 8))

    def forward(self, rows):
        return rows @ self.stack.sum(0).T


class Text(nn.Module):
    """With a `shift` of 1 it predicts the next token, and with 0 it tags each token."""

    def __init__(self, shift, as_tuple=False, has_experts=False):
        super().__init__()
        self.shift, self.as_tuple = shift, as_tuple
        self.words, self.head = nn.Embedding(7, 8), nn.Linear(8, 7)
        self.middle = Experts() if has_experts else nn.Identity()
        for values in self.parameters():
            values.data = ((torch.arange(values.numel()) * 37 % 131 - 65.5) / 64).view_as(values)

    def forward(self, tokens, labels=None):
        output = {"logits": self.head(self.middle(self.words(tokens)))}
        if labels is not None:
            scores = output["logits"][:, : 6 - self.shift].mT
            output = {"loss": functional.cross_entropy(scores, labels[:, self.shift :])} | output
        return tuple(output.values()) if self.as_tuple else output


class Wrapper(nn.Module):
    def __init__(self, shift):
        super().__init__()
        self.model = Text(shift)

    def forward(self, **keywords):
        return self.model(**keywords)


@contextmanager
def as_before():
    with (
        mock.patch.object(base, "LAYER_TABLE_VERSION", 2),
        mock.patch.object(layers, "_expert_stacks", return_value=[]),
        mock.patch.object(batch_roles, "_takes", lambda model, _: isinstance(model, Text)),
        mock.patch.object(own_loss, "loss_in", lambda o, _: batch_roles.named_entry(o, "loss")),
    ):
        yield


# The earlier version itself gave these runs their hashes.
CALLS = [
    (Wrapper(0), BRIEF | {"label_smoothing": 0.1}, "f4f7eb07c14b", False),
    (Text(0, as_tuple=True), BRIEF, "9016c7ee38dc", False),
    (Wrapper(1), ONE_SHOT, "725c05892f9c", True),
    (Text(1, as_tuple=True), BRIEF, "9016c7ee38dc", True),
]


@pytest.mark.parametrize(("model", "options", "digest", "had_other_loss"), CALLS)
def test_a_call_finds_the_run_of_its_former_loss(model, options, digest, had_other_loss, capsys):
    with as_before():
        old = prunelab.prune(model, TEXTS, out_dir="runs", **options)
    found = prunelab.prune(model, TEXTS, out_dir="runs", **options)
    assert found.metrics["reused"] and found.run.name.endswith(digest)
    torch.testing.assert_close(found.model.state_dict(), old.model.state_dict())
    assert ("plain cross-entropy" in capsys.readouterr().err) == had_other_loss
    if had_other_loss:
        new = prunelab.prune(model, TEXTS, out_dir="runs", force=True, **options)
        assert old.run.finished and new.run.name != old.run.name
        assert prunelab.prune(model, TEXTS, out_dir="runs", **options).run.name == new.run.name


def test_only_a_loss_that_is_plain_cross_entropy_can_be_smoothed():
    with pytest.raises(prunelab.InputError, match="cannot change the model's own loss"):
        prunelab.prune(Wrapper(1), TEXTS, label_smoothing=0.1, **BRIEF)


UNFINISHED = [BRIEF | {"no_decay": "weights", "prune_tied_embeddings": True}, BRIEF]


def begin(options):
    """Leave a run that has stopped in its second epoch, and return an unbroken one's result."""
    model, step = Text(1, has_experts=True), Trainer._step
    unbroken = prunelab.prune(model, TEXTS, n_epochs_per_phase=2, **options)
    actions = iter([step] * 6 + [mock.Mock(side_effect=KeyboardInterrupt)])
    stopping = mock.patch.object(Trainer, "_step", lambda *given: next(actions)(*given))
    with stopping, pytest.raises(KeyboardInterrupt):
        prunelab.prune(
            model, TEXTS, n_epochs_per_phase=2, out_dir="runs", checkpoint_minutes=1e-9, **options
        )
    return unbroken


@pytest.mark.parametrize("options", UNFINISHED)
def test_a_run_begun_before_experts_were_known_ends_as_it_would_have(options, capsys):
    with as_before():
        unbroken = begin(options)
    (checkpoint,) = Path("runs").glob("*/checkpoint.pt")
    model = Text(1, has_experts=True)
    result = prunelab.prune(model, TEXTS, n_epochs_per_phase=2, out_dir="runs", **options)
    assert (
        result.run.name == checkpoint.parent.name
        and "prune middle.stack" in capsys.readouterr().err
    )
    assert result.metrics["weights_sha256"] == unbroken.metrics["weights_sha256"]
