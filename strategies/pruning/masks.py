"""Masks over the prunable weights, and the exact global selection that sets them."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from utilities.metrics.layers import prunable_weights
from utilities.metrics.weights import n_to_prune
from utilities.training.optimizers import gradient, mask_state


def all_but_smallest(scores: Tensor, count: int) -> Tensor:
    """False at exactly `count` smallest entries of a vector. Among ties, the earliest go first."""
    if count == 0:
        return torch.ones_like(scores, dtype=torch.bool)
    return (by_partition if scores.device.type == "cpu" else by_sorting)(scores, count)


def by_partition(scores: Tensor, count: int) -> Tensor:
    """For a CPU, where NumPy's vectorised partition is several times faster than kthvalue."""
    values = scores.numpy()
    threshold = np.partition(values, count - 1)[count - 1]
    keep = values > threshold
    if n_spared := len(values) - count - np.count_nonzero(keep):
        keep[np.flatnonzero(values == threshold)[-n_spared:]] = True
    return torch.from_numpy(keep)


def by_sorting(scores: Tensor, count: int) -> Tensor:
    """For a GPU: nothing is read back, and no index of a tied value is relied on."""
    threshold = scores.sort().values[count - 1]
    tied = scores == threshold
    n_tied_to_drop = count - (scores < threshold).sum()
    return (scores > threshold) | (tied & (tied.cumsum(0) > n_tied_to_drop))


class Masks:
    """One 0/1 tensor per prunable weight, with that weight's type and memory layout."""

    def __init__(self, model: nn.Module) -> None:
        named = prunable_weights(model)
        self.keys = list(named)
        self.weights = list(named.values())
        self.tensors = [torch.ones_like(weight) for weight in self.weights]
        self.n_weights = sum(weight.numel() for weight in self.weights)

    @property
    def n_masked(self) -> int:
        return self.n_weights - sum(int(mask.count_nonzero()) for mask in self.tensors)

    def magnitudes(self) -> list[Tensor]:
        return list(torch._foreach_abs([weight.detach() for weight in self.weights]))

    def gradients(self) -> list[Tensor]:
        return [gradient(weight) for weight in self.weights]

    def select(self, sparsity: float, scores: Sequence[Tensor] | None = None) -> None:
        """Mask the weights of lowest score (default: magnitude), whatever was masked before."""
        flat = torch.cat([score.flatten() for score in scores or self.magnitudes()])
        keep = all_but_smallest(flat, n_to_prune(sparsity, self.n_weights))
        # As uint8, because converting bool to float is slow on a CPU.
        parts = keep.view(torch.uint8).split([mask.numel() for mask in self.tensors])
        shaped = [part.view(mask.shape) for part, mask in zip(parts, self.tensors, strict=True)]
        torch._foreach_copy_(self.tensors, shaped)

    def grow(self, sparsity: float, scores: Sequence[Tensor] | None = None) -> None:
        """Like `select`, but what is masked stays masked. Scores must not be negative."""
        if n_to_prune(sparsity, self.n_weights) > self.n_masked:
            pairs = zip(scores or self.magnitudes(), self.tensors, strict=True)
            self.select(sparsity, [score.masked_fill(mask == 0, -1) for score, mask in pairs])

    def zero_weights(self) -> None:
        for weight, mask in self.pairs():
            weight.detach().masked_fill_(mask == 0, 0)

    def zero_gradients(self) -> None:
        # A frozen weight has no gradient.
        if pairs := [
            (weight.grad, mask) for weight, mask in self.pairs() if weight.grad is not None
        ]:
            torch._foreach_mul_([grad for grad, _ in pairs], [mask for _, mask in pairs])

    def zero_momentum(self, optimizer: Optimizer) -> None:
        mask_state(optimizer, self.pairs())

    def pairs(self) -> Iterable[tuple[nn.Parameter, Tensor]]:
        return zip(self.weights, self.tensors, strict=True)

    def state_dict(self) -> dict[str, Tensor]:
        return {key: mask.bool() for key, mask in zip(self.keys, self.tensors, strict=True)}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for key, mask in zip(self.keys, self.tensors, strict=True):
            if key in state:
                mask.copy_(state[key])
