"""Marking for notebooks as students hand them in. A course's nbgrader_config.py names the classes.

nbgrader finds a notebook by its name, and the answers and tests by their cells' metadata. Students
rename files, and editors lose metadata, so this module goes by what the cells say instead.

1. `Reader` finds the student's notebook, and `mended` gives it the released notebook's tests again.
2. `Runner` runs it in the `running_order`, which tries each test on every version of its answer.
3. `Export` writes the marks, and leaves the score empty for work that could not be marked.

`Points` and `Feedback` tell the students what each exercise is worth, and what it got.

The released notebook is the one that the students were given. A stub is its cell for an answer.
"""

import csv
import re
import symtable
from functools import cache
from pathlib import Path
from typing import Any

import nbformat
from IPython.core.inputtransformer2 import TransformerManager
from nbconvert.exporters import HTMLExporter, NotebookExporter
from nbconvert.preprocessors import Preprocessor
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell, new_markdown_cell, upgrade
from nbgrader.api import Gradebook
from nbgrader.converters import Autograde
from nbgrader.coursedir import CourseDirectory
from nbgrader.plugins import CsvExportPlugin
from nbgrader.preprocessors import Execute, NbGraderPreprocessor
from nbgrader.utils import is_grade, is_solution

from sparsegrad_lab.handouts.lessons import SKIPPED

Cells = list[NotebookNode]
# After one of these errors, the answer may be right all the same.
NOT_JUDGED = re.compile(r"NameError|ModuleNotFoundError|FileNotFoundError|CellTimeoutError")


@cache
def _names(code: str) -> tuple[set[str], set[str]]:
    """Returns the global names that the code defines, and those that it or its functions read."""
    try:
        tables = [symtable.symtable(TransformerManager().transform_cell(code), "cell", "exec")]
    except (SyntaxError, ValueError):
        return set(), set()
    for table in tables:
        tables += table.get_children()
    used = (symbol for table in tables for symbol in table.get_symbols() if symbol.is_referenced())
    defined = {symbol.get_name() for symbol in tables[0].get_symbols() if symbol.is_local()}
    return defined, {symbol.get_name() for symbol in used if symbol.is_global()}


def _defines(cell: NotebookNode) -> set[str]:
    return _names(cell.source)[0] if cell.cell_type == "code" else set()


def _is_skipped(cell: NotebookNode) -> bool:
    return SKIPPED in cell.metadata.get("tags", [])


def _is_test(cell: NotebookNode) -> bool:
    return is_grade(cell) and not is_solution(cell)


def _same_text(cell: NotebookNode, given: NotebookNode) -> bool:
    return bool(cell.source.split() == given.source.split())


def _same_id(cell: NotebookNode, given: NotebookNode) -> bool:
    """Returns whether a cell has the id of a released one. Colab keeps ids in the metadata."""
    theirs, ours = (each.metadata.get("nbgrader", {}).get("grade_id") for each in (cell, given))
    return given.id in (cell.get("id"), cell.metadata.get("id")) or bool(ours and theirs == ours)


def _versions(stub: NotebookNode, cells: Cells) -> list[int]:
    """Returns the places of the cells that define what the stub defines.

    If there are none, the stub's own cell counts. Those that the student changed come first.
    """
    own = [i for i, cell in enumerate(cells) if _same_id(cell, stub)]
    defining = [i for i, cell in enumerate(cells) if _defines(cell) & _defines(stub)]
    return sorted(defining or own, key=lambda i: (_same_text(cells[i], stub), i not in own))


def _answers(cells: Cells, released: Cells) -> tuple[str, ...] | None:
    """Returns what the student wrote, or None if the notebook has none of the exercises."""
    found = [(cells[i], s) for s in released if is_solution(s) for i in _versions(s, cells)]
    return tuple(c.source for c, stub in found if not _same_text(c, stub)) if found else None


def mended(theirs: Cells, released: Cells) -> tuple[Cells, list[str]]:
    """Returns the student's cells, and the ids of the answers that were not found in them.

    The cells get the released metadata again. A cell that marking needs is put back if it is gone.
    """
    cells = [
        (new_code_cell if c.cell_type == "code" else new_markdown_cell)(c.source) for c in theirs
    ]
    labs = [given for given in released if _is_skipped(given)]
    for cell, old in zip(cells, theirs, strict=True):
        if _is_skipped(old) or any(_same_id(old, lab) or _same_text(old, lab) for lab in labs):
            cell.metadata.tags = [SKIPPED]
        elif cell.cell_type == "markdown" and "attachments" in old:
            cell.attachments = old.attachments

    theirs, after, missing = list(theirs), 0, []
    for given in released:
        if is_solution(given):
            places = _versions(given, theirs)
            for i in places:  # an answer may have been written into a copy of a lab's cell
                cells[i].metadata.tags = [SKIPPED] * _same_text(cells[i], given)
        elif "nbgrader" in given.metadata or (given.cell_type == "code" and not _is_skipped(given)):
            places = [i for i, cell in enumerate(theirs) if _same_text(cell, given)]
        else:
            continue
        if not (places := [i for i in places if "nbgrader" not in cells[i].metadata]):
            missing += [given.metadata.nbgrader.grade_id] if is_solution(given) else []
            places = [after]
            theirs.insert(after, given)
            cells.insert(after, given)
        cells[places[0]].update(id=given.id, metadata=given.metadata)
        after = places[0] + 1
    return cells, missing


class Reader(NotebookExporter):
    """The exporter with which nbgrader's autograder reads and processes every notebook."""

    parent: Autograde

    def __init__(self, **options: object) -> None:
        super().__init__(**options)
        self.course = course = self.parent.coursedir
        step = course.submitted_directory
        for released in _folders(course, course.release_directory, ".", course.assignment_id):
            # Ask for the one released name in every folder, whatever the files there are called.
            if len(names := [path.name for path in released.glob("*.ipynb")]) == 1:
                for folder in _folders(course, step, course.student_id, released.name):
                    self.parent.assignments[str(folder)] = [str(folder / names[0])]

    def register_preprocessor(self, preprocessor: object, enabled: bool = False) -> Preprocessor:
        chosen = Runner if preprocessor is Execute else preprocessor
        return super().register_preprocessor(chosen, enabled)

    def from_filename(self, filename: str, resources: Any = None, **options: object) -> Any:
        path = Path(filename)
        if str(path.parent) not in self.parent.assignments:  # the mended copy, which is run
            return super().from_filename(filename, resources, **options)
        step, assignment = self.course.release_directory, resources["nbgrader"]["assignment"]
        released = Path(self.course.format_path(step, ".", assignment), path.name)
        notebook = upgrade(nbformat.read(released, 4))  # so that every cell has an id
        notebook.cells, missing = mended(self._handed_in(path, notebook.cells), notebook.cells)
        if missing:
            self.log.warning("%s has no answer to %s.", path.parent, " or ".join(missing))
        return self.from_notebook_node(notebook, resources, **options)

    def _handed_in(self, path: Path, released: Cells) -> Cells:
        """Returns the cells of the file at `path`, or of the one other file there with answers."""
        found: dict[tuple[str, ...], tuple[Path, Cells]] = {}
        for file in [path, *sorted(set(path.parent.rglob("[!.]*")) - {path})]:
            if file.is_file() and ".ipynb_checkpoints" not in file.parts:
                try:
                    cells = nbformat.reads(file.read_bytes(), 4).cells
                    if (answers := _answers(cells, released)) is not None:
                        found.setdefault(answers, (file, cells))
                except Exception as error:  # nbformat has no one kind of error for a bad file
                    if ".ipynb" in file.name:
                        self.log.warning("%s cannot be read as a notebook: %.100s", file, error)
                        found.setdefault((), (file, []))
        written = [each for answers, each in found.items() if answers] or [*found.values()]
        if not written or not written[0][1]:
            raise ValueError(f"{path.parent} has no notebook with the exercises of {path.name}.")
        (file, cells), *others = written
        names = ", ".join(str(each.relative_to(path.parent)) for each, _ in written)
        if others and file != path:
            raise ValueError(f"{names} differ in their answers. Rename one of them to {path}.")
        if others or file != path:
            self.log.warning("Marking %s. The files with answers are: %s.", file, names)
        return list(cells)


def _needed(cells: Cells, test: int) -> set[int]:
    """Returns the places of the cells that the test at this place depends on.

    A skipped cell counts only if no other defines the name.
    """
    places = [test]
    for place in places:
        for name in _names(cells[place].source)[1]:
            defining = [i for i, cell in enumerate(cells) if name in _defines(cell)]
            running = [i for i in defining if not _is_skipped(cells[i])]
            places += set(running or defining) - set(places)
    return {i for i in places if not is_grade(cells[i])}


def running_order(cells: Cells) -> Cells:
    """Returns the cells to run, and takes the tag `SKIPPED` off those that a test depends on.

    A test comes where it stands, and also after each cell that it depends on. So the order of the
    cells does not matter, and neither does a second attempt at an answer.
    """
    answers = set().union(*map(_defines, filter(is_solution, cells)))
    needs = {i: _needed(cells, i) for i, cell in enumerate(cells) if _is_test(cell)}
    for i in set().union(*needs.values()):
        cells[i].metadata.pop("tags", None)

    order: list[int] = []
    defined: set[str] = set()
    for i in sorted(range(len(cells)), key=lambda i: cells[i].id != "imports"):
        if cells[i].cell_type != "code" or _is_skipped(cells[i]) or order[-1:] == [i]:
            continue
        order.append(i)
        defined |= _defines(cells[i])
        for test, needed in needs.items():
            tested = answers & _names(cells[test].source)[1]
            if i in needed and tested and tested <= defined:
                order.append(test)
    return [cells[i] for i in order]


class Runner(Execute):
    """Runs a notebook's cells in their `running_order`, and each test only until it has passed."""

    def preprocess(self, nb: NotebookNode, resources: dict) -> tuple[NotebookNode, dict]:
        cells, nb.cells = nb.cells, running_order(nb.cells)
        super().preprocess(nb, resources)
        nb.cells = cells
        for test in filter(_is_test, cells):
            if cause := NOT_JUDGED.search(_errors(test)):
                message = "%s gets no points for %s because of a %s. Read that answer yourself."
                student = resources["nbgrader"]["student"]
                self.log.warning(message, student, test.metadata.nbgrader.grade_id, cause[0])
        return nb, resources

    def preprocess_cell(self, cell: NotebookNode, resources: dict, index: int) -> tuple:
        if cell.execution_count and not _errors(cell):
            return cell, resources
        return super().preprocess_cell(cell, resources, index)


def _errors(cell: NotebookNode) -> str:
    outputs = cell.get("outputs", [])
    return "".join(f"{o.ename}: {o.evalue}" for o in outputs if o.output_type == "error")


def _folders(course: CourseDirectory, step: str, student: str, assignment: str) -> list[Path]:
    """Returns the folders of one of nbgrader's steps. The last two arguments may be patterns."""
    pattern = Path(course.format_path(step, student, assignment)).relative_to(course.root)
    return sorted(filter(Path.is_dir, Path(course.root).glob(str(pattern))))


class Points(NbGraderPreprocessor):
    """Writes the points that the instructor has set into the text that the students see."""

    def preprocess(self, nb: NotebookNode, resources: dict) -> tuple[NotebookNode, dict]:
        points = [cell.metadata.nbgrader.points if is_grade(cell) else 0 for cell in nb.cells]
        for cell, own in zip(nb.cells, points, strict=True):
            worth = f"{own if is_grade(cell) else sum(points):g}"
            before = r"\)  # " if is_grade(cell) else "homework, worth "
            cell.source = re.sub(rf"(?<={before})[\d.]+(?= points)", worth, cell.source)
        return nb, resources


class Feedback(HTMLExporter):
    """Writes nbgrader's page of feedback, with each exercise's name beside its score."""

    def from_notebook_node(self, nb: NotebookNode, resources: Any = None, **options: Any) -> Any:
        page, resources = super().from_notebook_node(nb, resources, **options)
        return re.sub(r'(href="#([\w-]+?)(?:_tests)?">)Test cell', r"\1\2", page), resources


class Export(CsvExportPlugin):
    """Writes nbgrader's grades.csv, in which work that is not marked has no score, and not 0."""

    def export(self, gradebook: Gradebook) -> None:
        course, unmarked = self.parent.coursedir, set()
        for name in [assignment.name for assignment in gradebook.assignments]:
            pattern = course.format_path(course.submitted_directory, "(.*)", re.escape(name), True)
            for folder in _folders(course, course.submitted_directory, "*", name):
                (student,) = re.findall(pattern, str(folder))
                marked = Path(course.format_path(course.autograded_directory, student, name))
                if not marked.exists():
                    gradebook.update_or_create_student(student)  # or they would have no row
                    unmarked.add((name, student))
        super().export(gradebook)
        with open(self.to or "grades.csv", "r+", newline="") as file:
            rows = list(csv.reader(file))
            for row in rows:
                name, student = row[0], row[3]
                if (name, student) in unmarked:
                    self.log.warning("%s's %s is not marked, so it has no score.", student, name)
                    row[-4:-1] = "", "", ""  # the raw score, the penalty and the score
            file.seek(0)
            csv.writer(file, lineterminator="\n").writerows(rows)
            file.truncate()
