#!/usr/bin/env bash
# Kills every strategy, and sweeps of grids/kills.yaml, at random moments: does each resume exactly?
# --help lists the flags.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
run_module kills "$@"
