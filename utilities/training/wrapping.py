"""What stands between the loop and a stage's module: several processes, and faster kernels."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils._pytree import tree_map_only

from utilities import distributed
from utilities.calls import Inputs, Relay, feed
from utilities.training.cpu_kernels import fast_kernels
from utilities.training.optimizers import training
from utilities.training.repeatable_pooling import repeatable_pooling


class Wrapped(Relay):
    """Only for the forward pass: checkpoints and measurements keep using the module itself."""

    def __init__(
        self,
        module: nn.Module,
        optimizer: Optimizer,
        is_built_in: bool,
        is_compiled: bool,
        uses_cuda_graphs: bool,
        skips_parameters: bool = False,
    ) -> None:
        super().__init__(module)
        self.device = next(module.parameters()).device
        self.parallel: DistributedDataParallel | None = None
        if distributed.size() > 1:
            with training(module, optimizer):  # so that it expects no gradient of what is frozen
                module = self.parallel = DistributedDataParallel(
                    module, find_unused_parameters=skips_parameters or not is_built_in
                )
        if is_compiled:
            # Or a sweep's later runs would pass the recompile limit and run eagerly.
            torch.compiler.reset()
            # The compiler has a flag of its own, which only this call sets.
            torch.use_deterministic_algorithms(
                torch.are_deterministic_algorithms_enabled(),
                warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
            )
        self.takes_stand_ins = is_built_in and not is_compiled
        self.uses_cuda_graphs = is_compiled and uses_cuda_graphs
        mode = "reduce-overhead" if self.uses_cuda_graphs else None
        self.run: Any = torch.compile(module, mode=mode, dynamic=False) if is_compiled else module

    def forward(self, inputs: Inputs) -> Any:
        with repeatable_pooling(self.device):
            if not self.uses_cuda_graphs:
                with fast_kernels(self.device) if self.takes_stand_ins else nullcontext():
                    return feed(self.run, inputs)
            torch.compiler.cudagraph_mark_step_begin()
            # The next replay overwrites a graph's outputs, of which a module may have several.
            return tree_map_only(Tensor, Tensor.clone, self.run(inputs))

    def exchanging_gradients(self, enabled: bool) -> AbstractContextManager[Any]:
        """The processes need to average their gradients only after a batch's last chunk."""
        return nullcontext() if enabled or self.parallel is None else self.parallel.no_sync()
