"""One training step: set the rate, run forward and backward by chunks, clip, and update."""

import math
import re
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from models.kernels.choice import FusedPasses, kernels_for
from models.kernels.stand_ins import PYTORCH, fast_kernels, repeatable_pooling
from models.quantized.layers import QuantizedLayer
from models.registry import ARCHITECTURES
from strategies.base import Stage, Strategy
from strategies.training.objectives import Outcome
from strategies.training.optimizers import optimized_parameters, set_rate, training
from utilities import distributed
from utilities.calls import Inputs, Relay, feed
from utilities.data.batch import Batch
from utilities.devices import tf32_convolutions
from utilities.errors import InputError
from utilities.modes import save_buffers
from utilities.nesting import mapped
from utilities.seeding import forked
from utilities.settings.common import UpdateSettings


def autocast_dtype(settings: UpdateSettings, device: torch.device) -> torch.dtype:
    is_amp = settings.use_amp and device.type == "cuda"
    dtype: torch.dtype = getattr(torch, "float16" if is_amp else settings.precision)
    return dtype


def choose_kernels(
    model: nn.Module, settings: UpdateSettings, device: torch.device, are_own_wanted: bool
) -> str:
    """Choose prunelab's training kernels if they can take such steps, and else PyTorch's."""
    is_plain = device.type == "cpu" and settings.precision == "float32" and not settings.compile
    return kernels_for(model) if are_own_wanted and is_plain else PYTORCH


class Updater:
    def __init__(self, strategy: Strategy[Any], stage: Stage, device: torch.device) -> None:
        self.strategy, self.stage, self.device = strategy, stage, device
        self.settings = settings = strategy.settings
        self.parameters = optimized_parameters(stage.optimizer)
        self.dtype = autocast_dtype(settings, device)
        is_scaled = self.dtype == torch.float16 or settings.loss_scale is not None
        self.scaler = torch.GradScaler(
            device.type, settings.loss_scale or 2.0**16, enabled=is_scaled
        )
        # A CUDA graph owns its gradients, so they cannot add up over several passes.
        is_one_pass = settings.chunk_size is None and not settings.adapt_grad_norm
        self.module = Wrapped(
            stage.module,
            stage.optimizer,
            settings.arch in ARCHITECTURES,
            settings.compile,
            device.type == "cuda" and is_one_pass,
            stage.changes_shape,
        )
        # TF32 or Winograd would round a quantized model's values across the steps of their grids.
        modules = (*strategy.model.modules(), *stage.module.modules())
        is_float = not any(isinstance(module, QuantizedLayer) for module in modules)
        self.rounding = tf32_convolutions if device.type == "cuda" and is_float else nullcontext
        self.passes = FusedPasses(stage.module, None if is_float else False)
        # Groups that stand for optimizers of their own are clipped apart.
        self.parts: dict[str | None, list[nn.Parameter]] = {}
        for group in stage.optimizer.param_groups:
            self.parts.setdefault(group.get("part"), []).extend(group["params"])
        self.norm_factor = 1.0  # of the adaptive gradient norm

    def update(self, batch: Batch, step: int) -> tuple[Outcome, Tensor | None]:
        """Return the batch's outcome and, if it is clipped or scaled, the gradient's own norm."""
        settings, strategy, optimizer = self.settings, self.strategy, self.stage.optimizer
        set_rate(optimizer, self.stage.schedule(step))
        strategy.before_step(step)
        if settings.adapt_grad_norm and step % settings.adapt_grad_norm == 0:
            self.norm_factor = self.measure_norm_factor(batch, step)
        try:
            outcome = self._backward(batch, self.norm_factor, is_penalised=True)
        except RuntimeError as error:
            if match := re.search(r"(\w+).* does not have a deterministic impl", str(error)):
                raise InputError(
                    f"The model needs {match[1]}, which PyTorch cannot repeat bit for bit on "
                    f"{self.device}. Pass --deterministic False."
                ) from None
            raise
        self.scaler.unscale_(optimizer)
        strategy.after_backward(step)
        # The norm also tells, without a read-back, whether loss scaling will skip this step.
        norm = _norm_of(self.parameters) if settings.clip_norm or self.scaler.is_enabled() else None
        if settings.clip_norm and norm is not None:
            for part in self.parts.values():
                own_norm = norm if len(self.parts) == 1 else _norm_of(part)
                nn.utils.clip_grads_with_norm_(part, settings.clip_norm, own_norm)
        strategy.before_update(step)
        self.scaler.step(optimizer)  # skipped if scaled gradients overflowed
        self.scaler.update(settings.loss_scale)
        strategy.after_step(step)
        return outcome.counted(batch), norm

    def _backward(self, batch: Batch, factor: float = 1.0, is_penalised: bool = False) -> Outcome:
        """Leave the gradient of `factor` times the batch's mean loss, plus the penalty."""
        return self.passes.attempt(lambda: self._run_chunks(batch, factor, is_penalised))

    def _run_chunks(self, batch: Batch, factor: float, is_penalised: bool) -> Outcome:
        penalty = self.strategy.penalty() if is_penalised else None
        for parameter in self.parameters:  # zero_grad's bookkeeping shows in a small model's step
            parameter.grad = None
        chunks = batch.chunks(self.settings.chunk_size)
        losses, logits, targets = [], [], []
        # DistributedDataParallel averages over the processes, whatever their numbers of samples.
        factor *= batch.share * distributed.size()
        for chunk in chunks:
            is_last = chunk is chunks[-1]
            with self.module.exchanging_gradients(is_last), self.rounding():
                with (
                    torch.autocast(self.device.type, self.dtype, self.dtype != torch.float32),
                    self.passes.fusing(),
                ):
                    outcome = self.stage.objective(self.module, chunk)
                share = len(chunk) / len(batch)
                loss = outcome.loss if len(chunks) == 1 else outcome.loss * share
                total = loss if factor == 1 else loss * factor
                if penalty is not None and chunk is chunks[0]:
                    total = total + penalty
                self.scaler.scale(total).backward()
            losses.append(loss.detach())
            logits.append(outcome.logits.detach())
            targets.append(outcome.targets)
        if len(chunks) == 1:
            return outcome
        return Outcome(torch.stack(losses).sum(), torch.cat(logits), torch.cat(targets))

    def measure_norm_factor(self, batch: Batch, step: int) -> float:
        """Measure how much longer one duplicate's gradient is than that of all together (Hoffer et
        al., "Augment your batch", 2020). The buffers and the random stream stay as they are.
        """

        def norm(part: Batch) -> float:
            self._backward(part)
            self.strategy.after_backward(step)
            return float(_norm_of(self.parameters))

        restore_buffers = save_buffers(self.stage.module)
        with forked(self.device):
            alone = [norm(batch.only_copy(number)) for number in range(batch.n_copies)]
            together = norm(batch)
        restore_buffers()
        factor = sum(alone) / len(alone) / together if together else 1.0
        return factor if math.isfinite(factor) and factor else self.norm_factor

    def state_dict(self) -> dict[str, Any]:
        own = {"norm_factor": self.norm_factor, "is_fused": self.passes.is_fused}
        return {"scaler": self.scaler.state_dict(), **own}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.scaler.load_state_dict(state["scaler"])
        self.norm_factor, self.passes.is_fused = state["norm_factor"], state.get("is_fused")


def _norm_of(parameters: list[nn.Parameter]) -> Tensor:
    return nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])


class Wrapped(Relay):
    """This runs a stage's module on faster kernels, and in step with other processes. Only training
    goes through it: checkpoints and measurements use the module itself.
    """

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
            return mapped(torch.clone, self.run(inputs))

    def exchanging_gradients(self, enabled: bool) -> AbstractContextManager[Any]:
        """The processes need to average their gradients only after a batch's last chunk."""
        return nullcontext() if enabled or self.parallel is None else self.parallel.no_sync()
