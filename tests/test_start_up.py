"""What a command imports decides how soon it answers."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from runners.commands.parsing import COMMANDS
from strategies.registry import STRATEGIES, settings_class
from tests.support import ROOT

PROGRAM = """
import json, shlex, sys
import main

def exit_code(command):
    try:
        return main.main(shlex.split(command))
    except SystemExit as exit:
        return exit.code

codes = [exit_code(command) for command in json.loads(sys.argv[1])]
print(json.dumps([codes, sorted(sys.modules)]))
"""


def codes_and_imports(commands):
    process = subprocess.run(
        [sys.executable, "-c", PROGRAM, json.dumps(commands)], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    codes, modules = json.loads(process.stdout.splitlines()[-1])
    return dict(zip(commands, codes, strict=True)), set(modules)


def test_help_mistakes_and_the_list_of_runs_need_no_torch():
    expected = {
        **{f"{command} --help": 0 for command in COMMANDS},
        **{f"{command} --no_such_flag": 2 for command in COMMANDS},
        **{f"--strategy {name} --help": 0 for name in STRATEGIES},
        f"runs --out_dir {ROOT / 'tests/stored/format-1'}": 0,
        "": 2,
        "prune": 2,
        "--dataset digits --goal_sparsty 0.9": 2,
        "--dataset digits --strategy IPM": 2,
        "--dataset digits --arch ResNet21": 2,
        "--dataset digits --n_epochs many": 2,
        "--dataset digits --strategy GMP --n_phases 2": 2,
    }
    codes, modules = codes_and_imports(list(expected))
    assert codes == expected
    assert not modules & {"torch", "numpy"}


@pytest.mark.drill
def test_a_run_imports_only_what_it_uses():
    command = "--dataset digits --n_epochs 1 --limit_train 40 --strategy IMP"
    codes, modules = codes_and_imports([command])
    assert codes == {command: 0}
    libraries = "torchmetrics torchvision timm sklearn scipy matplotlib onnx pyarrow"
    strategies = {"strategies.quantization.ptq", "strategies.vit_search.ofb"}
    readers = {"utilities.data.formats", "utilities.data.download", "utilities.data.folder.scan"}
    assert not modules & {*libraries.split(), *strategies, *readers}


@pytest.mark.parametrize("name", STRATEGIES)
def test_the_flags_come_from_the_strategys_own_settings(name):
    assert settings_class(name) is STRATEGIES[name].settings_class


@pytest.mark.parametrize("command", ["", "sweep", "aim"])
def test_the_bare_help_fits_two_screens(cli, capsys, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "80")
    try:
        text = cli(f"{command} --help").out
    except SystemExit:
        text = capsys.readouterr().out
    assert 10 < len(text.splitlines()) <= 48
    assert "--strategy" in text


def test_a_strategys_help_has_its_flags_with_the_main_ones_first(cli):
    text = cli("--help --strategy imp").out
    flags = [line.split()[0][2:] for line in text.splitlines() if line.startswith("  --")]
    assert set(settings_class("IMP").model_fields) - set(flags) == {"strategy"}
    assert "weight_bits" not in flags
    assert {"checkpoint", "goal_sparsity", "n_epochs_per_phase", "retrain_schedule"} < {*flags[:15]}
    assert flags.index("soup") < flags.index("momentum")


def test_the_examples_in_the_help_are_accepted(cli, monkeypatch):
    from runners import dispatch
    from runners.report import summary
    from runners.resolve import jobs

    monkeypatch.setattr(jobs, "resolve_job", lambda given: given)
    monkeypatch.setattr(dispatch, "run_job", lambda job, force: job)
    monkeypatch.setattr(summary, "print_result", lambda *_: None)
    Path("net.py").touch()
    examples = cli("--help").out.partition("examples:\n")[2].partition("\n\n")[0]
    runs = [e for e in examples.replace("\\\n", "").split("python main.py ") if e.startswith("--")]
    assert [cli(example).code for example in runs] == [0, 0, 0, 0]
