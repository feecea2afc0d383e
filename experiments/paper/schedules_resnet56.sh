#!/usr/bin/env bash
# Claim 1 on a public CIFAR-10 ResNet-56, sized for a CPU. --checkpoint names the file.
# Flags go to `main.py sweep`: --dry_run, --jobs N, --data_dir DIR, or any setting.
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../common.sh"
run_grid schedules_resnet56 "$@"
