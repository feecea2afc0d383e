import shutil
import subprocess
from pathlib import Path

import pytest


def assert_compiles(table_file):
    """Call it last: without LaTeX, the test is shown as skipped."""
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not installed")
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}"
    Path("paper.tex").write_text(
        rf"{preamble}\begin{{document}}\input{{{table_file}}}\end{{document}}"
    )
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], capture_output=True)
    assert done.returncode == 0, done.stdout.decode(errors="replace")
