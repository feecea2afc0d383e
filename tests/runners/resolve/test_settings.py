"""Flags, files, precedence and refusals, through the command line."""

from pathlib import Path

import pytest

from runners.commands.run import build_parser
from runners.resolve.jobs import resolve_job
from runners.resolve.known_settings import all_settings, read_config


def resolved(*arguments):
    options, flags = build_parser().read(arguments)
    return resolve_job(read_config(options.config) | flags).config()


@pytest.mark.parametrize(
    ("dataset", "expected"),
    [
        ("cifar10", ("ResNet56", 200, 128, "(MultiStepLR, 0.1, [90|180], 0.1)", 0, 5e-4, 20)),
        (
            "cifar100",
            ("WideResNet", 200, 128, "(MultiStepLR, 0.1, [60|120|160], 0.2)", 0, 5e-4, 20),
        ),
        ("imagenet", ("ResNet50", 90, 256, "(MultiStepLR, 0.1, [30|60|80], 0.1)", 5, 1e-4, 9)),
    ],
)
def test_full_presets(dataset, expected):
    config = resolved("--dataset", dataset, "--strategy", "IMP")
    keys = ("arch", "n_epochs", "batch_size", "learning_rate", "n_epochs_warmup", "weight_decay")
    assert tuple(config[key] for key in (*keys, "n_epochs_to_split")) == expected
    assert (config["goal_sparsity"], config["retrain_schedule"], config["momentum"]) == (
        0.9,
        "ALLR",
        0.9,
    )


def test_a_presets_schedule_stretches_to_the_epochs_given():
    config = resolved("--dataset=imagenet", "--n_epochs=45")
    assert config["learning_rate"] == "(MultiStepLR, 0.1, [15|30|40], 0.1)"
    assert config["n_epochs_warmup"] == 2


def test_flags_parse_as_a_sweep_writes_them():
    config = resolved(
        *(
            "--dataset=CIFAR10",
            "--arch=resnet20",
            "--strategy=dense",
            "--run_id=3",
            "--use_amp=False",
        ),
        *("--goal-sparsity=1e-05", "--mean=[0, 0.5, 1]", "--n_phases=None", "--weight_decay=None"),
        *("--learning_rate=(linear, 0.2)", "--n_epochs=None", "--computer", "my-host"),
    )
    expected = {
        "dataset": "cifar10",
        "arch": "ResNet20",
        "strategy": "Dense",
        "seed": 3,
        "use_amp": False,
        "goal_sparsity": 1e-5,
        "mean": [0, 0.5, 1],
        "weight_decay": 0,
        "learning_rate": "(Linear, 0.2)",
        "n_epochs": 200,
        "computer": "my-host",
    }
    assert {key: config[key] for key in expected} == expected


def test_a_flag_beats_the_file_which_beats_the_source_which_beats_the_preset(cli):
    source = cli.json(
        "--dataset digits --n_epochs 1 --seed 7 --momentum 0.5 --weight_decay 0.01 --batch_size 99"
    )
    Path("c.yaml").write_text("strategy: IMP\nweight_decay: 2e-3\nbatch_size: '50'\n")
    config = resolved(
        "--config=c.yaml", f"--checkpoint={source['run_dir']}", "--batch_size=25", "--momentum=None"
    )
    keys = ("dataset", "seed", "n_epochs", "momentum", "weight_decay", "batch_size")
    assert [config[key] for key in keys] == ["digits", 7, 1, 0.5, 0.002, 25]


@pytest.mark.parametrize(
    ("flags", "parts"),
    [
        ("--dataset cifar1O", ["cifar1O", "Did you mean cifar10?"]),
        ("--strategy IMPP", ["Did you mean IMP?"]),
        ("--arch resnet65", ["Did you mean ResNet56?"]),
        ("--preset fast", ["full, medium, quick"]),
        ("--device gpu", ["auto, cpu, cuda"]),
        ("--device cuda", ["sees 0 CUDA devices", "--device cpu"]),
        ("--goal_sparsty 0.5", ["Did you mean --goal_sparsity?"]),
        ("--goal 0.5", ["Unknown flag --goal"]),
        ("--learning_rate (Linear, 0.1)", ["quote"]),
        ("--seed 1 --run_id 2", ["one setting"]),
        ("--n_epochs ten", ["--n_epochs ten", "integer"]),
        ("--n_epochs 3 --n_epochs_warmup 3", ["longest warm-up is 2"]),
        ("--weight_decay nan", ["--weight_decay", "finite"]),
        ("--mean [0.5,0.5]", ["--mean", "digits has 1"]),
        ("--std 0", ["--std"]),
        ("--nesterov True --momentum 0", ["--momentum"]),
        ("--n_phases 2", ["Dense does not use --n_phases", "IMP"]),
        ("--arch ResNet18 --batch_size 1292", ["batch of one image", "1293"]),
        ("--config absent.yaml", ["absent.yaml"]),
        ("--strategy IMP --goal_sparsity 1", ["--goal_sparsity 1", "less than 1"]),
        ("--strategy IMP --goal_sparsity -1e-1", ["--goal_sparsity -1e-1", "equal to 0"]),
        ("--strategy IMP --n_phases 0", ["--n_phases 0"]),
        ("--strategy IMP --n_epochs_per_phase 1 --n_epochs_to_split 2", ["two ways"]),
        ("--strategy IMP --retrain_schedule ALR", ["Did you mean ALLR?"]),
        (
            "--strategy IMP --retrain_schedule LRW --n_epochs 2 --n_epochs_per_phase 3",
            ["at most 2"],
        ),
        ("--strategy IMP --retrain_schedule_warmup 0.1", ["ALLR sets its own"]),
        ("--strategy IMP --use_pretrained IMP", ["--use_pretrained", "Dense"]),
        ("--strategy IMP --pruning_interval 1", ["GMP, DPF"]),
        ("--strategy IMP --rewind_epoch 21", ["20 epochs", "--rewind_epoch"]),
        ("--strategy GMP --n_epochs 3 --pruning_interval 2", ["two intervals"]),
        ("--strategy BIMP --n_epochs 3 --n_epochs_dense 3", ["leaves nothing"]),
        ("--strategy BIMP --n_epochs_to_split 3", ["BIMP does not use --n_epochs_to_split"]),
        ("--optimizer adamm", ["Did you mean adam?"]),
        ("--optimizer adam --nesterov True", ["needs --optimizer sgd"]),
        ("--beta2 0.9", ["sgd has no --beta2"]),
        ("--rate_multipliers head", ["backbone=0.1"]),
        ("--rate_multipliers head=-1", ["--rate_multipliers"]),
        ("--no_decay bias", ["Did you mean biases?"]),
        ("--strategy IMP --trainable norms", ["nothing of this model to train"]),
        ("--strategy IMP --recalibrate_batches 2", ["no BatchNorm"]),
        ("--strategy IMP --distill --teacher absent", ["absent is neither"]),
        ("--strategy DNW --frozen head", ["DNW cannot take --frozen", "training all"]),
        ("--strategy LC --optimizer adamw", ["LC cannot take --optimizer adamw"]),
        ("--strategy GSM --keep_best", ["final sparsity"]),
        ("--strategy DST --optimizer adam", ["--penalty"]),
        ("--distill", ["needs a --teacher"]),
        ("--distill_mode hard", ["no effect without --distill"]),
        ("--average_outputs", ["no effect without --duplicates"]),
        ("--strategy IMP --distill --teacher_outputs recorded --erasing 0.2", ["live teacher"]),
        ("--mixup 1 --mixup_sites fc3", ["no module 'fc3'"]),
        ("--test_duplicates 2", ["no augmentation"]),
        ("--use_amp --precision bfloat16", ["Give one"]),
        ("--arch ResNet18 --chunk_size 31", ["--chunk_size 31", "batch of one image"]),
        ("--strategy CS --penalty -1", ["--penalty -1"]),
        ("--strategy IMP --checkpoint absent.pt", ["absent.pt is neither a file nor a run"]),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(cli, flags, parts):
    message = cli.refusal(f"--dataset digits {flags}")
    assert all(part in message for part in parts), message
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("command", "part"),
    [
        ("", "--dataset is required"),
        ("evalute", "Did you mean evaluate?"),
        ("evaluate", "--checkpoint is required"),
    ],
)
def test_an_incomplete_command_is_refused(cli, command, part):
    assert part in cli.refusal(command)


@pytest.mark.parametrize(
    ("text", "part"),
    [
        ("dataset: digits\nn_epoch: 1", "Did you mean n_epochs?"),
        ("dataset: digits\ndataset: mnist", "line 2: dataset is given twice"),
        ("dataset: [digits", "not valid YAML"),
        ("dataset:\xa0digits\nseed: 1", "non-breaking spaces"),
        ("- digits", "key: value"),
        ("dataset: &a [*a]", "alias contains itself"),
    ],
)
def test_a_bad_config_file_is_refused(cli, text, part):
    Path("c.yaml").write_text(text)
    assert part in cli.refusal("--config c.yaml")


def test_the_help_lists_every_setting():
    text = build_parser().format_help()
    assert all(f"--{name} " in text for name in all_settings())


def test_only_cifar_has_a_medium_preset(cli):
    assert "Choose from: full, quick." in cli.refusal("--dataset digits --preset medium")
    assert "no --preset medium" in cli.refusal(
        "--dataset cifar10 --preset medium --strategy SimCLR"
    )
