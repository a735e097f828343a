"""Makes an nbgrader course, with an assignment for each lesson that has exercises.

An assignment is its lesson, labs included, less the reading that holds the answers. Each exercise
becomes a cell for the answer and a cell of tests. Marking runs only those and the imports.
"""

import re
from collections.abc import Iterator
from pathlib import Path

import nbformat
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_markdown_cell

from sparsegrad_lab import exercises
from sparsegrad_lab.handouts import lessons

POINTS, CHALLENGE_POINTS = 5, 10
HIDDEN_SEEDS = [101, 202]
EXERCISE = re.compile(r'(def (\w+)\(.*?""".*?"""\n)(.*)\n\n\ncheck\(\2\)', re.DOTALL)
READING = "## The whole method"
NOTICE = """\
**This is homework, worth {points} points.** Write each answer in place of `YOUR CODE HERE`, run \
its cell, and then run the test below it. The tests also mark your work, on further cases that \
you do not see. Keep the names of the functions, and hand in this notebook."""
TESTS = """\
from sparsegrad_lab.exercises.homework import require

require({name}, "{name}")  # {points} points
### BEGIN HIDDEN TESTS
require({name}, "{name}", seeds={seeds})
### END HIDDEN TESTS"""


def files(url: str | None) -> dict[str, bytes]:
    """Returns the content of each of the course's files by its path."""
    templates = sorted(Path(__file__).with_name("templates").glob("*.py"))
    found = {path.name: path.read_bytes() for path in templates}
    for path in lessons.paths():
        notebook = nbformat.read(path, 4)
        if any(EXERCISE.fullmatch(cell.source) for cell in notebook.cells):
            notebook.cells = _assignment(notebook.cells)
            found[f"source/{path.stem}/{path.name}"] = lessons.saved(notebook, url)
            unlinked = re.sub(r" The course begins at .*", "", lessons.glossary())
            found[f"source/{path.stem}/{lessons.GLOSSARY}"] = unlinked.encode()
    return found


def _assignment(lesson: list[NotebookNode]) -> list[NotebookNode]:
    title, first, *rest = _without_the_reading(lesson)
    # The first cell is the imports, a blank line, and the opening lab.
    imports, _, first.source = first.source.rpartition("\n\n")
    imports = re.sub(r"\nfrom sparsegrad_lab.reference .*", "", imports)
    imports = imports.replace("exercises import check", "exercises.homework import check")
    cells = [new_code_cell(imports, id="imports")]
    for cell in [first, *rest]:
        if match := EXERCISE.fullmatch(cell.source):
            cells += _exercise(*match.groups())
        elif cell.cell_type == "code":
            skipped = {"tags": [lessons.SKIPPED]}
            cells.append(new_code_cell(cell.source, id=cell.id, metadata=skipped))
        else:
            cells.append(cell)
    points = sum(cell.metadata.get("nbgrader", {}).get("points", 0) for cell in cells)
    return [title, new_markdown_cell(NOTICE.format(points=points), id="notice"), *cells]


def _without_the_reading(cells: list[NotebookNode]) -> Iterator[NotebookNode]:
    """Yields the cells without the reading's section, which may begin or end inside a cell.

    Links to other lessons now lead to those assignments' folders.
    """
    reading = False
    for cell in cells:
        if cell.cell_type == "markdown":
            kept = []
            for part in re.split(r"(?m)^(?=## )", cell.source):
                if part.startswith("## "):
                    reading = part.startswith(READING)
                if not reading and "sparsegrad_lab.reference" not in part:
                    kept.append(re.sub(r"\]\((\w+)\.ipynb\)", r"](../\1/\1.ipynb)", part))
            cell.source = "".join(kept).strip()
        elif reading:
            continue
        if cell.source:
            yield cell


def _exercise(head: str, name: str, start: str) -> Iterator[NotebookNode]:
    """Yields the cell for the answer, and then the cell of tests.

    `head` is the signature with its docstring, and `start` is the body that the lesson gives.
    """
    body = "\n".join(exercises.solution(name).data.splitlines()[2:-1])
    answer = f"{head}    ### BEGIN SOLUTION\n{body}\n    ### END SOLUTION"
    if start.strip() != "raise NotImplementedError":
        answer += f"\n    # To start from the code below, delete the line above.\n{start}"
    yield _marked(answer, name, solution=True)
    points = CHALLENGE_POINTS if name == "challenge" else POINTS
    source = TESTS.format(name=name, points=points, seeds=HIDDEN_SEEDS)
    tests = _marked(source, f"{name}_tests", grade=True, locked=True, points=points)
    tests.metadata.tags = ["raises-exception"]  # Run All goes on past an exercise that is not done
    yield tests


def _marked(source: str, name: str, **kind: int) -> NotebookNode:
    plain = dict.fromkeys(["grade", "locked", "solution", "task"], False)
    nbgrader = {"schema_version": 3, "grade_id": name} | plain | kind
    return new_code_cell(source, id=name, metadata={"nbgrader": nbgrader})
