"""OFB through the command line."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from runners.commands.run import build_parser
from runners.loop.update import Updater
from runners.resolve.jobs import resolve_job
from strategies.vit_search.search import WidthSearch
from tests.support import ROOT
from tests.support.cli import interrupted, snapshots, without_timings

DATA = "--dataset digits --limit_train 160 --limit_test 40 --n_epochs 2"
SMALL = f"{DATA} --strategy OFB --search_epochs 4 --finetune_epochs 1"  # five steps an epoch


def watching(monkeypatch, look):
    """What `look` finds in the search after each of its steps' updates."""
    seen, original = [], WidthSearch.after_step

    def after_step(search, step):
        seen.append(look(search))
        original(search, step)

    monkeypatch.setattr(WidthSearch, "after_step", after_step)
    return seen


@pytest.mark.usefixtures("export_without_source")
@pytest.mark.drill
def test_the_result_is_an_ordinary_run(cli):
    result = cli.json(f"{SMALL} --target_flops 0.3")
    final, search, run = result["final"], result["search"], result["run_dir"]
    assert search["flops"] == final["baseline_inference_flops"] + final["attention_flops"]
    assert 0.25 <= final["flops_share"] == search["flops"] / search["dense_flops"] <= 0.3
    assert cli.json(f"{DATA} --arch ViTDigits")["reused"]
    assert without_timings(cli.json(f"evaluate --checkpoint {run}")["final"]) == without_timings(
        final
    )

    pruned = cli.json(f"--strategy IMP --checkpoint {run} --goal_sparsity 0.5")
    assert pruned["final"]["n_zero_weights"] == round(final["n_prunable_weights"] / 2)
    quantized = cli.json(f"--strategy PTQ --checkpoint {pruned['run_dir']} --pipeline calibrate")
    assert quantized["final"]["flops_share"] == final["flops_share"]
    assert quantized["final"]["test"]["loss"] == pytest.approx(
        pruned["final"]["test"]["loss"], rel=0.05
    )
    cli.json(f"export {quantized['run_dir']} --format compact --no_latency")
    cli.json(f"export {run} --output small.onnx --no_latency")
    measured = cli.json("evaluate --checkpoint small.onnx --limit_test 40")["final"]
    assert measured["test"]["loss"] == pytest.approx(final["test"]["loss"], rel=1e-4)

    again = cli.json(f"--strategy OFB --checkpoint {pruned['run_dir']} --target_flops 0.2")
    assert 0.15 <= again["final"]["flops_share"] <= 0.2
    masks = load_file(Path(again["run_dir"], "masks.safetensors"))
    assert sum(int((~mask).sum()) for mask in masks.values()) == again["final"]["n_zero_weights"]
    assert again["final"]["modular_sparsity"] > 0.3
    assert (
        cli.json(f"evaluate --checkpoint {again['run_dir']}")["weights_sha256"]
        == again["weights_sha256"]
    )


@pytest.mark.parametrize(
    "flags", ["OFB", "OFB --arch timm:test_vit3", "IMP --arch ViTDigits", "PTQ --arch ViTDigits"]
)
def test_a_runs_config_names_the_same_source(flags):
    job = resolve_job(build_parser().read(f"{DATA} --strategy {flags}".split())[1])
    assert resolve_job(job.config()) == job


@pytest.mark.parametrize("target", [0.15, 0.97])
def test_a_search_of_one_batch_ends_within_its_budget(cli, target):
    command = f"{DATA} --strategy OFB --batch_size 160 --search_epochs 1 --finetune_epochs 0"
    result = cli.json(f"{command} --target_flops {target} --search_warmup 0")
    assert result["training"]["n_steps"] == 1
    assert target - 0.05 <= result["final"]["flops_share"] <= target


@pytest.mark.drill
def test_the_schedules_and_the_three_optimizers(cli, monkeypatch):
    def look(search):
        groups = search.optimizer.param_groups
        rates = {group["part"]: group["lr"] for group in groups if group["rate_multiplier"] == 1}
        return search.supernet.blend, search.supernet.n_hidden, rates, groups

    seen = watching(monkeypatch, look)
    result = cli.json(
        f"{SMALL} --arch ViTFashion --search_warmup 0.5 --search_logit_decay 0.3 "
        "--search_logit_learning_rate '(Constant, 1e-3)' --search_decoder_decay 0.2 "
        "--search_decoder_learning_rate '(Linear, 0.02)'"
    )
    blends, n_hidden, rates, groups = zip(*seen, strict=True)
    assert [blends[n] for n in (0, 5, 10, 15)] == pytest.approx([0.99, 0.545, 0.1, 0.1])
    assert [n_hidden[n] for n in (0, 5, 10, 15, 16, 19)] == [1, 3, 4, 4, 0, 0]
    assert rates[0] == pytest.approx(dict.fromkeys(("weights", "logits", "decoder"), 1e-6))
    assert rates[15] == pytest.approx({"weights": 2.55e-4, "logits": 1e-3, "decoder": 0.01})
    assert {(g["part"], g["betas"][0], g["weight_decay"]) for g in groups[0]} == {
        *(("weights", 0.9, 0), ("weights", 0.9, 0.05), ("logits", 0.5, 0.3)),
        *(("decoder", 0.9, 0), ("decoder", 0.9, 0.2)),
    }
    assert (result["search"]["n_steps"], result["search"]["n_forced_dimensions"]) == (16, 9)
    epochs = [line for line in snapshots(result) if "search.finished" in line]
    assert [line["search.finished"] for line in epochs] == [False, False, False, True]
    assert all(line["search.reconstruction_loss"] > 0 for line in epochs)
    assert result["pruned"]["val"]["loss"] == epochs[-1]["val.loss"]


def test_a_kill_resets_the_logits_moments_and_each_part_is_clipped_alone(cli, monkeypatch):
    def look(search):
        norms = {}
        for group in search.optimizer.param_groups:
            squares = sum(
                float(p.grad.square().sum()) for p in group["params"] if p.grad is not None
            )
            norms[group["part"]] = norms.get(group["part"], 0) + squares
        dimension = search.supernet.dimensions["embedding"]
        age = search.optimizer.state.get(dimension.logits, {}).get("step", 0)
        return len(dimension.live), int(age), norms

    seen = watching(monkeypatch, look)
    cli.json(f"{SMALL} --clip_norm 1e-4")
    assert list(seen[0][2].values()) == pytest.approx([1e-8] * 3, rel=1e-2)
    pairs = [(old, new) for old, new in zip(seen, seen[1:], strict=False) if new[0] > 1]  # noqa: RUF007
    assert any(new[0] < old[0] for old, new in pairs)
    assert all(new[1] == (1 if new[0] < old[0] else old[1] + 1) for old, new in pairs)


def test_chunks_give_the_whole_batchs_update(cli, monkeypatch):
    seen = watching(
        monkeypatch,
        lambda s: [p.grad.clone() for p in s.supernet.parameters() if p.grad is not None],
    )
    source = cli.json(f"{DATA} --arch ViTDigits")["run_dir"]
    command = f"--strategy OFB --checkpoint {source} --search_epochs 1 --finetune_epochs 0"
    for flags in ("", "--chunk_size 16"):
        cli.json(f"{command} --search_masking 0 {flags}")
    torch.testing.assert_close(seen[0], seen[5], atol=1e-5, rtol=1e-4)


def test_a_frozen_backbone_and_mixing_only_after_the_search(cli, monkeypatch):
    seen = watching(
        monkeypatch, lambda s: {k: v.clone() for k, v in s.supernet.model.state_dict().items()}
    )
    mixed, original = [], Updater.update
    monkeypatch.setattr(
        Updater,
        "update",
        lambda u, batch, step: (mixed.append(bool(batch.mix)), original(u, batch, step))[1],
    )
    cli.json(f"{SMALL} --search_frozen_backbone --mixup 1")
    moved = {key for key in seen[0] if not torch.equal(seen[0][key], seen[-1][key])}
    assert moved == {
        key for key in seen[0] if any(word in key for word in ("norm", "token", "head"))
    }
    assert mixed[10:] == [False] * 20 + [True] * 5


@pytest.mark.drill
def test_it_resumes_exactly_with_the_loops_options(cli):
    command = f"{SMALL} --distill --drop_path 0.2 --ema_decay 0.9 --keep_best --precision bfloat16"
    command += " --finetune_layer_decay 0.8 --chunk_size 20 --duplicates 2 --adapt_grad_norm 3"
    unbroken = cli.json(f"{command} --out_dir unbroken")
    while interrupted(cli, command, step=8):
        pass
    resumed = cli.json(command)
    for key in unbroken.keys() - {"run_dir", "config", "reused"}:
        assert without_timings(resumed[key]) == without_timings(unbroken[key]), key
    assert without_timings(snapshots(resumed)) == without_timings(snapshots(unbroken))
    assert resumed["best"]["stage"] == "fine-tuning"
    assert resumed["ema"]["flops_share"] == resumed["final"]["flops_share"]


@pytest.mark.drill
def test_the_controls_and_the_report(cli):
    command = f"{DATA} --strategy OFB --target_flops 0.9 --finetune_epochs 0"
    sliced, new = (
        cli.json(f"{command} --narrowing {name}") for name in ("uniform", "uniform_scratch")
    )
    assert sliced["search"]["widths"] == new["search"]["widths"]
    assert 0.89 < sliced["final"]["flops_share"] <= 0.9
    biases = [
        load_file(Path(r["run_dir"], "model.safetensors"))["head.bias"] for r in (sliced, new)
    ]
    (source,) = Path("runs").glob("dense-*/model.safetensors")
    assert torch.equal(biases[0], load_file(source)["head.bias"]) and not biases[1].any()
    cli.json(command)
    assert "OFB (90% FLOPs, uniform)" in cli("report --output out").out
    assert all(Path(f"out/{name}.png").exists() for name in ("block_widths", "search_flops"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--target_flops 0.05", "the smallest subnet of ViTDigits has 0.1"),
        ("--search_dimensions heads", "out of reach"),
        ("--search_dimensions patches", "Unknown dimension"),
        ("--arch ResNet20", "only timm's VisionTransformer"),
        ("--arch own.py:normed", "because of blocks.0.attn.k_norm"),
        ("--arch own.py:pooled", "attn_pool (AttentionPoolLatent)"),
        ("--narrowing uniform", "Drop --search_epochs"),
        ("--search_masking [0.1,1]", "from 0 to below 1"),
        ("--search_window 4", "must be odd"),
        ("--compile", "widths change"),
    ],
)
def test_refusals_come_before_the_source_is_trained(cli, flags, message):
    Path("own.py").write_text(
        "from timm.models.vision_transformer import VisionTransformer as ViT\n"
        "def normed(): return ViT(8, 4, 1, 10, embed_dim=8, depth=1, num_heads=2, qk_norm=True)\n"
        "def pooled(): return ViT(8, 4, 1, 10, 'map', embed_dim=8, depth=1, num_heads=2)\n"
    )
    assert message in cli.refusal(f"{SMALL} {flags}")


@pytest.mark.skipif(not os.environ.get("PRUNELAB_TEST_HUB"), reason="PRUNELAB_TEST_HUB is not set")
@pytest.mark.drill
def test_a_pretrained_transformers_subnet_equals_its_masked_supernet(real_data):
    command = [
        ROOT / "experiments/search/search_pretrained.sh",
        "--data_dir",
        real_data / "imagenet-sample",
    ]
    command += ["--limit_train", "6", "--limit_test", "4", "--batch_size", "2"]
    environment = os.environ | {"PYTHON": sys.executable}
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "| 3 | 17,563,828,224 |" in process.stdout
