"""Whether a task's data suits a stored model."""

import logging

from models.description import ModelDescription
from models.loading.user_file import is_from_file
from strategies.tasks.base import Task
from utilities.data.catalog import FOLDER
from utilities.data.class_names import paired
from utilities.errors import InputError
from utilities.names import listing
from utilities.store.run import Run

logger = logging.getLogger("prunelab")


def warn_if_data_changed(run: Run, task: Task) -> None:
    """Another folder of one's own is other data on purpose. Without a training set, the
    fingerprints do not compare.
    """
    data = task.data
    if task.description.has_own_data:
        recorded = run.provenance()["data"]["fingerprint"]
        if is_from_file(run.config()["dataset"]) and data.fingerprint not in ("", recorded):
            logger.warning(
                "This data, with its loss and metric, is not what %s was trained on, so its "
                "figures may not compare with new ones.",
                run.name,
            )
        return
    if not (data.train and data.directory) or data.info.name != run.config()["dataset"]:
        return
    place = run.data_dir()
    is_meant = data.info.name != FOLDER or (place is not None and data.directory.samefile(place))
    if is_meant and data.fingerprint != run.provenance()["data"]["fingerprint"]:
        leak = ", and it may have trained on images that now validate or test"
        logger.warning(
            "The data in %s is not what %s was trained on. Its figures do not compare with new "
            "ones%s.",
            *(data.directory, run.name, "" if run.image_splits() else leak),
        )


def check_input(name: str, stored: ModelDescription | None, task: Task) -> None:
    """A model of the user's own data may take inputs of many sizes."""
    if stored and not stored.has_own_data and stored.input_shape != task.description.input_shape:
        raise InputError(
            f"{name} takes images of {' x '.join(map(str, stored.input_shape))}. Leave "
            "--dataset, --image_size and --channels out."
        )


def check_classes(name: str, stored: ModelDescription | None, task: Task) -> None:
    if stored is None or stored.is_backbone or not stored.class_names:
        return
    wanted = task.description
    pairs = paired(wanted.class_names, stored.class_names)
    unknown = [name for name in wanted.class_names if name not in pairs]
    is_folder = task.data.info.name == FOLDER
    if (is_folder and unknown) or len(stored.class_names) != len(wanted.class_names):
        remedy = "Check --dataset and --data_dir."
        if is_folder:
            remedy += " To pair the names, pass --class_map FOLDER=MODEL,FOLDER=MODEL."
        raise InputError(
            f"{name} tells {len(stored.class_names)} classes apart "
            f"({listing(stored.class_names)}), and this data set has {len(wanted.class_names)}, "
            f"among them {listing(unknown or wanted.class_names)}. {remedy}"
        )
    if stored.class_names != wanted.class_names:
        logger.warning("%s was trained on other classes than this data set's.", name)
