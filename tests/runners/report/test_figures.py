"""What the figures draw, and that their labels can be read."""

import itertools
import shutil
from pathlib import Path

import numpy as np
import pytest

from runners.report import figures
from runners.report.replicates import make_sections, read_groups
from runners.report.summary import proper_method, proper_subject
from utilities.store import Run, Store

BASE = "--dataset digits --limit_train 64 --limit_test 40 --n_epochs 2"
TICKETS = (
    f"{BASE} --strategy IMP --n_phases 2 --goal_sparsity 0.36 --retrain_schedule LRW "
    "--n_epochs_per_phase 2 --rewind_epoch 0"
)


def section():
    return make_sections(read_groups(Store("runs").runs()), False, ())[0]


def dense_levels(axes):
    lines = (line for line in axes.lines if line.get_color() == "#444444")
    return [line.get_ydata()[0] for line in lines if len(line.get_ydata())]


def test_tickets_and_their_controls_are_drawn_after_every_round(cli):
    results = [cli.json(f"{TICKETS} --reinit_control --seed {seed}") for seed in (0, 1)]
    figure = figures.accuracy_by_round(section())
    (axes,) = figure.axes
    for bars, key in zip(axes.containers, ("finetune", "control"), strict=True):
        by_seed = [[phase[key]["test"]["accuracy"] for phase in r["phases"]] for r in results]
        x, y = np.array(bars[0].get_data(), dtype=float)
        assert 10**-x == pytest.approx([0.8, 0.64], abs=1e-4)
        assert y == pytest.approx(100 * np.mean(by_seed, axis=0))
    dense = np.mean([100 * result["trained"]["test"]["accuracy"] for result in results])
    assert dense_levels(axes) == pytest.approx([dense])
    assert "reinitialised" in figure.legends[0].get_texts()[-1].get_text()


def test_a_control_changes_neither_the_cost_nor_the_curves_of_its_ticket(cli):
    seen = []
    for flags in ("--reinit_control", ""):
        shutil.rmtree("runs", ignore_errors=True)
        cli.json(f"{TICKETS} {flags}")
        ticket = section().groups[-1]
        drawn = (draw(section()) for draw in (figures.training_curves, figures.rate_schedules))
        curves = [[list(line.get_ydata()) for line in f.axes[-1].lines] for f in drawn]
        seen.append((ticket.n_epochs, ticket.mean("training.nonzero_flops"), curves))
    assert seen[0] == seen[1] and seen[0][0] == 4


def test_the_training_flops_include_choosing_the_masks(cli):
    cli.json(f"{BASE} --strategy PruneAtInit")
    # SNIP takes three dense passes of each image, and an epoch three sparse ones.
    assert section().groups[0].mean("training.nonzero_flops") == 64 * 3 * (37_888 + 2 * 3_789)


@pytest.mark.parametrize("strategy", ["Dense", "GMP --goal_sparsity 0.5"])
def test_a_source_that_the_store_lacks_gives_the_dense_line_if_it_was_dense(cli, strategy):
    source = cli.json(f"{BASE} --strategy {strategy}")
    for goal in (0.8, 0.9):
        cli.json(f"--strategy IMP --checkpoint {source['run_dir']} --goal_sparsity {goal}")
    shutil.rmtree(source["run_dir"])
    (axes,) = figures.accuracy_by_sparsity(section()).axes
    accuracy = 100 * source["final"]["test"]["accuracy"]
    assert dense_levels(axes) == pytest.approx([accuracy] if strategy == "Dense" else [])


def test_names_are_spelt_as_in_the_papers_and_the_users_own_are_kept():
    assert proper_subject("ResNet56 on cifar10") == "ResNet-56 on CIFAR-10"
    assert proper_method("PruneAtInit (grasp, erk)") == "PruneAtInit (GraSP, ERK)"
    assert proper_method("lamp (my_lamp)") == "lamp (my_lamp)"
    for title in ("ResNet.py:build on mnist.py:load", "timm:resnet18 on folder cifar10"):
        assert proper_subject(title) == title


def labels_of(figure):
    for axes in figure.axes:
        yield from (axes.title, axes.xaxis.label, axes.yaxis.label)
        for axis in (axes.xaxis, axes.yaxis):
            low, high = sorted(axis.get_view_interval())
            ticks = axis.get_major_ticks(len(axis.get_majorticklocs()))
            yield from (tick.label1 for tick in ticks if low <= tick.get_loc() <= high)
    yield from (*figure.texts, *figure.legends[0].get_texts())


@pytest.mark.parametrize("goals", [[0.9], [0.3, 0.999]], ids=["rows", "lines"])
def test_no_label_covers_another_or_leaves_the_figure(cli, monkeypatch, goals):
    for number, goal in itertools.product(range(16 // len(goals)), goals):
        result = cli.json(f"{BASE} --strategy GMP --goal_sparsity {goal} --seed {number}")
        run = Run(Path(result["run_dir"]))
        provenance = run.provenance()
        provenance["recipe"]["settings"]["strategy"] = f"Method {number} " + "long " * number
        run.write_provenance(provenance)
    checked = []

    def check(figure, format="png"):
        if format == "png":
            figure.draw_without_rendering()
            shown = [text for text in labels_of(figure) if text.get_visible() and text.get_text()]
            boxes = {text: text.get_window_extent() for text in shown}
            assert [
                t for t, box in boxes.items() if figure.bbox.count_contains(box.corners()) < 4
            ] == []
            pairs = itertools.combinations(shown, 2)
            assert [(a, b) for a, b in pairs if boxes[a].overlaps(boxes[b])] == []
            checked.append(figure)

    monkeypatch.setattr(figures, "file_of", check)
    cli.json(BASE)
    assert len(list(figures.render_figures(section()))) == len(checked) == 4
