import gc
import logging
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

# Before torch loads: one thread each suits parallel test workers and tiny models.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["PYTHONPATH"] = str(Path(__file__).resolve().parents[1])

import pytest
import torch
from hypothesis import settings

from models.kernels import build, layer
from runners.deploy import exporting
from runners.report import document
from runners.resolve import plugins
from tests.support import installation
from tests.support.cli import Cli
from utilities.data import download

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")

# The libraries hold very many objects, which the collector would go through again and again.
gc.set_threshold(50_000)
# pytest attaches its handlers to loggers that do not propagate, and PyTorch takes a handler on this
# one as the wish to have every graph of an export written out.
logging.getLogger("torch.__trace").propagate = True


def pytest_collection_finish():
    gc.freeze()  # what is imported by now stays


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Each test has its own directory, cache and draws, and no address to download from."""
    torch.default_generator.manual_seed(0)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PRUNELAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(download, "remote_files", lambda dataset: [])
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # only a power cut would show it


@pytest.fixture(autouse=True)
def _without_registrations():
    with plugins.temporary():
        yield


@pytest.fixture(autouse=True, scope="session")
def _kernels_built_once(pytestconfig):
    """Each test has an empty cache, and compiling the kernels takes several seconds."""
    folder, library = pytestconfig.cache.mkdir("kernels"), build.library
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(build, "library", lambda kind, flags, _: library(kind, flags, folder))
        yield


@pytest.fixture
def cli(capsys):
    return Cli(capsys)


@pytest.fixture(scope="session")
def _shared_stores():
    return {}


@pytest.fixture
def trained_once(cli, _shared_stores, tmp_path_factory):
    """Like `cli.json`, for a source that many tests start from: the first trains it, and the others
    find a copy in their store. Call it before anything is patched or stored.
    """

    def run(command):
        if command in _shared_stores:
            shutil.copytree(_shared_stores[command], "runs")
            return cli.json(command)
        result = cli.json(command)
        _shared_stores[command] = shutil.copytree("runs", tmp_path_factory.mktemp("store") / "runs")
        return result

    return run


@pytest.fixture
def no_figures(monkeypatch):
    """Drawing is most of a report's time."""
    monkeypatch.setattr(document, "render_figures", lambda section: ())


@pytest.fixture
def export_without_source(monkeypatch):
    """`export` also writes the run's source, to compare sizes, which takes as long again."""
    source = SimpleNamespace(name="a stand-in", written=lambda *_: b"-", nonzero_flops=lambda: 1)
    monkeypatch.setattr(exporting, "_baselines", lambda *_: {exporting.SOURCE: source})


@pytest.fixture(scope="session")
def real_data(tmp_path_factory):
    if not (directory := os.environ.get("PRUNELAB_TEST_DATA")):
        pytest.skip("PRUNELAB_TEST_DATA is not set")
    return Path(directory)


@pytest.fixture(scope="session")
def installed_wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    return installation.install(installation.build("wheel", folder / "dist"), folder / "site")


@pytest.fixture
def installed(installed_wheel, _isolated):
    return installation.UsersProject(installed_wheel)


@pytest.fixture
def private_wandb(monkeypatch, tmp_path):
    """No login, no files outside the test, and no server but a closed local port."""
    import wandb

    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "wandb-home"))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:1")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    yield
    wandb.teardown()


@pytest.fixture
def kernel_calls(monkeypatch):
    """The training kernels that ran, each with whether it had a convolution."""
    seen, call = [], layer._call

    def noted(kernel, description, **tensors):
        seen.append((kernel.__name__, tensors.get("weight") is not None))
        call(kernel, description, **tensors)

    monkeypatch.setattr(layer, "_call", noted)
    return seen
