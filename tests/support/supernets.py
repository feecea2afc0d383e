"""Small transformers and supernets for the tests of the search."""

import torch
from timm.models.deit import VisionTransformerDistilled
from timm.models.vision_transformer import VisionTransformer

from models.structure.vit_widths import subnet_of
from strategies.vit_search.settings import FAMILIES
from strategies.vit_search.supernet import Supernet, candidates
from utilities.seeding import seeded

IMAGES = torch.randn(3, 2, 8, 8, generator=torch.Generator().manual_seed(0))
VARIANTS = {
    "plain": {},
    "distilled": {"factory": VisionTransformerDistilled},
    "scaled, with registers": {"init_values": 0.5, "reg_tokens": 2, "no_embed_class": True},
    "pooled": {"global_pool": "avg", "class_token": False, "pre_norm": True, "qkv_bias": False},
}


def transformer(factory=VisionTransformer, **options):
    """With nothing at its neutral first value."""
    with seeded(0), torch.no_grad():
        model = factory(8, 2, 2, 5, **{"embed_dim": 32, "depth": 2, "num_heads": 4} | options)
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.2)
    return model.eval()


def supernet(model=None, searched=FAMILIES, head_step=1, seed=0):
    """With random scores and logits."""
    model = model or transformer()
    with seeded(seed), torch.no_grad():
        made = Supernet(model, candidates(subnet_of(model), searched, head_step), None, 1e-2)
        for dimension in made.dimensions.values():
            dimension.scores.normal_()
            dimension.logits.normal_()
    made.blend = 0.4
    return made.eval()


def restricted(net, n_live, seed=0):
    """Kill all but this many random candidates of each dimension, the full size among them."""
    generator = torch.Generator().manual_seed(seed)
    for dimension in net.dimensions.values():
        if len(dimension.live) > n_live:
            order = torch.randperm(len(dimension.live) - 1, generator=generator)
            dimension.restrict([dimension.live[k] for k in order[:n_live]], net.blend)
    return net
