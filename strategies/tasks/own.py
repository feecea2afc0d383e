"""The user's own batches, loss and metric."""

import contextlib
import itertools
import logging
import re
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd
from torch.nn.modules.module import register_module_forward_pre_hook

from models.loading.user_code import MODULE_NAME, portable_name
from models.structure.capture import only_input
from models.structure.inputs import ModelInputs
from models.structure.layers import tied_to_embeddings
from strategies.settings import ModelSettings, RunSettings
from strategies.tasks.base import Loss, Metric, Task
from strategies.tasks.batch_roles import BatchRoles
from strategies.tasks.evaluation import TRAINING_SAMPLE_SIZE, Evaluator
from strategies.tasks.own_loss import NoLoss, OwnLoss
from strategies.training.objectives import Objective, Outcome
from strategies.training.teachers import LiveTeacher, Teacher
from utilities.calls import Arguments
from utilities.data.batch import OwnBatch
from utilities.data.loading import Data
from utilities.data.own_split import OwnSplit, indexed_samples
from utilities.data.splits import Split, TensorSplit, TrainingBatches
from utilities.data.text_split import TextSplit
from utilities.errors import InputError, memory_advice, users_line
from utilities.files import hash_value
from utilities.modes import eagerly, evaluating, restoring_modes
from utilities.names import listing
from utilities.nesting import mapped
from utilities.seeding import all_forked, derive_seed, reseed_all
from utilities.settings.common import AugmentationSettings
from utilities.snapshots import Snapshot

logger = logging.getLogger("prunelab")

NO_LABEL = -1
N_CHECKED_SAMPLES = 4


@dataclass(frozen=True)
class OwnTask(Task):
    data: Data[OwnSplit]
    former_loss: Loss | None = None  # the loss by whose value an earlier version named the run
    # What trials have shown. A task that `replace` makes of this one shares them.
    _known: dict[str, bool] = field(default_factory=dict, repr=False)
    _roles: BatchRoles = field(default_factory=BatchRoles, repr=False)

    @property
    def has_classes(self) -> bool:
        return any(batch.labels is not None for batch in self._first_batches())

    @property
    def can_splice(self) -> bool:
        """A loss of the user's own may need the labels, which spliced texts lack."""
        return isinstance(self.data.train, TextSplit) and self.loss is None

    def _first_batches(self) -> Iterator[OwnBatch]:
        splits = (self.data.train, self.data.val, self.data.test)
        return (split.first_batch for split in splits if split)

    def example(self, model: nn.Module, n_samples: int = 1) -> Arguments:
        return self.arguments(model, self.data.train.first_batch.part(0, n_samples))

    def arguments(self, model: nn.Module, batch: OwnBatch) -> Arguments:
        has_form_of_loss = self._batch_for_loss is self.data.train.first_batch
        call = OwnLoss(self.loss if has_form_of_loss else None).call(model, batch)
        return self._roles.inputs(model, call, batch.targets)

    def labels(self, model: nn.Module, batch: OwnBatch) -> Tensor | None:
        return batch.labels if batch.labels is not None and self.reads_labels(model) else None

    def _without_padding(self, model: nn.Module, content: Any) -> OwnBatch:
        """A loss of the user's own gets the batch as it is."""
        if self.loss:
            return OwnBatch(content)
        return OwnBatch(self._roles.without_labels_of_padding(model, content))

    @cached_property
    def _batch_for_loss(self) -> OwnBatch:
        """Prefer a batch with targets, since a loss that expects them fails on any other."""
        labelled = (batch for batch in self._first_batches() if batch.targets is not None)
        return next(labelled, self.data.train.first_batch)

    def reads_labels(self, model: nn.Module) -> bool:
        """Whether the loss reads the labels. An autoencoder's does not, and has no accuracy."""
        if "reads labels" not in self._known:
            batch = self._batch_for_loss
            is_plain = self.loss is None or batch.labels is None
            self._known["reads labels"] = is_plain or _depends_on_labels(self.loss, model, batch)
        return self._known["reads labels"]

    def inputs(self, model: nn.Module) -> ModelInputs:
        return ModelInputs.of(model, self.example)

    def training_batches(
        self, settings: RunSettings, stream: str = "train", first_epoch: int = 0
    ) -> TrainingBatches:
        train, seed, none = self.data.train, settings.seed, AugmentationSettings()
        if isinstance(train, TextSplit):
            train = replace(train, spliced_share=settings.loss.distill_splices)
        return TrainingBatches(train, train.batch_size, seed, none, None, stream, first_epoch)

    def calibration_inputs(
        self, model: nn.Module, settings: RunSettings, n_batches: int
    ) -> Iterable[Arguments]:
        epochs = map(self.training_batches(settings, "recalibrate").epoch, itertools.count())
        batches = itertools.islice(itertools.chain.from_iterable(epochs), n_batches)
        return (self.arguments(model, batch) for batch in batches)

    def calibration_samples(self, model: nn.Module, size: int, seed: int) -> Split:
        """A sample without a class gets `NO_LABEL`."""
        inputs: list[Tensor] = []
        labels: list[Tensor] = []
        for batch in self.data.train.sampled(size, derive_seed(seed, "calibration")):
            inputs.append(only_input(model, self.arguments(model, batch)).detach().clone())
            if len(inputs[-1]) != len(batch):
                raise InputError(
                    "Quantization needs the samples on the input's first axis, and a batch of "
                    f"{len(batch)} reaches the model as {list(inputs[-1].shape)}. Reshape in "
                    "forward."
                )
            own = batch.labels
            labels.append(torch.full((len(batch),), NO_LABEL) if own is None else own.cpu())
            if sum(map(len, inputs)) >= size:
                break
        if len(shapes := list(dict.fromkeys(str(list(part.shape[1:])) for part in inputs))) > 1:
            raise InputError(
                f"The samples differ in shape ({listing(shapes, most=3)}), and quantization traces "
                "the model for one. Crop or pad them to one shape."
            )
        shape: Any = tuple(inputs[0].shape[1:])
        info = replace(self.data.info, input_shape=shape)
        return TensorSplit(torch.cat(inputs)[:size], torch.cat(labels)[:size], info, self.device)

    def plain_batches(self, settings: RunSettings, seed: int, n_batches: int) -> list[Any]:
        epoch = self.data.train.training_batches(settings.data.batch_size, seed)
        batches, size = itertools.islice(epoch, n_batches), settings.data.chunk_size
        return [mapped(torch.clone, chunk.content) for b in batches for chunk in b.chunks(size)]

    def plain_loss(self, settings: RunSettings) -> Loss:
        evaluator = self.evaluator(settings)
        return lambda model, batch: (
            evaluator.outcome(model, self._without_padding(model, batch)).loss
        )

    def objective(
        self, model: nn.Module, settings: RunSettings, teacher: Teacher | None = None
    ) -> Objective:
        assert isinstance(teacher, LiveTeacher | None)
        if teacher and settings.loss.teacher_outputs == "recorded":
            calls = self.batch_arguments(teacher.model, self.data.train, settings.data.forward_size)
            teacher.record(calls, bool(settings.loss.distill_features))
        loss = OwnLoss(self.loss, settings.loss, teacher, self.reads_labels(model), self._roles)
        return lambda module, batch: loss(module, self._without_padding(model, batch.content))

    def evaluator(self, settings: ModelSettings, stock_flops: int | None = None) -> "OwnEvaluator":
        return OwnEvaluator(self, settings, stock_flops or self.description.stock_flops)

    def check(self, model: nn.Module, settings: RunSettings, trains: bool) -> None:
        if self.loss and settings.loss.label_smoothing:
            raise InputError("--label_smoothing cannot change a loss of your own. Put it in there.")
        if settings.loss.distill_splices and not self.can_splice:
            raise InputError("--distill_splices needs strings as data, and no loss of your own.")
        if settings.monitoring.keep_best and not (self.metric or self._can_validate(model)):
            raise InputError("--keep_best needs validation data or a metric to choose by.")
        if trains:
            self.data.train.refuse_sorted_stream()
        teacher = LiveTeacher(model) if settings.loss.distill else None
        objective = OwnLoss(self.loss, settings.loss, teacher)
        batch = self.data.train.first_batch if trains else self._batch_for_loss
        if not (trains or settings.monitoring.scoring or self.loss):
            # The run itself computes no loss, and a whole batch of large samples takes a minute.
            batch = batch.chunks(N_CHECKED_SAMPLES)[0]
        is_measured = bool(self.data.val or self.data.test) and batch.targets is not None
        harmless = () if trains or is_measured else (NoLoss,)
        # A detector refuses training mode without targets.
        mode = _in_training_but_unchanged if trains or is_measured or self.loss else evaluating
        with contextlib.suppress(*harmless), _explaining_errors(model, settings.arch, self.loss):
            with mode(model), _refusing_another_model(model, "loss"):
                loss = objective(model, batch).loss
            if trains and not loss.requires_grad:
                raise InputError("The loss does not depend on any parameter that can be trained.")

    def _can_validate(self, model: nn.Module) -> bool:
        """Inputs without targets give no loss."""
        if not self.data.val:
            return False
        try:
            with _in_training_but_unchanged(model), torch.no_grad():
                OwnLoss(self.loss)(model, self.data.val.first_batch)
        except NoLoss:
            return False
        return True

    def n_trained_on(self, samples: OwnSplit) -> int:
        own, other = (indexed_samples(split.source) for split in (self.data.train, samples))
        return len(set(own[1]) & set(other[1])) if own and other and own[0] is other[0] else 0

    def unprunable(self, model: nn.Module) -> dict[str, str]:
        return tied_to_embeddings(model)

    def fingerprint(self, model: nn.Module) -> str:
        """The data's fingerprint covers the code of the loss and the metric. Their values on this
        model also show what lies behind that code, such as a loader that the metric reads.
        """
        if not self.data.fingerprint:  # the run is not stored
            return ""
        if not self.data.train.is_repeatable:
            logger.warning(
                "The training data draws from a random generator of its own, so this run cannot be "
                "repeated or resumed. Draw from Python's, NumPy's or PyTorch's global one."
            )
        values = [] if self.metric is None else [metric_of(self.metric, model)]
        # Without a loss of the user's, `check` may have tried the model only in evaluation mode.
        harmless = NoLoss if self.loss else Exception
        with contextlib.suppress(harmless), _in_training_but_unchanged(model), torch.no_grad():
            reseed_all(0)
            outcome = OwnLoss(self.former_loss or self.loss)(model, self._batch_for_loss)
            values.append(float(outcome.loss))
        data = self.data
        layouts = [split.census.layout for split in (data.train, data.val, data.test)]
        rounded = [f"{value:.4g}" for value in values]
        frozen = [name for name, tensor in model.named_parameters() if not tensor.requires_grad]
        return hash_value([data.fingerprint, layouts, _placeless(repr(model)), frozen, rounded])


class OwnEvaluator(Evaluator):
    """Scores by the task's own loss and metric."""

    def __init__(self, task: OwnTask, settings: ModelSettings, stock_flops: int | None) -> None:
        size, goal = settings.data.forward_size, settings.goal_sparsity
        super().__init__(task.data, size, task.device, goal, stock_flops=stock_flops)
        self.task = task
        self._needs_training_mode = False
        self._has_only_training_data = not (task.data.val or task.data.test or task.metric)

    def example(self, model: nn.Module) -> Arguments:
        return self.task.example(model)

    def outcome(self, model: nn.Module, batch: OwnBatch) -> Outcome:
        """A detector, for one, gives its losses only in training mode."""
        loss = OwnLoss(self.task.loss, has_accuracy=self.task.reads_labels(model))
        if self._needs_training_mode and not model.training:
            with _in_training_but_unchanged(model):
                return loss(model, batch)
        try:
            return loss(model, batch)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            if model.training or isinstance(error, NoLoss):
                raise
            self._needs_training_mode = True
            return self.outcome(model, batch)

    def merit(self, snapshot: Snapshot) -> float:
        known = [snapshot[key] for key in ("metric", "val.accuracy") if key in snapshot]
        return float(known[0] if known else -snapshot["val.loss"])

    def scores(self, model: nn.Module, *splits: str) -> Snapshot:
        snapshot: Snapshot = {}
        if self._has_only_training_data and "test" in splits:  # or a result would have no score
            splits = ("train",)
        for split in splits:
            try:
                snapshot |= super().scores(model, split)
            except NoLoss:  # targets that were given to be measured must not go unnoticed
                if split != "train" and getattr(self.data, split).has_targets:
                    raise
        if self.task.metric and self.is_scoring and "val" in splits:
            snapshot["metric"] = metric_of(self.task.metric, model)
        return snapshot

    def _training_pass(self, model: nn.Module) -> Snapshot:
        """If training data is all there is, score it in evaluation mode, in place of a test."""
        if not self._has_only_training_data:
            return super()._training_pass(model)
        return self._evaluation_pass(model, self.data.train.balanced_subset(TRAINING_SAMPLE_SIZE))


def _depends_on_labels(loss: Loss | None, model: nn.Module, batch: OwnBatch) -> bool:
    labels, values = batch.targets, []
    others = ((labels.long() + 1) % max(2, int(labels.max()) + 1)).to(labels.dtype)
    relabelled = mapped(lambda tensor: others if tensor is labels else tensor, batch.content)
    with all_forked(), _in_training_but_unchanged(model), torch.no_grad():
        for content in (batch.content, relabelled):
            reseed_all(0)
            values.append(OwnLoss(loss)(model, OwnBatch(content)).loss)
    return not torch.allclose(values[0], values[1], rtol=1e-6, atol=0)


def metric_of(metric: Metric, model: nn.Module) -> float:
    reseed_all(0)
    with evaluating(model), _refusing_another_model(model, "metric"):
        value = metric(model)
    try:
        return float(value)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"The metric must return one number, and returned {value!r}.") from None


@contextlib.contextmanager
def _refusing_another_model(model: nn.Module, function: str) -> Iterator[None]:
    """Refuse a function that runs the user's original, whose figures would pass for the copy's."""
    called: set[nn.Module] = set()
    hook = register_module_forward_pre_hook(lambda module, _inputs: called.add(module))
    with hook, eagerly(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Using `torch.compile.* global hooks")
        yield
    if called.isdisjoint(model.modules()) and any(
        next(m.parameters(), None) is not None for m in called
    ):
        raise InputError(
            f"The {function} runs another model than the one that it is given. prunelab works on a "
            "copy, so use the function's first argument, not a model from outside it."
        )


@contextlib.contextmanager
def _in_training_but_unchanged(model: nn.Module) -> Iterator[None]:
    """Enter training mode, except in the layers that would learn statistics or draw noise."""
    with restoring_modes(model):
        model.train()
        for layer in model.modules():
            has_state = next(layer.buffers(recurse=False), None) is not None
            if isinstance(layer, _DropoutNd) or (has_state and not layer._modules):
                layer.training = False
        yield


@contextlib.contextmanager
def _explaining_errors(model: nn.Module, arch: str, loss: Loss | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the user's own code can raise anything
        if isinstance(error, InputError) or memory_advice(error):
            raise
        place = f", at {line}" if (line := users_line(error)) else ""
        forms = (
            " A batch is a tensor, (inputs, targets) or a dict of the model's keywords, in the "
            "model's dtype. A list is read as batches, so put single samples in a DataLoader."
        )
        if getattr(getattr(model, "config", None), "is_encoder_decoder", False):
            forms += " An encoder-decoder model needs dicts that hold its targets as labels."
        raise InputError(
            f"{portable_name(arch)} {'and the loss fail' if loss else 'fails'} on the first "
            f"batch{place} ({type(error).__name__}: {error}).{'' if loss else forms}"
        ) from error


def _placeless(text: str) -> str:
    """Drop from a `repr` the address in memory, and the module name that a file's path gives."""
    return re.sub(rf" at 0x\w+|{MODULE_NAME}_\w+", "", text)
