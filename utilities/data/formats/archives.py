"""Reading small archives. Nothing is extracted, so no member can land outside a folder."""

import tarfile
import zlib
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from utilities.errors import InputError

MOST_BYTES = 2**30  # CIFAR, the largest that is unpacked, has 0.2 GB


def check_unpacked_size(path: Path, n_bytes: int) -> None:
    if n_bytes > MOST_BYTES:
        raise InputError(
            f"{path} unpacks to over {MOST_BYTES / 2**30:g} GiB, the limit. Check --data_dir."
        )


def read_members(path: Path, names: Collection[str]) -> dict[str, bytes]:
    """The regular files of these names, in whatever folder of the archive they are."""
    contents, n_bytes = {}, 0
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                n_bytes += member.size
                check_unpacked_size(path, n_bytes)
                name = PurePosixPath(member.name).name
                if name in names and member.isfile() and (file := archive.extractfile(member)):
                    contents[name] = file.read()
    except (tarfile.TarError, EOFError, OSError, zlib.error) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"{path} is damaged ({reason}). Download it again.") from None
    return contents
