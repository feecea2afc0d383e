"""Weights files with an average in them, with names of their own, or quantized elsewhere."""

import copy
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

from models.families import Simple
from models.loading.weights import read_weights
from utilities.errors import InputError
from utilities.tensors import weights_sha256

EVALUATE = "evaluate --dataset digits --limit_test 10 --checkpoint w.pt"
FILE = Path("w.pt")


def network():
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(144, 10))


def renamed(weights, prefix, dot="."):
    return {prefix + key.replace(".", dot): tensor for key, tensor in weights.items()}


def parameters_of(weights):
    return {key: t for key, t in weights.items() if key.endswith(("weight", "bias"))}


def averaged_model(weights):
    model = network()
    model.load_state_dict(weights)
    return AveragedModel(model).state_dict()


def values(weights):
    return {key.removeprefix("model."): tensor.tolist() for key, tensor in weights.items()}


COUNT = torch.tensor(3)
BOTH = {
    "underscores": lambda w, e: {"state_dict": w | renamed(e, "ema_", "_")},
    "two keys": lambda w, e: {"state_dict": w, "state_dict_ema": e, "epoch": 3},
    "AveragedModel": lambda w, e: {"model": w, "model_ema": averaged_model(e)},
    "nested": lambda w, e: {"model": w, "ema": {"module": e, "updates": 3}},
    "parameters alone": lambda w, e: {"net": w, "EMA": parameters_of(e)},
    "submodules": lambda w, e: renamed(w, "model.") | renamed(e, "model_ema.module."),
    "no dots": lambda w, e: (
        renamed(w, "model.")
        | renamed(parameters_of(e), "model_ema.", "")
        | {"model_ema.num_updates": COUNT}
    ),
    "counters": lambda w, e: renamed(w, "model.") | renamed(e, "ema_model.") | {"step": COUNT},
}


@pytest.mark.parametrize("layout", BOTH)
def test_either_of_two_sets_is_read(layout):
    trained, average = network().state_dict(), network().state_dict()
    torch.save(BOTH[layout](trained, average), FILE)
    assert values(read_weights(FILE)) == values(trained)
    assert values(read_weights(FILE, use_ema=True)) == values(average)


@pytest.mark.parametrize("layout", [averaged_model, lambda e: {"model": None, "ema": e}])
def test_an_average_alone_needs_no_flag(layout):
    average = network().state_dict()
    torch.save(layout(average), FILE)
    assert values(read_weights(FILE)) == values(average)


def test_a_layer_called_ema_is_no_average():
    weights = network().state_dict() | renamed(nn.Linear(2, 2).state_dict(), "ema.")
    torch.save(weights, FILE)
    assert values(read_weights(FILE)) == values(weights)
    with pytest.raises(InputError, match="no averaged weights"):
        read_weights(FILE, use_ema=True)


def test_the_notice_says_which_set_was_taken_and_the_flag_takes_the_other(cli):
    trained, average = (Simple((1, 8, 8), 10).state_dict() for _ in range(2))
    torch.save({"state_dict": trained, "state_dict_ema": average}, FILE)
    assert cli.json(EVALUATE)["weights_sha256"] == weights_sha256(trained)
    assert "average of them too (state_dict_ema), which --use_ema takes" in cli.last.err
    assert cli.json(f"{EVALUATE} --use_ema")["weights_sha256"] == weights_sha256(average)
    assert "Taking the averaged weights" in cli.last.err


def test_the_flag_takes_a_runs_own_average(cli):
    run = cli.json("--dataset digits --n_epochs 1 --limit_train 64 --limit_test 10 --ema_decay 0.5")
    measured = cli.json(f"evaluate --checkpoint {run['run_dir']} --use_ema")
    assert measured["weights_sha256"] == run["ema"]["weights_sha256"] != run["weights_sha256"]


OWN_NAMES = """
import torch
from torch import nn

def spectral():
    return nn.Sequential(nn.Flatten(), nn.utils.spectral_norm(nn.Linear(64, 8)), nn.Linear(8, 10))

def with_buffer():
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    model.register_buffer("size_orig", torch.rand(2))
    return model
"""


@pytest.mark.parametrize("factory", ["spectral", "with_buffer"])
def test_a_models_own_name_may_end_in_orig(cli, factory):
    Path("net.py").write_text(OWN_NAMES)
    exec(OWN_NAMES, names := {})
    weights = names[factory]().state_dict()
    torch.save(weights, FILE)
    measured = cli.json(f"{EVALUATE} --arch net.py:{factory}")
    assert measured["weights_sha256"] == weights_sha256(weights)


def by_torch_ao(model):
    with warnings.catch_warnings(action="ignore"):
        return torch.ao.quantization.quantize_dynamic(copy.deepcopy(model)).state_dict()


@pytest.mark.parametrize(
    ("quantized", "cause"),
    [
        (
            lambda m: {k: (t * 127).to(torch.int8) for k, t in m.state_dict().items()},
            "int8 weights",
        ),
        (lambda m: {k: t.to(torch.float8_e4m3fn) for k, t in m.state_dict().items()}, "quantized"),
        (by_torch_ao, "quantized tensors"),
    ],
)
def test_weights_quantized_elsewhere_are_refused(cli, quantized, cause):
    torch.save(quantized(Simple((1, 8, 8), 10)), FILE)
    message = cli.refusal(EVALUATE)
    assert cause in message and "Pass the float weights" in message
