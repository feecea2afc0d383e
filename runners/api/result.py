"""What a call from Python returns."""

import os
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from models.export.suffixes import chosen_format
from models.structure.inputs import ModelInputs
from runners.api.exporting import checked_output, export_model
from runners.api.process import borrowed_process
from runners.report.summary import as_html, as_text
from utilities.store.run import Run


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """A finished run.

    Attributes:
        model: The finished model. For a model that was passed in, it is a copy, of the same class.
        masks: For each pruned parameter, by its name, a tensor that is True where it is kept.
        metrics: The dict that `--json` prints.
        run: The record behind it, on disk if the call had an `out_dir`.

    Example:
        result = prunelab.prune(model, train_loader, validation=val_loader)
        print(result.metrics["final"]["val"]["accuracy"])
        result.export("small.onnx")
    """

    model: nn.Module
    masks: dict[str, Tensor]
    metrics: dict[str, Any]
    run: Run
    # For exports: a few samples of the user's own data, and a copy of the model that was passed in.
    _inputs: ModelInputs | None = None
    _stock: nn.Module | None = None

    def export(
        self,
        path: str | os.PathLike[str],
        format: str | None = None,
        *,
        overwrite: bool = True,
        timed: bool = False,
        int8_weights: bool = False,
        verbose: bool = True,
    ) -> dict[str, Any]:
        """Write `model`, as it is now, to a file. Unless that file gives the model's outputs when
        it is read back, nothing is written.

        Args:
            path: The file, or a folder for a file with the run's name.
            format: state_dict, safetensors, compact or onnx. By default the path's ending decides:
                `.pt`, `.safetensors`, `.compact.safetensors` or `.onnx`.
            overwrite: Whether an existing file is replaced. A run's own files never are.
            timed: Also measure the latency on the CPU, beside the source's.
            int8_weights: Store a quantized model's 8-bit weights in ONNX as int8, which is faster
                with VNNI or on ARM, and wrong on other x86 processors.
            verbose: False prints nothing.

        Returns:
            The report that `export --json` prints.

        Raises:
            InputError: The path or the format does not suit this model.
            RunError: The format cannot express the model, or the file gives other outputs.

        Example:
            report = result.export("small.onnx")
            print(report["bytes"], report["source"]["bytes"])
        """
        name = chosen_format(format, os.fspath(path))
        output = checked_output(os.fspath(path), self.run, name, overwrite)
        with borrowed_process(verbose):
            return export_model(
                self.model, self.run, name, output, self._inputs, self._stock, timed, int8_weights
            )

    def __repr__(self) -> str:
        return as_text(self.metrics)

    def _repr_html_(self) -> str:
        return as_html(self.metrics)
