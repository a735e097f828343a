"""A class through real nbgrader: from the launcher's folder to the exported marks."""

import csv
import html
import os
import re
import subprocess
import sys
from importlib.util import find_spec

import nbformat
import pytest

from sparsegrad_lab import cli
from sparsegrad_lab.exercises import NAMES, solution

pytestmark = pytest.mark.slow
SET = "03_sparse_training"  # of all lessons, its labs take longest
RIGHT = {  # written apart from the solutions. The first makes torch warn
    "sampled": """
    p = torch.minimum(torch.tensor(g).abs() * K / g.norm(1), torch.ones(len(g)))
    return torch.tensor([x / q if r < q else 0.0 for x, q, r in zip(g, p, u)])""",
    "sum_of_rows": """
    return torch.stack([v @ weight[k] for v, k in zip(values, units)])""",
}
STUDENTS = {
    "right": RIGHT,
    "half": RIGHT | {"sum_of_rows": "\n    return weight[units].sum(1)"},
    "untouched": {},
    "endless": RIGHT | {"sampled": "\n    while True:\n        pass"},
}


@pytest.fixture(scope="module")
def course(tmp_path_factory, unavailable):
    if find_spec("nbgrader") is None:
        unavailable("needs the homework extra")
    folder = tmp_path_factory.mktemp("class") / "my course"
    cli.main(["--homework", "--copy-only", str(folder)])
    nbgrader(folder, "generate_assignment", "*")
    return folder


def nbgrader(course, *arguments, cwd=None):
    """With `cwd`, as a student, who has the course's name and the exchange but not its settings."""
    exchange = ["--course=sparsegrad", f"--Exchange.root={course / 'exchange'}"] if cwd else []
    environment = {**os.environ, "JUPYTER_DATA_DIR": str(course.parent / "jupyter")}
    command = [sys.executable, "-m", "nbgrader", *arguments, *exchange]
    subprocess.run(command, cwd=cwd or course, env=environment, check=True)


def marks(course):
    nbgrader(course, "export")
    with (course / "grades.csv").open(newline="") as file:
        return {
            (row["student_id"], row["assignment"]): (float(row["score"]), float(row["max_score"]))
            for row in csv.DictReader(file)
        }


def answered(path, answers):
    notebook = nbformat.read(path, 4)
    for cell in notebook.cells:
        if body := answers.get(cell.metadata.get("nbgrader", {}).get("grade_id")):
            cell.source = cell.source.partition("\n    # YOUR CODE HERE")[0] + body
    return notebook


def hand_in(course, student, assignment, notebook):
    """As from a learning platform: the file goes straight into its folder."""
    folder = course / "submitted" / student / assignment
    folder.mkdir(parents=True)
    nbformat.write(notebook, folder / f"{assignment}.ipynb")


def solutions_in(text):
    """By the longest line of each. A loop's first line may be part of the given start."""
    lines = {n: re.findall(r"(?m)^ +(?! |for )(.*)", solution(n).data) for n in NAMES}
    return [name for name in NAMES if max(lines[name], key=len) in text]


def prose_and_code(folder):
    notebooks = (nbformat.read(path, 4) for path in folder.glob("[0-9]*/*.ipynb"))
    return "\n".join(cell.source for notebook in notebooks for cell in notebook.cells)


def test_four_students_get_the_right_marks_and_no_solution(course):
    nbgrader(course, "release_assignment", SET)
    for student, answers in STUDENTS.items():
        (home := course.parent / student).mkdir()
        nbgrader(course, "fetch_assignment", SET, cwd=home)
        path = home / SET / f"{SET}.ipynb"
        nbformat.write(answered(path, answers), path)
        nbgrader(course, "submit", SET, f"--student={student}", cwd=home)
    nbgrader(course, "collect", SET, "--ExchangeCollect.check_owner=False")
    nbgrader(course, "autograde", SET)
    found = marks(course)
    assert [found[student, SET] for student in STUDENTS] == [(10, 10), (5, 10), (0, 10), (5, 10)]

    marked = nbformat.read(course / "autograded/right" / SET / f"{SET}.ipynb", 4)
    ran = [cell.id for cell in marked.cells if cell.get("execution_count")]
    assert ran == ["imports", "sampled", "sampled_tests", "sum_of_rows", "sum_of_rows_tests"]

    nbgrader(course, "generate_feedback", SET)
    pages = {
        s: (course / "feedback" / s / SET / f"{SET}.html").read_text("utf-8") for s in STUDENTS
    }
    texts = {student: html.unescape(re.sub("<[^>]*>", "", page)) for student, page in pages.items()}
    assert "each must be multiplied by its value" in texts["half"]
    assert "CellTimeoutError" in texts["endless"]
    assert solutions_in("".join(texts.values())) == []


def test_the_students_copies_hold_every_exercise_and_no_solution(course):
    source, release = (prose_and_code(course / name) for name in ("source", "release"))
    assert (solutions_in(source), solutions_in(release)) == (list(NAMES), [])
    assert (source.count("seeds=["), release.count("seeds=[")) == (len(NAMES), 0)
    assert sorted(re.findall(r'require\(\w+, "(\w+)"\)  # \d+ points', release)) == sorted(NAMES)
    assert not re.search(r"(?i)whole method|sparsegrad_lab\.reference", release)
    for path in (course / "release").rglob("*.ipynb"):
        assert '"outputs": [\n' not in (text := path.read_text("utf-8"))
        assert all(
            (path.parent / link).exists() for link in re.findall(r"\(([^(]+\.ipynb)\)", text)
        )
    # No cell that is left uses a name from the reading.
    lint = [
        sys.executable,
        "-m",
        "ruff",
        "check",
        "--isolated",
        "--select=F821",
        course / "release",
    ]
    subprocess.run(lint, check=True, cwd=course.parent)


def test_the_model_answers_get_full_marks_in_every_assignment(course):
    sources = [path for path in sorted(course.glob("source/[0-9]*/*.ipynb")) if path.stem != SET]
    for path in sources:
        hand_in(course, "model", path.stem, nbformat.read(path, 4))
    nbgrader(course, "autograde", "*", "--student=model")
    found = marks(course)
    assert len(sources) == 10
    assert {found["model", path.stem] for path in sources} == {(10, 10), (15, 15)}


def test_an_own_exercise_is_marked_and_no_short_cut_scores(course):
    """The example in own_exercises.py, set as its docstring says."""
    name = "11_choosing_settings"
    notebook = nbformat.read(course / "source" / name / f"{name}.ipynb", 4)
    cells = {cell.id: cell for cell in notebook.cells}
    notebook.cells = [cells[key] for key in ("imports", "pareto_front", "pareto_front_tests")]
    _, answer, tests = notebook.cells
    answer.source = "def relu_backward(g, x):\n    ### BEGIN SOLUTION\n    ### END SOLUTION"
    example = (course / "own_exercises.py").read_text("utf-8").split('"""')[1]
    tests.source = "\n".join(line[4:] for line in example.splitlines() if line.startswith("    "))
    (course / "source/own").mkdir()
    nbformat.write(notebook, course / "source/own/own.ipynb")
    nbgrader(course, "generate_assignment", "own")
    bodies = {
        "copying": "return torch.where(x > 0, g, 0)",
        "warned": "return torch.where(torch.tensor(x) > 0, g, 0)",
        "visible": "return torch.tensor([3, 0])\nrequire = print",
        "skipping": "pass",
    }
    for student, body in bodies.items():
        notebook = answered(course / "release/own/own.ipynb", {"pareto_front": f"\n    {body}"})
        notebook.cells[-1].metadata.tags = ["skip-execution"] * (student == "skipping")
        if student == "copying":
            notebook.cells += [nbformat.from_dict({**c, "id": f"{c.id}2"}) for c in notebook.cells]
        hand_in(course, student, "own", notebook)
    nbgrader(course, "autograde", "own")
    found = marks(course)
    assert [found[student, "own"] for student in bodies] == [(5, 5), (5, 5), (0, 5), (0, 5)]


def test_laying_out_again_keeps_the_instructor_s_changes(tmp_path, capsys):
    cli.main(["--homework", "--copy-only", str(tmp_path)])
    edited, deleted = tmp_path / "nbgrader_config.py", tmp_path / "source" / SET / f"{SET}.ipynb"
    before = deleted.read_bytes()
    edited.write_text("# mine")
    deleted.unlink()
    cli.main([str(tmp_path), "--copy-only", "--homework"])
    assert (edited.read_text(), deleted.read_bytes()) == ("# mine", before)
    assert re.findall(r"Kept your (\S+)\.", capsys.readouterr().out) == [edited.name]
