import numpy as np
import pytest

from sparsegrad_lab.labs import BlockSparseLab, GroupingLab
from sparsegrad_lab.labs.blocks.experiment import DENSITIES
from sparsegrad_lab.labs.blocks.recipe import steps_to_connect


@pytest.mark.parametrize("pattern", ["random", "banded", "small_world", "by_magnitude"])
def test_the_lookup_table_lists_the_row_s_blocks_in_the_weight_s_order(pattern):
    result = BlockSparseLab(pattern=pattern, density=0.3, row=11).result
    places = enumerate(zip(*result.blocks.layout.nonzero(), strict=True))
    assert result.entries == [(block, column) for block, (row, column) in places if row == 11]


def test_a_band_mixes_slowly_and_a_diagonal_never():
    distance = np.abs(np.subtract.outer(range(12), range(12)))
    assert [steps_to_connect(distance <= width) for width in (0, 1, 4, 11)] == [None, 11, 3, 1]


def test_timings_belong_to_a_pattern_and_a_block_size():
    lab = BlockSparseLab().run()
    lab.set(density=0.5, row=0)
    assert len(lab.result.speeds) == len(DENSITIES)
    lab.set(block_size=64)
    assert lab.result.speeds == ()


def test_grouping_lowers_the_peak_at_a_small_batch_and_raises_it_at_a_large_one():
    results = [GroupingLab(batch_size=size).result for size in (1, 8, 128)]
    small, middle, large = (r.grouped.bytes.max() / r.plain.bytes.max() for r in results)
    assert small < 0.85 < middle < 1.15 < large


def test_groups_stop_at_a_gate_and_their_pairs_cost_memory():
    lab = GroupingLab(group_size=4, segment=7, batch_size=128)
    assert [len(group.steps) for group in lab.result.grouped.groups] == [4, 2, 4, 3, 4, 3]
    assert lab.result.waiting_bytes == 4 * 2 * 128 * 512 * 4
    assert lab.result.agrees
    small = lab.result.grouped.bytes.max()
    lab.set(group_size=12, segment=20)
    assert lab.result.grouped.bytes.max() > small
