"""What a data set trains with when nothing else is said. Presets never depend on the hardware."""

from dataclasses import dataclass, replace
from typing import Any

from utilities.training.schedules import canonical_schedule

OPTIMIZER_DEFAULTS = {
    "adam": {"rate": 1e-3},
    "adamw": {"rate": 1e-3, "weight_decay": 0.05},
    "rmsprop": {"rate": 1e-4},
    "lars": {"rate": 1.0},
}


@dataclass(frozen=True)
class Preset:
    arch: str
    n_epochs: int
    batch_size: int
    rate: float
    weight_decay: float
    milestones: tuple[float, ...] = ()  # none: the rate falls linearly
    decay_factor: float = 0.1
    n_epochs_warmup: int = 0
    limit_train: int | None = None
    limit_test: int | None = None

    def for_optimizer(self, name: str) -> "Preset":
        """The presets are SGD's. The other optimizers start from their customary rates."""
        changes: dict[str, Any] = OPTIMIZER_DEFAULTS.get(name, {})
        return replace(self, **changes)

    def for_fine_tuning(self) -> "Preset":
        """Trained weights need only a short linear decay from a tenth of the rate."""
        rate, n_epochs = float(f"{self.rate / 10:g}"), min(self.n_epochs, 10)
        return replace(self, rate=rate, n_epochs=n_epochs, milestones=(), n_epochs_warmup=0)

    def schedule(self, n_epochs: int) -> dict[str, Any]:
        """The preset's schedule, stretched to `n_epochs`."""
        epochs = "|".join(f"{m * n_epochs / self.n_epochs:.6f}" for m in self.milestones)
        stepped = f"MultiStepLR, {self.rate}, [{epochs}], {self.decay_factor}"
        return {
            "n_epochs": n_epochs,
            "learning_rate": canonical_schedule(stepped if epochs else f"Linear, {self.rate}"),
            "n_epochs_warmup": self.n_epochs_warmup * n_epochs // self.n_epochs,
        }


_DIGITS = Preset("Simple", 20, 32, 0.1, 1e-4, milestones=(10, 15))
_MNIST = Preset("Simple", 20, 128, 0.05, 1e-4, milestones=(10, 15))
_MNIST_QUICK = replace(_MNIST, n_epochs=4, milestones=(2, 3))
_CIFAR_QUICK = Preset("ResNet20", 5, 64, 0.05, 5e-4, limit_train=10_000, limit_test=2_000)

PRESETS: dict[str, dict[str, Preset]] = {
    "digits": {"full": _DIGITS, "quick": replace(_DIGITS, n_epochs=4, milestones=(2, 3))},
    "mnist": {"full": _MNIST, "quick": _MNIST_QUICK},
    "fashion_mnist": {"full": _MNIST, "quick": _MNIST_QUICK},
    "cifar10": {
        "full": Preset("ResNet56", 200, 128, 0.1, 5e-4, milestones=(90, 180)),
        "quick": _CIFAR_QUICK,
    },
    "cifar100": {
        "full": Preset("WideResNet", 200, 128, 0.1, 5e-4, (60, 120, 160), decay_factor=0.2),
        "quick": _CIFAR_QUICK,
    },
    "imagenet": {
        "full": Preset("ResNet50", 90, 256, 0.1, 1e-4, (30, 60, 80), n_epochs_warmup=5),
        "quick": Preset("ResNet50", 2, 64, 0.025, 1e-4, limit_train=10_000, limit_test=2_000),
    },
    "folder": {"full": Preset("torchvision:resnet18", 30, 32, 0.05, 5e-4), "quick": _CIFAR_QUICK},
}


def preset_values(preset: Preset) -> dict[str, Any]:
    """The preset as settings, apart from its schedule."""
    return {
        "arch": preset.arch,
        "batch_size": preset.batch_size,
        "momentum": 0.9,
        "weight_decay": preset.weight_decay,
        "limit_train": preset.limit_train,
        "limit_test": preset.limit_test,
    }
