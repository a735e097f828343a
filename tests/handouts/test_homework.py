"""A class through real nbgrader: from the launcher's folder to the exported marks."""

import csv
import html
import json
import multiprocessing
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_markdown_cell, new_notebook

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

CHALLENGE = "09_your_model"
# `python -m nbgrader`, in a fork of a process that has imported it. The import takes far longer
# than most commands do.
COMMAND = """
import os, runpy, sys

os.dup2(os.open(log, os.O_WRONLY), 2)
os.chdir(folder)
os.environ["JUPYTER_DATA_DIR"] = data
sys.argv[1:] = arguments
runpy.run_module("nbgrader", run_name="__main__", alter_sys=True)
"""


@pytest.fixture(scope="module")
def course(tmp_path_factory, unavailable):
    if find_spec("nbgrader") is None:
        unavailable("needs the homework extra")
    folder = tmp_path_factory.mktemp("class") / "my course"
    cli.main(["--homework", "--copy-only", str(folder)])
    nbgrader(folder, "db", "student", "list")
    shutil.copy(folder / "gradebook.db", folder.parent / "empty.db")
    nbgrader(folder, "generate_assignment", "*")
    return folder


@pytest.fixture
def new_course(course, tmp_path):
    """A folder with only an empty gradebook, which nbgrader takes seconds to make."""
    (folder := tmp_path / "course").mkdir()
    shutil.copy(course.parent / "empty.db", folder / "gradebook.db")
    return folder


def nbgrader(course, *arguments, cwd=None, status=0):
    """With `cwd`, as a student, who has the course's name and the exchange but not its settings."""
    exchange = ["--course=sparsegrad", f"--Exchange.root={course / 'exchange'}"] if cwd else []
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(["nbgrader.apps", "sparsegrad_lab.handouts.marking"])
    with tempfile.NamedTemporaryFile() as file:
        names = {
            "log": file.name,
            "folder": cwd or course,
            "data": str(course.parent / "jupyter"),
            "arguments": [*arguments, *exchange],
        }
        process = forks.Process(target=exec, args=(COMMAND, names))
        process.start()
        process.join()
        log = file.read().decode(errors="replace")
    assert process.exitcode == status, log
    return "\n".join(line for line in log.splitlines() if " | INFO]" not in line)


def marks(course):
    nbgrader(course, "export")
    with (course / "grades.csv").open(newline="") as file:
        return {
            (row["student_id"], row["assignment"]): (
                float(row["score"]) if row["score"] else None,
                float(row["max_score"]),
            )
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
    settings = (config := course / "nbgrader_config.py").read_text("utf-8")
    sooner = "lambda cell: seconds_for(cell) // (15 if cell.id == 'sampled_tests' else 1)"
    config.write_text(f"{settings}c.Execute.timeout_func = {sooner}\n", "utf-8")
    nbgrader(course, "autograde", SET, "--student=endless")
    config.write_text(settings, "utf-8")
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
    assert "sum_of_rows (Score: 0.0 / 5.0)" in texts["half"]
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
            (path.parent / link).exists() for link in re.findall(r"\(([^(]+\.(?:ipynb|md))\)", text)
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


def test_changed_points_are_shown_to_the_students(new_course):
    cli.main(["--homework", "--copy-only", str(new_course)])
    notebook = nbformat.read(path := new_course / "source" / SET / f"{SET}.ipynb", 4)
    next(c for c in notebook.cells if c.id == "sampled_tests").metadata.nbgrader.points = 2.5
    nbformat.write(notebook, path)
    nbgrader(new_course, "generate_assignment", SET)
    text = prose_and_code(new_course / "release")
    assert re.findall(r"(?:worth|#) ([\d.]+) points", text) == ["7.5", "2.5", "5"]


def test_the_model_answer_to_the_challenge_gets_full_marks(course):
    source = nbformat.read(course / "source" / CHALLENGE / f"{CHALLENGE}.ipynb", 4)
    hand_in(course, "model", CHALLENGE, source)
    nbgrader(course, "autograde", CHALLENGE)
    assert marks(course)["model", CHALLENGE] == (10, 10)


def test_the_model_answers_pass_every_other_assignment_and_no_lab_is_run(course):
    """The cells that marking would run, in its order, but without a kernel for each assignment."""
    marking = import_module("sparsegrad_lab.handouts.marking")  # which needs nbgrader
    paths = [path for path in course.glob("source/[0-9]*/*.ipynb") if path.stem != CHALLENGE]
    assert len(paths) == 12
    for path in paths:
        source = nbformat.read(path, 4).cells
        released = nbformat.read(course / "release" / path.stem / path.name, 4).cells
        handed_in = [
            old if old.id.endswith("_tests") else new
            for old, new in zip(released, source, strict=True)
        ]
        cells, missing = marking.mended(handed_in, released)
        marked = {cell.id: cell for cell in source if "nbgrader" in cell.metadata}
        order, names = marking.running_order(cells), {}
        assert ([*{cell.id: cell for cell in order}], missing) == (["imports", *marked], [])
        for cell in order:
            exec(marked.get(cell.id, cell).source, names)  # a test raises unless its answer passes
        assert sum(cell.metadata.nbgrader.get("points", 0) for cell in marked.values()) in (10, 15)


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


def test_a_course_of_0_2_0_is_upgraded_by_its_settings_alone(new_course):
    """The student cleared the metadata, deleted a test, retyped an answer and renamed the file."""
    with zipfile.ZipFile(Path(__file__).parents[1] / "releases/0.2.0/homework.zip") as archive:
        archive.extractall(new_course)
    nbgrader(new_course, "generate_assignment", SET)
    notebook = answered(new_course / "release" / SET / f"{SET}.ipynb", RIGHT)
    hand_in(new_course, "before", SET, notebook)
    nbgrader(new_course, "autograde", SET)

    (new_course / "nbgrader_config.py").unlink()
    cli.main(["--homework", "--copy-only", str(new_course)])
    cells = {cell.id: cell for cell in notebook.cells}
    del cells["sampled_tests"]
    cells["retyped"] = cells.pop("sum_of_rows")
    (folder := new_course / "submitted/after" / SET).mkdir(parents=True)
    (folder / "Copy of 03.ipynb").write_bytes(saved(bare(cells.values()), "utf-8-sig"))
    nbgrader(new_course, "autograde", SET)
    found = marks(new_course)
    assert [found[student, SET] for student in ("before", "after")] == [(10, 10)] * 2
    marked = nbformat.read(new_course / "autograded/after" / SET / f"{SET}.ipynb", 4)
    assert sum(bool(cell.get("execution_count")) for cell in marked.cells) == 5  # and no lab


# The ways to hand in are tried on a quiz without torch, which is marked in a second or two.

AREA, VOLUME = (
    "def area(r):\n    return math.pi * r**2",
    "def volume(r, h):\n    return area(r) * h",
)
WRONG_AREA = AREA.replace("r**2", "r")
QUIZ = "quiz.ipynb"


def quiz():
    def marked(name, source, **kind):
        kinds = dict.fromkeys(["grade", "locked", "solution", "task"], False) | kind
        metadata = {"nbgrader": {"schema_version": 3, "grade_id": name} | kinds}
        return new_code_cell(source, id=name, metadata=metadata)

    def exercise(answer, name, call, value, points):
        stub = answer.replace("\n", "\n    ### BEGIN SOLUTION\n") + "\n    ### END SOLUTION"
        hidden = f"### BEGIN HIDDEN TESTS\nassert round({call}) == {value}\n### END HIDDEN TESTS"
        tests = f"assert callable({name})\n{hidden}"
        yield marked(name, stub, solution=True)
        yield marked(f"{name}_tests", tests, grade=True, locked=True, points=points)

    lab = {"tags": ["skip-execution"]}
    cells = [
        new_code_cell("import math", id="imports"),
        new_code_cell("open('the lab ran', 'w').close()", id="lab", metadata=lab),
        new_code_cell("PI = 3.1416", id="example", metadata=lab),
        *exercise(AREA, "area", "area(3)", 28, 1),
        *exercise(VOLUME, "volume", "volume(2, 5)", 63, 2),
    ]
    kernel = {"name": "python3", "display_name": "Python 3"}
    return new_notebook(cells=cells, metadata={"kernelspec": kernel})


def saved(cells, encoding="utf-8"):
    notebook = {"cells": list(cells), "metadata": {}, "nbformat": 4, "nbformat_minor": 5}
    return json.dumps(notebook, ensure_ascii=False).encode(encoding)


def bare(cells):
    """With no ids and no metadata."""
    return [{k: v for k, v in cell.items() if k != "id"} | {"metadata": {}} for cell in cells]


def ways_to_hand_in(release):
    """For each student, the files and the score. None is no score."""

    def written(**sources):
        sources = {"area": AREA, "volume": VOLUME} | sources
        cells = [c | {"source": sources.get(c.id, c.source)} for c in release]
        return [cell for cell in cells if cell["source"] is not None]

    def code(*sources):
        return [*map(new_code_cell, sources)]

    right, wrong = written(), written(area=WRONG_AREA)
    imports, lab, _, area, _, volume, _ = right
    colab = written(imports="from google.colab import drive\nimport math", lab=lab["source"] + " #")
    colab = [c | {"metadata": {"id": old["id"]}} for c, old in zip(bare(colab), colab, strict=True)]
    as_text = new_markdown_cell(AREA, id="area", metadata=area["metadata"])
    notebooks = {
        "cleared": (bare(right), 3),
        "cleared and wrong": (bare(wrong), 0),
        "on colab": (colab, 3),
        "no tests": (written(area_tests=None, volume_tests=None), 3),
        "no imports": (written(imports=None), 3),
        "reversed": (right[::-1], 3),
        "retyped above": ([*code(AREA), *written(area=release[3].source)], 3),
        "retyped below": ([*release, *code(VOLUME, AREA)], 3),
        "a wrong copy below": ([*right, area | {"source": WRONG_AREA}], 3),
        "a right copy below": ([*wrong, area], 3),
        "in a copy of a lab": ([*release, lab | {"source": f"{AREA}\n{VOLUME}"}], 3),
        "in the test": (written(area=release[3].source, area_tests=AREA), 3),
        "turned into text": ([imports, as_text, volume], 3),
        "uses an example": (written(area=f"%time 1\n{AREA.replace('math.pi', 'PI')}"), 3),
        "weakened tests": (written(area=WRONG_AREA, area_tests="pass", volume_tests="pass"), 0),
        "untouched": (release, 0),
        "deleted an answer": (written(volume=None), 1),
        "needs a package": (written(volume=f"import not_installed\n{VOLUME}"), 1),
        "ends the kernel": (written(area=f"import os\nos._exit(1)\n{AREA}"), None),
        "another notebook": (code("print(1)"), None),
    }
    return {name: ({QUIZ: saved(cells)}, score) for name, (cells, score) in notebooks.items()} | {
        "byte-order mark": ({QUIZ: saved(right, "utf-8-sig")}, 3),
        "renamed": (
            {"mine.ipynb": saved(right), "notes.ipynb": saved(code("1")), "a.pdf": b"%"},
            3,
        ),
        "saved as text": ({"unzipped/quiz.ipynb.txt": saved(right, "utf-16")}, 3),
        "worked in a copy": ({QUIZ: saved(release), "quiz-Copy1.ipynb": saved(right)}, 3),
        "kept a draft": ({QUIZ: saved(right), "draft.ipynb": saved(wrong)}, 3),
        "two versions": ({"a.ipynb": saved(right), "b.ipynb": saved(wrong)}, None),
        "cut short": ({QUIZ: saved(right)[:-50]}, None),
        "only a pdf": ({"quiz.pdf": b"%PDF-\xff"}, None),
    }


def test_right_answers_score_however_they_are_handed_in_and_the_rest_is_told(new_course):
    cli.main(["--homework", "--copy-only", str(new_course)])
    (new_course / "source/quiz").mkdir()
    nbformat.write(quiz(), new_course / "source/quiz" / QUIZ)
    nbgrader(new_course, "generate_assignment", "quiz")
    students = ways_to_hand_in(nbformat.read(new_course / "release/quiz" / QUIZ, 4).cells)
    files = {
        new_course / "submitted" / student / "quiz" / name: content
        for student, (contents, _) in students.items()
        for name, content in contents.items()
    }
    for path, content in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)

    warnings = nbgrader(new_course, "autograde", "quiz", status=1)
    found = {student: score for (student, _), (score, _) in marks(new_course).items()}
    assert found == {student: score for student, (_, score) in students.items()}
    for student in (student for student, score in found.items() if score is None):
        assert f"for student '{student}'" in warnings
    assert re.search("deleted an answer.* has no answer to volume", warnings)
    assert "needs a package gets no points for volume_tests" in warnings
    assert re.search(r"kept a draft.*draft\.ipynb", warnings)
    assert not list(new_course.rglob("the lab ran"))
    assert {path: path.read_bytes() for path in files} == files
    nbgrader(new_course, "generate_feedback", "quiz", "--student=renamed")
    assert (new_course / "feedback/renamed/quiz/quiz.html").exists()


def test_laying_out_again_keeps_the_instructor_s_changes(tmp_path, capsys):
    cli.main(["--homework", "--copy-only", str(tmp_path)])
    edited, deleted = tmp_path / "nbgrader_config.py", tmp_path / "source" / SET / f"{SET}.ipynb"
    before = deleted.read_bytes()
    edited.write_text("# mine")
    deleted.unlink()
    cli.main([str(tmp_path), "--copy-only", "--homework"])
    assert (edited.read_text(), deleted.read_bytes()) == ("# mine", before)
    assert re.findall(r"Kept your (\S+)\.", capsys.readouterr().out) == [edited.name]
