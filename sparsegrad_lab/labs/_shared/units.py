"""The unit for a number of bytes, in pictures and in summaries."""


def bytes_unit(largest: float) -> tuple[str, int]:
    return ("MiB", 2**20) if largest >= 2**20 else ("KiB", 2**10)
