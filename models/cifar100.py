"""The architectures for CIFAR-100."""

from utilities.own_modules import deferred

ARCHITECTURES = {"WideResNet": deferred("models.families:WideResNet")}
