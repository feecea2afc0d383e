"""The supernet: the widths that a search may choose, and a transformer that runs behind gates.

A gate on a layer's outputs is a factor on its rows. So each pass slices and scales the full-size
parameters, and runs timm's own forward on them. Steps get cheaper as units die, while the
optimizer, checkpoints and other processes see fixed shapes.
"""

import copy
import itertools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.func import functional_call

from models.structure.vit_widths import EMBEDDING, Axis, Subnet, axes_of, narrow
from utilities.tensors import Weights

Shape = tuple[int, int]  # groups and channels
FIRST_LOGIT_SPREAD = 0.01
SHARPNESS_LIMITS = (0.05, 0.95)  # the tangent has poles at 0 and 1
ATTENTION_SCORE_WEIGHT, OTHER_SCORE_WEIGHT = 4e-4, 1e-4
# These parameters have the embedding's width too, but exist only during the search.
EXTRA_AXES = [Axis("mask_token", 2, is_gated=True), Axis("decoder.weight", 1)]


def candidates(subnet: Subnet, searched: Collection[str], head_step: int) -> dict[str, list[Shape]]:
    """List each dimension's candidate shapes. The full shape is always there, and comes last."""

    def grid(family: str, first: int, step: int, full: int) -> list[int]:
        return [*range(max(first, 1), full, max(step, 1)), full] if family in searched else [full]

    grids = {}
    for name, (n_groups, width) in subnet.shapes().items():
        heads = grid("heads", head_step, head_step, n_groups)
        if name == EMBEDDING:
            channels = grid("embedding", width // 2, min(width // 32, 12), width)
        else:
            family = "mlp" if name.endswith("mlp") else "head_channels"
            channels = grid(family, width // 4, width // 8, width)
        grids[name] = list(itertools.product(heads, channels))
    return grids


@dataclass(frozen=True)
class Costs:
    """A cost is the multiply-adds of all matrix products for one image, attention's included."""

    n_tokens: int
    per_channel: int  # the multiply-adds outside the blocks, for each channel of the embedding

    @classmethod
    def of(cls, model: Any) -> Self:
        n_patches, heads = model.patch_embed.num_patches, 1 + hasattr(model, "head_dist")
        projection = n_patches * model.patch_embed.proj.weight[0].numel()
        return cls(
            n_patches + model.num_prefix_tokens, projection + heads * model.head.out_features
        )

    def of_widths(self, widths: Mapping[str, Any]) -> Any:
        """`widths` has each dimension's number of units, or its expectation as a tensor."""
        embedding, n = widths[EMBEDDING], self.n_tokens
        attention, mlp = (
            sum(width for name, width in widths.items() if name.endswith(family))
            for family in ("attn", "mlp")
        )
        return embedding * (self.per_channel + n * (4 * attention + 2 * mlp)) + 2 * n**2 * attention

    def of_shapes(self, shapes: Mapping[str, Shape]) -> int:
        return int(self.of_widths({name: n_units(shape) for name, shape in shapes.items()}))


def n_units(shape: Shape) -> int:
    return shape[0] * shape[1]


class Dimension(nn.Module):
    """One searchable width: a logit for each candidate shape, and a score for each unit.

    The units form a table of groups by channels. The parameters keep their shapes while units die,
    and all else covers only the living ones. Along an unsearched axis, units share one score.
    """

    def __init__(self, shapes: Sequence[Shape], norms: Tensor, score_weight: float) -> None:
        """`norms` has the full shape. The initial scores rank the units as their norms do."""
        super().__init__()
        self.shapes, self.full, self.score_weight = list(shapes), shapes[-1], score_weight
        shared = [axis for axis in (0, 1) if len({shape[axis] for shape in shapes}) == 1]
        norms = norms.square().sum(shared, keepdim=True) if shared else norms
        quantiles = (_ranks(-norms.flatten(), 0) + 0.5) / norms.numel()
        self.scores = nn.Parameter((2 + 0.2 * torch.special.ndtri(quantiles)).view(norms.shape))
        self.logits = nn.Parameter((FIRST_LOGIT_SPREAD * torch.rand(len(shapes))).to(norms))
        self.multipliers = nn.Parameter(torch.ones_like(norms))  # the gate, once it is finished
        self.live = list(range(len(shapes)))
        self._keep(*self._top(self.full, torch.ones_like(norms, dtype=torch.bool)))

    @property
    def is_finished(self) -> bool:
        return len(self.live) == 1

    def log_probabilities(self) -> Tensor:
        """Return the log-probability of each live candidate."""
        return self.logits.index_select(0, self._live).log_softmax(0)

    def expected_width(self) -> Tensor | int:
        if self.is_finished:
            return n_units(self.shape)
        return self.log_probabilities().exp() @ self._live_sizes

    def survival(self) -> Tensor:
        """Return for each living unit the probability of the candidates that keep its rank."""
        scores = self._of_alive(self.scores).detach()
        by_rank = (self.log_probabilities().exp().view(-1, 1, 1) * self._live_boxes).sum(0)
        return by_rank.index_select(0, _ranks(scores.sigmoid().sum(1), 0)).gather(
            1, _ranks(scores, 1)
        )

    def gate(self, blend: float) -> Tensor:
        """Return the paper's bi-mask for each of `units`. `blend` is the scores' share in it."""
        if len(self.shapes) == 1:
            gate = torch.ones_like(self.scores)
        elif self.is_finished:
            gate = self._of_alive(self.multipliers)
        else:
            gate = blend * self._of_alive(self.scores).sigmoid() + (1 - blend) * self.survival()
        return gate.expand(self.shape).flatten()

    def penalty(self, terms: Collection[str]) -> Tensor:
        """Return the adaptive one-hot loss. The dimension must be unfinished."""
        log_p, n = self.log_probabilities(), len(self.live)
        sharpness = ((log_p.exp() - 1 / n).square().sum() / (1 - 1 / n)).clamp(*SHARPNESS_LIMITS)
        parts = {
            "entropy": -(log_p.exp() * log_p).sum(),
            "variance": torch.tan(math.pi * (0.5 - sharpness)) / n,
            "scores": self.score_weight * self._of_alive(self.scores).sigmoid().sum(),
        }
        return torch.stack([parts[term] for term in terms]).sum()

    @torch.no_grad()
    def restrict(self, live: Sequence[int], blend: float) -> None:
        """Keep only these candidates, and as many of the best units as the largest of them need.

        One candidate finishes the dimension. It may be a dead one, whose missing units then come
        back as they were when they died.
        """
        was_alive, was_finished = self._alive(), self.is_finished
        self.live = sorted(live)
        n_groups, n_channels = (max(self.shapes[k][axis] for k in live) for axis in (0, 1))
        self._keep(*self._top((n_groups, n_channels), was_alive))
        if self.is_finished and not was_finished:
            survival = was_alive & self._alive()
            self.multipliers.copy_(blend * self.scores.sigmoid() + (1 - blend) * survival)

    def importance(self, shape: Shape) -> float:
        """Return the mean importance of the units that widening to this shape would add."""
        alive = self._alive()
        rows, columns = self._top(shape, alive)
        is_new = ~alive[rows[:, None], columns]
        return float(self.scores.detach()[rows[:, None], columns][is_new].sigmoid().mean())

    def get_extra_state(self) -> dict[str, Any]:
        return {"live": self.live, "rows": self._rows, "columns": self._columns}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self.live = state["live"]
        self._keep(*(state[key].to(self.scores.device) for key in ("rows", "columns")))

    def _alive(self) -> Tensor:
        alive = torch.zeros_like(self.scores, dtype=torch.bool)
        alive[self._rows[:, None], self._columns] = True
        return alive

    def _top(self, shape: Shape, alive: Tensor) -> tuple[Tensor, Tensor]:
        """Return the best scores' rows and columns. Dead units rank last, and add to no group."""
        importance = self.scores.detach().sigmoid()
        n_rows, n_columns = map(min, shape, importance.shape)
        by_group = (importance * alive).sum(1).where(alive.any(1), importance.mean(1) - 1)
        rows = _best(by_group, n_rows)
        return rows, _best((importance - (~alive).float())[rows], n_columns)

    def _keep(self, rows: Tensor, columns: Tensor) -> None:
        """Keep these units, and prepare their indices so that no step waits for a copy."""
        self._rows, self._columns, device = rows, columns, rows.device
        groups = rows if len(self.scores) > 1 else torch.arange(self.full[0], device=device)
        channels = (
            columns if self.scores.shape[1] > 1 else torch.arange(self.full[1], device=device)
        )
        units = groups[:, None] * self.full[1] + channels
        self.units = units.flatten()  # the living ones, as positions in the full width
        self.shape = len(units), units.shape[1]
        self._live = torch.tensor(self.live, device=device)
        limits = torch.tensor([self.shapes[k] for k in self.live], device=device)
        self._live_sizes = limits.prod(1).float()
        row_ranks, column_ranks = (torch.arange(n, device=device) for n in columns.shape)
        is_kept = (row_ranks[:, None] < limits[:, :1, None]) & (column_ranks < limits[:, 1:, None])
        self._live_boxes = is_kept.float()

    def _of_alive(self, values: Tensor) -> Tensor:
        return values.index_select(0, self._rows).gather(1, self._columns)


def _ranks(values: Tensor, axis: int) -> Tensor:
    """Rank the values along an axis, with 0 for the largest."""
    return values.argsort(dim=axis, descending=True, stable=True).argsort(dim=axis)


def _best(values: Tensor, count: int) -> Tensor:
    """Return the sorted positions of the largest values along the last axis."""
    return values.argsort(dim=-1, descending=True, stable=True)[..., :count].sort().values


class Supernet(nn.Module):
    def __init__(
        self, model: Any, candidates: Mapping[str, Sequence[Shape]], window: int | None, eps: float
    ) -> None:
        """`window` and `eps` standardise the pixels that the decoder predicts."""
        super().__init__()
        self.model, self.axes = model, axes_of(model)
        projection = model.patch_embed.proj.weight
        self.patch = projection.shape[-1]
        self.window, self.eps = window or (3 * self.patch - 1) | 1, eps
        self.dimensions = {
            name: Dimension(
                shapes,
                unit_norms(model, self.axes[name]).view(shapes[-1]),
                ATTENTION_SCORE_WEIGHT if name.endswith("attn") else OTHER_SCORE_WEIGHT,
            )
            for name, shapes in candidates.items()
        }
        self.searched = nn.ModuleList(self.dimensions.values())
        self.mask_token = nn.Parameter((0.02 * torch.randn(1, 1, model.embed_dim)).to(projection))
        self.decoder = nn.Linear(model.embed_dim, projection[0].numel()).to(projection.device)
        self.blend, self.n_hidden = 0.0, 0  # the schedules set them
        self._shells: dict[Subnet, _Shell] = {}

    def subnet(self) -> Subnet:
        """Return the widths of the living units."""
        return Subnet.of_shapes({name: d.shape for name, d in self.dimensions.items()})

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the logits, and the reconstruction loss if patches are hidden."""
        weights, shell = self.fused_weights(), self._shell().train(self.training)
        token, decoder = (weights.pop(axis.key) for axis in EXTRA_AXES)
        hidden = None
        if self.training and self.n_hidden:
            n_patches = self.model.patch_embed.num_patches
            hidden = hidden_patches(len(images), n_patches, self.n_hidden, images.device)
        named = {f"model.{key}": weight for key, weight in weights.items()}
        logits, tokens = functional_call(shell, named, (images, hidden, token), tie_weights=False)
        if hidden is None:
            return logits, None
        predictions = nn.functional.linear(tokens, decoder, self.decoder.bias)
        with torch.autocast(images.device.type, enabled=False):
            targets = standardised(images, self.window, self.eps)
            return logits, reconstruction_loss(predictions, targets, hidden, self.patch)

    def fused_weights(self) -> Weights:
        """Return the weights of the living units, with the gates multiplied in."""
        weights = dict(self.model.named_parameters())
        weights |= {axis.key: self.get_parameter(axis.key) for axis in EXTRA_AXES}
        for name, dimension in self.dimensions.items():
            axes = self.axes[name] + (EXTRA_AXES if name == EMBEDDING else [])
            with torch.autocast(self.mask_token.device.type, enabled=False):
                gate = dimension.gate(self.blend)
            weights |= sliced(weights, axes, dimension.units, dimension.shape, dimension.full, gate)
        return weights

    @torch.no_grad()
    def extracted(self) -> nn.Module:
        """Return a plain model that computes what the supernet does now."""
        return narrowed_copy(self.model, self.subnet(), self.fused_weights())

    def _shell(self) -> "_Shell":
        if (subnet := self.subnet()) not in self._shells:
            model = copy.deepcopy(self.model).to("meta")
            narrow(model, subnet)
            self._shells = {subnet: _Shell(model)}
        return self._shells[subnet]


class _Shell(nn.Module):
    """A model of the right widths and without weights, which also returns its patch tokens."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, images: Tensor, hidden: Tensor | None, token: Tensor
    ) -> tuple[Tensor, Tensor]:
        def hide(_module: nn.Module, _inputs: object, patches: Tensor) -> Tensor:
            # This precedes the positions, or all hidden patches would be predicted alike.
            if hidden is None:
                return patches
            return token.to(patches).where(hidden[..., None], patches)

        with self.model.patch_embed.register_forward_hook(hide):
            tokens = self.model.forward_features(images)
        return self.model.forward_head(tokens), tokens[:, self.model.num_prefix_tokens :]


def narrowed_copy(model: nn.Module, subnet: Subnet, weights: Weights) -> nn.Module:
    narrowed = copy.deepcopy(model)
    narrow(narrowed, subnet)
    narrowed.load_state_dict({key: weights[key] for key in narrowed.state_dict()})
    return narrowed


def sliced(
    weights: Mapping[str, Tensor],
    axes: Sequence[Axis],
    units: Tensor,
    shape: Shape,
    full: Shape,
    gate: Tensor,
) -> Weights:
    """Slice one dimension's tensors to these units, which form `shape`, and apply the gate."""
    results = {}
    for key, axis, is_gated, n_parts in axes:
        weight, factors = weights[key], gate
        if n_parts > 1:
            # Attention scales by its own head width, and the queries make up for the difference.
            factors = torch.cat([gate * math.sqrt(shape[1] / full[1]), gate, gate])
        if shape != full:
            parts = weight.unflatten(axis, (n_parts, -1))
            weight = parts.index_select(axis + 1, units).flatten(axis, axis + 1)
        if is_gated:
            weight = weight * factors.view(-1, *[1] * (weight.dim() - 1 - axis))
        results[key] = weight
    return results


@torch.no_grad()
def unit_norms(model: nn.Module, axes: Sequence[Axis]) -> Tensor:
    """Return each unit's norm over all the weights that read or write it."""
    squares = []
    for key, axis, _, n_parts in axes:
        if key.endswith("weight") and (weight := model.get_parameter(key)).dim() > 1:
            squares.append(weight.square().movedim(axis, 0).flatten(1).sum(1).view(n_parts, -1))
    return torch.cat(squares).sum(0).sqrt()


def hidden_patches(n_images: int, n_patches: int, n_hidden: int, device: torch.device) -> Tensor:
    """Draw a mask that is true at `n_hidden` patches of each image."""
    return torch.rand(n_images, n_patches, device=device).argsort(1) < n_hidden


def standardised(images: Tensor, window: int, eps: float) -> Tensor:
    """Standardise each pixel within the part of its window that lies in the image."""

    def band(length: int) -> Tensor:
        positions = torch.arange(length, device=images.device)
        return ((positions[:, None] - positions).abs() <= window // 2).float()

    # Two matrix products sum all windows, far faster than pooling with a large kernel.
    rows, columns = band(images.shape[2]), band(images.shape[3])
    counts = rows.sum(1, keepdim=True) * columns.sum(1)
    mean, mean_square = (rows @ values @ columns / counts for values in (images, images.square()))
    variance = (mean_square - mean.square()).clamp(min=0) * counts / (counts - 1)
    return (images - mean) / (variance + eps).sqrt()


def reconstruction_loss(predictions: Tensor, targets: Tensor, hidden: Tensor, patch: int) -> Tensor:
    """Return the mean absolute error over the hidden patches. `targets` are whole images."""
    by_patch = targets.unfold(2, patch, patch).unfold(3, patch, patch).permute(0, 2, 3, 1, 4, 5)
    errors = (predictions.float() - by_patch.flatten(3).flatten(1, 2)).abs().mean(2)
    return (errors * hidden).sum() / hidden.sum()
