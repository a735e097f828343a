"""How a number of bytes is written, in reports, errors and pictures alike."""

KIB, MIB = 2**10, 2**20


def bytes_unit(largest: float) -> tuple[str, int]:
    """Returns the name and the size of the unit that suits amounts up to `largest` bytes."""
    return ("MiB", MIB) if largest >= MIB else ("KiB", KIB)


def format_bytes(size: float, decimals: int = 1) -> str:
    """Returns text such as "12 B", "3.5 KiB" or "640.0 MiB"."""
    name, unit = bytes_unit(size)
    return f"{size:.0f} B" if size < KIB else f"{size / unit:.{decimals}f} {name}"
