"""Real JupyterLab in headless Chromium, for the browser's benchmark and tests."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import nbformat
from playwright.sync_api import expect, sync_playwright

PATIENCE = 180  # seconds
NAMES = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
CHROMIUM = next(filter(None, map(shutil.which, NAMES)), None)
# The second of each pair of classes is ipywidgets 7's.
TRACK, HANDLE = ".noUi-base, .ui-slider", ".noUi-handle, .ui-slider-handle"
# JupyterLab logs many errors of its own. These are the ones that it logs for a widget's script.
OURS = re.compile(r"blob:|Error setting state")
# Three errors that others throw do no harm. anywidget complains of a slow page, and shows the
# widget all the same. ipywidgets 7 calls an older MathJax than JupyterLab has. JupyterLab 4.0's
# table of contents can look up a cell's heading before it has found any.
HARMLESS = re.compile(
    r"\[anywidget\] Failed to initialize model|reading 'Queue'|_onCellInViewportChanged"
)
# Students have no nbgrader, and loading it takes longer than all the rest of the server's start.
NBGRADER_PAGES = "formgrader", "validate_assignment", "assignment_list", "course_list"
expect.set_options(timeout=PATIENCE * 1000)


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        yield browser
        browser.close()


@contextmanager
def server(home: Path) -> Iterator[dict]:
    """`sparsegrad-lab` on home/lessons. All of Jupyter's own files stay in `home` too."""
    folders = ("JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR")
    environment = {**os.environ, **{name: str(home / name) for name in folders}}
    settings = home / "JUPYTER_CONFIG_DIR/lab/user-settings/@jupyterlab/apputils-extension"
    settings.mkdir(parents=True, exist_ok=True)
    (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
    extensions = {f"nbgrader.server_extensions.{page}": False for page in NBGRADER_PAGES}
    config = {"ServerApp": {"jpserver_extensions": extensions}}
    (home / "JUPYTER_CONFIG_DIR/jupyter_server_config.json").write_text(json.dumps(config))
    options = [
        "--no-browser",
        "--LabApp.news_url=None",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.expose_app_in_browser=True",
    ]
    command = [Path(sys.executable).with_name("sparsegrad-lab"), home / "lessons", *options]
    process = subprocess.Popen(
        command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL
    )
    described = home / "JUPYTER_RUNTIME_DIR" / f"jpserver-{process.pid}.json"
    try:
        deadline = time.monotonic() + PATIENCE
        # Jupyter writes this page after the file that describes the server.
        while not described.with_name(f"{described.stem}-open.html").exists():
            assert process.poll() is None, "JupyterLab exited"
            assert time.monotonic() < deadline, "JupyterLab did not start"
            time.sleep(0.2)
        yield json.loads(described.read_text())
    finally:
        process.terminate()
        process.wait(PATIENCE)


def as_cells(cells) -> list[nbformat.NotebookNode]:
    """Returns the cells, with a code cell in place of each string."""
    return [nbformat.v4.new_code_cell(cell) if isinstance(cell, str) else cell for cell in cells]


class Notebook:
    """A notebook in a window of its own. With `cells`, it is written first.

    With no `name`, it is the notebook that the server opens by itself. Closing it fails if the
    page has had an error.
    """

    def __init__(self, browser, server, name, cells=(), size=(1400, 1100), density=1) -> None:
        if cells:
            kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
            notebook = nbformat.v4.new_notebook(cells=as_cells(cells), metadata=kernel)
            nbformat.write(notebook, Path(server["root_dir"], name))
        self._server = server
        viewport = {"width": size[0], "height": size[1]}
        self.page = browser.new_page(viewport=viewport, device_scale_factor=density)
        self.page.set_default_timeout(PATIENCE * 1000)
        self.page_errors: list[str] = []
        self.page.on("pageerror", self._thrown)
        self.page.on("console", self._logged)
        path = f"lab/tree/{name}" if name else ""
        self.page.goto(f"{server['url']}{path}?reset&token={server['token']}")
        self.panel = self.page.locator(".jp-NotebookPanel:visible")
        self.labs = self.panel.locator(".sg-lab")
        self.wait_until_idle()

    def _thrown(self, error) -> None:
        if not HARMLESS.search(f"{error.message} {error.stack}"):
            self.page_errors.append(error.stack or error.message)

    def _logged(self, message) -> None:
        if message.type == "error" and OURS.search(message.text + message.location["url"]):
            self.page_errors.append(message.text)

    def command(self, name: str, **arguments) -> None:
        """One of JupyterLab's commands, as its menus call them. It is started, and not awaited."""
        start = "([name, given]) => { jupyterapp.commands.execute(name, given) }"
        self.page.evaluate(start, [name, arguments])

    def replace_cells(self, cells) -> None:
        """Puts these cells in place of the old ones. The page and the kernel stay."""
        replace = """cells => {
            const { sharedModel } = jupyterapp.shell.currentWidget.model;
            sharedModel.insertCells(0, cells);
            sharedModel.deleteCellRange(cells.length, sharedModel.cells.length);
        }"""
        self.page.mouse.move(0, 0)  # or it might point at a new lab
        self.page.evaluate(replace, json.loads(json.dumps(as_cells(cells))))
        expect(self.panel.locator(".jp-Cell")).to_have_count(len(cells))

    def wait_until_idle(self) -> None:
        kernel = "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel"
        self.page.wait_for_function(f"{kernel}?.status == 'idle'")

    def start_all(self) -> None:
        prompts = self.panel.locator(".jp-InputPrompt")
        has_run = prompts.filter(has_text=re.compile(r"\d")).count()
        self.page.get_by_role("menuitem", name="Run", exact=True).click()
        self.page.locator(".lm-Menu").get_by_text("Run All Cells", exact=True).click()
        if has_run:  # its old numbers must not pass for new ones
            prompts.filter(has_text="*").first.wait_for(state="attached")

    def run_all(self) -> None:
        self.start_all()
        # Cells run in order, so the last one's number tells that all are through.
        last = self.panel.locator(".jp-CodeCell .jp-InputPrompt").last
        expect(last).to_have_text(re.compile(r"\[\d+\]:"))

    def settle(self, lab) -> None:
        """Wait for the full frame that fits this screen."""
        lab.scroll_into_view_if_needed()
        expect(lab.locator(".sg-stage")).to_have_attribute("aria-busy", "false")

    def save(self) -> None:
        self.page.evaluate("jupyterapp.commands.execute('docmanager:save').then(() => {})")

    def check_errors(self) -> None:
        """Fails if the page has had an error since the last check."""
        errors, self.page_errors = self.page_errors, []
        assert not errors, "The page had errors:\n" + "\n".join(errors)

    def close(self) -> None:
        base, token = self._server["url"] + "api/sessions", {"token": self._server["token"]}
        requests = self.page.context.request
        for session in requests.get(base, params=token).json():
            requests.delete(f"{base}/{session['id']}", params=token)
        self.page.close()
        self.check_errors()


def slider(lab, label: str):
    return lab.locator(".widget-slider").filter(has=lab.page.get_by_text(label, exact=True))


def place(lab, x, y):
    """In the window, a point given in pixels of the wide layout."""
    lab.locator(".sg-stage").scroll_into_view_if_needed()
    box = lab.locator(".sg-stage").bounding_box()
    return box["x"] + x * box["width"] / 900, box["y"] + y * box["width"] / 900
