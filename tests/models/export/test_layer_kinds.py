"""Quantizing and exporting models with more than plain convolutions and linear layers."""

import runpy
import shutil
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from models.export.onnx_model import OnnxModel
from strategies.base import Strategy
from strategies.quantization import ptq
from tests.support import hard_to_quantize as networks
from tests.support.cli import interrupted
from tests.support.quantized import as_onnx, calibrated, float_model, images

pytestmark = [
    pytest.mark.usefixtures("export_without_source"),
    pytest.mark.filterwarnings("ignore:.*weight_norm. is deprecated"),
]

TINY = "--dataset digits --limit_train 40 --limit_test 20 --batch_size 20 --n_epochs 1"
PRUNE = f"{TINY} --strategy IMP --goal_sparsity 0.5 --n_epochs_per_phase 0"
PTQ = "--strategy PTQ --adaquant_steps 2 --tuning_steps 2 --bn_tuning_passes 1"
TUNE_WEIGHTS = "--tune weights --adaquant_weight_rate 0.01"


@pytest.fixture(autouse=True)
def _own_file():
    shutil.copy(networks.__file__, "own.py")


def default_session_logits(content, batch):
    session = onnxruntime.InferenceSession(content)
    return torch.from_numpy(session.run(None, {"images": batch.contiguous().numpy()})[0])


def assert_exports_score_alike(cli, result, *outputs):
    for output in outputs:
        cli.json(f"export {result['run_dir']} --output {output} --no_latency --force")
        arch = "" if output.endswith("onnx") else f"--arch {result['config']['arch']}"
        final = cli.json(f"evaluate --checkpoint {output} --limit_test 20 {arch}")["final"]
        assert final["test"]["loss"] == pytest.approx(result["final"]["test"]["loss"], rel=1e-3)
        assert final["n_zero_weights"] == result["final"]["n_zero_weights"]


@pytest.mark.parametrize(
    ("factory", "bits", "placement"),
    [
        (networks.FloatBetween, 8, "deploy"),
        (networks.Transposed, 2, "inputs"),
        (networks.Transposed, 8, "deploy"),
        (networks.OtherDimensions, 4, "deploy"),
        (networks.Sequence, 8, "deploy"),
    ],
)
@pytest.mark.drill
def test_a_default_session_rounds_nothing_that_the_simulation_keeps(factory, bits, placement):
    model, _ = calibrated(bits, placement, model=float_model(factory))
    content = as_onnx(model)
    onnx.checker.check_model(content, full_check=True)
    differences = (default_session_logits(content, images()) - model(images())).abs().amax(1)
    assert (differences < 1e-4).sum() >= 90  # of 96; a tie may round the other way


@pytest.mark.drill
def test_a_pruned_model_with_computed_weights_is_quantized_and_exported(cli):
    source = cli.json(f"{PRUNE} --arch own.py:normalised")
    assert_exports_score_alike(cli, source, "a.compact.safetensors")
    cli.json(f"export {source['run_dir']} --output a.pt --no_latency")
    pruned = runpy.run_path("own.py")["normalised"]().eval()
    pruned.load_state_dict(torch.load("a.pt"))
    pruned(images(1))  # a hook computes its weight in a pass

    result = cli.json(f"{PTQ} {TUNE_WEIGHTS} --checkpoint {source['run_dir']}")
    weights, masks = (
        load_file(Path(result["run_dir"], f"{name}.safetensors")) for name in ("model", "masks")
    )
    for name in "23457":
        kept = pruned.get_submodule(name).weight != 0
        assert torch.equal(masks[f"{name}.weight"], kept) and 0 < kept.sum() < kept.numel()
        assert not weights[f"{name}.weight"][~kept].any()
    reopened = cli.json(f"evaluate --checkpoint {result['run_dir']}")
    assert reopened["final"]["test"]["loss"] == result["final"]["test"]["loss"]
    assert_exports_score_alike(cli, result, "a.compact.safetensors")


@pytest.mark.drill
@pytest.mark.parametrize("name", ["normalised", "Sequence", "Transposed"])
def test_every_format_of_the_pruned_and_of_the_quantized_run(cli, name):
    source = cli.json(f"{PRUNE} --arch own.py:{name}")
    result = cli.json(f"{PTQ} {TUNE_WEIGHTS} --checkpoint {source['run_dir']}")
    for run in (source, result):
        assert_exports_score_alike(cli, run, "a.safetensors", "a.compact.safetensors", "a.onnx")


@pytest.mark.drill
def test_the_run_its_result_and_export_name_what_stays_in_float(cli):
    # The repair may leave out a quantizer too, which has no parameters to list.
    flags = "--strategy PTQ --pipeline calibrate --repair False --arch own.py:Sequence"
    result = cli.json(f"{TINY} {flags}")
    told, named = cli.last.err, result["quantization"]["left_in_float"]
    assert {"lstm.weight_hh_l0", "attention.out_proj", "places", "offsets", "norm"} <= set(named)
    large = {part["name"]: part["n_values"] for part in result["left_alone"]}
    assert large["lstm.weight_ih_l0"] == 4 * 12 * 8 and large.keys() == named.keys() - {"norm"}
    assert "of the parameters: places (it is an embedding" in told
    report = cli.json(f"export {result['run_dir']} --format compact --no_latency")
    assert report["left_in_float"] == named
    for text in (told, cli.last.err):
        notices = [line for line in text.splitlines() if line.startswith("In float, as")]
        for name, reason in named.items():
            assert any(reason in line and name in line.rpartition(": ")[2] for line in notices)


@pytest.mark.drill
def test_float_onnx_of_a_recurrent_model_that_takes_len():
    class Rows(nn.Module):
        def __init__(self):
            super().__init__()
            self.gru, self.head = nn.GRU(32, 4), nn.utils.weight_norm(nn.Linear(4, 10))

        def forward(self, x):
            return self.head(self.gru(x.reshape(len(x), 2, 32).transpose(0, 1))[1][0])

    model = float_model(Rows)
    model.gru.weight_hh_l0.detach()[:5] = 0
    model.head.weight_v.detach()[:, 0] = 0
    content = as_onnx(model)
    torch.testing.assert_close(default_session_logits(content, images(5)), model(images(5)))
    counts = OnnxModel(content).weight_counts()
    assert (counts["n_zero_weights"], counts["n_prunable_weights"]) == (30, 12 * 36 + 40)


def test_a_run_that_the_first_release_began_goes_on_by_its_rules(cli):
    command = f"{TINY} {PTQ} --arch own.py:Transposed"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ptq, "NEWEST_VERSION", 1)
        patch.setattr(ptq.PTQ, "state_dict", Strategy.state_dict)
        assert interrupted(cli, command, step=5)
    result = cli.json(command)
    assert "Going on with AdaQuant" in cli.last.err
    assert list(result["quantization"]["layers"]) == ["stem", "head"]
    reopened = cli.json(f"evaluate --checkpoint {result['run_dir']}")
    assert reopened["final"]["test"]["loss"] == result["final"]["test"]["loss"]
