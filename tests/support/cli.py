"""Driving the real command line, in this process or in one that can be killed."""

import itertools
import json
import multiprocessing
import os
import pkgutil
import shlex
import signal
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import main
from runners.loop.trainer import Trainer
from utilities.snapshots import is_timing

# A run imports these late. The fork server has them ready, or each process would import them anew.
RUN_MODULES = [
    *("runners.commands.run", "runners.dispatch", "runners.report.summary"),
    *("strategies.dense", "strategies.pruning.imp", "torch._dynamo"),
]


@dataclass
class Outcome:
    code: int
    out: str
    err: str


class Cli:
    def __init__(self, capsys):
        self.capsys = capsys

    def __call__(self, command):
        self.capsys.readouterr()
        code = main.main(shlex.split(command))
        self.last = Outcome(code, *self.capsys.readouterr())
        return self.last

    def json(self, command):
        outcome = self(f"{command} --json")
        assert outcome.code == 0, outcome.err
        return json.loads(outcome.out)

    def refusal(self, command):
        """The message of a command that exits 2 and leaves the store as it was."""
        before = sorted(Path("runs").rglob("*"))
        outcome = self(command)
        assert outcome.code == 2, outcome.err
        assert sorted(Path("runs").rglob("*")) == before
        assert outcome.out == ""
        return outcome.err[outcome.err.index("Error: ") :]


def snapshots(result):
    lines = (Path(result["run_dir"]) / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def without_timings(value):
    if isinstance(value, list):
        return [without_timings(item) for item in value]
    if isinstance(value, dict):
        return {k: without_timings(v) for k, v in value.items() if not is_timing(k)}
    return value


def interrupted(cli, command, step):
    """Run in this process, with a real SIGTERM during that step or part of a procedure; False if
    it finished first.
    """
    counter = itertools.count(1)

    def signalling(original):
        def method(*arguments):
            if next(counter) == step:
                signal.raise_signal(signal.SIGTERM)
            return original(*arguments)

        return method

    with mock.patch.multiple(
        Trainer, _step=signalling(Trainer._step), _part=signalling(Trainer._part)
    ):
        outcome = cli(command)
    assert outcome.code in (0, 128 + signal.SIGTERM), outcome.err
    return outcome.code != 0


def run_until_signal(command, method, call, signal_number):
    process = start_with_signal(command, method, call, signal_number)
    process.join(120)
    process.kill()
    return process.exitcode


def start_with_signal(command, method, call, signal_number):
    """Run in a process that gets the signal just before that call of `module:Class.method`."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, *RUN_MODULES])
    place = (os.getcwd(), dict(os.environ))
    process = context.Process(target=_child, args=(command, method, call, signal_number, *place))
    process.start()
    return process


def _child(command, method, call, signal_number, directory, environment):
    os.chdir(directory)
    os.environ.update(environment)
    owner_name, _, name = method.rpartition(".")
    owner = pkgutil.resolve_name(owner_name)
    original, n_calls = getattr(owner, name), 0

    def counting(*arguments, **options):
        nonlocal n_calls
        n_calls += 1
        if n_calls == call:
            os.kill(os.getpid(), signal_number)
        return original(*arguments, **options)

    setattr(owner, name, counting)
    sys.exit(main.main(shlex.split(command)))
