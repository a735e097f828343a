"""From a mouse move to the new picture, in JupyterLab in headless Chromium.

The labs of an older commit (the first argument, by default release 0.2.0) run in a second window,
and the two take turns. Times are the browser's own, from the mouse event to the next animation
frame after the picture or the tooltip has changed. The kernel's part is the time for which it says
that it is busy.
"""

import io
import statistics
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import driver
from common import describe_machine, table
from driver import HANDLE, TRACK, Notebook, slider

WINDOWS = [((1400, 1100), 1), ((1400, 1100), 2), ((1024, 768), 2)]
ROUNDS, MOVES = 8, 12
WATCH = """lab => {
    let moved, began;
    const stop = (times) => requestAnimationFrame(() => times.push(performance.now() - moved));
    Object.assign(window, { pictures: [], tips: [], busy: [] });
    const { kernel } = jupyterapp.shell.currentWidget.sessionContext.session;
    kernel.iopubMessage.connect((_, { header, content }) => {
        if (content.execution_state === "busy") began = Date.parse(header.date);
        if (content.execution_state === "idle") busy.push(Date.parse(header.date) - began);
    });
    addEventListener("pointermove", (event) => (moved = event.timeStamp), true);
    lab.addEventListener("load", () => stop(pictures), true);
    const tip = lab.querySelector(".sg-tip");
    if (tip) new MutationObserver(() => stop(tips)).observe(tip, { childList: true });
}"""
NEXT = """([name, count]) => new Promise((done) => {
    const times = window[name];
    const look = () => (times.length > count ? done(times.at(-1)) : setTimeout(look, 2));
    look();
})"""


class Window:
    def __init__(self, browser, server, name, source, size, density):
        cell = (
            f"import sys; sys.path.insert(0, {str(source)!r})\n"
            "from sparsegrad_lab.labs import MaskLab\nMaskLab(S_min=0.0)"
        )
        self.book = Notebook(browser, server, name, [cell], size, density)
        self.book.run_all()
        self.page, self.lab = self.book.page, self.book.panel.locator(".widget-vbox").first
        self.lab.evaluate(WATCH)
        self.page.wait_for_timeout(3000)

    def timed(self, name, x, y):
        count = self.page.evaluate(f"{name}.length")
        self.page.mouse.move(x, y)
        return self.page.evaluate(NEXT, [name, count])

    def drag(self):
        """Each move waits for its frame. Then comes a sweep that waits for none."""
        control = slider(self.lab, "S_max")
        control.locator(HANDLE).hover()
        track = control.locator(TRACK).bounding_box()

        def at(share):
            return track["x"] + share * track["width"], track["y"]

        self.page.mouse.down()
        times = [self.timed("pictures", *at(0.7 - 0.05 * move)) for move in range(MOVES)]
        busy = self.page.evaluate(f"busy.slice(-{MOVES - 1})")
        self.page.mouse.move(*at(0.9), steps=40)
        self.page.wait_for_timeout(600)  # less than a held slider rests before it is sharpened
        behind = self.page.evaluate("pictures.at(-1)")
        self.page.mouse.up()
        self.page.wait_for_timeout(1500)
        return times, busy, [behind]

    def point(self):
        box = self.lab.locator(".sg-stage").bounding_box()
        return [self.timed("tips", box["x"] + 220 + 9 * i, box["y"] + 120) for i in range(MOVES)]


def row(browser, server, older, size, density):
    sources = {"before": older, "after": Path(__file__).parents[1]}
    windows = {
        name: Window(browser, server, f"{name} {size[0]} {density}.ipynb", source, size, density)
        for name, source in sources.items()
    }
    found, tips = {name: ([], [], []) for name in windows}, []
    for _ in range(ROUNDS):
        for name, window in windows.items():
            for times, more in zip(found[name], window.drag(), strict=True):
                times += more
        tips += windows["after"].point()
    windows["after"].book.close()
    windows["before"].book.close()
    pairs = zip(*(map(statistics.median, found[name]) for name in windows), strict=True)
    figures = (f"{after:.0f} ms ({after / before:.2f}× of {before:.0f})" for before, after in pairs)
    return f"{size[0]} px, density {density}", *figures, f"{statistics.median(tips):.0f} ms"


if __name__ == "__main__":
    describe_machine()
    commit = sys.argv[1] if sys.argv[1:] else "e417f77"
    archive = subprocess.run(["git", "archive", commit], capture_output=True, check=True).stdout
    with tempfile.TemporaryDirectory() as folder, driver.chromium() as browser:
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(older := Path(folder, "older"), filter="data")
        with driver.server(Path(folder)) as server:
            header = ["Window", "A frame", "The kernel's part", "After a fast sweep", "A tooltip"]
            table(header, (row(browser, server, older, *window) for window in WINDOWS))
