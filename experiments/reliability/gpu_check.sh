#!/usr/bin/env bash
# Checks every strategy on a GPU and runs the benchmark there; meant to fit in ten minutes.
# Flags, such as --data_dir DIR (for CIFAR-10), go to the benchmark. DEVICE=cpu tries the checks
# without a GPU, GRID names another grid for them, and JOBS runs that many of its cases at a time.
source "$(dirname "$(realpath "${BASH_SOURCE[0]}")")/../common.sh"
device=${DEVICE:-cuda}
store=$(mktemp -d)
trap 'rm -rf "$store"' EXIT
main=("$experiments/../main.py")
place=(--device "$device" --out_dir "$store")

# First, since it alone needs a download.
[[ $device == cpu ]] || "$experiments/benchmarks/benchmark.sh" --device "$device" --repeats 2 "$@"

grid=${GRID:-$experiments/reliability/gpu_check.yaml}
"$PYTHON" "${main[@]}" sweep "$grid" --jobs "${JOBS:-1}" "${place[@]}" --json |
  "$PYTHON" -c '
import json, sys
poor = [run for run in json.load(sys.stdin)["runs"] if run["accuracy"] < 0.6]
sys.exit(f"These runs did not learn: {poor}" if poor else 0)'

# A run that is stopped once it has a checkpoint, and then resumed, must equal an unbroken one.
run=("${main[@]}" --dataset digits --strategy IMP --seed 9 --n_epochs 40 --deterministic "${place[@]}")
"$PYTHON" "${run[@]}" &
until compgen -G "$store/dense-*-seed9-*/checkpoint.1.pt" >/dev/null; do
  kill -0 $!
  sleep 0.05
done
kill -TERM $!
status=0
wait $! || status=$?
if ((status != 128 + 15)); then
  echo "The run ended with code $status before it was stopped, so no resume was checked." >&2
  exit 1
fi
"$PYTHON" "${run[@]}"
for finished in "$store"/*-seed9-*; do
  "$PYTHON" "${main[@]}" verify "$finished" "${place[@]}"
done
echo "All checks passed on $device."
