"""What a user would do without prunelab. Each gives an ONNX graph, or None if nothing passed.

They keep to the bound as their users do: by the drop on the validation data, with no margin.
"""

import copy
import itertools
import sys
import time

import onnx
import torch
from torch import nn

from experiments.compression.cases import Batches, Case
from models.export.onnx_model import OnnxModel
from models.export.runtimes import Deployment

N_CALIBRATION_IMAGES = 300
N_PRUNING_TRIES = 3
PEAK_RATE, TRAINING_SHARE = 0.01, 0.9  # the rest of a try's time is for scoring


@torch.no_grad()
def accuracy(model: nn.Module, batches: Batches) -> float:
    hits = torch.cat([model(images).argmax(1) == labels for images, labels in batches])
    return 100 * float(hits.float().mean())


def _calibration(case: Case) -> list[torch.Tensor]:
    size = len(next(iter(case.train))[0])
    batches = itertools.islice(case.train, max(1, N_CALIBRATION_IMAGES // size))
    return [part.contiguous() for images, _ in batches for part in images.split(16)]


def quantize_static(case: Case, least: float, _seconds: float) -> bytes | None:
    images = _calibration(case)
    graph = Deployment(case.model, images[0], images).int8_graph
    return graph if accuracy(OnnxModel(graph), case.validation) >= least else None


def nncf(case: Case, _least: float, _seconds: float) -> bytes | None:
    """Run NNCF's quantization, which returns layers to float until the bound holds."""
    import nncf

    images = _calibration(case)
    dense = Deployment(case.model, images[0]).graph()
    name = OnnxModel(dense).input.name
    quantized = nncf.quantize_with_accuracy_control(
        onnx.load_from_string(dense),
        nncf.Dataset(images, lambda batch: {name: batch.numpy()}),
        nncf.Dataset(list(case.validation), lambda batch: {name: batch[0].contiguous().numpy()}),
        lambda graph, batches: accuracy(OnnxModel(graph.SerializeToString()), batches),
        max_drop=case.max_drop,
        subset_size=len(images),
    )
    return bytes(quantized.SerializeToString())


def torch_pruning(case: Case, least: float, seconds: float) -> bytes | None:
    """Prune by magnitude and fine-tune with SGD, at three ratios that close in on the bound."""
    import torch_pruning

    images, best, ratio = _calibration(case)[0], None, 0.5
    for number in range(N_PRUNING_TRIES):
        model = copy.deepcopy(case.model)
        torch_pruning.pruner.MetaPruner(
            model,
            images,
            torch_pruning.importance.GroupMagnitudeImportance(p=2),
            pruning_ratio=ratio,
            ignored_layers=list(map(model.get_submodule, case.whole)),
            round_to=8,
        ).step()
        _fine_tune(model, case.train, TRAINING_SHARE * seconds / N_PRUNING_TRIES)
        score = accuracy(model.eval(), case.validation)
        print(f"Ratio {ratio}: {score:.2f}, where {least:.2f} would pass.", file=sys.stderr)
        passes = score >= least
        best = model if passes else best
        ratio += (1 if passes else -1) / 2 ** (number + 2)
    return None if best is None else Deployment(best, images).graph()


def _fine_tune(model: nn.Module, batches: Batches, seconds: float) -> None:
    """Train for that long, at a rate that falls linearly to 0."""
    optimizer = torch.optim.SGD(model.parameters(), PEAK_RATE, 0.9, weight_decay=1e-4)
    deadline = time.monotonic() + seconds
    model.train()
    for images, labels in itertools.chain.from_iterable(itertools.repeat(batches)):
        if (left := deadline - time.monotonic()) <= 0:
            return
        optimizer.param_groups[0]["lr"] = PEAK_RATE * left / seconds
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
