"""The architectures for MNIST, Fashion-MNIST and digits."""

from utilities.own_modules import deferred

ARCHITECTURES = {
    "Simple": deferred("models.families:Simple"),
    "SimpleCNN": deferred("models.families:SimpleCNN"),
    "ViTDigits": deferred("models.families:vit", patches_per_side=2, width=32, n_heads=4, depth=2),
    "ViTFashion": deferred("models.families:vit", patches_per_side=4, width=64, n_heads=4, depth=4),
}
