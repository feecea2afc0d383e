"""`--remove_branches`: which branches a model has, what their removal leaves, and the refit."""

import copy
import pickle
import subprocess
import sys
from collections import Counter
from pathlib import Path

import onnx
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import prunelab
from models.families import ResNet
from models.structure.branches import find_branches
from models.structure.widths import Emptied, empty, stored_widths
from tests.support import text_models
from tests.support.cli import interrupted
from tests.support.drills import drill
from tests.support.hugging_face import N_WORDS, padded_text
from utilities.calls import Arguments, as_arguments
from utilities.nesting import tensors_in
from utilities.seeding import generator_for, seeded

SIZES = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2}
TEXT = SIZES | {"vocab_size": N_WORDS, "initializer_range": 0.2}
MLP = {"intermediate_size": 64}
HUGGING_FACE = {
    "BertForSequenceClassification": TEXT | MLP,
    "DistilBertModel": TEXT | {"hidden_dim": 64},
    "GPT2LMHeadModel": TEXT | {"bos_token_id": 1, "eos_token_id": None},
    "LlamaForCausalLM": TEXT | MLP | {"num_key_value_heads": 2},
    "ViTForImageClassification": SIZES | MLP | {"image_size": 8, "patch_size": 4},
}
WHISPER = {"d_model": 32, "num_mel_bins": 4, "max_source_positions": 5, "decoder_layers": 0} | {
    "encoder_layers": 2,
    "encoder_attention_heads": 4,
    "encoder_ffn_dim": 64,
}
TRANSFORMERS = [*HUGGING_FACE, "timm", "whisper"]


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=generator_for(seed))


def texts(filler=0):
    batches = [padded_text(seed, filler) for seed in range(4)]
    return [{key: batch[key] for key in ("input_ids", "attention_mask")} for batch in batches]


def build(name):
    """Return a tiny model with random weights, and batches for it."""
    import timm
    import transformers

    images = list(noise(4, 16, 3, 8, 8))
    with seeded(0):
        if name == "resnet":
            return ResNet((3, 8, 8), 10, depth=2).eval(), images
        if name == "timm":
            sizes = {"embed_dim": 32, "depth": 2, "num_heads": 4, "init_values": 0.5}
            return timm.models.VisionTransformer(8, 4, num_classes=5, **sizes).eval(), images
        if name == "whisper":
            whisper = transformers.WhisperModel(transformers.WhisperConfig(**WHISPER))
            return whisper.encoder.eval(), list(noise(4, 16, 4, 10))
        kind = getattr(transformers, name)
        model = kind(kind.config_class(**HUGGING_FACE[name])).eval()
    return model, images if "ViT" in name else texts()


def narrowed(model, batches, target=0.25, **options):
    options = {"strategy": "OneShot", "pattern": "channel", "verbose": False} | options
    return prunelab.prune(model, batches, target_flops=target, remove_branches=True, **options)


@torch.no_grad()
def answer(model, batch):
    return tensors_in(as_arguments(batch)(model))[0]


def emptied(model):
    return [name for name, module in model.named_modules() if isinstance(module, Emptied)]


def multiply_adds(model, batch):
    with FlopCounterMode(display=False) as counter:
        answer(model, batch)
    counts = counter.get_flop_counts()["Global"]
    return sum(count for op, count in counts.items() if "bmm" not in str(op)) // 2


@pytest.mark.parametrize("name", TRANSFORMERS)
def test_an_emptied_branch_gives_what_its_bias_alone_would(name):
    model, (batch, *_) = build(name)
    branches = list(find_branches(model, as_arguments(batch)).values())
    assert len(branches) == 4
    for branch in branches:
        without, silent = copy.deepcopy(model), copy.deepcopy(model)
        empty(without, branch.emptied_widths(without))
        nn.init.zeros_(silent.get_submodule(branch.last).weight)
        torch.testing.assert_close(answer(without, batch), answer(silent, batch))
        assert len(emptied(without)) >= 2


def test_a_resnet_can_lose_the_blocks_that_keep_their_shape():
    model, (batch, *_) = build("resnet")
    branches = find_branches(model, as_arguments(batch))
    assert [b.block for b in branches.values()] == ["layer1.0", "layer1.1", "layer2.1", "layer3.1"]
    without = copy.deepcopy(model)
    empty(without, branches["layer2.1.conv2"].emptied_widths(without))
    del model.layer2[1]
    assert torch.equal(answer(without, batch), answer(model, batch))


class Residual(nn.Module):
    def __init__(self, has_side_output=False):
        super().__init__()
        self.ups = nn.ModuleList(nn.Linear(8, 32) for _ in range(2))
        self.downs = nn.ModuleList(nn.Linear(32, 8) for _ in range(2))
        self.has_side_output = has_side_output

    def forward(self, x):
        for up, down in zip(self.ups, self.downs, strict=True):
            hidden = up(x).relu()
            x = x + down(hidden)
        return (x, hidden) if self.has_side_output else x


def test_a_layer_that_something_else_reads_is_no_part_of_a_branch():
    branches = find_branches(Residual(has_side_output=True), Arguments((noise(4, 8),)))
    assert [b.layers for b in branches.values()] == [("downs.0", "ups.0"), ("downs.1",)]


def test_the_next_branch_makes_up_for_one_that_is_gone():
    with seeded(0), torch.no_grad():
        model = Residual()
        # Both branches have the same units, and the first adds too little to change the second's.
        model.ups[1].load_state_dict(model.ups[0].state_dict())
        model.downs[0].weight *= 0.1
        model.downs[0].bias.zero_()
    small = narrowed(model, noise(512, 8), target=0.5).model
    assert emptied(small) == ["ups.0", "downs.0"]
    unseen = noise(256, 8, seed=1)
    wanted, found = answer(model, unseen), answer(small, unseen)
    nn.init.zeros_(model.downs[0].weight)
    assert (found - wanted).norm() < 0.4 * (answer(model, unseen) - wanted).norm()


class Reading(nn.Module):
    """The output reads only the token that has the largest first feature."""

    def __init__(self):
        super().__init__()
        self.blocks = Residual()

    def forward(self, x):
        return self.blocks(x)[torch.arange(len(x)), x[..., 0].argmax(1)]


def test_the_fit_serves_the_tokens_that_the_output_reads():
    with seeded(0):
        model = Reading()
    tokens, unseen = noise(512, 24, 8), noise(256, 24, 8, seed=1)
    for x in (tokens, unseen):
        x[torch.arange(len(x)), torch.arange(len(x)) % 24, :4] += 5
    for_one, for_all = narrowed(model, tokens).model, copy.deepcopy(model)
    for_all.blocks = narrowed(model.blocks, tokens).model
    errors = [(answer(m, unseen) - answer(model, unseen)).norm() for m in (for_one, for_all)]
    assert errors[0] < 0.8 * errors[1]


def test_what_the_padding_holds_changes_nothing():
    model, _ = build("DistilBertModel")
    one, other = (narrowed(model, texts(filler)).model.state_dict() for filler in (0, 7))
    torch.testing.assert_close(one, other)


@pytest.mark.parametrize("name", [*TRANSFORMERS, "resnet"])
def test_a_chain_of_steps_meets_each_target_and_reloads(name, tmp_path):
    model, batches = build(name)
    small, whole = model, multiply_adds(model, batches[0])
    for step in (1, 2, 3):
        result = narrowed(small, batches, target=0.55)
        small = result.model
        assert multiply_adds(small, batches[0]) <= 0.55**step * whole
    assert type(small) is type(model)
    assert emptied(small)
    result.export(path := tmp_path / "small.compact.safetensors", verbose=False)
    twins = [prunelab.load(source, model=model) for source in (path, small.state_dict())]
    for twin in (*twins, copy.deepcopy(small), pickle.loads(pickle.dumps(small))):
        assert stored_widths(twin) == stored_widths(small)
        assert torch.equal(answer(twin, batches[0]), answer(small, batches[0]))


def test_the_ranking_does_not_depend_on_the_batch_size():
    with seeded(0):
        model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
    single, whole = (narrowed(model, noise(64, 8), 0.5, batch_size=n).model for n in (1, 32))
    assert torch.equal(single[0].weight, whole[0].weight)
    assert all(parameter.requires_grad for parameter in single.parameters())


def test_the_reported_error_is_against_the_source():
    with seeded(0):
        model, inputs = Residual(), noise(64, 8)
    result, wanted = narrowed(model, inputs, 0.6), answer(model, inputs)
    share = (answer(result.model, inputs) - wanted).square().mean() / wanted.var(correction=0)
    assert result.metrics["one_shot"]["output_error"] == pytest.approx(float(share), rel=1e-3)


def with_a_folder(name):
    if name != "ResNetForImageClassification":
        return build(name)
    import transformers

    sizes = {"embedding_size": 16, "hidden_sizes": [16], "depths": [4], "layer_type": "basic"}
    with seeded(0):
        model = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))
    return model.eval(), list(noise(4, 16, 3, 8, 8))


@pytest.mark.parametrize("name", [*HUGGING_FACE, "ResNetForImageClassification"])
def test_a_narrowed_model_loads_from_its_folder(name, capfd):
    model, batches = with_a_folder(name)
    small = narrowed(model, batches, target=0.3).model
    assert emptied(small)
    small.save_pretrained("whole")
    small.save_pretrained("shards", max_shard_size="5KB")
    capfd.readouterr()
    for twin in (prunelab.load("whole"), prunelab.load("shards"), prunelab.load("whole", model)):
        assert (type(twin), stored_widths(twin)) == (type(model), stored_widths(small))
        assert torch.equal(answer(twin, batches[0]), answer(small, batches[0]))
        assert len(list(twin.parameters())) == len(list(small.parameters()))  # ties hold
    assert capfd.readouterr().err == ""


def narrowed_embedder():
    sentences = text_models.texts(64)
    small = narrowed(text_models.embedder(), sentences, target=0.3).model
    assert emptied(small)
    small.save_pretrained("small_embedder", create_model_card=False)
    return small, sentences


def test_a_narrowed_sentence_transformer_loads_from_its_folder():
    small, sentences = narrowed_embedder()
    for stock in (None, text_models.embedder()):
        twin = prunelab.load("small_embedder", stock)
        assert (twin.encode(sentences) == small.encode(sentences)).all()


IN_A_NEW_PROCESS = """
import prunelab, torch
sentences, batch = torch.load("inputs.pt")
vectors = prunelab.load("small_embedder").encode(sentences, convert_to_tensor=True)
torch.save((vectors, prunelab.load("small_decoder")(**batch).logits), "outputs.pt")
"""


@pytest.mark.drill
def test_the_folders_are_all_that_a_new_process_needs():
    (embedder, sentences), (model, batches) = narrowed_embedder(), build("GPT2LMHeadModel")
    decoder = narrowed(model, batches).model
    decoder.save_pretrained("small_decoder")
    torch.save((sentences, batches[0]), "inputs.pt")
    subprocess.run([sys.executable, "-c", IN_A_NEW_PROCESS], check=True)
    expected = embedder.encode(sentences, convert_to_tensor=True), answer(decoder, batches[0])
    torch.testing.assert_close(torch.load("outputs.pt"), expected)


def test_a_folder_that_does_not_fit_is_refused():
    def refuses(message, **options):
        with pytest.raises(prunelab.InputError, match=message):
            prunelab.load("saved", **options)

    text_models.bert().save_pretrained("saved")
    refuses("Residual is none", model=Residual())
    refuses("Leave arch out", arch="own.py:build")
    file, config = Path("saved/model.safetensors"), Path("saved/config.json")
    weights = safetensors.torch.load(file.read_bytes())
    safetensors.torch.save_file(weights | {"classifier.weight": torch.zeros(2, 33)}, file)
    refuses("wrong shape: classifier.weight")
    del weights["classifier.bias"]
    safetensors.torch.save_file(weights, file)
    refuses("missing .*: classifier.bias")
    file.write_bytes(b"damaged")
    refuses("cannot be loaded")
    config.write_text(config.read_text().replace("BertForSequenceClassification", "pipeline"))
    refuses("never chooses code")


def test_a_last_head_can_go_too():
    model, batches = build("DistilBertModel")
    config = copy.deepcopy(model.config)
    config.n_heads = 1
    small = narrowed(type(model)(config).eval(), batches, target=0.1).model
    assert sum(name.endswith("out_lin") for name in emptied(small)) == 2


@pytest.mark.parametrize("options", [{"layer_floor": 0.1}, {"exclude": "*.out_lin,*.lin2"}])
def test_a_floor_or_an_exclusion_keeps_the_branch(options):
    assert not emptied(narrowed(*build("DistilBertModel"), target=0.3, **options).model)


def test_the_zeros_of_a_sparse_source_stay():
    with seeded(0):
        model, inputs = Residual(), noise(256, 8)
    sparse = prunelab.prune(model, inputs, strategy="OneShot", goal_sparsity=0.5, verbose=False)
    small = narrowed(sparse.model, inputs, target=0.9).model
    whole = [n for n, layer in enumerate(small.downs) if layer.in_features == 32]
    assert whole
    for number in whole:
        assert torch.equal(small.downs[number].weight == 0, sparse.model.downs[number].weight == 0)


def test_gpt2_generates_with_a_cache_though_its_first_attention_is_gone():
    model, (batch, *_) = build("GPT2LMHeadModel")
    first = find_branches(model, as_arguments(batch))["transformer.h.0.attn.c_proj"]
    empty(model, first.emptied_widths(model))
    small, prompt = narrowed(model, texts(), target=0.7).model, batch["input_ids"][:1, :3]
    options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    cached, plain = (small.generate(prompt, use_cache=use, **options) for use in (True, False))
    torch.testing.assert_close(cached.logits, plain.logits)


@pytest.mark.parametrize("name", ["BertForSequenceClassification", drill("timm"), drill("resnet")])
def test_removed_branches_are_not_in_the_onnx_graph(name, tmp_path):
    result = narrowed(*build(name), target=0.15)
    result.export(path := tmp_path / "small.onnx", verbose=False)
    operators = Counter(node.op_type for node in onnx.load(path).graph.node)
    layers = {
        n: type(m) for n, m in result.model.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)
    }
    n_attentions = sum(n.endswith(("query", "qkv")) for n in layers)
    assert n_attentions < 2
    assert operators["Softmax"] == n_attentions
    n_products = operators["MatMul"] + operators["Gemm"] + operators["Conv"]
    assert n_products == len(layers) + 2 * n_attentions


def test_imp_trains_what_is_left_in_several_phases():
    model, batches = build("BertForSequenceClassification")
    labelled = [batch | {"labels": batch["input_ids"][:, 0] % 2} for batch in batches]
    options = {"strategy": "IMP", "n_phases": 2, "retrain_schedule_init": 1e-3}
    untrained, trained = (
        narrowed(model, labelled, 0.15, n_epochs_per_phase=n, **options) for n in (0, 1)
    )
    assert emptied(trained.model)
    assert trained.metrics["final"]["flops_share"] <= 0.15
    assert not torch.equal(trained.model.classifier.weight, untrained.model.classifier.weight)


TINY = "--dataset digits --limit_train 48 --batch_size 16 --limit_test 20 --n_epochs 1"
COMMAND = f"{TINY} --arch ResNet20 --pattern channel --remove_branches"


@pytest.mark.parametrize(
    "flags", ["--strategy OneShot", drill("--strategy IMP --n_phases 2 --n_epochs_per_phase 1")]
)
def test_a_run_resumes_exactly_and_feeds_the_next(cli, flags):
    command = f"{COMMAND} {flags} --target_flops 0.4"
    unbroken = cli.json(f"{command} --out_dir unbroken")
    while interrupted(cli, command, step=5):
        pass
    first = cli.json(command)
    assert first["weights_sha256"] == unbroken["weights_sha256"]
    second = cli.json(f"{COMMAND} {flags} --target_flops 0.1 --checkpoint {first['run_dir']}")
    assert second["final"]["flops_share"] <= 0.1
    before, after = (emptied(prunelab.load(run["run_dir"])) for run in (first, second))
    assert set(before) < set(after)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"pattern": "block4"}, "has no effect without"), ({"method": "wanda"}, "its own ranking")],
)
def test_settings_that_clash_are_refused(options, message):
    options = {"strategy": "OneShot", "pattern": "channel", "remove_branches": True} | options
    with pytest.raises(prunelab.InputError, match=message):
        prunelab.prune(Residual(), noise(64, 8), **options)
