"""Heads that are replaced, that run only in training, or whose layers compute their weights."""

from pathlib import Path

import pytest
import torch
import torchvision
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import parametrizations

from models.loading.fitting import fitted, fitting_notices
from models.structure.channel_groups import N_TRIAL_SAMPLES, ChannelTracer, remove_channels
from models.structure.inputs import example_image
from tests.support import weight_layers
from tests.support.cli import interrupted
from tests.support.weight_layers import JOINS, NORMS, Conv1D, SideHead, used_weights
from utilities.errors import InputError

TINY = (
    "--dataset digits --limit_train 40 --limit_test 10 --batch_size 20 --n_epochs 1 "
    f"--arch {weight_layers.__file__}"
)
CHANNELS = "--strategy IMP --pattern channel --target_flops 0.4"
SHAPE = (1, 8, 8)


def channel_groups(model):
    return ChannelTracer(model, example_image(model, SHAPE, N_TRIAL_SAMPLES)).groups()


def test_several_outputs_train_as_the_first_alone_does(cli):
    several = cli.json(f"{TINY}:named --strategy IMP")
    assert cli.last.err.count("Only the first enters the loss") == 1
    alone = cli.json(f"{TINY}:first_only --strategy IMP")
    assert several["weights_sha256"] == alone["weights_sha256"]


@pytest.mark.parametrize("join", ["tuple", "named", "dict"])
def test_the_first_output_is_taken_from_any_container(join):
    model, images = fitted(SideHead(JOINS[join]), "net", SHAPE, 10), torch.randn(3, *SHAPE)
    assert torch.equal(model.train()(images), model.eval()(images))


def test_a_first_output_that_would_leave_the_head_untrained_is_refused():
    with pytest.raises(InputError, match="the first does not come from head"):
        fitted(SideHead(JOINS["swapped"]), "net", SHAPE, 10)


def test_googlenet_trains_with_its_side_heads():
    model = torchvision.models.googlenet(num_classes=5, init_weights=False)
    model = fitted(model, "net", (3, 32, 32), 3)
    assert model.train()(torch.randn(2, 3, 32, 32)).shape == (2, 3)
    assert "(fc, aux1.fc2, aux2.fc2) is replaced" in fitting_notices(model)[1]


def test_a_replaced_head_is_announced_once_in_each_command(cli):
    for flags in ("--strategy IMP", "--strategy IMP --goal_sparsity 0.5", ""):
        cli.json(f"{TINY}:regression {flags}")
        assert cli.last.err.count("has 1 output for 10 classes, so its head (3) is replaced") == 1
    assert not fitting_notices(fitted(weight_layers.summed(), "net", SHAPE, 10))


@pytest.mark.parametrize("kind", [*NORMS, "conv1d"])
def test_a_replaced_head_of_any_kind_is_drawn_anew(kind):
    head = NORMS[kind](nn.Linear(64, 1)) if kind in NORMS else Conv1D(1, 64)
    model = fitted(nn.Sequential(nn.Flatten(), head), "net", SHAPE, 10)
    weight = used_weights(model, torch.ones(1, *SHAPE), ["1"])["1"]
    assert (weight.numel(), int(torch.linalg.matrix_rank(weight))) == (640, 10)


@pytest.mark.parametrize("name", ["summed", "named"])
def test_a_side_head_narrows_with_the_layer_that_it_reads(cli, name):
    result = cli.json(f"{TINY}:{name} {CHANNELS}")
    weights = load_file(Path(result["run_dir"], "model.safetensors"))
    assert (weights["stem.weight"].shape, weights["side.weight"].shape) == ((8, 1, 3, 3), (10, 8))


def test_normalised_layers_narrow_resume_and_load_again(cli):
    command = f"{TINY}:normed_convolutions {CHANNELS} --n_phases 2 --distill"
    result = cli.json(command)
    assert result["final"]["flops_share"] <= 0.4
    assert interrupted(cli, f"{command} --force", 3)
    assert cli.json(command)["weights_sha256"] == result["weights_sha256"]
    again = cli.json(f"evaluate --checkpoint {result['run_dir']}")
    assert again["final"]["test"]["loss"] == result["final"]["test"]["loss"]


def test_removing_channels_leaves_the_other_effective_weights_as_they_are():
    model, images = weight_layers.normed_convolutions(), torch.randn(2, *SHAPE)
    model(images)
    names = ["2", "4", "6", "8"]
    groups, whole = channel_groups(model)
    before = used_weights(model, images, names)
    remove_channels(model, [(group, torch.arange(5)) for group in groups])
    assert (len(groups), whole) == (5, [])
    expected = {name: weight[5:, 5:] for name, weight in before.items()}
    torch.testing.assert_close(used_weights(model, images, names), expected)


def test_an_orthogonal_layer_keeps_its_channels():
    turn = parametrizations.orthogonal(nn.Linear(8, 8))
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 8), turn, nn.Linear(8, 8), nn.Linear(8, 10))
    groups, whole = channel_groups(model)
    assert ([group.name for group in groups], whole) == (["3"], ["1", "2"])
