"""Which loss judges the quantization of a model."""

from strategies.quantization.calibration_set import CalibrationSet
from strategies.quantization.own_samples import NO_LABEL, has_classes
from strategies.tasks.base import Task
from strategies.tasks.own import OwnTask
from utilities.errors import InputError


def chosen_loss(wanted: str, task: Task, calibration: CalibrationSet) -> tuple[str, str | None]:
    """`--calibration_loss` without `auto`, and a notice if that chose the squared error.

    The KL divergence is blind to a shift of all outputs, and always 0 for a single one. The squared
    error suits any output, so it serves unless the data shows that the model is a classifier.
    """
    if not isinstance(task, OwnTask):
        return "kl" if wanted == "auto" else wanted, None
    if not calibration.variances:
        raise InputError(
            "The model returns no floats, so nothing shows what quantization changes. Quantize it "
            "without the argmax at its end."
        )
    said = "The calibration loss is the outputs' squared error, as"
    if wanted == "auto" and not calibration.gives_logits:
        return "mse", f"{said} they are no row of logits for each sample."
    # A run that began before version 3 must go on with the loss that it had.
    is_new = calibration.reference.quantization.version > 2
    if wanted == "auto" and is_new and len(calibration.variances) > 1:
        return "mse", f"{said} the divergence would watch only one of them."
    if wanted == "auto" and not has_classes(task):
        return (
            "mse",
            f"{said} the data has no classes. For a classifier, --calibration_loss kl suits too.",
        )
    if wanted != "mse" and not calibration.gives_logits:
        raise InputError(
            f"--calibration_loss {wanted} needs a row of logits for each sample, and this model "
            "gives other outputs. Use mse."
        )
    if wanted in ("cross_entropy", "error") and (calibration.split.labels == NO_LABEL).any():
        raise InputError(
            f"--calibration_loss {wanted} needs a class for each sample. Pass (inputs, labels), or "
            "use kl."
        )
    return "kl" if wanted == "auto" else wanted, None
