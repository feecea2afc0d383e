"""Which channels go together, and what removing them does to a model."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torchvision.models.swin_transformer import SwinTransformer
from torchvision.ops import FrozenBatchNorm2d

import prunelab
from models.description import ModelDescription, build_model
from models.structure.channel_groups import N_TRIAL_SAMPLES, ChannelTracer, remove_channels
from models.structure.inputs import example_image
from models.structure.widths import layer_widths
from tests.support.drills import drill
from utilities.seeding import seeded

SHAPE = (3, 16, 16)


def channel_groups(model):
    return ChannelTracer(model, example_image(model, SHAPE, N_TRIAL_SAMPLES)).groups()


def build(arch):
    description = ModelDescription(
        arch=arch, input_shape=SHAPE, class_names=("a", "b", "c"), mean=(0,), std=(1,)
    )
    model = build_model(description).double()
    with seeded(1), torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = 1
                layer.weight.uniform_(0.5, 1.5)
                layer.bias.normal_()
        model(torch.randn(16, *SHAPE).double())
    return model.eval()


def test_zero_padded_shortcuts_make_rings_of_the_residual_stream():
    groups, whole = channel_groups(build("ResNet20"))
    stream = {g.name: g for g in groups if not g.name.endswith(".conv1")}
    assert (len(groups), whole) == (9 + 3, [])
    read_by_head = {
        name: next(m.positions.tolist() for m in group.members if m.layer == "linear")
        for name, group in stream.items()
    }
    assert read_by_head == {
        "conv1": [*range(24, 40)],
        "layer2.0.conv2": [*range(16, 24), *range(40, 48)],
        "layer3.0.conv2": [*range(16), *range(48, 64)],
    }


@pytest.mark.drill
def test_projection_shortcuts_let_the_trunk_go_too():
    groups, whole = channel_groups(build("ResNet18"))
    assert (len(groups), whole) == (8 + 4, [])


@pytest.mark.parametrize(
    "arch",
    ["Simple", "SimpleCNN", "ResNet20", drill("ResNet18"), drill("torchvision:mobilenet_v3_small")],
)
def test_removal_equals_masking(arch):
    assert_removal_equals_silencing(build(arch))


def assert_removal_equals_silencing(model):
    """Unlike the masks of the trial, this silences outputs as they are produced."""
    with seeded(2):
        images = torch.randn(3, *SHAPE).double()
        groups = channel_groups(model)[0]
        removal = [(g, g.balanced(torch.randperm(g.width))[: g.width // 2]) for g in groups]
    narrowed, whole_logits = copy.deepcopy(model), model(images)
    remove_channels(narrowed, removal)
    for group, channels in removal:
        for member in (member for member in group.members if member.side == 1):
            layer = model.get_submodule(member.layer)
            axis = -1 if isinstance(layer, nn.Linear) else 1
            gone = member.positions[torch.isin(member.channels, channels)]
            layer.register_forward_hook(
                lambda _layer, _inputs, output, at=(axis, gone): output.index_fill(*at, 0)
            )
    torch.testing.assert_close(narrowed(images), model(images))
    assert not torch.allclose(narrowed(images), whole_logits, atol=1e-3)
    return narrowed


class Tangled(nn.Module):
    """Groups, a split with a join, a gate, and transposed convolutions."""

    def __init__(self):
        super().__init__()
        self.stem, self.grouped = nn.Conv2d(3, 16, 1), nn.Conv2d(16, 32, 3, groups=4)
        self.wide, self.inner = nn.Conv2d(32, 32, 1), nn.Conv2d(16, 8, 1)
        self.up, self.gated = nn.ConvTranspose2d(40, 16, 2, 2, groups=2), nn.Conv2d(16, 24, 1)
        self.joined, self.head = nn.Conv2d(40, 40, 1), nn.Linear(12, 3)

    def forward(self, x):
        left, right = self.wide(self.grouped(self.stem(x).relu()).relu()).chunk(2, 1)
        x = self.joined(torch.cat([left, right, self.inner(right)], 1).relu())
        return self.head(nn.functional.glu(self.gated(self.up(x).relu()), 1).mean((2, 3)))


def test_groups_splits_gates_and_transposed_convolutions_are_narrowed():
    narrowed = assert_removal_equals_silencing(Tangled().double())
    assert layer_widths(narrowed) == {
        "stem": (3, 8),
        "grouped": (8, 16),
        "wide": (16, 16),
        "inner": (8, 4),
        "joined": (20, 20),
        "up": (20, 8),
        "gated": (8, 12),
        "head": (6, 3),
    }


@pytest.mark.parametrize("method", ["magnitude", "alps"])
def test_such_a_model_is_pruned_to_its_target_and_loads_back(method):
    images = torch.randn(24, *SHAPE)
    settings = {"pattern": "channel", "target_flops": 0.4, "channel_multiple": 2, "method": method}
    result = prunelab.prune(Tangled(), images, strategy="OneShot", **settings)
    assert 0.33 < result.metrics["final"]["flops_share"] <= 0.4
    loaded = prunelab.load(result.model.state_dict(), model=Tangled())
    assert loaded(images).equal(result.model(images))


def test_a_narrowed_stream_loads_from_bare_weights():
    narrowed, images = assert_removal_equals_silencing(build("ResNet20")), torch.randn(2, *SHAPE)
    loaded = prunelab.load(narrowed.state_dict(), model=build("ResNet20"))
    assert loaded.linear.in_features == 32
    assert loaded(images.double()).equal(narrowed(images.double()))


def transformer(kind):
    import timm
    import transformers

    if kind == "timm":
        return timm.create_model("test_vit", img_size=16, patch_size=4, depth=1, num_heads=4)
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 9}
    sizes |= {"intermediate_size": 64, "hidden_dim": 64, "use_cache": False, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **sizes, bos_token_id=1, eos_token_id=1)
    return transformers.AutoModelForSequenceClassification.from_config(config)


@pytest.mark.drill
@pytest.mark.parametrize("kind", ["timm", "bert", "distilbert", "gpt2", "llama"])
def test_transformers_lose_heads_and_neurons_and_load_back(kind):
    model = transformer(kind).eval()
    inputs = torch.randn(8, *SHAPE) if kind == "timm" else torch.randint(1, 9, (8, 5))
    settings = {"pattern": "channel", "allocation": "uniform", "method": "magnitude"}
    result = prunelab.prune(model, [inputs], strategy="OneShot", **settings)
    before, after = layer_widths(model), layer_widths(narrowed := result.model.eval())
    narrower = [name for name in before if after[name][1] < before[name][1]]
    assert any("att" in name for name in narrower)
    assert any(part in name for name in narrower for part in ("mlp", "ffn", "intermediate"))
    loaded = prunelab.load(narrowed.state_dict(), model=transformer(kind))
    assert loaded(inputs)[0].equal(narrowed(inputs)[0])


@pytest.mark.drill
def test_removing_heads_equals_silencing_them():
    narrowed = assert_removal_equals_silencing(transformer("timm").double().eval())
    assert narrowed.blocks[0].attn.num_heads == 2


def test_each_layer_that_stays_whole_is_named_with_its_cause(caplog):
    class Awkward(nn.Module):
        def __init__(self):
            super().__init__()
            self.normed, self.norm = nn.Conv2d(3, 12, 1), nn.GroupNorm(1, 12)
            self.left, self.right = nn.Conv2d(12, 16, 1), nn.Conv2d(12, 16, 1)
            self.scale, self.viewed = nn.Parameter(torch.ones(16, 1, 1)), nn.Conv2d(16, 4, 1)
            self.hidden, self.head = nn.Linear(1024, 64), nn.Linear(64, 3)

        def forward(self, x):
            x = self.norm(self.normed(x))
            x = self.viewed(self.scale * (self.left(x) + self.right(x)))
            return self.head(self.hidden(x.reshape(-1, 1024)).relu())

    caplog.set_level("INFO", "prunelab")
    settings = {"pattern": "channel", "target_flops": 0.9, "method": "magnitude"}
    prunelab.prune(Awkward(), torch.randn(4, *SHAPE), strategy="OneShot", verbose=False, **settings)
    assert [line for line in caplog.messages if "stay whole:" in line] == [
        "The channels of normed have to stay whole: they pass through group_norm.",
        "The channels of left, right have to stay whole: they meet a tensor of a fixed width.",
        "The channels of viewed have to stay whole: the model's code fixes their number, as in a "
        "reshape to a given size.",
    ]


def test_attention_that_never_calls_its_layers_leaves_the_mlps():
    model = SwinTransformer([2, 2], 8, [2, 1], [2, 2], [4, 4], num_classes=3)
    names = [group.name for group in channel_groups(model)[0]]
    assert names == ["features.1.0.mlp.0", "features.1.1.mlp.0", "features.3.0.mlp.0"]


def halved(width, **settings):
    model = nn.Sequential(nn.Linear(4, width), nn.Linear(width, width), nn.Linear(width, 2))
    settings |= {"pattern": "channel", "n_epochs_per_phase": 0, "verbose": False}
    return prunelab.prune(model, torch.randn(8, 4), **{"target_flops": 0.5} | settings)


def test_a_model_as_narrow_as_the_multiple_is_told_of_the_flag():
    with pytest.raises(prunelab.InputError, match=r"no channels.*channel_multiple.*is 8"):
        halved(8)


def test_a_cost_far_below_the_target_is_explained(caplog):
    caplog.set_level("INFO", "prunelab")
    halved(16, channel_multiple=1)
    assert "well below" not in caplog.text
    halved(16)  # 4 x 8 + 8 x 8 + 8 x 2 = 112 of 352, since a single step leaves 192 or more
    assert "32% of the FLOPs remain, well below target_flops=0.5" in caplog.text


def test_a_grouped_convolution_never_turns_depthwise_and_loads_back():
    def grouped():
        layers = nn.Conv2d(3, 32, 1), nn.Conv2d(32, 32, 3, groups=4), nn.Conv2d(32, 2, 1)
        return nn.Sequential(*layers)

    settings = {"pattern": "channel", "channel_multiple": 1, "n_phases": 3, "recipe": "paper"}
    images = torch.randn(4, *SHAPE)
    with pytest.raises(prunelab.InputError, match="out of reach"):
        prunelab.prune(grouped(), images, target_flops=0.05, n_epochs_per_phase=0, **settings)
    result = prunelab.prune(grouped(), images, target_flops=0.08, n_epochs_per_phase=0, **settings)
    loaded = prunelab.load(result.model.state_dict(), model=grouped())
    assert (loaded[1].in_channels, loaded[1].out_channels, loaded[1].groups) == (8, 8, 4)


def test_a_narrower_mlp_leaves_the_heads_beside_it_and_a_reshape_in_place_is_followed():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.num_heads, self.qkv = 4, nn.Conv2d(3, 24, 16)
            self.fc1, self.fc2 = nn.Linear(24, 16), nn.Linear(16, 2)

        def forward(self, x):
            x = self.qkv(x).squeeze_(-1).squeeze_(-1)
            return self.fc2(self.fc1(torch.cat([x], 1)))

    groups = channel_groups(model := Block())[0]
    assert [group.name for group in groups] == ["qkv", "fc1"]
    remove_channels(model, [(groups[1], torch.arange(8))])
    assert model.num_heads == 4


class Scaled(nn.Module):
    """A frozen BatchNorm as detection libraries write it, with no base class and no width."""

    def __init__(self, width):
        super().__init__()
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.ones(width))

    def forward(self, maps):
        scale = (self.weight * self.running_var.rsqrt()).reshape(1, -1, 1, 1)
        return (maps - self.running_mean.reshape(1, -1, 1, 1)) * scale + self.bias[:, None, None]


NORMS = {
    "instance": nn.InstanceNorm2d,
    "affine instance": partial(nn.InstanceNorm2d, affine=True, track_running_stats=True),
    "frozen": FrozenBatchNorm2d,
    "own frozen": Scaled,
    "group": partial(nn.GroupNorm, 8),
}


@pytest.mark.filterwarnings("ignore:input's size at dim=1")  # bare weights do not show its width
@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_channels_go_through_a_norm_that_keeps_them_apart(norm):
    def build():
        return nn.Sequential(nn.Conv2d(3, 32, 3), norm(32), nn.ReLU(), nn.Conv2d(32, 4, 3)).eval()

    model, images = build(), torch.randn(16, 3, 8, 8)
    for tensor in model[1].state_dict().values():
        tensor.copy_(0.5 + torch.rand(tensor.shape))
    settings = {"pattern": "channel", "target_flops": 0.5, "n_epochs_per_phase": 0}
    result = prunelab.prune(
        model, (images, torch.randint(4, (16, 4, 4))), recipe="paper", **settings
    )
    is_kept = torch.isin(model[0].bias, result.model[0].bias)
    model[3].weight.data[:, ~is_kept] = 0
    assert is_kept.sum() == 16
    torch.testing.assert_close(result.model(images), model(images))
    result.export("small.safetensors")
    torch.save(result.model.state_dict(), "bare.pt")
    for file in ("small.safetensors", "bare.pt"):
        loaded = prunelab.load(file, model=build())
        torch.testing.assert_close(loaded(images), model(images))
