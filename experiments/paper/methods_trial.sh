#!/usr/bin/env bash
# Claim 2 with a ResNet-20 in 30 epochs: equal tuning for each method, three seeds, and the verdict.
# Flags go to `main.py sweep`: --dry_run, --jobs N, --data_dir DIR, or any setting.
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../common.sh"
run_module paper.trial "$experiments/paper/methods_trial.yaml" "$@"
