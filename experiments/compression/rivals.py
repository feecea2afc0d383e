"""`compress` against the fastest int8 of ONNX Runtime and NNCF, in turns. Use an idle machine.

Each file is scored on data that chose nothing. The files are kept, so a second call only measures.
"""

import resource
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from experiments.common import run_program
from experiments.compression.cases import CASES
from experiments.dense_int8 import IN_OPENVINO, dense_int8
from models.export.onnx_model import OnnxModel
from utilities.calls import Arguments
from utilities.latency import take_turns
from utilities.nesting import tensors_in
from utilities.settings.reading import Parser
from utilities.terminal.tables import Table

ENDINGS = (".onnx", ".sparse.onnx")
HEADER = ("File", "Seconds", "Peak GB", "Score", "ms", "Times int8", "Times OpenVINO's")


class EachBatch(nn.Module):
    """It returns a model's first output for a list of batches."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    @torch.no_grad()
    def forward(self, batches: list[Arguments]) -> Tensor:
        return torch.cat([tensors_in(self._call(batch))[0] for batch in batches])

    def _call(self, batch: Arguments) -> Any:
        """Each exporter names a single input as it likes, and drops those that are not used."""
        if batch.positional or not isinstance(self.model, OnnxModel):
            return batch(self.model)
        names = [value.name for value in self.model.session.get_inputs()]
        feed = {name: batch.keywords[name].numpy() for name in names}
        return torch.from_numpy(self.model.session.run(None, feed)[0])


def rows(options: Any) -> Iterator[list[str]]:
    torch.set_num_threads(options.threads)
    case, folder = CASES[options.case](options.data_dir), options.files / options.case
    costs, ours = {}, {}
    for ending in options.endings:
        if not (output := folder / f"compressed{ending}").exists():
            started = time.monotonic()
            case.compress(time_budget=options.seconds, threads=options.threads, output=output)
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
            costs[ending] = [f"{time.monotonic() - started:.0f}", f"{peak:.1f}"]
        ours[ending] = OnnxModel(output.read_bytes())
    rivals = dense_int8(case.model, list(case.calibration), folder)
    if options.no_openvino:
        del rivals[IN_OPENVINO]
    field = {name: EachBatch(module) for name, module in (rivals | ours).items()}
    timings = take_turns(field, Arguments((case.timed,)), 4 * len(field))
    int8 = timings.fastest(rivals.keys() - {IN_OPENVINO})
    test = list(case.test)
    yield ["The source", "", "", f"{case.score(EachBatch(case.model)(test)):.2f}", "", "", ""]
    for name in (int8, *ours):
        yield [
            *(name, *costs.get(name, ["", ""]), f"{case.score(field[name](test)):.2f}"),
            f"{timings.ms(name) / len(case.timed):.2f}",
            f"{timings.speedup(name, int8).median:.2f}",
            "" if options.no_openvino else f"{timings.speedup(name, IN_OPENVINO).median:.2f}",
        ]


def main(arguments: Sequence[str]) -> None:
    parser = Parser("experiments/compression/rivals.sh", __doc__)
    parser.add_argument("case", choices=list(CASES))
    parser.add_argument("--endings", nargs="*", choices=ENDINGS, default=ENDINGS)
    parser.add_argument("--seconds", type=float, default=1800, help="For each search.")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--no_openvino", action="store_true", help="Time ONNX Runtime alone.")
    parser.add_argument("--data_dir", type=Path, default=Path("data"))
    parser.add_argument("--files", type=Path, default=Path("reports/compress_rivals"))
    Table(HEADER, rows(parser.parse_args(arguments))).print_markdown()


if __name__ == "__main__":
    run_program(main)
