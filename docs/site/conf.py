"""Sphinx's settings for `make site`: the README, the lessons as stored, and the manual."""

import json
import re
import shutil
from pathlib import Path

project = html_title = "sparsegrad-lab"
extensions = ["myst_nb", "sphinx-mathjax-offline"]  # so the site asks nothing of other hosts
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "notebooks/*.ipynb", "docs/*.md", "data/README.md"]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "off"
nb_render_markdown_format = "myst"

html_theme = "furo"
html_static_path = ["static"]
html_css_files = ["site.css"]
html_copy_source = html_show_copyright = False
html_theme_options = {"top_of_page_buttons": []}

BANNER = """

```{note}
This page shows the lesson's stored pictures. To move the sliders and have your answers checked,
[run it on your own machine](../README.md#install).
```
"""


def menu(readme):
    """The README's tables of lessons and of pages are the site's menu as well."""
    text = ""
    for caption, suffix in [("Lessons", "ipynb"), ("Manual", "md")]:
        pages = "\n".join(re.findall(rf"(?m)^\| \[.*?\]\((\S+)\.{suffix}\)", readme))
        text += f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{pages}\n```\n"
    return text


def without_a_kernel(lesson):
    """Of a lab's outputs only the still is kept, which has a description and the notes."""
    notebook = json.loads(lesson)
    title = notebook["cells"][0]
    title["source"] = "".join(title["source"]) + BANNER
    for cell in notebook["cells"]:
        for output in cell.get("outputs", []):
            text = "".join(output.get("data", {}).get("text/html", ""))
            if still := re.fullmatch(r'(?s)<div class="sg-still".*?height="0"(.*)', text):
                output["data"] = {"text/html": f'<div class="lab"><img{still[1]}'}
                cell["outputs"] = [output]
    return json.dumps(notebook)


def adapt(app, name, source):
    if name == root_doc:
        source[0] += menu(source[0])
    elif name.startswith("notebooks/"):
        source[0] = without_a_kernel(source[0])


def add_index(app, error):
    if error is None:
        shutil.copy(Path(app.outdir, f"{root_doc}.html"), Path(app.outdir, "index.html"))


def setup(app):
    app.connect("source-read", adapt)
    app.connect("build-finished", add_index)
