"""The criteria that are functions, and the `Scorer` that calls one and checks what it returns.

A criterion, ours or a plugin's, is a function that names any of these arguments:

    model     a copy in evaluation mode, in which every weight is a plain parameter
    weights   those parameters of the copy that need a score, by name
    batches   a list of training batches: (images, labels), or what the user's own data gives
    loss      a function of a model and a batch, which gives the batch's mean loss
    example   the arguments of one sample; `example(model)` is a forward pass

It returns a tensor of each weight's shape, by name. Higher scores stay.
"""

import inspect
import logging
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from models.structure.reparametrizations import plain_copy
from strategies.base import Context
from strategies.pruning.masks import Masks
from strategies.pruning.options import BLOCK4, PhaseSettings, usual_rounds
from strategies.pruning.rivals.settings import AtInitSettings
from strategies.pruning.selection import phase_sparsities
from strategies.registry import SCORERS
from strategies.tasks.base import Loss
from strategies.tasks.own_loss import NoLoss
from strategies.training.recalibration import batch_norms
from utilities.calls import Arguments
from utilities.errors import InputError, memory_advice
from utilities.names import listing, suggestion
from utilities.nesting import n_samples_in, sliced, tensors_in
from utilities.seeding import all_forked, derive_seed, reseed, reseed_all

logger = logging.getLogger("prunelab")

Scores = dict[str, Tensor]


def taylor(
    model: nn.Module, weights: Mapping[str, Tensor], batches: Sequence[Any], loss: Loss
) -> Scores:
    """Score by |w g|, where g is the gradient of the mean loss. To first order, the loss changes by
    that if w alone becomes 0. Molchanov et al. (2017) score feature maps in this way.
    """
    means = _mean_gradients(partial(loss, model), weights, batches)
    return {name: (weights[name].detach() * mean).abs() for name, mean in means.items()}


def snip(
    model: nn.Module, weights: Mapping[str, Tensor], batches: Sequence[Any], loss: Loss
) -> Scores:
    """Score an untrained model as `taylor` does (Lee, Ajanthan and Torr, ICLR 2019)."""
    return taylor(_with_batch_statistics(model), weights, batches, loss)


def grasp(
    model: nn.Module, weights: Mapping[str, Tensor], batches: Sequence[Any], loss: Loss
) -> Scores:
    """Score by w Hg, where H is the Hessian of the mean loss: losing w lowers the gradient's
    squared norm by twice that (Wang, Zhang and Grosse, ICLR 2020). Unlike the authors' code, this
    does not divide the logits by a temperature, since a loss need not have any.
    """
    loss_of = partial(loss, _with_batch_statistics(model))

    def slope(batch: Any) -> Tensor:
        own = gradients(loss_of(batch), weights, create_graph=True)
        return torch.stack([(own[name] * mean).sum() for name, mean in means.items()]).sum()

    # The fused kernels of attention and of recurrent layers have no second derivative.
    with sdpa_kernel(SDPBackend.MATH), torch.backends.cudnn.flags(enabled=False):
        means = _mean_gradients(loss_of, weights, batches)
        products = _mean_gradients(slope, weights, batches)
    return {name: weights[name].detach() * product for name, product in products.items()}


def _with_batch_statistics(model: nn.Module) -> nn.Module:
    """An untrained BatchNorm has no statistics yet, so in evaluation mode it would do nothing."""
    for layer in batch_norms(model):
        layer.train()
    return model


def _mean_gradients(
    value_of: Callable[[Any], Tensor], weights: Mapping[str, Tensor], batches: Sequence[Any]
) -> Scores:
    n_samples = sum(map(n_samples_in, batches))
    means = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    for batch in batches:
        for name, gradient in gradients(value_of(batch), weights).items():
            means[name].add_(gradient, alpha=n_samples_in(batch) / n_samples)
    return means


def fisher(
    model: nn.Module, weights: Mapping[str, Tensor], batches: Sequence[Any], loss: Loss
) -> Scores:
    """Score by |w| √F, where F is the mean square of each single sample's gradient.

    Half its square estimates the rise of the loss at a minimum, by which Theis et al. (2018) score
    feature maps. The root is taken because LAMP and a channel's norm square the scores.
    """
    samples = [sliced(b, slice(n, n + 1)) for b in batches for n in range(n_samples_in(b))]
    squares = {name: torch.zeros_like(weight) for name, weight in weights.items()}
    for sample in samples:
        for name, gradient in gradients(loss(model, sample), weights).items():
            squares[name].addcmul_(gradient, gradient, value=1 / len(samples))
    return {name: weights[name].detach().abs() * mean.sqrt() for name, mean in squares.items()}


def gradients(value: Tensor, weights: Mapping[str, Tensor], create_graph: bool = False) -> Scores:
    """A weight that the value does not depend on gets a gradient of 0."""
    found = torch.autograd.grad(
        value, list(weights.values()), create_graph=create_graph, materialize_grads=True
    )
    return dict(zip(weights, found, strict=True))


# These functions would saturate or rescale SynFlow's flow, so it passes them unchanged.
PASSED = frozenset(
    """relu relu6 hardtanh tanh sigmoid hardsigmoid gelu silu hardswish mish elu selu celu softplus
    softsign softmax log_softmax normalize layer_norm group_norm instance_norm rms_norm
    local_response_norm""".split()  # noqa: SIM905
)
WITHOUT_TANH: dict[str, Callable[..., Any]] = {
    "rnn_tanh": torch.rnn_relu,
    "rnn_tanh_cell": torch.rnn_relu_cell,
}
# These multiply activations with each other: always, or if two of their operands are activations.
GATED = frozenset(
    """lstm gru lstm_cell gru_cell glu bilinear scaled_dot_product_attention
    multi_head_attention_forward""".split()  # noqa: SIM905
)
PRODUCTS = frozenset(("mul", "multiply", "div", "matmul", "mm", "bmm", "baddbmm", "einsum"))


def synflow(model: nn.Module, weights: Mapping[str, Tensor], example: Arguments) -> Scores:
    """Score by the share of the synaptic flow that passes each weight, which takes no data (Tanaka,
    Kunin, Yamins and Ganguli, NeurIPS 2020).

    The flow is the sum, over all paths from an input to an output, of the product of the magnitudes
    on the path. It grows by a factor with each layer, so it is computed in float64. The paper
    prunes at initialisation. A trained model has biases and running means that would start or
    block paths, so they are set to 0 here.
    """
    if example.through:
        raise InputError("--criterion synflow needs a loss that calls the model as a whole.")
    model.double().requires_grad_(False)
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        kind = name.rpartition(".")[2]
        if "bias" in kind or kind == "running_mean":
            tensor.zero_()
        elif tensor.is_floating_point():
            tensor.abs_()
    with _Linear(refuses_gates=True):
        example.mapped(_ones)(model)
    for weight in weights.values():
        weight.requires_grad_()
    with _Linear(refuses_gates=False):
        outputs = tensors_in(example.mapped(_ones)(model))
    flow = torch.stack([output.sum() for output in outputs if output.is_floating_point()]).sum()
    total = flow.item() or 1.0
    return {
        name: weights[name].detach() * g / total for name, g in gradients(flow, weights).items()
    }


def _ones(like: Tensor) -> Tensor:
    if not like.is_floating_point():
        return like
    # A clone, since the model may change its input in place.
    return torch.ones_like(like, dtype=torch.float64, requires_grad=True).clone()


class _Linear(TorchFunctionMode):
    """This mode makes a model with positive weights linear. To find gates, no weight may require a
    gradient: then the tensors that do are the activations.
    """

    def __init__(self, refuses_gates: bool) -> None:
        self.refuses_gates = refuses_gates

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: object,
        arguments: Sequence[Any] = (),
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        name = function.__name__.strip("_")
        has_no_statistics = name == "batch_norm" and arguments[1] is None
        if name in PASSED or has_no_statistics:
            return arguments[0].clone()
        if self.refuses_gates and (name in GATED or (name in PRODUCTS and _is_gate(arguments))):
            raise InputError(
                "--criterion synflow follows paths of weights, but this model multiplies "
                f"activations with each other (in {name}), as attention and gates do. Use taylor "
                "or fisher."
            )
        result = WITHOUT_TANH.get(name, function)(*arguments, **(options or {}))
        # Behind an embedding, the paths start at its output.
        return _ones(result) if name in ("embedding", "embedding_bag") else result


def _is_gate(operands: Sequence[Any]) -> bool:
    return sum(tensor.requires_grad for tensor in tensors_in(operands)) > 1


class Scorer:
    """The scores depend on the seed, the phase and the model alone, and scoring changes nothing."""

    def __init__(
        self,
        settings: PhaseSettings | AtInitSettings,
        context: Context,
        function: Callable[..., Scores] | None = None,
    ) -> None:
        """Without a `function`, the criterion is looked up in `SCORERS`."""
        self.settings, self.model, self.task = settings, context.model, context.task
        self.function = function or SCORERS[settings.criterion]
        self.label = f"--criterion {settings.criterion}"
        self.wanted = inspect.signature(self.function).parameters
        self.n_scored = 0  # samples, over all rounds
        self._has_warned = False

    def try_out(self, masks: Masks) -> None:
        """Raise InputError before anything trains. The model may be untrained, so any values do."""
        self._called(masks, phase=0, n_batches=1)
        self.n_scored = 0

    def grow(self, masks: Masks, sparsity: float, phase: int, is_last: bool) -> dict[str, Tensor]:
        """Grow the masks by an equal share of what remains in each round, and return them."""
        n_rounds = self.settings.criterion_rounds or usual_rounds(self.settings.criterion)
        start = masks.n_masked / masks.n_weights
        for number, goal in enumerate(phase_sparsities(sparsity, n_rounds, start), 1):
            masks.grow(goal, self.scores(masks, phase), is_last and number == n_rounds)
        return {key: mask.cpu() for key, mask in masks.state_dict().items()}

    def scores(self, masks: Masks, phase: int) -> list[Tensor]:
        """Score the model under these masks, in float64 and without negative values."""
        given = self._called(masks, phase, self.settings.criterion_batches)
        # A criterion that divides by the weight may say anything of one that is gone.
        kept = [mask != 0 for mask in masks.tensors]
        remaining = {name: s[keep] for (name, s), keep in zip(given.items(), kept, strict=True)}
        if unsound := [name for name, scores in remaining.items() if not scores.isfinite().all()]:
            raise InputError(
                f"{self.label} gives NaN or infinity for {listing(unsound)}. A score has to be a "
                "finite number."
            )
        values = torch.cat(list(remaining.values()))
        if len(values) > 1 and values.min() == values.max() and not self._has_warned:
            logger.warning("%s gives all weights one score, so the first ones go.", self.label)
            self._has_warned = True
        parts = self._not_negative(values).split([len(scores) for scores in remaining.values()])
        return [
            values.new_zeros(keep.shape).masked_scatter_(keep, part)
            for keep, part in zip(kept, parts, strict=True)
        ]

    def _not_negative(self, values: Tensor) -> Tensor:
        """The selection takes a negative score for a weight that is gone."""
        if not (values < 0).any():
            return values
        pattern, allocation = self.settings.pattern, self.settings.layers.allocation
        if pattern in ("channel", BLOCK4) or allocation == "lamp":
            return values - values.min()  # these depend on the sizes, not only on the order
        # Ranks, since subtracting a very low score would round the others to one value.
        return values.unique(return_inverse=True)[1].double()

    def _called(self, masks: Masks, phase: int, n_batches: int) -> dict[str, Tensor]:
        """Call the criterion, and return its scores in the order of the masks."""
        seed = derive_seed(self.settings.seed, "criterion", phase)
        with all_forked(), torch.enable_grad():
            model = _differentiable_copy(self.model)
            names = [masks.table[key].name for key in masks.keys]
            weights = {name: model.get_parameter(name) for name in names}
            for weight, mask in zip(weights.values(), masks.tensors, strict=True):
                weight.detach().mul_(mask)
            known = list(model.state_dict())
            offered = {
                "model": lambda: model,
                "weights": lambda: weights,
                "batches": lambda: self.task.plain_batches(self.settings, seed, n_batches),
                "loss": lambda: self.task.plain_loss(self.settings),
                "example": lambda: self.task.example(model).copy(),
            }
            arguments: dict[str, Any] = {
                name: make() for name, make in offered.items() if name in self.wanted
            }
            self.n_scored += sum(map(n_samples_in, arguments.get("batches", ())))
            self.n_scored += "example" in arguments
            reseed_all(seed)
            reseed(seed, self.task.device)
            with self._explaining_errors():
                returned = self.function(**arguments)
        self._check_names(returned, names, known)
        pairs = zip(names, masks.tensors, strict=True)
        return {name: self._checked(name, returned[name], mask) for name, mask in pairs}

    def _check_names(self, returned: Any, needed: Sequence[str], known: Sequence[str]) -> None:
        """Scores for the model's other tensors, such as its biases, do no harm."""
        if not isinstance(returned, Mapping):
            raise InputError(
                f"{self.label} returned a {type(returned).__name__}. It has to return a dict of "
                f"scores by parameter name, such as {needed[0]}."
            )
        for name in (name for name in returned if name not in known and name not in needed):
            raise InputError(
                f"{self.label} has scores for {name!r:.80}, which is no parameter's name."
                f"{suggestion(str(name), needed)}"
            )
        if missing := [name for name in needed if name not in returned]:
            raise InputError(
                f"{self.label} has no scores for {listing(missing)}. Score all that its argument "
                "`weights` holds, or --exclude those layers."
            )

    def _checked(self, name: str, scores: object, mask: Tensor) -> Tensor:
        if isinstance(scores, Tensor) and scores.shape == mask.shape and not scores.is_complex():
            return scores.detach().to(mask.device, torch.float64)
        found = (
            f"{scores.dtype} {list(scores.shape)}"
            if isinstance(scores, Tensor)
            else f"a {type(scores).__name__}"
        )
        raise InputError(
            f"{self.label} gives {found} for {name}. That weight needs a real tensor of its own "
            f"shape, {list(mask.shape)}."
        )

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except NoLoss:
            raise InputError(
                f"{self.label} needs a loss, and these batches have no targets. Pass (inputs, "
                "targets) or a loss of your own, or choose magnitude or synflow."
            ) from None
        except Exception as error:  # the user's own code can raise anything
            if isinstance(error, InputError) or memory_advice(error):
                raise
            frames = [
                f for f in traceback.extract_tb(error.__traceback__) if f.filename != __file__
            ]
            where = f" at line {frames[0].lineno} of {frames[0].filename}" if frames else ""
            raise InputError(
                f"{self.label} failed{where}: {type(error).__name__}: {error}"
            ) from error


def _differentiable_copy(model: nn.Module) -> nn.Module:
    """Make a copy in evaluation mode, in which gradients reach every weight, even a frozen one."""
    copy = plain_copy(model).eval()
    for parameter in copy.parameters():
        parameter.requires_grad_(parameter.is_floating_point())
    for layer in copy.modules():
        if isinstance(layer, nn.RNNBase):  # cuDNN has no backward pass in evaluation mode
            layer.train().dropout = 0.0
    return copy
