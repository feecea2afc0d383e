"""Which models become files, and which files are refused."""

import json
from pathlib import Path

import onnx
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn

import prunelab
from models.export import files
from models.quantized.model import QuantizedModel
from tests.support import hugging_face
from tests.support.drills import drill
from tests.support.own_models import UNTRAINED, Net, loader, net, samples
from utilities.seeding import seeded

FEATURES = samples()[0]
DIGITS = {"dataset": "digits", "n_epochs": 1, "limit_train": 32, "limit_test": 10}


def pruned(model=None, data=FEATURES):
    return prunelab.prune(net() if model is None else model, data, goal_sparsity=0.5, **UNTRAINED)


@pytest.mark.parametrize("wrap", [nn.DataParallel, drill(torch.compile)])
def test_load_takes_the_wrapped_model_that_prune_took(wrap):
    result = pruned(model := wrap(net()))
    result.export("a.safetensors")
    assert prunelab.load("a.safetensors", model)(FEATURES).equal(result.model(FEATURES))


@pytest.mark.drill
def test_a_model_with_a_compiled_part_goes_through_every_call():
    model = net().eval()
    model.body = torch.compile(model.body, backend="eager")
    model(FEATURES)
    one_shot = prunelab.prune(model, FEATURES, strategy="OneShot", goal_sparsity=0.5)
    assert one_shot.metrics["final"]["modular_sparsity"] == 0.5
    quantized = prunelab.quantize(one_shot.model, FEATURES, pipeline="calibrate")
    wanted = one_shot.model(FEATURES)
    for result in (one_shot, quantized):
        for name, stock in {"a.safetensors": model, "a.onnx": None}.items():
            result.export(name)
            assert (prunelab.load(name, stock)(FEATURES) - wanted).norm() < 0.03 * wanted.norm()


def test_bfloat16_becomes_onnx():
    dtype = torch.bfloat16
    with seeded(0):
        layers = [part for _ in range(6) for part in (nn.Linear(8, 8, bias=False), nn.Tanh())]
    result = pruned(nn.Sequential(*layers).to(dtype), FEATURES.to(dtype))
    result.export("a.onnx")
    assert result.model[0].weight.dtype == dtype
    found, wanted = prunelab.load("a.onnx")(FEATURES.to(dtype)), result.model.float()(FEATURES)
    assert (found - wanted).norm() < 0.01 * wanted.norm()


@pytest.mark.drill
@pytest.mark.usefixtures("export_without_source")
@pytest.mark.parametrize(
    ("name", "settings", "dtype"),
    [
        ("LlamaForCausalLM", {"num_hidden_layers": 2, "initializer_range": 0.3}, torch.float16),
        ("T5ForConditionalGeneration", {}, torch.float32),
    ],
)
def test_transformers_in_float16_or_with_a_position_bias_become_onnx(name, settings, dtype):
    batch = hugging_face.padded_text(0, 0, n_texts=4)
    result = pruned(hugging_face.tiny(name, **settings).to(dtype), [batch])
    inputs = {key: batch.get(key, batch["input_ids"]) for key in result.export("a.onnx")["inputs"]}
    found, wanted = (m(**inputs).logits.float() for m in (prunelab.load("a.onnx"), result.model))
    assert (found - wanted).norm() < 0.01 * wanted.norm()


def test_onnx_declares_no_newer_format_than_its_operators_need():
    pruned().export("a.onnx")
    graph = onnx.load("a.onnx")
    onnx.checker.check_model(graph, full_check=True)
    assert ([entry.version for entry in graph.opset_import], graph.ir_version) == ([20], 9)


@pytest.mark.drill
def test_onnx_of_question_answering_has_neither_labels_nor_a_loss():
    def batch(seed, length):
        text = hugging_face.padded_text(seed, 0, length, 4)
        return {key: text[key] for key in ("input_ids", "attention_mask")}

    answers = {"start_positions": torch.arange(4) % 2, "end_positions": torch.arange(4) % 2 + 1}
    result = pruned(hugging_face.tiny("BertForQuestionAnswering"), [batch(0, 10) | answers])
    report = result.export("a.onnx")
    assert list(report["inputs"]) == ["input_ids", "attention_mask"]
    assert list(report["outputs"]) == ["start_logits", "end_logits"]
    found, wanted = (model(**batch(1, 15)) for model in (prunelab.load("a.onnx"), result.model))
    torch.testing.assert_close(dict(found), dict(wanted))


def test_a_model_over_two_gigabytes_is_refused_before_it_is_traced(monkeypatch):
    result = pruned()
    result.model.table = nn.Buffer(torch.zeros(1).expand(2**29))  # which takes no memory
    Path("a.onnx").write_text("earlier")
    monkeypatch.setattr(torch.onnx, "export", lambda *_, **__: pytest.fail("it was traced"))
    with pytest.raises(prunelab.InputError, match=r"at most 2 GiB.*needs 2\.0 GiB"):
        result.export("a.onnx")
    assert Path("a.onnx").read_text() == "earlier"


@pytest.mark.drill
def test_a_quantized_model_is_exported_though_its_source_is_too_large(monkeypatch):
    result = prunelab.quantize(nn.Sequential(nn.Linear(8, 500)), FEATURES, pipeline="calibrate")
    monkeypatch.setattr(files, "MOST_ONNX_BYTES", 10_000)
    assert result.export("a.onnx", timed=True)["source"]["bytes"] == 4 * 9 * 500


@pytest.mark.parametrize(
    "name", ["a.compact.safetensors", "a.safetensors", "a.pt", drill("a.onnx")]
)
def test_a_file_with_a_zeroed_block_is_refused(cli, name):
    prunelab.run(**DIGITS, strategy="IMP", goal_sparsity=0.5).export(name)
    command = f"evaluate --dataset digits --limit_test 10 --checkpoint {name}"
    assert cli(command).code == 0
    content = bytearray(Path(name).read_bytes())
    content[len(content) // 2 : len(content) // 2 + 4096] = bytes(4096)
    Path(name).write_bytes(content)
    assert "damaged" in cli.refusal(command)
    with pytest.raises(prunelab.InputError, match="damaged"):
        prunelab.load(name)


def edited(name, edit):
    """Write the file again without its checksum, as an earlier release or another tool would."""
    with safe_open(name, "pt") as file:
        metadata = json.loads(file.metadata()["prunelab"])
    metadata.pop("checksum", None)
    edit(metadata)
    save_file(load_file(name), "edited.safetensors", {"prunelab": json.dumps(metadata)})
    return "edited.safetensors"


def test_a_file_without_a_checksum_loads():
    (result := pruned(data=loader())).export("a.compact.safetensors")
    loaded = prunelab.load(edited("a.compact.safetensors", lambda _: None), Net())
    assert loaded(FEATURES).equal(result.model(FEATURES))


@pytest.mark.parametrize(("side", "stated"), [(300, None), (3000, None), (3000, 3000)])
def test_a_false_input_shape_is_refused_before_any_layer_is_made(side, stated, monkeypatch):
    def enlarge(metadata):
        metadata["description"]["input_shape"] = [1, side, side]
        metadata["settings"]["image_size"] = stated

    def refuse_to_fill(layer):
        assert layer.weight.is_meta or layer.weight.numel() < 10**6

    prunelab.run(**DIGITS).export("a.compact.safetensors")
    monkeypatch.setattr(nn.Linear, "reset_parameters", refuse_to_fill)
    with pytest.raises(prunelab.InputError, match=r"claims samples of|do not fit"):
        prunelab.load(edited("a.compact.safetensors", enlarge))


def test_a_quantized_model_is_not_run_at_a_false_input_shape(monkeypatch):
    def enlarge(metadata):
        metadata["description"]["quantization"]["input_shape"] = [10**6, 8]

    prunelab.quantize(net(), FEATURES, pipeline="calibrate").export("a.compact.safetensors")
    monkeypatch.setattr(QuantizedModel, "__init__", lambda *_: pytest.fail("it was traced"))
    with pytest.raises(prunelab.InputError, match=r"claims samples of \[1000000, 8\]"):
        prunelab.load(edited("a.compact.safetensors", enlarge), Net())
