"""Small models with random weights, one of each family, and inputs of two sizes for them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from utilities.seeding import seeded

N_WORDS, N_CLASSES = 40, 8


@dataclass(frozen=True)
class Family:
    build: Callable[[], nn.Module]
    inputs: Callable[[int, int], Any]  # of a number of samples and a size: a tensor or keywords
    sizes: tuple[int, int]  # the usual one, and another if the model takes one

    def model(self):
        """Under BatchNorm's default statistics the signal would die out. And without a positive
        bias after each norm, a deep random network amplifies the least change.
        """
        with seeded(0), torch.no_grad():
            model = self.build().eval()
            for layer in model.modules():
                if isinstance(layer, nn.BatchNorm2d | nn.GroupNorm):
                    layer.train().bias.fill_(1.0)
            norms = [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d)]
            for norm in norms:
                norm.momentum = None  # so that one batch sets the statistics
            called(model, self.inputs(64, self.sizes[0]))
        for norm in norms:
            norm.momentum = 0.1
        return model.eval()

    def batch(self, n_samples, size, seed):
        with seeded(seed):
            return self.inputs(n_samples, size)


def called(model, batch):
    return model(**batch) if isinstance(batch, dict) else model(batch)


def images(n, side):
    """They are smooth, so that they differ after pooling. Only the usual size is square."""
    shape = side, side if side % 32 == 0 else side + 16
    return nn.functional.interpolate(torch.randn(n, 3, 3, 3), shape, mode="bilinear")


def text(n, length):
    mask = (torch.arange(length) < torch.randint(length // 2, length + 1, (n, 1))).long()
    return {"input_ids": torch.randint(3, N_WORDS, (n, length)) * mask, "attention_mask": mask}


def answer(n, length):
    return {"decoder_input_ids": torch.randint(3, N_WORDS, (n, length - 3))}


def from_timm(name, sizes=(32, 48), **settings):
    def build():
        import timm

        return timm.create_model(name, num_classes=N_CLASSES, **settings)

    return Family(build, images, sizes)


def from_torchvision(name, *arguments, **settings):
    def build():
        import torchvision

        return getattr(torchvision.models, name)(*arguments, num_classes=N_CLASSES, **settings)

    return Family(build, images, (64, 48))


def from_transformers(name, inputs=text, sizes=(12, 20), **settings):
    def build():
        import transformers

        kind = getattr(transformers, name)
        return kind(kind.config_class(vocab_size=N_WORDS, **settings))

    return Family(build, inputs, sizes)


def backbone(norm):
    layers = nn.Sequential(
        *(nn.Conv2d(3, 32, 3, 2, 1), norm(32), nn.ReLU()),
        *(nn.Conv2d(32, 32, 3, 2, 1), norm(32), nn.ReLU()),
    )
    layers.out_channels = 32
    return layers


def segmenter():
    from torchvision.models._utils import IntermediateLayerGetter
    from torchvision.models.segmentation import LRASPP

    stages = IntermediateLayerGetter(backbone(nn.BatchNorm2d), {"2": "low", "5": "high"})
    return LRASPP(stages, 32, 32, N_CLASSES, inter_channels=32)


def detector():
    from torchvision.models.detection import FasterRCNN, faster_rcnn
    from torchvision.models.detection.rpn import AnchorGenerator
    from torchvision.ops import FrozenBatchNorm2d, MultiScaleRoIAlign

    return FasterRCNN(
        backbone(FrozenBatchNorm2d),
        min_size=32,
        max_size=64,
        rpn_anchor_generator=AnchorGenerator(((8, 16),), ((1.0,),)),
        rpn_post_nms_top_n_test=20,
        box_roi_pool=MultiScaleRoIAlign(["0"], 2, 2),
        box_head=faster_rcnn.TwoMLPHead(128, 32),
        box_predictor=faster_rcnn.FastRCNNPredictor(32, 3),
        box_detections_per_img=4,
    )


_BERT = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 1}
_BERT |= {"max_position_embeddings": 32}
_BERT |= {"intermediate_size": 64, "initializer_range": 0.2, "pad_token_id": 0}
_LLAMA = _BERT | {"num_key_value_heads": 2}
_MANY_HEADS = {"num_attention_heads": 8, "num_key_value_heads": 8}
_BART = {"d_model": 32, "init_std": 0.2, "pad_token_id": 0, "decoder_start_token_id": 2} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 64))
}
_SHORT = {"bos_token_id": 1, "eos_token_id": 2}
_pair = partial(from_transformers, inputs=lambda n, length: text(n, length) | answer(n, length))

FAMILIES = {
    "ResNet": from_timm("test_resnet"),
    "EfficientNet": from_timm("test_efficientnet"),
    "EfficientNet with GroupNorm": from_timm("test_efficientnet_gn"),
    "ConvNeXt": from_timm("test_convnext", ls_init_value=0.5),
    "NFNet": from_timm("test_nfnet", (96, 80)),
    "MambaOut": from_timm("test_mambaout"),
    "ViT": from_timm("test_vit", img_size=32, dynamic_img_size=True, depth=2),
    "Swin": from_timm(
        "swin_tiny_patch4_window7_224",
        img_size=32,
        window_size=4,
        strict_img_size=False,
        embed_dim=16,
        depths=(2, 1),
        num_heads=(2, 4),
    ),
    "ByobNet": from_timm("test_byobnet"),
    "ShuffleNet": from_torchvision("ShuffleNetV2", [2, 1, 1], [16, 32, 32, 32, 32]),
    "DenseNet": from_torchvision("DenseNet", 16, (2, 2), 16, 2),
    "MobileNetV2": from_torchvision(
        "MobileNetV2", inverted_residual_setting=[[1, 16, 1, 2], [2, 16, 2, 2]], width_mult=0.5
    ),
    "LR-ASPP": Family(segmenter, images, (32, 48)),
    "Faster R-CNN": Family(detector, images, (32, 48)),
    "BERT": from_transformers("BertForSequenceClassification", num_labels=N_CLASSES, **_BERT),
    "DistilBERT": from_transformers(
        "DistilBertForMaskedLM", dim=32, hidden_dim=64, n_layers=1, n_heads=4, initializer_range=0.2
    ),
    "DeBERTa": from_transformers(
        "DebertaV2ForTokenClassification",
        num_labels=N_CLASSES,
        relative_attention=True,
        pos_att_type=["p2c", "c2p"],
        **_BERT,
    ),
    "MPNet": from_transformers("MPNetModel", **_BERT),
    "GPT-2": from_transformers(
        "GPT2LMHeadModel", n_embd=32, n_layer=1, n_head=4, initializer_range=0.2, **_SHORT
    ),
    "Llama": from_transformers("LlamaForCausalLM", **_LLAMA),
    "Mixtral": from_transformers("MixtralForCausalLM", num_local_experts=2, **_BERT | _MANY_HEADS),
    "T5": _pair(
        "T5ForConditionalGeneration", d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=4
    ),
    "BART": _pair("BartForConditionalGeneration", **_BART),
    "Whisper": from_transformers(
        "WhisperForConditionalGeneration",
        lambda n, length: {"input_features": torch.randn(n, 8, 24)} | answer(n, length),
        num_mel_bins=8,
        max_source_positions=12,
        begin_suppress_tokens=None,
        **_BART | _SHORT,
    ),
    "wav2vec 2.0": from_transformers(
        "Wav2Vec2ForCTC",
        lambda n, length: torch.randn(n, length),
        (200, 330),
        conv_dim=(32, 32),
        conv_stride=(5, 2),
        conv_kernel=(10, 3),
        num_conv_pos_embeddings=8,
        num_conv_pos_embedding_groups=2,
        layerdrop=0.0,
        **_BERT,
    ),
    "SegFormer": from_transformers(
        "SegformerForSemanticSegmentation",
        images,
        (32, 48),
        num_encoder_blocks=2,
        depths=[1, 1],
        hidden_sizes=[16, 32],
        sr_ratios=[2, 1],
        num_attention_heads=[2, 4],
        decoder_hidden_size=32,
        num_labels=N_CLASSES,
    ),
}
