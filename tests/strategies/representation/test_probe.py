import csv
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import nn

from strategies.representation import features
from strategies.representation.features import backbone_sha256
from strategies.representation.probe import Head, LinearProbe
from tests.support import ROOT, datasets
from tests.support.cli import interrupted, snapshots, without_timings
from tests.support.drills import drill
from tests.support.quantized import calibrated, changed

SOURCE = "--dataset digits --limit_train 200 --limit_test 60 --n_epochs 2 --arch own.py:Residual"
PROBE = "--strategy LinearProbe --probe_epochs 4 --probe_batch_size 50"


@pytest.fixture(autouse=True)
def _own_file():
    Path("own.py").write_text((ROOT / "tests/support/residual.py").read_text())


def weights(result, name="model"):
    return load_file(Path(result["run_dir"], f"{name}.safetensors"))


def probe_of(cli, source, flags=""):
    return cli.json(f"{PROBE} --checkpoint {source['run_dir']} {flags}")


def is_ordinary(cli, result, name="model", key="final"):
    measured = cli.json(f"evaluate --checkpoint {result['run_dir']}/{name}.safetensors")["final"]
    return without_timings(measured["test"]) == without_timings(result[key]["test"])


@pytest.mark.drill
def test_it_matches_logistic_regression_at_any_scale(cli, monkeypatch):
    source, seen, original = cli.json("--dataset digits --n_epochs 1"), [], LinearProbe.finish
    monkeypatch.setattr(LinearProbe, "finish", lambda p: (seen.append(p.features), original(p)))
    tiny = {k: t / 100 if k.startswith("fc1") else t for k, t in weights(source).items()}
    save_file(tiny, "tiny.safetensors")
    for checkpoint in (source["run_dir"], "tiny.safetensors"):
        result = cli.json(f"--dataset digits --strategy LinearProbe --checkpoint {checkpoint}")
        train, test = seen[-1].train, seen[-1].test
        regression = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
        expected = regression.fit(train.pixels, train.labels).score(test.pixels, test.labels)
        assert result["final"]["test"]["accuracy"] == pytest.approx(expected, abs=0.01)
    torch.testing.assert_close(seen[0].test.pixels / 100, seen[1].test.pixels)


@pytest.mark.parametrize("optimizer", ["sgd", *map(drill, ("adam", "adamw", "rmsprop", "lars"))])
def test_only_the_head_changes(cli, optimizer):
    pruned = cli.json(f"{SOURCE} --strategy IMP --goal_sparsity 0.5")
    flags = f"--probe_optimizer {optimizer} --probe_weight_decay 0.01 --probe_augmentation crop"
    result = probe_of(cli, pruned, f"{flags} --probe_epochs_warmup 1 --probe_epochs 15")
    assert changed(weights(pruned), weights(result)) == {"head.weight", "head.bias"}
    assert weights(result, "masks").keys() == weights(pruned, "masks").keys() - {"head.weight"}
    assert snapshots(result)[-1]["train.loss"] < snapshots(result)[1]["train.loss"]
    assert without_timings(result["trained"]["test"]) == without_timings(pruned["final"]["test"])


def test_a_quantized_backbone_stays_quantized_and_gets_a_head_of_its_width(cli):
    source = cli.json(f"{SOURCE} --strategy PTQ --pipeline calibrate --weight_bits 4")
    result = probe_of(cli, source, "--probe_cache False")
    assert all(key.startswith("head.") for key in changed(weights(source), weights(result)))
    assert result["probe"]["is_quantized"] and is_ordinary(cli, result)
    float_loss = result["probe"]["float_head"]["test"]["loss"]
    assert float_loss != result["final"]["test"]["loss"] == pytest.approx(float_loss, rel=0.05)
    assert (
        cli.json(f"export {result['run_dir']} --format compact --no_latency")[
            "max_logit_difference"
        ]
        == 0
    )
    assert "not fine-tuned" in cli.refusal(
        f"{PROBE} --checkpoint {source['run_dir']} --probe_finetune"
    )


def test_a_change_of_one_statistic_stops_the_run(cli, monkeypatch):
    monkeypatch.setattr(
        LinearProbe, "after_step", lambda p, _: p.model.norm.running_var[0].add_(1e-6)
    )
    outcome = cli(f"{SOURCE} {PROBE}")
    assert outcome.code == 1 and "The backbone changed" in outcome.err


def test_the_cache_serves_the_same_backbone_on_the_same_images_alone(cli, monkeypatch):
    source, passes, original = cli.json(SOURCE), [], features._computed
    monkeypatch.setattr(features, "_computed", lambda *a: (passes.append(1), original(*a))[1])
    cached, live = probe_of(cli, source), probe_of(cli, source, "--probe_cache False")
    assert len(passes) == 3
    torch.testing.assert_close(weights(cached), weights(live), atol=1e-4, rtol=1e-4)
    probe_of(cli, source, "--std 0.9")
    assert len(passes) == 6
    for path in Path(os.environ["PRUNELAB_CACHE"]).glob("features-*"):
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    assert probe_of(cli, source, "--force")["weights_sha256"] == cached["weights_sha256"]
    assert len(passes) == 9

    model, _ = calibrated()
    hashes = [backbone_sha256(model)]
    model.outer.weight.detach()[0, 0, 0, 0] = 0
    hashes.append(backbone_sha256(model))
    model.set_bits(model.quantization.bits | {"outer": (4, 5)})
    assert len({*hashes, backbone_sha256(model)}) == 3


def test_folding_keeps_the_logits_also_of_dead_features():
    torch.manual_seed(0)
    values = torch.randn(50, 4) * torch.tensor([1, 30, 0, 1e-7]) + torch.tensor([5, -9, 2, 0])
    head, layer = Head(values, 3, standardises=True), nn.Linear(4, 3)
    head.fold_into(layer)
    torch.testing.assert_close(layer(values), head(values), atol=1e-5, rtol=0)
    assert layer.weight.abs().max() < 1


def test_a_backbone_with_its_probe_is_an_ordinary_classifier(cli):
    result = cli.json(f"{SOURCE} {PROBE} --use_pretrained SimCLR --projector_width 16")
    assert "trained" not in result and is_ordinary(cli, result)
    (backbone,) = Path("runs").glob("simclr-*")
    knn = cli.json(f"evaluate --checkpoint {backbone}")["final"]["test"]["accuracy"]
    assert result["probe"]["knn"]["test"]["accuracy"] == knn
    pruned = cli.json(f"--strategy IMP --checkpoint {result['run_dir']} --goal_sparsity 0.5")
    assert pruned["trained"]["test"]["loss"] == result["final"]["test"]["loss"]
    cli.json(f"--strategy PTQ --checkpoint {result['run_dir']} --pipeline calibrate")
    assert (
        cli.json(f"export {result['run_dir']} --format state_dict --no_latency")[
            "max_logit_difference"
        ]
        == 0
    )


@pytest.mark.parametrize(
    "flags",
    ["--arch Simple --strategy IMP --pattern channel", drill("--arch ViTDigits --strategy OFB")],
)
def test_a_narrowed_backbone_on_other_images_and_classes(cli, flags):
    source = cli.json(f"{SOURCE} {flags}")
    splits = datasets.random_splits((12, 12, 3), 3, sizes=(30, 9))
    datasets.write_files(Path("photos"), datasets.folder_files(splits, "xyz"))
    result = probe_of(cli, source, "--dataset folder --data_dir photos --num_workers 0")
    assert (result["config"]["channels"], result["config"]["image_size"]) == (1, 8)
    assert "trained" not in result and len(result["final"]["test"]["class_accuracy"]) == 3
    assert result["probe"]["n_features"] < 512 and is_ordinary(cli, result)


def test_fine_tuning_has_two_rates_keeps_zeros_and_resumes(cli, monkeypatch):
    source, rates = cli.json(f"{SOURCE} --strategy IMP --goal_sparsity 0.5"), []
    command = (
        f"{PROBE} --checkpoint {source['run_dir']} --probe_finetune --probe_backbone_factor 0.2"
    )
    original = LinearProbe.stage
    monkeypatch.setattr(
        LinearProbe, "stage", lambda p, n: (rates.append(s := original(p, n)), s)[1]
    )
    unbroken = cli.json(f"{command} --out_dir unbroken")
    backbone, head = (group["lr"] for group in rates[-1].optimizer.param_groups)
    assert backbone / head == pytest.approx(0.2)
    # BatchNorm cancels the bias before it, so only rounding errors move such a bias.
    cancelled = {"stem.0.bias", "hidden.0.bias"}
    assert changed(weights(source), weights(unbroken)) | cancelled == weights(source).keys()
    assert not any(
        weights(unbroken)[k][~mask].any() for k, mask in weights(unbroken, "masks").items()
    )
    while interrupted(cli, command, step=7):
        pass
    assert cli.json(command)["weights_sha256"] == unbroken["weights_sha256"]


def test_the_best_epoch_is_chosen_on_validation_and_kept(cli):
    flags = (
        "--probe_epochs 9 --test_interval 2 --save_every 3 --probe_learning_rate '(Constant, 9)'"
    )
    result = probe_of(cli, cli.json(SOURCE), flags)
    lines = [line for line in snapshots(result) if "val.accuracy" in line]
    assert [line["epoch"] for line in lines] == [2, 4, 6, 8, 9]
    best = max(line["val.accuracy"] for line in lines)
    assert result["best"]["val"]["accuracy"] == result["best"]["peaks"]["val"]["accuracy"] == best
    assert is_ordinary(cli, result, "best", "best")


def test_the_options_of_training_are_the_sources(cli):
    result = cli.json(f"{SOURCE} {PROBE} --mixup 1 --label_smoothing 0.1")
    assert cli(f"verify {result['run_dir']}").code == 0
    (source,) = Path("runs").glob("dense-*")
    assert cli.json(f"{PROBE} --checkpoint {source}")["weights_sha256"] == result["weights_sha256"]
    for flags in (PROBE, "--strategy PTQ --pipeline light"):
        assert "describes the source" in cli.refusal(f"{flags} --checkpoint {source} --mixup 2")


def test_weights_that_do_not_fit_the_backbone_are_named(cli):
    whole = weights(cli.json(SOURCE))
    bare = {key: tensor for key, tensor in whole.items() if not key.startswith("head")}
    save_file(bare, "bare.safetensors")
    assert "trained" not in cli.json(f"{SOURCE} {PROBE} --checkpoint bare.safetensors")
    bare["renamed.weight"] = bare.pop("outer.weight")
    save_file(bare, "wrong.safetensors")
    message = cli.refusal(f"{SOURCE} {PROBE} --checkpoint wrong.safetensors")
    assert "Missing: outer.weight. Unexpected: renamed.weight." in message


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--checkpoint nowhere.pt", "neither a file nor a run"),
        ("--untrained --use_pretrained Dense", "probes no trained model"),
        ("--probe_cache --probe_augmentation crop", "neither --probe_augmentation"),
        ("--probe_cache --probe_finetune", "nor --probe_finetune"),
        ("--probe_backbone_factor 0.1", "no effect without --probe_finetune"),
        ("--untrained --mixup 1", "is for training a source"),
        ("--arch torchvision:squeezenet1_1 --image_size 32", "no one vector of features"),
    ],
)
def test_refusals(cli, flags, message):
    assert message in cli.refusal(f"{SOURCE} {PROBE} {flags}")


@pytest.mark.drill
def test_the_report(cli):
    pruned = probe_of(cli, cli.json(f"{SOURCE} --strategy IMP --goal_sparsity 0.5"))
    floor = cli.json(f"{SOURCE} {PROBE} --untrained")
    cli.json(f"{SOURCE} {PROBE}")
    assert cli("report --output out").code == 0 and Path("out/probe_accuracy.png").exists()
    with Path("out/results.csv").open() as file:
        rows = {row["method"]: row for row in csv.DictReader(file)}
    row, untrained = rows["LinearProbe (plain, from IMP)"], rows["LinearProbe (plain, untrained)"]
    assert float(row["knn_accuracy_mean"]) == pruned["probe"]["knn"]["test"]["accuracy"]
    assert float(row["own_head_accuracy_mean"]) == float(rows["IMP (ALLR)"]["test_accuracy_mean"])
    assert float(untrained["test_accuracy_mean"]) == floor["final"]["test"]["accuracy"]
    assert untrained["own_head_accuracy_mean"] == ""
