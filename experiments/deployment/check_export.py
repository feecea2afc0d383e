"""The end of prune_quantize_export.sh: the exported files' zeros, size and accuracy."""

import sys
from collections.abc import Sequence
from pathlib import Path

from experiments.common import run_program
from models.export.files import read_metadata
from models.loading.weights import load_model, read_weights
from runners.deploy.evaluation import evaluate
from utilities.seeding import CPU
from utilities.store import MODEL, Run


def main(arguments: Sequence[str]) -> None:
    """The arguments are the pruned run, the compact file and the ONNX file."""
    pruned, path = Run(Path(arguments[0])), Path(arguments[1])
    for file in arguments[1:]:
        result = evaluate({"checkpoint": file, "data_dir": pruned.data_dir()})
        print(f"{file}: {result['final']['test']['accuracy']:.2%} of the test images.")
    record = read_metadata(path)
    assert record is not None
    model, masks = (
        load_model(record.description, read_weights(path), str(path), CPU),
        pruned.masks(),
    )
    n_pruned = sum(int((~mask).sum()) for mask in masks.values())
    n_revived = sum(int(model.get_parameter(k)[~mask].count_nonzero()) for k, mask in masks.items())
    # A run stores its zeros like any other weight, so its file is as large as the dense model's.
    dense, size = (pruned.path / MODEL).stat().st_size, path.stat().st_size
    print(f"{n_pruned - n_revived:,} of the {n_pruned:,} pruned weights are zero in {path}.")
    print(f"It has {size:,} bytes, and the dense file {dense:,}: {dense / size:.2f} times as many.")
    sys.exit(bool(n_revived))


if __name__ == "__main__":
    run_program(main)
