"""Keeping the images that a source was trained on out of a folder's validation and test splits."""

from dataclasses import dataclass, field
from typing import Self

from models.export.metadata import read_metadata
from runners.resolve.locating import locate
from runners.resolve.preprocessing import scan_if_folder
from strategies.settings import ModelSettings
from utilities.data.catalog import FOLDER
from utilities.data.folder_content import ImageSplits
from utilities.data.loading import Data
from utilities.errors import InputError
from utilities.store.run import Run
from utilities.store.store import Store


@dataclass
class KnownImages:
    splits: ImageSplits | None = (
        None  # which include those of all runs before the one that has them
    )
    unrecorded: list[Run] = field(default_factory=list)  # the later runs, which have stored none

    @classmethod
    def of(cls, settings: ModelSettings) -> Self:
        known, out_dir = cls(), settings.machine.out_dir
        if settings.data.dataset != FOLDER or not (name := getattr(settings, "checkpoint", None)):
            return known
        run: Run | None
        if isinstance(found := locate(name, out_dir), Run):
            run = found
        else:  # an exported file names its run
            metadata = read_metadata(found)
            run = Store(out_dir).run(metadata.run) if metadata else None
        while run and run.finished and all(run.name != other.name for other in known.unrecorded):
            if splits := run.image_splits():
                return cls(splits, known.unrecorded)
            known.unrecorded.append(run)
            run = run.source_run()
        return known

    def refuse_redrawn_splits(self, settings: ModelSettings, data: Data) -> None:
        """Another folder than the run's is other data on purpose."""
        for run in self.unrecorded if data.train and data.directory else ():
            place = run.data_dir() if run.config()["dataset"] == FOLDER else None
            if not (place and data.directory and data.directory.samefile(place)):
                continue
            folder = scan_if_folder(settings.model_dump())
            is_changed = run.provenance()["data"]["fingerprint"] != data.fingerprint
            if is_changed and folder and folder.made:
                raise InputError(
                    f"The data in {place} is not what {run.name} was trained on, and that run has "
                    "no record of its images, so the splits that are made now may hold its "
                    "training images. Train the source again on this folder, restore the folder, "
                    "or split it yourself, with only new images in val/ and test/."
                )
