"""`--pipeline dynamic`: its arithmetic, the models that it takes, and its files."""

import copy
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import prunelab
from models.quantized.dynamic import with_float_inputs
from tests.support import text_models
from tests.support.drills import drill
from tests.support.hugging_face import N_WORDS, padded_text, tiny
from utilities.seeding import generator_for, seeded

pytestmark = pytest.mark.usefixtures("export_without_source")
N_ROWS = 600  # The exporter would store a smaller tied table twice.


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=generator_for(seed))


def quantized(model, data, **options):
    return prunelab.quantize(model, data, verbose=False, **options)


def distance(found, wanted):
    return float((found - wanted).detach().norm() / wanted.detach().norm())


def operators_in(path):
    return Counter(node.op_type for node in onnx.load(path).graph.node)


def weight_codes(weight, bits):
    """The grids are symmetric, with one for each row."""
    weight = weight.detach().numpy().astype(np.float64)
    steps = np.abs(weight).max(tuple(range(1, weight.ndim)), keepdims=True) / (2 ** (bits - 1) - 1)
    return np.rint(weight / steps), steps


def integer_layer(inputs, layer, bits):
    """This follows ONNX's definitions of DynamicQuantizeLinear and MatMulInteger."""
    low, high = min(inputs.min(), 0), max(inputs.max(), 0)
    step = (high - low) / 255
    zero_point = np.rint(-low / step)
    codes = np.clip(np.rint(inputs / step) + zero_point, 0, 255)
    weights, steps = weight_codes(layer.weight, bits)
    return (codes - zero_point) @ weights.T * step * steps.T + layer.bias.detach().numpy()


@pytest.mark.parametrize("bits", [7, 8, 4])
def test_the_model_and_its_file_compute_the_integer_formula(bits):
    model, inputs = nn.Sequential(nn.Linear(12, 5)), noise(16, 12)
    result = quantized(model, inputs, pipeline="dynamic", weight_bits=bits)
    result.export("small.onnx", verbose=False)
    assert operators_in("small.onnx")["MatMulInteger"] == 1
    for unseen in (noise(3, 12, seed=1), 100 + 50 * noise(7, 12, seed=2).abs()):
        expected = torch.tensor(integer_layer(unseen.numpy(), model[0], bits)).float()
        assert distance(model(unseen), expected) > 1e-3
        for module in (result.model, prunelab.load("small.onnx")):
            assert distance(module(unseen), expected) < 5e-5
    assert torch.equal(result.model(torch.zeros(1, 12))[0], model[0].bias)


class Mixed(nn.Module):
    """It takes tokens and an image, and its head is tied to a table."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(N_ROWS, 16), nn.Embedding(9, 16)
        self.convolution, self.norm = nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16)
        self.mixing = nn.Parameter(torch.eye(16) + 0.1 * torch.randn(16, 16))
        self.hidden, self.head = nn.Linear(16, 16), nn.Linear(16, N_ROWS, bias=False)
        self.head.weight = self.words.weight
        nn.init.uniform_(self.norm.weight, 0.5, 2)
        self.register_buffer("allowed", torch.ones(2, 2))

    def forward(self, tokens, images):
        text = self.words(tokens) + self.places(torch.arange(tokens.shape[1]))
        seen = self.norm(self.convolution(images)).relu().mean((2, 3))
        logits = self.head(self.hidden((text + seen[:, None]) @ self.mixing))
        return logits - 1e9 * (1 - self.allowed[tokens % 2][..., :1])

    def best(self, **inputs):
        return self(**inputs).argmax(-1)


def mixed_batch(seed=0):
    tokens = torch.randint(20, (16, 4), generator=generator_for(seed))
    return {"tokens": tokens, "images": noise(16, 3, 6, 6, seed=seed)}


def test_each_weight_is_on_its_grid_and_the_rest_is_named():
    model = Mixed().eval()
    model.hidden.weight.data[:, ::2] = 0
    result = quantized(model, [mixed_batch()])
    small, figures = result.model, result.metrics["quantization"]
    assert type(small) is Mixed and small.head.weight is small.words.weight
    assert small.best(**mixed_batch()).shape == (16, 4)
    widths = {"words": 7, "places": 8, "convolution": 8, "hidden": 7}
    assert {name: layer["weight_bits"] for name, layer in figures["layers"].items()} == widths
    for name, bits in widths.items():
        codes, steps = weight_codes(model.get_submodule(name).weight, bits)
        found = small.get_submodule(name).weight.detach().numpy()
        # A step has 16 significant bits, which may tip a near tie the other way.
        assert np.isclose(found, codes * steps, rtol=2e-5).mean() > 0.999
    assert figures["layers"]["hidden"]["n_masked"] == 128
    n_bytes = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    assert figures["float_bytes"] == n_bytes - 128 * 4 + 256 // 8  # a mask replaces the zeros
    assert torch.equal(small.mixing, model.mixing)
    assert figures["left_in_float"].keys() == {"mixing", "the input of convolution"}


def test_the_graph_stores_codes_and_leaves_other_constants_exact():
    result, batch = quantized(Mixed().eval(), [mixed_batch()]), mixed_batch(1)
    result.export("small.onnx", verbose=False)
    assert distance(prunelab.load("small.onnx")(**batch), result.model(**batch)) < 0.005
    arrays = map(onnx.numpy_helper.to_array, onnx.load("small.onnx").graph.initializer)
    large = sorted((a.dtype.name, a.size) for a in arrays if a.ndim > 1 and min(a.shape) > 1)
    assert large == [
        ("float32", 4),
        ("float32", 256),
        *(("int8", n) for n in (144, 256, 432, 9600)),
    ]
    assert operators_in("small.onnx")["MatMulInteger"] == 2


@pytest.mark.parametrize("bits", [7, 3])
def test_a_run_and_its_files_load_into_the_class(bits):
    model, batch = Mixed().eval(), mixed_batch(1)
    result = quantized(model, [mixed_batch()], weight_bits=bits, out_dir="runs")
    files = ["small.safetensors", "small.compact.safetensors"]
    sizes = [result.export(file, verbose=False)["bytes"] for file in files]
    assert bits == 7 or sizes[1] < sizes[0]
    for place in (result.metrics["run_dir"], *files):
        loaded = prunelab.load(place, Mixed())
        assert type(loaded) is Mixed and loaded.head.weight is loaded.words.weight
        assert torch.equal(loaded(**batch), result.model(**batch))
    again = quantized(model, [mixed_batch()], weight_bits=bits, out_dir="runs")
    assert again.metrics["reused"] and torch.equal(again.model(**batch), result.model(**batch))
    with pytest.raises(prunelab.InputError, match="lacks layers"):
        prunelab.load(files[0], nn.Linear(2, 2))


def test_a_built_in_architecture_goes_through_the_commands(cli):
    flags = "--dataset digits --arch SimpleCNN --n_epochs 1 --limit_train 200 --limit_test 100"
    result = cli.json(f"{flags} --strategy PTQ --pipeline dynamic")
    scored = cli.json(f"evaluate --checkpoint {result['run_dir']} --limit_test 100")
    assert scored["final"]["test"]["loss"] == pytest.approx(result["final"]["test"]["loss"])
    before, after = (result[key]["test"]["accuracy"] for key in ("trained", "final"))
    assert after == pytest.approx(before, abs=0.03)
    assert result["quantization"]["stored_bytes"] < 0.3 * result["quantization"]["float_bytes"]


def text_model(name):
    import transformers

    if name == "bert":
        model = text_models.bert(num_hidden_layers=2, num_labels=8)
        model.resize_token_embeddings(N_WORDS, mean_resizing=False)
        return model
    if name == "gpt2":
        sizes = {"n_embd": 32, "n_head": 2, "n_layer": 2, "initializer_range": 0.2}
        config = transformers.GPT2Config(
            vocab_size=N_WORDS, bos_token_id=1, eos_token_id=None, **sizes
        )
        with seeded(0):
            return transformers.GPT2LMHeadModel(config).eval()
    return tiny("LlamaForCausalLM", num_key_value_heads=1, initializer_range=0.2)


def text(seed=0, filler=0, **options):
    batch = padded_text(seed, filler, **options)
    return {key: batch[key] for key in ("input_ids", "attention_mask")}


@pytest.mark.parametrize("name", ["bert", "gpt2", drill("llama")])
def test_a_transformers_file_heeds_the_padding_at_any_length(name):
    model = text_model(name)
    result = quantized(model, [text(0), text(1)])
    assert type(result.model) is type(model)
    result.export("small.onnx", verbose=False)
    operators, session = operators_in("small.onnx"), onnxruntime.InferenceSession("small.onnx")
    assert operators["MatMulInteger"] >= 4 * model.config.num_hidden_layers
    assert operators["MultiHeadAttention"] == model.config.num_hidden_layers
    assert not operators["MatMul"] + operators["Gemm"] or name == "llama"  # its rotations
    for length, n_texts in ((4, 16), (23, 5)):
        batch = text(2, filler=7, length=length, n_texts=n_texts, left=name != "bert")
        counts = batch["attention_mask"].bool() if name != "bert" else slice(None)
        found = torch.tensor(session.run(["logits"], {k: t.numpy() for k, t in batch.items()})[0])
        wanted = with_float_inputs(result.model)(**batch).logits[counts]
        unmasked = model(batch["input_ids"]).logits[counts]
        assert found.isfinite().all()
        assert distance(found[counts], wanted) < 0.06 < 0.2 < distance(unmasked, wanted)
        assert distance(result.model(**batch).logits[counts], model(**batch).logits[counts]) < 0.15


def test_a_decoder_generates_with_its_cache():
    model, prompt = text_model("gpt2"), text()["input_ids"][:1, :3]
    small = quantized(model, [text()]).model
    options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    generated = small.generate(prompt, **options)
    wanted = model(generated.sequences).logits[0, 2:-1]
    assert 0 < distance(torch.cat(generated.logits), wanted) < 0.15


def test_a_model_without_some_branches_is_quantized_and_loads_into_the_stock_class():
    model, options = text_model("bert"), {"pattern": "channel", "remove_branches": True}
    narrow = prunelab.prune(model, [text()], strategy="OneShot", target_flops=0.2, **options).model
    result = quantized(narrow, [text()])
    result.export("small.compact.safetensors", verbose=False)
    loaded = prunelab.load("small.compact.safetensors", model)
    assert "Emptied" in repr(loaded)
    assert torch.equal(loaded(**text(1)).logits, result.model(**text(1)).logits)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(16, 4)

    def forward(self, values, padding):
        return self.head(input=self.encoder(values, src_key_padding_mask=padding)[:, 0])


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_pytorchs_own_transformer_runs_with_and_without_gradients():
    model, padding = Encoder().eval(), text()["attention_mask"] == 0
    batch = {"values": noise(16, 10, 16), "padding": padding}
    small = quantized(model, [batch]).model
    with torch.no_grad():
        found = small(**batch)
    assert torch.equal(found, small(**batch))
    assert 0 < distance(found, model(**batch)) < 0.05


def test_an_input_that_is_passed_by_name_is_rounded_too():
    inputs = noise(16, 12)
    small = quantized(nn.Sequential(nn.Linear(12, 5)), inputs, pipeline="dynamic").model
    assert torch.equal(small[0](input=inputs), small(inputs))


def uneven(place):
    """One huge feature, or one huge column of weights, leaves no codes for the others."""
    model, inputs = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 4)), noise(64, 8)
    if place == "weight":
        model[0].weight.data[:, 0], inputs[:, 0] = 1e5, 0
    else:
        model[0].bias.data[0], model[1].weight.data[:, 0] = 1e4, 0
    return model, inputs


@pytest.mark.parametrize(("place", "part"), [("weight", "0"), ("input", "the input of 1")])
def test_what_would_ruin_the_outputs_stays_in_float_and_is_named(place, part):
    model, inputs = uneven(place)
    result = quantized(model, inputs, pipeline="dynamic")
    assert list(result.metrics["quantization"]["left_in_float"]) == [part]
    result.export("small.onnx", verbose=False)
    assert operators_in("small.onnx")["MatMulInteger"] == 1
    for module in (result.model, prunelab.load("small.onnx")):
        assert distance(module(inputs), model(inputs)) < 0.03
    ruined = quantized(model, inputs, pipeline="dynamic", repair=False).model
    assert distance(ruined(inputs), model(inputs)) > 0.3


def test_bad_input_names_its_cause():
    model, inputs = nn.Sequential(nn.Linear(8, 4)), noise(16, 8)
    done = quantized(model, inputs, pipeline="dynamic").model
    for source, data, options, message in [
        (model, inputs, {"activation_bits": 4}, "Leave out activation_bits"),
        (model, inputs, {"size_budget": 0.2}, "Leave out size_budget"),
        (copy.deepcopy(model).double(), inputs.double(), {}, "needs weights of float32"),
        (model, inputs * torch.nan, {}, "not finite"),
        (done, inputs, {}, "is quantized"),
    ]:
        with pytest.raises(prunelab.InputError, match=message):
            quantized(source, data, pipeline="dynamic", **options)
