import inspect
import re
from operator import attrgetter
from pathlib import Path
from unittest.mock import patch

import pytest

import sparsegrad_lab as sg
from sparsegrad_lab.per_sample.rules import RULES

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), ROOT / "data" / "README.md"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
@patch.dict(RULES)  # one example registers a rule, which other tests must not find
def test_examples_run_and_links_lead_somewhere(page):
    text, names = page.read_text(encoding="utf-8"), {}
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(example, names)
    links = re.findall(r"\]\((?!http|#)([^)#\s]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []


def signature_of(item):
    """Without annotations, and with defaults that are functions or classes by their names."""
    parameters = []
    for p in inspect.signature(item).parameters.values():
        default = p.default.__name__ if callable(p.default) and p.default is not p.empty else None
        parameters.append(p.replace(annotation=p.empty, default=default or p.default))
    return str(inspect.Signature(parameters)).replace("'", "")


def test_the_reference_has_every_public_name_with_its_signature():
    rows = re.findall(
        r"^\| `([\w.]+)(\(.*?\))?` \|", (ROOT / "docs/api.md").read_text("utf-8"), re.M
    )
    assert set(sg.__all__) == {name.partition(".")[0] for name, _ in rows}
    for name, written in rows:
        if written:
            assert written.replace('"', "") == signature_of(attrgetter(name)(sg)), name


def test_no_other_page_repeats_a_signature():
    names = "|".join(name for name in [*sg.__all__, *dir(sg.models)] if name[0] != "_")
    pages = [page for page in PAGES if page.name != "api.md"]
    texts = {page.name: page.read_text(encoding="utf-8") for page in pages}
    # A signature, unlike a call, has a bare * or more than one default.
    signature = rf"`(?:{names})\((?:[^`]*\*,|(?:\w+, )+\w+=[^`]*=)[^`]*`"
    assert re.search(signature, (ROOT / "docs/api.md").read_text(encoding="utf-8"))
    assert {
        name: found for name, text in texts.items() if (found := re.findall(signature, text))
    } == {}
