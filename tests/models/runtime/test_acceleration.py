import copy
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx
import pytest
import torch
from torch import nn

import prunelab
from models.families import ResNet
from models.kernels import build
from models.runtime import acceleration
from models.runtime import attention as attention_module
from tests.support import quantized, weight_layers
from tests.support.drills import drill
from tests.support.residual import Residual
from tests.support.sparse_models import assert_agrees, on_kernels, places, resnet, sparse
from utilities.latency import Timings


def test_a_resnet_is_one_call_of_the_kernels_and_the_model_stays_as_it_was():
    model, images = resnet().train(), torch.randn(3, 3, 16, 16)
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    fast = on_kernels(model, images)
    assert model.training and torch.equal(state, torch.get_rng_state())
    assert not quantized.changed(before, model.state_dict())
    assert set(places(fast).values()) == {"float kernel"} and len(fast.table) == 8
    assert "fused with BatchNorm, sum, activation" in repr(fast).splitlines()[3]
    assert_agrees(fast, model.eval(), images)
    fast.export("a.sparse.onnx")
    operators = [node.op_type for node in onnx.load("a.sparse.onnx").graph.node]
    assert operators == ["SparseLayers", "ReduceMean", "SparseLayers"]


@pytest.fixture(scope="module")
def accelerated():
    torch.manual_seed(0)
    model = resnet()
    return on_kernels(model, torch.randn(4, 3, 16, 16)), model


@pytest.mark.parametrize("shape", [(1, 3, 16, 16), (70, 3, 16, 16), (2, 3, 9, 23), (2, 3, 1, 1)])
def test_other_batches_and_sizes_work(accelerated, shape):
    (fast, model), images = accelerated, torch.randn(shape)
    assert fast._graph(images) is not NotImplemented
    assert_agrees(fast, model, images)
    assert_agrees(fast, model, images.contiguous(memory_format=torch.channels_last))
    assert_agrees(fast, model, images[:1, :, :1].expand(shape))


def test_thirty_sizes_in_turn_need_no_new_session_and_no_pytorch(accelerated, monkeypatch):
    fast, model = accelerated
    batches = [torch.randn(1, 3, size, size) for size in range(8, 38)]
    fast(batches[0])
    monkeypatch.setattr("models.runtime.accelerated.OnnxModel", None)
    monkeypatch.setattr(fast._model, "forward", None)
    for images in 2 * batches:
        assert_agrees(fast, model, images)


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        (torch.zeros(1, 2, 16, 16), "to have 3 channels"),
        (torch.zeros(16, 16), r"float32 \[16, 16\]"),
        (torch.zeros(1, 3, 16, 16, dtype=torch.uint8), r"uint8 \[1, 3, 16, 16\]"),
    ],
)
def test_an_input_that_does_not_fit_is_refused(accelerated, images, cause):
    with pytest.raises(prunelab.InputError, match=cause):
        accelerated[0](images)


def test_threads_may_call_it_at_once(accelerated):
    fast, model = accelerated
    batches = [torch.randn(1 + n % 5, 3, 8 + n % 11, 16) for n in range(60)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda images: assert_agrees(fast, model, images), batches))


def test_a_copy_works_without_the_original(accelerated):
    fast, model = accelerated
    assert_agrees(copy.deepcopy(fast), model, torch.randn(2, 3, 16, 16))


class Branching(nn.Module):
    """No tracer can follow its `forward`."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv1d(2, 8, 3, stride=2), nn.GELU(), nn.Conv1d(8, 4, 1))
        self.up = nn.ConvTranspose1d(4, 4, 2)
        self.mirrored = nn.Conv1d(4, 4, 3, padding=1, padding_mode="reflect")

    def forward(self, signal):
        features = self.body(signal)
        return self.mirrored(self.up(features if signal.sum() > 0 else -features))


def test_what_the_kernels_do_not_cover_stays_with_pytorch_and_says_why():
    model, signal = sparse(Branching(), 0.5), torch.rand(2, 2, 21)
    fast = on_kernels(model, signal)
    assert {p.layer: p.reason for p in fast.table if p.runs_on == "PyTorch"} == {
        "up": "the kernels have no ConvTranspose1d",
    }
    assert_agrees(fast, model, signal)
    assert_agrees(fast, model, -signal)


class Overwriting(nn.Module):
    """Its operations in place change tensors that are read again."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1)

    def forward(self, images):
        x = self.first(images)
        alias = x.view(x.shape)
        y = self.second(x)
        x.add_(y)
        x.relu_()
        return alias + 2 * y


def encoder():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return nn.Sequential(nn.Flatten(1, 2), nn.TransformerEncoder(layer, 2))


@pytest.mark.parametrize(
    ("factory", "n_on_kernels"),
    [
        (Residual, 5),
        (weight_layers.Medley, 7),
        (weight_layers.normed_convolutions, 6),
        (encoder, 8),
        (Overwriting, 2),
    ],
)
def test_every_kind_of_layer_gives_the_models_outputs(factory, n_on_kernels):
    model, images = sparse(factory(), 0.5), torch.randn(3, 1, 8, 8)
    fast = on_kernels(model, images)
    assert list(places(fast).values()).count("float kernel") == n_on_kernels
    assert_agrees(fast, model, torch.randn(5, 1, 8, 8))


@pytest.mark.parametrize(
    "name", [drill("mobilenetv3_small_050"), drill("test_vit"), drill("densenet121")]
)
def test_timms_models(name):
    import timm

    model, images = sparse(timm.create_model(name), 0.6), torch.randn(2, 3, 160, 160)
    fast = on_kernels(model, images[:1])
    assert list(places(fast).values()).count("float kernel") > 0.8 * len(fast.table)
    assert_agrees(fast, model, images)


@pytest.mark.drill
def test_a_text_model_with_keywords_and_other_lengths():
    from transformers import DistilBertConfig, DistilBertModel

    config = DistilBertConfig(vocab_size=50, dim=16, n_layers=2, n_heads=2, hidden_dim=32)
    model = sparse(DistilBertModel(config), 0.5)
    fast = on_kernels(model, {"input_ids": torch.randint(50, (1, 7))})
    assert list(places(fast).values()) == ["float kernel"] * 12
    batch = {"input_ids": torch.randint(50, (3, 19)), "attention_mask": torch.ones(3, 19).tril(9)}
    torch.testing.assert_close(fast(**batch).last_hidden_state, model(**batch).last_hidden_state)


@pytest.mark.parametrize("bits", [8, 4])
def test_a_quantized_model_runs_in_integers(bits):
    float_model = quantized.float_model(lambda: sparse(ResNet(quantized.SHAPE, 10, depth=1), 0.5))
    model, images = quantized.calibrated(bits, model=float_model)[0], quantized.images()
    fast = on_kernels(model, images[:2])
    assert list(places(fast).values()).count("int8 kernel") >= 7
    with torch.no_grad():
        expected = model(images)
    is_equal = (fast(images) - expected).abs().amax(1) <= 1e-4 * expected.abs().max()
    assert is_equal.float().mean() > 0.8  # in the others, a tie was rounded the other way


@pytest.mark.parametrize(
    ("fastest", "expected"),
    [
        (0, {"float kernel"}),
        (1, {"float kernel", "ONNX Runtime"}),
        (2, {"ONNX Runtime"}),
        (3, {"PyTorch"}),
    ],
)
def test_timings_decide_where_the_layers_run(monkeypatch, fastest, expected):
    def take_turns(models, *_):
        return Timings({name: [1.0 if n == fastest else 3.0] * 2 for n, name in enumerate(models)})

    monkeypatch.setattr(acceleration, "take_turns", take_turns)
    model, rows = nn.Sequential(nn.Linear(9, 40), sparse(nn.Linear(40, 5))), torch.randn(2, 9)
    fast = prunelab.accelerate(model, rows)
    assert set(places(fast).values()) == expected
    assert all("3.00 times as long" in p.reason for p in fast.table if not p.is_on_kernels)
    assert_agrees(fast, model, rows)


@pytest.mark.drill
def test_a_compact_file_runs_without_its_run(cli):
    run = cli.json("--dataset digits --arch SimpleCNN --strategy OneShot --n_epochs 1")["run_dir"]
    model = prunelab.load(run)
    cli.json(f"export {run} --output small.compact.safetensors --no_latency")
    Path("runs").rename("gone")
    fast = prunelab.accelerate("small.compact.safetensors", tune=False)
    assert set(places(fast).values()) == {"float kernel"}
    assert_agrees(fast, model, torch.randn(9, 1, 8, 8))


def test_misuse_is_explained():
    model = resnet()
    with pytest.raises(prunelab.InputError, match="needs an example input"):
        prunelab.accelerate(model)
    with pytest.raises(prunelab.InputError, match="fails on the example input"):
        prunelab.accelerate(model, torch.zeros(1, 2, 8, 8))
    with pytest.raises(prunelab.InputError, match="takes a PyTorch module"):
        prunelab.accelerate(model.state_dict(), torch.zeros(1, 3, 8, 8))
    with pytest.raises(prunelab.InputError, match="for inference"):
        on_kernels(model, torch.zeros(1, 3, 8, 8)).train()


@pytest.mark.parametrize(("command", "cause"), [("no-such-cc", "is missing"), ("false", "cannot")])
def test_without_a_compiler_it_says_what_to_install(monkeypatch, command, cause):
    monkeypatch.setenv("CC", command)
    with pytest.raises(prunelab.InputError, match=f"{cause}.*apt install gcc"):
        build.compiled("sparse", ())


@pytest.mark.drill
def test_the_wheel_builds_its_kernels(installed):
    program = """if True:
        import prunelab, torch
        layer, rows = torch.nn.Linear(9, 5), torch.randn(3, 9)
        fast = prunelab.accelerate(torch.nn.Sequential(layer), rows, tune=False)
        print(fast.table[0].runs_on, torch.allclose(fast(rows), layer(rows), atol=1e-5))
    """
    assert installed.python("-c", program) == "float kernel True\n"


class EarlyShortcut(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(1, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1)
        self.norm = nn.BatchNorm2d(4)

    def forward(self, images):
        x = self.first(images)
        shortcut = self.norm(x)
        return shortcut + self.second(x).tanh()


def test_a_shortcut_that_is_computed_before_its_branch_stays_in_one_graph():
    model, images = sparse(EarlyShortcut(), 0.5), torch.randn(2, 1, 8, 8)
    fast = on_kernels(model, images)
    assert_agrees(fast, model, images)
    assert fast._graph(images) is not NotImplemented


def test_a_model_that_would_give_other_outputs_stays_with_pytorch(monkeypatch):
    monkeypatch.setattr(attention_module, "_without_padded_outputs", lambda *_: None)
    model = sparse(encoder()[1], 0.5)
    call = {"src": torch.randn(2, 5, 8), "src_key_padding_mask": torch.ones(2, 5).triu(3) > 0}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        fast = on_kernels(model, call)
        assert fast(**call).equal(model(**call))
    assert "gave other outputs" in fast.table[0].reason


@pytest.mark.drill
def test_a_decoder_with_a_cache_and_padding():
    from transformers import GPT2Config, GPT2Model

    model = sparse(GPT2Model(GPT2Config(n_embd=8, n_layer=2, n_head=2)), 0.5)
    batch = {"input_ids": torch.randint(50, (2, 7)), "attention_mask": torch.ones(2, 7).tril(5)}
    fast = on_kernels(model, batch)
    assert list(places(fast).values()) == ["float kernel"] * 8
    torch.testing.assert_close(fast(**batch).last_hidden_state, model(**batch).last_hidden_state)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("padded", [slice(3, None), slice(1, 2)], ids=["at the end", "inside"])
@pytest.mark.parametrize("norm", [False, True])
def test_an_encoders_padded_positions_are_those_of_pytorchs_inference(padded, norm):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = nn.TransformerEncoder(layer, 2, nn.Linear(8, 8) if norm else None).eval()
    tokens, padding = torch.randn(3, 5, 8), torch.zeros(3, 5, dtype=torch.bool)
    fast = prunelab.accelerate(model, (tokens, None, padding), tune=False)
    padding[1, padded] = True
    with torch.no_grad():
        expected = model(tokens, src_key_padding_mask=padding)
    assert any(placement.is_on_kernels for placement in fast.table)
    torch.testing.assert_close(fast(tokens, src_key_padding_mask=padding), expected)
