"""The architectures for CIFAR-10."""

from utilities.own_modules import deferred

ARCHITECTURES = {
    **{f"ResNet{6 * n + 2}": deferred("models.families:ResNet", depth=n) for n in (3, 5, 7, 9, 18)},
    "ResNet18": deferred("models.families:resnet18"),
    "ViTCIFAR": deferred("models.families:vit", patches_per_side=8, width=96, n_heads=6, depth=4),
}
