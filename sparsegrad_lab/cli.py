"""`sparsegrad-lab` copies the lessons or the homework to a folder and opens JupyterLab there."""

import argparse
import os
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path

from sparsegrad_lab import __version__
from sparsegrad_lab.handouts import lessons

DEFAULT_FOLDER = "sparsegrad-lessons"
DEFAULT_COURSE = "sparsegrad-course"
FIRST_LESSON = "00_start_here.ipynb"


def write_missing(folder: Path, files: Mapping[str, bytes]) -> int:
    """Writes the files that the folder lacks, and returns their number. It changes no others."""
    copied = 0
    for name, content in files.items():
        target = folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            file = target.open("xb")  # fails on anything that exists, a dangling link included
        except FileExistsError:
            if not target.is_file() or target.read_bytes() != content:
                print(f"Kept your {name}. Rename it to get a fresh copy.")
            continue
        try:
            with file:
                file.write(content)
        except BaseException:
            target.unlink()  # half a file would pass for the learner's own next time
            raise
        copied += 1
    return copied


def copy_lessons(folder: Path, url: str | None) -> None:
    copied = write_missing(folder, lessons.files(url))
    print(f"The lessons are in {folder} ({copied} newly copied).", flush=True)


def lay_out_course(folder: Path, url: str | None) -> None:
    from sparsegrad_lab.handouts import course

    copied = write_missing(folder, course.files(url))
    (folder / "exchange").mkdir(exist_ok=True)
    print(f"The course is in {folder} ({copied} files newly copied).")
    if find_spec("nbgrader") is None:
        print('Marking needs nbgrader. In the project\'s folder: pip install ".[homework]"')
    print('For the students\' copies, run there: nbgrader generate_assignment "*"', flush=True)


def split_folder(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns the folders and JupyterLab's options. In `--port 9000 work`, 9000 is no folder."""
    from jupyterlab.labapp import LabApp

    switches = {name for key in LabApp.flags for name in ([key] if isinstance(key, str) else key)}
    folders: list[str] = []
    options: list[str] = []
    wants_value = False
    for word in words:
        is_option = word.startswith("-")
        (options if is_option or wants_value else folders).append(word)
        wants_value = is_option and "=" not in word and word.lstrip("-") not in switches
    return folders, options


def jupyter_arguments(
    folder: Path, options: Sequence[str], opened: str = FIRST_LESSON
) -> list[str]:
    """Returns the options, and our defaults for the others: Jupyter refuses a repeated option."""
    defaults = {
        ("--ServerApp.ip", "--ip"): "localhost",
        ("--ServerApp.root_dir", "--notebook-dir"): str(folder),
        ("--LabApp.default_url",): f"/lab/tree/{opened}",
    }
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        defaults["--ServerApp.allow_root", "--allow-root"] = "True"
    given = {option.partition("=")[0] for option in options}
    ours = [f"{names[0]}={value}" for names, value in defaults.items() if given.isdisjoint(names)]
    return [*ours, *options]


def send_without_delay() -> None:
    """Turns off Nagle's algorithm between this process's server and its browsers.

    A slider sends its next value only after the kernel has said that it is idle. That message is
    small, so TCP would hold it until the frame before it is acknowledged, which can take 40 ms.
    """
    from jupyter_server.services.kernels.websocket import KernelWebsocketHandler

    async def open_socket(handler: KernelWebsocketHandler, kernel_id: str) -> None:
        handler.set_nodelay(True)
        await jupyters_own(handler, kernel_id)

    jupyters_own = KernelWebsocketHandler.open
    KernelWebsocketHandler.open = open_socket  # type: ignore[method-assign, assignment]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sparsegrad-lab",
        usage="%(prog)s [--copy-only] [--homework] [--install-from URL] [DIR] [JupyterLab options]",
        description=f"Copy the lessons to DIR (default: ./{DEFAULT_FOLDER}) and open JupyterLab "
        "there. Files already in DIR are kept. Other options, such as --no-browser or "
        "--port=9000, go to JupyterLab.",
        allow_abbrev=False,
    )
    parser.add_argument("--copy-only", action="store_true", help="do not start JupyterLab")
    parser.add_argument(
        "--homework",
        action="store_true",
        help=f"lay out an nbgrader course instead (default DIR: ./{DEFAULT_COURSE})",
    )
    parser.add_argument(
        "--install-from",
        metavar="URL",
        help="for Colab and hubs: start each notebook with a cell that installs from this URL",
    )
    parser.add_argument("--version", action="version", version=__version__)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    arguments, rest = parser.parse_known_args(argv)
    folders, options = split_folder(rest)
    if len(folders) > 1:
        parser.error(f"give one DIR, got {len(folders)}: {', '.join(folders)}")
    if arguments.copy_only and options:
        parser.error(f"--copy-only starts no JupyterLab, so drop {' '.join(options)}")

    url, homework = arguments.install_from, arguments.homework
    if url is not None and not lessons.is_installable(url):
        parser.error(
            "--install-from must be the URL of a git repository (git+https://host/path.git) or of "
            f"a .whl, .zip or .tar.gz file, got {url!r}. The project is not on PyPI, so its name "
            "will not do."
        )

    default = DEFAULT_COURSE if homework else DEFAULT_FOLDER
    folder = Path(folders[0] if folders else default).expanduser().resolve()
    try:
        (lay_out_course if homework else copy_lessons)(folder, url)
    except OSError as error:
        sys.exit(f"sparsegrad-lab: DIR must be a folder you can write to, got {folder} ({error})")
    if not arguments.copy_only:
        from jupyterlab.labapp import LabApp

        if homework:
            os.chdir(folder)  # where nbgrader's pages look for its configuration
        opened = "source" if homework else FIRST_LESSON
        send_without_delay()
        LabApp.launch_instance(jupyter_arguments(folder, options, opened))
