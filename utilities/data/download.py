"""Downloading a data set through torchvision, giving up within seconds if the host is silent."""

import logging
import shutil
import socket
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from utilities.data.catalog import DatasetInfo
from utilities.errors import InputError

logger = logging.getLogger("prunelab")

CONNECT_SECONDS = 5.0  # for a mirror's first byte
STALL_SECONDS = 30.0  # for each later one


@dataclass(frozen=True)
class RemoteFile:
    name: str
    md5: str
    urls: tuple[str, ...]


def remote_files(dataset: str) -> list[RemoteFile]:
    from torchvision import datasets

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
    problem = "it has no public download"
    if files := remote_files(info.name):
        logger.info("Downloading %s into %s.", info.name, data_dir / info.name)
        try:
            with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as staging:
                paths = [_fetch(file, Path(staging)) for file in files]
                (data_dir / info.name).mkdir(parents=True, exist_ok=True)
                for path in paths:
                    arriving = shutil.move(path, data_dir / info.name / f".{path.name}")
                    Path(arriving).replace(data_dir / info.name / path.name)
            return
        except OSError as error:
            problem = f"the download failed ({error})"
    raise InputError(
        f"{info.name} is not in {data_dir}, and {problem}. Point --data_dir at a copy, or try "
        "--dataset digits, which needs no download."
    )


def _fetch(file: RemoteFile, staging: Path) -> Path:
    problems = []
    for number, url in enumerate(file.urls):
        target = staging / str(number) / file.name
        if (problem := _try_mirror(url, target, file.md5)) is None:
            return target
        problems.append(f"{url}: {problem}")
    raise OSError("; ".join(problems))


def _try_mirror(url: str, target: Path, md5: str) -> str | None:
    """What went wrong, if anything. A thread is used since a name look-up ignores time-outs."""
    from torchvision.datasets.utils import download_url

    problems: list[str] = []

    def work() -> None:
        try:
            download_url(url, target.parent, target.name, md5)
        except Exception as error:  # urllib, http.client and torchvision each have their own
            problems.append(str(error))

    previous_timeout = socket.getdefaulttimeout()
    socket.setdefaulttimeout(STALL_SECONDS)
    try:
        thread = threading.Thread(target=work, daemon=True)
        thread.start()
        deadline = time.monotonic() + CONNECT_SECONDS
        while thread.is_alive():
            if not target.exists() and time.monotonic() > deadline:
                return f"no answer in {CONNECT_SECONDS:g} s"
            thread.join(0.05)
    finally:
        socket.setdefaulttimeout(previous_timeout)
    return problems[0] if problems else None
