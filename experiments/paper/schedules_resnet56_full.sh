#!/usr/bin/env bash
# The README's CIFAR-10 command, with a report: 200 dense epochs, and 20 of ALLR at 90%.
# Flags go to `main.py sweep`: --dry_run, --jobs N, --data_dir DIR, or any setting.
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../common.sh"
run_grid schedules_resnet56_full "$@"
