"""The commands that show a store: `runs` and `report`."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import Any

from pydantic import TypeAdapter, ValidationError

from models.loading.user_code import portable_name
from models.registry import LIVE
from runners.commands.parsing import parser_for
from runners.report.summary import (
    data_name,
    folder_names,
    folder_of,
    is_diluted,
    listed_figures,
    main_score_text,
    quantization_notes,
    speed_goals,
)
from utilities.errors import InputError
from utilities.files import expanded_path, to_json
from utilities.names import counted
from utilities.settings.fields import Share
from utilities.settings.reading import Parser
from utilities.store import Run, Store
from utilities.terminal.output import percent
from utilities.terminal.tables import Table

logger = logging.getLogger("prunelab")

# The list names these settings only where they have another value.
USUAL = {
    "criterion": "magnitude",
    "pattern": "unstructured",
    "allocation": "global",
    "method": "magnitude",
    "retrain_optimizer": None,
}
SOURCE_KINDS = ("run", "hub", "file", "live")
SHOWN_ID_LENGTH = 8  # --checkpoint takes the start of an id


def describe(store: Store, run: Run) -> dict[str, Any]:
    run_dir = str(run.path.absolute())
    entry: dict[str, Any] = {"id": _id(run.name), "name": run.name, "run_dir": run_dir}
    try:
        provenance = run.provenance()
        source, folder = provenance["source"], folder_of(provenance)
        entry |= {"folder": folder and str(folder), "data": provenance["data"]["fingerprint"]}
        entry["source"] = source and next(filter(None, map(source.get, SOURCE_KINDS)), None)
        if not run.finished:
            state = "running" if store.is_running(run) else "unfinished"
            return entry | {"state": state, "config": run.config()}
        result = run.result()
        entry |= {"state": "finished", "config": result["config"], **listed_figures(result)}
        return entry | {"global_sparsity": result["final"]["global_sparsity"]}
    except (InputError, KeyError) as error:
        reason = error if isinstance(error, InputError) else f"{run.path} lacks {error}."
        logger.warning("%s", reason)
        return entry | {"state": "unreadable"}


def runs_command(arguments: Sequence[str]) -> None:
    """List the runs in a store."""
    parser = parser_for(runs_command)
    parser.add_argument("--out_dir", default="runs", help="The store. Default: runs.")
    parser.add_switch("json", "Print one JSON object, with the list under `runs`.")
    options, _ = parser.read(arguments)
    store = Store(expanded_path(options.out_dir))
    entries = [describe(store, run) for run in store.runs()]
    if options.json:
        print(to_json({"runs": entries}))
    elif entries:
        _print_list(entries)
    else:
        logger.info("There are no runs in %s. --out_dir names another store.", store.path)


def _print_list(entries: Sequence[dict[str, Any]]) -> None:
    """Print the table. If any run has own data, whose scores vary, each cell names its score."""
    figures = {"Sparsity": [percent(entry.get("sparsity")) for entry in entries]}
    if any(
        is_diluted(e["sparsity"], e["global_sparsity"]) for e in entries if "global_sparsity" in e
    ):
        figures["Of all parameters"] = [percent(entry.get("global_sparsity")) for entry in entries]
    if any("scores" in entry for entry in entries):
        figures["Score"] = [main_score_text(e) if "accuracy" in e else "" for e in entries]
    else:
        figures["Test"] = [percent(entry.get("accuracy")) for entry in entries]
    columns = zip(map(_row, entries, _folder_labels(entries)), *figures.values(), strict=True)
    rows = [[*start, *cells] for start, *cells in columns]
    Table(["Id", "State", "Run", "Source", "Seed", *figures], rows, n_text_columns=4).print()


def _id(name: str) -> str:
    return name.rpartition("-")[2]


def _folder_labels(entries: Sequence[dict[str, Any]]) -> list[str]:
    """Name each run's image folder, if it has one. A folder whose images changed is other data."""
    contents: dict[PurePath, set[str]] = {}
    for entry in entries:
        if entry.get("folder"):
            contents.setdefault(PurePath(entry["folder"]), set()).add(entry["data"])
    names = folder_names(contents)

    def label(folder: PurePath, fingerprint: str) -> str:
        return names[folder] + (f", data {fingerprint[:8]}" if len(contents[folder]) > 1 else "")

    return [label(PurePath(e["folder"]), e["data"]) if e.get("folder") else "" for e in entries]


def _row(entry: dict[str, Any], folder: str) -> list[str]:
    config, source = entry.get("config", {}), entry.get("source") or ""
    label = Path(source).name if "/" in source else _id(source)[:SHOWN_ID_LENGTH]
    return [
        entry["id"][:SHOWN_ID_LENGTH],
        entry["state"],
        _main_settings(config, folder) if config else entry["name"],
        "live" if source.startswith(LIVE) else label,
        str(config.get("seed", "")),
    ]


def _main_settings(config: dict[str, Any], folder: str) -> str:
    data = " ".join(filter(None, (data_name(config["dataset"]), folder)))
    parts = [f"{config['strategy']} of {portable_name(config['arch'])} on {data}"]
    parts += [counted(config["n_epochs"], "epoch")] if config.get("n_epochs") else []
    if schedule := config.get("retrain_schedule"):
        per_phase, n_phases = config.get("n_epochs_per_phase"), config["n_phases"]
        total = config.get("n_epochs_to_split") if per_phase is None else per_phase * n_phases
        share = config.get("retrain_epoch_share", 1)
        parts.append(schedule if total is None else f"{schedule} for {total * share:g}")
        parts += [counted(n_phases, "phase")] if n_phases > 1 else []
    elif "pipeline" in config:
        parts += quantization_notes(config)
    elif "probe_epochs" in config:
        parts.append("untrained" if config["untrained"] else config["probe_augmentation"])
    elif config.get("learning_rate") and "narrowing" not in config:
        parts.append(config["learning_rate"])
    parts += [config[key] for key, usual in USUAL.items() if config.get(key, usual) != usual]
    parts += speed_goals(config)
    parts += [f"soup of {config['soup']}"] if config.get("soup", 1) > 1 else []
    return ", ".join(parts)


def add_selection(parser: Parser) -> None:
    parser.add_argument(
        "--select",
        choices=["val"],
        type=str.lower,
        help="Keep each method's best setting by validation accuracy, per goal and budget. With "
        "data of your own, it goes by your metric if there is one, or without classes by the loss.",
    )


def report_command(arguments: Sequence[str]) -> None:
    """Tables (Markdown, CSV, LaTeX), figures (PNG, PDF) and one HTML page over a store's runs.

    Runs are averaged only where they, and their sources, differ in nothing but the seed.
    """
    parser = parser_for(report_command)
    parser.add_argument("store", nargs="?", help="The store. Default: runs.")
    parser.add_argument("--out_dir", default="runs", help="Another way to name the store.")
    parser.add_argument("--output", required=True, metavar="DIR", help="Where to write.")
    add_selection(parser)
    parser.add_argument(
        "--against",
        metavar="METHOD|RUN",
        help="Give each row's difference from this method, or from this run's row, with a 95%% "
        "interval that is paired by seed.",
    )
    _add_table_choices(parser)
    options, _ = parser.read(arguments)
    if options.label and not re.fullmatch(r"[A-Za-z0-9:._-]+", options.label):
        raise InputError(f"--label {options.label}: LaTeX takes letters, digits and any of : . _ -")
    try:
        columns = tuple(map(TypeAdapter(Share).validate_python, options.columns))
    except ValidationError:
        raise InputError("--columns takes sparsities, such as 90% 0.98.") from None
    rows = {method: name for method, _, name in (row.partition("=") for row in options.rows)}
    directory = report_directory(options.output)
    store = Store(expanded_path(options.store or options.out_dir))
    if not (runs := store.runs()):
        raise InputError(
            f"There are no runs in {store.path}. Name the store, as in `report STORE`."
        )
    # Only now, since this imports matplotlib and torch.
    from runners.report.document import Choices, write_report

    choices = Choices(rows, columns, options.caption, options.label, options.against)
    write_report(runs, directory, bool(options.select), choices)


def _add_table_choices(parser: Parser) -> None:
    group = parser.add_argument_group("the table of methods by sparsity")
    group.add_argument(
        "--rows",
        nargs="+",
        default=[],
        metavar="METHOD[=NAME]",
        help='The methods to show, in order, each with any other name: "IMP (ALLR)=Ours" GMP.',
    )
    group.add_argument(
        "--columns", nargs="+", default=[], metavar="SPARSITY", help="As in 90%% 0.98."
    )
    group.add_argument("--caption", help="Plain text. Unset: what the table shows.")
    group.add_argument("--label", help="For LaTeX's \\ref. Default: tab:prunelab.")


def report_directory(text: str | Path) -> Path:
    directory = expanded_path(text)
    if in_the_way := [path for path in (directory, *directory.parents) if path.is_file()]:
        raise InputError(f"{in_the_way[0]} is a file; a report needs a directory.")
    return directory
