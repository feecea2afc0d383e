#!/usr/bin/env bash
# Claim 2 in miniature: every method at its defaults, with a ResNet-20 on part of CIFAR-10.
# Flags go to `main.py sweep`: --dry_run, --jobs N, --data_dir DIR, or any setting.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
run_grid methods_resnet20 "$@"
