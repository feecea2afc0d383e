"""The built-in architectures. The file of each data set says which sizes it names."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor, nn
from torch.nn import functional

InputShape = tuple[int, int, int]  # channels, height and width


class Simple(nn.Module):
    def __init__(self, input_shape: InputShape, n_classes: int) -> None:
        super().__init__()
        self.fc1 = nn.Linear(math.prod(input_shape), 512)
        self.dropout = nn.Dropout(0.2)
        self.fc2 = nn.Linear(512, n_classes)

    def forward(self, images: Tensor) -> Tensor:
        return self.fc2(self.dropout(self.fc1(images.flatten(1)).relu()))


class SimpleCNN(nn.Module):
    def __init__(self, input_shape: InputShape, n_classes: int) -> None:
        super().__init__()
        channels, height, width = input_shape
        self.conv_layer = nn.Sequential(
            nn.Conv2d(channels, 32, 3),
            nn.ReLU(),
            nn.Conv2d(32, 64, 3),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Dropout(0.25),
        )
        self.fc_layer = nn.Sequential(
            nn.Linear(64 * ((height - 4) // 2) * ((width - 4) // 2), 128),
            nn.ReLU(),
            nn.Dropout(0.5),
            nn.Linear(128, n_classes),
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.fc_layer(self.conv_layer(images).flatten(1))


# Residual networks for small images (He, Zhang, Ren and Sun, CVPR 2016)


class PaddedShortcut(nn.Module):
    """The paper's option A takes every second row and column, and pads the channels with zeros."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.n_added = (out_channels - in_channels) // 2

    def forward(self, x: Tensor) -> Tensor:
        sampled = x[:, :, :: self.stride, :: self.stride]
        return functional.pad(sampled, (0, 0, 0, 0, self.n_added, self.n_added))


def projection_shortcut(in_channels: int, out_channels: int, stride: int) -> nn.Module:
    """Build the paper's option B."""
    return nn.Sequential(
        nn.Conv2d(in_channels, out_channels, 1, stride, bias=False), nn.BatchNorm2d(out_channels)
    )


Shortcut = Callable[[int, int, int], nn.Module]


class BasicBlock(nn.Module):
    def __init__(self, in_channels: int, width: int, stride: int, shortcut: Shortcut) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(in_channels, width, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(width)
        keeps_shape = stride == 1 and in_channels == width
        self.shortcut = nn.Identity() if keeps_shape else shortcut(in_channels, width, stride)

    def follow_widths(self) -> None:
        """Adjust the shortcut once channels have been removed."""
        if isinstance(self.shortcut, PaddedShortcut):
            self.shortcut.n_added = (self.conv2.out_channels - self.conv1.in_channels) // 2

    def forward(self, x: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(functional.relu(self.bn1(self.conv1(x)), inplace=True)))
        residual += self.shortcut(x)
        return functional.relu(residual, inplace=True)


def _stack_stages(
    block: Callable[[int, int, int], nn.Module], in_channels: int, widths: Sequence[int], depth: int
) -> dict[str, nn.Sequential]:
    """Stack `depth` blocks of each width. Every stage but the first halves the resolution."""
    stages = {}
    for number, width in enumerate(widths, start=1):
        first = block(in_channels, width, 1 if number == 1 else 2)
        rest = (block(width, width, 1) for _ in range(depth - 1))
        stages[f"layer{number}"] = nn.Sequential(first, *rest)
        in_channels = width
    return stages


class ResNet(nn.Module):
    def __init__(
        self,
        input_shape: InputShape,
        n_classes: int,
        depth: int,
        widths: Sequence[int] = (16, 32, 64),
        shortcut: Shortcut = PaddedShortcut,
    ) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(input_shape[0], widths[0], 3, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(widths[0])
        stages = _stack_stages(partial(BasicBlock, shortcut=shortcut), widths[0], widths, depth)
        self.stage_names = tuple(stages)
        for name, stage in stages.items():
            self.add_module(name, stage)
        self.linear = nn.Linear(widths[-1], n_classes)

    def forward(self, images: Tensor) -> Tensor:
        x = functional.relu(self.bn1(self.conv1(images)), inplace=True)
        for name in self.stage_names:
            x = getattr(self, name)(x)
        return self.linear(x.mean((2, 3)))


def resnet18(input_shape: InputShape, n_classes: int) -> ResNet:
    """Build ResNet18 with the 3 x 3 stem that suits small images."""
    return ResNet(input_shape, n_classes, 2, (64, 128, 256, 512), projection_shortcut)


def resnet50(input_shape: InputShape, n_classes: int) -> nn.Module:
    from torchvision import models

    model = models.resnet50(num_classes=n_classes)
    if input_shape[0] != 3:
        model.conv1 = nn.Conv2d(input_shape[0], 64, 7, stride=2, padding=3, bias=False)
        nn.init.kaiming_normal_(model.conv1.weight, mode="fan_out", nonlinearity="relu")
    return model


# Wide residual networks (Zagoruyko and Komodakis, BMVC 2016)


class WideBlock(nn.Module):
    def __init__(self, in_channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.bn1 = nn.BatchNorm2d(in_channels)
        self.conv1 = nn.Conv2d(in_channels, width, 3, padding=1)
        self.dropout = nn.Dropout(0.3)
        self.bn2 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, stride, padding=1)
        self.shortcut = nn.Sequential()
        if stride != 1 or in_channels != width:
            self.shortcut.append(nn.Conv2d(in_channels, width, 1, stride))

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.dropout(self.conv1(self.bn1(x).relu()))
        return self.conv2(self.bn2(hidden).relu()) + self.shortcut(x)


class WideResNet(nn.Module):
    """This is WRN-28-10: 28 layers, ten times as wide as ResNet's."""

    def __init__(self, input_shape: InputShape, n_classes: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(input_shape[0], 16, 3, padding=1)
        stages = _stack_stages(WideBlock, 16, widths=(160, 320, 640), depth=4)
        self.layer1, self.layer2, self.layer3 = stages.values()
        # PyTorch's momentum weighs the new batch, so 0.9 is unusual; it is the pruning paper's.
        self.bn1 = nn.BatchNorm2d(640, momentum=0.9)
        self.linear = nn.Linear(640, n_classes)

    def forward(self, images: Tensor) -> Tensor:
        x = self.layer3(self.layer2(self.layer1(self.conv1(images))))
        return self.linear(self.bn1(x).relu().mean((2, 3)))


def vit(
    input_shape: InputShape,
    n_classes: int,
    patches_per_side: int,
    width: int,
    n_heads: int,
    depth: int,
) -> nn.Module:
    """Build timm's vision transformer (Dosovitskiy et al., ICLR 2021). The patches tile the image,
    as near to `patches_per_side` as its size allows.
    """
    from timm.models.vision_transformer import VisionTransformer

    channels, size, _ = input_shape
    sides = (side for side in range(1, size + 1) if size % side == 0)
    patch = min(sides, key=lambda side: abs(side - size / patches_per_side))
    return VisionTransformer(
        size, patch, channels, n_classes, embed_dim=width, depth=depth, num_heads=n_heads
    )
