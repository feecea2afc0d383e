"""Each family of models through each call, at the size of its data and at another.

A cell is right against the source, or it is listed in `REFUSALS` with its cause. A further call
needs one more entry in `COLUMNS`.
"""

import functools
import itertools
from functools import partial

import pytest
import torch

import prunelab
from tests.support.drills import drill
from tests.support.families import FAMILIES, called

# Of the outputs' norm. The loose ones are for a method's own loss on random weights.
ROUNDING, QUANTIZED, PRUNED = 1e-4, 0.15, 0.5
# These files match their simulation to 1e-4, but another processor may round a few codes otherwise.
FEW_CODES = 0.005
AS_SIMULATED = ("ResNet", "EfficientNet", "MobileNetV2", "ShuffleNet", "ViT", "wav2vec 2.0")
ONE_SHOT = {"strategy": "OneShot"}
FEW_STEPS = {"adaquant_steps": 5, "tuning_steps": 5}  # of the default stages
UNTRACEABLE = (
    *("BERT", "DistilBERT", "DeBERTa", "MPNet", "GPT-2", "Llama", "Mixtral"),
    *("T5", "BART", "Whisper", "Swin", "Faster R-CNN"),
)
# Nothing can be distilled from a detector's boxes.
PRUNING = {"Faster R-CNN": ONE_SHOT}


class Row:
    def __init__(self, name):
        self.name, self.family = name, FAMILIES[name]
        self.source = self.family.model()
        self.data = [self.family.batch(16, self.family.sizes[0], seed) for seed in range(4)]

    @functools.cached_property
    def pruned(self):
        settings = PRUNING.get(self.name, {"retrain_schedule_init": 1e-5})
        return prunelab.prune(self.source, self.data, goal_sparsity=0.3, verbose=False, **settings)

    @functools.cached_property
    def narrowed(self):
        settings = ONE_SHOT | {"pattern": "channel", "target_flops": 0.95, "channel_multiple": 1}
        return prunelab.prune(self.source, self.data, verbose=False, **settings)

    @functools.cached_property
    def quantized(self):
        settings = {} if self.name in UNTRACEABLE else FEW_STEPS
        return prunelab.quantize(self.source, self.data, verbose=False, **settings)


def pruned_as_reported(row, result):
    weights = result.model.state_dict()
    sparsity = 1 - torch.cat([mask.flatten() for mask in result.masks.values()]).float().mean()
    assert not any(weights[key][~mask].any() for key, mask in result.masks.items())
    assert 0.2 < sparsity == pytest.approx(result.metrics["final"]["modular_sparsity"])
    # A new model that PyTorch fills with these weights knows nothing of prunelab.
    plain = row.family.build().eval()
    plain.load_state_dict(weights)
    assert error_at(1, row.family, result.model, plain) == 0
    return result.model, row.source, PRUNED


def narrower(row, result):
    before, after = (sum(map(torch.numel, m.parameters())) for m in (row.source, result.model))
    assert after < before
    return result.model, row.source, PRUNED


def from_file(file, tolerance, row, result):
    result.export(file, verbose=False)
    stock = None if file.endswith(".onnx") else row.family.build()
    return prunelab.load(file, stock), result.model, tolerance


# The result that each checks, and a function that gives a module, a reference and a tolerance.
COLUMNS = {
    "prune": ("pruned", pruned_as_reported),
    "narrow": ("narrowed", narrower),
    "quantize": ("quantized", lambda row, result: (result.model, row.source, QUANTIZED)),
    "pruned ONNX": ("pruned", partial(from_file, "a.onnx", ROUNDING)),
    "quantized ONNX": ("quantized", partial(from_file, "a.onnx", QUANTIZED)),
    "load pruned": ("pruned", partial(from_file, "a.compact.safetensors", 0)),
    "load narrowed": ("narrowed", partial(from_file, "a.safetensors", 0)),
    "load quantized": ("quantized", partial(from_file, "a.compact.safetensors", 0)),
}

# The words that name the cause, by family and column. A result stands for all of its columns.
REFUSALS = {
    ("Faster R-CNN", "quantized ONNX"): "data-dependent",
    ("Mixtral", "quantized ONNX"): "grouped_mm",
    ("Faster R-CNN", "pruned ONNX"): "data-dependent",
    ("Mixtral", "pruned ONNX"): "grouped_mm",
    ("NFNet", "narrowed"): "computes something else from the rest",  # it standardises its weights
}
# The same, where only a call at the other size is refused.
SIZE_REFUSALS = {("ViT", "quantized"): "3, 32, 32]", ("MambaOut", "pruned ONNX"): "3, 32, 32]"}


def outputs_of(model, batch, with_boxes=True):
    """A cache of keys and values is left out, as it is from a file."""

    def floats(value):
        if isinstance(value, torch.Tensor):
            return [value] if value.is_floating_point() else []
        parts = value
        if isinstance(value, dict):
            parts = [part for key, part in value.items() if with_boxes or key != "boxes"]
        return (
            [t for part in parts for t in floats(part)]
            if isinstance(value, dict | list | tuple)
            else []
        )

    with torch.no_grad():
        return floats(called(model, batch))


def error_at(size, family, module, reference, tolerance=0):
    """A method's own loss may reorder a detector's boxes, so then only their scores count."""
    batch = family.batch(3 + size, family.sizes[size], seed=10)
    found, expected = (outputs_of(m, batch, tolerance <= ROUNDING) for m in (module, reference))
    assert [t.shape for t in found] == [t.shape for t in expected] != []
    return max(float((a - b).norm() / b.norm()) for a, b in zip(found, expected, strict=True))


@functools.lru_cache(1)  # the cases come row by row
def row_of(name):
    return Row(name)


QUICK = {("DenseNet", "load pruned"), ("Llama", "prune"), ("T5", "load narrowed")}
CELLS = [cell if cell in QUICK else drill(*cell) for cell in itertools.product(FAMILIES, COLUMNS)]


@pytest.mark.parametrize(("name", "column"), CELLS)
def test_a_cell_is_right_or_its_refusal_names_the_cause(name, column):
    row, (kind, check) = row_of(name), COLUMNS[column]
    if cause := REFUSALS.get((name, kind)) or REFUSALS.get((name, column)):
        with pytest.raises((prunelab.InputError, prunelab.RunError), match=cause):
            check(row, getattr(row, kind))
        return
    module, reference, tolerance = check(row, getattr(row, kind))
    if column == "quantized ONNX" and name in AS_SIMULATED:
        tolerance = FEW_CODES
    assert error_at(0, row.family, module, reference, tolerance) <= tolerance
    if cause := SIZE_REFUSALS.get((name, kind)) or SIZE_REFUSALS.get((name, column)):
        with pytest.raises(prunelab.InputError, match=cause):
            error_at(1, row.family, module, reference)
    else:
        assert error_at(1, row.family, module, reference, tolerance) <= tolerance
