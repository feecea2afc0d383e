"""`--dataset FILE.py:FACTORY` on the command line."""

import shlex
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import prunelab
from tests.support import own_task
from tests.support.cli import interrupted
from tests.support.own_task import flags


@pytest.fixture(autouse=True)
def task(_isolated):
    return own_task.write()


def rebuilt(task, result, n_outputs=1):
    model = task["build"](n_outputs)
    model.load_state_dict(load_file(Path(result["run_dir"], "model.safetensors")))
    return model


def line_of(text):
    lines = Path("task.py").read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if text in line)


@pytest.mark.parametrize(
    "strategy", ["Dense", "IMP --goal_sparsity 0.5", "GMP --goal_sparsity 0.5"]
)
def test_a_classifier_is_trained_with_one_call_of_the_factory(cli, task, strategy):
    result = cli.json(f"{flags('classes').partition(' --batch')[0]} --strategy {strategy}")
    model, (inputs, labels) = rebuilt(task, result, 3), task["labelled"](24, 2).tensors
    assert result["final"]["test"]["n_correct"] == int((model(inputs).argmax(1) == labels).sum())
    n_zeros = sum(int((layer.weight == 0).sum()) for layer in model[::2])
    assert n_zeros == (0 if strategy == "Dense" else (4 * 16 + 16 * 3) // 2)
    assert Path("calls").read_text() == "x"
    assert "of task.py:build on task.py:classes, seed" in cli.last.err


def test_a_regression_has_the_same_weights_from_any_source_and_from_python(cli, task):
    pruning = "--strategy IMP --goal_sparsity 0.5"
    first = cli.json(f"{flags('tested')} {pruning}")
    loss = task["squares"](rebuilt(task, first), task["points"](24, 2))
    assert first["final"]["test"]["loss"] == pytest.approx(loss.item())
    (dense,) = Path("runs").glob("dense-*")
    rate = cli.json(flags("tested"))["config"]["learning_rate"]
    torch.save(load_file(dense / "model.safetensors"), "dense.pt")
    from_run = cli.json(f"--checkpoint {dense} {pruning} --out_dir b")
    from_file = cli.json(
        f"{flags('tested')} --checkpoint dense.pt --learning_rate '{rate}' {pruning} --out_dir c"
    )
    words = f"{flags('tested')} {pruning}".replace("--", "").split()
    called = prunelab.run(**dict(zip(words[::2], words[1::2], strict=True))).metrics
    others = (from_run, from_file, called)
    assert [other["weights_sha256"] for other in others] == [first["weights_sha256"]] * 3
    assert "is not what" not in cli.last.err


def test_a_built_in_architecture_takes_images_and_the_factory_its_arguments(cli, monkeypatch):
    own_task.write("""
def images(data_dir, batch_size):
    data = TensorDataset(torch.load(f"{data_dir}/images.pt"), torch.arange(12) % 2)
    return {"train": DataLoader(data, batch_size), "test": data, "num_classes": 5}
""")
    Path("mine").mkdir()
    torch.save(torch.rand(12, 1, 8, 8), "mine/images.pt")
    command = "--dataset task.py:images --data_dir mine --arch SimpleCNN --n_epochs 1"
    assert cli.json(f"{command} --batch_size 4")["training"]["n_steps"] == 3
    result = cli.json(f"{command} --batch_size 20")
    assert len(result["final"]["test"]["class_accuracy"]) == 5
    monkeypatch.chdir("mine")
    evaluated = cli.json(f"evaluate --checkpoint {result['run_dir']}")
    assert evaluated["final"]["test"]["loss"] == result["final"]["test"]["loss"]


def test_a_stopped_run_resumes_to_the_same_weights_and_verifies(cli):
    command = f"{flags('classes')} --strategy IMP --n_epochs_per_phase 2"
    assert interrupted(cli, command, 8)
    resumed = cli.json(command)
    assert "Going on with phase 1 after 2 steps" in cli.last.err
    assert resumed["weights_sha256"] == cli.json(f"{command} --out_dir other")["weights_sha256"]
    assert cli.json(f"verify {resumed['run_dir']}")["identical"]


def test_a_moved_file_is_the_same_run_and_an_edited_one_another(cli):
    result = cli.json(flags("judged"))
    Path("moved").mkdir()
    shutil.move("task.py", "moved")
    assert cli.json(flags("judged", "moved/task.py"))["run_dir"] == result["run_dir"]
    evaluation = f"evaluate --checkpoint {result['run_dir']} --arch moved/task.py:build"
    assert "task.py is not there. Pass --dataset" in cli.refusal(evaluation)
    evaluated = cli.json(f"{evaluation} --dataset moved/task.py:judged")
    assert evaluated["final"]["metric"] == result["final"]["metric"]
    assert "Warning" not in cli.last.err
    own_task.write("# A remark.", "moved/task.py")
    assert not cli.json(flags("judged", "moved/task.py"))["reused"]


def test_changed_samples_behind_an_unchanged_file_are_another_run(cli):
    own_task.write("def stored():\n    return bare() | {'train': torch.load('points.pt')}")
    torch.save((torch.ones(8, 4), torch.ones(8, 1)), "points.pt")
    result = cli.json(flags("stored"))
    torch.save((torch.ones(8, 4), torch.zeros(8, 1)), "points.pt")
    assert not cli.json(flags("stored"))["reused"]
    assert "is not what dense-" in cli(f"evaluate --checkpoint {result['run_dir']}").err


def test_a_stored_run_imports_nothing_until_its_files_are_named(cli):
    run = cli.json(flags("classes"))["run_dir"]
    shutil.rmtree("cache")
    own_task.write("open('imported', 'w').close()")
    Path("imported").unlink()
    for command in ("verify", "--strategy IMP --checkpoint", "evaluate --checkpoint"):
        message = cli.refusal(f"{command} {run}")
        assert "which you have not named before" in message
    assert cli("runs").code == 0
    assert not Path("imported").exists()
    assert cli(message.partition("name it once: ")[2]).code == 0
    assert cli(f"evaluate --checkpoint {run}").code == 0


def test_a_run_from_python_is_evaluated_once_its_code_is_named(cli, task):
    data = task["validated"]()
    result = prunelab.prune(task["build"](), data.pop("train"), **data, out_dir="runs").metrics
    run = shlex.quote(result["run_dir"])
    assert "Pass --dataset FILE.py:FACTORY" in cli.refusal(f"evaluate --checkpoint {run}")
    assert "force=True" in cli.refusal(f"verify {run}")
    named = "--dataset task.py:validated --arch task.py:build"
    evaluated = cli.json(f"evaluate --checkpoint {run} {named}")
    assert evaluated["final"]["val"]["loss"] == result["final"]["val"]["loss"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("--dataset task.py:classes", "no default model. Pass --arch"),
        ("--dataset task.py --arch task.py:build", "as in task.py:load"),
        ("--dataset gone.py:load --arch task.py:build", "gone.py is not there. Pass --dataset"),
        (flags("clases"), "Did you mean"),
        ("--dataset task.py:bare --arch ResNet20", "these batches are not (images, labels)"),
        (f"{flags('bare')} --limit_train 8", "--limit_train is for the built-in data sets"),
        (f"{flags('bare')} --keep_best True", "needs validation data or a metric"),
    ],
)
def test_a_bad_command_names_its_cause(cli, command, message):
    assert message in cli.refusal(command)
    assert not Path("calls").exists()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("points(8, 0)", "task.py:bad must return a dict, with the key train"),
        ("{'test': points(8, 0)}", "It returned the keys ['test']."),
        ("bare() | {'validaton': ()}", "unknown key 'validaton'. Did you mean"),
        ("bare() | {'loss': 'mse'}", "The loss must be a function"),
        ("bare() | {'num_classes': 2.5}", "num_classes must be a whole number"),
        ("bare() | {'test': 3}", "The test data is of type int"),
        ("{'train': points(8, 0)}", "The default loss is cross-entropy"),
        ("1 / 0", "failed at line LINE: ZeroDivisionError"),
        ("bare() | {'loss': lambda model, batch: batch[2]}", "at line LINE of task.py (IndexError"),
        (
            "{'train': DataLoader(range(4), 16, collate_fn=lambda rows: rows[9])}",
            "at line LINE of task.py: IndexError",
        ),
    ],
)
def test_a_bad_factory_names_its_cause(cli, value, message):
    own_task.write(f"def bad():\n    return {value}")
    last_line = len(Path("task.py").read_text().splitlines())
    assert message.replace("LINE", str(last_line)) in cli.refusal(flags("bad"))


def test_an_exception_later_in_the_loss_names_its_line(cli):
    own_task.write("""
def picky(model, batch):
    assert len(batch[0]) == 16, "a short batch"
    return squares(model, batch)

def late():
    return validated() | {"loss": picky}
""")
    outcome = cli(flags("late"))
    expected = f"at line {line_of('a short batch')} of task.py: AssertionError: a short batch\n"
    assert outcome.code == 1 and outcome.err.endswith(expected)


def write_grid(factories):
    Path("grid.yaml").write_text(
        "settings: {arch: 'task.py:build', n_epochs: 2, strategy: IMP}\n"
        f"grid: {{dataset: {[f'{Path.cwd()}/task.py:{name}' for name in factories]}}}\n"
        "seeds: [0, 1]"
    )


def test_a_sweep_calls_the_factory_once_and_a_dry_run_never(cli):
    write_grid(["classes", "judged"])
    assert "dataset=task.py:judged seed=1" in cli("sweep grid.yaml --dry_run").out
    assert not Path("calls").exists()
    write_grid(["classes"])
    assert len(cli.json("sweep grid.yaml")["runs"]) == 2
    assert Path("calls").read_text() == "x"


@pytest.mark.drill
def test_workers_make_the_runs_that_single_commands_do(cli):
    write_grid(["judged"])
    runs = cli.json("sweep grid.yaml --jobs 2")["runs"]
    single = "--dataset task.py:judged --arch task.py:build --n_epochs 2 --strategy IMP"
    metrics = {cli.json(f"{single} --seed {s} --out_dir o")["final"]["metric"] for s in (0, 1)}
    assert {run["scores"]["metric"] for run in runs} == metrics


@pytest.mark.drill
def test_an_onnx_file_is_evaluated_without_its_architecture(cli):
    result = cli.json(flags("tested"))
    assert cli(f"export {result['run_dir']} --output small.onnx").code == 0, cli.last.err
    final = cli.json("evaluate --checkpoint small.onnx --dataset task.py:tested")["final"]
    assert final["test"]["loss"] == pytest.approx(result["final"]["test"]["loss"], rel=1e-4)
    own_task.write("def wide():\n    return bare() | {'train': (torch.ones(8, 5), torch.ones(8))}")
    assert "other sizes" in cli.refusal("evaluate --checkpoint small.onnx --dataset task.py:wide")
