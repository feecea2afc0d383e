"""A teacher's recorded logits, with what they were recorded from."""

from pathlib import Path
from typing import NamedTuple

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from utilities import distributed
from utilities.errors import InputError
from utilities.files import write_bytes
from utilities.tensors import weights_sha256

KEY = "teacher_logits"


class Recording(NamedTuple):
    table: Tensor  # a row for each image of the official training set
    model: str  # fingerprints
    data: str


@distributed.only_on_main
def write_logits(path: Path, recording: Recording) -> None:
    tensors = {KEY: recording.table.cpu()}
    metadata = {"model": recording.model, "data": recording.data, "sha256": weights_sha256(tensors)}
    write_bytes(path, safetensors.torch.save(tensors, metadata))


def read_logits(path: Path, data: str) -> Recording | None:
    """None if the file is something else. Logits of other images are an error."""
    try:
        with safe_open(path, "pt") as file:
            if file.keys() != [KEY]:
                return None
            table, metadata = file.get_tensor(KEY), file.metadata() or {}
    except (SafetensorError, OSError):
        return None
    if metadata.get("sha256") != weights_sha256({KEY: table}):
        raise InputError(f"{path} is damaged. Name the teacher itself, to record its logits again.")
    if metadata["data"] != data:
        raise InputError(
            f"{path} was recorded on other images: the data set, a subset or the normalisation "
            "differs. Name the teacher itself, to record its logits again."
        )
    return Recording(table, metadata["model"], data)
