"""PTQ's dynamic pipeline: round every weight, and keep in float what would ruin the outputs."""

import functools
import logging
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from models.quantized.dynamic import (
    SAFE_BITS,
    DynamicQuantization,
    linear_layers,
    matrices,
    prepared,
    round_inputs_of,
    rounded,
)
from models.quantized.layers import FLOAT_BITS, FULL_BITS
from models.quantized.model import RUINOUS, float_notices, stored_bytes
from models.structure.cost import measure_cost
from models.structure.layers import LeftAlone, is_large, layer_name, layer_weights
from models.structure.reparametrizations import plain_view
from strategies.base import Context, Procedure, Strategy
from strategies.quantization.repair import culprits, share_of_signal
from strategies.quantization.settings import PTQSettings
from utilities.calls import Arguments
from utilities.errors import InputError
from utilities.modes import evaluating, unfused_transformers
from utilities.names import listing
from utilities.snapshots import Snapshot, nested

logger = logging.getLogger("prunelab")

# Damages are squared shares of the signal. A model whose outputs move by over 20% is ruined. It is
# repaired until its weights move them by 10%, and all its roundings by 15%.
RUIN, MOST_FOR_WEIGHTS, MOST_FOR_ALL = 0.2**2, 0.1**2, 0.15**2
# The check reads as many samples as take that many multiply-adds, within these limits.
MOST_FLOPS, LEAST_SAMPLES, MOST_SAMPLES = 5e10, 8, 256
BATCH_SIZE = 8
MOST_COLUMNS = 1024  # of a wide output that are compared
N_DETECTIONS = 100


class DynamicPTQ(Strategy[PTQSettings]):
    """Its one stage only chooses what to round, so a checkpoint holds the source's weights."""

    saved = ("in_float", "float_inputs")

    def __init__(self, settings: PTQSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.model = plain_view(context.model)
        self.matrices, self.layers = matrices(self.model), linear_layers(self.model)
        if others := {str(m.weight.dtype) for m in self.matrices.values()} - {str(torch.float32)}:
            raise InputError(
                f"Quantization needs weights of float32, and {type(self.model).__name__} has "
                f"{listing(sorted(others))}. Convert it with .float()."
            )
        self.in_float: list[str] = []  # the keys of the weights that are not rounded
        self.float_inputs: list[str] = []  # the layers whose inputs are not

    def has_stage(self, index: int) -> bool:
        return index == 0

    def begin_stage(self, index: int) -> Snapshot:
        trained = self.context.source.summary or self.evaluator.snapshot(self.model, "val", "test")
        self.summary = {"trained": nested(trained), "stages": [], "quantization": {}}
        return {}

    def stage(self, index: int) -> Procedure:
        parts = [self._repair] if self.settings.grids.repair else []
        return Procedure(self.settings.steps()[0].name, self.model, parts)

    def finish(self) -> None:
        kept = [key for key in self.matrices if key not in self.in_float]
        layers = [name for name in self.layers if name not in self.float_inputs]
        plan = self.quantization = self._plan(kept, layers, self.settings.widths[0])
        integer_keys = {key for name in plan.integer_layers for key in self.layers[name]}
        float_bytes, figures = stored_bytes(self.context.model), {}
        for key, bits in plan.bits.items():
            weight = self.matrices[key].weight.detach()
            n_masked = weight.numel() - int(weight.count_nonzero())
            weight.copy_(rounded(self.matrices[key], bits))
            figures[layer_name(key)] = {
                "weight_bits": bits,
                "activation_bits": FULL_BITS if key in integer_keys else FLOAT_BITS,
                "n_weights": weight.numel(),
                "n_masked": n_masked,
                "n_zero": weight.numel() - int(weight.count_nonzero()),
            }
        prepared(self.model, plan)
        parts = self._float_parts()
        for notice in float_notices(parts):
            logger.info("%s", notice)
        n_masked, n_all = (sum(f[k] for f in figures.values()) for k in ("n_masked", "n_weights"))
        self.summary["left_alone"] = [asdict(p) for p in parts if is_large(p.n_values, self.model)]
        self.summary["quantization"] |= {
            "stored_bytes": stored_bytes(self.model),
            "float_bytes": float_bytes,
            "mask_sparsity": n_masked / n_all,
            "left_in_float": {part.name: part.reason for part in parts},
            "layers": figures,
        }

    def final_masks(self) -> dict[str, Tensor]:
        """Return the source's masks, under the effective weight's name where one is computed."""
        names = {key: weight.name for key, weight in layer_weights(self.context.model).items()}
        masks = {names.get(key, key): mask for key, mask in self.context.source.masks.items()}
        return {key: mask for key, mask in masks.items() if key in self.model.state_dict()}

    def description_changes(self) -> dict[str, Any]:
        return {"quantization": self.quantization}

    def _plan(self, keys: Collection[str], layers: Iterable[str], bits: int) -> DynamicQuantization:
        """A weight that no integer kernel reads cannot overflow one, so it gets the eighth bit."""
        layers = tuple(name for name in layers if self.layers[name].issubset(keys))
        multiplied = {key for name in layers for key in self.layers[name]}
        stored = FULL_BITS if bits == SAFE_BITS else bits
        widths = {key: bits if key in multiplied else stored for key in keys}
        return DynamicQuantization(bits=widths, integer_layers=layers)

    def _repair(self) -> Snapshot:
        """What widths under 7 bits cost, the user has asked for, so those are not repaired."""
        damage, bits = _Damage(self.model, self._samples()), self.settings.widths[0]

        @functools.cache
        def damage_of(keys: Sequence[str], layers: Sequence[str], bits: int) -> float:
            return damage.of(self._plan(keys, layers, bits))

        keys, layers, wide = tuple(self.matrices), tuple(self.layers), max(bits, SAFE_BITS)
        if damage_of(keys, layers, wide) > RUIN:
            keys = _harmless(keys, lambda some: damage_of(some, (), wide), MOST_FOR_WEIGHTS)
            if not keys:
                raise InputError(
                    "Each weight ruins this model's outputs when it is rounded to 8 bits, so "
                    "nothing can be quantized. Does the model draw random numbers in evaluation?"
                )
            least = damage_of(keys, (), wide)
            layers = _harmless(
                layers, lambda some: damage_of(keys, some, wide) - least, MOST_FOR_ALL - least
            )
        self.in_float = [key for key in self.matrices if key not in keys]
        self.float_inputs = [name for name in self.layers if name not in layers]
        figures = {"relative_error": math.sqrt(damage_of(keys, layers, bits))}
        logger.info("Rounding moves the outputs by %.1f%%.", 100 * figures["relative_error"])
        self.summary["quantization"] |= figures
        return figures

    def _samples(self) -> list[Arguments]:
        task, settings = self.context.task, self.settings
        flops = measure_cost(self.model, task.example(self.model)).flops
        affordable = min(MOST_SAMPLES, max(LEAST_SAMPLES, int(MOST_FLOPS / max(1, flops))))
        n_samples = min(affordable, settings.grids.calibration_size)
        samples = task.data.train.balanced_subset(n_samples, settings.seed)
        size = min(BATCH_SIZE, settings.data.forward_size)
        return list(task.batch_arguments(self.model, samples, size))

    def _float_parts(self) -> list[LeftAlone]:
        parts = [LeftAlone(f"the input of {name}", 0, RUINOUS) for name in self.float_inputs]
        for key, parameter in self.model.named_parameters():
            if key in self.in_float:
                parts.append(LeftAlone(layer_name(key), parameter.numel(), RUINOUS))
            elif key not in self.matrices and parameter.squeeze().dim() > 1:
                reason = "it is a bare parameter, not the weight of a known layer"
                parts.append(LeftAlone(key, parameter.numel(), reason))
        linear = {key for keys in self.layers.values() for key in keys}
        reason = "only linear layers have fast integer kernels without calibration"
        for key in layer_weights(self.model):
            if key not in linear and key not in self.in_float:
                parts.append(LeftAlone(f"the input of {layer_name(key)}", 0, reason))
        return parts


def _harmless(
    names: tuple[str, ...], damage_of: Callable[[Sequence[str]], float], goal: float
) -> tuple[str, ...]:
    """Leave out the most harmful parts, until the rest together stay within the goal."""
    limit = goal
    while names and damage_of(names) > goal:
        found = set(culprits(damage_of, limit, names))
        names = tuple(name for name in names if name not in found)
        limit = limit / 2 if limit > goal / 256 else -math.inf
    return names


class _Damage:
    """It measures the squared error of the outputs, as a share of their signal."""

    def __init__(self, model: nn.Module, batches: list[Arguments]) -> None:
        self.model, self.matrices = model, matrices(model)
        self.rounded: dict[str, tuple[int, Tensor]] = {}  # by key, at the latest width
        outputs = [(batch, self._rows(batch)) for batch in batches]
        if not any(rows for _, rows in outputs):
            raise InputError(
                f"{type(model).__name__} returns no floats, so nothing shows what rounding does to "
                "it. Return its logits, or skip the check with --repair False."
            )
        # One value that is not finite spoils the range of its whole batch.
        self.wanted = [(b, rows) for b, rows in outputs if not any(t.isnan().any() for t in rows)]
        if not self.wanted:
            raise InputError(
                "Every batch of the data gives outputs that are not finite. Remove or fill in "
                "those values."
            )

    def of(self, plan: DynamicQuantization) -> float:
        with ExitStack() as restoring:
            for key, bits in plan.bits.items():
                if self.rounded.get(key, (0,))[0] != bits:
                    self.rounded[key] = bits, rounded(self.matrices[key], bits)
                weight = self.matrices[key].weight
                restoring.callback(setattr, weight, "data", weight.data)
                weight.data = self.rounded[key][1]
            for layer in map(self.model.get_submodule, plan.integer_layers):
                restoring.enter_context(round_inputs_of(layer))
            found = [self._rows(batch) for batch, _ in self.wanted]
        own, wanted = (zip(*rows, strict=False) for rows in (found, [w for _, w in self.wanted]))
        return max(share_of_signal(a, b, b) for a, b in zip(own, wanted, strict=False))

    def _rows(self, batch: Arguments) -> list[Tensor]:
        """Return each float output without its padding, with a row for each sample or token."""
        with evaluating(self.model), unfused_transformers():
            output = batch.copy()(self.model)
        if isinstance(output, list) and all(
            isinstance(o, Mapping) and "scores" in o for o in output
        ):
            # The least change reorders a detector's boxes, but hardly moves their sorted scores.
            scores = (image["scores"] for image in output)
            return [torch.stack([functional.pad(s, (0, N_DETECTIONS - len(s))) for s in scores])]
        found = []
        for tensor in batch.positions.in_outputs(output):
            if tensor.dim() not in (2, 3) or not tensor.numel():
                found.append(tensor)
                continue
            rows = tensor[..., :: math.ceil(tensor.shape[-1] / MOST_COLUMNS)].flatten(0, -2).clone()
            # A softmax ignores the offset of a row of logits, which may dwarf their differences.
            found += [rows, rows - rows.nan_to_num(0, 0, 0).mean(1, keepdim=True)]
        return found
