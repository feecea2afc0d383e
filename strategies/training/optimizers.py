"""Building the optimizer with its parameter groups, reaching into its state, LARS and Muon."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.optim import Optimizer

from models.kernels import stand_ins
from models.structure.layers import (
    EMBEDDINGS,
    NORMALISATION_LAYERS,
    layer_weights,
    levels_from_the_end,
    select_parameters,
)
from models.structure.reparametrizations import WeightNormed, all_computed_forms
from utilities.errors import InputError
from utilities.modes import restoring_modes
from utilities.settings.common import OptimizerSettings

NO_STEP = {"lr": 0.0, "weight_decay": 0.0}  # until the groups and the loop set them
RMSPROP_SMOOTHING = 0.9
LARS_TRUST = 0.001
NEWTON_SCHULZ, N_ITERATIONS = (3.4445, -4.7750, 2.0315), 5
MUON_SECOND_BETA = 0.99
# Muon's steps are relative to a tensor's root mean square, so one that starts at 0 needs a floor.
LEAST_WEIGHT_SCALE, LEAST_VECTOR_SCALE = 1e-3, 2e-2


def build_optimizer(
    model: nn.Module,
    settings: OptimizerSettings,
    module: nn.Module | None = None,
    undecayed: Iterable[nn.Parameter] = (),
) -> Optimizer:
    """The settings choose among the parameters of `model`; those that a `module` around it adds,
    such as gates, always train at the plain rate. The loop sets the rate before every step.
    """
    groups = parameter_groups(model, settings, module or model, set(undecayed))
    momentum = settings.momentum
    match settings.optimizer:
        case "adam" | "adamw":
            adam = torch.optim.Adam if settings.optimizer == "adam" else torch.optim.AdamW
            return adam(groups, betas=(momentum, settings.beta2), fused=True)
        case "rmsprop":
            return torch.optim.RMSprop(groups, alpha=RMSPROP_SMOOTHING, momentum=momentum)
        case "lars":
            return LARS(groups, momentum)
        case "muon":
            return Muon(groups, momentum)
    automatic = settings.nesterov == "auto" and settings.weight_decay > 0
    nesterov = momentum > 0 and (automatic or settings.nesterov == "True")
    optimizer = torch.optim.SGD(groups, momentum=momentum, nesterov=nesterov, fused=True)
    if momentum > 0:
        # Fused SGD leaves its own buffers uninitialised if loss scaling skips the first step.
        for parameter in optimized_parameters(optimizer):
            optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
    return optimizer


def parameter_groups(
    model: nn.Module, settings: OptimizerSettings, module: nn.Module, undecayed: set[nn.Parameter]
) -> list[dict[str, Any]]:
    """Every trainable parameter is in exactly one group, in the model's order."""
    own = set(model.parameters())
    trainable = select_parameters(model, settings.trainable, "trainable")
    left_out = own - trainable if settings.trainable else set()
    left_out |= select_parameters(model, settings.frozen, "frozen")
    left_out |= {parameter for parameter in own if not parameter.requires_grad}
    if left_out == own:
        raise InputError("--trainable and --frozen leave nothing of this model to train.")
    undecayed = undecayed | select_parameters(model, settings.no_decay, "no_decay")
    multipliers = {
        p: settings.layer_decay**level for p, level in levels_from_the_end(model).items()
    }
    for selector, factor in sorted((settings.rate_multipliers or {}).items()):
        for parameter in select_parameters(model, [selector], "rate_multipliers"):
            multipliers[parameter] *= factor

    # Muon leaves an embedding's table to Adam, also where a head shares it.
    tables = {p for m in model.modules() if isinstance(m, EMBEDDINGS) for p in m.parameters()}
    matrices = {weight.form.stored for weight in layer_weights(model).values()} - tables
    groups: dict[tuple[Any, ...], dict[str, Any]] = {}
    for parameter in (p for p in module.parameters() if p not in left_out):
        options = {
            "rate_multiplier": multipliers.get(parameter, 1.0),
            "weight_decay": 0.0 if parameter in undecayed else settings.weight_decay,
        }
        if settings.optimizer == "lars" and (parameter.dim() < 2 or parameter not in own):
            options |= {"adapted": False, "weight_decay": 0.0}
        if settings.optimizer == "muon":
            options["orthogonal"] = parameter in matrices and parameter.dim() > 1
        group = groups.setdefault(tuple(options.items()), {"params": [], **options})
        group["params"].append(parameter)
    return list(groups.values())


def separate_groups(optimizer: Optimizer, parameters: Iterable[nn.Parameter], **marks: Any) -> None:
    """Move these parameters into groups of their own, which have the same options and the marks."""
    chosen, groups = set(parameters), []
    for group in optimizer.param_groups:
        groups.append(group | {"params": [p for p in group["params"] if p not in chosen]})
        groups.append(group | {"params": [p for p in group["params"] if p in chosen], **marks})
    optimizer.param_groups = [group for group in groups if group["params"]]


def optimized_parameters(optimizer: Optimizer) -> list[nn.Parameter]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@contextmanager
def training(
    module: nn.Module,
    optimizer: Optimizer,
    freezes_batch_norm: bool = False,
    has_dropout: bool = True,
) -> Iterator[None]:
    """Put what the optimizer holds in training mode. The rest stays bit for bit as it is: it gets
    no gradient, and a frozen BatchNorm keeps its statistics. Modes and flags are restored.
    """
    optimized = set(optimized_parameters(optimizer))
    frozen = [p for p in module.parameters() if p.requires_grad and p not in optimized]
    with restoring_modes(module):
        module.train()
        for layer in module.modules():
            own = set(layer.parameters()) if isinstance(layer, NORMALISATION_LAYERS) else None
            is_frozen = own and not own & optimized
            if is_frozen or (freezes_batch_norm and isinstance(layer, _BatchNorm)):
                layer.eval()
            # Attention has its dropout inside a function, and asks its own mode.
            is_dropping = isinstance(layer, _DropoutNd) or "Attention" in type(layer).__name__
            layer.training &= has_dropout or not is_dropping
        try:
            for parameter in frozen:
                parameter.requires_grad_(False)
                parameter.grad = None
            yield
        finally:
            for parameter in frozen:
                parameter.requires_grad_(True)


def set_rate(optimizer: Optimizer, rate: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = rate * group["rate_multiplier"]


def mask_state(optimizer: Optimizer, masked: Iterable[tuple[nn.Parameter, Tensor]]) -> None:
    """Forget the momentum, and any other moment, of each parameter where its mask is 0."""
    for parameter, mask in masked:
        for value in optimizer.state.get(parameter, {}).values():
            if isinstance(value, Tensor) and value.shape == parameter.shape:
                value.mul_(mask)


def mask_gradients(model: nn.Module, masks: Mapping[str, Tensor]) -> None:
    by_weight = {model.get_parameter(key): mask for key, mask in masks.items()}
    for weight, mask in by_weight.items():
        if weight.grad is not None:  # a frozen weight has none
            weight.grad.mul_(mask)
    for form in all_computed_forms(model) if masks else ():
        if isinstance(form, WeightNormed) and form.stored in by_weight:
            form.hold_empty_rows(by_weight[form.stored])


def gradient(parameter: nn.Parameter) -> Tensor:
    """Return the gradient to read or edit, which is 0 if the pass did not use the parameter."""
    if parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return parameter.grad


class LARS(Optimizer):
    """Layer-wise adaptive rate scaling (You, Gitman and Ginsburg, 2017). A group with `adapted`
    False takes plain momentum steps.
    """

    def __init__(self, groups: Iterable[dict[str, Any]], momentum: float) -> None:
        super().__init__(groups, dict(NO_STEP, momentum=momentum, adapted=True))

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            decay = group["weight_decay"]
            for weight in (p for p in group["params"] if p.grad is not None):
                update = weight.grad.add(weight, alpha=decay)
                if group["adapted"]:
                    weight_norm, gradient_norm = weight.norm(), weight.grad.norm()
                    trust = LARS_TRUST * weight_norm / (gradient_norm + decay * weight_norm)
                    update.mul_(torch.where((weight_norm > 0) & (gradient_norm > 0), trust, 1.0))
                state = self.state[weight]
                if not state:
                    state["velocity"] = torch.zeros_like(weight)
                state["velocity"].mul_(group["momentum"]).add_(update, alpha=group["lr"])
                weight.sub_(state["velocity"])


class Muon(Optimizer):
    """Muon (Jordan et al., 2024). Unlike PyTorch's, it takes convolutions too, and a weight whose
    gradient and momentum are 0, as a masked one's are, does not move.

    The rate is the share of its own norm by which a step moves a tensor, so one rate suits layers
    of any scale. A group with `orthogonal` False takes Adam's direction.
    """

    def __init__(self, groups: Iterable[dict[str, Any]], momentum: float) -> None:
        super().__init__(groups, dict(NO_STEP, momentum=momentum, orthogonal=True))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """PyTorch would round the moments to the type of their parameters."""
        super().load_state_dict(state_dict)
        weights = [weight for group in self.param_groups for weight in group["params"]]
        for number, state in state_dict["state"].items():
            weight = weights[number]
            moments = {key: value for key, value in state.items() if isinstance(value, Tensor)}
            self.state[weight] |= {k: v.to(weight.device, copy=True) for k, v in moments.items()}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            update = _orthogonal_update if group["orthogonal"] else _adam_update
            for weight in (p for p in group["params"] if p.grad is not None):
                # In float16, the squares of gradients would round to 0.
                dtype = torch.promote_types(weight.dtype, torch.float32)
                values, gradient = weight.to(dtype), weight.grad.to(dtype)
                change = update(values, gradient, self.state[weight], group["momentum"])
                weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(change, alpha=group["lr"])


def orthogonalised(matrix: Tensor) -> Tensor:
    """Keep the singular vectors, and bring all but the tiniest singular values near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    linear, cubic, quintic = NEWTON_SCHULZ
    matrix = matrix / matrix.norm().clamp(min=1e-20)
    if stand_ins.KERNELS.get() == stand_ins.OWN and matrix.shape[1] >= 2 * matrix.shape[0]:
        return _through_gram(matrix)
    for _ in range(N_ITERATIONS):
        gram = matrix @ matrix.T
        polynomial = torch.addmm(gram, gram, gram, beta=cubic, alpha=quintic)
        matrix = torch.addmm(matrix, polynomial, matrix, beta=linear)
    return matrix


def _through_gram(matrix: Tensor) -> Tensor:
    """Iterate on the small Gram matrix, so that the wide one is multiplied only twice.
    Its factors are all symmetric, so `linear` may transpose them.
    """
    (linear, cubic, quintic), times = NEWTON_SCHULZ, stand_ins.linear
    gram, total = times(matrix, matrix), torch.eye(len(matrix), dtype=matrix.dtype)
    for n_left in reversed(range(N_ITERATIONS)):
        factor = times(gram, gram).mul_(quintic).add_(gram, alpha=cubic)
        factor.diagonal().add_(linear)
        total = times(factor, total.T)
        gram = times(times(factor, gram), factor) if n_left else gram
    return times(total, matrix.T)


def _orthogonal_update(
    weight: Tensor, gradient: Tensor, state: dict[str, Any], momentum: float
) -> Tensor:
    if not state:
        state["velocity"] = torch.zeros_like(weight)
    ahead = gradient.add(state["velocity"].mul_(momentum).add_(gradient), alpha=momentum)
    direction = orthogonalised(ahead.flatten(1)).reshape(weight.shape) * (ahead != 0)
    length = weight.norm().clamp(min=LEAST_WEIGHT_SCALE * math.sqrt(weight.numel()))
    return direction * (length / direction.norm().clamp(min=1e-20))


def _adam_update(
    weight: Tensor, gradient: Tensor, state: dict[str, Any], momentum: float
) -> Tensor:
    if not state:
        state.update(step=0, mean=torch.zeros_like(weight), square=torch.zeros_like(weight))
    state["step"] += 1
    mean = state["mean"].lerp_(gradient, 1 - momentum) / (1 - momentum ** state["step"])
    square = state["square"].lerp_(gradient.square(), 1 - MUON_SECOND_BETA)
    spread = (square / (1 - MUON_SECOND_BETA ** state["step"])).sqrt_().add_(1e-8)
    scale = (weight.norm() / math.sqrt(weight.numel())).clamp(min=LEAST_VECTOR_SCALE)
    return mean.div_(spread).mul_(scale)
