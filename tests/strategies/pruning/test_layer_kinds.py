"""Recurrent, normalised and transposed weights under the pruning strategies."""

import json
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from models.structure import layers
from models.structure import layers as layers_module
from runners.earlier_runs import LAYER_TABLE, RELEASED_LAYERS
from runners.loop.monitor import WeightAverage
from strategies.base import Context
from strategies.pruning.masks import Masks
from strategies.pruning.patterns import make_pattern
from strategies.pruning.phases import Soup
from strategies.pruning.reweighted import Masked
from strategies.training.optimizers import mask_gradients
from tests.support import weight_layers
from tests.support.cli import interrupted
from tests.support.steps import settings_of
from tests.support.weight_layers import NORMS, Conv1D, Medley, used_weights

TINY = (
    "--dataset digits --limit_train 40 --limit_test 10 --batch_size 20 --n_epochs 2 "
    f"--learning_rate '(Linear, 0.05)' --arch {weight_layers.__file__}"
)
NORMED = [f"normed.{number}" for number in range(4)]


def medley_weights(state):
    """All that the user's class multiplies with, once it has loaded this state."""
    model = Medley()
    model.load_state_dict(state)
    weights = used_weights(model, torch.ones(1, 1, 8, 8), [*NORMED, "mix", "head"])
    recurrent = (key for key in state if key.startswith(("gru.weight", "cell.weight")))
    return weights | {key: state[key] for key in recurrent}


def stored(result, name="model"):
    return load_file(Path(result["run_dir"], f"{name}.safetensors"))


def n_zeros(weights):
    assert all(weight.isfinite().all() for weight in weights.values())
    return sum(int((weight == 0).sum()) for weight in weights.values())


@pytest.mark.parametrize(
    "flags",
    [
        "IMP --n_phases 2 --soup 2 --distill",
        "BIMP --optimizer adam --distill --ema_decay 0.5",
        "GMP",
        "DPF --ema_decay 0.5",
        "DNW",
        "GSM --weight_decay 0.1",
        "LC --weight_decay 0.1 --ema_decay 0.5",
        "STR --s_initial -1.5 --weight_decay 0.01",
        "CS --penalty 0.0001 --ema_decay 0.5",
        "DST --penalty 0.5",
    ],
)
def test_the_users_class_gets_the_zeros_that_are_reported(cli, flags):
    command, strategy = f"{TINY}:Medley --strategy {flags}", flags.split()[0]
    result = cli.json(command)
    final, weights = result["final"], medley_weights(stored(result))
    assert final["n_prunable_weights"] == sum(w.numel() for w in weights.values()) == 1280
    assert n_zeros(weights) == final["n_zero_weights"]
    assert n_zeros(weights) == 1152 or strategy in ("STR", "CS", "DST")  # these have no goal
    assert final["layer_sparsity"] == {
        name: pytest.approx(float((weight == 0).float().mean())) for name, weight in weights.items()
    }
    assert all(final["layer_sparsity"][name] > 0 for name in (*NORMED, "mix", "gru.weight_hh_l0"))
    assert sum(int((~mask).sum()) for mask in stored(result, "masks").values()) == n_zeros(weights)
    if "--ema_decay" in flags:
        assert n_zeros(medley_weights(stored(result, "ema"))) >= n_zeros(weights)
    if strategy in ("IMP", "DPF", "CS"):  # one with phases, one with masks and one with gates
        assert interrupted(cli, f"{command} --force", 3)
        assert cli.json(command)["weights_sha256"] == result["weights_sha256"]


def test_imp_keeps_the_largest_effective_weights_as_they_are_and_exports_them(cli):
    source = cli.json(f"{TINY}:Medley")
    before = medley_weights(stored(source))
    threshold = torch.cat([w.abs().flatten() for w in before.values()]).sort().values[959]
    flags = "--strategy IMP --goal_sparsity 0.75 --n_epochs_per_phase 0"
    run = cli.json(f"{flags} --checkpoint {source['run_dir']}")
    assert "Spectral normalisation acts on normed.2, normed.3" in cli.last.err
    cli.json(f"export {run['run_dir']} --format state_dict --output a.pt --no_latency")
    after = medley_weights(torch.load("a.pt"))
    torch.testing.assert_close(after, {k: w * (w.abs() > threshold) for k, w in before.items()})


@pytest.mark.parametrize("norm", ["weight_norm", "weight_norm_hook"])
@pytest.mark.parametrize("is_probe", [False, True])
def test_an_emptied_row_stays_empty_and_finite_under_momentum_and_heavy_decay(norm, is_probe):
    torch.manual_seed(0)
    model, inputs = nn.Sequential(NORMS[norm](nn.Linear(3, 2))), torch.randn(8, 3)
    masks = Masks(model)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.2, weight_decay=4.0)
    for step in range(120):
        if step == 2:
            masks.tensors[0][0] = 0
            masks.zero_weights()
            masks.zero_momentum(optimizer)
        optimizer.zero_grad()
        (model(inputs) - inputs[:, :2]).square().mean().backward()
        mask_gradients(model, masks.state_dict()) if is_probe else masks.zero_gradients()
        optimizer.step()
        masks.weights[0].detach()[1] = 1  # only the emptied row is under test
    weight = used_weights(model, inputs, ["0"])["0"]
    assert (weight != 0).tolist() == [[False] * 3, [True] * 3]


@pytest.mark.parametrize("norm", NORMS)
def test_training_under_a_mask_multiplies_with_the_masked_effective_weight(norm):
    model, inputs = nn.Sequential(NORMS[norm](nn.Linear(4, 3))), torch.randn(5, 4)
    weight, masks = used_weights(model, inputs, ["0"])["0"], Masks(model)
    masks.select(0.75)
    kept = weight.abs() >= weight.abs().flatten().topk(3).values[-1]
    outputs = Masked(model, masks, straight_through=True)(inputs)
    torch.testing.assert_close(outputs, inputs @ (weight * kept).T + model[0].bias)
    outputs.sum().backward()
    assert masks.weights[0].grad.all()
    assert torch.equal(used_weights(model, inputs, ["0"])["0"], weight)


@pytest.mark.parametrize("norm", ["spectral_norm", "spectral_norm_hook"])
def test_averages_of_spectrally_normalised_layers_have_a_norm_of_one(norm):
    torch.manual_seed(0)
    model, other = (nn.Sequential(NORMS[norm](nn.Linear(4, 3))) for _ in range(2))

    def spectral_norm():
        return float(torch.linalg.matrix_norm(used_weights(model, torch.ones(4), ["0"])["0"], 2))

    soup, average = Soup(model), WeightAverage(model, 0.5)
    soup.add()
    model.load_state_dict(other.state_dict())
    soup.add()
    average.update()
    with average.swapped_in():
        assert spectral_norm() == pytest.approx(1, abs=1e-3)
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)
    soup.average(2)
    assert spectral_norm() == pytest.approx(1, abs=1e-3)


def test_runs_of_n_to_m_follow_each_layers_inputs():
    model = nn.ModuleDict(
        {
            "up": nn.ConvTranspose2d(8, 3, 2),
            "split": nn.ConvTranspose2d(4, 8, 2, groups=2),
            "conv1d": Conv1D(3, 8),
            "odd": Conv1D(4, 6),
            "cell": nn.GRUCell(8, 3),
            "pair": nn.Bilinear(3, 8, 3),
        }
    )
    context = Context(model, SimpleNamespace(), SimpleNamespace())
    make_pattern(settings_of(strategy="IMP", pattern="2:4"), context).prune(0)
    inputs_last = (
        model.up.weight.permute(1, 2, 3, 0),
        model.conv1d.weight.T,
        model.cell.weight_ih,
        model.pair.weight,
    )
    assert all((w.reshape(-1, 4).count_nonzero(1) == 2).all() for w in inputs_last)
    assert list(context.spared) == ["split.weight", "odd.weight", "cell.weight_hh"]
    assert all(model.get_parameter(key).all() for key in context.spared)


def test_the_summary_gives_the_share_of_all_parameters_and_what_was_left_alone(cli):
    result = cli.json(f"{TINY}:Medley --strategy IMP --pattern 1:8 --exclude mix")
    model = Medley()
    model.load_state_dict(stored(result))
    # A computed weight counts in place of the parameters that it is computed from.
    computed = used_weights(model.eval(), torch.ones(1, 1, 8, 8), [*NORMED, "turn"])
    plain = [
        parameter
        for key, parameter in model.named_parameters()
        if key.endswith("bias") or not key.startswith(("normed", "turn"))
    ]
    values = torch.cat([tensor.flatten() for tensor in (*computed.values(), *plain)])
    share = float((values == 0).double().mean())
    assert f"{share:.2%} of all {len(values):,} parameters are zero." in cli.last.err
    words = {
        "mix.weight": "--exclude",
        "places.weight": "embedding",
        "turn.weight": "Orthogonal",
        "cell.weight_hh": "no multiple of 8",
    }
    assert [(t["name"], t["n_values"]) for t in result["left_alone"]] == list(
        zip(words, (512, 64, 64, 16), strict=True)
    )
    for tensor in result["left_alone"]:
        assert words[tensor["name"]] in tensor["reason"]
        assert f"{tensor['name']} ({tensor['reason']})" in cli.last.err


@contextmanager
def as_released():
    """What runs inside knows only the layers that release 0.1 knew, and leaves its provenance."""
    axes = layers.weight_axes

    def released_axes(layer):
        return axes(layer) if isinstance(layer, RELEASED_LAYERS) else {}

    with (
        mock.patch.object(layers, "weight_axes", released_axes),
        mock.patch.object(layers_module, "weight_axes", released_axes),
    ):
        yield
    for path in Path("runs").glob("*/provenance.json"):
        provenance = json.loads(path.read_text())
        del provenance[LAYER_TABLE]
        path.write_text(json.dumps(provenance))


@pytest.mark.parametrize("flags", ["STR", "LC", "IMP --no_decay biases"])
def test_a_run_begun_before_recurrent_layers_were_known_ends_as_it_would_have(cli, flags):
    command = f"{TINY}:Reader --weight_decay 0.01 --strategy {flags}"
    with as_released():
        unbroken = cli.json(command)
        assert interrupted(cli, f"{command} --force", 1)
    result = cli.json(command)
    assert "could not prune lstm.weight_ih_l0, lstm.weight_hh_l0" in cli.last.err
    assert result["weights_sha256"] == unbroken["weights_sha256"]
    assert [t["name"] for t in result["left_alone"]] == ["lstm.weight_ih_l0", "lstm.weight_hh_l0"]


def test_a_run_finished_before_recurrent_layers_were_known_says_so_when_it_is_reused(cli):
    dense, pruning = (f"{TINY}:Reader --strategy {name}" for name in ("Dense", "IMP"))
    with as_released():
        old = cli.json(pruning)
    assert cli.json(pruning)["reused"] and stored(old)["lstm.weight_hh_l0"].all()
    assert cli.last.err.count("made it could not prune lstm.weight_ih_l0, lstm.weight_hh_l0") == 1
    assert cli.json(dense)["reused"] and "could not prune" not in cli.last.err

    assert not stored(cli.json(f"{pruning} --force"))["lstm.weight_hh_l0"].all()
    assert cli.json(pruning)["reused"] and "could not prune" not in cli.last.err
