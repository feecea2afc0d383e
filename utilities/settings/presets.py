"""What a data set trains with when nothing else is said. Presets never depend on the hardware."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from utilities.data.catalog import OWN, info_of
from utilities.errors import InputError
from utilities.schedules import canonical_schedule

# The presets are for SGD. Another optimizer gets its customary values.
OPTIMIZER_DEFAULTS: dict[str, dict[str, Any]] = {
    "adam": {"rate": 1e-3},
    "adamw": {"rate": 1e-3, "weight_decay": 0.05},
    "rmsprop": {"rate": 1e-4},
    "lars": {"rate": 1.0},
    "muon": {"rate": 0.01},
}


@dataclass(frozen=True)
class Preset:
    arch: str
    n_epochs: int
    batch_size: int
    rate: float
    weight_decay: float
    milestones: tuple[float, ...] = ()  # none: the rate falls to 0
    decay_factor: float = 0.1
    n_epochs_warmup: int = 0
    limit_train: int | None = None
    limit_test: int | None = None
    shape: str = "Linear"  # of a rate without milestones
    options: Mapping[str, Any] = field(default_factory=dict)  # further settings of its training

    def for_fine_tuning(self) -> "Preset":
        """Shorten the training to a linear decay from a tenth of the rate, for trained weights."""
        rate, n_epochs = float(f"{self.rate / 10:g}"), min(self.n_epochs, 10)
        return replace(self, rate=rate, n_epochs=n_epochs, milestones=(), n_epochs_warmup=0)

    def schedule(self, n_epochs: int) -> dict[str, Any]:
        """Return the settings of the preset's schedule, stretched to `n_epochs`."""
        epochs = "|".join(f"{m * n_epochs / self.n_epochs:.6f}" for m in self.milestones)
        stepped = f"MultiStepLR, {self.rate}, [{epochs}], {self.decay_factor}"
        return {
            "n_epochs": n_epochs,
            "learning_rate": canonical_schedule(
                stepped if epochs else f"{self.shape}, {self.rate}"
            ),
            "n_epochs_warmup": self.n_epochs_warmup * n_epochs // self.n_epochs,
        }


_DIGITS = Preset("Simple", 20, 32, 0.1, 1e-4, milestones=(10, 15))
_MNIST = Preset("Simple", 20, 128, 0.05, 1e-4, milestones=(10, 15))
_MNIST_QUICK = replace(_MNIST, n_epochs=4, milestones=(2, 3))
_CIFAR_QUICK = Preset("ResNet20", 5, 64, 0.05, 5e-4, limit_train=10_000, limit_test=2_000)
_CIFAR_MEDIUM = Preset("ResNet20", 30, 128, 0.1, 5e-4)
_OWN = Preset("", 10, 64, 0.05, 1e-4)  # the user names the model

PRESETS: dict[str, dict[str, Preset]] = {
    "digits": {"full": _DIGITS, "quick": replace(_DIGITS, n_epochs=4, milestones=(2, 3))},
    "mnist": {"full": _MNIST, "quick": _MNIST_QUICK},
    "fashion_mnist": {"full": _MNIST, "quick": _MNIST_QUICK},
    "cifar10": {
        "full": Preset("ResNet56", 200, 128, 0.1, 5e-4, milestones=(90, 180)),
        "medium": _CIFAR_MEDIUM,
        "quick": _CIFAR_QUICK,
    },
    "cifar100": {
        "full": Preset("WideResNet", 200, 128, 0.1, 5e-4, (60, 120, 160), decay_factor=0.2),
        "medium": _CIFAR_MEDIUM,
        "quick": _CIFAR_QUICK,
    },
    "imagenet": {
        "full": Preset("ResNet50", 90, 256, 0.1, 1e-4, (30, 60, 80), n_epochs_warmup=5),
        "quick": Preset("ResNet50", 2, 64, 0.025, 1e-4, limit_train=10_000, limit_test=2_000),
    },
    "folder": {"full": Preset("torchvision:resnet18", 30, 32, 0.05, 5e-4), "quick": _CIFAR_QUICK},
    OWN: {"full": _OWN, "quick": replace(_OWN, n_epochs=4)},
}

TRANSFORMER_OPTIONS = {"label_smoothing": 0.1, "clip_norm": 1.0}
_ADAMW = {
    "optimizer": "adamw",
    "no_decay": ("biases", "cls_token", "norms", "pos_embed"),
    **TRANSFORMER_OPTIONS,
}
_DEIT = _ADAMW | {"rand_augment": 9, "erasing": 0.25, "mixup": 0.8, "cutmix": 1.0}
_VIT_DIGITS = Preset("ViTDigits", 20, 32, 3e-3, 0.05, n_epochs_warmup=1, options=_ADAMW)
_VIT_MNIST = Preset("ViTFashion", 10, 128, 1e-3, 0.05, n_epochs_warmup=1, options=_ADAMW)
_VIT_CIFAR = replace(_VIT_MNIST, arch="ViTCIFAR", n_epochs=20)
_DEIT_SMALL = Preset("DeiTSmall", 300, 1024, 1e-3, 0.05, n_epochs_warmup=5, options=_DEIT)


def _with_quick(full: Preset, dataset: str) -> dict[str, Preset]:
    usual = PRESETS[dataset]["quick"]
    sizes = {key: getattr(usual, key) for key in ("batch_size", "limit_train", "limit_test")}
    return {"full": full, "quick": replace(full, n_epochs=2, n_epochs_warmup=0, **sizes)}


# For the built-in transformers, unless an optimizer other than AdamW is given.
TRANSFORMER_PRESETS = {
    dataset: _with_quick(full, dataset)
    for dataset, full in {
        "digits": _VIT_DIGITS,
        **dict.fromkeys(("mnist", "fashion_mnist"), _VIT_MNIST),
        **dict.fromkeys(("cifar10", "cifar100", "folder", OWN), _VIT_CIFAR),
        "imagenet": _DEIT_SMALL,
    }.items()
}
TRANSFORMERS = {presets["full"].arch for presets in TRANSFORMER_PRESETS.values()}

# For SimSiam and SimCLR. The rate is that at the preset's batch size, and follows another.
_VIEWS_CIFAR = Preset("ResNet18", 800, 512, 0.06, 5e-4, shape="Cosine")
_VIEWS_QUICK = replace(
    Preset("ResNet20", 5, 64, 0.06, 5e-4, limit_train=10_000, limit_test=2_000, shape="Cosine"),
    # The full preset's values pay off late: after five epochs they tie with no training.
    options={"contrast_temperature": 0.2, "jitter_strength": 0.5, "zero_init_residual": False},
)
_VIEWS_DIGITS = Preset(
    "SimpleCNN", 20, 64, 0.06, 5e-4, shape="Cosine", options={"projector_width": 128}
)
_VIEWS_LARGE = Preset("ResNet50", 100, 512, 0.1, 1e-4, shape="Cosine")
_VIEWS_MNIST = replace(_VIEWS_CIFAR, arch="ResNet20", n_epochs=100)
_VIEWS_FOLDER = replace(_VIEWS_LARGE, arch="torchvision:resnet18", batch_size=128, rate=0.025)
PRETRAINING_PRESETS = {
    "digits": {"full": _VIEWS_DIGITS, "quick": replace(_VIEWS_DIGITS, n_epochs=4)},
    "mnist": {"full": _VIEWS_MNIST, "quick": _VIEWS_QUICK},
    "fashion_mnist": {"full": _VIEWS_MNIST, "quick": _VIEWS_QUICK},
    "cifar10": {"full": _VIEWS_CIFAR, "quick": _VIEWS_QUICK},
    "cifar100": {"full": _VIEWS_CIFAR, "quick": _VIEWS_QUICK},
    "folder": {"full": _VIEWS_FOLDER, "quick": _VIEWS_QUICK},
    "imagenet": {"full": _VIEWS_LARGE, "quick": replace(_VIEWS_QUICK, arch="ResNet50", n_epochs=2)},
}


def preset_in(table: Mapping[str, Mapping[str, Preset]], dataset: str, name: str) -> Preset:
    if name not in table[dataset]:
        raise InputError(
            f"This training on {dataset} has no --preset {name}. Choose from: "
            f"{', '.join(table[dataset])}."
        )
    return table[dataset][name]


def choose_preset(dataset: str, name: str, arch: str | None, optimizer: str | None) -> Preset:
    dataset = info_of(dataset).name
    if arch in TRANSFORMERS and optimizer in (None, "adamw"):
        preset = preset_in(TRANSFORMER_PRESETS, dataset, name)
    else:
        preset = preset_in(PRESETS, dataset, name)
        preset = replace(preset, **OPTIMIZER_DEFAULTS.get(optimizer or "sgd", {}))
    return replace(preset, arch=arch or preset.arch)


def preset_values(preset: Preset) -> dict[str, Any]:
    """Return the preset as settings, apart from its schedule."""
    return {
        "arch": preset.arch or None,
        "batch_size": preset.batch_size,
        "momentum": 0.9,
        "weight_decay": preset.weight_decay,
        "limit_train": preset.limit_train,
        "limit_test": preset.limit_test,
        **preset.options,
    }
