"""Pruned models, and comparing their accelerated forms with them."""

import copy

import torch
from torch import nn

import prunelab
from models.families import ResNet


def sparse(model, share=0.8):
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() > 1:
                parameter *= 2 * (torch.rand_like(parameter) > share)
            elif "bias" in name:
                parameter.normal_(0, 0.2)
        for norm in model.modules():
            if isinstance(norm, nn.modules.batchnorm._BatchNorm):
                norm.running_mean.normal_(0, 0.2)
                norm.running_var.uniform_(0.5, 2)
    return model.eval()


def on_kernels(model, example, **options):
    return prunelab.accelerate(model, example, tune=False, verbose=False, **options)


def assert_agrees(fast, model, *inputs, tolerance=1e-4):
    with torch.no_grad():
        expected = model(*copy.deepcopy(inputs))
    assert (fast(*inputs) - expected).abs().max() <= tolerance * expected.abs().max()


def places(fast):
    return {placement.layer: placement.runs_on for placement in fast.table}


def resnet():
    return sparse(ResNet((3, 16, 16), 10, depth=1))
