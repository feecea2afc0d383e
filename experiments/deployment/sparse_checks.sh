#!/usr/bin/env bash
# The sparse kernels' changed answers, time to start, and speed on models that do not suit them.
# --help lists the flags.
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../common.sh"
run_module deployment.sparse_checks "$@"
