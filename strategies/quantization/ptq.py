"""PTQ: the stages in order, each measured, and undone if it raised the calibration loss."""

import copy
import logging
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any

from torch import Tensor, nn

from models.quantized.layers import FULL_BITS
from models.quantized.model import (
    NEWEST_VERSION,
    RUINOUS,
    Quantization,
    QuantizedModel,
    float_notices,
    float_parts,
    stored_bytes,
)
from models.structure.layers import is_large, layer_name, layer_weights, prunable_weights
from strategies.base import (
    Context,
    PlannedStage,
    Procedure,
    Stage,
    Values,
    WithOwnOptimizers,
)
from strategies.quantization.adaquant import LayerData, adaquant
from strategies.quantization.allocation import Candidates, layer_bits, pinned_layers
from strategies.quantization.calibration import (
    Bounds,
    CalibrationSet,
    calibrate,
    calibrate_weights,
    chosen_loss,
    layer_errors,
)
from strategies.quantization.dynamic import DynamicPTQ
from strategies.quantization.repair import (
    PREDATES_REPAIRS,
    Repair,
    usual_and_outliers,
)
from strategies.quantization.settings import DYNAMIC, PIPELINES, TRACED_ONLY, PTQSettings, Step
from strategies.quantization.tuning import (
    NORM_BATCH_SIZE,
    GridVector,
    Tuning,
    correct_biases,
    measured_norms,
    powell_search,
    tune_norms,
)
from strategies.settings import SOURCE_OPTIMIZER
from strategies.training.recalibration import recalibrate
from utilities.copying import copy_of
from utilities.data.catalog import is_own
from utilities.data.splits import calibration_images
from utilities.errors import InputError, Unsuited
from utilities.names import counted, listing
from utilities.seeding import generator_for
from utilities.settings.common import AugmentationSettings
from utilities.settings.presets import Preset
from utilities.snapshots import Snapshot, nested
from utilities.tensors import Weights, cloned

logger = logging.getLogger("prunelab")

JOINT_CORRECTION_SHARE = 0.1

Part = Callable[[], Snapshot]


def _nonzero_weights(source: nn.Module, keys: Iterable[str]) -> Weights:
    """Find the zeros before folding. A key may name a parameter, or a weight that is computed."""
    weights: Weights = dict(source.named_parameters(remove_duplicate=False))
    weights |= {weight.name: weight.form.value() for weight in layer_weights(source).values()}
    return {key: weights[key] != 0 for key in keys}


@contextmanager
def _tracing() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise Unsuited(f"{error} --pipeline dynamic traces nothing.") from error


class PTQ(WithOwnOptimizers[PTQSettings]):
    settings_class = PTQSettings
    saved = ("bits", "loss", "before", "fits", "candidates", "tuning", "repair")
    model: QuantizedModel

    @classmethod
    def defaults(cls, preset: Preset, n_epochs: int, values: Values) -> dict[str, Any]:
        has_budget = values.keys() & {"size_budget", "loss_budget"}
        widths = {} if has_budget else {"weight_bits": 8, "activation_bits": 8}
        # A preset's augmentation is for training the source, and that has been done.
        plain = AugmentationSettings().model_dump() if values.get("checkpoint") else {}
        # mean_minmax would clip most samples, if each has only a few features.
        own = {"calibration_loss": "auto", "activation_observer": "mse"}
        pipeline = values.get("pipeline", "fixed")
        own = own if is_own(values["dataset"]) and pipeline != DYNAMIC else {}
        return widths | PIPELINES[pipeline] | plain | own

    @classmethod
    def fallback(cls, stated: Values) -> dict[str, Any]:
        if stated.keys() & {"pipeline", *TRACED_ONLY} or stated.get("activation_bits", 8) != 8:
            return {}
        unused = {name: PTQSettings.model_fields[name].default for name in TRACED_ONLY}
        bits = (PIPELINES[DYNAMIC] | dict(stated))["weight_bits"]
        return unused | {"pipeline": DYNAMIC, "weight_bits": bits}

    @classmethod
    def source_only(cls, values: Values) -> list[str]:
        usual = PIPELINES[values.get("pipeline", "fixed")].get("tuning_steps")
        unused = () if values.get("tuning_steps", usual) else AugmentationSettings.model_fields
        return [*SOURCE_OPTIMIZER, *cls.changed_options(values, ["label_smoothing", *unused])]

    @classmethod
    def plan(cls, settings: PTQSettings) -> list[PlannedStage]:
        n_steps = settings.tuning.tuning_steps
        return [
            PlannedStage(step.name, 0, step.note, n_steps if step.kind == "tuning" else 0)
            for step in settings.steps()
        ]

    def __new__(cls, settings: PTQSettings, context: Context) -> Any:
        """The dynamic pipeline shares the settings of the others, but none of their stages."""
        is_dynamic = settings.pipeline == DYNAMIC
        return DynamicPTQ(settings, context) if is_dynamic else super().__new__(cls)

    def __init__(self, settings: PTQSettings, context: Context) -> None:
        super().__init__(settings, context)
        self.steps = settings.steps()
        self._build(NEWEST_VERSION)
        self.loss = 0.0  # on the calibration set, after the last stage
        self.before: Weights = {}  # the model as the stage found it
        self.fits: dict[int, dict[str, Any]] = {}  # AdaQuant's measurements, by width and layer

    @property
    def bits(self) -> dict[str, tuple[int, int]]:
        return self.model.quantization.bits

    @bits.setter
    def bits(self, bits: dict[str, tuple[int, int]]) -> None:
        self.model.set_bits(bits)

    def notices(self) -> list[str]:
        lines = [*filter(None, [self.loss_notice]), *float_notices(float_parts(self.model))]
        n_outliers = len(self.repair.outliers)
        if n_broken := self.n_unfit - n_outliers:
            lines.append(
                f"Calibration leaves out {counted(n_broken, 'sample')} with values that are not "
                "finite."
            )
        if n_outliers:
            lines.append(
                f"The ranges leave out {counted(n_outliers, 'sample')} with values over ten times "
                "as large as any other's. A tensor stays in float if clipping those would do harm, "
                "so remove them if they are mistakes."
            )
        pinned, settings = pinned_layers(self.model, self.settings), self.settings
        if pinned and min(*settings.widths, settings.grids.activation_bits or 8) < 8:
            lines.append(f"At 8 bits, unless --pin_ends False is given: {listing(pinned)}.")
        return lines

    def begin_stage(self, index: int) -> Snapshot:
        step = self.steps[index]
        if index == 0:
            known, evaluator = self.context.source.summary, self.context.evaluator
            trained = known or evaluator.snapshot(self.context.model, "val", "test")
            self.summary = {"trained": nested(trained), "stages": [], "quantization": {}}
        self.before = cloned(self.model.state_dict())
        if step.kind == "tuning":
            self.tuning.begin()
        return {}

    def stage(self, index: int) -> Stage | Procedure:
        step = self.steps[index]
        if step.kind == "tuning":
            return self.tuning.stage(step.name, self.context.task)
        parts = self._parts(step)
        ending = [partial(self._keep_or_undo, step)] if parts else []
        return Procedure(step.name, self.model, [*parts, *ending])

    def after_step(self, step: int) -> None:
        self.tuning.after_step(step)

    def after_epoch(self, n_done: int) -> None:
        self.tuning.finish()

    def end_stage(self, index: int, snapshot: Snapshot) -> None:
        if self.steps[index].kind == "tuning":
            self._keep_or_undo(self.steps[index])

    def finish(self) -> None:
        model, errors = self.model.snap_weights(), layer_errors(self.model, self.calibration)
        summary = self.summary["quantization"]
        widths = summary.get("allocation", {}).get("widths", {})
        n_masked = {layer_name(key): int((~mask).sum()) for key, mask in self.masks.items()}
        layers = {}
        for name, layer in model.quantized_layers().items():
            fits = self.fits.get(widths.get(name, 0)) or self.fits.get(0, {})
            layers[name] = {
                "weight_bits": layer.weight_quantizer.stored_bits,
                "activation_bits": layer.site.quantizer.stored_bits,
                "n_weights": layer.weight.numel(),
                "n_masked": n_masked[name],
                "n_zero": int((layer.weight == 0).sum()),
                **errors[name],
                **({"adaquant": fits[name]} if name in fits else {}),
            }
        in_float = float_parts(model)
        self.summary["left_alone"] = [asdict(p) for p in in_float if is_large(p.n_values, model)]
        summary |= {
            "stored_bytes": stored_bytes(model),
            "float_bytes": stored_bytes(self.context.model),
            "mask_sparsity": sum(n_masked.values()) / sum(m.numel() for m in self.masks.values()),
            "calibration_loss": self.loss,
            "relative_error": math.sqrt(max(damage.of(model) for damage in self.repair.damages)),
            "n_calibration_images": len(self.calibration),
            "n_unfit_samples": self.n_unfit,
            "repairs": self.repair.summary(),
            "left_in_float": {part.name: part.reason for part in in_float},
            "layers": layers,
        }
        if not self.context.task.has_pixels:  # then the default is auto
            summary["calibration_loss_name"] = self.settings.grids.calibration_loss

    def current_model(self) -> nn.Module:
        return copy.deepcopy(self.model).snap_weights()

    def final_masks(self) -> dict[str, Tensor]:
        """Return the source's masks, under the effective weight's name where one is computed."""
        names = {key: weight.name for key, weight in layer_weights(self.context.model).items()}
        masks = self.context.source.masks.items()
        renamed = {key if key in self.masks else names.get(key, key): mask for key, mask in masks}
        return {key: mask for key, mask in renamed.items() if key in self.masks}

    def description_changes(self) -> dict[str, Any]:
        return {"quantization": self.model.quantization}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"version": self.model.quantization.version}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = dict(state)
        if (version := state.pop("version", 1)) != self.model.quantization.version:
            self._build(version)
            if self.settings.grids.repair and not self.repairs:
                logger.warning(PREDATES_REPAIRS)
        super().load_state_dict(state)
        self.candidates.count_costs()

    def _build(self, version: int) -> None:
        """Make the quantized model by the rules of that version, and all that works on it."""
        settings, task, source = self.settings, self.context.task, self.context.model
        grids, batch_size = settings.grids, settings.data.forward_size
        with _tracing():
            samples = task.calibration_samples(source, grids.calibration_size, settings.seed)
        shape, first = samples.info.input_shape, next(samples.evaluation_batches(3)).images
        plan = Quantization.model_validate(
            grids.model_dump(include={"placement", "per_channel"})
            | {"version": version, "input_shape": None if task.has_pixels else shape}
        )
        with _tracing():
            model = QuantizedModel(source, shape, plan, first)
        self.repairs = grids.repair and version > 2
        n_samples, outliers = len(samples), first[:0]
        if self.repairs and not task.has_pixels:  # pixels are bounded
            samples, outliers = usual_and_outliers(samples, model.in_float())
        self.n_unfit = n_samples - len(samples)
        if n_batches := settings.recalibration.recalibrate_batches:
            source = copy_of(source)
            batches = calibration_images(samples, batch_size, n_batches, settings.seed)
            recalibrate(source, batches, settings.recalibration.recalibrate_momentum)
            model = QuantizedModel(source, shape, model.quantization)
        self.model, reference = model, model.in_float()
        with _tracing():
            task.check(reference, settings, trains=False)  # a loss may need more than `forward`
        self.calibration = CalibrationSet(samples, batch_size, reference)
        kind, self.loss_notice = chosen_loss(grids.calibration_loss, task, self.calibration)
        self.settings = settings = settings.model_copy(update={"calibration_loss": kind})
        self.masks = _nonzero_weights(source, prunable_weights(model))
        self.layer_data = LayerData(model, self.calibration)
        self.repair = Repair(model, self.calibration, source, outliers)
        self.candidates = Candidates(model, settings, self.calibration)
        self.tuning = Tuning(model, settings, self.calibration, self.masks)

    def _parts(self, step: Step) -> list[Part]:
        names, settings = self.model.layer_names, self.settings
        free = [name for name in names if name not in pinned_layers(self.model, settings)]
        match step.kind:
            case "calibration":
                return [partial(self._calibrate, step.width or settings.widths[0])]
            case "AdaQuant":
                # Every plan takes the pinned layers from the widest candidate.
                fitted = names if step.width in (None, settings.widths[0]) else free
                return [partial(self._fit, name, step.width or 0) for name in fitted]
            case "allocation":
                measuring = [partial(self.candidates.measure_sensitivity, name) for name in free]
                tries = range(1 + settings.budget.plan_tries)
                return [*measuring, *(partial(self.candidates.try_plan, n) for n in tries)]
            case "BatchNorm tuning":
                return [self._tune_norms] if self.model.folded_norms else []
            case "bias correction" if settings.tuning.bias_correction == "joint":
                return [partial(self._correct, names, JOINT_CORRECTION_SHARE)]
            case "bias correction":
                return [partial(self._correct, [name], 1.0) for name in names]
        return [self._search]

    def _calibrate(self, width: int) -> Snapshot:
        model, settings = self.model, self.settings
        is_repaired_now = self.repairs and not self.repair.is_done
        if is_repaired_now:  # at 8 bits: what narrower widths cost, the user has asked for
            self.repair.run(self._lay_grids, sizes_vary=not self.context.task.has_pixels)
            self.candidates.count_costs()
            left_out = [part for part in float_parts(model) if part.reason == RUINOUS]
            for notice in (*self.repair.notices(), *float_notices(left_out)):
                logger.info("%s", notice)
        self.bits = layer_bits(model, settings, dict.fromkeys(model.layer_names, width))
        if is_repaired_now and all(q.bits == FULL_BITS for q in model.tensor_quantizers().values()):
            calibrate_weights(model, settings.grids.weight_observer)
        else:
            self._lay_grids()
        return {}

    def _lay_grids(self) -> dict[str, Bounds]:
        self.model.load_state_dict(self.calibration.reference.state_dict())
        grids, widened = self.settings.grids, self.repair.widened
        observers = grids.activation_observer, grids.weight_observer
        return calibrate(self.model, self.calibration, *observers, widened)

    def _fit(self, name: str, width: int) -> Snapshot:
        generator = generator_for(self.settings.seed, "AdaQuant", name)
        mask = self.masks[f"{name}.weight"]
        fit = adaquant(self.layer_data, name, mask, self.settings.fitting, generator)
        self.fits.setdefault(width, {})[name] = fit
        return {"layer": name, **fit}

    def _tune_norms(self) -> Snapshot:
        split, settings = self.calibration.split, self.settings
        size = min(NORM_BATCH_SIZE, settings.data.chunk_size or len(split), len(split))
        size = max(size, 2)  # one sample has no variance
        n_batches = settings.tuning.bn_tuning_passes * (len(split) // size)
        is_stored = settings.tuning.bn_tuning_target == "stored"
        targets = self.model.folded_norms if is_stored else measured_norms(self.calibration)
        tune_norms(self.model, calibration_images(split, size, n_batches, settings.seed), targets)
        return {}

    def _correct(self, names: list[str], share: float) -> Snapshot:
        correct_biases(self.model, self.calibration, names, share)
        return {"layer": names[0]} if len(names) == 1 else {}

    def _search(self) -> Snapshot:
        settings = self.settings
        objective = partial(self.calibration.loss, self.model, settings.grids.calibration_loss)
        vector = GridVector(self.model, settings.tuning.powell_weights)
        values = powell_search(vector, objective, settings.tuning.powell_evaluations)
        return {"n_evaluations": len(values), "evaluations": values}

    def _keep_or_undo(self, step: Step) -> Snapshot:
        """Validation and test accuracy are only reported; the calibration loss decides."""
        if step.kind == "allocation":
            self.summary["quantization"]["allocation"] = self.candidates.adopt_best_plan()
        loss = self.calibration.loss(self.model, self.settings.grids.calibration_loss)
        is_undone = step.kind not in ("calibration", "allocation") and (
            not loss <= self.loss or self.repair.has_harmed_outliers(self.before)
        )
        snapshot = self.context.evaluator.snapshot(self.current_model(), "val", "test")
        snapshot |= {"calibration_loss": loss, "stored_bytes": stored_bytes(self.model)}
        snapshot["undone"] = is_undone
        self.summary["stages"].append({"name": step.name, **nested(snapshot)})
        if is_undone:
            self.model.load_state_dict(self.before)
            if step.kind == "AdaQuant":
                del self.fits[step.width or 0]
        else:
            self.loss = loss
        if step.width:
            self.candidates.keep(step.width, self.loss)
        return snapshot
