"""The lessons are copied as they are, or with a first cell that installs the package."""

import re
from pathlib import Path

import nbformat
from nbformat import NotebookNode

from sparsegrad_lab.data import bundled

GLOSSARY = "glossary.md"
SKIPPED = "skip-execution"  # nbgrader passes over a cell with this tag, and JupyterLab does not
SET_UP = """\
# Set-up for Colab and hubs. It installs sparsegrad-lab, unless that is there already.
import importlib.util
import site
import subprocess
import sys

if importlib.util.find_spec("sparsegrad_lab") is None:
    print("Installing sparsegrad-lab, which can take a few minutes.")
    url = {url!r}
    command = [sys.executable, "-m", "pip", "install", url]
    pip = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if pip.returncode:
        raise RuntimeError(f"pip could not install {{url}}:\\n{{pip.stderr}}")
    if site.ENABLE_USER_SITE:
        site.addsitedir(site.getusersitepackages())  # on a hub, pip may just have made this folder
    importlib.invalidate_caches()
    print("Done.")

if "google.colab" in sys.modules:
    importlib.import_module("google.colab.output").enable_custom_widget_manager()"""


def is_installable(url: str) -> bool:
    """Returns whether this is a git URL or an archive's. pip may look anything else up by name."""
    repository, archive = r"git\+\w+://\S+", r"(https?|file)://\S+\.(whl|zip|tar\.gz)([?#]\S*)?"
    return re.fullmatch(f"{repository}|{archive}", url) is not None


def paths() -> list[Path]:
    return sorted(bundled("notebooks").glob("*.ipynb"))


def glossary() -> str:
    return (bundled("notebooks") / GLOSSARY).read_text(encoding="utf-8")


def saved(notebook: NotebookNode, url: str | None) -> bytes:
    """Returns the notebook's file. With a URL, it starts with a cell that installs from there."""
    if url is not None:
        cell = nbformat.v4.new_code_cell(SET_UP.format(url=url), id="set-up")
        cell.metadata.tags = [SKIPPED]
        notebook.cells.insert(0, cell)
    return f"{nbformat.writes(notebook)}\n".encode()


def files(url: str | None) -> dict[str, bytes]:
    """Returns the content of each lesson, and of the glossary, by its file's name."""
    return {GLOSSARY: glossary().encode()} | {
        path.name: path.read_bytes() if url is None else saved(nbformat.read(path, 4), url)
        for path in paths()
    }
