"""The product as a learner meets it: the command, JupyterLab, a mouse and a keyboard."""

import base64
import io
import re
import urllib.error
import urllib.request
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

import driver
import nbformat
import pytest
from driver import HANDLE, TRACK, Notebook, place, slider
from PIL import Image
from playwright.sync_api import expect

pytestmark = pytest.mark.slow
IMPORTS = "from sparsegrad_lab.labs import *\n"
LAPTOP = {"size": (1024, 768), "density": 2}
SCRATCH = "scratch.ipynb"
NOTE = "to get the lab's controls"
# Blocks the page as it begins to load a widget's script. anywidget and JupyterLab wait for 2 s.
STALL = """{
    const address = URL.createObjectURL;
    URL.createObjectURL = (blob) => {
        if (blob.type === "text/javascript") {
            window.stalls++;
            for (const end = Date.now() + 2200; Date.now() < end; );
        }
        return address(blob);
    };
    window.stalls = 0;
}"""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with driver.server(tmp_path_factory.mktemp("home")) as server:
        yield server


class Window:
    """The one window that is open. A new page and kernel take longer than most tests do."""

    def __init__(self, browser, server):
        self.browser, self.server = browser, server
        self.book = self.reusable_for = None

    def open(self, *cells, name=SCRATCH, new=False, **screen):
        """Returns a notebook of these cells: in the last test's window, if that is still of use."""
        if not new and self.reusable_for == screen:
            self.book.replace_cells(cells)
            return self.book
        self.close()
        self.book = Notebook(self.browser, self.server, name, cells, **screen)
        self.reusable_for = screen if name == SCRATCH else None
        self.book.page.on("load", lambda _: setattr(self, "reusable_for", None))
        return self.book

    def close(self):
        book, self.book, self.reusable_for = self.book, None, None
        if book:
            book.close()


@pytest.fixture(scope="module")
def window(browser, server):
    with closing(Window(browser, server)) as window:
        yield window


@pytest.fixture
def notebook(window, request):
    failures = request.session.testsfailed
    yield window.open
    if request.session.testsfailed > failures:
        window.close()
    elif window.book:
        window.book.check_errors()


def readout(lab, label):
    return slider(lab, label).locator(".widget-readout")


def alt_has(lab, text):
    expect(lab.locator(".sg-stage img")).to_have_attribute("alt", re.compile(re.escape(text)))


def frame(lab):
    read = """image => image.decode().then(() => {
        const size = { width: image.naturalWidth, height: image.naturalHeight };
        const canvas = Object.assign(document.createElement("canvas"), size);
        canvas.getContext("2d").drawImage(image, 0, 0);
        return canvas.toDataURL().split(",")[1];
    })"""
    return Image.open(io.BytesIO(base64.b64decode(lab.locator(".sg-stage img").evaluate(read))))


def errors(notebook):
    stderr = notebook.panel.locator("[data-mime-type='application/vnd.jupyter.stderr']")
    return stderr.all_inner_texts() + notebook.labs.get_by_role("alert").all_inner_texts()


def test_the_command_opens_lesson_00_and_running_it_ends_at_a_slider(notebook, server):
    assert server["hostname"] == "localhost"
    with pytest.raises(urllib.error.HTTPError, match="403"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            server["url"] + "api/contents"
        )
    lesson = notebook(name=None, new=True, **LAPTOP)
    lesson.page.get_by_role("heading", name="Start here").wait_for()
    lesson.panel.locator(".jp-RenderedImage img").first.wait_for()  # the still, before any run
    lesson.run_all()
    expect(slider(lesson.labs.last, "zeta")).to_be_in_viewport(ratio=1)
    assert errors(lesson) == []


def test_a_laptop_s_window_in_both_themes(notebook):
    book = notebook(IMPORTS + "MaskLab()", "GridLab()", "RecomputeLab()", **LAPTOP)
    book.run_all()
    for theme, paper in [("Dark", 17), ("Light", 255)]:
        book.command("apputils:change-theme", theme=f"JupyterLab {theme}")
        book.page.locator(f"body[data-jp-theme-name$={theme}]").wait_for(state="attached")
        book.page.wait_for_timeout(500)  # for the lab to notice
        book.settle(lab := book.labs.first)
        picture, width = frame(lab), lab.locator(".sg-stage").bounding_box()["width"]
        assert (picture.width, picture.getpixel((0, 0))[:3]) == (2 * width, (paper,) * 3)
        assert 500 < width <= lab.bounding_box()["width"] < 680
    for name in ("S_min", "S_max", "zeta"):
        assert slider(lab, name).locator(TRACK).bounding_box()["width"] >= 160
    for each in book.labs.all():
        book.settle(each)
    for control in book.labs.locator(".sg-controls > *").all():
        tooltips = control.evaluate("e => [e, ...e.querySelectorAll('[title]')].map(e => e.title)")
        assert all(len(text) > 10 for text in tooltips), control.inner_text()  # more than a name
    clipped = """all => all.filter(e => e.scrollWidth > e.clientWidth + 1).map(e => e.innerText)"""
    assert book.labs.locator("button, .widget-label, .sg-scroller").evaluate_all(clipped) == []


def test_no_equation_is_cut_off_in_a_laptop_s_window(notebook, server):
    lessons = (nbformat.read(path, 4) for path in Path(server["root_dir"]).glob("0*.ipynb"))
    prose = "".join(c.source for each in lessons for c in each.cells if c.cell_type == "markdown")
    equations = re.findall(r"\$\$.*?\$\$", prose, re.DOTALL)
    cell = nbformat.v4.new_markdown_cell("\n\n".join(equations))
    book = notebook(cell, **LAPTOP)
    expect(book.panel.locator("mjx-math")).to_have_count(len(equations))
    room = book.panel.locator("mjx-container").first.bounding_box()["width"]
    widths = [math.bounding_box()["width"] for math in book.panel.locator("mjx-math").all()]
    assert len(widths) > 10
    assert [text for text, width in zip(equations, widths, strict=True) if width > room] == []


def test_pointing_clicking_and_dragging(notebook):
    book = notebook(IMPORTS + "MaskLab(S_min=0.2, S_max=0.5, zeta=1.0)", "PebbleLab(steps=2)")
    book.run_all()
    lab, game, mouse = book.labs.first, book.labs.last, book.page.mouse
    book.settle(lab)
    expect(lab.locator("img")).to_have_count(1)  # its stand-in is gone
    entry = place(lab, 195 + 690 * 100.5 / 256, 48 + 200 * 17.5 / 32)
    mouse.move(*entry)
    expect(lab.get_by_role("tooltip")).to_contain_text(
        re.compile(r"sample 17, unit 100gradient -?[\d.e-]+, rank \d+ of 256(kept|dropped)")
    )
    mouse.click(*entry)
    expect(readout(lab, "sample")).to_have_text("17")
    expect(lab.locator(".sg-notes")).to_contain_text("At fc1, sample 17")

    def on_the_line(share):
        return place(lab, 72 + 220 * 1.21 / 1.26, 345 + 165 * (1 - share / 1.04))

    mouse.move(*on_the_line(0.5))
    mouse.down()
    mouse.move(*on_the_line(0.9), steps=8)
    mouse.up()
    expect(readout(lab, "S_max")).to_have_text(re.compile(r"0\.(89|90|91)"))

    # However fast the moves come, few of them are drawn, and the last one is.
    lab.evaluate(
        "lab => lab.querySelector('img').onload = () => lab.frames = (lab.frames ?? 0) + 1"
    )
    zeta = slider(lab, "zeta")
    zeta.locator(HANDLE).hover()
    track = zeta.locator(TRACK).bounding_box()
    mouse.down()
    rush = """([from, to, clientY]) => { for (let i = 1; i <= 90; i++) {
        const at = { clientX: from + (to - from) * i / 90, clientY, buttons: 1, bubbles: true };
        for (const kind of ["pointermove", "mousemove"])
            document.body.dispatchEvent(new PointerEvent(kind, at));
    }}"""
    book.page.evaluate(rush, [track["x"] + track["width"], track["x"] - 5, track["y"]])
    mouse.up()
    alt_has(lab, "zeta 0 at")
    assert lab.evaluate("lab => lab.frames") < 20

    book.settle(game)
    for x, y in [(305, 95), (595, 215), (305, 215)]:  # with no wait: every click counts
        mouse.click(*place(game, x, y))
    alt_has(game, "Done in 3 forward calls")
    assert errors(book) == []


def test_keys_work_the_lab_and_never_jupyterlab(notebook):
    book = notebook(IMPORTS + "MaskLab()")
    book.run_all()
    lab, keys = book.labs.first, book.page.keyboard
    book.settle(lab)
    lab.locator("select").nth(1).focus()
    keys.press("ArrowDown")
    expect(lab.locator(".sg-notes")).to_contain_text("At fc2")
    keys.press("Tab")
    keys.press("r")
    alt_has(lab, "pick random")
    book.settle(lab)
    lab.locator(".sg-stage").focus()
    for key in ["b", "m", "d", "d", "ArrowDown", "ArrowDown", "ArrowDown", "ArrowRight"]:
        keys.press(key)
    expect(lab.get_by_role("tooltip")).to_contain_text("sample 2, unit 1")
    keys.press("Enter")
    expect(readout(lab, "sample")).to_have_text("2")
    expect(lab.locator(".sg-stage")).to_be_focused()
    expect(book.panel.locator(".jp-Cell")).to_have_count(1)
    expect(book.panel.locator(".jp-CodeCell")).to_have_count(1)
    keys.press("Escape")
    keys.press("b")
    expect(book.panel.locator(".jp-Cell")).to_have_count(2)


def test_a_run_shows_from_its_start_and_a_stop_keeps_what_is_finished(notebook):
    book = notebook(IMPORTS + "race = RaceLab(epochs=3).run()\nrace", "print(race.summary)")
    book.start_all()
    lab, stop = book.labs.first, book.panel.get_by_title("Interrupt the kernel").first

    def done():
        alt = lab.locator(".sg-stage img").get_attribute("alt")
        return int(re.search(r"(\d+) of 12 runs", alt)[1])

    def stop_after(runs):
        expect(lab).to_contain_text("Running")
        while done() < runs:
            book.page.wait_for_timeout(100)
        stop.click()
        expect(lab).to_contain_text("Stopped")
        book.wait_until_idle()

    stop_after(1)
    last = book.panel.locator(".jp-Cell").last
    expect(last.locator(".jp-InputPrompt")).to_have_text("[ ]:")  # Run All has stopped too
    assert "runs done" not in last.inner_text()
    expect(book.labs).to_have_count(1)
    first = done()
    lab.get_by_role("button", name="Run").dblclick()
    stop_after(first + 1)
    book.page.wait_for_timeout(1500)  # in which the second click would start it again
    expect(lab.get_by_role("button", name="Run")).to_be_enabled(timeout=1000)
    assert "Stopped" in lab.inner_text()
    assert 0 < first < done() < 12
    assert errors(book) == []


def test_a_click_counts_during_play_and_arrows_move_the_way_they_point(notebook):
    book = notebook(IMPORTS + "RecomputeLab()", "PebbleLab()", "MaskLab(step=300)")
    book.run_all()
    (lab, game, masks), mouse, keys = book.labs.all(), book.page.mouse, book.page.keyboard
    book.settle(lab)
    exp = place(lab, 395, 140)
    lab.locator(".widget-play button").first.click()
    mouse.move(*exp)
    mouse.down()  # While it is held, every frame of the playing stays a draft for long.
    book.page.wait_for_function(
        "lab => lab.querySelector('.sg-stage').ariaBusy == 'true'", arg=lab.element_handle()
    )
    mouse.up()
    alt_has(lab, "exp Computed")
    lab.locator(".widget-play button").nth(1).click()

    book.settle(game)
    game.locator(".sg-stage").focus()
    for key, name in [
        ("ArrowRight", "forward stage 0"),
        ("Enter", "You have just made this move"),
        ("ArrowRight", "forward stage 1"),
        ("ArrowDown", "store x[12]"),
        ("ArrowDown", "backward stage [012]"),
        ("ArrowUp", "(store|free) x"),
    ]:
        keys.press(key)
        expect(game.get_by_role("tooltip")).to_contain_text(re.compile(name))

    book.settle(masks)
    mouse.move(*place(masks, 72 + 220 * 0.13 / 1.26, 345 + 165 * (1 - 0.081 / 1.04)))
    expect(masks.get_by_role("tooltip")).to_contain_text("at fc1Its error is 0%")
    assert errors(book) == []


def test_copy_gives_a_row_s_whole_training_step(notebook):
    book = notebook(IMPORTS + "lab = ModelLab('MLP')\nlab", "")
    book.command("notebook:run-all-cells")
    book.settle(lab := book.labs.first)
    book.page.mouse.click(*place(lab, 400, 52 + 4.5 * 62))
    expect(lab.locator(".sg-notes")).to_contain_text("micro-batches")
    lab.get_by_role("button", name="Copy").press("Enter")
    expect(lab.get_by_role("button", name="Copied")).to_be_visible()
    (cell := book.panel.locator(".jp-Cell").last).locator(".cm-content").click()
    book.page.keyboard.press("ControlOrMeta+v")
    book.page.keyboard.insert_text("\nprint(f'the loss is {train_step(inputs, targets):.0f}')")
    book.page.keyboard.press("Control+Enter")
    expect(cell.locator(".jp-OutputArea")).to_contain_text("the loss is 2")


def test_a_narrow_dark_window_keeps_exercises_and_listings_readable(notebook):
    listing = "from sparsegrad_lab.reference import grid\nshow_source(grid)"
    exercise = "from sparsegrad_lab.exercises import check\ncheck(lambda g, K: g, 'keep_largest')"
    book = notebook(IMPORTS + "MaskLab()", exercise, listing, size=(800, 900))
    book.run_all()
    book.settle(lab := book.labs.first)
    lab.locator(".sg-stage").focus()
    for key in ["ArrowDown"] + 4 * ["PageDown"]:  # to the bars, at the right edge
        book.page.keyboard.press(key)
    expect(lab.get_by_role("tooltip")).to_contain_text("backward work")
    assert lab.locator(".sg-scroller").evaluate("box => box.scrollLeft") > 20
    expect(lab.get_by_role("tooltip")).to_be_in_viewport(ratio=0.95)

    picture = book.panel.locator(".jp-Cell").nth(1).locator("img")
    picture.scroll_into_view_if_needed()
    assert picture.bounding_box()["width"] >= 495
    for theme, is_dark in ("Dark", True), ("Light", False):
        book.command("apputils:change-theme", theme=f"JupyterLab {theme}")
        book.page.locator(f"body[data-jp-theme-name$={theme}]").wait_for(state="attached")
        expect(book.page.locator("#jupyterlab-splash")).to_have_count(0)
        paper = Image.open(io.BytesIO(picture.screenshot())).convert("L").getpixel((3, 3))
        assert (paper < 40) == is_dark
    code = book.panel.locator(".jp-Cell").last.locator(".jp-OutputArea pre")
    assert code.evaluate("box => box.scrollWidth > box.clientWidth + 100")  # so no line is broken


def test_a_lesson_s_link_opens_the_glossary_as_a_page(notebook):
    book = notebook(name="01_where_memory_goes.ipynb", new=True)
    book.panel.get_by_role("link", name="glossary").click()
    if version("jupyterlab").startswith("4.0."):  # which opens every such link in its editor
        expect(book.page.locator(".jp-FileEditor")).to_contain_text("# Glossary")
    else:
        expect(book.page.get_by_role("cell", name="micro-batch", exact=True)).to_be_attached()


def test_a_plain_picture_can_be_asked_for(notebook):
    switch = "%env SPARSEGRAD_PLAIN_PICTURES="
    book = notebook(switch + "1", IMPORTS + "GridLab()", switch)
    book.run_all()
    book.labs.first.get_by_role("button", name="fix").click()
    expect(book.labs.first.locator("img:visible")).to_have_attribute("alt", re.compile("fix on a"))
    assert book.labs.first.locator(".sg-stage").count() == 0


def test_ctrl_s_and_cmd_s_save_from_every_part_of_a_lab(notebook, server):
    book = notebook(IMPORTS + "RaceLab()")
    page, lab, model = book.page, book.labs.first, "jupyterapp.shell.currentWidget.model"

    def saves_everywhere(keys):
        book.settle(lab)
        page.evaluate("addEventListener('keydown', event => window.lastKey = event, true)")
        for part in [HANDLE, ".widget-readout", "select", "[type=checkbox]", "button", ".sg-stage"]:
            page.evaluate(f"change => {model}.setMetadata('change', change)", keys + part)
            lab.locator(part).first.press(keys)
            assert page.evaluate("lastKey.defaultPrevented"), part  # or the browser saves the page
            page.wait_for_function(f"!{model}.dirty")
            saved = nbformat.read(Path(server["root_dir"], SCRATCH), 4)
            assert saved.metadata["change"] == keys + part
            expect(lab.locator(part).first).to_be_focused()

    book.run_all()
    saves_everywhere("ControlOrMeta+s")
    page.add_init_script("Object.defineProperty(navigator, 'platform', { value: 'MacIntel' })")
    page.reload()
    saves_everywhere("Meta+s")


def test_labs_get_live_pictures_on_a_page_that_stalls(notebook):
    book = notebook(IMPORTS + "grid = GridLab()\ngrid", "RaceLab(epochs=1)", "grid", new=True)

    def every_picture_follows(variant):
        for lab in book.labs.all():
            book.settle(lab)
            assert frame(lab).width > 800
            expect(lab.locator("img:visible")).to_have_count(1)
        book.labs.last.get_by_role("button", name=variant).click()
        alt_has(book.labs.first, f"{variant} on a")
        alt_has(book.labs.last, f"{variant} on a")
        assert NOTE not in book.panel.inner_text()
        assert book.page.evaluate("stalls") == 2

    book.page.evaluate(STALL)
    book.run_all()
    expect(book.panel.locator(".sg-stage")).to_have_count(3)
    assert book.page_errors == []
    every_picture_follows("fix")

    book.save()
    book.page.add_init_script(STALL)
    book.page.reload()
    expect(book.panel.locator(".sg-stage")).to_have_count(3)
    every_picture_follows("silent bug")


def test_without_anywidget_the_sliders_move_a_plain_picture(browser, tmp_path):
    settings = tmp_path / "JUPYTER_CONFIG_DIR/labconfig"
    settings.mkdir(parents=True)
    (settings / "page_config.json").write_text('{"disabledExtensions": {"anywidget": true}}')
    with driver.server(tmp_path) as server:
        book = Notebook(browser, server, "mine.ipynb", [IMPORTS + "MaskLab()"], **LAPTOP)
        book.run_all()
        lab, picture = book.labs.first, book.panel.locator(".jp-OutputArea img:visible")
        slider(lab, "zeta").locator(HANDLE).press("ArrowLeft")
        expect(picture).to_have_attribute("alt", re.compile(r"zeta 0\.8\d"))
        assert 500 < picture.bounding_box()["width"] <= lab.bounding_box()["width"]
        assert slider(lab, "S_max").locator(TRACK).bounding_box()["width"] >= 160
        assert "The controls work" in lab.inner_text()
        assert "error" not in lab.inner_text().lower().replace("its error", "")
        book.page_errors.clear()  # no script of ours has run, and ipywidgets 7 misses anywidget
        book.close()


def test_a_reload_gives_live_labs_and_a_new_server_their_pictures(browser, server, window):
    book = window.open(IMPORTS + "GridLab()", "PebbleLab()", name="mine.ipynb", new=True)
    book.run_all()
    book.settle(book.labs.last)
    expect(book.panel.get_by_text(NOTE).first).to_be_hidden()
    book.labs.first.get_by_role("button", name="fix").click()
    alt_has(book.labs.first, "fix on a")
    book.settle(book.labs.first)
    book.save()
    book.page.reload()
    book.settle(book.labs.first)
    book.labs.first.get_by_role("button", name="silent bug").click()
    alt_has(book.labs.first, "silent bug on a")
    expect(book.panel.get_by_text(NOTE).first).to_be_hidden()
    window.close()
    with driver.server(Path(server["root_dir"]).parent) as new_server:
        book = Notebook(browser, new_server, "mine.ipynb")
        book.page.get_by_text("Error displaying widget").last.wait_for(state="attached")
        assert "widget" not in book.panel.inner_text()
        assert book.panel.inner_text().count(NOTE) == 2
        pictures = book.panel.locator(".jp-OutputArea img:visible")
        assert [each.bounding_box()["width"] > 800 for each in pictures.all()] == [True, True]
        assert "fix on a" in pictures.first.get_attribute("alt")
        book.run_all()
        book.settle(book.labs.first)
        assert NOTE not in book.panel.inner_text()
        book.close()
