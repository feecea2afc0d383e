#!/usr/bin/env bash
# Claim 2 on a CIFAR-10 ResNet-20: BIMP and four rivals at their best rates, with three seeds.
# Flags go to `main.py sweep`: --dry_run, --jobs N, --data_dir DIR, or any setting.
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../common.sh"
run_grid methods_resnet20_tuned "$@"
