"""The command `verify`, and its comparison of a run with its repeat."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

from models.registry import LIVE
from runners.commands.parsing import parser_for, with_plugins
from runners.resolve.known_settings import all_settings, strategies_using
from runners.resolve.plugins import load_for_run
from utilities import distributed
from utilities.errors import Diverged, InputError, RunError
from utilities.files import to_json
from utilities.snapshots import flattened, is_timing
from utilities.store import Run, Store

OVERRIDES = (
    *("out_dir", "dataset", "data_dir", "arch", "checkpoint", "teacher", "plugin"),
    *("device", "threads", "kernels", "num_workers", "deterministic"),
)
ENVIRONMENT = (
    *("code", "packages", "hardware", "threads", "processes"),
    *("compiled", "kernels", "deterministic"),
)


@distributed.joined()
@with_plugins
def verify_command(arguments: Sequence[str]) -> None:
    """Train a finished run again from its record, in a scratch store, and compare the two.

    The stored source is used as it is; verify that run separately.
    """
    parser = parser_for(verify_command)
    parser.add_argument("run", help="A run's id or directory.")
    parser.add_switch("json", "Print the verdict as one JSON object.")
    parser.add_settings("to override the record", {key: all_settings()[key] for key in OVERRIDES})
    options, flags = parser.read(arguments)
    run = Store(flags.pop("out_dir", None) or "runs").find(options.run)
    verdict = _verify(run, {key: value for key, value in flags.items() if value is not None})
    _print_verdict(verdict, options.json)
    if not verdict["identical"]:
        raise RunError(f"{run.name} did not repeat.")


@distributed.only_on_main
def _print_verdict(verdict: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(to_json(verdict))
        return
    print(f"{'Identical' if verdict['identical'] else 'Different'}: {verdict['run']}")
    if difference := verdict["first_difference"]:
        print(f"First difference: {difference}")
    changes = "".join(f"\n  {change}" for change in verdict["environment"])
    print(f"The environment differs in:{changes}" if changes else "The environment is the same.")


def _verify(run: Run, overrides: Mapping[str, Any]) -> dict[str, Any]:
    from runners.dispatch import run_job
    from runners.earlier_runs import knows_all_layers
    from runners.resolve.jobs import resolve_job

    run.provenance()  # refuses another format
    if not run.finished:
        raise InputError(f"{run.name} has not finished, so there is nothing to compare with.")
    if run.config()["arch"].startswith(LIVE):
        raise InputError(
            f"{run.name} started from a model that was passed in from Python, and is not stored "
            "with it. Repeat that call with force=True, and compare weights_sha256."
        )
    with tempfile.TemporaryDirectory(prefix="prunelab-verify-") as scratch:
        job = resolve_job(
            _recorded_settings(run, overrides) | {"out_dir": distributed.on_main(lambda: scratch)}
        )
        timings = run.result().get("timings", {})
        job = replace(job, timings=timings, repeats_first_release=not knows_all_layers(run))
        try:
            repeat = Run(Path(run_job(job)["run_dir"]))
        except Diverged as error:
            raise RunError(f"{run.name} did not repeat: the second training diverged.") from error
        return distributed.on_main(lambda: _compare(run, repeat))


def _compare(run: Run, repeat: Run) -> dict[str, Any]:
    difference = next(_differences(run, repeat), None)
    old, new = (
        _environment(r.provenance())
        # The hashes of the plugins' code are among the settings.
        | {k: v for k, v in r.unseeded_identity()["settings"].items() if k.endswith("_code")}
        for r in (run, repeat)
    )
    changes = list(_changes(old, new))
    for resume in run.provenance()["resumes"]:
        found = _changes(_environment(resume), new)
        changes += [f"after a resume, {change}" for change in found if change not in changes]
    return {
        "run": run.name,
        "identical": difference is None,
        "first_difference": difference,
        "environment": list(dict.fromkeys(changes)),
    }


def _environment(record: Mapping[str, Any]) -> dict[str, Any]:
    return flattened({key: value for key, value in record.items() if key in ENVIRONMENT})


def _recorded_settings(run: Run, overrides: Mapping[str, Any]) -> dict[str, Any]:
    import torch

    from runners.resolve.trust import refuse_unnamed_file

    provenance = run.provenance()
    was_cuda = provenance["hardware"]["device"] == "cuda"
    config: dict[str, Any] = run.config() | {
        "wandb_mode": "disabled",
        "tensorboard": False,
        "data_dir": run.data_dir(),
        "deterministic": provenance["deterministic"],
        "kernels": "pytorch" if provenance["kernels"] == "pytorch" else "auto",
        "device": "cuda" if was_cuda and torch.cuda.is_available() else "cpu",
    }
    if (source := run.source_run()) and not config["checkpoint"]:
        config["checkpoint"] = source.name
    for key in ("checkpoint", "teacher"):  # names in the run's store, which the scratch store lacks
        if config.get(key):
            config[key] = str(run.store_path / str(config[key]))
    for key in {"arch", "teacher_arch", "dataset"} - overrides.keys():
        refuse_unnamed_file(config.get(key), run, key.removeprefix("teacher_"))
    config |= overrides
    load_for_run(run, config)
    if config.get("checkpoint"):  # then the settings that only the source has are of no use
        config = {k: v for k, v in config.items() if config["strategy"] in strategies_using(k)}
    return config


def _differences(run: Run, repeat: Run) -> Iterator[str]:
    """Yield the differences in the order in which they would have arisen."""
    old, new = run.provenance(), repeat.provenance()
    if old["data"]["fingerprint"] != new["data"]["fingerprint"]:
        yield "the content of the data set"
    if old["recipe"]["settings"]["arch"] != new["recipe"]["settings"]["arch"]:
        yield "the content of the model's file"
    if old["source"] and old["source"]["weights_sha256"] != new["source"]["weights_sha256"]:
        yield "the source's weights"
    if old.get("teacher") != new["teacher"]:
        yield "the teacher's weights"
    first, second = run.epoch_weights_path(0), repeat.epoch_weights_path(0)
    if first.exists() and first.read_bytes() != second.read_bytes():
        yield "the initial weights"
    pairs: Iterator[tuple[Any, Any]] = zip_longest(
        run.snapshots(), repeat.snapshots(), fillvalue={}
    )
    for number, lines in enumerate(pairs, 1):
        if not all(lines):
            yield f"line {number} of metrics.jsonl is in only one of the runs"
        for change in _changes(*lines):
            yield f"{lines[0]['stage']}, epoch {lines[0]['epoch']}: {change}"
    try:
        run.weights()
    except InputError:
        yield "model.safetensors does not have the hash in result.json"
    keys = [key for key in ("weights_sha256", "final", "ema", "best") if key in run.result()]
    yield from _changes(*(flattened({key: r.result()[key] for key in keys}) for r in (run, repeat)))


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    """Compare the old record's keys only, so that a metric added since is no difference."""
    for key, value in old.items():
        if not is_timing(key) and value != new.get(key):
            yield f"{key} was {value}, and is {new.get(key)}"
