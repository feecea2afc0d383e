"""Two corrections of the channels' statistics that need no gradient."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.modules.batchnorm import _BatchNorm

from models.quantized.conversion import FoldedNorm
from models.quantized.layers import QuantizedLayer
from models.quantized.model import QuantizedModel
from strategies.quantization.calibration_set import CalibrationSet
from strategies.quantization.noise import mean_errors
from utilities.modes import evaluating

MOMENTUM = 0.1
NORM_BATCH_SIZE = 200


@torch.no_grad()
def correct_biases(
    model: QuantizedModel, calibration: CalibrationSet, names: Collection[str], share: float = 1.0
) -> None:
    """Take this share of each channel's mean error out of these layers' biases."""
    layers = model.quantized_layers()
    for name, error in mean_errors(model, calibration, names).items():
        layer = layers[name]
        if layer.has_integer_bias:  # the error is that of the rounded bias
            layer.bias.copy_((layer.bias / layer.bias_step()).round() * layer.bias_step())
        layer.bias.sub_(error, alpha=share)
        layer.project()


class ReconstructedNorm(_BatchNorm):
    """A BatchNorm after a folded layer, which starts as the identity."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, layer: QuantizedLayer, folded: FoldedNorm) -> None:
        super().__init__(len(folded.beta), folded.eps, MOMENTUM, device=layer.bias.device)
        with torch.no_grad():
            self.running_mean.copy_(folded.beta)
            self.running_var.copy_(folded.gamma.square())
            self.weight.copy_((folded.gamma.square() + folded.eps).sqrt())
            self.bias.copy_(folded.beta)
        # A step that several channels share cannot take a factor for each.
        self.rescales = layer.weight_quantizer.range.shape == layer.bias.shape
        # A constant channel, such as a pruned filter, would get an ever larger factor.
        self.varies = torch.zeros_like(layer.bias, dtype=torch.bool)

    def _check_input_dim(self, input: Tensor) -> None:
        pass

    def forward(self, outputs: Tensor) -> Tensor:
        axes, shape = [0, *range(2, outputs.dim())], (-1, *[1] * (outputs.dim() - 2))
        self.varies |= outputs.amax(axes) > outputs.amin(axes)
        normalised = super().forward(outputs)
        if not self.rescales:
            mean = outputs.mean(axes) if self.training else self.running_mean
            normalised = outputs + (self.bias - mean).view(shape)
        return normalised.where(self.varies.view(shape), outputs)

    @torch.no_grad()
    def fold_into(self, layer: QuantizedLayer) -> None:
        """The steps grow with the weights, so that the codes stay as they are."""
        factors = self.weight / (self.running_var + self.eps).sqrt()
        factors = factors.where(self.varies & self.rescales, 1)
        layer.fold(factors, self.running_mean * self.varies, self.bias * self.varies)
        for part in layer.weight_quantizer.parameters() if self.rescales else ():
            part.mul_(factors)
        layer.project()


@torch.no_grad()
def measured_norms(calibration: CalibrationSet) -> dict[str, FoldedNorm]:
    """The mean and deviation that the folded layers' outputs really have in the float model.

    β and γ are those only on the images that it was trained on, with their augmentation.
    """
    reference = calibration.reference
    layers = reference.quantized_layers()
    names = {layers[name].site.output: name for name in reference.folded_norms}
    sums: dict[str, Tensor] = {}
    for images in calibration.batches():
        for node, outputs in reference.values_at(images, names):
            if name := names.get(node):
                variance, mean = torch.var_mean(
                    outputs, [0, *range(2, outputs.dim())], correction=0
                )
                moments = torch.stack([mean.double(), variance + mean.double().square()])
                sums[name] = sums.get(name, 0) + moments * len(images) / len(calibration)
    return {
        name: replace(
            reference.folded_norms[name],
            gamma=(square - mean.square()).clamp(min=0).sqrt().float(),
            beta=mean.float(),
        )
        for name, (mean, square) in sums.items()
    }


@contextmanager
def reconstructed_norms(
    model: QuantizedModel, targets: Mapping[str, FoldedNorm]
) -> Iterator[dict[str, ReconstructedNorm]]:
    """Within the block, each folded layer has its BatchNorm again, in evaluation mode."""
    layers, norms = model.quantized_layers(), {}
    with ExitStack() as hooks:
        for name, folded in targets.items():
            norm = norms[name] = ReconstructedNorm(layers[name], folded).eval()
            hooks.enter_context(
                layers[name].register_forward_hook(lambda _m, _i, out, norm=norm: norm(out))
            )
        yield norms


def tune_norms(
    model: QuantizedModel, batches: Iterable[Tensor], targets: Mapping[str, FoldedNorm]
) -> dict[str, ReconstructedNorm]:
    """Estimate the folded BatchNorms' statistics again in the quantized model, and fold them in."""
    with reconstructed_norms(model, targets) as norms, evaluating(model):
        for norm in norms.values():
            norm.train()
        for images in batches:
            model(images)
    for name, norm in norms.items():
        norm.eval().fold_into(model.quantized_layers()[name])
    return norms
