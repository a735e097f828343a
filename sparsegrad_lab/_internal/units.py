"""How a number of bytes is written and read, in reports, errors and pictures alike."""

import re

KIB, MIB = 2**10, 2**20


def parse_bytes(name: str, text: str) -> int:
    """Returns the bytes in a text such as "1.5 GiB". A GB is 1000³ bytes, and a GiB is 1024³."""
    if not (found := re.fullmatch(r"\s*(\d*\.?\d+)\s*(?:([KMGT])(I?))?B\s*", text.upper())):
        raise ValueError(f'{name} must have a unit, as "800 MB" and "1.5 GiB" do, got {text!r}')
    return int(float(found[1]) * (KIB if found[3] else 1000) ** " KMGT".index(found[2] or " "))


def bytes_unit(largest: float) -> tuple[str, int]:
    """Returns the name and the size of the unit that suits amounts up to `largest` bytes."""
    return ("MiB", MIB) if largest >= MIB else ("KiB", KIB)


def format_bytes(size: float, decimals: int = 1) -> str:
    """Returns text such as "12 B", "3.5 KiB" or "640.0 MiB"."""
    name, unit = bytes_unit(size)
    return f"{size:.0f} B" if size < KIB else f"{size / unit:.{decimals}f} {name}"
