#!/usr/bin/env bash
# Claim 1 on the ResNet-56 of `main.py --dataset cifar10`. --checkpoint RUN names that dense run.
# Flags go to `main.py sweep`: --dry_run, --jobs N, --data_dir DIR, or any setting.
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../common.sh"
run_grid schedules_resnet56_own "$@"
