"""Small models, images and commands for the tests of quantization."""

from dataclasses import replace

import torch
from torch import nn

from models.quantized.model import NEWEST_VERSION, Quantization, QuantizedModel
from models.structure.inputs import ModelInputs
from strategies.quantization.calibration import CalibrationSet, calibrate
from tests.support.residual import Residual
from utilities.data.catalog import DATASETS
from utilities.data.splits import ResidentSplit
from utilities.seeding import CPU, seeded

SOURCE = "--dataset digits --limit_train 300 --limit_test 100 --n_epochs 3 --arch own.py:Residual"
SMALL = f"{SOURCE} --strategy PTQ --calibration_size 100"
NARROW = f"{SMALL} --weight_bits 3 --activation_bits 3"
SHAPE = (1, 8, 8)


def pixels(n=96):
    generator = torch.Generator().manual_seed(0)
    return (256 * torch.rand(n, 8, 8, 1, generator=generator) ** 3).to(torch.uint8)


def split(n=96):
    info = replace(DATASETS["digits"], mean=(0.3,), std=(0.25,))
    return ResidentSplit(pixels(n), torch.arange(n) % 10, info, CPU)


def images(n=96):
    return next(split(n).evaluation_batches(n)).images


def float_model(factory=Residual, seed=0):
    """With BatchNorm scales of both signs, and statistics that fit the images."""
    with seeded(seed), torch.no_grad():
        model = factory()
        for norm in model.modules():
            if isinstance(norm, nn.modules.batchnorm._BatchNorm):
                norm.momentum = 1.0
                for tensor in norm.parameters():
                    tensor.normal_(0.3, 1)
        model.train()(images())
    return model.eval()


def quantized(model, placement="deploy", per_channel=True, version=NEWEST_VERSION):
    plan = Quantization(placement=placement, per_channel=per_channel, version=version)
    return QuantizedModel(model, SHAPE, plan)


def calibrated(
    bits=4, placement="deploy", per_channel=True, model=None, batch_size=32, **observers
):
    """The quantized model, and its calibration set."""
    model = quantized(model or float_model(), placement, per_channel)
    calibration = CalibrationSet(split(), batch_size, model.in_float())
    model.set_bits(dict.fromkeys(model.layer_names, (bits, bits)))
    calibrate(model, calibration, **observers)
    return model, calibration


def as_onnx(model, int8_weights=False):
    from models.export.onnx_export import write_onnx  # slow to import

    return write_onnx(model, {}, ModelInputs.noise(SHAPE), int8_weights)


def codes(model):
    layers = model.quantized_layers().items()
    return {name: layer.weight_quantizer.codes(layer.weight) for name, layer in layers}


def changed(before, after):
    return {key for key in before if not torch.equal(before[key], after[key])}
