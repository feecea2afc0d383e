"""Search the knob of STR (weight_decay), CS or DST (penalty) for --goal_sparsity.

The search starts from the knob's value, and each trial is an ordinary run in the store.
"""

from collections.abc import Sequence

from runners.commands.parsing import add_config, program, refuse_torchrun, with_plugins
from runners.report.summary import main_score, scores_of, selection_score
from runners.resolve.known_settings import all_settings, read_config
from runners.sweeps.aiming import (
    AIM_TOLERANCE,
    MAX_TRIALS,
    aim,
    check_hit,
    knob_of,
    resolve_aimed_job,
)
from utilities.files import to_json
from utilities.names import printable
from utilities.settings.reading import Parser
from utilities.snapshots import flattened
from utilities.terminal.output import percent
from utilities.terminal.tables import Table


@with_plugins
def main(arguments: Sequence[str]) -> None:
    parser = Parser(program("aim"), __doc__)
    parser.usage = "%(prog)s --dataset NAME --strategy NAME --goal_sparsity S [--SETTING VALUE ...]"
    add_config(parser)
    parser.add_argument(
        "--tolerance",
        type=float,
        default=AIM_TOLERANCE,
        help=f"The share by which the remaining weights may be off. Default: {AIM_TOLERANCE}.",
    )
    parser.add_argument(
        "--max_trials", type=int, default=MAX_TRIALS, help=f"Default: {MAX_TRIALS}."
    )
    parser.add_switch("json", "Print the closest run's result, with `knob`, as one JSON object.")
    parser.add_any_setting(all_settings(), program())
    options, flags = parser.read(arguments)
    refuse_torchrun(parser)
    if not options.tolerance > 0 or options.max_trials < 1:
        parser.error("--tolerance and --max_trials should be above 0")
    given = read_config(options.config) | flags
    job = resolve_aimed_job(given)
    knob = knob_of(job)
    trials = aim(job, options.tolerance, options.max_trials)

    closest = trials[0]
    assert closest.result is not None
    scores = scores_of(closest.result)
    shown = [score] if (score := selection_score(scores) or main_score(scores)) else []
    rows = []
    for trial in sorted(trials, key=lambda trial: trial.value):
        final = flattened(trial.result["final"]) if trial.result else {}
        sparsity = percent(trial.sparsity) if final else "diverged"
        rows.append([f"{trial.value:g}", sparsity, *(score.text(final) for score in shown)])
    Table((knob, "Sparsity", *(s.heading for s in shown)), rows).print(stderr=options.json)
    if options.json:
        print(to_json(closest.result | {"knob": {knob: closest.value}}))
    else:
        print(f"Closest: --{knob} {closest.value:g}, in {printable(closest.result['run_dir'])}")
    check_hit(job, closest, options.tolerance)
