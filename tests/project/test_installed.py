"""The package as others get it: installed away from the checkout, offline, and in a classroom."""

import ast
import os
import shutil
import subprocess
import sys
import tomllib
import venv
import zipfile
from importlib import import_module
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from sparsegrad_lab import cli

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
OFFLINE = """
import sys

def refuse(event, arguments):
    host = arguments[0] if event == "socket.getaddrinfo" else None
    if event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    if host not in (None, "localhost", "127.0.0.1", "::1"):
        raise OSError(f"offline, so {host} cannot be reached")

sys.addaudithook(refuse)
"""


def run(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=ROOT)
    return next(folder.glob("*.whl"))


def git_url(folder, unavailable):
    if not shutil.which("git"):
        unavailable("needs git")
    ignore = shutil.ignore_patterns(".venv*", ".git", ".*_cache", "__pycache__")
    shutil.copytree(ROOT, folder, ignore=ignore)
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=0"]
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "A copy"]):
        run("git", *command, cwd=folder)
    return f"git+{folder.as_uri()}"


def lend_compiled_kernels(site):
    """Numba takes a cache whose source has the same size and time. A cold start is tested below."""
    ours, theirs = (root / "sparsegrad_lab/sparse/kernels" for root in (ROOT, site))
    import_module("sparsegrad_lab.sparse.kernels")
    for source in ours.glob("*.py"):
        shutil.copystat(source, theirs / source.name)
    for compiled in ours.glob("__pycache__/*.nb[ic]"):
        shutil.copy(compiled, theirs / "__pycache__")


def test_an_installed_copy_runs_its_first_lesson_offline(wheel, tmp_path):
    site, options = tmp_path / "site", ["--no-index", "--no-deps"]
    run(sys.executable, "-m", "pip", "install", *options, "--target", site, wheel)
    (site / "sitecustomize.py").write_text(OFFLINE)
    lend_compiled_kernels(site)
    there = {"cwd": tmp_path, "env": {**os.environ, "PYTHONPATH": str(site)}}

    assert list(site.rglob("LICENSE-mnist.txt"))

    run(site / "bin" / "sparsegrad-lab", "--copy-only", **there)
    lessons = sorted((tmp_path / "sparsegrad-lessons").glob("*.ipynb"))
    assert (tmp_path / "sparsegrad-lessons/glossary.md").is_file()
    assert [p.name for p in lessons] == sorted(p.name for p in ROOT.glob("notebooks/*.ipynb"))
    run(site / "bin" / "sparsegrad-lab", "--copy-only", "--homework", **there)
    assert (tmp_path / "sparsegrad-course/nbgrader_config.py").is_file()

    lesson = nbformat.read(lessons[0], 4)
    program = 'import sparsegrad_lab as sg\nprint(sg.__file__, len(sg.load_dataset("mnist")[0]))'
    lesson.cells.append(nbformat.v4.new_code_cell(program))
    NotebookClient(lesson, timeout=600).execute(**there)
    assert "image/png" in lesson.cells[1].outputs[0].data
    assert lesson.cells[-1].outputs[0].text == f"{site / 'sparsegrad_lab' / '__init__.py'} 4000\n"


def test_the_set_up_cell_installs_from_a_git_url_once(wheel, tmp_path, unavailable):
    """In an environment that has all that the package needs, as Colab nearly does, but not it."""
    url = git_url(tmp_path / "source", unavailable)
    venv.create(tmp_path / "hub")
    python = tmp_path / "hub/bin/python"
    site = Path(run(python, "-c", "import site; print(site.getsitepackages()[0])").strip())
    for path in Path(nbformat.__file__).parents[1].iterdir():
        if "sparsegrad" not in path.name:
            (site / path.name).symlink_to(path)
    offline = {**os.environ, "PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}  # pip inverts it
    offline["PIP_CONFIG_FILE"] = os.devnull  # a machine's own settings may rule out its packages

    def first_cell(url, folder):
        cli.main(["--copy-only", "--install-from", url, str(tmp_path / folder)])
        cell = nbformat.read(tmp_path / folder / cli.FIRST_LESSON, 4).cells[0]
        program = f"{cell.source}\nimport sparsegrad_lab\nprint(sparsegrad_lab.__file__)"
        return run(
            python, "-c", program, cwd=tmp_path / folder, env=offline, stderr=subprocess.PIPE
        )

    with pytest.raises(subprocess.CalledProcessError) as failure:
        first_cell(f"{url}-missing", "mistyped")
    assert f"pip could not install {url}-missing:\n" in failure.value.stderr
    installed = f"{site / 'sparsegrad_lab/__init__.py'}\n"
    assert first_cell(url, "lessons").endswith(f"Done.\n{installed}")
    assert first_cell(url, "lessons") == installed
    # These are the wheel's files, so the first lesson need not run on them as well.
    with zipfile.ZipFile(wheel) as built:
        names = [name for name in built.namelist() if name.startswith("sparsegrad_lab/")]
        assert [name for name in names if (site / name).read_bytes() != built.read(name)] == []
    assert (tmp_path / "hub/bin/sparsegrad-lab").is_file()


def test_the_conda_environment_has_the_same_bounds():
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    text = (ROOT / "environment.yml").read_text("utf-8")
    text = text.replace("pytorch-cpu", "torch").replace("matplotlib-base", "matplotlib")
    assert [each for each in needed if f"  - {each}\n" not in text] == []


# The students are forked from a process that has imported torch and Numba, which takes seconds.
CLASSROOM = """
import multiprocessing
import sys

import numba
import torch

import sparsegrad_lab as sg


def student(_):
    import matplotlib.font_manager  # builds matplotlib's cache of fonts

    together.wait()
    from sparsegrad_lab.sparse.kernels import conv, linear

    layer, g = sg.SparseGradLinear(512, 512, policy=sg.Fixed(0.05)), torch.randn(8, 512)
    x = torch.randn(8, 512, requires_grad=True)
    with sg.record(layer) as records:
        layer(x).backward(g)
    (use,) = records[""]
    torch.testing.assert_close(x.grad, (g * use.mask) @ layer.weight)
    stats = [module._gradients.stats for module in (linear, conv)]
    compiled, loaded = [len(s.cache_misses) for s in stats], [len(s.cache_hits) for s in stats]
    return use.path, *compiled, *loaded


count, fork = int(sys.argv[1]), multiprocessing.get_context("fork")
torch.testing.assert_close(1, 1)  # its first call imports a lot
numba.njit(lambda: 0)()  # and so does this
together = fork.Barrier(count)
with fork.Pool(count) as students:
    print(students.map(student, range(count), chunksize=1))
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="the students are forked")
def test_twenty_students_on_a_read_only_install_compile_once_and_mend_a_damaged_cache(tmp_path):
    ignore = shutil.ignore_patterns("__pycache__")
    package = shutil.copytree(ROOT / "sparsegrad_lab", tmp_path / "sparsegrad_lab", ignore=ignore)
    (package / "sparse/kernels/__pycache__").touch()  # unwritable as a folder, even for root
    environment = {k: v for k, v in os.environ.items() if k != "NUMBA_CACHE_DIR"}
    folders = {name: str(tmp_path / "home") for name in ("HOME", "XDG_CACHE_HOME", "MPLCONFIGDIR")}
    environment |= {**folders, "OMP_NUM_THREADS": "1"}

    def start(count):
        """How many compiled the linear kernel and the convolution's, and how many loaded each."""
        report = run(sys.executable, "-c", CLASSROOM, str(count), cwd=tmp_path, env=environment)
        paths, *counts = zip(*ast.literal_eval(report), strict=True)
        assert paths == ("kernel",) * count
        return list(map(sum, counts))

    assert start(20) == [2, 1, 38, 19]  # the linear kernel has two dtypes
    (index,) = (tmp_path / "home").rglob("linear._gradients*.nbi")
    index.write_bytes(index.read_bytes()[:40])
    assert start(2) == [2, 0, 2, 2]  # one mends it, and the other finds it whole
