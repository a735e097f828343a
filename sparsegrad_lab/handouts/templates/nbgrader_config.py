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


# These accept notebooks as students hand them in, and give no score to what could not be marked.
c.Autograde.exporter_class = "sparsegrad_lab.handouts.marking.Reader"
c.ExportApp.plugin_class = "sparsegrad_lab.handouts.marking.Export"
c.Execute.timeout_func = seconds_for
c.IgnorePattern.enabled, c.IgnorePattern.pattern = True, "^"  # a warning costs no points

# These show the students the points that you have set, and each exercise's name in their feedback.
c.GenerateAssignment.preprocessors.prepend(["sparsegrad_lab.handouts.marking.Points"])
c.GenerateFeedback.exporter_class = "sparsegrad_lab.handouts.marking.Feedback"
