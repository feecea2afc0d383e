"""The commands that make the winner again, and the lines that load its file."""

import json
import shlex
from typing import Any

from models.export.onnx_file import OnnxModel
from models.loading.user_code import is_from_file
from models.registry import LIVE
from runners.commands.parsing import program
from runners.compress.bench import Exported
from runners.compress.making import Flags, Made
from runners.resolve.stored_sources import RunSource
from utilities.calls import Arguments
from utilities.nesting import mapped


class _Code(str):
    """Text whose `repr` is the text itself."""

    __repr__ = str.__str__


def commands(made: Made, file: Exported, output: str) -> list[str]:
    lines = [f"{program()} {_as_flags(flags)}" for flags, _ in made.steps]
    flags = made.steps[-1][0]
    exporting = {key: flags[key] for key in ("out_dir",) if key in flags} | {"output": output}
    exporting |= {"format": "onnx" if isinstance(file.module, OnnxModel) else "compact"}
    return [*lines, f"{program('export')} {made.result.run.name} {_as_flags(exporting)} --force"]


def calls(made: Made, file: Exported, output: str) -> list[str]:
    """The same for a model that was passed in. `...` stands for the caller's data and loss."""
    lines = []
    for number, (flags, _) in enumerate(made.steps):
        is_quantizing, model = flags["strategy"] == "PTQ", "result.model" if number else "model"
        shown = {k: v for k, v in flags.items() if (k, v) != ("strategy", "PTQ")}
        keywords = ", ".join(f"{key}={value!r}" for key, value in shown.items())
        function = "quantize" if is_quantizing else "prune"
        lines.append(f"result = prunelab.{function}({model}, ..., {keywords})")
    options = ", 'onnx'" if isinstance(file.module, OnnxModel) else ", 'compact'"
    return [*lines, f"result.export({output!r}{options})"]


def loading(made: Made, file: Exported, example: Arguments, output: str) -> list[str]:
    """Five lines of Python, which run the file on zeros of the timed size."""
    description = RunSource(made.result.run).described()
    scaling = f"  # (pixels in [0, 1] - {list(description.mean)}) / {list(description.std)}"
    scaling = scaling if description.mean else ""
    if isinstance(file.module, OnnxModel):
        feed = file.module.feeds(*example.positional, **example.keywords)[0]
        arrays = {name: _Code(f"np.zeros({a.shape}, np.{a.dtype})") for name, a in feed.items()}
        return [
            'import os; os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")',
            "import numpy as np, onnxruntime",
            f"session = onnxruntime.InferenceSession({output!r})",
            f"inputs = {arrays!r}{scaling}",
            "outputs = session.run(None, inputs)",
        ]
    positional, keywords = mapped(
        lambda t: _Code(f"torch.zeros({tuple(t.shape)}, dtype={t.dtype})"),
        (example.positional, dict(example.keywords)),
    )
    inputs, call = (keywords, "**inputs") if keywords else (positional, "*inputs")
    if len(positional) == 1 and not keywords and isinstance(positional[0], _Code):
        inputs, call = positional[0], "inputs"
    reminder = "  # `model` is any instance of your class" * description.arch.startswith(LIVE)
    model = f"prunelab.load({output!r}{_builder(description.arch)})"
    return [
        *("import torch", "import prunelab"),
        f"inputs = {inputs!r}{scaling}",
        f"fast = prunelab.accelerate({model}, inputs){reminder}",
        f"outputs = fast({call})",
    ]


def _builder(arch: str) -> str:
    """A file holds no code, so the user's own class has to be named."""
    if arch.startswith(LIVE):
        return ", model=model"
    return f", arch={arch!r}" if is_from_file(arch) else ""


def _as_flags(flags: Flags) -> str:
    return " ".join(f"--{key} {shlex.quote(_as_text(value))}" for key, value in flags.items())


def _as_text(value: Any) -> str:
    return json.dumps(value) if isinstance(value, list | tuple | dict) else str(value)
