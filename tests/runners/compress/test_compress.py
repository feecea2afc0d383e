"""Whole searches. A scripted plan keeps most of them short, and the same on any machine."""

import html
import re
import shlex
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import prunelab
from runners.compress.artifact import SOURCE, Timer
from runners.compress.search import Search
from runners.compress.trials import Candidate, Method
from tests.support import own_task
from tests.support.cli import interrupted
from utilities.data.splits import Split
from utilities.latency import Timings
from utilities.signals import TIME_UP

DENSE = "--dataset digits --n_epochs 5"
SPARSE = Method(pattern="unstructured")
MILD, RUINOUS = Candidate(method=SPARSE, kept=0.4), Candidate(method=SPARSE, kept=0.002)
RETRAINED = Candidate(method=SPARSE, kept=0.2, n_steps=30, optimizer="adamw", rate=0.003)


@pytest.fixture
def command(trained_once):
    return f"compress --checkpoint {Path(trained_once(DENSE)['run_dir']).name}"


@pytest.fixture
def passes(monkeypatch):
    """The samples of each pass that evaluates."""
    seen, original = [], Split.evaluation_batches

    def noting(split, *arguments):
        seen.append({(len(split.labels), int(member)) for member in split.members})
        return original(split, *arguments)

    monkeypatch.setattr(Split, "evaluation_batches", noting)
    return seen


def of_test_set(passes):
    return [samples for samples in passes if next(iter(samples))[0] == 360]


def test_the_smallest_file_within_the_bound_wins(cli, command, script, passes):
    script(MILD, RUINOUS, Candidate(method=Method(pattern="unstructured", bits=8), kept=0.4))
    output = Path("a <b> 'c'.compact.safetensors")
    result = cli.json(f"{command} --goal size --max_drop 8 --output {shlex.quote(str(output))}")
    report = result["compression"]
    assert [c["is_met"] for c in report["candidates"]] == [True, False, True]
    assert report["winner"] == "60.0% sparse, 8 bits"
    assert report["after"]["bytes"] == output.stat().st_size < report["before"]["bytes"] / 5
    assert [len(samples) for samples in of_test_set(passes)] == [360, 360]  # the source, the file

    scored = cli.json(f"evaluate --checkpoint {shlex.quote(str(output))} --runtime prunelab")
    assert result["final"]["test"]["accuracy"] == pytest.approx(scored["final"]["test"]["accuracy"])
    page = Path(report["page"]).read_text()
    assert "<b>" not in page and html.escape(report["commands"][-1]) in page

    variables = {}
    exec("\n".join(report["loading"]), variables)
    assert len(report["loading"]) == 5 and variables["outputs"].shape == (1, 10)

    written = output.read_bytes()
    Path("runs", Path(result["run_dir"]).name).rename("gone")
    output.unlink()
    for line in report["commands"]:
        timing = " --no_latency" if " export " in line else ""
        assert cli(line.partition("main.py ")[2] + timing).code == 0
    assert output.read_bytes() == written


def test_an_interrupted_search_leaves_its_best_file_and_resumes(cli, command, script, passes):
    script(MILD, RETRAINED)
    command += " --goal size --max_drop 20"
    output = Path("compressed.compact.safetensors")
    assert interrupted(cli, command, step=12)
    assert "holds the best so far: 60.0% sparse." in cli.last.err
    weights = [p for p in prunelab.load(output).parameters() if p.dim() > 1]
    assert sum((w == 0).sum() for w in weights) / sum(w.numel() for w in weights) == pytest.approx(
        0.6, abs=1e-3
    )
    assert not of_test_set(passes)

    report = cli.json(command)["compression"]
    assert "Candidate 1" not in cli.last.err and "Candidate 2" in cli.last.err
    assert report["winner"].startswith("80.0% sparse, retrained")
    written = output.read_bytes()
    output.unlink()
    assert cli.json(command)["compression"] == report
    assert output.read_bytes() == written and len(of_test_set(passes)) == 2


def test_a_candidate_that_would_overrun_is_cut_off_and_more_time_takes_it_up(
    cli, command, script, monkeypatch, passes
):
    script(RETRAINED.model_copy(update={"n_steps": 10**6}))
    monkeypatch.setattr(Search, "_seconds_left", lambda _: 0.5)
    handler, command = signal.getsignal(TIME_UP), f"{command} --goal size --max_drop 20"
    report = cli.json(f"{command} --time_budget 4s")["compression"]
    assert "Candidate 1" in cli.last.err and "The time is up" in cli.last.err
    assert report["winner"] is None and signal.getsignal(TIME_UP) is handler
    cli.json(f"{command} --time_budget 4s")
    assert "Candidate 1" not in cli.last.err
    cli.json(f"{command} --time_budget 8s")
    assert "Candidate 1" in cli.last.err and len(of_test_set(passes)) == 1


@pytest.mark.parametrize("fault", [lambda: float("nan"), lambda: 1 / 0])
def test_a_metric_that_fails_on_one_candidate_costs_only_that_one(script, fault):
    script(RUINOUS, MILD)
    model, inputs = nn.Sequential(nn.Linear(8, 256), nn.Linear(256, 1)), torch.randn(100, 8)

    def metric(pruned):
        return fault() if pruned[0].weight.count_nonzero() < 50 else -pruned(inputs).abs().mean()

    settings = {"goal": "size", "max_drop": 9, "out_dir": "runs", "verbose": False}
    report = prunelab.compress(model, inputs, metric=metric, **settings).metrics["compression"]
    assert "failure" in report["candidates"][0] and report["candidates"][1]["is_winner"]
    again = prunelab.compress(model, inputs, metric=metric, **settings).metrics["compression"]
    assert again["candidates"] == report["candidates"]


def test_a_holdout_chooses_and_the_final_figure_leaves_it_out(cli, command, script, passes):
    script(MILD)
    report = cli.json(f"{command} --goal size --max_drop 20 --holdout 0.25")["compression"]
    *choosing, source, file = of_test_set(passes)
    assert source == file and len(file) == report["n_samples"] == 270
    assert all(len(samples) == 90 and samples.isdisjoint(file) for samples in choosing)


def test_a_search_without_a_winner_names_the_nearest_candidate(cli, command, script):
    script(RUINOUS, Candidate(method=SPARSE, kept=0.005))
    report = cli.json(f"{command} --goal size --max_drop 5")["compression"]
    limit = report["candidates"][1]["limit"]
    advised = re.search(
        r"The nearest was 99.5% sparse, which may lose up to (\S+)\.", report["notes"][1]
    )
    assert limit <= float(advised[1]) < 1.01 * limit
    assert "validation data" not in report["notes"][1]  # since the drop itself is too large
    assert "No new candidate is likely to win within the" in cli.last.err


def timed_as(monkeypatch, *timings):
    """Each timing in turn is a pair: the source's milliseconds in each round, and any file's."""
    remaining = iter(timings)

    def following(_timer, artifacts):
        source, file = next(remaining)
        return Timings({SOURCE: source} | dict.fromkeys(artifacts, file))

    monkeypatch.setattr(Timer, "timings", following)


def test_finalists_of_similar_speed_are_timed_together_before_one_wins(
    cli, command, script, monkeypatch
):
    script(Candidate(method=SPARSE, kept=0.5), MILD)
    remaining = iter([[1.0], [1.1], [1.0, 0.8], [0.8]])

    def following(_timer, artifacts):
        files = zip(artifacts, next(remaining), strict=True)
        return Timings({SOURCE: [4, 4]} | {artifact: [ms, ms] for artifact, ms in files})

    monkeypatch.setattr(Timer, "timings", following)
    report = cli.json(f"{command} --max_drop 30 --output a.safetensors")["compression"]
    assert [c["ms"] for c in report["candidates"]] == [1, 0.8]
    assert [c["is_winner"] for c in report["candidates"]] == [False, True]


@pytest.mark.parametrize(("together", "has_winner"), [([([2, 2], [2, 2])], False), ([None], True)])
def test_a_second_timing_that_shows_no_gain_or_fails(
    cli, command, script, monkeypatch, together, has_winner
):
    script(Candidate(method=SPARSE, kept=0.5), MILD)
    timed_as(monkeypatch, ([2, 2], [1.1, 1.1]), ([2, 2], [1, 1]), *together, ([2, 2], [1, 1]))
    report = cli.json(f"{command} --max_drop 30 --output a.safetensors")["compression"]
    assert report["is_met"] == has_winner == ("The first timings decide" in cli.last.err)


def test_where_the_kernels_are_slower_onnx_is_suggested(cli, command, script, monkeypatch):
    script(MILD)
    timed_as(monkeypatch, *[([1, 1], [2, 2])] * 2)
    report = cli.json(f"{command} --max_drop 8 --output a.safetensors")["compression"]
    assert report["winner"] is None
    assert "ends in .onnx may gain more" in " ".join(report["notes"])


def test_too_few_samples_are_named_and_the_result_is_the_source(cli, command):
    Path("small.safetensors").write_text("mine")
    command += " --goal size --output small.safetensors"
    assert cli(command).code == 2 and Path("small.safetensors").read_text() == "mine"
    result = cli.json(f"{command} --force")
    notes = " ".join(result["compression"]["notes"])
    assert "too small for --max_drop 1: on 144 samples" in notes and "No candidate was" in notes
    assert result["compression"]["candidates"] == []
    assert result["weights_sha256"] == cli.json(DENSE)["weights_sha256"]


@pytest.mark.parametrize(("bound", "is_explained"), [(0.01, True), (0.5, False)])
def test_a_bound_that_looks_like_a_share_is_told_its_unit(cli, command, bound, is_explained):
    notes = cli.json(f"{command} --goal size --max_drop {bound}")["compression"]["notes"]
    assert ("so 1% is 1" in " ".join(notes)) == is_explained


@pytest.mark.parametrize(
    ("last", "remarks"),
    [
        (([1.9, 1.9], [1, 1]), []),
        (([1.9, 2.2, 3.8], [1, 1, 2]), ["not the quotient"]),
        (([1.3, 1.3], [1, 1]), ["was 2.00 in the search, and 1.30 at the end"]),
    ],
)
def test_speed_ups_that_seem_to_disagree_are_explained(
    cli, command, script, monkeypatch, last, remarks
):
    script(Candidate(method=Method(bits=8)))
    timed_as(monkeypatch, ([2, 2], [1, 1]), last)
    notes = cli.json(f"{command} --max_drop 20")["compression"]["notes"]
    about_speed = [note for note in notes if "speed-up" in note]
    assert all(remark in note for remark, note in zip(remarks, about_speed, strict=True))


def test_of_the_candidates_that_fit_a_size_the_one_that_loses_least_wins(cli, command, script):
    script(RUINOUS, Candidate(method=SPARSE, kept=0.9), MILD)
    report = cli.json(f"{command} --target_size 100kB")["compression"]
    assert [c["is_met"] for c in report["candidates"]] == [True, False, True]
    assert report["winner"] == "60.0% sparse" and report["after"]["bytes"] <= 100_000


def test_without_labels_the_disagreement_is_bounded(script):
    script(MILD, RUINOUS)
    model = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 3))
    inputs, others = torch.randn(2, 600, 8)
    result = prunelab.compress(
        model,
        inputs,
        validation=others,
        measure="agreement",
        goal="size",
        max_drop=20,
        verbose=False,
    )
    report = result.metrics["compression"]
    changed = (result.model(others).argmax(1) != model(others).argmax(1)).float().mean()
    assert report["measure"] == "agreement"
    assert [candidate["is_met"] for candidate in report["candidates"]] == [True, False]
    assert report["drop"] == pytest.approx(100 * float(changed)) and changed > 0
    assert [path.name for path in Path().iterdir() if path.name != "cache"] == []


def test_without_labels_a_model_with_one_answer_is_refused():
    model, inputs = nn.Linear(4, 3), torch.randn(200, 4)
    model.bias.data[0] = 50
    with pytest.raises(prunelab.InputError, match="the same highest output"):
        prunelab.compress(model, inputs, validation=inputs, goal="size")


def test_a_source_that_is_no_better_than_guessing_is_pointed_out(script):
    script()
    data = torch.randn(400, 4), torch.randint(3, (400,))
    result = prunelab.compress(nn.Linear(4, 3), data, validation=data, goal="size")
    assert "one answer to everything" in " ".join(result.metrics["compression"]["notes"])


@pytest.mark.parametrize(
    ("keywords", "cause"),
    [
        ({}, "Pass validation data"),
        ({"validation": True, "loss": True}, "Give a metric"),
        ({"metric": lambda model: 1.0}, "max_drop in its units"),
        ({"validation": True, "holdout": 0.5}, "pass the part to choose on"),
        ({"validation": True, "goal_sparsity": 0.5}, "plans its runs itself"),
        ({"validation": True, "max_dorp": 1}, "Did you mean max_drop"),
        ({"validation": True, "retrain_optimizer": "adma"}, "Unknown optimizer"),
    ],
)
def test_refusals_from_python(keywords, cause):
    user = own_task.write()
    data = user["points"](32, 0) if "loss" in keywords else user["labelled"](32, 0)
    meant = {"validation": data, "loss": user["squares"]}
    keywords = {key: meant[key] if value is True else value for key, value in keywords.items()}
    with pytest.raises(prunelab.InputError, match=cause):
        prunelab.compress(
            user["build"](1 if "loss" in keywords else 3), data, goal="size", **keywords
        )


@pytest.mark.drill
def test_a_regression_with_its_own_loss_and_metric_becomes_a_smaller_onnx_file():
    def points(n):
        inputs = torch.randn(n, 8)
        return inputs, (inputs[:, :1] * inputs[:, 1:2]).tanh() + inputs[:, 2:3]

    def r_squared(model, data):
        return 1 - functional.mse_loss(model(data[0]), data[1]) / data[1].var()

    def loss(model, batch):
        return functional.mse_loss(model(batch[0]), batch[1])

    train, validation, new = points(1024), points(2000), points(20_000)
    model = nn.Sequential(
        nn.Linear(8, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 1)
    )
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for _ in range(100):
        optimizer.zero_grad()
        loss(model, train).backward()
        optimizer.step()

    result = prunelab.compress(
        *(model, train),
        loss=loss,
        metric=lambda model: r_squared(model, validation),
        max_drop=0.01,
        goal="size",
        time_budget="90s",
        output="small.onnx",
    )
    report = result.metrics["compression"]
    assert report["size_ratio"] > 4 and report["drop_interval"][1] < 0.01
    assert r_squared(model, new) - r_squared(prunelab.load("small.onnx"), new) < 0.01
    variables = {}
    exec("\n".join(report["loading"]), variables)
    expected = result.model(torch.zeros(1, 8)).detach()
    assert np.allclose(variables["outputs"][0], expected, atol=0.05)


@pytest.mark.drill
@pytest.mark.parametrize("output", ["small.onnx", "small.compact.safetensors"])
def test_a_search_for_latency_times_every_candidate(cli, command, output):
    report = cli.json(
        f"{command} --max_drop 10 --time_budget 40s --speed_batch_size 256 --output {output}"
    )
    found = [c for c in report["compression"]["candidates"] if "failure" not in c]
    assert found and all(candidate["ms"] > 0 for candidate in found)
    scored = cli.json(f"evaluate --checkpoint {output}")["final"]["test"]["accuracy"]
    assert scored == pytest.approx(report["final"]["test"]["accuracy"], abs=0.01)
