"""What `runs`, `report` and `sweep` make of users' folders, names and paths."""

import csv
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

from runners.report import figures
from tests.support import ROOT
from tests.support.datasets import encode, random_splits, write_files
from utilities.files import write_json
from utilities.store import Store

SMALL = "--dataset digits --limit_train 64 --limit_test 20 --n_epochs 1"


def train_on(cli, folder, n_images):
    images, labels = random_splits((8, 8, 3), 2, (n_images, 0))["train"]
    pairs = enumerate(zip(images, labels, strict=True))
    write_files(Path(folder), {f"class{y}/{n}.png": encode(x) for n, (x, y) in pairs})
    cli.json(f"--dataset folder --data_dir {folder} --arch Simple --n_epochs 1 --num_workers 0")


@pytest.mark.usefixtures("no_figures")
def test_image_folders_go_by_their_names(cli):
    for n_images, folder in ((20, "birds"), (22, "2023/pets"), (24, "2024/pets"), (26, "birds")):
        train_on(cli, folder, n_images)
    entries = cli.json("runs")["runs"]
    birds = [entry["data"][:8] for entry in entries if entry["folder"].endswith("/birds")]
    expected = sorted(["2023/pets", "2024/pets", *(f"birds, data {data}" for data in birds)])
    assert len(set(expected)) == 4

    lines = cli("runs").out.splitlines()[2:]
    assert sorted(line.split("on folder ")[1].split(", 1 epoch")[0] for line in lines) == expected
    cli("report --output out")
    with Path("out/results.csv").open(newline="") as file:
        titles = sorted(row["section"] for row in csv.DictReader(file))
    assert titles == [f"Simple on folder {name}" for name in expected]


def test_control_characters_are_escaped_and_missing_glyphs_get_one_notice(cli, monkeypatch):
    cli.json(f"{SMALL} --strategy DNW")
    (run,) = Store("runs").runs()
    provenance, result = run.provenance(), run.result()
    provenance["data"]["directory"] = "/home/写真\x1b[31m\x07gr\udcfcn"
    provenance["recipe"]["settings"] |= {"dataset": "folder", "pattern": "a\x1b\rb"}
    provenance["hardware"]["device_name"] = "cpu\x1b"
    result["final"]["layer_sparsity"] = {"畳み込み\x1b": 0.9, "全結合": 0.9}
    run.write_provenance(provenance)
    write_json(run.path / "result.json", result)
    monkeypatch.setattr(figures, "FIGURES", {"layer_sparsity": figures.FIGURES["layer_sparsity"]})

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        outcome = cli("report --output out")
    assert outcome.code == 0
    (notice,) = (line for line in outcome.err.splitlines() if "Warning" in line)
    assert "font lacks み, 全, 写, 合, 畳, 真 and 2 more" in notice
    texts = {path.name: path.read_bytes().decode() for path in Path("out").glob("[ri]*")}
    assert len(texts) == 5
    for text in (outcome.out, outcome.err, cli("runs").out, *texts.values()):
        assert not set(text) & set("\x1b\x07\r")
    assert all(r"folder 写真\x1b[31m\x07gr\xfcn" in texts[f] for f in ("results.csv", "index.html"))


@pytest.mark.usefixtures("no_figures")
def test_every_path_is_expanded(cli, monkeypatch):
    home = Path("home").absolute()
    monkeypatch.setenv("HOME", str(home))
    home.mkdir()
    (home / "grid.yaml").write_text("seeds: [0]")
    cli.json(f"sweep ~/grid.yaml {SMALL} --out_dir=~/store --report=~/swept")
    assert cli("report ~/store --output=~/rep").code == 0
    assert len(cli.json("runs --out_dir=~/store")["runs"]) == 1
    assert [path.parent.name for path in sorted(home.glob("*/index.html"))] == ["rep", "swept"]
    assert not Path("~").exists()

    for command in (
        "report ~nobody-x/store --output out",
        "report ~/store --output ~nobody-x/out",
        "runs --out_dir ~nobody-x",
        "sweep ~nobody-x/grid.yaml",
        f"sweep ~/grid.yaml {SMALL} --report ~nobody-x",
        f"sweep ~/grid.yaml {SMALL} --out_dir ~nobody-x",
    ):
        assert "nobody's home" in cli.refusal(command)
    assert "is a file" in cli.refusal(f"sweep ~/grid.yaml {SMALL} --report ~/grid.yaml/out")


def test_the_list_the_help_and_a_bad_flag_import_no_torch():
    shutil.copytree(ROOT / "tests/stored/format-1", "runs")
    script = """
import contextlib, sys, main
codes = [main.main(["runs"])]
for command in ("runs", "report", "sweep"):
    with contextlib.suppress(SystemExit):
        main.main([command, "--help"])
    codes.append(main.main([command, "--no_such_flag"]))
print(codes, sys.modules.keys() & {"torch", "numpy", "matplotlib"})
"""
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "BIMP of Simple on digits" in printed
    assert "--retrain_stale" in printed
    assert printed.endswith("[0, 2, 2, 2] set()\n")
