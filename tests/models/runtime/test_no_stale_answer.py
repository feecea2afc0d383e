"""An accelerated model gives its model's outputs of today, or an error."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import prunelab
from tests.support.drills import drill
from tests.support.sparse_models import assert_agrees, on_kernels, places, sparse


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head, self.doubles = nn.Linear(6, 12), nn.Linear(12, 3), False
        self.offset, self.held = nn.Buffer(torch.zeros(3)), {"inner": [1.0, torch.ones(3)]}

    def forward(self, x):
        number, tensor = self.held["inner"]
        return self.head(self.body(x).relu()) * (number * tensor + self.doubles) + self.offset


class Branching(Small):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


ROWS = torch.linspace(-1, 2, 24).view(4, 6)


@pytest.fixture(scope="module", params=[Small, Branching])
def original(request):
    torch.manual_seed(0)
    model = sparse(request.param(), 0.5)
    fast = on_kernels(model, ROWS)
    assert set(places(fast).values()) == {"float kernel"}
    assert fast._uses_graph == (request.param is Small)
    return fast, model


CHANGES = {
    "head": lambda model: setattr(model, "head", nn.AdaptiveAvgPool1d(3)),
    "flag": lambda model: setattr(model, "doubles", True),
    "hook": lambda model: model.body.register_forward_hook(lambda *call: -call[2]),
    "buffer": lambda model: model.offset.add_(1),
    "parameter": lambda model: setattr(model.head, "weight", nn.Parameter(torch.ones(3, 12))),
    "bias": lambda model: setattr(model.head, "bias", None),
    "weights": lambda model: model.head.load_state_dict(HEAD),
    "data": lambda model: model.head.weight.data.zero_(),
    "new data": lambda model: setattr(model.head.bias, "data", torch.ones(3)),
    "buffer's data": lambda model: model.offset.data.add_(1),
    "numpy": lambda model: model.body.weight.detach().numpy().fill(0.5),
    "nested number": lambda model: model.held["inner"].__setitem__(0, 2.0),
    "nested tensor": lambda model: model.held["inner"][1].mul_(2),
}
HEAD = {"weight": torch.ones(3, 12), "bias": torch.zeros(3)}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_its_model_shows_in_the_outputs(original, change):
    fast, model = copy.deepcopy(original)
    before, inner = fast(ROWS), fast.model
    assert torch.equal(fast(ROWS), before) and fast._uses_graph == original[0]._uses_graph
    for changed in (inner, model):
        CHANGES[change](changed)
    assert not torch.allclose(fast(ROWS), before)
    assert_agrees(fast, model, ROWS)
    assert_agrees(copy.deepcopy(fast), model, ROWS)
    with pytest.raises(prunelab.InputError, match=r"has changed|no ONNX graph"):
        fast.export("a.sparse.onnx")


def test_new_weights_are_refused(original):
    fast, model = copy.deepcopy(original)
    with pytest.raises(prunelab.InputError, match="no new weights"):
        fast.load_state_dict(fast.state_dict())
    with pytest.raises(prunelab.InputError, match="no new model"):
        fast.model = model


def test_a_view_that_is_written_to_between_calls_shows_each_time(original):
    fast, model = copy.deepcopy(original)
    assert_agrees(fast, model, ROWS)
    view = fast.model.head.weight.numpy()
    for factor in (1, 2, -1):
        view *= factor
        model.head.weight.data *= factor
        assert_agrees(fast, model, ROWS)
        assert_agrees(torch.no_grad()(fast.model), model, ROWS)


def test_reading_or_saving_its_model_leaves_it_on_the_kernels(original, monkeypatch):
    fast, model = original
    torch.save(fast.model.state_dict(), "weights.pt")
    assert_agrees(fast, model, ROWS)
    monkeypatch.setattr(torch, "equal", None)  # No later call has to compare the weights.
    with torch.profiler.profile() as profile:
        fast(ROWS)
    assert "aten::linear" not in {event.name for event in profile.events()}


class Mixing(Small):
    def __init__(self):
        super().__init__()
        self.neighbours = nn.Buffer(torch.ones(4, 4).tril().to_sparse())

    def forward(self, x):
        return torch.sparse.mm(self.neighbours, super().forward(x))


def test_a_model_may_hold_a_sparse_tensor():
    model = sparse(Mixing(), 0.5)
    fast = on_kernels(model, ROWS)
    assert set(places(fast).values()) == {"float kernel"}
    assert_agrees(fast, model, ROWS)


@pytest.mark.filterwarnings("ignore")
def test_tracing_is_refused(original):
    with pytest.raises(prunelab.InputError, match="cannot be traced"):
        torch.jit.trace(original[0], ROWS)


class Masked(Small):
    def forward(self, x, mask=None):
        return super().forward(x * mask if isinstance(mask, torch.Tensor) else x)


def test_a_mask_of_ones_is_still_an_input():
    model = sparse(Masked(), 0.5)
    fast = on_kernels(model, (ROWS, torch.ones(4, 6)))
    assert fast._uses_graph
    assert_agrees(fast, model, ROWS, torch.rand(4, 6).round())
    assert_agrees(fast, model, ROWS)


class Aliasing(Small):
    def forward(self, x):
        skip = x
        x *= 2
        return super().forward(x) + super().forward(skip)


class Trying(Small):
    def forward(self, x):
        try:
            assert x.shape[1] > 3
        except AssertionError:
            x = -x
        return super().forward(x)


class AloneApart(Small):
    def forward(self, x):
        return super().forward(-x if x.shape[0] == 1 else x)


class Counting(Small):
    n_calls = 0

    def forward(self, x):
        self.n_calls += 1
        return super().forward(x) + (self.n_calls > 30)


@pytest.mark.parametrize("kind", [Aliasing, Trying, AloneApart])
def test_what_an_example_of_zeros_and_one_size_hides_is_still_right(kind):
    model = sparse(kind(), 0.5)
    fast = on_kernels(model, torch.zeros(2, 8, 6))
    assert set(places(fast).values()) == {"float kernel"}
    for shape in [(2, 8, 6), (3, 2, 6), (1, 8, 6), (1, 8, 6), (4, 1, 6), (2, 30, 6)]:
        assert_agrees(fast, model, torch.randn(shape))


@pytest.mark.parametrize(
    ("example", "cause"), [(ROWS, "at batch size 1"), (torch.zeros(1, 6), "gives other outputs")]
)
def test_a_file_that_would_be_wrong_for_one_sample_is_not_written(example, cause):
    model = sparse(AloneApart(), 0.5)
    (fast := on_kernels(model, example))(example)
    assert_agrees(fast, model, ROWS[:1])
    with pytest.raises(prunelab.InputError, match=cause):
        fast.export("a.sparse.onnx")


def test_a_graph_that_is_wrong_at_other_sizes_serves_only_the_examples():
    model = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.AdaptiveMaxPool2d(2))
    fast = on_kernels(model, torch.randn(2, 3, 8, 8))
    for size in (8, 9, 16):
        assert_agrees(fast, model, torch.randn(2, 3, size, size))


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(6, 2, batch_first=True)

    def forward(self, x):
        return self.attention(x, x, x, need_weights=False)[0]


def test_an_attentions_new_projection_is_used():
    model, tokens, weight = Attending().eval(), torch.randn(2, 5, 6), torch.randn(18, 6)
    fast = on_kernels(model, tokens)
    for one in (fast.model, model):
        one.attention.in_proj_weight = nn.Parameter(weight.clone())
    assert_agrees(fast, model, tokens)


def test_a_model_with_state_keeps_it():
    fast = on_kernels(sparse(Counting(), 0.5), ROWS)
    first, *_, last = (fast(ROWS) for _ in range(40))
    torch.testing.assert_close(last, first + 1)


def decoder(name):
    import transformers as hf

    small = {"vocab_size": 40, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    both = {"d_model": 16, "decoder_start_token_id": 1} | small
    for side in ("encoder", "decoder"):
        both |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 16}
    tokens = {"input_ids": torch.randint(3, 40, (2, 5))}
    answer = {"decoder_input_ids": torch.randint(3, 40, (2, 3))}
    match name:
        case "gpt2":
            return hf.GPT2LMHeadModel(
                hf.GPT2Config(n_embd=16, n_layer=1, n_head=2, **small)
            ), tokens
        case "llama":
            sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
            return hf.LlamaForCausalLM(
                hf.LlamaConfig(num_hidden_layers=1, **sizes, **small)
            ), tokens
        case "t5":
            config = hf.T5Config(
                d_model=16,
                d_kv=8,
                d_ff=16,
                num_layers=1,
                num_heads=2,
                decoder_start_token_id=0,
                **small,
            )
            return hf.T5ForConditionalGeneration(config), tokens | answer
        case "bart":
            return hf.BartForConditionalGeneration(hf.BartConfig(**both)), tokens | answer
    config = hf.WhisperConfig(
        num_mel_bins=4, max_source_positions=6, begin_suppress_tokens=None, **both
    )
    return hf.WhisperForConditionalGeneration(config), {
        "input_features": torch.randn(2, 4, 12)
    } | answer


@pytest.mark.parametrize("name", [*map(drill, ["gpt2", "llama", "t5", "bart", "whisper"])])
def test_every_layer_of_a_decoder_runs_on_the_kernels_and_it_generates(name):
    model, batch = decoder(name)
    fast = on_kernels(sparse(model, 0.5), batch)
    assert set(places(fast).values()) == {"float kernel"}
    with torch.no_grad():
        torch.testing.assert_close(
            fast(**batch).logits, model(**batch).logits, rtol=1e-4, atol=1e-4
        )
    prompt = {key: value for key, value in batch.items() if key != "decoder_input_ids"}
    for call in fast._layers.values():
        call.seconds = torch.inf
    assert torch.equal(*(one.generate(**prompt, max_new_tokens=6) for one in (fast, model)))
    assert all(call.seconds < torch.inf for call in fast._layers.values())


@pytest.mark.parametrize("kind", [Small, Branching])
def test_timms_linear_layer_runs_on_the_kernels(kind):
    from timm.layers import Linear

    model = kind()
    model.head = Linear(12, 3)
    assert places(on_kernels(sparse(model, 0.5), ROWS))["head"] == "float kernel"


@pytest.mark.parametrize("kind", [Small, Branching])
def test_saturation_is_counted_said_and_made_good(kind, caplog):
    model, batches = sparse(kind(), 0.5), [(torch.randn(40, 6), torch.zeros(40))] * 2
    fast = on_kernels(model, ROWS, calibration=batches)
    assert set(places(fast).values()) == {"int16 kernel"}
    assert_agrees(fast, model, ROWS, tolerance=3e-3)
    assert fast.n_saturated == 0
    assert_agrees(fast, model, 1000 * ROWS, tolerance=1e-3)
    assert fast.n_saturated and "beyond the calibration" in caplog.text


@pytest.mark.parametrize(
    ("calibration", "cause"),
    [
        ([], "no samples"),
        (3, "batches of inputs"),
        (list(ROWS), "it needs torch.float32 with 2 axes"),
        ([{"rows": ROWS}], "has rows"),
        (ROWS / 0, "NaN or infinity"),
    ],
)
def test_unfit_calibration_is_explained(calibration, cause):
    with pytest.raises(prunelab.InputError, match=cause):
        on_kernels(Small(), ROWS, calibration=calibration)


def test_a_model_that_16_bits_would_ruin_stays_in_float(caplog):
    model = nn.Sequential(nn.Linear(6, 1, bias=False))
    model[0].weight.data = torch.tensor([[1.0, -1] * 3])
    rows = 1e5 + torch.randn(50, 6)
    assert places(on_kernels(model, ROWS, calibration=rows)) == {"0": "float kernel"}
    assert "too coarse" in caplog.text


def quiet_features():
    usual = torch.randn(256, 20)
    return nn.Linear(20, 8), usual * (torch.arange(20) < 8), usual[:4]


def unseen_categories():
    return nn.Linear(1000, 8), torch.eye(1000)[:256], torch.eye(1000)[-50:]


def faint_input():
    return nn.Linear(64, 8, bias=False), torch.randn(256, 64), torch.randn(4, 64) / 255


def outlier_in_the_calibration():
    calibration = torch.randn(256, 64)
    calibration[-1] *= 1000
    return nn.Linear(64, 8), calibration, torch.randn(50, 64)


def limit_beyond_the_range():
    model, rows = nn.Sequential(nn.Linear(6, 8), nn.Hardtanh(0.1, 50)), torch.randn(256, 6)
    for parameter in model.parameters():
        parameter.data[1:] *= 0.002
    return model, rows, rows


@pytest.mark.parametrize(
    "case",
    [
        quiet_features,
        unseen_categories,
        faint_input,
        outlier_in_the_calibration,
        limit_beyond_the_range,
    ],
)
def test_an_input_unlike_the_calibration_gets_the_models_output(case):
    model, calibration, rows = case()
    fast = on_kernels(nn.Sequential(model), calibration[:2], calibration=calibration)
    assert set(places(fast).values()) == {"int16 kernel"}
    fast.export("a.sparse.onnx")
    for one in (fast, prunelab.load("a.sparse.onnx")):
        assert_agrees(one, model, rows, tolerance=5e-3)


def test_a_loaded_file_counts_and_says_its_saturation(caplog):
    on_kernels(Small(), ROWS, calibration=ROWS).export("a.sparse.onnx")
    loaded = prunelab.load("a.sparse.onnx")
    loaded(ROWS)
    assert not loaded.n_saturated and "beyond the calibration" not in caplog.text
    for _ in range(2):
        loaded(1000 * ROWS)
    assert loaded.n_saturated == 2 and caplog.text.count("beyond the calibration") == 1


def test_threads_that_saturate_at_once_get_the_same_bits(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    on_kernels(Small(), ROWS, calibration=ROWS).export("a.sparse.onnx")
    batches = [scale * torch.rand(600, 6) for scale in (1, 1000) * 10]
    with ThreadPoolExecutor(3) as pool:
        at_once = list(pool.map(prunelab.load("a.sparse.onnx"), batches))
    assert all(map(torch.equal, at_once, map(prunelab.load("a.sparse.onnx"), batches)))
