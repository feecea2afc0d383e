import shutil
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file

import models
import utilities

TINY = "--dataset digits --limit_train 48 --limit_test 20 --n_epochs 1"
NET = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, num_classes=3):
        super().__init__()
        self.head = nn.Linear(8 * 36, num_classes)
        self.conv = nn.Conv2d(1, 8, 3)

    def forward(self, x):
        return self.head(self.conv(x).relu().view(len(x), -1))
"""


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


@pytest.mark.parametrize("is_package", [True, False])
def test_it_imports_its_own_models_and_utilities(cli, is_package):
    for project, width in (("first", 5), ("second", 7)):
        write(f"{project}/utilities.py", f"WIDTH = {width}")
        write(f"{project}/helper.py", "from utilities import WIDTH")
        write(
            f"{project}/models/loading/hubs.py",
            "from torch.nn import Flatten, Linear, Sequential",
        )
        if is_package:
            write(f"{project}/models/__init__.py", "")
        write(
            f"{project}/my net.py",
            "from models.loading.hubs import *\n"
            "def build(n_classes):\n"
            "    from helper import WIDTH\n"
            "    return Sequential(Flatten(), Linear(64, WIDTH), Linear(WIDTH, n_classes))",
        )
        path_before = sys.path[:]
        result = cli.json(f"{TINY} --arch '{project}/my net.py:build' --strategy IMP")
        assert result["final"]["n_prunable_weights"] == width * (64 + 10)
        assert (sys.modules["models"], sys.modules["utilities"]) == (models, utilities)
        assert sys.path == path_before
        assert not list(Path(project).rglob("__pycache__"))


def test_a_file_inside_a_package_called_models_imports_relatively(cli):
    write("models/__init__.py", "")
    write("models/registry.py", NET)
    write("models/entry.py", "from .registry import Net")
    assert cli.json(f"{TINY} --arch models/entry.py:Net")["final"]["n_prunable_weights"] == 2952


def test_the_last_layer_to_run_becomes_the_new_head(cli):
    write("net.py", f"{NET}\ndef fixed():\n    return nn.DataParallel(Net(1000))")
    layers = cli.json(f"{TINY} --arch net.py:fixed")["final"]
    assert (list(layers["layer_sparsity"]), layers["n_prunable_weights"]) == (
        ["head", "conv"],
        2952,
    )


def test_a_run_follows_the_files_content_and_not_its_place(cli):
    write("old/net.py", f"{NET}\nimport numpy\ndef build():\n    net = Net(10)\n")
    with open("old/net.py", "a") as file:
        file.write("    nn.init.constant_(net.conv.bias, numpy.random.rand())\n    return net")
    first = cli.json(f"{TINY} --arch old/net.py:build")
    shutil.move("old", "new")
    assert cli.json(f"{TINY} --arch new/net.py:build")["reused"]
    assert "present place" in cli.refusal(f"evaluate --checkpoint {first['run_dir']}")
    found = cli.json(f"evaluate --checkpoint {first['run_dir']} --arch new/net.py:build")
    assert found["weights_sha256"] == first["weights_sha256"]
    assert cli.json(f"verify {first['run_dir']} --arch new/net.py:build")["identical"]
    write("new/net.py", Path("new/net.py").read_text().replace("relu", "tanh"))
    assert not cli.json(f"{TINY} --arch new/net.py:build")["reused"]


@pytest.mark.parametrize(
    ("code", "arch", "cause"),
    [
        (NET, "net.py", "net.py:build"),
        (NET, "gone.py:Net", "is not there"),
        (NET, "net.py:Nett", "Did you mean Net?"),
        (NET, "net.py:Net --pretrained", "use --checkpoint"),
        (NET, "net.py:Net --image_size 9", "fails in evaluation mode on images of 1 x 9 x 9"),
        (f"{NET}\nnet = Net()", "net.py:net", "is a model"),
        ("x = 1\nimport nothing_like_it", "net.py:f", "at line 2: ModuleNotFoundError"),
        ("def f(:", "net.py:f", "SyntaxError"),
        ("import sys\nsys.exit(3)", "net.py:f", "__main__"),
        ("def f(depth): ...", "net.py:f", "needs the argument depth"),
        ("def f(): return {}", "net.py:f", "returned a dict"),
        (NET.replace("-1))", "-1)), x"), "net.py:Net", "returns a tuple"),
        (NET.replace("-1))", "-1)).squeeze()"), "net.py:Net", "For 1 image"),
        (NET.replace("return", "import utilities.ops; return"), "net.py:Net", "top of the file"),
        (NET.replace("-1))", "-1))[:, :2]"), "net.py:Net", "has 2 outputs for 10 classes"),
    ],
)
def test_refusals_name_the_cause(cli, code, arch, cause):
    write("net.py", code)
    assert cause in cli.refusal(f"{TINY} --arch {arch}")
    assert sys.modules["models"] is models


def test_the_head_is_found_wherever_it_is_declared(cli):
    for name in ("head", "out"):
        write("net.py", NET.replace("head", name))
        result = cli.json(f"{TINY} --arch net.py:Net --strategy IMP --exclude head")
        assert result["final"]["layer_sparsity"] == {name: 0, "conv": pytest.approx(65 / 72)}


def test_a_strangers_run_imports_no_file_until_the_user_has_named_it(cli):
    write("net.py", f"{NET}\nopen('imported', 'w').close()")
    run = cli.json(f"{TINY} --arch net.py:Net")["run_dir"]
    shutil.rmtree("cache")  # as on another machine
    Path("imported").unlink()
    commands = [
        f"evaluate --checkpoint {run}/model.safetensors",
        f"--strategy IMP --checkpoint {run}",
        f"{TINY} --distill --teacher {run}",
        f"export {run} --output a.pt --no_latency",
        f"verify {run}",
    ]
    messages = [cli.refusal(command) for command in commands]
    assert all("net.py:Net, which you have not named" in message for message in messages)
    assert not Path("imported").exists()
    assert cli.json(messages[0].partition("name it once: ")[2].strip())
    assert [cli(command).code for command in commands] == [0] * len(commands)


def test_an_edit_of_the_file_is_noticed(cli):
    write("net.py", NET)
    run = cli.json(f"{TINY} --arch net.py:Net")["run_dir"]
    commands = (f"evaluate --checkpoint {run}", f"export {run} --output a.pt --force --no_latency")
    for is_edited in (False, True):
        for command in commands:
            assert ("has been edited" in cli(command).err) == is_edited
        write("net.py", NET.replace("relu", "tanh"))
    assert "the content of the model's file" in cli(f"verify {run}").out


ODD = """
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.head, self.unused = nn.Linear(8, 512), nn.LazyLinear(10), nn.Linear(2, 2)
        self.scale = nn.Parameter(torch.ones(1), requires_grad=False)
        self.count = nn.Parameter(torch.tensor([3]), requires_grad=False)
        self.register_buffer("mask", torch.tensor([0.0] * 7 + [-torch.inf]))

    def hidden(self, x):
        return nn.functional.dropout(self.wide(x).relu_(), 0.5, self.training)

    def forward(self, x):
        x = (x[:, 0] + self.mask).softmax(2) * self.scale
        return self.head(checkpoint(self.hidden, x, use_reentrant=False).mean(1))
"""


def test_unusual_parts_train_as_pytorch_would_train_them(cli):
    write("net.py", ODD)
    write(
        "plain.py", ODD.replace("checkpoint(self.hidden, x, use_reentrant=False)", "self.hidden(x)")
    )
    command = f"{TINY} --strategy IMP --ema_decay 0.5 --arch"
    narrowed = cli.json(f"{command} net.py:Net --pattern channel")
    assert "channels of unused have to stay whole" in cli.last.err
    assert narrowed["final"]["flops_share"] == 0.5
    result, plain = (cli.json(f"{command} {name}.py:Net") for name in ("net", "plain"))
    assert result["weights_sha256"] == plain["weights_sha256"]
    assert result["ema"]["test"]["loss"] is not None
    assert load_file(Path(result["run_dir"], "model.safetensors"))["scale"] == 1
    cli.json(f"export {result['run_dir']} --output a.safetensors --no_latency")
    again = cli.json("evaluate --checkpoint a.safetensors --arch net.py:Net")
    assert again["weights_sha256"] == result["weights_sha256"]


@pytest.mark.drill
def test_a_batch_size_that_tracing_fixes_is_explained(cli):
    write("net.py", NET.replace("len(x)", "int(x.shape[0])"))
    outcome = cli(f"export {cli.json(f'{TINY} --arch net.py:Net')['run_dir']} --output a.onnx")
    assert (outcome.code, Path("a.onnx").exists()) == (1, False)
    assert "x.shape[0]" in outcome.err
