"""The architectures for CIFAR-100."""

from models.wide_resnet import WideResNet

ARCHITECTURES = {"WideResNet": WideResNet}
