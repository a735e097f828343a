"""nbval compares nothing in a notebook that has no outputs, so make sure that these have them."""

import pkgutil
import re
from importlib import import_module
from itertools import pairwise
from pathlib import Path

import nbformat
import pytest

from sparsegrad_lab import labs, reference

LESSONS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))


@pytest.mark.parametrize("path", LESSONS, ids=lambda path: path.stem)
def test_a_lesson_is_stored_as_run_from_the_top(path):
    notebook = nbformat.read(path, 4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    outputs = [output for cell in code for output in cell.outputs]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not any(output.get("name") == "stderr" or "ename" in output for output in outputs)
    assert not any("NBVAL" in cell.source or cell.metadata.get("tags") for cell in code)
    assert "widgets" not in notebook.metadata
    for link in re.findall(r"\]\((\w+\.(?:ipynb|md))\)", path.read_text(encoding="utf-8")):
        assert path.with_name(link).exists()


def test_every_lab_has_a_lesson_and_every_lesson_is_on_the_map():
    texts = [path.read_text(encoding="utf-8") for path in LESSONS]
    assert [lab for lab in labs.ALL if not any(f"{lab.__name__}(" in text for text in texts)] == []
    assert [path.name for path in LESSONS[1:] if path.name not in texts[0]] == []


def test_each_reading_is_shown_after_its_lesson_s_exercises():
    shown = {}
    for path in LESSONS:
        cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
        for index, cell in enumerate(cells):
            for output in cell.outputs:
                shown[output.get("data", {}).get("text/markdown")] = cells[index:]
    for module in pkgutil.iter_modules(reference.__path__):
        source = labs.show_source(import_module(f"{reference.__name__}.{module.name}")).data
        assert source in shown, f"run `make notebooks`: no lesson shows {module.name} as it is now"
        assert not any("check(" in cell.source for cell in shown[source])


def test_the_course_has_one_order_and_each_lesson_links_to_the_glossary_and_the_next():
    def listed(path):
        return re.findall(
            r"\| \[\d\d [^]]*\]\((?:notebooks/)?(\w+\.ipynb)\)", path.read_text("utf-8")
        )

    order = listed(LESSONS[0])
    assert listed(LESSONS[0].parents[1] / "README.md") == [LESSONS[0].name, *order]
    assert all("(glossary.md)" in path.read_text("utf-8") for path in LESSONS)
    for name, following in pairwise(order):
        ending = LESSONS[0].with_name(name).read_text("utf-8").rpartition("## Next")[2]
        assert f"({following})" in ending
