"""The manual's commands, code and links, as a reader would use them."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from runners.resolve import tasks
from tests.support import ROOT, datasets, text_models
from tests.support.drills import drill
from utilities import latency

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PROGRAM = "python main.py "
# Other tests run these at their full length, or with several processes.
SHORTER = {
    r"--strategy PTQ(?!.*--pipeline)": "--adaquant_steps 5 --tuning_steps 5",
    r"digits --strategy OFB": "--n_epochs 1 --search_epochs 1 --finetune_epochs 1",
    r"digits --strategy (IMP|LinearProbe|DST)|digits --arch": "--limit_train 400",
    r"^compress ": "--time_budget 1s",
    r"--jobs 2": "--jobs 1",
}
# The pages whose commands train or export for seconds.
SLOW = (
    "README",
    "compress",
    "export",
    "methods",
    "own_model",
    "plugins",
    "quantization",
    "representation",
    "search",
    "speed",
    "sweeps",
)


class NeedsOtherData(BaseException):
    """The command's settings were accepted, but it is no quick one."""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [line.removeprefix(PROGRAM).partition(" #")[0] for line in lines if PROGRAM in line]


@pytest.mark.parametrize(
    "page",
    [drill(page) if page.stem in SLOW else page for page in filter(commands, PAGES)],
    ids=lambda page: page.stem,
)
def test_commands_on_digits_run_and_the_others_are_accepted(cli, monkeypatch, page):
    load_data = tasks.load_data

    def only_digits(settings, *arguments):
        if settings.dataset != "digits":
            raise NeedsOtherData
        return load_data(settings, *arguments)

    monkeypatch.setattr(tasks, "load_data", only_digits)
    monkeypatch.setattr(latency, "SECONDS", 0)
    Path("resnet20.th").touch()
    Path("grid.yaml").write_text("".join(blocks(page, "yaml")))
    Path("task.py").write_text("".join(blocks(page, "python")))
    for block in blocks(page, "python"):
        if file := re.match(r"# (\w+\.py)\n", block):
            Path(file[1]).write_text(block)
    photos = datasets.folder_files(datasets.random_splits((8, 8, 3), 4), "abcd")
    datasets.write_files(Path("photos"), photos)
    run = cli.json(
        "--dataset digits --arch SimpleCNN --limit_train 64 --limit_test 32 --n_epochs 1"
    )
    stand_ins = {"RUN": run["run_dir"], "OPTIMIZER": "sgd", "RATE": "0.05"}
    for command in commands(page):
        command = re.sub("|".join(stand_ins), lambda match: stand_ins[match[0]], command)
        command += "".join(f" {flags}" for key, flags in SHORTER.items() if re.search(key, command))
        try:
            assert cli(command).code == 0, f"{command}\n{cli.last.err}"
        except NeedsOtherData:
            assert "digits " not in command


@pytest.mark.drill
def test_the_tutorial_leads_to_a_smaller_file_that_still_knows_the_digits():
    names = {}
    exec("".join(blocks(ROOT / "docs/tutorial.md", "python")), names)
    assert (names["logits"].argmax(1) == names["labels"].numpy()).mean() >= 0.8
    assert (
        Path("small.onnx").stat().st_size
        < names["result"].metrics["compression"]["before"]["bytes"]
    )


@pytest.mark.drill
def test_the_text_page_leads_to_files_that_answer_like_its_models():
    Path("texts.txt").write_text("\n".join(text_models.texts(1000)))
    model = text_models.bert()
    batch = text_models.tokenizer()(text_models.texts(200), padding=True, return_tensors="pt")
    model.classifier.bias.data -= model(**batch).logits.mean(0).detach()  # for both answers
    text_models.saved(model, "tiny-classifier")
    text_models.embedder().save("tiny-embedder")
    code = "".join(blocks(ROOT / "docs/text.md", "python")).replace('"5m"', '"15s"')
    code = re.sub(r'"distilbert/.*"', '"tiny-classifier"', code)
    names = {"firsts": text_models.texts(9, 1), "seconds": text_models.texts(9, 2)}
    exec(re.sub(r'"sentence-transformers/.*"', '"tiny-embedder"', code), names)
    unseen, embedder = text_models.texts(200, seed=3), names["embedder"]
    assert (names["embed"](unseen) * embedder.encode(unseen)).sum(1).mean() > 0.97
    logits = names["model"](**names["tokenizer"](unseen, padding=True, return_tensors="pt")).logits
    assert np.mean(names["classify"](unseen).argmax(1) == logits.argmax(1).numpy()) > 0.9
    first, second = (embedder.encode(names[key]) for key in ("firsts", "seconds"))
    names["ratings"] = (first * second).sum(1)
    assert names["spearman"](embedder) == pytest.approx(100)


def test_the_snippet_rebuilds_a_runs_model(cli):
    result = cli.json("--dataset digits --n_epochs 1 --strategy IMP")
    names = {}
    exec(blocks(ROOT / "docs/runs.md", "python")[0], names)
    n_nonzero = sum(int(parameter.count_nonzero()) for parameter in names["model"].parameters())
    assert n_nonzero == result["final"]["n_nonzero_params"]


@pytest.mark.drill
def test_a_strategy_takes_one_file_and_one_line():
    for folder in ("runners", "strategies", "models", "utilities"):
        shutil.copytree(ROOT / folder, folder)
    shutil.copy(ROOT / "main.py", ".")
    (file,), (line,) = (blocks(ROOT / "docs/development.md", kind) for kind in ("python", "text"))
    Path("strategies/pruning/once.py").write_text(file)
    registry = Path("strategies/registry.py")
    registry.write_text(registry.read_text().replace("_TABLE = (\n", f"_TABLE = (\n{line}"))
    flags = "--dataset digits --strategy once --n_epochs 3 --pruning_epoch 2 --json"
    process = subprocess.run(
        [sys.executable, "main.py", *flags.split()],
        env=os.environ | {"PYTHONPATH": ""},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stderr
    lines = Path(json.loads(process.stdout)["run_dir"], "metrics.jsonl").read_text().splitlines()
    assert [round(json.loads(line)["modular_sparsity"], 3) for line in lines] == [0, 0, 0.9, 0.9]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_and_scripts_lead_somewhere(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.+)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
    for folder, script in re.findall(r"\b(?:experiments/([a-z_]+)/)?([a-z0-9_]+\.sh)\b", text):
        assert list(ROOT.glob(f"experiments/{folder or '**'}/{script}")), script


def test_the_readme_lists_every_page():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])


def test_each_formula_names_a_function_and_a_test_that_exist():
    places = re.findall(r"`([\w/]+\.py): (\w+)`", (ROOT / "docs/development.md").read_text())
    assert len(places) > 20
    for file, name in places:
        paths = [ROOT / file, ROOT / "strategies/pruning" / file, *ROOT.glob(f"tests/**/{file}")]
        assert any(f"def {name}(" in path.read_text() for path in paths if path.exists()), name


def test_the_paths_for_developers_exist():
    text = (ROOT / "docs/development.md").read_text().replace("strategies/pruning/once.py", "")
    paths = re.findall(r"`((?:runners|strategies|models|utilities|tests)/[\w./-]*)", text)
    assert len(paths) > 30
    assert [path for path in paths if not (ROOT / path).exists()] == []
