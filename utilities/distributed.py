"""Working as one of several processes under torchrun. In a single process, all of this is trivial.

Decisions and small numbers travel over gloo, on the CPU, so that they never wait for a GPU.
The terminal and the store ask for the rank, so torch is imported only where there are others.
"""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

if TYPE_CHECKING:
    from torch import Tensor, nn

P = ParamSpec("P")
T = TypeVar("T")

# The others wait while the main process checks ImageNet, or waits for another run's lock.
TIMEOUT = timedelta(days=1)


def is_launched() -> bool:
    """Tell whether torchrun started several processes. Slurm sets WORLD_SIZE too."""
    return "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


@contextmanager
def joined() -> Iterator[None]:
    """Join the other processes for the block, if torchrun started any."""
    if not is_launched():
        yield
        return
    import torch
    import torch.distributed as dist

    # Imported after joining, it would keep the group alive in its default arguments. Gloo's threads
    # would then outlive the interpreter, which now and then aborts a process that has finished.
    import torch.distributed.nn

    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
    dist.init_process_group(backend, timeout=TIMEOUT)
    yield
    # Not after an error: NCCL would wait for the others, and torchrun for this process to end.
    dist.destroy_process_group()


def _group() -> Any:
    """Return `torch.distributed` once the processes have joined, and None before."""
    dist = sys.modules.get("torch.distributed")
    return dist if dist and dist.is_initialized() else None


def size() -> int:
    return dist.get_world_size() if (dist := _group()) else 1


def rank() -> int:
    return dist.get_rank() if (dist := _group()) else 0


def local_rank() -> int:
    return int(os.environ["LOCAL_RANK"]) if _group() else 0


def is_main() -> bool:
    """The main process alone writes, tracks and prints."""
    return rank() == 0


def only_on_main(action: Callable[P, None]) -> Callable[P, None]:
    """Decorate a function that the other processes skip, without waiting."""

    @functools.wraps(action)
    def guarded(*arguments: P.args, **options: P.kwargs) -> None:
        if is_main():
            action(*arguments, **options)

    return guarded


def on_main(action: Callable[[], T]) -> T:
    """The main process acts, while the others wait for its result."""
    if size() == 1:
        return action()
    import torch

    result: list[Any] = [action() if is_main() else None]
    _group().broadcast_object_list(result, device=torch.device("cpu"))
    return result[0]


def main_first(action: Callable[[], T]) -> T:
    """Every process acts, but the others only after the main one has filled any caches."""
    results = []
    on_main(lambda: results.append(action()))
    return results[0] if results else action()


def summed(values: Tensor) -> Tensor:
    """Add the values up over the processes, in place."""
    if size() > 1:
        _group().all_reduce(values)
    return values


def gathered(rows: Tensor, n_rows: int) -> Tensor:
    """Join the processes' `own_part`s of a batch. Gradients flow back to each of them."""
    if size() == 1:
        return rows
    import torch

    own = own_part(0, n_rows)
    before, after = (rows.new_zeros(n, *rows.shape[1:]) for n in (own.start, n_rows - own.stop))
    whole = torch.cat([before, rows, after])
    summed(whole.detach())  # in place, unseen by autograd; the hook is the sum's backward pass
    if whole.requires_grad:
        whole.register_hook(lambda grad: summed(grad.clone(memory_format=torch.contiguous_format)))
    return whole


def largest(value: int) -> int:
    if size() == 1:
        return value
    import torch
    import torch.distributed as dist

    values = torch.tensor(value)
    dist.all_reduce(values, dist.ReduceOp.MAX)
    return int(values)


def share_buffers(model: nn.Module) -> None:
    """Give every process the main one's buffers, since each BatchNorm saw different samples."""
    if size() > 1:
        for buffer in model.buffers():
            _group().broadcast(buffer, 0)


def own_part(first: int, end: int) -> range:
    """Return this process's samples of a batch, which may be none if the batch is short."""
    share, rest = divmod(end - first, size())
    start = first + rank() * share + min(rank(), rest)
    return range(start, start + share + (rank() < rest))
