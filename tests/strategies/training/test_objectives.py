from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.nn import functional

from runners.resolve.tasks import prepare
from strategies.training.objectives import Classification, classification
from strategies.training.teachers import LiveTeacher, RecordedTeacher, Renormalised, make_teacher
from tests.support.steps import random_batch, settings_of, small_model
from utilities.data.augmentation import cutmix, mixup
from utilities.settings.common import LossSettings

MODEL, TEACHER = small_model(), small_model(seed=1)


def loss_of(batch, teacher=None, average=False, model=MODEL, **given):
    settings = LossSettings(distill=teacher is not None, **given)
    return Classification(model, settings, average, teacher)(model, batch).loss


def soft_cross_entropy(logits, probabilities):
    return -(probabilities * logits.log_softmax(1)).sum(1).mean()


def one_hot(targets):
    return functional.one_hot(targets, 10).double()


@pytest.mark.parametrize("site", ["input", "1"])
def test_mixup_with_a_weight_of_one_is_plain_training(site):
    batch = random_batch()
    assert loss_of(mixup(batch, 1.0, site, None, np.random.default_rng(0))) == loss_of(batch)


@pytest.mark.parametrize(("site", "n_before"), [("input", 0), ("1", 2)])
def test_activations_and_targets_mix_alike_and_smoothing_applies_once(site, n_before):
    batch = random_batch(7, n_copies=2)
    mixed = mixup(batch, 0.3, site, None, np.random.default_rng(0))
    partners = mixed.mix.partners
    hidden = MODEL[:n_before](batch.images).unflatten(0, (7, 2))
    logits = MODEL[n_before:]((0.3 * hidden + 0.7 * hidden[partners]).flatten(0, 1))
    targets = 0.9 * (0.3 * one_hot(batch.targets) + 0.7 * one_hot(batch.targets[partners])) + 0.01

    flattened = soft_cross_entropy(logits, targets.repeat_interleave(2, dim=0))
    torch.testing.assert_close(loss_of(mixed, label_smoothing=0.1), flattened)
    averaged = soft_cross_entropy(logits.view(7, 2, 10).mean(1), targets)
    torch.testing.assert_close(loss_of(mixed, average=True, label_smoothing=0.1), averaged)
    assert not any(module._forward_hooks for module in MODEL.modules())


def test_mixing_inside_the_model_pairs_samples_within_their_chunk():
    mixed = mixup(random_batch(7), 0.3, "1", 3, np.random.default_rng(0))
    by_chunks = sum(loss_of(chunk) * len(chunk) / 7 for chunk in mixed.chunks(3))
    torch.testing.assert_close(by_chunks, loss_of(mixed))


@pytest.mark.parametrize("seed", range(5))
def test_cutmixs_weight_is_the_share_of_pixels_that_stay(seed):
    batch = random_batch()
    batch = replace(batch, images=batch.targets.double().view(7, 1, 1, 1).expand(7, 1, 8, 8))
    mixed = cutmix(batch, 0.5, np.random.default_rng(seed))
    assert 0.4 < mixed.mix.weight < 1
    expected = mixed.mix.blend(batch.targets.double(), mixed.mix.targets.double())
    torch.testing.assert_close(mixed.images.mean((1, 2, 3)), expected)


def test_soft_and_hard_distillation_follow_their_formulas():
    batch, teacher = random_batch(), LiveTeacher(TEACHER)
    ours, theirs = MODEL(batch.images), TEACHER(batch.images)
    plain = functional.cross_entropy(ours, batch.targets)
    p, q = (theirs / 3).softmax(1), (ours / 3).softmax(1)
    soft = 0.75 * plain + 0.25 * 9 * (p * (p / q).log()).sum(1).mean()
    found = loss_of(batch, teacher, distill_weight=0.25, distill_temperature=3)
    assert found.item() == pytest.approx(soft.item(), rel=1e-5)
    hard = 0.5 * plain + 0.5 * functional.cross_entropy(ours, theirs.argmax(1))
    assert loss_of(batch, teacher, distill_mode="hard").item() == pytest.approx(hard.item())


@pytest.mark.parametrize("site", ["input", "1"])
def test_a_live_teacher_sees_mixed_images_and_otherwise_its_probabilities_mix(site):
    batch, data = random_batch(), prepare(settings_of()).data
    mixed = mixup(batch, 0.3, site, None, np.random.default_rng(0))
    logits = Classification(MODEL, LossSettings())(MODEL, mixed).logits
    unmixed = one_hot(TEACHER(batch.images).argmax(1))
    blended = 0.3 * unmixed + 0.7 * unmixed[mixed.mix.partners]
    seen = one_hot(TEACHER(mixed.images).argmax(1)) if site == "input" else blended
    recorded = RecordedTeacher(TEACHER(batch.images).detach(), data, 8)
    for teacher, targets in ((LiveTeacher(TEACHER), seen), (recorded, blended)):
        found = loss_of(mixed, teacher, distill_mode="hard", distill_weight=1)
        assert found.item() == pytest.approx(soft_cross_entropy(logits, targets).item())


def test_a_model_diverges_by_nothing_from_its_own_recording_under_shuffling():
    data, model, other = (
        prepare(settings_of()).data,
        small_model().float(),
        small_model(seed=1).float(),
    )
    teacher = make_teacher(model, "recorded", data, 100)
    for batch in data.train.training_batches(300, seed=5):
        assert abs(loss_of(batch, teacher, model=model, distill_weight=1)) < 1e-6
        assert loss_of(batch, teacher, model=other, distill_weight=1) > 1e-3


def test_evaluation_averages_the_logits_of_duplicates():
    batch = random_batch(7, n_copies=2)
    expected = (MODEL(batch.images[::2]) + MODEL(batch.images[1::2])) / 2
    torch.testing.assert_close(classification(MODEL, batch).logits, expected)


def test_a_teacher_gets_its_own_normalisation():
    pixels = torch.rand(2, 1, 8, 8)
    wrapped = Renormalised(torch.nn.Identity(), given=([0.5], [0.25]), wanted=([0.1], [2.0]))
    torch.testing.assert_close(wrapped((pixels - 0.5) / 0.25), (pixels - 0.1) / 2)
