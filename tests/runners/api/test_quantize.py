"""`prunelab.quantize` on live models, against figures that plain PyTorch gives."""

import itertools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import prunelab
from runners.loop.trainer import Trainer
from strategies.quantization.ptq import PTQ
from tests.support.drills import drill
from tests.support.own_models import UNTRAINED, Net, loader, net, samples
from utilities.seeding import generator_for, seeded
from utilities.tensors import weights_sha256

FEATURES, LABELS = samples()
PLAIN = {"pipeline": "calibrate", "weight_bits": 3, "pin_ends": False}
SHORT = {"adaquant_steps": 10, "tuning_steps": 10, "pin_ends": False}


def share_of_variance(model, reference, inputs):
    with torch.no_grad():
        wanted = reference.eval()(inputs)
        return float((model(inputs) - wanted).square().mean() / wanted.var(correction=0))


def test_a_classifier_is_judged_by_the_divergence_and_measured_on_its_validation_data():
    model = net()
    before = weights_sha256(model.state_dict())
    result = prunelab.quantize(model, loader(), validation=loader(40, 1), **PLAIN)
    assert weights_sha256(model.state_dict()) == before and model.training
    own, wanted = (m(FEATURES).log_softmax(1) for m in (result.model, model.eval()))
    divergence = (wanted.exp() * (wanted - own)).sum(1).mean().item()
    summary, (features, labels) = result.metrics["quantization"], samples(40, 1)
    assert summary["calibration_loss_name"] == "kl"
    assert summary["calibration_loss"] == pytest.approx(divergence, rel=1e-3)
    n_correct = int((result.model(features).argmax(1) == labels).sum())
    assert result.metrics["final"]["val"]["n_correct"] == n_correct
    assert all(len(row.unique()) <= 7 for row in result.model.head.weight)


def test_the_same_inputs_in_any_form_give_the_same_model():
    forms = [
        FEATURES,
        TensorDataset(FEATURES),
        (FEATURES, FEATURES[:, 0]),
        loader(),
        list(FEATURES.split(16)),
        [{"features": x, "labels": y} for x, y in loader()],
    ]
    results = [prunelab.quantize(net(), data, batch_size=16, **PLAIN) for data in forms]
    assert len({result.metrics["weights_sha256"] for result in results}) == 1
    assert results[-1].model(features=FEATURES).equal(results[0].model(FEATURES))


@pytest.mark.parametrize("unit", [1e-3, 1e3])
def test_a_regression_is_judged_and_tuned_by_its_squared_error_in_any_unit(unit, capsys):
    model, targets = net(1), unit * FEATURES[:, :1]
    for parameter in model.head.parameters():
        parameter.detach().mul_(unit)

    def loss(model, batch):
        return functional.mse_loss(model(batch[0]), batch[1])

    result = prunelab.quantize(
        model, FEATURES, validation=(FEATURES, targets), loss=loss,
        metric=lambda m: m(FEATURES).max(), tuning_steps=50, **PLAIN,
    )  # fmt: skip
    assert "squared error, as they are no row of logits" in capsys.readouterr().err
    calibrated, tuned = (stage["calibration_loss"] for stage in result.metrics["stages"])
    assert tuned == pytest.approx(share_of_variance(result.model, model, FEATURES), rel=1e-3)
    assert tuned < 0.98 * calibrated
    final = result.metrics["final"]
    assert final["val"]["loss"] == pytest.approx(loss(result.model, (FEATURES, targets)).item())
    assert final["metric"] == pytest.approx(result.model(FEATURES).max().item())


@pytest.mark.parametrize("wanted", [None, "kl"])
def test_without_classes_the_divergence_has_to_be_asked_for(wanted):
    result = prunelab.quantize(net(), FEATURES, calibration_loss=wanted, tuning_steps=3, **PLAIN)
    assert result.metrics["quantization"]["calibration_loss_name"] == (wanted or "mse")


def test_a_classifier_with_a_second_output_is_judged_on_both():
    class Twofold(Net):
        def forward(self, features):
            return super().forward(features), self.body[0].bias * features[:, :1]

    result = prunelab.quantize(Twofold(), loader(), **PLAIN)
    assert result.metrics["quantization"]["calibration_loss_name"] == "mse"


def test_a_single_feature_is_not_clipped():
    with seeded(0):
        model = nn.Sequential(nn.Linear(1, 8), nn.ReLU(), nn.Linear(8, 2))
    result = prunelab.quantize(model, FEATURES[:, :1], pipeline="calibrate")
    assert share_of_variance(result.model, model, FEATURES[:, :1]) < 1e-3


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(2, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU())
        self.masks, self.depth = nn.Conv2d(8, 3, 1), nn.Conv2d(8, 1, 1)

    def forward(self, pictures):
        features = self.body(pictures)
        return {"masks": self.masks(features), "depth": self.depth(features)}


def pictures(n, height=5, width=7):
    return torch.randn(n, 2, height, width, generator=generator_for(n))


@pytest.mark.parametrize(
    ("n_samples", "options"),
    [
        (1, {"weight_bits": 4}),
        drill(3, {"pipeline": "advanced", "size_budget": 0.2, "placement": "inputs"}),
        (9, {"loss_budget": 0.01, "bias_correction": "ordered", "powell_evaluations": 3}),
        drill(9, {"size_budget": 0.05, "budget_cost": "bit_operations", "recalibrate_batches": 1}),
        drill(9, {"tune": ["weights", "thresholds"], "chunk_size": 4}),
    ],
)
def test_every_stage_works_on_dense_outputs_and_few_samples_and_keeps_zeros(n_samples, options):
    with seeded(0):
        pruned = prunelab.prune(Dense(), pictures(2), goal_sparsity=0.3, **UNTRAINED)
    result = prunelab.quantize(pruned.model, pictures(n_samples), **SHORT, **options)
    assert result.metrics["quantization"]["n_calibration_images"] == n_samples
    assert 0 < result.metrics["quantization"]["calibration_loss"] < 0.05
    assert result.model(pictures(2)).depth.shape == (2, 1, 5, 7)
    for key, mask in pruned.masks.items():
        assert result.masks[key].equal(mask) and not result.model.get_parameter(key)[~mask].any()


@pytest.mark.drill
def test_its_onnx_has_integer_nodes_the_models_names_and_free_axes():
    with seeded(0):
        result = prunelab.quantize(Dense(), [{"pictures": pictures(8)}], pipeline="calibrate")
    report, other = result.export("a.onnx"), pictures(3, 9, 4)
    assert report["inputs"] == {"pictures": ["batch", 2, "size_1", "size_2"]}
    assert list(report["outputs"]) == ["masks", "depth"]
    loaded = prunelab.load("a.onnx")
    assert b"QuantizeLinear" in loaded.content
    torch.testing.assert_close(loaded(other), result.model(other), atol=0.03, rtol=0)


def test_it_is_traced_and_loaded_for_the_input_that_the_loss_passes():
    def loss(model, batch):
        return functional.cross_entropy(model(batch[0].flatten(1)), batch[1])

    result = prunelab.quantize(net(), (FEATURES.view(-1, 2, 4), LABELS), loss=loss, **PLAIN)
    result.export("a.safetensors")
    assert prunelab.load("a.safetensors", Net())(FEATURES).equal(result.model(FEATURES))


class Stream(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return iter(self.data)


@pytest.mark.parametrize(
    "form",
    [lambda d: d, DataLoader, lambda d: list(DataLoader(d)), lambda d: DataLoader(Stream(d), 3)],
)
def test_data_that_is_sorted_by_class_is_sampled_throughout(form, monkeypatch):
    order, seen = LABELS.argsort(), []
    monkeypatch.setattr(PTQ, "notices", lambda self: seen.append(self.calibration.split) or [])
    data = form(TensorDataset(FEATURES[order], LABELS[order]))
    prunelab.quantize(net(), data, calibration_size=15, **PLAIN)
    assert (len(seen[0]), seen[0].labels.unique().tolist()) == (15, [0, 1, 2])
    assert seen[0].pixels[:, :3].argmax(1).equal(seen[0].labels)


@pytest.mark.parametrize("form", [lambda rows: DataLoader(rows, 50), lambda r: list(r.split(50))])
def test_sorted_data_without_labels_is_sampled_throughout(form, monkeypatch):
    rows, seen = torch.arange(100.0)[:, None].repeat(1, 8), []
    monkeypatch.setattr(PTQ, "notices", lambda self: seen.append(self.calibration.split) or [])
    prunelab.quantize(net(), form(rows), calibration_size=30, **PLAIN)
    assert (seen[0].pixels // 25).unique().tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("method", [drill("_part"), "_step"])
def test_a_stored_run_resumes_to_the_same_weights(method):
    def call(**options):
        data = loader(shuffle=True)
        return prunelab.quantize(net(1), data, calibration_size=40, **SHORT, **options)

    calls, original = itertools.count(1), getattr(Trainer, method)

    def failing(*arguments):
        if next(calls) == 4:
            raise KeyboardInterrupt
        return original(*arguments)

    with mock.patch.object(Trainer, method, failing), pytest.raises(KeyboardInterrupt):
        call(out_dir="runs", checkpoint_minutes=0)
    resumed = call(out_dir="runs")
    assert len(resumed.run.provenance()["resumes"]) == 1
    assert resumed.metrics["weights_sha256"] == call().metrics["weights_sha256"]


class Branching(Net):
    def forward(self, features):
        return super().forward(features if features.sum() > 0 else -features)


class Deciding(Net):
    def forward(self, features):
        return super().forward(features).argmax(1)


class Masked(Net):
    def forward(self, features, mask=None):
        return super().forward(features if mask is None else features * mask)


@pytest.mark.parametrize(
    ("model", "data", "options", "message"),
    [
        (Deciding(), FEATURES, {}, "returns no floats"),
        (Branching(), FEATURES, {}, "cannot be traced"),
        (Masked(), {"features": FEATURES, "mask": FEATURES}, {}, "gets features, mask"),
        (Masked(), [((FEATURES, FEATURES), LABELS)], {}, "gets a Tensor, a Tensor"),
        (nn.Sequential(nn.Embedding(3, 4), nn.Linear(4, 2)), LABELS, {}, "follows the embedding"),
        (net().double(), FEATURES.double(), {}, r"with \.float"),
        (Dense(), [pictures(2), pictures(2, 6)], {}, "differ in shape"),
        (net(1), FEATURES, {"calibration_loss": "kl"}, "needs a row of logits"),
        (net(), FEATURES, {"calibration_loss": "error"}, "needs a class for each sample"),
        (net(1), FEATURES, {"validation": (FEATURES, FEATURES[:, :1])}, "loss of your own"),
        (
            net(),
            loader(),
            {"loss": lambda m, b: m(b[0]).sum() * len(m.body[1].bias)},
            "first batch",
        ),
    ],
)
def test_bad_input_names_its_cause(model, data, options, message):
    with pytest.raises(prunelab.InputError, match=message):
        prunelab.quantize(model, data, pipeline="fixed", **options)
