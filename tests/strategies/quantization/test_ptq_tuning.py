"""PTQ's last stage, which tunes the model on the source's outputs."""

from types import SimpleNamespace

import pytest

from strategies.quantization import tuning
from strategies.training.objectives import Classification
from strategies.training.teachers import RecordedTeacher
from tests.support.cli import snapshots
from tests.support.quantized import NARROW, calibrated, changed
from utilities.data.splits import TrainingBatches
from utilities.settings.common import AugmentationSettings, LossSettings

ONLY_TUNING = f"{NARROW} --pipeline calibrate --tuning_steps 12 --tuning_batch_size 30"


@pytest.mark.parametrize(
    ("flags", "is_tuned"),
    [
        ("", lambda key: key.endswith("bias")),
        (
            "--tune thresholds --frozen head --mixup 1 --chunk_size 8",
            lambda key: (
                "quantizer" in key and not key.startswith(("head", "activation_quantizers.5"))
            ),
        ),
    ],
)
@pytest.mark.usefixtures("with_source")
def test_tuning_trains_its_set_alone_for_exactly_its_steps(cli, monkeypatch, flags, is_tuned):
    states, original = [], tuning.Tuning.after_step

    def recording(self, step):
        original(self, step)
        states.append({key: value.clone() for key, value in self.model.state_dict().items()})

    monkeypatch.setattr(tuning.Tuning, "after_step", recording)
    result = cli.json(f"{ONLY_TUNING} {flags}")
    assert len(states) == result["training"]["n_steps"] == 12
    assert snapshots(result)[-1]["train.n_samples"] == 300
    moved, tuned = changed(states[0], states[-1]), set(filter(is_tuned, states[0]))
    assert tuned - {"activation_quantizers.0.offset"} <= moved <= tuned  # no pixel is below 0


@pytest.mark.usefixtures("with_source")
def test_tuning_keeps_its_best_state(cli):
    plain, wild = (
        cli.json(f"{NARROW} --pipeline calibrate"),
        cli.json(f"{ONLY_TUNING} --tuning_rate 300"),
    )
    assert wild["weights_sha256"] == plain["weights_sha256"] and not wild["stages"][1]["undone"]


@pytest.mark.usefixtures("with_source")
def test_constrained_rounding_holds_at_a_huge_rate(cli, monkeypatch):
    distances, original = {}, tuning.Tuning.after_step

    def recording(self, step):
        original(self, step)
        for name, layer in self.model.quantized_layers().items():
            first = self.calibration.reference.get_parameter(f"{name}.weight")
            codes = layer.weight_quantizer.codes
            distances[name, step] = float((codes(layer.weight) - codes(first)).abs().max())

    monkeypatch.setattr(tuning.Tuning, "after_step", recording)
    cli.json(f"{ONLY_TUNING} --tune weights --tuning_rate 5")
    assert max(distances.values()) > 1
    cli.json(f"{ONLY_TUNING} --tune weights --tuning_rate 5 --constrained_rounding")
    assert max(distances.values()) == 1


def test_the_divergence_from_a_models_own_recording_is_zero_under_shuffling():
    model, calibration = calibrated(2)
    reference = calibration.reference
    teacher = RecordedTeacher(calibration.float_logits, SimpleNamespace(train=calibration.split), 0)
    objective = Classification(model, LossSettings(distill=True, distill_weight=1), teacher=teacher)
    (batch,) = TrainingBatches(calibration.split, 96, 0, AugmentationSettings()).epoch(0)
    assert objective(reference, batch).loss.abs() < 1e-6
    p, q = (m(batch.images).softmax(1) for m in (reference, model))
    expected = (p * (p / q).log()).sum(1).mean().item()
    assert expected > 0.01
    assert objective(model, batch).loss.item() == pytest.approx(expected, rel=1e-3)
    assert calibration.loss(model, "kl") == pytest.approx(expected, rel=1e-3)
    assert calibration.loss(reference, "kl") == 0
