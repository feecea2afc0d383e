"""What a pruning method does not reach in a model, and where it acts in an unusual way."""

from collections.abc import Iterable, Mapping, Sequence

from torch import nn

from strategies.pruning.masks import included_weights
from utilities.metrics.layers import LeftAlone, is_large, layer_name, prunable, unprunable_tensors
from utilities.metrics.reparametrizations import SpectralNormed
from utilities.names import listing
from utilities.training.parameters import last_layer_name


def left_alone(
    model: nn.Module, exclude: Iterable[str] | None, spared: Mapping[str, str]
) -> list[LeftAlone]:
    """The large tensors that were not pruned, largest first. `spared` is as in `Context`."""
    included, found = included_weights(model, exclude), unprunable_tensors(model)
    for key, weight in prunable(model).items():
        reason = spared.get(key, None if key in included else "named by --exclude")
        if reason and is_large(n_values := weight.form.stored.numel(), model):
            found.append(LeftAlone(weight.name, n_values, reason))
    return sorted(found, key=lambda tensor: -tensor.n_values)


def rescaling_notices(model: nn.Module, exclude: Iterable[str] | None) -> list[str]:
    table = prunable(model)
    weights = (table[key] for key in included_weights(model, exclude))
    if names := [layer_name(w.name) for w in weights if isinstance(w.form, SpectralNormed)]:
        return [
            f"Spectral normalisation acts on {listing(names)}. Pruning leaves the remaining "
            "weights there as they are, but any later training rescales them to a norm of 1."
        ]
    return []


def lost_class_warning(model: nn.Module, class_names: Sequence[str] = ()) -> str | None:
    """One class without weights is harmless, since softmax scores the others against it. A last
    layer without any weight gets the warning of an emptied layer instead. Unnamed classes are
    numbered.
    """
    last_layer = model.get_submodule(last_layer_name(model))
    head = next((w for w in prunable(model).values() if w.layer is last_layer), None)
    if head is None:
        return None
    n_outputs = head.form.stored.shape[head.output_axis]
    if len(class_names := class_names or [str(n) for n in range(n_outputs)]) != n_outputs:
        return None
    has_weights = head.form.value().movedim(head.output_axis, 0).flatten(1).any(1).tolist()
    lost = [label for label, is_kept in zip(class_names, has_weights, strict=True) if not is_kept]
    if not 1 < len(lost) < len(class_names):
        return None
    name = layer_name(head.name)
    return (
        f"Pruning has left {name} no weight for the classes {listing(lost)}, so that layer cannot "
        f"tell them apart. --exclude {name} keeps it whole."
    )
