"""The plain PyTorch way, as most pruning code takes it, the paper's included.

It does the work that a prunelab run does (the same model, batches, schedule, passes and per-epoch
measurements) with per-image PIL transforms, a DataLoader, `torch.nn.utils.prune`, torchmetrics on
each batch, and `topk` or `kthvalue` over all weights in each step. It writes no checkpoints.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader
from torchmetrics import Accuracy, MeanMetric
from torchvision import transforms
from torchvision.datasets import VisionDataset

from experiments.common import run_parser, run_program
from models.registry import ARCHITECTURES
from models.structure.layers import prunable_weights
from runners.resolve.jobs import resolve_job, total_epochs
from strategies.pruning.retraining import Retraining
from strategies.settings import RunSettings
from strategies.tasks.evaluation import TRAINING_SAMPLE_SIZE
from strategies.training.optimizers import gradient
from utilities.data.loading import Data, load_data
from utilities.data.splits import ResidentSplit, Split
from utilities.devices import select_device


class Images(VisionDataset):  # type: ignore[misc]
    """Serves an image as torchvision's MNIST and CIFAR classes do."""

    def __init__(self, split: Split, transform: Callable[[Image.Image], Tensor]) -> None:
        super().__init__(transform=transform)
        assert isinstance(split, ResidentSplit)
        self.data = split.pixels.cpu()[split.members].squeeze(3).numpy()
        self.targets = split.labels[split.members].tolist()

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.transform(Image.fromarray(self.data[index])), self.targets[index]


class PlainRun:
    def __init__(self, settings: RunSettings, data: Data, device: torch.device) -> None:
        self.settings, self.data, self.device = settings, data, device
        torch.manual_seed(settings.seed)
        self.model = ARCHITECTURES[settings.arch](data.info.input_shape, data.info.n_classes).to(
            device
        )
        self.layers = [m for m in self.model.modules() if isinstance(m, nn.Conv2d | nn.Linear)]
        self.weights = list(prunable_weights(self.model).values())
        n_weights = sum(weight.numel() for weight in self.weights)
        self.n_pruned = round((settings.goal_sparsity or 0) * n_weights)
        self.n_kept = n_weights - self.n_pruned
        self.scaler = torch.GradScaler(device.type, enabled=settings.update.use_amp)
        self.log: list[dict[str, float]] = []
        self._threshold: Tensor | None = None

    def run(self, source: dict[str, Tensor] | None = None) -> float:
        """Return the test accuracy. With `source`, this is one phase of IMP under ALLR."""
        settings, data = self.settings, self.data
        train = self._loader(data.train, training=True)
        val, test = self._loader(data.val), self._loader(data.test)
        n_epochs, schedule = total_epochs(settings), settings.schedule(len(train))
        if source is not None:
            drop, goal = self._prune(source), settings.goal_sparsity or 0
            history = settings.history(len(train))
            schedule = Retraining(
                "ALLR", n_epochs, len(train), history, None, None, drop, goal
            ).schedule()
            buffers = copy.deepcopy(dict(self.model.named_buffers()))
            self._pass(self._loader(data.train.balanced_subset(TRAINING_SAMPLE_SIZE), True), True)
            self.model.load_state_dict(buffers, strict=False)
            self._pass(test)
        self._pass(val)
        optimizer = torch.optim.SGD(
            self.model.parameters(),
            1.0,
            settings.optimization.momentum,
            weight_decay=settings.optimization.weight_decay,
            nesterov=True,
        )
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, schedule)
        for _ in range(n_epochs):
            self._pass(train, True, scheduler)
            self._pass(val)
            n_zero = sum(int((layer.weight == 0).sum()) for layer in self.layers)
            self.log[-1]["sparsity"] = n_zero / (self.n_pruned + self.n_kept)
        if settings.strategy in ("GSM", "LC", "DNW"):
            self._prune(self.model.state_dict())
        return self._pass(test)

    def _loader(self, split: Split, training: bool = False) -> DataLoader[Any]:
        info, settings, steps = self.data.info, self.settings, []
        if training and info.is_augmented:
            steps += [transforms.RandomCrop(32, info.padding), transforms.RandomHorizontalFlip()]
        steps.append(transforms.ToTensor())
        if any(settings.data.mean):
            steps.append(transforms.Normalize(settings.data.mean, settings.data.std))
        on_gpu = self.device.type == "cuda"
        images = Images(split, transforms.Compose(steps))
        return DataLoader(
            images,
            settings.data.batch_size,
            training,
            num_workers=2 * on_gpu,
            pin_memory=on_gpu,
            # A plain script forks its workers. The benchmark's spawned process would spawn them,
            # and the baseline would then pay for importing PyTorch again in every pass.
            multiprocessing_context="fork" if on_gpu else None,
        )

    def _prune(self, weights: dict[str, Tensor]) -> float:
        """Prune by magnitude, and return the relative drop of the norm."""
        self.model.load_state_dict(weights)
        norm = nn.utils.get_total_norm(list(self.model.parameters()))
        targets = [(layer, "weight") for layer in self.layers]
        prune.global_unstructured(targets, prune.L1Unstructured, amount=self.n_pruned)
        removed = [
            weight - layer.weight for weight, layer in zip(self.weights, self.layers, strict=True)
        ]
        return float(nn.utils.get_total_norm(removed) / norm)

    def _pass(
        self, loader: DataLoader[Any], training: bool = False, scheduler: Any = None
    ) -> float:
        self.model.train(training)
        mean_loss = MeanMetric().to(self.device)
        accuracy = Accuracy("multiclass", num_classes=self.data.info.n_classes).to(self.device)
        for images, targets in loader:
            images, targets = (t.to(self.device, non_blocking=True) for t in (images, targets))
            with (
                torch.set_grad_enabled(scheduler is not None),
                torch.autocast(
                    self.device.type, torch.float16, enabled=self.settings.update.use_amp
                ),
            ):
                logits = self._forward(images)
                loss = nn.functional.cross_entropy(logits, targets)
            if scheduler is not None:
                self._step(loss, scheduler.optimizer)
                scheduler.step()
            mean_loss.update(loss.detach(), len(targets))
            accuracy.update(logits.detach(), targets)
        self.log.append({"loss": float(mean_loss.compute()), "accuracy": float(accuracy.compute())})
        return self.log[-1]["accuracy"]

    def _forward(self, images: Tensor) -> Tensor:
        if self.settings.strategy != "DNW" or prune.is_pruned(self.model):
            return self.model(images)
        # Evaluation leaves the weights alone, so its first batch's threshold serves the others.
        if self.model.training or self._threshold is None:
            magnitudes = torch.cat([weight.detach().abs().flatten() for weight in self.weights])
            self._threshold = magnitudes.kthvalue(self.n_pruned).values
        masked = {
            name: weight - (weight * (weight.abs() <= self._threshold)).detach()
            for name, weight in self.model.named_parameters()
            if weight.dim() > 1
        }
        return torch.func.functional_call(self.model, masked, (images,))

    def _step(self, loss: Tensor, optimizer: torch.optim.Optimizer) -> None:
        optimizer.zero_grad()
        self.scaler.scale(loss).backward()
        self.scaler.unscale_(optimizer)
        strategy = self.settings.strategy
        if strategy in ("GSM", "LC"):
            pairs = [(weight.detach(), gradient(weight)) for weight in self.weights]
            scores = [(w * g if strategy == "GSM" else w).abs() for w, g in pairs]
            kept = torch.cat([score.flatten() for score in scores]).topk(self.n_kept, sorted=False)
            threshold = kept.values.min()
            for (weight, grad), score in zip(pairs, scores, strict=True):
                if strategy == "GSM":
                    grad.mul_(score >= threshold)
                else:
                    grad.sub_(
                        weight * (score >= threshold), alpha=self.settings.optimization.weight_decay
                    )
        self.scaler.step(optimizer)
        self.scaler.update()
        self._threshold = None


def main(arguments: Sequence[str]) -> None:
    """Train from scratch, as a program of its own, so that a whole command can be timed."""
    _, flags = run_parser("baseline", __doc__).read(arguments)
    settings = resolve_job(flags).settings
    device = select_device(settings.machine.device)
    torch.set_num_threads(settings.machine.threads or torch.get_num_threads())
    print(PlainRun(settings, load_data(settings.data, device), device).run())


if __name__ == "__main__":
    run_program(main)
