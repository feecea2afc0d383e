"""The table of figures, and turning them into files."""

import io
from collections.abc import Callable, Iterator
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure

from utilities.report import probe_figures, pruning_figures, quantization_figures, search_figures
from utilities.report.sections import Section
from utilities.report.style import RC

# By name: what draws it, if the section has data for it, and its caption.
FIGURES: dict[str, tuple[Callable[[Section], Figure | None], str]] = {
    **pruning_figures.FIGURES,
    **quantization_figures.FIGURES,
    **search_figures.FIGURES,
    **probe_figures.FIGURES,
}


class Rendered(NamedTuple):
    name: str
    caption: str
    png: bytes
    pdf: bytes


def render_figures(section: Section) -> Iterator[Rendered]:
    for name, (draw, caption) in FIGURES.items():
        with matplotlib.rc_context(RC):
            if (figure := draw(section)) is None:
                continue
            png, pdf = io.BytesIO(), io.BytesIO()
            figure.savefig(png, format="png", metadata={"Software": None})
            figure.savefig(pdf, format="pdf", metadata={"CreationDate": None, "Creator": None})
        yield Rendered(name, caption, png.getvalue(), pdf.getvalue())
