"""`Result.export`, and the `export` command on runs of the user's own data."""

import logging
from pathlib import Path

import onnxruntime
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional

import prunelab
from models.structure.inputs import ModelInputs
from tests.support.own_models import UNTRAINED, Net, loader, net, samples
from utilities.calls import Arguments
from utilities.seeding import generator_for, seeded
from utilities.tensors import weights_sha256

OWN = """
import torch
from torch import nn

class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.mix, self.head = nn.Embedding(9, 4), nn.Linear(4, 32), nn.Linear(32, 3)

    def forward(self, tokens, mask, note=None):
        return self.head((self.mix(self.words(tokens)).relu() * mask[..., None]).sum(1))

def data(**more):
    tokens = torch.arange(48).view(8, 6) % 9
    return {"train": [{"mask": tokens > 1, "tokens": tokens, "labels": tokens[:, 0] % 3, **more}]}

def noted():
    return data(note=__file__)
"""


def noise(*shape):
    return torch.randn(shape, generator=generator_for(*shape))


def own_file():
    Path("own.py").write_text(OWN)
    names = {"__file__": str(Path("own.py").absolute())}
    exec(OWN, names)
    return names


def has_no_path(name):
    content = Path(name).read_bytes()
    return not any(s.encode() in content for s in (Path.cwd().name, "site-packages", __file__))


def test_weights_load_into_the_class_without_prunelab_and_the_report_is_true():
    result = prunelab.prune(net(), loader(), goal_sparsity=0.75, **UNTRAINED)
    features = samples()[0]
    for name, read in {"a.pt": torch.load, "deep/a.safetensors": load_file}.items():
        report, model = result.export(Path(name)), Net().eval()
        model.load_state_dict(read(name))
        assert model(features).equal(result.model.eval()(features))
        assert (report["bytes"], report["latency"]) == (Path(name).stat().st_size, [])
        assert (report["max_logit_difference"], report["theoretical_speedup"]) == (0, 4)
    compact = result.export("a", "Compact")
    assert compact["format"] == "compact" and compact["bytes"] < compact["source"]["bytes"]


def test_the_model_is_written_as_it_is_now_and_stays_so(capsys):
    original = net()
    result = prunelab.prune(original, loader(), pattern="channel", **UNTRAINED)
    original.head = nn.Identity()
    result.model.train().head.bias.detach().fill_(7)
    before, state = weights_sha256(result.model.state_dict()), torch.get_rng_state()
    capsys.readouterr()
    result.export("a.safetensors", verbose=False)
    assert load_file("a.safetensors")["head.bias"].tolist() == [7, 7, 7]
    assert weights_sha256(result.model.state_dict()) == before
    assert all(module.training for module in result.model.modules())
    assert torch.get_rng_state().equal(state)
    result.model.double()
    with pytest.raises(prunelab.InputError, match="dtype changed"):
        result.export("a.pt")


@pytest.mark.parametrize("out_dir", [None, "runs"])
def test_a_result_of_run_exports_and_times(out_dir, monkeypatch):
    monkeypatch.setattr("utilities.latency.SECONDS", 0)
    small = {"dataset": "digits", "n_epochs": 1, "limit_train": 32, "limit_test": 10}
    result = prunelab.run(**small, strategy="IMP", out_dir=out_dir)
    report = result.export("out/", "safetensors", timed=True)
    assert report["output"] == f"out/{result.run.name}.safetensors"
    assert weights_sha256(load_file(report["output"])) == result.metrics["weights_sha256"]
    assert [timing["batch_size"] for timing in report["latency"]] == [1, 64]


def test_a_file_is_replaced_unless_it_is_a_runs_own():
    result = prunelab.prune(net(), loader(), out_dir="runs", **UNTRAINED)
    folder = result.run.path
    (folder / "small.pt").write_text("old")
    assert result.export(folder / "small.pt")["bytes"] == (folder / "small.pt").stat().st_size
    for path, options, message in [
        (folder / "small.pt", {"overwrite": False}, "exists"),
        (folder / "model.safetensors", {}, "belongs to a run"),
        (folder / "checkpoint.pt", {}, "belongs to a run"),
        ("small.bin", {}, "unless the file ends in .pt"),
        ("small.pt", {"format": "onnx"}, "Try small.onnx"),
        ("small.pt", {"int8_weights": True}, "is for the onnx of a PTQ run"),
    ]:
        with pytest.raises(prunelab.InputError, match=message):
            result.export(path, **options)


def test_a_model_whose_second_output_is_random_is_not_written():
    class Noisy(Net):
        def forward(self, features):
            return super().forward(features), {"draw": torch.rand(len(features))}

    result = prunelab.prune(Noisy(), loader(), **UNTRAINED)
    with pytest.raises(prunelab.RunError, match="logits differ"):
        result.export("a.pt")
    assert not Path("a.pt").exists()


def test_a_loss_that_never_calls_forward_gives_weights_but_no_graph():
    def loss(model, batch):
        return functional.cross_entropy(model.head(model.body(batch[0])), batch[1])

    result = prunelab.prune(net(), loader(), loss=loss, **UNTRAINED)
    assert result.export("a.pt")["max_logit_difference"] == 0
    with pytest.raises(prunelab.InputError, match="forward the loss calls"):
        result.export("a.onnx")


class Fusion(nn.Module):
    """Nested inputs, of which one has its samples on the second axis; nested outputs."""

    def __init__(self):
        super().__init__()
        self.picture, self.step = nn.Conv2d(2, 4, 3), nn.Linear(3, 4)

    def forward(self, image, gain, extra):
        maps = gain * self.picture(image)
        return maps.mean((2, 3)) + self.step(extra["steps"]).sum(0), {"maps": maps, "none": None}


@pytest.mark.drill
def test_onnx_takes_any_inputs_and_outputs_and_frees_the_axes_that_may_vary():
    def loss(model, batch):
        return model(batch[0], 2.0, {"steps": batch[1].transpose(0, 1)})[0].square().mean()

    result = prunelab.prune(Fusion(), [(noise(4, 2, 6, 9), noise(4, 7, 3))], loss=loss, **UNTRAINED)
    levels = [logging.getLogger(name).level for name in ("torch.onnx", "onnxscript", "onnx_ir")]
    report = result.export("a.onnx")
    assert levels == [logging.getLogger(n).level for n in ("torch.onnx", "onnxscript", "onnx_ir")]
    assert report["inputs"] == {
        "image": ["batch", 2, "size_1", "size_2"],
        "extra.steps": ["size_3", "batch", 3],
    }
    image, extra = noise(3, 2, 11, 5), {"steps": noise(2, 3, 3)}
    expected, loaded = result.model(image, 2.0, extra), prunelab.load("a.onnx")
    (maps,) = onnxruntime.InferenceSession("a.onnx").run(
        ["output.1.maps"], {"image": image.numpy(), "extra.steps": extra["steps"].numpy()}
    )
    torch.testing.assert_close(torch.from_numpy(maps), expected[1]["maps"])
    torch.testing.assert_close(loaded(image, 2.0, extra), expected)
    torch.testing.assert_close(loaded(extra=extra, image=image)[1].maps, expected[1]["maps"])
    with pytest.raises(prunelab.InputError, match=r"takes image, extra\.steps, and got image"):
        loaded(image)
    with pytest.raises(prunelab.InputError, match="Load it by itself"):
        prunelab.load("a.onnx", Fusion())
    assert has_no_path("a.onnx")


@pytest.mark.parametrize("size", [8, 9])
@pytest.mark.parametrize(("head", "n_free"), [(nn.Identity(), 0), (nn.AdaptiveAvgPool2d(4), 2)])
def test_an_axis_is_not_free_for_a_size_that_a_pooling_rounds_away(size, head, n_free):
    model = nn.Sequential(nn.MaxPool2d(2), head, nn.Flatten(), nn.Linear(16, 2))
    inputs = ModelInputs(Arguments((noise(2, 1, size, size),), {}), (0,))
    assert len(inputs.with_free_axes(model).free) == n_free


@pytest.mark.drill
def test_an_axis_stays_fixed_if_the_graph_would_be_wrong_at_other_sizes():
    class Branching(nn.Linear):
        def forward(self, steps):
            return super().forward(steps).mean(1) * (1 if steps.shape[1] < 8 else -1)

    report = prunelab.prune(Branching(3, 2), noise(4, 6, 3), **UNTRAINED).export("a.onnx")
    assert report["inputs"] == {"steps": ["batch", 6, 3]}


@pytest.mark.drill
@pytest.mark.usefixtures("export_without_source")
@pytest.mark.parametrize("family", ["DistilBertForSequenceClassification", "GPT2LMHeadModel"])
def test_onnx_of_a_hugging_face_model_takes_other_lengths_and_padding(family):
    import transformers

    kind = getattr(transformers, family)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    with seeded(0):
        model = kind(kind.config_class(vocab_size=20, **sizes))
    tokens = torch.arange(24).view(4, 6) % 20
    labels = tokens if "LM" in family else tokens[:, 0] % 2
    batch = {"attention_mask": torch.ones_like(tokens), "input_ids": tokens, "labels": labels}
    result = prunelab.prune(model, [batch], **UNTRAINED)
    report, loaded = result.export("a.onnx"), prunelab.load("a.onnx")
    assert list(report["inputs"].items()) == [
        ("input_ids", ["batch", "size_1"]),
        ("attention_mask", ["batch", "size_1"]),
    ]
    tokens = torch.arange(27).view(3, 9) % 20
    other = {"input_ids": tokens, "attention_mask": (torch.arange(9) < tokens[:, 3:4]).long()}
    expected = result.model.eval()(**other).logits
    torch.testing.assert_close(loaded(**other, labels=labels).logits, expected)
    assert has_no_path("a.onnx")


@pytest.mark.parametrize("name", ["a.safetensors", pytest.param("a.onnx", marks=pytest.mark.drill)])
@pytest.mark.parametrize("is_from_python", [False, True])
def test_the_command_exports_a_run_of_own_data_without_that_data(cli, name, is_from_python):
    own = own_file()
    (batch,) = data = own["data"]()["train"]
    if is_from_python:
        result = prunelab.prune(
            own["Tagger"](), data, pattern="channel", out_dir="runs", **UNTRAINED
        )
        run, arch = result.run.name, "--arch own.py:Tagger"
        assert "--arch FILE.py:FACTORY" in cli.refusal(f"export {run} --output {name}")
    else:
        run, arch = (
            cli.json("--dataset own.py:data --arch own.py:Tagger --n_epochs 1")["run_dir"],
            "",
        )
    Path("own.py").write_text(OWN.partition("def data")[0])
    report = cli.json(f"export {run} --output {name} {arch} --no_latency")
    assert report["max_logit_difference"] < 1e-4 and has_no_path(name)
    loaded = prunelab.load(name, None if name.endswith("onnx") else own["Tagger"]())
    inputs = batch["tokens"][:3, :4], batch["mask"][:3, :4]
    torch.testing.assert_close(loaded(*inputs), prunelab.load(run, own["Tagger"]())(*inputs))


def test_inputs_with_text_are_not_recorded_so_the_command_compares_the_weights(cli):
    own_file()
    run = cli.json("--dataset own.py:noted --arch own.py:Tagger --n_epochs 1")["run_dir"]
    assert "only the weights were compared" in cli(f"export {run} --output a.safetensors").err
    assert has_no_path("a.safetensors")
    assert "no record of its inputs" in cli.refusal(f"export {run} --output a.onnx")
