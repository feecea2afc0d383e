"""The invariants of chunks, loss scale, clipping, precision and the adaptive gradient norm."""

import copy
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from tests.support.steps import change, flat, random_batch, small_model, updater_of
from utilities.data.augmentation import mixup


def plain_gradient(images, targets):
    model = small_model()
    return flat(
        torch.autograd.grad(functional.cross_entropy(model(images), targets), model.parameters())
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"strategy": "CS", "penalty": 0.01},
        {"strategy": "GSM"},
        {"duplicates": 2, "average_outputs": True, "label_smoothing": 0.1},
        {"duplicates": 2, "adapt_grad_norm": 1, "clip_norm": 0.5},
    ],
)
@pytest.mark.parametrize("neutral", [{"chunk_size": 3}, {"chunk_size": 1}, {"loss_scale": 1024}])
def test_chunks_and_loss_scale_leave_the_update_and_the_loss_unchanged(options, neutral):
    batch = random_batch(7, options.get("duplicates", 1))
    batch = mixup(batch, 0.3, "input", None, np.random.default_rng(0))
    torch.testing.assert_close(
        change(batch, **options, **neutral)[:2], change(batch, **options)[:2]
    )


def test_the_plain_update_is_the_gradient_of_the_mean_loss():
    batch = random_batch()
    torch.testing.assert_close(
        change(batch, chunk_size=4)[0], plain_gradient(batch.images, batch.targets)
    )


def test_clipping_acts_once_after_unscaling_and_records_the_norm_before():
    batch = random_batch()
    gradient = plain_gradient(batch.images, batch.targets)
    step, _, norm = change(batch, clip_norm=0.1, loss_scale=256, chunk_size=2)
    assert norm == pytest.approx(float(gradient.norm()))
    torch.testing.assert_close(step, 0.1 * gradient / gradient.norm(), atol=1e-6, rtol=0)
    torch.testing.assert_close(change(batch, clip_norm=1000)[0], gradient)


def test_lcs_decay_is_not_clipped():
    options = {"strategy": "LC", "clip_norm": 1e-9, "weight_decay": 0.5, "no_decay": "biases,head"}
    step, weights = (
        change(random_batch(), **options, goal_sparsity=0.999)[0],
        small_model()[0].weight,
    )
    assert step.norm().item() == pytest.approx(0.5 * weights.norm().item(), rel=0.05)


def test_the_adaptive_factor_is_the_ratio_of_gradient_norms():
    batch = random_batch(7, n_copies=3)
    alone = [plain_gradient(batch.images[number::3], batch.targets) for number in range(3)]
    together = torch.stack(alone).mean(0)
    factor = torch.stack(alone).norm(dim=1).mean() / together.norm()
    assert factor > 1
    step, loss, _ = change(batch, duplicates=3, adapt_grad_norm=5)
    torch.testing.assert_close(step, factor * together)
    assert loss == change(batch, duplicates=3)[1]


def test_identical_copies_give_a_factor_of_one():
    batch = random_batch()
    batch = replace(batch, images=batch.images.repeat_interleave(2, dim=0))
    updater = updater_of(small_model(), duplicates=2, adapt_grad_norm=1)
    assert updater.measure_norm_factor(batch, 0) == pytest.approx(1)


def test_measuring_the_factor_changes_no_state():
    model = small_model(batch_norm=True)
    updater = updater_of(model, duplicates=2, adapt_grad_norm=1)
    before, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    updater.measure_norm_factor(random_batch(7, 2), 0)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_computes_in_it_and_keeps_float32_weights(precision):
    batch = random_batch()
    model = small_model().float()
    updater = updater_of(model, precision=precision, loss_scale=128)
    before = flat(model.parameters())
    outcome, _ = updater.update(replace(batch, images=batch.images.float()), 0)
    assert outcome.logits.dtype == getattr(torch, precision)
    expected = plain_gradient(batch.images, batch.targets).float()
    torch.testing.assert_close(before - flat(model.parameters()), expected, atol=0.005, rtol=0)


@pytest.mark.parametrize(("loss_scale", "next_scale"), [(None, 2.0**15), (2.0**30, 2.0**30)])
def test_an_overflow_skips_the_step_and_only_an_adaptive_scale_falls(loss_scale, next_scale):
    batch, model = random_batch(1), small_model().float()
    updater = updater_of(model, precision="float16", loss_scale=loss_scale, momentum=0.9)
    before = flat(model.parameters())
    updater.update(replace(batch, images=100 * batch.images.float()), 0)
    assert torch.equal(flat(model.parameters()), before)
    assert updater.scaler.get_scale() == next_scale


def test_a_fixed_scale_that_skips_every_step_fails_the_run(cli):
    outcome = cli(
        "--dataset digits --n_epochs 1 --limit_train 64 --precision float16 --loss_scale 1e9"
    )
    assert outcome.code == 1
    assert "overflowed in 2 of the epoch's steps" in outcome.err


def test_logging_every_few_steps_changes_nothing(cli):
    command = "--dataset digits --limit_train 96 --batch_size 16 --n_epochs 1 --clip_norm 1"
    logged = cli.json(f"{command} --log_every 3")
    lines = re.findall(r"batch (\d): loss ([\d.]+), gradient norm", cli.last.err)
    assert [number for number, _ in lines] == ["3", "6"]
    mean = sum(float(loss) for _, loss in lines) / 2
    assert mean == pytest.approx(logged["trained"]["train"]["loss"], abs=1e-4)
    assert cli.json(f"{command} --out_dir other")["weights_sha256"] == logged["weights_sha256"]
