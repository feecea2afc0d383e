"""The package `prunelab`, in a clone and installed, and the pins."""

import ast
import importlib
import json
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import hatch_build
import prunelab
from docs.settings_page import render
from tests.support import ROOT, installation
from utilities import own_modules
from utilities.provenance import code_version

TINY = "--dataset digits --limit_train 48 --limit_test 20 --n_epochs 1"


def test_the_import_loads_no_torch():
    program = "import sys, prunelab; prunelab.InputError; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"torch", "numpy", "pydantic"} & set(modules)


def test_each_name_is_what_a_type_checker_takes_it_for():
    tree = ast.parse(Path(prunelab.__file__).read_text())
    typed_imports = next(node.body for node in tree.body if isinstance(node, ast.If))
    typed = {}
    exec(ast.unparse(typed_imports), {}, typed)
    assert typed == {name: getattr(prunelab, name) for name in prunelab.__all__}
    assert set(dir(prunelab)) == {*typed, "__version__"}
    assert not hasattr(prunelab, "prnue")


def test_a_clone_offers_its_modules_under_the_installed_names():
    from models.loading import hubs

    assert importlib.import_module("prunelab.models.loading.hubs") is hubs
    assert hubs.__spec__.name == "models.loading.hubs"
    with pytest.raises(ImportError, match="cannot import name 'hbus'"):
        exec("from prunelab.models.loading import hbus")


def test_launch_runs_the_command_line(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["prunelab", "--no_such_flag"])
    assert prunelab.launch() == 2


@pytest.mark.parametrize(
    "line",
    [
        "from models.description import ModelDescription, build_model",
        "from models import registry",
        "from prunelab.models import registry",
        "from prunelab.lightning import PruningCallback",
        "from prunelab.strategies.dense import Dense",
        "from prunelab.strategies.settings import ScratchSettings",
        "from strategies.pruning.masks import aimed_masks",
        "from strategies.pruning.options import AimedSettings",
        "from strategies.pruning.reweighted import Masked, ReweightedTraining",
        "from utilities.settings.fields import setting",
    ],
)
def test_an_import_that_a_released_manual_shows_works(line):
    names = {}
    exec(line, {}, names)
    assert list(names) == line.partition(" import ")[2].split(", ")


def test_the_build_prefixes_our_imports_and_nothing_else():
    source = """from main import main
from models_of_theirs import a
from torchvision.models import b
def f():
    "Taken\\nfrom models that import c."
    from utilities.data import (
        cache,
    )
"""
    expected = source.replace("m main", "m prunelab.main").replace("m util", "m prunelab.util")
    assert hatch_build.with_prefix(source, "a.py") == expected
    with pytest.raises(ValueError, match=r"a\.py has `import models\.mnist as m`"):
        hatch_build.with_prefix("import os\nimport models.mnist as m\n", "a.py")


def test_no_module_of_the_wheel_imports_by_a_plain_name():
    assert hatch_build.SOURCE_FOLDERS == own_modules.SOURCE_FOLDERS
    plain = re.compile(
        rf"\b(from|import|import_module\(f?.) ?({'|'.join(own_modules.TOP_NAMES)})\."
    )
    for name, path in hatch_build.source_files(ROOT).items():
        assert not plain.search(hatch_build.with_prefix(path.read_text(), name)), name


EVERY_MODULE = """
import importlib, json, pkgutil, sys

path = sys.path[:]
import prunelab
assert "torch" not in sys.modules
from prunelab.strategies.registry import STRATEGIES, settings_class
from prunelab.utilities.provenance import code_version

for module in pkgutil.walk_packages(prunelab.__path__, "prunelab."):
    if module.name.rpartition(".")[2] not in ("__main__", "lightning"):  # an optional extra
        importlib.import_module(module.name)
assert all(settings_class(name) is kind.settings_class for name, kind in STRATEGIES.items())
print(json.dumps([code_version()["sha256"], [entry for entry in sys.path if entry not in path]]))
"""


@pytest.mark.drill
def test_the_wheel_adds_one_name_and_has_the_clones_modules_and_hash(installed):
    names = {path.name for path in installed.site.iterdir()}
    assert names == {"bin", "prunelab", f"prunelab-{prunelab.__version__}.dist-info"}
    output = installed.python("-c", EVERY_MODULE)
    code_hash, added_to_path = json.loads(output)
    assert code_hash == code_version()["sha256"]
    assert not [entry for entry in added_to_path if Path(entry).is_relative_to(installed.site)]


@pytest.mark.drill
def test_the_installed_command_finds_the_clones_run(installed, cli):
    flags = f"{TINY} --strategy IMP"
    ours = cli.json(f"{flags} --out_dir other")
    theirs = json.loads(installed.python(installed.site / "bin/prunelab", *flags.split(), "--json"))
    assert Path(theirs["run_dir"]).name == Path(ours["run_dir"]).name
    assert theirs["weights_sha256"] == ours["weights_sha256"]
    assert installed.python("-m", "prunelab", "--help").startswith("usage: python -m prunelab ")


@pytest.mark.drill
@pytest.mark.parametrize("flags", ["--jobs 2", "--executor local"])
def test_an_installed_sweep_reaches_its_other_processes(installed, flags):
    Path("grid.yaml").write_text("grid: {seed: [0, 1]}")
    installed.python("-m", "prunelab", "sweep", "grid.yaml", *f"{TINY} {flags}".split())
    assert len(list(Path("runs").glob("*/result.json"))) == 2


USERS_FILE = """
from torch import nn
import prunelab
from models import WIDTH
from strategies.dense import Dense
from prunelab.strategies import dense
from prunelab.models.families import WideResNet

assert Dense is dense.Dense and issubclass(prunelab.InputError, ValueError)

def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, WIDTH), nn.Linear(WIDTH, 10))
"""


@pytest.mark.drill
@pytest.mark.parametrize("form", ["clone", "wheel"])
def test_a_users_file_has_its_own_models_and_prunelabs_too(installed, form):
    Path("models/__init__.py").write_text("WIDTH = 3")
    Path("strategies.py").unlink()
    strategy = (ROOT / "docs/development.md").read_text().split("```python")[1].split("```")[0]
    strategy = strategy.replace("from utilities", "from prunelab.utilities")
    Path("net.py").write_text(strategy + USERS_FILE)
    program = ROOT / "main.py" if form == "clone" else installed.site / "bin/prunelab"
    result = json.loads(installed.python(program, *TINY.split(), "--arch=net.py:build", "--json"))
    assert result["final"]["n_prunable_weights"] == 3 * (64 + 10)


@pytest.mark.drill
def test_mypy_sees_the_installed_types(installed):
    Path("script.py").write_text("import prunelab\ntext: str = prunelab.launch()\nprunelab.prnue\n")
    # Reading torch's types would take a minute.
    Path("mypy.ini").write_text(
        "[mypy]\nfollow_imports = skip\n[mypy-prunelab.*]\nfollow_imports = silent\n"
    )
    report = installed.python("-m", "mypy", "script.py", code=1)
    errors = re.findall(r"^script\.py:(\d): error: .*\[([\w-]+)\]$", report, re.M)
    assert errors == [("2", "assignment"), ("3", "attr-defined")]


@pytest.mark.drill
def test_an_sdist_and_a_git_url_install_what_the_wheel_does(installed):
    sdist = installation.build("sdist", Path("dist").absolute())
    shutil.unpack_archive(sdist, "unpacked")
    (repository,) = Path("unpacked").absolute().iterdir()
    for command in ("init", "add .", "-c user.name=a -c user.email=a@example.org commit -m all"):
        subprocess.run(["git", *command.split()], cwd=repository, check=True, capture_output=True)

    def files(site):
        return {
            p.relative_to(site): p.read_bytes()
            for p in site.glob("prunelab/**/*.*")
            if "__pycache__" not in p.parts
        }

    for name, source in {"from_sdist": sdist, "from_git": f"git+{repository.as_uri()}"}.items():
        assert files(installation.install(source, Path(name))) == files(installed.site)


@pytest.mark.drill
def test_an_editable_install_is_refused_with_the_remedy():
    command = [*installation.PIP_INSTALL, "--target", "site", "--editable", ROOT]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 1
    assert f"PYTHONPATH={ROOT}" in process.stderr


def test_every_requirement_is_pinned_and_no_index_is_named():
    lines = [
        line for line in (ROOT / "requirements.txt").read_text().splitlines() if line[0] != "#"
    ]
    assert all(re.fullmatch(r"[\w-]+==[\w.]+( ; .+)?", line) for line in lines)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = project["dependencies"] + project["optional-dependencies"]["dev"]
    assert {re.match(r"[\w-]+", w)[0] for w in wanted} <= {line.partition("=")[0] for line in lines}


def dependencies():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return {r.name: r.specifier for r in map(Requirement, project["dependencies"])}


def test_the_pins_lie_within_the_wheels_ranges():
    pins = re.findall(r"^([\w-]+)==([\w.]+)", (ROOT / "requirements.txt").read_text(), re.M)
    ranges = dependencies()
    assert [pin for pin in pins if pin[0] in ranges and pin[1] not in ranges[pin[0]]] == []


@pytest.mark.parametrize(
    ("name", "too_old", "oldest"),
    [
        ("timm", "1.0.22", "1.0.23"),
        ("onnxscript", "0.5.7", "0.6.0"),
        ("rich", "14.0.0", "14.1.0"),
        ("torch", "2.12.1", "2.13.0+cpu"),
        ("torchvision", "0.27.1", "0.28.0"),
    ],
)
def test_the_wheel_keeps_a_users_own_version_if_it_works(name, too_old, oldest):
    assert (too_old in dependencies()[name], oldest in dependencies()[name]) == (False, True)


def test_the_image_has_what_compile_needs():
    installed = re.search(r"apt-get install(.*?)&&", (ROOT / "Dockerfile").read_text(), re.S)[1]
    assert {"g++", "python3-dev"} <= set(installed.split())


def test_the_image_gets_every_file_that_installing_the_package_reads():
    copied = set(re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.M))
    readme = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["readme"]
    source = {path.relative_to(ROOT).parts[0] for path in hatch_build.source_files(ROOT).values()}
    assert {"pyproject.toml", "hatch_build.py", readme, *source} <= copied


def test_the_settings_page_is_current():
    assert (ROOT / "docs" / "settings.md").read_text() == render() + "\n", "run `make docs`"
