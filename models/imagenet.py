"""The architectures for ImageNet."""

from utilities.own_modules import deferred

ARCHITECTURES = {
    "ResNet50": deferred("models.families:resnet50"),
    "DeiTSmall": deferred(
        "models.families:vit", patches_per_side=14, width=384, n_heads=6, depth=12
    ),
}
