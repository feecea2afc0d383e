import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
import torchvision
from safetensors.torch import load_file, save_file
from torch import nn

from models.export import compact
from runners.commands import deploy
from runners.resolve.jobs import resolve_job
from runners.resolve.tasks import prepare
from tests.support.drills import drill
from utilities import latency
from utilities.calls import Arguments
from utilities.own_modules import ROOT

TINY = "--dataset digits --limit_train 32 --batch_size 16 --limit_test 10 --n_epochs 1"
OWN = """
from torch import nn

class Net(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.stem, self.depthwise = nn.Conv2d(1, 16, 2, 2), nn.Conv2d(16, 16, 3, groups=16)
        self.encoder = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 16)
        self.second.weight = self.first.weight
        self.head = nn.Linear(16, num_classes)

    def forward(self, x):
        x = self.depthwise(self.stem(x)).view(x.shape[0], 16, -1).transpose(1, 2)
        return self.head(self.second(self.first(self.encoder(x).mean(1)).relu()))
"""
STOCK = {
    "timm:test_resnet --image_size 32": lambda: timm.create_model("test_resnet", num_classes=10),
    "torchvision:mobilenet_v3_small": lambda: torchvision.models.mobilenet_v3_small(num_classes=10),
    "timm:test_vit --image_size 32": lambda: timm.create_model(
        "test_vit", num_classes=10, img_size=32
    ),
    "own.py:Net": lambda: runpy.run_path("own.py")["Net"](10),
}


@pytest.fixture(autouse=True)
def _brief_timing(monkeypatch):
    monkeypatch.setattr(latency, "SECONDS", 0)


def documented_reader():
    page = (ROOT / "docs/export.md").read_text()
    (snippet,) = (
        s for s in re.findall(r"```python\n(.*?)```", page, re.S) if "def read_compact" in s
    )
    assert len([line for line in snippet.splitlines() if line]) <= 10
    scope = {}
    exec(snippet, scope)
    return scope["read_compact"]


def run_onnx(path, images):
    session = onnxruntime.InferenceSession(path)
    return torch.from_numpy(session.run(["logits"], {"images": images.contiguous().numpy()})[0])


@pytest.mark.parametrize("pattern", ["unstructured", drill("channel --target_flops 0.9")])
@pytest.mark.parametrize(
    "arch", [a if "own" in a else pytest.param(a, marks=pytest.mark.drill) for a in STOCK]
)
@pytest.mark.usefixtures("export_without_source")
def test_prune_retrain_export_and_reload(cli, arch, pattern):
    Path("own.py").write_text(OWN)
    rate = "--learning_rate '(Linear, 0.01)'"
    result = cli.json(f"{TINY} {rate} --strategy IMP --arch {arch} --pattern {pattern}")
    final, own = result["final"], "--arch own.py:Net" * arch.startswith("own")
    for name in ("a.pt", "a.safetensors", "a.compact.safetensors"):
        cli.json(f"export {result['run_dir']} --output {name} --no_latency")
    for name in ("a.safetensors", "a.compact.safetensors"):
        assert (
            cli.json(f"evaluate --checkpoint {name} {own}")["weights_sha256"]
            == result["weights_sha256"]
        )
    if pattern != "unstructured":
        assert final["flops_share"] <= 0.9
        if "mobilenet" in arch:  # its trace takes half a minute, so only the other case has it
            return
    cli.json(f"export {result['run_dir']} --output a.onnx --no_latency")
    scores = cli.json("evaluate --checkpoint a.onnx --limit_test 10")["final"]["test"]
    assert scores["loss"] == pytest.approx(final["test"]["loss"], rel=1e-4)
    assert str(Path.cwd()).encode() not in Path("a.onnx").read_bytes()
    assert b"site-packages" not in Path("a.onnx").read_bytes()
    if pattern != "unstructured":
        return

    assert final["n_zero_weights"] == round(0.9 * final["n_prunable_weights"])
    batch = next(prepare(resolve_job(result["config"]).settings).data.test.evaluation_batches(10))
    readers = (
        torch.load("a.pt"),
        load_file("a.safetensors"),
        documented_reader()(load_file("a.compact.safetensors")),
    )
    for weights in readers:
        model = STOCK[arch]().eval()
        model.load_state_dict(weights, strict=True)
        logits = model(batch.images.contiguous()).detach()
        loss = float(nn.functional.cross_entropy(logits, batch.targets))
        assert loss == pytest.approx(final["test"]["loss"], rel=1e-5)
    for size in (1, 7):
        torch.testing.assert_close(
            run_onnx("a.onnx", batch.images[:size]), logits[:size], atol=1e-4, rtol=1e-3
        )


@pytest.mark.parametrize("arch", ["Simple", pytest.param("ResNet20", marks=pytest.mark.drill)])
def test_compact_is_six_times_smaller_at_90_percent(cli, arch):
    run = cli.json(f"{TINY} --strategy IMP --arch {arch}")["run_dir"]
    report = cli.json(f"export {run} --format compact --no_latency")
    dense = next(Path("runs").glob("dense*/model.safetensors")).stat().st_size
    assert Path(report["output"]).stat().st_size == report["bytes"] <= dense / 6
    assert report["source"]["bytes"] == pytest.approx(dense, rel=0.01)


def test_compact_keeps_every_bit():
    weight = torch.zeros(3, 7, 5, 5).to(memory_format=torch.channels_last)
    weight[1, 2, 3, :3] = torch.tensor([-0.0, 1e-45, -2.5])
    entries = compact.packed({"w": weight, "count": torch.tensor(0)})
    assert set(entries) == {"w/shape", "w/mask", "w/values", "count"}
    assert compact.unpacked(entries, Path())["w"].numpy().tobytes() == weight.numpy().tobytes()


def test_latency_is_measured_apart_from_the_theory_and_a_slowdown_shows(cli, monkeypatch):
    run = cli.json(f"{TINY} --strategy GMP --n_epochs 2")["run_dir"]
    report = cli.json(f"export {run} --format state_dict")
    assert [timing["batch_size"] for timing in report["latency"]] == [1, 64]
    assert report["source"]["name"] == "a dense Simple"
    assert report["theoretical_speedup"] == pytest.approx(10, rel=1e-3)

    now = [0.0]
    monkeypatch.setattr(latency.time, "perf_counter", lambda: now[0])
    source, slower = (lambda _, cost=cost: now.append(now.pop() + cost) for cost in (0.002, 0.005))
    timing = latency.compare_latency([source], [slower], Arguments((torch.zeros(4),)), 4)
    assert (timing.source_ms, timing.export_ms) == pytest.approx((2, 5))
    deploy._print_export(report | {"latency": [vars(timing)]})
    assert "2.50x slower" in cli.capsys.readouterr().out


def test_an_export_that_gives_other_logits_is_not_written(cli):
    Path("own.py").write_text(
        OWN.replace("return self.head(", "return nn.functional.dropout(self.head(").replace(
            ".relu()))", ".relu())))"
        )
    )
    run = cli.json(f"{TINY} --arch own.py:Net")["run_dir"]
    outcome = cli(f"export {run} --output a.pt")
    assert (outcome.code, Path("a.pt").exists()) == (1, False)
    assert "logits differ" in outcome.err


def test_a_weights_file_never_chooses_the_code_that_runs(cli):
    Path("own.py").write_text(OWN)
    run = cli.json(f"{TINY} --arch own.py:Net")["run_dir"]
    cli.json(f"export {run} --output a.safetensors --no_latency")
    Path("own.py").write_text("open('ran', 'w')")
    assert "with --arch" in cli.refusal("evaluate --checkpoint a.safetensors")
    assert not Path("ran").exists()


@pytest.mark.usefixtures("export_without_source")
def test_refusals(cli):
    run = cli.json(f"{TINY} --strategy IMP")["run_dir"]
    for name in ("a.compact.safetensors", "a.onnx"):
        cli.json(f"export {run} --output {name} --no_latency")
    entries = load_file("a.compact.safetensors")
    save_file(entries | {"fc1.weight/values": torch.ones(3)}, "short.safetensors")
    Path("cut.onnx").write_bytes(Path("a.onnx").read_bytes()[:5000])
    for command, cause in {
        f"export {run}": "--format is required",
        f"export {run} --format onxx": "Did you mean onnx?",
        f"export {run} --output a.onnx": "--force",
        f"export {run} --format compact --output b.onnx": "Try b.compact.safetensors",
        f"export {run} --format state_dict --output b.safetensors": "Try b.pt",
        f"export {run} --output {run}/model.safetensors --force": "belongs to a run",
        "export short.safetensors --format onnx": "export takes a run",
        "evaluate --checkpoint short.safetensors --dataset digits": "fc1.weight do not agree",
        "evaluate --checkpoint cut.onnx": "not a readable ONNX file",
        "evaluate --checkpoint a.onnx --image_size 9": "takes images of 1 x 8 x 8",
        "--strategy IMP --checkpoint a.onnx": "evaluated, but not trained",
    }.items():
        assert cause in cli.refusal(command), command


def test_the_help_and_bad_flags_import_no_torch():
    script = """
import contextlib, sys, main
for flag in ("--formt=onnx", "--format=onxx", "--output=~nobody9/a.pt", "--threads=x"):
    assert main.main(["export", "run", "--output=a.pt", flag]) == 2, flag
with contextlib.suppress(SystemExit):
    main.main(["export", "--help"])
assert "torch" not in sys.modules
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "state_dict, safetensors, compact, onnx" in done.stdout
    assert "~nobody9 is nobody's home" in done.stderr


def test_paths_are_expanded(cli, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    name = Path(cli.json(TINY)["run_dir"]).name
    cli.json(f"export ~/runs/{name} --output=~/out/ --format compact --no_latency")
    assert Path("out", f"{name}.compact.safetensors").is_file()
    for flags in ("~nobody9/run", f"{name} --out_dir ~nobody9"):
        assert "nobody's home" in cli.refusal(f"export {flags} --output a.pt")
    assert "NUL" in cli.refusal(f"export {name} --output a\0.pt")


def test_an_onnx_file_from_elsewhere_is_evaluated_even_with_a_fixed_batch(cli):
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10)).eval()
    with torch.no_grad():
        model[1].weight[:5] = 0
        model[1].bias[3] = 100
    torch.onnx.export(model, (torch.zeros(1, 1, 8, 8),), "b.onnx", verbose=False)
    final = cli.json("evaluate --checkpoint b.onnx --dataset digits")["final"]
    assert (final["test"]["class_accuracy"], final["modular_sparsity"]) == (
        list(np.eye(10)[3]),
        0.5,
    )
    assert "would get float" in cli.refusal(
        "evaluate --checkpoint b.onnx --dataset digits --channels 3"
    )


def test_an_exported_teacher_teaches_like_its_run(cli):
    run = cli.json(f"{TINY} --arch SimpleCNN --mean 0.9 --std 0.1")["run_dir"]
    cli.json(f"export {run} --output t.safetensors --no_latency")
    cli.json(f"{TINY} --distill --teacher {run}")
    assert cli.json(f"{TINY} --distill --teacher t.safetensors")["reused"]


WITHOUT_TEST_DATA = """
import torch

def net():
    return torch.nn.Linear(8, 3)

def data():
    inputs = torch.randn(160, 8, generator=torch.Generator().manual_seed(0))
    pairs = list(zip(inputs, inputs[:, :3].argmax(1)))
    return {"train": pairs[:120], "validation": pairs[120:]}
"""


def test_a_run_that_tested_on_its_validation_data_is_exported_without_a_score(cli):
    Path("own.py").write_text(WITHOUT_TEST_DATA)
    source = cli.json("--dataset own.py:data --arch own.py:net --n_epochs 1")["run_dir"]
    run = cli.json(f"--strategy IMP --checkpoint {source} --set_aside 20 --n_epochs_per_phase 1")
    assert cli.json(f"export {run['run_dir']} --output a.onnx --no_latency")["accuracy"] is None
