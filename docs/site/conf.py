"""Sphinx's settings for `make site`: the README, the lessons as stored, the manual and downloads.

The site does not know where it will be hosted. Its pages say SITE, and `static/site.js` puts the
real address there.
"""

import json
import re
import shutil
import zipfile
from pathlib import Path

import nbformat
from hatchling.builders.sdist import SdistBuilder
from hatchling.builders.wheel import WheelBuilder

from sparsegrad_lab import __version__
from sparsegrad_lab.handouts import lessons

project = html_title = "sparsegrad-lab"
extensions = ["myst_nb", "sphinx-mathjax-offline"]  # so the site asks nothing of other hosts
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "notebooks/*.*", "docs/*.md", "data/README.md"]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "off"
nb_render_markdown_format = "myst"

html_theme = "furo"
html_static_path = ["static"]
html_css_files, html_js_files = ["site.css"], ["site.js"]
html_copy_source = html_show_copyright = False
html_theme_options = {"top_of_page_buttons": []}

SITE = "https://this-site/"
WHEEL = f"downloads/sparsegrad_lab-{__version__}-py3-none-any.whl"
SOURCE = f"downloads/sparsegrad_lab-{__version__}.tar.gz"
LESSONS = "downloads/sparsegrad-lessons.zip"
INSTALL = f"""## Install

In a Python virtual environment, these two lines install the package from this site, and open the
first lesson:

```{{code-block}} text
:class: from-this-site
pip install {SITE}{WHEEL}
sparsegrad-lab
```

You can also download the <a href="{WHEEL}">package</a> or the <a href="{LESSONS}">lessons</a>.
For Colab, each lesson's page has a copy that installs the package by itself. The other ways to
install need the source code.
"""
TO_RUN = r"(\*\*)?Choose (\*\*)?Run → Run All Cells.*?(labs' controls\.|back up afterwards\.)"
BANNER = """

```{{note}}
This page shows stored pictures, with timings from one of our computers. Tap or click a picture to
enlarge it. To use the controls and have your answers checked,
[install the course](../README.md#install). Or download
<a class="for-colab" href="../downloads/{name}">this lesson for Colab</a>, and upload it there.
```
"""


def menu(readme):
    """The README's tables of lessons and of pages are the site's menu as well."""
    text = ""
    for caption, rows in re.findall(
        r"(?m)^\| (?:\*\*(.*)\*\*|Page).*\n(?:\|---.*\n)?((?:\| \[.*\n)+)", readme
    ):
        pages = "\n".join(re.findall(r"(?m)^\| \[.*?\]\((\S+)\.\w+\)", rows))
        text += f"\n```{{toctree}}\n:hidden:\n:caption: {caption or 'Manual'}\n\n{pages}\n```\n"
    return text


def with_links(text, root, up):
    """Links the project's files that a text names, since the reader has no copy of them."""

    def link(match):
        return f"[{match[0]}]({up}{match[1]})" if Path(root, match[1]).is_file() else match[0]

    text = re.sub(r"(?<!\[)`((?:docs|examples|benchmarks|data)/[\w-]+\.(?:md|py))`", link, text)
    archive = f'the unpacked <a href="{up}{SOURCE}">source archive</a>'
    return re.sub("a clone of (this|the) repository", archive, text)


def without_a_kernel(lesson, name, root):
    """Of a lab's outputs only the still is kept, which has a description and the notes."""
    notebook = json.loads(lesson)
    title = notebook["cells"][0]
    heading, _, rest = "".join(title["source"]).partition("\n")
    title["source"] = heading + BANNER.format(name=name) + rest
    for cell in notebook["cells"]:
        if cell["cell_type"] == "markdown":
            text = re.sub(TO_RUN, "", "".join(cell["source"]))
            cell["source"] = with_links(text, root, "../")
        for output in cell.get("outputs", []):
            text = "".join(output.get("data", {}).get("text/html", ""))
            if still := re.fullmatch(r'(?s)<div class="sg-still".*?height="0"(.*)', text):
                output["data"] = {"text/html": f'<div class="lab"><img{still[1]}'}
                cell["outputs"] = [output]
    return json.dumps(notebook)


def adapt(app, name, source):
    if (path := Path(app.env.doc2path(name))).suffix == ".ipynb":
        source[0] = without_a_kernel(source[0], path.name, app.srcdir)
        return
    source[0] = with_links(source[0], app.srcdir, "../" * name.count("/"))
    if name == root_doc:
        source[0] = source[0].replace("## Install\n", INSTALL) + menu(source[0])


def add_files(app, error):
    """Adds the front page under the name that servers look for, and all that can be downloaded."""
    if error is not None:
        return
    shutil.copy(Path(app.outdir, f"{root_doc}.html"), Path(app.outdir, "index.html"))
    shutil.rmtree(folder := Path(app.outdir, "downloads"), ignore_errors=True)
    for builder in (WheelBuilder, SdistBuilder):
        list(builder(str(app.srcdir)).build(directory=str(folder), versions=["standard"]))
    with zipfile.ZipFile(Path(app.outdir, LESSONS), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in lessons.files(None).items():
            archive.writestr(f"sparsegrad-lessons/{name}", content)
            (folder / name).write_bytes(content)
    (set_up,) = nbformat.reads(lessons.saved(nbformat.v4.new_notebook(), SITE + WHEEL), 4).cells
    (folder / "set-up.json").write_text(json.dumps(set_up), "utf-8")


def setup(app):
    app.connect("source-read", adapt)
    app.connect("build-finished", add_files)
