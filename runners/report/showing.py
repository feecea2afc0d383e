"""A result's closing summary for a call from Python: as text, and as HTML for a notebook."""

import sys
from typing import Any

from runners.report.summary import summary_of, whereabouts
from runners.report.tables import Table, html_text, to_html
from utilities.keywords import with_keywords
from utilities.names import printable
from utilities.terminal.notebook import is_in_notebook
from utilities.terminal.output import are_notices_shown, table_text


def as_text(result: dict[str, Any]) -> str:
    header, rows, notes = summary_of(result)
    return "\n".join(
        [table_text(header, rows), *map(printable, map(with_keywords, notes)), *whereabouts(result)]
    )


def as_html(result: dict[str, Any]) -> str:
    header, rows, notes = summary_of(result)
    lines = "<br>\n".join(map(html_text, [*map(with_keywords, notes), *whereabouts(result)]))
    return f"<div>\n{to_html(Table(header, rows, 1))}\n<p>{lines}</p>\n</div>"


def close_call(result: dict[str, Any]) -> None:
    """End a script's call with the summary. A notebook shows the value that the call returns."""
    if are_notices_shown() and not is_in_notebook():
        print(as_text(result), file=sys.stderr, flush=True)
