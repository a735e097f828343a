"""nbgrader's settings for this course. Run its commands in this folder."""

import os
import sysconfig
from pathlib import Path

c = get_config()  # noqa: F821 (nbgrader supplies it)
here = Path(__file__).resolve().parent

c.CourseDirectory.course_id = "sparsegrad"
c.CourseDirectory.root = str(here)
c.Exchange.root = str(here / "exchange")  # on a hub, give a folder that everyone can write to

# Hidden tests import own_exercises.py, which the students never get. nbgrader calls `alembic`,
# which is not on the path unless the environment is activated.
for variable, folder in {"PYTHONPATH": str(here), "PATH": sysconfig.get_path("scripts")}.items():
    os.environ[variable] = os.pathsep.join(filter(None, [folder, os.environ.get(variable)]))


def seconds_for(cell):
    """An endless loop costs this long. The challenge trains, and may have to compile kernels."""
    name = cell.metadata.get("nbgrader", {}).get("grade_id", cell.get("id"))
    return 300 if name in ("imports", "challenge_tests") else 30


def mend(notebook, resources):
    """Undo two things that a student can do to an answer's or a test's cell."""
    for cell in notebook.cells:
        if cell.metadata.get("nbgrader"):
            cell.metadata.pop("tags", None)  # a test with the labs' tag would score without running
        else:
            cell.metadata.pop("nbgrader", None)  # left empty in a copy, it stops the whole marking
    return notebook, resources


c.Autograde.sanitize_preprocessors.insert(2, mend)  # after nbgrader has looked for copies
c.Execute.timeout_func = seconds_for
c.IgnorePattern.enabled, c.IgnorePattern.pattern = True, "."  # a warning costs no points
