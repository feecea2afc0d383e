"""A checksum inside an exported file, which covers all of the file's other bytes.

It holds the file's length too. Damage leaves that as it is or breaks the format, whereas a tool
that edits a model and passes its metadata on gives another length. Such a file is not checked.
"""

import hashlib
import mmap
import re
from pathlib import Path

from utilities.errors import InputError

BLANK = f"sha256:{'0' * 64}/{'0' * 16}"
PATTERN = re.compile(rb"sha256:[0-9a-f]{64}/(\d{16})")


def sealed(content: bytes) -> bytes:
    """Put the checksum in the place of `BLANK`, if the content has that."""
    return content.replace(BLANK.encode(), _checksum(hashlib.sha256(content), len(content)), 1)


def refuse_if_damaged(path: Path) -> None:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        if not (found := PATTERN.search(content)) or int(found[1]) != len(content):
            return
        digest = hashlib.sha256(content[: found.start()] + BLANK.encode())
        digest.update(content[found.end() :])
        if found[0] != _checksum(digest, len(content)):
            raise InputError(
                f"{path} is damaged: its content does not match its checksum. Copy or export it "
                "again. If you have edited it, remove the checksum from its metadata."
            )


def _checksum(digest: "hashlib._Hash", length: int) -> bytes:
    return f"sha256:{digest.hexdigest()}/{length:016}".encode()
