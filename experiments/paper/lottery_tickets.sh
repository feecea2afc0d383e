#!/usr/bin/env bash
# Lottery tickets, beside the same masks with new random weights. --dataset digits needs no download.
# Flags go to `main.py sweep`: --dry_run, --jobs N, --data_dir DIR, or any setting.
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../common.sh"
run_grid lottery_tickets "$@"
