"""Alone or under torchrun: SimCLR's loss and gradient for one batch, which splits unevenly."""

import torch

from strategies.representation.pretraining import contrastive_loss
from utilities import distributed


def loss_and_gradient():
    generator = torch.Generator().manual_seed(0)
    views, weight = (
        torch.randn(2, 7, 5, generator=generator),
        torch.randn(5, 4, generator=generator),
    )
    own = distributed.own_part(0, 7)
    projections = views[:, own.start : own.stop] @ weight.requires_grad_()
    (loss := len(own) / 7 * contrastive_loss(projections, 0.5, 7)).backward()
    return distributed.summed(loss.detach()), distributed.summed(weight.grad)
