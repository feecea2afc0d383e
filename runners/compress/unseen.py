"""Finding data that the source has not been trained on, since only that shows what is lost."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from runners.resolve.jobs import Job
from runners.resolve.stored_sources import RunSource
from strategies.tasks.base import Task
from utilities.calls import Arguments, as_arguments
from utilities.data.catalog import FOLDER
from utilities.data.formats.layout import LayoutChoices
from utilities.data.formats.own_folder import scan
from utilities.data.own_split import OwnSplit
from utilities.data.set_aside import indexed_samples, set_aside
from utilities.data.splits import Samples, Split
from utilities.errors import InputError
from utilities.files import expanded_path
from utilities.nesting import n_samples_in
from utilities.settings.common import LAYOUT_SETTINGS

USUAL_HOLDOUT = 0.5
MOST_SHARED = 0.02  # of the samples, which may have a copy in the training data by chance
MOST_READ_SAMPLES, MOST_READ_BYTES = 100_000, 2**28  # of each split


@dataclass(frozen=True)
class Deciding:
    samples: Samples  # that test the finalists
    final: Samples | None  # that only the winner meets
    holdout: float | None  # the test set's share that `samples` is
    doubt: str | None  # why the source may have been trained on `samples`


def deciding_data(job: Job, task: Task, known: "TrainingInputs", holdout: float | None) -> Deciding:
    """Take the validation data, or half of the test set if the source may have seen that."""
    exposed = _splits_cut_from_its_training_images(job, task)
    if holdout is None and task.data.val and len(task.data.test) > 1 and "test" not in exposed:
        holdout = USUAL_HOLDOUT if exposed or known.overlap_with(task.data.val) else None
    samples, final = deciding_and_final(task, holdout)
    doubt = None
    if "test" in exposed and (holdout or "val" in exposed):
        doubt = (
            "the source may have been trained on all images of this folder. Put images that it "
            "has not seen into val/ or test/"
        )
    elif known.overlap_with(samples):
        doubt = "the training data holds validation samples. Pass data that the model has not seen"
    return Deciding(samples, final, holdout, doubt)


def deciding_and_final(task: Task, holdout: float | None) -> tuple[Samples, Samples | None]:
    """The samples that choose among the candidates, and any that only the winner meets."""
    data = task.data
    if holdout is None:
        if not data.val:
            raise InputError(
                "compress chooses on data that it does not train on. Pass validation data (from "
                "Python, as validation=). It needs no labels."
            )
        return data.val, data.test or None
    if not data.test:
        raise InputError(
            "--holdout divides the test data, and there is none. Leave it out, and pass the part "
            "to choose on as the validation data."
        )
    return set_aside(data.test, round(holdout * len(data.test)), "holdout")


def _splits_cut_from_its_training_images(job: Job, task: Task) -> set[str]:
    """prunelab cuts missing splits from the training images, all of which a model from elsewhere
    may have learnt. A hub's model has not learnt a folder of the user's own.
    """
    source, data = job.source, job.settings.data
    if not (
        source and isinstance(task.data.train, Split) and source.may_have_seen_validation(task)
    ):
        return set()
    if data.dataset != FOLDER:
        return {"val"}
    recipe = source.run.unseeded_identity() if isinstance(source, RunSource) else {}
    while recipe.get("data") == task.data.fingerprint and "pretrained" not in recipe["settings"]:
        recipe = recipe["source"]
    if job.settings.pretrained or recipe.get("data") == task.data.fingerprint:
        return set()
    choices = LayoutChoices(**data.model_dump(include=set(LAYOUT_SETTINGS)))
    made = set(scan(expanded_path(data.data_dir), False, choices).made)
    return made if "val" in made else set()


class TrainingInputs:
    """It holds hashes of the training data's inputs, or of the first ones if they are many."""

    def __init__(self, task: Task, model: nn.Module, batch_size: int) -> None:
        self.task, self.model, self.batch_size = task, model, batch_size
        hashes = self._first_hashes(task.data.train)
        self._hashes, self._read_share = set(hashes), min(1, len(hashes) / len(task.data.train))

    def overlap_with(self, samples: Samples) -> bool:
        """Indices show what augmentation would hide from the hashes."""
        splits = (self.task.data.train, samples)
        own, other = (
            indexed_samples(s.source) if isinstance(s, OwnSplit) else None for s in splits
        )
        shared = set(own[1]) & set(other[1]) if own and other and own[0] is other[0] else ()
        is_shared = len(shared) > MOST_SHARED * len(samples)
        return is_shared or self.include(self._first_hashes(samples))

    def include(self, hashes: list[int]) -> bool:
        n_shared = sum(found in self._hashes for found in hashes)
        return n_shared > MOST_SHARED * self._read_share * len(hashes)

    def _first_hashes(self, samples: Samples) -> list[int]:
        hashes, n_bytes = list[int](), 0
        for batch in samples.evaluation_batches(self.batch_size):
            arguments = as_arguments(self.task.arguments(self.model, batch))
            hashes += sample_hashes(arguments)
            n_bytes += sum(tensor.nbytes for tensor in arguments.tensors)
            if len(hashes) > MOST_READ_SAMPLES or n_bytes > MOST_READ_BYTES:
                break
        return hashes


def sample_hashes(arguments: Arguments) -> list[int]:
    """Hash each sample of a call, whatever the order of its tensors and its padding's length."""
    size = n_samples_in([*arguments.positional, *arguments.keywords.values()])
    tensors = [tensor.detach().cpu() for tensor in arguments.tensors if tensor.dim()]
    if not (stacked := [tensor for tensor in tensors if len(tensor) == size]):
        return [hash(_unpadded(tensor.float().numpy())) for tensor in tensors]  # a list of images
    if isinstance(mask := arguments.keywords.get("attention_mask"), Tensor):
        stacked = [t * mask.cpu() if t.shape == mask.shape else t for t in stacked]
    arrays = [(t.float() if t.is_floating_point() else t).to_dense().numpy() for t in stacked]
    return [hash(frozenset(map(_unpadded, rows))) for rows in zip(*arrays, strict=True)]


def _unpadded(row: Any) -> bytes:
    return bytes(row.tobytes().rstrip(b"\0"))
