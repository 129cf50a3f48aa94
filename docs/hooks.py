"""Pages that MkDocs makes from the source: the API, and one for each example."""

import ast
import collections
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
TITLES = {"nn": "Parts", "graph": "Graphs"}


def on_files(files, config):
    packages, pages = collections.defaultdict(list), {}
    for line in ast.parse((ROOT / "silva_jax/__init__.pyi").read_text()).body:
        if isinstance(line, ast.ImportFrom):
            entries = (f"::: silva_jax.{line.module}.{alias.name}" for alias in line.names)
            packages[line.module.partition(".")[0]] += entries
    for name, entries in packages.items():
        head = f"# {TITLES.get(name, name.title())}", "Import each name from `silva_jax` itself."
        pages[f"api/{name}.md"] = "\n\n".join([*head, *entries])
    for path in ROOT.glob("examples/*.py"):
        pages[f"examples/{path.stem}.md"] = f"# {path.name}\n\n```python\n{path.read_text()}```"
    for name, content in pages.items():
        files.append(File.generated(config, name, content=content))
    return files


def on_page_markdown(markdown, **_):
    """In the repository a link leads to an example's file, and on the site to its page."""
    return re.sub(r"\.\./(examples/\w+)\.py\)", r"\1.md)", markdown)
