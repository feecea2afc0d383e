#!/usr/bin/env bash
# The public CIFAR-10 ResNet-56 at 89% for 54 epochs, sized for a CPU. --checkpoint names the file.
# Flags go to `main.py sweep`: --dry_run, --jobs N, --data_dir DIR, or any setting.
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../common.sh"
run_grid record_resnet56_long "$@"
