"""How much a change of one weight changes the model's outputs, without running it again."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from models.kernels.choice import FusedPasses
from strategies.pruning.reconstruction.matrices import as_matrices
from utilities.calls import Inputs
from utilities.data.batch_roles import positions_of
from utilities.metrics.layers import prunable
from utilities.metrics.reparametrizations import plain_copy
from utilities.seeding import generator_for

MOST_GRADIENTS = 8  # of each weight. Further batches add to those, as their signs are independent.


class Damage:
    """Each batch's outputs are summed with random signs. A change moves that sum by its product
    with the sum's gradient, and the square of that is on average the outputs' squared change.
    A weight's rows count as independent, which makes a few batches enough.
    """

    def __init__(self, model: nn.Module, batches: Iterable[Inputs]) -> None:
        plain = plain_copy(model).eval().requires_grad_(False)
        by_name, table = prunable(plain), prunable(model)
        weights = {key: by_name[weight.name] for key, weight in table.items()}
        tensors = [weight.form.stored.requires_grad_() for weight in weights.values()]
        self._gradients: dict[str, list[Tensor]] = {key: [] for key in weights}
        fused = FusedPasses(plain)
        for number, batch in enumerate(batches):
            # cuDNN has no gradient of a recurrent layer in evaluation mode.
            with torch.enable_grad(), torch.backends.cudnn.flags(enabled=False):
                counted = positions_of(batch).in_outputs(fused(batch))
            outputs = [tensor for tensor in counted if tensor.requires_grad]
            generator = generator_for("signs", number)
            signs = [torch.randn(t.shape, generator=generator).sign_().to(t) for t in outputs]
            if not outputs:
                continue
            found = torch.autograd.grad(outputs, tensors, signs, materialize_grads=True)
            for (key, weight), gradient in zip(weights.items(), found, strict=True):
                kept, matrices = self._gradients[key], as_matrices(weight, gradient)
                if len(kept) < MOST_GRADIENTS:
                    kept.append(matrices)
                else:
                    kept[number % MOST_GRADIENTS] = kept[number % MOST_GRADIENTS] + matrices

    def reaches(self, key: str) -> bool:
        """A weight that acts only in training, or feeds a layer of zeros, shows no damage."""
        return any(gradient.any() for gradient in self._gradients[key])

    def of(self, key: str, change: Tensor, group: int | slice = slice(None)) -> float:
        """For a change of the weight's matrices, or of those of one group."""
        moves = ((gradient[group] * change).sum(-1) for gradient in self._gradients[key])
        return sum(float(move.square().sum()) for move in moves)
