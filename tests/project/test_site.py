"""The website, built from a copy of the sources and read in a browser."""

import io
import re
import shutil
import subprocess
import sys
import tarfile
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import unquote, urlsplit

import nbformat
import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
LESSONS = sorted(ROOT.glob("notebooks/*.ipynb"))


def build(folder):
    """The Makefile's own command."""
    line = re.search(r"sphinx-build (.*)", (ROOT / "Makefile").read_text("utf-8"))[1]
    command = [sys.executable, "-m", "sphinx", *line.split()]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def site(tmp_path_factory, unavailable):
    if find_spec("myst_nb") is None:
        unavailable("needs the site extra")
    sources = tmp_path_factory.mktemp("sources")
    for name in ("docs", "notebooks", "data", "examples", "benchmarks", "sparsegrad_lab"):
        shutil.copytree(ROOT / name, sources / name)
    (sources / "grades.csv").write_text("private")
    for page in [*ROOT.glob("*.md"), ROOT / "pyproject.toml", ROOT / ".gitignore"]:
        shutil.copy(page, sources)
    result = build(sources)
    assert result.returncode == 0, result.stderr
    return sources / "site/html"


@pytest.fixture
def page(site, browser):
    handler = partial(SimpleHTTPRequestHandler, directory=site)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        page = browser.new_page(base_url=f"http://127.0.0.1:{server.server_port}")
        yield page
        page.close()
        server.shutdown()


def test_every_link_and_picture_is_there_and_no_script_is_another_host_s(site):
    pages = {path: path.read_text("utf-8") for path in site.rglob("*.html")}
    assert {site / "index.html", site / "docs/homework.html"} < set(pages)
    for path, text in pages.items():
        for tag, link in re.findall(r'<(\w+) [^>]*?(?:href|src)="([^"]*)"', text):
            url = urlsplit(link)
            assert tag == "a" or not url.netloc, link
            if not url.scheme:
                target = (path.parent / unquote(url.path)).resolve() if url.path else path
                assert target.is_file(), (path.name, link)
                assert not url.fragment or f'id="{url.fragment}"' in pages[target], link


def test_a_broken_link_stops_the_build(site, tmp_path):
    shutil.copytree(ROOT / "docs/site", tmp_path / "docs/site")
    links = "[a page](no-page.md) and [a heading](README.md#no-heading)"
    (tmp_path / "README.md").write_text(f"# Title\n\n{links}\n")
    result = build(tmp_path)
    assert result.returncode != 0
    assert all(name in result.stderr for name in ("no-page.md", "no-heading"))


def test_every_page_fits_and_has_its_equations_and_its_labs(page):
    for path in [*LESSONS, *ROOT.glob("docs/*.md"), ROOT / "README.md"]:
        page.goto(path.relative_to(ROOT).with_suffix(".html").as_posix())
        if path in LESSONS:
            cells = nbformat.read(path, 4).cells
            prose = "".join(cell.source for cell in cells if cell.cell_type == "markdown")
            expect(page.locator("div.math mjx-math")).to_have_count(prose.count("$$") // 2)
            labs = sum("sg-still" in str(cell.get("outputs")) for cell in cells)
            assert page.locator("mjx-merror").count() == 0
            assert "$" not in page.locator("article").inner_text()
        for width in (375, 1280):
            page.set_viewport_size({"width": width, "height": 800})
            page.wait_for_function("document.getAnimations().length == 0")  # the sidebars slide
            assert page.evaluate("document.documentElement.scrollWidth") <= width, path.name
            if path in LESSONS:
                assert page.locator(".lab img[alt]:visible").count() == labs > 0


def test_search_finds_lessons_and_the_manual(page):
    page.goto("/")
    page.locator(".sidebar-search").fill("Griewank")
    page.keyboard.press("Enter")
    expect(page.locator("ul.search a")).to_have_text(["06 · Schedules"])
    page.goto("search.html?q=formgrader")
    expect(page.locator("ul.search a").first).to_have_text("Homework")


def test_the_install_line_and_the_copy_for_colab_have_the_address_of_the_wheel(page, site):
    page.goto("/")
    url = re.search(r"pip install (\S+)", page.locator(".from-this-site").inner_text())[1]
    assert url.startswith(page.url)
    with zipfile.ZipFile(io.BytesIO(page.request.get(url).body())) as wheel:
        assert "sparsegrad_lab/_bundled/notebooks/glossary.md" in wheel.namelist()
    page.goto(f"notebooks/{LESSONS[1].stem}.html")
    with page.expect_download() as download:
        page.get_by_role("link", name="this lesson for Colab").click()
    nbformat.validate(notebook := nbformat.read(download.value.path(), 4))
    assert f"url = {url!r}" in notebook.cells[0].source
    assert notebook.cells[1:] == nbformat.read(LESSONS[1], 4).cells
    with tarfile.open(next(site.glob("downloads/*.tar.gz"))) as source:
        names = {name.partition("/")[2] for name in source.getnames()}
    assert ("examples/distributed.py" in names, "grades.csv" in names) == (True, False)


def test_a_phone_opens_a_picture_at_full_size(page):
    page.set_viewport_size({"width": 375, "height": 700})
    page.goto(f"notebooks/{LESSONS[0].stem}.html")
    page.locator(".lab img").first.click()
    assert page.locator("dialog img").bounding_box()["width"] == 900
    assert page.locator("dialog").evaluate("box => (box.scrollLeft = 999, box.scrollLeft)") > 500
    page.get_by_role("button", name="Close").click()
    expect(page.locator("dialog")).to_have_count(0)


def test_no_lesson_s_page_points_at_what_the_site_lacks(site):
    for lesson in LESSONS:
        text = (site / "notebooks" / f"{lesson.stem}.html").read_text("utf-8")
        assert not re.search("Run All Cells|your (own )?machine|the repository", text), lesson.name
        assert not re.search(r'(?<!">)<code[^>]*><span class="pre">(docs|examples)/', text)
    assert "train_step" in (site / "notebooks/09_your_model.html").read_text("utf-8")
