# shellcheck shell=bash
# Shared by the experiment scripts. Data, runs and reports lie under the caller's directory, as they
# do for main.py; --data_dir, --out_dir and --report move them.
set -euo pipefail

experiments=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
if [[ -z ${PYTHON:-} ]]; then
  PYTHON=$experiments/../.venv/bin/python
  [[ -x $PYTHON ]] || PYTHON=python3
  if ! "$PYTHON" -c 'import pydantic, safetensors' 2>/dev/null; then
    echo "Error: $PYTHON lacks prunelab's packages. Run 'make install', or set PYTHON." >&2
    exit 2
  fi
fi

# With ONLY_AVX2=1, Python finds a processor without AVX-512 and VNNI, but programs that it starts do
# not. It needs x86 Linux.
if [[ -n ${ONLY_AVX2:-} ]]; then
  preloaded=${XDG_CACHE_HOME:-$HOME/.cache}/prunelab/only_avx2.so
  mkdir -p "${preloaded%/*}"
  "${CC:-cc}" -shared -fPIC -O2 -o "$preloaded" "$experiments/only_avx2.c"
  export LD_PRELOAD=$preloaded
fi

# run_grid NAME [FLAG ...]: run NAME.yaml, from whichever folder here has it, and report on it.
run_grid() {
  local name=$1 grids=("$experiments"/*/"$1.yaml")
  shift
  exec "$PYTHON" "$experiments/../main.py" sweep "${grids[0]}" --report "reports/$name" "$@"
}

# run_module NAME [FLAG ...]: run the Python module experiments.NAME.
run_module() {
  local name=$1
  shift
  PYTHONPATH=$experiments/..${PYTHONPATH:+:$PYTHONPATH} exec "$PYTHON" -m "experiments.$name" "$@"
}

# Reads the output of `main.py --json`.
run_dir() { "$PYTHON" -c 'import json, sys; print(json.load(sys.stdin)["run_dir"])'; }
