"""The names of the ops that `recompute` replays, by group. The lesson on it prints them."""

from sparsegrad_lab._internal.ops import TABLE

MEMORY_BOUND = {
    group: " ".join(names for names, row in TABLE.items() if row.cheap == group)
    for group in dict.fromkeys(row.cheap for row in TABLE.values() if row.cheap)
}
