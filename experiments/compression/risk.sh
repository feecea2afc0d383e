#!/usr/bin/env bash
# How often a simulated search of compress ends with a winner that exceeds its bound.
# --help lists the flags.
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../common.sh"
run_module compression.risk "$@"
