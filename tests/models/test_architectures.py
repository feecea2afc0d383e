import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from models.description import ModelDescription, build_model
from models.families import PaddedShortcut
from models.registry import ARCHITECTURES
from models.structure.cost import weight_metrics
from models.structure.inputs import example_image
from models.structure.layers import prunable_weights
from tests.support import reference
from tests.support.drills import drill

REFERENCE = reference("models")["models"]


def build(arch, input_shape, n_classes, seed=0):
    names = tuple(map(str, range(n_classes)))
    description = ModelDescription(
        arch=arch, input_shape=input_shape, class_names=names, mean=(0,), std=(1,)
    )
    return build_model(description, seed)


@pytest.mark.parametrize("arch", REFERENCE)
def test_sizes_and_keys_are_the_authors(arch):
    expected = REFERENCE[arch]
    model = build(arch, expected["input_shape"], expected["n_classes"])
    metrics = weight_metrics(model, example_image(model, expected["input_shape"]))
    assert metrics["n_total_params"] == expected["n_parameters"]
    assert metrics["n_prunable_weights"] == expected["n_prunable"]
    assert metrics["baseline_inference_flops"] == expected["multiply_adds"]
    assert len(prunable_weights(model)) == expected["n_prunable_tensors"]
    if "state_dict" in expected:
        shapes = [(key, list(tensor.shape)) for key, tensor in model.state_dict().items()]
        assert shapes == list(expected["state_dict"].items())


@pytest.mark.parametrize("arch", ARCHITECTURES)
@pytest.mark.parametrize(("input_shape", "n_classes"), [((1, 8, 8), 10), drill((3, 32, 32), 7)])
def test_every_architecture_fits_the_data_and_counts_like_pytorch(arch, input_shape, n_classes):
    model = build(arch, input_shape, n_classes).eval()
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        assert model(torch.rand(1, *input_shape)).shape == (1, n_classes)
    flops = weight_metrics(model, example_image(model, input_shape))["baseline_inference_flops"]
    assert 2 * flops == counter.get_total_flops()


@pytest.mark.parametrize("depth", [20, 32, 44, 56, 110])
def test_a_resnet_has_the_layers_in_its_name(depth):
    assert len(prunable_weights(build(f"ResNet{depth}", (3, 32, 32), 10))) == depth


def test_the_shortcut_samples_and_pads_on_both_sides():
    x = torch.rand(1, 16, 4, 4)
    y = PaddedShortcut(16, 32, 2)(x)
    assert torch.equal(y[:, 8:24], x[:, :, ::2, ::2])
    assert y.shape[1] == 32
    assert not y[:, :8].any()
    assert not y[:, 24:].any()


def test_the_seed_alone_sets_the_initial_weights():
    state = torch.get_rng_state()
    first, again, other = (build("Simple", (1, 8, 8), 10, seed).fc1.weight for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(state, torch.get_rng_state())
