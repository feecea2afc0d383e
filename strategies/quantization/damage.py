"""How far a quantized model's outputs are from those of the user's own float model."""

import itertools
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Self

import torch
from torch import Tensor, nn

from strategies.quantization.calibration_set import CalibrationSet, floats_in
from utilities.modes import evaluating

LEAST_SAMPLES, MOST_SAMPLES, MOST_VALUES = 32, 256, 2**22
ENLARGED_STRIDE = 8
LEAST_VARIATION = 1e-5  # of a channel's size; any less is the noise of float32


class Damage:
    """The squared error as a share of the signal, in the output that suffers most.

    It needs no labels, and does not depend on which loss judges the stages.
    """

    def __init__(
        self, source: nn.Module, samples: Tensor, batch_size: int, usual: Self | None = None
    ) -> None:
        """A few unusual samples do not show how much a channel varies, so the `usual` ones do."""
        self.source, self.samples, self.batch_size = source, samples, batch_size
        self.wanted = self._outputs(source)
        self.usual: list[tuple[Tensor, ...]] = (usual or self).wanted

    @classmethod
    def on(cls, calibration: CalibrationSet, source: nn.Module) -> Self:
        """Large samples are costly, so fewer of them are measured."""
        affordable = max(LEAST_SAMPLES, MOST_VALUES // math.prod(calibration.input_shape))
        stride = math.ceil(len(calibration) / min(MOST_SAMPLES, affordable))
        rows = itertools.islice(
            itertools.chain.from_iterable(calibration.batches()), 0, None, stride
        )
        return cls(source, torch.stack([row.clone() for row in rows]), calibration.batch_size)

    def when_enlarged(self, graph: nn.Module) -> Self | None:
        """Repeat a few samples along each axis that may grow. A sum over such an axis then leaves
        the range that calibration saw. None if the model or its graph takes no larger input.
        """
        samples = self.samples[::ENLARGED_STRIDE]
        for axis in range(1, samples.dim()):
            larger = torch.cat([samples, samples], axis)
            with suppress(Exception), evaluating(self.source):  # its own checks can raise anything
                for model in (graph, self.source):
                    model(larger[:1].clone())
                samples = larger
        if samples.shape[1:] == self.samples.shape[1:]:
            return None
        return type(self)(self.source, samples, math.ceil(self.batch_size / ENLARGED_STRIDE), self)

    def of(self, model: nn.Module) -> float:
        return max(map(_share_of_signal, self._outputs(model), self.wanted, self.usual))

    def _outputs(self, model: nn.Module) -> list[tuple[Tensor, ...]]:
        """Return each float output in its batches."""
        with evaluating(model):
            batches = self.samples.split(self.batch_size)
            outputs = [floats_in(model(images.clone())) for images in batches]
        return list(zip(*outputs, strict=True))


def _share_of_signal(
    found: Sequence[Tensor], wanted: Sequence[Tensor], usual: Sequence[Tensor]
) -> float:
    """A few large samples or channels must not hide the ruin of the others. So the error is taken
    sample by sample and channel by channel, and the larger mean counts.
    """
    if [part.shape for part in found] != [part.shape for part in wanted]:
        return math.inf
    own, aim = _joined(found), _joined(wanted)
    if not aim.numel():
        return 0.0
    errors = (own - aim).where(aim.isfinite(), 0).square().nan_to_num(math.inf)
    aim, common = aim.nan_to_num(0, 0, 0), _joined(usual).nan_to_num(0, 0, 0)
    powers = (aim - aim.median()).square().flatten(1).mean(1)
    typical = max(float(powers.median()), 1e-4 * float(powers.mean())) or 1.0
    shares = [float((errors.flatten(1).mean(1) / powers.clamp(min=typical)).mean())]
    # An image has its channels first, and a sequence has them last.
    for axis in (1, -1) if len(common) > 1 else (1,):
        rows = (tensor.movedim(axis, 0).flatten(1) for tensor in (errors, aim, common))
        shares.append(_share_of_variance(*rows))
    return max(shares)


def _share_of_variance(errors: Tensor, aim: Tensor, usual: Tensor) -> float:
    """Each row is a channel. Its offset is no signal, and a constant channel has none."""
    usual = usual if len(usual) == len(aim) else aim
    variances = (aim - usual.mean(1, keepdim=True)).square().mean(1)
    variances = variances.maximum(usual.var(1, correction=0))
    varies = variances > LEAST_VARIATION**2 * aim.square().mean(1)
    is_active = varies & ((aim != 0).float().mean(1) > 0.5)
    return float((errors.mean(1) / variances).where(is_active, 0).clamp(max=1).mean())


def _joined(parts: Sequence[Tensor]) -> Tensor:
    """Parts that do not stack count as one sample with one channel."""
    if parts[0].dim() < 2 or len({part.shape[1:] for part in parts}) > 1:
        return torch.cat([part.flatten() for part in parts]).double().view(1, 1, -1)
    return torch.cat(list(parts)).double()
