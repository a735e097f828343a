"""How a number of bytes is written and read, in reports, errors and pictures alike."""

import math
import re

from sparsegrad_lab._internal import checks

KIB, MIB, GIB = 2**10, 2**20, 2**30
UNIT_HINT = 'A plain number is read as bytes. Did you mean "{0} MiB" or "{0} GiB"?'


def parse_bytes(name: str, size: float | str) -> int:
    """Returns the bytes in a number, or in a text such as "1.5 GiB". A GB is 1000³ bytes."""
    if isinstance(size, str):
        if not (found := re.fullmatch(r"\s*(\d*\.?\d+)\s*(?:([KMGT])(I?))?B\s*", size.upper())):
            raise ValueError(f'{name} must have a unit, as "800 MB" and "1.5 GiB" do, got {size!r}')
        return int(float(found[1]) * (KIB if found[3] else 1000) ** " KMGT".index(found[2] or " "))
    is_a_float = isinstance(size, float) and math.isfinite(size)  # It may be 1.5 * 2**20.
    if is_a_float and 0 < size < KIB:
        raise ValueError(f"{name} is too small, got {size}. {UNIT_HINT.format(size)}")
    return checks.integer(name, int(size) if is_a_float else size, 0)


def bytes_unit(largest: float) -> tuple[str, int]:
    """Returns the name and the size of the unit that suits amounts up to `largest` bytes."""
    return ("MiB", MIB) if largest >= MIB else ("KiB", KIB)


def format_bytes(size: float, decimals: int = 1) -> str:
    """Returns text such as "12 B", "3.5 KiB" or "640.0 MiB"."""
    name, unit = bytes_unit(size)
    return f"{size:.0f} B" if size < KIB else f"{size / unit:.{decimals}f} {name}"
