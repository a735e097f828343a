"""How long nbgrader takes over one submission."""

import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from common import describe_machine, table

from sparsegrad_lab import cli


def seconds(course: Path, *arguments: str) -> float:
    start = time.perf_counter()
    command = [sys.executable, "-m", "nbgrader", *arguments]
    subprocess.run(command, cwd=course, check=True, capture_output=True)
    return time.perf_counter() - start


def rows(course: Path) -> Iterator[list[str]]:
    seconds(course, "generate_assignment", "*")
    shutil.copytree(course / "source", course / "submitted/model")
    for name in sorted(path.name for path in (course / "source").iterdir()):
        marked = min(seconds(course, "autograde", name, "-f") for _ in range(2))
        result = course / "autograded/model" / name / f"{name}.ipynb"
        assert '"ename"' not in result.read_text("utf-8"), f"a cell of {name} failed or was stopped"
        yield [name, f"{marked:.0f} s"]


if __name__ == "__main__":
    describe_machine()
    with tempfile.TemporaryDirectory() as folder:
        cli.main(["--homework", "--copy-only", folder])
        table(["Assignment", "Marking"], rows(Path(folder)))
