"""Downloading a data set from torchvision's addresses, with retries that go on where it stopped."""

import http.client
import logging
import os
import ssl
import time
import urllib.request
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple
from urllib.error import HTTPError

from filelock import FileLock
from torchvision import datasets
from torchvision.datasets.utils import check_integrity

from utilities.data.catalog import DatasetInfo
from utilities.errors import InputError
from utilities.signals import within

logger = logging.getLogger("prunelab")

CONNECT_SECONDS = 30.0  # for a mirror's first byte
STALL_SECONDS = 30.0  # for each later one
PAUSE_SECONDS = (2.0, 5.0, 15.0, 30.0)  # between attempts that bring no new byte
PROGRESS_SECONDS = 15.0
CHUNK_BYTES = 1 << 16


class RemoteFile(NamedTuple):
    name: str
    md5: str
    urls: tuple[str, ...]


def remote_files(dataset: str) -> list[RemoteFile]:
    if cifar := {"cifar10": datasets.CIFAR10, "cifar100": datasets.CIFAR100}.get(dataset):
        return [RemoteFile(cifar.filename, cifar.tgz_md5, (cifar.url,))]
    if mnist := {"mnist": datasets.MNIST, "fashion_mnist": datasets.FashionMNIST}.get(dataset):
        return [
            RemoteFile(name, md5, tuple(mirror + name for mirror in mnist.mirrors))
            for name, md5 in mnist.resources
        ]
    return []


def download(info: DatasetInfo, data_dir: Path) -> None:
    """Put the data set's files into its folder under `data_dir`, all of them or none."""
    ways_out = "Point --data_dir at a copy, or try --dataset digits, which needs no download."
    if not (files := remote_files(info.name)):
        raise InputError(
            f"{info.name} is not in {data_dir}, and it has no public download. {ways_out}"
        )
    target = data_dir / info.name
    partials = {file: data_dir / f".{info.name}-{file.name}.partial" for file in files}
    logger.info("Downloading %s into %s.", info.name, target)
    try:
        data_dir.mkdir(parents=True, exist_ok=True)
        with FileLock(data_dir / f".{info.name}.lock"):  # a sweep's runs all ask at once
            missing = [file for file in files if not check_integrity(target / file.name, file.md5)]
            for file in missing:
                _fetch(file, partials[file])
            target.mkdir(exist_ok=True)
            for file in missing:
                partials[file].replace(target / file.name)
    except OSError as error:
        n_kept = sum(map(_size, partials.values()))
        kept = f" The same command goes on from the {n_kept:,} bytes it has." if n_kept else ""
        addresses = "".join(f"\n  {file.urls[-1]}" for file in files)
        raise InputError(
            f"{info.name} is not in {data_dir}, and the download failed ({error}).{kept} "
            f"{ways_out} Or fetch these by hand and put them, still packed, into "
            f"{target.absolute()}:{addresses}"
        ) from None


class _DamagedPartError(Exception):
    """The bytes that were kept do not lead to the whole file."""


def _fetch(file: RemoteFile, partial: Path) -> None:
    for _ in range(2):
        try:
            _try_mirrors(file, partial)
            return
        except _DamagedPartError:
            partial.unlink()
    raise OSError(f"{file.name} arrives corrupted")


def _try_mirrors(file: RemoteFile, partial: Path) -> None:
    """Try the mirrors in turn, until each has failed for good or the pauses are used up."""
    mirrors, problems = list(file.urls), {}
    pauses, most_bytes = iter(PAUSE_SECONDS), _size(partial)
    while not check_integrity(partial, file.md5):
        for url in list(mirrors):
            try:
                _receive(url, partial, file)
                return
            except (OSError, http.client.HTTPException) as error:
                problems[url] = f"{url}: {error}"
                if not _is_transient(error):
                    mirrors.remove(url)
        if _size(partial) > most_bytes:
            pauses, most_bytes = iter(PAUSE_SECONDS), _size(partial)
        summary = "; ".join(problems.values())
        if not mirrors or (pause := next(pauses, None)) is None:
            raise OSError(summary)
        logger.info("%s. Trying again in %g s.", summary, pause)
        time.sleep(pause)


def _receive(url: str, partial: Path, file: RemoteFile) -> None:
    start = _size(partial)
    request = urllib.request.Request(url, headers={"User-Agent": "prunelab"})
    if start:
        request.add_header("Range", f"bytes={start}-")
    try:
        # In a thread, since a name look-up ignores time-outs.
        response = within(
            CONNECT_SECONDS, lambda: urllib.request.urlopen(request, timeout=STALL_SECONDS)
        )
    except HTTPError as error:
        if start and error.code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            raise _DamagedPartError from None
        raise
    is_resumed = bool(start) and response.status == HTTPStatus.PARTIAL_CONTENT
    with response, partial.open("ab" if is_resumed else "wb") as output:
        last_notice = time.monotonic()
        while chunk := response.read1(CHUNK_BYTES):
            output.write(chunk)
            if time.monotonic() > last_notice + PROGRESS_SECONDS:
                logger.info("%s: %.1f MB so far.", file.name, output.tell() / 1e6)
                last_notice = time.monotonic()
        is_cut_short = bool(response.length)
    if check_integrity(partial, file.md5):
        return
    if is_cut_short:
        raise ConnectionError(f"the connection broke after {_size(partial):,} bytes")
    if is_resumed:
        raise _DamagedPartError
    partial.unlink()
    raise OSError("the file is corrupted, or another page came in its place")


def _is_transient(error: Exception) -> bool:
    """Tell whether to try again: for a busy server, but not a missing file or network."""
    if isinstance(error, HTTPError):
        return error.code >= 500 or error.code in (408, 429)
    cause = getattr(error, "reason", error)
    passing = (ConnectionError, TimeoutError, http.client.HTTPException)
    return isinstance(cause, passing) or isinstance(error, ssl.SSLError)


def _size(path: Path) -> int:
    return path.stat().st_size if os.path.isfile(path) else 0
