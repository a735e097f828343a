"""Retake the README's pictures in docs/images, from the labs as JupyterLab shows them."""

import io
import tempfile
from pathlib import Path

import driver
import numpy as np
from driver import HANDLE, TRACK, Notebook, place, slider
from PIL import Image

IMAGES = Path(__file__).parents[1] / "docs" / "images"
IMPORTS = "from sparsegrad_lab.labs import *\nfrom sparsegrad_lab.exercises import check\n"
ANSWER = """def keep_largest(g, K):
    return g * (g.argsort(descending=True).argsort() < K[:, None])
check(keep_largest)"""
STILLS = {  # the cell, and where the pointer rests
    "memory": ("MemoryLab(segments=5)", (398, 150)),
    "schedules": ("ScheduleLab()", (170, 150)),
    "per_sample": ("PerSampleLab()", (740, 205)),
    "blocks": ("BlockSparseLab().run()", (215, 120)),
    "model": ("ModelLab().run()", None),
}
# A screenshot leaves out the real pointer.
POINTER = """() => {
    const dot = document.body.appendChild(document.createElement("div"));
    dot.style.cssText = `position: fixed; z-index: 9999; pointer-events: none; width: 16px;
        height: 22px; background: black; clip-path: polygon(0 0, 100% 68%, 42% 70%, 0 100%)`;
    const follow = ({ x, y }) => Object.assign(dot.style, { left: `${x}px`, top: `${y}px` });
    addEventListener("pointermove", follow, true);
}"""


def opened(browser, server, name, cell):
    book = Notebook(browser, server, f"{name}.ipynb", [IMPORTS + cell], (1400, 1300))
    book.run_all()
    book.page.evaluate(POINTER)
    return book


def photo(element):
    element.page.wait_for_timeout(400)
    return Image.open(io.BytesIO(element.screenshot())).convert("RGB")


def animation(book):
    lab, mouse, frames, milliseconds = book.labs.first, book.page.mouse, [], []

    def visit(*points, steps=1, pause=900):
        for point in np.linspace(points[0], points[-1], steps):
            mouse.move(*point)
            frames.append(photo(lab))
            milliseconds.append(130)
        milliseconds[-1] = pause

    def drag(start, end):
        visit(start, pause=700)
        mouse.down()
        visit(start, end, steps=7, pause=500)
        mouse.up()
        book.settle(lab)

    book.settle(lab)
    handle, track = (slider(lab, "S_max").locator(part).bounding_box() for part in (HANDLE, TRACK))
    x, y = handle["x"] + handle["width"] / 2, handle["y"] + handle["height"] / 2
    drag((x, y), (x - 0.6 * track["width"], y))
    visit(place(lab, 330, 100), place(lab, 420, 157), steps=4, pause=1400)
    mouse.click(*place(lab, 420, 157))
    visit(place(lab, 420, 157), pause=1400)
    drag(place(lab, 283, 510 - 165 * 0.18 / 1.04), place(lab, 283, 510 - 165 * 0.72 / 1.04))
    palette = frames[0].quantize(255, Image.Quantize.MAXCOVERAGE)
    first, *rest = (frame.quantize(palette=palette, dither=Image.Dither.NONE) for frame in frames)
    first.save(
        IMAGES / "masks.gif", save_all=True, append_images=rest, duration=milliseconds, loop=0
    )


if __name__ == "__main__":
    home = tempfile.TemporaryDirectory()
    with home, driver.chromium() as browser, driver.server(Path(home.name)) as server:
        animation(book := opened(browser, server, "masks", "MaskLab(S_min=0.05)"))
        book.close()
        for name, (cell, pointer) in STILLS.items():
            book = opened(browser, server, name, cell)
            book.settle(lab := book.labs.first)
            if pointer:
                book.page.mouse.move(*place(lab, *pointer))
            picture = lab.locator(".sg-stage") if name == "model" else lab  # without its code
            photo(picture).save(IMAGES / f"{name}.png", optimize=True)
            book.close()
        book = opened(browser, server, "exercise", ANSWER)
        photo(book.panel.locator(".jp-Cell")).save(IMAGES / "exercise.png", optimize=True)
        book.close()
