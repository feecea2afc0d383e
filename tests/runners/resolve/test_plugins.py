"""Plugins as a user brings them: a file, a function, or an installed package."""

import csv
import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import prunelab
from models.loading.user_code import hash_of_file, hash_of_object
from runners.resolve import plugins
from runners.resolve.plugins import for_command_line
from strategies.registry import SCORERS, STRATEGIES
from tests.support import ROOT
from tests.support.own_models import loader, net
from utilities.store import Run

SMALL = "--dataset digits --limit_train 48 --limit_test 16 --n_epochs 1"
IMP = f"{SMALL} --strategy IMP --n_epochs_per_phase 0"
CRITERION = """
from pathlib import Path
import prunelab

Path("imported").touch()
print("not for standard output")

@prunelab.register_criterion
def tiny(weights):
    "Keeps the smallest."
    return {name: -weight.abs() for name, weight in weights.items()}
"""
STRATEGY = """
import prunelab
from prunelab.strategies.dense import Dense
from prunelab.strategies.settings import ScratchSettings

class ClampSettings(ScratchSettings):
    largest_weight: float = prunelab.setting("No weight gets larger.", 0.5, gt=0)

@prunelab.register_strategy("Clamp")
class Clamping(Dense):
    settings_class = ClampSettings

    def after_step(self, step):
        for parameter in self.model.parameters():
            parameter.detach().clamp_(max=self.settings.largest_weight)
"""
DATASET = """
import prunelab, torch

@prunelab.register_dataset(name="signs")
def load(batch_size):
    images = torch.randn(64, 1, 4, 4)
    labels = (images.sum((1, 2, 3)) > 0).long()
    return {"train": (images[:48], labels[:48]), "test": (images[48:], labels[48:])}
"""
GRID = """
settings: {dataset: digits, limit_train: 48, limit_test: 16, n_epochs: 1, plugin: [a.py, b.py]}
cases:
  - {strategy: IMP, n_epochs_per_phase: 0, criterion: tiny}
  - {strategy: Clamp}
"""


@pytest.fixture(autouse=True)
def _files(_isolated):
    for name, text in (("a.py", CRITERION), ("b.py", STRATEGY), ("c.py", DATASET)):
        Path(name).write_text(text)


def as_a_stranger():
    shutil.rmtree("cache/named")
    Path("imported").unlink(missing_ok=True)


def largest(run_dir):
    return max(tensor.max().item() for tensor in Run(Path(run_dir)).weights().values())


def test_a_run_is_named_by_the_code_that_it_uses(cli):
    first = cli.json(f"{IMP} --plugin a.py --plugin b.py --criterion TINY")
    assert first["config"]["plugin"] == [str(Path("a.py").resolve())]
    Path("a.py").rename("moved.py")
    assert cli.json(f"{IMP} --plugin moved.py --criterion tiny")["reused"]
    Path("moved.py").write_text(CRITERION.replace("-weight", "weight"))
    edited = cli.json(f"{IMP} --plugin moved.py --criterion tiny")
    unused = cli.json(f"{IMP} --plugin [moved.py,b.py]")
    assert first["weights_sha256"] != edited["weights_sha256"] == unused["weights_sha256"]
    assert unused["config"]["plugin"] is None
    assert cli.json(IMP)["run_dir"] == unused["run_dir"]
    assert "Unknown criterion 'tiny'" in cli.refusal(f"{IMP} --criterion tiny")


def test_a_files_hash_covers_the_neighbours_that_it_imports():
    Path("kit").mkdir()
    texts = {"a.py": "from kit import one", "kit/one.py": "from .two import X", "kit/two.py": "X=1"}
    for name, text in texts.items():
        Path(name).write_text(text)
    before = hash_of_file(Path("a.py").resolve())
    Path("b.py").write_text("")
    assert hash_of_file(Path("a.py").resolve()) == before
    Path("kit/two.py").write_text("X=2")
    assert hash_of_file(Path("a.py").resolve()) != before


def test_a_functions_hash_covers_what_it_takes_from_around_it():
    def power(exponent):
        return lambda weights: {name: weight**exponent for name, weight in weights.items()}

    def functions():
        closures = [power(x) for x in (2, 4, torch.zeros(2000), torch.eye(2000)[1000])]
        return [*closures, lambda: 1, lambda: 2, *(functools.partial(power, x) for x in (2, 4))]

    hashes = list(map(hash_of_object, functions()))
    assert len(set(hashes)) == len(hashes)
    assert list(map(hash_of_object, functions())) == hashes


def test_a_strategys_flags_parse_and_show_in_the_help(cli):
    result = cli.json(f"--largest-weight 0.01 {SMALL} --strategy clamp --plugin b.py")
    assert largest(result["run_dir"]) == pytest.approx(0.01)
    assert "No weight gets larger." in cli("--plugin b.py --strategy Clamp --help").out
    overview = cli("--plugin a.py --plugin b.py --help").out
    assert "Keeps the smallest." in overview
    assert "Flags: --largest_weight" in overview
    assert "does not use --largest_weight" in cli.refusal(f"{IMP} --plugin b.py --largest_weight 1")
    assert "Clamp" not in cli("--help").out


def test_a_strategy_makes_a_source_and_its_run_needs_no_plugin(cli):
    result = cli.json(f"{IMP} --use_pretrained Clamp --largest_weight 0.01 --plugin b.py")
    assert largest(result["run_dir"]) <= 0.01
    (source,) = Path("runs").glob("clamp-*")
    Path("b.py").unlink()
    assert cli.json(f"--strategy IMP --n_epochs_per_phase 0 --checkpoint {source}")["reused"]
    assert cli(f"evaluate --checkpoint {source}").code == 0


def test_a_stored_run_imports_no_file_that_the_user_has_not_named(cli, export_without_source):
    run = cli.json(f"{IMP} --plugin a.py --criterion tiny")["run_dir"]
    assert cli.json(f"verify {run}")["identical"]
    as_a_stranger()
    assert "tiny" in cli("runs").out
    assert cli(f"evaluate --checkpoint {run}").code == 0
    assert cli(f"export {run} --output small.safetensors --no_latency").code == 0, cli.last.err
    for command in (f"verify {run}", f"--config {run}/config.yaml"):
        assert f"pass --plugin {Path('a.py').resolve()}" in cli.refusal(command)
    assert not Path("imported").exists()
    assert cli.json(f"--config {run}/config.yaml --plugin a.py")["reused"]
    Path("a.py").unlink()
    assert "present place" in cli.refusal(f"verify {run}")
    Path("new.py").write_text(f"{CRITERION}# a comment")
    verdict = cli.json(f"verify {run} --plugin new.py")
    assert verdict["identical"]
    assert any(change.startswith("criterion_code") for change in verdict["environment"])


def test_a_data_set_comes_back_only_with_its_plugin(cli):
    Path("own.yaml").write_text("plugin: c.py\ndataset: Signs\narch: Simple\nn_epochs: 1")
    result = cli.json("--config own.yaml")
    evaluate = f"evaluate --checkpoint {result['run_dir']}"
    assert cli.json(evaluate)["final"]["test"]["loss"] == result["final"]["test"]["loss"]
    as_a_stranger()
    assert "--dataset signs, from a file that you have not named" in cli.refusal(evaluate)
    assert cli(f"{evaluate} --plugin c.py").code == 0
    Path("c.py").write_text(DATASET.replace("torch.randn", "torch.random"))
    assert "--dataset signs failed at line 6: TypeError" in cli.refusal("--config own.yaml")


def test_what_a_call_registers_ends_with_it():
    def taylor(weights):
        return weights

    for criterion, name in (("tiny", "tiny"), (taylor, "own_taylor")):
        result = prunelab.prune(
            net(), loader(16), criterion=criterion, plugin=[Path("a.py")], n_epochs_per_phase=0
        )
        assert result.metrics["config"]["criterion"] == name
        assert list(SCORERS) == ["taylor", "fisher", "synflow"]
    assert not Path("cache").exists()


def test_a_strategy_and_a_data_set_can_be_passed_as_they_are():
    class Halved(STRATEGIES["Dense"]):
        def finish(self):
            self.model.fc2.bias.data.fill_(0.5)

    def ones():
        return {"train": (torch.ones(8, 1, 2, 2), torch.arange(8) % 2)}

    result = prunelab.run(strategy=Halved, dataset=ones, arch="Simple", n_epochs=1)
    assert result.model.fc2.bias.tolist() == [0.5, 0.5]
    assert not plugins.additions


def test_a_notebooks_cell_may_run_again():
    for sign in (1, -1):

        @prunelab.register_criterion
        def signed(weights, sign=sign):
            return {name: sign * weight for name, weight in weights.items()}

    result = prunelab.prune(net(), loader(16), criterion="signed", n_epochs_per_phase=0)
    assert result.model.body[0].weight.max() == 0


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CRITERION.replace("tiny", "Magnitude"), "prunelab has a criterion called magnitude"),
        (CRITERION, "a.py has a criterion called tiny already"),
        (STRATEGY.replace('"Clamp"', '"imp"'), "prunelab has a strategy called IMP"),
        (DATASET.replace("signs", "mnist"), "prunelab has a dataset called mnist"),
        (DATASET + DATASET, "bad.py has a dataset called signs"),
        (STRATEGY.replace("largest_weight", "jobs"), "cannot have the setting jobs"),
        (STRATEGY.replace("= prunelab.setting(", "= 1 # "), "as prunelab.setting("),
        (STRATEGY.replace("(Dense)", ""), "has to be a subclass"),
        ("import prunelab\nprunelab.register_criterion(lambda: 0)", "Pass a name"),
        ("\n1 / 0", "bad.py failed at line 2: ZeroDivisionError"),
        ("def (", "SyntaxError"),
    ],
)
def test_a_faulty_plugin_is_refused_and_leaves_nothing_behind(cli, text, message):
    Path("bad.py").write_text(text)
    assert message in cli.refusal(f"{SMALL} --plugin a.py --plugin bad.py")
    assert not plugins.additions


def test_a_plugin_that_is_not_there(cli):
    assert "gone.py is not there" in cli.refusal(f"{SMALL} --plugin gone.py")
    assert "neither a FILE.py nor an installed" in cli.refusal(f"{SMALL} --plugin gone")


def test_a_plugin_may_lie_beside_the_users_own_models_and_utilities():
    for name in ("models", "utilities"):
        Path(name).mkdir()
        Path(name, "__init__.py").write_text("MINE = 1")
    Path("b.py").write_text(f"from models import MINE\nfrom utilities import MINE\n{STRATEGY}")
    with for_command_line(["--plugin=b.py"]):
        assert "largest_weight" in STRATEGIES["Clamp"].settings_class.model_fields


def test_an_installed_plugin_loads_when_a_name_is_unknown(cli, monkeypatch):
    Path("site/kit-1.dist-info").mkdir(parents=True)
    Path("site/kit-1.dist-info/METADATA").write_text("Name: kit\nVersion: 1")
    Path("site/kit-1.dist-info/entry_points.txt").write_text(
        "[prunelab.plugins]\nbroken = no_such_module\nkit = installed_kit"
    )
    Path("site/installed_kit.py").write_text(CRITERION)
    monkeypatch.syspath_prepend("site")
    assert cli("--strategy IMP --criterion taylor --help").code == 0
    assert not Path("imported").exists()
    try:
        result = cli.json(f"{IMP} --criterion tiny")
        assert "plugin broken failed" in cli.last.err
        assert result["config"]["plugin"] == ["kit"]
        assert cli.json(f"--config {result['run_dir']}/config.yaml")["reused"]
    finally:
        plugins._remove(("criterion", "tiny"))
        plugins.loaded.clear()
        del sys.modules["installed_kit"]


@pytest.mark.drill
def test_a_grid_is_swept_and_reported_without_the_plugins(cli):
    Path("grid.yaml").write_text(GRID)
    assert len(cli.json("sweep --largest_weight 0.01 grid.yaml")["runs"]) == 2
    Path("a.py").write_text(f"{CRITERION}# edited")
    assert len(cli.json("sweep grid.yaml --largest_weight 0.01")["runs"]) == 2
    as_a_stranger()
    assert cli("report runs --output report").code == 0
    with Path("report/results.csv").open() as file:
        methods = sorted(row["method"] for row in csv.DictReader(file))
    assert [method[:22] for method in methods] == [
        "Clamp",
        "Dense",
        *["IMP (ALLR, tiny, code "] * 2,
    ]
    assert not Path("imported").exists()


@pytest.mark.drill
@pytest.mark.parametrize("where", ["--jobs 2", "--executor local"])
def test_other_processes_load_the_plugins_first(cli, where):
    Path("grid.yaml").write_text(GRID)
    runs = cli.json(f"sweep grid.yaml --largest_weight 0.01 {where}")["runs"]
    (clamped,) = (run["run_dir"] for run in runs if Path(run["run_dir"]).name.startswith("clamp"))
    assert largest(clamped) == pytest.approx(0.01)
    assert [run["reused"] for run in cli.json("sweep grid.yaml --largest_weight 0.01")["runs"]] == [
        True
    ] * 2


@pytest.mark.drill
def test_the_installed_prunelab_takes_plugins_beside_the_users_own_modules(installed):
    flags = f"{IMP} --use_pretrained Clamp --largest_weight 0.01 --criterion tiny --json"
    result = json.loads(installed.python("-m", "prunelab", "--plugin", "a.py,b.py", *flags.split()))
    assert largest(result["run_dir"]) <= 0.01


EACH_RANK = """
import os, prunelab, torch
from prunelab.strategies.pruning.imp import IMP

@prunelab.register_criterion
def by_rank(weights):
    torch.manual_seed(int(os.environ["RANK"]))
    return {name: torch.rand(weight.shape) for name, weight in weights.items()}

@prunelab.register_strategy
class Watched(IMP):
    def finish(self):
        torch.save(self.final_masks(), f"masks{os.environ['RANK']}.pt")
"""


@pytest.mark.drill
def test_under_torchrun_all_processes_have_the_same_masks():
    Path("d.py").write_text(EACH_RANK)
    launch = "-m torch.distributed.run --standalone --nproc_per_node=2 --local_addr=127.0.0.1"
    flags = f"{SMALL} --plugin d.py --strategy Watched --criterion by_rank --criterion_rounds 2"
    command = [sys.executable, *launch.split(), ROOT / "main.py", *flags.split(), "--json"]
    process = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout)["final"]["modular_sparsity"] == pytest.approx(0.9, abs=1e-3)
    first, second = (torch.load(f"masks{rank}.pt") for rank in range(2))
    assert all(first[key].equal(second[key]) for key in first)
