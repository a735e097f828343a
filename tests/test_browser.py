"""The whole product as a learner meets it: the command, JupyterLab, a lesson and its sliders."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

pytestmark = pytest.mark.slow
PATIENCE = 120  # seconds


@pytest.fixture
def page(unavailable):
    names = (os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome")
    chromium = next(filter(None, map(shutil.which, names)), None)
    if chromium is None:
        unavailable("needs chromium on PATH, or its path in $CHROMIUM")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": 1280, "height": 1100})
        page.set_default_timeout(PATIENCE * 1000)
        yield page
        browser.close()


@pytest.fixture
def server(tmp_path):
    folders = ("JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "IPYTHONDIR")
    environment = {**os.environ, **{name: str(tmp_path / name) for name in folders}}
    offline = ["--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    command = [
        Path(sys.executable).with_name("sparsegrad-lab"),
        tmp_path / "lessons",
        "--no-browser",
        *offline,
    ]
    process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL)
    try:
        deadline = time.monotonic() + PATIENCE
        # Jupyter writes this page after the file that describes the server.
        while not list(tmp_path.glob("*/jpserver-*-open.html")):
            assert process.poll() is None, "JupyterLab exited"
            assert time.monotonic() < deadline, "JupyterLab did not start"
            time.sleep(0.2)
        yield json.loads(next(tmp_path.glob("*/jpserver-*.json")).read_text())
    finally:
        process.terminate()
        process.wait(PATIENCE)


def run_all(page, notebook):
    """Until its kernel has started, JupyterLab answers Run All by clearing the prompts."""
    last = notebook.locator(".jp-CodeCell .jp-InputPrompt").last
    deadline = time.monotonic() + PATIENCE
    while last.text_content() != "[*]:":
        assert time.monotonic() < deadline, "the kernel did not start"
        page.get_by_role("menuitem", name="Run", exact=True).click()
        page.locator(".lm-Menu").get_by_text("Run All Cells", exact=True).click()
        page.wait_for_timeout(1000)  # the lesson's imports alone take longer
    # Cells run in order, so the last one's number tells that the lesson is through.
    expect(last).to_have_text(re.compile(r"\[\d+\]:"), timeout=PATIENCE * 1000)


def test_sliders_change_the_picture_in_lesson_02(page, server):
    assert server["hostname"] == "localhost"
    with pytest.raises(urllib.error.HTTPError, match="403"):
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            server["url"] + "api/contents"
        )

    page.goto(f"{server['url']}?token={server['token']}")
    page.get_by_role("heading", name="Start here").wait_for()
    page.goto(f"{server['url']}lab/tree/02_gradient_masks.ipynb?reset")
    notebook = page.locator(".jp-NotebookPanel:visible")
    notebook.locator(".jp-RenderedImage img").first.wait_for()  # the stored still, before any run
    notebook.locator(".jp-Notebook-ExecutionIndicator[data-status=idle]").wait_for()
    run_all(page, notebook)
    assert notebook.locator("[data-mime-type='application/vnd.jupyter.stderr']").count() == 0

    notebook.locator(".jp-WindowedPanel-outer").evaluate("panel => panel.scrollTo(0, 0)")
    lab = notebook.locator(".widget-vbox").first
    picture = lab.locator("img.widget-image")
    picture.scroll_into_view_if_needed()
    for name in ("S_min", "S_max", "zeta"):
        before, address = picture.screenshot(), picture.get_attribute("src")
        slider = lab.locator(".widget-slider", has=page.get_by_text(name, exact=True))
        # The second of each pair of classes is ipywidgets 7's.
        box = slider.locator(".noUi-base, .ui-slider").bounding_box()
        along = {"S_min": 0.2, "S_max": 0.7, "zeta": 0.5}[name]
        slider.locator(".noUi-handle, .ui-slider-handle").hover()
        page.mouse.down()
        page.mouse.move(box["x"] + along * box["width"], box["y"], steps=4)
        page.mouse.up()
        expect(picture).not_to_have_attribute("src", address, timeout=30_000)
        notebook.locator(".jp-Notebook-ExecutionIndicator[data-status=idle]").wait_for()
        assert picture.screenshot() != before, f"{name} did not change the picture"
    assert lab.get_by_role("alert").count() == 0
