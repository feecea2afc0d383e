"""The hubs' weights are replaced by local ones here, so that nothing is downloaded."""

import os
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file, save_file

from runners.resolve.precedence import resolve_settings
from runners.resolve.tasks import prepare
from strategies.settings import EvaluateSettings
from tests.support import datasets
from utilities.seeding import seeded

TINY = "--dataset digits --limit_train 32 --limit_test 10 --n_epochs 1 --image_size 32"
TIMM = "test_resnet.r160_in1k"


@pytest.fixture
def publish(monkeypatch):
    def publish(n_classes, seed=0):
        with seeded(seed):
            weights = timm.create_model(TIMM, num_classes=n_classes).state_dict()
        save_file(weights, "hub.safetensors")
        cards = timm.models._registry._model_pretrained_cfgs
        local = {"file": str(Path("hub.safetensors").absolute()), "hf_hub_id": None, "url": None}
        monkeypatch.setitem(cards, TIMM, replace(cards[TIMM], num_classes=n_classes, **local))
        return weights

    return publish


def initial(result):
    return load_file(Path(result["run_dir"], "initial.safetensors"))


def test_other_classes_get_a_new_head_which_imp_trains_first(cli, publish):
    published = publish(1000)
    command = f"{TINY} --arch timm:{TIMM} --pretrained"
    cli.json(f"{command} --strategy IMP")
    assert "with a new head for 10 classes" in cli.last.err
    dense = cli.json(command)
    assert dense["reused"]
    assert dense["config"]["learning_rate"] == "(Linear, 0.01)"
    start = initial(dense)
    assert start["fc.weight"].shape[0] == 10
    assert all(torch.equal(start[k], published[k]) for k in start if not k.startswith("fc."))
    publish(1000, seed=1)
    assert not cli.json(command)["reused"]


def test_fitting_classes_make_the_hubs_model_the_source(cli, publish):
    published = publish(10)
    command = f"{TINY.replace('--n_epochs 1', '')} --arch timm:{TIMM} --pretrained --strategy IMP"
    assert "comes without them" in cli.refusal(f"{command} --retrain_schedule ALLR")
    assert f"timm:{TIMM}" in cli.last.err
    result = cli.json(f"{command} --n_epochs_per_phase 0 --allocation uniform")
    head = load_file(Path(result["run_dir"], "model.safetensors"))["fc.weight"]
    assert torch.equal(head[head != 0], published["fc.weight"][head != 0]) and head.any()
    assert [run["source"] for run in cli.json("runs")["runs"]] == [f"timm:{TIMM}"]
    assert cli.json(f"verify {result['run_dir']}")["identical"]


def test_torchvisions_weights_load_under_a_new_head(cli, monkeypatch):
    published = torchvision.models.squeezenet1_1().state_dict()
    monkeypatch.setattr(
        torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: published
    )
    start = initial(cli.json(f"{TINY} --arch torchvision:SqueezeNet1_1 --pretrained"))
    assert start["classifier.1.weight"].shape[0] == 10
    assert all(torch.equal(start[k], published[k]) for k in start if k.startswith("features"))


def timms_own(name):
    card = timm.models.get_pretrained_cfg(name).to_dict()
    return timm.data.create_transform(**timm.data.resolve_data_config(pretrained_cfg=card))


@pytest.mark.parametrize(
    ("arch", "transform"),
    [
        ("timm:resnet18.a1_in1k", timms_own("resnet18.a1_in1k")),
        ("timm:vit_tiny_patch16_224", timms_own("vit_tiny_patch16_224")),
        ("torchvision:resnet50", torchvision.models.ResNet50_Weights.DEFAULT.transforms()),
        (
            "torchvision:efficientnet_b1.imagenet1k_v1",
            torchvision.models.EfficientNet_B1_Weights.IMAGENET1K_V1.transforms(),
        ),
    ],
)
def test_the_preprocessing_is_the_hubs_own(arch, transform):
    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (301, 417, 3), np.uint8))
    for name in "ab":
        Path("data", name).mkdir(parents=True)
        image.save(f"data/{name}/image.png")
    given = {"dataset": "folder", "arch": arch, "pretrained": True, "num_workers": 0}
    test = prepare(resolve_settings(EvaluateSettings, given), whole=True).data.test
    torch.testing.assert_close(next(test.evaluation_batches(1)).images[0], transform(image))


def test_a_hub_that_cannot_be_reached_names_the_way_around(cli, publish):
    publish(10)
    Path("hub.safetensors").unlink()
    assert "as --checkpoint" in cli.refusal(f"{TINY} --arch timm:{TIMM} --pretrained")


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (f"{TINY} --arch timm:resnet188", "Did you mean timm:resnet18?"),
        (f"{TINY} --arch timm:resnet18.a9", "a1_in1k"),
        (f"{TINY} --arch timm:hf-hub:someone/model", "has no model"),
        (f"{TINY} --arch torchvision:mobilenet2", "Did you mean torchvision:mobilenet_v2?"),
        (f"{TINY} --arch torchvision:resnet18 --channels 1", "takes colour images"),
        (f"{TINY} --arch torchvision:vgg11 --image_size 8", "Set --image_size"),
        (f"{TINY} --pretrained", "Simple is in neither"),
        ("evaluate --dataset digits --arch timm:resnet18 --pretrained", "Train a head first"),
    ],
)
def test_refusals_name_the_cause(cli, command, cause):
    assert cause in cli.refusal(command)


@pytest.mark.skipif("PRUNELAB_TEST_HUB" not in os.environ, reason="PRUNELAB_TEST_HUB is not set")
def test_a_real_resnet18_has_its_known_score(cli, real_data):
    flags = f"--dataset folder --data_dir {real_data}/imagenet-sample"
    test = cli.json(f"evaluate --arch timm:resnet18.a1_in1k --pretrained {flags}")["final"]["test"]
    assert test["n_samples"] == 1000
    assert abs(test["n_correct"] - 791) <= 2  # processors round differently


@pytest.mark.drill
def test_some_of_imagenets_classes_can_keep_the_hubs_head(cli, publish):
    published = publish(1000)
    splits = datasets.random_splits((8, 8, 3), 2)
    datasets.write_files(Path("some"), datasets.folder_files(splits, ["n01443537", "n15075141"]))
    model = f"--arch timm:{TIMM} --pretrained --image_size 32 --num_workers 0"
    command = f"{model} --dataset folder --data_dir some"
    result = cli.json(
        f"{command} --keep_head --strategy IMP --goal_sparsity 0 --n_epochs_per_phase 0"
    )
    weights = load_file(Path(result["run_dir"], "model.safetensors"))
    assert all(weights[key].equal(tensor) for key, tensor in published.items())
    assert cli.json(f"compress {command} --goal size")["config"]["keep_head"]
    assert "train a new one first" in cli.refusal(f"compress {model} --dataset digits")
