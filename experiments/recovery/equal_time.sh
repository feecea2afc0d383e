#!/usr/bin/env bash
# The recipes against the paper's schedules, and an ablation, at equal seconds on the public ResNet-20.
# For the ResNet-56, add --arch ResNet56 --checkpoint data/checkpoints/resnet56-4bfd9763.th.
# --help lists the flags.
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../common.sh"
run_module recovery.equal_time --config "$experiments/public_resnet20.yaml" --threads 1 "$@"
