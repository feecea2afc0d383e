"""For MkDocs, which sees only `docs/`: the README becomes the home page, and the files that pages
link to elsewhere in the repository join the site under their own paths.
"""

import re
from pathlib import Path

import griffe
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]
HOME = "index.md"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    readme = (ROOT / "README.md").read_text()
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    linked = re.findall(r"\]\(\.\./([^)#]+)", manual) + re.findall(
        r"\]\(((?:experiments|examples)/[^)#]+)", readme
    )
    for name in sorted(set(linked) - {"README.md"}):
        place = str(ROOT / name)
        files.append(
            File.generated(config, name, abs_src_path=place, inclusion=InclusionLevel.NOT_IN_NAV)
        )
    files.append(File.generated(config, HOME, content=readme))
    return files


def on_page_markdown(markdown: str, page: Page, **_others: object) -> str:
    markdown = markdown.replace("](../README.md", f"]({HOME}")
    return markdown.replace("](docs/" if page.file.src_uri == HOME else "](../", "](")


class FencedExamples(griffe.Extension):
    """A docstring ends with its example, which Markdown would run together as a paragraph."""

    def on_instance(self, *, obj: griffe.Object, **_others: object) -> None:
        if obj.docstring and "\nExample:\n" in obj.docstring.value:
            fenced = obj.docstring.value.replace("\nExample:\n", "\nExample:\n    ```python\n")
            obj.docstring.value = f"{fenced}\n    ```"
