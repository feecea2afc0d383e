"""What the tests that cover the whole table of strategies need to know about some of them."""

from strategies.registry import STRATEGIES

# Flags that make a strategy's own stages as short as the tests' few epochs.
_SHORT = {
    "RigL": "--rewiring_interval 2",
    "SET": "--rewiring_interval 2",
    "PTQ": "--adaquant_steps 3 --bn_tuning_passes 1 --tuning_steps 12 --weight_bits 4",
    "OFB": "--arch ViTDigits",
    "SimSiam": "--projector_width 32 --predictor_width 8",
    "SimCLR": "--projector_width 32",
    "LinearProbe": "--probe_epochs 3 --probe_batch_size 20",
}
PRUNING = [
    name
    for name, strategy in STRATEGIES.items()
    if "exclude" in strategy.settings_class.model_fields
]
# Those that take optimizer steps, to which the options of a training apply.
TRAINING = [name for name in STRATEGIES if name != "OneShot"]
PRETRAINING = ["SimSiam", "SimCLR"]


def short(name):
    return f"--strategy {name} {_SHORT.get(name, '')}"
