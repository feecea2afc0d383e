"""From settings to the training, validation and test splits."""

from dataclasses import dataclass
from pathlib import Path

import torch

from utilities.data.catalog import DATASETS, DatasetInfo
from utilities.data.raw import EncodedImages, RawSplit
from utilities.data.reading import read_dataset
from utilities.data.splits import Normaliser, ResidentSplit, Split
from utilities.data.streaming import StreamedSplit
from utilities.files import hash_value
from utilities.settings.groups import DataSettings

SHAPING_SETTINGS = {"dataset", "mean", "std", "limit_train", "limit_test"}
SPLIT_SEED = 42  # the paper's; the split is the same whatever the run's seed


@dataclass(frozen=True)
class Data:
    """`train` and `val` are empty if only the test set is on disk."""

    train: Split
    val: Split
    test: Split
    info: DatasetInfo
    class_names: tuple[str, ...]
    fingerprint: str  # of the files' content
    directory: Path | None
    identity: str  # of the batches: the content, the subsets and the normalisation


def load_data(settings: DataSettings, device: torch.device, num_workers: int = 0) -> Data:
    info = DATASETS[settings.dataset]
    content = read_dataset(info, Path(settings.data_dir).expanduser())
    normalise = Normaliser(settings.mean, settings.std, device)

    def split(raw: RawSplit) -> Split:
        labels = torch.from_numpy(raw.labels)
        if isinstance(raw.images, EncodedImages):
            return StreamedSplit(raw.images, labels, info, normalise, num_workers)
        return ResidentSplit(torch.from_numpy(raw.images), labels, info, normalise)

    test = split(content.raw.test)
    official = split(content.raw.train) if content.raw.train else test.select(torch.arange(0))
    order = torch.randperm(len(official), generator=torch.Generator().manual_seed(SPLIT_SEED))
    n_train = len(official) * 9 // 10
    return Data(
        train=official.select(order[:n_train]).balanced_subset(settings.limit_train),
        val=official.select(order[n_train:]).balanced_subset(settings.limit_test),
        test=test.balanced_subset(settings.limit_test),
        info=info,
        class_names=content.raw.class_names,
        fingerprint=content.fingerprint,
        directory=content.directory,
        identity=hash_value([content.fingerprint, settings.model_dump(include=SHAPING_SETTINGS)]),
    )
