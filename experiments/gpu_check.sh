#!/usr/bin/env bash
# Checks every strategy on a GPU and runs the benchmark there; meant to fit in ten minutes.
# Flags, such as --data_dir DIR (for CIFAR-10), go to the benchmark. DEVICE=cpu tries the checks
# without a GPU.
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
device=${DEVICE:-cuda}
store=$(mktemp -d)
trap 'rm -rf "$store"' EXIT
prunelab() { "$PYTHON" "$experiments/../main.py" "$@" --device "$device" --out_dir "$store"; }

prunelab sweep "$experiments/grids/gpu_check.yaml" --report reports/gpu_check
prunelab verify "$(basename "$store"/imp-*-seed1-*)"
[[ $device == cpu ]] || "$experiments/benchmark.sh" --device "$device" --repeats 2 "$@"
