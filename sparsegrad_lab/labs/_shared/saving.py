"""Saving a lab's picture or numbers. A file that exists is never overwritten."""

import csv
import io
import os
from pathlib import Path

from sparsegrad_lab.labs._shared.picture import Picture
from sparsegrad_lab.labs._shared.results import Table

SUFFIXES = (".png", ".svg", ".pdf", ".csv")
FORMULA = ("=", "+", "-", "@", "\t", "\r")  # a spreadsheet would run a cell that starts so


def save(path: str | os.PathLike[str], picture: Picture, rows: Table) -> Path:
    """Writes the picture or the rows, as the suffix says, and returns the path."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a file's name, such as 'lab.png', got {path!r}")
    target = Path(path).expanduser()
    suffix = target.suffix.lower()
    if suffix not in SUFFIXES:
        raise ValueError(f"path must end in one of {', '.join(SUFFIXES)}, got {str(path)!r}")
    if suffix == ".csv":
        content = _csv(rows)
    else:
        content = picture.png() if suffix == ".png" else picture.export(suffix[1:])
    try:
        file = target.open("xb")
    except FileExistsError:
        raise FileExistsError(
            f"path must be a new file, got {str(path)!r}, which exists; choose another name"
        ) from None
    try:
        with file:
            file.write(content)
    except BaseException:
        target.unlink()  # half a file would block the next try
        raise
    return target


def _csv(rows: Table) -> bytes:
    text = io.StringIO()
    csv.writer(text).writerows(
        [f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA) else cell for cell in row]
        for row in rows
    )
    return text.getvalue().encode()
