#!/usr/bin/env bash
# Claim 1 on a briefly trained CIFAR-10 ResNet-20, where LRW differs from FT.
# Flags go to `main.py sweep`: --dry_run, --jobs N, --data_dir DIR, or any setting.
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../common.sh"
run_grid schedules_resnet20_short "$@"
