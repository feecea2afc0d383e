import json
import os
import re
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

from runners.settings_page import render
from tests.support import ROOT


def test_the_wheel_adds_one_name_and_runs_beside_a_users_own_models_file():
    build = [
        sys.executable,
        "-m",
        "hatchling",
        "build",
        "-t",
        "wheel",
        "-d",
        Path("dist").absolute(),
    ]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    (wheel,) = Path("dist").iterdir()
    tops = {name.partition("/")[0] for name in zipfile.ZipFile(wheel).namelist()}
    assert {name for name in tops if not name.endswith(".dist-info")} == {"prunelab"}

    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--target",
        "site",
    ]
    subprocess.run([*install, wheel], check=True, capture_output=True)
    Path("models.py").write_text("raise SystemExit('the wrong models')")
    process = subprocess.run(
        ["site/bin/prunelab", "--dataset=digits", "--strategy=IMP", "--n_epochs=1", "--json"],
        env=os.environ | {"PYTHONPATH": f"site{os.pathsep}."},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    assert round(json.loads(process.stdout)["final"]["modular_sparsity"], 3) == 0.9


def test_every_requirement_is_pinned_and_no_index_is_named():
    lines = [
        line for line in (ROOT / "requirements.txt").read_text().splitlines() if line[0] != "#"
    ]
    assert all(re.fullmatch(r"[\w-]+==[\w.]+( ; .+)?", line) for line in lines)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = project["dependencies"] + project["optional-dependencies"]["dev"]
    assert {re.match(r"[\w-]+", w)[0] for w in wanted} <= {line.partition("=")[0] for line in lines}


def test_the_settings_page_is_current():
    assert (ROOT / "docs" / "settings.md").read_text() == render() + "\n", "run `make docs`"
